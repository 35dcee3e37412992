"""A first run learns with the default settings, or stops and says why."""

import json
import shutil

import pytest
import torch
import transformers
import yaml
from support import runs
from support.agents import write_tokenizer
from support.ranks import ROOT, cli, read_lines, write_lines

from megatron_rl.rollout.answer_format import BOXED_PROMPT
from megatron_rl.run import tiny

REWARDS = """
async def wrong(response):
    return 0


async def right(response):
    return 1


async def judge_is_down(response):
    return {"score": None, "error": "status 402"}


async def lost_in_the_second_evaluation(response, prompt, step, is_eval):
    if not is_eval:
        return len(set(response)) / 10
    if step == 2:
        return 1 if prompt == "100" else None
    return int(step == 1 and prompt == "100")
"""


def write_reasoner(folder, thoughts):
    """Write a Qwen3 with the 4B's template that reasons, closes its reasoning, and boxes 1 or 2 with equal chances.

    Its layers add nothing, so each token's successor follows from the embedding and the head alone. After each
    thought it goes on thinking with the chance `1 - 1 / thoughts`.
    """
    write_tokenizer(folder, "4B")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["Hmm", r"\boxed{1}", r"\boxed{2}"])
    tokenizer.save_pretrained(folder)
    (newline,) = tokenizer.encode("\n")
    thought, close, one, two, end = tokenizer.convert_tokens_to_ids(
        ["Hmm", "</think>", r"\boxed{1}", r"\boxed{2}", "<|im_end|>"]
    )
    successors = {
        newline: {thought: 1},
        thought: {thought: 1 - 1 / thoughts, close: 1 / thoughts},
        close: {one: 0.5, two: 0.5},
        one: {end: 1},
        two: {end: 1},
    }
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer), num_hidden_layers=1, head_dim=16, eos_token_id=end, **sizes
    )
    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(config).requires_grad_(False)
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.zero_()[:, -1] = 1
    model.lm_head.weight.fill_(-8)
    for feature, (token, chances) in enumerate(successors.items()):
        model.model.embed_tokens.weight[token] = torch.eye(16)[feature]
        for successor, chance in chances.items():
            # The last norm scales a one-hot vector of 16 by 4.
            model.lm_head.weight[successor, feature] = torch.tensor(float(chance)).log() / 4
    model.save_pretrained(folder)
    return folder


def three_keys(tmp_path, thoughts):
    """Write the README's config."""
    model = write_reasoner(tmp_path / "model", thoughts)
    data = write_lines(tmp_path / "problems.jsonl", [{"question": f"{n} / {n}?", "answer": "1"} for n in range(1, 65)])
    config = {"model": {"path": str(model)}, "data": {"train": str(data)}, "output_dir": str(tmp_path / "run")}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(config))
    return tmp_path / "mine.yaml"


def test_the_readmes_three_keys_get_a_gradient_from_a_model_that_reasons(tmp_path):
    config = three_keys(tmp_path, thoughts=500)
    output = cli("train", config, "train.steps=1", "rollout.prompts_per_step=2").succeeded().output

    (step,) = runs.metrics(tmp_path / "run")
    assert step["grad_norm"] > 0 and step["truncated_frac"] == 0
    rewarded = [line for line in read_lines(tmp_path / "run/rollouts/step_1.jsonl") if line["reward"] == 1]
    assert max(sum(line["loss_mask"]) for line in rewarded) > 1024
    assert rewarded[0]["conversation"][0] == {"role": "system", "content": BOXED_PROMPT}
    assert "rollout.max_new_tokens is not set, so it is 16384: thinking is on" in output
    assert BOXED_PROMPT in output and output.count("data.holdout") == 1
    recorded = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert recorded["rollout"]["max_new_tokens"] == 16384 and recorded["data"]["system_prompt"] == BOXED_PROMPT


@pytest.mark.slow
def test_the_readmes_three_keys_get_a_gradient_at_the_default_batch_size(tmp_path):
    cli("train", three_keys(tmp_path, thoughts=500), "train.steps=2").succeeded()
    assert all(step["grad_norm"] > 0 and 0.3 < step["reward_mean"] < 0.7 for step in runs.metrics(tmp_path / "run"))


@pytest.fixture
def train(tmp_path):
    """Run the quickstart without its entropy bonus, with one of `REWARDS`."""
    (tmp_path / "rewards.py").write_text(REWARDS)

    def train(reward, *settings, **options):
        own = f"rewards=[{tmp_path}/rewards.py:{reward}]", "algorithm.entropy_coef=0", "train.steps=55"
        return runs.quickstart(tmp_path / "run", *own, "rollout.max_new_tokens=2", *settings, **options)

    return train


@pytest.mark.parametrize(
    ("reward", "cause", "ranks"), [("wrong", "No group had an advantage", 2), ("judge_is_down", "status 402", 1)]
)
def test_ten_idle_steps_save_and_stop_the_run(tmp_path, train, reward, cause, ranks):
    train(reward, ranks=ranks).refused("The last 10 steps taught the model nothing", cause, "Step 10 is saved")
    assert len(runs.metrics(tmp_path / "run")) == 10
    assert not (tmp_path / "run/hf").exists()


def test_a_run_whose_answers_are_all_right_has_finished(tmp_path, train):
    output = train("right", "data.holdout=5", "rollout.max_staleness=1").succeeded().output
    assert "was right, so the run has finished" in output and "Trained to step 10" in output
    assert "Traceback" not in output
    assert [(line["step"], line["prompts"]) for line in read_lines(tmp_path / "run/eval.jsonl")] == [(0, 5), (10, 5)]
    assert (tmp_path / "run/hf/config.json").exists()


def test_an_evaluation_that_lost_its_scores_is_not_the_best(tmp_path, train):
    held_out = write_lines(tmp_path / "eval.jsonl", [{"prompt": str(number)} for number in range(100, 120)])
    settings = f"data.eval={held_out}", "eval.every=1", "train.steps=3", "checkpoint.keep_best=accuracy"
    output = train("lost_in_the_second_evaluation", *settings, "checkpoint.keep=1").succeeded().output
    assert [line["accuracy"] for line in read_lines(tmp_path / "run/eval.jsonl")] == [0, 0.05, 0.05, 0]
    assert "Step 1 has the best accuracy" in output
    assert "rows of builtin:last_digit are left out of training" in output


@pytest.mark.parametrize("command", ["train", "sft"])
def test_diverged_weights_are_named_as_the_cause(tmp_path, command):
    settings = "optimizer.lr=1e30", "train.steps=3", "rollout.prompts_per_step=3", "data.eval=null"
    result = cli(command, runs.QUICKSTART, f"output_dir={tmp_path}", *settings)
    result.refused("diverged", "Lower optimizer.lr", status=1)
    assert not (tmp_path / "hf").exists()


def test_sft_stops_when_no_gradient_is_finite(tmp_path):
    result = cli("sft", runs.QUICKSTART, f"output_dir={tmp_path}", "data.eval=null", prepare=spoil_gradient_norms)
    result.refused("The last 11 gradients were not finite", "Step 10 is saved", status=1)


def spoil_gradient_norms():
    from megatron_rl.training.optim.optimizer import Optimizer

    reduce = Optimizer.reduce_gradients
    Optimizer.reduce_gradients = lambda *arguments: reduce(*arguments) * float("nan")


def test_an_old_run_resumes_with_the_values_that_it_ran_with(tmp_path):
    run = shutil.copytree(ROOT / "tests/format_1/run", tmp_path / "run")
    before = yaml.safe_load((run / "config.yaml").read_text())
    given = yaml.safe_load((run / "config.yaml").read_text())
    del given["rollout"]["max_new_tokens"], given["optimizer"]["lr"], given["data"]["system_prompt"]
    del given["eval"]["temperature"], given["eval"]["top_p"]
    (tmp_path / "given.yaml").write_text(yaml.safe_dump(given))

    output = cli("train", tmp_path / "given.yaml", f"output_dir={run}", "train.steps=3", "rewards=[math]").succeeded()
    after = yaml.safe_load((run / "config.yaml").read_text())
    assert after["rollout"]["max_new_tokens"] == before["rollout"]["max_new_tokens"]
    assert after["optimizer"]["lr"] == before["optimizer"]["lr"]
    assert after["data"]["system_prompt"] is None
    assert after["eval"] == before["eval"] | {"top_k": 0, "exclude_from_training": None, "endpoints": {}}
    assert "keep the run's values" in output.output


def test_a_student_stops_at_its_teachers_end_token_and_exports_it(tmp_path):
    teacher, end = tmp_path / "teacher", tiny.TOKENS.index("+")
    teacher.mkdir()
    tiny.write_tiny_model(teacher, seed=1)
    (teacher / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    (tmp_path / "rewards.py").write_text(REWARDS)
    settings = f"teacher.path={teacher}", "algorithm.preset=distill", f"rewards=[{tmp_path}/rewards.py:judge_is_down]"

    output = runs.quickstart(tmp_path / "run", *settings, "rollout.max_new_tokens=30").succeeded().output
    lines = read_lines(tmp_path / "run/rollouts/step_1.jsonl")
    assert all(end not in line["token_ids"][:-1] for line in lines)
    assert any(line["token_ids"][-1] == end and not line["truncated"] for line in lines)
    exported = transformers.GenerationConfig.from_pretrained(tmp_path / "run/hf")
    assert exported.eos_token_id == [tiny.TEXT["eos_token_id"], end]
    # The reward only measures, so its None takes nothing out of training.
    assert "not trained" not in output and runs.metrics(tmp_path / "run")[0]["grad_norm"] > 0


def test_two_unnamed_rewards_have_no_accuracy_and_the_run_says_how_to_name_one(tmp_path, train):
    rewards = f"rewards=[{tmp_path}/rewards.py:wrong, {tmp_path}/rewards.py:right]"
    output = train("wrong", rewards, "data.holdout=3", "train.steps=1").succeeded().output
    assert all("accuracy" not in line for line in read_lines(tmp_path / "run/eval.jsonl"))
    assert output.count('"acc": 0 or 1') == 1
    assert "None of these 1 step(s) taught the model anything" in output
