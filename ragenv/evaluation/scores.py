"""From episodes to the figures of a result."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ragenv.errors import RunError, UsageError
from ragenv.evaluation.statistics import bootstrap_interval, pass_at_k, wilson_interval
from ragenv.rollout import Ending, Episode, Stop
from ragenv.rollout.rewards import spread

Figures = dict[str, Any]
Task = tuple[str, str | None, int]

FAILURES = ("format", "length", "wrong", "outage")


def outcome_of(episode: Episode) -> str:
    """`won`, or one of `FAILURES`."""
    if episode.ending is Ending.ERROR:
        return "outage"
    if episode.success:
        return "won"
    if episode.ending is Ending.CONTEXT_LIMIT or any(
        t.reply.stop is Stop.LENGTH for t in episode.turns
    ):
        return "length"
    understood = all(0 < turn.outcome.valid == len(turn.outcome.proposed) for turn in episode.turns)
    return "wrong" if understood else "format"


def by_task(episodes: Sequence[Episode]) -> dict[Task, list[Episode]]:
    """Outages are in no task's figures."""
    tasks: dict[Task, list[Episode]] = {}
    for episode in episodes:
        if episode.ending is not Ending.ERROR:
            tasks.setdefault((episode.tag, episode.task_id, episode.env_seed), []).append(episode)
    return tasks


def success(episodes: Sequence[Episode]) -> Figures:
    groups = list(by_task(episodes).values())
    if not groups:
        raise RunError(f"Every episode ended in an outage: {episodes[0].error}")
    rates = [fmean(episode.success for episode in group) for group in groups]
    several = any(len(group) > 1 for group in groups)
    low, high = bootstrap_interval(rates) if several else wilson_interval(fmean(rates), len(rates))
    counts = {"episodes": sum(map(len, groups)), "tasks": len(groups)}
    return {"success": fmean(rates), "ci_low": low, "ci_high": high, **counts}


def figures(episodes: Sequence[Episode], oracle: Sequence[Episode] = ()) -> Figures:
    result, tasks = success(episodes), by_task(episodes)
    scored = [episode for group in tasks.values() for episode in group]
    most = max(map(len, tasks.values()))
    shortest = {
        task: _actions(group[0]) for task, group in by_task(oracle).items() if group[0].success
    }
    extra = [
        _actions(e) - shortest[task]
        for task in tasks.keys() & shortest
        for e in tasks[task]
        if e.success
    ]
    groups = [np.array([e.score for e in group]) for group in tasks.values() if len(group) > 1]
    outcomes = Counter(map(outcome_of, episodes))
    result |= {
        "pass_at_k": {
            str(k): fmean(
                pass_at_k(len(g), sum(e.success for e in g), k)
                for g in tasks.values()
                if len(g) >= k
            )
            for k in sorted({*(2**n for n in range(most.bit_length())), most})
        },
        "return": fmean(episode.score for episode in scored),
        "turns": fmean(len(episode.turns) for episode in scored),
        "steps_above_optimal": fmean(extra) if extra else None,
        "groups_with_spread": fmean(spread(group) > 0 for group in groups) if groups else None,
        "failures": {kind: outcomes[kind] for kind in FAILURES},
    }
    if len(tags := dict.fromkeys(episode.tag for episode in scored)) > 1:
        result["tags"] = {tag: success([e for e in scored if e.tag == tag]) for tag in tags}
    return result


def paired(first: Sequence[Episode], second: Sequence[Episode]) -> Figures:
    """The first's success minus the second's, task by task."""

    def rates(episodes: Sequence[Episode]) -> Mapping[tuple[str | None, int], float]:
        return {
            task[1:]: fmean(e.success for e in group) for task, group in by_task(episodes).items()
        }

    one, other = rates(first), rates(second)
    if not (differences := [one[task] - other[task] for task in one if task in other]):
        raise UsageError(
            "The two results have no task in common. Use the same environment and split."
        )
    low, high = bootstrap_interval(differences, lowest=-1)
    counts = {"better": sum(d > 0 for d in differences), "worse": sum(d < 0 for d in differences)}
    return {
        "difference": fmean(differences),
        "ci_low": low,
        "ci_high": high,
        "tasks": len(differences),
        **counts,
    }


def _actions(episode: Episode) -> int:
    return sum(len(turn.outcome.executed) for turn in episode.turns)
