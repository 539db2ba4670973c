"""Every key of the other trainers, with its rule. Where two set the same thing, the later one wins."""

import fnmatch
from collections.abc import Mapping
from typing import Any

from ragenv_train.config.foreign import cosmos, meow, ragen, verl, verl_tool
from ragenv_train.config.foreign.rules import AGENT, COSMOS, ROLLOUT, Rule

TABLE: dict[str, Rule] = ragen.KEYS | meow.KEYS | verl.KEYS | verl_tool.KEYS | cosmos.KEYS

MODEL_KEYS = [
    key for key in reversed(TABLE) if TABLE[key] == "model.name" or key == "hf_actor_repo_id"
]
"""The keys that name the model, the one that wins first."""


def entry_for(key: str) -> str:
    """The name or pattern under which the table lists `key`. It is empty if there is none."""
    if key in TABLE:
        return key
    return next((entry for entry in TABLE if "*" in entry and fnmatch.fnmatchcase(key, entry)), "")


def implied_env(foreign: Mapping[str, Any]) -> str | None:
    """The task that is nearest to the trainer whose keys these are."""

    def has(*starts: str) -> bool:
        return any(key.startswith(starts) for key in foreign)

    if has("es_manager.train.env_configs"):
        return None
    if "alfworld" in map(foreign.get, meow.ENV_NAMES):
        return "alfworld_free_text"
    if has("env_name", "task_prefix", "hf_instances_dir", "instance_id_", "agentic."):
        return "textworld"
    if has("rollout.multi_turn_config", COSMOS):
        return "gsm8k"
    if has(AGENT, "reward_model.reward_manager") and not has(f"{ROLLOUT}multi_turn"):
        return "code" if foreign.get("reward_model.reward_manager") == "acecoder" else "math"
    if has(f"{ROLLOUT}multi_turn", "algorithm.aspo", "data.train_files"):
        return "calculator"
    return None
