"""This module gives the model and the layout that a config names."""

import contextlib
import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from megatron_rl.checkpoint.folders import building
from megatron_rl.checkpoint.reader import locate_config, locate_weights, open_model
from megatron_rl.config import Config, DataConfig
from megatron_rl.data import sources
from megatron_rl.data.sources import Split
from megatron_rl.planning.costs import lora_of
from megatron_rl.planning.layouts import layout_of, layout_problem, policy_layout
from megatron_rl.run import tiny
from megatron_rl.utils.progress import phase
from model_bridges.architecture import Architecture
from model_bridges.errors import UserError
from model_bridges.hf import hub
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.model.layout import Layout
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


def starting_model(config: Config, path: str | None = None, *, needs_lm_head: bool = True) -> HFCheckpoint:
    """Open the model at `path` or `model.path`, after downloading or building it. This is collective."""
    path = path or config.model.path
    if path in tiny.WRITERS:
        folder = config.output_dir / ("initial_model" if path == config.model.path else path.replace(":", "_"))
        if not distributed.all_ranks(folder.exists()):
            with building(folder) as partial:
                if distributed.rank() == 0:
                    tiny.WRITERS[path](partial, config.seed)
        path = str(folder)
    is_local = Path(path).expanduser().exists() or hub.has_cached_weights(path)
    with phase(f"{'Opening' if is_local else 'Downloading'} {path}", announce=not is_local):
        found = distributed.from_node_leader(lambda: locate_weights(path))
        with distributed.raise_on_all_ranks():
            source = open_model(str(found))
    if source.is_dequantized:
        logger.info("%s is stored in FP8. Its weights are dequantized to bf16 as they load.", path)
    if needs_lm_head and config.output_head == "lm" and not source.has_lm_head:
        raise UserError(
            f"{path} is a sequence classifier, such as a reward model, so it predicts no tokens. Name a language "
            "model. To score replies with this one, use the reward `reward_model`."
        )
    return source


def data_sources(config: Config) -> list[tuple[str, Split, DataConfig]]:
    """Return every source that the config names, with its split and its set's settings."""
    splits: tuple[Split, ...] = ("train", "eval")
    sets = [member.data for member in config.data_sets]
    return [(getattr(data, split), split, data) for data in sets for split in splits if getattr(data, split)]


def fetch_data(config: Config, splits: Collection[Split]) -> None:
    """Have each node's first rank download the hub's data sets, for all ranks to read. This is collective."""
    if splits and config.data.holdout:
        splits = {*splits, "train"}
    named = [entry for entry in data_sources(config) if entry[1] in splits and sources.is_on_hub(entry[0])]
    if named and distributed.local_size() > 1:
        distributed.from_node_leader(lambda: [len(sources.open_source(*entry)) for entry in named])
        sources.fetched.update(entry[0] for entry in named)


@contextlib.contextmanager
def without_weights(name: str) -> Iterator[Path]:
    """Yield a folder with a model's config and tokenizer. Its weights are not downloaded."""
    if name in tiny.WRITERS:
        with tempfile.TemporaryDirectory() as scratch:
            tiny.WRITERS[name](Path(scratch), 0)
            yield Path(scratch)
    else:
        yield locate_config(name)


def read_architecture(name: str) -> Architecture:
    """Read a model's architecture from its config, without downloading its weights."""
    with without_weights(name) as folder:
        return HFModelConfig.read(folder).architecture


def frozen_paths(config: Config) -> list[str]:
    """Return the paths of the teachers and the named reference that run on the trainer's ranks."""
    teachers = [teacher.path for teacher in config.teacher_models.values() if teacher.engine == "trainer"]
    return list(dict.fromkeys(filter(None, [*teachers, config.reference.path])))


def other_paths(config: Config) -> list[str]:
    """Return the paths of all named models that share the policy's ranks: the frozen ones and the critic."""
    return [*frozen_paths(config), *filter(None, [config.critic.path])]


def other_architectures(config: Config) -> dict[str, Architecture]:
    """Read the architecture of each of `other_paths`."""
    return {path: read_architecture(path) for path in other_paths(config)}


def checked_layout(
    config: Config, model: Architecture, ranks: int, frozen: Mapping[str, Architecture] | None = None
) -> Layout:
    """Return the config's parallel layout, if the policy and the `frozen` models can have it on `ranks` ranks."""
    lora = lora_of(config.model)
    critic = (frozen or {}).get(config.critic.path or "", model)
    trains_experts = model.experts or critic.experts
    if trains_experts and lora and lora.may_adapt_experts and lora.rank % 8 and distributed.device().type == "cuda":
        raise UserError("model.lora_rank must be a multiple of 8 for experts, whose grouped products need that.")
    if config.train.replay_routes and not model.experts:
        raise UserError("train.replay_routes needs a model with experts. Remove it.")
    layout = layout_of(config.parallel)
    policy_layout(layout, model, frozen or {}).check(model, ranks)
    problem = layout_problem(layout, model, frozen or {}, ranks)
    if problem:
        raise UserError(f"{problem}. `megatron-rl plan` suggests a layout that suits all of the run's models.")
    return layout
