"""These functions measure a trainer against the reference. All ranks call them; only rank 0 has the reference."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from megatron_rl.algorithms.loss import PolicyLoss
from megatron_rl.algorithms.samples import Sample
from megatron_rl.cli.verification.reference import Outcome, Reference
from megatron_rl.training import packing, passes
from megatron_rl.training.prefixes import Tree
from megatron_rl.training.trainer import Trainer
from megatron_rl.training.update import Update
from megatron_rl.weight_sync.check import bare_name
from model_bridges import slices
from model_bridges.runtime import distributed


@dataclass(frozen=True)
class Errors:
    logprobs: NDArray[np.float32]
    """The absolute difference for each sampled token, `[tokens]`."""
    gradients: dict[str, tuple[float, float]]
    """For each tensor, the squared norms of the difference and of the reference."""

    def relative(self, names: Sequence[str] | None = None) -> float:
        difference, reference = np.sum([self.gradients[name] for name in names or self.gradients], axis=0)
        return math.sqrt(difference / reference) if reference else math.inf if difference else 0.0

    def worst_tensor(self) -> str:
        return max(self.gradients, key=lambda name: np.nan_to_num(self.relative([name]), nan=math.inf))


def between(outcome: Outcome, expected: Outcome) -> Errors:
    gradients = {name: _squares([(outcome.gradients[name], x)]) for name, x in expected.gradients.items()}
    return Errors(np.abs(np.concatenate(outcome.logprobs) - np.concatenate(expected.logprobs)), gradients)


def measure(trainer: Trainer, samples: Sequence[Sample], expected: Outcome | None) -> Errors:
    logprobs = np.concatenate(trainer_logprobs(trainer, samples))
    (mini,) = Update(trainer).prepare(samples, PolicyLoss(trainer.config.algorithm))
    trainer.backward(mini.micro, mini.finish)
    wanted, gradients = (
        distributed.gather(expected.logprobs if expected else [])[0],
        expected.gradients if expected else None,
    )
    return Errors(np.abs(logprobs - np.concatenate(wanted)), gradient_errors(trainer, gradients))


def trainer_logprobs(trainer: Trainer, samples: Sequence[Sample]) -> list[NDArray[np.float32]]:
    work = trainer.prepare([replace(sample, group=index) for index, sample in enumerate(samples)])
    local: dict[int, NDArray[np.float32]] = {}
    for batch, logprobs in zip(work.batches, trainer.logprobs(work), strict=False):
        parts = logprobs.cpu().split([sample.trajectory.sampled_tokens for sample in batch.samples])
        local |= {sample.group: part.numpy() for sample, part in zip(batch.samples, parts, strict=False)}
    found = {index: values for part in distributed.gather(local) for index, values in part.items()}
    return [found[index] for index in range(len(samples))]


def gradient_errors(trainer: Trainer, expected: dict[str, Tensor] | None) -> dict[str, tuple[float, float]]:
    """`Errors.gradients` for the reduced gradients. A tensor that several ranks hold is checked on each."""
    held: dict[str, list[tuple[slices.TensorSlice, Tensor]]] = {}
    for slot in trainer.optimizer.slots:
        for name, box, view in slot.views(slot.gradient):
            held.setdefault(name, []).append((box, view))
    squared_norms = []
    for name, shape in trainer.model.trained_shapes.items():
        whole = expected[bare_name(name)].contiguous() if expected else torch.empty(shape)
        dist.broadcast(whole, src=0)
        squared_norms.append(_squares([(view, whole[slices.slices(box)]) for box, view in held.get(name, ())]))
    return dict(
        zip(
            map(bare_name, trainer.model.trained_shapes),
            np.sum(distributed.gather(squared_norms), axis=0).tolist(),
            strict=True,
        )
    )


def first_difference(trainer: Trainer, sample: Sample, reference: Reference | None, tolerance: float) -> str | None:
    """The first layer whose output is off by more than the relative tolerance, in a forward pass of one sample."""
    model, ids = trainer.model, sample.trajectory.token_ids
    expected = distributed.gather(reference.streams(sample.trajectory) if reference else [])[0]
    batch = packing.pack([Tree([sample], [0])], model.layout.tp * model.layout.cp)
    tp, cp = model.groups.tp, model.groups.cp
    rows = (torch.arange(len(batch.tokens)) - (len(batch.tokens) - len(ids))).chunk(cp.size())[cp.rank()]
    rows = rows.chunk(tp.size())[tp.rank()] if model.layout.sequence else rows
    wrong = set()

    def check(number: int, _layer: Any, _inputs: Any, outputs: tuple[Tensor, Tensor]) -> None:
        for index, stream in ((number - 1, outputs[0]), (number, outputs[0] + outputs[1])):
            difference, wanted = _squares([(stream[rows >= 0, 0], expected[index][rows[rows >= 0]])])
            if not difference <= tolerance**2 * wanted:
                wrong.add(index)

    with contextlib.ExitStack() as stack:
        for layer in (layer for stage in model.stages for layer in stage.decoder.layers):
            stack.enter_context(layer.register_forward_hook(functools.partial(check, layer.layer_number)))
        passes.logprobs(model, [batch] * model.layout.micro_batches(1), 1.0)
    first = min(set().union(*distributed.gather(wrong)), default=None)
    if not first:
        return None if first is None else "the vision encoder" if sample.trajectory.images else "the embedding"
    block, is_mlp = divmod(first - 1, 2)
    mixer = "attention" if model.architecture.mixers[block] == "*" else "Gated DeltaNet"
    return f"layer {block} ({'MLP' if is_mlp else mixer})"


def _squares(pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    """The squared norms of the pairs' differences and of their second tensors. Parts go to the device in turn."""
    difference = reference = 0.0
    for pair in pairs:
        for parts in zip(*(x.reshape(-1).split(1 << 22) for x in pair), strict=True):
            found, expected = (part.to(distributed.device()).float() for part in parts)
            difference += float(torch.linalg.vector_norm(found - expected, dtype=torch.float64)) ** 2
            reference += float(torch.linalg.vector_norm(expected, dtype=torch.float64)) ** 2
    return difference, reference
