"""Chooses the episodes to train on, and cuts their tokens into mini-batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from ragenv.rollout import ContextManager, Ending, Episode, Stop
from ragenv.rollout.rewards import members_by_group, spread
from ragenv.user.metrics import collect_metrics
from ragenv_train.algorithms.advantages import Floats
from ragenv_train.algorithms.aspo import first_tool_use
from ragenv_train.algorithms.filters import Groups, groups_with_spread, kept_groups
from ragenv_train.config.algorithm import (
    AspoSettings,
    FilterSettings,
    ImitationSettings,
    LossSettings,
    UpdateSettings,
)
from ragenv_train.config.models import SamplerSettings
from ragenv_train.config.settings import TrainSettings
from ragenv_train.config.sources import RefillSettings
from ragenv_train.learner.batch import Batch, Indices


@dataclass(frozen=True)
class SelectSettings:
    filter: FilterSettings
    refill: RefillSettings
    train: TrainSettings
    loss: LossSettings
    update: UpdateSettings
    imitation: ImitationSettings
    aspo: AspoSettings
    sampler: SamplerSettings
    seed: int


@dataclass(frozen=True)
class Selection:
    episodes: list[Episode]
    """The episodes of the groups that the filter kept."""
    batch: Batch
    """Their tokens."""
    mini_batches: list[Indices]
    """The tokens of each optimiser step, over all epochs, as indices into the batch."""
    first_calls: list[int | None]
    """For ASPO: where each episode first used a tool, or None if it does not qualify."""
    metrics: dict[str, float]
    scale: float = 1.0
    """What the advantages are multiplied by, to make up for the groups that were dropped."""


def select(
    episodes: Sequence[Episode], context: ContextManager, step: int, settings: SelectSettings
) -> Selection:
    trainable = [episode for episode in episodes if episode.trainable]
    members = members_by_group([episode.group for episode in trainable])
    grouped = [[trainable[index] for index in group] for group in members]
    scores = [np.array([episode.score for episode in group], dtype=float) for group in grouped]
    with collect_metrics() as logged:
        kept = [] if settings.imitation.alone else _filter(grouped, scores, step, settings)

    # If no group stays, the first is still scored, for the log-prob gap. It gets no loss.
    indices = sorted(index for group in kept or [0] for index in members[group])
    chosen = [trainable[index] for index in indices]
    # Scores are normalised over all the episodes, and only then are some of them dropped.
    batch = Batch(context.joined_rows(trainable, indices), chosen)
    has_loss_E = [bool(kept) and not _is_skipped(episode, settings.loss) for episode in chosen]
    rng = np.random.default_rng([settings.seed, step])
    groups_E = [episode.group for episode in chosen]
    mini_batches = cut_mini_batches(batch, groups_E, has_loss_E, settings.update, rng)
    first_calls = [first_tool_use(each, settings.aspo, context.template.decode) for each in chosen]

    spreads = [spread(group) for group in scores]
    metrics = {
        "filter/spread": fmean(spreads),
        "filter/kept_spread": fmean([spreads[group] for group in kept] or [0]),
        "filter/kept": len(kept),
        "filter/no_signal": fmean(each == 0 for each in spreads),
    }
    if settings.sampler.staleness:
        lags = [step - 1 - turn.reply.version for episode in chosen for turn in episode.turns]
        metrics |= {"staleness/mean": fmean(lags), "staleness/max": max(lags)}
    kept_share = len(kept) / settings.train.groups
    scale = {"none": 1.0, "linear": kept_share, "sqrt": kept_share**0.5}[settings.filter.scale_loss]
    metrics |= logged.result("custom/")
    return Selection(chosen, batch, mini_batches, first_calls, metrics, scale)


def _filter(
    grouped: list[list[Episode]], scores: list[Floats], step: int, settings: SelectSettings
) -> list[int]:
    """The indices of the groups to train on. Of a refilled batch, the filter sees those with spread."""
    offered = list(range(len(grouped)))
    if settings.refill.rounds:
        offered = [n for n in offered if groups_with_spread(grouped[n], settings.refill.metric)]
        del offered[settings.train.groups :]
    if not offered:
        return []
    groups = Groups(
        scores=[scores[n] for n in offered],
        played=settings.train.groups,
        step=step,
        episodes=[grouped[n] for n in offered],
    )
    return [offered[n] for n in kept_groups(groups, settings.filter)]


def cut_mini_batches(
    batch: Batch,
    groups_E: Sequence[int],
    has_loss_E: Sequence[bool],
    settings: UpdateSettings,
    rng: np.random.Generator,
) -> list[Indices]:
    """Equal parts of the episodes that have a loss, shuffled anew for each epoch.

    Groups are shuffled whole, so that episodes with a common prefix stay together.
    """
    if not any(has_loss_E):
        return []
    groups = members_by_group(groups_E)
    mini_batches = []
    for _ in range(settings.epochs):
        shuffled = (episode for index in rng.permutation(len(groups)) for episode in groups[index])
        order = [episode for episode in shuffled if has_loss_E[episode]]
        count = math.ceil(len(order) / (settings.mini_batch_episodes or len(order)))
        for part in np.array_split(order, count):
            mini_batches.append(np.flatnonzero(np.isin(batch.episode_N, part)))
    return mini_batches


def _is_skipped(episode: Episode, settings: LossSettings) -> bool:
    was_cut_off = episode.turns[-1].reply.stop is Stop.LENGTH
    if settings.skip_unfinished and (was_cut_off or episode.ending is not Ending.TERMINATED):
        return True
    return settings.skip_void and not any(turn.outcome.valid for turn in episode.turns)
