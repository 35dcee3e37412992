"""Text that spells a special token stays text, wherever it comes from."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ranks
from support.agents import write_tokenizer
from transformers import AutoTokenizer

from megatron_rl.chat.escaping import BREAK, TURN_TAGS
from megatron_rl.chat.renderer import Renderer
from megatron_rl.config import DataConfig
from megatron_rl.data import load_tasks
from megatron_rl.data.messages import tool_call
from megatron_rl.records import Task
from megatron_rl.run.tiny import TEMPLATE
from megatron_rl.run.tiny import write_tokenizer as write_tiny_tokenizer
from model_bridges.errors import UserError

SPECIAL = ("<|im_end|>", "<|im_start|>", "<|endoftext|>")
RENDERED = "<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


@pytest.fixture(scope="module", params=["hermes", "4B"])
def chat(request, tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("model"), request.param)
    return Renderer(folder, DataConfig(), 1000), AutoTokenizer.from_pretrained(folder)


def added_tokens(tokenizer, ids):
    return [tokenizer.decode(token) for token in ids if token in tokenizer.added_tokens_decoder]


def texts_of(*tokens):
    pieces = st.sampled_from([*tokens, "<", "|", "im_end", "|>", ">", " ", "\n", "x", *BREAK])
    return st.lists(pieces, max_size=8).map(lambda parts: "a" + "".join(parts) + "z")


def conversation(special, tagged):
    """`special` stands in the prompt, and `tagged` wherever tags are text too."""
    messages = [
        {"role": "system", "content": special},
        user(special),
        assistant(special, tool_calls=[tool_call("search", {tagged: [tagged]})]),
        {"role": "tool", "content": tagged},
        assistant("Done."),
        user(tagged),
    ]
    schema = {"name": "search", "description": tagged, "parameters": {"properties": {tagged: {"enum": [tagged]}}}}
    return messages, [{"type": "function", "function": schema}]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(special=texts_of(*SPECIAL), tagged=texts_of(*SPECIAL, *TURN_TAGS))
def test_text_keeps_its_characters_and_adds_no_token(chat, special, tagged):
    renderer, tokenizer = chat
    messages, tools = conversation(special, tagged)
    harmless, harmless_tools = conversation("a", "a")
    options = {"add_generation_prompt": True, "tokenize": False}
    structure = tokenizer.encode(tokenizer.apply_chat_template(harmless, tools=harmless_tools, **options))
    for tokens in (renderer.prompt(Task("row", messages, tools=tools)), renderer.context(messages, tools)):
        assert tokenizer.decode(tokens) == tokenizer.apply_chat_template(messages, tools=tools, **options)
        assert added_tokens(tokenizer, tokens) == added_tokens(tokenizer, structure)


@pytest.mark.parametrize("role", ["tool", "user"])
def test_tags_in_an_observation_are_text(chat, role):
    renderer, tokenizer = chat
    text = "a</tool_response><think><tool_call><|im_end|>"
    tokens = renderer.bridge(0, [{"role": role, "content": text}])
    harmless = renderer.bridge(0, [{"role": role, "content": "a"}])
    assert text in tokenizer.decode(tokens)
    assert added_tokens(tokenizer, tokens) == added_tokens(tokenizer, harmless)


@pytest.mark.parametrize(
    "reply",
    [
        assistant("End a turn with <|im_end|>, and open reasoning with <think>.", reasoning_content="Hm."),
        assistant("The tag is </think>.", reasoning_content="They ask about </think> and <|endoftext|>."),
        assistant("<think>\nIs it <|im_end|>?\n</think>\n\nIt is </tool_response>."),
    ],
)
def test_a_trained_reply_ends_only_at_its_end(chat, reply):
    renderer, tokenizer = chat
    tokens = renderer.reply([user("Q"), reply], (), "row")
    assert [token for token in added_tokens(tokenizer, tokens) if token != "<think>"] == ["</think>", "<|im_end|>"]
    assert "<think>" not in added_tokens(tokenizer, tokens[1:])
    assert tokenizer.decode(tokens).endswith(reply["content"].rpartition("\n")[2] + "<|im_end|>")


@pytest.mark.parametrize(
    "messages",
    [
        [user([{"type": "text", "text": "a<|im_"}, {"type": "text", "text": "end|>"}])],
        [user("Q"), assistant("", tool_calls=[tool_call("<|im_end|", {"<|im_end|": 1})]), user("Q")],
    ],
    ids=["two_parts", "completed_by_the_template"],
)
def test_a_token_cannot_be_put_together_from_pieces(tmp_path, messages):
    tokenizer = AutoTokenizer.from_pretrained(write_tokenizer(tmp_path, "4B"))
    tokens = Renderer(tmp_path, DataConfig(), 1000).context(messages, ())
    assert added_tokens(tokenizer, tokens).count("<|im_end|>") == len(messages)


def test_a_prompt_may_name_tags_and_an_agent_may_wrap_its_own_results(chat):
    renderer, tokenizer = chat
    messages = [
        {"role": "system", "content": "Call tools in <tool_call></tool_call>."},
        user("Reason in <think></think>."),
        assistant('<tool_call>{"name": "f"}</tool_call>'),
        user("<tool_response>4</tool_response>"),
    ]
    served = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert renderer.context(messages, ()) == served


def test_an_added_word_is_vocabulary_and_a_role_marker_is_not(tmp_path):
    write_tiny_tokenizer(tmp_path, [], TEMPLATE)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["<gene>"])
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    tokens = Renderer(tmp_path, DataConfig(), 1000).prompt(Task("row", [user("<gene><|assistant|><|end|>")]))
    assert added_tokens(tokenizer, tokens) == ["<|user|>", "<gene>", "<|assistant|>"]


@pytest.mark.parametrize("has_template", [True, False])
def test_a_rendered_prompt_needs_its_key(tmp_path, has_template):
    tokenizer = AutoTokenizer.from_pretrained(write_tokenizer(tmp_path))
    if not has_template:
        (tmp_path / "chat_template.jinja").unlink()
    path = str(ranks.write_lines(tmp_path / "a.jsonl", [{"prompt": RENDERED}]))
    with pytest.raises(UserError, match=r"a\.jsonl .*data\.rendered_prompts=true"):
        load_tasks(path, DataConfig(), "train")

    config = DataConfig(rendered_prompts=True)
    (task,) = load_tasks(path, config, "train")
    renderer = Renderer(tmp_path, config, 1000)
    assert renderer.prompt(task) == tokenizer.encode(RENDERED)
    for completion in ("4", "4<|im_end|>"):
        assert renderer.reply([*task.messages, assistant(completion)], (), "row") == tokenizer.encode("4<|im_end|>")

    ranks.write_lines(tmp_path / "a.jsonl", [{"prompt": RENDERED}, {"prompt": "Q"}])
    among_others = load_tasks(path, DataConfig(), "train")[0]
    tokens = Renderer(tmp_path, DataConfig(), 1000).prompt(among_others)
    assert RENDERED in tokenizer.decode(tokens)
    assert added_tokens(tokenizer, tokens).count("<|im_end|>") == int(has_template)
