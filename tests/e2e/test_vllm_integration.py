"""What we rely on inside vLLM, against the installed one. `make test-latest` runs this against the next release."""

import contextlib
import functools
import importlib
import pickle
import re
from typing import override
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
from megatron_rl.planning import engine_memory
from megatron_rl.planning.engine_memory import Demand
from megatron_rl.planning.memory import Footprint
from megatron_rl.records import Request
from megatron_rl.run import tiny
from model_bridges.errors import UserError
from model_bridges.kernels import patches as kernel_patches
from model_bridges.runtime import distributed

PLUGIN = ROOT / "tests" / "support" / "vllm_plugin"
OUR_RUNNER = "rollout.engine=vllm rollout.vllm.worker_cls=support.replaying_worker.Worker"


@pytest.fixture(scope="module")
def beside_vllm():
    with decoding.process_for_vllm() as call:
        yield call


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)
    tiny.WRITERS["builtin:tiny"](tmp_path / "model", 0)
    return tmp_path / "model"


def engine_log(tmp_path):
    return "".join(log.read_text() for log in (tmp_path / "logs").iterdir())


def locate_every_patch():
    from megatron_rl.engines.vllm import patches

    # Importing these checks the methods that our subclasses override.
    importlib.import_module("megatron_rl.engines.vllm.worker")
    return [hasattr(*patch.locate()) for patch in patches.PATCHES]


def test_every_patch_and_override_finds_its_target(beside_vllm):
    assert set(beside_vllm(locate_every_patch)) == {True}


def temperatures_in_a_worker(temperatures):
    from vllm import SamplingParams

    from megatron_rl.engines.vllm import patches

    with contextlib.ExitStack() as stack:
        for patch in patches.PATCHES:
            if patch.target.endswith(("_verify_args", "_MAX_TEMP")):
                owner, name = patch.locate()
                stack.enter_context(mock.patch.object(owner, name, patch.replace(getattr(owner, name))))
        return [pickle.loads(pickle.dumps(SamplingParams(temperature=each))).temperature for each in temperatures]


def test_vllm_keeps_every_temperature_that_the_trainer_takes(beside_vllm):
    temperatures = [0, 0.001, 0.7, 4]
    assert beside_vllm(temperatures_in_a_worker, temperatures) == temperatures


def delta_rule_outputs_while_profiling():
    """Return what vLLM's layer, and the patched one, leave in an output that held NaNs."""
    from vllm.config import VllmConfig
    from vllm.forward_context import set_forward_context

    from megatron_rl.engines.vllm import patches

    (patch,) = [patch for patch in patches.PATCHES if patch.target.endswith("._forward_core")]
    original = getattr(*patch.locate())
    outputs = torch.full((2, 3), torch.nan)
    with set_forward_context(None, VllmConfig()):
        for forward_core, output in zip((original, patch.replace(original)), outputs, strict=True):
            forward_core(mock.Mock(), mixed_qkv=None, b=None, a=None, core_attn_out=output)
    return outputs


def test_the_profiling_run_reads_no_uninitialized_memory(beside_vllm):
    unpatched, patched = beside_vllm(delta_rule_outputs_while_profiling)
    assert unpatched.isnan().all(), "vLLM initializes the output itself, so the patch can go"
    assert patched.tolist() == [0, 0, 0]


def gate_products(tokens):
    """Return how vLLM's Gated DeltaNet computes its input projections, for a batch of each size in turn."""
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn

    from megatron_rl.engines.vllm import skinny_gemm, skinny_layers

    class Linear:
        def __init__(self, rows, quant_method):
            self.weight = torch.zeros(rows, 2560)
            self.quant_method = quant_method

        def __call__(self, x):
            return self.quant_method.apply(self, x), None

    class ProjectionsEnded(Exception):
        pass

    events = []
    layer = mock.Mock(_ba_events=(None, None), enable_fused_gdn_spec_decode=False, gqa_interleaved_layout=True)
    layer.fix_query_key_value_ordering.side_effect = ProjectionsEnded
    layer.in_proj_qkvz = Linear(12288, skinny_layers._SkinnyMethod(132))
    layer.in_proj_ba = Linear(64, mock.Mock())
    layer.forward_cuda = functools.partial(qwen_gdn_linear_attn.QwenGatedDeltaNetAttention.forward_cuda, layer)
    skinny_layers._overlap_gates(layer, 132)

    def on_two_streams(*_args, **_kwargs):
        events.append("two streams")
        return None, [None]

    with (
        mock.patch.object(
            skinny_gemm, "linear", lambda _x, w, _tiling, **how: events.append((len(w), how["overlaps"]))
        ),
        mock.patch.object(qwen_gdn_linear_attn, "execute_in_parallel", on_two_streams),
        mock.patch.object(torch.cuda, "is_current_stream_capturing"),
    ):
        for count in tokens:
            with contextlib.suppress(ProjectionsEnded):
                layer.forward_cuda(torch.zeros(count, 2560), qkvz_input=None)
    return events


def test_the_gates_overlap_only_with_a_skinny_gemm_right_before_them(beside_vllm):
    small_batch = [(12288, False), (64, True)]
    assert beside_vllm(gate_products, [16, 17, 1]) == [*small_batch, "two streams", *small_batch]


def apply_after_a_rename():
    from vllm.model_executor.models import registry

    from megatron_rl.engines.vllm import patches
    from megatron_rl.engines.vllm.settings import Settings

    with mock.patch.dict(vars(registry)), mock.patch.object(patches, "_applied", set()):
        del registry._run_in_subprocess
        with pytest.raises(UserError, match=r"has no vllm\.model_executor\.models\.registry:_run_in_subprocess"):
            patches.apply(Settings(optimize=True, images=False, fp8=False))


def override_after_a_rename():
    from vllm.v1.core.sched.scheduler import Scheduler

    from megatron_rl.engines.vllm import patches

    class Subclass(Scheduler):
        @override
        def renamed_upstream(self): ...

    with pytest.raises(UserError, match=r"has no .*Scheduler\.renamed_upstream"):
        patches.check_overrides(Subclass, Scheduler)


@pytest.mark.parametrize("check", [apply_after_a_rename, override_after_a_rename])
def test_a_missing_target_raises_and_is_named(beside_vllm, check):
    beside_vllm(check)


def copy_blocks_that_are_stored_by_token():
    from vllm.v1.worker import utils

    from megatron_rl.engines.vllm import patches

    storage = torch.randn(2, 6, 16, 2, 8)  # [layers, blocks, tokens, heads, channels]
    expected = storage.clone()
    expected[:, [4, 5]] = storage[:, [1, 1]]
    caches = [patches.in_memory_order(layer.transpose(1, 2)) for layer in storage]
    utils.copy_kv_cache_blocks_inplace(caches, 6, [(1, 4), (1, 5)])
    assert torch.equal(storage, expected)

    block_ids = np.array([[1, 1], [4, 5]])
    return [utils._block_copy_runs(cache, block_ids).shape[1] for cache in (storage[0].transpose(1, 2), caches[0])]


def test_a_cache_block_is_one_copy_and_not_one_for_each_token_and_head(beside_vllm):
    assert beside_vllm(copy_blocks_that_are_stored_by_token) == [2 * 16 * 2, 2]


def warps_on_blackwell():
    """Return the warps that each kernel of vLLM's copy of FLA may be tuned to, elsewhere and on Blackwell."""
    importlib.import_module("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn")

    def most_warps():
        tuners = kernel_patches.imported_tuners(kernel_patches.MAX_WARPS_ON_BLACKWELL)
        return {name: max(config.num_warps for config in tuner.configs) for name, tuner in tuners}

    elsewhere = most_warps()
    with mock.patch.object(distributed, "gpu_generation", return_value=10):
        kernel_patches.drop_racy_settings()
    return elsewhere, most_warps()


def test_no_racy_launch_setting_is_offered_on_blackwell(beside_vllm):
    elsewhere, on_blackwell = beside_vllm(warps_on_blackwell)
    assert on_blackwell == {"chunk_gated_delta_rule_fwd_kernel_h_blockdim64": 2, "chunk_fwd_kernel_o": 4}
    assert all(elsewhere[name] > warps for name, warps in on_blackwell.items())


def flashinfer_all_reduce_is_on():
    from vllm import envs

    return envs.VLLM_ALLREDUCE_USE_FLASHINFER


def test_flashinfers_all_reduce_is_not_built(beside_vllm):
    assert beside_vllm(flashinfer_all_reduce_is_on) is False


def vllms_state_bytes(shape, state_dtype, drafts, replayssm_length):
    from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator, MambaStateShapeCalculator

    heads = shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim
    shapes = MambaStateShapeCalculator.gated_delta_net_state_shape(
        1, *heads, shape.conv_width, drafts, replayssm_length or None
    )
    dtypes = MambaStateDtypeCalculator.gated_delta_net_state_dtype(
        torch.bfloat16, "auto", state_dtype, bool(replayssm_length)
    )
    return sum(np.prod(size) * dtype.itemsize for size, dtype in zip(shapes, dtypes, strict=True))


@pytest.mark.parametrize("replayssm", [True, False])
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
def test_the_planner_sizes_a_recurrent_state_as_vllm_does(beside_vllm, folder, state_dtype, drafts, replayssm):
    settings = f"rollout.state_dtype={state_dtype} rollout.speculative_tokens={drafts}"
    rollout = make_config(folder, f"rollout.engine=vllm {settings} rollout.vllm.use_replayssm={replayssm}").rollout
    model = open_model(str(folder)).architecture
    length = engine_memory.replayssm_length(model, rollout)
    assert bool(length) == replayssm
    expected = beside_vllm(vllms_state_bytes, model.delta_net, state_dtype, drafts, length)
    assert engine_memory.recurrent_state_bytes(model, rollout) == expected


def has_replayssm_in_vllm(class_name):
    from vllm import ModelRegistry
    from vllm.model_executor.models.interfaces import supports_replayssm

    return supports_replayssm(ModelRegistry.models[class_name].load_model_cls())


@pytest.mark.parametrize("name", ["tied", "next"])
def test_replayssm_is_on_only_for_the_classes_that_have_it_in_vllm(beside_vllm, model_folder, name):
    source = open_model(str(model_folder(name)))
    assert source.architecture.delta_net.has_replayssm == beside_vllm(
        has_replayssm_in_vllm, source.config.architectures[0]
    )


def prefix_caching_in_vllm(folder, routes):
    from megatron_rl.engines.vllm.options import create_vllm_config

    rollout = make_config(folder, "rollout.engine=vllm").rollout
    demand = Demand(4, 30, 48, routes=routes)
    spec = place(rollout, open_model(str(folder)), "bfloat16", demand, Footprint()).spec
    return create_vllm_config(spec, folder).cache_config.enable_prefix_caching


@pytest.mark.parametrize("routes", [False, True])
def test_the_planner_knows_when_router_replay_turns_prefix_caching_on(beside_vllm, model_folder, routes):
    folder = model_folder("moe")
    planned = engine_memory.caches_prefixes(open_model(str(folder)).architecture, Demand(4, 30, 48, routes=routes))
    assert beside_vllm(prefix_caching_in_vllm, folder, routes) == planned == routes


def sample_beside_each_other(folder):
    """Return an exercise that samples three replies, and checks them against transformers."""
    requests = [Request(list(range(2, 2 + length)), 12, 1.0, 1.0, 0, (), 0) for length in (1, 5, 5)]

    async def exercise(router, _):
        error, tokens_per_step = await decoding.replies_of_all_lengths(router, formulas.load(folder), requests, 1.0)
        assert error < 0.05
        assert tokens_per_step == 1

    return exercise


def test_one_key_turns_every_optimization_off(folder, tmp_path):
    settings = "rollout.engine=vllm rollout.vllm_optimizations=false"
    decoding.with_engine(tmp_path, folder, settings, sample_beside_each_other(folder))
    log = engine_log(tmp_path)
    assert "vLLM runs without our optimizations." in log
    assert "RolloutScheduler" not in log
    # This one repairs a wrong result.
    for_correctness = ["Scheduler.__init__", "SamplingParams._verify_args", "_MAX_TEMP"]
    assert re.findall(r"Patched [\w.]+:(\S+),", log) == for_correctness


def test_an_untested_attention_backend_decodes_one_step_at_a_time(folder, tmp_path):
    settings = "rollout.engine=vllm rollout.vllm.worker_cls=support.replaying_worker.WorkerWithUntestedBackend"
    decoding.with_engine(tmp_path, folder, settings, sample_beside_each_other(folder))
    assert "without multi-step decoding, because the attention backend is CPU_ATTN." in engine_log(tmp_path)
    assert "without early launches, because the device is no Hopper GPU." in engine_log(tmp_path)


def test_preempted_requests_go_on_with_the_policys_tokens(folder, tmp_path):
    """The cache has room for both prompts, but not for both replies."""
    generator = np.random.default_rng(0)
    requests = [Request(generator.integers(2, 14, 110).tolist(), 40, 1.0, 1.0, 0, (), 0) for _ in range(2)]

    async def exercise(router, _):
        error, tokens_per_step = await decoding.replies_of_all_lengths(router, formulas.load(folder), requests, 1.0)
        assert error < 0.05
        assert tokens_per_step > 2

    settings = f"{OUR_RUNNER} rollout.vllm.num_gpu_blocks_override=6"
    decoding.with_engine(tmp_path, folder, settings, exercise, demand=Demand(2, 110, 160))
    assert "PREEMPTS" in engine_log(tmp_path)


def test_a_prompt_of_one_token_joins_a_batch_that_drafts(model_folder, tmp_path, monkeypatch):
    """It takes the cache blocks of a request that has ended."""
    monkeypatch.syspath_prepend(PLUGIN)
    folder = model_folder("tied_mtp")
    shapes = [(20, 30), (21, 2), (1, 8)]
    requests = [Request(list(range(20, 20 + length)), most, 1.0, 1.0, 0, (), 0) for length, most in shapes]
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    async def exercise(router, _):
        error, _ = await decoding.replies_of_all_lengths(router, model, requests, 1.0)
        assert error < 0.05

    settings = f"{OUR_RUNNER} rollout.speculative_tokens=2"
    decoding.with_engine(tmp_path, folder, settings, exercise, demand=Demand(2, 30, 64))
