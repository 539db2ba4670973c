"""A result as text."""

from collections.abc import Iterator

from ragenv.evaluation.scores import Figures


def lines(result: Figures) -> Iterator[str]:
    yield "{player} on {env}: {tasks} {split} tasks, {episodes} episodes".format(**result)
    rows = {"success": result} | {f"  {tag}": each for tag, each in result.get("tags", {}).items()}
    for label, each in (rows | result["baselines"]).items():
        yield "  {:<14}{success:6.1%}  (95% interval {ci_low:.1%} to {ci_high:.1%})".format(
            label, **each
        )
    if len(result["pass_at_k"]) > 1:
        yield "  " + ", ".join(f"pass@{k} {rate:.1%}" for k, rate in result["pass_at_k"].items())
    extra = result["steps_above_optimal"]
    above = "" if extra is None else f", {extra:.2f} steps above the oracle's in wins"
    yield f"  Return {result['return']:.2f}, {result['turns']:.1f} turns{above}"
    yield "  Failures: " + ", ".join(
        f"{count} {kind}" for kind, count in result["failures"].items()
    )
    if result["failures"]["outage"]:
        yield "  Outages are in no other figure. The same command tries them again."
    if (share := result["groups_with_spread"]) is None:
        yield "  With --samples 8, this also says whether RL can start."
    else:
        verdict = (
            "RL has something to learn from" if share else "RL would have nothing to learn from"
        )
        yield f"  {share:.0%} of tasks have samples with different scores: {verdict}."
    if tokens := result["tokens"]:
        yield f"  Tokens: {tokens['prompt']:,} in prompts, {tokens['completion']:,} in replies"


def comparison(paired: Figures, first: str, second: str) -> str:
    interval = f"95% interval {100 * paired['ci_low']:+.1f} to {100 * paired['ci_high']:+.1f}"
    return (
        f"{first} minus {second}: {100 * paired['difference']:+.1f} points ({interval})\n"
        f"  In pairs over {paired['tasks']} tasks: better on {paired['better']}, worse on {paired['worse']}"
    )
