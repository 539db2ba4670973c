"""Text environments for language-model agents. Importing this registers them with Gymnasium."""

import gymnasium

from ragenv.core import TextEnv
from ragenv.errors import UsageError
from ragenv.spaces import TextSpace

__all__ = ["TextEnv", "TextSpace", "UsageError"]

# Gymnasium's two default wrappers would cost more than a step does; the tests run `check_env`.
gymnasium.register(
    "ragenv/Sokoban-v0",
    entry_point="ragenv.envs.sokoban.env:SokobanEnv",
    disable_env_checker=True,
    order_enforce=False,
)
