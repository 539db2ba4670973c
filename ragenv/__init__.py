"""Text environments for language-model agents. Importing this registers them with Gymnasium."""

import gymnasium

from ragenv.core import TextEnv
from ragenv.errors import Outage, RunError, UsageError
from ragenv.spaces import TextSpace

__all__ = ["Outage", "RunError", "TextEnv", "TextSpace", "UsageError"]

for _name, _module in {
    "Bandit": "bandit",
    "Calculator": "calculator.env",
    "CodeSandbox": "code.env",
    "Countdown": "countdown",
    "FrozenLake": "frozen_lake",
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
