"""`RandomTensors` makes untrained weights for any supported config, at the moment they are read."""

import zlib
from pathlib import Path

import torch
from torch import Tensor

from model_bridges import slices
from model_bridges.families import qwen3_5_vision
from model_bridges.hf.checkpoint import HFModelSpec
from model_bridges.hf.tensor_files import DTYPES, SINGLE, TensorSpec, write_safetensors
from model_bridges.mapping import source_shapes
from model_bridges.runtime import distributed
from model_bridges.slices import TensorSlice


class RandomTensors:
    """Random weights. They depend on the slice that is read, so `write` them first where layouts must agree."""

    def __init__(
        self,
        folder: Path,
        seed: int = 0,
        deviation: float = 0.02,
        dtype: str = "BF16",
        encoder: bool = False,
        mtp: bool = False,
    ) -> None:
        """`folder` has a config.json."""
        model_spec = HFModelSpec.read(folder)
        names = ["model.embed_tokens.weight"] if model_spec.config.model_type.endswith("_text") else []
        shapes = source_shapes(model_spec.table(names, encoder, mtp))
        self.specs = {name: TensorSpec(shape, dtype, SINGLE) for name, shape in shapes.items()}
        self._folder, self._seed, self._deviation = folder, seed, deviation
        self._centred_norms = model_spec.architecture.centred_norms

    def read(self, name: str, box: TensorSlice) -> Tensor:
        generator = torch.Generator(distributed.device()).manual_seed(zlib.crc32(f"{self._seed} {name} {box}".encode()))
        values = torch.randn(slices.shape_of(box), generator=generator, device=distributed.device())
        if name.startswith(qwen3_5_vision.PREFIX) and values.ndim == 1:
            values.fill_(name.endswith("weight"))
        elif name.endswith("norm.weight") or "pre_fc_norm" in name:
            values.fill_(not self._centred_norms or name.endswith("linear_attn.norm.weight"))
        else:
            values = values * (0.5 if "conv1d" in name else self._deviation) - 2 * name.endswith("dt_bias")
        return values.to(DTYPES[self.specs[name].dtype])

    def write(self) -> None:
        write_safetensors(self._folder, self.specs, lambda name, box: self.read(name, box).cpu())
