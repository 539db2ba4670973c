"""What a run shows in the terminal. Progress goes to standard error, the result to output."""

import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ragenv.console.progress import progress_bar
from ragenv.errors import printable
from ragenv.evaluation.limits import describe_limits, limits_met
from ragenv.evaluation.printing import describe_seen, with_interval
from ragenv.evaluation.scores import logged_validation
from ragenv.files.runs import read_lines, read_metrics, tasks_have_changed
from ragenv.rollout import Episode
from ragenv_train.config.settings import RunSettings
from ragenv_train.run_folder.checkpoints import Checkpoints


class StepBar:
    """The progress bar of the steps. In a log file, it is one line per step."""

    def __init__(self, first: int, steps: int) -> None:
        self._bar = progress_bar(None, steps, "step", done=first)
        self._first, self._steps, self._start = first, steps, time.monotonic()
        self._val: list[str] = []

    def close(self) -> None:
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
            return
        if step > self._first:
            seconds_per_step = (time.monotonic() - self._start) / (step - self._first)
            left = self._bar.format_interval(seconds_per_step * (self._steps - step))
            parts = [*parts, f"{left} left"]
        if parts:
            print(f"step {step}/{self._steps}:", ", ".join(parts), file=sys.stderr)


def summary(folder: Path, settings: RunSettings, validation: Sequence[Episode] = ()) -> str:
    """One validation episode, held-out success before and after training, and where things are."""
    lines = []
    if played := [episode for episode in validation if episode.trainable]:
        wins = sorted((e for e in played if e.success), key=lambda episode: len(episode.turns))
        shown = wins[len(wins) // 2] if wins else played[0]  # A win of middling length, if any.
        result = "won" if shown.success else "not won"
        lines.append(f"A held-out episode of {shown.tag} ({result}, score {shown.score:.1f})")
        lines.append(f"{transcript(shown)}\n")
    lines += _success_table(folder)
    limits = limits_met(
        validation, settings.envs, settings.turn, settings.context, settings.val.max_turns
    )
    lines += [f"  {line}" for line in describe_limits(limits, len(validation))]
    for warning in read_lines(folder / "warnings.jsonl"):
        lines.append(f"Warning from step {warning['step']}: {warning['text']}")
    lines.append(f"The model is in {folder / 'model'}, and the report is {folder / 'report.html'}")
    if best := Checkpoints(folder).best():
        lines.append(
            f"The best checkpoint, with {best.state.val_success:.1%} at step {best.state.step}, "
            f"is {best.path}"
        )
    return printable("\n".join(lines))


def _success_table(folder: Path) -> list[str]:
    first, *later = read_metrics(folder)
    stages = [("before", first, "val"), ("warmed", first, "warm_start/val")]
    if tasks_have_changed(folder):
        stages = []
    if later:
        stages.append(("after", later[-1], "val"))
    lines: list[str] = []
    for label, row, prefix in stages:
        if figures := logged_validation(row, prefix):
            lines = lines or [f"Held-out success on {figures['tasks']} tasks"]
            lines.append(f"  {label:<7} {with_interval(figures)}")
            if figures["seen"] and figures["seen"]["share"]:
                lines += [f"          {line}" for line in describe_seen(figures["seen"])]
    return lines


def transcript(episode: Episode) -> str:
    lines = []
    for turn in episode.turns:
        lines.append(textwrap.indent(turn.observation, "  "))
        lines.append(textwrap.indent(f"{turn.text}  [reward {turn.outcome.reward:.1f}]", "  > "))
    lines.append(textwrap.indent(episode.final_observation, "  "))
    return printable("\n".join(lines))
