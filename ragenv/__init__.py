"""Text environments for language-model agents. Importing this registers them with Gymnasium."""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

from ragenv.core import TextEnv
from ragenv.errors import Outage, RunError, UsageError
from ragenv.spaces import TextSpace
from ragenv.user.code import Custom
from ragenv.user.metrics import log_metric

if TYPE_CHECKING:
    from ragenv.evaluation.entry import EvaluationResult, evaluate
    from ragenv.for_trl import trl_factory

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
    "trl_factory",
]

_LAZY = {
    "EvaluationResult": "ragenv.evaluation.entry",
    "evaluate": "ragenv.evaluation.entry",
    "trl_factory": "ragenv.for_trl",
}


def __getattr__(name: str) -> Any:
    """These are imported on first use, so that making an environment stays quick."""
    if name not in _LAZY:
        raise AttributeError(f"module 'ragenv' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY[name]), name)


for _name, _module in {
    "ALFWorld": "alfworld.env",
    "BabyAI": "babyai",
    "Bandit": "bandit",
    "Calculator": "calculator",
    "CodeSandbox": "code.env",
    "Countdown": "countdown",
    "FrozenLake": "frozen_lake",
    "Gym": "gym.env",
    "OpenEnv": "openenv",
    "QA": "qa",
    "ReasoningGym": "reasoning_gym.env",
    "Sokoban": "sokoban.env",
    "Terminal": "terminal.env",
    "TextArena": "textarena.env",
    "TextWorld": "textworld.env",
}.items():
    # Gymnasium's two default wrappers would cost more than a step does; the tests run `check_env`.
    gymnasium.register(
        f"ragenv/{_name}-v0",
        entry_point=f"ragenv.envs.{_module}:{_name}Env",
        disable_env_checker=True,
        order_enforce=False,
    )
