"""Computes an evaluation's figures from its episodes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ragenv.errors import RunError, UsageError
from ragenv.evaluation.statistics import bootstrap_interval, pass_at_k, wilson_interval
from ragenv.rollout import Ending, Episode, Stop
from ragenv.rollout.rewards import spread
from ragenv.user.metrics import Means

Figures = dict[str, Any]
Task = tuple[str, str | None, int]

FAILURES = ("format", "length", "wrong", "outage")


def outcome_of(episode: Episode) -> str:
    """`won`, or one of `FAILURES`."""
    if episode.ending is Ending.ERROR:
        return "outage"
    if episode.success:
        return "won"
    cut_off = any(turn.reply.stop is Stop.LENGTH for turn in episode.turns)
    if cut_off or episode.ending is Ending.CONTEXT_LIMIT:
        return "length"
    understood = all(0 < turn.outcome.valid == len(turn.outcome.proposed) for turn in episode.turns)
    return "wrong" if understood else "format"


def by_task(episodes: Sequence[Episode]) -> dict[Task, list[Episode]]:
    """The episodes of each (tag, task id, seed), without outages."""
    tasks: dict[Task, list[Episode]] = {}
    for episode in episodes:
        if episode.ending is not Ending.ERROR:
            tasks.setdefault((episode.tag, episode.task_id, episode.env_seed), []).append(episode)
    return tasks


def success(episodes: Sequence[Episode]) -> Figures:
    groups = list(by_task(episodes).values())
    if not groups:
        raise RunError(f"Every episode ended in an outage: {episodes[0].error}")
    rates = [_success_rate(group) for group in groups]
    if any(len(group) > 1 for group in groups):
        low, high = bootstrap_interval(rates)
    else:
        low, high = wilson_interval(fmean(rates), len(rates))
    counts = {"episodes": sum(map(len, groups)), "tasks": len(groups)}
    return {"success": fmean(rates), "ci_low": low, "ci_high": high, **counts}


def figures(episodes: Sequence[Episode], oracle: Sequence[Episode] = ()) -> Figures:
    result = success(episodes)
    tasks = by_task(episodes)
    groups = list(tasks.values())
    scored = [episode for group in groups for episode in group]
    extra_steps = _steps_above_oracle(tasks, oracle)
    scores = [np.array([e.score for e in group]) for group in groups if len(group) > 1]
    outcomes = Counter(map(outcome_of, episodes))
    result |= {
        "pass_at_k": _pass_rates(groups),
        "return": fmean(episode.score for episode in scored),
        "turns": fmean(len(episode.turns) for episode in scored),
        "steps_above_optimal": fmean(extra_steps) if extra_steps else None,
        "groups_with_spread": fmean(spread(group) > 0 for group in scores) if scores else None,
        "failures": {kind: outcomes[kind] for kind in FAILURES},
        "metrics": _mean_metrics(scored),
        "first_error": next((episode.error for episode in episodes if episode.error), None),
    }
    if seats := _results_by_seat(scored):
        result["seats"] = seats
    tags = dict.fromkeys(episode.tag for episode in scored)
    if len(tags) > 1:
        result["tags"] = {tag: success([e for e in scored if e.tag == tag]) for tag in tags}
    return result


def paired(first: Sequence[Episode], second: Sequence[Episode]) -> Figures:
    """The first's success minus the second's, task by task, whatever their tags."""
    one = {task[1:]: _success_rate(group) for task, group in by_task(first).items()}
    other = {task[1:]: _success_rate(group) for task, group in by_task(second).items()}
    differences = [one[task] - other[task] for task in one if task in other]
    if not differences:
        raise UsageError(
            "The two results have no task in common. Use the same environment and split."
        )
    low, high = bootstrap_interval(differences, lowest=-1)
    return {
        "difference": fmean(differences),
        "ci_low": low,
        "ci_high": high,
        "tasks": len(differences),
        "better": sum(difference > 0 for difference in differences),
        "worse": sum(difference < 0 for difference in differences),
    }


def _mean_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """The parts of the reward and the tools' metrics, each over the episodes that have it."""
    means = Means()
    for episode in episodes:
        for name, value in episode.metrics.items():
            means.add(name, value)
    return {name: mean for name, mean in means.result().items() if math.isfinite(mean)}


def _results_by_seat(episodes: Sequence[Episode]) -> dict[str, dict[str, int]]:
    seats: dict[str, dict[str, int]] = {}
    for episode in sorted(episodes, key=lambda episode: episode.seat or 0):
        if episode.seat is not None:
            counts = seats.setdefault(str(episode.seat), {"wins": 0, "draws": 0, "losses": 0})
            result = "draws" if episode.metrics.get("draw") else "losses"
            counts["wins" if episode.success else result] += 1
    return seats


def _success_rate(episodes: Sequence[Episode]) -> float:
    return fmean(episode.success for episode in episodes)


def _pass_rates(groups: Sequence[Sequence[Episode]]) -> dict[str, float]:
    """pass@k for the powers of two and for the largest group's size: with 6, for 1, 2, 4 and 6."""
    counts = [(len(group), sum(episode.success for episode in group)) for group in groups]
    largest = max(map(len, groups))
    powers = {2**n for n in range(largest.bit_length())}
    return {
        str(k): fmean(pass_at_k(samples, wins, k) for samples, wins in counts if samples >= k)
        for k in sorted(powers | {largest})
    }


def _steps_above_oracle(
    tasks: Mapping[Task, list[Episode]], oracle: Sequence[Episode]
) -> list[int]:
    """For each win on a task that the oracle won too, how many more actions it took."""
    return [
        _action_count(episode) - _action_count(best)
        for task, (best, *_) in by_task(oracle).items()
        for episode in tasks.get(task, ())
        if best.success and episode.success
    ]


def _action_count(episode: Episode) -> int:
    return sum(len(turn.outcome.executed) for turn in episode.turns)
