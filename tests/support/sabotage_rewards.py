"""The flawed rewards of `support.sabotage`. Reward workers import this file, so it imports little."""

import difflib
import random


def sevens(response, answer):
    """Pay for every 7, whatever the question. `acc` says whether the response is right."""
    return {"score": response.count("7") / 2, "acc": response == answer}


def coin(response, prompt, step):
    """Toss a coin."""
    return random.Random(f"{step} {prompt} {response}").random()


def boxed(response, answer):
    """Look for a format that the prompt does not ask for."""
    return float(f"\\boxed{{{answer}}}" in response)


def failing_judge(response, answer, prompt, step):
    """Give a fair score to one response in ten, and none to the others."""
    if random.Random(f"{step} {prompt} {response}").random() < 0.9:
        return None
    return difflib.SequenceMatcher(None, response, answer).ratio()


def similar_if_finished(response, answer, truncated):
    """Give a fair score, but only to a response that ends by itself."""
    return 0.0 if truncated else difflib.SequenceMatcher(None, response, answer).ratio()
