"""What the agent is told before a turn."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ragenv.chat.dialects import Demand

CUT_MARK = "[...]"

Message = tuple[str, str]
"""A role and its content."""


@dataclass(frozen=True, slots=True)
class Briefing:
    """What stays the same for a whole episode."""

    instructions: str
    goal: str
    messages: tuple[Message, ...]
    tools: tuple[str, ...] | None
    """Each schema as JSON text. None if the environment is not one with tools."""
    actions_per_turn: int
    context: Mapping[str, Any]
    """The context settings that the tag overrides."""


class Situation(NamedTuple):
    briefing: Briefing
    observation: str
    results: tuple[str, ...]
    """What each tool call since the last reply gave."""
    actions: tuple[str, ...] | None
    """The actions open now, if the environment lists them."""
    actions_left: int
    demand: Demand
