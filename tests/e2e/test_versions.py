"""A run on versions that have never run on a GPU."""

from support import runs
from support.ranks import cli

from model_bridges.runtime import releases


def on_the_newest_torch():
    releases.installed = {"torch": "2.14", "vllm": "0.99"}.get


def test_a_run_says_once_that_its_versions_have_never_run_on_a_gpu(tmp_path, model_folder):
    """It samples nothing, so vLLM is none of its business."""
    path = runs.replay_config(tmp_path, model_folder("text"))
    output = cli("train", path, ranks=2, prepare=on_the_newest_torch).succeeded().output
    assert output.count("never run on a GPU") == output.count("with torch 2.14 (tested on a CPU only). ") == 1
