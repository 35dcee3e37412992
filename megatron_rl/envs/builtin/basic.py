"""The basic environment, `single_turn`."""

from megatron_rl.envs.episode import Episode


async def single_turn(episode: Episode) -> None:
    """Sample one reply."""
    await episode.generate()
