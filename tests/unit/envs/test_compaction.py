"""Contexts that fill up: `Episode.context_tokens`, and the tool loop's summaries and trimming."""

import pytest
from support.agents import TASK, Stage, write_tokenizer, xml_call
from support.gateway import assert_trained_as_sampled

from megatron_rl.algorithms.advantages import Advantages
from megatron_rl.config import AlgorithmConfig
from megatron_rl.envs.builtin.tool_use import SUMMARY_PROMPT
from megatron_rl.records import Group
from model_bridges.errors import UserError

ANSWER = "The answer is 42."


def read(page: int, size: int = 100) -> str:
    """Read a page."""
    return f"[page {page}]" + "z" * size


@pytest.fixture(scope="module", params=["hermes", "4B"])
def folder(request, tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("model"), request.param)


class Reader(Stage):
    """A model that reads pages of these sizes, writes `summary` whenever it is asked, and then answers."""

    def __init__(self, folder, sizes, summary="Notes.", max_turns=40, **options):
        env = {"name": "tool_use", "tools": [f"{__name__}:read"], "max_turns": max_turns, "options": options}
        super().__init__(
            folder, data={"max_prompt_tokens": 1500}, env=env, rewards=["math"], rollout={"max_new_tokens": 1200}
        )
        self.lines = [*(xml_call("read", page=page, size=size) for page, size in enumerate(sizes)), ANSWER]
        self.summary = summary
        self.result = Group("g", self.play(None)).attempts[0]
        self.contexts = [self.tokenizer.decode(step.token_ids) for step in self.result.steps]

    async def _say(self, script, prompt, most, turn):
        is_asked = SUMMARY_PROMPT in self.tokenizer.decode(prompt)
        thought = "Hm.\n</think>\n\n" if self.renderer.opens_reasoning(prompt) else ""
        line = self.summary if is_asked else self.lines.pop(0)
        return await super()._say({turn: thought + line}, prompt, most, turn)


async def measures(episode, note):
    for text in ("Go on.", "<|im_end|>" * 3):
        note(episode.context_tokens)
        await episode.generate()
        note(episode.context_tokens)
        episode.observe(text)
    episode.restart([{"role": "user", "content": "Anew."}])
    note(episode.context_tokens)
    note(episode.max_context_tokens)
    await episode.generate()
    episode.observe("word " * 1_000_000)
    assert episode.context_tokens > episode.max_context_tokens


def test_context_tokens_is_what_the_engine_reads(folder):
    seen = []
    env = {"name": f"{__name__}:measures", "options": {"note": seen.append}}
    stage = Stage(folder, env=env, rewards=[], rollout={"max_new_tokens": 300})
    assert not any(step.truncated for step in stage.play(["a", "bc", "d"]))
    first, second, third = map(len, stage.requests)
    assert seen == [first, first + 2, second, second + 3, third, third + 300]


def test_without_compaction_a_long_episode_is_cut_off(folder):
    played = Reader(folder, [100] * 12)
    assert (played.result.truncated, played.result.reward) == (True, 0)


def test_a_summary_starts_the_next_context_and_is_trained(folder):
    prompt_tokens = Reader(folder, []).result.steps[0].prompt_tokens
    played = Reader(folder, [100] * 12, compaction="summarize", compact_at=prompt_tokens + 600)
    steps = played.result.steps
    assert (played.result.truncated, played.result.reward) == (False, 1)
    assert len(steps) > 2
    assert_trained_as_sampled(played, steps)
    assert all(step.response.endswith("Notes.") for step in steps[:-1])
    for step in steps[1:]:
        task, summary = step.conversation[:2]
        assert task == TASK.messages[0]
        assert summary["content"].endswith("\n\nNotes.")
    assert [sum(f"[page {page}]" in context for context in played.contexts) for page in range(12)] == [1] * 12
    assert sum(step.share for step in steps) == pytest.approx(1)

    failed = Reader(folder, [100] * 12).result.steps
    samples, _ = Advantages(AlgorithmConfig(advantage="dr_grpo"), 1200).samples([Group("g", steps + failed)])
    assert [sample.advantage for sample in samples] == [0.5] * len(steps) + [-0.5]


def test_trimming_keeps_the_task_and_the_latest_exchanges(folder):
    prompt_tokens = Reader(folder, []).result.steps[0].prompt_tokens
    played = Reader(folder, [100] * 12, compaction="trim", compact_at=prompt_tokens + 1000)
    steps = played.result.steps
    assert (played.result.truncated, played.result.reward) == (False, 1)
    assert len(steps) > 1
    assert_trained_as_sampled(played, steps)
    assert max(map(len, played.requests)) < prompt_tokens + 1000
    for number, request in enumerate(map(played.tokenizer.decode, played.requests)):
        pages = [page for page in range(12) if f"[page {page}]" in request]
        assert pages == list(range(number))[-len(pages) :]
        assert TASK.prompt in request
        assert request.count("<function=read>") == len(pages)
    assert all(prompt_tokens < step.prompt_tokens <= prompt_tokens + 500 for step in steps[1:])


@pytest.mark.parametrize("compaction", ["summarize", "trim"])
def test_a_result_that_overflows_the_context_is_still_read(folder, compaction):
    played = Reader(folder, [100, 100, 100, 800], compaction=compaction)
    assert (played.result.truncated, played.result.reward) == (False, 1)
    assert "[page 3]" in played.contexts[1]
    assert "[page 0]" not in played.contexts[1]
    assert ("[page 1]" in played.contexts[1]) == (compaction == "summarize")
    assert ("Notes." in played.contexts[-1]) == (compaction == "summarize")


def test_a_result_that_fits_in_no_context_ends_the_episode(folder):
    played = Reader(folder, [100, 4000], compaction="summarize")
    assert (played.result.truncated, played.result.reward) == (True, 0)


def test_without_a_summary_the_context_is_trimmed(folder):
    played = Reader(folder, [100] * 8, summary=xml_call("read", page=99), compaction="summarize")
    assert played.result.reward == 1
    assert "[page 7]" in played.contexts[-1]
    assert not any("[page 99]" in context for context in played.contexts)


def test_the_last_turn_is_not_spent_on_a_summary(folder):
    played = Reader(folder, [100, 100], max_turns=4, compaction="summarize", compact_at=1)
    assert [step.response[-6:] for step in played.result.steps] == ["Notes.", "is 42."]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"compaction": "forget"}, "`compaction`"),
        ({"compact_at": 100}, "env.options.compaction"),
        ({"compaction": "trim", "compact_at": 0}, "`compact_at`"),
        ({"compaction": "trim", "summary_prompt": "Sum up."}, "env.options.summary_prompt"),
    ],
)
def test_options_that_cannot_work_are_refused(folder, options, words):
    with pytest.raises(UserError, match=words):
        Reader(folder, [], **options)
