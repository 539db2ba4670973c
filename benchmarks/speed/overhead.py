"""A Sokoban step on `--model tiny`, and the share of it that is spent outside the model."""

import argparse
import functools
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.speed.models import run_settings
from benchmarks.speed.work import Done
from ragenv_train.learner.optimizer import Optimizer
from ragenv_train.models import backbone, layout
from ragenv_train.models.backbone import Backbone
from ragenv_train.models.policy import Policy
from ragenv_train.run import Run
from ragenv_train.runs.folder import RunFolder
from ragenv_train.trainer import Trainer

_MODEL = (
    (Backbone, "forward"),
    (Policy, "distribution"),
    (torch.Tensor, "backward"),
    (Optimizer, "step"),
)


def listed_moves(args: argparse.Namespace) -> Iterator[Done]:
    """The default. Its thousands of turns meet in a few hundred states, so the model has little to do."""
    return _steps(args, "sokoban")


def free_replies(args: argparse.Namespace) -> Iterator[Done]:
    return _steps(args, "SimpleSokoban")


def _steps(args: argparse.Namespace, env: str) -> Iterator[Done]:
    inside: list[float] = []

    def timed(function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*given: Any, **named: Any) -> Any:
            start = time.perf_counter()
            result = function(*given, **named)
            inside.append(sign * (time.perf_counter() - start))
            return result

        return call

    patch.object(backbone, "lay_out", timed(layout.lay_out, -1)).start()  # It is ragenv's work.
    for owner, name in _MODEL:
        patch.object(owner, name, timed(getattr(owner, name))).start()
    with tempfile.TemporaryDirectory() as out:
        changes = {"env": env, "profile": "tiny", "model": {"name": "tiny"}, "out": out}
        settings = run_settings(args, changes)
        with (
            RunFolder(out) as folder,
            Trainer(settings) as trainer,
            Run(settings, folder, trainer) as run,
        ):
            run.start()
            total = 0.0
            for step in itertools.count(1):
                start = time.perf_counter()
                run.learn(step, run.collect(step))
                run.record()
                total += time.perf_counter() - start
                yield Done(remark=f"{1 - sum(inside) / total:.1%} outside the model")
                if step == 1:
                    total, inside[:] = 0.0, []
