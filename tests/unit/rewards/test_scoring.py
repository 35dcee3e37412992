import asyncio
import json
import textwrap
import time

import numpy as np
import pytest
from support.models import SHARED

from megatron_rl.config import DataConfig, RewardConfig
from megatron_rl.data import load_tasks
from megatron_rl.records import Task, Trajectory
from megatron_rl.rewards.builtin import exact_reward, format_reward, math_reward
from megatron_rl.rewards.scoring import Rewards
from model_bridges.errors import UserError

GSM8K = SHARED / "data" / "gsm8k"
USER = [{"role": "user", "content": "Q"}]
TASK = Task("a.jsonl line 7", USER, "4", {"question": "Q", "answer": "2 + 2\n#### 4", "Level": 3})


def trajectories(*responses):
    return [Trajectory(np.array([5, 6], np.int32), np.array([False, True]), response=text) for text in responses]


def score(rewards, *responses, task=TASK):
    group = trajectories(*responses)
    asyncio.run(rewards.score(task, group))
    return group


@pytest.fixture
def own(tmp_path):
    """Rewards from source text that defines `f`."""

    def own(source, *others):
        (tmp_path / "mine.py").write_text(textwrap.dedent(source))
        return Rewards([RewardConfig(name=f"{tmp_path}/mine.py:f"), *others])

    return own


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        (r"So \boxed{1{,}234}.", "1,234", 1),
        (r"\boxed{\$18.00}", "18", 1),
        ("#### -3", "3", 0),
        ("**Final Answer:** $18$.", "18", 1),
        ("answer:\n18\nHope that helps.", "18", 1),
        ("Answer: 18 dollars", "18", 1),
        ("Answer: 18 million", "18", 0),
        ("Answer: 18 or 19", "18", 0),
        ("Answer: 18 or 19", "19", 0),
        ("\\boxed{17}\nAnswer: 18", "18", 1),
        ("#### 18\n\\boxed{17}", "18", 0),
        ("\\boxed{18}\n#### 2. Check\nIt holds.", "18", 1),
        (r"\boxed{18}</think>I give up.", "18", 0),
        (r"\boxed{17}</think>\boxed{18}", "18", 1),
        (r"\boxed{18", "18", 0),
        ("It is 18.", "18", 0),
        (r"\boxed{1,2}", "12", 0),
        (r"\boxed{10000000000000000001}", "10000000000000000000", 0),
        (r"\boxed{\frac{1}{2}}", "0.5", 1),
        (r"\boxed{\frac{1}{3}}", "0.5", 0),
        (r"Answer: \(2\sqrt{2}\)", r"Hence $\boxed{\sqrt{8}}$.", 1),
        (r"\boxed{\{2, 1\}}", r"\{1,2\}", 1),
        (r"\boxed{18 \text{ dollars}}", "18", 1),
    ],
)
def test_math(response, answer, expected):
    assert asyncio.run(math_reward(response, answer)) == expected


@pytest.mark.skipif(not GSM8K.is_dir(), reason="GSM8K is not in ../shared/data/gsm8k")
def test_math_on_every_gsm8k_solution():
    tasks = [task for split in ("train", "eval") for task in load_tasks(str(GSM8K), DataConfig(), split)]
    assert len(tasks) == 8792

    async def check():
        for task in tasks:
            solution = task.columns["answer"]
            changed = f"{solution.rpartition('####')[0]}#### {int(task.answer.replace(',', '')) + 1}"
            assert [await math_reward(text, task.answer) for text in (solution, changed)] == [1, 0], task.origin

    asyncio.run(check())


def test_math_survives_hostile_responses():
    hostile = [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{9^9^9^9}", r"\boxed{" + "(" * 400 + "1" + ")" * 400 + "}"]
    hostile += [r"\boxed{" * 100_000, "#### x\n" * 50_000, "Answer: " + "9" * 1_000_000, "#" * 1_000_000]
    start = time.monotonic()
    group = score(Rewards([RewardConfig(name="math")]), *hostile, r"\boxed{\frac{8}{2}}")
    assert [trajectory.reward for trajectory in group] == [0] * len(hostile) + [1]
    assert time.monotonic() - start < 60


def test_format_and_exact():
    responses = [r"\boxed{x}", "#### 3", "Answer: no", "3", r"\boxed{}", "Answer:", "#### 3</think>", "#### Plan\nAdd."]
    assert [asyncio.run(format_reward(text)) for text in responses] == [1, 1, 1, 0, 0, 0, 0, 0]
    assert [asyncio.run(exact_reward(text, "4")) for text in (" 4\n", "4.")] == [1, 0]


def test_weights_parts_and_arguments(own):
    rewards = own(
        """
        def f(response, prompt, answer, level, scale=2, **others):
            assert (prompt, answer, others["question"]) == ("Q", "4", "Q")
            return {"score": level * scale, "long": len(response) > 1, "exact": 9, "note": "text"}
        """,
        RewardConfig(name="exact", weight=0.5),
    )
    right, wrong = score(rewards, "4", "five")
    assert (right.reward, right.reward_parts) == (6.5, {"f": 6, "long": 0, "f/exact": 9, "exact": 1})
    assert (wrong.reward, wrong.reward_parts["long"]) == (6, 1)


def test_an_async_reward_scores_a_group(own):
    rewards = own("import numpy\nasync def f(responses, answer): return numpy.array(responses) == answer")
    assert [trajectory.reward for trajectory in score(rewards, "4", "5")] == [1, 0]


def test_a_verl_reward(own):
    rewards = own("""
        def f(data_source, solution_str, ground_truth, extra_info=None):
            return {"score": extra_info.get("worth", 1) * (solution_str in ground_truth), "acc": data_source == "s"}
    """)
    columns = {"data_source": "s", "reward_model": {"ground_truth": ["a", "b"]}, "extra_info": {"worth": 2}}
    group = score(rewards, "b", '"', task=Task("row", USER, json.dumps(["a", "b"]), columns))
    assert [trajectory.reward_parts for trajectory in group] == [{"f": 2, "acc": 1}, {"f": 0, "acc": 1}]
    assert score(rewards, "4")[0].reward == 1


def test_a_trl_reward(own):
    rewards = own("""
        def f(prompts, completions, completion_ids, answer, **kwargs):
            assert completion_ids == [[6], [6]]
            if isinstance(prompts[0], str):
                return [float(a.endswith("#### " + c)) for c, a in zip(completions, answer)]
            assert prompts[1][-1]["content"] == "Q" and kwargs["kind"] == ["k", "k"]
            return [None if c[0]["content"] == "skip" else 2.0 for c in completions]
    """)
    assert [trajectory.reward for trajectory in score(rewards, "4", "5")] == [1, 0]
    group = score(rewards, "skip", "x", task=Task("row", USER, "4", {"prompt": USER, "kind": "k"}))
    assert [(trajectory.reward, trajectory.reward_parts) for trajectory in group] == [(0, {}), (2, {"f": 2})]


def test_check_names_what_a_row_lacks(own):
    unanswered = Task("a.jsonl line 7", USER, None, {"answer": None})
    Rewards([RewardConfig(name="format")]).check(unanswered)
    with pytest.raises(UserError, match=r"`math` needs `answer`, which a.jsonl line 7 lacks.*data.answer_key"):
        Rewards([RewardConfig(name="math")]).check(unanswered)
    with pytest.raises(UserError, match=r"needs `reply`.*question.*response"):
        own("def f(reply): return 1").check(TASK)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def f(response): return 1 / 0", r"ZeroDivisionError.*mine.py line 1"),
        ("async def f(response): return {}['k']", r"KeyError.*mine.py line 1"),
        ("import os\ndef f(response): os._exit(3)", "exit status 3"),
        ("def f(response): return float('nan')", "returned nan"),
        ("async def f(response): return {'score': float('inf')}", "returned {'score': inf}"),
        ("async def f(response): return '1'", "returned '1'"),
        ("async def f(response): return None", "returned None"),
        ("async def f(response): return {'acc': 1}", "`score`"),
        ("async def f(responses): return [1]", "1 scores.*list of 2"),
        ("async def f(responses): return 1", "returned 1.*list of 2"),
    ],
)
def test_a_bad_reward_names_itself_the_row_and_the_cause(own, source, cause):
    with pytest.raises(UserError, match=rf"a.jsonl line 7, the reward `.*mine.py:f` .*{cause}"):
        score(own(source), "a", "b")


def test_a_plain_reward_may_block_use_signals_and_keep_state(own, tmp_path):
    rewards = own(f"""
        import os, signal, time
        calls = []
        def f(response):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # Raises off the main thread.
            signal.alarm(30)
            while not os.path.exists("{tmp_path}/go"):
                time.sleep(0.01)
            signal.alarm(0)
            calls.append(response)
            return len(calls)
    """)
    groups = [trajectories("a", "b") for _ in range(3)]

    async def run():
        asyncio.get_running_loop().call_later(0.5, (tmp_path / "go").touch)
        await asyncio.gather(*(rewards.score(TASK, group) for group in groups))

    asyncio.run(run())
    assert [trajectory.reward for group in groups for trajectory in group] == [1, 2, 3, 4, 5, 6]


def test_a_cancelled_call_does_not_answer_the_next(own):
    rewards = own("import time\ndef f(response): return time.sleep(float(response)) or float(response)")
    score(rewards, "0")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(rewards.score(TASK, trajectories("30")), 0.2))
    assert score(rewards, "0")[0].reward == 0


def test_a_verl_reward_gets_the_number_of_turns(own):
    rewards = own("def f(solution_str, ground_truth, extra_info): return extra_info['num_turns']")
    assert score(rewards, "4")[0].reward == 2
