"""Summaries of a batch of episodes."""

from collections.abc import Sequence
from statistics import fmean

from ragenv.rollout.episode import Ending, Episode, Stop
from ragenv.rollout.rewards import members_by_group


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Means over all episodes as `<name>`, and over each tag's as `<tag>/<name>`.

    Episodes that ended in an error are counted in `errors`, and are in no mean.
    """
    group_size = 1 + max((episode.member for episode in episodes), default=0)
    overall = _summarize(episodes, group_size)
    metrics = dict(overall)
    for members in members_by_group([episode.tag for episode in episodes]):
        tagged = [episodes[index] for index in members]
        summary = overall if len(tagged) == len(episodes) else _summarize(tagged, group_size)
        for name, value in summary.items():
            metrics[f"{tagged[0].tag}/{name}"] = value
    return metrics


def _summarize(episodes: Sequence[Episode], group_size: int) -> dict[str, float]:
    scored = [episode for episode in episodes if episode.ending is not Ending.ERROR]
    counts: dict[str, float] = {"episodes": len(scored), "errors": len(episodes) - len(scored)}
    counts["tasks"] = len({episode.group for episode in scored})
    if not scored:
        return counts
    groups = members_by_group([episode.group for episode in scored])
    passed = fmean(any(scored[index].success for index in members) for members in groups)
    values: dict[str, list[float]] = {}
    for episode in scored:
        for name, value in _measure(episode).items():
            values.setdefault(name, []).append(value)
    means = {name: fmean(values[name]) for name in values}
    return {**means, f"pass@{group_size}": passed, **counts}


def _measure(episode: Episode) -> dict[str, float]:
    outcomes = [turn.outcome for turn in episode.turns]
    turns = max(len(outcomes), 1)  # A divisor.
    actions = sum(len(outcome.executed) for outcome in outcomes)
    measures = {f"env/{name}": value for name, value in episode.metrics.items()}
    if any(outcome.results for outcome in outcomes):
        calls = sum(len(turn.call_starts) for turn in episode.turns)
        measures |= {"tool_calls": calls, "tool_use": calls > 0}
        if (first_call := episode.first_call) is not None:
            measures["first_call"] = first_call
    return measures | {
        "success": episode.success,
        "score": episode.score,
        "turns": len(outcomes),
        "actions": actions,
        "valid": sum(o.valid / max(len(o.proposed), 1) for o in outcomes) / turns,
        "invalid_actions": sum(len(outcome.proposed) - outcome.valid for outcome in outcomes),
        "effective": sum(outcome.effective for outcome in outcomes) / max(actions, 1),
        "reply_tokens": sum(len(turn.reply.ids) for turn in episode.turns),
        "cut_replies": sum(turn.reply.stop is Stop.LENGTH for turn in episode.turns) / turns,
        "context_limit": episode.ending is Ending.CONTEXT_LIMIT,
    }
