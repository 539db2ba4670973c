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


def first_error(episodes: Sequence[Episode]) -> str | None:
    return next((episode.error for episode in episodes if episode.error), None)


def _summarize(episodes: Sequence[Episode], group_size: int) -> dict[str, float]:
    scored = [episode for episode in episodes if episode.ending is not Ending.ERROR]
    counts: dict[str, float] = {"episodes": len(scored), "errors": len(episodes) - len(scored)}
    counts["tasks"] = len({episode.group for episode in scored})
    if not scored:
        return counts
    groups = members_by_group([episode.group for episode in scored])
    passed = fmean(any(scored[index].success for index in members) for members in groups)
    values: dict[str, list[float]] = {}
    with_tools = {each.tag for each in scored if any(t.outcome.results for t in each.turns)}
    for episode in scored:
        for name, value in _measure(episode, episode.tag in with_tools).items():
            values.setdefault(name, []).append(value)
    means = {name: fmean(values[name]) for name in values}
    return {**means, f"pass@{group_size}": passed, **counts}


def _measure(episode: Episode, has_tools: bool) -> dict[str, float]:
    actions = effective = invalid = reply_tokens = cut_replies = 0
    valid_shares = []
    for turn in episode.turns:
        outcome = turn.outcome
        actions += len(outcome.executed)
        effective += outcome.effective
        invalid += len(outcome.proposed) - outcome.valid
        valid_shares.append(outcome.valid / (len(outcome.proposed) or 1))
        reply_tokens += len(turn.reply.ids)
        cut_replies += turn.reply.stop is Stop.LENGTH
    turns = max(len(episode.turns), 1)  # A divisor.
    measures = {f"env/{name}": value for name, value in episode.metrics.items()}
    if has_tools:
        calls = sum(len(turn.call_starts) for turn in episode.turns)
        measures |= {"tool_calls": calls, "tool_use": calls > 0}
        if (first_call := episode.first_call) is not None:
            measures["first_call"] = first_call
    return measures | {
        "success": episode.success,
        "score": episode.score,
        "turns": len(episode.turns),
        "actions": actions,
        "valid": sum(valid_shares) / turns,
        "invalid_actions": invalid,
        "effective": effective / max(actions, 1),
        "reply_tokens": reply_tokens,
        "cut_replies": cut_replies / turns,
        "turn_limit": episode.ending is Ending.TURN_LIMIT,
        "action_limit": episode.ending is Ending.ACTION_LIMIT,
        "context_limit": episode.ending is Ending.CONTEXT_LIMIT,
    }
