"""Brings settings that an earlier release stored up to today's format.

Every stored configuration passes through `upgrade` when it is read: a run's `config.yaml`, a model's
`ragenv_prompt.json` and an evaluation's `plan.json`. The last two hold only the settings for playing.
"""

from typing import Any

FORMAT_VERSION = 2
"""The version of the settings that this release stores."""


def upgrade(stored_settings: dict[str, Any], version: int) -> dict[str, Any]:
    """Settings of the format `version`, as settings of today's format that mean the same."""
    if version == FORMAT_VERSION:
        return stored_settings
    upgraded = stored_settings | {"format_version": FORMAT_VERSION}
    if isinstance(envs := upgraded.get("envs"), dict):
        # A task that the model was trained on must never move into a held-out split.
        upgraded["envs"] = {tag: env and env | {"split_version": 1} for tag, env in envs.items()}
    return upgraded
