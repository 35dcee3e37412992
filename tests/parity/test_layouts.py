"""Log-probs and every tensor's raw gradient against transformers, which sees one sample at a time."""

import pytest
from support import trainers

SMALL = "train.max_tokens_per_microbatch=100"
APART = "train.share_prefixes=false"
CASES = [
    *[(1, model, "") for model in ("tied", "untied", "text", "released", "llama", "qwen2", "qwen3")],
    (1, "tied", APART),
    (1, "tied", SMALL),
    (1, "tied", "train.max_tokens_per_microbatch=1"),
    (1, "tied", "train.recompute=true rollout.temperature=0.7"),
    *[(1, model, "") for model in ("moe", "moe_separate", "moe_text")],
    (2, "moe", SMALL),
    (2, "moe", "parallel.tp=2"),
    (2, "moe", "parallel.ep=2"),
    (2, "moe_separate", f"parallel.ep=2 {APART} {SMALL} train.recompute=true"),
    (2, "moe", "parallel.ep=2 parallel.cp=2"),
    (2, "tied", ""),
    (2, "tied", SMALL),
    *[(2, model, "parallel.tp=2") for model in ("tied", "untied", "llama", "qwen2", "qwen3")],
    (2, "tied", "parallel.tp=2 parallel.sequence=false"),
    (2, "llama", "parallel.tp=2 parallel.sequence=false"),
    (2, "tied", f"parallel.tp=2 train.recompute=true {APART}"),
    (2, "tied", f"parallel.pp=2 {SMALL}"),
    (2, "untied", "parallel.pp=2 parallel.stage_layers=[1,3] train.recompute=true"),
    (2, "tied", f"parallel.pp=2 parallel.interleave=2 {SMALL}"),
    (2, "untied", f"parallel.pp=2 parallel.interleave=2 {APART}"),
    (2, "tied", "parallel.cp=2"),
    (2, "llama", f"parallel.cp=2 {APART} {SMALL}"),
    (3, "tied", f"parallel.pp=3 {SMALL}"),
    (4, "tied", ""),
    (4, "tied", "parallel.tp=4"),
    (4, "untied", "parallel.tp=4 parallel.sequence=false"),
    (4, "qwen2", "parallel.tp=4"),
    (4, "tied", f"parallel.tp=2 {SMALL}"),
    (4, "tied", f"parallel.pp=2 {SMALL}"),
    (4, "tied", f"parallel.tp=2 parallel.pp=2 {SMALL} train.recompute=true"),
    (4, "tied", "parallel.tp=2 parallel.cp=2 train.recompute=true"),
    (4, "untied", f"parallel.cp=2 parallel.pp=2 parallel.interleave=2 {SMALL}"),
    (4, "tied", "parallel.cp=4"),
    (4, "moe", "parallel.ep=4"),
    (4, "moe", f"parallel.ep=2 {SMALL}"),
    (4, "moe", f"parallel.ep=4 parallel.tp=2 {APART}"),
    (4, "moe", f"parallel.tp=2 parallel.ep=2 parallel.pp=2 {SMALL}"),
    (4, "moe", f"parallel.ep=2 parallel.pp=2 parallel.interleave=2 {APART} {SMALL}"),
    (8, "moe", f"parallel.tp=2 parallel.ep=2 parallel.pp=2 {APART} train.recompute=true"),
    (8, "moe", "parallel.tp=2 parallel.cp=2 parallel.ep=8"),
    (8, "tied", f"parallel.tp=2 parallel.pp=2 {SMALL}"),
    (8, "untied", "parallel.tp=4 parallel.pp=2"),
    (8, "tied", "parallel.tp=4"),
]


@pytest.mark.parametrize(("ranks", "model", "settings"), CASES)
def test_matches_transformers(on_ranks, model_folder, ranks, model, settings):
    logprob_error, tensor, gradient_error, norm_ratio = on_ranks(ranks, trainers.parity, model_folder(model), settings)
    assert logprob_error < 1e-4
    assert gradient_error < 1e-3, tensor
    assert norm_ratio == pytest.approx(1, abs=1e-4)
