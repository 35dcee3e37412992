"""Conversion of an episode's turns into trajectories.

A trajectory is built from the token ids that the model read and sampled. Nothing is tokenized again.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from megatron_rl.candidates import Candidates
from megatron_rl.chat.renderer import Renderer
from megatron_rl.chat.turns import Turn
from megatron_rl.envs.sft_rows import to_sft_row
from megatron_rl.records import EngineSpan, Message, TrainedTurn, Trajectory


def to_trajectories(
    turns: Sequence[Turn], renderer: Renderer, prompt: str, *, each_turn: bool, with_sft_rows: bool = False
) -> list[Trajectory]:
    """Return for each agent one trajectory per branch of the episode or, with `each_turn`, one per turn.

    A turn that several trajectories contain carries a loss only in the first of its own agent's. Packing later computes
    their shared prefix once. The trajectories of untrained replies come first, so that the last ends with the episode's
    last trained reply.
    """
    messages_of = {turn: _turn_messages(turn, renderer) for turn in turns}
    continued = _continued_turns(turns)
    last_turns = [turn for turn in turns if turn not in continued or (each_turn and turn.speaker.train)]
    last_turns.sort(key=lambda turn: turn.speaker.train)

    trajectories: list[Trajectory] = []
    already_taken: set[Turn] = set()
    for last in last_turns:
        context = last.path()
        own = [turn for turn in context if turn.speaker == last.speaker and turn not in already_taken]
        already_taken.update(own)
        conversation = _conversation(context, messages_of)
        trajectories.append(_build_trajectory(context, own, conversation, prompt, episode_step=len(trajectories)))
        if with_sft_rows and last.speaker.train:
            trajectories[-1].sft_row = to_sft_row(context, own, renderer)
    return trajectories


def placeholder_trajectory(prompt_ids: list[int], prompt: str) -> Trajectory:
    """Return the unscored trajectory that represents an episode that ended before the model's first reply."""
    return Trajectory(
        token_ids=np.array(prompt_ids, dtype=np.int32),
        loss_mask=np.zeros(len(prompt_ids), dtype=bool),
        logprobs=np.zeros(len(prompt_ids), dtype=np.float32),
        prompt=prompt,
        turns=0,
        scored=False,
    )


def _turn_messages(turn: Turn, renderer: Renderer) -> list[Message]:
    """Return copies of the messages that a turn added to the conversation, followed by its reply."""
    new_messages = [dict(message) for message in renderer.recorded(turn.messages)]
    return [*new_messages, {"role": "assistant", "content": turn.text}]


def _continued_turns(turns: Sequence[Turn]) -> set[Turn]:
    """Return the turns that are in the context of a later turn of the same speaker."""
    continued = set()
    for turn in turns:
        earlier = turn.parent
        while earlier is not None and earlier.speaker != turn.speaker:
            earlier = earlier.parent
        if earlier is not None:
            continued.add(earlier)
    return continued


def _conversation(context: Sequence[Turn], messages_of: Mapping[Turn, list[Message]]) -> list[Message]:
    """Return a context's messages. As in `sft`'s data, `loss: false` marks untrained and other agents' replies."""
    speaker = context[-1].speaker
    conversation = []
    for turn in context:
        conversation += messages_of[turn]
        if turn.speaker != speaker or not speaker.train:
            conversation[-1] = conversation[-1] | {"loss": False}
    return conversation


def _build_trajectory(
    context: Sequence[Turn], own: Sequence[Turn], conversation: list[Message], prompt: str, *, episode_step: int
) -> Trajectory:
    """Join the turns of one context. The `own` turns count in this trajectory, and carry its loss if it has one."""
    segments = []
    for turn in context:
        segments += [np.array(turn.given, dtype=np.int32), turn.generation.token_ids]
    token_ids = np.concatenate(segments)  # [tokens], like the three arrays below
    loss_mask = np.zeros(len(token_ids), dtype=bool)
    logprobs = np.zeros(len(token_ids), dtype=np.float32)
    # The version of the weights that sampled each token, or -1 if that is unknown.
    versions = np.full(len(token_ids), -1, dtype=np.int32)

    last = context[-1]
    trained = own if last.speaker.train else []
    span_of = dict(zip(context, _reply_spans(context), strict=True))
    for turn in trained:
        reply = slice(span_of[turn].start, span_of[turn].stop)
        loss_mask[reply] = True
        logprobs[reply] = turn.generation.logprobs
        if turn.generation.versions is not None:
            versions[reply] = turn.generation.versions
    candidates = Candidates.join([turn.generation.candidates for turn in trained])

    tool_failures = [failed for turn in own for failed in turn.tool_failures]  # One entry per call.
    num_prompt_tokens = len(context[0].given)
    return Trajectory(
        token_ids=token_ids,
        loss_mask=loss_mask,
        logprobs=logprobs,
        reward=sum(turn.reward for turn in trained),
        truncated=any(turn.generation.truncated for turn in own),
        prompt=prompt,
        response=last.text,
        routes=_merge_routes(context) if trained else None,
        episode_step=episode_step,
        turns=len(own),
        observed_tokens=int((~loss_mask).sum()) - num_prompt_tokens,
        conversation=conversation,
        tool_calls=len(tool_failures),
        tool_errors=sum(tool_failures),
        images=last.images,
        versions=versions,
        candidates=candidates.spread(loss_mask) if candidates else None,
        reply=last.reply,
        engine_spans=tuple(span_of[turn] for turn in trained),
        trained_turns=tuple(TrainedTurn(turn.number, len(turn.generation.token_ids), turn.reward) for turn in trained),
        agent=last.speaker.agent,
        trained=last.speaker.train,
    )


def _reply_spans(context: Sequence[Turn]) -> tuple[EngineSpan, ...]:
    """Return each reply's position in the sequence, and its engine. An episode changes engines when one is lost."""
    spans = []
    stop = 0
    for turn in context:
        start = stop + len(turn.given)
        stop = start + len(turn.generation.token_ids)
        spans.append(EngineSpan(turn.generation.engine, start, stop))
    return tuple(spans)


def _merge_routes(context: Sequence[Turn]) -> NDArray[np.int16] | None:
    """Return the MoE experts of each token for router replay, as [tokens, blocks, top_k], or None if any are missing.

    Each turn reports the experts of its whole context. A token keeps those of the first turn that read it, because
    those are what its successor was sampled with.
    """
    reported = [turn.generation.routes for turn in context if turn.generation.routes is not None]
    if len(reported) < len(context):
        return None
    if len(reported) == 1:
        return reported[0]
    routes = reported[-1].copy()
    for earlier in reversed(reported[:-1]):
        # A turn samples its last token but does not read it, so that row is empty.
        routes[: len(earlier) - 1] = earlier[:-1]
    return routes
