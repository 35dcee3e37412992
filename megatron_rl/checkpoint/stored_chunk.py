"""Read the values of a chunk straight from its file, and check them against its checksum.

A chunk is the zip archive that `torch.save` writes. It holds a pickle that describes the tensor, and a record with the
tensor's bytes. `torch.load` would copy those several times, could not read a part, and would not check the checksums.
"""

import io
import math
import os
import struct
import threading
import zipfile
import zlib
from array import array
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from megatron_rl.checkpoint.manifest import Chunk, DamagedCheckpoint
from model_bridges import slices
from model_bridges.runtime import io_threads
from model_bridges.slices import TensorSlice

BLOCK_BYTES = 1 << 20
"""Values are read and checked in blocks of this size, which stay in the CPU's cache between the two."""
_LOCAL_HEADER = struct.Struct("<26xHH")
"""What precedes a record in a zip archive. It ends with the lengths of two more fields, which follow it."""
_UNPICKLING = threading.Lock()
"""`torch.load` has global state and lazy imports. A race in those must not make a sound checkpoint look damaged."""


class _Record(NamedTuple):
    """A chunk's values in its archive. `start` and `size` are in bytes."""

    dtype: torch.dtype
    start: int
    size: int
    checksum: int


class StoredChunk:
    """A chunk of the tensor `key` in a checkpoint's folder. Several threads may use it at once.

    The methods raise `DamagedCheckpoint`. Every byte that `read` returns was checked as it was read.
    """

    def __init__(self, folder: Path, key: str, chunk: Chunk) -> None:
        self._path = folder / chunk.file
        self._key = key
        self._chunk = chunk
        self._record: _Record | None = None
        self._checksums: array[int] | None = None
        """Element N is the checksum of the first N blocks. They are known once the whole chunk has been checked."""
        self._lock = threading.Lock()

    def verify(self) -> None:
        """Check the whole chunk, unless that has been done."""
        with self._lock:
            if self._checksums is None:
                block = bytearray(min(BLOCK_BYTES, self._find_record().size))
                self._read_all_blocks(memoryview(block))

    def read(self, region: TensorSlice) -> Tensor:
        """Return a region of the whole tensor that lies within this chunk. Only the blocks with its rows are read."""
        record = self._find_record()
        rows, *other_sides = slices.within(region, self._chunk.region)
        row_shape = self._chunk.shape[1:]
        row_bytes = math.prod(row_shape) * record.dtype.itemsize
        start = rows.start * row_bytes
        stop = rows.stop * row_bytes

        blocks = range(start // BLOCK_BYTES, math.ceil(stop / BLOCK_BYTES))
        blocks_start = blocks.start * BLOCK_BYTES
        blocks_stop = min(blocks.stop * BLOCK_BYTES, record.size)
        content = io_threads.empty([blocks_stop - blocks_start], torch.uint8)
        if len(content) == record.size:
            self._read_all_blocks(content.numpy().data)
        else:
            self.verify()
            assert self._checksums is not None
            before = self._checksums[blocks.start]
            self._read_blocks(blocks, content.numpy().data, before=before, expected=self._checksums[blocks.stop])
        whole_rows = content[start - blocks_start : stop - blocks_start].view(record.dtype).view(-1, *row_shape)
        return whole_rows[:, *other_sides]

    def _read_all_blocks(self, target: memoryview) -> None:
        record = self._find_record()
        blocks = range(math.ceil(record.size / BLOCK_BYTES))
        self._checksums = self._read_blocks(blocks, target, before=0, expected=record.checksum)

    def _read_blocks(self, blocks: range, target: memoryview, *, before: int, expected: int) -> array[int]:
        """Read blocks into `target`. If that holds only one block, each overwrites the previous one.

        The running checksum starts at `before`, and must end at `expected`. Return it at each boundary of a block.
        """
        record = self._find_record()
        checksums = array("I", [before])
        with self._open() as file:
            file.seek(record.start + blocks.start * BLOCK_BYTES)
            for index in blocks:
                size = min(BLOCK_BYTES, record.size - index * BLOCK_BYTES)
                position = (index - blocks.start) * BLOCK_BYTES % len(target)
                block = target[position : position + size]
                if file.readinto(block) != size:
                    raise ValueError("it ends too early")
                checksums.append(zlib.crc32(block, checksums[-1]))
            if checksums[-1] != expected:
                raise ValueError("wrong checksum")
        return checksums

    def _find_record(self) -> _Record:
        if self._record is None:
            with self._open() as file:
                self._record = _parse_archive(file, self._chunk.shape)
        return self._record

    @contextmanager
    def _open(self) -> Iterator[io.BufferedReader]:
        """Yield the chunk's archive as a file. Any error inside the block means that it is damaged."""
        try:
            with self._path.open("rb", buffering=0) as file:
                yield io.BufferedReader(_FileRange(file, self._chunk.offset, self._chunk.length))
        except Exception as error:
            # torch's message for a refused pickle would advise the user to load it unsafely.
            cause = "it holds more than a tensor" if "weights_only" in str(error) else error
            message = f"{self._path} is damaged in {self._key} ({cause}). Use another checkpoint."
            raise DamagedCheckpoint(message) from None


def _parse_archive(file: BinaryIO, shape: list[int]) -> _Record:
    """Check all of an archive but the values, which must be those of a tensor of this shape. Return where they are."""
    archive = zipfile.ZipFile(file)
    storages = []
    for entry in archive.infolist():
        if entry.filename.endswith("/data/0"):
            storages.append(entry)
            archive.open(entry).close()  # This checks its header.
            continue
        try:
            archive.read(entry)
        except zipfile.BadZipFile:
            raise ValueError("wrong checksum") from None

    file.seek(0)
    with _UNPICKLING:
        # On the meta device, torch reads only the pickle.
        tensor = torch.load(file, map_location="meta", weights_only=True).view(shape)
    if [entry.file_size for entry in storages] != [tensor.nbytes] or not tensor.is_contiguous():
        raise ValueError("its values are not those of one contiguous tensor")

    (storage,) = storages
    file.seek(storage.header_offset)
    field_lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return _Record(tensor.dtype, start=file.tell() + sum(field_lengths), size=tensor.nbytes, checksum=storage.CRC)


class _FileRange(io.RawIOBase):
    """`length` bytes of an open file from `offset` on, as a read-only file of their own."""

    def __init__(self, file: io.FileIO, offset: int, length: int) -> None:
        self._file = file
        self._offset = offset
        self._length = length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        remaining = max(0, self._length - self._position)
        num_bytes = os.preadv(self._file.fileno(), [memoryview(buffer)[:remaining]], self._offset + self._position)
        self._position += num_bytes
        return num_bytes
