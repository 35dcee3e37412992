"""An environment in which the model also plays the user, who knows the task and reveals it only when asked.

Only the assistant is trained. A user that shared its reward would learn to make the task easy. The config's `rewards`
score the assistant's last reply, so this works with any data set of questions and answers.
"""

from megatron_rl.envs import Episode

USER_PROMPT = (
    "You are a person who wants an assistant to solve this problem:\n\n{problem}\n\n"
    "Write briefly. First say what you want to know, but leave out some of the facts. Give a fact when the assistant "
    "asks for it. Never solve the problem yourself."
)
GREETING = "How can I help?"


async def simulated_user(episode: Episode, rounds: int = 3, user_tokens: int = 256) -> None:
    """Let the two talk until the assistant asks no more questions, for at most `rounds` replies each."""
    # Each side reads the other's words as its user's.
    user_view = [
        {"role": "system", "content": USER_PROMPT.format(problem=episode.task.prompt)},
        {"role": "user", "content": GREETING},
    ]
    system_messages = [message for message in episode.task.messages if message["role"] == "system"]

    for round_number in range(rounds):
        reply = await episode.generate(user_view, agent="user", train=False, max_tokens=user_tokens, tools=[])
        user_view.append({"role": "assistant", "content": reply})
        said = episode.final_answer  # The assistant must not see the user's reasoning.
        if round_number == 0:
            episode.restart([*system_messages, {"role": "user", "content": said}])
        else:
            episode.observe(said)

        await episode.generate(agent="assistant")
        if "?" not in episode.final_answer:
            return
        user_view.append({"role": "user", "content": episode.final_answer})
