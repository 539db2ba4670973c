"""From a step's episodes to the batch that is trained on."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from ragenv.rollout import ContextManager, Ending, Episode, Stop
from ragenv.rollout.rewards import members_by_group, spread
from ragenv_train.algorithms.advantages import Floats
from ragenv_train.algorithms.aspo import MARKS
from ragenv_train.algorithms.filters import kept_groups
from ragenv_train.config.algorithm import AspoSettings
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.batch import About, Batch

Decode = Callable[[tuple[int, ...]], str]


class Selection:
    def __init__(
        self, episodes: Sequence[Episode], context: ContextManager, settings: RunSettings
    ) -> None:
        trainable = [episode for episode in episodes if episode.trainable]
        groups = members_by_group([episode.group for episode in trainable])
        scores = [[trainable[index].score for index in members] for members in groups]
        kept = kept_groups(
            scores, settings.filter.rank, settings.filter.ratio, settings.train.groups
        )
        # If no group stays, the first is still scored, for the log-prob gap.
        chosen = sorted(index for group in kept or [0] for index in groups[group])
        self.episodes = [trainable[index] for index in chosen]
        about = [_about(e, settings, context.template.decode, bool(kept)) for e in self.episodes]
        # Scores are normalised over all the episodes, and only then are some of them dropped.
        self.batch = Batch(context.rows(trainable, chosen), about)
        spreads = [spread(np.array(group)) for group in scores]
        self.metrics = {
            "filter/spread": fmean(spreads),
            "filter/kept_spread": fmean([spreads[group] for group in kept] or [0]),
            "filter/kept": len(kept),
            "filter/no_signal": fmean(std == 0 for std in spreads),
        }

    def with_advantages(self, advantages_N: Floats, groups: int) -> list[Episode]:
        """The first `groups` groups of the batch, each token with its advantage."""
        values = iter(advantages_N[self.batch.sampled_N].round(4).tolist())
        wanted = list(dict.fromkeys(episode.group for episode in self.episodes))[:groups]
        return [
            dataclasses.replace(
                episode,
                turns=tuple(
                    dataclasses.replace(
                        turn, advantages=tuple(next(values) for _ in turn.reply.ids)
                    )
                    for turn in episode.turns
                ),
            )
            for episode in self.episodes
            if episode.group in wanted
        ]


def _about(episode: Episode, settings: RunSettings, decode: Decode, kept: bool) -> About:
    unfinished = (
        episode.ending is not Ending.TERMINATED or episode.turns[-1].reply.stop is Stop.LENGTH
    )
    void = not any(turn.outcome.valid for turn in episode.turns)
    skipped = (settings.loss.skip_unfinished and unfinished) or (settings.loss.skip_void and void)
    first_call = _first_use(episode, settings.aspo, decode) if settings.aspo.enabled else None
    states = [turn.observation for turn in episode.turns]
    return About(episode.group, states, first_call, kept and not skipped)


def _first_use(episode: Episode, settings: AspoSettings, decode: Decode) -> int | None:
    """Where a successful episode first used a tool, in sampled tokens."""
    outcomes = [turn.outcome for turn in episode.turns]
    clean = all(outcome.effective == len(outcome.executed) for outcome in outcomes)
    if not episode.success or (settings.require_clean_run and not clean):
        return None
    places = [episode.first_call] if "call" in settings.marks else []
    ids = tuple(id for turn in episode.turns for id in turn.reply.ids)
    for mark in MARKS.keys() & settings.marks:
        if found := MARKS[mark].search(decode(ids)):
            counts = range(1, len(ids))
            places.append(
                bisect.bisect_right(counts, found.start(), key=lambda n: len(decode(ids[:n])))
            )
    return min((place for place in places if place is not None), default=None)
