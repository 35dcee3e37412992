"""The router, with its real pool, syncer and clients. Only the engines' processes are played by the test."""

import asyncio
import functools
import gc
import itertools
import queue
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron_rl.config import RolloutConfig
from megatron_rl.engines import messages, process
from megatron_rl.engines.placement import Placement
from megatron_rl.engines.protocol import EngineSpec
from megatron_rl.engines.router import Router
from megatron_rl.engines.rpc.client import EngineClient
from megatron_rl.records import Generation, Request
from megatron_rl.weight_sync import transports
from model_bridges import slices
from model_bridges.errors import RunError, UserError

SPEC = EngineSpec(
    kind="transformers",
    files={},
    dtype="float32",
    temperature=1.0,
    raw_logprobs=False,
    max_length=64,
    reports_routes=False,
    options={},
)


class OneTensor:
    """The `Weights` of a model with one tensor, all of whose elements are `value`."""

    def __init__(self, value):
        self.shapes = {"weight": (2, 4)}
        self.value = value

    def dtype(self, name):
        return torch.float32

    def parts(self):
        return {"weight": [slices.whole((2, 4))]}

    def read(self, name, region):
        return torch.full(slices.shape_of(region), self.value)

    def finish_reading(self):
        pass


class FakeProcess:
    """A client's connection to an engine that answers commands at once, and requests when the test says so."""

    def __init__(self):
        self.received = []
        self.requests = {}
        self.weight = None
        self.wrong_tensors = []
        self.dies_at = None
        """A kind of command that ends the process."""
        self._has_ended = False
        self._replies = queue.SimpleQueue()

    def commands(self, kind):
        return [message for message in self.received if isinstance(message, kind)]

    def finish_all(self, logprob=-1.0):
        """Reply to each request with its prompt's first token."""
        generations = {
            key: Generation(np.int32(request.prompt[:1]), np.float32([logprob]), truncated=False)
            for key, request in self.requests.items()
        }
        self.requests = {}
        self._reply(messages.Finished(generations))

    def send_bytes(self, frame):
        if self._has_ended:
            raise BrokenPipeError
        message = messages.receive(Frame(frame), messages.Add | messages.Call)
        if isinstance(message, messages.Add):
            self.received.append(message)
            self.requests |= message.whole()
        elif type(message.command) is self.dies_at:
            self.close()
        else:
            self.received.append(message.command)
            self._reply(messages.Answer(message.key, self._answer(message.command)))

    def poll(self, timeout):
        return True

    def recv_bytes(self):
        frame = self._replies.get()
        if frame is None:
            raise EOFError
        return frame

    def close(self):
        self._has_ended = True
        self._replies.put(None)

    def _answer(self, command):
        match command:
            case messages.Describe():
                return {"description": ""}
            case messages.Attach(handles):
                self._receive = transports.open_receiver(handles, worker=0)
            case messages.Load([entry]):
                self.weight = entry.view(self._receive([entry], entry.end)).unique().item()
            case messages.Detach():
                del self._receive
            case messages.Commit():
                self.sync_buffers_at_commit = sync_buffers()
                return self.wrong_tensors
        return None

    def _reply(self, message):
        frame = Frame()
        messages.send(frame, message)
        self._replies.put(frame.content)


def sync_buffers():
    """Count this process's mappings of a colocated sync's buffer. It is both the trainer and the engines."""
    return Path("/proc/self/maps").read_text().count("/memfd:weights")


class Frame:
    """A connection that holds one message."""

    def __init__(self, content=None):
        self.content = content

    def send_bytes(self, content):
        self.content = content

    def recv_bytes(self):
        return self.content


@pytest.fixture
def make_router(monkeypatch, tmp_path):
    def start_engine(spec, gpus, log, *, timeout):
        return EngineClient(FakeProcess(), whereabouts=f"See {log.name}.", timeout=timeout)

    def make(engines=2, max_retries=3, **placement):
        rollout = RolloutConfig(max_retries=max_retries)
        return Router(Placement(SPEC, processes=engines, **placement), rollout, tmp_path, seed=0)

    monkeypatch.setattr(process, "EngineProcess", start_engine)
    return make


def in_event_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        # The limit only turns a hang into a failure.
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), timeout=60))

    return run


def engines_of(router):
    return [client.connection for client in router.pool.processes]


def request(token, max_new_tokens=8, **fields):
    return Request([token], max_new_tokens, temperature=1.0, top_p=1.0, top_k=0, stop_tokens=(), seed=0, **fields)


def tokens_on(engine):
    return [request.prompt[0] for request in engine.requests.values()]


async def settle():
    """Let every task that can run reach its next wait."""
    for _ in range(10):
        await asyncio.sleep(0)


async def submit(router, request, slot=0):
    task = asyncio.create_task(router.generate(request, slot))
    await settle()
    return task


async def kill(router, index):
    client = router.pool.processes[index]
    client.connection.close()
    await client.ended.wait()
    await settle()


@in_event_loop
async def test_a_new_group_goes_to_the_engine_with_the_fewest_outstanding_tokens(make_router):
    with make_router() as router:
        await router.load_weights(OneTensor(1.0), version=0)
        await submit(router, request(10, max_new_tokens=100), slot=0)
        await submit(router, request(11, max_new_tokens=60), slot=2)
        await submit(router, request(12, max_new_tokens=60), slot=4)
        await submit(router, request(13, max_new_tokens=60), slot=5)
        assert [tokens_on(engine) for engine in engines_of(router)] == [[10, 13], [11, 12]]


@in_event_loop
async def test_a_finished_request_no_longer_counts_against_its_engine(make_router):
    with make_router() as router:
        await router.load_weights(OneTensor(1.0), version=0)
        first, second = engines_of(router)
        long = await submit(router, request(10, max_new_tokens=1000), slot=0)
        await submit(router, request(11), slot=1)
        first.finish_all()
        await long
        await submit(router, request(12), slot=3)
        assert (tokens_on(first), tokens_on(second)) == ([12], [11])


@in_event_loop
async def test_a_group_stays_on_one_engine_while_the_other_is_idle_and_across_a_sync(make_router):
    with make_router() as router:
        await router.load_weights(OneTensor(1.0), version=0)
        await submit(router, request(10), slot=7)
        await submit(router, request(11), slot=7)
        await router.load_weights(OneTensor(2.0), version=1)
        await submit(router, request(12), slot=7)
        assert [tokens_on(engine) for engine in engines_of(router)] == [[], [10, 11, 12]]


@in_event_loop
async def test_requests_that_are_made_together_travel_together_and_get_their_own_replies(make_router):
    with make_router(engines=1) as router:
        await router.load_weights(OneTensor(1.0), version=0)
        (engine,) = engines_of(router)
        replies = asyncio.gather(*(router.generate(request(token), slot=0) for token in (10, 11, 12)))
        await settle()
        assert len(engine.commands(messages.Add)) == 1
        engine.finish_all()
        assert [reply.token_ids.tolist() for reply in await replies] == [[10], [11], [12]]


@in_event_loop
async def test_each_engine_can_be_addressed_by_the_name_in_its_replies(make_router):
    with make_router() as router:
        await router.load_weights(OneTensor(1.0), version=0)
        assert list(router.ranks_by_engine.values()) == [[0], [0]]
        for name, engine in zip(router.ranks_by_engine, engines_of(router), strict=True):
            task = await submit(router, request(10), slot=router.slot_on(name))
            assert tokens_on(engine) == [10]
            engine.finish_all()
            assert (await task).engine == name


@in_event_loop
async def test_a_lost_engines_request_and_its_group_move_to_the_other_engine(make_router):
    with make_router() as router:
        await router.load_weights(OneTensor(1.0), version=0)
        lost, survivor = engines_of(router)
        task = await submit(router, request(10), slot=0)
        assert tokens_on(lost) == [10]
        await kill(router, 0)
        await submit(router, request(11), slot=0)
        assert tokens_on(survivor) == [10, 11]
        survivor.finish_all()
        assert (await task).token_ids.tolist() == [10]
        assert not router.starved


@in_event_loop
async def test_without_an_engine_requests_wait_for_a_replacement_with_the_last_weights(make_router):
    with make_router(engines=1) as router:
        await router.load_weights(OneTensor(1.0), version=0)
        await router.load_weights(OneTensor(2.0), version=1)
        (lost,) = engines_of(router)
        task = await submit(router, request(10))
        await kill(router, 0)
        assert router.starved
        assert not task.done()

        await router.restore()
        await settle()
        (replacement,) = engines_of(router)
        assert replacement is not lost
        assert replacement.weight == 2.0
        assert [commit.version for commit in replacement.commands(messages.Commit)] == [1]
        assert not router.starved
        replacement.finish_all()
        assert (await task).token_ids.tolist() == [10]


@in_event_loop
async def test_a_request_fails_once_it_has_lost_more_engines_than_max_retries(make_router):
    with make_router(engines=3, max_retries=1) as router:
        await router.load_weights(OneTensor(1.0), version=0)
        task = await submit(router, request(10), slot=0)
        await kill(router, 0)
        assert not task.done()
        await kill(router, 1)
        with pytest.raises(RunError, match=r"rollout\.max_retries.*engine_0_1\.log"):
            await task
        assert tokens_on(engines_of(router)[2]) == []


@in_event_loop
async def test_cancelling_a_request_aborts_only_that_one_and_a_late_reply_does_no_harm(make_router):
    with make_router(engines=1) as router:
        await router.load_weights(OneTensor(1.0), version=0)
        (engine,) = engines_of(router)
        cancelled = await submit(router, request(10))
        kept = await submit(router, request(11))
        cancelled.cancel()
        await settle()
        assert [engine.requests[abort.key].prompt for abort in engine.commands(messages.Abort)] == [[10]]
        engine.finish_all()
        assert (await kept).token_ids.tolist() == [11]
        assert cancelled.cancelled()


@in_event_loop
async def test_a_reply_with_nan_logprobs_stops_the_run_and_names_the_engine(make_router):
    with make_router() as router:
        await router.load_weights(OneTensor(1.0), version=0)
        task = await submit(router, request(10), slot=1)
        engines_of(router)[1].finish_all(logprob=np.nan)
        with pytest.raises(RunError, match=r"engine_0_1\.log"):
            await task


@pytest.mark.parametrize("field", ["stop_texts", "answer_stop_texts"])
@in_event_loop
async def test_the_tokenizer_is_sent_once_just_before_the_first_stop_text(make_router, field):
    with make_router(engines=1, tokenizer=b"{}") as router:
        await router.load_weights(OneTensor(1.0), version=0)
        (engine,) = engines_of(router)
        engine.received.clear()
        with_stop_text = replace(request(11), **{field: ("end",)})
        for asked in (request(10), with_stop_text, with_stop_text):
            await submit(router, asked)
        kinds = [type(message) for message in engine.received]
        assert kinds == [messages.Add, messages.UseTokenizer, messages.Add, messages.Add]


@in_event_loop
async def test_stop_texts_are_refused_without_a_tokenizer(make_router):
    with make_router() as router:
        await router.load_weights(OneTensor(1.0), version=0)
        with pytest.raises(UserError, match=r"tokenizer\.json"):
            await router.generate(request(10, stop_texts=("end",)), slot=0)


@in_event_loop
async def test_each_sync_gives_every_engine_the_weights_and_a_seed_of_its_own(make_router):
    with make_router() as router:
        for version, value in enumerate([1.0, 2.0]):
            await router.load_weights(OneTensor(value), version=version)
            assert [engine.weight for engine in engines_of(router)] == [value, value]
        seeds = {commit.seed for engine in engines_of(router) for commit in engine.commands(messages.Commit)}
        assert len(seeds) == 4


@in_event_loop
async def test_a_checksum_mismatch_stops_the_sync_and_names_the_tensor(make_router):
    with make_router() as router:
        engines_of(router)[1].wrong_tensors = ["layers.3.mlp"]
        with pytest.raises(RunError, match=r"layers\.3\.mlp"):
            await router.load_weights(OneTensor(1.0), version=0)


@pytest.mark.parametrize(("keeps_sync_buffer", "mappings"), [(True, 3), (False, 0)])
@in_event_loop
async def test_the_syncs_buffer_can_be_gone_before_engines_take_their_cache(make_router, keeps_sync_buffer, mappings):
    gc.collect()
    of_other_tests = sync_buffers()
    with make_router(keeps_sync_buffer=keeps_sync_buffer) as router:
        for version in range(2):
            await router.load_weights(OneTensor(version + 1.0), version=version)
            for engine in engines_of(router):
                assert engine.weight == version + 1.0
                assert engine.sync_buffers_at_commit - of_other_tests == mappings


@pytest.mark.parametrize(
    ("command", "keeps_sync_buffer"),
    [
        *itertools.product([messages.Begin, messages.Attach, messages.Load, messages.Commit], [True, False]),
        (messages.Detach, False),
    ],
)
@in_event_loop
async def test_an_engine_that_is_lost_in_a_sync_is_left_out_until_the_next(make_router, command, keeps_sync_buffer):
    with make_router(keeps_sync_buffer=keeps_sync_buffer) as router:
        lost, survivor = engines_of(router)
        lost.dies_at = command
        await router.load_weights(OneTensor(1.0), version=0)
        assert survivor.weight == 1.0
        assert len(router.ranks_by_engine) == 1

        await router.load_weights(OneTensor(2.0), version=1)
        assert [engine.weight for engine in engines_of(router)] == [2.0, 2.0]
        assert len(router.ranks_by_engine) == 2


@in_event_loop
async def test_a_sync_that_loses_the_only_engine_is_repeated_on_a_new_one(make_router):
    with make_router(engines=1, max_retries=1) as router:
        engines_of(router)[0].dies_at = messages.Load
        await router.load_weights(OneTensor(1.0), version=0)
        assert [engine.weight for engine in engines_of(router)] == [1.0]


@in_event_loop
async def test_a_sync_that_loses_the_only_engine_fails_without_retries(make_router):
    with make_router(engines=1, max_retries=0) as router:
        engines_of(router)[0].dies_at = messages.Load
        with pytest.raises(RunError, match=r"rollout\.max_retries.*engine_0_0\.log"):
            await router.load_weights(OneTensor(1.0), version=0)


@pytest.mark.parametrize(("sleeps", "commands"), [(True, 1), (False, 0)])
@in_event_loop
async def test_engines_sleep_only_if_the_placement_says_so(make_router, sleeps, commands):
    with make_router(sleeps=sleeps) as router:
        await router.load_weights(OneTensor(1.0), version=0)
        await router.sleep()
        assert [len(engine.commands(messages.Sleep)) for engine in engines_of(router)] == [commands, commands]
