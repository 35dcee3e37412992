"""`plan` as a command."""

from support.models import shared
from support.ranks import ROOT, cli


def test_plan_needs_only_the_config():
    command = "plan", ROOT / "configs" / "gsm8k_9b.yaml", f"model.path={shared('qwen35/Qwen3.5-9B')}"
    output = cli(*command, "--gpus", 8, "--gpu-memory", 80).succeeded().output
    assert all(words in output for words in ("The config fits", "NCCL", "Host memory for 8 rank(s)", "projected"))
    # 8.95 billion weights of the language model, each with two moments, in float32.
    assert "Disk: 100.1 GiB a checkpoint" in output
    assert "These settings fit" in cli(*command, "--gpus", 2, "--gpu-memory", 60).succeeded().output
    cli(*command, "--gpus", 1, "--gpu-memory", 48).refused("No layout fits", "model.lora_rank=16")
    assert "The config fits" in cli("plan", ROOT / "configs" / "quickstart.yaml").succeeded().output
