"""Which parts the policy is built with, and that asking for one changes no other reader of the checkpoint."""

from dataclasses import replace

import pytest
from support.trainers import make_config

from megatron_rl.checkpoint.reader import open_model
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.training.model_spec import resolve_model_spec
from model_bridges.errors import UserError
from model_bridges.hf.lora import Lora
from model_bridges.spec import ModelSpec


def resolve(folder, settings="", **needs):
    return resolve_model_spec(TrainerSettings.of(make_config(folder, settings)), open_model(str(folder)), **needs)


@pytest.mark.parametrize(
    ("settings", "needs", "expected", "trained_by_head"),
    [
        ("", {}, ModelSpec(), {}),
        ("", {"engines_draft": True}, ModelSpec(), {"mtp": True}),
        ("train.mtp_weight=0", {"engines_draft": True}, ModelSpec(), {"mtp": False}),
        ("train.mtp_weight=0.1", {}, ModelSpec(), {"mtp": True}),
        ("model.lora_rank=4", {}, ModelSpec(lora=Lora(4, 8)), {}),
    ],
)
def test_a_part_is_built_only_if_the_run_needs_it(model_folder, settings, needs, expected, trained_by_head):
    spec = resolve(model_folder("tied_mtp"), settings, **needs)
    assert replace(spec, heads=()) == expected
    assert {head.name: head.is_trained for head in spec.heads} == trained_by_head


@pytest.mark.parametrize(
    ("settings", "needs", "named"),
    [
        ("train.mtp_weight=0.1", {}, "train.mtp_weight"),
        ("", {"engines_draft": True}, "MTP"),
        ("model.train_vision=true", {}, "model.train_vision"),
        ("", {"has_images": True}, "vision encoder"),
    ],
)
def test_a_missing_part_is_refused(model_folder, settings, needs, named):
    with pytest.raises(UserError, match=named):
        resolve(model_folder("text"), settings, **needs)


def test_adding_a_part_leaves_the_checkpoint_as_it_was(model_folder):
    source = open_model(str(model_folder("tied_mtp")))
    language_model = dict(source.shapes)
    with_mtp = source.with_parts(mtp=True)
    added = with_mtp.shapes.keys() - language_model.keys()
    assert added == {name for name in source.stored.specs if name.startswith("mtp.")}
    assert source.shapes == language_model
    assert with_mtp.with_parts().shapes == language_model
