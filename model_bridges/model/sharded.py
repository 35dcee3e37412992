"""One rank's part of a model, in which each parameter knows the Hugging Face tensors that it holds."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from model_bridges import slices
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.lora import Lora, initial_adapter
from model_bridges.hf.tensor_files import CHUNK, Reader
from model_bridges.mapping import ExpertParallel, Piece, Rule, source_shapes
from model_bridges.model.layers.base import Adaptable
from model_bridges.model.layout import Layout
from model_bridges.model.stages import Stage, build_stages
from model_bridges.runtime import distributed, io_threads
from model_bridges.slices import TensorSlice
from model_bridges.spec import ModelSpec

LANGUAGE_MODEL_ONLY = ModelSpec()


class Destination(NamedTuple):
    """A chunk of a Hugging Face tensor, and the views that are to get its values."""

    name: str
    region: TensorSlice
    views: list[Tensor]


def fill(destinations: Sequence[Destination], read: Reader) -> None:
    """Load the destinations with the values that `read` returns, on several threads."""

    def fill_one(destination: Destination) -> None:
        values = read(destination.name, destination.region)
        for view in destination.views:
            # On its own, `copy_` would convert the dtype on the host, in new memory.
            view.copy_(values.to(view.device))

    io_threads.run_each(fill_one, destinations)


def check_adapters(lora: Lora | None, source: HFCheckpoint, layout: Layout) -> None:
    """Refuse a layout in which LoRA leaves a pipeline stage with nothing to train. No weights are read."""
    if lora is None:
        return
    adapted = lora.adapted_blocks(source.table)
    for blocks in layout.stages(source.architecture.blocks):
        if adapted.isdisjoint(blocks):
            raise UserError(
                f"The pipeline stage with the layers {list(blocks)} of {source.folder} has no adapter. Lower "
                "parallel.pp or parallel.interleave, or name more modules in model.lora_targets."
            )


@dataclass(frozen=True)
class Shard:
    """One of this rank's parameters, with the pieces of Hugging Face tensors that it holds."""

    parameter: nn.Parameter
    name: str
    """The Hugging Face name of the first tensor that the parameter is built from."""
    pieces: list[Piece]
    primary: bool
    """Whether this rank saves and syncs the pieces. Within one copy of the model, exactly one holder of each does."""

    def views(self, flat: Tensor, start: int = 0) -> Iterator[tuple[str, TensorSlice, Tensor]]:
        """Yield the Hugging Face name, the region and a view for each part of a tensor that `flat` holds.

        `flat` corresponds to the flattened parameter from element `start` on. It may be the weights, their gradient or
        an optimizer state. The distributed optimizer splits a parameter at an arbitrary element, not between rows.
        """
        offset = 0
        for local in slices.from_flat(self.parameter.shape, start, start + len(flat)):
            size = slices.volume(local)
            values = flat[offset : offset + size].view(slices.shape_of(local))
            offset += size
            for piece in self.pieces:
                common = slices.overlap(local, piece.local)
                if common is not None:
                    region = slices.carry(common, piece.local, piece.region)
                    view = values[slices.within(common, local)].view(slices.shape_of(region))
                    yield piece.name, region, view

    def prepare_fill(self, flats: Sequence[Tensor], start: int = 0) -> list[Destination]:
        """Return the destinations that give each of `flats` the same values, after zeroing any padding.

        Each of `flats`, and `start`, are as for `views`.
        """
        destinations = []
        for parts in zip(*(self.views(flat, start) for flat in flats), strict=True):
            name, region, _ = parts[0]
            for chunk in slices.cut(region, CHUNK):
                views = [view[slices.within(chunk, region)] for _, _, view in parts]
                destinations.append(Destination(name, chunk, views))
        # Padding belongs to no piece.
        if sum(slices.volume(destination.region) for destination in destinations) < len(flats[0]):
            for flat in flats:
                flat.zero_()
        return destinations


class ShardedModel:
    """This rank's pipeline stages, with their weights loaded from `source`. A rank reads only its own shards.

    The constructor is collective, and `arrange_ranks` must have been called for the layout. LoRA adapters
    start from `read_adapter`, or without it from `seed`.

    With `defer_rounded`, the trained parameters that would be rounded copies of their source are not loaded. The caller
    loads those together with their master weights, so that the source is read only once.

    A model with LoRA may have a `base`: another one with LoRA, in the same layout, whose frozen weights are those of
    `source`. It then uses that model's frozen parameters, and takes memory only for what it trains.
    """

    def __init__(
        self,
        source: HFCheckpoint,
        layout: Layout,
        dtype: torch.dtype,
        spec: ModelSpec = LANGUAGE_MODEL_ONLY,
        *,
        seed: int = 0,
        read_adapter: Reader | None = None,
        defer_rounded: bool = False,
        base: "ShardedModel | None" = None,
    ) -> None:
        check_adapters(spec.lora, source, layout)
        source = spec.parts_of(source)
        self.source = source
        self.architecture = source.architecture
        self.layout = layout
        self.dtype = dtype
        self.spec = spec
        self._seed = seed
        self._read_adapter = read_adapter
        self.stages = build_stages(source, layout, dtype, spec.heads, allocates=base is None)
        shared: set[nn.Parameter] = set()
        if base:
            for stage, base_stage in zip(self.stages, base.stages, strict=True):
                shared |= stage.take_frozen_parameters(base_stage)
        self.groups = self.stages[0].build.groups
        self.kernels = self.stages[0].build.kernels

        lora = spec.lora
        adapter_rules = list(lora.table(source.table)) if lora else []
        self.trained_shapes = source_shapes(self._trained_rules(adapter_rules))
        """The full shapes of the tensors that are trained, by Hugging Face name."""
        rules = {rule.parameter: rule for rule in (*source.table, *adapter_rules)}
        self.shards: list[Shard] = []
        for stage in self.stages:
            if lora:
                stage.add_adapters(lora, rules)
            if stage.vision_encoder:
                stage.vision_encoder.requires_grad_(spec.train_vision)
            for head in spec.heads if stage.post_process else ():
                stage.heads[head.name].requires_grad_(head.is_trained)
            for name, parameter in stage.global_parameters():
                if base and parameter not in shared:
                    parameter.data = parameter.new_empty(parameter.shape)
                self.shards.append(self._shard(parameter, rules[name]))

        self.deferred = self._rounded_parameters() if defer_rounded else set()
        """The parameters that `defer_rounded` has left to the caller."""
        with distributed.raise_on_all_ranks():
            destinations = []
            for shard in self.shards:
                if shard.parameter not in self.deferred and shard.parameter not in shared:
                    destinations += shard.prepare_fill([shard.parameter.detach().view(-1)])
            fill(destinations, self.read_initial)

    @property
    def reports_predictions(self) -> bool:
        """Whether this rank is the one that counts its data-parallel replica's predictions.

        Only the last pipeline stage has predictions, and its tensor- and context-parallel ranks all have the same.
        """
        return self.stages[-1].post_process and self.groups.tp_cp.rank() == 0

    def read_initial(self, name: str, region: TensorSlice) -> Tensor:
        """Return a region of the weights that training starts from: the checkpoint's, or an adapter's."""
        if name in self.source.shapes:
            return self.source.tensors.read(name, region)
        if self._read_adapter:
            return self._read_adapter(name, region)
        return initial_adapter(name, self.trained_shapes[name], self._seed)[slices.slices(region)]

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        """Disable the LoRA adapters inside the block, so that the model computes the base model."""
        layers = [layer for stage in self.stages for layer in _adapted_layers(stage)]
        try:
            for layer in layers:
                layer.adapter_enabled = False
            yield
        finally:
            for layer in layers:
                layer.adapter_enabled = True

    def copy_adapters(self) -> dict[Tensor, Tensor]:
        """Return a copy of the values of this rank's adapters, by parameter."""
        layers = [layer for stage in self.stages for layer in _adapted_layers(stage)]
        return {parameter: parameter.detach().clone() for layer in layers for parameter in layer.adapter.parameters()}

    @contextmanager
    def with_adapters(self, values: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """Compute with other values of the adapters inside the block. They are from `copy_adapters`."""
        # The parameters are views of the optimizer's buffers, so they get those same views back.
        current = {parameter: parameter.data for parameter in values}
        try:
            for parameter, other in values.items():
                parameter.data = other
            yield
        finally:
            for parameter, view in current.items():
                parameter.data = view

    def _rounded_parameters(self) -> set[nn.Parameter]:
        """Return the trained parameters that would be rounded copies of their source. This is collective."""
        trained = [shard for shard in self.shards if shard.parameter.requires_grad]
        # Reading one element may check a whole chunk of a checkpoint, so the data-parallel ranks divide the work.
        replicas = self.groups.dp_cp
        share = trained[replicas.rank() :: replicas.size()]
        with distributed.raise_on_all_ranks():
            are_rounded = io_threads.run_each(self._is_rounded, share)
        local_names = [shard.name for shard in itertools.compress(share, are_rounded)]
        names = set(itertools.chain(*distributed.gather(local_names)))
        return {shard.parameter for shard in trained if shard.name in names}

    def _is_rounded(self, shard: Shard) -> bool:
        """Return whether a parameter's dtype may not hold the values of its source exactly."""
        if shard.parameter.dtype == torch.float32:
            return False
        piece = shard.pieces[0]
        first_element = tuple(side[:1] for side in piece.region)
        return self.read_initial(piece.name, first_element).dtype != shard.parameter.dtype

    def _trained_rules(self, adapter_rules: list[Rule]) -> list[Rule]:
        """Return the rules of the adapters or else the language model, and of any other part that is trained."""
        source = self.source
        if adapter_rules:
            rules = list(adapter_rules)
        else:
            other_parts = (*source.encoder_rules, *itertools.chain(*source.head_rules.values()))
            rules = [rule for rule in source.table if rule not in other_parts]
        if self.spec.train_vision:
            rules += source.encoder_rules
        for head in self.spec.heads:
            if head.is_trained:
                rules += source.head_rules[head.name]
        return rules

    def _shard(self, parameter: nn.Parameter, rule: Rule) -> Shard:
        group = self.groups.ep if isinstance(rule, ExpertParallel) else self.groups.tp
        pieces = list(rule.pieces(group.rank(), group.size()))
        is_extra_replica = rule.dim is None and group.rank() != 0
        return Shard(parameter, rule.sources[0].name, pieces, primary=not rule.duplicate and not is_extra_replica)


def _adapted_layers(stage: Stage) -> list[Adaptable]:
    """Return a stage's linear layers that have an enabled adapter."""
    return [module for module in stage.modules() if isinstance(module, Adaptable) and module.adapter_enabled]
