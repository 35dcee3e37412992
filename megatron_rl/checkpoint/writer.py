"""Write Megatron distributed checkpoints under Hugging Face names and shapes, so that any layout can read them."""

import io
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, mcore_to_pyt_state_dict
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException, FileSystemReader, FileSystemWriter, save
from torch.distributed.checkpoint.filesystem import DEFAULT_SUFFIX, _StorageInfo
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from megatron_rl.chat.template_files import write_template
from megatron_rl.checkpoint import manifest
from megatron_rl.checkpoint.folders import building
from megatron_rl.checkpoint.manifest import Chunk, Manifest, Progress
from model_bridges import slices
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.lora import Lora
from model_bridges.hf.tensor_files import CHUNK, write_safetensors
from model_bridges.mapping import source_shapes
from model_bridges.runtime import distributed, io_threads
from model_bridges.slices import TensorSlice


class Shard(NamedTuple):
    """A rectangular region of a tensor, which one rank writes."""

    state: str
    """`weights`, or one of Adam's moments."""
    name: str
    """The tensor's Hugging Face name."""
    region: TensorSlice
    values: Tensor
    """It has the shape of the region."""


class _CountingPlanner(MCoreSavePlanner):
    """Counts each item that it writes as progress, so that the watchdog does not take a slow disk for a stuck rank."""

    def resolve_data(self, write_item: Any) -> Any:
        distributed.writes += 1
        return super().resolve_data(write_item)


class _ThreadedWriter(FileSystemWriter):
    """Writes a rank's chunks to several files at once, in torch's format.

    torch's own `thread_count` would lose the errors of its threads. Its writer also copies each chunk to new host
    memory, and keeps all of the copies until the file is complete.
    """

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        # Dealing the items out in the order of their sizes gives files of about the same size.
        items = sorted(plan.items, key=lambda item: item.tensor_storage_size() or 0)
        num_files = min(io_threads.count(), len(items))

        def write_share(share: int) -> list[WriteResult]:
            path = Path(self.path, f"{plan.storage_data.prefix}{share}{DEFAULT_SUFFIX}")
            return _write_items(path, items[share::num_files], planner)

        results_by_file = io_threads.run_each(write_share, range(num_files))
        future = Future[list[WriteResult]]()
        future.set_result([result for results in results_by_file for result in results])
        return future


def _write_items(path: Path, items: list[WriteItem], planner: SavePlanner) -> list[WriteResult]:
    """Write items one after another to a new file, flush it to the disk, and return where each lies."""
    results = []
    with path.open("wb") as file:
        for item in items:
            offset = file.tell()
            content = planner.resolve_data(item)
            if isinstance(content, io.BytesIO):
                file.write(content.getbuffer())
            else:
                torch.save(_with_own_host_storage(content), file)
            length = file.tell() - offset
            results.append(WriteResult(item.index, length, _StorageInfo(path.name, offset, length)))
        file.flush()
        os.fsync(file.fileno())
    return results


def _with_own_host_storage(values: Tensor) -> Tensor:
    """Return the values in a host tensor whose storage holds nothing else, since `torch.save` writes all of that."""
    if not values.is_cpu or not values.is_contiguous():
        return io_threads.empty(values.shape, values.dtype).copy_(values)
    as_bytes = values.reshape(-1).view(torch.uint8).numpy()  # NumPy has no bfloat16.
    return torch.from_numpy(as_bytes).view(values.dtype).view(values.shape)


def write_checkpoint(
    folder: Path,
    source: HFCheckpoint,
    shards: Iterable[Shard],
    progress: Progress,
    previous: Path | None = None,
    lora: Lora | None = None,
    add_files: Callable[[Path], None] = lambda _folder: None,
) -> None:
    """Write a checkpoint atomically. This is collective.

    Each rank passes its own `shards`, and together they must hold each trained element exactly once. `source` gives the
    config, the tokenizer and the untrained tensors. If `previous` is a checkpoint of the same source, those files are
    linked from it. All ranks call `add_files` with the unfinished folder, and what it writes is part of the checkpoint.
    """
    shapes = dict(source.shapes)
    if lora:
        shapes |= source_shapes(lora.table(source.table))
    with building(folder) as partial:
        add_files(partial)
        try:
            _save(_to_sharded_tensors(shards, shapes), partial)
        except CheckpointException as error:
            first_error, _traceback = next(iter(error.failures.values()))
            raise OSError(f"writing failed ({first_error})") from None
        if distributed.rank() == 0:
            _write_source(partial / manifest.SOURCE, source, previous, has_lora=lora is not None)
            _write_manifest(partial, source, progress, lora)


def import_model(source: HFCheckpoint, folder: Path) -> None:
    """Convert a Hugging Face model into a checkpoint without optimizer state. This is collective."""

    def local_shards() -> Iterator[Shard]:
        local_names = list(source.shapes)[distributed.rank() :: distributed.size()]
        for name in local_names:
            for region in slices.cut(slices.whole(source.shapes[name]), CHUNK):
                # This is a view of the mapped file, which the system pages in and out as it is written.
                yield Shard("weights", name, region, source.tensors.read(name, region))

    distributed.join()
    write_checkpoint(folder, source, local_shards(), Progress())


def _to_sharded_tensors(shards: Iterable[Shard], shapes: Mapping[str, tuple[int, ...]]) -> Iterator[ShardedTensor]:
    """Cut shards into chunks that a reader can load one at a time, and describe each chunk to Megatron."""
    for shard in shards:
        for chunk in slices.cut(shard.region, CHUNK):
            values = shard.values[slices.within(chunk, shard.region)]
            yield ShardedTensor(
                key=f"{shard.state}/{shard.name}",
                data=values,
                dtype=values.dtype,
                local_shape=values.shape,
                global_shape=shapes[shard.name],
                global_offset=tuple(axis.start for axis in chunk),
                axis_fragmentations=None,
            )


def _save(tensors: Iterable[ShardedTensor], folder: Path) -> None:
    """Write the tensors as Megatron's `dist_checkpointing.save` does. This is collective.

    That function uses the default process group, which a background thread must not.
    """
    state_dict: dict[str, list[Any]] = {}
    for tensor in tensors:
        state_dict.setdefault(tensor.key, []).append(tensor)
    if distributed.rank() == 0:
        # Megatron's format has an entry for the state that is not sharded. Ours is empty.
        common_state = ShardedObject("common_state", {}, global_shape=(1,), global_offset=(0,))
        state_dict[common_state.unique_key] = [common_state]

    planner = _CountingPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    torch_state_dict = mcore_to_pyt_state_dict(state_dict)
    save(torch_state_dict, storage_writer=_ThreadedWriter(folder), planner=planner, process_group=distributed.channel())
    if distributed.rank() == 0:
        save_config(CheckpointingConfig("torch_dist"), str(folder))


def _write_source(folder: Path, source: HFCheckpoint, previous: Path | None, *, has_lora: bool) -> None:
    """Write the source model's config, tokenizer and untrained tensors into `folder`."""
    if previous is not None and (previous / manifest.SOURCE).is_dir():
        _link_or_copy_tree(previous / manifest.SOURCE, folder)
        source.write_replaced_assets(folder)
    else:
        folder.mkdir()
        source.copy_assets(folder)
        untrained_names = list(source.stored.specs) if has_lora else source.passed_through
        if untrained_names:
            _copy_tensors(source, untrained_names, folder)
    if source.chat_template is not None:
        write_template(folder, source.chat_template)


def _link_or_copy_tree(source: Path, target: Path) -> None:
    try:
        shutil.copytree(source, target, copy_function=os.link)
    except OSError:  # Not every file system has hard links.
        shutil.rmtree(target)
        shutil.copytree(source, target)


def _copy_tensors(source: HFCheckpoint, names: list[str], folder: Path) -> None:
    def read(name: str, region: TensorSlice) -> Tensor:
        distributed.writes += 1  # The watchdog counts this as progress.
        return source.stored.read(name, region)

    write_safetensors(folder, {name: source.stored.specs[name] for name in names}, read)


def _write_manifest(folder: Path, source: HFCheckpoint, progress: Progress, lora: Lora | None) -> None:
    """Write checkpoint.json. It lists every other file, so it must come last."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    content = Manifest(
        format=1,
        progress=progress,
        specs=source.stored.specs,
        lora=lora,
        aliases=source.aliases,
        chunks=_index_chunks(folder),
        sizes={str(path.relative_to(folder)): path.stat().st_size for path in files},
    )
    (folder / manifest.NAME).write_text(content.model_dump_json())


def _index_chunks(folder: Path) -> dict[str, list[Chunk]]:
    """Return where the chunks that were just written lie, by their tensor's key.

    Megatron's index has the same facts, but it is a pickle, which a later reader could not trust.
    """
    metadata = FileSystemReader(folder).read_metadata()
    chunks: dict[str, list[Chunk]] = {}
    for index, storage in metadata.storage_data.items():
        # The entry of the common state is no tensor, and has no chunks.
        for stored_chunk in getattr(metadata.state_dict_metadata[index.fqn], "chunks", ()):
            if stored_chunk.offsets == index.offset:
                chunk = Chunk(
                    corner=stored_chunk.offsets,
                    shape=stored_chunk.sizes,
                    file=storage.relative_path,
                    offset=storage.offset,
                    length=storage.length,
                )
                chunks.setdefault(index.fqn, []).append(chunk)
    return chunks
