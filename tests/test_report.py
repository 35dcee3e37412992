"""`report`: its diagnosis, its limits, and the page itself in Chromium."""

import os
import re
import shutil

import pytest
from PIL import Image
from support import runs
from support.ranks import ROOT, cli, read_lines
from support.reports import evaluation, line, metrics, write_full_run, write_run

from megatron_rl.monitor.report import samples
from megatron_rl.monitor.report.page import write_report
from model_bridges.errors import UserError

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


def problems(folder):
    return re.findall(r'<li class="problem">.*?<strong>(.*?)\.</strong>', write_report(folder).read_text())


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


@pytest.mark.parametrize(
    ("changes", "title"),
    [
        ({"reward_mean": lambda done: 0.3}, "The reward is not rising"),
        ({"reward_mean": lambda done: 0.2 + done if done < 0.6 else 0.25}, "The reward has fallen"),
        ({"truncated_frac": lambda done: 0.8}, "Most responses are cut off"),
        ({"truncated_frac": lambda done: 0.4 * done}, "Responses are growing into the limit"),
        ({"zero_advantage_frac": lambda done: 0.8}, "Most groups teach nothing"),
        ({"tool_error_frac": lambda done: 0.8}, "Most tool calls fail"),
        ({"entropy": lambda done: 0.6 * (1 - done) ** 3}, "Entropy has collapsed"),
        ({"entropy": lambda done: 0.6 + 4 * done**4}, "Entropy is climbing"),
        ({"logprob_gap": lambda done: 0.01 + 0.08 * done**2}, "The engine and the trainer disagree"),
        ({"grad_norm": lambda done: 50 if done == 0.5 else 0.3}, "The gradient norm has spikes"),
        ({"skipped_updates": lambda done: done == 0.5}, "Some gradients were not finite"),
        ({"lr": lambda done: 0}, "The learning rate is 0"),
    ],
)
def test_each_fault_is_diagnosed_alone(tmp_path, changes, title):
    assert problems(write_run(tmp_path, metrics(100, **changes))) == [title]


def test_held_out_scores_are_judged_by_their_interval(tmp_path):
    for last, expected in ((0.48, []), (0.4, ["Held-out accuracy has fallen"])):
        assert problems(write_run(tmp_path, metrics(100), {}, [evaluation(0, 0.5), evaluation(100, last)])) == expected
    losses = [{"step": step, "loss": loss} for step, loss in enumerate([2, 1, 1.3])]
    assert problems(write_run(tmp_path, losses[1:], {}, losses)) == ["The held-out loss is rising"]


def test_the_samples_tell_why_groups_teach_nothing(tmp_path):
    for reward, words in ((0, "every response is wrong"), (1, "every response is right")):
        write_run(tmp_path, metrics(2, zero_advantage_frac=lambda done: 1), {2: [line(reward=reward)] * 2})
        assert words in write_report(tmp_path).read_text()


def test_a_run_that_is_still_writing(tmp_path):
    write_run(tmp_path, metrics(3), {3: [line(response="whole")], 9: [line(response="before the resume")]})
    for name in ("metrics.jsonl", "eval.jsonl", "rollouts/step_3.jsonl"):
        with (tmp_path / name).open("ab") as file:
            file.write('{"step": 4, "response": "é'.encode()[:-1])
    page = write_report(tmp_path).read_text()
    assert all(words in page for words in ("3 steps", "whole", "metrics.jsonl has a damaged or unfinished line"))
    assert "before the resume" not in page


def test_nothing_outside_the_folder_and_no_secret_gets_in(tmp_path):
    run = tmp_path / "run"
    names = ["../../outside.png", str(tmp_path / "outside.png"), "images/link.png", "images/text.png", "images/no.png"]
    lines = [line(images=[{"file": name} for name in names])]
    secrets = {"env": {"options": {"api_key": "hunter2"}}, "sandbox": {"url": "http://me:hunter2@localhost"}}
    write_run(run, metrics(2), {1: lines}, rollout={"max_new_tokens": 4321}, **secrets)
    Image.new("RGB", (8, 8)).save(tmp_path / "outside.png")
    (run / "rollouts/images/link.png").symlink_to(tmp_path / "outside.png")
    (run / "rollouts/images/text.png").write_text("<svg/>")
    write_run(tmp_path / "other", [], {2: [line(response="private")]})
    (run / "rollouts/step_2.jsonl").symlink_to(tmp_path / "other/rollouts/step_2.jsonl")
    page = write_report(run).read_text()
    assert not [words for words in ("<img", "private", "hunter2") if words in page]
    assert page.count("lies outside the run") == 3  # An absolute name is looked for inside it.
    assert all(words in page for words in ("text.png cannot be read", "no.png is not in", "4321"))


def test_a_long_run_gives_a_bounded_page_that_says_what_it_left_out(tmp_path):
    lines = [line(group, n % 2, response="<" * 20_000) for group in range(2) for n in range(20)]
    rows = metrics(20_000, grad_norm=lambda done: 77 if done == 0.5 else 0.3)
    write_run(tmp_path, rows, dict.fromkeys(range(500, 20001, 500), lines))
    page = write_report(tmp_path).read_text()
    assert len(page) < 1.1 * samples.STEPS * samples.STEP_BYTES
    left_out = ["16 of the 40 recorded steps", "8,000 characters are left out", "4 of its 20 responses are left out"]
    assert all(words in page for words in left_out)
    assert 'text-anchor="end">80<' in page  # One step's spike still sets the axis.
    assert re.findall(r'data-step="(\d+)"', write_report(tmp_path, [1000]).read_text()) == ["1000"]
    with pytest.raises(UserError, match="steps 500 to 20000"):
        write_report(tmp_path, [7])


def test_images_count_towards_the_bound(tmp_path):
    write_run(tmp_path, metrics(1), {1: [line(n, images=[{"file": "images/a.png"}] * 9) for n in range(12)]})
    Image.frombytes("RGB", (512, 512), os.urandom(3 << 18)).save(tmp_path / "rollouts/images/a.png")
    page = write_report(tmp_path).read_text()
    assert "data:image/jpeg" in page
    assert "the rest are left out" in page
    assert len(page) < 1.3 * samples.STEP_BYTES


def test_a_folder_without_a_run_is_refused(tmp_path):
    cli("report", tmp_path).refused("no metrics.jsonl")
    cli("report", tmp_path / "nothing").refused("not a folder")
