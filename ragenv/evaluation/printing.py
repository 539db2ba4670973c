"""Formats the figures of an evaluation or a validation for the terminal."""

import textwrap
from collections.abc import Iterator

from ragenv.evaluation.limits import describe_limits
from ragenv.evaluation.scores import Figures


def lines(result: Figures) -> Iterator[str]:
    yield "{player} on {env}: {tasks} {split} tasks, {episodes} episodes".format(**result)
    tags = {f"  {tag}": figures for tag, figures in result.get("tags", {}).items()}
    for label, figures in {"success": result, **tags, **result["baselines"]}.items():
        yield f"  {label:<14}{with_interval(figures)}"
    if lookup := result["baselines"].get("lookup"):
        yield (
            f"  The lookup table holds the oracle's play on {lookup['training_tasks']:,} training "
            f"tasks, and knows {lookup['known']:.1%} of the first observations."
        )
    if result["seen"]:
        yield from (f"  {line}" for line in describe_seen(result["seen"]))
    if len(result["pass_at_k"]) > 1:
        yield "  " + ", ".join(f"pass@{k} {rate:.1%}" for k, rate in result["pass_at_k"].items())
    extra = result["steps_above_optimal"]
    above = "" if extra is None else f", {extra:.2f} steps above the oracle's in wins"
    yield f"  Return {result['return']:z.2f}, {result['turns']:.1f} turns{above}"
    for seat, counts in result.get("seats", {}).items():
        yield f"  In seat {seat}: " + ", ".join(f"{count} {name}" for name, count in counts.items())
    for name, mean in result["metrics"].items():
        yield f"  {name:<24}{mean:8.3f}"
    failures = ", ".join(f"{count} {kind}" for kind, count in result["failures"].items())
    yield f"  Failures: {failures}"
    for line in describe_limits(result["limits"], result["episodes"]):
        yield f"  {line}"
    if result["failures"]["outage"]:
        yield "  Outages ended in an error, and are in no other figure. The same command tries them again."
        yield textwrap.indent(f"The first was: {result['first_error']}", "  ")
    if (share := result["groups_with_spread"]) is None:
        yield "  With --samples 8, this also says whether RL can start."
    else:
        verdict = "has something" if share else "would have nothing"
        yield f"  {share:.0%} of tasks have samples with different scores: RL {verdict} to learn from."
    if tokens := result["tokens"]:
        yield f"  Tokens: {tokens['prompt']:,} in prompts, {tokens['completion']:,} in replies"


def describe_seen(seen: Figures) -> Iterator[str]:
    yield f"In training, the model met {seen['share']:.1%} of the first observations."
    if others := seen["others"]:
        yield f"On the other {others['tasks']} tasks it wins {with_interval(others).strip()}"


def with_interval(figures: Figures) -> str:
    interval = f"95% interval {figures['ci_low']:.1%} to {figures['ci_high']:.1%}"
    return f"{figures['success']:6.1%}  ({interval})"


def comparison(paired: Figures, first: str, second: str) -> str:
    interval = f"95% interval {100 * paired['ci_low']:+.1f} to {100 * paired['ci_high']:+.1f}"
    return (
        f"{first} minus {second}: {100 * paired['difference']:+.1f} points ({interval})\n"
        f"  In pairs over {paired['tasks']} tasks: better on {paired['better']}, worse on {paired['worse']}"
    )
