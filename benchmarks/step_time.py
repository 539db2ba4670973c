"""Compares the time of a training step in this tree and in an earlier commit, in fp32.

    python -m benchmarks.step_time COMMIT [--env sokoban_ppo] [--steps 30]

Each tree trains in a process of its own. They take their steps in turn, so a machine whose speed
drifts slows both alike. The speed-up is the median over those pairs of steps.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

from benchmarks.trees import ROOT, check_out

_WARM_UP_STEPS = 3
_PAUSE = 0.25  # Seconds. A process's threads keep spinning for a moment after its step.
_TRAINER = """
import sys, time, ragenv_train

def wait(step):
    global start
    print("seconds", time.perf_counter() - start, flush=True)
    if not sys.stdin.readline():
        step.stop()
    start = time.perf_counter()

start = time.perf_counter()
settings = {"val.every": None, "val.groups": 1}
ragenv_train.train(env=sys.argv[1], out=sys.argv[2], dtype="float32", settings=settings, on_step=wait)
"""


class Trainer:
    """A training run that takes a step when it is told to."""

    def __init__(self, tree: Path, env: str, out: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _TRAINER, env, str(out)],
            cwd=tree,
            env=os.environ | {"PYTHONPATH": str(tree)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._seconds()

    def time_step(self) -> float:
        time.sleep(_PAUSE)
        print(file=self._process.stdin, flush=True)
        return self._seconds()

    def close(self) -> None:
        self._process.communicate()

    def _seconds(self) -> float:
        for line in self._process.stdout or ():
            if line.startswith("seconds "):
                return float(line.split()[1])
        raise SystemExit("The run ended early.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--env", default="sokoban_ppo")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        old = Trainer(check_out(args.commit, folder / "tree"), args.env, folder / "old")
        new = Trainer(ROOT, args.env, folder / "new")
        pairs = [(old.time_step(), new.time_step()) for _ in range(_WARM_UP_STEPS + args.steps)]
        old.close()
        new.close()
    pairs = pairs[_WARM_UP_STEPS:]
    low, middle, high = quantiles(before / after for before, after in pairs)
    before, after = (median(seconds) for seconds in zip(*pairs, strict=True))
    print(f"{args.commit}: {before:.3f} s. This tree: {after:.3f} s.")
    print(f"Speed-up: {middle:.2f}x. Half of the pairs lie between {low:.2f}x and {high:.2f}x.")


if __name__ == "__main__":
    main()
