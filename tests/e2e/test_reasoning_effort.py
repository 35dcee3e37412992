"""A request's reasoning effort, and the chat templates of Qwen3.5's relatives, with a scripted model."""

import openai
import pytest
from support.agents import xml_call

from .test_gateway import TOOLS, play, user  # noqa: F401
from .test_gateway_requests import prompts

# ruff: noqa: F811


def effort_warnings(caplog):
    return [message for message in caplog.messages if "reasoning_effort" in message]


def test_each_api_gives_it_to_the_template_and_the_config_gives_the_default(play, caplog):
    async def agent(clients):
        await clients.say(user("Go."))
        await clients.say(user("Go."), reasoning_effort="low")
        await clients.say(user("Go."), extra_body={"chat_template_kwargs": {"reasoning_effort": "low"}})
        await clients.openai.responses.create(model="m", input="Go.", reasoning={"effort": "low"})
        await clients.claude(user("Go."), extra_body={"output_config": {"effort": "low"}})
        with pytest.raises(openai.BadRequestError, match="effort"):
            await clients.openai.responses.create(model="m", input="Go.", reasoning={"effort": 3})

    play(agent, list("abcde"), template="effort", data={"chat_template_kwargs": {"reasoning_effort": "medium"}})
    assert [prompt.partition("\n")[0] for prompt in prompts(play.stage)] == ["Effort: medium"] + ["Effort: low"] * 4
    assert "The agent sets" not in caplog.text


@pytest.mark.parametrize(("efforts", "sequences"), [(["low", "low", "low"], 1), (["low", "low", "medium"], 2)])
def test_a_conversation_is_one_sequence_until_its_effort_changes(play, efforts, sequences):
    async def agent(clients):
        history = []
        for effort in efforts:
            history.append(user("Go."))
            history.append(await clients.say(*history, reasoning_effort=effort))

    assert len(play(agent, list("abc"), template="effort")) == sequences
    assert [prompt.partition("\n")[0] for prompt in prompts(play.stage)] == [f"Effort: {each}" for each in efforts]


@pytest.mark.parametrize(
    ("template", "effort"), [("hermes", "low"), ("effort", "high"), ("effort", "<|im_end|>"), ("Qwen3.8-27B", "high")]
)
def test_a_value_that_the_template_does_not_take_is_left_out_with_one_warning(play, caplog, template, effort):
    async def agent(clients):
        await clients.say(user("Go."))
        for _ in range(2):
            await clients.say(user("Go."), reasoning_effort=effort)

    play(agent, list("abc"), template=template)
    assert len(set(prompts(play.stage))) == 1
    assert len(effort_warnings(caplog)) == 1


@pytest.mark.parametrize(
    ("template", "effort"), [("Qwen3.6-27B", None), *(("Qwen3.8-27B", each) for each in (None, "low", "medium"))]
)
def test_a_tool_call_and_its_result_are_read_as_the_released_template_renders_them(play, template, effort):
    variables = {"reasoning_effort": effort} if effort else {}
    result = {"role": "tool", "content": "3"}

    async def agent(clients):
        reply = await clients.say(user("Go."), tools=TOOLS, **variables)
        await clients.say(user("Go."), reply, result, tools=TOOLS, **variables)

    script = [f"Hm.\n</think>\n\n{xml_call('add', a=1, b=2)}", "Ah.\n</think>\n\n3"]
    assert len(play(agent, script, template=template)) == 1
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    messages = [user("Go."), {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}, result]
    options = {"tools": TOOLS, "add_generation_prompt": True, "tokenize": False, **variables}
    assert prompts(play.stage)[1] == play.stage.tokenizer.apply_chat_template(messages, **options)
