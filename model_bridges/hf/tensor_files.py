"""Read and write the safetensors files of a Hugging Face folder, one region of a tensor at a time."""

import json
import math
import os
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from model_bridges import slices
from model_bridges.errors import UserError
from model_bridges.runtime import io_threads
from model_bridges.slices import TensorSlice

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
SPEC_FILES = ("config.json", "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
"""The only files of a folder that an `HFModelConfig` reads."""
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
}
FLOAT_DTYPES = ("BF16", "F16", "F32")
"""The dtypes from which weights are loaded as they are."""
CHUNK = 1 << 24
"""The most elements that are in memory at once, per thread, when tensors are streamed."""
_CONVERTED_ELEMENTS = 1 << 21
"""The most elements that are converted to a file's dtype at once."""

type Reader = Callable[[str, TensorSlice], torch.Tensor]
"""Returns the values in a region of the tensor with a given name. Several threads may call it at once."""


@dataclass(frozen=True)
class TensorSpec:
    """The shape, dtype and file of a stored tensor."""

    shape: tuple[int, ...]
    dtype: str
    """The dtype's name in safetensors, such as `BF16`."""
    file: str

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class Tensors(Protocol):
    """A model's tensors, under their Hugging Face names."""

    specs: dict[str, TensorSpec]

    def read(self, name: str, region: TensorSlice) -> torch.Tensor:
        """Read a region of a tensor. A training checkpoint returns float32 master weights, whatever the spec says."""


class ChangedTensors:
    """The `Tensors` of `stored` without the `dropped` ones, and with `new` ones in float32 in its last file."""

    def __init__(self, stored: Tensors, new: Mapping[str, torch.Tensor], dropped: Collection[str] = ()) -> None:
        self._stored = stored
        self._new = new
        self.specs = {name: spec for name, spec in stored.specs.items() if name not in dropped}
        file = max(spec.file for spec in self.specs.values())
        self.specs |= {name: TensorSpec(tuple(values.shape), "F32", file) for name, values in new.items()}

    def read(self, name: str, region: TensorSlice) -> torch.Tensor:
        if name in self._new:
            return self._new[name][slices.slices(region)]
        return self._stored.read(name, region)


class SafetensorsFolder:
    """The `Tensors` in a folder with either model.safetensors, or several shards and their index."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.specs: dict[str, TensorSpec] = {}
        self._offsets: dict[str, int] = {}
        """Where each tensor starts in its file, in bytes."""
        weight_map = self._read_index()
        files = sorted(set(weight_map.values())) or [SINGLE]
        for file in files:
            self._read_header(file)
        for name, file in weight_map.items():
            if name not in self.specs:
                raise UserError(f"{folder / INDEX} lists {name}, but {file} does not hold it. Download it again.")

    def read(self, name: str, region: TensorSlice) -> torch.Tensor:
        """Return a region of a tensor. It is backed by a private memory map, or by a streaming thread's buffer."""
        spec = self.specs[name]
        has_whole_rows = bool(region) and region[1:] == slices.whole(spec.shape[1:])
        if has_whole_rows and io_threads.has_buffers():
            return self._read_rows(name, region[0])
        dtype = DTYPES[spec.dtype]
        start = self._offsets[name]
        # The file is mapped for each read, so that its pages do not pile up in the process's memory. `safe_open`
        # would also parse the header each time, which takes tens of milliseconds in a file of separate experts.
        mapped = torch.from_file(str(self.folder / spec.file), shared=False, size=start + spec.bytes, dtype=torch.uint8)
        stored = mapped[start:]
        if start % dtype.itemsize:
            # The format allows unaligned tensors, which torch cannot view in place.
            stored = stored.clone()
        return stored.view(dtype).view(spec.shape)[slices.slices(region)]

    def _read_rows(self, name: str, rows: range) -> torch.Tensor:
        """Copy rows of a tensor from its file. Into a reused buffer, that is faster than a map's page faults."""
        spec = self.specs[name]
        values = io_threads.empty((len(rows), *spec.shape[1:]), DTYPES[spec.dtype])
        row_bytes = math.prod(spec.shape[1:]) * values.itemsize
        path = self.folder / spec.file
        with path.open("rb") as file:
            file.seek(self._offsets[name] + rows.start * row_bytes)
            if file.readinto(_as_bytes(values)) != values.nbytes:
                raise UserError(f"{path} ends within {name}. Download it again.")
        return values

    def _read_index(self) -> dict[str, str]:
        """Return the file of each tensor, or nothing if the model is a single file."""
        if (self.folder / SINGLE).exists():
            return {}
        if not (self.folder / INDEX).exists():
            raise UserError(
                f"{self.folder} has neither {SINGLE} nor {INDEX}. Pickled weights (.bin, .pt) can run code and are "
                "not read: convert them to safetensors."
            )
        weight_map = read_json(self.folder / INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or not all(is_file_name(file) for file in weight_map.values()):
            raise UserError(f"{self.folder / INDEX} needs a `weight_map` from tensor names to files in its folder.")
        return weight_map

    def _read_header(self, file_name: str) -> None:
        """Add the tensors of one file to `specs`."""
        path = self.folder / file_name
        if not path.is_file():
            raise UserError(f"The shard {path} is missing, though {INDEX} lists it. Download it again.")
        try:
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    tensor = file.get_slice(name)
                    self.specs[name] = TensorSpec(tuple(tensor.get_shape()), tensor.get_dtype(), file_name)
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is damaged or incomplete ({error}). Download it again.") from None
        self._offsets |= _tensor_offsets(path)


def _tensor_offsets(path: Path) -> dict[str, int]:
    """Return the byte at which each tensor starts, in a file that the safetensors library has accepted."""
    with path.open("rb") as file:
        (header_bytes,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(header_bytes))
        data_start = file.tell()
    header.pop("__metadata__", None)
    return {name: data_start + entry["data_offsets"][0] for name, entry in header.items()}


def write_safetensors(
    folder: Path, specs: Mapping[str, TensorSpec], read: Reader, share: int = 0, shares: int = 1
) -> None:
    """Write tensors to the files that their specs name, with an index if there are several.

    Several ranks can divide the files: this call writes part number `share` of `shares`, and part 0 includes the index.
    Tensors are streamed in chunks, whereas the safetensors library would need a whole file's tensors in memory.
    """
    files: dict[str, dict[str, TensorSpec]] = defaultdict(dict)
    # Writing the wide dtypes first keeps every tensor aligned.
    for name in sorted(specs, key=lambda name: (-DTYPES[specs[name].dtype].itemsize, name)):
        files[specs[name].file][name] = specs[name]
    for file in list(files)[share::shares]:
        _write_file(folder / file, files[file], read)
    if list(files) != [SINGLE] and share == 0:
        index = {
            "metadata": {"total_size": sum(spec.bytes for spec in specs.values())},
            "weight_map": {name: specs[name].file for name in sorted(specs)},
        }
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_file(path: Path, specs: Mapping[str, TensorSpec], read: Reader) -> None:
    """Write one safetensors file, with the tensors in the order of `specs`, and flush it to disk."""
    header = _encode_header(specs)
    chunks: list[tuple[str, TensorSlice, int]] = []  # Each has its position in the file.
    position = len(header)
    for name, spec in specs.items():
        is_scalar = not spec.shape
        for region in [()] if is_scalar else slices.cut(slices.whole(spec.shape), CHUNK):
            chunks.append((name, region, position))
            position += slices.volume(region) * DTYPES[spec.dtype].itemsize

    with path.open("wb", buffering=0) as file:

        def write_chunk(chunk: tuple[str, TensorSlice, int]) -> None:
            name, region, start = chunk
            _write_values(file.fileno(), read(name, region), DTYPES[specs[name].dtype], start)

        _write_at(file.fileno(), memoryview(header), position=0)
        io_threads.run_each(write_chunk, chunks)
        os.fsync(file.fileno())


def _write_values(descriptor: int, values: torch.Tensor, dtype: torch.dtype, position: int) -> None:
    """Write values as `dtype` into an open file, from the byte `position` on."""
    if values.dtype == dtype:
        _write_at(descriptor, _as_bytes(values), position)
        return
    buffer = io_threads.empty([_CONVERTED_ELEMENTS], dtype)
    for part in values.reshape(-1).split(_CONVERTED_ELEMENTS):
        converted = buffer[: len(part)].copy_(part)
        _write_at(descriptor, _as_bytes(converted), position)
        position += converted.nbytes


def _write_at(descriptor: int, content: memoryview, position: int) -> None:
    """Write all of `content`. Several threads may do that at once, since the file's own position is not used."""
    written = 0
    while written < len(content):
        written += os.pwrite(descriptor, content[written:], position + written)


def _encode_header(specs: Mapping[str, TensorSpec]) -> bytes:
    """Return the start of a safetensors file: the header's length, then its JSON, padded to a multiple of 8 bytes."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, spec in specs.items():
        header[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [offset, offset + spec.bytes]}
        offset += spec.bytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    return struct.pack("<Q", len(encoded)) + encoded


def _as_bytes(values: torch.Tensor) -> memoryview:
    return values.reshape(-1).view(torch.uint8).numpy().data


def is_file_name(name: object) -> bool:
    """Return whether `name` is a bare file name. A name in a checkpoint must not lead out of its folder."""
    return isinstance(name, str) and name not in ("", "..") and Path(name).name == name


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or raise a `UserError` that names the file."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value
