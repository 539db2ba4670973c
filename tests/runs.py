"""Small training runs."""

import json
import sys

import pytest

import ragenv_train
from ragenv.config.loader import PRESETS, merge, names_in, nest, parse_overrides
from ragenv.rollout import read_episodes
from ragenv_train.cli import main

SMALL = [
    "train.groups=2",
    "train.group_size=4",
    "val.groups=4",
    "val.baselines=false",
    "filter.ratio=0.5",
]
CPU_ONLY = "sokoban_imitation sokoban_methods sokoban_ppo sokoban_think textworld_ppo"
CPU_ONLY += " babyai_ppo reasoning_gym_aiw tictactoe"
"""These presets have no recipe of their own for a GPU."""
OWN_TASKS = ("agent", "openenv", "qa")
"""These presets need the user's dataset or server."""
GPU_PRESETS = [name for name in names_in(PRESETS) if name not in (*CPU_ONLY.split(), *OWN_TASKS)]


def with_slow_marks(presets):
    """These presets repeat what others test, and first have to build games or run a warm start."""
    slow = ("calculator_warm", "mix", "textworld_ppo", "textworld_warm")
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in presets]


def arguments(out, *overrides, env="sokoban", model="tiny", steps=2):
    flags = ["--env", env, "--model", model, "--steps", str(steps), "--out", str(out)]
    return [*flags, "--dtype", "float32", "model.device=cpu", *SMALL, *overrides]


def train(out, *overrides, **flags):
    return main(arguments(out, *overrides, **flags))


def call_train(out, settings=None, **keywords):
    """The same small run as `train`, through the Python function."""
    small = merge([parse_overrides(["model.device=cpu", *SMALL]), nest(settings or {})])
    defaults = {"env": "sokoban", "model": "tiny", "steps": 2, "dtype": "float32"}
    return ragenv_train.train(out=out, settings=small, **defaults | keywords)


def command(out, *overrides, **flags):
    return [sys.executable, "-m", "ragenv_train", *arguments(out, *overrides, **flags)]


def metrics(out, timings=True):
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    clock = ("time/", "tokens_per_second")
    return [{k: v for k, v in line.items() if timings or not k.startswith(clock)} for line in lines]


def played_seeds(out):
    """The environment seed of each training group that the run saved."""
    steps = map(read_episodes, sorted((out / "episodes").glob("train-*")))
    return [episode.env_seed for step in steps for episode in step if episode.member == 0]


def weights(out):
    return (out / "model/model.safetensors").read_bytes()


def names(folder):
    return sorted(path.name for path in folder.iterdir())
