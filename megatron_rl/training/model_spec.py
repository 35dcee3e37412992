"""This module decides, once for a run, which parts its policy is built with."""

from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.planning.costs import lora_of
from megatron_rl.training.heads.base import HeadContext
from megatron_rl.training.heads.registry import heads_for_run
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.spec import ModelSpec


def resolve_model_spec(
    config: TrainerSettings, source: HFCheckpoint, *, has_images: bool = False, engines_draft: bool = False
) -> ModelSpec:
    """Return the policy's spec, or raise a `UserError` if `source` lacks one of its parts.

    `has_images` says that the data or the environment has images. `engines_draft` says that the engines use speculative
    decoding, for which the trainer must hold the MTP layer and sync it.
    """
    if config.model.train_vision and not has_images:
        raise UserError("model.train_vision is set, but neither the data nor the environment has images. Remove it.")
    spec = ModelSpec(
        vision=has_images,
        train_vision=config.model.train_vision,
        lora=lora_of(config.model),
        heads=heads_for_run(HeadContext(settings=config, engines_draft=engines_draft)),
    )
    # This checks the parts' tensors now, before any engine starts.
    spec.parts_of(source)
    return spec
