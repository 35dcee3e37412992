"""The `chat` command: a conversation in the terminal with a model, or with a run as it was trained."""

import asyncio
import contextlib
import logging
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from megatron_rl.checkpoint.reader import find_checkpoint
from megatron_rl.config import Config
from megatron_rl.config.data_sets import SetConfig
from megatron_rl.config.loading import load_config, validate
from megatron_rl.loops.chat_session import ChatSession
from megatron_rl.run.defaults import with_defaults
from megatron_rl.run.starting import starting_model
from megatron_rl.utils import progress
from megatron_rl.utils.text import listing, printable, shorten
from model_bridges.errors import UserError
from model_bridges.runtime import distributed

_HELP = "End a line with \\ to go on in the next. Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D ends."
_SYSTEM_PROMPT_CHARS = 600
logger = logging.getLogger(__name__)


def chat(name: str, overrides: Sequence[str], *, data_set: str | None) -> None:
    """Answer each message from standard input on standard output, until the input ends.

    It opens the model with collective calls, in a job that has only this rank.
    """
    if distributed.size() > 1:
        raise UserError("chat runs in one process. Start it without torchrun.")
    # transformers names its slower kernels when it first uses them, which is in the middle of a reply.
    transformers.logging.set_verbosity_error()
    # A built-in model is written to `output_dir`, and chat leaves no files behind.
    with tempfile.TemporaryDirectory() as scratch, progress.watching(may_idle=True):
        config = with_defaults(chat_config(name, overrides, data_set=data_set, output_dir=Path(scratch)), "chat")
        distributed.join()
        session = ChatSession(config, starting_model(config), show=_show)
    _introduce(config, session)

    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` line editing and a history.
        logger.info(_HELP)
    # One event loop serves all messages, so that MCP servers stay connected.
    with asyncio.Runner() as runner:
        while True:
            message = _read_message(is_interactive=is_interactive)
            if message is None or message.strip() == "/exit":
                return
            if message.strip() == "/clear":
                session.clear()
                logger.info("The conversation starts again.")
            elif message.strip():
                _answer(runner, session, message, is_interactive=is_interactive)


def chat_config(name: str, overrides: Sequence[str], *, data_set: str | None, output_dir: Path) -> Config:
    """Return the settings for a model. A run, or a model in a run's folder, has those of the run's config.yaml."""
    # A config must name data, although chat reads none.
    ours = {"model.path": name, "output_dir": str(output_dir), "data.train": "unused"}
    run = _run_of(Path(name).expanduser())
    if run is None:
        if data_set:
            raise UserError(f"--set names a set of a run's data.mix, and {name} is not a run. Leave it out.")
        return validate(Config, {}, [ours, *overrides], "The overrides")

    logger.info("Using the settings in %s.", run / "config.yaml")
    recorded = load_config(run / "config.yaml")
    member = _choose_set(recorded, data_set)
    if not member.env.prompt_is_the_task:
        logger.warning("The run's environment is not played here, so prompts and tools that it adds itself are absent.")
    # The run's weights already have its adapter in them, and their folder has its chat template.
    data = member.data.model_dump(include={"system_prompt", "enable_thinking", "chat_template_kwargs"})
    values: dict[str, Any] = {
        "model": recorded.model.model_dump(include={"dtype", "trust_remote_code"}),
        "data": data | {"rendered_prompts": member.data.rendered_prompts},
        "env": member.env.model_dump(exclude={"name", "options"}),
        "sandbox": recorded.sandbox.model_dump(),
        "rollout": {"stop": recorded.rollout.stop},
        "seed": recorded.seed,
    }
    # A run that sampled nothing, or evaluated nothing, has recorded values that nobody chose.
    if any(run.glob("rollouts/step_*")):
        values["rollout"]["max_new_tokens"] = recorded.rollout.max_new_tokens
    if recorded.eval.temperature:
        values["eval"] = recorded.eval.model_dump(include={"temperature", "top_p", "top_k"})
    return validate(Config, values, [ours, *overrides], "The overrides")


def _run_of(path: Path) -> Path | None:
    """Return the run that `path` is, or whose export or checkpoint it is. Return None for any other model."""
    if not path.is_dir():
        return None
    folder = path.resolve()
    if folder.name.partition("_")[0] == "hf" and (folder / "config.json").is_file():
        run = folder.parent
    else:
        checkpoint = find_checkpoint(folder)
        if checkpoint is None and (folder / "config.yaml").is_file() and not (folder / "config.json").exists():
            raise UserError(f"The run {path} has no checkpoint. Wait for its first, or name a model's folder.")
        if checkpoint is None or checkpoint.parent.name != "checkpoints":
            return None
        run = checkpoint.parent.parent
    return run if (run / "config.yaml").is_file() else None


def _choose_set(config: Config, name: str | None) -> SetConfig:
    """Return the data set whose system prompt and tools are used. By default it is the first."""
    members = {member.name: member for member in config.data_sets}
    if name is None:
        name = next(iter(members))
        if len(members) > 1:
            logger.info("The system prompt and the tools are those of the set %s. --set names another.", name)
    if name not in members:
        known = listing(list(config.data.mix)) or "none"
        raise UserError(f"--set {name} is not in the run's data.mix, whose sets are: {known}.")
    return members[name]


def _introduce(config: Config, session: ChatSession) -> None:
    if config.data.system_prompt:
        logger.info("System prompt: %s", shorten(config.data.system_prompt, _SYSTEM_PROMPT_CHARS))
    if session.tool_names:
        logger.info("Tools, which the model calls without asking: %s", listing(session.tool_names))
    logger.info(
        "Replies have eval.temperature=%g, and up to %d tokens.", config.eval.temperature, config.rollout.max_new_tokens
    )


def _read_message(*, is_interactive: bool) -> str | None:
    """Return the next message, or None at the end of the input. On a terminal, Ctrl-C discards what was typed."""
    lines: list[str] = []
    while True:
        prompt = "... " if lines else "\n>>> "
        try:
            line = input(prompt if is_interactive else "").removesuffix("\r")
            line.encode()
        except UnicodeError:
            raise UserError(f"The input is not text in {sys.stdin.encoding}. Convert it.") from None
        except EOFError:
            if is_interactive:
                print()
            return "\n".join(lines) if lines else None
        except KeyboardInterrupt:
            if not is_interactive:
                raise
            print()
            return ""
        if not line.endswith("\\"):
            return "\n".join([*lines, line])
        lines.append(line.removesuffix("\\"))


def _answer(runner: asyncio.Runner, session: ChatSession, message: str, *, is_interactive: bool) -> None:
    """Stream the reply to one message. On a terminal, neither Ctrl-C nor a refused message ends the conversation."""
    try:
        limit = runner.run(session.say(message))
    except KeyboardInterrupt:
        if not is_interactive:
            raise
        print()
        logger.info("Stopped. That message and its reply are not part of the conversation.")
    except UserError as error:
        if not is_interactive:
            raise
        logger.error("%s", error)
    else:
        if limit:
            logger.warning("The reply was cut off by %s.", limit)


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)
