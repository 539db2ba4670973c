"""Translates an entry of RAGEN's `custom_envs` into one of `envs`."""

from typing import Any

from ragenv.errors import UsageError, suggest

TAGS = "custom_envs"

_OPTIONS = {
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


def translate_tag(tag: str, theirs: Any, no_effect: dict[str, list[str]]) -> dict[str, Any]:
    """`no_effect` gains the keys that do nothing here, under the reason."""
    try:
        return _translate(tag, dict(theirs), no_effect)
    except (ValueError, TypeError, KeyError) as error:
        raise UsageError(f"{TAGS}.{tag}: {error}") from None


def _translate(tag: str, theirs: dict[str, Any], no_effect: dict[str, list[str]]) -> dict[str, Any]:
    if unknown := [key for key in theirs if key not in _TAG_KEYS]:
        raise ValueError(f"unknown key '{unknown[0]}'. {suggest(unknown[0], _TAG_KEYS)}")
    kind = theirs.get("env_type")
    config = dict(theirs.get("env_config") or {})  # Each key is removed as it is read.
    if kind not in _OPTIONS:
        raise ValueError(f"ragenv has no environment of type {kind}; it has {', '.join(_OPTIONS)}.")
    if config.pop("render_mode", "text") != "text":
        raise ValueError("only text observations can be trained on.")
    if config.pop("grid_vocab", None):
        no_effect["the legend follows the symbols"].append(f"{TAGS}.{tag}.grid_vocab")
    options = {name: config.pop(key) for key, name in _OPTIONS[kind].items() if key in config}
    if kind == "sokoban":
        options |= _sokoban_options(config, options.get("num_boxes", 1))
    if kind in ("sokoban", "frozen_lake"):
        options["observation"] = "compact"
    if "dataset" not in options:
        options.pop("max_rows", None)
    if config:
        key = next(iter(config))
        raise ValueError(f"unknown key env_config.{key}. {suggest(key, _OPTIONS[kind])}")
    hint = theirs.get("max_tokens") and f"Keep each reply under {theirs['max_tokens']} tokens."
    instructions = [theirs.get("env_instruction"), hint]
    return {
        "id": f"ragenv/{kind.title().replace('_', '')}-v0",  # frozen_lake -> FrozenLake
        "options": options,
        "max_actions": theirs.get("max_actions_per_traj", 10),
        "extra_instructions": "\n".join(line for line in instructions if line).strip(),
    }


def _sokoban_options(config: dict[str, Any], boxes: int) -> dict[str, Any]:
    rows, columns = config.pop("dim_room", None) or (6, 6)
    options: dict[str, Any] = {"size": [config.pop("dim_x", rows), config.pop("dim_y", columns)]}
    if depth := config.pop("search_depth", None):  # It only caps how hard a board can be.
        options["solution_length"] = [1, min(depth, _MOVES_PER_BOX * boxes)]
    if symbols := config.pop("grid_lookup", None):
        by_code = {int(code): symbol for code, symbol in symbols.items()}
        options["symbols"] = "".join(str(by_code[code]) for code in range(7))
    return options
