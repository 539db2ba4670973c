"""Checks what an environment's `reset` and `step` return, and says what is wrong with it."""

import math
from collections.abc import Mapping
from typing import Any

from ragenv.chat.message import Message
from ragenv.errors import Outage, UsageError
from ragenv.images import Image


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


def read_observation(observation: object) -> tuple[str, tuple[Image, ...]]:
    """An observation's text and images. Raises `UsageError` if it is neither of the two forms."""
    if isinstance(observation, str):
        return observation, ()
    if isinstance(observation, Mapping) and observation.keys() == {"text", "image"}:
        text, image = observation["text"], observation["image"]
        if isinstance(text, str):
            images = image if isinstance(image, (list, tuple)) else [] if image is None else [image]
            return text, tuple(map(Image.of, images))
        raise UsageError(f"An observation's `text` must be text, and not {type(text).__name__}.")
    found = type(observation).__name__
    if isinstance(observation, Mapping):
        found = f"one with the keys {list(observation)}"
    raise UsageError(
        "An observation must be text, or a dict of only `text` and `image`, and not "
        f"{found}. ragenv/Gym-v0 plays any environment with discrete actions."
    )


def read_message(message: Mapping[str, Any]) -> Message:
    """One of an environment's `messages`. Its content is text, or a list of texts and images."""
    content = message["content"]
    if isinstance(content, str):
        return Message.of(message["role"], content)
    return Message(message["role"], tuple(map(_read_part, content)))


def _read_part(part: object) -> str | Image:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "image": image}:
            return Image.of(image)
    raise UsageError(
        "Each part of a message must be {'type': 'text', 'text': ...} or {'type': 'image', "
        f"'image': ...}}, and not {part!r:.80}."
    )


def _checked_info(info: Any, method: str) -> Mapping[str, Any]:
    if type(info) is not dict and not isinstance(info, Mapping):
        raise BadResult(f"The info that {method}() returns must be a dict, not {info!r:.80}.")
    return info
