"""Stop texts, scoring, forked prompts, multi-step decoding and FP8, in the real vLLM on the CPU."""

import asyncio
import functools
import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from support import decoding, formulas
from support.ranks import ROOT
from support.trainers import make_config
from transformers import AutoModelForImageTextToText

from megatron_rl.checkpoint.reader import open_model
from megatron_rl.engines.placement import place
from megatron_rl.planning.engine_memory import Demand
from megatron_rl.planning.memory import Footprint
from megatron_rl.records import Request
from megatron_rl.run import tiny
from megatron_rl.weight_sync import buckets
from model_bridges.errors import RunError
from model_bridges.weights import StoredWeights

OUR_RUNNER = "rollout.engine=vllm rollout.vllm.worker_cls=support.replaying_worker.Worker"
TRUNCATED = Request([2 + n % 9 for n in range(12)], 14, 0.5, 0.7, 6, (), 0)


@pytest.fixture
def with_engine(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "support" / "vllm_plugin")

    return functools.partial(decoding.with_engine, tmp_path)


@pytest.fixture
def folder(tmp_path):
    tiny.WRITERS["builtin:tiny"](tmp_path / "model", 0)
    return tmp_path / "model"


def test_transformers_stops_at_texts_and_scores(with_engine, folder):
    async def exercise(router, _):
        await decoding.stops_at_a_text(router, folder, Request([3, 4, 5], 12, 0.5, 1.0, 0, (), 0))
        await decoding.scores_a_prompt(router, formulas.load(folder), [3, 4, 5, 9, 2], 0.5, 1e-4, top=5)
        await decoding.reports_candidates(router, formulas.load(folder), TRUNCATED, 1e-4)

    with_engine(folder, "rollout.engine=transformers rollout.temperature=0.5", exercise)


def test_multi_step_decoding_gives_the_policys_tokens(with_engine, folder):
    """Five replies share four places. They end inside a scheduler step, at a stop token, and at `max_model_len`."""
    model, shapes = formulas.load(folder), [(1, 21, ()), (5, 2, ()), (30, 18, ()), (9, 30, (3, 7)), (4, 12, ())]
    requests = [Request([2 + n % 9 for n in range(size)], most, 0.5, 1.0, 0, stops, 0) for size, most, stops in shapes]

    async def exercise(router, _):
        error, tokens_a_trip = await decoding.replies_of_all_lengths(router, model, requests, 0.5)
        assert error < 0.05 and tokens_a_trip > 2
        await decoding.stops_at_a_text(router, folder, requests[-1])
        await decoding.aborts_cancelled_requests(router, requests[-1])
        assert await decoding.reports_candidates(router, model, TRUNCATED, 0.03) > 2
        stopped = replace(TRUNCATED, with_mask=True, max_new_tokens=30, stop_texts=tuple("012345"), stop_tokens=(6, 7))
        for reply in await asyncio.gather(*(router.generate(stopped, 0) for _ in range(3))):
            decoding.check_candidates(model, stopped, reply, 0.05)
        await decoding.scores_a_prompt(router, model, requests[2].prompt, 0.5, 0.05, top=5)

    with_engine(folder, f"{OUR_RUNNER} rollout.temperature=0.5", exercise, demand=Demand(4, 30, 48))


@pytest.mark.parametrize("name", ["moe", "qwen3_moe"])
def test_multi_step_decoding_reports_every_tokens_experts(with_engine, model_folder, name):
    """Five replies share four places. They cross a block of 128 tokens, and end inside a scheduler step."""
    model = formulas.load(model_folder(name))
    shapes = [(1, 21, ()), (110, 40, ()), (120, 19, ()), (9, 30, tuple(range(3, 9))), (4, 12, ())]
    requests = [Request([2 + n % 9 for n in range(size)], most, 1.0, 1.0, 0, stops, 0) for size, most, stops in shapes]

    async def exercise(router, _):
        await decoding.reports_routes(router, model, requests)

    with_engine(model_folder(name), f"{OUR_RUNNER} train.replay_routes=true", exercise, demand=Demand(4, 160, 200))


@pytest.mark.parametrize("caches", [False, True])
def test_a_groups_prompt_is_computed_once(with_engine, model_folder, tmp_path, caches):
    """A block has 128 tokens. The last group has more members than the engine has places."""
    folder, generator, sizes = model_folder("tied"), np.random.default_rng(0), {128: 2, 129: 2, 150: 3, 20: 6}
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def group(length, size):
        return [Request(generator.integers(2, 40, length).tolist(), 6, 1.0, 1.0, 0, (), 0)] * size

    async def exercise(router, source):
        for length, size in sizes.items():
            assert (await decoding.replies_of_all_lengths(router, model, group(length, size), 1.0))[0] < 0.05
        logs = "".join(log.read_text() for log in (tmp_path / "logs").iterdir())
        forks = [int(length) for start, length in re.findall(r"STARTS at (\d+) of (\d+)", logs) if int(start)]
        assert forks == [128, 129, 150, 150, 20, 20, 20]
        assert logs.count("at 149 of 150") == 2
        # A sync finds followers that still wait for their leader.
        requests = group(200, 3) + group(201, 3)
        sampling = asyncio.create_task(decoding.replies_of_all_lengths(router, model, requests, 1.0))
        await asyncio.sleep(0.05)
        await router.load_weights(StoredWeights(source, torch.float32), 1)
        assert (await sampling)[0] < 0.05

    settings = f"{OUR_RUNNER} rollout.vllm.enable_prefix_caching={caches} rollout.vllm.max_num_batched_tokens=140"
    with_engine(folder, settings, exercise, demand=Demand(4, 201, 256))


def lengths_of_latecomers(folder):
    """After a few steps: of one beside 16 that decode, of two, and of one that has waited long enough."""
    from megatron_rl.engines.vllm import scheduler
    from megatron_rl.engines.vllm.backend import VllmBackend

    rollout = make_config(folder, "rollout.engine=vllm").rollout
    engine = VllmBackend(
        place(rollout, open_model(str(folder)), "float32", Demand(32, 4, 48), Footprint()).spec, folder
    )

    def after_adding(keys, wait):
        scheduler.MAX_PREFILL_WAIT = wait
        engine.add({key: Request([2 + key % 9, 2 + key // 9, 4], 40, 1.0, 1.0, 0, (), 0) for key in keys}, {})
        for _ in range(3):
            engine.step()
        return list(engine.lengths().values())[16:]

    return [after_adding(*each) for each in [(range(16), 1e3), ([16], 1e3), ([17], 1e3), ([18], 0)]][1:]


@pytest.fixture(scope="module")
def vllm_process():
    with decoding.process_for_vllm() as call:
        yield call


def test_new_requests_join_a_large_batch_together(folder, vllm_process):
    assert vllm_process(lengths_of_latecomers, folder) == [[0], [3, 3], [6, 6, 3]]


def search_by_groups():
    from megatron_rl.engines.vllm import candidates

    torch.manual_seed(0)
    for vocab in (4096, 4001):
        logits = torch.randn(5, vocab).bfloat16()
        logits[0, :: vocab // 32] += 10  # All in one group.
        values, ids = candidates.likeliest(logits, 20)
        assert torch.equal(values, logits.topk(20).values) and torch.equal(values, logits.gather(1, ids))
        assert ids.sort().values.diff().all()


def test_the_search_by_groups_finds_the_likeliest_tokens(vllm_process):
    vllm_process(search_by_groups)


def largest_errors_of_the_candidates_sampler():
    """Of the probabilities that it reports, and of the share of 600 draws that each token gets."""
    from megatron_rl.engines.vllm import candidates

    np.random.seed(0)
    settings = {"temperature": 0.5, "top_k": 4, "top_p": 0.85}
    states = SimpleNamespace(
        **{name: SimpleNamespace(np=[value]) for name, value in settings.items()}, num_logprobs=[5]
    )
    # Of the four likeliest tokens, the first three have 89%.
    logits = torch.tensor([0.05, 0.25, 0.1, 0.4, 0.15, 0.05]).log().mul(0.5).expand(600, -1)
    ids, logprobs = candidates.sample(logits, SimpleNamespace(sampling_states=states, may_mask_logits=[True]), 0)
    expected = torch.tensor([0, 0.25, 0, 0.4, 0.15, 0]) / 0.8
    shares = ids[:, 0].bincount(minlength=6) / len(ids)
    return (logprobs.exp() - expected[ids]).abs().max().item(), (shares - expected).abs().max().item()


@pytest.mark.slow
def test_our_sampler_draws_from_the_mask_that_it_reports(vllm_process):
    logprob_error, share_error = vllm_process(largest_errors_of_the_candidates_sampler)
    assert logprob_error < 1e-5 and share_error < 0.06


def masks_of_a_step():
    from megatron_rl.engines.vllm.candidates import StepCandidates

    # In the last row, more tokens tie than there are columns, and the sampled one is not among those.
    ids = np.array([[5, 5, 1, 2], [7, 3, 7, 4], [6, 1, 6, 2], [9, 1, 2, 3]])
    logprobs = np.where(np.arange(4) <= np.array([[1], [2], [3], [3]]), -1.0, -np.inf)
    step = StepCandidates(SimpleNamespace(logprob_token_ids=ids, logprobs=logprobs))
    return [[array.tolist() for array in step.masks(rows)] for rows in (slice(0, 2), slice(2, 4))]


def test_a_mask_has_the_kept_tokens_and_always_the_sampled_one(vllm_process):
    assert vllm_process(masks_of_a_step) == [[[1, 2], [5, 3, 7]], [[3, 3], [1, 6, 2, 1, 2, 9]]]


def in_fp8(folder):
    """transformers, with the same weights rounded in plain torch."""

    def rounded(x):
        scale = x.abs().amax(-1, keepdim=True) / 448
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    for name, parameter in model.model.language_model.named_parameters():
        if "proj" in name and not any(word in name for word in ("in_proj_a", "in_proj_b", "shared")):
            parameter.copy_(rounded(parameter.bfloat16().float()))
    return model


def test_an_fp8_engine_is_quantised_and_checked_at_each_sync(with_engine, model_folder, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 30_000)  # So a parameter's parts come in several buckets.
    folder, request = model_folder("moe"), Request(list(range(20, 40)), 40, 1.0, 1.0, 0, (), 0)

    async def exercise(router, source):
        deliver, read, names = router.pool.deliver, source.tensors.read, StoredWeights(source, torch.float32).shapes
        for ending in ("v_proj.weight", "experts.down_proj"):
            name = next(name for name in names if name.endswith(ending))

            async def skipping(buffer, entries, name=name):
                if kept := [entry for entry in entries if entry.name != name]:
                    await deliver(buffer, kept)

            with (
                mock.patch.object(source.tensors, "read", lambda *place: -read(*place)),
                mock.patch.object(router.pool, "deliver", skipping),
                pytest.raises(RunError, match=f"1 of the engine's tensors .*{ending}"),
            ):
                await router.load_weights(StoredWeights(source, torch.float32), 1)
        await router.load_weights(StoredWeights(source, torch.float32), 2)
        reply = await router.generate(request, 0)
        exact = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        errors = [decoding.error(model, request, reply, 1.0).mean() for model in (in_fp8(folder), exact)]
        print(errors)
        assert errors[0] < errors[1] < 0.4 and "FP8" in router.placement.describe()

    with_engine(folder, "rollout.engine=vllm rollout.quantization=fp8", exercise)
