"""Rewards that test runs name by their path."""

import random


async def noise(response):
    return random.random()


async def letters(response):
    """It varies within a group even for a model that writes noise."""
    return response.count("e") / max(1, len(response))


def raises(response):
    raise ZeroDivisionError("no denominator")


async def not_a_number(response):
    return float("nan")


async def constant(response):
    return 0.0
