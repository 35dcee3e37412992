"""The `Family` record, and the config translation and weight table that all Llama-like models share.

Tables are built from the inside out. A function returns the rules of one module under short names, and its caller
prefixes them with `Rule.under`.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from model_bridges.architecture import Architecture, AttentionShape, ExpertsShape, RotaryShape, VisionShape
from model_bridges.errors import UserError
from model_bridges.mapping import ColumnParallel, ExpertParallel, Replicated, RowParallel, Rule, Source, TiedCopy

HEAD = "lm_head.weight"
HEAD_PARAMETER = "output_layer.weight"
"""The names of the language-model head's weight in Hugging Face and in Megatron."""


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """A family's vision encoder."""

    prefix: str
    """The start of its tensors' Hugging Face names."""
    table: Callable[[VisionShape], list[Rule]]
    """Builds its weight table."""


@dataclass(frozen=True, kw_only=True)
class EngineLayout:
    """How vLLM's parameters differ from a family's Hugging Face tensors. The check after a weight sync needs this."""

    fused: Mapping[str, tuple[str, ...]]
    """The names of vLLM's fused modules, each with the modules that it stacks, in their order."""
    equal_sections: Mapping[str, tuple[int, int]]
    """Patterns of the tensors that only vLLM cuts into equal sections, with the dimension and the sections' number."""

    def sections_of(self, name: str) -> tuple[int, int]:
        """Return the dimension in which vLLM cuts a tensor, and the number of sections."""
        for pattern, cut in self.equal_sections.items():
            if re.search(pattern, name):
                return cut
        return 0, 1


ENGINE_LAYOUT = EngineLayout(
    fused={"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")},
    equal_sections={r"experts\.gate_up_proj$": (1, 2)},
)
"""The layout of a Llama-like model, with or without experts."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """What the trainer needs to know to load, shard and export one kind of Hugging Face model."""

    models: str
    """The released models of the family, as an error lists them for the user."""
    translate: Callable[[Any], Architecture]
    """Translates a transformers config."""
    table: Callable[[Architecture, Collection[str]], list[Rule]]
    """Builds the weight table. It is given the checkpoint's tensor names, since releases differ in their prefixes."""
    config_keys: tuple[str, ...] = ()
    """The keys of config.json that `translate` takes care of, although `config_keys.check_keys` would object."""
    passed_through: tuple[str, ...] = ("*.rotary_emb.inv_freq",)
    """Glob patterns of the tensors that are not trained, and are exported unchanged."""
    mtp_table: Callable[[Architecture], list[Rule]] | None = None
    """Builds the rules of the multi-token prediction (MTP) layer, if the family has one."""
    encoder: Encoder | None = None
    """The vision encoder, if the family has one."""
    engine_class: str | None = None
    """The vision-language class in which vLLM runs even a text-only checkpoint of the family, if there is one."""
    engine_layout: EngineLayout = ENGINE_LAYOUT


def translate(config: Any, **attention_options: bool) -> Architecture:
    """Translate the config of a Llama-like model. `attention_options` are the flags of `AttentionShape`."""
    if config.hidden_act != "silu":
        raise UserError(f"hidden_act is {config.hidden_act}; only silu is supported")
    layer_types = getattr(config, "layer_types", None) or ()
    if "sliding_attention" in layer_types:
        raise UserError("sliding-window attention is not supported")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention = AttentionShape(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        rotary=_rotary_shape(config, head_dim),
        **attention_options,
    )
    return Architecture(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        mlp=getattr(config, "intermediate_size", 0),
        mixers="*" * config.num_hidden_layers,
        attention=attention,
        norm_eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        max_positions=config.max_position_embeddings,
    )


EXPERTS_KEYS = ("num_experts", "norm_topk_prob", "mlp_only_layers", "decoder_sparse_step")
"""The `Family.config_keys` of a family that lets `with_experts` read all of them."""


def with_experts(model: Architecture, config: Any, *, shared_width: int = 0) -> Architecture:
    """Return `model` with the MoE layers that a config describes. `shared_width` is that of the shared expert."""
    sparse_step = getattr(config, "decoder_sparse_step", 1)
    listed_as_dense = getattr(config, "mlp_only_layers", None) or ()
    dense_blocks = [block for block in range(model.blocks) if block in listed_as_dense or (block + 1) % sparse_step]
    if not config.num_experts or len(dense_blocks) == model.blocks:
        return model
    experts = ExpertsShape(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        shared_width=shared_width,
        normalized=getattr(config, "norm_topk_prob", None) is not False,
        dense_blocks=frozenset(dense_blocks),
    )
    return replace(model, experts=experts, mlp=model.mlp if dense_blocks else 0)


def _rotary_shape(config: Any, head_dim: int) -> RotaryShape:
    """Compute the RoPE frequencies that a config describes."""
    rope = config.rope_parameters
    rope_type = rope.get("rope_type", "default")
    if rope_type == "default":
        rotating_channels = int(head_dim * rope.get("partial_rotary_factor", 1.0))
        exponents = torch.arange(0, rotating_channels, 2).float() / rotating_channels
        frequencies = 1.0 / rope["rope_theta"] ** exponents
        return RotaryShape(frequencies=tuple(frequencies.tolist()))
    if rope_type not in ("linear", "llama3", "yarn"):
        raise UserError(f"rope_type {rope_type} is not supported, since its angles depend on the batch's length")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config)
    return RotaryShape(frequencies=tuple(frequencies.tolist()), scale=scale)


def attention_rules(model: Architecture) -> list[Rule]:
    """Return the rules of one attention layer. The q, k and v projections are concatenated into one parameter."""
    shape = model.attention
    output_sizes = {"q_proj": shape.query_rows, "k_proj": shape.kv_rows, "v_proj": shape.kv_rows}
    qkv_weights = [Source(f"{name}.weight", (size, model.hidden)) for name, size in output_sizes.items()]
    rules: list[Rule] = [
        ColumnParallel.of("linear_qkv.weight", *qkv_weights),
        RowParallel.of("linear_proj.weight", Source("o_proj.weight", (model.hidden, shape.heads * shape.head_dim))),
    ]
    if shape.qkv_bias:
        qkv_biases = [Source(f"{name}.bias", (size,)) for name, size in output_sizes.items()]
        rules.append(ColumnParallel.of("linear_qkv.bias", *qkv_biases))
    if shape.out_bias:
        rules.append(Replicated.of("linear_proj.bias", Source("o_proj.bias", (model.hidden,))))
    if shape.qk_norm:
        rules.append(Replicated.of("q_norm.weight", Source("q_norm.weight", (shape.head_dim,))))
        rules.append(Replicated.of("k_norm.weight", Source("k_norm.weight", (shape.head_dim,))))
    return [rule.under("", "self_attn.") for rule in rules]


def mlp_rules(*, hidden: int, width: int) -> list[Rule]:
    """Return the rules of one SwiGLU MLP. The gate and up projections are concatenated into one parameter."""
    gate = Source("gate_proj.weight", (width, hidden))
    up = Source("up_proj.weight", (width, hidden))
    down = Source("down_proj.weight", (hidden, width))
    return [ColumnParallel.of("linear_fc1.weight", gate, up), RowParallel.of("linear_fc2.weight", down)]


def moe_rules(model: Architecture) -> list[Rule]:
    """Return the rules of one MoE layer: the router, the routed experts, and any shared expert with its gate."""
    shape = model.experts
    assert shape is not None
    gate_up = Source("experts.gate_up_proj", (shape.count, 2 * shape.width, model.hidden))
    down = Source("experts.down_proj", (shape.count, model.hidden, shape.width))
    rules: list[Rule] = [
        Replicated.of("router.weight", Source("gate.weight", (shape.count, model.hidden))),
        ExpertParallel.of("experts.gate_up.weight", gate_up),
        ExpertParallel.of("experts.down.weight", down),
    ]
    if shape.shared_width:
        rules.append(Replicated.of("shared_gate", Source("shared_expert_gate.weight", (1, model.hidden))))
        shared_expert = mlp_rules(hidden=model.hidden, width=shape.shared_width)
        rules += [rule.under("shared.", "shared_expert.") for rule in shared_expert]
    return rules


def block_rules(model: Architecture, block: int, mixer: list[Rule]) -> list[Rule]:
    """Return the rules of Hugging Face's layer number `block`: the mixer, and the MLP or MoE that follows it."""
    has_experts = model.feed_forward(block) == "E"
    mlp = moe_rules(model) if has_experts else mlp_rules(hidden=model.hidden, width=model.mlp)

    def layer_rules(layer: int, norm_name: str, body: list[Rule]) -> list[Rule]:
        rules: list[Rule] = [Replicated.of("norm.weight", Source(f"{norm_name}.weight", (model.hidden,)))]
        rules += [rule.under("body.", "") for rule in body]
        return [rule.under(f"layers.{layer}.", f"layers.{block}.") for rule in rules]

    mixer_layer = layer_rules(2 * block, "input_layernorm", mixer)
    mlp_layer = layer_rules(2 * block + 1, "post_attention_layernorm", [rule.under("", "mlp.") for rule in mlp])
    return mixer_layer + mlp_layer


def stack_rules(model: Architecture, prefix: str, mixers: dict[str, list[Rule]]) -> list[Rule]:
    """Return a language model's whole table: the embedding, every block, the final norm and the head.

    `prefix` starts the Hugging Face names, as in `model.`. `mixers` has the rules for each letter of `model.mixers`.
    """
    embedding = Source(f"{prefix}embed_tokens.weight", (model.vocab, model.hidden))
    rules: list[Rule] = [ColumnParallel.of("embedding.word_embeddings.weight", embedding)]
    for block, letter in enumerate(model.mixers):
        rules += [rule.under("decoder.", prefix) for rule in block_rules(model, block, mixers[letter])]
    rules.append(Replicated.of("decoder.final_norm.weight", Source(f"{prefix}norm.weight", (model.hidden,))))
    if model.tied:
        rules.append(TiedCopy.of(HEAD_PARAMETER, embedding))
    else:
        rules.append(ColumnParallel.of(HEAD_PARAMETER, Source(HEAD, embedding.shape)))
    return rules


def table(model: Architecture, _names: Collection[str]) -> list[Rule]:
    """Return the weight table of a model whose mixers are all attention."""
    return stack_rules(model, "model.", {"*": attention_rules(model)})
