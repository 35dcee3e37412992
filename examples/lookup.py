"""The environment of configs/quickstart_tools.yaml.

The answer is in a table that the model cannot see, under the prompt's last digit. The tiny model has no tokens for
`<tool_call>`, so its syntax for a call is a reply that starts with `?` and the key, such as `?7`.
"""

from megatron_rl.envs import Episode


async def lookup(episode: Episode) -> dict[str, float]:
    task = episode.task
    call = await episode.generate()
    if not (call.startswith("?") and call[1:2].isdigit()):
        return {"score": 0, "acc": 0, "called": 0}
    # A model with random weights needs to be told when it gets warmer.
    episode.add_reward(0.3 + 0.5 * (call[1] == task.prompt[-1]) + 0.2 * (len(call) == 2))
    episode.observe(task.columns["table"][int(call[1])], role="tool")
    reply = await episode.generate()
    return {
        "score": 0.8 * (reply[:1] == task.answer) + 0.2 * (len(reply) == 1),
        "acc": reply == task.answer,
        "called": 1,
    }
