"""Time a checkpoint's save, resume and export. The files go to the temporary folder, which `TMPDIR` chooses."""

import contextlib
import gc
import shutil
import time
from collections.abc import Iterator

from benchmarks.configs import make_config
from benchmarks.trainers import make_trainer
from benchmarks.workload import Figures, Setting, WaitForGpu, medians
from megatron_rl.checkpoint import state
from megatron_rl.checkpoint.manifest import Progress
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.run.exports import Export
from megatron_rl.run.folder import RunFolder
from megatron_rl.training.trainer import Trainer
from model_bridges.model.layout import Layout
from model_bridges.runtime import distributed

STEP = 1


def save_resume_export(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time the ways in which a run writes and reads a checkpoint. Each round resumes what it has saved."""
    trainer = make_trainer(setting)
    config = make_config(setting)
    folder = RunFolder(config)
    wait_for_gpu()
    rounds = []
    for _ in range(setting.repeats + 1):
        figures = _save(trainer, folder)
        # There may be no room for two trainers.
        del trainer
        gc.collect()
        with _timing(figures, "resume"):
            with _timing(figures, "resume_check"):
                checkpoint = folder.newest_checkpoint()
            assert checkpoint is not None
            trainer = Trainer(TrainerSettings.of(config), Layout(), checkpoint.model())
            state.restore_optimizer(trainer, checkpoint)
        with _timing(figures, "export"):
            Export(folder.path / "hf", note=folder.path / "exported_step").write(checkpoint.folder)
        figures["checkpoint_gb"] = sum(checkpoint.manifest.sizes.values()) / 1e9
        shutil.rmtree(folder.path / "hf")
        rounds.append(figures)
    return medians(rounds)


def _save(trainer: Trainer, folder: RunFolder) -> Figures:
    """Time a save in the background, as during a run, and one that is waited for, as at its end."""
    figures: Figures = {}
    progress = Progress(step=STEP)
    checkpoint = folder.checkpoint(STEP)
    # A resumed trainer still copies the config and the tokenizer from its checkpoint. The rest makes room.
    for path in checkpoint.glob("*.distcp"):
        path.unlink()
    new = checkpoint.with_name("new")
    with contextlib.closing(state.Saver(trainer)) as saver:
        with _timing(figures, "background_save"):
            with _timing(figures, "background_pause"):
                saver.save(new, progress, previous=None, background=True)
            saver.wait()
        shutil.rmtree(new)
        with _timing(figures, "save"):
            saver.save(new, progress, previous=None)
    shutil.rmtree(checkpoint, ignore_errors=True)
    new.rename(checkpoint)
    return figures


@contextlib.contextmanager
def _timing(figures: Figures, name: str) -> Iterator[None]:
    """Add the block's seconds to `figures`, and the CPU seconds of all threads."""
    distributed.synchronize()
    start = time.perf_counter()
    cpu_start = time.process_time()
    yield
    distributed.synchronize()
    figures[f"{name}_seconds"] = time.perf_counter() - start
    figures[f"{name}_cpu_seconds"] = time.process_time() - cpu_start
