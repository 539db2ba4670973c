"""The record of an episode: the ids that the sampler saw and produced, and what came of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import chain

from ragenv.chat.choices import Choice
from ragenv.chat.message import Ids, Prompt
from ragenv.images import Image


class Stop(StrEnum):
    """Why a reply ended."""

    END_TOKEN = "end_token"
    STOP_STRING = "stop_string"
    COMPLETE = "complete"  # A restricted reply had no choice left to make.
    LENGTH = "length"


class Ending(StrEnum):
    """Why an episode ended."""

    TERMINATED = "terminated"  # The environment reached a final state, won or lost.
    TRUNCATED = "truncated"  # The environment's own step limit.
    ACTION_LIMIT = "action_limit"
    TURN_LIMIT = "turn_limit"
    CONTEXT_LIMIT = "context_limit"
    REPLY_LIMIT = "reply_limit"  # The user's own agent gave up on a reply that was cut off.
    ERROR = "error"  # The environment or a server failed. The episode is counted, but never scored.


@dataclass(frozen=True, slots=True)
class Reply:
    ids: Ids
    logprobs: tuple[float, ...]
    """For each id, under the distribution that it was really drawn from."""
    stop: Stop
    allowed: tuple[Ids, ...] | None = None
    """For each id of a restricted reply, the ids that it was chosen among."""
    version: int = 0
    """How many times the policy had been updated when it sampled this reply."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """What came of playing a reply's actions in the environment."""

    proposed: tuple[str, ...]
    executed: tuple[str, ...]
    valid: int
    """How many of the proposed actions were recognised."""
    effective: int
    """How many of the executed actions changed the state."""
    reward: float
    penalty: float
    """For the reply's format or length, and in the last turn for an unfinished episode. The model is
    never shown it."""
    results: tuple[str, ...] = ()
    """In an environment with tools, what each executed action gave."""


@dataclass(frozen=True, slots=True)
class Summary:
    """What the model wrote about the earlier turns, before they left its context.

    It is trained as the first part of the turn that follows it.
    """

    prompt: Prompt
    reply: Reply
    text: str
    """What the later prompts show of the reply."""
    advantages: tuple[float, ...] = ()


@dataclass(frozen=True, slots=True)
class Turn:
    observation: str
    """Its text, with a name such as `[image 1f3a9c0b7d2e4a65]` in the place of each of `images`."""
    prompt: Prompt
    reply: Reply
    text: str
    """The decoded reply, starting with any tag that the prompt opened for it."""
    outcome: Outcome
    call_starts: tuple[int, ...] = ()
    """For each tool call that was made, the index in `reply.ids` at which it starts."""
    picture: str = ""
    advantages: tuple[float, ...] = ()
    """For each id of the reply, in the training episodes that a run saves."""
    choices: tuple[Choice, ...] = ()
    """The tokens of a free reply that choose its actions, in a run whose entropy bonus needs them."""
    follows_cut: bool = False
    """Whether the history was cut to make room for this turn."""
    summary: Summary | None = None
    """The summary that was written for that cut. This turn's prompt then starts a new row."""
    images: tuple[Image, ...] = ()
    """The images that the model was shown for the first time before this reply."""


@dataclass(frozen=True, slots=True)
class Episode:
    tag: str
    group: int
    member: int
    env_seed: int
    task_id: str | None
    instructions: str
    turns: tuple[Turn, ...]
    final_observation: str
    ending: Ending
    success: bool
    error: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    """What the environment reported under `info["metrics"]`."""
    final_picture: str = ""
    reference_answer: str = ""
    """A right answer, if the environment has one. The model was not shown it."""
    seat: int | None = None
    """Which player the model was, in a game of several."""
    final_images: tuple[Image, ...] = ()
    """The images that came after the last reply."""

    @property
    def score(self) -> float:
        """The sum of all rewards and penalties."""
        return math.fsum(turn.outcome.reward + turn.outcome.penalty for turn in self.turns)

    @property
    def trainable(self) -> bool:
        return bool(self.turns) and self.ending is not Ending.ERROR

    @property
    def sampled(self) -> list[Summary | Turn]:
        """All that the model wrote, in order: the turns, and any summary before its turn."""
        return [each for turn in self.turns for each in (turn.summary, turn) if each]

    @property
    def first_call(self) -> int | None:
        """How many tokens were sampled before the first tool call; None if there was none."""
        sampled = 0
        for turn in self.turns:
            if turn.call_starts:
                return sampled + turn.call_starts[0]
            sampled += len(turn.reply.ids)
        return None

    def prompt_ids(self, turn: int) -> Ids:
        """All the ids that the sampler saw in that turn."""
        first = last = turn % len(self.turns)
        while self.turns[first].prompt.continues:
            first -= 1
        earlier = (each.prompt.ids + each.reply.ids for each in self.turns[first:last])
        return (*chain.from_iterable(earlier), *self.turns[turn].prompt.ids)


def with_added(turn: Turn, *, reward: float = 0.0, penalty: float = 0.0) -> Turn:
    """`turn`, with more reward or more penalty."""
    outcome = turn.outcome
    outcome = replace(outcome, reward=outcome.reward + reward, penalty=outcome.penalty + penalty)
    return replace(turn, outcome=outcome)


def stored_prompt(whole: Prompt, previous: Prompt) -> Prompt:
    """After the ids (1, 2), the prompt (1, 2, 3) is stored as (3,), and (1, 4, 3) whole.

    `previous` is the whole prompt of the turn before, followed by its reply.
    """
    length, count = len(previous.ids), len(previous.images)
    if not length or whole.ids[:length] != previous.ids or whole.images[:count] != previous.images:
        return whole
    new_ids = whole.ids[length:]
    new_images = tuple([each.moved(-length) for each in whole.images[count:]])
    return Prompt(new_ids, True, min(whole.observed, len(new_ids)), new_images)
