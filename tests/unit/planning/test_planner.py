"""Memory estimates and layouts, for the released sizes."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import rehearse_exchange
import rehearse_sync
import torch
import transformers
from support import releases
from support.models import shared
from support.ranks import ROOT

from megatron_rl.cli.plan import make_planner
from megatron_rl.config.loading import load_config
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.planning import costs, memory, projection
from megatron_rl.planning.engine_memory import (
    ACTIVATION_BYTES,
    GRAPH_BYTES_PER_TOKEN,
    MAX_GRAPH_TOKENS,
    PROCESS_BYTES,
    engine_tp_problem,
)
from megatron_rl.planning.layouts import layout_of
from megatron_rl.planning.planner import Planner
from model_bridges.errors import UserError
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.model.layers.recomputation import Recomputation
from model_bridges.model.layout import Layout

RECIPES = [
    *[("gsm8k_0.8b", 1), ("gsm8k_2b", 1), ("gsm8k_4b", 2), ("gsm8k_9b", 8), ("gsm8k_9b_lora", 1), ("long_4b", 8)],
    *[("gsm8k_27b", 16), ("gsm8k_35b_a3b", 16), ("gsm8k_122b_a10b", 64), ("gsm8k_397b_a17b", 256), ("dapo_9b", 8)],
    ("gsm8k_397b_a17b_80gb", 256),
    ("gsm8k_qwen3_30b_a3b", 16),
]
GPUS_OF_RECIPES = dict(RECIPES) | {
    "code_agent_4b": 8,
    "digits_zoom_4b": 2,
    "distill_9b_to_2b": 1,
    "retool_9b_dapo": 8,
    "thinking_4b": 8,
}
RL_RECIPES_FOR_QWEN = sorted(
    path.stem
    for path in (ROOT / "configs").glob("*.yaml")
    if not any(word in path.stem for word in ("quickstart", "smollm2", "sft", "one_gpu"))
)
HEADROOM = 6 * costs.GIB


def recipe(name, *settings):
    config = load_config(ROOT / "configs" / f"{name}.yaml", settings)
    return config, released(config.model.path)


def released(path):
    return released_config(path).architecture


def released_config(path):
    name = "Qwen3.5-9B" if path == "runs/retool_9b_merged" else path.removeprefix("Qwen/")
    if name in releases.CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            return HFModelConfig.read(releases.write_config(Path(folder), name))
    return HFModelConfig.read(shared(f"qwen35/{name}"))


def cells_in_manual(name):
    """Return the cells of the recipe's own row on the manual's page of recipes, or None if it has no such row."""
    for line in (ROOT / "docs" / "quickstart.md").read_text().splitlines():
        if line.startswith(f"| `{name}.yaml` |"):
            return [cell.strip() for cell in line.strip("|").split("|")]
    return None


@pytest.mark.parametrize("name", RL_RECIPES_FOR_QWEN)
def test_each_recipe_has_headroom_and_a_cache_that_holds_its_sequences(name):
    config, model = recipe(name)
    gpus = GPUS_OF_RECIPES[name]
    card = (139 if name == "gsm8k_397b_a17b" else 79) * costs.GIB
    layout = layout_of(config.parallel)
    layout.check(model, gpus)
    assert engine_tp_problem(config.rollout.tp, model, min(gpus, 8), gpus) is None
    teachers = {teacher.path: released(teacher.path) for teacher in config.teachers.values()}
    planner = Planner(model, gpus, card, config.data.max_prompt_tokens, frozen=teachers, has_mtp=bool(model.delta_net))
    plan = planner.estimate(config, layout)
    assert plan.fits
    assert plan.peak <= card - HEADROOM
    assert plan.engine.cache_share == 1
    if model.experts:
        estimates = [round(size / costs.GIB) for size in (plan.engine.cache, plan.sampling)]
        assert list(map(int, cells_in_manual(name)[-2:])) == estimates


@pytest.mark.parametrize(
    ("name", "gib", "needs_one_copy"),
    [
        ("one_gpu_4b_lora", 24, True),
        ("one_gpu_9b_lora", 24, True),
        ("one_gpu_4b", 79, False),
        ("one_gpu_27b_lora", 79, True),
        ("one_gpu_35b_a3b_lora", 139, True),
    ],
)
def test_each_recipe_for_one_gpu_fits_its_card_and_a_host_of_128_gib(name, gib, needs_one_copy):
    size = load_config(ROOT / "configs" / f"{name}.yaml").model.path.removeprefix("Qwen/")
    config = load_config(ROOT / "configs" / f"{name}.yaml", [f"model.path={shared(f'qwen35/{size}')}"])
    planner, config = make_planner(config, gpus=1, gpu_gib=gib, host_gib=128)
    plan = planner.estimate(config, Layout())
    assert plan.fits
    assert plan.config.train.offload_weights == needs_one_copy
    assert int(cells_in_manual(name)[-1]) == round(plan.host_bytes / costs.GIB)


@pytest.mark.parametrize(
    ("name", "tp", "communicators"), [("gsm8k_9b", 1, 0), ("gsm8k_9b", 2, 1), ("gsm8k_35b_a3b", 4, 2)]
)
def test_an_engines_communicators_are_counted_awake_and_asleep(name, tp, communicators):
    config, model = recipe(name, f"rollout.tp={tp}", "rollout.sleep=true", "rollout.prompts_per_step=512")
    plan = Planner(model, 16, 79 * costs.GIB, 512).estimate(config, layout_of(config.parallel))
    engine = plan.engine
    graphs = MAX_GRAPH_TOKENS * GRAPH_BYTES_PER_TOKEN
    expected = PROCESS_BYTES + graphs + communicators * memory.COMMUNICATOR_BYTES
    assert engine.while_training == expected
    assert engine.total == pytest.approx(expected + ACTIVATION_BYTES + engine.weights + engine.cache)
    assert plan.fits, "the cache takes only what the communicators leave"


@pytest.mark.parametrize("size", ["2B", "9B", "397B-A17B"])
def test_weights_are_counted_as_transformers_does(size):
    folder = shared(f"qwen35/Qwen3.5-{size}")
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    counted = sum(p.numel() for name, p in model.named_parameters() if "visual" not in name)
    assert costs.parameters(HFModelConfig.read(folder).architecture) == pytest.approx(counted, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "settings", "tokens", "recomputed", "measured"),
    [
        ("gsm8k_2b", [], 13056, 0, 57.9),
        ("gsm8k_2b", [], 16384, 0, 64.1),
        ("long_4b", ["optimizer.offload=true", "rollout.engine=replay", "rollout.replay_path=x"], 24576, 36, 67.7),
    ],
)
def test_estimates_are_near_the_peaks_that_an_h200_showed(name, settings, tokens, recomputed, measured):
    config, model = recipe(name, "algorithm.kl_coef=0", *settings)
    footprint = memory.footprint(TrainerSettings.of(config), model, Layout(), 1, tokens)
    whole_layers = Recomputation(layers=recomputed)
    activations = memory.SLACK * memory.Activations(config.model, model, Layout(), 0).bytes(tokens, 2, whole_layers)
    # The peaks are the allocator's, which does not see the CUDA context.
    estimate = (footprint.idle - footprint.context + footprint.gradients + activations) / costs.GIB
    assert estimate == pytest.approx(measured, rel=0.15)


def test_loading_is_estimated_as_an_h200_showed_it():
    config, model = recipe("long_4b", "algorithm.kl_coef=0", "optimizer.offload=true", "train.mtp_weight=0.1")
    footprint = memory.footprint(TrainerSettings.of(config), model, Layout(), 1, 16384, drafts=True)
    in_the_allocator = footprint.loading - footprint.context
    assert in_the_allocator / costs.GIB == pytest.approx(32.27, rel=0.01)


@pytest.mark.parametrize("gib", [48, 64, 79, 100, 120, 139])
@pytest.mark.parametrize("sleep", ["auto", "true", "false"])
def test_the_trainer_has_room_to_load_beside_an_engine_that_is_awake(gib, sleep):
    settings = "algorithm.kl_coef=0", "optimizer.offload=true", f"rollout.sleep={sleep}", "rollout.max_new_tokens=2048"
    config, model = recipe("gsm8k_4b", *settings, "rollout.prompts_per_step=32")
    plan = Planner(model, 1, gib * costs.GIB, 128).estimate(config, Layout())
    four_copies = 4 * 2 * costs.parameters(model)
    starts_first = plan.engine.sleeps and not plan.starts_together
    engine = plan.engine.while_training if starts_first else plan.engine.total
    assert plan.fits
    assert four_copies + engine <= plan.usable


def test_a_trainer_that_could_train_but_not_load_does_not_fit():
    settings = "algorithm.kl_coef=0", "optimizer.offload=true", "rollout.max_new_tokens=512", "rollout.tp=1"
    config, model = recipe("gsm8k_9b", *settings)
    plan = Planner(model, 1, 66 * costs.GIB, 128).estimate(config, Layout())
    assert plan.training <= plan.usable
    assert plan.is_impossible
    assert "Loading takes 69.8 GiB" in plan.table()


def test_a_run_that_cannot_fit_is_told_what_would():
    config, model = recipe("gsm8k_27b", "parallel={}", "rollout.tp=1", "optimizer.offload=false")
    planner = Planner(model, 16, 79 * costs.GIB, 512)
    with pytest.raises(UserError, match="does not fit") as refusal:
        planner.fitting(config, Layout())
    advised, _ = recipe("gsm8k_27b", "parallel={}", *str(refusal.value).rpartition("GPU(s): ")[2].split())
    assert planner.fitting(advised, layout_of(advised.parallel)).fits


@pytest.mark.parametrize(
    ("name", "settings", "prompt_tokens", "gib"),
    [
        ("gsm8k_2b", "rollout.prompts_per_step=32 rollout.max_new_tokens=512 rollout.sleep=false", 256, 79),
        ("gsm8k_9b_lora", "rollout.max_new_tokens=512", 256, 72),
        ("long_4b", "parallel={} optimizer.offload=true train.max_tokens_per_microbatch=24576", 8192, 76),
    ],
    ids=["step", "lora-9b", "offload-4b"],
)
def test_the_benchmarks_work_is_not_refused(name, settings, prompt_tokens, gib):
    config, model = recipe(name, *settings.split())
    assert Planner(model, 1, gib * costs.GIB, prompt_tokens).fitting(config, Layout()).fits


@pytest.mark.parametrize(
    ("layout", "ranks", "words"),
    [
        (Layout(ep=3), 3, "256 experts.*parallel.ep=1"),
        (Layout(ep=8, pp=2), 8, "4 rank.*pipeline stage.*parallel.ep="),
        (Layout(tp=2), 2, "parallel.sequence.*parallel.sequence=true"),
        (Layout(tp=8, cp=4, sequence=True), 32, "16 attention heads"),
    ],
)
def test_a_layout_that_cannot_work_names_its_constraint(layout, ranks, words):
    with pytest.raises(UserError, match=f"{words}.*") as refusal:
        layout.check(recipe("gsm8k_35b_a3b")[1], ranks)
    assert "nearest valid layout" in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "settings", "gpus", "column"),
    [("gsm8k_35b_a3b", [], 16, 2), ("gsm8k_397b_a17b", ["optimizer.offload=true"], 256, 3)],
)
def test_the_manual_shows_what_the_tool_projects(name, settings, gpus, column):
    config, model = recipe(name, *settings)
    lines = (ROOT / "docs" / "benchmarks.md").read_text().splitlines()
    rows = [line.split("|") for line in lines if line.startswith(("| Sampling | ", "| Update | "))]
    sampling, update = (float(row[column].split("/")[0]) for row in rows[:2])
    assert projection.sampling(config, model, gpus, 256, 2048) == pytest.approx(sampling, abs=0.5)
    assert sum(projection.update(config, model, gpus, 256, 2048, 40e9).values()) == pytest.approx(update, abs=0.5)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H800", 989),
        ("NVIDIA H800 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", 2500),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA H20", None),
    ],
)
def test_a_cards_peak_is_that_of_its_whole_name(name, tflops):
    assert costs.rated_tflops(name) == tflops


@pytest.mark.parametrize(
    ("name", "gpus"), [pytest.param(name, gpus, marks=pytest.mark.slow if gpus > 16 else ()) for name, gpus in RECIPES]
)
def test_each_recipes_sync_is_planned_whole_and_crosses_each_link_once(name, gpus):
    config, model = recipe(name)
    spec = released_config(config.model.path)
    counts = rehearse_sync.rehearse(config, spec, gpus)
    whole = 2 * costs.parameters(model)
    assert max(counts.filled.values()) < 1.1 * whole / config.rollout.tp
    assert sum(counts.received[rank] for rank in range(8)) < whole
    assert max(counts.sent.values()) <= 1.3 * counts.sent.total() / gpus


@pytest.mark.parametrize(("name", "gpus"), RECIPES)
def test_each_recipes_trajectories_arrive_once_and_a_rank_holds_its_share(name, gpus):
    config, model = recipe(name)
    counts = rehearse_exchange.rehearse(config, model, gpus)
    assert len(counts.trained) == gpus
    assert max(counts.held.values()) < 1e9 or "397b" not in name
    assert max(counts.trained.values()) <= 1.1 * counts.sampled.total() * layout_of(config.parallel).model_ranks / gpus


def test_cheap_operations_are_recomputed_before_whole_layers():
    config, model = recipe("long_4b")
    activations = memory.Activations(config.model, model, Layout(), 0)
    whole = memory.SLACK * activations.bytes(24576, 1, Recomputation())
    chosen = [activations.recomputation(24576, 1, share * whole) for share in (1, 0.8, 0.4, 0)]
    assert chosen[:2] == [Recomputation(), Recomputation(True)] and chosen[3] == Recomputation(True, 64, nested=True)
    # 24 layers have 32 heads, each with a key of 128 and a 64th of a state of 128 x 128, in two bytes.
    spare = memory.SLACK * 24576 * 24 * 32 * (128 + 256) * 2
    kept = [activations.recomputation(24576, 1, whole + share * spare) for share in (1.01, 0.99)]
    assert kept == [Recomputation(states=False), Recomputation()] == sorted(kept)
    assert activations.bytes(24576, 1, Recomputation(False, chosen[2].layers + 8)) > activations.bytes(
        24576, 1, chosen[2]
    )


def test_fp8_and_a_smaller_state_are_counted():
    settings = ("seed=0", "rollout.quantization=fp8", "rollout.state_dtype=float16", "model.fp8=true")
    recipes = [recipe("gsm8k_9b", setting) for setting in settings]
    planner = Planner(recipes[0][1], 8, 139 * costs.GIB, 512)
    plain, engine, state, trainer = (planner.estimate(config, layout_of(config.parallel)) for config, _ in recipes)
    assert 0.55 < engine.engine.weights / plain.engine.weights < 0.65
    assert state.engine.total < plain.engine.total
    assert trainer.trainer.activations > plain.trainer.activations + 2 * 6.5e9 / plain.config.parallel.tp


@pytest.mark.parametrize(
    ("settings", "caches"),
    [("seed=0", False), ("env.name=agent", True), ("env={name: agent, max_turns: 2}", False)],
)
def test_long_episodes_of_many_turns_get_the_prefix_cache_though_their_prompts_are_short(settings, caches):
    plain, model = recipe("gsm8k_2b")
    config, _ = recipe("gsm8k_2b", settings)
    planner = Planner(model, 1, 139 * costs.GIB, 100)
    plain_cache = planner.estimate(plain, Layout()).engine.cache
    cache = planner.estimate(config, Layout()).engine.cache
    assert (cache > plain_cache) == caches


@pytest.mark.parametrize(
    ("name", "settings", "has_mtp", "drafts"),
    [
        ("gsm8k_9b", "seed=0", True, 3),
        ("gsm8k_9b", "seed=0", False, 0),
        ("gsm8k_9b", "rollout.speculative_tokens=0", True, 0),
        ("gsm8k_9b", "rollout.prompts_per_step=48", True, 3),
        # With draft tokens, this engine would have to sleep.
        ("gsm8k_9b", "rollout.prompts_per_step=64", True, 0),
        ("one_gpu_4b", "seed=0", True, 3),
        ("gsm8k_9b", "rollout.engine=remote", True, 3),
        ("gsm8k_9b", "rollout.tp=2 rollout.quantization=fp8", True, 3),
        ("gsm8k_9b", "rollout.engine=transformers", True, 0),
        ("gsm8k_9b", "rollout.vllm_optimizations=false", True, 0),
        ("gsm8k_2b", "seed=0", True, 3),
        ("gsm8k_35b_a3b", "model.lora_rank=16", True, 3),
    ],
)
def test_auto_drafts_wherever_vllm_has_an_mtp_layer(name, settings, has_mtp, drafts):
    config, model = recipe(name, *settings.split())
    plan = Planner(model, 8, 139 * costs.GIB, 512, has_mtp=has_mtp).estimate(config, layout_of(config.parallel))
    assert plan.config.rollout.drafts == drafts


def test_a_smaller_gpu_first_freezes_the_mtp_layer_and_then_gives_up_the_drafts():
    config, model = recipe("one_gpu_9b_lora", "train.offload_weights=true", "train.recompute=true")
    outcomes = []
    for gib in np.arange(60, 18, -0.5):
        plan = Planner(model, 1, gib * costs.GIB, 512, has_mtp=True).estimate(config, Layout())
        without = Planner(model, 1, gib * costs.GIB, 512).estimate(config, Layout())
        assert plan.fits == without.fits
        outcome = (plan.config.rollout.drafts, plan.chosen.get("train.mtp_weight"))
        outcomes += [outcome] * (outcome not in outcomes)
        assert ("train.mtp_weight=0" in plan.describe_choices()) == (outcome == (3, 0))
    assert outcomes == [(3, None), (3, 0), (0, None)]


def test_a_teacher_and_a_named_reference_are_counted():
    config, model = recipe("distill_9b_to_2b", "reference.path=4B")
    teacher, reference = (HFModelConfig.read(shared(f"qwen35/Qwen3.5-{size}")).architecture for size in ("9B", "4B"))
    frozen = {config.teacher.path: teacher, "4B": reference}
    planner = Planner(model, 2, 79 * costs.GIB, 512, frozen=frozen)
    trainer = planner.estimate(config, Layout(tp=2, sequence=True)).trainer
    assert trainer.teachers == pytest.approx(costs.parameters(teacher))
    assert trainer.reference == pytest.approx(costs.parameters(reference))
    assert Planner(model, 1, 79 * costs.GIB, 512, frozen=frozen).estimate(recipe("distill_9b_to_2b")[0], Layout()).fits

    best = Planner(model, 1, 34 * costs.GIB, 512, frozen=frozen).best(config)
    assert "teacher.offload=true" in best.settings()
    assert (best.trainer.teachers, best.trainer.offloaded_model) == (0, pytest.approx(2 * costs.parameters(teacher)))
    assert best.training >= best.trainer.idle + best.trainer.gradients + best.trainer.offloaded_model
