"""Compares the methods on the preset `sokoban_methods`, over several seeds, on the test split.

    python -m benchmarks.methods [METHOD ...] [--seeds 0 1 2] [--out runs/methods]

Every method plays the same number of episodes, and takes the same number of optimiser steps. A run
that is already in the folder is not trained again, so several processes can share the work.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from benchmarks.learning import tested
from ragenv.files.runs import read_metrics
from ragenv_train.cli import main as train

TEST_TASKS = 1000

# The preset is PPO. These are each method's changes to it, as chosen on the validation split.
IN_GROUPS = "train.groups=24 train.group_size=8 loss.entropy=0.03"
GRPO = f"{IN_GROUPS} advantage.estimator=grpo"
GSPO_PAPER = "loss.clip_low=3e-4 loss.clip_high=4e-4 loss.aggregation=seq-mean-token-mean"
METHODS = {
    "ppo": "",
    "turn_ppo": "advantage.estimator=turn_gae loss.policy=turn_ppo",
    "grpo": GRPO,
    "gigpo": f"{IN_GROUPS} advantage.estimator=gigpo",
    "gspo": f"{GRPO} loss.policy=gspo {GSPO_PAPER}",
    "cispo": f"{GRPO} loss.policy=cispo",
}


def success_of(method: str, seed: int, run: Path) -> float:
    """Train and test the method, unless the run folder already holds the result."""
    if not (run / "model").exists():
        preset = ["--env", "sokoban_methods", "--seed", str(seed), "--out", str(run)]
        if status := train([*preset, *METHODS[method].split()]):
            raise SystemExit(status)
    saved = run / "test.json"
    if not saved.exists():
        figures, _ = tested(run / "model", TEST_TASKS, lookup_tasks=None)
        saved.write_text(json.dumps(figures), encoding="utf-8")
    return float(json.loads(saved.read_text(encoding="utf-8"))["success"])


def training_minutes(run: Path) -> float:
    steps = read_metrics(run)
    return float(sum(step.get("time/sample", 0) + step.get("time/learn", 0) for step in steps) / 60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", metavar="METHOD", help=", ".join(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    args = parser.parse_args()
    if unknown := set(args.methods) - set(METHODS):
        parser.error(f"There is no method {', '.join(sorted(unknown))}.")

    rows = []
    for method in args.methods or METHODS:
        runs = {seed: args.out / f"{method}-{seed}" for seed in args.seeds}
        successes = [success_of(method, seed, run) for seed, run in runs.items()]
        by_seed = ", ".join(f"{success:.1%}" for success in successes)
        minutes = fmean(map(training_minutes, runs.values()))
        rows.append(f"| {method} | {fmean(successes):.1%} | {by_seed} | {minutes:.1f} |")
    print("| Method | Mean success | By seed | Minutes |", "|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
