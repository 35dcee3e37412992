"""This module holds the config translation and the weight table of Qwen3.5's vision encoder."""

import math
from typing import Any

from model_bridges.architecture import VisionShape
from model_bridges.mapping import Replicated, Rule, Source

PREFIX = "model.visual."


def translate(config: Any) -> VisionShape | None:
    if (vision := getattr(config, "vision_config", None)) is None:
        return None
    return VisionShape(
        blocks=vision.depth,
        hidden=vision.hidden_size,
        mlp=vision.intermediate_size,
        heads=vision.num_heads,
        output=vision.out_hidden_size,
        patch=vision.patch_size,
        merge=vision.spatial_merge_size,
        frames=vision.temporal_patch_size,
        table_side=math.isqrt(vision.num_position_embeddings),
        rope_theta=(getattr(vision, "rope_parameters", None) or {}).get("rope_theta", 1e4),
        activation=vision.hidden_act,
        placeholder=config.image_token_id,
    )


def table(shape: VisionShape) -> list[Rule]:
    width, merged = shape.hidden, shape.hidden * shape.merge**2
    block = {
        "norm1": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "norm2": (width,),
        "mlp.linear_fc1": (shape.mlp, width),
        "mlp.linear_fc2": (width, shape.mlp),
    }
    layers: dict[str, tuple[int, ...]] = {
        "patch_embed.proj": (width, 3, shape.frames, shape.patch, shape.patch),
        **{f"blocks.{index}.{name}": size for index in range(shape.blocks) for name, size in block.items()},
        "merger.norm": (width,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (shape.output, merged),
    }
    tensors: dict[str, tuple[int, ...]] = {"pos_embed.weight": (shape.table_side**2, width)}
    for name, size in layers.items():
        tensors |= {f"{name}.weight": size, f"{name}.bias": size[:1]}
    return [Replicated.of(f"vision_encoder.{name}", Source(PREFIX + name, size)) for name, size in tensors.items()]
