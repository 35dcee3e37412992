"""`Media`, what images and videos have in common: where their bytes come from, and how errors name them."""

import base64
import contextlib
import itertools
import re
from pathlib import Path
from typing import Any, ClassVar, Self
from urllib.parse import unquote, urlparse

import httpx

from megatron_rl.config import DataConfig
from model_bridges.errors import UserError

DOWNLOAD_SECONDS = 60
_URL_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
"""The start of any URL, such as `https://` or `s3://`."""


class MediaError(Exception):
    """A file cannot be used. The message continues the sentence "The row has the video `a.mp4` ..."."""


class Media:
    """An image or a video in a message. It is read only when needed, and a problem raises `UserError`."""

    kind: ClassVar[str]
    """The `type` of its part of a message, and the key under which that part holds it."""

    def __init__(self, value: Any, origin: str, config: DataConfig, folder: Path = Path()) -> None:
        """`origin` names the row in errors. A relative path starts in `folder`, or else in the working directory."""
        self._origin = origin
        self._config = config
        self._name = with_article(self.kind)
        if isinstance(value, str | Path):
            self._name = f"the {self.kind} {_quote_briefly(str(value).strip())}"
        # From here on, a `str` is always an HTTP URL that has not been downloaded yet.
        self._source = self._resolve(value.strip(), folder) if isinstance(value, str) else value

    def __deepcopy__(self, _memo: object) -> Self:
        """Return this object, so that copies of a task's messages share its decoded pixels."""
        return self

    def __repr__(self) -> str:
        return f"<{self._name}>"

    @property
    def is_remote(self) -> bool:
        """Whether reading it takes a download."""
        return isinstance(self._source, str)

    @property
    def identity(self) -> int:
        """A hash that is equal for media with the same source. It is comparable only within this process."""
        return hash(self._source)

    def as_part(self) -> dict[str, Any]:
        """Return a message's part that JSON can hold, and that a data file in any folder can use."""
        return {"type": self.kind, self.kind: self._address()}

    def _address(self) -> Any:
        """Return an absolute path, an HTTP URL or a data: URL."""
        if isinstance(self._source, bytes):
            return data_url(self._source)
        return str(self._source.absolute()) if isinstance(self._source, Path) else self._source

    def _resolve(self, text: str, folder: Path) -> str | Path | bytes:
        """Return the bytes of a data: URL, an allowed HTTP URL as it is, or the path of an existing file."""
        if text.startswith("data:"):
            try:
                return base64.b64decode(text.partition(";base64,")[2])
            except ValueError:
                raise self._error("that is not base64. Fix the data: URL.") from None
        if text.startswith("file://"):
            text = unquote(urlparse(text).path)
        elif _URL_SCHEME.match(text):
            if not text.lower().startswith(("http://", "https://")):
                raise self._error("at an address that is neither http nor https. Download it, and give its path.")
            if not self._config.allow_image_urls:
                raise self._error("at a URL. If you trust this data's addresses, set data.allow_image_urls=true.")
            return text
        return self._find_file(text, folder)

    def _find_file(self, text: str, folder: Path) -> Path:
        # A data file that was written on Windows separates folders with backslashes.
        spellings = (text, text.replace("\\", "/"))
        for base, spelling in itertools.product((folder, Path()), spellings):
            # The text may be too long for a path, hold a null character, or name an unknown user's home.
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                path = Path(text).expanduser() if text.startswith("~") else base / spelling
                if path.is_file():
                    return path
        raise self._error(
            f"that is not a file, in {folder.absolute()} or from here. Correct the path; or, if the column holds no "
            f"{self.kind}s, set data.{self.kind}_key=false."
        )

    def _download(self, url: str, max_bytes: int) -> bytes:
        content = bytearray()
        try:
            with httpx.stream("GET", url, follow_redirects=True, timeout=DOWNLOAD_SECONDS) as response:
                for chunk in response.raise_for_status().iter_bytes():
                    content += chunk
                    if len(content) > max_bytes:
                        raise self._error(f"of over {max_bytes:,} bytes. Use a smaller one.")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise self._error(f"that could not be fetched ({cause}). Download it, and give its path.") from None
        return bytes(content)

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self._origin} has {self._name} {problem}")


def unwrap(value: Any, kind: str) -> Any:
    """Return the image or video inside wrappers such as `{"image_url": {"url": ...}}`, or None if they are empty."""
    keys = wrapper_keys(kind)
    while isinstance(value, dict) and value.keys() & {*keys, "type"}:
        value = next((value[key] for key in keys if value.get(key) is not None), None)
    return value


def wrapper_keys(kind: str) -> tuple[str, ...]:
    """Return the keys under which hub sets, Qwen, OpenAI and transformers wrap media, in order of preference."""
    return ("bytes", kind, f"{kind}_url", "path", "url")


def with_article(kind: str) -> str:
    return "an image" if kind == "image" else f"a {kind}"


def data_url(content: bytes) -> str:
    return f"data:;base64,{base64.b64encode(content).decode()}"


def _quote_briefly(text: str) -> str:
    return f"`{text}`" if len(text) <= 200 else f"`{text[:40]}...`"
