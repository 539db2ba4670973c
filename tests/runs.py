"""Small training runs."""

import json
import sys

from ragenv_train.cli import main

SMALL = [
    "train.groups=2",
    "train.group_size=4",
    "val.groups=4",
    "val.baselines=false",
    "filter.ratio=0.5",
]


def arguments(out, *overrides, env="sokoban", model="tiny", steps=2):
    flags = ["--env", env, "--model", model, "--steps", str(steps), "--out", str(out)]
    return [*flags, "--dtype", "float32", "model.device=cpu", *SMALL, *overrides]


def train(out, *overrides, **flags):
    return main(arguments(out, *overrides, **flags))


def command(out, *overrides, **flags):
    return [sys.executable, "-m", "ragenv_train", *arguments(out, *overrides, **flags)]


def metrics(out, timings=True):
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    clock = ("time/", "tokens_per_second")
    return [{k: v for k, v in line.items() if timings or not k.startswith(clock)} for line in lines]


def weights(out):
    return (out / "model/model.safetensors").read_bytes()
