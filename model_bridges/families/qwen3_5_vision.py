"""The config translation and the weight table of Qwen3.5's vision encoder."""

import math
from dataclasses import replace
from typing import Any

from model_bridges.architecture import VisionShape
from model_bridges.mapping import Replicated, Rule, Source

PREFIX = "model.visual."


def translate(config: Any) -> VisionShape | None:
    """Return the shape of the vision encoder in a transformers config, or None for a text-only model."""
    vision = getattr(config, "vision_config", None)
    if vision is None:
        return None
    rope = getattr(vision, "rope_parameters", None) or {}
    shape = VisionShape(
        blocks=vision.depth,
        hidden=vision.hidden_size,
        mlp=vision.intermediate_size,
        heads=vision.num_heads,
        output=vision.out_hidden_size,
        patch=vision.patch_size,
        merge=vision.spatial_merge_size,
        frames=vision.temporal_patch_size,
        table_side=math.isqrt(vision.num_position_embeddings),
        rope_theta=rope.get("rope_theta", 1e4),
        activation=vision.hidden_act,
        placeholder=config.image_token_id,
        video_placeholder=config.video_token_id,
    )
    return replace(shape, weights=sum(math.prod(rule.sources[0].shape) for rule in table(shape)))


def table(shape: VisionShape) -> list[Rule]:
    """Return the encoder's weight table. Nothing is sharded, and the parameters keep their Hugging Face names."""
    shapes: dict[str, tuple[int, ...]] = {"pos_embed.weight": (shape.table_side**2, shape.hidden)}
    for layer, weight_shape in _weight_shapes(shape).items():
        shapes[f"{layer}.weight"] = weight_shape
        shapes[f"{layer}.bias"] = weight_shape[:1]
    return [Replicated.of(f"vision_encoder.{name}", Source(PREFIX + name, size)) for name, size in shapes.items()]


def _weight_shapes(shape: VisionShape) -> dict[str, tuple[int, ...]]:
    """Return the weight's shape for each layer that has both a weight and a bias."""
    hidden = shape.hidden
    layers: dict[str, tuple[int, ...]] = {"patch_embed.proj": (hidden, 3, shape.frames, shape.patch, shape.patch)}
    for block in range(shape.blocks):
        layers[f"blocks.{block}.norm1"] = (hidden,)
        layers[f"blocks.{block}.attn.qkv"] = (3 * hidden, hidden)
        layers[f"blocks.{block}.attn.proj"] = (hidden, hidden)
        layers[f"blocks.{block}.norm2"] = (hidden,)
        layers[f"blocks.{block}.mlp.linear_fc1"] = (shape.mlp, hidden)
        layers[f"blocks.{block}.mlp.linear_fc2"] = (hidden, shape.mlp)
    merged = hidden * shape.merge**2
    layers["merger.norm"] = (hidden,)
    layers["merger.linear_fc1"] = (merged, merged)
    layers["merger.linear_fc2"] = (shape.output, merged)
    return layers
