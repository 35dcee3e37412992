"""LoRA against PEFT, which loads the adapters that we export."""

import json

import numpy as np
import peft
import pytest
import torch
from support import formulas, models, runs, trainers
from support.ranks import cli
from transformers import AutoModelForImageTextToText

from megatron_rl.checkpoint import merger, state
from megatron_rl.checkpoint.manifest import Progress
from megatron_rl.checkpoint.reader import Checkpoint
from megatron_rl.cli.verification import comparison
from megatron_rl.cli.verification.reference import Outcome, Reference
from megatron_rl.weight_sync.check import bare_name
from model_bridges import slices
from model_bridges.hf.lora import initial_adapter
from model_bridges.runtime import distributed

LORA = "model.lora_rank=4 model.lora_alpha=6"
SMALL = "train.max_tokens_per_microbatch=100"


def move_adapters(trainer, size):
    """B starts at zero, which would hide A."""
    shapes = trainer.model.trained_shapes
    trainer.optimizer.load_weights(
        lambda name, box: (
            initial_adapter(f"{name}.moved", shapes[name], 1)[slices.slices(box)] * (size if "_B" in name else 1)
        )
    )


def peft_outcome(folder, adapter, shapes):
    reference = Reference(folder, torch.float32, torch.device("cpu"))
    # PEFT changes the model in place.
    peft.PeftModel.from_pretrained(reference.model, adapter, is_trainable=True)
    outcome, gradients = reference.differentiate(models.awkward_samples(), 1.0), {}
    for name, shape in shapes.items():
        inner = "experts.base_layer" if name.replace("gate_up_proj", "down_proj") in shapes else "experts"
        key = bare_name(name).replace("experts.gate_up_proj", inner).replace("experts.down_proj", "experts")
        gradient = outcome.gradients.pop(f"{key}.default.weight")
        if len(shape) == 3:
            gradient = gradient.view(shape) if name.endswith("A") else gradient.view(*shape[1:], -1).permute(2, 0, 1)
        gradients[bare_name(name)] = gradient
    assert not outcome.gradients
    return Outcome(outcome.logprobs, gradients)


def parity(folder, scratch, settings):
    trainer = trainers.make_trainer(folder, f"{LORA} {settings}")
    move_adapters(trainer, 0.3)
    state.Saver(trainer).save(scratch / "checkpoint", Progress(), None)
    merger.export(Checkpoint(scratch / "checkpoint"), scratch / "adapter", adapter=True)
    expected = (
        peft_outcome(folder, scratch / "adapter", trainer.model.trained_shapes) if distributed.rank() == 0 else None
    )
    errors = comparison.measure(trainer, models.awkward_samples(), expected)
    norm = float(trainer.optimizer._megatron.get_grad_norm())
    true_norm = expected and float(torch.cat([x.flatten() for x in expected.gradients.values()]).norm())
    return float(errors.logprobs.max()), errors.relative([errors.worst_tensor()]), expected and norm / true_norm


@pytest.mark.parametrize(
    ("ranks", "model", "settings"),
    [
        (1, "tied", ""),
        (1, "moe", "train.share_prefixes=false"),
        (2, "llama", "parallel.tp=2 parallel.sequence=false"),
        (2, "tied", f"parallel.pp=2 parallel.interleave=2 train.recompute=true {SMALL}"),
        (4, "tied", "parallel.tp=4"),
        (4, "untied", "parallel.cp=2"),
        (4, "moe_separate", f"parallel.tp=2 parallel.ep=2 parallel.pp=2 {SMALL}"),
        (4, "moe", "parallel.ep=2"),
        (4, "qwen3_moe_mixed", "parallel.tp=2 parallel.ep=2 parallel.pp=2"),
        (4, "next", "parallel.tp=2 parallel.ep=2"),
        (1, "tied", "model.lora_targets=[v_proj] train.recompute=true"),
        (1, "moe", "model.lora_targets=[gate_proj,up_proj]"),
        (2, "moe", "model.lora_targets=[experts.down_proj,layers.2.linear_attn.in_proj_z] parallel.ep=2"),
        (4, "untied", f"model.lora_targets=[q_proj,v_proj,in_proj_qkv,in_proj_a] parallel.tp=2 parallel.pp=2 {SMALL}"),
    ],
)
def test_matches_peft(on_ranks, model_folder, tmp_path, ranks, model, settings):
    logprob_error, gradient_error, norm_ratio = on_ranks(ranks, parity, model_folder(model), tmp_path, settings)
    assert logprob_error < 1e-4
    assert gradient_error < 1e-3
    assert norm_ratio == pytest.approx(1, abs=1e-4)


def test_resume_reference_and_both_exports(tmp_path, model_folder):
    source = model_folder("moe_separate")
    common = "train", runs.replay_config(tmp_path, source), *LORA.split(), "algorithm.kl_coef=0.1", "optimizer.lr=3e-2"
    cli(*common, f"output_dir={tmp_path / 'whole'}").succeeded()
    cli(*common, "train.steps=1", "parallel.ep=2", "parallel.tp=2", ranks=2).succeeded()
    cli(*common, "model.lora_rank=8").refused("model.lora_rank=4")
    cli(*common, "parallel.pp=2", ranks=2).succeeded()
    merged, unbroken = (models.stored_tensors(tmp_path / name / "hf") for name in ("run", "whole"))
    torch.testing.assert_close(merged, unbroken, atol=1e-4, rtol=0)
    assert merged.keys() == models.stored_tensors(source).keys()

    cli("export", tmp_path / "run", tmp_path / "adapter", "--adapter").succeeded()
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        source
    )
    base, exported = (
        AutoModelForImageTextToText.from_pretrained(folder) for folder in (source, tmp_path / "run" / "hf")
    )
    row = models.replay_rows()[0]
    before = formulas.score(base, row)[0]
    adapted = formulas.score(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), row)[0]
    torch.testing.assert_close(formulas.score(exported, row)[0], adapted, atol=1e-4, rtol=0)
    assert (adapted - before).abs().mean() > 0.1
    first, second = runs.metrics(tmp_path / "run")
    assert first["kl"] == 0
    assert second["kl"] > 1e-3


def served_share(folder, size):
    """How much of the adapters' effect on log-probs is in the weights that we sync, and in those rounded to nearest."""
    trainer = trainers.make_trainer(folder, f"{LORA} model.dtype=bfloat16")
    exact = trainers.make_trainer(folder, LORA)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    rows = [
        {"token_ids": ids, "loss_mask": [1] * 500}
        for ids in np.random.default_rng(0).integers(120, size=(8, 500)).tolist()
    ]

    def synced(own):
        tensors = {
            name: torch.empty(shape, dtype=own.weights.dtype(name)) for name, shape in own.weights.shapes.items()
        }
        for name, box in ((name, box) for name, boxes in own.weights.parts().items() for box in boxes):
            tensors[name][slices.slices(box)] = own.weights.read(name, box)
        return tensors

    @torch.no_grad()
    def logprobs(tensors):
        model.load_state_dict(tensors, strict=False)
        return torch.cat([formulas.score(model, row)[0] for row in rows])

    start, stored = logprobs(synced(exact)), synced(trainer)
    for own in (trainer, exact):
        move_adapters(own, size)
    nearest = {name: tensor.to(stored[name].dtype) for name, tensor in synced(exact).items()}
    true, *others = (logprobs(tensors) - start for tensors in (synced(exact), synced(trainer), nearest))
    return [float(change @ true / (true @ true)) for change in others]


def test_sync_keeps_updates_that_are_smaller_than_a_bf16_step(on_ranks, model_folder):
    ours, nearest = on_ranks(1, served_share, model_folder("released"), 3e-4)
    print(f"share of the update that is served: {ours:.2f}; rounded to nearest: {nearest:.2f}")
    assert ours == pytest.approx(1, abs=0.2)
    assert nearest < 0.5


def test_the_engine_follows_the_adapters(tmp_path):
    runs.quickstart(
        tmp_path,
        *LORA.split(),
        "optimizer.lr=3e-2",
        "algorithm.kl_coef=1e-6",
        "train.steps=4",
        "parallel.tp=2",
        ranks=2,
    ).succeeded()
    assert all(step["logprob_gap"] < 1e-4 for step in runs.metrics(tmp_path))
    assert runs.metrics(tmp_path)[-1]["kl"] > 0.01


def merged_on_each_rank(folder, settings):
    """How many of a rank's slices have adapters, and their largest error against a merge of the whole tensors."""
    trainer = trainers.make_trainer(folder, f"{LORA} {settings}")
    move_adapters(trainer, 0.1)
    adapters = {name: torch.zeros(shape) for name, shape in trainer.model.trained_shapes.items()}
    own = [view for shard in trainer.model.shards for view in shard.views(shard.parameter.detach().view(-1))]
    for parts in distributed.gather([(name, box, view.clone()) for name, box, view in own if name in adapters]):
        for name, box, values in parts:
            adapters[name][slices.slices(box)] = values
    errors = []
    for name, boxes in trainer.weights.parts().items():
        if (a := adapters.get(f"{name.removesuffix('.weight')}.lora_A")) is not None:
            base = trainer.model.source.tensors.read(name, slices.whole(trainer.weights.shapes[name]))
            whole = base + 6 / 4 * adapters[f"{name.removesuffix('.weight')}.lora_B"] @ a
            assert not torch.allclose(whole, base)
            errors += [
                float((trainer.weights.read(name, box) - whole[slices.slices(box)]).abs().max()) for box in boxes
            ]
    return distributed.gather((len(errors), max(errors)))


def test_each_rank_merges_its_own_slices_for_the_sync(on_ranks, model_folder):
    for count, error in on_ranks(4, merged_on_each_rank, model_folder("moe"), "parallel.tp=4 parallel.ep=2"):
        assert count > 20 and error < 1e-6
