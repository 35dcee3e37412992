"""This module gets a reply's sampling masks and likeliest tokens out of vLLM.

A request asks for its likeliest tokens' processed log-probs, in which an excluded token has -inf. That is the mask too.
Log-probs already pass through asynchronous scheduling, speculative decoding and multi-step decoding.

vLLM's own `return_sampling_mask` is not used. An engine with it refuses greedy requests and those without top-k, as
evaluations and probes are. It also copies a bit for every token of the vocabulary to the host in each decode step.
"""

import functools
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.outputs import LogprobsLists
from vllm.v1.worker.gpu.sample.sampler import Sampler

from megatron_rl.candidates import Candidates
from megatron_rl.engines.vllm import sampling_kernel
from megatron_rl.records import Request

ROOM_FOR_TIES = 8
"""On a GPU, top-k keeps exactly k tokens. vLLM's version in torch also keeps those that tie with the last."""
GROUP_SIZE = 32
"""`likeliest` first searches among the maxima of groups of this many tokens."""


class StepCandidates:
    """One scheduler step's rows of token ids and log-probs, for all requests.

    Column 0 is the sampled token, and the others are the likeliest ones. There are as many as any request needs.
    """

    def __init__(self, step: LogprobsLists) -> None:
        self._sampled = step.logprob_token_ids[:, 0]
        self._ids = step.logprob_token_ids[:, 1:]
        self._logprobs = step.logprobs[:, 1:]

    def likeliest(self, rows: slice, k: int) -> tuple[NDArray[np.integer], NDArray[np.float32]]:
        """Return the ids and log-probs of the k likeliest tokens. They are copies, so that the step can be freed."""
        return self._ids[rows, :k].copy(), self._logprobs[rows, :k].copy()

    def masks(self, rows: slice) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Return copies of the rows' mask sizes, and of their kept tokens end to end."""
        sizes, ids, offsets = self._all_masks
        return sizes[rows].copy(), ids[offsets[rows.start] : offsets[rows.stop]].copy()

    @functools.cached_property
    def _all_masks(self) -> tuple[NDArray[np.int32], NDArray[np.int32], list[int]]:
        """Every row's mask size, all kept tokens, and where each row's begin. One pass serves all requests."""
        count, width = self._ids.shape
        kept = np.flatnonzero(self._logprobs > -np.inf)
        offsets = np.searchsorted(kept, np.arange(count + 1) * width)
        sizes = np.diff(offsets).astype(np.int32)
        ids = self._ids[np.divmod(kept, width)].astype(np.int32)
        # More tokens may have tied than there was room for. A mask must at least have the sampled one.
        full_rows = np.flatnonzero(sizes == width)
        lacking = full_rows[(self._ids[full_rows] != self._sampled[full_rows, None]).all(1)]
        ids[offsets[lacking + 1] - 1] = self._sampled[lacking]
        return sizes, ids, offsets.tolist()


class CandidateLog:
    """Collects the candidates of one request."""

    def __init__(self, request: Request, vocab: int) -> None:
        self._request = request
        for_mask = request.top_k + ROOM_FOR_TIES if request.with_mask else 0
        self.num_logprobs = min(max(for_mask, request.num_top), vocab)
        """How many of the likeliest tokens vLLM must report, beside the sampled one."""
        self._masks: list[tuple[NDArray[np.int32], NDArray[np.int32]]] = []
        self._likeliest: list[tuple[NDArray[np.integer], NDArray[np.float32]]] = []

    def add(self, step: StepCandidates, rows: slice) -> None:
        """Add the request's `rows` of a scheduler step."""
        if self._request.with_mask:
            self._masks.append(step.masks(rows))
        if self._request.num_top:
            self._likeliest.append(step.likeliest(rows, self._request.num_top))

    def result(self) -> Candidates | None:
        """Return the candidates of all positions so far, or None if there are none."""
        candidates = None
        if self._likeliest:
            ids, logprobs = map(np.concatenate, zip(*self._likeliest, strict=True))
            candidates = Candidates.from_ranking(ids, logprobs, with_mask=False, num_top=self._request.num_top)
        if self._masks:
            sizes, ids = map(np.concatenate, zip(*self._masks, strict=True))
            candidates = replace(candidates or Candidates(), mask_sizes=sizes, mask_ids=ids)
        return candidates


def can_sample(sampler: Sampler, requests: NDArray[np.integer]) -> bool:
    """Return whether `sample` applies to a batch. `requests` has the index of each request in the sampler's state.

    All requests must have the same settings, and any that truncates must have asked for its mask.
    """
    states = sampler.sampling_states
    first = requests[0]
    settings = (states.temperature.np, states.top_k.np, states.top_p.np, states.num_logprobs)
    if states.temperature.np[first] <= 0 or any((values[requests] != values[first]).any() for values in settings):
        return False
    return not sampler.may_mask_logits[requests].any() or bool(states.top_k.np[first] <= states.num_logprobs[first])


def sample(logits: Tensor, sampler: Sampler, request: int) -> tuple[Tensor, Tensor]:
    """Sample from `logits [rows, vocab]` with the settings of one request.

    Return token ids and their log-probs as vLLM does, both `[rows, 1 + n]`: the sampled token, and the n likeliest.
    vLLM's sampler takes several passes over a float32 copy of the logits for this.
    """
    states = sampler.sampling_states
    temperature = float(states.temperature.np[request])
    top_logits, top_ids = likeliest(logits, int(states.num_logprobs[request]))
    if sampler.may_mask_logits[request]:
        top_k = int(states.top_k.np[request])
        top_p = float(states.top_p.np[request])
        return sampling_kernel.sample_truncated(top_logits, top_ids, temperature, top_k=top_k, top_p=top_p)
    tokens, logprobs = sampling_kernel.sample(logits, temperature)
    normaliser = logits.gather(1, tokens.long()).float() / temperature - logprobs
    top_logprobs = top_logits.float() / temperature - normaliser
    return torch.cat([tokens, top_ids], dim=1).int(), torch.cat([logprobs, top_logprobs], dim=1)


def likeliest(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `logits.topk(k)` for `[rows, vocab]`, with one pass over all logits in place of several.

    The k largest logits lie in the k groups with the largest maxima, so only those groups are searched.
    """
    vocab = logits.shape[1]
    if vocab <= 2 * k * GROUP_SIZE:
        return logits.topk(k)
    if vocab % GROUP_SIZE:
        logits = F.pad(logits, (0, -vocab % GROUP_SIZE), value=-torch.inf)
    # A group's members are far apart, so that neighbouring threads read neighbouring logits.
    grouped = logits.unflatten(1, (GROUP_SIZE, -1))  # [rows, members, groups]
    groups = grouped.amax(1).topk(k, sorted=False).indices
    member_ids = (_first_ids(grouped.shape[2], logits.device) + groups[:, None]).flatten(1)
    values, positions = logits.gather(1, member_ids).topk(k)
    return values, member_ids.gather(1, positions)


@functools.cache
def _first_ids(groups: int, device: torch.device) -> Tensor:
    """Return the token ids of the first group's members, as `[GROUP_SIZE, 1]`."""
    return torch.arange(GROUP_SIZE, device=device)[:, None] * groups
