"""What a run shows in the terminal. Progress goes to standard error, the result to output."""

import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Self

from tqdm import tqdm

from ragenv.evaluation.statistics import wilson_interval
from ragenv.rollout import Ending, Episode
from ragenv.terminal import printable


class Progress:
    """A bar on a terminal; in a log file, one line per step."""

    def __init__(self, steps: int) -> None:
        self._bar = tqdm(total=steps, unit="step", disable=None, smoothing=0, dynamic_ncols=True)
        self._steps = steps
        self._elapsed = 0.0
        self._val = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self, step: int, metrics: Mapping[str, float]) -> None:
        if "val/success" in metrics:
            self._val = f"val {metrics['val/success']:.0%}"
        status = self._val
        if step:
            rate = metrics["tokens_per_second"]
            status = f"success {metrics['train/success']:.0%}, {status}, {rate:,.0f} tokens/s"
            self._elapsed += sum(
                value for name, value in metrics.items() if name.startswith("time/")
            )
        if self._bar.disable:
            left = tqdm.format_interval(self._elapsed / max(step, 1) * (self._steps - step))
            timing = f", {left} left" if step else ""
            print(f"step {step}/{self._steps}: {status}{timing}", file=sys.stderr)
        else:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(step - self._bar.n)


def summary(before: Sequence[Episode], after: Sequence[Episode]) -> str:
    """One played episode, then held-out success before and after training."""
    shown = _example(after)
    return "\n".join(
        [
            _transcript(shown),
            "",
            f"Held-out success on {len({episode.group for episode in after})} tasks",
            f"  before  {_success(before)}",
            f"  after   {_success(after)}",
        ]
    )


def _success(episodes: Sequence[Episode]) -> str:
    scored = [episode for episode in episodes if episode.ending is not Ending.ERROR]
    rate = sum(episode.success for episode in scored) / len(scored)
    # Episodes of one task are not independent, so the interval counts tasks.
    low, high = wilson_interval(rate, len({episode.group for episode in scored}))
    return f"{rate:6.1%}  (95% interval {low:.1%} to {high:.1%})"


def _example(episodes: Sequence[Episode]) -> Episode:
    """A win of middling length, or else the first episode that was played."""
    wins = sorted((e for e in episodes if e.success), key=lambda episode: len(episode.turns))
    return wins[len(wins) // 2] if wins else next(e for e in episodes if e.trainable)


def _transcript(episode: Episode) -> str:
    result = "won" if episode.success else "not won"
    lines = [f"A held-out episode of {episode.tag} ({result}, score {episode.score:.1f})"]
    for turn in episode.turns:
        lines.append(textwrap.indent(turn.observation, "  "))
        lines.append(textwrap.indent(f"{turn.text}  [reward {turn.outcome.reward:.1f}]", "  > "))
    lines.append(textwrap.indent(episode.final_observation, "  "))
    return printable("\n".join(lines))
