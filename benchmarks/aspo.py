"""ASPO moves the first tool call forward, in a task whose reward is blind to when that comes.

python -m benchmarks.aspo
"""

import random
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium

from benchmarks.learns import run
from ragenv import TextEnv

DAWDLE = """--env Dawdle-v0 --model tiny --steps 30 advantage.estimator=grpo filter.ratio=1 actor.lr=3e-5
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


def main() -> None:
    for seed in range(5):
        for enabled in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                lines = run(Path(folder), f"{DAWDLE} seed={seed} aspo.enabled={enabled}")[-5:]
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
