"""The episodes that every side plays. vLLM's interpreter imports this, so it needs no package."""

import asyncio
from collections.abc import Awaitable, Callable
from random import Random
from typing import NamedTuple

GROUPS, GROUP_SIZE, TURNS = 4, 8, 3
SYSTEM_TOKENS, TASK_TOKENS, REPLY_TOKENS, OBSERVATION_TOKENS = 120, 80, 16, 32

EPISODES = GROUPS * GROUP_SIZE
FIRST_PROMPT_TOKENS = SYSTEM_TOKENS + TASK_TOKENS
EPISODE_TOKENS = FIRST_PROMPT_TOKENS + TURNS * REPLY_TOKENS + (TURNS - 1) * OBSERVATION_TOKENS

Completion = tuple[list[int], list[float]]
"""A reply's tokens, and their log-probs."""
Sample = Callable[[list[int]], Awaitable[Completion]]
"""Replies to a prompt with `REPLY_TOKENS` tokens, drawn at temperature 1."""
Turn = tuple[list[int], list[int], list[float]]
"""A prompt, the reply to it, and the reply's log-probs."""


class Player(NamedTuple):
    """An engine, and the process that it runs in."""

    pid: int
    play: Callable[[int], list[Turn]]
    """Has it `play` the repeat of that number."""


async def play(sample: Sample, repeat: int) -> list[Turn]:
    """Play all episodes at once. Each goes on as soon as it has its own reply.

    Repeat 0 only warms up, so it plays two turns of one group.
    """
    episodes, turns_each = (EPISODES, TURNS) if repeat else (GROUP_SIZE, 2)
    turns: list[Turn] = []

    def text(count: int, *seed: int) -> list[int]:
        # Random ids leave the model unsure, so a group's replies part at once.
        return Random(str((repeat, *seed))).choices(range(100, 400), k=count)

    async def episode(group: int, member: int) -> None:
        # A new first token leaves nothing to reuse from an earlier repeat.
        prompt = [100 + repeat, *text(SYSTEM_TOKENS - 1), *text(TASK_TOKENS, group)]
        for turn in range(turns_each):
            reply, logprobs = await sample(prompt)
            if not len(reply) == len(logprobs) == REPLY_TOKENS:
                raise RuntimeError(
                    f"A reply has {len(reply)} tokens and {len(logprobs)} log-probs."
                )
            turns.append((prompt, reply, logprobs))
            prompt = prompt + reply + text(OBSERVATION_TOKENS, group, member, turn)

    await asyncio.gather(*(episode(*divmod(number, GROUP_SIZE)) for number in range(episodes)))
    return turns
