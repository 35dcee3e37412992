"""The `eval` command measures a model's accuracy on held-out prompts. Its run has no trainer.

Every rank samples, and rank 0 writes each prompt's samples as they come. All functions here are collective.
"""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_rl.config import Config
from megatron_rl.engines.router import Router
from megatron_rl.generation.row_sampler import RowSampler
from megatron_rl.generation.samples_file import SamplesFile
from megatron_rl.records import Group, Trajectory
from megatron_rl.rollout import held_out
from megatron_rl.rollout.collector import Collector, Prompt
from megatron_rl.rollout.endpoint_sampler import EndpointSampler
from megatron_rl.rollout.metadata import metadata_of
from megatron_rl.rollout.recording import encode_group
from megatron_rl.run import eval_files, lora
from megatron_rl.run.collecting import make_collector, make_renderer, make_renderer_without_weights
from megatron_rl.run.evaluation import note_sets_without_accuracy
from megatron_rl.run.standalone import join_without_trainer, loaded_engines, place_alone
from megatron_rl.run.starting import fetch_data, starting_model, without_weights
from megatron_rl.utils import progress
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.runtime import distributed

_CRASH_CONSEQUENCE = "An episode that crashes counts as wrong. crashed_frac counts them, and its sample has the cause."
_RECORDED_STEP = 1
"""The `step` of each line. A replay takes step 1 to be sampled by the starting weights."""
logger = logging.getLogger(__name__)

type Rollout = Callable[[int, Prompt], Awaitable[list[Trajectory]]]
"""Samples and scores the episodes of a prompt, given its number."""


@dataclass(frozen=True, kw_only=True)
class _FinishedPrompt:
    """What rank 0 gets of a prompt's group."""

    number: int
    lines: bytes
    metadata: list[Trajectory]


async def evaluate_model(config: Config) -> dict[str, float]:
    """Sample the held-out prompts, write the samples to `output_dir`, and return the scores.

    It takes no lock on `output_dir`, where a training run may be under way.
    """
    eval_files.check_folder(config)
    eval_files.point_out_trained_model(config)
    config = join_without_trainer(config, "eval")
    groups = await sample_model(config, starting_model(config), config.output_dir / "eval_samples.jsonl")
    return distributed.broadcast(held_out.scores(groups) if groups else {})


async def sample_model(config: Config, model: HFCheckpoint, path: Path) -> list[Group]:
    """Sample `model` into the file `path`. Rank 0 gets the groups without tokens and texts, and the others get none."""
    with progress.phase("Reading the data"), distributed.raise_on_all_ranks():
        fetch_data(config, ["eval"])
        renderer = make_renderer(config, model)
        positions = model.architecture.max_positions
        collector = make_collector(config, renderer, positions, ["eval"], crash_consequence=_CRASH_CONSEQUENCE)
        collector.show_example()
        prompts = held_out.select_prompts(config.eval, collector)
        placement = place_alone(config, model, collector, sequences=len(prompts) * config.eval.samples)
        adapter = lora.adapter_to_sample_with(config, model)
        model = placement.parts_of(adapter.merged_into(model) if adapter else model)
    logger.info("Evaluating %s on %s. Engine: %s.", config.model.path, _sources(collector), placement.describe())

    sampling = held_out.sampling_for(config.eval, step=0)
    async with loaded_engines(config, placement, model) as engines:

        async def rollout(number: int, prompt: Prompt) -> list[Trajectory]:
            seed = held_out.seed_of_prompt(config.seed, number)
            return await collector.rollout(engines.router, number, prompt, sampling, seed)

        return await _sample_prompts(prompts, rollout, engines.router, path)


async def sample_endpoint(config: Config, name: str, endpoint: EndpointSampler, path: Path) -> list[Group]:
    """Sample an endpoint, as `sample_model` does a model. The tokenizer of `model.path` measures its texts."""
    with contextlib.ExitStack() as stack:
        with progress.phase("Reading the data"), distributed.raise_on_all_ranks():
            fetch_data(config, ["eval"])
            folder = stack.enter_context(without_weights(config.model.path))
            spec = HFModelConfig.read(folder)
            renderer = make_renderer_without_weights(config, folder, spec)
            positions = spec.architecture.max_positions
            collector = make_collector(config, renderer, positions, ["eval"], crash_consequence=_CRASH_CONSEQUENCE)
            for data_set in collector.sets["eval"]:
                data_set.tasks.refuse_videos(f"the endpoint {name} is sent only text and images")
            prompts = held_out.select_prompts(config.eval, collector)
        logger.info("Evaluating the endpoint %s on %s.", name, _sources(collector))
        sampling = held_out.sampling_for(config.eval, step=0)

        async def rollout(_: int, prompt: Prompt) -> list[Trajectory]:
            return await collector.play(prompt, [endpoint] * sampling.group_size, sampling.reward_context)

        return await _sample_prompts(prompts, rollout, None, path)


def _sources(collector: Collector) -> str:
    return ", ".join(data_set.tasks.source for data_set in collector.sets["eval"])


async def _sample_prompts(
    prompts: Sequence[Prompt], rollout: Rollout, router: Router | None, path: Path
) -> list[Group]:
    """Append each prompt's samples to `path` as it finishes. If a prompt fails, raise once the others are written."""

    async def sample(number: int) -> _FinishedPrompt:
        prompt = prompts[number]
        group = prompt.group(number, await rollout(number, prompt))
        # Without an engine, the token ids are not those that were sampled, and must not be replayed.
        lines = encode_group(group, _RECORDED_STEP, {}, image_folder=path.parent, with_tokens=router is not None)
        metadata = [replace(metadata_of(trajectory), images=()) for trajectory in group.trajectories]
        return _FinishedPrompt(number=number, lines=lines, metadata=list(metadata))

    groups: dict[int, Group] = {}
    file = SamplesFile(path)

    def write(finished: Sequence[_FinishedPrompt]) -> None:
        with distributed.raise_on_all_ranks():
            for each in finished:
                file.append(each.number, each.lines)
                groups[each.number] = prompts[each.number].group(each.number, each.metadata)

    sampler = RowSampler(sample, iter(range(len(prompts))), router, rows_in_flight=len(prompts))

    def status() -> str:
        tokens = f", {sampler.tokens:,} tokens" if router else ""
        return f"{len(groups)}/{len(prompts)} prompts{tokens}"

    with contextlib.ExitStack() as stack:
        with distributed.raise_on_all_ranks():
            if distributed.rank() == 0:
                eval_files.keep_earlier(path)
                stack.enter_context(file)
        stack.callback(sampler.cancel)
        with progress.phase("Evaluating", detail=status):
            while not sampler.is_done and not sampler.is_stopping:
                await distributed.in_thread(write, await sampler.poll())

    if sampler.first_failure:
        written = distributed.broadcast(len(groups))
        kept = f" {path} has the samples of {written:,} of {len(prompts):,} prompts." if written else ""
        raise type(sampler.first_failure)(f"{sampler.first_failure}\nThe evaluation is incomplete.{kept}")
    ordered = [groups[number] for number in sorted(groups)]
    note_sets_without_accuracy(ordered, already_noted=set())
    return ordered
