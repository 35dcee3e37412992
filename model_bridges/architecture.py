"""Family-independent descriptions of a model's shapes, from which the layers and the weight tables are built."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RotaryShape:
    """The rotary position embedding (RoPE) of the attention layers."""

    frequencies: tuple[float, ...]
    """One frequency per rotating pair of channels. A head's remaining channels do not rotate."""
    scale: float = 1.0
    """A factor on the cosines and sines, which YaRN uses."""
    axes: tuple[int, ...] = ()
    """For multimodal RoPE, the coordinate that rotates each pair: 0 is the text position, 1 the row, 2 the column."""


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    """The sizes and options of a grouped-query attention layer."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary: RotaryShape
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    """Whether each query head and key head passes through an RMS norm."""
    gated: bool = False
    """Whether the output is multiplied by a sigmoid gate, which the query projection also computes."""

    @property
    def query_rows(self) -> int:
        """Return the output size of the query projection. In a gated layer, each head's gate follows its query."""
        rows_per_head = 2 * self.head_dim if self.gated else self.head_dim
        return self.heads * rows_per_head

    @property
    def kv_rows(self) -> int:
        """Return the output size of the key projection, which is also that of the value projection."""
        return self.kv_heads * self.head_dim


@dataclass(frozen=True)
class DeltaNetShape:
    """The sizes of a Gated DeltaNet (linear attention) layer. Queries have the same heads and size as keys."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    """The number of tokens that the causal convolution spans."""
    interleaved: bool = False
    """Whether the input projection's rows are grouped by key head, and not by what they compute."""
    sigmoid_gate: bool = False
    """Whether the output gate's activation is a sigmoid, and not SiLU."""
    has_replayssm: bool = True
    """Whether vLLM's class for the model can decode with its ReplaySSM kernel."""

    @property
    def key_rows(self) -> int:
        """Return the output size of the key projection."""
        return self.key_heads * self.key_dim

    @property
    def value_rows(self) -> int:
        """Return the output size of the value projection."""
        return self.value_heads * self.value_dim

    @property
    def qkv_rows(self) -> tuple[int, int, int]:
        """Return the output sizes of the query, key and value projections, which the convolution reads."""
        return self.key_rows, self.key_rows, self.value_rows


@dataclass(frozen=True, kw_only=True)
class ExpertsShape:
    """The sizes and options of a model's MoE layers."""

    count: int
    """The number of routed experts in a layer."""
    top_k: int
    """The number of experts that each token is routed to."""
    width: int
    """The intermediate size of one routed expert."""
    shared_width: int = 0
    """The intermediate size of the shared expert, or 0 if there is none."""
    normalized: bool = True
    """Whether a token's routing weights add up to 1. Otherwise they are its probabilities among all experts."""
    dense_blocks: frozenset[int] = frozenset()
    """The blocks that have an MLP in place of a MoE."""


@dataclass(frozen=True, kw_only=True)
class VisionShape:
    """The sizes of a vision encoder."""

    blocks: int
    hidden: int
    mlp: int
    """The intermediate size of a block's MLP."""
    heads: int
    output: int
    """The size of an image token's embedding."""
    patch: int
    """The side of a patch, in pixels."""
    merge: int
    """The side of an image token, in patches."""
    frames: int
    """The number of video frames in a patch."""
    table_side: int
    """The side of the square grid of learned position embeddings."""
    rope_theta: float
    activation: str
    placeholder: int
    """The id of the token that stands in for an image in the text."""
    video_placeholder: int
    """The id of the token that stands in for a video's frames."""
    weights: int = 0
    """The number of the encoder's weights, which the family counts from its weight table."""

    @property
    def cell(self) -> int:
        """Return the side of an image token, in pixels."""
        return self.patch * self.merge


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The shapes of a whole model.

    A block is what transformers calls a decoder layer: a mixer (attention or Gated DeltaNet), then an MLP or a MoE.
    Megatron's HybridModel counts those two halves as separate layers.
    """

    vocab: int
    hidden: int
    mlp: int
    """The intermediate size of the MLP, or 0 if every block has a MoE."""
    mixers: str
    """One letter per block, in Megatron's notation: `*` is attention and `G` is Gated DeltaNet."""
    attention: AttentionShape
    norm_eps: float
    tied: bool
    """Whether the output head shares its weight with the embedding."""
    max_positions: int
    centred_norms: bool = False
    """Whether the norms are zero-centred, which means that they multiply by `1 + weight`."""
    delta_net: DeltaNetShape | None = None
    experts: ExpertsShape | None = None
    vision: VisionShape | None = None
    """The vision encoder that the config describes, whether or not a run uses it."""

    @property
    def blocks(self) -> int:
        """Return the number of blocks."""
        return len(self.mixers)

    @property
    def widest_mlp(self) -> int:
        """Return the intermediate size of the MLP or of the shared expert, whichever is larger."""
        return max(self.mlp, self.experts.shared_width if self.experts else 0)

    def feed_forward(self, block: int) -> str:
        """Return Megatron's letter for the second half of a block: `-` is an MLP and `E` is a MoE."""
        return "E" if self.experts and block not in self.experts.dense_blocks else "-"

    def layers(self, blocks: Iterable[int]) -> str:
        """Return Megatron's layer pattern for these blocks, such as `G-*-`."""
        return "".join(self.mixers[block] + self.feed_forward(block) for block in blocks)

    @property
    def mtp_layers(self) -> str:
        """Return the layer pattern of the block inside the MTP layer. vLLM gives it the first block's MLP or MoE."""
        return "*" + self.feed_forward(0)

    def padded_vocab(self, tp: int) -> int:
        """Return the vocabulary size, rounded up so that `tp` ranks can divide it."""
        return math.ceil(self.vocab / tp) * tp
