"""The vision encoder keeps the checkpoint's names, and each rank of the first stage holds all of it."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from model_bridges.architecture import VisionShape
from model_bridges.hf.images import Grid, ImageFormat
from model_bridges.model.layers.base import Build
from model_bridges.runtime import distributed

# Not cuDNN's, which makes a plan for each new size of image.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
NORM_EPS = 1e-6

type Runs = list[tuple[int, int]]
"""Consecutive images of one size: how many, and the patches of each."""


class Affine(nn.Module):
    """A linear layer; or, with a vector for its weight, a layer norm."""

    def __init__(self, build: Build, *shape: int) -> None:
        super().__init__()
        self.weight, self.bias = build.parameter(*shape), build.parameter(shape[0])

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.ndim == 1:
            return F.layer_norm(x, self.weight.shape, self.weight, self.bias, NORM_EPS)
        return F.linear(x, self.weight.flatten(1), self.bias)


class Block(nn.Module):
    def __init__(self, build: Build, shape: VisionShape) -> None:
        super().__init__()
        width, self.heads = shape.hidden, shape.heads
        self.norm1, self.norm2 = Affine(build, width), Affine(build, width)
        self.attn = nn.ModuleDict({"qkv": Affine(build, 3 * width, width), "proj": Affine(build, width, width)})
        self.mlp = nn.ModuleDict(
            {"linear_fc1": Affine(build, shape.mlp, width), "linear_fc2": Affine(build, width, shape.mlp)}
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, runs: Runs) -> Tensor:
        """`x` is `[patches, hidden]`. A patch attends to all of its own image."""
        qk, v = self.attn["qkv"](self.norm1(x)).unflatten(1, (3 * self.heads, -1)).split(2 * self.heads, dim=1)
        first, second = qk.chunk(2, dim=-1)
        rotated = (first * cos).addcmul(second, sin, value=-1), (second * cos).addcmul(first, sin)
        q, k = torch.cat([half.to(x.dtype) for half in rotated], dim=-1).chunk(2, dim=1)
        sizes, mixed = [count * patches for count, patches in runs], []
        with sdpa_kernel(ATTENTION):
            for run, *parts in zip(runs, q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
                output = F.scaled_dot_product_attention(*(part.unflatten(0, run).transpose(1, 2) for part in parts))
                mixed.append(output.transpose(1, 2).reshape(-1, x.shape[1]))
        x = x + self.attn["proj"](torch.cat(mixed))
        return x + self.mlp["linear_fc2"](F.gelu(self.mlp["linear_fc1"](self.norm2(x)), approximate="tanh"))


class VisionEncoder(nn.Module):
    def __init__(self, build: Build, image_format: ImageFormat) -> None:
        super().__init__()
        self.format, self.shape, self.groups = image_format, image_format.shape, build.groups
        shape, merged = self.shape, self.shape.hidden * self.shape.merge**2
        kernel = (3, shape.frames, shape.patch, shape.patch)
        self.patch_embed = nn.ModuleDict({"proj": Affine(build, shape.hidden, *kernel)})
        self.pos_embed = nn.ParameterDict({"weight": build.parameter(shape.table_side**2, shape.hidden)})
        self.blocks = nn.ModuleList(Block(build, shape) for _ in range(shape.blocks))
        self.merger = nn.ModuleDict(
            {
                "norm": Affine(build, shape.hidden),
                "linear_fc1": Affine(build, merged, merged),
                "linear_fc2": Affine(build, shape.output, merged),
            }
        )
        half = shape.hidden // shape.heads // 2
        self.frequencies = (1.0 / shape.rope_theta ** (torch.arange(0, half, 2).float() / half)).to(
            distributed.device()
        )
        for parameter in self.parameters():
            vars(parameter)["sum_gradients_across_tp_domain"] = True

    @property
    def trains(self) -> bool:
        return self.pos_embed["weight"].requires_grad and torch.is_grad_enabled()

    def insert(self, embedded: Tensor, images: Sequence[Grid]) -> Tensor:
        """Put the images into `[tokens, hidden]`, this tensor-parallel rank's term of its context rank's embeddings.

        Those ranks take the images in turn, and the sum of their terms gives each all of them.
        """
        tp, length = self.groups.tp, len(embedded)
        first = self.groups.cp.rank() * length
        images = [image for image in images if image.start < first + length and image.stop > first]
        if images:
            covered = torch.cat([torch.arange(image.start, image.stop) for image in images]) - first
            embedded = embedded.index_fill(0, distributed.upload(covered[(covered >= 0) & (covered < length)]), 0)
        if share := sorted(images[tp.rank() :: tp.size()], key=lambda image: (image.rows, image.columns)):
            rows = torch.cat([torch.arange(image.start, image.stop) for image in share]) - first
            inside = ((rows >= 0) & (rows < length)).nonzero()[:, 0]
            features = self(share).index_select(0, distributed.upload(inside))
            embedded = embedded.index_copy(0, distributed.upload(rows[inside]), features)
        # Under LoRA a rank without an image would leave out the backward collectives that the others wait in.
        return embedded.requires_grad_() if self.trains else embedded

    def forward(self, images: Sequence[Grid]) -> Tensor:
        """Encode the images into `[their tokens, output]`."""
        dtype, runs, patches, places, angles = self.pos_embed["weight"].dtype, [], [], [], []
        for (rows, columns), run in itertools.groupby(images, lambda image: (image.rows, image.columns)):
            pixels = [torch.tensor(image.pixels) for image in run]
            # Stacked from top to bottom, they have the patches that they would have one by one.
            patches.append(self.format.patches(distributed.upload(torch.cat(pixels))).to(dtype))
            place, angle = self._places(rows, columns)
            places.append(place.to(dtype).repeat(len(pixels), 1))
            angles.append(angle.repeat(len(pixels), 1))
            runs.append((len(pixels), len(place)))
        x = self.patch_embed["proj"](torch.cat(patches)) + torch.cat(places)
        turns = torch.cat(angles)[:, None]
        shared = turns.cos(), turns.sin(), runs
        for block in self.blocks:
            # With four patches to a token, its activations would outgrow the language model's.
            x = checkpoint(block, x, *shared, use_reentrant=False) if self.trains else block(x, *shared)
        x = self.merger["norm"](x).view(-1, self.shape.hidden * self.shape.merge**2)
        return self.merger["linear_fc2"](F.gelu(self.merger["linear_fc1"](x)))

    def _places(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """For each patch, the learned table stretched over the image, and the angles of its row and its column."""
        merge, side = self.shape.merge, self.shape.table_side
        size = rows * merge, columns * merge
        table = self.pos_embed["weight"].float().T.unflatten(1, (side, side))
        stretched = F.interpolate(table[None], size, mode="bilinear", align_corners=True)[0]
        cells = torch.stack(torch.meshgrid(*(torch.arange(n, device=table.device) for n in size), indexing="ij"))
        place, cell = (
            x.unflatten(2, (columns, merge)).unflatten(1, (rows, merge)).permute(1, 3, 2, 4, 0).flatten(0, 3)
            for x in (stretched, cells)
        )
        return place, (cell[:, :, None] * self.frequencies).flatten(1)
