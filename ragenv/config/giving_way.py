"""Lets a preset's or a profile's choice give way where the user's own setting rules it out."""

import contextlib
from collections.abc import Callable
from typing import Any

from ragenv.config.loader import Layer, flatten, merge, nest

Conflict = tuple[Callable[[dict[str, Any]], object], dict[str, Any]]
"""A test of the dotted settings, and the changes that remove the conflict which it finds."""


def _restricts_too_much(settings: dict[str, Any]) -> bool:
    needs_room = settings["context.think"] is True or settings["context.dialect"] != "bare"
    return settings["context.restrict_actions"] is True and needs_room


IN_PLAYING: list[Conflict] = [
    (_restricts_too_much, {"context.restrict_actions": False}),
    (_restricts_too_much, {"context.dialect": "bare", "context.think": False}),
    (lambda s: s["turn.min_turns"] >= s["turn.max_turns"], {"turn.min_turns": 0}),
]


def give_way(
    merged: Layer, of_user: Layer, defaults: Layer, conflicts: list[Conflict]
) -> tuple[Layer, list[str]]:
    """`merged` without the conflicts that none of the user's settings must change for, and notes.

    The other conflicts are left for validation to report.
    """
    chosen, notes = flatten(of_user), []
    for is_found, changes in conflicts:
        now = flatten(merge([defaults, merged]))
        # A test may meet a value that is absent or not valid, which is no conflict.
        with contextlib.suppress(KeyError, TypeError, ArithmeticError):
            needed = {key: value for key, value in changes.items() if now[key] != value}
            if is_found(now) and not needed.keys() & chosen.keys():
                merged = merge([merged, nest(needed)])
                notes += [
                    f"{key} is {value} instead of the default {now[key]}, to suit your settings."
                    for key, value in needed.items()
                ]
    return merged, notes
