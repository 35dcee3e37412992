"""Qwen3.5's vision encoder, a vision transformer that turns an image into token embeddings.

Each pair of a video's frames counts as one image here.
It is not sharded: every rank of the first pipeline stage holds all of it. Its parameters have the checkpoint's names.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from model_bridges.architecture import VisionShape
from model_bridges.hf.images import Grid, ImageFormat
from model_bridges.model.layers.base import Build, sum_gradient_over_tp
from model_bridges.runtime import distributed

# cuDNN's attention is left out, because it makes a new plan for each size of image.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
NORM_EPS = 1e-6


class ImageGroup(NamedTuple):
    """Consecutive images of the same size, whose attention is computed as one batch."""

    images: int
    patches_per_image: int


class Linear(nn.Module):
    """A linear layer with a bias. The weight is `[outputs, *input_shape]`, and the input is flat."""

    def __init__(self, build: Build, outputs: int, *input_shape: int) -> None:
        super().__init__()
        self.weight = build.parameter(outputs, *input_shape)
        self.bias = build.parameter(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.flatten(1), self.bias)


class LayerNorm(nn.Module):
    """A layer norm with a weight and a bias."""

    def __init__(self, build: Build, size: int) -> None:
        super().__init__()
        self.weight = build.parameter(size)
        self.bias = build.parameter(size)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, NORM_EPS)


class Block(nn.Module):
    """A pre-norm transformer block, in which each patch attends to all patches of its own image."""

    def __init__(self, build: Build, shape: VisionShape) -> None:
        super().__init__()
        hidden = shape.hidden
        self.heads = shape.heads
        self.norm1 = LayerNorm(build, hidden)
        self.norm2 = LayerNorm(build, hidden)
        self.attn = nn.ModuleDict({"qkv": Linear(build, 3 * hidden, hidden), "proj": Linear(build, hidden, hidden)})
        self.mlp = nn.ModuleDict(
            {"linear_fc1": Linear(build, shape.mlp, hidden), "linear_fc2": Linear(build, hidden, shape.mlp)}
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, groups: list[ImageGroup]) -> Tensor:
        """Map `[patches, hidden]` to the same shape. `cos` and `sin` are `[patches, 1, head_dim / 2]`."""
        x = x + self._attention(x, cos, sin, groups)
        return x + self._mlp(x)

    def _mlp(self, x: Tensor) -> Tensor:
        """Return the MLP half's update of `x`, `[patches, hidden]`."""
        activation = F.gelu(self.mlp["linear_fc1"](self.norm2(x)), approximate="tanh")
        return self.mlp["linear_fc2"](activation)

    def _attention(self, x: Tensor, cos: Tensor, sin: Tensor, groups: list[ImageGroup]) -> Tensor:
        """Return the attention half's update of `x`, `[patches, hidden]`."""
        qkv = self.attn["qkv"](self.norm1(x)).unflatten(1, (3 * self.heads, -1))
        # Queries and keys are rotated together. Then q, k and v are each `[patches, heads, head_dim]`.
        qk, v = qkv.split(2 * self.heads, dim=1)
        q, k = _rotate(qk, cos, sin, x.dtype).chunk(2, dim=1)
        sizes = [group.images * group.patches_per_image for group in groups]
        outputs = []
        with sdpa_kernel(ATTENTION_BACKENDS):
            for group, *group_qkv in zip(groups, q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
                # `[images, heads, patches per image, head_dim]`
                batched = [part.unflatten(0, group).transpose(1, 2) for part in group_qkv]
                output = F.scaled_dot_product_attention(*batched)
                outputs.append(output.transpose(1, 2).reshape(-1, x.shape[1]))
        return self.attn["proj"](torch.cat(outputs))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    """Apply the rotary embedding to `[patches, heads, head_dim]` in float32, and return the result in `dtype`."""
    first, second = x.chunk(2, dim=-1)
    rotated_first = (first * cos).addcmul(second, sin, value=-1)
    rotated_second = (second * cos).addcmul(first, sin)
    return torch.cat([rotated_first.to(dtype), rotated_second.to(dtype)], dim=-1)


class VisionEncoder(nn.Module):
    """Embeds an image's patches, runs the blocks, and merges each square of `merge x merge` patches into one token."""

    def __init__(self, build: Build, image_format: ImageFormat) -> None:
        super().__init__()
        shape = image_format.shape
        self.format = image_format
        self.shape = shape
        self.groups = build.groups
        # The checkpoint has a 3D convolution. Its stride equals its kernel, so it is a linear layer on each patch.
        patch_shape = (3, shape.frames, shape.patch, shape.patch)
        self.patch_embed = nn.ModuleDict({"proj": Linear(build, shape.hidden, *patch_shape)})
        self.pos_embed = nn.ParameterDict({"weight": build.parameter(shape.table_side**2, shape.hidden)})
        self.blocks = nn.ModuleList(Block(build, shape) for _ in range(shape.blocks))
        merged = shape.hidden * shape.merge**2
        self.merger = nn.ModuleDict(
            {
                "norm": LayerNorm(build, shape.hidden),
                "linear_fc1": Linear(build, merged, merged),
                "linear_fc2": Linear(build, shape.output, merged),
            }
        )
        # Half of a head's channels rotate with the patch's row, and half with its column.
        channels_per_axis = shape.hidden // shape.heads // 2
        exponents = torch.arange(0, channels_per_axis, 2).float() / channels_per_axis
        self.frequencies = (1.0 / shape.rope_theta**exponents).to(distributed.device())
        # Tensor-parallel ranks encode different images.
        for parameter in self.parameters():
            sum_gradient_over_tp(parameter)

    @property
    def needs_gradients(self) -> bool:
        """Return whether the encoder is trained in the current forward pass."""
        return self.pos_embed["weight"].requires_grad and torch.is_grad_enabled()

    def insert(self, embedded: Tensor, images: Sequence[Grid]) -> Tensor:
        """Replace the placeholders' embeddings with those of the images.

        `embedded` `[tokens, hidden]` covers this context-parallel rank's tokens, and has not yet been summed over the
        tensor-parallel ranks. Each of those encodes some of the images and leaves zeros for the others, so that the sum
        gives every rank all of them.
        """
        tp = self.groups.tp
        length = len(embedded)
        first_token = self.groups.cp.rank() * length
        images = [image for image in images if image.start < first_token + length and image.stop > first_token]
        # An image may extend beyond this rank's tokens, so its rows are filtered.
        if images:
            rows = _token_indices(images) - first_token
            embedded = embedded.index_fill(0, distributed.upload(rows[(rows >= 0) & (rows < length)]), 0)
        local_images = sorted(images[tp.rank() :: tp.size()], key=_pixel_shape)
        if local_images:
            rows = _token_indices(local_images) - first_token
            inside = ((rows >= 0) & (rows < length)).nonzero()[:, 0]
            features = self(local_images).index_select(0, distributed.upload(inside))
            embedded = embedded.index_copy(0, distributed.upload(rows[inside]), features)
        if self.needs_gradients:
            # Under LoRA, a rank without an image would otherwise skip backward collectives that the others wait in.
            embedded.requires_grad_()
        return embedded

    def forward(self, images: Sequence[Grid]) -> Tensor:
        """Return the images' token embeddings, one image after another, as `[tokens, output]`."""
        x, angles, groups = self._embed_patches(images)
        cos = angles.cos()
        sin = angles.sin()
        for block in self.blocks:
            if self.needs_gradients:
                # With four patches per token, the encoder's activations would outgrow the language model's.
                x = checkpoint(block, x, cos, sin, groups, use_reentrant=False)
            else:
                x = block(x, cos, sin, groups)
        # A token's patches are adjacent, so merging them is a reshape.
        x = self.merger["norm"](x).view(-1, self.shape.hidden * self.shape.merge**2)
        return self.merger["linear_fc2"](F.gelu(self.merger["linear_fc1"](x)))

    def _embed_patches(self, images: Sequence[Grid]) -> tuple[Tensor, Tensor, list[ImageGroup]]:
        """Return the embeddings `[patches, hidden]`, the rotary angles `[patches, 1, head_dim / 2]`, and the groups."""
        dtype = self.pos_embed["weight"].dtype
        patches = []
        position_embeddings = []
        angles = []
        groups = []
        for shape, same_size in itertools.groupby(images, key=_pixel_shape):
            rows, columns = (side // self.shape.cell for side in shape[-3:-1])
            pixels = [torch.tensor(image.pixels) for image in same_size]
            count = len(pixels)
            # Images that are stacked from top to bottom give the same patches as they would one by one.
            patches.append(self.format.patches(distributed.upload(torch.cat(pixels, dim=-3))).to(dtype))
            image_embeddings, image_angles = self._patch_positions(rows, columns)
            position_embeddings.append(image_embeddings.to(dtype).repeat(count, 1))
            angles.append(image_angles.repeat(count, 1))
            groups.append(ImageGroup(images=count, patches_per_image=len(image_embeddings)))
        embedded = self.patch_embed["proj"](torch.cat(patches)) + torch.cat(position_embeddings)
        return embedded, torch.cat(angles)[:, None], groups

    def _patch_positions(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """Return the position embeddings `[patches, hidden]` and rotary angles `[patches, head_dim / 2]` of an image.

        `rows` and `columns` count tokens. The learned square table of embeddings is stretched over the image.
        """
        merge = self.shape.merge
        side = self.shape.table_side

        def in_patch_order(x: Tensor) -> Tensor:
            """Turn `[channels, height, width]` into `[patches, channels]`, in the order of `ImageFormat.patches`."""
            by_token = x.unflatten(2, (columns, merge)).unflatten(1, (rows, merge))
            return by_token.permute(1, 3, 2, 4, 0).flatten(0, 3)

        size = (rows * merge, columns * merge)
        table = self.pos_embed["weight"].float().T.unflatten(1, (side, side))
        stretched = F.interpolate(table[None], size, mode="bilinear", align_corners=True)[0]
        axes = [torch.arange(length, device=table.device) for length in size]
        coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij"))
        embeddings = in_patch_order(stretched)
        angles = (in_patch_order(coordinates)[:, :, None] * self.frequencies).flatten(1)
        return embeddings, angles


def _pixel_shape(image: Grid) -> tuple[int, ...]:
    return image.pixels.shape


def _token_indices(images: Sequence[Grid]) -> Tensor:
    """Return the indices in the batch of all of these images' tokens, on the host."""
    return torch.cat([torch.arange(image.start, image.stop) for image in images])
