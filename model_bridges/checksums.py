"""These checksums depend on where each element is, and add up over any way of slicing a tensor."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from model_bridges import slices
from model_bridges.hf.tensor_files import CHUNK
from model_bridges.slices import TensorSlice

MODULUS = 1 << 32


def checksums(parts: Iterable[tuple[TensorSlice, Tensor]]) -> list[int]:
    """One checksum for each part, which is a slice of a tensor with the values there.

    An element adds its bf16 bit pattern times one factor for its index in each dimension. The factors are odd, so
    one changed element always shows. Rows or columns that trade places show but for a chance of about one in 2^30.
    """
    sums: list[Tensor] = []
    waiting: list[tuple[TensorSlice, Tensor]] = []
    size = 0
    for box, values in parts:
        waiting.append((box, values))
        # A part may have been made for this alone, so few are held.
        if (size := size + values.numel()) > 8 * CHUNK:
            sums.append(_sums(waiting))
            waiting, size = [], 0
    sums += [_sums(waiting)] if waiting else []
    return [value % MODULUS for value in torch.cat(sums).tolist()] if sums else []


@torch.no_grad()
def _sums(parts: Sequence[tuple[TensorSlice, Tensor]]) -> Tensor:
    if parts[0][1].is_cuda:
        from model_bridges.kernels.weighted_sums import weighted_sums

        return weighted_sums([as_matrix(*part) for part in parts])
    return torch.stack([_plain_sum(*part) for part in parts])


def as_matrix(box: TensorSlice, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With the factors of its rows and of its columns."""
    matrix = (values if values.ndim == 2 else values.reshape(-1, len(box[-1]))).bfloat16()
    by_row, by_column = _row_factors(box[:-1], values.device), _factors(len(box) - 1, box[-1], values.device)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous(), by_row, by_column


def _plain_sum(box: TensorSlice, values: Tensor) -> Tensor:
    totals = []
    for run in [box] if values.numel() <= 4 * CHUNK else slices.cut(box, 4 * CHUNK):
        total = slices.part_of(values, run, box).bfloat16().view(torch.int16)
        for dim in reversed(range(len(box))):
            total = (total * _factors(dim, run[dim], values.device)).sum(-1, dtype=torch.int32)
        totals.append(total)
    return sum(totals[1:], totals[0])


@functools.cache
def _row_factors(box: TensorSlice, device: torch.device) -> Tensor:
    one = torch.ones(1, dtype=torch.int32, device=device)
    return functools.reduce(torch.kron, (_factors(dim, side, device) for dim, side in enumerate(box)), one)


@functools.cache
def _factors(dim: int, indices: range, device: torch.device) -> Tensor:
    """An odd factor for each index, by SplitMix64: a library's generator may differ between trainer and server."""
    x = (np.arange(indices.start, indices.stop, dtype=np.uint64) + (1 + dim << 32)) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return torch.from_numpy((x >> 32 | 1).astype(np.int32)).to(device)
