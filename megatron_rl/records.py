"""The records that pass between stages: Task -> Trajectory (in a Group) -> Sample."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Message = dict[str, Any]


@dataclass(frozen=True)
class Task:
    """One row of a data set."""

    origin: str
    """Where the row is, for error messages: `train.jsonl line 12`."""
    messages: list[Message]
    answer: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row as it was read."""

    @property
    def prompt(self) -> str:
        """The text of the last user message."""
        content = next((m["content"] for m in reversed(self.messages) if m["role"] == "user"), "")
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


@dataclass
class Trajectory:
    """One sequence, as the ids that the engine read and sampled. The arrays are all `[tokens]`."""

    token_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    """True where the policy sampled the token."""
    logprobs: NDArray[np.float32] | None = None
    """The engine's log-prob of each sampled token, after temperature and before top-p and top-k."""
    reward: float = 0.0
    reward_parts: dict[str, float] = field(default_factory=dict)
    truncated: bool = False
    prompt: str = ""
    response: str = ""
    routes: NDArray[np.int16] | None = None
    """`[tokens, blocks, top_k]`: the experts that the engine sent each token to, or -1."""

    @property
    def sampled_tokens(self) -> int:
        return int(self.loss_mask.sum())


@dataclass
class Group:
    """The trajectories of one task, whose rewards are compared with each other."""

    name: str
    trajectories: list[Trajectory]


@dataclass(frozen=True)
class Sample:
    """A trajectory that is ready to train on."""

    trajectory: Trajectory
    advantage: float
    group: int
