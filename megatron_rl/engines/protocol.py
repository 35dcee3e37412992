"""What passes between a trainer and an engine's process."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, Protocol

from megatron_rl.records import Generation, Request
from model_bridges.runtime import distributed
from model_bridges.weights import Entry

PROTOCOL = 2
"""Changes with the messages or the checksums. A trainer and its servers must have the same."""


@dataclass(frozen=True)
class EngineSpec:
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
