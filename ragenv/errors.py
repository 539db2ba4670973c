"""The error for mistakes that a user can correct."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A bad setting, file or name. Commands print the message alone and exit with status 2."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or else lists them all."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Known: {', '.join(names) or 'none'}."
