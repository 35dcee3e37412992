"""`pytest -m gpu`: the trainer, and the README's recipe. tests/support/gpu.py says what they need."""

import functools
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import kernels, models, trainers
from support.gpu import ASSETS, ONLY_ON_GPU, random_model
from support.ranks import cli, program, read_lines, write_lines
from transformers import AutoTokenizer

from megatron_rl.algorithms.samples import Sample
from megatron_rl.checkpoint.reader import open_model
from megatron_rl.rollout.replay import Replay
from model_bridges.prefix_tree import PrefixTreeBatch, Segment

pytestmark = ONLY_ON_GPU
LOAD_IN_VLLM = """
import json, sys, vllm
folder, ids = sys.argv[1], json.loads(sys.argv[2])
engine = vllm.LLM(folder, language_model_only=True, max_model_len=1024, max_num_seqs=8, gpu_memory_utilization=0.01,
                  kv_cache_memory_bytes=1 << 30, enforce_eager=True)
(output,) = engine.generate({"prompt_token_ids": ids}, vllm.SamplingParams(max_tokens=1, prompt_logprobs=0))
print("\\nRESULT", [choices[token].logprob for token, choices in zip(ids[1:], output.prompt_logprobs[1:])])
"""


def test_kernels_equal_plain_torch():
    from model_bridges.kernels import fused, plain

    errors = {name: kernels.error(*case, torch.bfloat16) for name, case in kernels.cases(fused).items()}
    assert max(errors.values()) < 1e-2, errors
    total, (a, b) = torch.ones(64, 64, device="cuda"), torch.randn(2, 64, 64, device="cuda").bfloat16()
    fused.accumulate_product(total, a.T, b)
    torch.testing.assert_close(total, 1 + a.T.float() @ b.float(), atol=1e-4, rtol=1e-4)
    rows = [torch.randn(count, 4112, device="cuda").bfloat16() for count in (37, 48)]
    found, expected = (k.fp8_product(*map(k.quantise_rows, rows)).float() for k in (fused, plain))
    assert (found - expected).norm() < 1e-2 * expected.norm()
    assert kernels.wrong_checksums(programs=3) == kernels.wrong_checksums(programs=1024) == 0
    deviations, logprob_error = kernels.sampling_errors(rows=200_000, vocab=20_000, block=4096)
    assert deviations < 4
    assert logprob_error < 1e-4
    deviations, logprob_error = kernels.truncated_sampling_errors(rows=200_000, width=264, top_k=256, top_p=0.95)
    assert deviations < 4
    assert logprob_error < 1e-4


def test_the_delta_rule_equals_plain_torch_from_very_slow_to_very_fast_decays():
    from model_bridges.kernels import fused, plain

    tree = PrefixTreeBatch(np.zeros(1000), [Segment(300), Segment(500, 0), Segment(200, 0)])
    log_decays = -torch.logspace(-5, 2, 16, device="cuda")
    torch.manual_seed(0)
    inputs = [*torch.randn(3, 1000, 16, 128, device="cuda"), *torch.randn(2, 1000, 16, device="cuda")]

    def delta_rule(module, q, k, v, a, b):
        q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
        return module.tree_delta_rule(q, k, v, log_decays * 2 * a.float().sigmoid(), b.sigmoid(), tree)

    functions = (functools.partial(delta_rule, module) for module in (fused, plain))
    error = kernels.error(*functions, inputs, torch.bfloat16)
    print(error)
    assert error < 1e-2


@pytest.mark.parametrize("heads", [(8, 2), (4, 1), (24, 4)])
def test_flash_attention_4_loads_and_equals_plain_torch(heads):
    from model_bridges.kernels import flash_attention_4, fused

    if not flash_attention_4.is_available():
        pytest.skip("needs Hopper")
    assert flash_attention_4.worst_error(fused.attend, *heads) < 1e-2
    assert flash_attention_4._works(*heads)


def test_attention_that_takes_several_rounds_equals_torchs():
    from model_bridges.kernels import fused

    segments = [Segment(9000), *(Segment(length, 0) for length in (3001, 1, 130))]
    tree = PrefixTreeBatch(np.zeros(12132), segments)
    inputs = [torch.randn(12132, heads, 256, device="cuda") for heads in (16, 4, 4)]

    def by_torch(*x):
        return fused.attention.by_torch(*(own.bfloat16() for own in x), tree).float()

    assert kernels.error(lambda *x: fused.attend(*x, tree), by_torch, inputs, torch.bfloat16) < 1e-2


def gap_to_first_rollouts(run, export):
    groups = Replay(run / "rollouts" / "step_1.jsonl", open_model(str(export))).groups(1)
    first = [trajectory for group in groups for trajectory in group.trajectories]
    # Adapters start at zero, and spare the optimizer's memory.
    trainer = trainers.make_trainer(export, "model.dtype=bfloat16 model.lora_rank=8")
    logprobs = trainer.sample_logprobs([Sample(trajectory, 0.0, 0) for trajectory in first])
    gap = np.abs(np.concatenate([own - t.logprobs[t.loss_mask] for own, t in zip(logprobs, first, strict=True)])).mean()
    return gap, first[0].token_ids.tolist(), logprobs[0]


def test_the_readmes_recipe_trains_resumes_and_exports_for_stock_vllm(tmp_path, on_ranks):
    """Random weights earn nothing from `math`, so a second reward gives them something to learn."""
    model, run = random_model(tmp_path / "model"), tmp_path / "run"
    tokenizer = f"{ASSETS}/tokenizer" if ASSETS else "HuggingFaceTB/SmolLM2-135M-Instruct"
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(model)
    command = [
        *(sys.executable, "-m", "megatron_rl", "train", "configs/gsm8k_2b.yaml"),
        *(f"model.path={model}", f"output_dir={run}", "rewards=[math,support.rewards:letters]"),
        *([f"data.train={ASSETS}/gsm8k/train.jsonl", f"data.eval={ASSETS}/gsm8k/test.jsonl"] if ASSETS else []),
        *("rollout.max_new_tokens=256", "rollout.sleep=true", "eval.max_prompts=128", "optimizer.lr=1e-4"),
    ]
    output = program(*command, "train.steps=6").succeeded().output
    steps = read_lines(run / "metrics.jsonl")
    print(output, *steps, sep="\n")
    assert "FLA" in output
    assert "vLLM" in output
    assert len(steps) == 6
    assert all(step["logprob_gap"] < 0.05 and step["grad_norm"] > 0 for step in steps)

    def load_in_vllm(folder):
        stale_gap, ids, expected = on_ranks(1, gap_to_first_rollouts, run, folder)
        stock = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
        output = program(sys.executable, "-c", LOAD_IN_VLLM, folder, json.dumps(ids), env=stock).succeeded().output
        served = json.loads(output.partition("\nRESULT")[2].splitlines()[0])[-len(expected) :]
        return stale_gap, np.abs(served - expected).mean()

    with ThreadPoolExecutor() as pool:
        loading = pool.submit(load_in_vllm, shutil.copytree(run / "hf", tmp_path / "export", copy_function=os.link))
        print(output := program(*command, "train.steps=7").succeeded().output)
    stale_gap, export_gap = loading.result()
    print(f"gap without sync: {stale_gap}; of the export in vLLM: {export_gap}")
    # Without sync the engine would still be the first model. On new samples the KL to that is half the variance of the
    # log-ratio, and 0.035 makes a mean gap of 0.21. On the samples that were trained on, the gap is far larger.
    assert steps[-1]["kl"] > 0.035
    assert stale_gap > 0.2
    assert export_gap < 0.05
    *_, last = read_lines(run / "metrics.jsonl")
    assert "Resuming" in output
    assert (last["step"], last["logprob_gap"] < 0.05, last["kl"] > 0.035) == (7, True, True)
    assert [(line["step"], line["prompts"]) for line in read_lines(run / "eval.jsonl")] == [(n, 128) for n in (0, 6, 7)]


@pytest.mark.parametrize(
    ("model", "common", "layouts"),
    [
        ("tied", "", ["parallel.tp=2", "parallel.pp=2", "parallel.cp=2", "optimizer.offload=true"]),
        ("moe", "", ["parallel.ep=2"]),
        ("untied", "algorithm.kl_coef=0.5", ["parallel.pp=2 parallel.interleave=2 train.offload_reference=true"]),
    ],
    ids=["dense", "moe", "interleaved"],
)
def test_layouts_over_nccl_train_as_one_rank_does(tmp_path, model_folder, model, common, layouts):
    replay = write_lines(tmp_path / "replay.jsonl", models.replay_rows())
    for name, ranks, layout in [("one", 1, ""), *((own, 2, own) for own in layouts)]:
        settings = (
            *(f"model.path={model_folder(model)}", f"output_dir={tmp_path / name}", "train.steps=3"),
            *f"{common} {layout}".split(),
            *("rollout.engine=replay", f"rollout.replay_path={replay}", "optimizer.lr=1e-3", "optimizer.eps=1e-4"),
        )
        assert "cuda" in cli("train", "configs/quickstart.yaml", *settings, ranks=ranks).succeeded().output
        for own, one in zip(*(read_lines(tmp_path / run / "metrics.jsonl") for run in (name, "one")), strict=True):
            assert own["grad_norm"] == pytest.approx(one["grad_norm"], rel=1e-3), name
        weights, expected = (models.stored_tensors(tmp_path / run / "hf") for run in (name, "one"))
        torch.testing.assert_close(weights, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("layout", ["tp", "pp", "cp"])
def test_fused_kernels_over_nccl_are_as_exact_as_transformers(tmp_path, layout):
    model = random_model(tmp_path, num_hidden_layers=4, vocab_size=8192, intermediate_size=1024)
    print(cli("verify", model, "model.dtype=bfloat16", f"parallel.{layout}=2", ranks=2).succeeded().output)


def test_fused_experts_are_as_exact_as_transformers(tmp_path):
    model = random_model(tmp_path, "35B-A3B, four layers", num_experts=16, num_experts_per_tok=4)
    print(cli("verify", model, "model.dtype=bfloat16").succeeded().output)


def test_fused_2b_is_as_exact_as_transformers(tmp_path):
    print(cli("verify", random_model(tmp_path), "model.dtype=bfloat16").succeeded().output)


def syncs_in_a_micro_batch(folder):
    from unittest import mock

    from megatron_rl.algorithms.loss import PolicyLoss
    from megatron_rl.training import passes
    from megatron_rl.training.heads.lm import LMLoss
    from megatron_rl.training.update import Update

    trainer = trainers.make_trainer(folder, "model.dtype=bfloat16")
    trainer.warm_up()
    (mini,) = Update(trainer).prepare(models.awkward_samples(), PolicyLoss(trainer.config.algorithm))
    trainer.backward(mini.micro_batches, LMLoss(mini))
    # From the stage's first kernel to the end of the passes, a wait for the device raises.
    trainer.model.stages[0].register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    run = passes.run
    with mock.patch.object(passes, "run", lambda *given: (run(*given), torch.cuda.set_sync_debug_mode("default"))[0]):
        trainer.backward(mini.micro_batches, LMLoss(mini))
    return len(mini.micro_batches.batches)


def test_a_micro_batch_never_waits_for_the_device(tmp_path, on_ranks):
    assert on_ranks(1, syncs_in_a_micro_batch, random_model(tmp_path, num_hidden_layers=4, vocab_size=8192)) == 1


def change_from_selective_recomputation(folder):
    from megatron_rl.training import passes
    from model_bridges.model.layers.recomputation import KEEP_STATES_TOO, Recomputation

    trainer, gradients = trainers.make_trainer(folder, "model.dtype=bfloat16"), []
    batches = trainer.prepare(models.awkward_samples()).batches

    def finish(_, head):
        return head.loss(lambda _, logprobs, __: logprobs.sum()), torch.zeros(1)

    for recomputation in (KEEP_STATES_TOO, Recomputation(selective=True)):
        passes.run(trainer.model, batches, 1.0, finish, recomputation)
        gradients.append(torch.cat([slot.gradient for slot in trainer.optimizer.slots]))
    # Gradients add up.
    return float((gradients[1] - 2 * gradients[0]).norm() / gradients[0].norm())


def test_selective_recomputation_leaves_the_fused_kernels_gradients(tmp_path, on_ranks):
    model = random_model(tmp_path, num_hidden_layers=4, vocab_size=8192)
    assert on_ranks(1, change_from_selective_recomputation, model) < 1e-2


def compilations_at_new_lengths(folder):
    import triton
    from benchmarks.updating import train_on

    from megatron_rl.records import Trajectory

    trainer, compiled = trainers.make_trainer(folder, "model.dtype=bfloat16"), []
    trainer.warm_up()
    generator = np.random.default_rng(0)

    def update(prompts, prompt, longest):
        samples = []
        for group in range(prompts):
            start = generator.integers(0, 8000, prompt + group)
            for length in generator.integers(1, longest + 1, 4):
                ids = np.concatenate([start, generator.integers(0, 8000, length)]).astype(np.int32)
                samples.append(Sample(Trajectory(ids, np.arange(len(ids)) >= len(start)), generator.normal(), group))
        train_on(trainer, samples, 1e-6)

    update(3, 100, 200)
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
    for sizes in [(1, 16, 1), (2, 31, 17), (5, 256, 512), (4, 1000, 333), (1, 4096, 2048), (16, 64, 64), (7, 77, 900)]:
        update(*sizes)
    return compiled


def test_new_lengths_compile_nothing(tmp_path, on_ranks):
    assert on_ranks(1, compilations_at_new_lengths, random_model(tmp_path, num_hidden_layers=4, vocab_size=8192)) == []
