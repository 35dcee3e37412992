"""`report` on real runs, and its page in a browser."""

import shutil

import numpy as np
import pytest
from PIL import Image
from support import runs
from support.ranks import ROOT, cli, read_lines
from support.reports import line, metrics, write_full_run, write_run

from megatron_rl.monitor.report.page import write_report
from megatron_rl.records import Group, Trajectory
from megatron_rl.rollout.recording import write_rollouts

CURVES = ["Reward", "Evaluation", "Response length", "Truncation", "Entropy", "Log-prob gap", "Time by phase"]


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser


@pytest.fixture
def view(browser):
    """Opens a report, alone and offline. It must ask for nothing, and log no error."""
    complaints, contexts = [], []

    def view(path, **options):
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("request", lambda r: r.url == path.as_uri() or r.url.startswith("data:") or complaints.append(r.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.goto(path.as_uri())
        return page

    yield view
    for context in contexts:
        context.close()
    assert complaints == []


def test_curves_groups_tool_turns_and_images(tmp_path, view):
    page = view(write_report(write_full_run(tmp_path / "run")).rename(tmp_path / "alone.html"))
    assert page.locator("figure:has(.line) h3").all_inner_texts()[:7] == CURVES
    assert "Nothing looks wrong" in page.inner_text("#diagnosis")
    reward = page.locator("figure").first
    reward.locator("svg").hover(position={"x": 1, "y": 50})
    assert reward.locator(".at").inner_text() == "step 1"
    assert reward.locator(".legend b").inner_text() == f"{metrics(120)[0]['reward_mean']:.3g}"

    groups = page.locator(".group:visible")
    assert groups.locator(".title").all_inner_texts() == ["What is 120 times 37?", "How many dots?", "Prove it."]
    page.get_by_text("40", exact=True).and_(page.locator("fieldset span")).click()
    assert groups.first.locator(".scores b").all_inner_texts() == ["1", "1", "0"]
    episode = groups.first.locator("article").first
    assert episode.locator(".role").all_text_contents() == ["assistant", "tool", "assistant"]
    assert "print(40 * 37)" in episode.locator(".call").inner_text()
    assert episode.locator("[data-role=tool] .content").inner_text() == "1480"
    groups.nth(1).locator("summary").click()
    assert page.locator("img:visible").evaluate("image => image.naturalWidth") == 240

    page.select_option("[name=kind]", "truncated")
    assert groups.locator(".title").all_inner_texts() == ["Prove it."]
    page.fill("[name=words]", "i COUNT")
    assert page.is_visible("#no-match")
    page.select_option("[name=kind]", "")
    assert groups.locator(".title").all_inner_texts() == ["How many dots?"]
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_model_text_stays_text(tmp_path, view):
    text = "</script></div><!-- <script>window.ran = 1</script><img src=x onerror='window.ran = 1'> &amp; {{ 6 * 7 }}\n"
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": f"{text}</think><tool_call>{text}"}]
    messages += [{"role": '"><b>', "content": text}, {"role": "assistant", "content": "\n" + text}]
    lines = [line(text, 1, text, text, conversation=messages, reward_parts={text: 1})]
    rows = [row | {f"reward/{text}": 0.5} for row in metrics(3)]
    # Without the page's own policy, so that this tests the escaping.
    page = view(write_report(write_run(tmp_path, rows, {3: lines}, model={"path": text})), bypass_csp=True)
    assert page.locator(".content").all_text_contents() == [message["content"] for message in messages]
    assert page.evaluate("[window.ran, document.scripts.length, document.images.length]") == [None, 1, 0]


def test_a_real_run_with_tool_turns(tmp_path, view):
    settings = "train.steps=2", "rollout.prompts_per_step=8", "eval.max_prompts=4", f"output_dir={tmp_path}"
    cli("train", ROOT / "configs" / "quickstart_tools.yaml", *settings).succeeded()
    cli("report", tmp_path).succeeded()
    page, lines = view(tmp_path / "report.html"), read_lines(tmp_path / "rollouts" / "step_2.jsonl")
    assert page.locator("figure:has(.line) h3").all_inner_texts()[:7] == CURVES
    replies = page.locator("[data-step='2'] [data-role=assistant] .content").all_text_contents()
    assert sorted(replies) == sorted(row["response"] for row in lines)
    assert page.locator("[data-step='2'] [data-role=tool]").count() == sum(row.get("episode_step", 0) for row in lines)
    assert f"{runs.metrics(tmp_path)[-1]['entropy']:.3g}" in page.inner_text(".figures")


def test_an_episode_of_several_sequences_reads_as_one_conversation(tmp_path, view):
    def said(*contents):
        roles = {"S": "system", "Q": "user", "T": "tool", "A": "assistant"}
        return [{"role": roles[content[0]], "content": content} for content in contents]

    shot = {"role": "tool", "content": [{"type": "text", "text": "T1"}, {"type": "image", "file": "images/a.png"}]}
    second = [*said("S", "Q", "A1"), shot, *said("A2")]
    lines = [
        line(reward=0.25, response="A1"),
        line(reward=0.5, episode_step=1, conversation=second, images=[{"file": "images/a.png"}]),
        line(reward=1, episode_step=2, conversation=said("Q again", "A3")),
    ]
    write_run(tmp_path, metrics(1), {1: lines})
    Image.new("RGB", (2000, 1000)).save(tmp_path / "rollouts" / "images" / "a.png")
    page = view(write_report(tmp_path), java_script_enabled=False)
    assert page.locator(".content").all_text_contents() == ["S", "Q", "A1", "T1", "A2", "Q again", "A3"]
    assert page.locator(".role span").all_text_contents() == ["earned 0.25", "earned 0.5", "earned 1"]
    assert page.inner_text(".scores b") == "1.75"
    assert [page.locator(part).count() for part in ("img", "[data-role=tool] img", ".restart")] == [1, 1, 1]


def test_what_an_agent_printed_follows_its_conversation(tmp_path, view):
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    trajectory = Trajectory(np.ones(2, np.int32), np.arange(2) > 0, response="out", conversation=messages)
    write_rollouts(write_run(tmp_path, metrics(1)) / "rollouts" / "step_1.jsonl", 1, [Group("g", [trajectory])])
    page = view(write_report(tmp_path), java_script_enabled=False)
    assert page.locator(".content").all_text_contents() == ["Q", "A", "out"]


def test_a_folder_without_a_run_is_refused(tmp_path):
    cli("report", tmp_path).refused("no metrics.jsonl")
    cli("report", tmp_path / "nothing").refused("not a folder")


def test_a_live_page_reloads_until_the_reader_opens_something(tmp_path, view):
    page = view(write_report(write_run(tmp_path, metrics(3), {1: [line()]}), is_live=True))
    page.clock.install()
    page.reload()
    write_report(write_run(tmp_path, metrics(4)), is_live=True)
    with page.expect_navigation():
        page.clock.fast_forward("00:11")
    assert "4 steps" in page.inner_text("header")
    page.locator(".group summary").click()
    write_report(write_run(tmp_path, metrics(5)), is_live=True)
    page.clock.fast_forward("00:11")
    assert "paused" in page.inner_text("#live")
