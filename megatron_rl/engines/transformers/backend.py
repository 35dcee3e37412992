"""The transformers backend, which also runs without a GPU. A request's tokens depend only on its own seed."""

import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from megatron_rl.candidates import Candidates
from megatron_rl.engines.protocol import EngineSpec
from megatron_rl.engines.stop_texts import StopTexts
from megatron_rl.engines.transformers.images import embed_images
from megatron_rl.records import Generation, Request
from megatron_rl.weight_sync import check, transports
from model_bridges import slices
from model_bridges.hf import patches
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.runtime import distributed
from model_bridges.weights import Entry, StoredWeights

BATCH_TOKENS = 1 << 15
"""The most tokens in a batch, if each of its requests grew as long as the longest in the queue may."""


class _Sequence:
    """A request, with what has been sampled for it."""

    def __init__(self, request: Request, stop_texts: StopTexts | None) -> None:
        self.request = request
        self.generator = np.random.default_rng(request.seed)
        self._stop_texts = stop_texts
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._candidates: list[Candidates] = []
        self._has_stopped = False
        """Whether a stop token or a stop text has ended it."""

    def append(self, token: int, logprob: float, probabilities: Tensor) -> None:
        """Add a token. `logprob` is before top-p and top-k, and `probabilities [vocab]` is what it was drawn from."""
        request = self.request
        if request.with_mask or request.num_top:
            logprobs = (probabilities / probabilities.sum()).log().float()
            count = max(request.top_k if request.with_mask else 0, request.num_top)
            ranked = logprobs[None].topk(min(count, len(logprobs)))
            ids = ranked.indices.cpu().numpy()
            values = ranked.values.cpu().numpy()
            self._candidates.append(
                Candidates.from_ranking(ids, values, with_mask=request.with_mask, num_top=request.num_top)
            )
            if request.with_mask:
                logprob = float(logprobs[token])
        self._tokens.append(token)
        self._logprobs.append(logprob)
        if token in self.request.stop_tokens:
            self._has_stopped = True
        elif self._stop_texts:
            self._has_stopped = self._stop_texts.stop_after([token]) is not None

    @property
    def has_ended(self) -> bool:
        """Whether the last token was the final one. After a NaN log-prob, further tokens would mean nothing."""
        is_full = len(self._tokens) >= self.request.max_new_tokens
        return self._has_stopped or is_full or math.isnan(self._logprobs[-1])

    def generation(self) -> Generation:
        return Generation(
            token_ids=np.array(self._tokens, dtype=np.int32),
            logprobs=np.array(self._logprobs, dtype=np.float32),
            truncated=not self._has_stopped,
            candidates=Candidates.join(self._candidates),
        )


class TransformersBackend:
    """A `Backend` of one worker, without continuous batching: a step samples one batch from its prompts to its end."""

    description = ""

    def __init__(self, spec: EngineSpec, folder: Path) -> None:
        if spec.dtype == "float32":
            patches.hide_fla()
        # This import comes late, since FLA must be hidden first.
        from transformers import AutoModel, AutoModelForCausalLM

        model_config = HFModelConfig.read(folder)
        config = model_config.config.get_text_config()
        config.tie_word_embeddings = model_config.architecture.tied
        with distributed.device():
            self._model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, spec.dtype)).eval()
            if spec.images:
                self._image_format = model_config.image_format(folder)
                vision_config = model_config.config.vision_config
                self._model.visual = AutoModel.from_config(vision_config, dtype=self._model.dtype).eval()
        patches.apply_output_gate_type(self._model)
        self._parameters = {check.bare_name(name): value.detach() for name, value in self._model.named_parameters()}
        self._sent = check.SentTensors.of(model_config, model_config.table(encoder=spec.images))
        self._temperature = spec.temperature
        self._queue: dict[int, _Sequence] = {}

    def add(self, requests: Mapping[int, Request], stops: Mapping[int, StopTexts]) -> None:
        self._queue |= {key: _Sequence(request, stops.get(key)) for key, request in requests.items()}

    def step(self) -> dict[int, Generation]:
        # Requests to score go first, one in each step.
        for key, sequence in self._queue.items():
            if sequence.request.score_top is not None:
                del self._queue[key]
                return {key: self._score(sequence.request)}
        batch = self._take_batch()
        for _ in self._generate(list(batch.values())):
            pass
        return {key: sequence.generation() for key, sequence in batch.items()}

    def stream(self, request: Request) -> Generator[Generation, None, None]:
        """Sample one request outside the queue, and yield its reply so far after each token."""
        sequence = _Sequence(request, None)
        for _ in self._generate([sequence]):
            yield sequence.generation()

    def read_weights(self, weights: StoredWeights) -> None:
        """Load the weights from a checkpoint, for a caller in this process. An engine gets them by a sync."""
        for name, shape in weights.shapes.items():
            self._parameters[check.bare_name(name)].copy_(weights.read(name, slices.whole(shape)))

    def abort(self, key: int) -> None:
        del self._queue[key]

    def lengths(self) -> dict[int, int]:
        # Between steps, no request has tokens.
        return {}

    def interrupt(self) -> dict[int, Generation]:
        # A step finishes the requests that it begins, so there is nothing to return.
        self._queue = {}
        return {}

    def locate(self) -> list[check.Held]:
        return [check.held_slices(self._parameters, self._sent, rank=0, ranks=1)]

    def attach(self, handles: Sequence[transports.Handle]) -> None:
        self._receive = transports.open_receiver(handles, worker=0)

    def load(self, entries: Sequence[Entry]) -> None:
        buffer = self._receive(entries, entries[-1].end)
        for entry in entries:
            parameter = self._parameters[check.bare_name(entry.name)]
            parameter[slices.slices(entry.region)].copy_(entry.view(buffer))
        distributed.synchronize()

    def detach(self) -> None:
        del self._receive

    def commit(self, checksums: Mapping[str, int], seed: int) -> list[str]:
        return check.mismatches(checksums, [check.holdings(self._parameters, self._sent)])

    def sleep(self) -> None:
        # The weights stay. Only the memory of the last batch is freed.
        torch.cuda.empty_cache()

    def wake(self, part: str) -> None:
        pass

    def _take_batch(self) -> dict[int, _Sequence]:
        """Remove the oldest requests from the queue: at least one, and otherwise at most `BATCH_TOKENS`."""
        requests = [sequence.request for sequence in self._queue.values()]
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        count = max(1, BATCH_TOKENS // longest)
        keys = list(itertools.islice(self._queue, count))
        return {key: self._queue.pop(key) for key in keys}

    @torch.inference_mode()
    def _score(self, request: Request) -> Generation:
        """Return the log-prob of each prompt token but the first, with the likeliest tokens at its position."""
        input_ids = torch.tensor([request.prompt], device=distributed.device())
        embedded = self._model.get_input_embeddings()(input_ids)
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        if request.images:
            positions, _ = embed_images(embedded, positions, [request], self._model.visual, self._image_format)
        output = self._model(
            inputs_embeds=embedded, attention_mask=torch.ones_like(input_ids), position_ids=positions, use_cache=False
        )
        targets = input_ids[0, 1:]
        logits = output.logits[0, :-1].float()  # [targets, vocab]
        all_logprobs = (logits / self._temperature).log_softmax(-1)
        logprobs = all_logprobs.gather(1, targets[:, None])[:, 0]
        top = all_logprobs.topk(request.score_top or 0)
        return Generation(
            token_ids=targets.int().cpu().numpy(),
            logprobs=logprobs.cpu().numpy(),
            truncated=False,
            top_ids=top.indices.int().cpu().numpy(),
            top_logprobs=top.values.cpu().numpy(),
        )

    @torch.inference_mode()
    def _generate(self, sequences: Sequence[_Sequence]) -> Iterator[None]:
        """Sample until every sequence has ended, and yield after each token. One that ends leaves the KV cache."""
        requests = [sequence.request for sequence in sequences]
        device = distributed.device()
        # Each tensor has a row for each running sequence. `input_ids` are the prompts, and later the newest tokens.
        input_ids, is_token = _pad_left([request.prompt for request in requests], device)
        shifts = input_ids.new_zeros(len(requests), 1)
        running = list(sequences)
        cache = None
        while running:
            embedded = self._model.get_input_embeddings()(input_ids)
            indices = (is_token.cumsum(1) - 1).clamp(min=0)
            positions = indices[:, -input_ids.shape[1] :] + shifts
            is_prefill = cache is None
            if is_prefill and any(request.images for request in requests):
                positions, shifts = embed_images(embedded, positions, requests, self._model.visual, self._image_format)
            output = self._model(
                inputs_embeds=embedded,
                attention_mask=is_token.long(),
                position_ids=positions,
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            cache = output.cache

            logits = output.logits[:, -1].float()  # [running, vocab]
            uniforms = [sequence.generator.random() for sequence in running]
            probabilities = _probabilities(logits, [sequence.request for sequence in running])
            tokens = _sample(probabilities, uniforms)
            logprobs = (logits / self._temperature).log_softmax(-1).gather(1, tokens)
            drawn = zip(running, tokens[:, 0].tolist(), logprobs[:, 0].tolist(), probabilities, strict=True)
            for sequence, token, logprob, its_probabilities in drawn:
                sequence.append(token, logprob, its_probabilities)
            yield

            kept_rows = [row for row, sequence in enumerate(running) if not sequence.has_ended]
            if 0 < len(kept_rows) < len(running):
                cache.reorder_cache(torch.tensor(kept_rows, device=device))
            running = [running[row] for row in kept_rows]
            input_ids = tokens[kept_rows]
            shifts = shifts[kept_rows]
            is_token = torch.nn.functional.pad(is_token[kept_rows], (0, 1), value=True)


def _pad_left(prompts: Sequence[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the padded token ids, and a mask that is false for the padding. Both are `[prompts, longest prompt]`."""
    width = max(len(prompt) for prompt in prompts)
    input_ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    padding = torch.tensor([[width - len(prompt)] for prompt in prompts], device=device)
    return input_ids, torch.arange(width, device=device) >= padding


def _probabilities(logits: Tensor, requests: Sequence[Request]) -> Tensor:
    """Return each request's probabilities, `[requests, vocab]`, with 0 for what its top-k and top-p exclude."""
    temperatures = logits.new_tensor([[max(request.temperature, 1e-6)] for request in requests])
    probabilities = ((logits - logits.amax(-1, keepdim=True)) / temperatures).softmax(-1).double()
    for row, request in zip(probabilities, requests, strict=True):
        # Greedy sampling is top-k with k = 1, which also decides a tie.
        top_k = request.top_k if request.temperature else 1
        if top_k or request.top_p < 1:
            _truncate(row, top_k=top_k, top_p=request.top_p)
    return probabilities


def _sample(probabilities: Tensor, uniforms: Sequence[float]) -> Tensor:
    """Draw a token for each request, by inverting its cumulative distribution at its number from [0, 1).

    `probabilities` is `[requests, vocab]`, and need not add up to 1. The result is `[requests, 1]`.
    """
    cumulative = probabilities.cumsum(-1)
    totals = cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, cumulative.new_tensor(uniforms)[:, None] * totals, right=True)
    # NaN logits give an index past the end. The token's NaN log-prob then tells the router what happened.
    return tokens.clamp(max=probabilities.shape[1] - 1)


def _truncate(probabilities: Tensor, *, top_k: int, top_p: float) -> None:
    """Zero what top-k, unless it is 0, and then top-p exclude from one distribution `[vocab]`, in place."""
    values, order = probabilities.sort(descending=True, stable=True)
    if top_k:
        values[top_k:] = 0
    mass_before = values.cumsum(0) - values
    values[mass_before >= top_p * values.sum()] = 0
    probabilities[order] = values
