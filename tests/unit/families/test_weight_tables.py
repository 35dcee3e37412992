"""The tables against the released configs and tensor lists. Nothing is allocated."""

import json

import pytest
import torch
import transformers
from support.models import shared

from model_bridges import slices
from model_bridges.hf.checkpoint import HFCheckpoint, HFModelSpec
from model_bridges.hf.tensor_files import TensorSpec
from model_bridges.model.layout import Layout

SIZES = ["0.8B", "2B", "4B", "9B", "27B", "35B-A3B", "122B-A10B", "397B-A17B"]


class Listed:
    def __init__(self, tensors):
        self.specs = {name: TensorSpec(tuple(shape), dtype, "unread") for name, (shape, dtype) in tensors.items()}


@pytest.mark.parametrize("size", SIZES)
def test_the_table_is_transformers_language_model(size):
    folder = shared(f"qwen35/Qwen3.5-{size}")
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    source = HFCheckpoint(folder, Listed({name: (p.shape, "BF16") for name, p in model.named_parameters()}))
    assert all(name.startswith("model.visual.") for name in source.passed_through)
    assert source.architecture.tied == (size in ("0.8B", "2B", "4B"))


@pytest.mark.parametrize("size", ["0.8B", "35B-A3B"])
def test_every_released_tensor_is_mapped_or_passed_through(size):
    folder = shared(f"qwen35/Qwen3.5-{size}")
    listed = json.loads((folder / "tensors.derived.json").read_text())
    source = HFCheckpoint(folder, Listed({name: (entry["shape"], entry["dtype"]) for name, entry in listed.items()}))
    assert set(source.shapes) == {name for name in listed if not name.startswith(("model.visual.", "mtp."))}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("tp", [2, 8])
def test_the_ranks_pieces_tile_every_tensor(size, tp):
    model_spec = HFModelSpec.read(shared(f"qwen35/Qwen3.5-{size}"))
    Layout(tp=tp, sequence=True).check(model_spec.architecture, tp)
    pieces, shapes = {}, {}
    for rule in model_spec.table():
        shapes |= {source.name: source.shape for source in rule.sources}
        for rank in range(0 if rule.duplicate else 1 if rule.dim is None else tp):
            for piece in rule.pieces(rank, tp):
                pieces.setdefault(piece.name, []).append(piece.box)
    for name, shape in shapes.items():
        own = pieces[name]
        assert sum(map(slices.volume, own)) == slices.volume(slices.whole(shape)), name
        assert not any(slices.overlap(a, b) for i, a in enumerate(own) for b in own[:i]), name
