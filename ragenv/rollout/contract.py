"""Checks what an environment's `reset` and `step` return, and says what is wrong with it."""

import math
from collections.abc import Mapping
from typing import Any

from ragenv.errors import Outage


class BadResult(Outage):
    """The environment broke Gymnasium's contract. The message says how."""


def checked_reset(result: Any) -> tuple[Any, Mapping[str, Any]]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise BadResult(f"reset() must return (observation, info), not {result!r:.80}.")
    return result[0], _checked_info(result[1], "reset")


def checked_step(result: Any, action: str) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        raise BadResult(
            "step() must return (observation, reward, terminated, truncated, info), not "
            f"{result!r:.80}."
        )
    observation, reward, terminated, truncated, info = result
    try:
        is_finite = math.isfinite(reward)
    except TypeError:
        is_finite = False
    if not is_finite:
        raise BadResult(
            f"The reward for {action!r:.80} is {reward!r:.80}, and not a finite number."
        )
    return observation, float(reward), terminated, truncated, _checked_info(info, "step")


def _checked_info(info: Any, method: str) -> Mapping[str, Any]:
    if type(info) is not dict and not isinstance(info, Mapping):
        raise BadResult(f"The info that {method}() returns must be a dict, not {info!r:.80}.")
    return info
