"""`from-verl` as a command."""

from support.ranks import cli, read_lines, write_lines
from unit.cli.test_from_verl import ACTOR, GRPO


def test_a_translated_job_trains_with_its_own_compute_score(tmp_path):
    (tmp_path / "score.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):\n"
        "    return {'score': len(solution_str) + extra_info['bonus'], 'acc': solution_str == ground_truth}\n"
    )
    row = {"data_source": "s", "reward_model": {"ground_truth": "1"}, "extra_info": {"bonus": 10}}
    data = write_lines(tmp_path / "t.jsonl", [row | {"prompt": [{"role": "user", "content": n}]} for n in "1234"])
    flags = f"""actor_rollout_ref.model.path=builtin:tiny data.train_files={data} data.val_files={data}
        custom_reward_function.path={tmp_path}/score.py data.train_batch_size=2 {ACTOR}ppo_mini_batch_size=1
        data.max_response_length=3 trainer.total_epochs=1 trainer.logger=console
        trainer.default_local_dir={tmp_path}/r"""
    (tmp_path / "c.yaml").write_text(cli("from-verl", *GRPO, *flags.split()).succeeded().output)
    cli("train", tmp_path / "c.yaml").succeeded()
    lines = read_lines(tmp_path / "r" / "rollouts" / "step_2.jsonl")
    assert [line["reward"] for line in lines] == [len(line["response"]) + 10 for line in lines]
    assert len(lines) == 16
