"""A `Picture` is an image given as a path, a URL, bytes or pixels. Only its header is read until it is needed."""

import base64
import contextlib
import functools
import hashlib
import io
import re
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlparse

import httpx
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from megatron_rl.config import DataConfig
from megatron_rl.records import PlacedImage
from model_bridges.errors import UserError

# Pillow reads many more, some by starting other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
MAX_DOWNLOAD_BYTES = 1 << 27
DOWNLOAD_SECONDS = 60
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_in_use = weakref.WeakValueDictionary[str, NDArray[np.uint8]]()
"""Pixels by digest. Equal images are one array, which then travels between processes once."""
# data.max_image_pixels takes its place.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class Drawing:
    """A generated image, which is made only on the rank that shows it."""

    name: str
    size: tuple[int, int]
    draw: Callable[[], Image.Image] = field(compare=False)


class Picture:
    def __init__(self, value: Any, origin: str, config: DataConfig, folder: Path = Path()) -> None:
        """A relative path is looked for in `folder`, and then in the working directory."""
        self._origin, self._config = origin, config
        self._name = f"the image {_brief(str(value).strip())}" if isinstance(value, str | Path) else "an image"
        self._source = self._locate(value.strip(), folder) if isinstance(value, str) else value
        if not isinstance(self._source, str | Path | bytes | Image.Image | Drawing):
            raise UserError(f"{origin} has {value!r:.60} for an image. Give a path, a file's bytes or a data: URL.")
        self._resized: PlacedImage | None = None

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<{self._name}>"

    @property
    def is_remote(self) -> bool:
        return isinstance(self._source, str)

    @property
    def identity(self) -> int:
        """A hash that is equal for two mentions of one image, within this process."""
        return hash(self._source.tobytes() if isinstance(self._source, Image.Image) else self._source)

    @functools.cached_property
    def size(self) -> tuple[int, int]:
        """The width and the height as they are stored, which a rotation in the EXIF data may swap."""
        if isinstance(self._source, Drawing):
            return self._source.size
        with self._opened() as image:
            return image.size

    @functools.cached_property
    def full(self) -> Image.Image:
        return self._decode()

    def resized(self, grid_of: Callable[[int, int], tuple[int, int]], cell: int) -> PlacedImage:
        """The image resized to `grid_of(height, width)` rows and columns of tokens. Only the result is kept."""
        if self._resized is None:
            image = vars(self).get("full") or self._decode()
            rows, columns = grid_of(image.height, image.width)
            pixels = np.array(image.resize((columns * cell, rows * cell), Image.Resampling.BICUBIC))
            self._resized = placed(pixels, cell)
        return self._resized

    def _decode(self) -> Image.Image:
        with self._opened() as image:
            return _as_shown(image)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        if isinstance(self._source, str):
            self._source = self._download(self._source)
        source = self._source.draw() if isinstance(self._source, Drawing) else self._source
        limit = self._config.max_image_pixels
        too_large = f"is over data.max_image_pixels ({limit:,}). Scale it down, or raise the limit."
        try:
            with contextlib.ExitStack() as stack:
                if not isinstance(source, Image.Image):
                    file = io.BytesIO(source) if isinstance(source, bytes) else source
                    source = stack.enter_context(Image.open(file, formats=FORMATS))
                if source.width * source.height > limit:
                    raise self._error(f"of {source.width} x {source.height} pixels, which {too_large}")
                if not source.width * source.height:
                    raise self._error("of no pixels. Mend it.")
                yield source
        except UserError:
            raise
        except Image.DecompressionBombError:
            raise self._error(f"that {too_large}") from None
        except Image.UnidentifiedImageError:
            raise self._error(f"that is damaged, or is none of {', '.join(FORMATS)}. Mend or remove it.") from None
        except Exception as error:  # Each decoder has its own types for a broken file.
            raise self._error(f"that cannot be read ({error}). Mend or remove it.") from None

    def _locate(self, text: str, folder: Path) -> str | Path | bytes:
        if text.startswith("data:"):
            try:
                return base64.b64decode(text.partition(";base64,")[2])
            except ValueError:
                raise self._error("that is not base64. Mend it.") from None
        if text.startswith("file://"):
            text = unquote(urlparse(text).path)
        elif _ADDRESS.match(text):
            if not text.lower().startswith(("http://", "https://")):
                raise self._error("at an address that is neither http nor https. Download it, and give its path.")
            if not self._config.allow_image_urls:
                raise self._error("at a URL. If you trust this data's addresses, set data.allow_image_urls=true.")
            return text
        # A file that was written on Windows parts its folders with backslashes.
        for path in (place / name for place in (folder, Path()) for name in (text, text.replace("\\", "/"))):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                if (path := Path(text).expanduser() if text.startswith("~") else path).is_file():
                    return path
        raise self._error(
            f"that is not a file, in {folder.absolute()} or from here. Correct the path; or, if the column holds no "
            "images, set data.image_key=false."
        )

    def _download(self, url: str) -> bytes:
        content = bytearray()
        try:
            with httpx.stream("GET", url, follow_redirects=True, timeout=DOWNLOAD_SECONDS) as response:
                for chunk in response.raise_for_status().iter_bytes():
                    content += chunk
                    if len(content) > MAX_DOWNLOAD_BYTES:
                        raise self._error(f"of over {MAX_DOWNLOAD_BYTES:,} bytes. Use a smaller one.")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise self._error(f"that could not be fetched ({cause}). Download it, and give its path.") from None
        return bytes(content)

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self._origin} has {self._name} {problem}")


def placed(pixels: NDArray[np.uint8], cell: int) -> PlacedImage:
    """Place `[height, width, 3]` pixels at the start of a sequence. The sides must be multiples of `cell`."""
    digest = hashlib.sha256(f"{pixels.shape}".encode() + pixels.tobytes()).hexdigest()[:32]
    return PlacedImage(0, len(pixels) // cell, pixels.shape[1] // cell, _in_use.setdefault(digest, pixels), digest)


def _as_shown(image: Image.Image) -> Image.Image:
    """The image upright, in 8-bit RGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow would clip these at 255, which leaves a 16-bit image all but white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode.startswith("I;16") else next((n for n in (1, 255) if values.max() <= n), 65535)
        image = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _brief(text: str) -> str:
    return f"`{text}`" if len(text) <= 200 else f"`{text[:40]}...`"
