"""This module builds the renderer and the collector that a config describes."""

import functools
from collections.abc import Sequence
from pathlib import Path

from megatron_rl.chat.renderer import Renderer
from megatron_rl.config import Config
from megatron_rl.data.sources import Split
from megatron_rl.envs.crashes import IN_TRAINING
from megatron_rl.envs.environment import Environment
from megatron_rl.rollout.collector import Collector, LoadedSets
from megatron_rl.run import end_tokens
from megatron_rl.sandbox.services import Services
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.images import ImageFormat
from model_bridges.hf.model_config import HFModelConfig


def make_renderer(config: Config, source: HFCheckpoint) -> Renderer:
    vocab = source.architecture.vocab
    renderer = Renderer(source.folder, config.data, vocab, source.image_format, config.model.trust_remote_code)
    renderer.stop_tokens = tuple(sorted({*renderer.stop_tokens, *end_tokens.added_to(source)}))
    # A model that is trained to end its turn with a token must stop at it when it is served, too.
    end_tokens.add(source, renderer.stop_tokens)
    return renderer


def make_renderer_without_weights(config: Config, folder: Path, spec: HFModelConfig) -> Renderer:
    """Make a renderer from a folder that holds only the model's config and tokenizer."""

    def image_format(need: str) -> ImageFormat:
        if spec.architecture.vision is None:
            raise UserError(f"{need}, but {config.model.path} has no vision encoder. Use a vision-language model.")
        return spec.image_format(folder)

    return Renderer(folder, config.data, spec.architecture.vocab, image_format, config.model.trust_remote_code)


def make_collector(
    config: Config,
    renderer: Renderer,
    max_positions: int,
    splits: Sequence[Split],
    *,
    needs_rewards: bool | None = None,
    with_sft_rows: bool = False,
    crash_consequence: str = IN_TRAINING,
    loaded: LoadedSets | None = None,
) -> Collector:
    """Build the collector of `splits`. By default, an advantage needs rewards.

    `Collector` describes `loaded`, and `Environment` the other keywords.
    """
    if needs_rewards is None:
        needs_rewards = str(config.algorithm.advantage) != "none"
    make_environment = functools.partial(
        Environment,
        renderer=renderer,
        services=Services(config.sandbox),
        new_tokens=config.rollout.max_new_tokens,
        max_positions=max_positions,
        each_turn=config.algorithm.step_advantage == "per_step" and not with_sft_rows,
        needs_rewards=needs_rewards,
        with_sft_rows=with_sft_rows,
        crash_consequence=crash_consequence,
    )
    return Collector(
        config.data_sets,
        splits,
        renderer,
        make_environment,
        ignore_eos=config.rollout.ignore_eos,
        stop_texts=config.rollout.stop,
        exclude_held_out=bool(config.eval.exclude_from_training),
        loaded=loaded,
    )
