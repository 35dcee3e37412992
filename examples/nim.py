"""The environment of configs/quickstart_self_play.yaml, in which the model learns Nim by playing against itself.

Two players take turns to remove 1, 2 or 3 stones from a pile, and whoever takes the last stone wins. The winning
strategy is to leave a multiple of 4. The tiny model reads only digits, so a prompt is just the size of the pile.
"""

import random

from megatron_rl.envs import Episode

MOVES = ("1", "2", "3")
PILES = (5, 6, 7, 9)
"""From each of these, a first player that makes no mistake always wins."""


async def nim(episode: Episode) -> dict[str, float] | None:
    """Play one game. In training the model is both players, and in an evaluation the second moves at random."""
    # A group's episodes share their row, so they start from the same pile and their rewards can be compared.
    chance = random.Random(episode.task.columns["seed"])
    pile = chance.choice(PILES)
    player = "first"
    opponent = "second"
    while True:
        if episode.is_eval and player == "second":
            pile -= chance.randint(1, min(3, pile))
        else:
            pile -= await choose_move(episode, player, pile)
        if pile <= 0:
            break
        player, opponent = opponent, player

    if episode.is_eval:
        has_won = player == "first"
        return {"score": 1 if has_won else -1, "acc": has_won}
    episode.add_reward(1, agent=player)
    episode.add_reward(-1, agent=opponent)
    return None


async def choose_move(episode: Episode, player: str, pile: int) -> int:
    """Return how many stones the model takes. Its reply ends at the first move that it names, or else counts as 1."""
    reply = await episode.generate([{"role": "user", "content": str(pile)}], agent=player, stop=MOVES)
    return int(reply[-1]) if reply.endswith(MOVES) else 1
