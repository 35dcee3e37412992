"""The tables against the released configs and tensor lists. Nothing is allocated."""

import json

import pytest
import torch
import transformers
from support.models import shared

from model_bridges import slices
from model_bridges.errors import UserError
from model_bridges.hf import config_keys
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
    source.use_mtp("The test drafts")
    assert {name for name in source.tensors.specs if name not in source.shapes} == {
        name for name in listed if name.startswith("model.visual.")
    }


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("tp", [2, 8])
def test_the_ranks_pieces_tile_every_tensor(size, tp):
    model_spec = HFModelSpec.read(shared(f"qwen35/Qwen3.5-{size}"))
    Layout(tp=tp, sequence=True).check(model_spec.architecture, tp)
    pieces, shapes = {}, {}
    for rule in model_spec.table(mtp=True):
        shapes |= {source.name: source.shape for source in rule.sources}
        for rank in range(0 if rule.duplicate else 1 if rule.dim is None else tp):
            for piece in rule.pieces(rank, tp):
                pieces.setdefault(piece.name, []).append(piece.box)
    for name, shape in shapes.items():
        own = pieces[name]
        assert sum(map(slices.volume, own)) == slices.volume(slices.whole(shape)), name
        assert not any(slices.overlap(a, b) for i, a in enumerate(own) for b in own[:i]), name


def changed_config(tmp_path, section, **values):
    config = json.loads(shared("qwen35/Qwen3.5-35B-A3B/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {section: config[section] | values}))
    return tmp_path


@pytest.mark.parametrize(
    ("key", "value"),
    [("output_gate_type", "sigmoid"), ("attn_output_gate", False), ("norm_topk_prob", False), ("mlp_only_layers", [0])],
)
def test_a_key_that_would_change_the_model_is_refused(tmp_path, key, value):
    with pytest.raises(UserError, match=f"text_config.{key} is .* not supported"):
        HFModelSpec.read(changed_config(tmp_path, "text_config", **{key: value}))


def test_an_unknown_key_is_named_and_the_releases_have_none(tmp_path, monkeypatch):
    monkeypatch.setattr(config_keys, "_warn_once", (said := []).append)
    for size in SIZES:
        HFModelSpec.read(shared(f"qwen35/Qwen3.5-{size}"))
    HFModelSpec.read(changed_config(tmp_path, "text_config", output_gate_type="swish", gate_floor=0.5))
    assert said == ["text_config.gate_floor"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("language_model.", "language_model." * 3, "misplaced `language_model.`"),
        ("model.visual.", "model.language_model.visual.", "misplaced `language_model.`"),
        ("model.language_model.", "module.model.language_model.", "another prefix"),
    ],
)
def test_tensors_under_another_prefix_are_refused_for_that(old, new, cause):
    folder = shared("qwen35/Qwen3.5-0.8B")
    listed = json.loads((folder / "tensors.derived.json").read_text())
    with pytest.raises(UserError, match=cause):
        HFCheckpoint(folder, Listed({name.replace(old, new): (e["shape"], e["dtype"]) for name, e in listed.items()}))
