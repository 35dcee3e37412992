"""`eval --models` evaluates several models on the same prompts, and compares each with the first."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.config import Config
from megatron_rl.config.endpoint import EndpointConfig
from megatron_rl.config.tasks import read_options
from megatron_rl.loops.evaluation import sample_endpoint, sample_model
from megatron_rl.monitor import paired
from megatron_rl.monitor.model_results import MODELS_FOLDER, RESULTS_FILE, Comparison, ModelResult
from megatron_rl.monitor.report import page
from megatron_rl.records import Group
from megatron_rl.rollout import held_out
from megatron_rl.rollout.endpoint_sampler import EndpointSampler
from megatron_rl.run import eval_files
from megatron_rl.run.defaults import with_agreed_defaults
from megatron_rl.run.standalone import join_without_trainer
from megatron_rl.run.starting import starting_model
from megatron_rl.utils.masking import without_url_secrets
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.runtime import distributed

_INLINE_ENDPOINT = re.compile(r"(?P<model>.+?)@(?P<url>https?://.*)")
"""An endpoint that needs no key, such as `Qwen/Qwen3.5-9B@http://localhost:8000/v1`."""
_MAX_FILE_STEM = 60
logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Candidate:
    """An entry of `--models` that has been checked."""

    name: str
    config: Config
    """The config with this model's defaults."""
    source: HFCheckpoint | EndpointSampler


async def compare_models(config: Config, models: str) -> Comparison:
    """Evaluate the models in a comma-separated list, and write the results and the report. This is collective.

    Only rank 0 gets the results.
    """
    names = [name.strip() for name in models.split(",")]
    if len(names) < 2 or not all(names):
        raise UserError("--models takes two or more models with commas between them, as in --models BASE,runs/mine.")
    eval_files.check_folder(config)
    distributed.join()
    if config.model.adapter:
        logger.warning("--models names whole models, so model.adapter is not added to them.")
    candidates = [await _open(config, name) for name in names]

    folder = config.output_dir / MODELS_FOLDER
    with distributed.raise_on_all_ranks():
        if distributed.rank() == 0:
            eval_files.keep_earlier(folder)
            folder.mkdir()
    comparison = Comparison(models=[])
    first_groups: list[Group] = []
    for number, candidate in enumerate(candidates, start=1):
        logger.info("Model %d of %d: %s", number, len(candidates), candidate.name)
        stem = re.sub(r"[^A-Za-z0-9.-]+", "_", candidate.name)[-_MAX_FILE_STEM:].strip("_.")
        path = folder / f"{number}_{stem}.jsonl"
        if isinstance(candidate.source, EndpointSampler):
            groups = await sample_endpoint(candidate.config, candidate.name, candidate.source, path)
        else:
            groups = await sample_model(candidate.config, candidate.source, path)
        with distributed.raise_on_all_ranks():
            if distributed.rank() == 0:
                comparison.models.append(_result(candidate, path, groups, first_groups))
                first_groups = first_groups or groups
                # Written after each model, so that a later one's failure loses nothing.
                page.write_page(folder / RESULTS_FILE, lambda: comparison.model_dump_json(indent=1))

    if distributed.rank() == 0:
        logger.info("\n%s\n", comparison.describe())
        report = page.write_report(config.output_dir)
        logger.info("%s shows the replies that changed, and %s has all samples.", report, folder)
    return comparison


async def _open(config: Config, name: str) -> _Candidate:
    """Find an entry of `--models`, and check it without loading its weights. This is collective."""
    without_adapter = config.model.model_copy(update={"adapter": None, "lora_targets": None})
    endpoint = _endpoint_named(config, name)
    if endpoint is None:
        model = without_adapter.model_copy(update={"path": name})
        model_config = join_without_trainer(config.model_copy(update={"model": model}), "eval")
        # With `config`, a built-in model does not take the place of the one that a run in `output_dir` began with.
        return _Candidate(name=name, config=model_config, source=starting_model(config, name))

    name = without_url_secrets(name)
    if config.data.rendered_prompts:
        raise UserError(f"The endpoint {name} applies its own chat template. Remove it, or data.rendered_prompts.")
    model_config = with_agreed_defaults(config.model_copy(update={"model": without_adapter}), "eval")
    if model_config.eval.top_k and "top_k" not in endpoint.options:
        logger.warning("OpenAI's API has no top_k, so %s samples without it. Its `options` can add it.", name)
    with distributed.raise_on_all_ranks():
        sampler = EndpointSampler(name, endpoint, model_config.eval)
        if distributed.rank() == 0:
            await sampler.check()
    return _Candidate(name=name, config=model_config, source=sampler)


def _endpoint_named(config: Config, name: str) -> EndpointConfig | None:
    """Return the endpoint that an entry of `--models` names, or None if it names a model."""
    if name in config.eval.endpoints:
        return config.eval.endpoints[name]
    if name.startswith(("http://", "https://")):
        url = without_url_secrets(name)
        raise UserError(f"--models has the URL {url}. Put the model's name in front of it, as in NAME@{url}.")
    inline = _INLINE_ENDPOINT.fullmatch(name)
    return read_options(EndpointConfig, inline.groupdict(), "An endpoint in --models") if inline else None


def _result(candidate: _Candidate, path: Path, groups: Sequence[Group], first_groups: Sequence[Group]) -> ModelResult:
    """Score a model, and compare it with the first one. That one has no `first_groups`."""
    config = candidate.config
    sampling = config.eval.model_dump(include={"samples", "temperature", "top_p", "top_k"})
    if isinstance(candidate.source, EndpointSampler):
        sampling["top_k"] = 0
        sampling |= candidate.source.replaced_settings(sampling)
    return ModelResult(
        name=candidate.name,
        samples_file=path.name,
        sampling=sampling | {"max_new_tokens": config.rollout.max_new_tokens},
        scores=held_out.scores(groups),
        differences=paired.differences(first_groups, groups),
        changed=paired.changed_prompts(first_groups, groups),
    )
