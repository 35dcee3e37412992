"""What `plan` says about decoding, lengths, step times and remedies, and the manual's table of sizes."""

import itertools
import re

import model_sizes
import pytest
from benchmark_pages import RESULTS
from benchmarks import results, small_card
from benchmarks.rows import ROWS
from support.models import shared
from support.ranks import ROOT

from megatron_rl.cli.plan import describe_plan, make_planner
from megatron_rl.config import Config, RolloutConfig
from megatron_rl.config.loading import load_config, validate
from megatron_rl.config.without_rl import without_rl
from megatron_rl.planning import costs, projection
from megatron_rl.planning.layouts import layout_of
from megatron_rl.planning.step_time import engines_of, step_seconds
from megatron_rl.run.starting import read_architecture
from model_bridges.errors import UserError
from model_bridges.model.layout import Layout

GIB = 1 << 30


def released(size):
    return str(shared(f"qwen35/Qwen3.5-{size}"))


def three_keys(size, settings=""):
    values = {"model": {"path": released(size)}, "data": {"train": "rows.jsonl"}, "output_dir": "runs/unused"}
    return validate(Config, values, settings.split(), "test")


def planned(size, settings="", *, gpus=1, gib=80, sft=False):
    planner, config = make_planner(
        three_keys(size, settings), gpus=gpus, gpu_gib=gib, command="sft" if sft else "train"
    )
    return planner, planner.estimate(config, layout_of(config.parallel))


def fits(size, settings, **hardware):
    return planned(size, settings, **hardware)[1].fits


def printed(size, settings="", *, gpus=1, gib=80, sft=False):
    return describe_plan(three_keys(size, settings), gpus=gpus, gpu_gib=gib, command="sft" if sft else "train")


def remedies(size, settings, **hardware):
    with pytest.raises(UserError) as refusal:
        printed(size, settings, **hardware)
    return str(refusal.value).rpartition("Try ")[2].removesuffix(".").split("; or ")


def with_cache(gib, **vllm):
    config = three_keys("2B", "data.max_prompt_tokens=512 rollout.max_new_tokens=32768 rollout.speculative_tokens=0")
    rollout = config.rollout.model_copy(update={"vllm": {"kv_cache_memory_bytes": int(gib * GIB), **vllm}})
    planner, config = make_planner(config.model_copy(update={"rollout": rollout}), gpus=1, gpu_gib=400)
    return planner, planner.estimate(config, layout_of(config.parallel))


@pytest.mark.parametrize("gib", [4, 16, 64])
def test_the_sequences_at_once_fill_the_cache(gib):
    # The 2B has 6 attention layers with 2 heads of 256 for keys and values, and 18 float32 states of 16 x 128 x 128.
    sequence_bytes = 33280 * 6 * 2 * 2 * 256 * 2 + 18 * 16 * 128 * 128 * 4
    most = gib * GIB / sequence_bytes
    # vLLM's blocks waste a little.
    assert 0.9 * most - 1 < engines_of(with_cache(gib)[1]).full_sequences <= most


def test_the_sequences_at_once_are_limited_by_the_step_and_by_vllm():
    assert "24 of 24 sequences" in printed("2B", "rollout.prompts_per_step=3", gpus=2)
    assert "512 of 1,024 sequences" in printed("2B", "rollout.prompts_per_step=128", gib=400)
    assert engines_of(with_cache(64, max_num_seqs=5)[1]).full_sequences == 5


def test_a_cache_too_small_for_one_sequence_is_named_and_limits_the_longest_response():
    planner, plan = with_cache(0.25)
    assert "kv_cache_memory_bytes" in describe_plan(plan.config, gpus=1, gpu_gib=400)
    assert planner.length(planner.longest(plan.config, plan.layout).config) < 0.25 * GIB / (6 * 2 * 2 * 256 * 2)


@pytest.mark.parametrize(
    ("size", "settings", "options"),
    [
        ("2B", "", {"gib": 48}),
        ("2B", "rollout.max_new_tokens=250000", {"gib": 48}),
        ("4B", "model.lora_rank=16", {"gib": 24}),
        ("9B", "parallel.tp=2 rollout.prompts_per_step=8", {"gpus": 8}),
        ("2B", "rollout.engine=remote", {"gib": 48}),
        ("2B", "", {"gib": 48, "sft": True}),
    ],
)
def test_the_longest_length_fits_and_one_token_more_does_not(size, settings, options):
    try:
        output = printed(size, settings, **options)
    except UserError as refusal:
        output = str(refusal)
    key, length = re.search(r"Longest .*: (\S+)=(\d+)", output).groups()
    assert fits(size, f"{settings} {key}={length}", **options)
    assert not fits(size, f"{settings} {key}={int(length) + 1}", **options)


def test_the_longest_response_of_suggested_settings_is_for_those_settings():
    suggestion = printed("4B", "rollout.max_new_tokens=16384 optimizer.offload=false").partition(
        "These settings fit: "
    )[2]
    settings = suggestion.splitlines()[0]
    length = int(re.search(r"max_new_tokens=(\d+)", suggestion)[1])
    assert fits("4B", f"{settings} rollout.max_new_tokens={length}")
    assert not fits("4B", f"{settings} rollout.max_new_tokens={length + 1}")


def test_the_longest_response_stays_in_the_models_context():
    assert f"rollout.max_new_tokens={262144 - 4096}," in printed("0.8B", gib=400)


@pytest.mark.parametrize(
    ("size", "settings", "options", "shortens"),
    [
        ("27B", "model.lora_rank=16", {"gib": 48}, False),
        ("27B", "", {"gib": 24}, False),
        ("9B", "", {"gib": 48}, False),
        ("4B", "model.lora_rank=16 rollout.max_new_tokens=131072", {"gib": 24}, True),
        ("4B", "rollout.max_new_tokens=131072", {"gib": 24}, True),
        ("27B", "model.lora_rank=16 sft.max_tokens=65536", {"sft": True}, True),
    ],
)
def test_every_remedy_fits_and_lengths_are_cut_only_where_that_helps(size, settings, options, shortens):
    advised = remedies(size, settings, **options)
    for remedy in advised:
        gpus, overrides = re.fullmatch(r"(?:(\d+) GPUs with )?(.*)", remedy).groups()
        assert fits(size, f"{settings} {overrides}", gpus=int(gpus or 1), **options)
    assert any(re.search(r"max_new_tokens|sft\.max_tokens", remedy) for remedy in advised) == shortens


@pytest.mark.parametrize("engine", ["vllm", "remote"])
def test_the_search_skips_no_plan_that_fits(engine):
    settings = f"algorithm.kl_coef=0.04 rollout.engine={engine} rollout.max_new_tokens=4096"
    planner, plan = planned("9B", settings, gpus=4, gib=40)
    config = three_keys("9B", settings)
    found = {(fit.layout, fit.config.rollout.tp) for fit in planner.fitting_plans(plan.as_asked(config))}
    expected = set()
    for tp, offload, tokens in itertools.product((1, 2, 4), (False, True), (8192, 16384)):
        changes = f"rollout.tp={tp} optimizer.offload={offload} train.offload_reference={offload}"
        config = three_keys("9B", f"{settings} {changes} train.max_tokens_per_microbatch={tokens}")
        layouts = [layout for layout in plan.layout.alternatives(4) if not layout.problem(planner.model, 4)]
        expected |= {(layout, tp) for layout in layouts if planner.estimate(config, layout).fits}
    assert found == expected != set()


def test_an_engine_wider_than_the_gpus_is_not_said_to_fit():
    output = printed("2B", "rollout.tp=2")
    assert "rollout.tp=2" in output.partition("These settings fit")[0]
    assert "The config fits" not in output


def test_sampling_takes_longer_with_a_smaller_cache():
    steps = [step_seconds(with_cache(gib)[1]) for gib in (1, 4, 16, 64, 128)]
    assert all(smaller["sampling"] > larger["sampling"] for smaller, larger in itertools.pairwise(steps))
    assert len({step["update"] for step in steps}) == 1
    # Two sequences at a time need 128 rounds, and no decode step of the 2B has been faster than 1.63 ms.
    assert steps[0]["sampling"] > 128 * 32768 * 1.63e-3


def test_recomputation_adds_up_to_a_third_to_the_update():
    spacious, tight = (step_seconds(planned("2B", gib=gib, sft=True)[1])["update"] for gib in (80, 48))
    always = step_seconds(planned("2B", "train.recompute=true", sft=True)[1])["update"]
    assert spacious < tight < always == pytest.approx(spacious * 4 / 3)


def measured_figures(name, side="ours"):
    """Return one side's figures from the results file's first record of this name."""
    return next(record.sides[side] for record in results.read(RESULTS) if record.name == name)


def projected_decode_ms(size, sequences, length=480, **settings):
    model = read_architecture(released(size))
    return 1000 * projection.decode_step(RolloutConfig(**settings), model, sequences=sequences, length=length)


@pytest.mark.parametrize(
    ("row", "side", "settings"),
    [("decode-2b", "ours", {}), ("fp8-9b", "plain", {}), ("fp8-9b", "ours", {"quantization": "fp8"})],
)
def test_a_decode_step_is_near_the_measured_one(row, side, settings):
    workload = ROWS[row].workload
    for sequences in workload.batches:
        measured = measured_figures(row, side)[f"ms a token at batch {sequences}"]
        assert projected_decode_ms(workload.size, sequences, **settings) == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("size", "length", "settings", "milliseconds"),
    [
        ("2B", 480, {"vllm": {"use_replayssm": False}}, {64: 2.54, 256: 5.49}),
        ("4B", 1248, {}, {2: 3.02, 24: 3.82, 55: 4.93, 120: 7.33}),
    ],
)
def test_other_decode_steps_are_near_those_that_the_rates_come_from(size, length, settings, milliseconds):
    """The times are by the number of sequences. They are from the rows `decode-2b` and `draft-4b`, on an H200."""
    projected = {sequences: projected_decode_ms(size, sequences, length, **settings) for sequences in milliseconds}
    assert projected == pytest.approx(milliseconds, rel=0.1)


def seconds_of_decoding(workload, lengths):
    model, rollout = read_architecture(released(workload.size)), RolloutConfig()
    seconds = 0
    for position in range(8, max(lengths), 16):
        running = sum(length > position for length in lengths)
        length = workload.prompt_tokens + position
        seconds += 16 * projection.decode_step(rollout, model, sequences=running, length=length)
    return seconds


def test_the_decode_steps_of_long_reasoning_add_up_to_its_measured_sampling():
    workload = ROWS["reasoning"].workload
    lengths = list(itertools.islice(workload.lengths(), workload.prompts * workload.group))
    # This command times on-policy steps before its asynchronous ones.
    measured = measured_figures("reasoning rollout.max_staleness=1")["time_rollout"]
    assert seconds_of_decoding(workload, lengths) == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    "command", ["fit-4b-lora", "fit-9b-lora", "fit-4b --drafts 3", "fit-27b-lora --drafts 3", "fit-35b-lora"]
)
def test_a_recipe_for_one_gpu_takes_the_memory_that_was_planned(command):
    workload = ROWS[command.split()[0]].workload
    figures = measured_figures(command)
    config = load_config(ROOT / "configs" / workload.recipe, [f"model.path={released(workload.size)}"])
    planner, config = make_planner(config, gpus=1, gpu_gib=workload.card_gib)
    planned_gib = planner.estimate(config, Layout()).expected_peak / GIB
    assert planned_gib == pytest.approx(figures["plan_command_gib"], abs=0.05)
    assert 0.97 <= planned_gib / figures["peak_gib"] <= 1.1


def test_an_engine_that_drafts_for_many_sequences_has_room_for_their_logits():
    """In `fit-4b`, the engine kept 3.9 GiB while it slept, and took 1.8 GiB more while it sampled than before."""
    engine = planned("4B", gib=79)[1].engine
    assert engine.sequences == 256
    assert [engine.overhead / GIB, engine.activations / GIB] == pytest.approx([3.9, 1.8], rel=0.07)


@pytest.mark.parametrize("row", ["fit-4b-lora", "fit-9b-lora", "fit-35b-lora"])
def test_a_recipe_for_one_gpu_takes_the_sampling_time_that_was_planned(row):
    workload = ROWS[row].workload
    projected = seconds_of_decoding(workload, small_card.long_step_lengths(workload))
    assert projected == pytest.approx(measured_figures(row)["time_rollout"], rel=0.05)


@pytest.mark.parametrize(
    ("size", "settings", "seconds"),
    [
        ("9B", "algorithm.kl_coef=0.04 train.offload_weights=false", [3.34, 0.50]),
        ("9B", "algorithm.kl_coef=0.04 train.offload_weights=true", [3.68, 0.88]),
    ],
)
def test_an_update_and_a_sync_with_lora_are_near_those_that_the_rates_come_from(size, settings, seconds):
    """The times are from the row `lora-9b`, on an H200."""
    assert lora_update_and_sync(size, settings) == pytest.approx(seconds, rel=0.15)


def test_an_update_and_a_sync_with_lora_are_near_the_measured_ones():
    measured = measured_figures("lora-4b")
    # A projected sync leaves out waking the engine.
    assert "asleep" not in measured["engine"]
    assert lora_update_and_sync("4B", "") == pytest.approx([measured["time_train"], measured["time_sync"]], rel=0.15)


def lora_update_and_sync(size, settings):
    settings += " model.lora_rank=16 data.max_prompt_tokens=256 rollout.max_new_tokens=512 rollout.prompts_per_step=8"
    step = step_seconds(planned(size, settings, gib=139)[1])
    return [step["update"], step["sync"]]


def test_a_step_is_near_the_measured_one():
    step = step_seconds(planned("2B", "data.max_prompt_tokens=256 rollout.max_new_tokens=512", gib=139)[1])
    measured = measured_figures("step")
    assert step["sampling"] == pytest.approx(measured["time_rollout"], rel=0.05)
    assert step["update"] == pytest.approx(measured["time_train"], rel=0.05)
    assert step["sync"] == pytest.approx(measured["time_sync"], rel=0.05)


def test_an_sft_step_is_near_the_measured_forward_and_backward_passes():
    step = step_seconds(planned("9B", "sft.max_tokens=4096", gib=400, sft=True)[1])
    tokens_per_second = measured_figures("pass-9b --batch 2")["tokens_per_second"]
    assert step == {"update": pytest.approx(32 * 4096 / tokens_per_second, rel=0.2)}


def test_sft_counts_only_what_sft_loads():
    for_rl = f"algorithm.kl_coef=0.1 teacher.path={released('9B')} rollout.speculative_tokens=2 rollout.tp=2"
    assert printed("2B", for_rl, sft=True) == printed("2B", sft=True)
    _, plan = planned("2B", for_rl, sft=True)
    assert without_rl(plan.config) == plan.config
    # 1.88 billion weights take 18 bytes each.
    assert plan.peak - plan.trainer.min_activations - plan.trainer.context == pytest.approx(18 * 1.88e9, rel=0.01)


@pytest.mark.parametrize("engine", ["transformers", "replay rollout.replay_path=recorded.jsonl"])
def test_sampling_without_vllm_gets_no_figures(engine):
    output = printed("2B", f"rollout.engine={engine}")
    assert "sequences at once" not in output
    assert "leaves out sampling" in output


def test_the_manual_has_the_table_that_the_tool_prints():
    assert f"\n\n{model_sizes.table(shared('qwen35'))}\n\n" in (ROOT / "docs" / "scaling.md").read_text()


def planned_for(command, settings):
    planner, config = make_planner(three_keys("2B", settings), gpus=1, gpu_gib=400, command=command)
    return planner.estimate(config, layout_of(config.parallel))


@pytest.mark.parametrize(
    ("command", "settings", "has_reference"),
    [("dpo", "", True), ("dpo", "preference.loss=simpo", False), ("reward-model", "algorithm.kl_coef=1", False)],
)
def test_a_pair_is_planned_as_two_conversations_in_one_micro_batch(command, settings, has_reference):
    lengths = "sft.max_tokens=4096 sft.batch_size=16 preference.batch_size=8"
    plan = planned_for(command, f"{lengths} train.max_tokens_per_microbatch=100 {settings}")
    sft_plan = planned_for("sft", f"{lengths} train.max_tokens_per_microbatch=8192")
    assert plan.trainer.activations == sft_plan.trainer.activations
    assert plan.trainer.reference == (plan.trainer.weights if has_reference else 0)
    assert ("reference" in plan.table()) == has_reference
    slowdown = step_seconds(plan)["update"] / step_seconds(sft_plan)["update"]
    assert slowdown == pytest.approx(4 / 3 if has_reference else 1)


def test_with_lora_a_critic_adds_only_its_adapters_unless_it_is_another_model():
    lora = "model.lora_rank=16 optimizer.offload=false algorithm.preset=ppo"
    _, shared = planned("9B", lora, gib=80)
    _, own = planned("9B", f"{lora} critic.path={released('9B')}", gib=80)
    base_bytes = 2 * costs.parameters(shared.model)
    assert own.trainer.critic - shared.trainer.critic == pytest.approx(base_bytes, rel=0.01)
    assert 0 < shared.trainer.critic < 0.05 * base_bytes


def test_a_critic_takes_its_own_weights_state_time_and_disk():
    fixed = "optimizer.offload=false train.max_tokens_per_microbatch=8192 train.recompute=false"
    fixed += " rollout.speculative_tokens=0"
    _, without = planned("2B", fixed, gib=140)
    _, ppo = planned("2B", f"{fixed} algorithm.preset=ppo", gib=140)
    assert ppo.trainer.critic == without.trainer.weights + without.trainer.optimizer
    assert ppo.trainer.peak == pytest.approx(without.trainer.peak + ppo.trainer.critic)
    # It makes the policy's forward and backward passes, and one more forward pass for its values.
    assert step_seconds(ppo)["update"] / step_seconds(without)["update"] == pytest.approx(7 / 3, rel=0.05)
    _, smaller = planned("2B", f"{fixed} algorithm.preset=ppo critic.path={released('0.8B')}", gib=140)
    assert 0.3 < smaller.trainer.critic / ppo.trainer.critic < 0.5

    texts = [printed("2B", settings) for settings in ("", "algorithm.preset=ppo")]
    assert ["\ncritic " in text for text in texts] == [False, True]
    alone, both = (float(re.search(r"([\d.]+) GiB per checkpoint", text)[1]) for text in texts)
    assert both == pytest.approx(2 * alone, abs=0.2)
    assert "\ncritic " not in printed("2B", "algorithm.preset=ppo", sft=True)
