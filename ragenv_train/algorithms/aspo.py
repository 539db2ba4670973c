"""ASPO (arXiv 2508.19201): among right answers that used a tool, favour those that called it early."""

import bisect
import re
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ragenv.chat.message import Ids
from ragenv.rollout import Episode
from ragenv.rollout.groups import members_by_group
from ragenv_train.algorithms.advantages import Floats, Mask
from ragenv_train.config.algorithm import AspoSettings

_MARKS = {"fence": re.compile("```"), "tag": re.compile(r"<(?:code|pre|python)\b")}


def first_tool_use(
    episode: Episode, settings: AspoSettings, decode: Callable[[Ids], str]
) -> int | None:
    """How many sampled tokens came before a won episode first used a tool. None for any other."""
    if not episode.success:
        return None
    a_call_failed = any(t.outcome.effective < len(t.outcome.executed) for t in episode.turns)
    if settings.require_clean_run and a_call_failed:
        return None
    places = [episode.first_call] if "call" in settings.marks else []
    ids = tuple(id for turn in episode.turns for id in turn.reply.ids)
    for mark in _MARKS.keys() & settings.marks:
        if found := _MARKS[mark].search(decode(ids)):
            # Count the prefixes of the ids whose text ends before the mark begins.
            counts = range(1, len(ids))
            places.append(
                bisect.bisect_right(counts, found.start(), key=lambda n: len(decode(ids[:n])))
            )
    return min((place for place in places if place is not None), default=None)


def aspo(
    advantages_ET: Floats,
    mask_ET: Mask,
    groups_E: Sequence[Hashable],
    first_calls_E: Sequence[int | None],
    delta: float,
    k: float,
) -> Floats:
    """Shift each episode's advantages by how early it called a tool, compared with its group."""
    lengths_E = mask_ET.sum(axis=1)
    bounds_E = k * np.abs(np.where(mask_ET, advantages_ET, 0.0).sum(axis=1) / lengths_E.clip(1))
    bias_E = np.zeros(len(mask_ET))
    for members in members_by_group(groups_E):
        if chosen := [member for member in members if first_calls_E[member] is not None]:
            positions = np.array([first_calls_E[member] for member in chosen], dtype=np.float64)
            bias_E[chosen] = delta * (positions - positions.mean()) / lengths_E[chosen].mean()
    return np.where(mask_ET, advantages_ET + bias_E.clip(-bounds_E, bounds_E)[:, None], 0.0)
