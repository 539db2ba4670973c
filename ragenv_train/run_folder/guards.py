"""Watches a run's metrics. It warns once of each kind of trouble, and stops a run that is stuck."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ragenv.errors import RunError

logger = logging.getLogger(__name__)

Metrics = Mapping[str, float]

_GAP_LIMITS = {"float32": 1e-2, "bfloat16": 0.1}


class _Rule(NamedTuple):
    steps: int
    """On how many steps in a row the trouble must show."""
    holds: Callable[[Metrics, Metrics], bool]
    """Whether it shows, given a step's metrics, and the limits and peaks so far."""
    text: str
    stops: bool = False


def _unsolved(metrics: Metrics) -> bool:
    return metrics["train/success"] < 0.5


_RULES = {
    "overlap": _Rule(
        1, lambda m, _: m["train/held_out"] > 0,
        "Training has met validation tasks, so validation flatters the model. Give the environment "
        "a split parameter, or give each split its own file.",
    ),
    "no_spread": _Rule(
        5, lambda m, _: m["filter/no_signal"] >= 0.9 and _unsolved(m),
        "Nearly all groups have equal scores, so there is nothing to learn from. Try "
        "warm_start.source=oracle, easier tasks, or a higher train.group_size or train.temperature.",
    ),
    "entropy": _Rule(
        3, lambda m, seen: m["policy/entropy"] < seen["entropy"] / 20 and _unsolved(m),
        "Entropy has collapsed while most episodes still fail. Try a higher loss.entropy or a lower "
        "actor.lr.",
    ),
    "invalid": _Rule(
        3, lambda m, seen: m["train/valid"] < max(seen["valid"] / 2, 0.05),
        "Few replies are valid. Try warm_start.source=oracle, context.restrict_actions, a higher "
        "context.max_reply_tokens, or a lower actor.lr.",
    ),
    "gap": _Rule(
        1, lambda m, seen: m["logprob_gap"] > seen["gap"] and not m.get("staleness/max"),
        "The sampler's and the learner's log-probs differ by more than rounding explains. Try "
        "--dtype float32 or loss.importance_cap=2.",
    ),
    "skipped": _Rule(
        1, lambda m, _: m["learner/skipped_steps"] > 0,
        "A gradient was not finite, so its update was skipped. The batch is in episodes/ as "
        "skipped-STEP.jsonl.",
    ),
    "not_finite": _Rule(
        3, lambda m, _: m["learner/skipped_steps"] > 0,
        "Three steps in a row had a gradient that was not finite. Earlier checkpoints are intact; "
        "try a lower actor.lr or --dtype float32.",
        stops=True,
    ),
}  # fmt: skip


@dataclass
class Guards:
    """All of its fields go into a checkpoint."""

    streaks: dict[str, int] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)
    warnings: list[dict[str, Any]] = field(default_factory=list)

    def observe(self, step: int, metrics: Metrics, dtype: str) -> None:
        for peak, name in (("entropy", "policy/entropy"), ("valid", "train/valid")):
            self.peaks[peak] = max(self.peaks.get(peak, 0.0), metrics.get(name, 0.0))
        for name, rule in _RULES.items():
            try:
                holds = rule.holds(metrics, {**self.peaks, "gap": _GAP_LIMITS[dtype]})
            except KeyError:  # A step without an update lacks most metrics.
                continue
            self.streaks[name] = self.streaks.get(name, 0) + 1 if holds else 0
            if self.streaks[name] < rule.steps:
                continue
            if all(warning["kind"] != name for warning in self.warnings):
                self.warnings.append({"step": step, "kind": name, "text": rule.text})
                if not rule.stops:
                    logger.warning("Warning at step %d: %s", step, rule.text)
            if rule.stops:
                raise RunError(rule.text)
