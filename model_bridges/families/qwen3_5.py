"""Dense Qwen3.5, which mixes Gated DeltaNet with gated attention.

It covers both the released vision-language checkpoints and text-only ones. Qwen3.6 and Qwen3.8 use the same classes.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from model_bridges.architecture import Architecture, DeltaNetShape
from model_bridges.families import common, qwen3_5_vision
from model_bridges.mapping import MTP_PREFIX, ColumnParallel, Replicated, RowParallel, Rule, Source


def translate(config: Any) -> Architecture:
    """Translate a transformers `Qwen3_5Config` or `Qwen3_5TextConfig`."""
    text = config.get_text_config()
    base = translate_hybrid(text)
    sections = text.rope_parameters.get("mrope_section", [11, 11, 10])
    axes = _interleaved_axes(len(base.attention.rotary.frequencies), sections)
    rotary = replace(base.attention.rotary, axes=axes)
    return replace(
        base,
        attention=replace(base.attention, rotary=rotary),
        vision=qwen3_5_vision.translate(config),
        # The releases with an untied head say so only at the top level of the config.
        tied=config.tie_word_embeddings,
    )


def translate_hybrid(text: Any, **delta_net_options: bool) -> Architecture:
    """Translate the mixers and norms of a language model. `delta_net_options` are flags of `DeltaNetShape`."""
    base = common.translate(text, qk_norm=True, gated=True, qkv_bias=text.attention_bias, out_bias=text.attention_bias)
    return replace(
        base,
        mixers="".join("*" if layer_type == "full_attention" else "G" for layer_type in text.layer_types),
        centred_norms=True,
        delta_net=DeltaNetShape(
            key_heads=text.linear_num_key_heads,
            value_heads=text.linear_num_value_heads,
            key_dim=text.linear_key_head_dim,
            value_dim=text.linear_value_head_dim,
            conv_width=text.linear_conv_kernel_dim,
            sigmoid_gate=getattr(text, "output_gate_type", None) == "sigmoid",
            **delta_net_options,
        ),
    )


def _interleaved_axes(pairs: int, sections: Sequence[int]) -> tuple[int, ...]:
    """Return `RotaryShape.axes` for interleaved multimodal RoPE.

    The pairs cycle through text position, row and column. Once an axis has had its number of pairs in `sections`, the
    text position takes its turns. For example, 6 pairs with sections `[4, 1, 1]` give `(0, 1, 2, 0, 0, 0)`.
    """
    axes = []
    for pair in range(pairs):
        cycle, axis = divmod(pair, 3)
        axes.append(axis if cycle < sections[axis] else 0)
    return tuple(axes)


def _input_projections(model: Architecture) -> list[Source]:
    """Return the four input projections of a Gated DeltaNet layer, with that of q, k and v in three sections."""
    shape = model.delta_net
    assert shape is not None
    hidden = model.hidden
    qkv = Source("in_proj_qkv.weight", (sum(shape.qkv_rows), hidden)).split(*shape.qkv_rows)
    output_gate = Source("in_proj_z.weight", (shape.value_rows, hidden))
    beta = Source("in_proj_b.weight", (shape.value_heads, hidden))
    decay = Source("in_proj_a.weight", (shape.value_heads, hidden))
    return [*qkv, output_gate, beta, decay]


def delta_net_rules(model: Architecture, input_projections: Sequence[Source]) -> list[Rule]:
    """Return the rules of one Gated DeltaNet layer. Its input projections are concatenated into one parameter."""
    shape = model.delta_net
    assert shape is not None
    # Each rank needs its heads of q, of k and of v, so the three sections are sharded separately.
    conv = Source("conv1d.weight", (sum(shape.qkv_rows), 1, shape.conv_width)).split(*shape.qkv_rows)
    rules = [
        ColumnParallel.of("in_proj.weight", *input_projections),
        ColumnParallel.of("conv_weight", *conv),
        ColumnParallel.of("A_log", Source("A_log", (shape.value_heads,))),
        ColumnParallel.of("dt_bias", Source("dt_bias", (shape.value_heads,))),
        Replicated.of("out_norm.weight", Source("norm.weight", (shape.value_dim,))),
        RowParallel.of("out_proj.weight", Source("out_proj.weight", (model.hidden, shape.value_rows))),
    ]
    return [rule.under("", "linear_attn.") for rule in rules]


def table(model: Architecture, names: Collection[str]) -> list[Rule]:
    """Return the language model's table, given the checkpoint's tensor names."""
    is_text_only = "model.embed_tokens.weight" in names
    prefix = "model." if is_text_only else "model.language_model."
    mixers = {"*": common.attention_rules(model), "G": delta_net_rules(model, _input_projections(model))}
    return common.stack_rules(model, prefix, mixers)


def mtp_table(model: Architecture) -> list[Rule]:
    """Return the MTP layer's table."""
    norms = ("pre_fc_norm_embedding.weight", "pre_fc_norm_hidden.weight", "norm.weight")
    rules: list[Rule] = [Replicated.of(name, Source(name, (model.hidden,))) for name in norms]
    rules.append(Replicated.of("fc", Source("fc.weight", (model.hidden, 2 * model.hidden))))
    rules += common.block_rules(model, block=0, mixer=common.attention_rules(model))
    return [rule.under("", MTP_PREFIX) for rule in rules]


FAMILY = common.Family(
    models="dense Qwen3.5, Qwen3.6 and Qwen3.8",
    translate=translate,
    table=table,
    passed_through=(f"{qwen3_5_vision.PREFIX}*", f"{MTP_PREFIX}*"),
    mtp_table=mtp_table,
    encoder=common.Encoder(prefix=qwen3_5_vision.PREFIX, table=qwen3_5_vision.table),
    engine_class="Qwen3_5ForConditionalGeneration",
    engine_layout=common.EngineLayout(
        fused={
            **common.ENGINE_LAYOUT.fused,
            "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
            "in_proj_ba": ("in_proj_b", "in_proj_a"),
        },
        # The vision encoder stores its queries, keys and values in one tensor.
        equal_sections={**common.ENGINE_LAYOUT.equal_sections, r"attn\.qkv\.": (0, 3)},
    ),
)
