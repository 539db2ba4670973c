"""RAGEN's `custom_envs`. A tag is looked at only if it is selected."""

from collections.abc import Iterable, Mapping
from typing import Any

from ragenv.errors import UsageError, suggest

_IDS = {
    "sokoban": "Sokoban",
    "frozen_lake": "FrozenLake",
    "bandit": "Bandit",
    "countdown": "Countdown",
}
_RENAMED = {
    "sokoban": {"num_boxes": "num_boxes", "max_steps": "max_steps"},
    "frozen_lake": {"size": "size", "p": "ice", "is_slippery": "slippery"},
    "bandit": {
        "lo_arm_name": "low_arm", "hi_arm_name": "high_arm", "lo_arm_score": "low_reward",
        "hi_arm_hiscore": "high_reward", "hi_arm_hiscore_prob": "high_chance",
    },
    "countdown": {"train_path": "dataset", "max_instances": "max_rows"},
}  # fmt: skip
_TAG_KEYS = ("env_type", "max_actions_per_traj", "env_instruction", "max_tokens", "env_config")
_MOVES_PER_BOX = 10


def translate_tags(
    tags: Mapping[str, Any], selected: Iterable[str], idle: dict[str, list[str]]
) -> dict[str, Any]:
    ours = {}
    for tag in dict.fromkeys(selected):
        if tag in tags:
            try:
                ours[f"envs.{tag}"] = _translate(tag, dict(tags[tag]), idle)
            except (ValueError, TypeError, KeyError) as error:
                raise UsageError(f"custom_envs.{tag}: {error}") from None
    return ours


def _translate(tag: str, theirs: dict[str, Any], idle: dict[str, list[str]]) -> dict[str, Any]:
    for key in theirs.keys() - _TAG_KEYS:
        raise ValueError(f"unknown key '{key}'. {suggest(key, _TAG_KEYS)}")
    kind, config = theirs.get("env_type"), dict(theirs.get("env_config") or {})
    if kind not in _IDS:
        raise ValueError(f"ragenv has no environment of type {kind}; it has {', '.join(_IDS)}.")
    if config.pop("render_mode", "text") != "text":
        raise ValueError("only text observations can be trained on.")
    if config.pop("grid_vocab", None):
        idle.setdefault("the legend follows the symbols", []).append(
            f"custom_envs.{tag}.grid_vocab"
        )
    options = {name: config.pop(key) for key, name in _RENAMED[kind].items() if key in config}
    if kind == "sokoban":
        options |= _board(config, options.get("num_boxes", 1))
    if kind in ("sokoban", "frozen_lake"):
        options["observation"] = "compact"
    if "dataset" not in options:
        options.pop("max_rows", None)
    for key in config:
        raise ValueError(f"unknown key env_config.{key}. {suggest(key, _RENAMED[kind])}")
    hint = theirs.get("max_tokens") and f"Keep each reply under {theirs['max_tokens']} tokens."
    return {
        "id": f"ragenv/{_IDS[kind]}-v0",
        "options": options,
        "max_actions": theirs.get("max_actions_per_traj", 10),
        "extra_instructions": "\n".join(
            filter(None, [theirs.get("env_instruction"), hint])
        ).strip(),
    }


def _board(config: dict[str, Any], boxes: int) -> dict[str, Any]:
    rows, columns = config.pop("dim_room", None) or (6, 6)
    options: dict[str, Any] = {"size": [config.pop("dim_x", rows), config.pop("dim_y", columns)]}
    if depth := config.pop("search_depth", None):  # It only caps how hard a board can be.
        options["solution_length"] = [1, min(depth, _MOVES_PER_BOX * boxes)]
    if symbols := config.pop("grid_lookup", None):
        by_code = {int(code): symbol for code, symbol in symbols.items()}
        options["symbols"] = "".join(str(by_code[code]) for code in range(7))
    return options
