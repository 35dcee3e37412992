"""A critic's new head predicts almost nothing, so that the first advantages are those of the rewards."""

from types import SimpleNamespace

import pytest
from support.models import shared

from megatron_rl.config import Config
from megatron_rl.config.loading import validate
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.training.heads.scalar import WEIGHT, ScalarHead
from model_bridges import slices
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.random_weights import RandomTensors


@pytest.mark.parametrize("size", ["0.8B", "27B"])
def test_the_first_values_are_small_beside_a_reward_of_one(size):
    folder = shared(f"qwen35/Qwen3.5-{size}")
    config = validate(
        Config, {"model": {"path": str(folder)}, "data": {"train": "rows"}, "output_dir": "run"}, [], "test"
    )
    head = ScalarHead.for_run(SimpleNamespace(settings=TrainerSettings.of_critic(config)))
    model = head.add_to(HFCheckpoint(folder, RandomTensors(folder)))
    weight = model.stored.read(WEIGHT, slices.whole(model.stored.specs[WEIGHT].shape))
    # This is the values' standard deviation for hidden states whose entries have a standard deviation of 1.
    assert 0 < weight.norm() < 0.05
