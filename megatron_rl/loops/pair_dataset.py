"""The data sets that read preference pairs, and tokenize them for `dpo` or for `reward-model`."""

from dataclasses import replace
from typing import override

import numpy as np

from megatron_rl.algorithms.preference import CHOSEN, REJECTED
from megatron_rl.chat.sizes import estimate_min_tokens
from megatron_rl.data.conversations import Conversation
from megatron_rl.data.demonstrations import Demonstration
from megatron_rl.data.pairs import read_pair
from megatron_rl.data.rows import Row
from megatron_rl.data.table import Table
from megatron_rl.loops.sft_dataset import SFTDataset
from megatron_rl.records import Trajectory
from megatron_rl.training.prefixes import common_length


class PairDataset(SFTDataset):
    """A source's preference pairs, with both sides tokenized as SFT would.

    A sequence's reward is `CHOSEN` or `REJECTED`, and a pair's shares add up to 1.
    """

    conversation_names = ("chosen", "rejected")

    @override
    def __getitem__(self, index: int) -> tuple[str, list[Trajectory]]:
        origin, (chosen, rejected) = self.sequences_by_conversation(index)
        share = 1 / (len(chosen) + len(rejected))
        sides = [(sequence, CHOSEN) for sequence in chosen] + [(sequence, REJECTED) for sequence in rejected]
        return origin, [replace(sequence, reward=side, share=share) for sequence, side in sides]

    @override
    def _read_row(self, values: Row, table: Table, index: int) -> tuple[Row, list[Demonstration]]:
        return values, read_pair(values, self._config.data)


class RewardPairDataset(PairDataset):
    """Preference pairs in which each side is the one sequence that a classifier reads, and scores at its last token."""

    marked_tokens = "The token at which a conversation is scored is"

    @override
    def __getitem__(self, index: int) -> tuple[str, list[Trajectory]]:
        """Return a pair in which each side's last prediction is its score.

        A head predicts a token from the text before it, so each side gets a placeholder token at its end. Predictions
        start where the sides differ, since packing always shares what comes before a sample's first prediction.
        """
        origin, pair = super().__getitem__(index)
        chosen, rejected = pair
        common = max(1, common_length(chosen.token_ids, rejected.token_ids))
        extended = []
        for side in pair:
            token_ids = np.pad(side.token_ids, (0, 1))
            extended.append(replace(side, token_ids=token_ids, loss_mask=np.arange(len(token_ids)) >= common))
        return origin, extended

    @override
    def _to_sequences(self, conversation: Conversation, origin: str, *, decode: bool = True) -> list[Trajectory]:
        tokens = self._renderer.classified(conversation.messages, conversation.tools, origin)
        is_last = np.arange(len(tokens)) == len(tokens) - 1
        images = self._renderer.images(tokens, conversation.messages) if decode else ()
        return [Trajectory(np.array(tokens, np.int32), is_last, images=images)]

    @override
    def _longest_sequence(self, conversation: Conversation, origin: str) -> int:
        estimate = estimate_min_tokens(conversation.messages, conversation.tools)
        if estimate > self._max_tokens:
            return estimate
        return self._to_sequences(conversation, origin, decode=False)[0].tokens


DATASET_TYPES: dict[str, type[SFTDataset]] = {"sft": SFTDataset, "dpo": PairDataset, "reward-model": RewardPairDataset}
"""The class that reads each command's rows."""
