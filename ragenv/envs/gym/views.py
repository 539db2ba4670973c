"""Turns any observation or rendering into plain text, or into a picture."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from ragenv.errors import UsageError
from ragenv.images import Pixels

_SMALLEST_PICTURE = 28
"""An array of bytes with a shorter side is more likely a board of codes, such as MiniGrid's."""

_ESCAPE = re.compile(r"\x1b\[([\d;?]*)([A-Za-z])")
_COLOURS = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white")
_EFFECTS = {1: "bold", 2: "faint", 3: "italic", 4: "underlined", 5: "blinking", 7: "inverted"}
_ENDS = {
    22: ("bold", "faint"), 23: ("italic",), 24: ("underlined",), 25: ("blinking",),
    27: ("inverted",), 39: ("text",), 49: ("background",),
}  # fmt: skip


def describe(observation: Any, label: str = "Observation") -> str:
    """A line for each entry of a dict, and the rows of a matrix on lines of their own."""
    if isinstance(observation, Mapping):
        prefix = "" if label == "Observation" else f"{label}."
        return "\n".join(describe(item, f"{prefix}{key}") for key, item in observation.items())
    if isinstance(observation, str) and label == "Observation":
        return without_colours(observation)
    if isinstance(observation, tuple | list) and not all(map(np.isscalar, observation)):
        return "\n".join(describe(item, f"{label}[{n}]") for n, item in enumerate(observation))
    if isinstance(observation, np.ndarray) and observation.ndim > 2:
        return describe(list(observation), label)
    if isinstance(observation, np.ndarray) and observation.ndim == 2:
        return "\n".join([f"{label}:", *(" ".join(map(_word, row)) for row in observation)])
    if isinstance(observation, np.ndarray):
        observation = observation.tolist()
    values = observation if isinstance(observation, tuple | list) else [observation]
    return f"{label}: {', '.join(map(_word, values))}"


def _word(value: object) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if abs(float(value)) >= 1000 else f"{value:.4g}"
    if isinstance(value, bool | int | np.bool_ | np.integer):
        return str(int(value))
    if value is None or isinstance(value, str):
        return str(value)
    raise UsageError(
        f"An observation holds a {type(value).__name__}, which has no plain description. Turn it "
        "into numbers or text with gymnasium.wrappers.TransformObservation."
    )


def count_values(observation: Any) -> int:
    if isinstance(observation, Mapping):
        observation = list(observation.values())
    if isinstance(observation, tuple | list):
        return sum(map(count_values, observation))
    return int(np.size(observation))


def fingerprint(observation: Any) -> str:
    """A text that is the same for equal observations, in every process."""
    if isinstance(observation, Mapping):
        observation = sorted(observation.items(), key=lambda entry: str(entry[0]))
    if isinstance(observation, tuple | list):
        return f"({','.join(map(fingerprint, observation))})"
    if isinstance(observation, np.ndarray) and not observation.dtype.hasobject:
        return hashlib.blake2b(observation.tobytes(), digest_size=16).hexdigest()
    is_numpy = isinstance(observation, np.generic | np.ndarray)
    return ascii(observation.tolist() if is_numpy else observation)


def without_colours(rendering: str) -> str:
    """The rendering without its ANSI codes, and then a line for each style that says what had it.

    A colour is often all that marks the player, so it cannot just be dropped.
    """
    plain, style = "", dict[str, str]()
    places: dict[str, list[tuple[int, str]]] = {}
    pieces = _ESCAPE.split(rendering.replace("\r\n", "\n"))
    for text, codes, command in zip(
        pieces[::3], [*pieces[1::3], ""], [*pieces[2::3], ""], strict=True
    ):
        for run in re.finditer(".+", text) if style else ():
            name = ", ".join(sorted(style.values()))
            places.setdefault(name, []).append((len(plain) + run.start(), run[0]))
        plain += text
        if command == "m":
            _apply(iter([int(code or 0) for code in codes.replace("?", "").split(";")]), style)
    start = len(plain) - len(plain.lstrip("\n"))
    lines = [plain[start:].rstrip()]
    for name, runs in places.items():
        found = [f'"{run}" at {_place(plain, start, offset)}' for offset, run in runs]
        lines.append(f"{name.capitalize()}: {'; '.join(found)}")
    return "\n".join(lines)


def _place(text: str, start: int, offset: int) -> str:
    line = text.count("\n", start, offset) + 1
    column = offset - text.rfind("\n", 0, offset)
    return f"line {line}, column {column}"


def _apply(codes: Iterator[int], style: dict[str, str]) -> None:
    """Change `style` as a terminal would. It holds words for the text, the background and effects."""
    for code in codes:
        tens, ones = divmod(code, 10)
        part = "text" if tens in (3, 9) else "background"
        if code == 0:
            style.clear()
        elif code in _EFFECTS:
            style[_EFFECTS[code]] = _EFFECTS[code]
        elif code in _ENDS:
            for key in _ENDS[code]:
                style.pop(key, None)
        elif code in (38, 48):  # A colour by its number, or by red, green and blue.
            count = {5: 1, 2: 3}.get(next(codes, 0), 0)
            colour = "/".join(str(next(codes, 0)) for _ in range(count))
            style[part] = f"{part} colour {colour}".rstrip()
        elif tens in (3, 4, 9, 10) and ones < len(_COLOURS):
            style[part] = f"{'bright ' if tens > 4 else ''}{_COLOURS[ones]} {part}"


def is_picture(space: object, smallest: int = _SMALLEST_PICTURE) -> bool:
    """Whether it is a space of grey or RGB pixels, with the channels last or first."""
    if not (isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255):
        return False
    shape = _channels_last(space.high).shape
    return len(shape) == 3 and shape[2] in (1, 3) and min(shape[:2]) >= smallest


def as_rgb(pixels: Any) -> Pixels:
    channels = _channels_last(np.asarray(pixels, dtype=np.uint8))
    return np.array(np.broadcast_to(channels, (*channels.shape[:2], 3)))


def _channels_last(pixels: Any) -> Any:
    if pixels.ndim == 2:
        return pixels[..., None]
    is_first = pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] not in (1, 3)
    return pixels.transpose(1, 2, 0) if is_first else pixels
