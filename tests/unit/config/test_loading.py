from pathlib import Path

import pytest

from megatron_rl.config.loading import load_config
from model_bridges.errors import UserError

MINIMAL = "model: {path: m}\noutput_dir: out\ndata: {train: t.jsonl}\n"


@pytest.fixture
def load(tmp_path):
    def load(text=MINIMAL, *overrides, encoding="utf-8"):
        (tmp_path / "c.yaml").write_text(text, encoding=encoding)
        return load_config(tmp_path / "c.yaml", overrides)

    return load


def test_every_key_of_the_interface_is_accepted(load):
    config = load("""
        model: {path: Qwen/Qwen3.5-9B, dtype: bfloat16, lora_rank: 0}
        data: {train: train.jsonl, eval: test.jsonl}
        env: {name: single_turn}
        rewards: [math]
        rollout: {engine: auto, prompts_per_step: 32, group_size: 8, max_new_tokens: 4096, temperature: 1.0,
                  max_staleness: 0, replay_path: null}
        algorithm: {preset: grpo, kl_coef: 0.0, aggregation: token-mean}
        optimizer: {lr: 1e-6, eps: 1e-8, weight_decay: 0.0, clip_grad: 1.0, warmup_steps: 0, schedule: constant}
        parallel: {tp: 1, pp: 1, cp: 1, ep: 1, sequence: auto}
        train: {steps: 100, updates_per_step: 1, max_tokens_per_microbatch: 16384, share_prefixes: true}
        checkpoint: {every: 50, keep: 3}
        output_dir: runs/gsm8k
        seed: 0
    """)
    defaults = load()
    for section in ("rollout", "algorithm", "optimizer", "parallel", "checkpoint", "rewards", "env", "seed"):
        assert getattr(config, section) == getattr(defaults, section)


def test_overrides_win_and_text_stays_text(load):
    config = load(
        MINIMAL, "optimizer.lr=3e-5", "data.system_prompt=End with Answer: 4", "output_dir=007", "rewards=exact"
    )
    assert config.optimizer.lr == 3e-5
    assert config.data.system_prompt == "End with Answer: 4"
    assert config.output_dir.name == "007"
    assert [reward.name for reward in config.rewards] == ["exact"]


def test_a_key_that_is_set_wins_over_the_preset(load):
    algorithm = load(MINIMAL, "algorithm.preset=dapo", "algorithm.dual_clip=5").algorithm
    assert (algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip) == (0.2, 0.28, 5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_editors_load(load, encoding):
    assert load(MINIMAL.replace("\n", "\r\n"), encoding=encoding) == load()


def test_shorthand_and_yamls_ambiguous_numbers_are_read_as_intended(load):
    config = load(
        "model: {path: 2024}\noutput_dir: ~/x\ndata.train: t\noptimizer.lr: 1e-5\nrewards: exact\nseed: 0100\n"
        "train: {steps: 1e3}\ncheckpoint: {every: off}\nenv: {tools: zoom, options: {a.b: 1e5}}"
    )
    assert (config.optimizer.lr, config.seed, config.train.steps, config.checkpoint.every) == (1e-5, 100, 1000, 0)
    assert (config.model.path, config.output_dir, config.data.train) == ("2024", Path.home() / "x", "t")
    assert (config.rewards[0].name, config.env.tools, config.env.options) == ("exact", ["zoom"], {"a.b": "1e5"})
    assert load(MINIMAL, "train.steps=010").train.steps == 10


# Each alias doubles the one before, so these 41 lines expand to 2**41 values.
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (MINIMAL, "rollout.groupsize=4", "rollout.groupsize: .* rollout.group_size$"),
        (MINIMAL, "train.lr=1", "train.lr: .* optimizer.lr$"),
        (MINIMAL, "critic.optim.lr=1", "critic.optim: .* critic\\."),
        (MINIMAL, "parallel.tp=0", "parallel.tp: .*greater than 0"),
        (MINIMAL, "optimizer.lr=.nan", "optimizer.lr: .*finite"),
        (MINIMAL, "parallel.sequence=maybe", "parallel.sequence: .*, or 'auto'"),
        (MINIMAL, "rollout.engine=replay", "rollout.engine.*rollout.replay_path"),
        (MINIMAL, "data.mix.code={train: c, weight: 0}", "data.mix: code.weight: .*greater than 0"),
        (MINIMAL, "data.mix.code.wieght=2", "data.mix.code.wieght: .* data.mix.weight$"),
        (MINIMAL, "data.mix.code.train=c", "data.mix .* data.train"),
        (MINIMAL, "env.name=tool_use", "tool_use.*env.tools"),
        (MINIMAL, "sandbox.url=http://localhost:8080", "sandbox.kind=sandbox_fusion"),
        (MINIMAL, "rollout.max_staleness=-1", "rollout.max_staleness: .*equal to 0"),
        (MINIMAL, "algorithm.discount=0.9", "step_advantage=per_step"),
        (MINIMAL, "steps", "section.key=value"),
        (MINIMAL, "output_dir.x=1", "output_dir.x: .*`output_dir`"),
        ("output_dir: o\n", "seed=0", "model.path: .*required"),
        (MINIMAL + "output_dir: again\n", "seed=0", "c.yaml line 4 .*`output_dir`"),
        ("model: [\n", "seed=0", "c.yaml line 2 .*YAML"),
        ("a: " + "[" * 5000, "seed=0", "c.yaml .*16 levels"),
        ("#" * (1 << 20) + "\n", "seed=0", "c.yaml .*1 MiB"),
        (LAUGHS, "seed=0", "c.yaml .*100,000 values"),
        (LAUGHS + "? *a40\n: 1", "seed=0", "c.yaml line .* as a key"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(400)),
            "seed=0",
            "c.yaml .*16 levels",
        ),
        (MINIMAL + "".join(f"k{n}: 1\n" for n in range(1000)), "seed=0", "k11: unknown key.*\n  and 988 more$"),
        (MINIMAL + "train: {steps: true}", "seed=0", "train.steps: .*number"),
        (MINIMAL, "optimizer.lr=yes", "optimizer.lr: .*number"),
        (MINIMAL + "data.train: u.jsonl", "seed=0", "c.yaml .*`data.train`"),
        ("a: !!python/object/apply:os.getcwd []", "seed=0", "c.yaml line 1 .*YAML"),
    ],
    ids=lambda value: value[:24],
)
def test_mistakes_are_named(load, text, override, message):
    with pytest.raises(UserError, match=message):
        load(text, override)
