"""This module chooses what the page shows of a step's groups, within a budget of bytes."""

import base64
import functools
import html
import io
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from PIL import Image

from megatron_rl.config.secrets import without_url_secrets
from megatron_rl.monitor.report.files import RunFiles
from megatron_rl.monitor.report.rollouts import Turn, episode_turns
from megatron_rl.records import EpisodeResult, Group
from megatron_rl.utils.text import shorten

STEPS, EVALUATIONS, GROUPS, EPISODES = 16, 4, 12, 16
STEP_BYTES = 1 << 20
MESSAGE_CHARS, NOTE_CHARS, NOTES = 12_000, 2000, 8
IMAGE_PIXELS = 512
_MARKUP_BYTES = 200
# Qwen3.5's template opens the reasoning in the prompt, so a reply may have only the closing tag.
_REASONING_END, _CALL = "</think>", re.compile(r"(<tool_call>.*?(?:</tool_call>|\Z))", re.DOTALL)


@dataclass(frozen=True)
class Shown:
    """A message. Each piece is a kind (`text`, `reasoning`, `call`, `note` or `image`) and text or a data URL."""

    role: str
    pieces: list[tuple[str, str]]
    reward: float | None = None


@dataclass(frozen=True)
class ShownEpisode:
    attempt: EpisodeResult
    messages: list[Shown]

    @property
    def tokens(self) -> int:
        return sum(step.sampled_tokens for step in self.attempt.steps)

    @property
    def truncated(self) -> bool:
        return any(step.truncated for step in self.attempt.steps)

    @property
    def advantages(self) -> list[float]:
        """One, unless its turns have their own."""
        found = (getattr(step, "advantage", None) for step in self.attempt.steps)
        return [value for value in dict.fromkeys(found) if value is not None][:NOTES]

    @property
    def is_unfinished(self) -> bool:
        reply = self.attempt.steps[-1].reply
        return reply is not None and not reply.finished

    @property
    def notes(self) -> list[tuple[str, str]]:
        """A failed request's error often quotes its address, with the key."""
        notes = list(self.attempt.steps[-1].notes.items())[:NOTES]
        return [(name[:40], without_url_secrets(shorten(text, NOTE_CHARS))) for name, text in notes]


@dataclass
class ShownGroup:
    name: str
    title: str
    rewards: list[float]
    """The rewards of all its scored episodes, shown or not."""
    size: int
    data_set: str
    reference: str
    truncated: bool
    prompt: list[Shown]
    episodes: list[ShownEpisode] = field(default_factory=list)

    @property
    def mean(self) -> float | None:
        return fmean(self.rewards) if self.rewards else None


def spread[T](items: Sequence[T], most: int) -> list[T]:
    """At most `most` items, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]


class StepSamples:
    def __init__(self, run: RunFiles, label: str, file: str, groups: Sequence[Group], has_more: bool) -> None:
        self.label, self.file, self.has_more = label, file, has_more
        self._run, self._room = run, STEP_BYTES
        self.groups: list[ShownGroup] = []
        for group in groups:
            if self._room <= 0:
                self.has_more = True
                break
            self.groups.append(self._group(group))

    def _group(self, group: Group) -> ShownGroup:
        attempts = group.attempts
        # From the best to the worst, so that a group which is too large keeps both ends.
        chosen = spread(sorted(attempts, key=lambda attempt: -attempt.reward), EPISODES)
        episodes = [episode_turns(attempt.steps) for attempt in chosen]
        prompt = max((head for head, _ in episodes), key=len)
        shown = ShownGroup(
            name=group.name[-80:],
            title=group.trajectories[0].prompt[:300],
            rewards=[attempt.reward for attempt in group.scored_attempts],
            size=len(attempts),
            data_set=group.data_set[:80],
            reference=shorten(group.answer or "", NOTE_CHARS),
            truncated=any(trajectory.truncated for trajectory in group.trajectories),
            prompt=list(self._messages(prompt)),
        )
        for attempt, (head, rest) in zip(chosen, episodes, strict=True):
            if self._room <= 0:
                break
            differs = head != prompt and len(attempt.steps[0].conversation) > 2
            shown.episodes.append(ShownEpisode(attempt, list(self._messages(head + rest if differs else rest))))
            self._room -= _MARKUP_BYTES * (1 + len(attempt.reward_parts))
            self._room -= sum(_MARKUP_BYTES + len(html.escape(text)) for _, text in shown.episodes[-1].notes)
        return shown

    def _messages(self, turns: list[Turn]) -> Iterator[Shown]:
        for index, turn in enumerate(turns):
            if self._room <= 0:
                yield Shown("", [("note", f"{len(turns) - index} more message(s) are left out.")])
                return
            pieces: list[tuple[str, str]] = []
            for kind, value in turn.parts:
                if self._room <= 0:
                    pieces.append(("note", "The rest is left out."))
                    break
                new = (
                    [_image(self._run, posixpath.dirname(self.file), value)]
                    if kind == "image"
                    else list(_text(value, turn.role))
                )
                self._room -= sum(_MARKUP_BYTES + len(html.escape(text).encode(errors="replace")) for _, text in new)
                pieces += new
            self._room -= _MARKUP_BYTES
            yield Shown(turn.role[:20], pieces, turn.reward)


def _text(text: str, role: str) -> Iterator[tuple[str, str]]:
    """Split a message into pieces that are styled differently. A reply's pieces keep their tags."""
    if (extra := len(text) - MESSAGE_CHARS) > 0:
        yield "text", text[: MESSAGE_CHARS // 2]
        yield "note", f"{extra:,} characters are left out."
        yield from _text(text[-MESSAGE_CHARS // 2 :], role)
    elif role == "assistant":
        reasoning, end, rest = text.rpartition(_REASONING_END)
        if end:
            yield "reasoning", reasoning + end
        yield from (("call" if n % 2 else "text", piece) for n, piece in enumerate(_CALL.split(rest)) if piece)
    elif text:
        yield "text", text


@functools.lru_cache(maxsize=64)
def _image(run: RunFiles, folder: str, file: str) -> tuple[str, str]:
    """An image as a data URL, or a note on why not. It is redrawn small, so that only pixels reach the page."""
    if (path := run.find(f"./{folder}/{file}")) is None:
        return "note", f"The image {file:.100} is not in the run's folder."
    try:
        with Image.open(path, formats=("PNG", "JPEG", "WEBP", "GIF", "BMP")) as image:
            image.thumbnail((IMAGE_PIXELS, IMAGE_PIXELS))
            pixels = image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return "note", f"The image {file:.100} cannot be read."
    pixels.info.clear()
    # Diagrams stay exact as PNG; photographs would be several times larger.
    for kind in ("png", "jpeg"):
        pixels.save(encoded := io.BytesIO(), kind)
        if encoded.tell() < 40_000:
            break
    return "image", f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
