"""Read a checkpoint in FP8, such as Qwen's `-FP8` releases, as if it held bf16.

A quantized matrix `NAME` holds e4m3 values. `NAME_scale_inv` has a scale for each block of them, usually of 128 x 128.
Despite that name, a weight is its value times its block's scale.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model_bridges import slices
from model_bridges.errors import UserError
from model_bridges.hf.tensor_files import FLOAT_DTYPES, Tensors
from model_bridges.runtime import io_threads
from model_bridges.slices import TensorSlice

SCALE_SUFFIX = "_scale_inv"


class Block(NamedTuple):
    """The size of the blocks of a matrix that share a scale."""

    rows: int
    columns: int


def block_of(config: dict[str, Any], path: Path) -> Block | None:
    """Return the block size that the config.json at `path` gives, or None if the model is not quantized.

    Raise a `UserError` for any other quantization than e4m3 with a scale per block.
    """
    quantization = config.get("quantization_config")
    if not quantization:
        return None
    match quantization:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]}:
            if rows > 0 and columns > 0 and quantization.get("fmt", "e4m3") == "e4m3":
                return Block(rows, columns)
    raise UserError(
        f"{path}: this quantization_config is not supported. Train from the model's bf16 release, or from one in FP8 "
        "that has `quant_method: fp8` and a `weight_block_size`, as Qwen's do."
    )


def dequantized_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the content of config.json for the same model in bf16. That of an unquantized model is unchanged."""
    if not config.get("quantization_config"):
        return config
    dequantized = {key: value for key, value in config.items() if key != "quantization_config"}
    # Before version 4.56, transformers wrote `torch_dtype`.
    dtype_keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    return dequantized | dict.fromkeys(dtype_keys, "bfloat16")


class DequantizedTensors:
    """A view of `stored` in which the FP8 matrices are bf16, and their scales are hidden. Errors name `folder`."""

    def __init__(self, stored: Tensors, block: Block, folder: Path) -> None:
        self._stored = stored
        self._block = block
        self._quantized = {name for name, spec in stored.specs.items() if spec.dtype == "F8_E4M3"}
        self.specs = dict(stored.specs)
        for name in sorted(self._quantized):
            self._check_scales(name, folder)
            self.specs[name] = replace(stored.specs[name], dtype="BF16")
            del self.specs[name + SCALE_SUFFIX]

    def read(self, name: str, region: TensorSlice) -> Tensor:
        """Read a region of a tensor, which may start and end within blocks. Only its own values are read."""
        values = self._stored.read(name, region)
        if name not in self._quantized:
            return values
        # Fused experts have one more dimension in front, which is not divided into blocks.
        *experts, rows, columns = region
        block = self._block
        scales_name = name + SCALE_SUFFIX
        all_column_blocks = range(self._stored.specs[scales_name].shape[-1])
        row_blocks = range(rows.start // block.rows, math.ceil(rows.stop / block.rows))
        scales = self._stored.read(scales_name, (*experts, row_blocks, all_column_blocks))
        column_scales = scales.float()[..., torch.arange(columns.start, columns.stop) // block.columns]

        # One row of blocks at a time is in float32.
        result = io_threads.empty(slices.shape_of(region), torch.bfloat16)
        for index, row_block in enumerate(row_blocks):
            start = max(0, row_block * block.rows - rows.start)
            stop = (row_block + 1) * block.rows - rows.start
            result[..., start:stop, :] = values[..., start:stop, :].float() * column_scales[..., index, None, :]
        return result

    def _check_scales(self, name: str, folder: Path) -> None:
        """Check that an FP8 tensor has one scale per block. The last blocks of a matrix may be smaller."""
        shape = self._stored.specs[name].shape
        scales = self._stored.specs.get(name + SCALE_SUFFIX)
        if scales is None or len(shape) < 2:
            raise UserError(
                f"{folder}: {name} is in FP8, but is no matrix with scales in {name}{SCALE_SUFFIX}. Download the model "
                "again, or train from its bf16 release."
            )
        *experts, rows, columns = shape
        expected = (*experts, math.ceil(rows / self._block.rows), math.ceil(columns / self._block.columns))
        if scales.shape != expected or scales.dtype not in FLOAT_DTYPES:
            raise UserError(
                f"{folder}: {name}{SCALE_SUFFIX} is {scales.dtype} with the shape {list(scales.shape)}, but the "
                f"weight_block_size in config.json calls for bf16, fp16 or fp32 with the shape {list(expected)}. "
                "Correct the config, or train from the model's bf16 release."
            )
