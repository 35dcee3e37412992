"""`plan` as a command, and what `train` does with the same estimate."""

import os

from support import runs
from support.models import shared
from support.ranks import ROOT, cli

from megatron_rl.planning.planner import Planner


def test_plan_needs_only_the_config():
    command = "plan", ROOT / "configs" / "gsm8k_9b.yaml", f"model.path={shared('qwen35/Qwen3.5-9B')}"
    output = cli(*command, "--gpus", 8, "--gpu-memory", 80).succeeded().output
    assert all(words in output for words in ("The config fits", "NCCL", "Host memory for 8 rank(s)", "projected"))
    # 8.95 billion weights of the language model, each with two moments, in float32.
    assert "Disk: 100.1 GiB per checkpoint" in output
    two_cards = "--gpus", 2, "--gpu-memory", 60
    assert "optimizer.offload=true" in cli(*command, *two_cards).succeeded().output
    assert "These settings fit" in cli(*command, "optimizer.offload=false", *two_cards).succeeded().output
    cli(*command, *two_cards, "--host-memory", 64).refused("free host memory")
    cli(*command, "--gpus", 1, "--gpu-memory", 48).refused("No layout fits", "model.lora_rank=16")
    assert "The config fits" in cli("plan", ROOT / "configs" / "quickstart.yaml").succeeded().output


def test_plan_takes_sft_as_an_option():
    command = "plan", ROOT / "configs" / "retool_9b_sft.yaml", f"model.path={shared('qwen35/Qwen3.5-9B')}"
    output = cli(*command, "--sft", "--gpus", 8).succeeded().output
    assert all(words in output for words in ("The config fits", "sft.max_tokens=", "not measured"))
    assert not any(words in output for words in ("rollout", "engine", "sampling"))


def on_a_card_that_the_run_fills():
    """Make the planner's GPU just as large as the run needs at the least, divided by $FILLED."""
    fitting = Planner.fitting

    def on_the_smaller_card(planner, config, layout):
        object.__setattr__(planner, "memory", 1)
        needed = planner.estimate(config, layout).peak
        object.__setattr__(planner, "memory", needed / float(os.environ["FILLED"]))
        return fitting(planner, config, layout)

    Planner.fitting = on_the_smaller_card


def test_train_warns_of_a_nearly_full_card_and_refuses_an_overfull_one(tmp_path):
    options = {"prepare": on_a_card_that_the_run_fills}
    warned = runs.quickstart(tmp_path / "full", "train.steps=1", env={"FILLED": "0.98"}, **options).succeeded()
    assert "out of memory" in warned.output
    runs.quickstart(tmp_path / "overfull", env={"FILLED": "1.02"}, **options).refused("does not fit")
