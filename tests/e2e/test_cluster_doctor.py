"""`doctor CONFIG`, on several ranks."""

import os

import pytest
from support import runs
from support.models import shared
from support.ranks import ROOT, cli
from support.servers import with_vllm

from megatron_rl.cli.doctor import cluster

NAMES = [f"rank {rank}" for rank in range(4)]


def as_two_nodes():
    os.environ.update(LOCAL_WORLD_SIZE="2", LOCAL_RANK=str(int(os.environ["RANK"]) % 2))


def test_it_times_the_links_and_trains_a_miniature_of_a_released_model(tmp_path):
    settings = f"output_dir={tmp_path}", f"model.path={shared('qwen35/Qwen3.5-35B-A3B')}", "model.dtype=float32"
    settings += "parallel={tp: 2, pp: 2, ep: 2}", "rollout.tp=1", "train.replay_routes=false"
    recipe = ROOT / "configs" / "gsm8k_35b_a3b.yaml"
    output = cli("doctor", recipe, *settings, ranks=4, prepare=as_two_nodes).succeeded().output
    expected = "within a node", "between nodes", "GB/s", "TFLOP/s", "parallel.ep=2", "step 2/2", "passed its check"
    assert all(words in output for words in expected), output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "engine"),
    [
        ("llama", "transformers"),
        pytest.param("moe", "vllm rollout.tp=2", marks=pytest.mark.slow),
        pytest.param("qwen3_moe_mixed", "transformers", marks=pytest.mark.slow),
        pytest.param("next", "transformers", marks=pytest.mark.slow),
    ],
)
def test_it_takes_other_families_and_engines(tmp_path, model_folder, model, engine):
    settings = f"output_dir={tmp_path}", f"model.path={model_folder(model)}", *f"rollout.engine={engine}".split()
    assert "step 2/2" in cli("doctor", runs.QUICKSTART, *settings, ranks=2, prepare=with_vllm).succeeded().output


def on_another_disk_with_another_torch():
    os.environ.update(LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")
    os.chdir(os.environ[f"DISK_{os.environ['RANK']}"])
    cluster.SHARED_FOLDER_SECONDS = 1
    versions = cluster._versions()
    cluster._versions = lambda: versions | {"torch": f"2.{os.environ['RANK']}"}


def test_nodes_that_differ_are_named(tmp_path_factory):
    disks = {f"DISK_{rank}": str(tmp_path_factory.mktemp("disk")) for rank in range(2)}
    finished = cli("doctor", runs.QUICKSTART, ranks=2, env=disks, prepare=on_another_disk_with_another_torch)
    finished.refused(
        "torch is 2.0 for rank 0", "2.1 for rank 1", "does not see what rank 1", "Fix versions, shared folder", status=1
    )


def test_the_slow_and_the_limited_are_named():
    assert cluster.judge_speeds([700, 690, 710, 695], NAMES, unit="TFLOP/s", slow_fraction=0.85).status == "working"
    finding = cluster.judge_speeds([700, 690, 400, 695], NAMES, unit="TFLOP/s", slow_fraction=0.85)
    assert finding.status == "slow"
    assert "692 TFLOP/s" in finding.detail
    assert finding.detail.endswith(": 400 (rank 2).")
    assert cluster.judge_limits([1024] * 4, NAMES).status == "working"
    assert cluster.judge_limits([1024] * 128, NAMES * 32).status == "broken"
    logs = [f"node:1:1 [0] NCCL INFO Using network {name}\n" for name in ("IB", "IB", "Socket", "IB")]
    assert "TCP sockets for rank 2" in cluster.judge_networks(logs, NAMES).detail
    assert cluster.judge_networks(logs[:2], NAMES[:2]).detail == "IB"


def test_submit_runs_it():
    assert (
        "COMMAND=doctor\n" in cli("submit", runs.QUICKSTART, "--nodes", 2, "--doctor", "--dry-run").succeeded().output
    )
