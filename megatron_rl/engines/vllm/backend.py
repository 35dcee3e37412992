"""The vLLM backend. It drives vLLM's core directly, whose output processor would build several objects per token."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm import LLMEngine, SamplingParams
from vllm.inputs import tokens_input
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

from megatron_rl.engines.protocol import EngineSpec
from megatron_rl.engines.stop_texts import StopTexts
from megatron_rl.engines.vllm import patches
from megatron_rl.engines.vllm.candidates import CandidateLog, StepCandidates
from megatron_rl.engines.vllm.images import ImagePrompts
from megatron_rl.engines.vllm.options import create_vllm_config
from megatron_rl.engines.vllm.scheduler import RolloutScheduler
from megatron_rl.records import Generation, Request
from megatron_rl.weight_sync import check, transports
from model_bridges.errors import UserError
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.weights import Entry

# Only loggers under "vllm" write to the engine's log.
logger = init_logger(f"vllm.{__name__}")


class VllmBackend:
    """One vLLM engine, as a `Backend`. It runs in the engine's own process."""

    def __init__(self, spec: EngineSpec, folder: Path) -> None:
        if current_platform.is_unspecified():
            raise UserError("vLLM finds no GPU here. Set rollout.engine=transformers, or fix the driver.")
        self._engine = LLMEngine.from_vllm_config(create_vllm_config(spec, folder), disable_log_stats=True)
        self._client = self._engine.engine_core
        self._core = self._client.engine_core
        self._running: dict[str, _Reply] = {}

        model = HFModelConfig.read(folder)
        weight_table = model.table(encoder=spec.images, mtp=spec.drafts > 0)
        self._on_workers("prepare_weight_sync", check.SentTensors.of(model, weight_table))
        if spec.images:
            self._image_prompts = ImagePrompts(model.image_format(folder), self._engine.model_config.dtype)

        self._temperature = spec.temperature
        self._logits_scale = 1.0
        self._vocab = model.architecture.vocab
        if spec.raw_logprobs:
            # vLLM's processed log-probs would include top-p and top-k, and its raw ones lack the temperature.
            self._apply_temperature_to_logits()
        self.description = _describe(self._enable_optimizations())
        logger.info("Optimizations: %s", self.description)

    def add(self, requests: Mapping[int, Request], stops: Mapping[int, StopTexts]) -> None:
        tasks = self._engine.get_supported_tasks()
        for key, request in requests.items():
            is_scored = request.score_top is not None
            if is_scored:
                # vLLM takes a prompt's log-probs without a temperature.
                self._apply_temperature_to_logits()
            candidates = CandidateLog(request, self._vocab) if request.with_mask or request.num_top else None
            parameters = SamplingParams(
                max_tokens=1 if is_scored else request.max_new_tokens,
                temperature=request.temperature * self._logits_scale,
                top_p=request.top_p,
                top_k=request.top_k,
                stop_token_ids=list(request.stop_tokens),
                ignore_eos=True,
                logprobs=candidates.num_logprobs if candidates else 0,
                prompt_logprobs=request.score_top,
                detokenize=False,
            )
            if request.images:
                prompt = self._image_prompts.build(request.prompt, request.images)
            else:
                prompt = tokens_input(request.prompt)
            core_request = self._engine.input_processor.process_inputs(
                str(key), prompt, parameters, tasks, priority=request.priority
            )
            self._client.add_request(core_request)
            draft_metrics = self._core.scheduler.requests[core_request.request_id].spec_decode_metrics
            self._running[str(key)] = _Reply(stops.get(key), candidates, draft_metrics)

    def step(self) -> dict[int, Generation]:
        finished = {}
        step = self._client.get_output()
        step_candidates = None if step.packed_logprobs is None else StepCandidates(step.packed_logprobs)
        for output, logprobs, first_row in _with_logprobs(step):
            reply = self._running[output.request_id]
            count = reply.extend(output, logprobs)
            if reply.candidates and step_candidates and count:
                reply.candidates.add(step_candidates, slice(first_row, first_row + count))
            if reply.has_stop_text and output.finish_reason is None:
                self._client.abort_requests([output.request_id])
            if reply.has_stop_text or output.finish_reason is not None:
                del self._running[output.request_id]
                finished[int(output.request_id)] = reply.finish(output)
        if not self._running:
            self._drain()
        return finished

    def abort(self, key: int) -> None:
        self._client.abort_requests([str(key)])
        del self._running[str(key)]
        if not self._running:
            self._drain()

    def lengths(self) -> dict[int, int]:
        return {int(key): len(reply.tokens) for key, reply in self._running.items()}

    def interrupt(self) -> dict[int, Generation]:
        interrupted = self._running
        self._running = {}
        self._client.abort_requests(list(interrupted))
        self._drain()
        return {int(key): reply.generation(truncated=True) for key, reply in interrupted.items() if reply.tokens}

    def locate(self) -> list[check.Held]:
        return self._on_workers("held_slices")

    def attach(self, handles: Sequence[transports.Handle]) -> None:
        self._on_workers("attach_transport", handles)

    def load(self, entries: Sequence[Entry]) -> None:
        self._on_workers("load_bucket", entries)

    def detach(self) -> None:
        self._on_workers("detach_transport")

    def commit(self, checksums: Mapping[str, int], seed: int) -> list[str]:
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which the old weights computed")
        self._engine.reset_encoder_cache()
        return check.mismatches(checksums, self._on_workers("finish_sync", seed))

    def sleep(self) -> None:
        # Level 2 discards the weights, which the next sync replaces anyway.
        self._engine.sleep(level=2)

    def wake(self, part: str) -> None:
        self._engine.wake_up([part])

    def _enable_optimizations(self) -> dict[str, str | None]:
        """Turn multi-step decoding on where it can run. Return each optimization, with why it is off or with None."""
        scheduler = self._core.scheduler
        if not isinstance(scheduler, RolloutScheduler):
            return {}
        reasons = self._on_workers("runner_optimizations")[0]
        if reasons["multi-step decoding"] is None:
            # All workers have captured the same graphs.
            scheduler.enable_multi_step(self._on_workers("max_graph_batches")[0])
        reasons["batched prefills"] = None
        if scheduler.has_mamba_layers:
            reasons["prompt forks"] = scheduler.why_no_prompt_forks()
            reasons["early launches"] = patches.why_no_early_launches()
        if scheduler.num_spec_tokens:
            reasons["adaptive drafts"] = scheduler.why_no_adaptive_drafts()
        if self._engine.vllm_config.cache_config.use_replayssm:
            reasons["ReplaySSM"] = None
        return reasons

    def _apply_temperature_to_logits(self) -> None:
        """From now on, have the model divide its logits by the training temperature, in place of the sampler."""
        scale = 1 / self._temperature
        if scale == self._logits_scale:
            return
        if self._running:
            raise RuntimeError("an engine cannot begin to score while it samples")
        self._logits_scale = scale
        self._on_workers("set_logits_scale", scale)

    def _drain(self) -> None:
        """Collect the step that vLLM has scheduled ahead. It holds cache blocks until then."""
        while self._core.scheduler.has_requests() or self._core.batch_queue:
            self._client.get_output()

    def _on_workers(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of `RolloutWorker` on every worker, and return the results by rank."""
        return self._engine.collective_rpc(method, args=arguments)


@dataclass(slots=True)
class _Reply:
    """What a running request has sampled so far."""

    stop_texts: StopTexts | None
    candidates: CandidateLog | None
    draft_metrics: RequestSpecDecodeMetrics | None
    """With speculative decoding, the counts that vLLM's scheduler keeps up to date."""
    has_stop_text: bool = False
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: list[NDArray[np.int16]] = field(default_factory=list)
    scheduler_steps: int = 0
    """The steps that gave it tokens, after the one that ended its prefill."""

    def extend(self, output: EngineCoreOutput, logprobs: list[float]) -> int:
        """Add one scheduler step's tokens, up to the one that completes a stop text. Return how many those are."""
        if self.tokens and output.new_token_ids:
            self.scheduler_steps += 1
        count = self.stop_texts.stop_after(output.new_token_ids) if self.stop_texts else None
        self.has_stop_text = count is not None
        self.tokens += output.new_token_ids[:count]
        self.logprobs += logprobs[:count]
        if output.routed_experts is not None:
            self.routes.append(output.routed_experts.astype(np.int16))
        return len(output.new_token_ids) if count is None else count

    def finish(self, last_output: EngineCoreOutput) -> Generation:
        reason = FinishReason.STOP if self.has_stop_text else last_output.finish_reason
        if reason not in (FinishReason.STOP, FinishReason.LENGTH) or len(self.tokens) != len(self.logprobs):
            raise RuntimeError(
                f"vLLM ended a request ({reason}) with {len(self.logprobs)} of {len(self.tokens)} log-probs"
            )
        if last_output.new_prompt_logprobs_tensors is not None:
            return _scored_prompt(last_output.new_prompt_logprobs_tensors)
        return self.generation(truncated=reason == FinishReason.LENGTH, routes=self._all_routes())

    def generation(self, *, truncated: bool, routes: NDArray[np.int16] | None = None) -> Generation:
        token_ids = np.array(self.tokens, dtype=np.int32)
        logprobs = np.array(self.logprobs, dtype=np.float32)
        candidates = self.candidates.result() if self.candidates else None
        generation = Generation(
            token_ids, logprobs, truncated, routes, passes=self.scheduler_steps, candidates=candidates
        )
        if self.draft_metrics is None:
            return generation
        steps_by_accepted = self.draft_metrics.histogram
        return replace(
            generation,
            draft_steps=sum(steps_by_accepted),
            drafted=self.draft_metrics.num_draft_tokens,
            accepted=sum(count * steps for count, steps in enumerate(steps_by_accepted)),
        )

    def _all_routes(self) -> NDArray[np.int16] | None:
        """Return the experts of every token, as `[tokens, layers, top_k]`, or None without router replay."""
        if not self.routes:
            return None
        first = self.routes[0]
        if first.shape[-1] > 1 and not first.any():
            raise RuntimeError("this MoE backend does not report its routes; turn train.replay_routes off")
        # The model never read the last token.
        last_token = np.full_like(first[:1], -1)
        return np.concatenate([*self.routes, last_token])


def _with_logprobs(step: EngineCoreOutputs) -> Iterator[tuple[EngineCoreOutput, list[float], int]]:
    """Yield each request's output, its new tokens' log-probs, and their first row in the step's packed array."""
    packed = step.packed_logprobs
    logprobs = [] if packed is None else packed.logprobs[:, 0].tolist()
    for index, output in enumerate(step.outputs):
        start = 0 if packed is None else packed.cu_num_generated_tokens[index]
        yield output, logprobs[start : start + len(output.new_token_ids)], start


def _scored_prompt(scores: Any) -> Generation:
    """Convert vLLM's prompt log-probs. Column 0 is the prompt's own token, and the others are the likeliest ones."""
    token_ids = scores.logprob_token_ids.int().numpy()
    logprobs = scores.logprobs.float().numpy()
    return Generation(
        token_ids[:, 0], logprobs[:, 0], truncated=False, top_ids=token_ids[:, 1:], top_logprobs=logprobs[:, 1:]
    )


def _describe(reasons: Mapping[str, str | None]) -> str:
    """Return sentences that say which optimizations are on, and why each of the others is off."""
    if not reasons:
        return "vLLM runs without our optimizations."
    active = ", ".join(name for name, reason in reasons.items() if reason is None)
    sentences = [f"vLLM runs with {active}."]
    sentences += [f"It runs without {name}, because {reason}." for name, reason in reasons.items() if reason]
    return " ".join(sentences)
