"""Our subclass of vLLM's worker. It receives weights, and on CUDA it runs our model runner."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import WorkerBase

from megatron_rl.engines.vllm import fp8, fused_sampler, patches, skinny_layers
from megatron_rl.engines.vllm.model_runner import RolloutModelRunner
from megatron_rl.engines.vllm.settings import Settings
from megatron_rl.engines.vllm.weight_loading import WeightLoader
from megatron_rl.weight_sync import check, transports
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.kernels import patches as kernel_patches
from model_bridges.runtime.optional import hide_unusable_packages
from model_bridges.weights import Entry

SECONDS_TO_REPORT_FAILURE = 10
"""A worker that has failed while the engine starts waits this long for vLLM to report its error, and then exits."""


def create_worker(*, vllm_config: Any, **kwargs: Any) -> WorkerBase:
    """Build a worker. vLLM calls this as its `worker_cls`, in the worker's process.

    The worker's class is `RolloutWorker` on top of the class that vLLM would have used: the one for the device, or the
    user's own.
    """
    hide_unusable_packages()
    settings = Settings.read(vllm_config)
    patches.apply(settings)
    base_class = resolve_obj_by_qualname(settings.base_worker)
    worker_class = type(RolloutWorker.__name__, (RolloutWorker, base_class), {})
    return worker_class(vllm_config=vllm_config, **kwargs)


class RolloutWorker(WorkerBase):
    """What we add to a worker. `VllmBackend` calls the methods that override nothing, by `collective_rpc`."""

    _weight_loader: WeightLoader

    @override
    def _make_model_runner(self) -> Any:
        if Settings.read(self.vllm_config).optimize and current_platform.is_cuda():
            return RolloutModelRunner(self.vllm_config, self.device)
        return super()._make_model_runner()

    @override
    def load_model(self, **kwargs: Any) -> None:
        super().load_model(**kwargs)
        # By now the worker is on its GPU, and the model has imported its Triton kernels and launched none.
        kernel_patches.drop_racy_settings()
        if not Settings.read(self.vllm_config).optimize:
            return
        kernel_patches.tune_in_parallel()
        delta_net = HFModelConfig.read(Path(self.model_config.model)).architecture.delta_net
        if delta_net and kernel_patches.has_settings(delta_net):
            kernel_patches.fix_settings()
        if skinny_layers.why_off(self.vllm_config) is None:
            multiprocessors = torch.cuda.get_device_properties(self.device).multi_processor_count
            for model in filter(None, (self.model_runner.get_model(), self.model_runner.get_draft_model())):
                skinny_layers.install(model, multiprocessors)

    @override
    def determine_available_memory(self) -> int:
        with self._exiting_after_failure():
            return super().determine_available_memory()

    @override
    def compile_or_warm_up_model(self) -> Any:
        with self._exiting_after_failure():
            return super().compile_or_warm_up_model()

    @override
    def sleep(self, level: int = 1) -> None:
        try:
            super().sleep(level)
        except AssertionError as error:
            # Last of all, vLLM asserts that the GPU has more free memory. Another process may have taken it meanwhile.
            if "Memory usage increased" not in str(error):
                raise

    @override
    def _discardable_parameters(self, model: torch.nn.Module) -> set[int]:
        """Add the FP8 weights to what sleep discards. vLLM would copy them to the host, as they are no parameters."""
        parameters = self._get_sleep_parameters(model).values()
        return super()._discardable_parameters(model) | fp8.storage_addresses(parameters)

    def runner_optimizations(self) -> dict[str, str | None]:
        """Return each of the model runner's optimizations, with the reason why it is off or with None."""
        runner = self.model_runner
        if not isinstance(runner, RolloutModelRunner):
            return dict.fromkeys(("multi-step decoding", "the fused sampler"), "the device is no CUDA GPU")
        return {
            "multi-step decoding": runner.why_no_multi_step(),
            "the fused sampler": fused_sampler.why_off(runner),
            "skinny GEMMs": skinny_layers.why_off(self.vllm_config),
        }

    def max_graph_batches(self) -> list[int]:
        return self.model_runner.max_graph_batches()

    def set_logits_scale(self, scale: float) -> None:
        """Multiply the policy's logits by `scale`, before vLLM's sampler sees them."""
        for module in self.model_runner.get_model().modules():
            if isinstance(module, LogitsProcessor):
                module.scale = scale

    def prepare_weight_sync(self, sent: check.SentTensors) -> None:
        self._weight_loader = WeightLoader(
            self.model_runner,
            sent,
            rank=self.rank,
            world_size=self.parallel_config.world_size,
            fp8=Settings.read(self.vllm_config).fp8,
        )

    def held_slices(self) -> check.Held:
        return self._weight_loader.held_slices()

    def attach_transport(self, handles: Sequence[transports.Handle]) -> None:
        self._weight_loader.attach(handles)

    def load_bucket(self, entries: Sequence[Entry]) -> None:
        self._weight_loader.load(entries)

    def detach_transport(self) -> None:
        self._weight_loader.detach()

    def finish_sync(self, seed: int) -> check.Holdings:
        """Seed the samplers, and return the checksums of the loaded weights."""
        torch.manual_seed(seed)
        np.random.seed(seed)
        return self._weight_loader.finish()

    @contextlib.contextmanager
    def _exiting_after_failure(self) -> Iterator[None]:
        """End this worker's process soon after an error, unless it is the engine's first worker.

        vLLM reads its workers' results in order. So it never sees this error while the first worker waits for this one
        in a collective. It does notice a process that has ended.
        """
        try:
            yield
        except Exception:
            if self.rank > 0:
                threading.Timer(SECONDS_TO_REPORT_FAILURE, os._exit, [1]).start()
            raise


patches.check_overrides(RolloutWorker, gpu_worker.Worker)
