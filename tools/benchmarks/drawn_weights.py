"""Gives a run random weights that are drawn as it reads them, so that a benchmark needs no model file."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import override
from unittest import mock

import torch

from megatron_rl.run import starting
from model_bridges import slices
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.random_weights import RandomTensors
from model_bridges.hf.tensor_files import DTYPES

DRAWN_AT_ONCE = 1 << 24
"""About how many weights are drawn on the GPU at a time."""


class HostTensors(RandomTensors):
    """Random weights that arrive in host memory, as those of a file do, so that they add little to the GPU's peak."""

    @override
    def read(self, name: str, region: slices.TensorSlice) -> torch.Tensor:
        shape = slices.shape_of(region)
        values = torch.empty(shape, dtype=DTYPES[self.specs[name].dtype])
        rows_at_once = max(1, DRAWN_AT_ONCE // math.prod(shape[1:]))
        for first in range(0, shape[0], rows_at_once):
            rows = region[0][first : first + rows_at_once]
            values[first : first + rows_at_once] = super().read(name, (rows, *region[1:]))
        return values


@contextlib.contextmanager
def drawing_weights(folder: Path, *, mtp: bool) -> Iterator[None]:
    """Make a run that opens inside the block draw the model in `folder`. `mtp` says whether it has the MTP layer."""
    model = HFCheckpoint(folder, HostTensors(folder, mtp=mtp))
    with mock.patch.object(starting, "open_model", lambda _: model):
        yield
