"""The weight tables, checked against the released configs and lists of tensors. No weights are allocated."""

import itertools
import json
from collections import defaultdict

import pytest
import torch
import transformers
from support.models import shared

from model_bridges import slices
from model_bridges.errors import UserError
from model_bridges.hf import config_keys
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.hf.tensor_files import TensorSpec
from model_bridges.mapping import source_shapes
from model_bridges.model.layout import Layout

SIZES = ["0.8B", "2B", "4B", "9B", "27B", "35B-A3B", "122B-A10B", "397B-A17B"]


class ListedTensors:
    """Stands in for a checkpoint's files. It has each tensor's shape and dtype, and no values."""

    def __init__(self, tensors):
        self.specs = {name: TensorSpec(tuple(shape), dtype, "unread") for name, (shape, dtype) in tensors.items()}


def released_tensors(folder):
    """Return the shape and dtype of each tensor in a released model, by name."""
    listed = json.loads((folder / "tensors.derived.json").read_text())
    return {name: (entry["shape"], entry["dtype"]) for name, entry in listed.items()}


@pytest.mark.parametrize("size", SIZES)
def test_the_table_is_transformers_language_model(size):
    folder = shared(f"qwen35/Qwen3.5-{size}")
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    tensors = {name: (parameter.shape, "BF16") for name, parameter in model.named_parameters()}
    source = HFCheckpoint(folder, ListedTensors(tensors))
    assert all(name.startswith("model.visual.") for name in source.passed_through)
    assert source.architecture.tied == (size in ("0.8B", "2B", "4B"))


@pytest.mark.parametrize("size", ["0.8B", "35B-A3B"])
def test_every_released_tensor_is_mapped_or_passed_through(size):
    folder = shared(f"qwen35/Qwen3.5-{size}")
    listed = released_tensors(folder)
    source = HFCheckpoint(folder, ListedTensors(listed))
    assert set(source.shapes) == {name for name in listed if not name.startswith(("model.visual.", "mtp."))}
    source = source.with_parts(mtp=True)
    assert {name for name in source.tensors.specs if name not in source.shapes} == {
        name for name in listed if name.startswith("model.visual.")
    }


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("tp", [2, 8])
def test_the_ranks_pieces_tile_every_tensor(size, tp):
    model_config = HFModelConfig.read(shared(f"qwen35/Qwen3.5-{size}"))
    Layout(tp=tp, sequence=True).check(model_config.architecture, tp)
    table = model_config.table(mtp=True)
    regions_by_name = defaultdict(list)
    for rule in table:
        if rule.duplicate:
            continue
        # Every rank holds the same pieces of a replicated parameter, so only the first rank's count.
        ranks = [0] if rule.dim is None else range(tp)
        for rank in ranks:
            for piece in rule.pieces(rank, tp):
                regions_by_name[piece.name].append(piece.region)
    for name, shape in source_shapes(table).items():
        regions = regions_by_name[name]
        assert sum(map(slices.volume, regions)) == slices.volume(slices.whole(shape)), name
        assert not any(slices.overlap(a, b) for a, b in itertools.combinations(regions, 2)), name


def changed_config(tmp_path, section, **values):
    """Write a released config with these values changed, and return its folder."""
    config = json.loads(shared("qwen35/Qwen3.5-35B-A3B/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {section: config[section] | values}))
    return tmp_path


@pytest.mark.parametrize(
    ("key", "value"),
    [("output_gate_type", "tanh"), ("attn_output_gate", False), ("norm_topk_prob", False), ("mlp_only_layers", [0])],
)
def test_a_key_that_would_change_the_model_is_refused(tmp_path, key, value):
    with pytest.raises(UserError, match=rf"config\.json: text_config\.{key}\b"):
        HFModelConfig.read(changed_config(tmp_path, "text_config", **{key: value}))


def test_an_unknown_key_is_named_and_the_releases_have_none(tmp_path, monkeypatch):
    warned_about = []
    monkeypatch.setattr(config_keys, "_warn_once", warned_about.append)
    for size in SIZES:
        HFModelConfig.read(shared(f"qwen35/Qwen3.5-{size}"))
    HFModelConfig.read(changed_config(tmp_path, "text_config", output_gate_type="swish", gate_floor=0.5))
    assert warned_about == ["text_config.gate_floor"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("language_model.", "language_model." * 3, "`language_model.`"),
        ("model.visual.", "model.language_model.visual.", "`language_model.`"),
        ("model.language_model.", "module.model.language_model.", "prefix"),
    ],
)
def test_tensors_under_another_prefix_are_refused_for_that(old, new, cause):
    folder = shared("qwen35/Qwen3.5-0.8B")
    renamed = {name.replace(old, new): entry for name, entry in released_tensors(folder).items()}
    with pytest.raises(UserError) as refusal:
        HFCheckpoint(folder, ListedTensors(renamed))
    assert new in str(refusal.value)
    assert cause in str(refusal.value)
