"""ASPO (arXiv 2508.19201): among right answers that used a tool, favour those that called it early."""

import re
from collections.abc import Hashable, Sequence

import numpy as np

from ragenv.rollout.rewards import members_by_group
from ragenv_train.algorithms.advantages import Floats, Mask

MARKS = {"fence": re.compile("```"), "tag": re.compile(r"<(?:code|pre|python)\b")}


def aspo(
    advantages_ET: Floats,
    mask_ET: Mask,
    groups_E: Sequence[Hashable],
    first_calls_E: Sequence[int | None],
    delta: float,
    k: float,
) -> Floats:
    """`first_calls_E` counts sampled tokens, and is None for an episode that does not qualify."""
    lengths_E = mask_ET.sum(axis=1)
    bounds_E = k * np.abs(np.where(mask_ET, advantages_ET, 0.0).sum(axis=1) / lengths_E.clip(1))
    bias_E = np.zeros(len(mask_ET))
    for members in members_by_group(groups_E):
        if chosen := [member for member in members if first_calls_E[member] is not None]:
            positions = np.array([first_calls_E[member] for member in chosen], dtype=np.float64)
            bias_E[chosen] = delta * (positions - positions.mean()) / lengths_E[chosen].mean()
    return np.where(mask_ET, advantages_ET + bias_E.clip(-bounds_E, bounds_E)[:, None], 0.0)
