"""`PromptStream` draws an RL run's training prompts, and remembers where a resumed run must continue."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_rl.checkpoint.manifest import Progress
from megatron_rl.config import Config
from megatron_rl.data.curriculum import Curriculum, StreamPosition
from megatron_rl.monitor import correctness
from megatron_rl.monitor.summary import has_rewards
from megatron_rl.records import Group
from megatron_rl.rollout.collector import Collector, Prompt
from megatron_rl.run.batch_source import data_key

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DrawnPrompt:
    prompt: Prompt
    row: int
    """Its index in its data set."""
    next_position: StreamPosition
    """The position in the data after this prompt."""


class PromptStream:
    """Draws prompts in the curriculum's order, and gives the curriculum each row's pass rate.

    Every rank draws the same prompts.
    """

    def __init__(self, config: Config, collector: Collector, progress: Progress) -> None:
        self._collector = collector
        self._sets = {data_set.name: data_set for data_set in collector.sets["train"]}
        self._skips_rows = min(config.data.keep_solved, config.data.keep_unsolved) < 1
        self._sets_without_correctness: set[str] = set()
        self._position = StreamPosition(progress.tasks_drawn, progress.rows_drawn)
        """The position after the last prompt that a step has used. A resumed run draws any later ones again."""

        sizes = {name: len(data_set.tasks) for name, data_set in self._sets.items()}
        self._curriculum = Curriculum(sizes, config.data, config.seed, self._position)
        for name, data_set in self._sets.items():
            # A set whose contents have changed has other rows, and so starts without pass rates.
            if progress.fingerprints.get(data_key(name)) == data_set.tasks.fingerprint:
                self._curriculum.pass_rates[name] |= progress.pass_rates.get(name, {})

    def draw(self, step: int) -> DrawnPrompt:
        """Return the next prompt that is not skipped for its length."""
        while True:
            name, row = self._curriculum.draw(step)
            data_set = self._sets[name]
            prompt = next(self._collector.prompts(data_set, [data_set.tasks[row]]), None)
            if prompt is not None:
                return DrawnPrompt(prompt=prompt, row=row, next_position=self._curriculum.position)

    def mark_used(self, prompts: Sequence[DrawnPrompt], groups: Sequence[Group]) -> None:
        """Move past `prompts`, and record the pass rate of each one's group."""
        self._position = prompts[-1].next_position
        judges = correctness.by_data_set(groups)
        for name, judge in judges.items():
            if judge is None:
                self._drop_pass_rates(name)
        for drawn, group in zip(prompts, groups, strict=True):
            judge = judges[group.data_set]
            is_scored = group.scored_attempts and has_rewards([group])
            if judge and is_scored and group.data_set not in self._sets_without_correctness:
                self._curriculum.pass_rates[group.data_set][drawn.row] = round(judge.pass_rate(group), 4)

    def metrics(self) -> Mapping[str, float]:
        """Count the rows that are always or never solved, if such rows are skipped."""
        if not self._skips_rows:
            return {}
        rates = [rate for of_set in self._curriculum.pass_rates.values() for rate in of_set.values()]
        return {"prompts_solved": rates.count(1), "prompts_unsolved": rates.count(0)}

    def state_dict(self) -> dict[str, Any]:
        """Return the fields of `Progress` that the constructor reads."""
        return {
            "tasks_drawn": self._position.draws,
            "rows_drawn": self._position.rows,
            "pass_rates": {name: dict(rates) for name, rates in self._curriculum.pass_rates.items()},
        }

    def _drop_pass_rates(self, name: str) -> None:
        """Forget the rates of a set that has no correctness score. Its earlier rewards were 0 or 1 by chance."""
        if self._skips_rows and name not in self._sets_without_correctness:
            logger.info(
                "%s has no pass rates, so data.keep_solved and data.keep_unsolved skip none of its rows. %s",
                data_key(name),
                correctness.ACCURACY_HELP,
            )
        self._sets_without_correctness.add(name)
        self._curriculum.pass_rates[name].clear()
