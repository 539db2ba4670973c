"""What a text environment is."""

from collections.abc import Sequence

import gymnasium

from ragenv.spaces import TextSpace


class TextEnv(gymnasium.Env[str, str]):
    """An environment whose observations and actions are text.

    `reset(seed=s)` must give the same task in every process, and should name it by content in
    `info["task_id"]`. `step` takes one bare action and never raises on a bad one. Its `info` may
    hold `success`, `valid` (the action was understood) and `effective` (it changed something).
    """

    instructions: str = ""
    """The goal and the rules, for the prompt."""

    actions: Sequence[str] | None = None
    """The actions open to the agent now, or None if they are free text."""

    def __init__(self) -> None:
        self.observation_space = TextSpace()
        self.action_space = TextSpace()

    def solve(self) -> list[str] | None:
        """Actions that win from the current state, or None if none are known."""
        return None
