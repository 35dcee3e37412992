"""Dense Qwen3.5 mixes Gated DeltaNet and gated attention, in the released vision-language wrapper or text-only."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from model_bridges.architecture import Architecture, DeltaNetShape
from model_bridges.families import common, qwen3_5_vision
from model_bridges.mapping import MTP_PREFIX, ColumnParallel, Replicated, RowParallel, Rule, Source


def translate(config: Any) -> Architecture:
    text = config.get_text_config()
    base = common.translate(text, qk_norm=True, gated=True, qkv_bias=text.attention_bias, out_bias=text.attention_bias)
    rotary, sections = base.attention.rotary, text.rope_parameters.get("mrope_section", [11, 11, 10])
    # The pairs take the three axes in turn, until those of the row or the column are used up.
    axes = tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(len(rotary.frequencies)))
    return replace(
        base,
        attention=replace(base.attention, rotary=replace(rotary, axes=axes)),
        vision=qwen3_5_vision.translate(config),
        mixers="".join("*" if kind == "full_attention" else "G" for kind in text.layer_types),
        # The untied sizes say so only at the top level.
        tied=config.tie_word_embeddings,
        centred_norms=True,
        delta_net=DeltaNetShape(
            key_heads=text.linear_num_key_heads,
            value_heads=text.linear_num_value_heads,
            key_dim=text.linear_key_head_dim,
            value_dim=text.linear_value_head_dim,
            conv_width=text.linear_conv_kernel_dim,
        ),
    )


def delta_net_rules(model: Architecture) -> list[Rule]:
    shape, hidden = model.delta_net, model.hidden
    assert shape is not None
    sections = (shape.key_rows, shape.key_rows, shape.value_rows)
    qkv = Source("in_proj_qkv.weight", (sum(sections), hidden)).split(*sections)
    z = Source("in_proj_z.weight", (shape.value_rows, hidden))
    b, a = (Source(f"in_proj_{name}.weight", (shape.value_heads, hidden)) for name in "ba")
    conv = Source("conv1d.weight", (sum(sections), 1, shape.conv_width)).split(*sections)
    rules = [
        ColumnParallel.of("in_proj.weight", *qkv, z, b, a),
        ColumnParallel.of("conv_weight", *conv),
        ColumnParallel.of("A_log", Source("A_log", (shape.value_heads,))),
        ColumnParallel.of("dt_bias", Source("dt_bias", (shape.value_heads,))),
        Replicated.of("out_norm.weight", Source("norm.weight", (shape.value_dim,))),
        RowParallel.of("out_proj.weight", Source("out_proj.weight", (hidden, shape.value_rows))),
    ]
    return [rule.under("", "linear_attn.") for rule in rules]


def stack_rules(model: Architecture, names: Collection[str], mlp: list[Rule]) -> list[Rule]:
    prefix = "model." if "model.embed_tokens.weight" in names else "model.language_model."
    mixers = {"*": common.attention_rules(model), "G": delta_net_rules(model)}
    return common.stack_rules(model, prefix, mixers, mlp)


def table(model: Architecture, names: Collection[str]) -> list[Rule]:
    return stack_rules(model, names, common.mlp_rules(model))


def mtp_rules(model: Architecture, mlp: list[Rule]) -> list[Rule]:
    norms = ("pre_fc_norm_embedding.weight", "pre_fc_norm_hidden.weight", "norm.weight")
    rules = [
        *(Replicated.of(name, Source(name, (model.hidden,))) for name in norms),
        Replicated.of("fc", Source("fc.weight", (model.hidden, 2 * model.hidden))),
        *common.block_rules(model, 0, common.attention_rules(model), mlp),
    ]
    return [rule.under("mtp_layer.", MTP_PREFIX) for rule in rules]


def mtp_table(model: Architecture) -> list[Rule]:
    return mtp_rules(model, common.mlp_rules(model))


FAMILY = common.Family(translate, table, passed_through=("model.visual.*", f"{MTP_PREFIX}*"), mtp_table=mtp_table)
