"""Translates an entry of RAGEN's `custom_envs` into one of `envs`."""

from typing import Any

from ragenv.config.validation import Mistakes
from ragenv.errors import suggest

TAGS = "custom_envs"

# fmt: off
_OPTIONS = {
    "sokoban": {"num_boxes": "num_boxes", "max_steps": "max_steps"},
    "frozen_lake": {"size": "size", "p": "ice", "is_slippery": "slippery", "success_rate": "success_rate"},
    "bandit": {
        "lo_arm_name": "low_arm", "hi_arm_name": "high_arm", "lo_arm_score": "low_reward",
        "hi_arm_hiscore": "high_reward", "hi_arm_hiscore_prob": "high_chance",
    },
    "countdown": {"train_path": "dataset", "max_instances": "max_rows"},
    "alfworld": {"score": "win_reward"},
}
_NAMES = {
    "sokoban": "Sokoban", "frozen_lake": "FrozenLake", "bandit": "Bandit", "countdown": "Countdown",
    "alfworld": "ALFWorld",
}
_VAL_ROOMS = {"eval_in_distribution": "seen", "eval_out_of_distribution": "unseen"}
_OBSERVATIONS = {"grid": "compact", "coord": "coordinates", "grid_coord": "coordinates_and_grid"}
# As in RAGEN, a steady occupation stands against a risky one, and the two splits share no name.
_ARM_PAIRS = {
    "train": [
        ["Auditor", "Prospector"], ["Dentist", "Novelist"], ["Plumber", "Speculator"],
        ["Notary", "Inventor"], ["Baker", "Gambler"], ["Surveyor", "Actor"],
    ],
    "test": [["Optician", "Poet"], ["Electrician", "Racer"], ["Registrar", "Adventurer"]],
}
# fmt: on
_THREADING_KEYS = ("parallel_friendly", "max_workers")
_TAG_KEYS = ("env_type", "max_actions_per_traj", "env_instruction", "max_tokens", "env_config")
_MOVES_PER_BOX = 10


def translate_tag(tag: str, foreign: Any, no_effect: dict[str, list[str]]) -> dict[str, Any]:
    """`no_effect` gains the keys that do nothing here, under the reason."""
    mistakes: list[str] = []
    try:
        native = _translate(f"{TAGS}.{tag}", dict(foreign), no_effect, mistakes)
    except (ValueError, TypeError, KeyError) as error:
        mistakes.append(str(error))
    if mistakes:
        raise Mistakes(f"{TAGS}.{tag}: {mistake}" for mistake in mistakes)
    return native


def _translate(
    place: str, foreign: dict[str, Any], no_effect: dict[str, list[str]], mistakes: list[str]
) -> dict[str, Any]:
    for key in foreign:
        if key in _THREADING_KEYS:
            no_effect["episodes never wait for one another"].append(f"{place}.{key}")
        elif key not in _TAG_KEYS:
            mistakes.append(f"unknown key '{key}'. {suggest(key, _TAG_KEYS)}")
    kind = foreign.get("env_type")
    config = dict(foreign.get("env_config") or {})  # Each key is removed as it is read.
    if kind not in _OPTIONS:
        raise ValueError(f"ragenv has no environment of type {kind}; it has {', '.join(_OPTIONS)}.")
    shows_images = _chosen(config, "render_mode", {"text": False, "rgb_array": True}, "text")
    if config.pop("grid_vocab", None):
        no_effect["the legend follows the symbols"].append(f"{place}.grid_vocab")
    options = {name: config.pop(key) for key, name in _OPTIONS[kind].items() if key in config}
    if kind == "sokoban":
        options |= _sokoban_options(config, options.get("num_boxes", 1))
    if kind in ("sokoban", "frozen_lake"):
        options["observation"] = _chosen(config, "observation_format", _OBSERVATIONS, "grid")
    if shows_images:
        options["observation"] = "image"
    if kind == "bandit" and "split" in config:
        options["arm_pairs"] = _chosen(config, "split", _ARM_PAIRS, "train")
    if kind == "alfworld":
        options = _alfworld_options(config) | options
    if "dataset" not in options:
        options.pop("max_rows", None)
    if not options.get("slippery", True):
        options.pop("success_rate", None)
    mistakes += [f"unknown key env_config.{key}. {suggest(key, _OPTIONS[kind])}" for key in config]
    hint = foreign.get("max_tokens") and f"Keep each reply under {foreign['max_tokens']} tokens."
    instructions = [foreign.get("env_instruction"), hint]
    return {
        "id": f"ragenv/{_NAMES[kind]}-v0",
        "options": options,
        "max_actions": foreign.get("max_actions_per_traj", 10),
        "extra_instructions": "\n".join(line for line in instructions if line).strip(),
    }


def _chosen(config: dict[str, Any], key: str, choices: dict[str, Any], default: str) -> Any:
    if (name := config.pop(key, default)) not in choices:
        raise ValueError(f"{key} must be one of {', '.join(choices)}.")
    return choices[name]


def _alfworld_options(config: dict[str, Any]) -> dict[str, Any]:
    if config.pop("config_file", None):
        raise ValueError("ragenv reads no config_file. Give the games' folder as options.games.")
    rooms = _chosen(config, "eval_dataset", _VAL_ROOMS, "eval_in_distribution")
    return {"win_reward": 10, "val_rooms": rooms}


def _sokoban_options(config: dict[str, Any], boxes: int) -> dict[str, Any]:
    rows, columns = config.pop("dim_room", None) or (6, 6)
    options: dict[str, Any] = {"size": [config.pop("dim_x", rows), config.pop("dim_y", columns)]}
    if depth := config.pop("search_depth", None):  # It only caps how hard a board can be.
        options["solution_length"] = [1, min(depth, _MOVES_PER_BOX * boxes)]
    if symbols := config.pop("grid_lookup", None):
        by_code = {int(code): symbol for code, symbol in symbols.items()}
        options["symbols"] = "".join(str(by_code[code]) for code in range(7))
    return options
