"""Reading what `torch.save` wrote into a part of a file."""

import io
import itertools

import pytest
import torch

from megatron_rl.checkpoint import stored_chunk
from megatron_rl.checkpoint.manifest import Chunk, DamagedCheckpoint
from megatron_rl.checkpoint.stored_chunk import StoredChunk
from model_bridges.runtime import io_threads

OFFSET = 13
WHOLE = (range(10, 17), range(3, 8))
VALUES = torch.arange(35.0).view(7, 5) + 0.5


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """A block is longer than a row, and divides neither a row nor the chunk."""
    monkeypatch.setattr(stored_chunk, "BLOCK_BYTES", 24)


def store(folder, values):
    """Save the values between other bytes, and return a function that opens them as the region `WHOLE`."""
    archive = io.BytesIO()
    torch.save(values, archive)
    (folder / "file").write_bytes(bytes(OFFSET) + archive.getvalue() + bytes(99))
    chunk = Chunk(corner=[10, 3], shape=[7, 5], file="file", offset=OFFSET, length=archive.tell())
    return lambda: StoredChunk(folder, "weights/matrix", chunk)


def flip_bit(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def last_value_at(path):
    return path.read_bytes().index(VALUES[-1, -1:].numpy().tobytes())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_region_has_the_saved_values(tmp_path, dtype):
    chunk = store(tmp_path, VALUES.to(dtype))()
    bounds = list(itertools.product(itertools.combinations(range(8), 2), [(0, 5), (1, 3)]))
    regions = [(range(10 + top, 10 + bottom), range(3 + left, 3 + right)) for (top, bottom), (left, right) in bounds]
    for (rows, columns), values in zip(bounds, io_threads.run_each(chunk.read, regions), strict=True):
        torch.testing.assert_close(values, VALUES[slice(*rows), slice(*columns)].to(dtype), atol=0, rtol=0)


def test_no_flipped_bit_changes_what_is_read(tmp_path):
    open_chunk = store(tmp_path, VALUES)
    path = tmp_path / "file"
    refusals = 0
    for position in range(path.stat().st_size):
        flip_bit(path, position)
        try:
            assert torch.equal(open_chunk().read(WHOLE), VALUES), position
        except DamagedCheckpoint:
            refusals += 1
        flip_bit(path, position)
    assert refusals > VALUES.nbytes


def test_damage_outside_the_rows_that_are_read_is_noticed(tmp_path):
    chunk = store(tmp_path, VALUES)()
    flip_bit(tmp_path / "file", last_value_at(tmp_path / "file"))
    with pytest.raises(DamagedCheckpoint, match="weights/matrix"):
        chunk.read((range(10, 11), WHOLE[1]))


@pytest.mark.parametrize("rows", [WHOLE[0], range(16, 17)], ids=["whole", "part"])
@pytest.mark.parametrize("damage", ["flipped", "truncated", "deleted"])
def test_damage_after_the_check_is_noticed(tmp_path, rows, damage):
    chunk = store(tmp_path, VALUES)()
    chunk.verify()
    path = tmp_path / "file"
    if damage == "flipped":
        flip_bit(path, last_value_at(path))
    elif damage == "truncated":
        path.write_bytes(path.read_bytes()[: last_value_at(path)])
    else:
        path.unlink()
    with pytest.raises(DamagedCheckpoint, match="weights/matrix"):
        chunk.read((rows, WHOLE[1]))


@pytest.mark.parametrize(
    "values",
    [torch.zeros(6, 5), torch.zeros(5, 7).T, torch.zeros(8, 5)[1:], [VALUES]],
    ids=["shape", "transposed", "view", "list"],
)
def test_other_content_than_the_manifests_tensor_is_refused(tmp_path, values):
    with pytest.raises(DamagedCheckpoint, match="weights/matrix"):
        store(tmp_path, values)().verify()
