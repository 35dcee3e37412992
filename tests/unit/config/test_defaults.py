"""The values of unset keys, the held-out rows, and the limits of a config's sizes."""

import json
import shutil

import numpy as np
import pytest
from support.agents import make_config, write_tokenizer
from support.models import shared
from support.ranks import write_lines

from megatron_rl.chat.renderer import Renderer
from megatron_rl.config import DataConfig
from megatron_rl.data.curriculum import Curriculum, StreamPosition
from megatron_rl.data.holdout import held_out_rows
from megatron_rl.records import Group, Trajectory
from megatron_rl.rollout.answer_format import BOXED_PROMPT
from megatron_rl.run.collecting import make_collector
from megatron_rl.run.defaults import with_defaults
from megatron_rl.run.idle_steps import IdleSteps
from megatron_rl.run.record import write_config
from model_bridges.errors import UserError

HELD_OUT = {"train": "unused", "eval": "other"}


def chosen(size, command="train", on_gpus=True, **sections):
    return with_defaults(make_config(shared(f"qwen35/Qwen3.5-{size}"), **sections), command, on_gpus=on_gpus)


@pytest.mark.parametrize(
    ("size", "data", "thinks"),
    [
        ("4B", {}, True),
        ("4B", {"enable_thinking": False}, False),
        ("4B", {"chat_template_kwargs": {"enable_thinking": False}}, False),
        ("0.8B", {}, False),
        ("0.8B", {"enable_thinking": True}, True),
    ],
)
def test_the_limit_and_the_evaluation_follow_the_template(size, data, thinks):
    config = chosen(size, data=HELD_OUT | data)
    assert config.rollout.max_new_tokens == (16384 if thinks else 4096)
    assert (config.eval.temperature, config.eval.top_p, config.eval.top_k) == ((0.6, 0.95, 20) if thinks else (0, 1, 0))


def test_a_template_that_lets_the_model_open_its_reasoning_thinks(tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("{{ messages[0].content }}{% if enable_thinking is false %}<think></think>{% endif %}")
    assert chosen("0.8B", data={"train": "t", "chat_template": str(template)}).rollout.max_new_tokens == 16384


def test_the_limit_stays_within_the_models_positions(tmp_path):
    model = shutil.copytree(shared("qwen35/Qwen3.5-4B"), tmp_path / "model", copy_function=shutil.copyfile)
    values = json.loads((model / "config.json").read_text())
    values["text_config"]["max_position_embeddings"] = 8192
    (model / "config.json").write_text(json.dumps(values))
    config = make_config(model, data={"train": "t", "max_prompt_tokens": 512})
    assert with_defaults(config, "train").rollout.max_new_tokens == 8192 - 512


@pytest.mark.parametrize(
    ("command", "rank", "rate"), [("train", 0, 1e-6), ("train", 16, 5e-5), ("sft", 0, 1e-5), ("sft", 16, 1e-4)]
)
def test_each_mode_has_its_learning_rate(command, rank, rate):
    config = make_config("builtin:tiny", model={"path": "builtin:tiny", "lora_rank": rank})
    assert with_defaults(config, command).optimizer.lr == rate


@pytest.mark.parametrize(
    ("size", "options", "is_on"),
    [
        ("35B-A3B", {}, True),
        ("35B-A3B", {"rollout": {"engine": "remote"}}, True),
        ("35B-A3B", {"on_gpus": False, "rollout": {"engine": "vllm"}}, True),
        ("35B-A3B", {"on_gpus": False}, False),
        ("35B-A3B", {"rollout": {"engine": "transformers"}}, False),
        ("35B-A3B", {"rollout": {"speculative_tokens": 2}}, True),
        ("35B-A3B", {"command": "sft"}, False),
        ("4B", {}, False),
    ],
)
def test_router_replay_is_on_where_the_engine_can_do_it(size, options, is_on):
    assert chosen(size, **options).train.replay_routes == is_on


def test_a_key_that_is_set_wins_even_at_the_schemas_value():
    config = chosen(
        "35B-A3B",
        data=HELD_OUT,
        model={"path": str(shared("qwen35/Qwen3.5-35B-A3B")), "lora_rank": 8},
        rollout={"max_new_tokens": 4096},
        optimizer={"lr": 1e-6},
        train={"replay_routes": False},
        eval={"temperature": 0},
    )
    assert (config.rollout.max_new_tokens, config.optimizer.lr, config.train.replay_routes) == (4096, 1e-6, False)
    assert (config.eval.temperature, config.eval.top_p, config.eval.top_k) == (0, 1, 0)


def test_several_samples_are_never_greedy():
    sections = {"data": HELD_OUT, "rollout": {"temperature": 0.8}}
    assert with_defaults(make_config("builtin:tiny", eval={"samples": 4}, **sections), "eval").eval.temperature == 0.8
    with pytest.raises(UserError, match="would repeat one greedy response"):
        with_defaults(make_config("builtin:tiny", eval={"samples": 4, "temperature": 0}, **sections), "eval")


def test_a_resumed_run_keeps_each_sets_system_prompt_without_reading_the_model(tmp_path):
    (tmp_path / "checkpoints/step_1").mkdir(parents=True)
    sections = {"output_dir": str(tmp_path), "optimizer": {"lr": 3e-6}, "rollout": {"max_new_tokens": 1024}}
    write_config(make_config("gone", data={"mix": {"a": {"train": "t", "system_prompt": "S"}}}, **sections))
    config = with_defaults(make_config("gone", data={"mix": {"a": {"train": "t"}}}, output_dir=str(tmp_path)), "train")
    assert (config.data.mix["a"].system_prompt, config.optimizer.lr, config.rollout.max_new_tokens) == ("S", 3e-6, 1024)


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def load(tmp_path, tokenizer_folder):
    """Return the tasks of each split, for rows in files of their own."""

    def load(train, held_out=None, data=(), **sections):
        sources = {"train": str(write_lines(tmp_path / "train.jsonl", train))}
        if held_out:
            sources["eval"] = str(write_lines(tmp_path / "eval.jsonl", held_out))
        config = with_defaults(make_config("builtin:tiny", data=sources | dict(data), **sections), "train")
        renderer = Renderer(tokenizer_folder, config.data, 1000)
        collector = make_collector(config, renderer, 100_000, ("train", "eval"))
        return {split: list(sets[0].tasks) for split, sets in collector.sets.items() if sets}

    return load


def rows(numbers, suffix=""):
    return [{"question": f"{number} + 0?{suffix}", "answer": str(number)} for number in numbers]


def answers(tasks):
    return [int(task.answer) for task in tasks]


@pytest.mark.parametrize(
    ("train", "options", "system"),
    [
        (rows(range(9)), {}, BOXED_PROMPT),
        (rows([0], r" Is \boxed{1} right?") + rows(range(9)), {}, BOXED_PROMPT),
        (rows(range(9), ' End with "Answer: X".'), {"held_out": rows([10])}, BOXED_PROMPT),
        (rows(range(9), r" Put it in \boxed{}."), {}, None),
        (rows(range(9), " Write it after ####."), {}, None),
        (rows(range(9)), {"data": {"system_prompt": None}}, None),
        (rows(range(9)), {"data": {"system_prompt": "Mine."}}, "Mine."),
        ([row | {"system": "The row's."} for row in rows(range(9))], {}, "The row's."),
        (rows(range(9)), {"rewards": ["exact"]}, None),
    ],
)
def test_math_asks_for_a_box_unless_a_format_is_named(load, train, options, system):
    for tasks in load(train, **options).values():
        first = tasks[0].messages[0]
        assert (first["content"] if first["role"] == "system" else None) == system


@pytest.mark.parametrize(("holdout", "count"), [(7, 7), (0.2, 10), (0.001, 1)])
def test_holdout_splits_the_same_rows_off_under_any_seed(load, holdout, count):
    splits, again = (load(rows(range(50)), data={"holdout": holdout}, seed=seed) for seed in (0, 1))
    assert len(splits["eval"]) == count and answers(splits["eval"]) == answers(again["eval"])
    assert sorted(answers(splits["train"] + splits["eval"])) == list(range(50))
    assert splits["eval"][0].origin.endswith(f"train.jsonl line {answers(splits['eval'])[0] + 1}")


def test_appending_rows_never_holds_out_a_trained_one():
    assert {row for row in held_out_rows(500, 20, "a") if row < 300} <= set(held_out_rows(300, 20, "a"))


def test_repeats_of_a_held_out_row_are_not_trained(load):
    splits = load(rows(range(20)) * 3, data={"holdout": 4})
    assert set(answers(splits["train"])) == set(range(20)) - set(answers(splits["eval"]))


def test_held_out_rows_leave_training_unless_both_keys_name_one_source(load, tmp_path):
    assert answers(load(rows(range(5)), rows([1, 3]))["train"]) == [0, 2, 4]
    assert len(load(rows(range(5)), rows([1, 3]), eval={"exclude_from_training": False})["train"]) == 5
    assert len(load(rows(range(5)), data={"eval": f"{tmp_path}/./train.jsonl"})["train"]) == 5


def test_a_prompt_that_stands_for_many_tasks_loses_only_the_equal_ones(load):
    games = [{"question": "Guess my number.", "answer": str(number)} for number in range(5)]
    assert answers(load(games, games[3:])["train"]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"holdout": 5}}, "leaves none of the 5 rows"),
        ({"held_out": rows(range(9))}, "nothing is left to train on"),
        ({"held_out": rows([9]), "data": {"holdout": 1}}, "both name the evaluation set"),
        ({"rollout": {"group_size": 10_000_000_000}}, "rollout.group_size: should be less than"),
        ({"rollout": {"prompts_per_step": 10_000_000_000}}, "sequences at once, over the limit"),
        ({"rollout": {"max_staleness": 10_000_000_000}}, "sequences at once, over the limit"),
        ({"eval": {"samples": 10_000_000_000}}, "eval.samples: should be less than"),
        ({"algorithm": {"overlong_buffer": 5000}}, r"exceeds rollout.max_new_tokens \(4096\)"),
    ],
)
def test_what_cannot_work_is_refused(load, options, message):
    with pytest.raises(UserError, match=message):
        load(rows(range(5)), **options)


def test_a_passage_that_a_single_turn_never_shows_is_refused(load):
    row = {"question": "Who came?", "context": "Ann came.", "answer": "Ann"}
    with pytest.raises(UserError, match="`context`, which the model would never see"):
        load([row])
    assert len(load([row], data={"ignore_columns": ["context"]})["train"]) == 1


def test_a_rows_tools_are_refused_under_a_template_that_does_not_show_them(load, tmp_path):
    template = tmp_path / "plain.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    row = {"question": "Add 1 and 2.", "answer": "3", "tools": [{"name": "add"}]}
    assert len(load([row])["train"]) == 1
    with pytest.raises(UserError, match=r"line 1 has `tools`.*data.chat_template"):
        load([row], data={"chat_template": str(template)})


def test_skipping_every_row_is_an_error_and_not_a_spin():
    curriculum = Curriculum({"": 5}, DataConfig(keep_solved=1e-9), 0, StreamPosition(0, {}))
    curriculum.pass_rates[""] = dict.fromkeys(range(4), 1.0)
    assert {curriculum.draw(1) for _ in range(9)} == {("", 4)}
    curriculum.pass_rates[""][4] = 1.0
    with pytest.raises(UserError, match=r"5 are solved.*data.keep_solved \(1e-09\)"):
        curriculum.draw(1)


@pytest.mark.parametrize(
    ("history", "algorithm", "stops_after"),
    [("", {}, 10), ("+++", {}, 10), ("--+--+", {}, 30), ("", {"kl_coef": 0.1}, 10), ("", {"entropy_coef": 0.1}, None)],
)
def test_a_run_that_is_often_idle_by_chance_waits_longer(history, algorithm, stops_after):
    idle = IdleSteps(make_config("model", algorithm=algorithm))
    for sign in history + "-" * 50:
        idle.observe({"grad_norm": float(sign == "+" or bool(algorithm)), "zero_advantage_frac": sign == "-"}, [])
        if idle.is_stuck:
            break
    assert (idle.count if idle.is_stuck else None) == stops_after


@pytest.mark.parametrize(("rewards", "is_stuck"), [((0.0, 0.0), True), ((0.0, 0.5), False)])
def test_with_a_critic_steps_are_idle_if_all_their_rewards_are_equal(rewards, is_stuck):
    """The critic's errors still give them advantages and a gradient."""
    idle = IdleSteps(make_config("model", algorithm={"preset": "ppo"}))
    groups = [Group(str(n), [Trajectory(np.ones(2), np.array([False, True]), reward=r)]) for n, r in enumerate(rewards)]
    for _ in range(10):
        idle.observe({"grad_norm": 1.0, "zero_advantage_frac": 0.0}, groups)
    assert idle.is_stuck == is_stuck
