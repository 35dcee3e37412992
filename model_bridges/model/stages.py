"""Build the pipeline stages: Megatron's HybridModel with our layers in it, which read a `PrefixTreeBatch`."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.hybrid.hybrid_block import HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerConfig
from torch import Tensor, nn

from model_bridges import kernels
from model_bridges.architecture import Architecture
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.lora import Lora
from model_bridges.mapping import Rule
from model_bridges.model.layers.adapters import adapter_for
from model_bridges.model.layers.attention import Attention
from model_bridges.model.layers.base import Adaptable, Batch, Build
from model_bridges.model.layers.context import local_part
from model_bridges.model.layers.delta_net import GatedDeltaNet
from model_bridges.model.layers.head import Head, OutputHead
from model_bridges.model.layers.linear import embed
from model_bridges.model.layers.mlp import MLP
from model_bridges.model.layers.moe import MixtureOfExperts, Router
from model_bridges.model.layers.norm import StreamNorm
from model_bridges.model.layers.recomputation import Recomputation
from model_bridges.model.layers.rotary import Rotary
from model_bridges.model.layers.stack import Layer, Stack
from model_bridges.model.layers.vision import VisionEncoder
from model_bridges.model.layout import Layout
from model_bridges.prefix_tree import PrefixTreeBatch
from model_bridges.runtime import cpu_support, distributed
from model_bridges.spec import OUTPUT_HEAD, HeadSpec

_LAYER_INDEX = re.compile(r"(?<=^decoder\.layers\.)\d+")
"""Matches the index in a parameter's name, such as the 3 in `decoder.layers.3.norm.weight`."""


class Stage(HybridModel):
    """Pipeline stage number `index`, counting virtual stages. Its weights are uninitialised until they are loaded.

    The first stage also has the embedding and, if `source` has it, the vision encoder. The last stage also has the
    final norm, the modules of `heads` and, if `source` has it, the language-model head's weight.
    """

    def __init__(
        self, build: Build, layout: Layout, index: int, source: HFCheckpoint, heads: Sequence[HeadSpec]
    ) -> None:
        model = build.architecture
        stages = layout.stages(model.blocks)
        virtual_stage, pp_rank = divmod(index, layout.pp)
        super().__init__(
            build.config,
            _stack_spec(build),
            vocab_size=model.padded_vocab(layout.tp),
            max_sequence_length=model.max_positions,
            hybrid_layer_pattern="|".join(model.layers(blocks) for blocks in stages),
            pre_process=index == 0,
            post_process=index == len(stages) - 1,
            share_embeddings_and_output_weights=model.tied and source.has_lm_head,
            pg_collection=build.groups,
            vp_stage=virtual_stage if layout.interleave > 1 else None,
        )
        if self.post_process and not source.has_lm_head:
            # Megatron always builds this layer.
            del self.output_layer
        # For router replay, a rank is given the routes of its own blocks only.
        local_blocks = layout.blocks_on(pp_rank, model.blocks)
        for module in self.decoder.modules():
            if isinstance(module, Router):
                module.routes_column = local_blocks.index(module.routes_column)
        self.build = build
        self.rotary = Rotary(model.attention.rotary)
        self.vision_encoder = VisionEncoder(build, source.images) if source.images and self.pre_process else None
        self.heads = nn.ModuleDict({head.name: head.make_module(build) for head in heads if self.post_process})

    def forward(self, tree: PrefixTreeBatch, recomputation: Recomputation, routes: Tensor | None) -> Tensor:
        """Run the stage's layers, and return the hidden states of this rank's tokens, `[tokens, 1, hidden]`.

        It is collective, and the batch's length must be a multiple of TP x CP. For router replay, `routes` has the
        experts of the whole batch, `[tokens, this rank's blocks, top_k]`.
        """
        # Megatron's pipeline schedule has stored the previous stage's output in `input_tensor`.
        stream = self._embed(tree) if self.pre_process else self.decoder.input_tensor
        if routes is not None:
            routes = self.in_stream(routes)
        cos, sin = self.rotary(local_part(tree.positions, self.build.groups.cp))
        return self.decoder(stream, Batch(tree, cos, sin, routes, recomputation))

    def in_stream(self, x: Tensor) -> Tensor:
        """Select from `[tokens, ...]` the tokens that this rank's residual stream holds."""
        x = local_part(x, self.build.groups.cp)
        return local_part(x, self.build.groups.tp) if self.config.sequence_parallel else x

    def take_frozen_parameters(self, other: "Stage") -> set[nn.Parameter]:
        """Use the frozen parameters of the same stage of another model, in place of those with their names.

        Return the parameters that both now hold. They are the same objects, so they also move to the host together.
        """
        own_names = {name for name, _ in self.named_parameters()}
        shared = set()
        for name, parameter in other.named_parameters():
            if name in own_names and not parameter.requires_grad:
                module_name, _, attribute = name.rpartition(".")
                setattr(self.get_submodule(module_name), attribute, parameter)
                shared.add(parameter)
        return shared

    def add_adapters(self, lora: Lora, rules: Mapping[str, Rule]) -> None:
        """Give the targeted layers their LoRA adapters, and freeze everything else. `rules` is keyed by parameter."""
        self.requires_grad_(False)
        layers_by_weight = {module.weight: module for module in self.modules() if isinstance(module, Adaptable)}
        # The list is made first, because the loop adds parameters.
        for name, weight in list(self.global_parameters()):
            if lora.adapted_sources(rules[name]):
                layer = layers_by_weight[weight]
                layer.adapter = adapter_for(rules[name], weight, self.build, lora)
                layer.adapter_enabled = True

    @property
    def head_weight(self) -> Tensor:
        """Return this rank's rows of the output projection, `[padded vocab / tp, hidden]`."""
        if self.share_embeddings_and_output_weights:
            return self.shared_embedding_or_output_weight()
        return self.output_layer.weight

    def head(self, hidden: Tensor, positions: Tensor, targets: Tensor, temperature: float) -> OutputHead:
        """Return the predictions for `targets`, from the last stage's output at `positions`. It is collective."""
        if OUTPUT_HEAD in self.heads:
            return self.heads[OUTPUT_HEAD](hidden, positions)
        return Head(self.build, self.head_weight, hidden, positions, targets, temperature)

    def global_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the parameters under their names in the weight table, which numbers the layers across all stages."""
        first_layer = self.decoder.layers[0].layer_number - 1
        for name, parameter in self.named_parameters():
            global_name = _LAYER_INDEX.sub(lambda match: str(first_layer + int(match[0])), name)
            yield global_name, parameter

    def _embed(self, tree: PrefixTreeBatch) -> Tensor:
        """Return the embeddings of this rank's tokens, with the images' embeddings in place of their placeholders."""
        assert self.vision_encoder or not tree.images
        insert_images = None
        if self.vision_encoder:
            insert_images = functools.partial(self.vision_encoder.insert, images=tree.images)
        tokens = local_part(tree.tokens, self.build.groups.cp)
        return embed(tokens, self.embedding.word_embeddings.weight, self.build, before_sum=insert_images)


def _stack_spec(build: Build) -> ModuleSpec:
    """Return the spec that tells Megatron which of our modules to build for each letter of the layer pattern."""

    def layer_spec(make_body: Callable[[int], nn.Module]) -> ModuleSpec:
        return ModuleSpec(Layer, params={"build": build, "make_body": make_body})

    submodules = HybridStackSubmodules(
        gdn_layer=layer_spec(lambda _layer_number: GatedDeltaNet(build)),
        attention_layer=layer_spec(lambda _layer_number: Attention(build)),
        mlp_layer=layer_spec(lambda _layer_number: MLP(build, build.architecture.mlp)),
        moe_layer=layer_spec(lambda layer_number: MixtureOfExperts(build, layer_number)),
        final_norm=ModuleSpec(StreamNorm, params={"build": build}),
    )
    return ModuleSpec(Stack, submodules=submodules)


def arrange_ranks(layout: Layout) -> None:
    """Create Megatron's process groups for the layout, replacing any earlier ones. It is collective."""
    distributed.join()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**_parallel_sizes(layout), create_gloo_process_groups=False)


def build_stages(
    source: HFCheckpoint, layout: Layout, dtype: torch.dtype, heads: Sequence[HeadSpec], *, allocates: bool = True
) -> list[Stage]:
    """Build this rank's stages: one, or several in a virtual pipeline. It is collective.

    `allocates` is that of `Build`. Megatron allocates the embedding in either case.
    """
    model = source.architecture
    config = _transformer_config(model, layout, dtype)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    build = Build(model, config, groups, kernels.select(distributed.device(), dtype), allocates)
    indices = [virtual_stage * layout.pp + groups.pp.rank() for virtual_stage in range(layout.interleave)]
    with cpu_support.constructing():
        return [Stage(build, layout, index, source, heads) for index in indices]


def _parallel_sizes(layout: Layout) -> dict[str, Any]:
    """Return the layout as Megatron's keyword arguments."""
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.interleave if layout.interleave > 1 else None,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": 1,
    }


def _transformer_config(model: Architecture, layout: Layout, dtype: torch.dtype) -> TransformerConfig:
    """Describe the model and its layout to Megatron."""
    moe_settings = {}
    if model.experts:
        moe_settings = {
            "num_moe_experts": model.experts.count,
            "moe_router_topk": model.experts.top_k,
            "moe_ffn_hidden_size": model.experts.width,
        }
    return TransformerConfig(
        num_layers=2 * model.blocks,
        hidden_size=model.hidden,
        ffn_hidden_size=model.widest_mlp or None,
        num_attention_heads=model.attention.heads,
        num_query_groups=model.attention.kv_heads,
        kv_channels=model.attention.head_dim,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        transformer_impl="local",
        perform_initialization=False,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        **_parallel_sizes(layout.beside(model)),
        sequence_parallel=layout.sequence,
        is_hybrid_model=True,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        # Gradients are summed and never rescaled: the loss is already normalised over the global batch.
        calculate_per_token_loss=True,
        **moe_settings,
    )
