"""The tiny model learns under each estimator and with stale samples, and ASPO moves the first call.

python benchmarks/estimators.py
"""

import argparse
import contextlib
import io
import random
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium

from ragenv import TextEnv
from ragenv.runs import read_metrics
from ragenv_train.cli import main as train
from ragenv_train.config.algorithm import ESTIMATOR_NAMES

# Boards that take one or two moves. No fixed pair of moves wins more than about a quarter of them.
BOARDS = """--env sokoban --steps 100 options.solution_length=[1,2] envs.sokoban.max_actions=2
train.groups=16 train.group_size=8 filter.ratio=1 val.groups=128"""
DAWDLE = """--env Dawdle-v0 --steps 30 advantage.estimator=grpo filter.ratio=1 actor.lr=3e-5
train.groups=4 train.group_size=32 val.groups=1 turn.max_turns=40 turn.max_actions=1
context.dialect=bare context.restrict_actions=true context.show_status=false context.history_window=1
aspo.marks=[fence] envs.Dawdle.max_actions=40"""
_COINS = random.Random(0)  # Not the seeded generator, which the members of a group share.


class Dawdle(TextEnv):
    """Each turn waits, or opens a fence and tosses a coin. The reward is blind to when that happens."""

    actions = ("wait", "idle", "rest", "```")
    has_splits = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._waits = 0
        return "Go.", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if action != "```":
            self._waits += 1
            return "Go.", 0.0, False, False, {}
        won = _COINS.random() < 0.5
        return "Done.", float(won), True, False, {"success": won, "metrics": {"waits": self._waits}}


def run(arguments: list[str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as log:
        common = ["--model", "tiny", "--out", folder, "checkpoints.every=null", "val.every=null"]
        with contextlib.redirect_stdout(log):
            if train([*common, *arguments]):
                raise SystemExit(log.getvalue())
        return read_metrics(Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["estimators", "aspo"], help="estimators, aspo")
    parts = parser.parse_args().parts
    variants = [*(f"advantage.estimator={name}" for name in ESTIMATOR_NAMES), "sampler.staleness=2"]
    for variant in variants if "estimators" in parts else ():
        first, *_, last = run([*BOARDS.split(), variant])
        print(f"{variant:<45}{first['val/success']:6.1%} -> {last['val/success']:6.1%}", flush=True)
    for seed in range(5) if "aspo" in parts else ():
        for enabled in (False, True):
            lines = run([*DAWDLE.split(), f"seed={seed}", f"aspo.enabled={enabled}"])[-5:]
            call, success = (
                fmean(line[f"train/{key}"] for line in lines) for key in ("env/waits", "success")
            )
            print(
                f"seed {seed}, ASPO {enabled!s:<6} {call:.2f} turns before the call, success {success:.0%}",
                flush=True,
            )


if __name__ == "__main__":
    gymnasium.register("Dawdle-v0", entry_point=lambda **_: Dawdle())
    main()
