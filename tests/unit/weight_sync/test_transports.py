"""Both ends of each transport on a CPU, in one process. Threads play the engines' workers."""

import asyncio
import contextlib
import gc
import typing
from pathlib import Path

import pytest
import torch

from megatron_rl.config import RolloutConfig
from megatron_rl.weight_sync import transports
from megatron_rl.weight_sync.transports import filesystem, ipc, nccl
from megatron_rl.weight_sync.transports.interface import Topology, TransportBroken
from model_bridges.errors import RunError
from model_bridges.runtime import distributed
from model_bridges.weights import Entry

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu has the transports between GPUs")
SIZE = 256


@pytest.fixture(autouse=True)
def gloo_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


class Workers:
    """The `Engines` of a sender. `received` has, for each worker, a copy of every bucket that it has loaded."""

    def __init__(self, receivers, size=SIZE):
        self._receivers = receivers
        self._size = size
        self.received = [[] for _ in receivers]

    def start_loading(self, entries):
        return [distributed.in_thread(self._load, worker, entries) for worker in range(len(self._receivers))]

    async def load(self, entries):
        await asyncio.gather(*self.start_loading(entries))

    def _load(self, worker, entries):
        self.received[worker].append(self._receivers[worker](entries, self._size).tolist())


def bucket_of(first_byte):
    return torch.arange(SIZE).roll(-first_byte).to(torch.uint8)


def entries_from(row):
    return [Entry("experts", (range(row, row + 1), range(SIZE)), torch.uint8, offset=0)]


def topology(receivers_by_server, *, has_changed=True, attempt_id="first"):
    return Topology(
        sender_ranks=[0],
        receivers_by_server=receivers_by_server,
        host="127.0.0.1",
        has_changed=has_changed,
        attempt_id=attempt_id,
    )


def connect(sender, receivers_by_server):
    """Return the receiving end of every worker of every server."""
    handles_by_server = sender.connect(topology(receivers_by_server))
    return [
        transports.open_receiver(handles, worker)
        for handles, workers in zip(handles_by_server, receivers_by_server, strict=True)
        for worker in range(workers)
    ]


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_the_config_allows_exactly_the_transports_that_exist():
    allowed = typing.get_args(RolloutConfig.model_fields["transport"].annotation)
    assert set(allowed) == {"auto", *transports.SERVER_SENDERS}


@pytest.mark.parametrize("name", transports.SERVER_SENDERS)
def test_every_worker_of_every_server_receives_each_bucket_in_order(tmp_path, name):
    with contextlib.closing(transports.SERVER_SENDERS[name](tmp_path / "weights")) as sender:
        workers = Workers(connect(sender, [2, 1]))
        for row in range(3):
            asyncio.run(sender.send(bucket_of(row), entries_from(row), workers))
    assert workers.received == [[bucket_of(row).tolist() for row in range(3)]] * 3


@pytest.mark.parametrize("name", transports.SERVER_SENDERS)
def test_an_empty_share_is_loaded_without_anything_being_sent(tmp_path, name):
    with contextlib.closing(transports.SERVER_SENDERS[name](tmp_path / "weights")) as sender:
        workers = Workers(connect(sender, [1]), size=0)
        asyncio.run(sender.send(bucket_of(0)[:0], entries_from(0), workers))
        assert workers.received == [[[]]]
        assert not list(tmp_path.iterdir())


def test_a_buckets_file_is_removed_once_it_is_loaded_and_the_folder_at_the_end(tmp_path):
    sender = filesystem.FolderSender(tmp_path / "weights")
    asyncio.run(sender.send(bucket_of(0), entries_from(0), Workers(connect(sender, [1]))))
    assert (tmp_path / "weights").exists()
    assert not files_in(tmp_path)
    sender.close()
    assert not (tmp_path / "weights").exists()


def test_each_attempt_has_a_new_folder_and_removes_what_the_last_one_left(tmp_path):
    sender = filesystem.FolderSender(tmp_path / "weights")
    ((first,),) = sender.connect(topology([1]))
    Path(first.path).mkdir(parents=True)
    Path(first.path, "left behind").touch()
    ((second,),) = sender.connect(topology([1], has_changed=False, attempt_id="second"))
    assert second.path != first.path
    assert not files_in(tmp_path)


def test_a_folder_that_cannot_be_written_is_named_and_nothing_is_loaded(tmp_path):
    (tmp_path / "a file").touch()
    sender = filesystem.FolderSender(tmp_path / "a file" / "weights")
    workers = Workers(connect(sender, [1]))
    with pytest.raises(RunError, match="a file/weights"):
        asyncio.run(sender.send(bucket_of(0), entries_from(0), workers))
    assert workers.received == [[]]


def test_a_broadcast_group_is_kept_while_the_servers_stay_the_same(tmp_path):
    with contextlib.closing(nccl.BroadcastSender(tmp_path)) as sender:
        workers = Workers(connect(sender, [1]))
        asyncio.run(sender.send(bucket_of(0), entries_from(0), workers))
        assert sender.connect(topology([1], has_changed=False, attempt_id="second")) == []
        asyncio.run(sender.send(bucket_of(1), entries_from(0), workers))
    assert workers.received == [[bucket_of(0).tolist(), bucket_of(1).tolist()]]


def test_a_lost_server_breaks_the_broadcast_and_a_new_group_works(tmp_path):
    def receive_and_fail(entries, size):
        # It takes its part in the broadcast first, so that the sender's thread does not wait for the timeout.
        receive(entries, size)
        raise RunError("the cause")

    async def break_off():
        with pytest.raises(TransportBroken, match="the cause"):
            await sender.send(bucket_of(0), entries_from(0), Workers([receive_and_fail]))
        sender.disconnect()

    with contextlib.closing(nccl.BroadcastSender(tmp_path)) as sender:
        (receive,) = connect(sender, [1])
        asyncio.run(break_off())
        workers = Workers(connect(sender, [1, 1]))
        asyncio.run(sender.send(bucket_of(1), entries_from(0), workers))
    assert workers.received == [[bucket_of(1).tolist()]] * 2


def test_a_colocated_worker_reads_each_bucket_from_the_one_shared_buffer():
    with contextlib.closing(ipc.IpcSender(tp=1)) as sender:
        buffer, handles = sender.share(SIZE)
        workers = Workers([transports.open_receiver(handles, worker=0)])
        for row in range(2):
            assert sender.share(SIZE)[0] is buffer
            buffer.copy_(bucket_of(row))
            asyncio.run(sender.send(buffer, entries_from(row), workers))
    assert workers.received == [[bucket_of(0).tolist(), bucket_of(1).tolist()]]


def test_with_a_handle_for_each_worker_each_reads_its_own_buffer():
    buffers = [ipc.shared_buffer(SIZE) for _ in range(2)]
    handles = [buffer.handle for buffer in buffers]
    assert transports.is_sharded(handles)
    assert not transports.is_sharded(handles[:1])
    for worker, buffer in enumerate(buffers):
        buffer.tensor.copy_(bucket_of(worker))
    received = [transports.open_receiver(handles, worker)(entries_from(0), SIZE).tolist() for worker in range(2)]
    assert received == [bucket_of(0).tolist(), bucket_of(1).tolist()]


def test_a_memory_file_is_closed_with_its_buffer():
    buffer = ipc.shared_buffer(SIZE)
    descriptor = Path(buffer.handle.arguments[0])
    assert descriptor.exists()
    del buffer
    gc.collect()
    assert not descriptor.exists()
