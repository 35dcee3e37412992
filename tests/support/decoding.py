"""Checks of an engine's decoding against transformers, for the CPU and the GPU."""

import asyncio
import contextlib
import multiprocessing
import os
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from megatron_rl.checkpoint.reader import open_model
from megatron_rl.engines import process
from megatron_rl.planning.engine_memory import Demand
from megatron_rl.records import Request
from model_bridges.errors import RunError
from model_bridges.hf import patches
from model_bridges.weights import StoredWeights
from support.ranks import ROOT, TIMEOUT
from support.trainers import make_config, make_router

SHORT = Demand(sequences=4, prompt_tokens=30, max_length=64)


def _enter_an_engines_environment():
    sys.path.insert(0, str(ROOT / "tests" / "support" / "vllm_plugin"))
    os.environ.update(process.environment(range(1)))


@contextlib.contextmanager
def process_for_vllm():
    """Yield a function that calls another in a new process, where it may import vLLM.

    vLLM registers its config classes over transformers'. Triton's interpreter must be on before Triton is imported.
    """
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        pool = context.Pool(1, _enter_an_engines_environment)
    with pool:
        yield lambda function, *arguments: pool.apply_async(function, arguments).get(TIMEOUT)


def with_engine(logs, folder, settings, exercise, demand=SHORT):
    """Awaits `exercise(router, source)` after a first sync. Requests to an engine that has ended would only wait."""
    source, config = open_model(str(folder)), make_config(folder, f"{settings} output_dir={logs}")

    async def opened():
        with make_router(config, source, demand) as router:
            held = router.placement.parts_of(source)
            await router.load_weights(StoredWeights(held, torch.float32), 0)
            (engine,) = router.pool.processes
            work, ended = map(asyncio.create_task, (exercise(router, held), engine.ended.wait()))
            await asyncio.wait([work, ended], return_when=asyncio.FIRST_COMPLETED)
            assert not engine.failure, engine.failure
            await work

    asyncio.run(asyncio.wait_for(opened(), TIMEOUT))


def reference_logprobs(model, prompt, generation, temperature):
    """`[sampled tokens, vocab]`."""
    ids = torch.tensor([[*prompt, *generation.token_ids.tolist()]], device=model.device)
    with torch.no_grad(), patches.exact(model):
        logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1).cpu().numpy()


def error(model, request, generation, temperature):
    every = reference_logprobs(model, request.prompt, generation, temperature)
    return np.abs(every[np.arange(len(every)), generation.token_ids] - generation.logprobs)


async def replies_of_all_lengths(router, model, requests, temperature):
    """The largest mean error of one reply's log-probs, and the tokens for each trip through vLLM's scheduler."""
    replies = await asyncio.gather(*(router.generate(request, 0) for request in requests))
    for request, reply in zip(requests, replies, strict=True):
        stops = [index for index, token in enumerate(reply.token_ids) if token in request.stop_tokens]
        assert stops == ([] if reply.truncated else [len(reply.token_ids) - 1])
        assert len(reply.token_ids) == request.max_new_tokens or not reply.truncated
    errors = [error(model, *pair, temperature) for pair in zip(requests, replies, strict=True)]
    print(
        "errors by prompt length:",
        [(len(r.prompt), round(float(e.mean()), 3)) for r, e in zip(requests, errors, strict=True)],
    )
    trips = sum(reply.passes + 1 for reply in replies)
    return max(own.mean() for own in errors if len(own) > 4), sum(map(len, errors)) / trips


def chosen_experts(model, token_ids):
    """Return transformers' experts as `[tokens, layers, top_k]`, sorted."""
    ids = torch.tensor([token_ids], device=model.device)
    with torch.no_grad(), patches.exact(model):
        router_logits = model(ids, use_cache=False, output_router_logits=True).router_logits
    top = torch.stack(router_logits, dim=1).topk(model.config.get_text_config().num_experts_per_tok).indices
    return top.sort().values.cpu().numpy()


async def reports_routes(router, model, requests):
    """Hold each reply's experts to transformers', in two turns. The second can find the first in the prefix cache."""
    for _ in range(2):
        replies = await asyncio.gather(*(router.generate(request, 0) for request in requests))
        turns = [[*own.prompt, *reply.token_ids.tolist()] for own, reply in zip(requests, replies, strict=True)]
        for tokens, reply in zip(turns, replies, strict=True):
            expected = chosen_experts(model, tokens)
            assert reply.routes.shape == expected.shape
            is_right = (reply.routes[:-1, :, :, None] == expected[:-1, :, None, :]).any(-1)
            # In bf16, a close call goes the other way. Another token's experts would agree about half as often.
            assert is_right.mean() > 0.95 and is_right[-len(reply.token_ids) :].mean() > 0.9
        assert sum(len(reply.token_ids) for reply in replies) > 2 * sum(reply.passes + 1 for reply in replies)
        requests = [replace(own, prompt=[*tokens, 7]) for own, tokens in zip(requests, turns, strict=True)]


def check_candidates(model, request, reply, tolerance):
    """Hold a reply's masks, likeliest tokens and log-probs to transformers'. Return the masks' sizes.

    Rounding may move a token across the edge of a mask, so each mask must lie between a narrower and a wider one.
    """
    found, count = reply.candidates, len(reply.token_ids)
    every = reference_logprobs(model, request.prompt, reply, request.temperature)
    assert (found.mask_ids is not None, found.top_ids is not None) == (request.with_mask, request.num_top > 0)
    if request.with_mask:
        kept = np.zeros(every.shape, bool)
        kept[np.repeat(np.arange(count), found.mask_sizes), found.mask_ids] = True
        assert kept.sum(1).tolist() == found.mask_sizes.tolist() and kept[np.arange(count), reply.token_ids].all()
        ordered = -np.sort(-every)[:, : request.top_k]
        mass_before = (np.exp(ordered).cumsum(1) - np.exp(ordered)) / np.exp(ordered).sum(1, keepdims=True)
        narrow, wide = ((mass_before < request.top_p + margin).sum(1) for margin in (-tolerance, tolerance))
        slack = 8 * tolerance
        assert kept[every > ordered[np.arange(count), narrow - 1, None] + slack].all()
        assert not kept[every < ordered[np.arange(count), wide - 1, None] - slack].any()
        assert narrow.mean() - 0.5 < found.mask_sizes.mean() < wide.mean() + 0.5
        every = torch.tensor(np.where(kept, every, -np.inf)).log_softmax(-1).numpy()
    assert np.abs(every[np.arange(count), reply.token_ids] - reply.logprobs).mean() < tolerance
    if request.num_top:
        is_token, likeliest = found.top_ids >= 0, -np.sort(-every)[:, : request.num_top]
        assert is_token.tolist() == np.isfinite(likeliest).tolist()
        for expected in (likeliest, np.take_along_axis(every, found.top_ids, 1)):
            assert np.abs(expected - found.top_logprobs)[is_token].mean() < tolerance
    return found.mask_sizes


async def reports_candidates(router, model, request, tolerance):
    """Three like requests at a time, for each kind of candidates. Then all kinds in a batch, beside a greedy request.

    `request` has a top-p and a top-k. Return the tokens for each scheduler step.
    """
    kinds = [
        replace(request, with_mask=True),
        replace(request, with_mask=True, top_p=1.0, top_k=3, num_top=4),
        replace(request, top_p=1.0, top_k=0, num_top=4),
    ]
    lengths = [request.max_new_tokens - fewer for fewer in (0, 3, 7)]
    batches = [[replace(kind, max_new_tokens=length, seed=length) for length in lengths] for kind in kinds]
    greedy = replace(request, temperature=0.0, top_p=1.0, top_k=0)
    tokens = steps = 0
    for batch in [*batches, [*kinds, greedy]]:
        for own, reply in zip(batch, await asyncio.gather(*(router.generate(own, 0) for own in batch)), strict=True):
            tokens += len(reply.token_ids)
            steps += reply.passes + 1
            if own is greedy:
                assert reply.candidates is None
            else:
                check_candidates(model, own, reply, tolerance)
    return tokens / steps


async def stops_at_a_text(router, folder, request):
    """The text begins inside one token of the greedy reply, or with it, and ends in a later one."""
    decode = Tokenizer.from_file(str(folder / "tokenizer.json")).decode
    request = replace(request, temperature=0.0)
    whole = (await router.generate(request, 0)).token_ids.tolist()
    texts = [decode(whole[:count], skip_special_tokens=False) for count in range(len(whole) + 1)]
    text = texts[len(whole) // 2][-3:]
    assert text
    count = next(count for count, start in enumerate(texts) if text in start)
    stopped, other = await asyncio.gather(
        *(router.generate(replace(request, stop_texts=own), 0) for own in (("never", text), ("never",)))
    )
    assert (stopped.token_ids.tolist(), len(stopped.logprobs), stopped.truncated) == (whole[:count], count, False)
    assert (other.token_ids.tolist(), other.truncated) == (whole, True)
    for is_reasoning, expected in ((False, whole[:count]), (True, whole)):
        reply = await router.generate(replace(request, answer_stop_texts=(text,), starts_in_reasoning=is_reasoning), 0)
        assert reply.token_ids.tolist() == expected


async def aborts_cancelled_requests(router, request):
    """The first and the last of three requests with one prompt are cancelled once they are sent."""
    request = replace(request, prompt=[2 + n % 9 for n in range(12)], max_new_tokens=30, temperature=0.0)
    whole = await router.generate(request, 0)
    first, kept, last = (asyncio.create_task(router.generate(request, 0)) for _ in range(3))
    for _ in range(3):
        await asyncio.sleep(0)
    first.cancel()
    last.cancel()
    assert (await kept).token_ids.tolist() == whole.token_ids.tolist()
    assert (await router.generate(request, 0)).token_ids.tolist() == whole.token_ids.tolist()
    assert first.cancelled() and last.cancelled()


async def scores_a_prompt(router, model, prompt, temperature, tolerance, top=24):
    got = await router.generate(Request(prompt, 1, temperature, 1.0, 0, (), 0, score_top=top), 0)
    every = reference_logprobs(model, prompt[:1], got, temperature)
    assert got.token_ids.tolist() == prompt[1:] and got.top_ids.shape == (len(prompt) - 1, top)
    assert np.abs(every[np.arange(len(every)), got.token_ids] - got.logprobs).mean() < tolerance
    assert np.abs(np.take_along_axis(every, got.top_ids, 1) - got.top_logprobs).mean() < tolerance
    assert np.abs(-np.sort(-every)[:, :top] - got.top_logprobs).mean() < tolerance


async def stops_without(router, source, name):
    """The next weights are all halved, and this tensor never arrives."""
    deliver, read = router.pool.deliver, source.tensors.read

    async def skipping(buffer, entries):
        await deliver(buffer, [entry for entry in entries if entry.name != name])

    with (
        mock.patch.object(source.tensors, "read", lambda *place: read(*place) / 2),
        mock.patch.object(router.pool, "deliver", skipping),
        pytest.raises(RunError, match=f"1 of the engine's tensors .* {name}"),
    ):
        await router.load_weights(StoredWeights(source, torch.float32), 1)
