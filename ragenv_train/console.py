"""What a run shows in the terminal. Progress goes to standard error, the result to output."""

import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from ragenv.evaluation.statistics import wilson_interval
from ragenv.rollout import Episode
from ragenv.terminal import printable


class Progress:
    """A bar on a terminal; in a log file, one line per step."""

    def __init__(self, first: int, steps: int) -> None:
        self._bar = tqdm(
            initial=first, total=steps, unit="step", disable=None, smoothing=0, dynamic_ncols=True
        )
        self._first, self._steps, self._start = first, steps, time.monotonic()
        self._val: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self, step: int, metrics: Mapping[str, float]) -> None:
        for name in ("val/success", "warm_start/val/success"):
            if name in metrics:
                self._val = [f"val {metrics[name]:.0%}"]
        parts = self._val
        if "train/success" in metrics:
            rate = metrics["tokens_per_second"]
            parts = [f"success {metrics['train/success']:.0%}", *parts, f"{rate:,.0f} tokens/s"]
        if not self._bar.disable:
            self._bar.set_postfix_str(", ".join(parts), refresh=False)
            self._bar.update(step - self._bar.n)
        elif step > self._first:
            left = (time.monotonic() - self._start) / (step - self._first) * (self._steps - step)
            print(
                f"step {step}/{self._steps}:",
                ", ".join([*parts, f"{tqdm.format_interval(left)} left"]),
                file=sys.stderr,
            )
        else:
            print(f"step {step}/{self._steps}:", ", ".join(parts), file=sys.stderr)


def summary(
    folder: Path, lines: Sequence[Mapping[str, Any]], held_out: Sequence[Episode] = ()
) -> str:
    """One played episode, then held-out success before and after training."""
    text = []
    if played := [episode for episode in held_out if episode.trainable]:
        wins = sorted((e for e in played if e.success), key=lambda episode: len(episode.turns))
        shown = wins[len(wins) // 2] if wins else played[0]  # A win of middling length, if any.
        result = "won" if shown.success else "not won"
        text += [
            f"A held-out episode of {shown.tag} ({result}, score {shown.score:.1f})",
            transcript(shown),
            "",
        ]
    stages = [("before", lines[0], "val"), ("warmed", lines[0], "warm_start/val")]
    stages += [("after", lines[-1], "val")] * (len(lines) > 1)
    stages = [(label, line, key) for label, line, key in stages if f"{key}/success" in line]
    for number, (label, line, key) in enumerate(stages):
        # Episodes of one task are not independent, so the interval counts tasks.
        rate, tasks = line[f"{key}/success"], line[f"{key}/tasks"]
        low, high = wilson_interval(rate, tasks)
        text += [f"Held-out success on {tasks} tasks"] * (number == 0)
        text.append(f"  {label:<7} {rate:6.1%}  (95% interval {low:.1%} to {high:.1%})")
    return "\n".join(
        [*text, f"The model is in {folder / 'model'}, and the report is {folder / 'report.html'}"]
    )


def transcript(episode: Episode) -> str:
    lines = []
    for turn in episode.turns:
        lines.append(textwrap.indent(turn.observation, "  "))
        lines.append(textwrap.indent(f"{turn.text}  [reward {turn.outcome.reward:.1f}]", "  > "))
    lines.append(textwrap.indent(episode.final_observation, "  "))
    return printable("\n".join(lines))
