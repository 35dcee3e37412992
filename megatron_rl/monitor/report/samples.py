"""Choose what the page shows of a step's groups, within a budget of bytes."""

import base64
import functools
import html
import io
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from PIL import Image

from megatron_rl.config.secrets import without_url_secrets
from megatron_rl.monitor.report.files import RunFiles
from megatron_rl.monitor.report.rollouts import EpisodeMessage, Part, RecordedTrajectory, episode_messages
from megatron_rl.records import EpisodeResult, Group
from megatron_rl.utils.text import shorten

MAX_STEPS = 16
MAX_EVALUATIONS = 4
MAX_GROUPS = 12
"""Per step."""
MAX_STEP_BYTES = 1 << 20
"""Once a step's samples take about this much HTML, the rest of them is left out."""

_MAX_EPISODES_PER_GROUP = 16
_MAX_MESSAGE_CHARS = 12_000
_MAX_NOTE_CHARS = 2000
_MAX_NOTES = 8
_MAX_ADVANTAGES = 8
_MAX_IMAGE_SIDE = 512
_MAX_STRIP_FRAMES = 8
_MAX_FRAME_SIDE = 160
_FRAME_GAP = 2
_MAX_PNG_BYTES = 40_000
_MARKUP_BYTES = 200
"""An estimate of the HTML around each piece of text."""

_REASONING_END = "</think>"
"""Qwen3.5's template opens the reasoning in the prompt, so a reply may have only this closing tag."""
_TOOL_CALL = re.compile(r"(<tool_call>.*?(?:</tool_call>|\Z))", re.DOTALL)
"""Captures `<tool_call>...</tool_call>`, or a call that was cut off before its closing tag."""


class Piece(NamedTuple):
    """A stretch of a message that has one style. `kind` is its CSS class."""

    kind: Literal["text", "reasoning", "call", "note", "image"]
    value: str
    """The text, or the image as a data URL."""


@dataclass(frozen=True, kw_only=True)
class ShownMessage:
    """A message as the page shows it."""

    role: str
    pieces: list[Piece]
    reward: float | None = None


@dataclass(frozen=True, kw_only=True)
class ShownEpisode:
    """An episode as the page shows it. Its messages follow its group's prompt."""

    result: EpisodeResult
    messages: list[ShownMessage]

    @property
    def tokens(self) -> int:
        return sum(sequence.sampled_tokens for sequence in self.result.steps)

    @property
    def truncated(self) -> bool:
        return self.result.truncated

    @property
    def advantages(self) -> list[float]:
        """Its distinct advantages. There is one, unless each turn or each agent has its own."""
        recorded = [sequence.advantage for sequence in self.result.steps if isinstance(sequence, RecordedTrajectory)]
        return [value for value in dict.fromkeys(recorded) if value is not None][:_MAX_ADVANTAGES]

    @property
    def has_unfinished_reasoning(self) -> bool:
        reply = self.result.steps[-1].reply
        return reply is not None and not reply.finished

    @property
    def notes(self) -> list[tuple[str, str]]:
        """The name and the text of each note. URLs are masked, since a failed request's error may quote its key."""
        notes = list(self.result.steps[-1].notes.items())[:_MAX_NOTES]
        return [(name[:40], without_url_secrets(shorten(text, _MAX_NOTE_CHARS))) for name, text in notes]


@dataclass(frozen=True, kw_only=True)
class ShownGroup:
    """A group as the page shows it."""

    name: str
    title: str
    data_set: str
    reference: str
    rewards: list[float]
    """The rewards of all its scored episodes, shown or not. An episode has one for each trained agent."""
    has_unequal_rewards: bool
    size: int
    """The number of its episodes, shown or not."""
    truncated: bool
    prompt: list[ShownMessage]
    episodes: list[ShownEpisode]

    @property
    def mean(self) -> float | None:
        return fmean(self.rewards) if self.rewards else None


@dataclass(frozen=True, kw_only=True)
class ShownStep:
    """The samples of one step or evaluation."""

    label: str
    file: str
    groups: list[ShownGroup]
    has_more: bool
    """Whether the file has groups that are not shown."""


def show_step(run: RunFiles, groups: Sequence[Group], *, label: str, file: str, has_more: bool) -> ShownStep:
    """Return as many of the groups from `file` as fit in `MAX_STEP_BYTES`. `has_more` says that the file has others."""
    builder = _SampleBuilder(run, image_folder=posixpath.dirname(file))
    shown = []
    for group in groups:
        if builder.is_full:
            break
        shown.append(builder.show_group(group))
    return ShownStep(label=label, file=file, groups=shown, has_more=has_more or len(shown) < len(groups))


def spread[T](items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` evenly spaced items, including the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(index * (len(items) - 1) / (count - 1))] for index in range(count)]


class _SampleBuilder:
    """Converts one step's groups, and counts the bytes that they will take in the page."""

    def __init__(self, run: RunFiles, *, image_folder: str) -> None:
        self._run = run
        self._image_folder = image_folder
        self._bytes_left = MAX_STEP_BYTES

    @property
    def is_full(self) -> bool:
        return self._bytes_left <= 0

    def show_group(self, group: Group) -> ShownGroup:
        """Return a group with its prompt shown once, and with as many of its episodes as fit."""
        # From the best to the worst, so that a group which is too large keeps both ends.
        ranked = sorted(group.attempts, key=lambda episode: -episode.reward)
        chosen = spread(ranked, _MAX_EPISODES_PER_GROUP)
        conversations = [episode_messages(episode) for episode in chosen]
        # An episode of one turn is stored without its system message, so the longest prompt is the whole one.
        group_prompt = max((prompt for prompt, _ in conversations), key=len)
        shown_prompt = self._show_messages(group_prompt)

        shown_episodes = []
        for episode, (prompt, rest) in zip(chosen, conversations, strict=True):
            if self.is_full:
                break
            has_whole_prompt = len(episode.steps[0].conversation) > 2
            has_different_prompt = has_whole_prompt and prompt != group_prompt
            shown_episodes.append(self._show_episode(episode, prompt + rest if has_different_prompt else rest))

        return ShownGroup(
            name=group.name[-80:],
            title=group.trajectories[0].prompt[:300],
            data_set=group.data_set[:80],
            reference=shorten(group.answer or "", _MAX_NOTE_CHARS),
            rewards=[part.reward for episode in group.scored_attempts for part in episode.by_agent.values()],
            has_unequal_rewards=group.rewards_differ,
            size=len(ranked),
            truncated=any(episode.truncated for episode in ranked),
            prompt=shown_prompt,
            episodes=shown_episodes,
        )

    def _show_episode(self, episode: EpisodeResult, messages: list[EpisodeMessage]) -> ShownEpisode:
        shown = ShownEpisode(result=episode, messages=self._show_messages(messages))
        self._bytes_left -= _MARKUP_BYTES * (1 + len(episode.reward_parts))
        for _, text in shown.notes:
            self._bytes_left -= _MARKUP_BYTES + len(html.escape(text))
        return shown

    def _show_messages(self, messages: list[EpisodeMessage]) -> list[ShownMessage]:
        shown = []
        for index, message in enumerate(messages):
            if self.is_full:
                note = Piece("note", f"{len(messages) - index} more message(s) are left out.")
                shown.append(ShownMessage(role="", pieces=[note]))
                break
            pieces = self._show_parts(message.parts, message.role)
            self._bytes_left -= _MARKUP_BYTES
            shown.append(ShownMessage(role=message.role[:20], pieces=pieces, reward=message.reward))
        return shown

    def _show_parts(self, parts: list[Part], role: str) -> list[Piece]:
        pieces = []
        for part in parts:
            if self.is_full:
                pieces.append(Piece("note", "The rest is left out."))
                break
            if part.kind == "image":
                new_pieces = [_image_piece(self._run, self._image_folder, (part.value,))]
            elif part.kind == "video":
                new_pieces = _video_pieces(self._run, self._image_folder, part.frames)
            else:
                new_pieces = _text_pieces(part.value, role)
            for piece in new_pieces:
                self._bytes_left -= _MARKUP_BYTES + len(html.escape(piece.value).encode(errors="replace"))
            pieces += new_pieces
        return pieces


def _text_pieces(text: str, role: str) -> list[Piece]:
    """Split a text into pieces that are styled differently. A long one loses its middle, and a reply keeps its tags."""
    excess = len(text) - _MAX_MESSAGE_CHARS
    if excess > 0:
        half = _MAX_MESSAGE_CHARS // 2
        note = Piece("note", f"{excess:,} characters are left out.")
        return [Piece("text", text[:half]), note, *_text_pieces(text[-half:], role)]
    if role != "assistant":
        return [Piece("text", text)] if text else []

    pieces = []
    reasoning, end_tag, answer = text.rpartition(_REASONING_END)
    if end_tag:
        pieces.append(Piece("reasoning", reasoning + end_tag))
    for index, stretch in enumerate(_TOOL_CALL.split(answer)):
        is_call = index % 2 == 1  # `split` puts what it captures between the other stretches.
        if stretch:
            pieces.append(Piece("call" if is_call else "text", stretch))
    return pieces


def _video_pieces(run: RunFiles, folder: str, frames: tuple[str, ...]) -> list[Piece]:
    """Return a strip of evenly spaced frames, and a note on how many the model saw."""
    shown = tuple(spread(frames, _MAX_STRIP_FRAMES))
    return [_image_piece(run, folder, shown), Piece("note", f"A video: {len(shown)} of its {len(frames)} frames.")]


@functools.lru_cache(maxsize=64)
def _image_piece(run: RunFiles, folder: str, files: tuple[str, ...]) -> Piece:
    """Return images side by side as one data URL, or a note on why they cannot be shown.

    The images are shrunk and encoded anew, so that nothing but their pixels reaches the page.
    """
    side = _MAX_IMAGE_SIDE if len(files) == 1 else _MAX_FRAME_SIDE
    thumbnails = []
    for file in files:
        path = run.find(f"./{folder}/{file}")
        if path is None:
            return Piece("note", f"The image {file:.100} is not in the run's folder.")
        try:
            with Image.open(path, formats=("PNG", "JPEG", "WEBP", "GIF", "BMP")) as image:
                image.thumbnail((side, side))
                thumbnails.append(image.convert("RGB"))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            return Piece("note", f"The image {file:.100} cannot be read.")
    step = max(thumbnail.width for thumbnail in thumbnails) + _FRAME_GAP
    height = max(thumbnail.height for thumbnail in thumbnails)
    pixels = Image.new("RGB", (step * len(thumbnails) - _FRAME_GAP, height), "gray")
    for index, thumbnail in enumerate(thumbnails):
        pixels.paste(thumbnail, (index * step, 0))

    # Diagrams stay exact as PNG. Photographs would be several times larger than as JPEG.
    image_format = "png"
    content = _encode_image(pixels, image_format)
    if len(content) >= _MAX_PNG_BYTES:
        image_format = "jpeg"
        content = _encode_image(pixels, image_format)
    return Piece("image", f"data:image/{image_format};base64,{base64.b64encode(content).decode()}")


def _encode_image(image: Image.Image, image_format: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return buffer.getvalue()
