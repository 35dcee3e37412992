"""The scalar head, which replaces the language-model head and makes the model a sequence classifier with one label.

For each trained token, it gives the value of the text before that token. The run's loss gets these values in place of
log-probs, and decides what they mean.
"""

from typing import Self, override

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn

from megatron_rl.chat.tokenizer import has_tokenizer, load_model_tokenizer
from megatron_rl.training.heads.base import HeadContext, OptionalHead
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.mapping import Replicated, Source
from model_bridges.model.layers.base import Build
from model_bridges.model.layers.head import OutputHead, TokenLoss
from model_bridges.spec import OUTPUT_HEAD

WEIGHT = "score.weight"
"""The name of the head's only tensor in transformers' sequence classifiers."""
REWARD_MODEL_DEVIATION = 0.02
"""The standard deviation of a reward model's new head, as in transformers. A smaller one learns more slowly."""


class ScalarHead(OptionalHead):
    """One linear output without a bias. Its weights start at random, unless the model is a classifier already."""

    name = OUTPUT_HEAD

    def __init__(self, *, is_critic: bool, seed: int, trust_remote_code: bool) -> None:
        self._is_critic = is_critic
        self._seed = seed
        self._trust_remote_code = trust_remote_code

    @classmethod
    @override
    def for_run(cls, context: HeadContext) -> Self | None:
        settings = context.settings
        if settings.output_head == "lm":
            return None
        is_critic = settings.output_head == "value"
        return cls(is_critic=is_critic, seed=settings.seed, trust_remote_code=settings.model.trust_remote_code)

    @override
    def add_to(self, source: HFCheckpoint) -> HFCheckpoint:
        """Return `source` as a sequence classifier. The head gets random weights, unless `source` has it already."""
        shape = (1, source.architecture.hidden)
        stored = source.stored.specs.get(WEIGHT)
        if stored and stored.shape != shape:
            raise UserError(
                f"{source.folder} is a classifier with {stored.shape[0]} labels. Set model.path, or critic.path for a "
                "critic, to a classifier with a single label or to a language model."
            )
        # transformers finds the end of each text in a padded batch by this token.
        pad_token = None
        if has_tokenizer(source.folder):
            pad_token = load_model_tokenizer(source.folder, trust_remote_code=self._trust_remote_code).pad_token_id
        classifier = source.as_classifier(pad_token)
        rule = Replicated.of("weight", Source(WEIGHT, shape))
        # A critic's values are used while it learns. With a reward model's head, they would begin as noise that is
        # larger than most rewards. With 0, the layers below would get almost no gradient for many steps.
        deviation = 1 / source.architecture.hidden if self._is_critic else REWARD_MODEL_DEVIATION
        values = np.random.default_rng(self._seed).normal(scale=deviation, size=shape)
        return classifier.with_head(self.name, [rule], initial={WEIGHT: torch.from_numpy(values).float()})

    @override
    def make_module(self, build: Build) -> nn.Module:
        return _Projection(build)


class _Projection(nn.Module):
    """Maps hidden states to values, in float32."""

    def __init__(self, build: Build) -> None:
        super().__init__()
        self._build = build
        self.weight = build.stream_parameter(1, build.architecture.hidden, dtype=torch.float32)

    def forward(self, hidden: Tensor, positions: Tensor) -> OutputHead:
        """Return the values at the batch's `positions`, from this rank's `[tokens, 1, hidden]`. This is collective."""
        groups = self._build.groups
        values = F.linear(hidden.float(), self.weight).flatten()  # [this rank's tokens]
        if self._build.config.sequence_parallel:
            # All tensor-parallel ranks compute the same loss, so their gradients must not be summed.
            values = gather_from_sequence_parallel_region(values, tensor_parallel_output_grad=False, group=groups.tp)
        values = gather_from_sequence_parallel_region(values, group=groups.cp)
        return _Values(self._build, values.index_select(0, positions))


class _Values(OutputHead):
    """The values of one micro-batch, `[predictions]`. Their entropy is zero."""

    def __init__(self, build: Build, values: Tensor) -> None:
        super().__init__(build, len(values))
        self._values = values

    @override
    def predictions(self, others: Tensor | None = None) -> list[Tensor]:
        return [self._values.detach(), torch.zeros_like(self._values)]

    @override
    def loss(self, token_loss: TokenLoss, others: Tensor | None = None) -> Tensor:
        rows = slice(self.local_rows.start, self.local_rows.stop)
        values = self._values[rows]
        if not self.local_rows:
            # This rank must still take part in the backward pass.
            return values.sum()
        return token_loss(rows, values, torch.zeros_like(values))
