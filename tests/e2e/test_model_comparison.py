"""`eval --models` and `chat` on one small run, and an evaluation that fails late."""

import io
import json
import sys
from statistics import fmean

import pytest
import torch
from support import formulas, runs
from support.judges import judge_server
from support.ranks import cli, read_lines
from transformers import AutoTokenizer

PROMPTS = 12
TEMPLATE = "{% for m in messages %}<|user|>{{ m.content }}+{% endfor %}<|assistant|>"
FAILING_REWARD = """
async def fails_on_416(prompt):
    if prompt == "416":
        raise ValueError("no luck")
    return 1.0
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    (folder / "template.jinja").write_text(TEMPLATE)
    own = f"data.chat_template={folder / 'template.jinja'}", "data.system_prompt=77", "model.lora_rank=4"
    runs.quickstart(folder / "run", *own, "optimizer.lr=3e-2", "rollout.max_new_tokens=6").succeeded()
    (folder / "template.jinja").unlink()
    return folder / "run"


def evaluate(folder, *arguments, **options):
    return cli("eval", runs.QUICKSTART, f"output_dir={folder}", f"eval.max_prompts={PROMPTS}", *arguments, **options)


def test_an_endpoint_and_a_run_are_compared_on_two_ranks(run, tmp_path):
    def last_digit_if_even(prompt, _):
        return prompt[-1] if prompt[-1] in "02468" else "<script>\x1b[2J"

    with judge_server(last_digit_if_even, read_case=str) as url:
        models = f"big@{url.replace('//', '//me:hunter2@')},{run}"
        output = evaluate(tmp_path, "--models", models, ranks=2).succeeded().output
    endpoint, trained = json.loads(output.splitlines()[-1])["models"]
    before, after = (read_lines(tmp_path / "eval_models" / model["samples_file"]) for model in (endpoint, trained))
    assert [line["row"] for line in after] == [f"builtin:last_digit row {row + 1}" for row in range(PROMPTS)]
    assert [line["reward"] for line in before] == [line["prompt"][-1] in "02468" for line in after]
    gains = [new["reward"] - old["reward"] for old, new in zip(before, after, strict=True)]
    assert trained["differences"]["reward_mean"]["mean"] == pytest.approx(fmean(gains))
    assert endpoint["scores"]["accuracy"] == fmean(line["reward"] for line in before)

    lost = {old["row"] for old, new in zip(before, after, strict=True) if old["reward"] == 1 != new["reward"]}
    stored = (tmp_path / "eval_models" / "results.json").read_text()
    assert lost and lost == {each["row"] for each in json.loads(stored)["models"][1]["changed"] if each["first"] == 1}
    page = (tmp_path / "report.html").read_text()
    assert all(f"{row}</p>" in page for row in lost)
    assert f"is worse on {len(lost)} prompt" in output
    assert "hunter2" not in output + stored + page + str(list(tmp_path.rglob("*")))


def test_a_wrong_entry_is_refused_before_any_model_is_sampled(tmp_path):
    with judge_server(lambda *_: (401, {}, "{}"), read_case=str) as url:
        evaluate(tmp_path, "--models", f"builtin:tiny,big@{url}").refused(url, "key_variable")
        evaluate(tmp_path, "--models", f"builtin:tiny,{url}").refused(f"NAME@{url}")
    evaluate(tmp_path, "--models", f"builtin:tiny,{tmp_path / 'absent'}").refused(tmp_path / "absent")
    evaluate(tmp_path, "--models", "builtin:tiny").refused("--models")
    assert not (tmp_path / "eval_models").exists()


def test_a_reward_that_fails_on_one_prompt_loses_no_other_sample(tmp_path):
    (tmp_path / "reward.py").write_text(FAILING_REWARD)
    path = tmp_path / "eval_samples.jsonl"
    evaluate(tmp_path, f"rewards=[{tmp_path / 'reward.py'}:fails_on_416]").refused("row 1", "no luck", path)
    assert [line["row"] for line in read_lines(path)] == [f"builtin:last_digit row {n + 1}" for n in range(1, PROMPTS)]


def type_messages():
    sys.stdin = io.StringIO("416\n\n93\n/clear\n93\n/exit\n5\n")


def test_chat_gives_the_replies_of_transformers_with_the_runs_template_and_system_prompt(run):
    output = cli("chat", run, prepare=type_messages).succeeded().output
    model, tokenizer = formulas.load(run / "hf"), AutoTokenizer.from_pretrained(run / "hf")

    def reply(*texts):
        # A character at a time, since a reply that spells a control token stays text.
        pieces = [piece for text in ("77", *texts) for piece in ("<|user|>", *text, "+")]
        prompt = [token for piece in (*pieces, "<|assistant|>") for token in tokenizer.encode(piece)]
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    replies = [line for line in output.partition("tokens.\n")[2].splitlines() if not line.startswith(("Warn", "The "))]
    assert replies == [reply("416"), reply("416", reply("416"), "93"), reply("93")]
    cli("chat", run, "--set", "absent").refused("--set", "data.mix")
