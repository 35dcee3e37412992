"""This module builds SFT's training and held-out sets, and keeps the held-out prompts out of training."""

import logging

from megatron_rl.chat.renderer import Renderer
from megatron_rl.config import Config
from megatron_rl.data.holdout import holds_rows_out, split_off, without_held_out
from megatron_rl.data.sources import Split
from megatron_rl.loops.sft_dataset import SFTDataset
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
            splits = split_off(splits["train"], config.data.holdout)
            logger.info("data.holdout: %s of those rows are held out for evaluation.", f"{len(splits['eval']):,}")
        for split, dataset in splits.items():
            sets[split][member.name] = dataset
        if config.eval.exclude_from_training and holds_rows_out(splits):
            excluded.append(splits["eval"])

    for name, train in sets["train"].items():
        for held_out in excluded:
            train = without_held_out(train, held_out, SFTDataset.system_hash)
        sets["train"][name] = train
        train.show_example()
    return sets
