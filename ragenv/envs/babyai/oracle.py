"""Has BabyAI's bot play a copy of the world."""

import copy
from typing import Any

from minigrid.utils.baby_ai_bot import BabyAIBot

_MOST_SUBGOALS = 5000


class _BoundedStack(list[Any]):
    """In some worlds the bot sets itself subgoals for ever, without making a move."""

    added = 0

    def append(self, subgoal: Any) -> None:
        self.added += 1
        if self.added > _MOST_SUBGOALS:
            raise RecursionError
        super().append(subgoal)


def plan(world: Any) -> list[int] | None:
    """The actions with which the bot wins from here, or None if it does not."""
    world = copy.deepcopy(world)
    actions: list[int] = []
    try:
        bot: Any = BabyAIBot(world)  # type: ignore[no-untyped-call]
        bot.stack = _BoundedStack(bot.stack)
        while (action := bot.replan()) != world.actions.done:
            actions.append(int(action))
            _, reward, terminated, truncated, _ = world.step(action)
            if terminated or truncated:
                return actions if reward > 0 else None
    except Exception:  # The bot gives up by failing an assertion.
        return None
    return None
