"""An engine's process starts from an `EngineSpec`, and runs a `Backend`: vLLM or transformers."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, Protocol

from megatron_rl.engines.stop_texts import StopTexts
from megatron_rl.records import Generation, Request
from megatron_rl.weight_sync.check import Held
from megatron_rl.weight_sync.transports import Handle
from model_bridges.runtime import distributed
from model_bridges.weights import Entry


@dataclass(frozen=True)
class EngineSpec:
    """All that an engine's process is told at its start. It reads nothing of the model's folder, which may be gone."""

    kind: Literal["vllm", "vllm_follower", "transformers", "remote"]
    """The backend. A follower runs vLLM's workers on a further node. `remote` describes what a run needs of servers."""
    files: dict[str, bytes]
    """The model's config files, by name."""
    dtype: str
    temperature: float
    """The training temperature, at which log-probs are reported whatever a request samples with."""
    raw_logprobs: bool
    """Whether training samples with top-p or top-k, and yet needs log-probs over the whole vocabulary."""
    max_length: int
    """The most tokens in a prompt and its reply together."""
    reports_routes: bool
    """Whether a reply carries each token's MoE experts, for router replay."""
    options: dict[str, Any]
    """Arguments for vLLM's `EngineArgs`."""
    images: bool = False
    """Whether the model has its vision encoder."""
    drafts: int = 0
    """The most draft tokens per decode step, for speculative decoding with the MTP layer."""
    adaptive_drafts: bool = False
    """Whether a decode step has fewer draft tokens where that is faster."""
    fp8: bool = False
    vllm_optimizations: bool = True

    def settings(self) -> dict[str, Any]:
        """Return the settings that a trainer compares with a server's. Only the kind, device and workers may differ."""
        left_out = ("files", "options", "vllm_optimizations", "adaptive_drafts")
        settings = {name: value for name, value in asdict(self).items() if name not in left_out}
        settings["device"] = distributed.device().type
        settings["workers"] = self.options.get("tensor_parallel_size", 1)
        return settings


class Backend(Protocol):
    """Runs the model inside an engine's process. The `RequestScheduler` calls it, from one thread."""

    description: str
    """Sentences for the run's log that say which optimizations are on. It may be empty."""

    def add(self, requests: Mapping[int, Request], stops: Mapping[int, StopTexts]) -> None:
        """Queue requests by their keys. `stops` has the same keys, for those requests that have stop texts."""

    def step(self) -> dict[int, Generation]:
        """Do some work, and return the requests that it finished."""

    def abort(self, key: int) -> None:
        """Drop one request that is under way."""

    def lengths(self) -> dict[int, int]:
        """Return how many tokens each request that is under way has sampled. One without any may be left out."""

    def interrupt(self) -> dict[int, Generation]:
        """Drop every request, and return what has been sampled for those that have begun."""

    def locate(self) -> list[Held]:
        """Return the slices of the weights that each worker holds."""

    def attach(self, handles: Sequence[Handle]) -> None:
        """Open the transport by which `load` gets its buckets."""

    def load(self, entries: Sequence[Entry]) -> None:
        """Receive one bucket, and copy its tensors into the model."""

    def detach(self) -> None:
        """Close the transport. Another `attach` comes before the next `load`."""

    def commit(self, checksums: Mapping[str, int], seed: int) -> list[str]:
        """End a sync, and return the parameters that do not hold what they should."""

    def sleep(self) -> None:
        """Free GPU memory for the trainer. The weights may be discarded, since a sync comes before the next request."""

    def wake(self, part: Literal["weights", "kv_cache"]) -> None:
        """Allocate again one part of what `sleep` has freed."""
