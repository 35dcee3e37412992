"""Decode frames of a video file with PyAV, whose wheel includes FFmpeg."""

import bisect
import contextlib
import functools
import io
import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from megatron_rl.data.media import MediaError

CONTAINERS = {
    "mov": "MP4, MOV",
    "matroska": "MKV, WebM",
    "avi": "AVI",
    "gif": "GIF",
    "mpegts": "MPEG-TS",
    "flv": "FLV",
}
"""FFmpeg's names of the accepted containers. It reads many more, such as playlists that name other files and URLs."""
_MISSING_SECONDS = 0.5
"""A file is truncated if its data ends more than this before the time that its header gives."""
_JITTER_SECONDS = 0.025
"""A frame that starts this much after a given time still counts as the frame at that time."""


class Header(NamedTuple):
    """What a file says about its video without being read to its end."""

    width: int
    height: int
    seconds: float | None
    """None if the file does not say, as in a browser's recording."""


class _Packet(NamedTuple):
    """One encoded frame."""

    pts: int
    """When it is shown, in the stream's time base."""
    number: int
    """Its position among the stream's packets, which are stored in the order of decoding."""


@dataclass(frozen=True, kw_only=True)
class _Index:
    frames: list[_Packet]
    """In the order in which they are shown, as are `keyframes` and `seconds`."""
    keyframes: list[_Packet]
    seconds: list[float]
    """When each frame is shown. The first is shown at 0."""
    fps: float
    has_pts: bool
    """Whether a decoded frame carries its packet's `pts`. Otherwise frames are counted from the file's start."""


class VideoFile:
    """A video file as a series of upright RGB frames, in which frame `i` is what a player shows at `i / fps` seconds.

    A file with a variable frame rate is thus read at its average rate. Every method may raise `MediaError`.
    """

    def __init__(self, source: Path | bytes) -> None:
        self._source = source

    def __len__(self) -> int:
        """Count the frames. This reads the whole file, but decodes nothing."""
        return len(self._index.frames)

    @property
    def fps(self) -> float:
        return self._index.fps

    @property
    def file_bytes(self) -> int:
        return self._source.stat().st_size if isinstance(self._source, Path) else len(self._source)

    @functools.cached_property
    def header(self) -> Header:
        with self._open() as (container, stream):
            entries = stream.index_entries
            if len(entries) and entries[-1].pos + entries[-1].size > self.file_bytes:
                raise _truncated()
            seconds = container.duration / av.time_base if container.duration else None
            return Header(stream.width, stream.height, seconds)

    @functools.cached_property
    def size(self) -> tuple[int, int]:
        """The width and the height of the upright frames. This decodes the first one."""
        (first,) = self.frames([0])
        return first.shape[1], first.shape[0]

    def frames(self, indices: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        """Yield the frames at these ascending indices, each as `[height, width, 3]`."""
        index = self._index
        jitter = min(_JITTER_SECONDS, 0.5 / index.fps)
        positions = [bisect.bisect_right(index.seconds, number / index.fps + jitter) - 1 for number in indices]
        with (
            self._open() as (container, stream),
            contextlib.closing(self._decode(container, stream, positions)) as decoded,
        ):
            for position, repeats in itertools.groupby(positions):
                frame = next((frame for at, frame in decoded if at == position), None)
                if frame is None or frame.is_corrupt:
                    raise MediaError(f"that is damaged at {index.seconds[position]:.1f} seconds. Fix or remove it.")
                pixels = _upright(frame)
                yield from (pixels for _ in repeats)

    def _decode(self, container: Any, stream: Any, positions: list[int]) -> Generator[tuple[int, av.VideoFrame]]:
        """Yield decoded frames with their positions, skipping the stretches that the wanted frames do not need."""
        index = self._index
        if not index.has_pts:
            yield from enumerate(container.decode(stream))
            return
        needed: set[int] = set()
        for position in positions:
            wanted = index.frames[position]
            keyframe = index.keyframes[bisect.bisect_right(index.keyframes, wanted) - 1]
            needed.update(range(keyframe.number, wanted.number + 1))

        position_of = {packet.pts: position for position, packet in enumerate(index.frames)}
        decoder = stream.codec_context
        packets = (packet for packet in container.demux(stream) if packet.size)
        for is_needed, stretch in itertools.groupby(enumerate(packets), key=lambda item: item[0] in needed):
            if not is_needed:
                continue
            # None makes the decoder give up the frames that it holds back for reordering.
            for packet in itertools.chain((packet for _, packet in stretch), [None]):
                for frame in decoder.decode(packet):
                    yield position_of.get(frame.pts, -1), frame
            decoder.flush_buffers()

    @functools.cached_property
    def _index(self) -> _Index:
        """List the frames from their packets. Many headers have no frame count, or a wrong one."""
        frames = []
        keyframes = []
        with self._open() as (container, stream):
            # AVI stores no presentation times, and those that FFmpeg makes up are wrong for reordered frames.
            has_pts = container.format.name != "avi"
            numbers = itertools.count()
            video_end = 0
            file_end = 0.0
            for packet in container.demux():
                start = packet.pts if has_pts else packet.dts
                if not packet.size or (start is None and packet.stream is not stream):
                    continue
                if start is None:
                    raise MediaError("whose frames have no timestamps. Convert it to MP4.")
                end = start + (packet.duration or 0)
                file_end = max(file_end, float(end * packet.time_base))
                if packet.stream is not stream:
                    continue
                entry = _Packet(start, next(numbers))
                if packet.is_keyframe:
                    keyframes.append(entry)
                # Trimming an MP4 without encoding it again keeps hidden frames, which later ones are decoded from.
                if not packet.is_discard:
                    frames.append(entry)
                    video_end = max(video_end, end)
            if file_end + _MISSING_SECONDS < _declared_seconds(container, stream):
                raise _truncated()
            tick = float(stream.time_base)
            declared_fps = float(stream.average_rate or 0)

        keyframes.sort()
        # A recording of a stream may start with frames that depend on a keyframe before its start.
        frames = sorted(frame for frame in frames if keyframes and frame >= keyframes[0])
        if not frames:
            raise MediaError("without frames. Replace or remove it.")
        seconds = [(frame.pts - frames[0].pts) * tick for frame in frames]
        duration = max((video_end - frames[0].pts) * tick, tick)
        # The declared rate is exact where times are rounded, but with a variable rate it may be only nominal.
        is_declared_right = abs(declared_fps * duration - len(frames)) < 1.5
        fps = declared_fps if declared_fps and is_declared_right else len(frames) / duration
        return _Index(frames=frames, keyframes=keyframes, seconds=seconds, fps=fps, has_pts=has_pts)

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        """Open the container and its video stream. FFmpeg's errors inside the block become `MediaError` too."""
        try:
            with contextlib.ExitStack() as stack:
                # FFmpeg gets an open file, since it would take a name with a colon for a URL.
                source = self._source
                file = stack.enter_context(source.open("rb") if isinstance(source, Path) else io.BytesIO(source))
                options = {"format_whitelist": ",".join(CONTAINERS)}
                try:
                    container = stack.enter_context(av.open(file, "r", container_options=options))
                except (av.FFmpegError, OSError):
                    names = ", ".join(CONTAINERS.values())
                    raise MediaError(
                        f"that is damaged or truncated, or is none of {names}. Fix or remove it."
                    ) from None
                # A song's cover is a video stream too.
                cover = av.stream.Disposition.attached_pic
                streams = [stream for stream in container.streams.video if not stream.disposition & cover]
                if not streams:
                    raise MediaError("that has no video track. Replace or remove it.")
                if streams[0].codec_context is None:
                    raise MediaError("in a codec that FFmpeg cannot decode. Convert it to H.264.")
                yield container, streams[0]
        except (av.FFmpegError, OSError) as error:
            raise MediaError(f"that cannot be read ({error.strerror}). Fix or remove it.") from None


def _declared_seconds(container: Any, stream: Any) -> float:
    """Return how long the header says that the file is, or 0 if that is no evidence of a truncation."""
    if container.format.name == "avi":
        # For a truncated AVI, FFmpeg shortens the duration but keeps the frame count.
        return float(stream.frames * stream.time_base)
    if container.format.name.startswith("mov"):
        return 0.0  # `VideoFile.header` has checked its index of frames, which is exact.
    return (container.duration or 0) / av.time_base


def _truncated() -> MediaError:
    return MediaError("that is truncated: it ends earlier than its header says. Copy or download it again.")


def _upright(frame: av.VideoFrame) -> NDArray[np.uint8]:
    """Return a frame as 8-bit RGB, turned and mirrored as its display matrix says."""
    pixels = np.asarray(frame.to_ndarray(format="rgb24"), dtype=np.uint8)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    # A stored pixel at (x, y) is shown at (a * x + c * y, b * x + d * y).
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), dtype=np.int32).tolist()
    if abs(b) > abs(a):
        return pixels.swapaxes(0, 1)[:: -1 if b < 0 else 1, :: -1 if c < 0 else 1]
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
