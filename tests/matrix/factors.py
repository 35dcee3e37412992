"""The features that the matrix combines, and the combinations that it leaves out.

Each factor maps its values to their settings, with the plainest value first. `{name}` stands for a file that
`inputs.py` writes. To add a feature, add a factor or a value here.
"""

import functools
import itertools
import os

from matrix import pairwise

SEED = int(os.environ.get("MATRIX_SEED", 0))
VIDEO_TOKENS = 12


def switch(settings, off=""):
    return {"off": off, "on": settings}


TRAINER = {
    "model": dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3", "qwen3_moe", "qwen3_next"), "model.path={model}"),
    "weights": {
        "full": "optimizer.lr=2e-3",
        "lora": "optimizer.lr=1e-2 model.lora_rank=4",
        "lora_targets": "optimizer.lr=2e-2 model.lora_rank=4 model.lora_targets=[v_proj,o_proj,down_proj]",
        "adapter": "optimizer.lr=2e-2 model.adapter={adapter}",
    },
    "media": {"text": "", "images": "", "video": f"data.max_video_tokens={VIDEO_TOKENS}"},
    "train_vision": switch("model.train_vision=true"),
    # With draft tokens, `auto` trains the MTP layer in some steps. Their choice depends on timing.
    "mtp": {"auto": "", "off": "train.mtp_weight=0", "on": "train.mtp_weight=0.3"},
    "dtype": {"float32": "model.dtype=float32", "bfloat16": "model.dtype=bfloat16"},
    "tp": switch("parallel.tp=2"),
    "pp": {"off": "", "on": "parallel.pp=2", "interleaved": "parallel.pp=2 parallel.interleave=2"},
    "cp": switch("parallel.cp=2"),
    "ep": switch("parallel.ep=2"),
    "dp": switch(""),
    "packing": {"unshared": "train.share_prefixes=false", "shared": "", "small": "train.max_tokens_per_microbatch=48"},
    # `auto` nests its checkpoints, since the test then tells it that no memory is left.
    "recompute": {"off": "train.recompute=false", "on": "train.recompute=true", "nested": "train.recompute=auto"},
    "offload_optimizer": switch("optimizer.offload=true", "optimizer.offload=false"),
    "offload_reference": switch("train.offload_reference=true", "train.offload_reference=false"),
    # The first steps of `from_one_rank` have no parallelism.
    "resume": {"off": "", "on": "", "from_one_rank": ""},
}
HINTED = "algorithm.teacher_coef=0.3 teacher.path=self teacher.prompt=support.hints:before_the_image"
RL = TRAINER | {
    "engine": {
        "transformers": "rollout.engine=transformers",
        "vllm": "rollout.engine=vllm",
        "remote": "rollout.engine=remote",
        "replay": "rollout.engine=replay",
    },
    "algorithm": {
        "grpo": "algorithm.preset=grpo",
        "gspo": "algorithm.preset=gspo algorithm.clip_low=0.2 algorithm.clip_high=0.2",
        "ppo": "algorithm.preset=ppo critic.warmup_steps=0 critic.lr=1e-3",
        "ppo_critic_path": "algorithm.preset=ppo critic.warmup_steps=1 critic.lr=1e-3 critic.path={other_model}",
    },
    "env": {
        "single_turn": "rollout.max_new_tokens=5",
        "agents": "env.name=matrix.inputs:game env.max_turn_tokens=3 rollout.max_new_tokens=32",
        "compaction": "env.name=tool_use env.tools=[matrix.inputs:look] env.max_turns=4 env.max_turn_tokens=3 "
        "env.options.compaction=summarize env.options.compact_at=1 env.options.summary_prompt='?' "
        "rollout.stop=[</tool_call>] rollout.max_new_tokens=128",
    },
    "schedule": {
        "on_policy": "train.stream_groups=false",
        "sleep": "rollout.sleep=true",
        "async": "rollout.max_staleness=1",
        "async_sleep": "rollout.max_staleness=1 rollout.sleep=true",
        "streamed": "train.stream_groups=true",
    },
    "kl": {"off": "", "start": "algorithm.kl_coef=0.2", "path": "algorithm.kl_coef=0.2 reference.path={other_model}"},
    "teacher": {
        "off": "",
        "self": HINTED,
        "self_frozen": f"{HINTED} teacher.frozen=true",
        "top_k": "algorithm.teacher_coef=0.3 algorithm.teacher_top_k=4 teacher.path={other_model} teacher.offload=true",
    },
    "masks": switch("rollout.top_p=0.9 rollout.top_k=24 rollout.temperature=0.8"),
    "centering": switch("algorithm.correction=score_centering"),
    "updates": switch("train.updates_per_step=2"),
    "one_copy": switch("train.offload_weights=true", "train.offload_weights=false"),
    "drafts": switch("rollout.speculative_tokens=2"),
    "routes": switch("train.replay_routes=true", "train.replay_routes=false"),
}
SUPERVISED = TRAINER | {
    "command": {
        "sft": "",
        "dpo": "",
        "dpo_reference_path": "reference.path={other_model}",
        "reward-model": "",
    },
    # One file may serve all commands, so these must change nothing.
    "rl_keys": switch(
        f"{HINTED} algorithm.preset=ppo algorithm.kl_coef=0.2 algorithm.correction=score_centering "
        "rollout.temperature=0.5 rollout.top_p=0.5 rollout.max_staleness=1 rollout.speculative_tokens=2 "
        "train.offload_weights=true train.updates_per_step=2"
    ),
}
ALL = RL | SUPERVISED

PARALLELISM = ("tp", "pp", "cp", "ep", "dp")
MEMORY = ("packing", "recompute", "offload_optimizer", "offload_reference", "one_copy")
"""Like the parallelism, these factors must not change a result."""
DENSE = ("qwen3_5", "qwen3")
WITHOUT_ENCODER = ("qwen3", "qwen3_moe", "qwen3_next")
WITHOUT_MTP = ("qwen3", "qwen3_moe")
ASYNCHRONOUS = ("async", "async_sleep")


def rules(**values):
    """Return a rule for each combination of the values. A string is one value."""
    choices = [[each] if isinstance(each, str) else each for each in values.values()]
    return [dict(zip(values, combination, strict=True)) for combination in itertools.product(*choices)]


def refused(word, **values):
    """Return rules that the product enforces, each with what its message must name."""
    return [(rule, word) for rule in rules(**values)]


REFUSED_BY_TRAINER = [
    *refused("vision encoder", model=WITHOUT_ENCODER, media=("images", "video")),
    *refused("model.train_vision", media="text", train_vision="on"),
    *refused("model.train_vision", model=WITHOUT_ENCODER, train_vision="on"),
    *refused("train.mtp_weight", model=WITHOUT_MTP, mtp="on"),
    *refused("parallel.ep", model=DENSE, ep="on"),
]
REFUSED_IN_RL = [
    *REFUSED_BY_TRAINER,
    *refused("rollout.speculative_tokens", model=WITHOUT_MTP, drafts="on"),
    *refused("rollout.speculative_tokens", engine="transformers", drafts="on"),
    *refused("train.replay_routes", engine="transformers", routes="on"),
    *refused("train.replay_routes", model=DENSE, routes="on"),
    *refused("train.offload_weights", engine=("remote", "replay"), one_copy="on"),
    *refused("train.stream_groups", schedule="streamed", one_copy="on"),
    *refused("train.stream_groups", schedule="streamed", updates="on"),
    *refused("train.stream_groups", schedule="streamed", engine="replay"),
    *refused("train.stream_groups", schedule="streamed", algorithm=("ppo", "ppo_critic_path")),
    *refused("score_centering", algorithm="gspo", centering="on"),
    *refused("teacher.frozen", teacher="self_frozen", kl="path"),
]
REFUSED_WITHOUT_RL = [
    *REFUSED_BY_TRAINER,
    *refused("model.path", command="reward-model", model="qwen3_5_moe"),
]

# No pair is lost to these rules, since each has more than two values.
FOUR_RANKS_AT_MOST = [
    rule
    for three in itertools.combinations(("tp", "pp", "cp", "dp"), 3)
    for rule in rules(**{factor: list(TRAINER[factor])[1:] for factor in three})
]
# A replay has no engine. It is still tried with these keys, since each case replays its recording with them.
WITHOUT_AN_ENGINE = [
    *rules(engine="replay", schedule=("sleep", *ASYNCHRONOUS)),
    *rules(engine="replay", drafts="on"),
    *rules(engine="replay", routes="on"),
]
# A key that has no effect in a case must not use up its pairs there.
WITHOUT_A_REFERENCE = [
    *rules(offload_reference="on", kl="off", teacher=("off", "self", "top_k")),
    *rules(offload_reference="on", command=("sft", "reward-model")),
]

RL_RULES = [
    *(rule for rule, _ in REFUSED_IN_RL),
    *FOUR_RANKS_AT_MOST,
    *WITHOUT_AN_ENGINE,
    *WITHOUT_A_REFERENCE,
]
SUPERVISED_RULES = [*(rule for rule, _ in REFUSED_WITHOUT_RL), *FOUR_RANKS_AT_MOST, *WITHOUT_A_REFERENCE]


def plainest(factor):
    return next(iter(ALL[factor]))


def ranks_of(case):
    tp, pp, cp, ep, dp = (1 if case[factor] == "off" else 2 for factor in PARALLELISM)
    return pp * max(tp * cp * dp, ep)


def replicas_of(case):
    return ranks_of(case) // 2 ** sum(case[factor] != "off" for factor in ("tp", "pp", "cp"))


def runs_vllm(case):
    return case.get("engine") in ("vllm", "remote")


def _cost(case):
    """Roughly the seconds of one core. vLLM's kernels run in Triton's interpreter."""
    return 50 if runs_vllm(case) else 20


def _cover(factors, its_rules):
    """Every second case resumes. bfloat16 allows only a coarser check, so its cases count only for its own pairs."""
    space = pairwise.Space(factors, its_rules)
    pairs = pairwise.all_pairs(factors)
    cases = []
    for dtype in factors["dtype"]:
        if dtype == "float32":
            wanted = [pair for pair in pairs if ("dtype", "bfloat16") not in pair]
        else:
            wanted = [pair for pair in pairs if ("dtype", "bfloat16") in pair]
        starts = rules(dtype=dtype, resume="off"), rules(dtype=dtype, resume=("on", "from_one_rank"))
        cases += space.cover(wanted, seed=SEED, starts=starts, cost=_cost)
    return cases


@functools.cache
def rl_cases():
    return _cover(RL, RL_RULES)


@functools.cache
def supervised_cases():
    return _cover(SUPERVISED, SUPERVISED_RULES)


def name_of(case):
    """Return a test's id, which names the values that are not plain."""
    special = {factor: value for factor, value in case.items() if value != plainest(factor)}
    return ",".join(factor if value == "on" else f"{factor}:{value}" for factor, value in special.items())
