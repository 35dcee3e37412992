"""This module defines LoRA on Hugging Face tensors: which get adapters, and how those are sharded, start and merge."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from model_bridges import slices
from model_bridges.mapping import ColumnParallel, ExpertParallel, Replicated, RowParallel, Rule, Source
from model_bridges.slices import TensorSlice


def adapter_names(name: str) -> tuple[str, str]:
    stem = name.removesuffix(".weight")
    return f"{stem}.lora_A", f"{stem}.lora_B"


def is_adapted(rule: Rule) -> bool:
    """Whether LoRA adapts it: every linear layer of the blocks, but not the embedding, the head or the MoE gates."""
    return rule.dim is not None and rule.parameter.startswith("decoder.layers.") and rule.parameter.endswith(".weight")


@dataclass(frozen=True)
class Lora:
    """`weight + scale * B @ A`, with an A and a B for each Hugging Face matrix and each expert."""

    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def table(self, base: Iterable[Rule]) -> Iterator[Rule]:
        """The adapters' weight table. The adapter on the side that is cut is cut with it, and the other is whole."""
        kinds = {
            ColumnParallel: (Replicated, ColumnParallel),
            RowParallel: (RowParallel, Replicated),
            ExpertParallel: (ExpertParallel, ExpertParallel),
        }
        for rule in filter(is_adapted, base):
            a, b = zip(*map(self._sources, rule.sources), strict=True)
            stem, (a_kind, b_kind) = rule.parameter.removesuffix("weight"), kinds[type(rule)]
            yield a_kind.of(f"{stem}adapter.a", *dict.fromkeys(a))
            yield b_kind.of(f"{stem}adapter.b", *b)

    def merge(self, name: str, box: TensorSlice, base: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        """`base + scale * b @ a`, where `base` is the `box` of tensor `name`, and `a` and `b` its `adapter_boxes`."""
        merged = (b.float() @ a.float()).mul_(self.scale).add_(base)
        return _round_without_bias(merged, f"{name} {box}") if dtype == torch.bfloat16 else merged.to(dtype)

    def adapter_boxes(self, box: TensorSlice) -> tuple[TensorSlice, TensorSlice]:
        return (*box[:-2], range(self.rank), box[-1]), (*box[:-1], range(self.rank))

    def _sources(self, source: Source) -> tuple[Source, Source]:
        a, b = adapter_names(source.name)
        a_box, b_box = self.adapter_boxes(slices.whole(source.shape))
        return Source(a, slices.shape_of(a_box)), replace(source, name=b, shape=slices.shape_of(b_box))


def initial_adapter(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """An adapter's first values, under any layout. As in PEFT, B is zero and A is uniform within 1 / sqrt(inputs)."""
    if name.endswith("lora_B"):
        return torch.zeros(()).expand(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return (2 * torch.rand(shape, generator=generator) - 1) / shape[-1] ** 0.5


def _round_without_bias(values: Tensor, place: str) -> Tensor:
    """Round to bf16 stochastically: upwards with the probability of the dropped fraction.

    The base weights are already bf16, so rounding to the nearest would undo every change below half a step. The random
    numbers depend only on the place, so the same adapters always give the same weights.
    """
    generator = torch.Generator(values.device).manual_seed(zlib.crc32(place.encode()))
    bits = values.view(torch.int32)
    bits += torch.randint(1 << 16, bits.shape, generator=generator, dtype=torch.int32, device=values.device)
    return bits.bitwise_and_(-(1 << 16)).view(torch.float32).bfloat16()
