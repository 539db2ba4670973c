"""The environment and rollout settings, and the YAML files that hold them."""

from ragenv.config.settings import (
    ContextSettings,
    EnvSettings,
    RewardSettings,
    StreamSettings,
    TurnSettings,
)

__all__ = ["ContextSettings", "EnvSettings", "RewardSettings", "StreamSettings", "TurnSettings"]
