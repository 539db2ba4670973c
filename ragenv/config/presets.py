"""What `--env NAME` stands for, and the settings of the commands that only play."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from ragenv.config.commands import as_words
from ragenv.config.families import FAMILIES
from ragenv.config.giving_way import IN_PLAYING, give_way
from ragenv.config.loader import (
    PRESETS,
    Layer,
    merge,
    names_in,
    nest,
    read_layer,
)
from ragenv.config.own_tasks import AGENT_ENV, AGENT_PRESET, check_own_tasks
from ragenv.config.settings import ContextSettings, EnvSettings, JudgeSettings, TurnSettings
from ragenv.config.storable import StorableSettings
from ragenv.errors import UsageError, suggest
from ragenv.user.code import current_user_code

logger = logging.getLogger(__name__)

PROFILES = PRESETS / "profiles"

_GYMNASIUM_ID = re.compile(r"(?:.*[:/])?(.+)-v\d+|.*[:/](.+)")


class PlaySettings(StorableSettings):
    envs: dict[str, EnvSettings] = Field(min_length=1)
    turn: TurnSettings = TurnSettings()
    context: ContextSettings = ContextSettings()
    custom: dict[str, Any] = Field(default_factory=dict)
    judge: JudgeSettings | None = None

    @property
    def has_own_agent(self) -> bool:
        return any(env.id == AGENT_ENV for env in self.envs.values())

    @model_validator(mode="after")
    def _own_tasks_work(self) -> Self:
        check_own_tasks(self.envs, self.context, self.judge)
        return self

    def only_tag(self) -> str:
        if len(self.envs) > 1:
            raise UsageError(f"This takes one environment, not {', '.join(self.envs)}.")
        return next(iter(self.envs))


def path_argument(name: str, value: object) -> str:
    """A Python argument that must be a name or a path, as text."""
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a name or a path, not of type {type(value).__name__}.")
    return str(os.fspath(value))


def python_settings(settings: Mapping[str, Any] | None) -> Layer:
    """The `settings` argument of `train` or `evaluate` as nested, plain data."""
    if settings is None:
        return {}
    if not isinstance(settings, Mapping) or not all(isinstance(key, str) for key in settings):
        raise UsageError('settings must map names to values, as {"turn.max_turns": 3} does.')
    return nest(current_user_code().as_data(settings))


def task_arguments(
    env: str | type | None, agent: object, agent_command: object, dataset: object
) -> tuple[str | type | None, Layer]:
    """The environment and the settings that these arguments of `train` or `evaluate` stand for."""
    options = {} if dataset is None else {"dataset": dataset}
    if agent is not None or agent_command is not None:
        if env not in (None, AGENT_PRESET):
            raise UsageError("An agent plays the rows of --dataset, so it takes no --env.")
        env = AGENT_PRESET
        options |= {"agent": agent, "command": as_words(agent_command)}
    return env, python_settings({"options": options}) if options else {}


def standard_tags() -> Layer:
    tags: Layer = read_layer(PRESETS / "parts" / "tags.yaml")["envs"]
    return tags


def env_layer(env: str, profiles: Sequence[str]) -> Layer:
    """The settings of a preset, `FAMILY/MEMBER`, a standard tag, a Gymnasium id or a class."""
    if env in names_in(PRESETS):
        return read_layer(PRESETS / f"{env}.yaml", profiles)
    if env in (tags := standard_tags()):
        return {"envs": {env: tags[env]}}
    family, _, member = env.partition("/")
    family = family.replace("-", "_")  # As the library and its extra are spelt.
    if family in FAMILIES and member and ":" not in member:
        chosen = {"envs": {family: {"options": {FAMILIES[family].option: member}}}}
        preset = "parts/textworld_challenge" if family == "textworld" else family
        return merge([read_layer(PRESETS / f"{preset}.yaml", profiles), chosen])
    if env.endswith(".py"):
        raise UsageError(f"Add the class or the id that the file defines, as in {env}:MyEnv-v0.")
    if gymnasium_id := _GYMNASIUM_ID.fullmatch(env):
        layer: Layer = {"envs": {gymnasium_id[1] or gymnasium_id[2]: {"id": env}}}
        # In an unknown environment, each action may depend on the observation before it.
        stepwise = {"turn": {"max_actions": 1, "max_turns": EnvSettings(id=env).max_actions}}
        return layer if env.startswith("ragenv/") else layer | stepwise
    raise UsageError(f"Unknown preset '{env}'. {suggest(env, [*names_in(PRESETS), *tags])}")


def profile_chain(profile: str) -> list[str]:
    """The `profiles:` sections that apply, later ones winning."""
    if profile not in (known := names_in(PROFILES)):
        raise UsageError(f"Unknown profile '{profile}'. {suggest(profile, known)}")
    return ["laptop", profile] if profile == "tiny" else [profile]


def completed(layer: Layer) -> Layer:
    """Add the standard tags that are named but not defined, and apply the `options` shorthand."""
    layer, envs = dict(layer), layer.get("envs") or {}
    if not isinstance(envs, dict):
        return layer
    named = [tag for stream in ("train", "val") for tag in _tags(layer.get(stream))]
    if wanted := [tag for tag in (*envs, *named) if "id" not in _mapping(envs.get(tag))]:
        standard = standard_tags()
        envs = merge([{tag: standard[tag] for tag in wanted if tag in standard}, envs])
    if "options" in layer:
        played = list(dict.fromkeys(named or envs))
        if len(played) != 1:
            raise UsageError("options.KEY needs exactly one environment; use envs.TAG.options.KEY.")
        envs = merge([envs, {played[0]: {"options": layer.pop("options")}}])
    return {**layer, "envs": envs}


def play_settings(
    env: str | None,
    given: Layer | None = None,
    *,
    config: Path | None = None,
    profile: str = "gpu",
    stored: Layer | None = None,
) -> PlaySettings:
    """The settings for playing `env`. Whatever the files say about training is left out.

    Later wins: profile, preset, what a trained model has `stored`, `config`, and what is `given`.
    """
    given = given or {}
    chain = profile_chain(profile)
    own = read_layer(config, chain) if config else {}
    env = env or own.get("env")
    if not (env or stored or "envs" in own):
        raise UsageError(f"Name an environment. Presets: {', '.join(names_in(PRESETS))}.")
    base = [read_layer(PROFILES / f"{profile}.yaml"), env_layer(env, chain) if env else {}]
    files = merge([*map(_as_in_validation, base), stored or {}, _as_in_validation(own)])
    PlaySettings.refuse_unknown(given.keys() - {"options"})
    defaults = PlaySettings.model_construct(envs={}).model_dump(mode="json")
    merged = completed(merge([files, given]))
    played = _tags(merged.get("val")) or _tags(merged.get("train"))
    if played and isinstance(merged["envs"], dict):
        merged["envs"] = {tag: each for tag, each in merged["envs"].items() if tag in played}
    merged, notes = give_way(merged, merge([own, given]), defaults, IN_PLAYING)
    for note in notes:
        logger.warning("%s", note)
    kept = {key: merged[key] for key in PlaySettings.model_fields if key in merged}
    return PlaySettings.from_layer(kept, defaults)


def _as_in_validation(layer: Layer) -> Layer:
    """Training may keep its episodes short. Any other play gets as many turns as validation."""
    max_turns = _mapping(layer.get("val")).get("max_turns")
    return merge([layer, {"turn": {"max_turns": max_turns}}]) if max_turns else layer


def _tags(stream: object) -> list[str]:
    tags = _mapping(stream).get("tags")
    return [str(tag) for tag in tags] if isinstance(tags, list) else []


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
