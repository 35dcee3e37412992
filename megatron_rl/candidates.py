"""Candidates are the tokens that a sampler chose among. An engine reports them, and the trainer's loss reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

NO_TOKEN = -1
"""Pads a row of token ids."""


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """The sampling mask and the likeliest tokens at each of several positions. Either pair of arrays may be None."""

    mask_sizes: NDArray[np.int32] | None = None
    """`[positions]`: how many tokens top-p and top-k kept. It is 0 where nothing was sampled."""
    mask_ids: NDArray[np.int32] | None = None
    """The kept tokens of all positions, end to end. A position's are distinct, and include the sampled one."""
    top_ids: NDArray[np.int32] | None = None
    """`[positions, k]`: the sampler's likeliest tokens. A row ends in `NO_TOKEN` if fewer than k were kept."""
    top_logprobs: NDArray[np.float32] | None = None
    """`[positions, k]`: their log-probs, with 0 for `NO_TOKEN`."""

    @classmethod
    def from_ranking(
        cls, ids: NDArray[np.integer], logprobs: NDArray[np.float32], *, with_mask: bool, num_top: int
    ) -> Self:
        """Build the candidates from a sampler's tokens and log-probs, which are `[positions, n]` and likeliest first.

        A token that top-p or top-k has excluded has the log-prob -inf. For a mask, all kept tokens must be listed.
        """
        is_kept = logprobs > -np.inf
        is_top = is_kept[:, :num_top]
        return cls(
            mask_sizes=is_kept.sum(1, dtype=np.int32) if with_mask else None,
            mask_ids=ids[is_kept].astype(np.int32) if with_mask else None,
            top_ids=np.where(is_top, ids[:, :num_top], NO_TOKEN).astype(np.int32) if num_top else None,
            top_logprobs=np.where(is_top, logprobs[:, :num_top], np.float32(0)) if num_top else None,
        )

    @classmethod
    def join(cls, parts: Sequence[Self | None]) -> Self | None:
        """Return the parts' positions end to end, or None if there are no candidates. All must have the same arrays."""
        present = [part for part in parts if part is not None]
        if not present:
            return None
        if len(present) < len(parts):
            raise ValueError("only some parts of a sequence have the sampler's candidates")
        if len(present) == 1:
            return present[0]
        names = [field.name for field in fields(cls) if getattr(present[0], field.name) is not None]
        return cls(**{name: np.concatenate([getattr(part, name) for part in present]) for name in names})

    def at(self, is_chosen: NDArray[np.bool_]) -> Self:
        """Return the positions at which `is_chosen` is true."""
        mask_ids = self.mask_ids
        # Usually only positions without a mask are left out, and then all the ids stay.
        if mask_ids is not None and self.mask_sizes is not None and self.mask_sizes[~is_chosen].any():
            mask_ids = mask_ids[np.repeat(is_chosen, self.mask_sizes)]
        return type(self)(
            mask_sizes=_rows(self.mask_sizes, is_chosen),
            mask_ids=mask_ids,
            top_ids=_rows(self.top_ids, is_chosen),
            top_logprobs=_rows(self.top_logprobs, is_chosen),
        )

    def spread(self, is_sampled: NDArray[np.bool_]) -> Self:
        """Return the candidates of a whole sequence, which has these where `is_sampled` is true and none elsewhere."""
        return type(self)(
            mask_sizes=_spread(self.mask_sizes, is_sampled, fill=0),
            mask_ids=self.mask_ids,
            top_ids=_spread(self.top_ids, is_sampled, fill=NO_TOKEN),
            top_logprobs=_spread(self.top_logprobs, is_sampled, fill=0),
        )

    def emptied(self) -> Self:
        """Return the same kinds of array, without any position."""
        return type(self)(**{name: array[:0].copy() for name, array in vars(self).items() if array is not None})


def _rows[T: np.generic](array: NDArray[T] | None, is_chosen: NDArray[np.bool_]) -> NDArray[T] | None:
    return None if array is None else array[is_chosen]


def _spread[T: np.generic](array: NDArray[T] | None, is_sampled: NDArray[np.bool_], *, fill: int) -> NDArray[T] | None:
    if array is None:
        return None
    whole = np.full((len(is_sampled), *array.shape[1:]), fill, dtype=array.dtype)
    whole[is_sampled] = array
    return whole
