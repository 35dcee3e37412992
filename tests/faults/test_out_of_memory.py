"""Whole runs on pretend GPUs that are too small. Each must end with the weights of a run that had room."""

import functools
import re

import pytest
import torch
import yaml
from support import models, out_of_memory, runs
from support.ranks import cli, write_lines

from megatron_rl.planning.memory import USABLE
from megatron_rl.planning.planner import Planner
from megatron_rl.training.trainer import Trainer
from model_bridges.runtime import distributed

SETTINGS = "train.steps=3", "train.updates_per_step=2", "algorithm.kl_coef=0.5"
_injections = []


@pytest.fixture(scope="module")
def config(tmp_path_factory, model_folder):
    return runs.replay_config(tmp_path_factory.mktemp("out_of_memory"), model_folder("tied"))


@pytest.fixture(scope="module")
def unbroken(config):
    cli("train", config, *SETTINGS).succeeded()
    return config.parent / "run"


def train(config, run, *settings, **options):
    return cli("train", config, *SETTINGS, f"output_dir={run}", *settings, **options)


def assert_same_run(run, unbroken):
    torch.testing.assert_close(models.master_weights(run), models.master_weights(unbroken), atol=1e-5, rtol=0)
    assert [line["step"] for line in runs.metrics(run)] == [1, 2, 3]
    losses, expected = ([line["loss"] for line in runs.metrics(each)] for each in (run, unbroken))
    assert losses == pytest.approx(expected, abs=1e-5)


def last_rank_fails(*, after_updates, max_tokens, forward_too=False):
    """Once there have been so many updates, let the last rank run out of memory above `max_tokens` tokens."""
    updates = []
    step = Trainer.step

    def counting_step(*arguments):
        updates.append(None)
        return step(*arguments)

    def when(tokens, has_gradients):
        is_last_rank = distributed.rank() == distributed.size() - 1
        return is_last_rank and len(updates) >= after_updates and tokens > max_tokens and (has_gradients or forward_too)

    Trainer.step = counting_step
    _injections.append(out_of_memory.failing(when, layer_number=6))  # It is on the last of two pipeline stages.
    _injections[-1].__enter__()


@pytest.mark.parametrize(
    ("ranks", "failure"),
    [(2, {"after_updates": 2}), (1, {"after_updates": 2, "forward_too": True})],
    ids=["in the backward pass of one rank", "in the reference's forward pass"],
)
def test_a_run_that_runs_out_of_memory_goes_on_with_less(config, unbroken, tmp_path, ranks, failure):
    prepare = functools.partial(last_rank_fails, max_tokens=133, **failure)
    # Unshared prefixes make the micro-batches of both ranks longer than the longest sample.
    output = train(config, tmp_path, "train.share_prefixes=false", ranks=ranks, prepare=prepare).succeeded().output
    assert "out of GPU memory" in output
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "parallel.tp=2"),
        pytest.param(2, "parallel.pp=2", marks=pytest.mark.slow),
        pytest.param(2, "parallel.cp=2", marks=pytest.mark.slow),
        pytest.param(4, "parallel.tp=2", marks=pytest.mark.slow),
        pytest.param(2, "parallel.tp=1", marks=pytest.mark.slow),
        pytest.param(1, "parallel.tp=1", marks=pytest.mark.slow),
    ],
)
def test_a_run_that_cannot_repeat_its_update_saves_and_resumes(config, unbroken, tmp_path, ranks, layout):
    prepare = functools.partial(last_rank_fails, after_updates=4, max_tokens=1)
    failed = train(config, tmp_path, layout, ranks=ranks, prepare=prepare)
    failed.refused(f"Rank {ranks - 1} ran out of GPU memory", "Step 2 is saved", "optimizer.offload", status=1)
    train(config, tmp_path, "optimizer.offload=true", "train.recompute=true").succeeded()
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_weights_from_between_two_updates_are_not_saved(config, tmp_path):
    prepare = functools.partial(last_rank_fails, after_updates=5, max_tokens=1)
    failed = train(config, tmp_path, "parallel.tp=2", ranks=2, prepare=prepare)
    failed.refused("out of GPU memory", "Step 2 could not be saved", status=1)
    assert not list(tmp_path.glob("checkpoints/step_*"))


def on_a_card_that_needs_every_saving():
    """Make the GPU just large enough for the plan that takes the least, and say what the trainer is built with."""
    fitting = Planner.fitting
    build = Trainer.__init__

    def on_the_smaller_card(planner, config, layout):
        object.__setattr__(planner, "memory", 1)
        object.__setattr__(planner, "memory", (planner.estimate(config, layout).peak + 1) / USABLE)
        return fitting(planner, config, layout)

    def reporting_build(trainer, settings, *arguments, **options):
        print(f"Built with {settings.optimizer.offload}, {settings.train.max_tokens_per_microbatch}.", flush=True)
        build(trainer, settings, *arguments, **options)

    Planner.fitting = on_the_smaller_card
    Trainer.__init__ = reporting_build


def test_a_run_chooses_for_its_card_and_resumes_with_another_choice(config, unbroken, tmp_path):
    small = train(config, tmp_path, "train.steps=2", prepare=on_a_card_that_needs_every_saving)
    assert "optimizer.offload=true" in small.succeeded().output
    assert "Built with True, 1024." in small.output
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["optimizer"]["offload"] == "auto"

    shared_card = functools.partial(out_of_memory.pretend_hardware, 80 << 30, held_bytes=56 << 30)
    large = train(config, tmp_path, prepare=shared_card)
    assert "optimizer.offload=false" in large.succeeded().output
    assert "56.0 GiB are already in use" in large.output
    assert "Chosen for 24 GiB" in large.output
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(("command", "conversations"), [("sft", 1), ("dpo", 2), ("reward-model", 2)])
def test_a_supervised_run_chooses_for_its_longest_row(tmp_path, command, conversations):
    rows = [{"prompt": "1" * length, "chosen": "7", "rejected": "8"} for length in (5, 1100)]
    settings = f"data.train={write_lines(tmp_path / 'pairs.jsonl', rows)}", "data.eval=null", "train.steps=1"
    settings += "sft.batch_size=2", "preference.batch_size=2", f"output_dir={tmp_path / 'run'}"
    if command == "sft":
        settings += ("data.answer_key=chosen",)
    output = cli(command, runs.QUICKSTART, *settings, prepare=on_a_card_that_needs_every_saving).succeeded().output
    (micro_batch_tokens,) = re.findall(r"Built with True, (\d+)\.", output)
    assert 1100 < int(micro_batch_tokens) / conversations < 1120
