"""Reading slices of tensors from safetensors files."""

import json
import struct
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from model_bridges import slices
from model_bridges.hf import tensor_files
from model_bridges.hf.separate_experts import FusedExpertTensors
from model_bridges.hf.tensor_files import DTYPES, SINGLE, SafetensorsFolder, TensorSpec, write_safetensors


def test_separate_experts_are_read_without_parsing_the_header_again(tmp_path):
    experts = torch.randn(16, 4, 6)
    matrices = {f"mlp.experts.{index}.down_proj.weight": matrix.clone() for index, matrix in enumerate(experts)}
    save_file(matrices, tmp_path / SINGLE)
    with (
        mock.patch.object(tensor_files, "safe_open", wraps=tensor_files.safe_open) as safe_open,
        mock.patch.object(json, "loads", wraps=json.loads) as loads,
    ):
        fused = FusedExpertTensors(SafetensorsFolder(tmp_path), ["mlp.experts.down_proj"])
        read = fused.read("mlp.experts.down_proj", slices.whole(experts.shape))
    assert torch.equal(read, experts)
    assert safe_open.call_count == 1
    assert loads.call_count == 1


@pytest.mark.parametrize("padding", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_a_slice_has_the_stored_values(tmp_path, dtype, padding):
    tensors = {"matrix": torch.arange(24).view(4, 6).to(dtype), "scalar": torch.tensor(7).to(dtype)}
    path = tmp_path / SINGLE
    save_file(tensors, path, metadata={"format": "pt"})
    stored = path.read_bytes()
    (header_bytes,) = struct.unpack("<Q", stored[:8])
    header = stored[8 : 8 + header_bytes] + b" " * padding
    path.write_bytes(struct.pack("<Q", len(header)) + header + stored[8 + header_bytes :])

    folder = SafetensorsFolder(tmp_path)
    region = (range(1, 3), range(2, 5))
    folder.read("matrix", region).zero_()  # What a caller does to its slice must not reach a later read.
    torch.testing.assert_close(folder.read("matrix", region), tensors["matrix"][1:3, 2:5], atol=0, rtol=0)
    torch.testing.assert_close(folder.read("scalar", ()), tensors["scalar"], atol=0, rtol=0)


def test_the_library_reads_what_was_written_in_many_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "CHUNK", 50)
    monkeypatch.setattr(tensor_files, "_CONVERTED_ELEMENTS", 16)
    tensors = {"converted": torch.randn(31, 7), "kept": torch.randn(9, 4, 5), "scalar": torch.tensor(7.0)}
    save_file(tensors, tmp_path / SINGLE)
    source = SafetensorsFolder(tmp_path)
    specs = source.specs | {"converted": TensorSpec((31, 7), "BF16", SINGLE)}
    (tmp_path / "copy").mkdir()
    write_safetensors(tmp_path / "copy", specs, source.read)
    expected = tensors | {"converted": tensors["converted"].bfloat16()}
    torch.testing.assert_close(load_file(tmp_path / "copy" / SINGLE), expected, atol=0, rtol=0)
