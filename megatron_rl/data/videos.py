"""Load, check and sample the videos that data sets and environments supply: files, and lists of frames."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, override

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError

from megatron_rl.config import DataConfig
from megatron_rl.data.media import Media, MediaError, unwrap, wrapper_keys
from megatron_rl.data.pictures import Picture, placed
from megatron_rl.records import PlacedImage

if TYPE_CHECKING:
    from megatron_rl.data.video_files import VideoFile
    from model_bridges.hf.videos import VideoFormat

type _Seconds = Annotated[float, Field(ge=0, lt=1e9)]


class VideoOptions(BaseModel, extra="allow"):
    """What a row may say beside one video. All names but `timestamps` are those of verl and qwen-vl-utils."""

    fps: float | None = Field(default=None, gt=0, lt=1e6, validation_alias=AliasChoices("sample_fps", "fps"))
    """Replaces `data.video_fps`."""
    nframes: PositiveInt | None = None
    """Take this many frames, whatever the frame rate."""
    min_frames: PositiveInt | None = None
    max_frames: PositiveInt | None = None
    video_start: _Seconds = 0
    video_end: _Seconds | None = None
    timestamps: list[_Seconds] | None = None
    """The time of each frame in a list of frames."""


@dataclass(frozen=True, kw_only=True)
class Clip:
    """The frames of a video that the model sees."""

    indices: list[int]
    timestamps: list[float]
    """The time of each of those frames, in seconds."""
    rows: int
    columns: int
    """With `rows`, the tokens of each pair of frames."""


class Video(Media):
    """A video given as a path, a URL, a file's bytes or a list of images, alone or in a dict with `VideoOptions`.

    `estimate` reads only a header, `clip` lists the frames, and `resized` decodes those that the model sees.
    """

    kind = "video"

    def __init__(self, value: Any, origin: str, config: DataConfig, folder: Path = Path()) -> None:
        source = unwrap(value, self.kind)
        super().__init__(source, origin, config, folder)
        try:
            self.options = VideoOptions.model_validate(_options_in(value))
        except ValidationError as error:
            problem = error.errors()[0]
            raise self._error(f"with a bad `{problem['loc'][0]}`: {problem['msg']}.") from None

        self._pictures: list[Picture] = []
        if isinstance(source, list | tuple) and source:
            self._pictures = [Picture(unwrap(frame, Picture.kind), origin, config, folder) for frame in source]
        elif not isinstance(self._source, str | Path | bytes):
            raise self._error(f"that is {source!r:.60}. Give a path, a file's bytes, a data: URL or a list of frames.")
        timestamps = self.options.timestamps
        if timestamps is not None and (len(timestamps) != len(self._pictures) or timestamps != sorted(timestamps)):
            raise self._error("with bad `timestamps`. Give a list of frames, and one time for each in rising order.")
        self._fps = self.options.fps or config.video_fps
        self._clip: Clip | None = None
        self._resized: list[PlacedImage] | None = None

    @property
    @override
    def is_remote(self) -> bool:
        return super().is_remote or any(picture.is_remote for picture in self._pictures)

    @property
    @override
    def identity(self) -> int:
        frames = tuple(picture.identity for picture in self._pictures)
        return hash((frames or self._source, self.options.model_dump_json()))

    @override
    def as_part(self) -> dict[str, Any]:
        part = super().as_part() | self.options.model_dump(exclude_defaults=True)
        if self._pictures:
            part["fps"] = self._fps  # Their timestamps follow from it.
        return part

    def estimate(self) -> tuple[int, int]:
        """Check a header, and return about how many frames the model sees, and how many pixels each has as stored."""
        if self._pictures:
            frames = len(self._pictures)
            pixels = math.prod(self._pictures[0].size)
        else:
            with self._naming_errors():
                header = self._file.header
            frames = math.ceil((header.seconds or self._config.max_video_seconds) * self._fps)
            pixels = header.width * header.height
        wanted = self.options.nframes or max(frames, self.options.min_frames or 0)
        return min(wanted, self._config.max_video_frames), pixels

    def clip(self, video_format: "VideoFormat") -> Clip:
        """Choose the frames that the model sees, and their size. The result of the first call is cached."""
        if self._clip is None:
            with self._naming_errors():
                self._clip = self._choose_frames(video_format)
        return self._clip

    def resized(self, video_format: "VideoFormat") -> list[PlacedImage]:
        """Return the clip's pairs of frames, resized for the model. The result of the first call is cached."""
        if self._resized is None:
            clip = self.clip(video_format)
            with self._naming_errors():
                # Each frame is resized as soon as it is decoded, so only one is ever held at its full size.
                frames = [video_format.resize(frame, clip.rows, clip.columns) for frame in self._frames(clip.indices)]
            self._resized = [placed(np.stack(pair), video_format.shape.cell) for pair in video_format.pairs(frames)]
        return self._resized

    def _choose_frames(self, video_format: "VideoFormat") -> Clip:
        options = self.options
        times = self._frame_times()
        end = math.inf if options.video_end is None else options.video_end
        in_range = [index for index, time in enumerate(times) if options.video_start <= time <= end]
        if not in_range:
            raise self._error(f"of {times[-1]:.1f} seconds, with no frame from `video_start` to `video_end`. Fix them.")

        if self._pictures:
            wanted = len(in_range)  # The frames of a list have been sampled already.
            height, width = self._pictures[0].pixels().shape[:2]
        else:
            wanted = int(len(in_range) / self._file.fps * self._fps)
            width, height = self._file.size
        most_frames = options.nframes or options.max_frames or self._config.max_video_frames
        limits = replace(
            video_format,
            least_frames=options.nframes or options.min_frames or video_format.least_frames,
            most_frames=min(most_frames, self._config.max_video_frames, video_format.most_frames),
        )
        indices = [in_range[index] for index in limits.frame_indices(len(in_range), wanted=wanted)]
        rows, columns = video_format.grid(len(indices), height, width)
        return Clip(indices=indices, timestamps=[times[index] for index in indices], rows=rows, columns=columns)

    def _frame_times(self) -> list[float]:
        """Return the time of every frame, in seconds."""
        if self._pictures:
            return self.options.timestamps or [index / self._fps for index in range(len(self._pictures))]
        file = self._file
        self._check_seconds(len(file) / file.fps)
        return [index / file.fps for index in range(len(file))]

    def _frames(self, indices: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        if self._pictures:
            return (self._pictures[index].pixels() for index in indices)
        return self._file.frames(indices)

    @functools.cached_property
    def _file(self) -> "VideoFile":
        """The video's file, whose size and header are within the limits."""
        from megatron_rl.data.video_files import VideoFile  # Only a run with video files loads FFmpeg.

        config = self._config
        if isinstance(self._source, str):
            self._source = self._download(self._source, config.max_video_bytes)
        file = VideoFile(self._source)
        if file.file_bytes > config.max_video_bytes:
            raise self._over_limit(f"{file.file_bytes:,} bytes", "max_video_bytes")
        header = file.header
        if header.width * header.height > config.max_image_pixels:
            raise self._over_limit(f"{header.width} x {header.height} pixels", "max_image_pixels")
        self._check_seconds(header.seconds or 0)
        return file

    def _check_seconds(self, seconds: float) -> None:
        if seconds > self._config.max_video_seconds:
            raise self._over_limit(f"{seconds:,.1f} seconds", "max_video_seconds")

    def _over_limit(self, amount: str, key: str) -> Exception:
        limit = getattr(self._config, key)
        return self._error(f"of {amount}, which is over data.{key} ({limit:,}). Cut it down, or raise the limit.")

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        """Turn a problem with the file into a `UserError` that names the row."""
        try:
            yield
        except MediaError as error:
            raise self._error(str(error)) from None

    @override
    def _address(self) -> Any:
        return [picture.as_part()[Picture.kind] for picture in self._pictures] or super()._address()


def _options_in(value: Any) -> dict[str, Any]:
    """Return the keys that the dicts around a video have beside it. Parquet fills absent keys with None."""
    options: dict[str, Any] = {}
    keys = wrapper_keys(Video.kind)
    while isinstance(value, dict):
        options |= {key: item for key, item in value.items() if key not in (*keys, "type") and item is not None}
        value = next((value[key] for key in keys if value.get(key) is not None), None)
    return options
