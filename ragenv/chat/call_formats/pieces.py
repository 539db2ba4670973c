"""Compares and matches a template's fixed text by whole tags and words, never by parts of them."""

import itertools
import re

TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
"""Such as `</tool_call>`, `<|im_end|>` or `[TOOL_CALLS]`."""

_PIECE = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


def pieces(text: str) -> list[str]:
    """`"</a> b="` -> `["</a>", " ", "b", "="]`."""
    return _PIECE.findall(text)


def common_start(one: str, other: str) -> str:
    """Of `"</a><b>"` and `"</a><c>"` it is `"</a>"`, without the `<` that they also share."""
    return "".join(_shared(pieces(one), pieces(other)))


def common_end(one: str, other: str) -> str:
    return "".join(reversed(_shared(pieces(one)[::-1], pieces(other)[::-1])))


def loosely(text: str) -> str:
    """A regular expression for `text` with any spacing between its pieces."""
    return r"\s*".join(re.escape(piece) for piece in pieces(text) if not piece.isspace())


def _shared(one: list[str], other: list[str]) -> list[str]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [piece for piece, _ in pairs]
