"""Run `verify` on made-up samples, and decide whether the trainer agrees with transformers.

In float32 the errors must be below fixed tolerances. In bf16 and FP8 they are compared with a baseline: the errors that
transformers itself has in that precision, against its own float32 results.
"""

import logging
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_rl.algorithms.samples import Sample
from megatron_rl.cli.verification import comparison, fp8
from megatron_rl.cli.verification.comparison import Errors
from megatron_rl.cli.verification.reference import Outcome, Reference
from megatron_rl.cli.verification.samples import make_image_samples, make_samples
from megatron_rl.config import AlgorithmConfig, Config
from megatron_rl.config.loading import validate
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.planning import costs, gpu_memory
from megatron_rl.run import early_checks
from megatron_rl.run.fitting import Hardware
from megatron_rl.run.starting import checked_layout, starting_model
from megatron_rl.training.model_spec import resolve_model_spec
from megatron_rl.training.trainer import Trainer
from megatron_rl.utils.progress import phase
from model_bridges import kernels
from model_bridges.errors import RunError, UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.tensor_files import SafetensorsFolder
from model_bridges.kernels import patches
from model_bridges.runtime import distributed

LOGPROB_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-3
BF16_FACTOR = 1.5
"""In bf16 or FP8, our errors may be this many times the baseline's."""
BF16_FACTOR_BY_KIND = 3.0
"""The same for one kind of weight by itself. It is larger, because a few numbers give a noisy estimate."""
BF16_LAYER_TOLERANCE = 0.05
"""After a failure in bf16 or FP8, a layer is named if its output has a larger relative error than this."""
logger = logging.getLogger(__name__)


class _Check(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def passes(self) -> bool:
        return self.error <= self.limit


def verify(model: str, overrides: Sequence[str]) -> None:
    """Compare the trainer with transformers on the model at `model`. This is collective.

    Print each error with its limit. If one is too large, raise a `RunError` that names the first layer to differ.
    """
    with tempfile.TemporaryDirectory() as scratch:
        values = {"model": {"path": model, "dtype": "float32"}, "output_dir": scratch, "data": {"train": "unused"}}
        config = validate(Config, values, overrides, "verify")
        distributed.join()
        # The reference computes one update of plain GRPO, so no override may change that.
        fixed = {
            "output_dir": Path(distributed.broadcast(scratch)),
            "algorithm": AlgorithmConfig(),
            "train": config.train.model_copy(update={"updates_per_step": 1}),
        }
        _verify(config.model_copy(update=fixed))


def _verify(config: Config) -> None:
    """Compare the trainer with transformers. This is collective."""
    if config.model.lora_rank or config.model.adapter:
        raise UserError(
            "verify compares the model's weights, not adapters. Leave out model.lora_rank and model.adapter."
        )
    # Like `sft`, this needs a trainer and no engine.
    early_checks.check_training(config, Hardware(), "sft")
    source = starting_model(config)
    if not isinstance(source.origin, SafetensorsFolder):
        raise UserError(f"transformers cannot read the checkpoint {config.model.path}. Export it, and verify that.")
    layout = checked_layout(config, source.architecture, distributed.size())

    samples = make_samples(source.architecture.vocab, config.seed)
    # After a failure, one sample of text and one with images are followed through the layers.
    traced_samples = [samples[0]]
    has_images = config.model.train_vision or source.vision_problem() is None
    if has_images:
        shape = source.image_format("model.train_vision is set").shape
        samples += make_image_samples(source.architecture.vocab, shape, config.seed)
        traced_samples.append(samples[-1])

    reference = expected = baseline = None
    with phase("Running transformers"):
        if distributed.rank() == 0:
            plain_source = _without_fp8(source, config.output_dir)
            reference, expected = _run_reference(config, plain_source, samples)
            if config.model.dtype != "float32":
                baseline = _baseline_errors(config, plain_source, samples, expected)
    baseline = distributed.broadcast(baseline)

    settings = TrainerSettings.of(config)
    trainer = Trainer(settings, layout, source, spec=resolve_model_spec(settings, source, has_images=has_images))
    trainer.warm_up()
    logger.info(
        "Verifying %s in %s on %d rank(s) with %s. Kernels: %s.",
        "text, images and video" if has_images else "text",
        config.model.dtype,
        distributed.size(),
        layout.describe(),
        trainer.describe_kernels(),
    )
    errors = comparison.measure(trainer, samples, expected)
    checks = _float32_checks(errors) if baseline is None else _baseline_checks(errors, baseline)
    if distributed.rank() == 0:
        for check in checks:
            verdict = "ok" if check.passes else "FAIL"
            print(f"{verdict:4} {check.name}: {check.error:.2e} (limit {check.limit:.2e})")
    if not all(check.passes for check in checks):
        location = _locate_difference(trainer, traced_samples, reference)
        raise RunError(
            f"The model differs from transformers'. {location}; the worst gradient is {errors.worst_tensor()}."
        )
    logger.info("The log-probs and all %d gradients agree with transformers.", len(errors.gradients))


def _without_fp8(source: HFCheckpoint, scratch: Path) -> HFCheckpoint:
    """Return the model for transformers to load. For one in FP8, that is a bf16 copy in `scratch`."""
    if not source.is_dequantized:
        return source
    folder = scratch / "dequantized"
    logger.info("transformers gets the dequantized weights, which are written to %s.", folder)
    source.write(folder)
    return HFCheckpoint(folder, SafetensorsFolder(folder))


def _run_reference(config: Config, source: HFCheckpoint, samples: Sequence[Sample]) -> tuple[Reference, Outcome]:
    """Run transformers in float32. Return its model, moved to host memory, and its results."""
    # A float32 weight and its gradient take 8 bytes, and the rest is a margin for activations.
    fits_on_device = gpu_memory.available_bytes() > 12 * costs.parameters(source.architecture)
    device = distributed.device() if fits_on_device else torch.device("cpu")
    reference = Reference(source.folder, torch.float32, device, train_vision=config.model.train_vision)
    expected = reference.differentiate(samples, config.rollout.temperature)
    reference.model.cpu()
    return reference, expected


def _baseline_errors(config: Config, source: HFCheckpoint, samples: Sequence[Sample], expected: Outcome) -> Errors:
    """Run transformers in the config's precision, and return its errors against its float32 results."""
    # transformers calls FLA too, which would otherwise tune its kernels for minutes.
    patches.tune_in_parallel()
    delta_net = source.architecture.delta_net
    if delta_net and distributed.device().type == "cuda":
        kernels.select(distributed.device(), torch.bfloat16).warm_up(delta_net, ranks=1)
    rounded = Reference(source.folder, torch.bfloat16, distributed.device(), train_vision=config.model.train_vision)
    if config.model.fp8:
        fp8.emulate(rounded.model, scale_per_row=config.model.linear == "megatron")
    return comparison.between(rounded.differentiate(samples, config.rollout.temperature), expected)


def _float32_checks(errors: Errors) -> list[_Check]:
    worst = errors.worst_tensor()
    return [
        _Check("largest log-prob difference", float(errors.logprobs.max()), LOGPROB_TOLERANCE),
        _Check(f"largest relative gradient error ({worst})", errors.relative([worst]), GRADIENT_TOLERANCE),
    ]


def _baseline_checks(errors: Errors, baseline: Errors) -> list[_Check]:
    # A kind is the same weight in all layers and experts, such as `layers.*.mlp.up_proj.weight`.
    names_by_kind: dict[str, list[str]] = {}
    for name in errors.gradients:
        kind = re.sub(r"\.\d+\.", ".*.", name)
        names_by_kind.setdefault(kind, []).append(name)
    ratios = {kind: errors.relative(names) / baseline.relative(names) for kind, names in names_by_kind.items()}
    worst_kind = max(ratios, key=lambda kind: ratios[kind])
    worst_names = names_by_kind[worst_kind]
    logprob_limit = BF16_FACTOR * float(baseline.logprobs.mean())
    kind_limit = BF16_FACTOR_BY_KIND * baseline.relative(worst_names)
    return [
        _Check("mean log-prob difference", float(errors.logprobs.mean()), logprob_limit),
        _Check("relative gradient error", errors.relative(), BF16_FACTOR * baseline.relative()),
        _Check(f"relative gradient error of {worst_kind}", errors.relative(worst_names), kind_limit),
    ]


def _locate_difference(trainer: Trainer, samples: Sequence[Sample], reference: Reference | None) -> str:
    """Return a clause that says where the trainer first differs from the reference. This is collective."""
    tolerance = LOGPROB_TOLERANCE if trainer.config.model.dtype == "float32" else BF16_LAYER_TOLERANCE
    for sample in samples:
        layer = comparison.first_difference(trainer, sample, reference, tolerance)
        if layer:
            return f"The first to differ is {layer}"
    return "Each layer's output agrees on a single sample"
