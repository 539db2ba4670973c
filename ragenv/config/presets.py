"""Reads what `--env`, `--recipe`, `--profile` and `--config` name.

ragenv's own files are in `envs_configs/`. A preset is a task that names one recipe for every model.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import gymnasium

from ragenv.config.families import FAMILIES
from ragenv.config.loader import (
    PRESETS,
    Layer,
    is_yaml,
    merge,
    names_in,
    nest,
    read_files,
    read_layer,
)
from ragenv.config.settings import GYM_ENV, EnvSettings
from ragenv.errors import UsageError, suggest
from ragenv.user.environments import MINIGRID_PREFIXES

PROFILES, RECIPES = PRESETS / "profiles", PRESETS / "recipes"

ADD_ONS = ("all_groups", "from_scratch", "grpo", "mixed_scores")
"""The recipes that only change a few settings of another."""

GYM_TASK_OPTIONS = ("env", "max_episode_steps")

_GYMNASIUM_ID = re.compile(r"(?:.*[:/])?(.+)-v\d+|.*[:/](.+)")
_GYM_ACTIONS = 100
_NOT_OF_A_RECIPE = {"env", "envs", "options", "profile", "recipe"}


class Layers(NamedTuple):
    """Settings that are not yet merged. The user's win, and only the defaults ever give way."""

    defaults: Layer
    user: Layer


def standard_tags() -> Layer:
    tags: Layer = read_layer(PRESETS / "parts" / "tags.yaml")["envs"]
    return tags


def read_task(env: str, options: Layer | None = None) -> Layer:
    """The settings of a task's name, `FAMILY/MEMBER`, a standard tag, a Gymnasium id or a class.

    `options` are the user's. Those in `GYM_TASK_OPTIONS` shape a task of `ragenv/Gym-v0`.
    """
    if env in names_in(PRESETS):
        return read_layer(PRESETS / f"{env}.yaml")
    if env in (tags := standard_tags()):
        return {"envs": {env: tags[env]}, "recipe": {"pretrained": "starpo_s"}}
    family, _, member = env.partition("/")
    family = family.replace("-", "_")  # As the library and its extra are spelt.
    if family in FAMILIES and member and ":" not in member:
        chosen = {"envs": {family: {"options": {FAMILIES[family].option: member}}}}
        task = "parts/textworld_challenge" if family == "textworld" else family
        return merge([read_layer(PRESETS / f"{task}.yaml"), chosen])
    if env.endswith(".py"):
        raise UsageError(f"Add the class or the id that the file defines, as in {env}:MyEnv-v0.")
    if gymnasium_id := _GYMNASIUM_ID.fullmatch(env):
        tag = gymnasium_id[1] or gymnasium_id[2]
        layer: Layer = {"envs": {tag: {"id": env}}}
        if env == GYM_ENV or known_game(env):
            return merge([layer, _gym_task(tag, env, options or {})])
        # In an unknown environment, each action may depend on the observation before it.
        stepwise = {"turn": {"max_actions": 1, "max_turns": EnvSettings(id=env).max_actions}}
        return layer if env.startswith("ragenv/") else layer | stepwise
    raise UsageError(f"Unknown task '{env}'. {suggest(env, [*names_in(PRESETS), *tags])}")


def known_game(env: str) -> str | None:
    """The game's name, if the id is one of Gymnasium's own or of minigrid's. Nothing is imported."""
    source, _, name = env.rpartition(":")
    entry_point = getattr(gymnasium.registry.get(name), "entry_point", None)
    is_known = name.startswith(MINIGRID_PREFIXES) or str(entry_point).startswith("gymnasium.envs.")
    return name.partition("-")[0] if is_known and source in ("", "minigrid") else None


def _gym_task(tag: str, env: str, options: Layer) -> Layer:
    """The task of playing `env` through `ragenv/Gym-v0`, under that tag."""
    env = str(options.get("env")) if env == GYM_ENV else env
    task = read_layer(PRESETS / "parts" / "gym.yaml")
    game = task.pop("games").get(known_game(env), {})
    own_limit = getattr(gymnasium.registry.get(env), "max_episode_steps", None)
    max_actions = game.pop("max_actions", own_limit or _GYM_ACTIONS)
    if isinstance(asked := options.get("max_episode_steps"), int) and asked > 0:
        max_actions = asked
    unread = {"if_random_weights": {"envs": {tag: {"instructions": ""}}}}  # It cannot read them.
    return merge([task, game, unread, {"envs": {tag: {"max_actions": max_actions}}}])


def read_recipe(recipe: str) -> Layers:
    """The settings of a recipe's name, of a YAML file, or of several of those joined by `+`."""
    known, files = names_in(RECIPES), []
    for name in [recipe] if Path(recipe).is_file() else recipe.split("+"):
        if name not in known and not is_yaml(name):
            raise UsageError(f"Unknown recipe '{name}'. {suggest(name, known)}")
        path = RECIPES / f"{name}.yaml" if name in known else Path(name)
        own = read_files(path, folders=(RECIPES, PRESETS))
        if own != read_files(path, names_in(PROFILES), (RECIPES, PRESETS)):
            raise UsageError(
                f"The recipe {name} is the same on every machine, so it takes no profiles."
            )
        files += own
    layers = _by_author(files)
    if misplaced := _NOT_OF_A_RECIPE & merge(layers).keys():
        raise UsageError(f"The recipe {recipe} cannot set {min(misplaced)}. Use --config for that.")
    return layers


def read_profile(profile: str) -> Layer:
    if profile not in (known := names_in(PROFILES)):
        raise UsageError(f"Unknown profile '{profile}'. Choose one of {', '.join(known)}.")
    return read_layer(PROFILES / f"{profile}.yaml")


def read_config(path: Path | None, profile: str | None = None) -> Layers:
    """The user's file, with its `profiles:` sections for `profile`, and the tasks that it includes."""
    sections = ["laptop", profile] if profile == "tiny" else [profile]
    files = read_files(path, sections) if path else []
    for file, layer in files:
        if file.parent == RECIPES:
            raise UsageError(f"{path}: name a recipe as 'recipe: NAME', and not under defaults.")
        if isinstance(recipe := layer.get("recipe"), str) and "format_version" not in layer:
            layer["recipe"] = "+".join(_beside(file, name) for name in recipe.split("+"))
    return _by_author(files)


def _beside(file: Path, name: str) -> str:
    """The path of a recipe that lies beside the `file` which names it. Any other name stays as it is."""
    path = file.parent / name
    return str(path) if is_yaml(name) and path.is_file() else name


def _by_author(files: Sequence[tuple[Path, Layer]]) -> Layers:
    shipped = merge(layer for file, layer in files if file.is_relative_to(PRESETS))
    own = merge(nest(layer) for file, layer in files if not file.is_relative_to(PRESETS))
    return Layers(shipped, own)
