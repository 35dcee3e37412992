"""PPO's values, advantages and both gradients against a plain implementation on transformers, and its command."""

import asyncio
import dataclasses
import functools
import gc
import random
import shutil
import time
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from matrix.twins import weights_of
from support import formulas, models, ranks, runs, trainers
from support.ranks import ROOT, cli, read_lines

import megatron_rl
from megatron_rl.checkpoint.reader import saved_steps
from megatron_rl.cli.verification import comparison
from megatron_rl.records import Group, TrainedTurn, Trajectory
from megatron_rl.training.offload import HostWeights
from megatron_rl.training.update import Update
from megatron_rl.weight_sync.check import bare_name
from model_bridges.runtime import distributed

PPO = ROOT / "configs" / "quickstart_ppo.yaml"
GAMMA, LAMBDA, TARGET_LAMBDA, CLIP = 0.97, 0.8, 0.9, 0.1


@functools.cache
def episodes():
    """Each is a list of sequences, and each of those a list of (tokens read, tokens sampled, turn number, reward)."""
    generator = np.random.default_rng(0)

    def turn(number, read, sampled, reward=0.0):
        read = generator.integers(120, size=read).tolist() if isinstance(read, int) else read
        return read, generator.integers(120, size=sampled).tolist(), number, reward

    prompt = generator.integers(120, size=35).tolist()
    first = turn(0, prompt, 6, 0.5)
    return [
        [[turn(0, prompt, 9, 0.3), turn(1, 12, 70), turn(2, 1, 1, 1.0)]],
        # Turn 1 is in a context of its own. Turns 2 and 3 both continue turn 0.
        [[turn(1, 9, 4, -0.2)], [first, turn(2, 5, 3, 0.1)], [turn(3, first[0] + first[1] + [7, 7], 5, -1.0)]],
        [[turn(0, 1, 1, 0.4)]],
    ]


def ids_and_mask(sequence):
    ids = [token for read, sampled, _, _ in sequence for token in read + sampled]
    mask = [bit for read, sampled, _, _ in sequence for bit in [False] * len(read) + [True] * len(sampled)]
    return ids, mask


def groups():
    """The first two episodes have one prompt, and the third is alone. As after sampling, one rank has each group."""
    by_episode = []
    for episode in episodes():
        by_episode.append([])
        for index, sequence in enumerate(episode):
            ids, mask = ids_and_mask(sequence)
            turns = tuple(TrainedTurn(number, len(sampled), reward) for _, sampled, number, reward in sequence)
            fields = {"reward": sum(turn.reward for turn in turns), "episode_step": index, "trained_turns": turns}
            by_episode[-1].append(Trajectory(np.array(ids, np.int32), np.array(mask), **fields))
    by_group = [by_episode[0] + by_episode[1], by_episode[2]]
    own = {index: each for index, each in enumerate(by_group) if index % distributed.size() == distributed.rank()}
    shared = trainers.metadata.all_gather_metadata(own)
    return [Group(str(index), shared[index]) for index in range(2)]


def drift(count):
    """Stands for what earlier updates have added to the values, so that some are clipped."""
    return 0.3 * np.sin(np.arange(count) + count)


@functools.cache
def plain(policy_folder, critic_folder):
    policy = formulas.load(policy_folder)
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(critic_folder, dtype=torch.float32)
    values, logprobs, advantages, returns = [], [], [], []
    for episode in episodes():
        timeline = []  # The turn, the sequence, the token's index among its sampled ones, and its reward.
        for sequence in episode:
            ids, mask = map(torch.tensor, ids_and_mask(sequence))
            hidden = critic.model(input_ids=ids[None], use_cache=False).last_hidden_state[0]
            values.append(critic.score(hidden)[:-1, 0][mask[1:]])
            every = policy(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
            logprobs.append(every.gather(1, ids[1:, None])[mask[1:], 0])
            advantages.append(np.zeros(len(values[-1])))
            returns.append(np.zeros(len(values[-1])))
            tokens = [(n, r * (i == len(sampled) - 1)) for _, sampled, n, r in sequence for i in range(len(sampled))]
            timeline += [(number, len(values) - 1, i, reward) for i, (number, reward) in enumerate(tokens)]
        timeline.sort()
        rewards = [reward for *_, reward in timeline]
        in_time = [values[sequence][i].item() for _, sequence, i, _ in timeline]
        for_policy, for_critic = (formulas.gae(rewards, in_time, GAMMA, lam) for lam in (LAMBDA, TARGET_LAMBDA))
        for t, (_, sequence, i, _) in enumerate(timeline):
            advantages[sequence][i], returns[sequence][i] = for_policy[t], for_critic[t] + in_time[t]

    old = torch.cat([each.detach() + torch.tensor(drift(len(each))).float() for each in values])
    values, logprobs = torch.cat(values), torch.cat(logprobs)
    advantages, returns = (torch.tensor(np.concatenate(each)).float() for each in (advantages, returns))
    advantages = (advantages - advantages.mean()) / advantages.std()
    (-advantages * (logprobs - logprobs.detach()).exp()).mean().backward()
    errors = (values - returns) ** 2, (old + (values - old).clamp(-CLIP, CLIP) - returns) ** 2
    value_loss = 0.5 * torch.maximum(*errors).mean()
    value_loss.backward()
    arrays = {"values": values.detach().numpy(), "advantage": advantages.numpy(), "returns": returns.numpy()}
    metrics = {
        "critic_loss": value_loss.item(),
        "critic_clipped_frac": (errors[1] > errors[0] + 1e-6).float().mean().item(),
        "explained_variance": (1 - (returns - old).var() / returns.var()).item(),
    }
    gradients = [
        {bare_name(name): p.grad for name, p in model.named_parameters() if p.grad is not None}
        for model in (policy, critic)
    ]
    return arrays, metrics, gradients


@pytest.fixture(scope="module")
def files(model_folder, tmp_path_factory):
    """A critic that transformers has made, from another model than the policy."""
    folder = tmp_path_factory.mktemp("ppo")
    shutil.copytree(model_folder("untied"), folder / "critic")
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "critic", num_labels=1)
    model.score.weight.data.normal_(std=0.1)
    model.save_pretrained(folder / "critic")
    return folder


def one_step(config, policy_folder, critic_folder, layout):
    distributed.join()
    expected = plain(policy_folder, critic_folder) if distributed.rank() == 0 else (None, None, [None, None])
    gradient_errors = []

    def compare_gradients(update, _lr):
        """Takes the place of the optimizer's step, for the policy and then for the critic."""
        update.reduce()
        update._gradient_norms = {}
        found = comparison.gradient_errors(update._trainer, expected[2][len(gradient_errors)])
        errors = comparison.Errors(np.zeros(0), found)
        gradient_errors.append(errors.relative([errors.worst_tensor()]))

    async def step():
        settings = f"algorithm.preset=ppo algorithm.discount={GAMMA} algorithm.gae_lambda={LAMBDA} critic.clip={CLIP}"
        settings += f" critic.target_lambda={TARGET_LAMBDA} critic.path={critic_folder} critic.warmup_steps=0"
        async with megatron_rl.open_run(config, *settings.split(), *layout.split()) as run:
            next(run.remaining_steps())
            its_groups = groups()
            samples = run.advantages(its_groups, values=await run.values(its_groups))
            (mini_batch,) = await run.prepare(samples)
            await run.forward_backward(mini_batch, is_last=True)
            await run.step()
            await run.update_critic([dataclasses.replace(s, values=s.values + drift(len(s.values))) for s in samples])
            metrics = run.metrics()
            await run.finish_step()
        names = "values", "advantage", "returns"
        return {name: np.concatenate([getattr(sample, name) for sample in samples]) for name in names}, metrics

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Update, "step", compare_gradients)
        return expected[:2], asyncio.run(step()), gradient_errors


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (1, ""),
        (2, "optimizer.offload=true train.max_tokens_per_microbatch=64"),
        (2, "parallel.cp=2"),
        (4, "parallel.tp=2 parallel.pp=2 train.max_tokens_per_microbatch=64"),
    ],
)
def test_values_advantages_and_gradients_equal_transformers(on_ranks, model_folder, files, tmp_path, size, layout):
    config = runs.replay_config(tmp_path, model_folder("text"))
    expected, found, gradient_errors = on_ranks(size, one_step, config, model_folder("text"), files / "critic", layout)
    for name, array in expected[0].items():
        np.testing.assert_allclose(found[0][name], array, atol=1e-4, err_msg=name)
    assert 0.1 < expected[1]["critic_clipped_frac"] < 0.9
    assert {name: found[1][name] for name in expected[1]} == pytest.approx(expected[1], abs=1e-4)
    assert len(gradient_errors) == 2
    assert max(gradient_errors) < 1e-3


SMALL = "rollout.prompts_per_step=8", "data.eval=null", "critic.warmup_steps=2", "algorithm.entropy_coef=0"


def both_models(run):
    newest = saved_steps(run / "checkpoints")[-1]
    return models.master_weights(newest), models.master_weights(newest / "critic")


@pytest.mark.parametrize("lora", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_a_killed_run_resumes_to_the_same_policy_and_critic(tmp_path, lora):
    command = "train", PPO, *SMALL, "train.steps=8", "checkpoint.every=1", "critic.epochs=2", f"model.lora_rank={lora}"
    whole, run = tmp_path / "whole", tmp_path / "run"
    assert "learning rate is 0" not in cli(*command, f"output_dir={whole}", "checkpoint.keep=0").succeeded().output
    start = models.master_weights(whole / "initial_model")
    torch.testing.assert_close(models.master_weights(whole / "checkpoints/step_2"), start, rtol=0, atol=0)
    assert [line["grad_norm"] > 0 for line in runs.metrics(whole)] == [False] * 2 + [True] * 6
    assert all(line["critic_grad_norm"] > 0 for line in runs.metrics(whole))

    (log := tmp_path / "log").touch()
    (process,) = ranks.start((*command, f"output_dir={run}"), log)
    while process.is_alive() and not (run / "checkpoints/step_3").exists():
        time.sleep(0.002)
    process.kill()
    process.join()
    assert not (run / "checkpoints/step_8").exists(), log.read_text()
    cli(*command, f"output_dir={run}", "algorithm.preset=grpo").refused("critic", "output_dir")
    cli(*command, f"output_dir={tmp_path / 'other'}", "algorithm.advantage=grpo").refused("algorithm.preset=ppo")

    # The newest critic is damaged, so the run goes back a step.
    file = next(saved_steps(run / "checkpoints")[-1].glob("critic/*.distcp"))
    file.write_bytes(random.Random(0).randbytes(file.stat().st_size))
    assert "set aside" in cli(*command, f"output_dir={run}").succeeded().output
    torch.testing.assert_close(both_models(run), both_models(whole), rtol=0, atol=0)


def memory_of_a_critic_with_lora(config, settings):
    """Return the bytes of the policy's and of the critic's own parameters, and how many outlive an offload."""

    def storages(trainer, *, frozen_only=False):
        parameters = [shard.parameter for shard in trainer.model.shards]
        return {each.untyped_storage() for each in parameters if not (frozen_only and each.requires_grad)}

    async def measure():
        async with megatron_rl.open_run(config, *settings) as run:
            of_policy = storages(run.trainer)
            of_critic = storages(run.critic.trainer) - of_policy
            sizes = [sum(storage.nbytes() for storage in own) for own in (of_policy, of_critic)]
            del of_policy, of_critic
            frozen = [weakref.ref(storage) for storage in storages(run.critic.trainer, frozen_only=True)]
            run.trainer.weights.offload()
            gc.collect()
            still_allocated = sum(reference() is not None for reference in frozen)
            run.trainer.weights.reload()
        return *sizes, still_allocated

    def upload_copies(weights):
        """On a CPU, an upload would otherwise give the parameters the memory of their host copies."""
        for parameter, copy in weights.copies.items():
            parameter.data = copy.clone()

    with mock.patch.object(HostWeights, "upload", upload_copies):
        return asyncio.run(measure())


def test_with_lora_the_critic_takes_no_memory_for_frozen_weights(on_ranks, tmp_path):
    settings = *SMALL, "model.lora_rank=1", "train.offload_weights=true", f"output_dir={tmp_path}"
    policy_bytes, critic_bytes, still_allocated = on_ranks(1, memory_of_a_critic_with_lora, PPO, settings)
    assert 0 < critic_bytes < 0.05 * policy_bytes
    assert still_allocated == 0


@pytest.mark.parametrize(
    ("model", "size", "layout"),
    [
        ("tied", 2, "parallel.pp=2"),
        pytest.param("moe_text", 4, "parallel.tp=2 parallel.ep=2 parallel.pp=2", marks=pytest.mark.slow),
    ],
)
def test_a_critic_on_the_policys_base_trains_as_one_with_its_own_copy(model_folder, tmp_path, model, size, layout):
    config = runs.replay_config(tmp_path, model_folder(model))
    command = "train", config, "algorithm.preset=ppo", "critic.warmup_steps=0", "model.lora_rank=2", *layout.split()
    own_copy = f"output_dir={tmp_path / 'own'}", f"critic.path={model_folder(model)}"
    cli(*command, *own_copy, "train.steps=2", ranks=size).succeeded()
    for steps in (1, 2):
        cli(*command, f"train.steps={steps}", ranks=size).succeeded()
    assert all(line["critic_grad_norm"] > 0 for line in runs.metrics(tmp_path / "run"))
    shared, own = (saved_steps(tmp_path / name / "checkpoints")[-1] for name in ("run", "own"))
    for part in ("", "critic"):
        torch.testing.assert_close(weights_of(shared / part), weights_of(own / part), rtol=0, atol=0)
    # Without the key, this critic would go on with the policy's frozen weights in place of its own.
    cli(*command, own_copy[0], "train.steps=3", ranks=size).refused("critic.path", str(model_folder(model)))


def test_a_recording_of_several_turns_replays_to_the_same_models(tmp_path):
    (tmp_path / "game.py").write_text(
        "async def play(episode):\n"
        "    episode.add_reward(len(await episode.generate()) / 10)\n"
        "    await episode.generate([{'role': 'user', 'content': '7'}])\n"
        "    episode.observe('3', role='tool')\n"
        "    await episode.generate()\n"
    )
    command = "train", PPO, *SMALL, "train.steps=3", "algorithm.gae_lambda=0.5", "rollout.max_new_tokens=24"
    sampled, replayed = tmp_path / "sampled", tmp_path / "replayed"
    cli(*command, f"output_dir={sampled}", f"env.name={tmp_path}/game.py:play", "env.max_turn_tokens=3").succeeded()
    helper, main = (line["trained_turns"] for line in read_lines(sampled / "rollouts/step_1.jsonl")[:2])
    assert [[turn["number"] for turn in turns] for turns in (helper, main)] == [[1], [0, 2]]
    assert main[0]["reward"] > 0
    replay = "rollout.engine=replay", f"rollout.replay_path={sampled / 'rollouts'}"
    cli(*command, f"output_dir={replayed}", *replay).succeeded()
    torch.testing.assert_close(both_models(replayed), both_models(sampled))


@pytest.mark.slow
def test_a_critic_with_experts_resumes_under_another_layout(model_folder, tmp_path):
    config = runs.replay_config(tmp_path, model_folder("text"))
    command = "train", config, "algorithm.preset=ppo", f"critic.path={model_folder('moe_text')}", "critic.lr=1e-3"
    command += ("critic.warmup_steps=0",)
    cli(*command, f"output_dir={tmp_path / 'whole'}").succeeded()
    cli(*command, "train.steps=1", "parallel.ep=2", ranks=2).succeeded()
    cli(*command, "parallel.pp=2", ranks=2).succeeded()
    torch.testing.assert_close(both_models(tmp_path / "run"), both_models(tmp_path / "whole"), rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_quickstart_learns_from_one_response_per_prompt(tmp_path, seed):
    cli("train", PPO, f"output_dir={tmp_path}", f"seed={seed}").succeeded()
    first, *_, last = read_lines(tmp_path / "eval.jsonl")
    assert first["accuracy"] < 0.2
    assert last["accuracy"] > 0.9


@pytest.mark.slow
def test_the_critic_foresees_a_late_reward(tmp_path):
    """The only reward comes after the third reply. It depends on the first reply, and on what a tool then said."""
    (tmp_path / "game.py").write_text(
        "async def play(episode):\n"
        "    first = await episode.generate()\n"
        "    digit = episode.task.columns['table'][0]\n"
        "    for result in (digit, '+'):\n"
        "        episode.observe(result, role='tool')\n"
        "        await episode.generate()\n"
        "    return (first[:1].isdigit() + (digit < '5')) / 2\n"
    )
    task = f"env.name={tmp_path}/game.py:play", "env.max_turn_tokens=2", "data.train=builtin:lookup", "rewards=[]"
    sizes = "rollout.max_new_tokens=24", "rollout.prompts_per_step=64", "train.steps=100", "data.eval=null"
    cli("train", PPO, f"output_dir={tmp_path / 'run'}", *task, *sizes).succeeded()
    explained = [line["explained_variance"] for line in runs.metrics(tmp_path / "run")]
    assert explained[0] < 0.1
    assert np.mean(explained[-10:]) > 0.5
