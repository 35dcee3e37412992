"""The `Family` record, and the config translation and weight table that all Llama-like models share.

Tables are built from the inside out. A function returns the rules of one module under short names, and its caller
prefixes them with `Rule.under`.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from model_bridges.architecture import Architecture, AttentionShape, RotaryShape, VisionShape
from model_bridges.errors import UserError
from model_bridges.mapping import ColumnParallel, Replicated, RowParallel, Rule, Source, TiedCopy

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

    translate: Callable[[Any], Architecture]
    """Translates a transformers config."""
    table: Callable[[Architecture, Collection[str]], list[Rule]]
    """Builds the weight table. It is given the checkpoint's tensor names, since releases differ in their prefixes."""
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
        mlp=getattr(config, "shared_expert_intermediate_size", None) or config.intermediate_size,
        mixers="*" * config.num_hidden_layers,
        attention=attention,
        norm_eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        max_positions=config.max_position_embeddings,
    )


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


def mlp_rules(model: Architecture) -> list[Rule]:
    """Return the rules of one SwiGLU MLP. The gate and up projections are concatenated into one parameter."""
    gate = Source("gate_proj.weight", (model.mlp, model.hidden))
    up = Source("up_proj.weight", (model.mlp, model.hidden))
    down = Source("down_proj.weight", (model.hidden, model.mlp))
    return [ColumnParallel.of("linear_fc1.weight", gate, up), RowParallel.of("linear_fc2.weight", down)]


def block_rules(model: Architecture, block: int, mixer: list[Rule], mlp: list[Rule]) -> list[Rule]:
    """Return the rules of Hugging Face's layer number `block`, which is two Megatron layers: the mixer and the MLP."""

    def layer_rules(layer: int, norm_name: str, body: list[Rule]) -> list[Rule]:
        rules: list[Rule] = [Replicated.of("norm.weight", Source(f"{norm_name}.weight", (model.hidden,)))]
        rules += [rule.under("body.", "") for rule in body]
        return [rule.under(f"layers.{layer}.", f"layers.{block}.") for rule in rules]

    mixer_layer = layer_rules(2 * block, "input_layernorm", mixer)
    mlp_layer = layer_rules(2 * block + 1, "post_attention_layernorm", [rule.under("", "mlp.") for rule in mlp])
    return mixer_layer + mlp_layer


def stack_rules(model: Architecture, prefix: str, mixers: dict[str, list[Rule]], mlp: list[Rule]) -> list[Rule]:
    """Return a language model's whole table: the embedding, every block, the final norm and the head.

    `prefix` starts the Hugging Face names, as in `model.`. `mixers` has the rules for each letter of `model.mixers`.
    """
    embedding = Source(f"{prefix}embed_tokens.weight", (model.vocab, model.hidden))
    rules: list[Rule] = [ColumnParallel.of("embedding.word_embeddings.weight", embedding)]
    for block, letter in enumerate(model.mixers):
        rules += [rule.under("decoder.", prefix) for rule in block_rules(model, block, mixers[letter], mlp)]
    rules.append(Replicated.of("decoder.final_norm.weight", Source(f"{prefix}norm.weight", (model.hidden,))))
    if model.tied:
        rules.append(TiedCopy.of(HEAD_PARAMETER, embedding))
    else:
        rules.append(ColumnParallel.of(HEAD_PARAMETER, Source(HEAD, embedding.shape)))
    return rules


def table(model: Architecture, _names: Collection[str]) -> list[Rule]:
    """Return the weight table of a dense model whose mixers are all attention."""
    return stack_rules(model, "model.", {"*": attention_rules(model)}, mlp_rules(model))
