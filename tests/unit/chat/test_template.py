"""`data.chat_template` and `data.chat_template_kwargs`."""

import json

import pytest
from pydantic import ValidationError
from support.agents import HERMES, write_tokenizer
from transformers import AutoTokenizer

from megatron_rl.chat import template as template_module
from megatron_rl.chat.renderer import Renderer
from megatron_rl.chat.template_files import write_template
from megatron_rl.config import DataConfig
from megatron_rl.records import Task
from model_bridges.errors import UserError

OWN = (
    "Effort: {{ reasoning_effort }} é\n{% for m in messages %}<|im_start|>{{ m.role | upper }} {{ m.content }}"
    "{{ ' (' ~ reasoning_effort ~ ')' if m.role == 'user' }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>ASSISTANT {% endif %}"
)
MESSAGES = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}, {"role": "user", "content": "R"}]


def renderer_with(folder, template, **keys):
    path = folder / "own.jinja"
    path.write_bytes(template if isinstance(template, bytes) else template.encode())
    return Renderer(folder, DataConfig(chat_template=str(path), **keys), 1000)


@pytest.mark.parametrize(
    "saved", [OWN.encode(), OWN.replace("\n", "\r\n").encode("utf-8-sig")], ids=["unix", "windows"]
)
@pytest.mark.parametrize("has_template", [True, False])
def test_every_rendering_uses_the_file_and_its_variables(tmp_path, saved, has_template):
    tokenizer = AutoTokenizer.from_pretrained(write_tokenizer(tmp_path))
    if not has_template:
        (tmp_path / "chat_template.jinja").unlink()
    renderer = renderer_with(tmp_path, saved, chat_template_kwargs={"reasoning_effort": "low"})
    options = {"chat_template": OWN, "reasoning_effort": "low", "add_generation_prompt": True, "return_dict": False}
    expected = tokenizer.apply_chat_template(MESSAGES, **options)
    assert renderer.prompt(Task("row", MESSAGES)) == renderer.context(MESSAGES, ()) == expected
    assert list(renderer.served_prompts(MESSAGES, [3], (), "row")) == [expected]
    assert tokenizer.decode(renderer.reply(MESSAGES[:2], (), "row")) == "A<|im_end|>"
    bridge = renderer.bridge(tokenizer.eos_token_id, MESSAGES[2:])
    assert tokenizer.decode(bridge) == "<|im_start|>USER R (low)<|im_end|><|im_start|>ASSISTANT "


def test_thinking_may_be_switched_in_the_variables(tmp_path):
    write_tokenizer(tmp_path, "4B")
    renderer = Renderer(tmp_path, DataConfig(chat_template_kwargs={"enable_thinking": False}), 1000)
    assert not renderer.opens_reasoning(renderer.prompt(Task("row", MESSAGES[:1])))
    with pytest.raises(ValidationError, match="disagree"):
        DataConfig(enable_thinking=True, chat_template_kwargs={"enable_thinking": False})


@pytest.mark.parametrize(
    ("template", "keys", "message"),
    [
        ("", {}, r"own\.jinja .*`messages`"),
        ("Hello\n{% for m in messages %}", {}, r"own\.jinja .*line 2"),
        ("{% for m in messages %}{{ m.text }}{% endfor %}", {}, r"own\.jinja .*`content`"),
        ("{{ messages[0].content + effort }}", {}, r"own\.jinja .*'effort' is undefined"),
        (OWN, {"chat_template_kwargs": {"tokenize": True}}, "data.chat_template_kwargs .*`tokenize`"),
    ],
)
def test_a_bad_template_is_refused_at_the_start(tmp_path, template, keys, message):
    with pytest.raises(UserError, match=message):
        renderer_with(write_tokenizer(tmp_path), template, **keys)


@pytest.mark.parametrize(("name", "message"), [("absent.jinja", "absent.jinja"), (OWN, "text.*file")])
def test_the_key_names_a_file(tmp_path, name, message):
    with pytest.raises(UserError, match=f"data.chat_template.*{message}"):
        Renderer(write_tokenizer(tmp_path), DataConfig(chat_template=name), 1000)


def test_a_variable_that_the_template_does_not_read_is_named(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(template_module.logger, "warning", lambda text, *values: said.append(text % values))
    renderer_with(write_tokenizer(tmp_path), OWN, chat_template_kwargs={"reasoning_effort": 1, "effort": 1})
    assert len(said) == 1 and "`effort`" in said[0]


def test_a_written_template_is_the_only_one_and_leaves_linked_files_alone(tmp_path):
    folder = write_tokenizer(tmp_path / "model")
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": HERMES}))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(HERMES)
    (tmp_path / "earlier.jinja").hardlink_to(folder / "chat_template.jinja")
    write_template(folder, OWN)
    assert AutoTokenizer.from_pretrained(folder).chat_template == OWN
    assert "chat_template" not in json.loads(settings.read_text())
    assert (tmp_path / "earlier.jinja").read_text() == HERMES
