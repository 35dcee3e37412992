"""This kernel takes the sums behind the sync's checksums, of many matrices in one launch. It does not need FLA."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS, BLOCK = 1024, 1024


@triton.jit
def _weighted_sums(table: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    own = table + 6 * tl.program_id(1)
    rows, columns, stride = tl.load(own + 3), tl.load(own + 4), tl.load(own + 5)
    if tl.program_id(0) < rows:
        matrix = tl.load(own).to(tl.pointer_type(tl.int16))
        by_row = tl.load(own + 1).to(tl.pointer_type(tl.int32))
        by_column = tl.load(own + 2).to(tl.pointer_type(tl.int32))
        total = tl.zeros([BLOCK], tl.int32)
        for start in range(0, columns, BLOCK):
            places, part = start + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.int32)
            for row in range(tl.program_id(0), rows, tl.num_programs(0)):
                part += tl.load(matrix + row * stride + places, places < columns, 0) * tl.load(by_row + row)
            total += part * tl.load(by_column + places, places < columns, 0)
        tl.atomic_add(sums + tl.program_id(1), tl.sum(total.to(tl.int64)))


def weighted_sums(terms: Sequence[tuple[Tensor, Tensor, Tensor]], programs: int = PROGRAMS) -> Tensor:
    """`by_row @ bits @ by_column` modulo 2^32, for each `(matrix, by_row, by_column)`. Rows are contiguous."""
    device = terms[0][0].device
    table = [[x.data_ptr(), rows.data_ptr(), columns.data_ptr(), *x.shape, x.stride(0)] for x, rows, columns in terms]
    sums = torch.zeros(len(terms), dtype=torch.int64, device=device)
    _weighted_sums[programs, len(terms)](torch.tensor(table).to(device), sums, BLOCK)
    return sums
