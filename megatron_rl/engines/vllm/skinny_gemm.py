"""A Triton kernel for the matrix products of a small decode batch, which are limited by reading the weights.

It beats cuBLAS by saving kernels and the gaps between them. It needs no second kernel to add partial sums, and it
applies SwiGLU itself. And with Hopper's programmatic dependent launch, the GPU starts it while the kernel before it
still runs. Fetching weights into the L2 cache during that wait makes a decode step slower.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

WIDE_OUTPUTS = 4096
"""A matrix with more outputs than this gives the GPU enough programs, even with large tiles."""
FEW_OUTPUTS = 64
"""A matrix with at most this many outputs, such as that of Gated DeltaNet's gates, can run beside another product."""


class Tiling(NamedTuple):
    """How a product is divided. Those below were among the fastest of 18, for the 2B and the 4B on an H200."""

    rows: int
    """The rows of the weight that one program reads."""
    inputs: int
    """The columns that it reads in one iteration."""
    splits: int
    """Its warps share those columns in so many parts. With 1, they share the rows."""
    stages: int
    """The iterations whose loads are under way at once."""


@triton.jit(do_not_specialize=["tokens"])
def _skinny_gemm(
    x_ptr: tl.tensor,  # [tokens, inputs]
    weight_ptr: tl.tensor,  # [outputs, inputs], or [2 * outputs, inputs] with SWIGLU
    y_ptr: tl.tensor,  # [tokens, outputs]
    tokens: int,
    outputs: int,
    inputs: int,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    SWIGLU: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Multiply all tokens with `BLOCK_ROWS` rows of the weight. With `SWIGLU`, gate rows and up rows alternate."""
    if DEPENDENT_LAUNCH:
        if not OVERLAPS:
            gdc_wait()
        gdc_launch_dependents()
    offsets = tl.arange(0, BLOCK_ROWS)
    first_row = tl.program_id(0) * BLOCK_ROWS
    rows = offsets % 2 * outputs + (first_row + offsets) // 2 if SWIGLU else first_row + offsets
    token_ids = tl.arange(0, BLOCK_TOKENS)
    is_token = token_ids < tokens

    # The weight is the left operand, since tensor cores need many rows and few columns.
    if SPLITS == 1:
        columns = tl.arange(0, BLOCK_INPUTS)
        weight_pointers = weight_ptr + rows[:, None] * inputs + columns[None, :]
        x_pointers = x_ptr + token_ids[None, :] * inputs + columns[:, None]
        x_mask = is_token[None, :]
        total = tl.zeros([BLOCK_ROWS, BLOCK_TOKENS], tl.float32)
    else:
        columns = tl.arange(0, SPLITS)[:, None] * (BLOCK_INPUTS // SPLITS) + tl.arange(0, BLOCK_INPUTS // SPLITS)
        weight_pointers = weight_ptr + rows[None, :, None] * inputs + columns[:, None, :]
        x_pointers = x_ptr + token_ids[None, None, :] * inputs + columns[:, :, None]
        x_mask = is_token[None, None, :]
        total = tl.zeros([SPLITS, BLOCK_ROWS, BLOCK_TOKENS], tl.float32)
    for start in range(0, inputs, BLOCK_INPUTS):
        weight = tl.load(weight_pointers + start, eviction_policy="evict_first")
        total = tl.dot(weight, tl.load(x_pointers + start, x_mask, other=0), total)
    y = tl.trans(total if SPLITS == 1 else tl.sum(total, 0))

    if DEPENDENT_LAUNCH and OVERLAPS:
        # The next kernel waits only for this one, so this one must not end before the previous.
        gdc_wait()
    y_pointers = y_ptr + token_ids[:, None] * outputs
    if SWIGLU:
        # The products are rounded first, as they are in the trainer and for a larger batch.
        rounded = y.to(y_ptr.dtype.element_ty).to(tl.float32)
        gate, up = tl.split(tl.reshape(rounded, [BLOCK_TOKENS, BLOCK_ROWS // 2, 2]))
        output_ids = first_row // 2 + tl.arange(0, BLOCK_ROWS // 2)
        tl.store(y_pointers + output_ids[None, :], gate * tl.sigmoid(gate) * up, is_token[:, None])
    else:
        tl.store(y_pointers + rows[None, :], y, is_token[:, None])


def choose_tiling(tokens: int, weight: Tensor, *, swiglu: bool, multiprocessors: int) -> Tiling | None:
    """Return the tiling for a product with `weight [rows, inputs]`, or None where cuBLAS is as fast."""
    rows, inputs = weight.shape
    max_tokens = 32
    # A multiprocessor that gets only one program has shared memory for more stages.
    if swiglu:
        tiling = Tiling(rows=64, inputs=64, splits=1, stages=6)
    elif rows > WIDE_OUTPUTS:
        tiling = Tiling(rows=64, inputs=128, splits=1, stages=7 if rows <= 64 * multiprocessors else 4)
    elif rows <= FEW_OUTPUTS:
        # With so few stages, a program fits into the shared memory that the other product leaves.
        tiling = Tiling(rows=16, inputs=512, splits=4, stages=2)
        max_tokens = 16
    else:
        tiling = Tiling(rows=16, inputs=512, splits=4, stages=5 if rows <= 16 * multiprocessors else 3)
        # Each of these many programs reads all tokens, which soon costs more than reading its few weights.
        max_tokens = 16
    is_divisible = rows % tiling.rows == 0 and inputs % tiling.inputs == 0
    return tiling if 0 < tokens <= max_tokens and is_divisible else None


def linear(x: Tensor, weight: Tensor, tiling: Tiling, *, swiglu: bool, overlaps: bool = False) -> Tensor:
    """Return `x @ weight.T` for `x [tokens, inputs]`.

    Args:
        swiglu: Return `silu(gate) * up` of the product's two halves.
        overlaps: Run beside the previous kernel. That must be a call of this function on the same `x`, which has
            already waited for `x` to be written.
    """
    tokens, inputs = x.shape
    outputs = len(weight) // 2 if swiglu else len(weight)
    y = x.new_empty(tokens, outputs)
    _skinny_gemm[(len(weight) // tiling.rows,)](
        x.contiguous(),
        weight,
        y,
        tokens,
        outputs,
        inputs,
        BLOCK_TOKENS=max(16, triton.next_power_of_2(tokens)),
        BLOCK_ROWS=tiling.rows,
        BLOCK_INPUTS=tiling.inputs,
        SPLITS=tiling.splits,
        SWIGLU=swiglu,
        DEPENDENT_LAUNCH=x.is_cuda,
        OVERLAPS=overlaps,
        num_stages=tiling.stages,
        launch_pdl=x.is_cuda,
    )
    return y
