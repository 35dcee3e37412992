"""Decide which of a row's columns hold its prompt, its answer, and anything else that the model should see."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from megatron_rl.config import DataConfig
from megatron_rl.data.choices import find_choice_columns
from megatron_rl.data.row_media import column_media, find_media_column
from megatron_rl.data.rows import (
    ANSWER_NAMES,
    CONVERSATION_NAMES,
    PROMPT_NAMES,
    Row,
    RowError,
    as_text,
    lookup,
    normalize_name,
)

_FALLBACK_PROMPT_NAMES = (*CONVERSATION_NAMES, "question_content", "problem_description")
"""Tried if a row has none of `PROMPT_NAMES`. The last two are LiveCodeBench's and LeetCode's."""
_SYSTEM_NAMES = ("system", "system_prompt", "system_message")
PASSAGE_NAMES = ("context", "passage", "paragraph", "article", "document", "story")
"""Columns that hold a text which the question is about."""
_CONTEXT_NAMES = (
    *PASSAGE_NAMES,
    "documents",
    "body",
    "question_body",
    "instruction",
    "input",
    "starter_code",
    "functions",
)
"""Columns that usually belong in the prompt. Only the data's author knows where, so they are reported and not added."""
_UNSUPPORTED_MEDIA_NAME = re.compile(r"audios?(_(path|url|file)s?)?")
"""A column such as `audio`, `audios` or `audio_path`."""


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The role of each column in rows that have the same column names. Candidates are in order of preference."""

    prompts: tuple[str, ...]
    answers: tuple[str, ...]
    image: str | None
    video: str | None
    system: str | None
    history: str | None
    tools: str | None
    context: tuple[str, ...]
    choices: tuple[str, ...]
    unsupported_media: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        """All columns that have a role."""
        single = [name for name in (self.image, self.video, self.system, self.history, self.tools) if name]
        return [*self.prompts, *self.answers, *single, *self.context, *self.choices, *self.unsupported_media]

    def media(self, row: Row) -> dict[str, list[Any]]:
        """Return what the row's image column and video column hold, by kind."""
        return {"image": column_media(row, self.image, "image"), "video": column_media(row, self.video, "video")}

    def prompt_columns(self, row: Row) -> tuple[str, ...]:
        """Return the column that holds this row's prompt, or the two columns of Alpaca's `instruction` and `input`."""
        if len(self.prompts) == 1:
            return self.prompts
        if not self.prompts:
            raise RowError(
                f"has no prompt: its columns are {', '.join(row) or 'none'}, and none is called "
                f"{', '.join(PROMPT_NAMES)}. Set data.prompt_key to the column that holds it."
            )
        filled = [name for name in self.prompts if as_text(row[name])]
        if not filled:
            return self.prompts[:1]  # The caller reports that it is empty.
        # A conversation beside plain text was built from that text, as verl's preprocessing scripts do.
        conversations = [name for name in filled if isinstance(row[name], list)]
        candidates = conversations or filled
        first = candidates[0]
        if all(row[name] == row[first] for name in candidates):
            return (first,)
        if not conversations and [normalize_name(name) for name in candidates] == ["instruction", "input"]:
            return tuple(candidates)
        raise RowError(
            f"has more than one column that may be the prompt: {', '.join(candidates)}. Set data.prompt_key."
        )

    def filled_answers(self, row: Row) -> list[str]:
        """Return the answer columns that are not empty in this row."""
        return [name for name in self.answers if as_text(lookup(row, name))]


def ignored_columns(config: DataConfig) -> frozenset[str]:
    """Return the names in `data.ignore_columns`, normalized."""
    return frozenset(map(normalize_name, config.ignore_columns))


def find_columns(names: Iterable[str], config: DataConfig) -> Columns:
    """Return the roles of the columns with these names. The keys in `config` override the search by name."""
    ignored = ignored_columns(config)
    return _find_columns(
        tuple(names), config.prompt_key, config.answer_key, config.image_key, config.video_key, ignored
    )


@functools.lru_cache(maxsize=1024)
def _find_columns(
    all_names: tuple[str, ...],
    prompt_key: str | None,
    answer_key: str | None,
    image_key: str | bool | None,
    video_key: str | bool | None,
    ignored: frozenset[str],
) -> Columns:
    names = [name for name in all_names if normalize_name(name) not in ignored]
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(normalize_name(name), []).append(name)

    def present(candidates: Iterable[str]) -> tuple[str, ...]:
        """Return the candidates that the row has, as the row spells them."""
        return tuple(name for candidate in candidates for name in spellings.get(candidate, ()))

    prompts = (prompt_key,) if prompt_key else present(PROMPT_NAMES)
    if not prompts:
        prompts = present(_FALLBACK_PROMPT_NAMES)[:1]
    answers: tuple[str, ...]
    if answer_key:
        answers = (answer_key,)
    else:
        # These keep our spelling, because they may be nested. `lookup` finds them under any other.
        answers = tuple(name for name in ANSWER_NAMES if name in spellings or name.partition(".")[0] in spellings)
    taken = {normalize_name(name) for name in (*prompts, *answers)}

    def unused(candidates: Iterable[str]) -> tuple[str, ...]:
        return present(name for name in candidates if name not in taken)

    def first_unused(candidates: Iterable[str]) -> str | None:
        return next(iter(unused(candidates)), None)

    remaining = [name for name in names if normalize_name(name) not in taken and name != image_key]
    return Columns(
        prompts=prompts,
        answers=answers,
        image=find_media_column("image", [name for name in names if name != video_key], image_key),
        video=find_media_column("video", remaining, video_key),
        system=first_unused(_SYSTEM_NAMES),
        history=first_unused(["history"]),
        tools=first_unused(["tools"]),
        context=unused(_CONTEXT_NAMES),
        choices=find_choice_columns(remaining),
        unsupported_media=tuple(name for name in remaining if _UNSUPPORTED_MEDIA_NAME.fullmatch(normalize_name(name))),
    )
