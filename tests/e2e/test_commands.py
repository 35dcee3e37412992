"""The commands as users run them, and their mistakes."""

import fcntl
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest
import torch
import yaml
from safetensors.torch import save_file
from support import models, runs
from support.ranks import cli, free_port, program, read_lines, write_lines

METRICS = "step reward_mean loss grad_norm entropy logprob_gap truncated_frac tokens tokens_computed"
METRICS += " time_rollout time_train time_sync mfu"


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_the_quickstart_learns(tmp_path, seed):
    program(
        "megatron-rl", "train", runs.QUICKSTART, f"output_dir={tmp_path}", f"seed={seed}", env={"HF_HUB_OFFLINE": "1"}
    ).succeeded()
    steps = runs.metrics(tmp_path)
    first, last = (fmean(step["reward_mean"] for step in part) for part in (steps[:5], steps[-5:]))
    print(f"seed {seed}: {first:.3f} -> {last:.3f}")
    assert last - first > 0.4
    assert all(step[name] is not None for step in steps for name in METRICS.split())
    assert "megatron-core" in yaml.safe_load((tmp_path / "config.yaml").read_text())["versions"]

    settings = f"model.path={tmp_path / 'hf'}", f"output_dir={tmp_path / 'eval'}"
    scores = json.loads(cli("eval", runs.QUICKSTART, *settings).succeeded().output.splitlines()[-1])
    assert scores["accuracy"] == read_lines(tmp_path / "eval.jsonl")[-1]["accuracy"]
    assert scores["accuracy_low"] < scores["accuracy"] <= scores["accuracy_high"]


def test_eval_reports_what_its_samples_show(tmp_path):
    settings = "eval.samples=40", "eval.temperature=1", "eval.max_prompts=7", "rollout.max_new_tokens=1"
    output = cli("eval", runs.QUICKSTART, f"output_dir={tmp_path}", *settings, ranks=2).succeeded().output
    scores, groups = json.loads(output.splitlines()[-1]), {}
    for row in read_lines(tmp_path / "eval_samples.jsonl"):
        groups.setdefault(row["prompt"], []).append(row["response"] == row["prompt"][-1])
    assert [len(group) for group in groups.values()] == [40] * 7
    assert scores["mean@40"] == pytest.approx(fmean(map(fmean, groups.values())))
    assert scores["pass@40"] == pytest.approx(fmean(map(any, groups.values())))
    assert 0 < scores["mean@40"] < scores["pass@40"]


@pytest.mark.slow
def test_eval_samples_with_its_own_top_p(tmp_path):
    """So narrow a nucleus holds only the likeliest token."""
    responses = {}
    for name, temperature, top_p in (("greedy", 0, 1), ("narrow", 1, 0.001), ("free", 1, 1)):
        settings = f"eval.temperature={temperature}", f"eval.top_p={top_p}", "eval.max_prompts=8"
        cli("eval", runs.QUICKSTART, f"output_dir={tmp_path / name}", *settings).succeeded()
        responses[name] = [row["token_ids"] for row in read_lines(tmp_path / name / "eval_samples.jsonl")]
    assert responses["narrow"] == responses["greedy"] != responses["free"]


def test_a_broken_causal_conv1d_stops_nothing(tmp_path):
    (tmp_path / "causal_conv1d.py").write_text("raise OSError('libcudart.so.11: cannot open shared object file')")
    finished = program("megatron-rl", "verify", "builtin:tiny", env={"PYTHONPATH": str(tmp_path)})
    assert "agree with transformers" in finished.succeeded().output


def test_only_a_kl_loss_loads_a_reference_model(tmp_path, model_folder):
    config = runs.replay_config(tmp_path, shutil.copytree(model_folder("text"), tmp_path / "model"))
    cli("train", config, "train.steps=1").succeeded()
    shutil.rmtree(tmp_path / "model")
    cli("train", config, "algorithm.kl_coef=0.1").refused(tmp_path / "model", "does not exist")
    cli("train", config).succeeded()


def test_a_resumed_run_samples_what_an_unbroken_one_does_and_its_rollouts_replay(tmp_path):
    runs.quickstart(tmp_path / "whole", "train.steps=3").succeeded()
    for steps in (1, 3):
        runs.quickstart(tmp_path / "parts", f"train.steps={steps}").succeeded()
    replay = "rollout.engine=replay", f"rollout.replay_path={tmp_path / 'whole' / 'rollouts'}", "train.steps=null"
    runs.quickstart(tmp_path / "replayed", *replay).succeeded()
    for other in ("parts", "replayed"):
        torch.testing.assert_close(
            *(models.stored_tensors(tmp_path / name / "hf") for name in (other, "whole")), atol=1e-6, rtol=0
        )


def test_epochs_with_prompts_that_do_not_divide_over_ranks(tmp_path):
    data = write_lines(tmp_path / "train.jsonl", [{"question": str(n), "answer": n % 10} for n in range(10, 16)])
    settings = f"data.train={data}", "train.steps=null", "train.epochs=2", "rewards=support.rewards:constant"
    assert "no advantage" in runs.quickstart(tmp_path / "run", *settings, ranks=2).succeeded().output
    prompts = [row["prompt"] for path in tmp_path.glob("run/rollouts/*") for row in read_lines(path)]
    assert sorted(prompts) == [str(n) for n in range(10, 16) for _ in range(8)]


@pytest.mark.slow
def test_launch_scripts(tmp_path, model_folder):
    config = runs.replay_config(tmp_path, model_folder("text"))
    program("launch/one_node.sh", config, "parallel.tp=2", "train.steps=1", env={"RANKS": "2"}).succeeded()
    cluster = {
        "NODES": "2",
        "RANKS": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with ThreadPoolExecutor() as pool:
        for node in pool.map(
            lambda n: program("launch/multi_node.sh", config, "parallel.pp=2", env=cluster | {"NODE_RANK": n}), "01"
        ):
            node.succeeded()
    assert [step["step"] for step in runs.metrics(tmp_path / "run")] == [1, 2]


@pytest.mark.slow
def test_a_mistake_on_one_rank_ends_all_under_torchrun(tmp_path):
    settings = (
        f"output_dir={tmp_path}",
        "rewards=support.rewards:raises",
        "rollout.prompts_per_step=1",
        "data.eval=null",
    )
    finished = program("launch/one_node.sh", runs.QUICKSTART, *settings, env={"RANKS": "2"}, timeout=200)
    assert finished.status != 0
    assert finished.output.count("no denominator") == 1
    assert "exitcode  : 2" in finished.output


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("rollout.group_sise=4", ["rollout.group_sise", "rollout.group_size"]),
        ("parallel.tp=3", ["parallel.tp=3", "4 attention heads", "nearest valid layout"]),
        ("parallel.pp=2", ["torchrun --nproc-per-node 2"]),
        ("model.path=/no/such/model", ["/no/such/model"]),
        ("data.max_prompt_tokens=4", ["builtin:last_digit row", "5 tokens", "data.max_prompt_tokens"]),
        ("rewards=support.rewards:raises", ["raises", "no denominator", "builtin:last_digit row"]),
        ("rewards=support.rewards:not_a_number", ["not_a_number", "nan"]),
    ],
)
def test_a_bad_setting_is_explained(tmp_path, setting, words):
    runs.quickstart(tmp_path, setting).refused(*words)


def test_a_row_without_a_prompt_is_named(tmp_path):
    data = write_lines(tmp_path / "train.jsonl", [{"prompt": "1", "answer": "1"}, {"answer": "2"}])
    runs.quickstart(tmp_path / "run", f"data.train={data}", ranks=2).refused("train.jsonl line 2", "no prompt")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"token_ids": [1, 2, 131]}, "vocabulary"),
        ({"loss_mask": [1, 1, 1]}, "first token"),
        ({"loss_mask": [0, 1]}, "loss_mask"),
        ({"reward": "high"}, "reward"),
        ({"logprobs": [0, None, 0]}, "logprobs"),
        ({"step": 1}, "step"),
    ],
)
def test_a_bad_replay_line_is_named(tmp_path, model_folder, change, words):
    row = {"group": "a", "token_ids": [1, 2, 3], "loss_mask": [0, 1, 1], "reward": 1}
    cli("train", runs.replay_config(tmp_path, model_folder("text"), [row, row | change])).refused("line 2", words)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def add_tensor(folder):
    save_file({"mtp.fc.weight": torch.ones(1), "value_head.weight": torch.ones(1)}, folder / "model-3-of-3.safetensors")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "model-2-of-3.safetensors").unlink(), "model-2-of-3.safetensors is missing"),
        (lambda folder: (folder / "model-1-of-3.safetensors").write_text("version https"), "damaged or incomplete"),
        (lambda folder: edit_config(folder, tie_word_embeddings=False), "lm_head.weight"),
        (lambda folder: edit_config(folder, model_type="gpt2"), "not supported"),
        (add_tensor, "value_head.weight"),
    ],
)
def test_a_bad_model_is_explained(tmp_path, model_folder, damage, words):
    damage(folder := shutil.copytree(model_folder("released"), tmp_path / "model"))
    cli("train", runs.replay_config(tmp_path, folder)).refused(words)


def test_two_jobs_cannot_share_a_folder(tmp_path):
    with (tmp_path / ".lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        runs.quickstart(tmp_path).refused("Another job")


def test_verify_passes_in_both_types(model_folder):
    for dtype in ("float32", "bfloat16"):
        finished = cli("verify", model_folder("released"), "parallel.tp=2", f"model.dtype={dtype}", ranks=2)
        assert "agree with transformers" in finished.succeeded().output


def rotate_backwards():
    from model_bridges.kernels import plain

    rotate = plain.rotate
    plain.rotate = lambda x, cos, sin: rotate(x, cos, -sin)


def test_verify_names_the_first_layer_that_differs(model_folder):
    finished = cli("verify", model_folder("tied"), "parallel.tp=2", "parallel.pp=2", ranks=4, prepare=rotate_backwards)
    finished.refused("FAIL", "layer 1 (attention)", status=1)


@pytest.mark.slow
def test_real_weights_pass_verify():
    finished = cli("verify", "HuggingFaceTB/SmolLM2-135M-Instruct", "parallel.tp=3", "parallel.pp=2", ranks=6)
    print(finished.succeeded().output)


def test_help_loads_no_heavy_library():
    code = "import sys, megatron_rl.cli.commands, megatron_rl.config.loading; sys.exit('torch' in sys.modules)"
    program(sys.executable, "-c", code).succeeded()
    assert all(name in cli("--help").succeeded().output for name in ("train", "eval", "import", "export", "verify"))
