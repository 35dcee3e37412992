"""LoRA in terms of Hugging Face tensors: which get adapters, and how those are sharded, initialised and merged."""

import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from model_bridges import slices
from model_bridges.mapping import ColumnParallel, ExpertParallel, Replicated, RowParallel, Rule, Source
from model_bridges.slices import TensorSlice

_ADAPTER_RULES: dict[type[Rule], tuple[type[Rule], type[Rule]]] = {
    ColumnParallel: (Replicated, ColumnParallel),
    RowParallel: (RowParallel, Replicated),
    ExpertParallel: (ExpertParallel, ExpertParallel),
}
"""How A and B are sharded, by how their weight is. For example, a weight that is sharded by output shards only B."""


def adapter_names(name: str) -> tuple[str, str]:
    """Return the names of the A and B matrices of a Hugging Face tensor."""
    stem = name.removesuffix(".weight")
    return f"{stem}.lora_A", f"{stem}.lora_B"


def layer_path(name: str) -> str:
    """Return a block's tensor name without its model's prefix or `.weight`, such as `layers.3.mlp.up_proj`."""
    return name[name.index("layers.") :].removesuffix(".weight")


def adaptable_sources(table: Iterable[Rule]) -> list[Source]:
    """Return the matrices in a weight table that can have an adapter."""
    return [source for rule in table if _is_adaptable(rule) for source in rule.sources]


def shortest_targets(paths: Collection[str], table: Iterable[Rule]) -> tuple[str, ...] | None:
    """Return the `Lora.targets` that select exactly the matrices with these layer paths."""
    by_module: dict[str, set[str]] = {}
    for source in adaptable_sources(table):
        path = layer_path(source.name)
        by_module.setdefault(re.sub(r"^layers\.\d+\.", "", path), set()).add(path)
    if all(in_all_layers.issubset(paths) for in_all_layers in by_module.values()):
        return None
    targets: list[str] = []
    for module, in_all_layers in by_module.items():
        targets += [module] if in_all_layers.issubset(paths) else in_all_layers.intersection(paths)
    return tuple(sorted(targets))


def _is_adaptable(rule: Rule) -> bool:
    """Return whether a parameter can have an adapter.

    Every linear layer of the blocks can. The embedding, the head, the MoE router and the shared expert's gate cannot.
    """
    is_sharded = rule.dim is not None
    return is_sharded and rule.parameter.startswith("decoder.layers.") and rule.parameter.endswith(".weight")


@dataclass(frozen=True)
class Lora:
    """The settings of LoRA, which trains `weight + scale * B @ A`.

    Each Hugging Face matrix, and each expert, has its own A `[rank, inputs]` and B `[outputs, rank]`.
    """

    rank: int
    alpha: float
    targets: tuple[str, ...] | None = None
    """The modules that have an adapter, or None for all that can. As in PEFT, each is the end of a module's path."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def may_adapt_experts(self) -> bool:
        """Whether the routed experts have adapters, if the model has experts."""
        if self.targets is None:
            return True
        return any(re.search(r"(^|\bexperts\.)(gate|up|gate_up|down)_proj$", target) for target in self.targets)

    def adapted_sources(self, rule: Rule) -> list[Source]:
        """Return the matrices of a parameter that have an adapter."""
        return [source for source in adaptable_sources([rule]) if self._is_target(layer_path(source.name))]

    def adapted_blocks(self, base: Iterable[Rule]) -> set[int]:
        """Return the numbers of the blocks that have an adapter, given the base model's weight table."""
        paths = [layer_path(source.name) for rule in base for source in self.adapted_sources(rule)]
        return {int(path.split(".")[1]) for path in paths}

    def targets_problem(self, base: Sequence[Rule]) -> str | None:
        """Return a message if a target fits no matrix in the base model's weight table, or only half of one."""
        paths = {layer_path(source.name) for source in adaptable_sources(base)}
        for target in self.targets or ():
            halved = [path for path in paths if any(_ends_with(half, target) for half in _halves(path))]
            if not all(map(self._is_target, halved)):
                return f"The experts' gate_proj and up_proj are one matrix, so name both or neither, not only {target}."
            if not halved and not any(_ends_with(path, target) for path in paths):
                modules = ", ".join(sorted({path.rpartition(".")[2] for path in paths}))
                return f"No layer that can have an adapter is named `{target}`. This model has {modules}."
        return None

    def table(self, base: Iterable[Rule]) -> Iterator[Rule]:
        """Yield the weight table of the adapters, given that of the base model."""
        for rule in base:
            pairs = [self._adapter_sources(source) for source in self.adapted_sources(rule)]
            if not pairs:
                continue
            # Sections of one matrix, such as DeltaNet's q, k and v, share their A.
            a_sources = dict.fromkeys(a for a, _ in pairs)
            b_sources = [b for _, b in pairs]
            a_rule, b_rule = _ADAPTER_RULES[type(rule)]
            layer = rule.parameter.removesuffix(".weight")
            yield a_rule.of(f"{layer}.adapter.a", *a_sources)
            yield b_rule.of(f"{layer}.adapter.b", *b_sources)

    def merge(self, name: str, region: TensorSlice, base: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        """Return `base + scale * b @ a` in `dtype`.

        `base` holds `region` of the tensor `name`, and `a` and `b` hold the regions that `adapter_regions` returns.
        """
        merged = (b.float() @ a.float()).mul_(self.scale).add_(base)
        if dtype == torch.bfloat16:
            return _round_stochastically(merged, seed_text=f"{name} {region}")
        return merged.to(dtype)

    def adapter_regions(self, region: TensorSlice) -> tuple[TensorSlice, TensorSlice]:
        """Return the regions of A and of B whose product is this region of a weight."""
        *experts, outputs, inputs = region
        a_region = (*experts, range(self.rank), inputs)
        b_region = (*experts, outputs, range(self.rank))
        return a_region, b_region

    def _is_target(self, path: str) -> bool:
        if self.targets is None:
            return True

        def is_named(module: str) -> bool:
            return any(_ends_with(module, target) for target in self.targets or ())

        halves = _halves(path)
        return is_named(path) or (bool(halves) and all(map(is_named, halves)))

    def _adapter_sources(self, source: Source) -> tuple[Source, Source]:
        """Return the A and B of a source. B covers the same rows as the source."""
        a_name, b_name = adapter_names(source.name)
        a_region, b_region = self.adapter_regions(slices.whole(source.shape))
        a = Source(a_name, slices.shape_of(a_region))
        b = replace(source, name=b_name, shape=slices.shape_of(b_region))
        return a, b


def _ends_with(path: str, target: str) -> bool:
    """Return whether a target names the module at a layer path. A whole path may start with the model's prefix."""
    return f".{path}".endswith("." + re.sub(r"^(model\.|language_model\.)+", "", target))


def _halves(path: str) -> list[str]:
    """Return the two modules that the experts' fused `gate_up_proj` stands for, or none for another path."""
    if not path.endswith(".gate_up_proj"):
        return []
    return [path.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj")]


def initial_adapter(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """Return the initial values of a whole adapter matrix, which therefore do not depend on the parallel layout.

    As in PEFT, B is zero and A is uniform within plus or minus 1 / sqrt(inputs).
    """
    if name.endswith("lora_B"):
        return torch.zeros(()).expand(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return (2 * torch.rand(shape, generator=generator) - 1) / shape[-1] ** 0.5


def _round_stochastically(values: Tensor, seed_text: str) -> Tensor:
    """Round float32 to bf16, away from zero with the probability of the dropped fraction. It overwrites `values`.

    The base weights are already bf16, so rounding to the nearest value would undo every change below half a step. The
    random numbers depend only on `seed_text`, so the same adapters always give the same weights.
    """
    generator = torch.Generator(values.device).manual_seed(zlib.crc32(seed_text.encode()))
    # bf16 is the upper half of a float32. Add noise to the lower half, which may carry, and then clear that half.
    bits = values.view(torch.int32)
    bits += torch.randint(1 << 16, bits.shape, generator=generator, dtype=torch.int32, device=values.device)
    return bits.bitwise_and_(~0xFFFF).view(torch.float32).bfloat16()
