"""The Llama line of models shares these parts of a config translation and a weight table."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from model_bridges.architecture import Architecture, AttentionShape, RotaryShape
from model_bridges.errors import UserError
from model_bridges.mapping import ColumnParallel, Replicated, RowParallel, Rule, Source, TiedCopy

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Family:
    translate: Callable[[Any], Architecture]
    """Translates a transformers config."""
    table: Callable[[Architecture, Collection[str]], list[Rule]]
    """Builds the weight table. It gets the checkpoint's tensor names, as some families were released under several."""
    passed_through: tuple[str, ...] = ("*.rotary_emb.inv_freq",)
    """Patterns of the tensors that are not trained, and are exported as they came."""
    mtp_table: Callable[[Architecture], list[Rule]] | None = None
    """Builds the rules of the multi-token prediction (MTP) layer, for a family that has one."""


def translate(config: Any, **attention: bool) -> Architecture:
    if config.hidden_act != "silu":
        raise UserError(f"hidden_act is {config.hidden_act}; only silu is supported")
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise UserError("sliding-window attention is not supported")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Architecture(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        mlp=getattr(config, "shared_expert_intermediate_size", None) or config.intermediate_size,
        mixers="*" * config.num_hidden_layers,
        attention=AttentionShape(
            config.num_attention_heads, config.num_key_value_heads, head_dim, _rotary(config, head_dim), **attention
        ),
        norm_eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        max_positions=config.max_position_embeddings,
    )


def _rotary(config: Any, head_dim: int) -> RotaryShape:
    rope = config.rope_parameters
    kind = rope.get("rope_type", "default")
    if kind == "default":
        dim = int(head_dim * rope.get("partial_rotary_factor", 1.0))
        return RotaryShape(tuple((1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)).tolist()))
    if kind not in ("linear", "llama3", "yarn"):
        raise UserError(f"rope_type {kind} is not supported, since its angles depend on the batch's length")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return RotaryShape(tuple(frequencies.tolist()), scale)


def attention_rules(model: Architecture) -> list[Rule]:
    shape, hidden = model.attention, model.hidden
    rows = {"q_proj": shape.query_rows, "k_proj": shape.kv_rows, "v_proj": shape.kv_rows}
    rules: list[Rule] = [
        ColumnParallel.of("linear_qkv.weight", *(Source(f"{name}.weight", (n, hidden)) for name, n in rows.items())),
        RowParallel.of("linear_proj.weight", Source("o_proj.weight", (hidden, shape.heads * shape.head_dim))),
    ]
    if shape.qkv_bias:
        rules.append(ColumnParallel.of("linear_qkv.bias", *(Source(f"{name}.bias", (n,)) for name, n in rows.items())))
    if shape.out_bias:
        rules.append(Replicated.of("linear_proj.bias", Source("o_proj.bias", (hidden,))))
    if shape.qk_norm:
        rules += [Replicated.of(f"{x}_norm.weight", Source(f"{x}_norm.weight", (shape.head_dim,))) for x in "qk"]
    return [rule.under("", "self_attn.") for rule in rules]


def mlp_rules(model: Architecture) -> list[Rule]:
    gate, up = (Source(f"{name}_proj.weight", (model.mlp, model.hidden)) for name in ("gate", "up"))
    return [
        ColumnParallel.of("linear_fc1.weight", gate, up),
        RowParallel.of("linear_fc2.weight", Source("down_proj.weight", (model.hidden, model.mlp))),
    ]


def block_rules(model: Architecture, block: int, mixer: list[Rule], mlp: list[Rule]) -> list[Rule]:
    """A block is two Megatron layers, each a norm and a body."""
    halves = {"input_layernorm": mixer, "post_attention_layernorm": [rule.under("", "mlp.") for rule in mlp]}
    rules: list[Rule] = []
    for layer, (norm, body) in enumerate(halves.items(), 2 * block):
        own = [Replicated.of("norm.weight", Source(f"{norm}.weight", (model.hidden,)))]
        rules += [
            r.under(f"layers.{layer}.", f"layers.{block}.") for r in (*own, *(r.under("body.", "") for r in body))
        ]
    return rules


def stack_rules(model: Architecture, prefix: str, mixers: dict[str, list[Rule]], mlp: list[Rule]) -> list[Rule]:
    """The whole table, from one block's rules."""
    embedding = Source(f"{prefix}embed_tokens.weight", (model.vocab, model.hidden))
    rules: list[Rule] = [ColumnParallel.of("embedding.word_embeddings.weight", embedding)]
    for block, mixer in enumerate(model.mixers):
        rules += [rule.under("decoder.", prefix) for rule in block_rules(model, block, mixers[mixer], mlp)]
    rules.append(Replicated.of("decoder.final_norm.weight", Source(f"{prefix}norm.weight", (model.hidden,))))
    if model.tied:
        return [*rules, TiedCopy.of("output_layer.weight", embedding)]
    return [*rules, ColumnParallel.of("output_layer.weight", Source(HEAD, embedding.shape))]


def table(model: Architecture, _names: Collection[str]) -> list[Rule]:
    return stack_rules(model, "model.", {"*": attention_rules(model)}, mlp_rules(model))
