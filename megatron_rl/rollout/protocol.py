"""What passes between a trainer and an engine's process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from model_bridges.weights import Entry


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    temperature: float
    """0 is greedy."""
    top_p: float
    top_k: int
    stop_tokens: tuple[int, ...]
    seed: int
    """vLLM ignores it: a generator for each request would slow every step. It is seeded at each sync."""


@dataclass(frozen=True)
class Generation:
    token_ids: NDArray[np.int32]
    """With the stop token, if there was one."""
    logprobs: NDArray[np.float32]
    """At the training temperature, before top-p and top-k."""
    truncated: bool
    routes: NDArray[np.int16] | None = None
    """`[prompt and sampled tokens, blocks, top_k]`; -1 for the last, which the model never read."""


@dataclass(frozen=True)
class Launch:
    """All that an engine's process is told at its start. It reads no weights from the folder."""

    kind: Literal["vllm", "transformers"]
    folder: Path
    dtype: str
    temperature: float
    truncates: bool
    """Whether training samples with top-p or top-k."""
    options: dict[str, Any]


class Backend(Protocol):
    """Inside the engine's process."""

    def add(self, requests: Mapping[int, Request]) -> None: ...

    def busy(self) -> bool: ...

    def step(self) -> dict[int, Generation]:
        """Do some work, and return the requests that it finished."""

    def attach(self, handle: Any) -> None:
        """Open the trainer's staging buffer."""

    def load(self, entries: Sequence[Entry]) -> None: ...

    def commit(self, checksums: Mapping[str, int], seed: int) -> list[str]:
        """End a sync, and return the parameters that do not hold what they should."""

    def sleep(self) -> None: ...

    def wake(self, part: Literal["weights", "kv_cache"]) -> None: ...
