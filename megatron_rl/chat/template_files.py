"""Read the file that `data.chat_template` names, and write it into a model's folder."""

import json
import shutil
from pathlib import Path

from megatron_rl.data.text_files import TextFile
from model_bridges.errors import UserError
from model_bridges.hf.tensor_files import read_json

MAX_TEMPLATE_BYTES = 1_000_000


def read_template(name: str) -> str:
    """Return the Jinja source in the file that `data.chat_template` names."""
    if "{{" in name or "{%" in name:
        raise UserError("data.chat_template holds a template's text. Save it in a file, and name that file.")
    path = Path(name).expanduser()
    try:
        if not path.is_file():
            raise UserError(f"data.chat_template: no such file: {path.absolute()}. Name a Jinja file.")
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise UserError(f"data.chat_template: {path} is over {MAX_TEMPLATE_BYTES:,} bytes. Name a Jinja file.")
        with TextFile(path).open() as file:
            template = file.read()
    except (OSError, UnicodeError) as error:
        raise UserError(f"data.chat_template: {path} cannot be read: {error}") from None
    if path.suffix == ".json" or "messages" not in template:
        raise UserError(f"data.chat_template: {path} is not a Jinja template that renders `messages`. Name one.")
    return template


def stored_template(folder: Path) -> str | None:
    """Return the chat template in a model's or an adapter's folder, or None. Of several, it is the default one."""
    path = folder / "chat_template.jinja"
    if path.is_file():
        with TextFile(path).open() as file:
            return file.read().strip()
    settings = folder / "tokenizer_config.json"
    template = read_json(settings).get("chat_template") if settings.is_file() else None
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template.strip() if isinstance(template, str) else None


def write_template(folder: Path, template: str) -> None:
    """Make `template` the only chat template in a model's folder."""
    _replace_file(folder / "chat_template.jinja", template)
    # Each of the following would take precedence over that file, in some loader or for some requests.
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    (folder / "chat_template.json").unlink(missing_ok=True)
    for path in (folder / "tokenizer_config.json", folder / "processor_config.json"):
        settings = json.loads(path.read_bytes()) if path.exists() else {}
        if "chat_template" in settings:
            del settings["chat_template"]
            _replace_file(path, json.dumps(settings, indent=2, ensure_ascii=False) + "\n")


def _replace_file(path: Path, text: str) -> None:
    """Write a new file instead of overwriting the old one, which may be a hard link into an earlier checkpoint."""
    path.unlink(missing_ok=True)
    path.write_text(text, encoding="utf-8")
