"""`Run` is the interface on which the RL loop, the SFT loop and a user's own loop are written."""

import asyncio
import contextlib
import enum
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from megatron_rl.algorithms.advantages import GroupValues
from megatron_rl.algorithms.functions import Spec
from megatron_rl.algorithms.loss import PolicyLoss
from megatron_rl.algorithms.loss_types import Loss
from megatron_rl.algorithms.samples import Sample
from megatron_rl.config import Config
from megatron_rl.records import Group, Task
from megatron_rl.rollout import held_out
from megatron_rl.rollout.metadata import all_gather_trajectories
from megatron_rl.rollout.queue import OnEarlyGroups
from megatron_rl.run.batch_source import BatchSource
from megatron_rl.run.checkpoint_manager import CheckpointManager
from megatron_rl.run.folder import RunFolder
from megatron_rl.run.idle_steps import IdleSteps
from megatron_rl.run.objective import make_advantages
from megatron_rl.run.step_logger import StepLogger
from megatron_rl.run.step_state import StepState
from megatron_rl.training import mismatch
from megatron_rl.training.critic import Critic, check_has_returns
from megatron_rl.training.minibatch import MiniBatch
from megatron_rl.training.optim.groups import learning_rate
from megatron_rl.training.trainer import Trainer
from megatron_rl.training.update import Metrics, Update
from megatron_rl.utils import preemption
from megatron_rl.utils.progress import phase
from model_bridges.errors import RunError, UserError
from model_bridges.runtime import distributed

type Evaluator = Callable[[], Awaitable[Mapping[str, float] | None]]
type OnStep = Callable[[Metrics], object]


class WeightsState(enum.Enum):
    """Which step the trainer's weights belong to. That decides whether they can be saved."""

    FINISHED = enum.auto()
    """They are those of the last finished step."""
    UPDATED = enum.auto()
    """The current step has changed them. Finishing that step makes them fit to save."""
    BROKEN = enum.auto()
    """The current step failed between its updates, so they belong to no step."""


class Run:
    """One training run: rollouts, updates, weight sync, evaluation and checkpoints. All methods are collective.

    The engines sleep and wake as the calls need. docs/python.md describes the public methods.
    """

    def __init__(
        self,
        *,
        config: Config,
        folder: RunFolder,
        trainer: Trainer,
        source: BatchSource,
        checkpoints: CheckpointManager,
        step_logger: StepLogger,
        critic: Critic | None = None,
        on_step: OnStep | None = None,
    ) -> None:
        self.config = config
        self.folder = folder
        self.trainer = trainer
        self.critic = critic
        self.source = source
        self.checkpoints = checkpoints
        self.is_stopping = False
        """Whether a signal has asked the run to stop after the last finished step."""
        self._engines = source.engines
        self._step_logger = step_logger
        self._on_step = on_step
        self._resumed_step = self.finished_steps
        self._weights_state = WeightsState.FINISHED
        self._has_trained = False
        self._recording: Future[None] | None = None
        self._step = self._new_step(self.finished_steps)

    @property
    def finished_steps(self) -> int:
        return self.checkpoints.progress.step

    @property
    def has_open_step(self) -> bool:
        """Whether the weights have been updated in a step that is not finished yet."""
        return self._weights_state is not WeightsState.FINISHED

    def remaining_steps(self) -> Iterator[int]:
        """Yield the number of each step, from 1 or from after the checkpoint that the run resumed."""
        while self.finished_steps < self.source.steps and not self.is_stopping:
            self._step = self._new_step(self.finished_steps + 1)
            yield self._step.number
            if self.finished_steps < self._step.number:
                raise UserError(f"Step {self._step.number} was not finished. End each with `await run.finish_step()`.")

    def check_for_idle_step(self, idle: IdleSteps) -> None:
        """Let `idle` count the current step, if it was to train the policy. Call this after the step's updates.

        If nothing is left to learn, this step becomes the last one, and so is evaluated, saved and exported.
        """
        if not self._trains_policy:
            return
        idle.observe(self.metrics(), self._step.groups)
        if idle.is_solved:
            self.source.steps = self._step.number

    def cause_of_idle_steps(self) -> str | None:
        """Describe what ruined the policy, if the diagnosis finds that anything did. This is collective."""
        return self._step_logger.cause_of_idle_steps()

    async def sample(
        self, tasks: Sequence[Task] | None = None, on_early_groups: OnEarlyGroups | None = None, whole: bool = True
    ) -> list[Group]:
        """Return a scored group for each of the step's next prompts, or for each of your own `tasks`.

        Without `whole`, a rank gets only the metadata of other ranks' trajectories, which is all that the other methods
        need. `on_early_groups` gets the groups that finish early in that form, and may accumulate their gradients.
        """
        step = self._step
        await self._stop_if_interrupted()
        await self._wake_engines()
        with step.timing("time_rollout"):
            with phase(f"Step {step.number}: sampling", announce=self._is_first_step and self._engines is not None):
                if tasks is None:
                    batch = await self.source.next_batch(step.number, on_early_groups)
                else:
                    batch = await self.source.batch_of(tasks, step.number, first=len(step.groups))
            await self._sleep_engines()
            groups = batch.groups
            if whole:
                groups = await distributed.in_thread(all_gather_trajectories, groups)
        step.values |= batch.metrics
        step.groups += groups
        step.update.probes = batch.probes
        return groups

    async def values(self, groups: Sequence[Group]) -> GroupValues | None:
        """Return the critic's values for the sampled tokens of each group's trajectories, or None without a critic."""
        critic = self.critic
        if critic is None:
            return None
        await self._sleep_engines()
        with self._step.timing("time_critic"):
            return await self._compute("computing values", lambda: critic.values(groups))

    def advantages(
        self, groups: Sequence[Group], advantage: Spec | None = None, values: GroupValues | None = None
    ) -> list[Sample]:
        """Return the groups' trajectories with their advantages, by the config's estimator or by `advantage`.

        With the critic's `values`, the samples can also be passed to `update_critic`.
        """
        samples, are_zero = make_advantages(self.config, advantage).samples(groups, self._step.number, values)
        if (advantage or self.config.algorithm.advantage) != "none":
            for group, is_zero in zip(groups, are_zero, strict=True):
                self._step.has_zero_advantage[group.name] = is_zero
        return samples

    async def forward(self, samples: Sequence[Sample]) -> list[NDArray[np.float32]]:
        """Return the current policy's log-probs of each sample's trained tokens. No gradients are taken."""
        await self._sleep_engines()
        return await self._compute_forward("computing log-probs", lambda: self.trainer.sample_logprobs(samples))

    async def prepare(
        self, samples: Sequence[Sample], loss: Loss | Spec | None = None, updates: int | None = None, epochs: int = 1
    ) -> list[MiniBatch]:
        """Pack the samples into one mini-batch per update, and return that list `epochs` times over.

        `loss` and `updates` default to the config's. During the critic's warm-up, the list is empty.
        """
        if hasattr(loss, "needs_sequences"):
            full_loss = cast(Loss, loss)
        else:
            full_loss = PolicyLoss(self.config.algorithm, cast(Spec | None, loss))
        count = updates or self.config.train.updates_per_step
        self._step.samples += samples
        self._step.values["lr"] = self._scheduled_lr
        trained = samples if self._trains_policy else []
        await self._sleep_engines()
        return await self._compute("preparing", lambda: self._step.update.prepare(trained, full_loss, count, epochs))

    async def forward_backward(self, mini_batch: MiniBatch, is_last: bool = False) -> None:
        """Add the mini-batch's gradients. The next `step` treats all that were added as one mini-batch.

        `is_last` promises that `step` comes next, so that the gradients can be reduced during this pass.
        """
        if not self.has_open_step:
            # After the first update, only finishing the step leads to weights from which a run can resume.
            await self._stop_if_interrupted()
        is_first_pass = not self._has_trained
        self._has_trained = True
        await self._sleep_engines()
        update = self._step.update
        await self._compute("training", lambda: update.forward_backward(mini_batch, is_last), announce=is_first_pass)

    async def step(self, lr: float | None = None) -> None:
        """Clip the gradients, and update the weights at the rate `lr` or at the schedule's."""
        await self._compute("reducing the gradients", self._step.update.reduce)
        if not self.has_open_step:
            self._weights_state = WeightsState.UPDATED
        if self._engines:
            self._engines.is_current = False
        rate = self._scheduled_lr if lr is None else lr
        self._step.values["lr"] = rate
        await self._compute("updating the weights", lambda: self._step.update.step(rate))

    async def update_critic(self, samples: Sequence[Sample]) -> None:
        """Train the critic on the samples' returns. Without a critic, nothing happens.

        Call this after the policy's updates. A step that fails their checks then leaves both models as they were.
        """
        critic = self.critic
        if critic is None:
            return
        check_has_returns(samples)
        if not self.has_open_step:
            await self._stop_if_interrupted()
            self._weights_state = WeightsState.UPDATED
        await self._sleep_engines()
        if not self._step.update.has_gradients:
            self.trainer.optimizer.release_gradients()
        with self._step.timing("time_critic"):
            self._step.values |= await self._compute("training the critic", lambda: critic.update(samples))

    async def sync(self) -> None:
        """Give the engines the trainer's weights."""
        with self._step.timing("time_sync"), phase("Syncing the weights", announce=False), self._deferring_failure():
            await self._stop_if_interrupted()
            await self._sync_engines(self._step.number)

    async def evaluate(self, evaluator: Evaluator | None = None) -> None:
        """Evaluate the model, if that is due. Without an `evaluator`, sample the held-out prompts."""
        step = self._step
        if step.failure or not self._is_evaluation_due():
            return
        with self._deferring_failure():
            await self._stop_if_interrupted()
            scores = await (evaluator or self._held_out_scores)()
            if scores:
                self._step_logger.log_evaluation(step.number, scores)
            step.is_best = self.folder.is_best(step.number, scores or {})

    def metrics(self) -> Metrics:
        """Return the current step's metrics so far."""
        return self._step.metrics(uses_advantages=self.config.algorithm.advantage != "none")

    async def finish_step(self, metrics: Mapping[str, float | None] | None = None) -> None:
        """Record the step with any further `metrics`, and save it if that is due."""
        await self.record_step(self.metrics() | dict(metrics or {}), self._step.groups)

    async def record_step(self, metrics: Mapping[str, float | None], groups: Sequence[Group] = ()) -> None:
        """Finish the step as `finish_step` does, but log only these metrics and groups."""
        # This takes a thread, since in asynchronous RL tools are running, and their time limits would pass meanwhile.
        self._recording = distributed.start_thread(lambda: self._record_and_save(metrics, groups))
        await asyncio.wrap_future(self._recording)
        failure = self._step.failure
        if failure and not isinstance(failure, preemption.Stopped):
            raise failure
        if self._on_step:
            self._on_step({"step": self.finished_steps, **metrics})
        if failure:
            raise failure

    def save(self) -> Path:
        """Save the last finished step now, and return its checkpoint."""
        if self.has_open_step or not self.finished_steps:
            raise UserError("Only a finished step can be saved. Call `save` after `await run.finish_step()`.")
        return self.checkpoints.save_and_wait()

    def save_what_is_finished(self) -> None:
        """Save the last finished step, if there is one. A step that has made its updates is finished first."""
        if self._recording and not self._recording.done():
            raise RunError(f"Step {self._step.number} is still being recorded.")
        if self._weights_state is WeightsState.BROKEN:
            raise RunError(f"Step {self._step.number} failed between its updates, so its weights cannot be saved.")
        if self.has_open_step:
            self._record_and_save(self.metrics(), self._step.groups)
        if self.finished_steps:
            self.save()

    def _new_step(self, number: int) -> StepState:
        # In asynchronous RL, the mismatch check must leave out the tokens of older weights.
        version = number - 1 if self.config.rollout.max_staleness else None
        update = Update(self.trainer, version, step=number, gap_history=self.checkpoints.progress.gap_history)
        return StepState(number=number, update=update)

    def _record_and_save(self, metrics: Mapping[str, float | None], groups: Sequence[Group]) -> None:
        """Log the current step, count it as finished, and save it if that is due."""
        step = self._step
        checkpoints = self.checkpoints
        if self._resumed_step and self._is_first_step:
            # Only now has the resumed run's config had a part in the model.
            self.folder.record_config()
        self._step_logger.log_step(step.number, metrics, groups, step.samples)

        gap_history = mismatch.extend_history(checkpoints.progress.gap_history, step.update.gaps.by_engine)
        head_states = self.trainer.finish_step(step.values | dict(metrics))
        changes = {"step": step.number, "gap_history": gap_history, "head_states": head_states}
        changes |= self.source.state_dict()
        checkpoints.progress = checkpoints.progress.model_copy(update=changes)
        by_rank = distributed.gather((preemption.stop_requested(), checkpoints.is_overdue()))
        self._weights_state = WeightsState.FINISHED
        self.is_stopping = any(stop_requested for stop_requested, _ in by_rank)
        is_overdue = any(is_overdue for _, is_overdue in by_rank)

        checkpoints.saver.check()
        if self.is_stopping or is_overdue or step.is_best or self._is_due(self.config.checkpoint.every):
            goes_on = step.number < self.source.steps and not self.is_stopping
            checkpoints.start_saving(background=self.config.checkpoint.background and goes_on)

    def _is_evaluation_due(self) -> bool:
        number = self._step.number
        if number == 0:
            return self.config.eval.before_training
        if not self._is_due(self.config.eval.every):
            return False
        # A resumed run evaluates the step that it resumed only if that evaluation had failed.
        return number != self.finished_steps or not self.folder.has_evaluation(number)

    async def _held_out_scores(self) -> Mapping[str, float] | None:
        """Sample the held-out prompts, write the samples, and return their scores."""
        await self._wake_engines()
        groups = await self.source.sample_held_out(self._step.number)
        if not groups:
            return None
        self._step_logger.write_held_out(self._step.number, groups)
        scores = held_out.scores(groups)
        if self.trainer.teachers is not None:
            samples, _ = make_advantages(self.config, "none").samples(groups)
            await self._sleep_engines()
            kl = await self._compute_forward("scoring with the teacher", lambda: self.trainer.teacher_kl(samples))
            scores["teacher_kl"] = kl
        return scores

    async def _stop_if_interrupted(self) -> None:
        """Raise `Stopped` on all ranks, if one has been asked to stop at once."""
        if await distributed.in_thread(distributed.any_rank, preemption.stop_is_urgent()):
            raise preemption.Stopped

    async def _sleep_engines(self) -> None:
        if self._engines:
            await self._engines.sleep()

    async def _wake_engines(self) -> None:
        """Sync the engines, if they are asleep or have older weights."""
        if self._engines and not self._engines.is_current:
            await self._sync_engines(self._step.number if self.has_open_step else self.finished_steps)

    async def _sync_engines(self, version: int) -> None:
        if not self._engines:
            return
        if self._engines.placement.sleeps:
            if self._step.update.has_gradients:
                raise UserError(
                    "The engines need the gradients' memory. Call `step` first, or set rollout.sleep=false."
                )
            self.trainer.optimizer.release_gradients()
        await self._engines.sync(self.trainer.weights, version)
        self._step.values["sync_bytes"] = self._engines.router.syncer.bytes_per_worker

    @property
    def _scheduled_lr(self) -> float:
        if not self._trains_policy:
            return 0.0
        skipped = self._critic_warmup_steps
        return learning_rate(self.config.optimizer, self._step.number - skipped, self.source.steps - skipped)

    @property
    def _trains_policy(self) -> bool:
        """Whether the current step updates the policy. During the critic's warm-up it does not."""
        return not self._critic_warmup_steps or self._step.number > self._critic_warmup_steps

    @property
    def _critic_warmup_steps(self) -> int:
        return self.config.critic.warmup_steps if self.critic else 0

    @property
    def _is_first_step(self) -> bool:
        """Whether no step has been finished since this process started or resumed the run."""
        return self.finished_steps == self._resumed_step

    def _is_due(self, every: int) -> bool:
        """Return whether the current step is the last one or a multiple of `every`, where 0 means never."""
        number = self._step.number
        return number == self.source.steps or (every > 0 and number % every == 0)

    @contextlib.contextmanager
    def _deferring_failure(self) -> Iterator[None]:
        """Hold back an error that all ranks share until the step is recorded, so that its update is not lost."""
        try:
            yield
        except (UserError, RunError, preemption.Stopped) as error:
            if self._step.number == self.finished_steps:
                raise
            self._step.failure = error

    async def _compute_forward[T](self, name: str, work: Callable[[], T]) -> T:
        """Like `_compute`, for `work` that packs samples and runs forward passes. It is repeated if memory runs out."""
        return await self._compute(name, lambda: self.trainer.limits.repeat_until_it_fits(work, has_backward=False))

    async def _compute[T](self, name: str, work: Callable[[], T], *, announce: bool = False) -> T:
        """Run the trainer's `work` as a phase of the step."""
        # With episodes under way, a thread leaves the event loop free for them.
        needs_thread = self.config.rollout.max_staleness or self.config.streams_groups
        with phase(f"Step {self._step.number}: {name}", announce):
            try:
                return await distributed.in_thread(work) if needs_thread else work()
            except BaseException:
                if self.has_open_step:
                    self._weights_state = WeightsState.BROKEN
                raise
