"""The advantage estimators. A user's own has the same signature as these."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ragenv.errors import UsageError
from ragenv.rollout import Episode
from ragenv_train.algorithms import advantages
from ragenv_train.algorithms.advantages import Floats, Mask, whiten
from ragenv_train.algorithms.registry import Registry
from ragenv_train.config.algorithm import CRITIC_ESTIMATORS, AdvantageSettings


@dataclass(frozen=True)
class Experience:
    """The sampled tokens of E episodes, padded on the right to T."""

    rewards_ET: Floats
    """Each token's reward, after normalisation and any KL penalty."""
    values_ET: Floats
    """The critic's value just before each token, or zeros if there is no critic."""
    mask_ET: Mask
    """True for a token, and false for padding."""
    turn_ends_ET: Mask
    """True for the last token of each turn."""
    groups_E: Sequence[int]
    """Episodes with the same number played the same task."""
    states: Sequence[Hashable]
    """For each turn, episode by episode: a label for its group and its observation."""
    scores_E: Floats | None = None
    """Each episode's raw score."""
    logprobs_ET: Floats | None = None
    """The log-prob with which each token was sampled."""
    reference_logprobs_ET: Floats | None = None
    """Each token's log-prob under the reference model, if a `kl` setting needs that model."""
    step: int = 0
    """The training step, from 1."""
    episodes: Sequence[Episode] = ()
    """The episodes themselves."""


def gae(batch: Experience, settings: AdvantageSettings) -> tuple[Floats, Floats]:
    raw_ET, returns_ET = advantages.gae(
        batch.rewards_ET, batch.values_ET, batch.mask_ET, settings.gamma, settings.lam
    )
    return whiten(raw_ET, batch.mask_ET), returns_ET


def bi_level_gae(batch: Experience, settings: AdvantageSettings) -> tuple[Floats, Floats]:
    raw_ET, returns_ET = advantages.bi_level_gae(
        batch.rewards_ET,
        batch.values_ET,
        batch.mask_ET,
        batch.turn_ends_ET,
        settings.gamma,
        settings.lam,
        settings.turn_gamma,
    )
    return whiten(raw_ET, batch.mask_ET), returns_ET


def reinforce_pp(batch: Experience, settings: AdvantageSettings) -> Floats:
    returns_ET = advantages.rewards_to_go(batch.rewards_ET, batch.mask_ET, settings.gamma)
    return whiten(returns_ET, batch.mask_ET)


def grpo(batch: Experience, settings: AdvantageSettings) -> Floats:
    scale, length_weight = settings.divide_by_std, settings.length_weight
    return advantages.grpo(batch.rewards_ET, batch.mask_ET, batch.groups_E, scale, length_weight)


def rloo(batch: Experience, settings: AdvantageSettings) -> Floats:
    return advantages.rloo(batch.rewards_ET, batch.mask_ET, batch.groups_E)


def gigpo(batch: Experience, settings: AdvantageSettings) -> Floats:
    by_state_ET = advantages.same_state_advantages(
        batch.rewards_ET,
        batch.mask_ET,
        batch.turn_ends_ET,
        batch.states,
        settings.turn_gamma,
        settings.divide_by_std,
    )
    return grpo(batch, settings) + settings.step_weight * by_state_ET


def reinforce_pp_baseline(batch: Experience, settings: AdvantageSettings) -> Floats:
    centered_ET = advantages.grpo(batch.rewards_ET, batch.mask_ET, batch.groups_E, scale=False)
    return whiten(centered_ET, batch.mask_ET)


_BUILT_IN = (gae, bi_level_gae, reinforce_pp, grpo, rloo, gigpo, reinforce_pp_baseline)
ESTIMATORS = Registry("advantage.estimator", "experience", {f.__name__: f for f in _BUILT_IN})


def uses_critic(name: str) -> bool:
    """Such an estimator returns the critic's targets too. A user's says so by an attribute."""
    return name in CRITIC_ESTIMATORS or bool(getattr(ESTIMATORS.find(name), "uses_critic", False))


def estimate_advantages(batch: Experience, settings: AdvantageSettings) -> tuple[Floats, Floats]:
    """Call the chosen estimator and check its result. Returns advantages and returns, [E, T]."""
    result = ESTIMATORS.call(settings.estimator, batch, settings)
    gave_returns = isinstance(result, tuple)
    parts = result if gave_returns else (result, batch.values_ET)
    shape = batch.mask_ET.shape
    shapes = [np.shape(part) for part in parts]
    if gave_returns != uses_critic(settings.estimator) or shapes != [shape, shape]:
        raise UsageError(
            f"{settings.estimator} must return advantages of shape {shape}; with uses_critic, a "
            f"pair of advantages and returns. It gave {shapes if gave_returns else shapes[0]}."
        )
    return np.asarray(parts[0], dtype=np.float64), np.asarray(parts[1], dtype=np.float64)
