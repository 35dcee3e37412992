"""`Flags` reads a job's `key=value` flags as Hydra would."""

import itertools
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_rl.config.yaml_text import MAX_BYTES, parse_yaml
from model_bridges.errors import UserError

_SPELLINGS = {
    r"^actor_rollout_ref\.": "",
    r"^(reward|reward_model|custom_reward_function)\.(reward_kwargs\.)?overlong_buffer(_cfg)?\.": "overlong_buffer.",
    r"^reward\.(?=custom_reward_function|reward_model|sandbox_fusion)": "",
    r"^reward_model\.(?=sandbox_fusion)": "",
    r"^(reward_model\.reward_manager|reward\.reward_manager\.name)$": "reward_manager",
    r"^(actor|ref)\.(fsdp_config|megatron)\.(?=\w+_offload$|ulysses)": r"\1.",
    r"^actor\.optim\.override_optimizer_config\.(?=optimizer_cpu_offload$)": "actor.",
    r"^actor\.optim\.clip_grad$": "actor.grad_clip",
    r"^actor\.optim\.(warmup_style|lr_decay_style)$": "actor.optim.lr_scheduler_type",
}
"""verl's releases and backends name some settings in several ways. The translation knows one short name for each."""
_KINDS: dict[type, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    list: "a list such as [a,b]",
}


class Flags:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.written: dict[str, tuple[str, str]] = {}
        """By short name: the key as it was written, and its value. A later flag wins."""
        for word in _words(arguments):
            key, equals, text = word.partition("=")
            if not equals or not re.fullmatch(r"(\+{0,2}\w|--config)[\w./-]*(@[\w.]*)?", key):
                raise UserError(f"Cannot read {word!r:.80}: give verl's flags as key=value, or a file that holds them.")
            name = key = key.lstrip("+")
            for pattern, short in _SPELLINGS.items():
                name = re.sub(pattern, short, name)
            self.written[name] = key, re.sub(r"""^(['"])(.*)\1$""", r"\2", text.strip())
        if not self.written:
            raise UserError("There are no flags. Give them as key=value, or name a file that holds them.")

    def __contains__(self, name: str) -> bool:
        """Whether the job sets it to something other than null."""
        return name in self.written and self.written[name][1].lower() not in ("null", "none", "")

    def under(self, prefix: str) -> list[str]:
        return [name for name in self.written if name.startswith(prefix)]

    def get[T](self, name: str, default: T) -> T:
        """A flag's value, of the same type as `default`."""
        if name not in self:
            return default
        kind, value = type(default), self.value(name)
        if kind is str:
            value = self._text(name)
        elif kind is list and isinstance(value, str):
            value = [value]
        elif kind in (int, float) and type(value) in (int, float) and (kind is float or value == int(value)):
            value = kind(value)  # type: ignore[call-arg]
        if type(value) is not kind:
            raise UserError(f"{self.show(name)}: the value should be {_KINDS[kind]}.")
        return value

    def value(self, name: str) -> Any:
        text = self._text(name)
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if re.fullmatch(r"[-+]?[\d_]*\.?\d+\.?([eE][-+]?\d+)?", text) and re.search(r"[.eE]", text):
            # YAML takes 1e-6 for text.
            return number if math.isfinite(number := float(text.replace("_", ""))) else text
        return parse_yaml(text, self.written[name][0]) if re.match(r"[\[{]|-?[\d_]+$|null$", text) else text

    def show(self, name: str) -> str:
        return "=".join(self.written[name]) if name in self.written else name

    def _text(self, name: str) -> str:
        def referenced(match: re.Match[str]) -> str:
            return next((text for key, text in self.written.values() if key == match[1]), match[0])

        text = re.sub(r"\$\{([\w.]+)\}", referenced, self.written[name][1])
        if "$" in text:
            raise UserError(
                f"{self.show(name)} holds a variable. Write its value; or, in the job's script, put "
                "`megatron-rl from-verl` in the place of `python3 -m verl.trainer.main_ppo` and run that."
            )
        return text


def _words(arguments: Sequence[str]) -> Iterator[str]:
    """One word for each flag. Hydra's own options may have their value in the next word, which is joined on."""
    words = (word for argument in arguments for word in _expand(argument))
    for word in words:
        yield f"{word}={next(words, '')}" if word.startswith("--config") and "=" not in word else word


def _expand(argument: str) -> list[str]:
    """The argument, or the flags in the file it names: split as by a shell, without the command or a redirection."""
    if "=" in argument or not Path(argument).is_file():
        return [argument]
    try:
        with Path(argument).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        words = shlex.split(re.sub(r"\\[ \t]*(\r?\n|\r|$)", " ", text).replace("\r", "\n"), comments=True)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the flags in {argument}: {error}.") from None
    start = next(
        (index for index, word in enumerate(words) if re.match(r"--config|\+*(\w+[.@/][\w.@/]+|model_engine)=", word)),
        0,
    )
    flags = itertools.takewhile(lambda word: not re.match(r"\d?>|[|&;]", word), words[start:])
    return [word for word in flags if word != "$@"]
