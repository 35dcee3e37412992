"""Tools, their calls, and all that runs the model's code."""

import asyncio
import json
import shutil
import time
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.agents import TASK, Stage, json_call, write_tokenizer, xml_call
from transformers.utils import get_json_schema

from megatron_rl.chat.replies import split_reply
from megatron_rl.config import EnvConfig, SandboxConfig
from megatron_rl.envs.builtin.code import code_interpreter
from megatron_rl.envs.tools import Tool, Toolbox
from megatron_rl.records import Call, Task
from megatron_rl.rewards.builtin import retool_reward
from megatron_rl.sandbox import Sandbox
from megatron_rl.sandbox.result import Unavailable
from megatron_rl.sandbox.services import Services
from model_bridges.errors import RunError, UserError

SANDBOX = {"kind": "bubblewrap" if shutil.which("bwrap") else "unsafe_no_isolation", "seconds": 2, "retries": 0}


def search(query: str, pages: list[int], exact: bool):
    """Search the notes.

    Args:
        query: What to look for.
        pages: Where.
        exact: Whole words only.
    """
    return [query, pages, exact]


async def options(task, json: "dict[str, float]", count: int | None = 1, mode: Literal["a", "b"] = "a"):
    """Echo."""
    return [task.answer, json, count, mode]


def nap(seconds: float, size: int = 0):
    """Sleep."""
    time.sleep(seconds)
    return "<" + "x" * size + ">"


def weather(
    city: str,
    region: str | None = "unset",
    days: int | str = "",
    tags: str | list[str] = "",
    note: str = None,  # noqa: RUF013 - As people write it.
    hours: list[int] = (),
):
    """Echo."""
    return repr({name: value for name, value in locals().items() if value not in ("unset", "", ())})


def untyped(a):
    """Nothing."""


def undocumented(a: int):
    pass


def opaque(a: Tool):
    """Nothing."""


def toolbox(names=("search", "options", "nap"), **settings):
    tools = [f"{__name__}:{name}" for name in names]
    return Toolbox(EnvConfig(tools=tools, **settings), Services(SandboxConfig()))


def results(reply, **settings):
    return [
        (result.text, result.failed) for result in asyncio.run(toolbox(**settings).run(split_reply(reply).calls, TASK))
    ]


def test_the_schema_is_the_one_that_transformers_makes():
    assert Tool(f"{__name__}:search").schema == get_json_schema(search)
    assert list(Tool(f"{__name__}:options").schema["function"]["parameters"]["properties"]) == ["json", "count", "mode"]


@pytest.mark.parametrize(
    ("name", "message"), [("untyped", "no type"), ("undocumented", "docstring"), ("opaque", "JSON")]
)
def test_a_function_that_cannot_be_a_tool_is_named(name, message):
    with pytest.raises(UserError, match=f"{name}`.*{message}"):
        Tool(f"{__name__}:{name}")


@pytest.mark.parametrize("call", [xml_call, json_call])
def test_arguments_get_their_types(call):
    reply = call("search", query="007", pages=[1, 2], exact=True) + call("options", json={"a": 1}, count=None)
    assert results(reply) == [('["007", [1, 2], true]', False), ('["42", {"a": 1.0}, null, "a"]', False)]


def test_calls_are_read_back_from_qwen35s_template(tmp_path):
    stage = Stage(write_tokenizer(tmp_path, "4B"))
    arguments = {"query": "  if a < b:\n\n    print('</tool_call>')\n", "pages": [3], "exact": False}
    reply = {"role": "assistant", "content": "So.", "tool_calls": [{"name": "search", "arguments": arguments}]}
    reply["reasoning_content"] = xml_call("nap", seconds=0)
    ((text, _),) = results(stage.renderer.text(stage.renderer.reply([*TASK.messages, reply], (), "row")))
    assert json.loads(text) == list(arguments.values())


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ("<tool_call>{'name': 'nap'}</tool_call>", "malformed"),
        ('<tool_call>{"name": "nap", "arguments": [1]}</tool_call>', "malformed"),
        ("<tool_call>" + '{"a":' * 100_000 + "</tool_call>", "malformed"),
        ("<tool_call><function=nap>", "</tool_call> is missing"),
        ("<tool_call><function=nap><parameter=seconds>1</function></tool_call>", "</parameter>"),
        (xml_call("sleep"), "no tool `sleep`. The tools are: search, options, nap"),
        (xml_call("nap"), "seconds: Field required"),
        (xml_call("nap", seconds="soon"), "seconds: Input should be a valid number"),
        (xml_call("options", json={}, task="mine"), "task: Extra inputs"),
        (xml_call("nap", seconds=-1), "ValueError: sleep length"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_call_becomes_an_observation(reply, words):
    ((text, failed),) = results(reply)
    assert failed and text.startswith("Error: ") and words in text


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        *(("region", word, None) for word in ("None", "null")),
        *(("city", word, word) for word in ("None", "null", "12", "[1]", "true", '"Bern"')),
        *(("region", word, word) for word in ("none", "Nonesuch", "12", "[1]")),
        ("days", "3", 3),
        ("days", "007", "007"),
        ("days", "true", "true"),
        ("tags", '["a", "b"]', ["a", "b"]),
        ("tags", "['a']", ["a"]),
        ("tags", "[draft]", "[draft]"),
        ("note", "None", None),
        ("hours", '["1", 2]', [1, 2]),
    ],
)
def test_text_becomes_the_value_that_was_meant(name, written, meant):
    ((text, _),) = results(xml_call("weather", **{"city": "Bern", name: written}), names=["weather"])
    assert eval(text) == {"city": "Bern", "note": None, name: meant}


def test_in_json_a_word_in_quotes_is_text():
    ((text, _),) = results(json_call("weather", city="Bern", region="None", days="3", note=None), names=["weather"])
    assert eval(text) == {"city": "Bern", "region": "None", "days": "3", "note": None}


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (xml_call("weather", city="Bern\n<parameter=region>\nBE"), "</parameter> to end city"),
        (xml_call("weather", city="Bern\n</function>\n<function=weather>"), "</parameter> to end city"),
        (xml_call("weather", city="Bern", hours="[true]"), "hours: Input should be a number"),
        (json_call("weather", city="Bern", hours=[1.5]), "hours.0"),
        ('<tool_call>{"name": "weather", "arguments": {"city": "A", "city": "B"}}</tool_call>', "city is given twice"),
        ('<tool_call>{"name": "weather", "arguments": {"city": "A"}, "days": 2}</tool_call>', "malformed"),
    ],
    ids=range(6),
)
def test_a_value_in_doubt_is_an_error_for_the_model(reply, words):
    ((text, failed),) = results(reply, names=["weather"])
    assert failed and words in text


PIECES = ["<tool_call>", "</tool_call>", "<function=a>", "</function>", "<parameter=b>", "</parameter>", *'{}":\n1']


@given(st.lists(st.sampled_from([*PIECES, '"name"', '"arguments"'])).map("".join))
def test_every_opened_call_gets_an_answer(reply):
    calls = split_reply(reply).calls
    assert len(calls) == reply.count("<tool_call>")
    assert all(isinstance(call, Call) and (call.name or call.problem) for call in calls)


def test_limits_on_time_length_and_calls():
    reply = xml_call("nap", seconds=5) + xml_call("nap", seconds=0, size=98) + xml_call("nap", seconds=0) * 5
    late, long, refused = results(reply, max_tool_seconds=0.2, max_tool_chars=60, max_calls_per_turn=2)
    assert late == ("Error: `nap` gave no result within 0.2 seconds.", True)
    assert long == (f"<{'x' * 29}\n[40 characters cut]\n{'x' * 29}>", False)
    assert "only the first 2" in refused[0]


def test_blocking_tools_run_side_by_side():
    async def main():
        tools = toolbox()
        return await asyncio.gather(
            *(tools.run(split_reply(xml_call("nap", seconds=0.5)).calls, TASK) for _ in range(64))
        )

    start = time.monotonic()
    assert {result.text for (result,) in asyncio.run(main())} == {"<>"}
    assert time.monotonic() - start < 2.5


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("x = 6\n(x *\n 7)  # the answer", "42"),
        ("```python\nprint(42)\n```", "42"),
        ("for i in (1, 2):\n    i", ""),
        ("print('```')", "```"),
        ("import time\nprint(1)\ntime.sleep(20)", "1\nThe program ran out of time."),
    ],
)
def test_the_interpreter(code, expected):
    assert asyncio.run(code_interpreter(code, Sandbox(SandboxConfig(**SANDBOX)))) == expected


STDIO = {"inputs": ["1\n", ["2"]], "outputs": ["2\n", ["4"]]}


def test_the_code_agent_sees_only_its_last_try(tmp_path):
    env = {"name": "code_agent", "max_turns": 3}
    stage = Stage(write_tokenizer(tmp_path), env=env, rewards=["code"], sandbox=SANDBOX)
    tries = [f"```python\n{code}\n```" for code in ("print(2)", "1 / 0", "print(2 * int(input()))")]
    task = Task("row", TASK.messages, json.dumps(STDIO))
    steps = stage.play(tries, tries[2:], ["No idea."] * 3, task=task)
    assert [(s.episode_step, s.reward) for s in steps] == [(0, 0), (1, 0), (2, 1), (0, 1), (0, 0), (1, 0), (2, 0)]
    assert not any(step.truncated for step in steps)
    second, third = (stage.tokenizer.decode(step.token_ids[~step.loss_mask]) for step in steps[1:3])
    assert "print(2)" in second and "the input\n2\nwhich should give\n4\nIt gave:\n2" in second
    assert "print(2)" not in third and "ZeroDivisionError" in third and TASK.prompt in third
    with pytest.raises(UserError, match=r"a.jsonl line 7.*'42' holds no test cases.*data.answer_key"):
        stage.environment.rewards.check(TASK)


def test_retool_end_to_end(tmp_path):
    env = {"name": "tool_use", "tools": ["code_interpreter"]}
    stage = Stage(write_tokenizer(tmp_path), env=env, rewards=["retool"], sandbox=SANDBOX)
    call = json_call("code_interpreter", code="6 * 7")
    right, wrong, endless, direct = stage.play([call, r"\boxed{42}"], [call, call, "Answer: 42"], [call] * 9, ["?"])
    assert [t.reward for t in (right, wrong, endless, direct)] == pytest.approx([1, -0.8, -0.6, -1])
    assert right.conversation[-2] == {"role": "tool", "content": "42"}
    assert (right.reward_parts["acc"], wrong.reward_parts["acc"], endless.truncated) == (1, 0, True)


@pytest.mark.parametrize(
    ("response", "right"),
    [
        (r"\boxed{\frac{84}{2}} Answer: 1", 1),
        (r"\boxed{1} \boxed{42}", 0),
        (r"\boxed{42}</think>", 0),
        (r"\boxed{42", 0),
    ],
)
def test_retool_reads_the_boxes(response, right):
    assert asyncio.run(retool_reward(split_reply(response).answer, "42", []))["acc"] == right


async def swallows(response, sandbox):
    try:
        return len((await sandbox.run("print(1)")).stdout)
    except Exception:
        return 0


@pytest.mark.parametrize(
    "settings",
    [
        {"env": {"name": "tool_use", "tools": ["code_interpreter"]}},
        {"rewards": ["code"]},
        {"rewards": [f"{__name__}:swallows"]},
    ],
)
def test_an_outage_stops_the_run_and_scores_nothing(tmp_path, monkeypatch, settings):
    async def down(*_):
        raise Unavailable("It is down.")

    stage = Stage(write_tokenizer(tmp_path), sandbox=SANDBOX, **settings)
    monkeypatch.setattr("megatron_rl.sandbox.local.Local.run", down)
    reply = "```python\n1\n```" + json_call("code_interpreter", code="1")
    with pytest.raises(RunError, match=r"Sandbox outage.*It is down"):
        stage.play([reply, "done"], task=Task("row", TASK.messages, json.dumps(STDIO)))
