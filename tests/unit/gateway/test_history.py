"""Which earlier turn a request continues. A session is driven directly, without HTTP, over a scripted model."""

import asyncio
import functools
import json

import msgspec
import pytest
from support.agents import Stage, write_tokenizer, xml_call
from support.gateway import ADD

from megatron_rl.chat.turns import TurnTree
from megatron_rl.config import DataConfig
from megatron_rl.gateway.endpoint import Endpoint
from megatron_rl.gateway.history import MIN_MISSES_TO_WARN, History, MatchCounts
from megatron_rl.gateway.parsing import Parser
from megatron_rl.gateway.protocols.openai_chat import ChatCompletionsBody
from megatron_rl.gateway.session import Session

TOOLS = [{"type": "function", "function": ADD}]
CALL = xml_call("add", a=1, b=2)


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("model"), "4B")
    return Stage(folder, env={"max_turns": 20}, rollout={"max_new_tokens": 8000}, rewards=["exact"])


class Client:
    """Sends Chat Completions requests to a session whose model replies with the lines of `script`."""

    def __init__(self, stage, script):
        self.tree = TurnTree(functools.partial(stage._say, script), stage.renderer, stage.environment.limits)
        self._session = Session(
            self.tree,
            open_endpoint=lambda speaker: Endpoint("http://127.0.0.1"),
            parser=Parser(DataConfig()),
            history=History(self.tree, MatchCounts()),
            on_close=lambda: None,
        )

    def send(self, *messages, **fields):
        """Return the reply, as the message that a client would append to its history."""
        body = msgspec.json.decode(json.dumps({"messages": messages, **fields}), type=ChatCompletionsBody)

        async def sample():
            pending = await self._session.start(body.parse(self._session.parser))
            await pending.sampled
            return self._session.deliver(pending)

        response = body.final_response({}, asyncio.run(sample()), self._session.parser)
        return response["choices"][0]["message"]

    @property
    def parents(self):
        """For each turn, the number of the turn that it continues, or None if it starts a sequence."""
        return [turn.parent.number if turn.parent else None for turn in self.tree.turns]


def without_reasoning(reply):
    return {key: reply[key] for key in ("role", "content", "tool_calls")}


def with_content_in_parts(reply):
    return reply | {"content": [{"type": "text", "text": reply["content"] + "\n"}], "name": "me"}


def with_reasoning_in_the_text(reply):
    content = f"<think>{reply['reasoning_content']}</think>{reply['content']}"
    return reply | {"content": content, "reasoning_content": None}


def with_the_call_as_text(reply):
    return {"role": "assistant", "content": f"So.\n\n{CALL}"}


def with_arguments(arguments):
    def change(reply):
        call = {"id": "other", "type": "function", "function": {"name": "add", "arguments": arguments}}
        return reply | {"tool_calls": [call]}

    return change


def is_recognized(stage, change):
    client = Client(stage, [f"Hm.\n</think>\n\nSo.\n\n{CALL}", "Ah.</think>3"])
    reply = client.send(user("Go."), tools=TOOLS)
    question_in_parts = user([{"type": "text", "text": "Go."}])
    client.send(question_in_parts, change(reply), {"role": "tool", "content": "3"}, tools=TOOLS)

    first_turn, second_turn = client.tree.turns
    first_ids = first_turn.given + first_turn.sampled
    reuses_sampled_ids = stage.requests[-1][: len(first_ids)] == first_ids
    assert reuses_sampled_ids == (second_turn.parent is first_turn)
    return reuses_sampled_ids


@pytest.mark.parametrize(
    "change",
    [
        without_reasoning,
        with_content_in_parts,
        with_reasoning_in_the_text,
        with_the_call_as_text,
        with_arguments('{\n "b": 2.0, "a": 1, "c": null}'),
        with_arguments({"b": 2, "a": 1}),
    ],
)
def test_a_reply_is_recognized_in_any_spelling(stage, change):
    assert is_recognized(stage, change)


@pytest.mark.parametrize(
    "change",
    [
        with_arguments('{"a": 1, "b": 3}'),
        lambda reply: reply | {"content": "Thus."},
        lambda reply: reply | {"reasoning_content": "Something else."},
    ],
)
def test_a_changed_reply_is_not_recognized(stage, change):
    assert not is_recognized(stage, change)


def test_a_request_may_return_to_an_earlier_branch(stage):
    client = Client(stage, [f"</think>{letter}" for letter in "abcde"])
    start = [user("Go."), client.send(user("Go."))]
    left = [*start, user("Left."), client.send(*start, user("Left."))]
    right = [*start, user("Right."), client.send(*start, user("Right."))]
    client.send(*right, user("More."))
    client.send(*left, user("More."))
    assert client.parents == [None, 0, 0, 2, 1]


def test_of_two_equal_replies_the_later_is_continued(stage):
    client = Client(stage, ["</think>same", "</think>same", "</think>next"])
    reply = client.send(user("Go."))
    client.send(user("Go."))
    client.send(user("Go."), reply, user("More."))
    assert client.parents == [None, None, 1]


def test_other_tools_start_another_sequence(stage):
    client = Client(stage, ["</think>a", "</think>b"])
    reply = client.send(user("Go."))
    client.send(user("Go."), reply, user("More."), tools=TOOLS)
    assert client.parents == [None, None]


def test_a_history_that_keeps_changing_is_reported_once_with_its_first_difference(stage, caplog):
    client = Client(stage, ["</think>a"] * 9)
    history = []
    for minute in range(9):
        history.append(user("Next."))
        history.append(client.send({"role": "system", "content": f"It is 12:0{minute}."}, *history))

    assert client.parents == [None] * 9
    (warning,) = caplog.messages
    before = f'"It is 12:0{MIN_MISSES_TO_WARN - 1}."'
    after = f'"It is 12:0{MIN_MISSES_TO_WARN}."'
    assert f"`content` of message 1 was {before} and came back as {after}" in warning
