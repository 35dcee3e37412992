"""`RolloutManager` is the batch source of an RL run: it has the engines sample each step's groups."""

import asyncio
import functools
import logging
from collections import Counter, deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any, override

from megatron_rl.engines.placement import place
from megatron_rl.records import Group, Task, Trajectory
from megatron_rl.rewards.arguments import RewardContext
from megatron_rl.rollout import metadata, probe
from megatron_rl.rollout.collector import Sampling
from megatron_rl.rollout.dynamic_sampling import DynamicSampling
from megatron_rl.rollout.queue import OnEarlyGroups, RolloutQueue, wait_on_all_ranks
from megatron_rl.run.batch_source import (
    DEFAULT_RL_STEPS,
    BatchSource,
    RolloutBatch,
    SourceContext,
    count_steps,
    data_key,
)
from megatron_rl.run.engine_manager import EngineManager
from megatron_rl.run.evaluation import HeldOutSampler, load_prompts
from megatron_rl.run.offloading_engines import OffloadingEngineManager
from megatron_rl.run.prompt_stream import DrawnPrompt, PromptStream
from megatron_rl.utils.clock import Stopwatch
from megatron_rl.utils.progress import phase
from model_bridges.errors import UserError
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


class RolloutManager(BatchSource):
    """Samples and scores the groups of each step, and of each evaluation.

    In asynchronous RL it also starts the groups of the next `rollout.max_staleness` steps, and no others. That is
    what bounds their age.
    """

    engines: EngineManager

    def __init__(self, context: SourceContext) -> None:
        config = context.config
        self._config = config
        self._collector = load_prompts(config, context.model, ("train", "eval"))
        if config.rollout.training_top_k != config.rollout.top_k:
            logger.info(
                "rollout.top_k is 0, so training samples with a top-k of %d, which bounds the sampling masks.",
                config.rollout.training_top_k,
            )
        self._prompts = PromptStream(config, self._collector, context.progress)
        self._in_flight: deque[DrawnPrompt] = deque()
        """The prompts whose groups are in the queue, in its order."""
        self._started_in_step = 0
        self._reward_time = Stopwatch()
        self._probes: list[asyncio.Task[Trajectory]] = []
        self._probe_prompt: list[int] = []
        self._dynamic_sampling = None
        if config.algorithm.dynamic_sampling:
            self._dynamic_sampling = DynamicSampling(config.rollout, config.algorithm.max_sampling_rounds)

        demand = self._collector.demand(config.rollout.sequences_in_flight, config.train.replay_routes)
        has_mtp = context.hardware.has_gpus and context.model.mtp_problem() is None
        plan = context.plan_memory(prompt_tokens=demand.prompt_tokens, images=demand.images, has_mtp=has_mtp)
        placement = place(plan.config.rollout, context.model, config.model.dtype, demand, plan.trainer)
        if config.streams_groups and placement.sleeps:
            raise UserError("train.stream_groups needs engines that stay awake. Set rollout.sleep=false, or remove it.")
        manager_class = OffloadingEngineManager if plan.config.train.are_weights_offloaded else EngineManager
        engines = manager_class(config, placement, starts_first=placement.sleeps and not plan.starts_together)
        self._held_out = HeldOutSampler(config, self._collector, engines)

        rows = sum(len(data_set.tasks) for data_set in self._collector.sets["train"])
        super().__init__(
            steps=count_steps(config, steps_per_epoch=rows / config.rollout.prompts_per_step, default=DEFAULT_RL_STEPS),
            fingerprints={
                data_key(data_set.name, split): data_set.tasks.fingerprint
                for split, data_sets in self._collector.sets.items()
                for data_set in data_sets
            },
            description=placement.describe(),
            has_images=demand.images,
            plan=plan,
            engines=engines,
            system_prompts=self._collector.system_prompts,
        )

    @override
    async def next_batch(self, step: int, on_early_groups: OnEarlyGroups | None = None) -> RolloutBatch:
        """Sample and score the groups of `step`. This is collective."""
        config = self._config
        router = self.engines.router
        self._started_in_step = 0
        sample = functools.partial(self._sample, step=step, on_early_groups=on_early_groups)
        metrics: dict[str, float] = {}
        if self._dynamic_sampling:
            groups, metrics = await self._dynamic_sampling.collect(step, sample)
        else:
            groups = await sample(config.rollout.prompts_per_step, 0)

        metrics["time_reward"] = await distributed.in_thread(distributed.all_max, self._reward_time.read_and_reset())
        if self.engines.placement.spec.drafts:
            metrics |= await distributed.in_thread(router.acceptance.reduce_and_reset)
        metrics |= self._prompts.metrics()
        if config.rollout.max_staleness:
            metrics |= _staleness(groups, step)

        updates = config.train.updates_per_step
        if not probe.is_needed(groups, router.ranks_by_engine, config.rollout, config.algorithm, updates=updates):
            return RolloutBatch(groups, metrics)
        self._start_probes(step)
        return RolloutBatch(groups, metrics, await self._take_probes())

    @override
    async def batch_of(self, tasks: Sequence[Task], step: int, first: int) -> RolloutBatch:
        """Return a group for each of `tasks`, in the first data set's environment, numbered from `first`."""
        queue = RolloutQueue(self._collector, self.engines.router)
        prompts = self._collector.prompts(self._collector.sets["train"][0], tasks)
        for index, prompt in enumerate(prompts, first):
            queue.start(index, prompt, self._sampling(step), seed=[self._config.seed, step, index, 1])
        return RolloutBatch(await queue.take(len(queue), first))

    @override
    async def sample_held_out(self, step: int) -> list[Group]:
        return await self._held_out.sample(step)

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._prompts.state_dict()

    @functools.cached_property
    def _queue(self) -> RolloutQueue:
        return RolloutQueue(self._collector, self.engines.router)

    async def _sample(self, count: int, first: int, *, step: int, on_early_groups: OnEarlyGroups | None) -> list[Group]:
        """Return the groups of the next `count` prompts, numbered from `first`."""
        self._fill_queue(count, step)
        prompts = [self._in_flight.popleft() for _ in range(count)]
        self._probe_prompt = prompts[-1].prompt.tokens
        if self._config.rollout.max_staleness:
            # An asynchronous step always needs probes, so they run beside its groups.
            self._start_probes(step)
        groups = await self._queue.take(count, first, on_early_groups)
        self._prompts.mark_used(prompts, groups)
        return groups

    def _fill_queue(self, count: int, step: int) -> None:
        """Start groups until `count` for this step are in flight, and those of the later steps that may start."""
        per_step = self._config.rollout.prompts_per_step
        later_steps = min(self._config.rollout.max_staleness, self.steps - step)
        while len(self._in_flight) < count + later_steps * per_step:
            beyond_this_step = len(self._in_flight) - count
            training_step = step if beyond_this_step < 0 else step + 1 + beyond_this_step // per_step
            drawn = self._prompts.draw(training_step)
            index = self._started_in_step
            self._started_in_step += 1
            number = (step - 1) * per_step + index
            seed = [self._config.seed, step, index]
            self._queue.start(number, drawn.prompt, self._sampling(training_step), seed)
            self._in_flight.append(drawn)

    def _sampling(self, step: int) -> Sampling:
        rollout = self._config.rollout
        return Sampling(
            group_size=rollout.group_size,
            temperature=rollout.temperature,
            top_p=rollout.top_p,
            top_k=rollout.training_top_k,
            reward_context=RewardContext(step, stopwatch=self._reward_time),
            with_mask=rollout.records_masks,
            num_top=self._config.algorithm.rollout_top_k,
        )

    def _start_probes(self, step: int) -> None:
        """Start the step's probes, unless they are under way."""
        if not self._probes:
            self._probes = probe.start(self.engines.router, self._probe_prompt, self._config.rollout, step)

    async def _take_probes(self) -> list[Trajectory]:
        """Wait for all ranks' probes. Of other ranks' probes, only the metadata comes. This is collective."""
        tasks = self._probes
        self._probes = []
        with phase("Sampling from the current weights", announce=False):
            await wait_on_all_ranks(self.engines.router, tasks)
        by_rank = metadata.all_gather_metadata({distributed.rank(): [task.result() for task in tasks]})
        return [trajectory for rank in sorted(by_rank) for trajectory in by_rank[rank]]


def _staleness(groups: Sequence[Group], step: int) -> dict[str, float]:
    """Return the mean and the most steps by which the trainer's weights are ahead of those that sampled a token."""
    tokens_by_age = Counter[int]()
    for group in groups:
        for trajectory in group.trajectories:
            for version, count in trajectory.version_counts.items():
                tokens_by_age[step - 1 - version] += count
    if not tokens_by_age:
        return {}
    mean = fmean(tokens_by_age, weights=list(tokens_by_age.values()))
    return {"staleness_mean": mean, "staleness_max": max(tokens_by_age)}
