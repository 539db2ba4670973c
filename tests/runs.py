"""Small training runs."""

import json
import sys

import pytest

import ragenv_train
from ragenv.config.loader import PRESETS, merge, names_in, nest, parse_overrides
from ragenv.config.presets import read_task
from ragenv.rollout import read_episodes
from ragenv_train.cli import main

SMALL = [
    "train.groups=2",
    "train.group_size=4",
    "val.groups=4",
    "val.baselines=false",
    "filter.ratio=0.5",
]
WORDS = "envs.sokoban.options.observation=words"
"""The tiny model learns to read a board from these in a few steps."""
OWN_TASKS = ("agent", "alfworld", "alfworld_free_text", "openenv", "qa", "terminal_agent")
"""These presets need the user's agent, dataset, games or server."""
GPU_PRESETS = [
    name
    for name in names_in(PRESETS)
    if name == "starpo" or not (name in OWN_TASKS or isinstance(read_task(name).get("recipe"), str))
]
"""The other presets name a recipe for a small model."""


def with_slow_marks(presets):
    """These presets repeat what others test, and first have to build games or run a warm start."""
    slow = ("calculator_warm", "mix", "textworld_ppo", "textworld_warm")
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in presets]


def arguments(out, *overrides, env="sokoban", model="tiny", steps=2):
    flags = ["--env", env, "--model", model, "--steps", str(steps), "--out", str(out)]
    names_env = any(str(each).startswith(("--env", "env=")) for each in overrides)
    words = [WORDS] if env == "sokoban" and not names_env else []
    return [*flags, "--dtype", "float32", "model.device=cpu", *SMALL, *words, *overrides]


def train(out, *overrides, **flags):
    return main(arguments(out, *overrides, **flags))


def call_train(out, settings=None, **keywords):
    """The same small run as `train`, through the Python function."""
    words = [WORDS] if keywords.get("env", "sokoban") == "sokoban" else []
    small = merge([parse_overrides(["model.device=cpu", *SMALL, *words]), nest(settings or {})])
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
