"""These records describe a model of any family to the layers and the weight tables."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class RotaryShape:
    frequencies: tuple[float, ...]
    """One frequency for each rotating pair of channels; the rest of a head does not rotate."""
    scale: float = 1.0
    axes: tuple[int, ...] = ()
    """What turns each pair within an image: 0 is its place in the text, 1 the row and 2 the column."""


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    rotary: RotaryShape
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    gated: bool = False

    @property
    def query_rows(self) -> int:
        """The rows of the query projection. A gated layer follows each head's query with its gate."""
        return self.heads * self.head_dim * (2 if self.gated else 1)

    @property
    def kv_rows(self) -> int:
        return self.kv_heads * self.head_dim


@dataclass(frozen=True)
class DeltaNetShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def key_rows(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_rows(self) -> int:
        return self.value_heads * self.value_dim


@dataclass(frozen=True)
class ExpertsShape:
    count: int
    top_k: int
    width: int


@dataclass(frozen=True)
class VisionShape:
    blocks: int
    hidden: int
    mlp: int
    heads: int
    output: int
    patch: int
    """The side of a patch, in pixels."""
    merge: int
    """The side of a token, in patches."""
    frames: int
    table_side: int
    """The side of the square of learned position embeddings."""
    rope_theta: float
    activation: str
    placeholder: int
    """The token that stands wherever an image does."""

    @property
    def cell(self) -> int:
        """The side of a token, in pixels."""
        return self.patch * self.merge


@dataclass(frozen=True)
class Architecture:
    vocab: int
    hidden: int
    mlp: int
    """The width of the MLP, or of the shared expert."""
    mixers: str
    """One letter for each block, in Megatron's notation: `*` is attention and `G` is Gated DeltaNet."""
    attention: AttentionShape
    norm_eps: float
    tied: bool
    max_positions: int
    centred_norms: bool = False
    """The norms multiply by `1 + weight`."""
    delta_net: DeltaNetShape | None = None
    experts: ExpertsShape | None = None
    vision: VisionShape | None = None
    """The vision encoder that the config describes, whether or not a run uses it."""

    @property
    def blocks(self) -> int:
        return len(self.mixers)

    def layers(self, blocks: Iterable[int]) -> str:
        """Megatron's layer pattern for these blocks. Each is two layers: its mixer, then `-` (MLP) or `E` (MoE)."""
        return "".join(self.mixers[block] + ("E" if self.experts else "-") for block in blocks)

    @property
    def mtp_layers(self) -> str:
        """The same for the MTP layer's block."""
        return "*E" if self.experts else "*-"

    def padded_vocab(self, tp: int) -> int:
        return -(-self.vocab // tp) * tp
