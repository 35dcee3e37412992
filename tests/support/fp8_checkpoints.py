"""Store a model as Qwen's FP8 releases are: e4m3 values, and a scale for each block of a projection's matrix."""

import itertools
import json
import re
import shutil

import torch
from safetensors.torch import save_file

from support.models import stored_tensors

QUANTIZED = re.compile(r"layers\.\d+\..*(_proj|in_proj_(qkv|z|qkvz))(\.weight)?$")


def quantize(matrix, block):
    """Return the values, their scales, and the bf16 weights that the two stand for. It goes a block at a time."""
    if matrix.ndim == 3:
        return tuple(map(torch.stack, zip(*(quantize(expert, block) for expert in matrix), strict=True)))
    starts = [range(0, size, side) for size, side in zip(matrix.shape, block, strict=True)]
    values = torch.empty(matrix.shape, dtype=torch.float8_e4m3fn)
    scales = torch.empty(tuple(map(len, starts)))
    weights = torch.empty(matrix.shape, dtype=torch.bfloat16)
    for (i, row), (j, column) in itertools.product(*map(enumerate, starts)):
        part = slice(row, row + block[0]), slice(column, column + block[1])
        scales[i, j] = matrix[part].float().abs().max() / 448
        values[part] = (matrix[part].float() / scales[i, j]).to(torch.float8_e4m3fn)
        weights[part] = values[part].float() * scales[i, j]
    return values, scales, weights


def write(source, folder, block=(128, 128)):
    """Write the model in `source` in FP8, with the scales in a shard of their own. Return its tensors in bf16."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    dequantized = {name: tensor.bfloat16() for name, tensor in stored_tensors(source).items()}
    shards = {"model-1.safetensors": dict(dequantized), "model-2.safetensors": {}}
    weights, scales = shards.values()
    for name in filter(QUANTIZED.search, dequantized):
        weights[name], scales[f"{name}_scale_inv"], dequantized[name] = quantize(dequantized[name], block)
    for file, tensors in shards.items():
        save_file(tensors, folder / file, {"format": "pt"})
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return dequantized
