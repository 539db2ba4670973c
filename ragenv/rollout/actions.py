"""Matches what a player wrote with an environment's listed actions."""

from collections.abc import Sequence
from typing import Any

from ragenv.rollout.pool import Env


def listed_spelling(action: str, listed: Sequence[str] | None) -> str | None:
    """`action` as it is listed, or None if it is not. An environment with no list takes anything.

    Letter case and surrounding spaces do not matter, unless they tell two listed actions apart.
    """
    if listed is None or action in listed:
        return action
    if action.strip() in listed:
        return action.strip()
    wanted = action.strip().casefold()
    return next((name for name in listed if name.strip().casefold() == wanted), None)


def step_as_listed(env: Env, action: str) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
    """`env.step`, given the listed spelling of `action` if there is one."""
    listed = getattr(env.unwrapped, "actions", None)
    return env.step(listed_spelling(action, None if listed is None else tuple(listed)) or action)
