"""What `sft`, `dpo` and `reward-model` differ in: their rows, their loss and their held-out scores."""

import abc
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import override

from megatron_rl.algorithms.loss import CrossEntropy
from megatron_rl.algorithms.loss_types import Loss
from megatron_rl.algorithms.preference import PairLoss, PreferenceLoss, RewardLoss
from megatron_rl.algorithms.samples import Sample
from megatron_rl.config import Config
from megatron_rl.loops.pair_dataset import DATASET_TYPES
from megatron_rl.loops.sft_dataset import SFTDataset
from megatron_rl.records import Trajectory
from megatron_rl.run.defaults import Command
from megatron_rl.training.heads.lm import inputs_of
from megatron_rl.training.trainer import Trainer
from model_bridges.errors import UserError
from model_bridges.runtime import distributed


@dataclass(frozen=True, kw_only=True)
class Objective(abc.ABC):
    """What the supervised loop trains on."""

    dataset_type: type[SFTDataset]
    batch_size: int
    """The rows in one step."""
    loss: Loss
    metrics: tuple[str, ...]
    """The step's metrics that are logged besides the loop's own."""

    @abc.abstractmethod
    def samples(self, rows: Sequence[Sequence[Trajectory]]) -> list[Sample]:
        """Return the samples of each row's sequences."""

    @abc.abstractmethod
    def held_out_sums(self, trainer: Trainer, samples: Sequence[Sample]) -> Mapping[str, float]:
        """Return this rank's part of the sums that `scores` needs. This is collective."""

    @abc.abstractmethod
    def scores(self, sums: Mapping[str, float]) -> dict[str, float]:
        """Return an evaluation's scores. `sums` are over all ranks, and have the number of `rows` too."""


class SFTObjective(Objective):
    """The objective of `sft`: the mean cross-entropy of the replies' tokens."""

    @override
    def samples(self, rows: Sequence[Sequence[Trajectory]]) -> list[Sample]:
        return [Sample.of(sequence, group) for group, row in enumerate(rows) for sequence in row]

    @override
    def held_out_sums(self, trainer: Trainer, samples: Sequence[Sample]) -> Mapping[str, float]:
        logprobs = trainer.logprobs(trainer.prepare(samples))
        if not trainer.model.reports_predictions:
            return {}
        return {"loss": -sum(float(each.sum()) for each in logprobs), "tokens": sum(map(len, logprobs))}

    @override
    def scores(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {"loss": sums["loss"] / sums["tokens"], "conversations": sums["rows"]}


@dataclass(frozen=True, kw_only=True)
class PairObjective(Objective):
    """The objective of `dpo` and `reward-model`: the mean of a loss on pairs."""

    loss: PairLoss

    @override
    def samples(self, rows: Sequence[Sequence[Trajectory]]) -> list[Sample]:
        return [Sample(each, each.reward, group, unit=0) for group, pair in enumerate(rows) for each in pair]

    @override
    def held_out_sums(self, trainer: Trainer, samples: Sequence[Sample]) -> Mapping[str, float]:
        """Return this rank's part of the sums of the pairs' losses and metrics. This is collective."""
        micro_batches = trainer.prepare(samples)
        predictions = trainer.logprobs(micro_batches)
        references = trainer.reference_logprobs(micro_batches.batches) if self.loss.needs.reference else []
        sums = Counter[str]()
        with distributed.raise_on_all_ranks():
            for index, its_predictions in enumerate(predictions):
                its_samples = micro_batches.batches[index].samples
                if not its_samples or not trainer.model.reports_predictions:
                    continue
                inputs = replace(inputs_of(its_samples), reference_logprobs=references[index] if references else None)
                losses, metrics = self.loss.of_pairs(inputs, its_predictions)
                sums.update({name: float(values.sum()) for name, values in (metrics | {"loss": losses}).items()})
        return sums

    @override
    def scores(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {name: sums[name] / sums["rows"] for name in ("loss", *self.loss.metrics)} | {"pairs": sums["rows"]}


def make_objective(config: Config, command: Command) -> Objective:
    """Return the objective of `sft`, `dpo` or `reward-model`. `config` comes from `for_command`."""
    dataset_type = DATASET_TYPES[command]
    if command == "sft":
        return SFTObjective(
            dataset_type=dataset_type, batch_size=config.sft.batch_size, loss=CrossEntropy(), metrics=("entropy",)
        )
    loss = _checked_preference_loss(config) if command == "dpo" else RewardLoss(config.preference.center_coef)
    metrics = ("entropy", *loss.metrics) if config.output_head == "lm" else loss.metrics
    batch_size = config.preference.batch_size
    return PairObjective(dataset_type=dataset_type, batch_size=batch_size, loss=loss, metrics=metrics)


def _checked_preference_loss(config: Config) -> PairLoss:
    loss = PreferenceLoss(config.preference, config.algorithm.options)
    loss.try_out(distributed.device())
    if config.reference.path and not loss.needs.reference:
        raise UserError(f"reference.path is set, and preference.loss={config.preference.loss} uses none. Remove it.")
    return loss
