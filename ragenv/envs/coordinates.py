"""Describes a grid by the coordinates of what is on it."""

from collections.abc import Mapping, Sequence

LEGEND = "Positions are (row, column), counted from 0 at the top left."


def as_coordinates(rows: Sequence[str], kinds: Mapping[str, str]) -> str:
    """`kinds` gives each line's title, and the symbols whose cells it lists."""
    lines = [f"Size: {len(rows)} rows, {len(rows[0])} columns"]
    for title, symbols in kinds.items():
        cells = [
            f"({row}, {column})"
            for row, line in enumerate(rows)
            for column, symbol in enumerate(line)
            if symbol in symbols
        ]
        lines.append(f"{title}: {', '.join(cells) or 'none'}")
    return "\n".join(lines)
