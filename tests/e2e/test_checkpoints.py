import io
import json
import math
import os
import pickle
import resource
import shutil
import signal
import sys
from unittest import mock

import pytest
import torch
from benchmarks.models import write_config
from support import models, runs, trainers
from support.ranks import ROOT, cli, program, read_lines
from transformers import AutoModelForImageTextToText

from megatron_rl.checkpoint.reader import Checkpoint
from model_bridges import slices
from model_bridges.hf.random_weights import RandomTensors
from model_bridges.runtime import distributed


def assert_same_files(folder, source):
    assert {path.name for path in folder.iterdir()} == {path.name for path in source.iterdir()} | {"README.md"}
    for path in source.iterdir():
        if path.name.endswith(".index.json"):
            own, theirs = (json.loads(file.read_text())["weight_map"] for file in (folder / path.name, path))
            assert own == theirs
        elif path.suffix != ".safetensors":
            assert (folder / path.name).read_bytes() == path.read_bytes()


def whole_state(folder):
    checkpoint = Checkpoint(folder)
    return {
        key: checkpoint.read(name, slices.whole(checkpoint.specs[name].shape), state)
        for key in checkpoint.manifest.chunks
        for state, name in [key.split("/")]
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_folder):
    """The config of a finished run of two steps, with a checkpoint of each."""
    config = runs.replay_config(tmp_path_factory.mktemp("trained"), model_folder("released"))
    cli("train", config, "checkpoint.every=1").succeeded()
    return config


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.parent / "run", tmp_path / "run")


def test_a_run_resumed_under_other_layouts_ends_as_an_unbroken_one(tmp_path, trained):
    cli("train", trained, "train.steps=5", f"output_dir={tmp_path / 'whole'}").succeeded()
    layouts = [(4, "parallel.tp=2 parallel.pp=2"), (3, "optimizer.offload=true"), (4, "parallel.tp=4")]
    layouts += [(4, "parallel.cp=2 parallel.pp=2 parallel.interleave=2"), (1, "")]
    for step, (ranks, layout) in enumerate(layouts, 1):
        cli(
            "train", trained, f"train.steps={step}", f"output_dir={tmp_path / 'parts'}", *layout.split(), ranks=ranks
        ).succeeded()
    own, expected = (whole_state(tmp_path / name / "checkpoints" / "step_5") for name in ("parts", "whole"))
    assert {key.split("/")[0] for key in own} == {"weights", "exp_avg", "exp_avg_sq"}
    for key, tensor in expected.items():
        assert (own[key] - tensor).norm() < (1e-5 if key.startswith("weights") else 1e-3) * tensor.norm(), key
    assert [line["step"] for line in runs.metrics(tmp_path / "parts")] == [1, 2, 3, 4, 5]
    assert sorted(path.name for path in (tmp_path / "parts" / "checkpoints").glob("step_*")) == [
        "step_3",
        "step_4",
        "step_5",
    ]


def test_experts_resume_under_other_layouts(tmp_path, model_folder):
    config = runs.replay_config(tmp_path, model_folder("moe"))
    cli("train", config, "train.steps=3", f"output_dir={tmp_path / 'whole'}").succeeded()
    for step, layout in enumerate(["parallel.ep=4", "parallel.ep=2", "parallel.ep=2 parallel.tp=2 parallel.pp=2"], 1):
        cli("train", config, f"train.steps={step}", *layout.split(), ranks=4).succeeded()
    own, expected = (whole_state(tmp_path / name / "checkpoints" / "step_3") for name in ("run", "whole"))
    for key, tensor in expected.items():
        assert (own[key] - tensor).norm() <= (1e-5 if key.startswith("weights") else 1e-3) * tensor.norm(), key


def test_bf16_resumes_exactly_since_master_weights_are_kept(tmp_path, trained):
    for name, stops in (("whole", [3]), ("parts", [1, 3])):
        for steps in stops:
            settings = "model.dtype=bfloat16", "optimizer.lr=1e-5", f"train.steps={steps}"
            cli("train", trained, *settings, f"output_dir={tmp_path / name}").succeeded()
    own, expected = (whole_state(tmp_path / name / "checkpoints" / "step_3") for name in ("parts", "whole"))
    torch.testing.assert_close(own, expected, atol=0, rtol=0)
    assert any((tensor != tensor.bfloat16()).any() for key, tensor in own.items() if "weights/" in key and "mlp" in key)


def elements_read_for_a_bf16_trainer(folder):
    read = Checkpoint.read
    volumes = []

    def counting(checkpoint, name, region, state="weights"):
        volumes.append(slices.volume(region))
        return read(checkpoint, name, region, state)

    with mock.patch.object(Checkpoint, "read", counting):
        model = trainers.make_trainer(folder, "model.dtype=bfloat16").model
    return distributed.all_sum(sum(volumes)), sum(map(math.prod, model.trained_shapes.values()))


def test_data_parallel_ranks_together_read_the_weights_once(trained, on_ranks):
    read, weights = on_ranks(2, elements_read_for_a_bf16_trainer, trained.parent / "run")
    assert weights <= read < 1.5 * weights


def test_the_checkpoint_benchmark_runs(tmp_path):
    out = tmp_path / "figures.json"
    program(sys.executable, "tools/benchmark.py", "checkpoint", "--tiny", "--repeats=1", f"--out={out}").succeeded()
    figures = json.loads(out.read_text())["ours"]
    assert figures.keys() >= {"save_seconds", "background_save_seconds", "resume_seconds", "export_seconds"}


def test_an_export_is_like_its_source(trained, model_folder):
    source, export = model_folder("released"), trained.parent / "run" / "hf"
    assert_same_files(export, source)
    before, after = models.stored_tensors(source), models.stored_tensors(export)
    assert {n: (t.shape, t.dtype) for n, t in after.items()} == {n: (t.shape, t.dtype) for n, t in before.items()}
    untrained = [name for name in before if name.startswith(("mtp.", "model.visual."))]
    assert "mtp.fc.weight" in untrained
    assert all(torch.equal(before[name].view(torch.uint8), after[name].view(torch.uint8)) for name in untrained)
    decay = "model.language_model.layers.0.linear_attn.A_log"
    assert 0 < (after[decay] - before[decay]).abs().max() < 3e-3
    _, loading = AutoModelForImageTextToText.from_pretrained(export, output_loading_info=True)
    assert not loading["missing_keys"]


@pytest.mark.parametrize("name", ["released", "moe_separate", "qwen3_moe_mixed", "next_mtp"])
def test_import_then_export_changes_nothing(tmp_path, model_folder, name):
    cli("import", model_folder(name), tmp_path / "megatron").succeeded()
    program(
        sys.executable, ROOT / "tools/convert_checkpoint.py", "export", tmp_path / "megatron", tmp_path / "hf"
    ).succeeded()
    assert_same_files(tmp_path / "hf", model_folder(name))
    torch.testing.assert_close(
        models.stored_tensors(tmp_path / "hf"), models.stored_tensors(model_folder(name)), atol=0, rtol=0
    )
    cli("export", tmp_path / "megatron", tmp_path / "hf").refused("already exists")


def test_an_imported_model_trains_as_its_source_does(tmp_path, trained, model_folder):
    cli("import", model_folder("released"), tmp_path / "megatron").succeeded()
    cli("train", trained, f"model.path={tmp_path / 'megatron'}", f"output_dir={tmp_path / 'run'}").succeeded()
    own, expected = (models.stored_tensors(folder / "run" / "hf") for folder in (tmp_path, trained.parent))
    torch.testing.assert_close(own, expected, atol=0, rtol=0)


def load_with_megatron(folder):
    from megatron.core import dist_checkpointing

    from model_bridges.runtime import cpu_support

    distributed.join()
    with cpu_support.constructing():
        return {
            key: value.numpy()
            for key, value in dist_checkpointing.load_plain_tensors(str(folder)).items()
            if "/" in key
        }


def test_megatron_reads_our_checkpoints(trained, on_ranks):
    folder = trained.parent / "run" / "checkpoints" / "step_2"
    loaded = {key: torch.tensor(value) for key, value in on_ranks(1, load_with_megatron, folder).items()}
    torch.testing.assert_close(loaded, whole_state(folder), atol=0, rtol=0)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code_from_a_checkpoint(run, tmp_path):
    folder, trap = run / "checkpoints" / "step_2", MakesAFolder(tmp_path / "sprung")
    manifest = json.loads((folder / "checkpoint.json").read_text())
    manifest["sizes"][".metadata"] = (folder / ".metadata").write_bytes(pickle.dumps(trap))
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    cli("export", folder, tmp_path / "first").succeeded()

    torch.save(trap, stored := io.BytesIO())
    chunk = next(chunks for key, chunks in manifest["chunks"].items() if key.startswith("weights/"))[0]
    chunk.update(file="trap.distcp", offset=0, length=(folder / "trap.distcp").write_bytes(stored.getvalue()))
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    cli("export", folder, tmp_path / "second").refused("more than a tensor")
    assert not (tmp_path / "sprung").exists()
    assert not list(tmp_path.glob("second*"))


def test_a_flipped_bit_is_noticed(run, trained, tmp_path):
    checkpoint = Checkpoint(run / "checkpoints" / "step_2")
    (chunk,) = checkpoint.manifest.chunks["weights/model.language_model.embed_tokens.weight"]
    content = bytearray((checkpoint.folder / chunk.file).read_bytes())
    content[chunk.offset + chunk.length // 2] ^= 1
    (checkpoint.folder / chunk.file).write_bytes(content)
    cli("export", run, tmp_path / "hf").refused("embed_tokens", "checksum")
    # The middle stage reads no embedding, and must not be left waiting.
    output = cli("train", trained, f"output_dir={run}", "parallel.pp=3", ranks=3).succeeded().output
    assert "embed_tokens" in output and "checksum" in output and "set aside" in output


def test_a_truncated_checkpoint_is_set_aside_and_the_one_before_is_used(run, trained):
    os.truncate(next((run / "checkpoints" / "step_2").glob("*.distcp")), 1000)
    output = cli("train", trained, f"output_dir={run}").succeeded().output
    assert "set aside" in output
    assert "step_1" in output
    assert len(list(run.glob("checkpoints/step_2.damaged*"))) == 1
    own, expected = (whole_state(folder / "checkpoints" / "step_2") for folder in (run, trained.parent / "run"))
    torch.testing.assert_close(own, expected, atol=0, rtol=0)


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_a_failed_save_damages_nothing(run, trained):
    before = whole_state(run / "checkpoints" / "step_2")
    finished = cli(
        "train", trained, f"output_dir={run}", "train.steps=3", "checkpoint.keep=1", prepare=limit_file_size, ranks=2
    )
    finished.refused("Cannot write", "step_3", status=1)
    assert sorted(path.name for path in run.glob("checkpoints/step_*")) == ["step_1", "step_2"]
    torch.testing.assert_close(whole_state(run / "checkpoints" / "step_2"), before, atol=0, rtol=0)


def test_a_full_disk_is_reported_outside_a_save_too(run, trained):
    (run / "metrics.discarded.jsonl").symlink_to("/dev/full")
    shutil.rmtree(run / "checkpoints" / "step_2")
    cli("train", trained, f"output_dir={run}").refused("No space left", "Make room", status=1)


def test_a_run_does_not_take_over_another_models_folder(run, trained, model_folder):
    cli("train", trained, f"output_dir={run}", f"model.path={model_folder('llama')}").refused("another model")


def test_a_later_format_is_refused_and_left_alone(run, trained):
    path = run / "checkpoints" / "step_2" / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    cli("train", trained, f"output_dir={run}").refused("format 99")
    assert path.exists()


@pytest.mark.parametrize("name", ["full", "lora"])
def test_stored_checkpoints_of_format_1_still_resume(tmp_path, name):
    """Each was trained for one step on its replay file; `expected.safetensors` is the model after a second."""
    stored = ROOT / "tests" / "format_1"
    shutil.copytree(stored / name, tmp_path / "run" / "checkpoints" / "step_1")
    config = runs.replay_config(tmp_path, "model", read_lines(stored / "replay.jsonl"))
    cli("train", config, f"model.lora_rank={2 * (name == 'lora')}").succeeded()
    expected = {k.removeprefix(f"{name}/"): v for k, v in models.stored_tensors(stored).items() if k.startswith(name)}
    torch.testing.assert_close(models.stored_tensors(tmp_path / "run" / "hf"), expected, atol=1e-6, rtol=0)


PEAK_OF_EXPORT = """
import sys
from pathlib import Path
from megatron_rl.checkpoint import merger
import transformers.models.qwen3_5_moe.configuration_qwen3_5_moe
def kib(name):
    return int(Path("/proc/self/status").read_text().partition(name)[2].split()[0])
before = kib("VmRSS:")
merger.export_command(Path(sys.argv[1]), Path(sys.argv[2]))
print("GROWTH", (kib("VmHWM:") - before) / 2**20)
"""


@pytest.mark.slow
@pytest.mark.parametrize("layers", [1, 4])
def test_merging_takes_little_memory_whatever_the_size(tmp_path, layers):
    """1.6 and 6.3 GiB at the 35B-A3B's shapes, where one tensor of experts is 1 GiB."""
    write_config(tmp_path / "model", "35B-A3B, four layers", num_hidden_layers=layers)
    RandomTensors(tmp_path / "model").write()
    cli("import", tmp_path / "model", tmp_path / "megatron").succeeded()
    shutil.rmtree(tmp_path / "model")
    output = program(sys.executable, "-c", PEAK_OF_EXPORT, tmp_path / "megatron", tmp_path / "hf").succeeded().output
    size = (tmp_path / "hf" / "model.safetensors").stat().st_size / 2**30
    shutil.rmtree(tmp_path)
    growth = float(output.partition("GROWTH")[2].split()[0])
    print(f"{size:.1f} GiB merged in {growth:.2f} GiB beyond the imports")
    assert size > 1.5 * layers
    assert growth < 1
