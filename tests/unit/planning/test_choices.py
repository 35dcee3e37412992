"""What the planner makes of the memory keys that are `auto`."""

import itertools

import pytest
from support.models import shared

from megatron_rl.cli.plan import describe_plan, make_planner
from megatron_rl.config import Config
from megatron_rl.config.keys import with_values
from megatron_rl.config.loading import validate
from megatron_rl.planning.costs import GIB
from megatron_rl.planning.step_time import step_seconds
from model_bridges.errors import UserError
from model_bridges.model.layout import Layout


def three_keys(size, settings=""):
    values = {"model": {"path": str(shared(f"qwen35/Qwen3.5-{size}"))}, "data": {"train": "rows.jsonl"}}
    return validate(Config, values | {"output_dir": "runs/unused"}, settings.split(), "test")


def planned(size, settings="", *, gib=80, **options):
    planner, config = make_planner(three_keys(size, settings), gpus=1, gpu_gib=gib, **options)
    return planner.fitting(config, Layout())


@pytest.mark.parametrize("gib", [74.5, 79, 80])
def test_the_4b_with_three_keys_fits_one_80_gb_card(gib):
    output = describe_plan(three_keys("4B"), gpus=1, gpu_gib=gib)
    assert "The config fits" in output
    assert "optimizer.offload=true" in output


def test_nothing_is_saved_where_there_is_room():
    plan = planned("0.8B", "algorithm.kl_coef=0.1", gib=139)
    assert list(plan.chosen.values()) == [False, False, False, 16384]
    assert not plan.engine.sleeps
    assert not plan.recomputes


@pytest.mark.parametrize(
    ("size", "settings", "gib", "sft"),
    [
        ("2B", "algorithm.kl_coef=0.1", 48, False),
        ("2B", "algorithm.kl_coef=0.1 rollout.max_new_tokens=256 data.max_prompt_tokens=256", 56, False),
        ("4B", "algorithm.kl_coef=0.1 train.updates_per_step=8", 139, False),
        ("9B", "model.lora_rank=16 sft.max_tokens=1024", 32, True),
    ],
)
def test_no_setting_by_hand_is_more_than_2_percent_faster(size, settings, gib, sft):
    settings += " train.offload_weights=false"  # That is chosen only for a greater gain.
    planner, config = make_planner(three_keys(size, settings), gpus=1, gpu_gib=gib, command="sft" if sft else "train")
    keys = "optimizer.offload", "train.offload_reference", "train.max_tokens_per_microbatch", "train.recompute"
    by_hand = itertools.product((False, True), (False, True), (1024, 2048, 4096, 8192, 16384), (False, True, "auto"))
    plans = [planner.estimate(with_values(config, dict(zip(keys, each, strict=True))), Layout()) for each in by_hand]
    fastest = min(sum(step_seconds(plan).values()) for plan in plans if plan.fits)
    chosen = planner.estimate(config, Layout())
    assert chosen.fits
    assert sum(step_seconds(chosen).values()) <= 1.02 * fastest


def test_micro_batches_shrink_where_only_that_fits():
    plan = planned("27B", "model.lora_rank=16 sft.max_tokens=4096", command="sft")
    assert plan.fits
    assert 4096 <= plan.config.train.max_tokens_per_microbatch < 16384


def test_a_key_that_is_set_is_kept_and_only_the_one_in_the_way_is_named():
    assert planned("0.8B", "optimizer.offload=true").config.optimizer.offload is True
    with pytest.raises(UserError) as refusal:
        planned("4B", "optimizer.offload=false train.max_tokens_per_microbatch=8192 rollout.sleep=true")
    advice = str(refusal.value).splitlines()[-1]
    assert advice.endswith("optimizer.offload=auto")
    assert advice.count("=auto") == 1


def test_nothing_is_offloaded_to_a_host_without_room():
    # Offloading only makes this run faster, by a larger cache.
    assert planned("4B", gib=110).config.optimizer.offload
    without_room = planned("4B", gib=110, host_gib=32)
    assert without_room.fits
    assert not without_room.config.optimizer.offload


@pytest.mark.parametrize("settings", ["", "optimizer.offload=true"])
def test_a_run_that_lacks_host_memory_is_told_how_much(settings):
    with pytest.raises(UserError, match=r"56 GiB of free host memory.*model\.lora_rank=16.*2 GPUs"):
        planned("4B", settings, host_gib=32)
    plan = planned("4B", settings, host_gib=56)
    assert plan.fits
    # Beside what is offloaded, the libraries take 8 GiB and the buffers for checkpoints 1 GiB.
    assert plan.host_bytes - plan.trainer.on_host == 9 * GIB
    # 4.2 billion weights have 12 bytes of state each.
    assert plan.trainer.on_host == pytest.approx(47 * GIB, rel=0.01)


def seconds(plan):
    return sum(step_seconds(plan).values())


@pytest.mark.parametrize("gib", [40, 48, 64, 80, 139])
def test_the_weights_are_offloaded_only_if_that_is_needed_or_clearly_faster(gib):
    planner, config = make_planner(three_keys("9B", "model.lora_rank=16"), gpus=1, gpu_gib=gib)
    # A run makes this choice before it adds draft tokens.
    without_drafts = with_values(config, {"rollout.speculative_tokens": 0})
    two, one = (
        planner.estimate(with_values(without_drafts, {"train.offload_weights": each}), Layout())
        for each in (False, True)
    )
    is_called_for = not two.fits or seconds(two) >= 1.1 * seconds(one)
    assert planner.estimate(config, Layout()).config.train.offload_weights == is_called_for == (gib <= 64)


@pytest.mark.parametrize(("settings", "crossings"), [("model.lora_rank=16", 2), ("", 3)], ids=["lora", "full"])
def test_offloaded_weights_take_host_memory_and_time_in_place_of_gpu_memory(settings, crossings):
    settings += " rollout.sleep=true rollout.prompts_per_step=1 optimizer.offload=true train.recompute=true"
    settings += " rollout.speculative_tokens=0"
    two, one = (planned("4B", f"{settings} train.offload_weights={each}") for each in (False, True))
    weights = 2 * 4.2e9
    sync_buffer = 2 * 248320 * 2560
    assert two.sampling - one.sampling == pytest.approx(weights + sync_buffer, rel=0.02)
    assert one.host_bytes - two.host_bytes == pytest.approx(weights, rel=0.02)
    assert seconds(one) - seconds(two) == pytest.approx(crossings * weights / 50e9, rel=0.02)
    assert two.training - one.training == pytest.approx(sync_buffer)
    assert one.syncing > one.trainer.while_sampling + one.engine.weights + sync_buffer


def test_one_copy_is_not_chosen_without_host_memory_or_an_engine_that_sleeps():
    assert planned("27B", "model.lora_rank=16").config.train.offload_weights
    with pytest.raises(UserError, match="GiB of free host memory"):
        planned("27B", "model.lora_rank=16", host_gib=40)
    with pytest.raises(UserError, match=r"rollout\.sleep=auto"):
        planned("27B", "model.lora_rank=16 rollout.sleep=false")
    assert not planned("27B", "model.lora_rank=16 rollout.engine=remote").trainer.offloaded_weights
    sft = planned("2B", "train.offload_weights=true", command="sft")
    assert not sft.config.train.are_weights_offloaded


def test_checkpoints_are_nested_only_where_nothing_else_fits():
    settings = "model.lora_rank=16 rollout.max_new_tokens=16384"
    assert planned("27B", settings).nests
    assert not planned("27B", settings, gib=96).nests
    with pytest.raises(UserError, match=r"train\.recompute=auto"):
        planned("27B", f"{settings} train.recompute=true")
