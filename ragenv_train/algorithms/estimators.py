"""The estimators by name, behind the one signature that a user's own estimator has too."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ragenv.errors import UsageError, suggest
from ragenv.imports import load_object
from ragenv_train.algorithms import advantages
from ragenv_train.algorithms.advantages import Floats, Mask, whiten
from ragenv_train.config.algorithm import ESTIMATORS, AdvantageSettings


@dataclass(frozen=True)
class Experience:
    """The sampled tokens of E episodes, padded on the right to T."""

    rewards_ET: Floats
    values_ET: Floats
    """Zeros if there is no critic."""
    mask_ET: Mask
    turn_ends_ET: Mask
    groups_E: Sequence[int]
    states: Sequence[Hashable]
    """For each turn, episode by episode: a label for its group and its observation."""


Estimator = Callable[[Experience, AdvantageSettings], Floats | tuple[Floats, Floats]]
"""Gives advantages [E, T]; and returns [E, T] too, if it has `uses_critic = True`."""


def find(name: str) -> Estimator:
    if name in ESTIMATORS:
        return _built_in
    if not {":", "."} & set(name):
        raise UsageError(
            f"Unknown advantage.estimator '{name}'. {suggest(name, ESTIMATORS)} Your own is "
            "module:name or file.py:name."
        )
    estimator: Estimator = load_object(name)
    return estimator


def uses_critic(name: str) -> bool:
    return name.endswith("gae") if name in ESTIMATORS else hasattr(find(name), "uses_critic")


def estimate(experience: Experience, settings: AdvantageSettings) -> tuple[Floats, Floats]:
    """Advantages and returns [E, T]."""
    result = find(settings.estimator)(experience, settings)
    pair = result if isinstance(result, tuple) else (result, experience.values_ET)
    shape = experience.mask_ET.shape
    if uses_critic(settings.estimator) != isinstance(result, tuple) or any(
        np.shape(part) != shape for part in pair
    ):
        raise UsageError(
            f"{settings.estimator} must return advantages of shape {shape}; with uses_critic, a "
            "pair of advantages and returns."
        )
    return np.asarray(pair[0], dtype=np.float64), np.asarray(pair[1], dtype=np.float64)


def _built_in(e: Experience, s: AdvantageSettings) -> Floats | tuple[Floats, Floats]:
    rewards, mask, ends = e.rewards_ET, e.mask_ET, e.turn_ends_ET
    match s.estimator:
        case "gae":
            raw, returns = advantages.gae(rewards, e.values_ET, mask, s.gamma, s.lam)
            return whiten(raw, mask), returns
        case "bi_level_gae":
            discounts = (s.gamma, s.lam, s.turn_gamma)
            raw, returns = advantages.bi_level_gae(rewards, e.values_ET, mask, ends, *discounts)
            return whiten(raw, mask), returns
        case "rloo":
            return advantages.rloo(rewards, mask, e.groups_E)
        case "reinforce_pp":
            return whiten(advantages.rewards_to_go(rewards, mask, s.gamma), mask)
        case "reinforce_pp_baseline":
            return whiten(advantages.grpo(rewards, mask, e.groups_E, scale=False), mask)
    whole = advantages.grpo(rewards, mask, e.groups_E, s.divide_by_std, s.length_weight)
    if s.estimator == "grpo":
        return whole
    by_state = (rewards, mask, ends, e.states, s.turn_gamma, s.divide_by_std)
    return whole + s.step_weight * advantages.same_state_advantages(*by_state)
