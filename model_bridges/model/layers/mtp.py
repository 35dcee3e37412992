"""The multi-token prediction (MTP) layer, which proposes the draft tokens of speculative decoding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_bridges.model.layers.attention import Attention
from model_bridges.model.layers.base import Batch, Build
from model_bridges.model.layers.mlp import MLP
from model_bridges.model.layers.moe import MixtureOfExperts
from model_bridges.model.layers.norm import StreamNorm
from model_bridges.model.layers.stack import Layer


class MTPLayer(nn.Module):
    """Predicts token t + 2 from the main model's hidden state at t and the embedding of token t + 1.

    It normalises both, projects their concatenation with `fc`, and runs one more block and a final norm.
    """

    def __init__(self, build: Build) -> None:
        super().__init__()
        model = build.architecture
        self.pre_fc_norm_embedding = StreamNorm(build)
        self.pre_fc_norm_hidden = StreamNorm(build)
        self.norm = StreamNorm(build)
        self.fc = build.stream_parameter(model.hidden, 2 * model.hidden)

        def make_feed_forward(layer_number: int) -> nn.Module:
            return MixtureOfExperts(build, layer_number) if "E" in model.mtp_layers else MLP(build, model.mlp)

        # The layers' numbers continue those of the main model.
        attention = Layer(build, lambda _layer_number: Attention(build), layer_number=2 * model.blocks + 1)
        feed_forward = Layer(build, make_feed_forward, layer_number=2 * model.blocks + 2)
        self.layers = nn.ModuleList([attention, feed_forward])

    def forward(self, hidden: Tensor, embedded: Tensor, batch: Batch) -> Tensor:
        """Return the hidden states from which the head predicts the token after next.

        `hidden` is the main model's output after its final norm, and `embedded` has the following tokens' embeddings.
        All three are `[tokens, 1, hidden]`.
        """
        normed_embedded, _ = self.pre_fc_norm_embedding(embedded, None)
        normed_hidden, _ = self.pre_fc_norm_hidden(hidden, None)
        stream = F.linear(torch.cat([normed_embedded, normed_hidden], dim=-1), self.fc)
        update = None
        for layer in self.layers:
            stream, update = layer(stream, update, batch)
        output, _ = self.norm(stream, update)
        return output
