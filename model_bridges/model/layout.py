"""The parallel layout of a model over ranks, and the checks that it can work."""

import itertools
import math
from dataclasses import dataclass, replace

from model_bridges.architecture import Architecture
from model_bridges.errors import UserError

_SIZES = ("tp", "pp", "cp", "ep", "interleave")
"""The fields of a `Layout` that are degrees of parallelism."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The degrees of tensor, pipeline, context and expert parallelism. The remaining ranks are data parallel."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    sequence: bool = False
    """Whether the tensor-parallel ranks also divide the residual stream by token (sequence parallelism)."""
    interleave: int = 1
    """The number of virtual pipeline stages per rank."""
    stage_layers: tuple[int, ...] | None = None
    """The number of blocks in each stage. By default they are divided evenly."""

    @property
    def model_ranks(self) -> int:
        """Return the number of ranks that work on one micro-batch together."""
        return self.tp * self.pp * self.cp

    def stages(self, blocks: int) -> list[range]:
        """Return the blocks of each pipeline stage, including virtual ones."""
        if self.stage_layers:
            sizes = list(self.stage_layers)
        else:
            count = self.pp * self.interleave
            size, spare = divmod(blocks, count)
            # Spare blocks go to the early stages, since the last one also has the head.
            sizes = [size + 1 if stage < spare else size for stage in range(count)]
        boundaries = itertools.accumulate(sizes, initial=0)
        return [range(start, stop) for start, stop in itertools.pairwise(boundaries)]

    def blocks_on(self, pp_rank: int, blocks: int) -> tuple[int, ...]:
        """Return the blocks of all the stages on one pipeline rank."""
        local_stages = self.stages(blocks)[pp_rank :: self.pp]
        return tuple(itertools.chain(*local_stages))

    def beside(self, model: Architecture) -> "Layout":
        """Return this layout for another model on the same ranks, such as a teacher.

        `ep` is dropped if that model has no experts, and `stage_layers` if it has a different number of blocks.
        """
        stage_layers_fit = self.stage_layers and sum(self.stage_layers) == model.blocks
        return replace(
            self,
            ep=self.ep if model.experts else 1,
            stage_layers=self.stage_layers if stage_layers_fit else None,
        )

    def micro_batches(self, needed: int) -> int:
        """Return the number of micro-batches to run, which is at least `needed`."""
        if self.interleave == 1:
            return needed
        # A virtual pipeline runs rounds of `pp` micro-batches, and deadlocks on a single round of varied shapes.
        rounds = max(2, math.ceil(needed / self.pp))
        return rounds * self.pp

    def check(self, model: Architecture, ranks: int) -> None:
        """Raise a `UserError` that suggests the nearest valid layout, if this one cannot work."""
        problem = self.problem(model, ranks)
        if problem is None:
            return
        valid = [layout for layout in self.alternatives(ranks) if layout.problem(model, ranks) is None]
        nearest = min(valid, key=self._distance)
        raise UserError(
            f"{problem}. The nearest valid layout on {ranks} rank(s) is {nearest.describe(instead_of=self)}."
        )

    def problem(self, model: Architecture, ranks: int) -> str | None:
        """Return a sentence about the first constraint that this layout breaks, or None if it is valid."""
        return (
            self._width_problem(model)
            or self._pipeline_problem(model)
            or self._experts_problem(model)
            or self._ranks_problem(ranks)
        )

    def alternatives(self, ranks: int) -> list["Layout"]:
        """Return the layouts that fit this number of ranks. Not all of them suit a given model."""
        divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
        layouts = []
        for tp, pp, cp, ep in itertools.product(divisors, repeat=4):
            if ranks % (tp * pp * cp) != 0:
                continue
            for interleave in {1, self.interleave}:
                layouts.append(Layout(tp=tp, pp=pp, cp=cp, ep=ep, sequence=tp > 1, interleave=interleave))
        return layouts

    def describe(self, instead_of: "Layout | None" = None) -> str:
        """Return the layout as command-line overrides, including those that undo what `instead_of` has set."""
        other = instead_of or self
        settings = [f"tp={self.tp}", f"pp={self.pp}"]
        for name in ("cp", "ep", "interleave"):
            if getattr(self, name) > 1 or getattr(other, name) > 1:
                settings.append(f"{name}={getattr(self, name)}")
        if self.sequence and other.tp > 1 and not other.sequence:
            settings.append("sequence=true")
        if other.stage_layers and not self.stage_layers:
            settings.append("stage_layers=null")
        return " ".join(f"parallel.{setting}" for setting in settings)

    def _width_problem(self, model: Architecture) -> str | None:
        """Check that tensor and context parallelism can divide the heads and the matrices."""
        attention = model.attention
        head_ranks = self.tp * self.cp
        setting = f"parallel.tp={self.tp}"
        if self.cp > 1:
            setting += f" x parallel.cp={self.cp}"
        if attention.heads % head_ranks:
            return f"{setting} does not divide the {attention.heads} attention heads"
        for count in (self.tp, head_ranks):
            if attention.kv_heads % count and count % attention.kv_heads:
                return f"{setting} is neither a divisor nor a multiple of the {attention.kv_heads} key-value heads"
        if model.delta_net and model.delta_net.key_heads % head_ranks:
            return f"{setting} does not divide the {model.delta_net.key_heads} Gated DeltaNet key heads"
        widths = {"MLP width": model.mlp, "key width": attention.kv_rows}
        if model.experts:
            widths["shared expert's width"] = model.experts.shared_width
        for name, size in widths.items():
            if size % self.tp:
                return f"parallel.tp={self.tp} does not divide the {name}, {size}"
        return None

    def _pipeline_problem(self, model: Architecture) -> str | None:
        stages = self.pp * self.interleave
        if stages > model.blocks:
            return f"parallel.pp={self.pp} makes {stages} stages, more than the model's {model.blocks} layers"
        if self.interleave > 1 and self.pp == 1:
            return "parallel.interleave needs parallel.pp above 1"
        if self.stage_layers and (len(self.stage_layers) != stages or sum(self.stage_layers) != model.blocks):
            return f"parallel.stage_layers must be {stages} numbers that add up to the model's {model.blocks} layers"
        return None

    def _experts_problem(self, model: Architecture) -> str | None:
        if self.ep > 1 and not model.experts:
            return f"parallel.ep={self.ep} needs a model with experts"
        if model.experts and model.experts.count % self.ep:
            return f"parallel.ep={self.ep} does not divide the {model.experts.count} experts"
        if model.experts and self.tp > 1 and not self.sequence:
            return "a model with experts needs parallel.sequence when parallel.tp is above 1"
        return None

    def _ranks_problem(self, ranks: int) -> str | None:
        if ranks % self.model_ranks:
            return (
                f"parallel.tp x pp x cp = {self.model_ranks} does not divide the {ranks} rank(s) that were started "
                f"(start a multiple of it, as with `torchrun --nproc-per-node {self.model_ranks}`)"
            )
        stage_ranks = ranks // self.pp
        if stage_ranks % self.ep:
            return f"parallel.ep={self.ep} does not divide the {stage_ranks} rank(s) of each pipeline stage"
        return None

    def _distance(self, other: "Layout") -> float:
        """Return how different two layouts are: the sum of the factors by which their sizes differ."""
        pairs = [(getattr(self, name), getattr(other, name)) for name in _SIZES]
        return sum(max(a / b, b / a) for a, b in pairs)
