"""The collector turns the rows of the data sets into prompts, and prompts into groups of scored trajectories."""

import asyncio
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from megatron_rl.chat.renderer import Renderer
from megatron_rl.chat.showing import EXAMPLE_CHARS, shown
from megatron_rl.chat.sizes import estimate_min_tokens
from megatron_rl.chat.turns import Sampler, TextSampler
from megatron_rl.config.data_sets import SetConfig
from megatron_rl.config.secrets import register_secrets
from megatron_rl.data import TaskSet, data_warnings
from megatron_rl.data.holdout import holds_rows_out, load_splits, without_held_out_tasks
from megatron_rl.data.passages import check_passages_are_shown
from megatron_rl.data.sources import Split
from megatron_rl.engines.router import Router
from megatron_rl.envs.environment import Environment
from megatron_rl.planning.engine_memory import Demand
from megatron_rl.records import Generation, Group, PlacedImage, Request, Task, Trajectory, media_parts
from megatron_rl.rewards.arguments import RewardContext
from megatron_rl.rewards.scores import check_scores
from megatron_rl.rollout.answer_format import BOXED_PROMPT, needs_boxed_prompt
from model_bridges.errors import UserError

MEASURED_ROWS = 64
"""How many of the longest prompts are tokenized to size the engine's memory."""
MAX_TOKENISED_ROWS = 20_000
"""The most prompts that are tokenized at the start because they may be too long. A million would take minutes."""
logger = logging.getLogger(__name__)

type LoadedSets = list[dict[Split, TaskSet]]
"""The rows of each data set, by their split."""


@dataclass(frozen=True)
class Sampling:
    """How a group is sampled and scored."""

    group_size: int
    temperature: float
    top_p: float
    top_k: int
    reward_context: RewardContext
    with_mask: bool = False
    num_top: int = 0
    """These two are as in a `Request`."""


@dataclass(frozen=True)
class DataSet:
    """One split of one data set, with the environment in which its tasks are played."""

    name: str
    weight: float
    tasks: TaskSet
    environment: Environment


@dataclass(frozen=True)
class Prompt:
    """A task, with the token ids of its first prompt."""

    data_set: DataSet
    task: Task
    tokens: list[int]

    def group(self, number: int, trajectories: list[Trajectory]) -> Group:
        """Return the group of this prompt's trajectories. `number` is its position in a step or an evaluation."""
        task = self.task
        return Group(f"{number}: {task.origin}", trajectories, self.data_set.name, task.origin, task.answer, task)


def load_sets(sets: Sequence[SetConfig], splits: Sequence[Split]) -> LoadedSets:
    """Read and check the rows of each data set."""
    return [load_splits(member.data, splits) for member in sets]


class Collector:
    """Holds a run's data sets, and samples a group for a prompt.

    Its constructor finds the mistakes in the data, the environments and the rewards, before a model loads. It reads
    the data itself, unless the caller has done so and passes it as `loaded`.
    """

    def __init__(
        self,
        sets: Sequence[SetConfig],
        splits: Sequence[Split],
        renderer: Renderer,
        make_environment: Callable[[SetConfig], Environment],
        *,
        ignore_eos: bool,
        stop_texts: Sequence[str] = (),
        exclude_held_out: bool = False,
        loaded: LoadedSets | None = None,
    ) -> None:
        self._data = sets[0].data
        """Only for the keys that all sets share, such as `max_prompt_tokens`."""
        self._renderer = renderer
        self.after_scoring: dict[str, Callable[[Prompt, list[Trajectory]], None]] = {}
        """By a data set's name, a function that may add to the trajectories of each of its scored groups."""
        self._has_skipped = False
        self._stop_tokens = () if ignore_eos else renderer.stop_tokens
        self._stop_texts = tuple(stop_texts)
        self.sets: dict[Split, list[DataSet]] = {split: [] for split in splits}
        self.system_prompts: dict[str, str] = {}
        """The system prompts that were chosen for data sets without one, by the set's name."""
        for member in sets:
            register_secrets(member.env, member.rewards)
        if loaded is None:
            loaded = load_sets(sets, splits)
        held_out = [tasks["eval"] for tasks in loaded if exclude_held_out and holds_rows_out(tasks)]
        for member, tasks in zip(sets, loaded, strict=True):
            if tasks:
                self._add_set(member, tasks, held_out, make_environment)
        if not self.sets[splits[0]]:
            raise UserError(f"data.{splits[0]} is not set. Set it to a file or a hub id.")
        for data_set in self.all_sets:
            reason = data_set.tasks.reason_for_images or data_set.environment.reason_for_images()
            if reason:
                self._renderer.expect_images(reason)
            if data_set.environment.config.name == "agent":
                data_set.tasks.refuse_videos("the environment `agent` cannot pass one through the gateway")
        self._longest = max(self._check(data_set) for data_set in self.all_sets)

    @property
    def all_sets(self) -> list[DataSet]:
        """Each data set of the first split, followed by those of any other."""
        return [data_set for of_split in self.sets.values() for data_set in of_split]

    def show_example(self) -> None:
        """Log the first prompt as the model reads it."""
        data_set = self.all_sets[0]
        prompt = next(self.prompts(data_set, data_set.tasks))
        thinking = ""
        if self._renderer.opens_reasoning(prompt.tokens):
            thinking = " Thinking is on, so an answer counts only after </think>."
        text = shown(self._renderer, prompt.tokens, itertools.repeat(False), EXAMPLE_CHARS)
        logger.info(
            "%s, as the model reads it:\n%s\nIts answer: %.200r.%s",
            prompt.task.origin,
            text,
            prompt.task.answer,
            thinking,
        )

    def demand(self, sequences: int, routes: bool) -> Demand:
        """Return what an engine must have room for, with `sequences` sequences in flight."""
        max_length = self.all_sets[0].environment.limits.length
        turns = max(data_set.environment.config.turn_limit for data_set in self.all_sets)
        return Demand(sequences, self._longest, max_length, self._renderer.expects_images, routes, turns)

    def prompts(self, data_set: DataSet, tasks: Iterable[Task]) -> Iterator[Prompt]:
        """Yield each task's prompt. One that is too long is refused or skipped, as `data.overlong_prompts` says."""
        environment = data_set.environment
        max_tokens = environment.limits.prompt_tokens
        limit = "data.max_prompt_tokens" if max_tokens == self._data.max_prompt_tokens else "the model's context"
        for task in tasks:
            # Tokenizing megabytes would take seconds and gigabytes.
            min_tokens = estimate_min_tokens(task.messages, environment.tools.schemas or task.tools)
            length = f"at least {min_tokens}"
            if min_tokens <= max_tokens:
                tokens = self._renderer.prompt(task, environment.tools.schemas)
                if len(tokens) <= max_tokens:
                    yield Prompt(data_set, task, tokens)
                    continue
                length = str(len(tokens))
            problem = f"{task.origin} has a prompt of {length} tokens, over {limit} ({max_tokens})"
            if self._data.overlong_prompts == "error":
                counted = " That includes the system prompt for `math`." if data_set.name in self.system_prompts else ""
                raise UserError(f"{problem}.{counted} Raise the limit, or set data.overlong_prompts=skip.")
            if not self._has_skipped:
                logger.warning("%s. It is skipped, as is any other such row.", problem)
                self._has_skipped = True

    async def rollout(
        self, engine: Router, slot: int, prompt: Prompt, sampling: Sampling, seed: Sequence[int]
    ) -> list[Trajectory]:
        """Sample and score one group."""

        async def sample(
            seed: int,
            tokens: list[int],
            max_tokens: int,
            turn: int,
            *images: PlacedImage,
            stop: tuple[str, ...] = (),
            answer_stop: tuple[str, ...] = (),
        ) -> Generation:
            request = Request(
                prompt=tokens,
                max_new_tokens=max_tokens,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k,
                stop_tokens=self._stop_tokens,
                seed=seed + (turn << 32),
                images=images,
                # The next step waits for the oldest groups, whose later turns should not queue behind newer ones.
                priority=1 + slot,
                stop_texts=self._stop_texts + stop,
                answer_stop_texts=answer_stop,
                starts_in_reasoning=bool(answer_stop) and self._renderer.opens_reasoning(tokens),
                with_mask=sampling.with_mask,
                num_top=sampling.num_top,
            )
            return await engine.generate(request, slot)

        seeds = np.random.SeedSequence(seed).generate_state(sampling.group_size).tolist()
        samplers = [functools.partial(sample, episode_seed) for episode_seed in seeds]
        return await self.play(prompt, samplers, sampling.reward_context)

    async def play(
        self, prompt: Prompt, samplers: Sequence[Sampler | TextSampler], reward_context: RewardContext
    ) -> list[Trajectory]:
        """Run and score one episode per sampler."""
        environment = prompt.data_set.environment
        if any(part["type"] == "video" for part in media_parts(prompt.task.messages)):
            # A thread decodes the videos for the whole group, so that other groups go on meanwhile.
            await asyncio.to_thread(self._renderer.images, prompt.tokens, prompt.task.messages)
        trajectories = await environment.rollout(prompt.task, prompt.tokens, samplers, reward_context)
        # The rewards have checked each episode's last sequence, but an environment may pay the earlier ones too.
        check_scores(trajectories, prompt.task.origin)
        if prompt.data_set.name in self.after_scoring:
            self.after_scoring[prompt.data_set.name](prompt, trajectories)
        return trajectories

    def _add_set(
        self,
        config: SetConfig,
        tasks: dict[Split, TaskSet],
        held_out: Sequence[TaskSet],
        make_environment: Callable[[SetConfig], Environment],
    ) -> None:
        """Add one data set's splits. Its training rows lose those that are in any of `held_out`."""
        key = f"data.mix.{config.name}" if config.name else "data"
        for split, read in tasks.items():
            logger.info("%s.%s: %s", key, split, read.describe())
        if "train" in tasks:
            for other in held_out:
                tasks["train"] = without_held_out_tasks(
                    tasks["train"], other, prompt_is_the_task=config.env.prompt_is_the_task
                )
            warnings = data_warnings(tasks["train"], tasks.get("eval"))
        else:
            warnings = [f"{origin} {remark}." for remark, origin in tasks["eval"].remarks.items()]
        for warning in warnings:
            logger.warning(warning)
        if needs_boxed_prompt(config, tasks.values(), self._renderer):
            logger.info(
                "%s.system_prompt is not set, and the prompts name no form for the answer, so it is: %s",
                key,
                BOXED_PROMPT,
            )
            self.system_prompts[config.name] = BOXED_PROMPT
            tasks = {split: read.with_system_prompt(BOXED_PROMPT) for split, read in tasks.items()}
        environment = make_environment(config)
        for split, read in tasks.items():
            if not environment.is_multi_turn:
                check_passages_are_shown(read[0], config.data)
            self.sets[split].append(DataSet(config.name, config.weight, read, environment))

    def _check(self, data_set: DataSet) -> int:
        """Check the rows, and return the length of the longest prompt that the engine is likely to get."""
        tasks = data_set.tasks
        environment = data_set.environment
        for task in tasks if environment.rewards.reads_tests else tasks.examples():
            environment.rewards.check(task)
        # A prompt's length in bytes is an upper bound on its tokens.
        upper_bounds = tasks.lengths + self._template_tokens(data_set)
        doubtful = int((upper_bounds > environment.limits.prompt_tokens).sum())
        count = min(doubtful, MAX_TOKENISED_ROWS) if self._data.overlong_prompts == "error" else 0
        if 0 < count < doubtful:
            logger.info(
                "Only the %d longest prompts of %s are tokenised now. A shorter one may still be over the limit.",
                count,
                tasks.source,
            )
        measured_rows = sorted(tasks.longest(max(count, MEASURED_ROWS)))
        prompts = self.prompts(data_set, (tasks[index] for index in measured_rows))
        longest = max((len(prompt.tokens) for prompt in prompts), default=environment.limits.prompt_tokens)
        if next(self.prompts(data_set, tasks), None) is None:
            raise UserError(f"Every prompt in {tasks.source} is over data.max_prompt_tokens. Raise it.")
        # A later turn's prompt is the whole context so far, which the engine should find in its prefix cache.
        if environment.is_multi_turn:
            return min(environment.limits.prompt_tokens, environment.limits.context_length(longest))
        return longest

    def _template_tokens(self, data_set: DataSet) -> int:
        """Return the most tokens that the template adds to a row. Each kind of row is rendered, to refuse it now."""
        schemas = data_set.environment.tools.schemas
        longest = 0
        has_warned = False
        for task in data_set.tasks.examples():
            if estimate_min_tokens([], schemas or task.tools) > data_set.environment.limits.prompt_tokens:
                continue  # `prompts` refuses or skips it without tokenizing.
            bare = replace(task, messages=[message | {"content": "?"} for message in task.messages])
            tokens = self._renderer.prompt(bare, schemas)
            longest = max(longest, len(tokens))
            if task.tools and not has_warned and tokens == self._renderer.prompt(replace(bare, tools=[]), schemas):
                if not schemas:
                    raise UserError(
                        f"{task.origin} has `tools`, but the chat template does not show them to the model. Name a "
                        "template that does in data.chat_template, or remove the column."
                    )
                has_warned = True
                logger.warning("%s has `tools`, which the model does not see: env.tools replaces them.", task.origin)
        return longest
