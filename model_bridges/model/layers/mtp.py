"""The multi-token prediction (MTP) layer drafts the token after next, from the trunk's state and the next token."""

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
    def __init__(self, build: Build) -> None:
        super().__init__()
        model = build.architecture
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (StreamNorm(build) for _ in range(3))
        self.fc = build.stream_parameter(model.hidden, 2 * model.hidden)
        attention = Layer(build, lambda _: Attention(build), 2 * model.blocks + 1)
        mlp = Layer(build, lambda n: MixtureOfExperts(build, n) if model.experts else MLP(build), 2 * model.blocks + 2)
        self.layers = nn.ModuleList([attention, mlp])

    def forward(self, hidden: Tensor, embedded: Tensor, batch: Batch) -> Tensor:
        """The trunk's output after its final norm, and the following tokens' embeddings. All `[tokens, 1, hidden]`."""
        normed = self.pre_fc_norm_embedding(embedded, None)[0], self.pre_fc_norm_hidden(hidden, None)[0]
        stream, update = F.linear(torch.cat(normed, dim=-1), self.fc), None
        for layer in self.layers:
            stream, update = layer(stream, update, batch)
        return self.norm(stream, update)[0]
