"""The output head computes log-probs and the loss from a chunk of logits at a time, for this rank's vocabulary."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from model_bridges.kernels import chunk_rows
from model_bridges.model.layers.base import Build

type TokenLoss = Callable[[slice, Tensor, Tensor], Tensor]
"""Which predictions, their log-probs and their entropies -> their part of the loss."""


class Head:
    """The predictions of `targets` from the hidden states at `positions`. Context-parallel ranks divide them."""

    def __init__(
        self, build: Build, weight: Tensor, hidden: Tensor, positions: Tensor, targets: Tensor, temperature: float
    ) -> None:
        self.kernels, self.tp, self.cp = build.kernels, build.groups.tp, build.groups.cp
        if build.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.tp)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.tp)
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.cp)
        self.count = len(positions)
        self.local_rows = range(
            self.count * self.cp.rank() // self.cp.size(), self.count * (self.cp.rank() + 1) // self.cp.size()
        )
        """The predictions that this context-parallel rank makes."""
        self.hidden = hidden.squeeze(1).index_select(0, positions[self.local_rows.start : self.local_rows.stop])
        first_token = self.tp.rank() * len(weight)
        self.parameter = weight
        # Rows that only pad the vocabulary take no part.
        self.weight = weight.detach()[: build.architecture.vocab - first_token]
        self.targets = targets - first_token
        self.scale = 1.0 / temperature

    @torch.no_grad()
    def logprobs(self) -> Tensor:
        """The targets' log-probs, `[predictions]`, the same on every rank."""
        logprobs = self.hidden.new_zeros(self.count, dtype=torch.float32)
        for rows, hidden in self._chunks(self.hidden):
            logprobs[rows] = self._softmax(hidden @ self.weight.T, rows)[0]
        if self.cp.size() > 1:
            dist.all_reduce(logprobs, group=self.cp)
        return logprobs

    def loss(self, token_loss: TokenLoss) -> Tensor:
        """A scalar whose backward pass is the loss's; its value means nothing.

        Each chunk's gradients are taken while its logits are at hand, so they are computed only once. The head's own
        gradient goes into the buffer at that moment, so the scalar must not be scaled.
        """
        d_hidden = torch.empty_like(self.hidden)
        for (rows, hidden), (_, d_chunk) in zip(self._chunks(self.hidden), self._chunks(d_hidden), strict=True):
            self._differentiate(rows, hidden, token_loss, d_chunk)
        return (self.hidden * d_hidden).sum()

    def _differentiate(self, rows: slice, hidden: Tensor, token_loss: TokenLoss, d_hidden: Tensor) -> None:
        logits = hidden @ self.weight.T
        logprobs, normaliser, mean = self._softmax(logits, rows)
        inputs = (logprobs.requires_grad_(), (normaliser - mean).requires_grad_())
        gradients = torch.autograd.grad(token_loss(rows, *inputs), inputs, materialize_grads=True)
        d_logits = self.kernels.softmax_gradient(logits, self.scale, self.targets[rows], normaliser, mean, *gradients)
        torch.mm(d_logits, self.weight, out=d_hidden)
        if self.parameter.requires_grad:
            self.kernels.accumulate_product(vars(self.parameter)["main_grad"][: len(self.weight)], d_logits.T, hidden)

    def _chunks(self, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
        # From the padded size, so that all tensor-parallel ranks take the same steps.
        size = chunk_rows(len(self.parameter), x.is_cuda)
        for start in range(0, len(self.local_rows), size):
            rows = self.local_rows[start : start + size]
            yield slice(rows.start, rows.stop), x.detach()[start : start + size]

    def _softmax(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Over the whole vocabulary: the targets' log-probs, the log-sum-exp, and the mean logit."""
        normaliser, mean = self.kernels.softmax_statistics(logits, self.scale)
        clamped = self.targets[rows].clamp(0, len(self.weight) - 1)
        chosen = logits.gather(1, clamped[:, None]).squeeze(1).float() * self.scale * (clamped == self.targets[rows])
        if self.tp.size() > 1:
            parts = logits.new_empty(self.tp.size() * 3, len(logits), dtype=torch.float32)
            dist.all_gather_into_tensor(parts, torch.stack([normaliser, mean, chosen]), group=self.tp)
            normalisers, means, chosen = parts.unflatten(0, (-1, 3)).unbind(1)
            normaliser, mean, chosen = normalisers.logsumexp(0), (normalisers.softmax(0) * means).sum(0), chosen.sum(0)
        return chosen - normaliser, normaliser, mean
