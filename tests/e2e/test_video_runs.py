"""`train`, replay, `report`, `eval`, `generate`, `sft` and `dpo` with videos, on `builtin:tiny_vision`."""

import base64
import io
import json
import re
import sys

import pytest
import torch
import transformers
from PIL import Image
from support import models, runs
from support.ranks import ROOT, cli, program, read_lines, write_lines
from support.servers import with_vllm
from support.videos import numbered, write_video
from transformers.video_utils import load_video

from megatron_rl.cli.verification.reference import Reference
from megatron_rl.run import tiny

QUICKSTART = ROOT / "configs" / "quickstart_vision.yaml"
SMALL = (
    *("train.steps=2", "rollout.prompts_per_step=3", "rollout.group_size=4", "rewards=support.rewards:noise"),
    *("data.eval=null", "data.max_video_tokens=18", "optimizer.warmup_steps=0"),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, and rows with a file, with an image beside a list of frames, and with only text."""
    folder = tmp_path_factory.mktemp("videos")
    tiny.write_tiny_vision_model(folder / "model", seed=0)
    write_video(folder / "a.mp4", 25, audio=2)
    for number in range(3):
        Image.fromarray(numbered(number, 16, 24)).save(folder / f"{number}.png")
    rows = [
        {"prompt": "<video>1", "videos": ["a.mp4"]},
        {"prompt": "<image>2<video>", "videos": [["0.png", "1.png", "2.png"]], "images": ["1.png"]},
        {"prompt": "3"},
    ]
    write_lines(folder / "rows.jsonl", [row | {"answer": "7"} for row in rows])
    return folder


def run(command, folder, out, *settings, **options):
    paths = f"model.path={folder / 'model'}", f"data.train={folder / 'rows.jsonl'}", f"output_dir={out}"
    return cli(command, QUICKSTART, *paths, *SMALL, *settings, **options)


def logprob_of(folder, prompt, reply):
    """transformers' log-probs of a reply about a.mp4, with its own decoder and processor."""
    model = folder / "model"
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    size = {"shortest_edge": 128, "longest_edge": 18 * 128}
    for_videos = transformers.Qwen3VLVideoProcessor.from_pretrained(model, size=size, cap_pixels_per_frame=False)
    processor = transformers.Qwen3VLProcessor(transformers.Qwen2VLImageProcessorPil(), tokenizer, for_videos)
    frames, metadata = load_video(str(folder / "a.mp4"), backend="pyav")
    text = f"<|user|><|vision_start|><|video_pad|><|vision_end|>{prompt}<|assistant|>{reply}<|end|>"
    inputs = processor(text=[text], videos=[frames], video_metadata=[metadata], return_tensors="pt")
    logits = Reference(model, torch.float32, torch.device("cpu")).model(**inputs, use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])[-len(reply) - 1 :, 0].detach()


@pytest.fixture(scope="module")
def trained(folder):
    run("train", folder, folder / "run", ranks=2).succeeded()
    return folder / "run"


def test_a_run_with_videos_agrees_with_its_engine_and_replays(tmp_path, folder, trained):
    assert all(step["logprob_gap"] < 1e-5 and step["grad_norm"] > 0 for step in runs.metrics(trained))
    assert {len(line.get("images", ())) for line in read_lines(trained / "rollouts" / "step_1.jsonl")} == {0, 3}
    assert (trained / "hf" / "video_preprocessor_config.json").exists()
    replay = "rollout.engine=replay", f"rollout.replay_path={trained / 'rollouts'}"
    run("train", folder, tmp_path, *replay, ranks=2).succeeded()
    torch.testing.assert_close(*(models.stored_tensors(own / "hf") for own in (tmp_path, trained)), atol=1e-6, rtol=0)


def test_the_report_shows_a_strip_of_frames(trained):
    cli("report", trained).succeeded()
    page = (trained / "report.html").read_text()
    sizes = {Image.open(io.BytesIO(base64.b64decode(data))).size for data in re.findall(r'png;base64,([^"]+)"', page)}
    assert "5 of its 5 frames" in page
    assert (5 * 24 + 4 * 2, 16) in sizes


def test_sft_reads_the_videos_of_generate_and_of_a_recording_alike(tmp_path, folder, trained):
    """The same samples give the same loss, whether their videos are the files or the recorded frames."""
    run("generate", folder, tmp_path / "logs", "--out", tmp_path / "sampled.jsonl", "--samples", 1).succeeded()
    sampled = {line["prompt"]: line for line in read_lines(tmp_path / "sampled.jsonl")}
    assert sampled["<video>1"]["messages"][0]["content"][0] == {"type": "video", "video": str(folder / "a.mp4")}

    lines = read_lines(trained / "rollouts" / "step_1.jsonl")
    recorded = next(line for line in lines if line["prompt"] == "1")
    reply = {"role": "assistant", "content": "45"}
    recorded |= {"conversation": [recorded["conversation"][0], reply], "response": "45", "truncated": False}
    generated = sampled["<video>1"] | {"messages": [sampled["<video>1"]["messages"][0], reply]}
    (tmp_path / "images").symlink_to(trained / "rollouts" / "images")
    wanted = -float(logprob_of(folder, "1", "45").mean())
    for name, line in {"recorded": recorded, "generated": generated}.items():
        data = f"data.train={write_lines(tmp_path / f'{name}.jsonl', [line])}", "sft.batch_size=1", "train.steps=1"
        run("sft", folder, tmp_path / name, *data).succeeded()
        assert runs.metrics(tmp_path / name)[0]["loss"] == pytest.approx(wanted, abs=1e-5)


def test_dpo_has_the_log_probs_of_transformers(tmp_path, folder):
    row = {"prompt": "<video>1", "videos": [str(folder / "a.mp4")], "chosen": "45", "rejected": "6"}
    data = f"data.train={write_lines(tmp_path / 'pairs.jsonl', [row])}", "train.steps=1"
    run("dpo", folder, tmp_path / "run", *data).succeeded()
    (step,) = runs.metrics(tmp_path / "run")
    assert step["chosen_logprob"] == pytest.approx(float(logprob_of(folder, "1", "45").sum()), abs=1e-4)


def test_eval_samples_videos_and_what_cannot_take_one_says_so(tmp_path, folder):
    run("eval", folder, tmp_path / "eval", f"data.eval={folder / 'rows.jsonl'}").succeeded()
    samples = read_lines(tmp_path / "eval" / "eval_samples.jsonl")
    assert sorted(len(line.get("images", ())) for line in samples) == [0, 3, 3]
    agent = "env.name=agent", f"env.options={json.dumps({'command': 'true'})}"
    run("train", folder, tmp_path / "agent", *agent).refused("rows.jsonl line 1", "video", "agent")
    run("train", folder, tmp_path / "blind", "model.path=builtin:tiny").refused("has a video", "no vision encoder")


@pytest.mark.slow
def test_vllm_follows_an_encoder_that_is_trained_on_videos(tmp_path, folder):
    run("train", folder, tmp_path, "rollout.engine=vllm", "optimizer.lr=2e-2", prepare=with_vllm).succeeded()
    assert all(step["logprob_gap"] < 0.03 for step in runs.metrics(tmp_path))


@pytest.mark.slow
def test_a_teachers_prompt_keeps_the_videos(folder, tmp_path):
    teacher = "teacher.path=self", "algorithm.teacher_coef=1", "train.steps=1"
    run("train", folder, tmp_path / "hint", *teacher, "teacher.prompt=support.hints:before_the_image").succeeded()
    run("train", folder, tmp_path / "same", *teacher, "teacher.prompt=support.hints:unchanged").succeeded()
    assert abs(runs.metrics(tmp_path / "hint")[0]["teacher_kl"]) > 1e-4
    assert runs.metrics(tmp_path / "same")[0]["teacher_kl"] == pytest.approx(0, abs=1e-5)


@pytest.mark.slow
def test_a_direction_is_learned_from_the_order_of_the_frames_alone(tmp_path):
    print(program(sys.executable, "tools/learn_motion.py", tmp_path).succeeded().output)
