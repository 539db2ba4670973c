"""Text environments for language-model agents. Importing this registers them with Gymnasium."""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

from ragenv.core import TextEnv
from ragenv.errors import Outage, RunError, UsageError
from ragenv.spaces import TextSpace
from ragenv.user_code import Custom
from ragenv.user_metrics import log_metric

if TYPE_CHECKING:
    from ragenv.evaluation.entry import EvaluationResult, evaluate

__all__ = [
    "Custom",
    "EvaluationResult",
    "Outage",
    "RunError",
    "TextEnv",
    "TextSpace",
    "UsageError",
    "evaluate",
    "log_metric",
]


def __getattr__(name: str) -> Any:
    """Evaluation is imported on first use, so that making an environment stays quick."""
    if name not in ("EvaluationResult", "evaluate"):
        raise AttributeError(f"module 'ragenv' has no attribute '{name}'")
    return getattr(importlib.import_module("ragenv.evaluation.entry"), name)


for _name, _module in {
    "Bandit": "bandit",
    "Calculator": "calculator.env",
    "CodeSandbox": "code.env",
    "Countdown": "countdown",
    "FrozenLake": "frozen_lake",
    "QA": "qa",
    "Sokoban": "sokoban.env",
    "TextWorld": "textworld.env",
}.items():
    # Gymnasium's two default wrappers would cost more than a step does; the tests run `check_env`.
    gymnasium.register(
        f"ragenv/{_name}-v0",
        entry_point=f"ragenv.envs.{_module}:{_name}Env",
        disable_env_checker=True,
        order_enforce=False,
    )
