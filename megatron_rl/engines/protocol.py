"""What passes between a trainer and an engine's process."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from megatron_rl.records import PlacedImage
from model_bridges.runtime import distributed
from model_bridges.weights import Entry

PROTOCOL = 2
"""Changes with the messages or the checksums. A trainer and its servers must have the same."""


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
    images: tuple[PlacedImage, ...] = ()
    """Where the prompt has them. A placeholder anywhere else is an ordinary token."""
    priority: int = 0
    """Where rollouts run ahead, the lowest goes first."""


@dataclass(frozen=True)
class Generation:
    token_ids: NDArray[np.int32]
    """With the stop token, if there was one."""
    logprobs: NDArray[np.float32]
    """At the training temperature, before top-p and top-k."""
    truncated: bool
    routes: NDArray[np.int16] | None = None
    """`[prompt and sampled tokens, blocks, top_k]`; -1 for the last, which the model never read."""
    versions: NDArray[np.int32] | None = None
    """Of the weights that sampled each token. The `Desk` adds them."""


@dataclass(frozen=True)
class Launch:
    """All that an engine's process is told at its start. It reads nothing of the model's folder, which may be gone."""

    kind: Literal["vllm", "transformers", "remote"]
    files: dict[str, bytes]
    """The model's config files, by name."""
    dtype: str
    temperature: float
    truncates: bool
    """Whether training samples with top-p or top-k."""
    max_length: int
    reports_routes: bool
    options: dict[str, Any]
    images: bool = False
    """Whether the model has its vision tower."""

    def terms(self) -> dict[str, Any]:
        """What a trainer needs to know of a server. But for the kind, device and workers, its own must be the same."""
        terms = {name: value for name, value in asdict(self).items() if name not in ("files", "options")}
        return terms | {
            "protocol": PROTOCOL,
            "device": distributed.device().type,
            "workers": self.options.get("tensor_parallel_size", 1),
        }


@dataclass(frozen=True)
class ByMemory:
    """A rank's buffer, which an engine's worker on the same device maps."""

    handle: Any
    device: str | None
    """The GPU's UUID."""


@dataclass(frozen=True)
class ByBroadcast:
    """Where the broadcast's store listens, and the rank in it of the engine's first worker."""

    host: str
    port: int
    first_rank: int
    size: int


@dataclass(frozen=True)
class ByFolder:
    path: str


class Backend(Protocol):
    """Inside the engine's process."""

    def add(self, requests: Mapping[int, Request]) -> None: ...

    def step(self) -> dict[int, Generation]:
        """Do some work, and return the requests that it finished."""

    def lengths(self) -> dict[int, int]:
        """How many tokens the requests that are under way have got."""

    def interrupt(self) -> dict[int, Generation]:
        """Drop every request, and return what has been sampled for those that have begun."""

    def attach(self, handle: Any) -> None:
        """Open the transport by which `load` gets its buckets."""

    def load(self, entries: Sequence[Entry]) -> None: ...

    def commit(self, checksums: Mapping[str, int], seed: int) -> list[str]:
        """End a sync, and return the parameters that do not hold what they should."""

    def sleep(self) -> None: ...

    def wake(self, part: Literal["weights", "kv_cache"]) -> None: ...
