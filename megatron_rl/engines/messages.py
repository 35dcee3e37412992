"""These are the messages between an engine's process and its clients. They are MessagePack, so none can run code."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from msgspec import DecodeError, Raw, Struct, convert, msgpack

from megatron_rl.engines.protocol import EngineSpec
from megatron_rl.records import Generation, PlacedImage, Request
from megatron_rl.weight_sync.transports import AnyHandle
from model_bridges.weights import Entry

VERSION = 8
"""It changes with the messages or the checksums. A trainer and its servers must have the same."""


class Unreadable(ConnectionError):
    """The peer is of another release, or is not ours at all."""


class Message(Struct, tag=True): ...


class Introduce(Message):
    """The parent's first message, on which the process imports the engine's library."""

    kind: str
    variables: dict[str, str]


class Start(Message):
    spec: EngineSpec
    token: str
    log: str


class Add(Message):
    """New requests by their keys. A group's prompt and images travel once, and each request has their indices."""

    prompts: list[tuple[int, ...]]
    images: list[PlacedImage]
    requests: dict[int, tuple[Request, int, list[int]]]

    @classmethod
    def of(cls, requests: Mapping[int, Request]) -> Self:
        """Build the message, with each distinct prompt and image once."""
        prompts: dict[tuple[int, ...], int] = {}
        images: dict[PlacedImage, int] = {}
        indexed = {
            key: (
                replace(request, prompt=[], images=()),
                prompts.setdefault(tuple(request.prompt), len(prompts)),
                [images.setdefault(image, len(images)) for image in request.images],
            )
            for key, request in requests.items()
        }
        return cls(list(prompts), list(images), indexed)

    def whole(self) -> dict[int, Request]:
        """Return the requests with their prompts and images put back."""
        prompts = list(map(list, self.prompts))
        return {
            key: replace(request, prompt=prompts[prompt], images=tuple(self.images[index] for index in images))
            for key, (request, prompt, images) in self.requests.items()
        }


class Describe(Message):
    """Ask for the engine's settings. The answer also shows that it is up."""


class Locate(Message):
    """Ask which slices each worker holds. It can then be sent only those."""


class Begin(Message):
    """Start a weight sync for this job."""

    owner: str


class Attach(Message):
    """Open the transport from which `Load` receives: one handle for each worker, or one that all of them open."""

    handles: list[AnyHandle]


class Load(Message):
    """Receive one bucket of weights, and load it."""

    entries: list[Entry]


class Detach(Message):
    """Close the transport that `Attach` has opened, so that the trainer can free its buffer."""


class Commit(Message):
    """End a weight sync. The answer names the tensors whose checksums differ."""

    checksums: dict[str, int]
    seed: int
    version: int


class Sleep(Message): ...


class Abort(Message):
    """Stop sampling for the request with this key."""

    key: int


class UseTokenizer(Message):
    """It precedes the first request with stop texts, so that no other run waits for it to be parsed."""

    content: bytes
    """Of `tokenizer.json`."""


type Command = Describe | Locate | Begin | Attach | Load | Detach | Commit | Sleep | Abort | UseTokenizer


class Call(Message):
    """The engine sends an `Answer` or a `Failure` with the same key."""

    key: int
    command: Command


class Answer(Message):
    key: int
    value: Any


class Finished(Message):
    generations: dict[int, Generation]


class Heartbeat(Message):
    tokens: int
    """Sampled for this client so far."""


class Failure(Message):
    text: str
    by_user: bool
    key: int | None = None
    """Of the call that is refused; without one, the engine has ended."""


def send(connection: Any, message: Message) -> None:
    connection.send_bytes(msgpack.encode((VERSION, message), enc_hook=_pack))


def receive(connection: Any, kind: Any) -> Any:
    """Wait for a message of this type or union."""
    try:
        version, body = msgpack.decode(connection.recv_bytes(), type=tuple[int, Raw])
        if version != VERSION:
            raise Unreadable(f"The peer's messages have version {version}, and this release's {VERSION}.")
        return _decoder(kind).decode(body)
    except DecodeError as error:
        raise Unreadable(f"The peer's message cannot be read: {error}.") from None


def typed[T](value: Any, kind: type[T]) -> T:
    """Convert an answer's value to this type."""
    return convert(value, kind, dec_hook=_unpack)


@functools.cache
def _decoder(kind: Any) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(kind, dec_hook=_unpack)


def _pack(value: Any) -> Any:
    match value:
        case np.ndarray():
            return value.dtype.str, value.shape, value.tobytes()
        case np.generic():
            return value.item()
        case range():
            return value.start, value.stop
        case torch.dtype():
            return str(value).removeprefix("torch.")
    raise NotImplementedError(f"{type(value)} cannot be sent to an engine")


def _unpack(kind: Any, value: Any) -> Any:
    if kind is range:
        return range(*value)
    if kind is torch.dtype:
        return getattr(torch, value, None)
    dtype, shape, content = value
    return np.frombuffer(bytearray(content), dtype).reshape(shape)
