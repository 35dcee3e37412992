"""This module gets a reply's sampling masks and likeliest tokens out of vLLM.

A request asks for its likeliest tokens' processed log-probs, in which an excluded token has -inf. That is the mask too.
Log-probs already pass through asynchronous scheduling, speculative decoding and multi-step decoding.

vLLM's own `return_sampling_mask` is not used. An engine with it refuses greedy requests and those without top-k, as
evaluations and probes are. It also copies a bit for every token of the vocabulary to the host in each decode step.
"""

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
STEPS_PER_CONVERSION = 16
"""Converting the rows of each scheduler step by themselves would cost too much time on the host."""
GROUP_SIZE = 32
"""`likeliest` first searches among the maxima of groups of this many tokens."""


class CandidateLog:
    """Collects the candidates of one request, from vLLM's rows of token ids and log-probs."""

    def __init__(self, request: Request, vocab: int) -> None:
        self._request = request
        for_mask = request.top_k + ROOM_FOR_TIES if request.with_mask else 0
        self.num_logprobs = min(max(for_mask, request.num_top), vocab)
        """How many of the likeliest tokens vLLM must report, beside the sampled one."""
        self._parts: list[Candidates] = []
        self._ids: list[NDArray[np.integer]] = []
        self._logprobs: list[NDArray[np.float32]] = []
        """These two are the rows that are not in `_parts` yet, by scheduler step."""

    def add(self, step: LogprobsLists, rows: slice) -> None:
        """Add the request's `rows` of a scheduler step. They are as wide as any request in the batch needs."""
        columns = slice(1 + self.num_logprobs)
        self._ids.append(step.logprob_token_ids[rows, columns])
        self._logprobs.append(step.logprobs[rows, columns])
        if len(self._ids) == STEPS_PER_CONVERSION:
            self._convert()

    def result(self) -> Candidates | None:
        if self._ids:
            self._convert()
        return Candidates.join(self._parts)

    def _convert(self) -> None:
        request = self._request
        # Column 0 is the sampled token, and the others are the likeliest ones.
        sampled, ids = np.hsplit(np.concatenate(self._ids), [1])
        logprobs = np.concatenate(self._logprobs)[:, 1:]
        self._ids = []
        self._logprobs = []
        if request.with_mask:
            # More tokens may have tied than there was room for. A mask must at least have the sampled one.
            is_missing = (ids != sampled).all(1)
            ids[is_missing, -1] = sampled[is_missing, 0]
        self._parts.append(Candidates.from_ranking(ids, logprobs, with_mask=request.with_mask, num_top=request.num_top))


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
    scaled = top_logits.float() / temperature
    if sampler.may_mask_logits[request]:
        _truncate(scaled, top_k=int(states.top_k.np[request]), top_p=float(states.top_p.np[request]))
        columns, logprobs = sampling_kernel.sample(scaled, temperature=1.0)
        tokens = top_ids.gather(1, columns.long())
        top_logprobs = scaled.log_softmax(1)
    else:
        tokens, logprobs = sampling_kernel.sample(logits, temperature)
        normaliser = logits.gather(1, tokens.long()).float() / temperature - logprobs
        top_logprobs = scaled - normaliser
    return torch.cat([tokens, top_ids], dim=1).int(), torch.cat([logprobs, top_logprobs], dim=1)


def likeliest(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `logits.topk(k)` for `[rows, vocab]`, with one pass over all logits in place of several.

    The k largest logits lie in the k groups with the largest maxima, so only those groups are searched.
    """
    rows, vocab = logits.shape
    if vocab <= 2 * k * GROUP_SIZE:
        return logits.topk(k)
    if vocab % GROUP_SIZE:
        logits = F.pad(logits, (0, -vocab % GROUP_SIZE), value=-torch.inf)
    # A group's members are far apart, so that neighbouring threads read neighbouring logits.
    grouped = logits.unflatten(1, (GROUP_SIZE, -1))  # [rows, members, groups]
    groups = grouped.amax(1).topk(k, sorted=False).indices
    members = grouped.gather(2, groups[:, None].expand(rows, GROUP_SIZE, k))
    values, positions = members.flatten(1).topk(k)
    return values, positions // k * grouped.shape[2] + groups.gather(1, positions % k)


def _truncate(logits: Tensor, *, top_k: int, top_p: float) -> None:
    """Set to -inf what top-k and then top-p exclude from `[rows, n]` logits in descending order, in place."""
    logits[:, top_k:] = -torch.inf
    if top_p < 1:
        mass_before = logits.softmax(1).cumsum(1)[:, :-1]
        logits[:, 1:].masked_fill_(mass_before >= top_p, -torch.inf)
