"""Rewards that test runs name by their path."""

import asyncio
import os
import random
import time
import zlib
from pathlib import Path


async def noise(response):
    return random.random()


async def checksum(response):
    """Like `noise`, but the same in every run."""
    return zlib.crc32(response.encode()) / 2**32


async def letters(response):
    """It varies within a group even for a model that writes noise."""
    return response.count("e") / max(1, len(response))


def raises(response):
    raise ZeroDivisionError("no denominator")


async def not_a_number(response):
    return float("nan")


async def constant(response):
    return 0.0


async def fails_in_step_3(response, step, is_eval):
    """As the variable FAULT says."""
    fault = os.environ.get("FAULT")
    if step == 3 and fault and is_eval == (fault == "eval") and os.environ.get("RANK", "1") == "1":
        if fault == "hang":
            Path(os.environ["HUNG"]).touch()
            await asyncio.sleep(600)
        if fault == "block":
            time.sleep(600)
        raise ConnectionError("HTTP 500")
    return {"score": None if response.startswith("1") else len(set(response)), "why": f"step {step}"}


async def some_are_slow(response, answer):
    """The groups whose answer is even finish some seconds after the others."""
    await asyncio.sleep(3 * (int(answer) % 2 == 0))
    return len(set(response))
