"""A run is what the loops are written on: it samples, trains, syncs, evaluates, records and saves."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron_rl.algorithms.loss import Loss
from megatron_rl.checkpoint.manifest import Progress
from megatron_rl.checkpoint.state import Saver
from megatron_rl.config import Config
from megatron_rl.engines.router import Router
from megatron_rl.monitor import Monitor
from megatron_rl.records import Group, Sample
from megatron_rl.rollout.replay import write_rollouts
from megatron_rl.run.folder import RunFolder
from megatron_rl.run.sources import BatchSource, LiveRollouts
from megatron_rl.training.minibatch import MiniBatch
from megatron_rl.training.optimizer import learning_rate
from megatron_rl.training.trainer import Trainer
from megatron_rl.training.update import Metrics, Update
from megatron_rl.utils import preemption
from megatron_rl.utils.progress import phase
from model_bridges.runtime import distributed

type Evaluator = Callable[[], Awaitable[Mapping[str, float] | None]]


@dataclass
class Run:
    """Every rank makes the same calls. Engines sleep and wake, and are checked against the trainer, by themselves."""

    config: Config
    folder: RunFolder
    trainer: Trainer
    source: BatchSource
    router: Router | None
    monitor: Monitor | None
    saver: Saver
    last_checkpoint: Path | None
    done: int
    """How many steps are finished."""
    stopping: bool = False
    _metrics: Metrics = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._resumed_at = self.current = self.done
        """The step that is under way; before the first, the one that the weights are from."""

    def remaining_steps(self) -> Iterator[int]:
        while self.done < self.source.steps and not self.stopping:
            self.current, self._metrics = self.done + 1, {}
            yield self.current

    async def sample(self) -> list[Group]:
        with self._timed("time_rollout"):
            with phase(f"Step {self.current}: sampling", announce=self._is_first_step and self.router is not None):
                batch = await self.source.next_batch(self.current)
            if self.router:
                await self.router.sleep()
        self._metrics |= batch.metrics
        version = self.current - 1 if self.config.rollout.max_staleness else None
        self._update = Update(self.trainer, version, batch.probes)
        return batch.groups

    async def prepare(self, samples: Sequence[Sample], loss: Loss, updates: int = 1) -> list[MiniBatch]:
        """Divide the step's samples into a mini-batch for each update."""
        self._metrics["lr"] = self._lr = learning_rate(self.config.optimizer, self.current, self.source.steps)
        return await self._compute("preparing", lambda: self._update.prepare(samples, loss, updates))

    async def forward_backward(self, mini_batch: MiniBatch) -> None:
        await self._compute("training", lambda: self._update.forward_backward(mini_batch), self._is_first_step)

    async def step(self) -> None:
        """Clip the gradients, and update the weights at this step's rate."""
        await self._compute("updating the weights", lambda: self._update.step(self._lr))

    async def sync(self) -> None:
        """Give the engines the trainer's weights."""
        with self._timed("time_sync"), phase("Syncing the weights", announce=False):
            if self.router:
                if self.router.placement.sleeps:
                    self.trainer.optimizer.release_gradients()
                await self.router.load_weights(self.trainer.weights, self.current)

    async def evaluate(self, evaluator: Evaluator | None = None) -> None:
        """If that is due. The default samples the held-out prompts."""
        settings, step = self.config.eval, self.current
        is_due = step > self.done and self._is_due(settings.every) if step else settings.before_training
        evaluator = evaluator or (self.source.evaluate if isinstance(self.source, LiveRollouts) else None)
        if is_due and evaluator and (scores := await evaluator()) and self.monitor:
            self.monitor.log_eval(step, scores)

    def metrics(self) -> Metrics:
        """Of this step so far."""
        return self._metrics | self._update.metrics()

    async def finish_step(self, metrics: Mapping[str, float | None], groups: Sequence[Group] = ()) -> None:
        """Record the step, and save it if that is due."""
        # In a thread: in asynchronous RL tools are under way, and their time limits would pass meanwhile.
        await distributed.in_thread(self._finish_step, metrics, groups)

    def _finish_step(self, metrics: Mapping[str, float | None], groups: Sequence[Group]) -> None:
        step = self.current
        if self.monitor:
            self.monitor.log_step(step, metrics, groups)
            every = self.config.logging.rollouts_every
            if groups and every and step % every == 0 and self.config.rollout.engine != "replay":
                write_rollouts(self.folder.path / "rollouts" / f"step_{step}.jsonl", step, groups)
        self.stopping = any(distributed.gather(preemption.is_asked()))
        self.saver.check()
        if self.stopping or self._is_due(self.config.checkpoint.every):
            self._save()
        self.done = step

    def _save(self) -> None:
        progress = Progress(step=self.current, tasks_drawn=self.source.position, model_path=self.config.model.path)
        folder, previous = self.folder.checkpoint(self.current), self.last_checkpoint
        goes_on = self.current < self.source.steps and not self.stopping
        self.saver.save(folder, progress, previous, background=goes_on and self.config.checkpoint.background)
        self.last_checkpoint = folder

    @property
    def _is_first_step(self) -> bool:
        return self.done == self._resumed_at

    def _is_due(self, every: int) -> bool:
        return self.current == self.source.steps or (every > 0 and self.current % every == 0)

    async def _compute[T](self, name: str, work: Callable[[], T], announce: bool = False) -> T:
        with phase(f"Step {self.current}: {name}", announce):
            # In a thread, so that the episodes of later steps go on.
            return await distributed.in_thread(work) if self.config.rollout.max_staleness else work()

    @contextlib.contextmanager
    def _timed(self, metric: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._metrics[metric] = time.perf_counter() - start
