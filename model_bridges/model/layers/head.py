"""The output head, which computes log-probs, entropies and the loss's gradient without ever holding all logits.

Logits are computed for one chunk of predictions at a time. Tensor-parallel ranks divide the vocabulary, and
context-parallel ranks divide the predictions.
"""

import abc
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from model_bridges.kernels import chunk_rows
from model_bridges.model.layers.base import Build

type TokenLoss = Callable[..., Tensor]
"""Returns one chunk's part of the loss, as a scalar.

Its arguments are the slice of the predictions that the chunk covers, and then those rows of `Head.predictions`.
"""


class _Statistics(NamedTuple):
    """The softmax of each row over the whole vocabulary, after scaling by the temperature. Both are `[rows]`."""

    normaliser: Tensor
    """The log-sum-exp of the scaled logits."""
    mean: Tensor
    """The expected scaled logit. The entropy is `normaliser - mean`."""


class OutputHead(abc.ABC):
    """A model's predictions for one micro-batch, as a loss takes them. Context-parallel ranks divide the loss."""

    def __init__(self, build: Build, count: int) -> None:
        cp = build.groups.cp
        self.count = count
        self.local_rows = range(count * cp.rank() // cp.size(), count * (cp.rank() + 1) // cp.size())
        """The predictions whose loss this context-parallel rank takes."""

    @abc.abstractmethod
    def predictions(self, others: Tensor | None = None) -> list[Tensor]:
        """Return the log-probs or a scalar head's values, and then the entropies. They have no gradient."""

    @abc.abstractmethod
    def loss(self, token_loss: TokenLoss, others: Tensor | None = None) -> Tensor:
        """Return a scalar whose backward pass is that of `token_loss` on `local_rows`."""


class Head(OutputHead):
    """The predictions of the tokens `targets` from the hidden states at `positions`, for one micro-batch.

    `weight` is this rank's `[padded vocab / tp, hidden]`, and `hidden` is the last stage's `[tokens, 1, hidden]`.
    `positions` and `targets` are `[predictions]`, and the positions are indices into the whole batch.
    The constructor and all public methods are collective over the tensor- and context-parallel ranks.
    """

    def __init__(
        self, build: Build, weight: Tensor, hidden: Tensor, positions: Tensor, targets: Tensor, temperature: float
    ) -> None:
        super().__init__(build, len(positions))
        self.kernels = build.kernels
        self.tp = build.groups.tp
        self.cp = build.groups.cp
        if build.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.tp)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.tp)
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.cp)

        self.hidden = hidden.squeeze(1).index_select(0, positions[self.local_rows.start : self.local_rows.stop])
        """The hidden states of `local_rows`, `[local rows, hidden]`."""

        self.first_token = self.tp.rank() * len(weight)
        """The id of the first token in this rank's part of the vocabulary."""
        self.parameter = weight
        self.weight = weight.detach()[: build.architecture.vocab - self.first_token]
        """The parameter without the rows that only pad the vocabulary."""
        self.targets = targets - self.first_token
        """The targets as columns of this rank's logits. Those of other ranks are out of range."""
        self.scale = 1.0 / temperature

    def logprobs(self) -> Tensor:
        """Return the targets' log-probs, `[predictions]`, without a gradient."""
        return self.predictions()[0]

    @torch.no_grad()
    def predictions(self, others: Tensor | None = None) -> list[Tensor]:
        """Return the targets' log-probs and the entropies, both float32 `[predictions]` and the same on every rank.

        `others` `[predictions, k]` names further tokens. If it is given, their log-probs are a third result. A row's
        tokens are distinct. A negative id pads a row: its result means nothing, and must get no gradient.
        """
        results = [self._zeros(), self._zeros()]
        if others is not None:
            results.append(self._zeros(others.shape[1]))
        for rows, hidden in self._chunks(self.hidden):
            outputs = self._predict(hidden @ self.weight.T, rows, others)[0]
            for result, output in zip(results, outputs, strict=True):
                result[rows] = output
            del outputs  # Free them before the next chunk's logits are computed.
        return self._sum_over_cp(results)

    @torch.no_grad()
    def likeliest(self, k: int) -> list[Tensor]:
        """Return the targets' log-probs, and the ids and log-probs of the `k` likeliest tokens, `[predictions, k]`."""
        logprobs = self._zeros()
        top_ids = self._zeros(k).long()
        top_logprobs = self._zeros(k)
        for rows, hidden in self._chunks(self.hidden):
            logits = hidden @ self.weight.T
            logprobs[rows], statistics = self._softmax(logits, rows)
            top_ids[rows], top_logprobs[rows] = self._top_k(logits, statistics.normaliser, k)
        return self._sum_over_cp([logprobs, top_ids, top_logprobs])

    def loss(self, token_loss: TokenLoss, others: Tensor | None = None) -> Tensor:
        """Return a surrogate scalar whose backward pass is that of the loss. Its value means nothing.

        Each chunk is differentiated while its logits exist, so that they are computed only once. The gradient of the
        head's weight is added to its buffer at that moment, so the caller must not scale the scalar.
        """
        d_hidden = torch.empty_like(self.hidden)
        for (rows, hidden), (_, d_chunk) in zip(self._chunks(self.hidden), self._chunks(d_hidden), strict=True):
            self._differentiate_chunk(rows, hidden, token_loss, others, d_chunk)
        return (self.hidden * d_hidden).sum()

    def _differentiate_chunk(
        self, rows: slice, hidden: Tensor, token_loss: TokenLoss, others: Tensor | None, d_hidden: Tensor
    ) -> None:
        """Write the gradient of one chunk's hidden states to `d_hidden`, and accumulate that of the head's weight."""
        logits = hidden @ self.weight.T
        targets = self.targets[rows]
        outputs, statistics = self._predict(logits, rows, others)
        leaves = [output.requires_grad_() for output in outputs]
        gradients = torch.autograd.grad(token_loss(rows, *leaves), leaves, materialize_grads=True)
        if others is None:
            d_logprob, d_entropy = gradients
            d_logits = self.kernels.softmax_gradient(logits, self.scale, targets, *statistics, d_logprob, d_entropy)
        else:
            d_logprob, d_entropy, d_others = gradients
            tokens = torch.cat([targets[:, None], others[rows] - self.first_token], dim=1)
            d_logprobs = torch.cat([d_logprob[:, None], d_others], dim=1)
            d_logits = self._multi_token_gradient(logits, tokens, statistics, d_logprobs, d_entropy)
        torch.mm(d_logits, self.weight, out=d_hidden)
        if self.parameter.requires_grad:
            main_grad = vars(self.parameter)["main_grad"]
            self.kernels.accumulate_product(main_grad[: len(self.weight)], d_logits.T, hidden)

    def _multi_token_gradient(
        self, logits: Tensor, tokens: Tensor, statistics: _Statistics, d_logprobs: Tensor, d_entropy: Tensor
    ) -> Tensor:
        """Return the gradient of `logits` when the loss uses several tokens' log-probs in each row.

        `tokens` and `d_logprobs` are `[rows, 1 + k]`: the target, and then k distinct tokens that may include it.
        The kernel knows one target per row, so it gets the summed gradient, which is right for all other columns. The
        tokens' own columns are then overwritten. They are computed in float32, since each is a difference of nearly
        equal numbers.
        """
        normaliser, mean = statistics
        local_vocab = len(self.weight)
        first = tokens[:, :1].clamp(0, local_vocab - 1)
        d_total = d_logprobs.sum(1)
        # Another rank's token is redirected to the first token's column, where it writes the same value again.
        columns = torch.where((tokens >= 0) & (tokens < local_vocab), tokens, first)
        # The gradient of each column's own log-prob. The first column may occur twice among the tokens.
        d_direct = torch.where(columns == first, (d_logprobs * (tokens == first)).sum(1, keepdim=True), d_logprobs)
        z = logits.gather(1, columns).float() * self.scale
        dz = (z - normaliser[:, None]).exp() * (d_entropy[:, None] * (mean[:, None] - z) - d_total[:, None]) + d_direct
        d_logits = self.kernels.softmax_gradient(logits, self.scale, first[:, 0], normaliser, mean, d_total, d_entropy)
        return d_logits.scatter_(1, columns, (dz * self.scale).to(logits.dtype))

    def _predict(self, logits: Tensor, rows: slice, others: Tensor | None) -> tuple[list[Tensor], _Statistics]:
        """Return one chunk's rows of `predictions`, and its softmax statistics."""
        logprobs, statistics = self._softmax(logits, rows)
        normaliser, mean = statistics
        if others is None:
            return [logprobs, normaliser - mean], statistics
        other_logits = self._pick(logits, others[rows] - self.first_token)
        if self.tp.size() > 1:
            dist.all_reduce(other_logits, group=self.tp)
        return [logprobs, normaliser - mean, other_logits - normaliser[:, None]], statistics

    def _softmax(self, logits: Tensor, rows: slice) -> tuple[Tensor, _Statistics]:
        """Return the targets' log-probs and the statistics over the whole vocabulary, from this rank's logits."""
        normaliser, mean = self.kernels.softmax_statistics(logits, self.scale)
        target_logits = self._pick(logits, self.targets[rows, None]).squeeze(1)
        if self.tp.size() > 1:
            # One collective carries all three. Each of them comes back as `[ranks, rows]`.
            gathered = logits.new_empty(self.tp.size() * 3, len(logits), dtype=torch.float32)
            dist.all_gather_single(gathered, torch.stack([normaliser, mean, target_logits]), group=self.tp)
            normalisers, means, target_logits = gathered.unflatten(0, (-1, 3)).unbind(1)
            normaliser = normalisers.logsumexp(0)
            # Each rank's mean is weighted by the probability of its part of the vocabulary.
            mean = (normalisers.softmax(0) * means).sum(0)
            target_logits = target_logits.sum(0)
        return target_logits - normaliser, _Statistics(normaliser, mean)

    def _top_k(self, logits: Tensor, normaliser: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return the ids and log-probs of each row's k likeliest tokens in the whole vocabulary, both `[rows, k]`."""
        if len(self.weight) < k:
            # This rank holds fewer than k tokens.
            logits = F.pad(logits, (0, k - len(self.weight)), value=-math.inf)
        # The overall top k are among the top k of each rank.
        values, ids = logits.topk(k)
        values = self._gather_columns(values.float())
        ids = self._gather_columns(ids + self.first_token)
        values, order = values.topk(k)
        return ids.gather(1, order), values * self.scale - normaliser[:, None]

    def _pick(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Return the scaled float32 logits of `tokens` `[rows, k]`, with zero for the tokens of other ranks."""
        clamped = tokens.clamp(0, len(self.weight) - 1)
        return logits.gather(1, clamped).float() * self.scale * (clamped == tokens)

    def _chunks(self, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Split `[local rows, ...]` into chunks. Yield each one's slice of all predictions, and its detached rows."""
        # The size follows from the padded vocabulary, so that all tensor-parallel ranks make the same chunks.
        size = chunk_rows(len(self.parameter), on_gpu=x.is_cuda)
        for start in range(0, len(self.local_rows), size):
            rows = self.local_rows[start : start + size]
            yield slice(rows.start, rows.stop), x.detach()[start : start + size]

    def _zeros(self, *shape: int) -> Tensor:
        """Return float32 zeros, `[predictions, *shape]`."""
        return self.hidden.new_zeros(self.count, *shape, dtype=torch.float32)

    def _gather_columns(self, x: Tensor) -> Tensor:
        """Concatenate every tensor-parallel rank's `[rows, k]` into `[rows, ranks * k]`."""
        parts = [x]
        if self.tp.size() > 1:
            parts = [torch.empty_like(x) for _ in range(self.tp.size())]
            dist.all_gather(parts, x.contiguous(), group=self.tp)
        return torch.cat(parts, dim=1)

    def _sum_over_cp(self, results: list[Tensor]) -> list[Tensor]:
        """Complete the results in place. Each context-parallel rank has filled its own rows, and left zeros."""
        if self.cp.size() > 1:
            for result in results:
                dist.all_reduce(result, group=self.cp)
        return results
