"""Untrained weights for any supported config, for tests, benchmarks and the built-in tiny models."""

import zlib
from pathlib import Path

import torch
from torch import Tensor

from model_bridges import slices
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.hf.tensor_files import DTYPES, SINGLE, TensorSpec, write_safetensors
from model_bridges.mapping import source_shapes
from model_bridges.runtime import distributed
from model_bridges.slices import TensorSlice


class RandomTensors:
    """`Tensors` for the config.json in `folder`, which are drawn at the moment that they are read.

    The values depend on the region that is read. If several parallel layouts must get the same model, `write` it first.
    """

    def __init__(
        self,
        folder: Path,
        seed: int = 0,
        *,
        deviation: float = 0.02,
        dtype: str = "BF16",
        encoder: bool = False,
        mtp: bool = False,
    ) -> None:
        model_config = HFModelConfig.read(folder)
        # The family chooses its prefix by the names that it is shown.
        is_text_only = model_config.config.model_type.endswith("_text")
        names = ["model.embed_tokens.weight"] if is_text_only else []
        shapes = source_shapes(model_config.table(names, encoder=encoder, mtp=mtp))
        self.specs = {name: TensorSpec(shape, dtype, SINGLE) for name, shape in shapes.items()}
        self._is_encoder = model_config.is_encoder
        self._folder = folder
        self._seed = seed
        self._deviation = deviation
        self._centred_norms = model_config.architecture.centred_norms

    def read(self, name: str, region: TensorSlice) -> Tensor:
        """Draw a region of a tensor, on this rank's device. Norms start as the identity."""
        device = distributed.device()
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{self._seed} {name} {region}".encode()))
        values = torch.randn(slices.shape_of(region), generator=generator, device=device)
        if self._is_encoder(name) and values.ndim == 1:
            # These are the encoder's layer norm weights, and its biases.
            values.fill_(1 if name.endswith("weight") else 0)
        elif name.endswith("norm.weight") or "pre_fc_norm" in name:
            # Gated DeltaNet's output norm is never zero-centred.
            is_centred = self._centred_norms and not name.endswith("linear_attn.norm.weight")
            values.fill_(0 if is_centred else 1)
        else:
            deviation = 0.5 if "conv1d" in name else self._deviation
            # A negative dt_bias slows the decay of the delta rule's state.
            shift = 2 if name.endswith("dt_bias") else 0
            values = values * deviation - shift
        return values.to(DTYPES[self.specs[name].dtype])

    def write(self) -> None:
        """Save the weights as model.safetensors in the folder."""
        write_safetensors(self._folder, self.specs, lambda name, region: self.read(name, region).cpu())
