"""Teachers' prompts for the tiny models, whose tokenizers have only digits, `+` and `?`."""

import json
import os
from pathlib import Path


def with_answer(task):
    task.messages[-1]["content"] += f"+{task.answer}"
    return task.messages


def with_everything(task, successes, response, reward, feedback):
    """It notes each call. An episode with a reward gets no hint."""
    call = {"prompt": task.prompt, "successes": successes, "response": response, "reward": reward, "feedback": feedback}
    with Path(os.environ["HINT_CALLS"]).open("a") as file:
        file.write(json.dumps(call) + "\n")
    return None if reward else with_answer(task)


def odd_length(response):
    return {"score": len(response) % 2, "acc": len(response) % 2, "length": f"It has {len(response)}."}


def before_the_image(task):
    return [{"role": "system", "content": task.answer * 3}, *task.messages]


def unchanged(task):
    return task.messages


def without_images(task):
    return [{"role": "user", "content": task.answer}]


def only_text(task):
    return task.answer
