"""The reference of `verify`: the transformers model, run one sample at a time. It shares no layer with ours."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from megatron_rl.algorithms.samples import Sample
from megatron_rl.records import PlacedImage, Trajectory
from megatron_rl.weight_sync.check import bare_name
from model_bridges.hf import patches


@dataclass(frozen=True)
class Outcome:
    """The results of a forward and a backward pass over some samples."""

    logprobs: list[NDArray[np.float32]]
    """For each sample, the log-probs of its trained tokens, `[trained tokens]`."""
    gradients: dict[str, Tensor]
    """The float32 gradients in host memory, by `bare_name` of their weights."""


class Reference:
    """The transformers model in a Hugging Face folder, as the ground truth for log-probs and gradients."""

    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device, train_vision: bool = False) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        has_vision = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
        loader = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        self.model = loader.from_pretrained(folder, dtype=dtype, experts_implementation="eager").to(device).eval()
        patches.apply_output_gate_type(self.model)
        self._folder = folder
        if has_vision:
            self.model.model.visual.requires_grad_(train_vision)

    def differentiate(self, samples: Sequence[Sample], temperature: float) -> Outcome:
        """Return the samples' log-probs, and the gradients of the mean of `-advantage * logprob` over their tokens.

        That is the gradient of on-policy GRPO with `token-mean` aggregation.
        """
        total_tokens = sum(sample.trajectory.sampled_tokens for sample in samples)
        all_logprobs = []
        self.model.zero_grad()
        for sample in samples:
            logprobs = self._trained_logprobs(sample.trajectory, temperature)
            with patches.exact(self.model):
                loss = -float(sample.advantage) * logprobs.sum() / total_tokens
                loss.backward()
            all_logprobs.append(logprobs.detach().cpu().numpy())
        gradients = {
            bare_name(name): parameter.grad.float().cpu()
            for name, parameter in self.model.named_parameters()
            if parameter.grad is not None
        }
        self.model.zero_grad()
        return Outcome(all_logprobs, gradients)

    def logits(self, trajectory: Trajectory) -> Tensor:
        """Return a trajectory's logits, `[tokens, vocab]`."""
        token_ids = torch.tensor(trajectory.token_ids[None], dtype=torch.long, device=self.model.device)
        with patches.exact(self.model), contextlib.ExitStack() as stack:
            image_inputs = {}
            if trajectory.images:
                token_types = torch.zeros_like(token_ids)  # 0 is text, 1 an image and 2 a video.
                for image in trajectory.images:
                    token_types[0, image.start : image.stop] = 2 if image.is_video else 1
                image_inputs = {"mm_token_type_ids": token_types}
                image_inputs |= self._image_inputs([image for image in trajectory.images if not image.is_video])
                image_inputs |= self._video_inputs([image for image in trajectory.images if image.is_video])
                # transformers takes every placeholder token for part of an image, but a policy can sample one as text.
                config = self.model.config
                by_id = (token_ids == config.image_token_id) + 2 * (token_ids == config.video_token_id)
                if not torch.equal(token_types, by_id):
                    masks = patches.images_at(self.model, is_image=token_types == 1, is_video=token_types == 2)
                    stack.enter_context(masks)
            return self.model(token_ids, use_cache=False, **image_inputs).logits[0]

    @torch.no_grad()
    def hidden_states(self, trajectory: Trajectory) -> list[Tensor]:
        """Return the residual stream, `[tokens, hidden]`, after the embedding and after each mixer and each MLP."""
        # Each of those points is the input of a norm.
        decoder = self.model.get_decoder()
        norms = []
        for layer in decoder.layers:
            norms += [layer.input_layernorm, layer.post_attention_layernorm]
        norms.append(decoder.norm)
        hidden_states: list[Tensor] = []

        def record(_norm: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
            batch = inputs[0]  # [1, tokens, hidden]
            hidden_states.append(batch[0].float().cpu())

        with contextlib.ExitStack() as stack:
            for norm in norms:
                stack.enter_context(norm.register_forward_pre_hook(record))
            self.logits(trajectory)
        return hidden_states

    def _trained_logprobs(self, trajectory: Trajectory, temperature: float) -> Tensor:
        """Return the log-probs of the tokens that carry a loss, `[trained tokens]`."""
        # The logits at each position predict the next token.
        targets = torch.tensor(trajectory.token_ids[1:], dtype=torch.long, device=self.model.device)
        logits = self.logits(trajectory)[:-1].float() / temperature
        logprobs = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
        return logprobs[torch.tensor(trajectory.loss_mask[1:])]

    def _image_inputs(self, images: Sequence[PlacedImage]) -> dict[str, Tensor]:
        """Return the vision encoder's inputs for images, which already have their final size."""
        if not images:
            return {}
        processor = transformers.Qwen2VLImageProcessorPil(**self._processor_arguments(video=False))
        inputs = processor([image.pixels for image in images], input_data_format="channels_last", return_tensors="pt")
        return dict(inputs.to(self.model.device))

    def _video_inputs(self, pairs: Sequence[PlacedImage]) -> dict[str, Tensor]:
        """Return the vision encoder's inputs for pairs of frames. Consecutive ones of the same size are one video."""
        if not pairs:
            return {}
        by_size = itertools.groupby((pair.pixels for pair in pairs), key=np.shape)
        videos = [np.concatenate(list(pixels)) for _, pixels in by_size]
        arguments = self._processor_arguments(video=True)
        processor = transformers.Qwen3VLVideoProcessor(**arguments, do_sample_frames=False, cap_pixels_per_frame=False)
        inputs = processor(videos, input_data_format="channels_last", return_tensors="pt")
        return {name: inputs[name].to(self.model.device) for name in processor.model_input_names}

    def _processor_arguments(self, *, video: bool) -> dict[str, Any]:
        settings = {}
        with contextlib.suppress(OSError):
            if video:
                settings = transformers.Qwen3VLVideoProcessor.get_video_processor_dict(self._folder)[0]
            else:
                settings = transformers.Qwen2VLImageProcessorPil.get_image_processor_dict(self._folder)[0]
        encoder = self.model.config.vision_config
        return {
            # If the model's files lack these, use the values of the released Qwen3.5 models.
            "image_mean": settings.get("image_mean", [0.5] * 3),
            "image_std": settings.get("image_std", [0.5] * 3),
            "patch_size": encoder.patch_size,
            "merge_size": encoder.spatial_merge_size,
            "temporal_patch_size": encoder.temporal_patch_size,
            "do_resize": False,
        }
