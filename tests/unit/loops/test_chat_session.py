"""What `chat` shows of scripted replies, and what it keeps of them."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
from support.agents import json_call, make_config, write_tokenizer

from megatron_rl.chat.renderer import Renderer
from megatron_rl.loops import chat_session
from megatron_rl.records import Generation
from model_bridges.errors import UserError


async def multiply(a: int, b: int):
    """Multiply two numbers."""
    return a * b


class Chat:
    def __init__(self, folder, monkeypatch, replies, **sections):
        config = make_config(write_tokenizer(folder), **sections)
        self.renderer = Renderer(folder, config.data, 1000)
        self.replies, self.prompts, self.shown = iter(replies), [], []
        monkeypatch.setattr(chat_session, "make_renderer", lambda *_: self.renderer)
        monkeypatch.setattr(chat_session, "_load_backend", lambda *_: self)
        model = SimpleNamespace(architecture=SimpleNamespace(max_positions=1000))
        self.conversation = chat_session.ChatSession(config, model, show=self.shown.append)

    def stream(self, request):
        self.prompts.append(self.renderer.spelled(request.prompt))
        tokens = np.array(self.renderer.encode(next(self.replies) + "<|im_end|>"), np.int32)
        for end in range(1, len(tokens) + 1):
            yield Generation(tokens[:end], np.zeros(end, np.float32), truncated=end < len(tokens))

    def say(self, text):
        return asyncio.run(self.conversation.say(text))


def test_tools_are_called_until_the_turn_limit(tmp_path, monkeypatch):
    call = json_call("multiply", a=6, b=7)
    env = {"tools": [f"{__name__}:multiply"], "max_turns": 2}
    chat = Chat(tmp_path, monkeypatch, [call, "It is 42.", call, call], env=env)
    assert chat.say("6 * 7?") is None
    assert "".join(chat.shown) == f"{call}\n[tool] 42\nIt is 42.\n"
    assert "Multiply two numbers." in chat.prompts[0]
    assert chat.say("Again") == "env.max_turns"
    assert chat.prompts[2].startswith(f"{chat.prompts[1]}It is 42.<|im_end|>")


def test_a_reply_is_shown_in_pieces_of_whole_characters(tmp_path, monkeypatch):
    chat = Chat(tmp_path, monkeypatch, ["日本語 STOP more"], rollout={"stop": ["STOP"]})
    assert chat.say("Hi") is None
    assert [piece for piece in chat.shown if piece][:3] == ["日", "本", "語"]
    assert "".join(chat.shown) == "日本語 STOP\n"


def test_a_message_that_is_too_long_leaves_the_conversation_as_it_was(tmp_path, monkeypatch):
    chat = Chat(tmp_path, monkeypatch, ["Hello"])
    with pytest.raises(UserError, match="/clear"):
        chat.say("語" * 400)
    chat.say("Hi")
    assert chat.prompts == ["<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"]
