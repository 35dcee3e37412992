"""Whole runs with speculative decoding beside each other feature of the engines, on four layers of the real shapes."""

import json

from benchmarks.models import write_config
from support import runs
from support.gpu import ONE_CARD, ONLY_ON_GPU, SMALL, with_tiny_tokenizer
from support.ranks import ROOT, cli, read_lines
from support.servers import serving

from model_bridges.hf.random_weights import RandomTensors

from .test_decoding import ACCEPTING
from .test_engines import LEARNING, train, with_vision_tokenizer

pytestmark = ONLY_ON_GPU
DRAFTS = "up to 3 MTP draft tokens"


def model_with_mtp(folder, size="2B", **changes):
    write_config(folder, size, **changes)
    RandomTensors(folder, mtp=True, encoder=True).write()
    return with_tiny_tokenizer(folder)


def accepts_drafts(run):
    return max(step["draft_tokens_per_pass"] for step in runs.metrics(run)) > 1.3


def test_experts_replay_the_routes_of_accepted_drafts(tmp_path):
    model = model_with_mtp(tmp_path / "model", "35B-A3B, four layers", num_experts=16)
    settings = *ACCEPTING.split(), "train.replay_routes=true", "rollout.sleep=true"
    assert "asleep" in train(tmp_path / "run", model, *settings)
    assert accepts_drafts(tmp_path / "run")


def test_an_fp8_engine_drafts(tmp_path):
    model = model_with_mtp(tmp_path / "model", **SMALL)
    train(
        tmp_path / "run", model, *ACCEPTING.split(), "rollout.quantization=fp8", "rollout.max_logprob_gap=1", gap=0.25
    )
    assert accepts_drafts(tmp_path / "run")


def test_an_engine_of_two_workers_drafts(tmp_path):
    model = model_with_mtp(tmp_path / "model", **SMALL)
    settings = f"rollout.vllm={json.dumps(ONE_CARD)}", *ACCEPTING.split(), "rollout.max_new_tokens=16"
    train(tmp_path / "run", model, *settings, "parallel.tp=2", "rollout.tp=2", ranks=2)
    assert accepts_drafts(tmp_path / "run")


def test_prompts_with_images_get_drafts(tmp_path):
    model = with_vision_tokenizer(model_with_mtp(tmp_path / "model", real_encoder=True, **SMALL))
    settings = f"model.path={model}", f"output_dir={tmp_path / 'run'}", *LEARNING, *ACCEPTING.split()
    settings += "rollout.prompts_per_step=4", "eval.max_prompts=8", "optimizer.warmup_steps=0"
    print(cli("train", ROOT / "configs" / "quickstart_vision.yaml", *settings).succeeded().output)
    print(*runs.metrics(tmp_path / "run"), sep="\n")
    assert all(row["images"] for row in read_lines(tmp_path / "run" / "rollouts" / "step_3.jsonl"))
    assert all(step["logprob_gap"] < 0.05 for step in runs.metrics(tmp_path / "run"))
    assert accepts_drafts(tmp_path / "run")


def test_lora_with_one_copy_of_the_weights_drafts_by_default_and_so_does_eval(tmp_path):
    model = model_with_mtp(tmp_path / "model", **SMALL)
    settings = "model.lora_rank=16", "optimizer.lr=1e-3", "train.offload_weights=true"
    assert DRAFTS in train(tmp_path / "run", model, *settings)
    settings = f"model.path={model}", f"model.adapter={tmp_path / 'run'}", f"output_dir={tmp_path / 'eval'}"
    assert DRAFTS in cli("eval", runs.QUICKSTART, *LEARNING, *settings).succeeded().output


def test_a_server_and_its_trainer_both_draft_by_default(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    run = tmp_path / "run"
    settings = f"model.path={model_with_mtp(tmp_path / 'model', **SMALL)}", *LEARNING, "rollout.engine=remote"
    with serving(run, *settings, count=1):
        print(runs.quickstart(run, *settings).succeeded().output, *runs.metrics(run), sep="\n")
    assert all(step["logprob_gap"] < 0.05 and step["grad_norm"] > 0 for step in runs.metrics(run))
    assert "draft_acceptance_rate" in runs.metrics(run)[0]
