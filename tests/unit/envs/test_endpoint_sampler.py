"""Episodes whose replies come from a local chat API, through the real `openai` client."""

import asyncio
import json

import pytest
from support.agents import TASK, Stage, write_tokenizer
from support.judges import chat_reply, judge_server

from megatron_rl.config import EvalConfig
from megatron_rl.config.endpoint import EndpointConfig
from megatron_rl.records import CRASH_NOTE
from megatron_rl.rollout.endpoint_sampler import EndpointSampler
from model_bridges.errors import RunError, UserError


def multiply(a: int, b: int):
    """Multiply two numbers."""
    return a * b


async def until_stop(episode):
    await episode.generate(stop="</search>")


async def is_42(final_answer):
    return float(final_answer == "42")


def play(folder, replies, *, endpoint=None, template="hermes", thinking=None, **sections):
    """Return the episode's last trajectory, and the requests that the server got."""
    stage = Stage(write_tokenizer(folder, template), thinking, rewards=[f"{__name__}:is_42"], **sections)
    requests = []

    def answer(_, request):
        requests.append(request)
        return replies[len(requests) - 1]

    with judge_server(answer, read_case=str) as url:
        config = EndpointConfig(url=url, model="big", retries=0, **(endpoint or {}))
        sampler = EndpointSampler("mine", config, EvalConfig(temperature=0.5, top_p=0.9))
        prompt = stage.renderer.prompt(TASK, stage.environment.tools.schemas)
        return asyncio.run(stage.environment.rollout(TASK, prompt, [sampler]))[-1], requests


def call(arguments):
    return {"id": "theirs", "type": "function", "function": {"name": "multiply", "arguments": arguments}}


def test_tool_calls_are_run_and_sent_back_in_the_form_of_the_api(tmp_path):
    replies = [
        chat_reply(None, reasoning_content="Hm.", tool_calls=[call('{"a": 6, "b": 7}'), call('{"a": 1, "b": 2}')]),
        chat_reply(None, tool_calls=[call('{"a": ')]),
        chat_reply("42", reasoning="So."),
    ]
    trajectory, requests = play(tmp_path, replies, env={"name": "tool_use", "tools": [f"{__name__}:multiply"]})
    assert (trajectory.reward, trajectory.turns, trajectory.tool_calls, trajectory.tool_errors) == (1, 3, 3, 1)
    assert trajectory.reply.reasoning == "So."
    assert requests[0]["messages"] == TASK.messages
    assert (requests[0]["model"], requests[0]["temperature"], requests[0]["top_p"]) == ("big", 0.5, 0.9)
    assert requests[0]["tools"][0]["function"]["name"] == "multiply"
    assert requests[1]["max_completion_tokens"] < requests[0]["max_completion_tokens"]

    _, reply, *results, malformed, complaint = requests[2]["messages"]
    arguments = [json.loads(each["function"]["arguments"]) for each in reply["tool_calls"]]
    assert arguments == [{"a": 6, "b": 7}, {"a": 1, "b": 2}]
    first_id, second_id = (each["id"] for each in reply["tool_calls"])
    assert first_id != second_id
    assert [(each["tool_call_id"], each["content"]) for each in results] == [(first_id, "42"), (second_id, "2")]
    assert "tool_calls" not in malformed and complaint["role"] == "user"


def test_a_template_that_opens_the_reasoning_does_not_swallow_the_answer(tmp_path):
    assert play(tmp_path, ["42"], template="4B", thinking=True)[0].reward == 1
    cut_off = chat_reply(None, finish_reason="length", reasoning_content="42")
    trajectory, _ = play(tmp_path, [cut_off], template="4B", thinking=True)
    assert (trajectory.reward, trajectory.truncated, trajectory.reply.finished) == (0, True, False)


def test_a_stop_text_ends_the_reply_and_stays_in_it(tmp_path):
    trajectory, _ = play(tmp_path, ["<search>x</search> invented"], env={"name": f"{__name__}:until_stop"})
    assert trajectory.response == "<search>x</search>"


def test_only_the_named_key_is_sent_and_options_replace_our_fields(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-host-123")
    monkeypatch.setenv("MINE", "made-up-key-0123456789")
    _, (request,) = play(tmp_path, ["42"])
    assert "for-another-host" not in str(request["headers"])
    endpoint = {"key_variable": "MINE", "options": {"temperature": None, "reasoning_effort": "low"}}
    _, (request,) = play(tmp_path, ["42"], endpoint=endpoint)
    assert request["headers"]["authorization"] == "Bearer made-up-key-0123456789"
    assert request["reasoning_effort"] == "low" and "temperature" not in request

    with pytest.raises(UserError, match="mine") as error:
        play(tmp_path, [(401, {}, '{"error": {"message": "made-up-key-0123456789?"}}')], endpoint=endpoint)
    assert "(hidden)?" in str(error.value)


def test_a_refused_request_is_a_crash_and_an_outage_is_no_score(tmp_path):
    trajectory, _ = play(tmp_path, [(400, {}, '{"error": {"message": "content filter"}}')])
    assert "content filter" in trajectory.notes[CRASH_NOTE]
    for reply in ((503, {}, "{}"), (200, {}, "{}")):
        with pytest.raises(RunError, match="mine"):
            play(tmp_path, [reply])
