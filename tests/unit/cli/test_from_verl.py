"""`from-verl`: the config means what the job did, and every flag is accounted for."""

import re
from operator import attrgetter

import pytest
from support.ranks import ROOT, write_lines

from megatron_rl.cli.from_verl.command import translate
from megatron_rl.config.loading import load_config
from model_bridges.errors import UserError

REAL_JOB = ROOT.parent / "shared" / "data" / "verl_rllm_flags.txt"
ACTOR = "actor_rollout_ref.actor."
ROLLOUT = "actor_rollout_ref.rollout."
GRPO = ["algorithm.adv_estimator=grpo", "actor_rollout_ref.model.path=m", f"{ROLLOUT}n=8", "data.train_files=t.parquet"]
GRPO += ["data.val_files=v.parquet", "custom_reward_function.path=score.py"]


@pytest.fixture
def check(tmp_path):
    """Compares the loaded config with `expected`. Returns the flags that differ, and those that are dropped."""

    def check(arguments, expected):
        text = translate(arguments)
        (tmp_path / "c.yaml").write_text(text)
        config = load_config(tmp_path / "c.yaml")
        assert {key: attrgetter(key)(config) for key in expected} == expected
        before, _, after = text.partition("\nmodel:")
        assert all(word.lstrip("+").partition("=")[0] in text for word in arguments if "=" in word)
        # Each with a reason on the next line.
        return [set(re.findall(r"^#   ([^\s=]+).*\n#       \S", part, re.MULTILINE)) for part in (before, after)]

    return check


@pytest.mark.skipif(not REAL_JOB.exists(), reason="the shared folder with a real job's flags is absent")
def test_a_real_rllm_job(check):
    rollout = {"prompts_per_step": 32, "group_size": 4, "max_new_tokens": 16384, "temperature": 0.6}
    algorithm = {"clip_low": 0.2, "clip_high": 0.28, "aggregation": "seq-mean-token-mean", "kl_coef": 0}
    algorithm |= {"mask_truncated": True, "step_advantage": "per_step", "discount": 0.2}
    expected = {f"rollout.{k}": v for k, v in rollout.items()} | {f"algorithm.{k}": v for k, v in algorithm.items()}
    expected |= {"train.updates_per_step": 8, "train.epochs": 1, "env.max_turns": 3, "optimizer.weight_decay": 0.01}
    expected |= {"eval.samples": 4, "eval.temperature": 0.6, "eval.top_p": 0.95, "logging.wandb_project": None}
    expected |= {"rollout.vllm": {"disable_cascade_attn": True}, "optimizer.offload": True, "checkpoint.every": 50}
    differing, dropped = check(REAL_JOB.read_text().split(), expected)
    assert {"rllm.kernel_group_reward.enable", "trainer.resume_mode", "env.name", "data.train_files"} <= differing
    assert {f"{ACTOR}kl_loss_coef", "algorithm.kl_ctrl.kl_coef", f"{ROLLOUT}gpu_memory_utilization"} <= dropped
    assert "does not know" not in translate([str(REAL_JOB)])


def test_a_ppo_job(check):
    job = [*GRPO, "algorithm.adv_estimator=gae", f"{ROLLOUT}n=1"]
    expected = {"has_critic": True, "algorithm.gae_lambda": 1, "algorithm.discount": 1, "critic.warmup_steps": 0}
    assert check(job, expected | {"critic.path": None, "critic.lr": 1e-5, "critic.clip": 0.5}) == [set(), set()]

    job += ["critic.model.path=rm", "critic.optim.lr=2e-6", "algorithm.lam=0.9", "trainer.critic_warmup=20"]
    job += ["critic.ppo_mini_batch_size=128", "critic.ppo_micro_batch_size_per_gpu=4", "critic.grad_clip=5"]
    expected = {"critic.path": "rm", "critic.lr": 2e-6, "critic.warmup_steps": 19, "critic.updates_per_step": 8}
    expected |= {"algorithm.gae_lambda": 0.9, "critic.target_lambda": 0.9}
    assert check(job, expected) == [{"critic.grad_clip"}, {"critic.ppo_micro_batch_size_per_gpu"}]
    assert check([*job, *GRPO], {"has_critic": False, "critic.path": None})[0] == set()


def test_verls_defaults_are_written_out(check):
    expected = {"rollout.prompts_per_step": 1024, "train.updates_per_step": 4, "rollout.max_new_tokens": 512}
    expected |= {"data.max_prompt_tokens": 512, "optimizer.weight_decay": 0.01, "train.epochs": 30, "train.steps": None}
    expected |= {"algorithm.kl_coef": 0, "algorithm.dual_clip": 3, "algorithm.aggregation": "token-mean"}
    expected |= {"checkpoint.every": 0, "checkpoint.keep": 0, "eval.every": 0, "eval.temperature": 0}
    expected |= {"logging.wandb_project": "verl_examples", "output_dir.name": "gsm8k", "rollout.top_k": 0}
    assert check(GRPO, expected) == [set(), set()]


@pytest.mark.parametrize("buffer", ["reward_model.overlong_buffer", "+reward.reward_kwargs.overlong_buffer_cfg"])
def test_dapo(check, buffer):
    flags = f"""data.train_batch_size=512 data.gen_batch_size=1536 data.max_response_length=20480 data.truncation='left'
        {ACTOR}ppo_mini_batch_size=32 {ACTOR}clip_ratio_high=0.28 {ACTOR}clip_ratio_c=10.0 {ROLLOUT}top_k=-1
        algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc reward_model.reward_manager=dapo
        algorithm.filter_groups.max_num_gen_batches=10 {buffer}.enable=True {buffer}.len=4096 {buffer}.penalty_factor=1
        {ACTOR}optim.lr_warmup_steps=10 {ACTOR}optim.weight_decay=0.1 {ROLLOUT}val_kwargs.do_sample=True
        {ROLLOUT}val_kwargs.temperature=1.0 {ROLLOUT}val_kwargs.top_p=0.7 {ROLLOUT}n=16""".split()
    # These two settings only fit the recipe to its GPUs.
    recipe = load_config(ROOT / "configs" / "dapo_9b.yaml", ["rollout.tp=1"])
    same = "optimizer rewards train.updates_per_step rollout data.overlong_prompts eval.top_p algorithm.clip_high"
    same += " algorithm.dual_clip algorithm.dynamic_sampling algorithm.overlong_buffer algorithm.overlong_factor"
    expected = {key: attrgetter(key)(recipe) for key in same.split()} | {"algorithm.max_sampling_rounds": 30}
    assert check([*GRPO[:-1], *flags], expected)[0] == {"data.truncation", "custom_reward_function.path"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("@use_kl_loss=True", {"algorithm.kl_coef": 0.001, "algorithm.kl_estimator": "low_var_kl"}),
        (
            "@use_kl_loss=true @kl_loss_coef=4e-2 @kl_loss_type=mse",
            {"algorithm.kl_coef": 0.04, "algorithm.kl_estimator": "k2"},
        ),
        ("algorithm.norm_adv_by_std_in_grpo=False", {"algorithm.advantage": "dr_grpo"}),
        ("algorithm.adv_estimator=rloo", {"algorithm.advantage": "rloo"}),
        ("algorithm.adv_estimator=reinforce_plus_plus_baseline", {"algorithm.advantage": "reinforce_pp_baseline"}),
        (
            "algorithm.adv_estimator=gdpo +algorithm.gdpo_reward_keys=[a,b] +algorithm.gdpo_reward_weights=[2,1] "
            "@policy_loss.loss_mode=dppo_kl @clip_ratio_c=50",
            {"algorithm.loss": "dppo_kl", "algorithm.options": {"parts": {"a": 2, "b": 1}, "max_ratio": 50}},
        ),
        (
            "@policy_loss.loss_mode=sapo +@tau_neg=2",
            {"algorithm.options": {"tau_pos": 1, "tau_neg": 2}, "algorithm.aggregation": "seq-mean-token-mean"},
        ),
        ("@policy_loss.loss_mode=geo_mean @clip_ratio_low=0.4", {"algorithm.loss": "gmpo", "algorithm.clip_low": 0.4}),
        ("algorithm.rollout_correction.bypass_mode=true", {"algorithm.old_policy": "rollout"}),
        ("trainer.experiment_name=mine trainer.logger=[wandb]", {"logging.wandb_name": "mine"}),
        ("@clip_ratio=0.1", {"algorithm.clip_low": 0.2, "algorithm.clip_high": 0.2}),
        ("@clip_ratio=0.1 @clip_ratio_low=null", {"algorithm.clip_low": 0.1, "algorithm.clip_high": 0.2}),
        ("@policy_loss.loss_mode=gspo", {"algorithm.aggregation": "seq-mean-token-mean", "algorithm.dual_clip": None}),
        ("algorithm.rollout_correction.rollout_is=sequence", {"algorithm.correction_level": "sequence"}),
        ("@tis_imp_ratio_cap=3", {"algorithm.correction": "truncate", "algorithm.correction_high": 3}),
        ("@optim.lr_warmup_steps_ratio=0.1 trainer.total_training_steps=200", {"optimizer.warmup_steps": 20}),
        (
            "@optim.warmup_style=cosine @optim.min_lr_ratio=0.5",
            {"optimizer.schedule": "cosine", "optimizer.min_lr": 5e-7},
        ),
        ("actor_rollout_ref.model.lora_rank=32", {"model.lora_rank": 32, "model.lora_alpha": 16}),
        (
            "@megatron.tensor_model_parallel_size=4 @megatron.optimizer_offload=True",
            {"parallel.tp": 4, "optimizer.offload": True},
        ),
        ("@ulysses_sequence_parallel_size=2 @use_dynamic_bsz=True", {"train.max_tokens_per_microbatch": 32768}),
        (f"{ROLLOUT}val_kwargs.temperature=0.6", {"eval.temperature": 0.6}),
        (f"{ROLLOUT}val_kwargs.top_k=20", {"eval.top_k": 20}),
        (f"data.max_response_length=9 {ROLLOUT}response_length=7", {"rollout.max_new_tokens": 7}),
        (
            "model_engine=megatron @optim.override_optimizer_config.optimizer_cpu_offload=True",
            {"optimizer.offload": True},
        ),
        ("@megatron.use_mbridge=True @megatron.override_transformer_config.moe_aux_loss_coeff=0", {"parallel.tp": 1}),
        ("+data.apply_chat_template_kwargs.enable_thinking=False", {"data.enable_thinking": False}),
        ("data.image_key=images", {"model.train_vision": True}),
        ("trainer.logger=[console,tensorboard]", {"logging.tensorboard": True, "logging.wandb_project": None}),
        ("trainer.project_name=007 trainer.default_local_dir=a/${trainer.project_name}", {"output_dir.name": "007"}),
    ],
)
def test_a_setting_keeps_its_meaning(check, flags, expected):
    assert check([*GRPO, *flags.replace("@", ACTOR).split()], expected)[0] == set()


@pytest.mark.parametrize(
    "flag",
    [
        *(f"{ACTOR}ppo_epochs=2", f"{ACTOR}ppo_mini_batch_size=300", f"{ACTOR}optim.lr_warmup_steps_ratio=0.1"),
        *("algorithm.use_kl_in_reward=True", "reward_model.enable=True", f"{ROLLOUT}multi_turn.enable=True"),
        *("+my.own_flag=two\nlines: 1", "trainer.logger=[mlflow]", "--config-name=mine", f"{ROLLOUT}n=1"),
    ],
)
def test_what_cannot_be_the_same_is_never_called_harmless(check, flag):
    assert check([*GRPO, flag], {})[0] == {flag.lstrip("+").partition("=")[0]}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("algorithm.adv_estimator=remax", "adv_estimator=remax .* grpo"),
        (f"{ACTOR}policy_loss.loss_mode=kl_cov", "loss_mode=kl_cov .* vanilla"),
        ("data.train_batch_size=many", "train_batch_size=many: .*number"),
        ("data.train_batch_size=${size}", r"train_batch_size=\$\{size\} .*variable"),
        (f"{ACTOR}ppo_mini_batch_size=0", "ppo_mini_batch_size=0: .* 1"),
        (f"{ROLLOUT}top_p=7", "rollout.top_p: .*equal to 1"),
        (f"{ROLLOUT}engine_kwargs.vllm.a=1 {ROLLOUT}engine_kwargs.vllm.a.b=2", "vllm.a.b=2: .*`a`"),
        ("no_such_file.txt", "no_such_file.txt.*key=value"),
    ],
)
def test_refusals_name_the_flag(flag, message):
    with pytest.raises(UserError, match=message):
        translate([*GRPO, *flag.split()])


def test_several_files_are_mixed_by_their_rows(tmp_path):
    files = [write_lines(tmp_path / f"{n}.jsonl", [{"prompt": "Q"}] * n) for n in (3, 1)]
    (tmp_path / "c.yaml").write_text(translate([*GRPO, f"data.train_files={list(map(str, files))}"]))
    sets = [(entry.train, entry.eval, entry.weight) for entry in load_config(tmp_path / "c.yaml").data.mix.values()]
    assert sets == [(str(files[0]), None, 3), (str(files[1]), None, 1), (None, "v.parquet", 1)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_reads_as_its_flags(tmp_path, encoding):
    script = (
        "set -x # GRPO\r\npython3 -m verl.trainer.main_ppo \\\r\n  " + " \\\r\n  ".join(GRPO) + ' "$@" 2>&1 | tee\r\n'
    )
    (tmp_path / "job.sh").write_bytes(script.encode(encoding))
    assert translate([str(tmp_path / "job.sh")]) == translate(GRPO)


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        (f"{ACTOR}megatron.router_replay.mode=R2", None),
        (f"+{ACTOR}megatron.override_transformer_config.moe_aux_loss_coeff=0.01", None),
        (f"+{ACTOR}megatron.override_transformer_config.fp8=e4m3", None),
        ("actor@actor_rollout_ref.actor=megatron_actor", None),
        ("actor_rollout_ref.model.path=Qwen/Qwen3.5-9B", "model.train_vision"),
    ],
)
def test_what_would_train_otherwise_is_listed_as_a_difference(check, flag, named):
    assert check([*GRPO, flag], {})[0] == {named or flag.lstrip("+").partition("=")[0]}


def test_several_greedy_samples_become_one(check):
    flag = f"{ROLLOUT}val_kwargs.n"
    assert check([*GRPO, f"{flag}=8"], {"eval.samples": 1})[0] == {flag}
