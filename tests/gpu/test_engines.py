"""Whole runs with the vLLM that `make install` gives, at its default settings and four layers of the real shapes."""

import json
import os
import re
import shutil

import pytest
import torch
from support import runs, videos
from support.gpu import ONE_CARD, ONLY_ON_GPU, SMALL, attention_only_model, random_model, with_tiny_tokenizer
from support.ranks import ROOT, cli, read_lines, write_lines

from megatron_rl.cli.verification.reference import Reference
from megatron_rl.records import Trajectory
from megatron_rl.run import tiny

pytestmark = ONLY_ON_GPU
LEARNING = "model.dtype=bfloat16", "rollout.engine=vllm", "rollout.max_new_tokens=64", "train.steps=3"
LEARNING += "rewards=support.rewards:noise", "optimizer.lr=1e-4"


@pytest.fixture
def model(tmp_path):
    return with_tiny_tokenizer(random_model(tmp_path / "model", **SMALL))


def train(run, model, *settings, gap=0.05, **options):
    output = runs.quickstart(run, f"model.path={model}", *LEARNING, *settings, **options).succeeded().output
    print(output, *runs.metrics(run), sep="\n")
    assert "Engine: vLLM" in output
    assert "go to another engine" not in output
    assert "CUDA tensors" not in output
    engine_logs = "".join(log.read_text() for log in (run / "logs").glob("engine_*"))
    assert not re.search(r"(?i)deprecat.*|FutureWarning.*", output + engine_logs)
    assert all(step["logprob_gap"] < gap and step["grad_norm"] > 0 for step in runs.metrics(run))
    return output


@pytest.mark.parametrize("nvcc", [True, False], ids=["with_nvcc", "without_nvcc"])
def test_top_p_and_top_k_sample_from_the_nucleus(tmp_path, model, nvcc):
    folders = os.environ["PATH"].split(os.pathsep)
    bare = {"PATH": os.pathsep.join(f for f in folders if not shutil.which("nvcc", path=f)), "CUDA_HOME": "/none"}
    if nvcc and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    settings = "rollout.top_k=50", "rollout.top_p=0.5", "rollout.sampling_mask=false"  # So vLLM's sampler is used.
    train(tmp_path / "run", model, *settings, env={} if nvcc else bare)
    reference, ranks = Reference(model, torch.float32, torch.device("cuda")), []
    for row in read_lines(tmp_path / "run" / "rollouts" / "step_1.jsonl"):
        ids, sampled = torch.tensor(row["token_ids"]), torch.tensor(row["loss_mask"][1:]).bool()
        logits = reference.logits(Trajectory(ids.numpy(), sampled.numpy()))[:-1].detach().cpu()
        top = logits.topk(50).values
        nucleus = (top.softmax(-1).cumsum(-1) < 0.5).sum(-1) + 1
        ranks.append(((logits > logits.gather(1, ids[1:, None])).sum(1) / nucleus)[sampled])
    # Rounding moves a token by a few places. With either filter missing, half would lie far outside.
    assert (torch.cat(ranks) < 1.25).float().mean() > 0.98
    assert 0.3 < torch.cat(ranks).mean() < 0.55


def test_masks_score_centering_and_self_distillation_train_together(tmp_path, model):
    settings = "rollout.top_p=0.95", "algorithm.correction=score_centering", "algorithm.teacher_coef=0.1"
    output = train(
        tmp_path / "run", model, *settings, "teacher.path=self", "teacher.prompt=examples/hints.py:with_answer"
    )
    assert "vLLM runs with multi-step decoding, the fused sampler" in output
    assert all(step["teacher_kl"] != 0 for step in runs.metrics(tmp_path / "run"))
    for row in read_lines(tmp_path / "run" / "rollouts" / "step_1.jsonl"):
        assert len(row["mask_sizes"]) == len(row["top_ids"]) == sum(row["loss_mask"]) and max(row["mask_sizes"]) <= 256


def test_experts_replay_their_routes_with_an_engine_that_sleeps(tmp_path):
    model = with_tiny_tokenizer(random_model(tmp_path / "model", "35B-A3B, four layers", num_experts=16))
    assert "asleep" in train(tmp_path / "run", model, "train.replay_routes=true", "rollout.sleep=true")


@pytest.mark.parametrize("engine", ["bf16", "fp8"])
def test_an_fp8_trainer_stays_near_its_engine(tmp_path, model, engine):
    """One side in FP8 is within 0.25 of float32, and two sides' errors add in squares."""
    settings = ["rollout.quantization=fp8"] * (engine == "fp8") + ["model.fp8=true", "rollout.max_logprob_gap=1"]
    output = train(tmp_path / "run", model, *settings, gap=0.35 if engine == "fp8" else 0.25)
    assert "our linear layers in FP8" in output


def vision_model(folder):
    """The 2B's whole encoder before four of its layers, with the tokenizer of `builtin:tiny_vision`."""
    return with_vision_tokenizer(random_model(folder, real_encoder=True, **SMALL))


def with_vision_tokenizer(model):
    with_tiny_tokenizer(model, "builtin:tiny_vision")
    config = json.loads((model / "config.json").read_text())
    roles = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    config |= {role: len(tiny.TOKENS) + index for index, role in enumerate(roles)}
    (model / "config.json").write_text(json.dumps(config))
    return model


def test_videos_reach_the_engine_with_the_gap_of_images(tmp_path):
    """Each clip has six pairs of 220 tokens, which vLLM prefills in chunks and shares within a group."""
    rows = []
    for index in range(4):
        frames = [videos.numbered(60 * index + number, 640, 360) for number in range(60)]
        rows.append({"prompt": "<video>?", "videos": [str(videos.write_video(tmp_path / f"{index}.mp4", frames))]})
    data = write_lines(tmp_path / "rows.jsonl", [row | {"answer": "1"} for row in rows])
    settings = f"data.train={data}", "data.eval=null", "model.train_vision=true", "rollout.prompts_per_step=4"
    train(tmp_path / "run", vision_model(tmp_path / "model"), *settings, "data.max_prompt_tokens=2048")
    assert all(len(row["images"]) == 6 for row in read_lines(tmp_path / "run" / "rollouts" / "step_3.jsonl"))


def test_images_reach_the_engine_and_its_encoder_is_synced(tmp_path):
    model = vision_model(tmp_path / "model")
    settings = f"model.path={model}", f"output_dir={tmp_path / 'run'}", *LEARNING, "rollout.prompts_per_step=4"
    settings += "eval.max_prompts=8", "optimizer.warmup_steps=0"
    print(cli("train", ROOT / "configs" / "quickstart_vision.yaml", *settings).succeeded().output)
    print(*runs.metrics(tmp_path / "run"), sep="\n")
    assert all(row["images"] for row in read_lines(tmp_path / "run" / "rollouts" / "step_3.jsonl"))
    assert all(step["logprob_gap"] < 0.05 for step in runs.metrics(tmp_path / "run"))


def on_a_nearly_full_gpu():
    torch.cuda.set_per_process_memory_fraction(6.5 * 2**30 / torch.cuda.mem_get_info()[1])


def test_lora_on_a_gpu_so_full_that_the_engine_starts_first(tmp_path, model):
    settings = "model.lora_rank=16", "algorithm.kl_coef=0.04", "optimizer.lr=1e-3", "rollout.sleep=true"
    output = train(tmp_path / "run", model, *settings, prepare=on_a_nearly_full_gpu)
    assert output.index("Waiting for the engine took") < output.index("Loading the weights")
    assert runs.metrics(tmp_path / "run")[-1]["kl"] > 0


@pytest.mark.parametrize("layout", ["tp", "pp"])
def test_an_engine_of_two_workers_sleeps_and_reads_each_ranks_buffer(tmp_path, model, layout):
    """Under PP, half of each worker's slices come from the other rank, over NCCL."""
    settings = f"rollout.vllm={json.dumps(ONE_CARD)}", "rollout.max_new_tokens=16"
    settings += f"parallel.{layout}=2", "rollout.tp=2", "rollout.sleep=true"
    output = train(tmp_path / "run", model, *settings, ranks=2)
    assert re.search(r"vLLM \(TP 2, .* asleep", output)
    assert "FlashInfer Allreduce" not in (tmp_path / "run" / "logs" / "engine_0_0.log").read_text()
    assert runs.metrics(tmp_path / "run")[-1]["sync_bytes"] < 0.55 * (model / "model.safetensors").stat().st_size


def test_unfinished_responses_survive_the_sleep_of_an_asynchronous_engine(tmp_path, model):
    settings = "rollout.max_staleness=1", "rollout.sleep=true", "train.steps=4"
    assert "asleep" in train(tmp_path / "run", model, *settings)
    assert max(step["staleness_max"] for step in runs.metrics(tmp_path / "run")) == 1


def test_a_second_start_finds_the_compiled_model_even_with_expandable_segments(tmp_path, monkeypatch):
    """Two engines fill the cache at once. The second run has another folder, as a resumed one does."""
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    model = with_tiny_tokenizer(attention_only_model(tmp_path / "model"))
    variables = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    settings = "rollout.engines_per_gpu=2", "rollout.sleep=true"
    train(tmp_path / "first", model, *settings, env=variables)
    compiled = set((tmp_path / "cache").rglob("model"))
    train(tmp_path / "second", shutil.copytree(model, tmp_path / "copy"), *settings, env=variables)
    assert set((tmp_path / "cache").rglob("model")) == compiled
    for log in (tmp_path / "second" / "logs").iterdir():
        assert "Directly load AOT compilation" in log.read_text()
