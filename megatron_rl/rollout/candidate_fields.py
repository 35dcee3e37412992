"""These are the fields in which a recording keeps the sampler's candidates. They cover only a line's trained tokens."""

import base64
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, field_validator

from megatron_rl.candidates import NO_TOKEN, Candidates
from megatron_rl.records import Trajectory
from model_bridges.errors import UserError

MAX_ID = 2**31 - 1
PACKED_ID = "<i4"
"""The type of the numbers in `mask_ids`, where it is base64 text."""
ROUNDING = 1e-3
"""By this much, recorded probabilities may add up to more than 1."""


class CandidateFields(BaseModel):
    """The part of a line that holds `Candidates`."""

    mask_sizes: list[Annotated[int, Field(gt=0, le=MAX_ID)]] | None = None
    mask_ids: list[Annotated[int, Field(ge=0, le=MAX_ID)]] | None = None
    top_ids: list[list[Annotated[int, Field(ge=NO_TOKEN, le=MAX_ID)]]] | None = None
    top_logprobs: list[list[Annotated[float, Field(ge=-1e30, le=ROUNDING)]]] | None = None

    @field_validator("mask_ids", mode="before")
    @classmethod
    def _unpack(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return np.frombuffer(base64.b64decode(value, validate=True), PACKED_ID).tolist()


def write_candidates(trajectory: Trajectory) -> dict[str, Any]:
    """Return the fields for a trajectory's line. Without candidates there are none."""
    if trajectory.candidates is None:
        return {}
    trained = trajectory.candidates.at(trajectory.loss_mask)
    fields: dict[str, Any] = {}
    if trained.mask_sizes is not None and trained.mask_ids is not None:
        fields["mask_sizes"] = trained.mask_sizes.tolist()
        # A step has millions of these. Writing them as JSON numbers would hold the step up.
        fields["mask_ids"] = base64.b64encode(trained.mask_ids.astype(PACKED_ID).tobytes()).decode()
    if trained.top_ids is not None and trained.top_logprobs is not None:
        fields["top_ids"] = trained.top_ids.tolist()
        fields["top_logprobs"] = trained.top_logprobs.astype(float).round(6).tolist()
    return fields


def read_candidates(origin: str, line: CandidateFields, trajectory: Trajectory, vocab: int) -> Candidates | None:
    """Check a line's fields against its trajectory, and return them for all of its tokens."""
    sampled = trajectory.token_ids[trajectory.loss_mask]
    arrays: dict[str, Any] = {}
    if line.mask_sizes or line.mask_ids:
        arrays |= _read_masks(origin, line.mask_sizes or [], line.mask_ids or [], sampled, vocab)
    if line.top_ids or line.top_logprobs:
        arrays |= _read_top(origin, line.top_ids or [], line.top_logprobs or [], len(sampled), vocab)
    if not arrays:
        return None
    candidates = Candidates(**arrays)
    if candidates.top_ids is not None and candidates.mask_sizes is not None:
        kept = _keys(np.repeat(np.arange(len(sampled)), candidates.mask_sizes), arrays["mask_ids"])
        if not np.isin(_top_keys(candidates.top_ids), kept).all():
            raise UserError(f"{origin}: `top_ids` has a token that its position's part of `mask_ids` lacks. Add it.")
    return candidates.spread(trajectory.loss_mask)


def _read_masks(
    origin: str, sizes: list[int], ids: list[int], sampled: NDArray[np.int32], vocab: int
) -> dict[str, Any]:
    if len(sizes) != len(sampled) or sum(sizes) != len(ids):
        raise UserError(
            f"{origin}: `mask_sizes` needs a number for each of the {len(sampled)} trained tokens, and those must add "
            f"up to the {len(ids)} `mask_ids`."
        )
    mask_ids = np.array(ids, dtype=np.int32)
    positions = np.arange(len(sampled))
    kept = _keys(np.repeat(positions, sizes), mask_ids)
    _check_tokens(origin, "mask_ids", kept, largest=max(ids), vocab=vocab)
    if not np.isin(_keys(positions, sampled), kept).all():
        raise UserError(f"{origin}: a trained token is not in its own part of `mask_ids`. Add it.")
    return {"mask_sizes": np.array(sizes, dtype=np.int32), "mask_ids": mask_ids}


def _read_top(origin: str, ids: list[list[int]], logprobs: list[list[float]], count: int, vocab: int) -> dict[str, Any]:
    widths = {*map(len, ids), *map(len, logprobs)}
    if len(ids) != count or len(logprobs) != count or len(widths) > 1 or 0 in widths:
        raise UserError(
            f"{origin}: `top_ids` and `top_logprobs` each need a list for each of the {count} trained tokens, all of "
            f"one length. Pad them with the id {NO_TOKEN} and the log-prob 0."
        )
    top_ids = np.array(ids, dtype=np.int32)
    top_logprobs = np.array(logprobs, dtype=np.float32)
    _check_tokens(origin, "top_ids", _top_keys(top_ids), largest=int(top_ids.max()), vocab=vocab)
    if (np.exp(top_logprobs).sum(1, where=top_ids != NO_TOKEN) > 1 + ROUNDING).any():
        raise UserError(f"{origin}: a list in `top_logprobs` has a total probability above 1. Give log-probs.")
    return {"top_ids": top_ids, "top_logprobs": top_logprobs}


def _check_tokens(origin: str, name: str, keys: NDArray[np.int64], *, largest: int, vocab: int) -> None:
    if largest >= vocab:
        raise UserError(f"{origin}: `{name}` has the token {largest}, but the model's vocabulary has {vocab}.")
    if not np.diff(np.sort(keys)).all():
        raise UserError(f"{origin}: `{name}` has a token twice for one position. Remove one.")


def _top_keys(top_ids: NDArray[np.int32]) -> NDArray[np.int64]:
    return _keys(np.arange(len(top_ids))[:, None], top_ids)[top_ids != NO_TOKEN]


def _keys(positions: NDArray[np.int64], tokens: NDArray[np.int32]) -> NDArray[np.int64]:
    """Return each pair of a position and a token as one number."""
    return (positions << 32) + tokens
