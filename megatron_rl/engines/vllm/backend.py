"""This backend drives vLLM's core directly, as its output processor would build several objects for every token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm import LLMEngine, SamplingParams
from vllm.inputs import tokens_input
from vllm.platforms import current_platform
from vllm.v1.engine import FinishReason

from megatron_rl.engines.protocol import EngineSpec
from megatron_rl.engines.stop_texts import StopTexts
from megatron_rl.engines.vllm import multi_step
from megatron_rl.engines.vllm import options as vllm_options
from megatron_rl.engines.vllm import patches as vllm_patches
from megatron_rl.engines.vllm import scheduling as vllm_scheduling
from megatron_rl.engines.vllm import versions as vllm_versions
from megatron_rl.records import Generation, Request
from megatron_rl.weight_sync import check, transports
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFModelSpec
from model_bridges.runtime import distributed
from model_bridges.weights import Entry

OWN_SAMPLING = {"logits_processors", "logprobs_mode", "speculative_config"}
"""With any of these options, sampling is left to vLLM."""


class VllmBackend:
    def __init__(self, spec: EngineSpec, folder: Path) -> None:
        if current_platform.is_unspecified():
            raise UserError("vLLM finds no GPU here. Set rollout.engine=transformers, or mend the driver.")
        vllm_patches.apply()
        self._engine = LLMEngine.from_engine_args(vllm_options.engine_arguments(spec, folder))
        model_spec = HFModelSpec.read(folder)
        self._sections = check.sections(
            model_spec.table(encoder=spec.images, mtp=spec.drafts > 0), model_spec.architecture
        )
        if spec.images:
            from megatron_rl.engines.vllm.images import ImagePrompts

            self._with_images = ImagePrompts(model_spec.image_format(folder), self._engine.model_config.dtype)
        self._core = self._engine.engine_core
        vllm_scheduling.gather_prefills(self._core.engine_core.scheduler)
        vllm_scheduling.clear_first_states(self._core.engine_core.scheduler)
        vllm_scheduling.skip_needless_allocation(self._core.engine_core.scheduler)
        # A follower would have no routes for its prompt.
        if model_spec.architecture.delta_net and not (spec.drafts or spec.reports_routes):
            self._fork_prompts()
        self._running: dict[str, _Reply] = {}
        # Processed log-probs include top-p and top-k. With those on, the logits are scaled and reported raw.
        self._scale, self._temperature = 1 / spec.temperature if spec.truncates else 1.0, spec.temperature
        self._on_workers("scale_logits", self._scale)
        if spec.drafts:
            self._on_workers("use_drafter")
        if distributed.device().type == "cuda" and not (spec.truncates or spec.options.keys() & OWN_SAMPLING):
            self._on_workers("fuse_sampling")
        if spec.fp8:
            self._on_workers("expect_fp8", self._sections)
        if batch_sizes := self._on_workers("use_multi_step")[0]:
            multi_step.schedule_steps(self._core.engine_core.scheduler, batch_sizes)

    def add(self, requests: Mapping[int, Request], stops: Mapping[int, StopTexts]) -> None:
        for key, request in requests.items():
            if is_scored := request.score_top is not None:
                self._scale_for_scoring()
            parameters = SamplingParams(
                max_tokens=1 if is_scored else request.max_new_tokens,
                temperature=request.temperature * self._scale,
                top_p=request.top_p,
                top_k=request.top_k,
                stop_token_ids=list(request.stop_tokens),
                ignore_eos=True,
                logprobs=0,
                prompt_logprobs=request.score_top,
                detokenize=False,
            )
            prompt = (
                self._with_images(request.prompt, request.images) if request.images else tokens_input(request.prompt)
            )
            tasks = self._engine.get_supported_tasks()
            process = self._engine.input_processor.process_inputs
            self._core.add_request(process(str(key), prompt, parameters, tasks, priority=request.priority))
            self._running[str(key)] = _Reply(stops.get(key))

    def step(self) -> dict[int, Generation]:
        finished = {}
        for output, logprobs in vllm_versions.with_logprobs(self._core.get_output()):
            (reply := self._running[output.request_id]).extend(output, logprobs)
            if reply.is_stopped and output.finish_reason is None:
                self._core.abort_requests([output.request_id])
            if (reason := FinishReason.STOP if reply.is_stopped else output.finish_reason) is not None:
                if reason not in (FinishReason.STOP, FinishReason.LENGTH) or len(reply.tokens) != len(reply.logprobs):
                    raise RuntimeError(
                        f"vLLM ended a request ({reason}) with {len(reply.logprobs)} of {len(reply.tokens)} log-probs"
                    )
                del self._running[output.request_id]
                finished[int(output.request_id)] = _scores(output.new_prompt_logprobs_tensors) or reply.generation(
                    reason == FinishReason.LENGTH, _joined(reply.routes)
                )
        if not self._running:
            self._drain()
        return finished

    def lengths(self) -> dict[int, int]:
        return {int(key): len(reply.tokens) for key, reply in self._running.items()}

    def interrupt(self) -> dict[int, Generation]:
        running, self._running = self._running, {}
        self._core.abort_requests(list(running))
        self._drain()
        return {int(key): reply.generation(True) for key, reply in running.items() if reply.tokens}

    def locate(self) -> list[check.Held]:
        return self._on_workers("locate", self._sections)

    def attach(self, handle: transports.Handle) -> None:
        self._on_workers("attach_transport", handle, self._sections)

    def load(self, entries: Sequence[Entry]) -> None:
        self._on_workers("load_bucket", entries)

    def commit(self, checksums: Mapping[str, int], seed: int) -> list[str]:
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which the old weights computed")
        self._engine.reset_encoder_cache()
        return check.mismatches(checksums, self._on_workers("finish_sync", seed, self._sections))

    def sleep(self) -> None:
        """Level 2 discards the weights, which the next sync replaces anyway."""
        self._engine.sleep(level=2)

    def wake(self, part: str) -> None:
        self._engine.wake_up([part])

    def _fork_prompts(self) -> None:
        if vllm_versions.has_known_runners():
            from megatron_rl.engines.vllm import forking

            self._on_workers("expect_forks")
            forking.Forking(self._core.engine_core.scheduler)

    def _scale_for_scoring(self) -> None:
        """vLLM takes a prompt's log-probs without a temperature, so from now on the logits carry it."""
        if self._scale != 1 / self._temperature:
            if self._running:
                raise RuntimeError("an engine cannot begin to score while it samples")
            self._scale = 1 / self._temperature
            self._on_workers("scale_logits", self._scale)

    def _drain(self) -> None:
        """vLLM schedules a step ahead, and that step holds cache blocks until it is collected."""
        core = self._core.engine_core
        while core.scheduler.has_requests() or core.batch_queue:
            self._core.get_output()

    def _on_workers(self, method: str, *arguments: Any) -> list[Any]:
        return self._engine.collective_rpc(method, args=arguments)


@dataclass(slots=True)
class _Reply:
    stop: StopTexts | None
    is_stopped: bool = False
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: list[NDArray[np.int16]] = field(default_factory=list)
    passes: int = 0

    def extend(self, output: Any, logprobs: Any) -> None:
        self.passes += bool(self.tokens and output.new_token_ids)
        count = self.stop.stop_after(output.new_token_ids) if self.stop else None
        self.is_stopped = count is not None
        self.tokens += output.new_token_ids[:count]
        if logprobs is not None:
            self.logprobs += logprobs.logprobs[:count, 0].tolist()
        if output.routed_experts is not None:
            self.routes.append(output.routed_experts.astype(np.int16))

    def generation(self, truncated: bool, routes: NDArray[np.int16] | None = None) -> Generation:
        arrays = np.array(self.tokens, dtype=np.int32), np.array(self.logprobs, dtype=np.float32)
        return Generation(*arrays, truncated, routes, passes=self.passes)


def _scores(prompt: Any) -> Generation | None:
    """In vLLM's arrays each token of the prompt comes before the likeliest ones at its place."""
    if prompt is None:
        return None
    ids, logprobs = prompt.logprob_token_ids.int().numpy(), prompt.logprobs.float().numpy()
    return Generation(ids[:, 0], logprobs[:, 0], False, top_ids=ids[:, 1:], top_logprobs=logprobs[:, 1:])


def _joined(routes: list[NDArray[np.int16]]) -> NDArray[np.int16] | None:
    if not routes:
        return None
    if routes[0].shape[-1] > 1 and not routes[0].any():
        raise RuntimeError("this MoE backend does not report its routes; turn train.replay_routes off")
    return np.concatenate([*routes, np.full_like(routes[0][:1], -1)])
