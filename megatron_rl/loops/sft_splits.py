"""This module builds SFT's training and held-out sets, and keeps the held-out prompts out of training."""

import logging

from megatron_rl.chat.renderer import Renderer
from megatron_rl.config import Config
from megatron_rl.data.holdout import held_out_rows, is_same_source
from megatron_rl.data.sources import Split
from megatron_rl.loops.sft_dataset import SFTDataset
from model_bridges.errors import UserError
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


def load_sft_splits(
    config: Config, renderer: Renderer, max_positions: int, dataset_type: type[SFTDataset] = SFTDataset
) -> dict[Split, dict[str, SFTDataset]]:
    """Read and check the config's data sets, and return them by split and by name. This is collective.

    Without `data.mix`, the only name is empty.
    """
    sets: dict[Split, dict[str, SFTDataset]] = {"train": {}, "eval": {}}
    excluded = []
    for member in config.data_sets:
        its_config = config.model_copy(update={"data": member.data, "env": member.env})
        with distributed.raise_on_all_ranks():
            splits = {
                split: dataset_type(its_config, split, renderer, max_positions, name=member.name)
                for split in sets
                if getattr(member.data, split)
            }
        for dataset in splits.values():
            dataset.agree()
        if config.data.holdout and "eval" not in splits:
            splits = _split_off(splits["train"], config.data.holdout)
        for split, dataset in splits.items():
            sets[split][member.name] = dataset
        # A set that names one source for both splits asks to be evaluated on its training rows.
        if "eval" in splits and not ("train" in splits and is_same_source(splits["train"], splits["eval"])):
            excluded.append(splits["eval"])

    for name, train in sets["train"].items():
        for held_out in excluded if config.eval.exclude_from_training else ():
            train = _without_held_out(train, held_out)
        sets["train"][name] = train
        train.show_example()
    return sets


def _split_off(rows: SFTDataset, holdout: float) -> dict[Split, SFTDataset]:
    """Divide `rows` as `data.holdout` says."""
    held_out = held_out_rows(len(rows), holdout, rows.source)
    logger.info("data.holdout: %s of those rows are held out for evaluation.", f"{len(held_out):,}")
    return {
        "train": rows.subset(sorted(set(range(len(rows))) - set(held_out))),
        "eval": rows.subset(held_out, source=f"the data.holdout of {rows.source}"),
    }


def _without_held_out(train: SFTDataset, held_out: SFTDataset) -> SFTDataset:
    """Return `train` without the rows whose prompts `held_out` has too, unless both are the same source."""
    if is_same_source(train, held_out):
        return train
    evaluated = set(held_out.prompt_digests)
    evaluated_turns = {digest.turns for digest in evaluated}
    instructions: dict[bytes, set[bytes]] = {}
    for digest in train.prompt_digests:
        if digest.turns in evaluated_turns:
            instructions.setdefault(digest.turns, set()).add(digest.system)
    # A prompt such as "Begin." stands for many tasks if their system messages differ. Only equal ones overlap then.
    left_out = [
        index
        for index, digest in enumerate(train.prompt_digests)
        if digest in evaluated or len(instructions.get(digest.turns, ())) == 1
    ]
    if not left_out:
        return train
    if len(left_out) == len(train):
        raise UserError(
            f"Every prompt of {train.source} is also in {held_out.source}, so nothing is left to train on. Hold out "
            "other prompts, or set eval.exclude_from_training=false."
        )
    logger.info(
        "%s rows of %s are left out of training, since %s has their prompts.",
        f"{len(left_out):,}",
        train.source,
        held_out.source,
    )
    return train.subset(sorted(set(range(len(train))) - set(left_out)))
