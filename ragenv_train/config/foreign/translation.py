"""Separates other trainers' keys ("theirs") from ragenv's ("ours"), and applies the table to theirs."""

import contextlib
import fnmatch
from collections import defaultdict
from typing import Any, NamedTuple

from ragenv.config.loader import Layer, flatten, interpolate, merge, nest
from ragenv.config.presets import env_layer
from ragenv.config.validation import MAX_MISTAKES, UNKNOWN, Mistakes
from ragenv.errors import UsageError, suggest
from ragenv_train.config.foreign.ragen_envs import TAGS, translate_tag
from ragenv_train.config.foreign.rules import ENV, NoEffect, Theirs, apply_rule
from ragenv_train.config.foreign.table import MODEL_KEYS, TABLE, VERL_DEFAULTS, implied_env
from ragenv_train.config.settings import RunSettings

_RAGEN_LORA_RANK = 64
_TABLE_ORDER = {entry: place for place, entry in enumerate(TABLE)}
_THEIR_SECTIONS = {key.split(".")[0] for key in TABLE if "." in key} - {*RunSettings.model_fields}


class Translation(NamedTuple):
    layer: Layer
    notes: list[str]
    """They list the keys that have no effect."""
    mistakes: list[str]
    """Each unknown key of theirs, and each that asks for what ragenv lacks."""


class UserSettings:
    """A file and the overrides on top of it. Within each, our keys win over theirs."""

    def __init__(self, file: Layer, overrides: Layer) -> None:
        self._their_file, self._our_file, unknown_in_file = _separate(file)
        self._their_overrides, self._our_overrides, unknown = _separate(overrides)
        self._unknown = [*unknown_in_file, *unknown]
        # Merged before `${}` is resolved, so an override reaches the keys that refer to it.
        self._theirs = merge([self._their_file, self._their_overrides])
        self.ours = merge([self._our_file, self._our_overrides])
        env = self.ours.get("env")
        if env is None and "envs" not in self.ours:
            env = implied_env(flatten(self._theirs))
        self.env = None if env is None else str(env)

    def ours_and_model_name(self) -> Layer:
        """What decides the profile. It cannot wait for `translate`, which depends on the profile."""
        name = Theirs(flatten(self._interpolated(self._theirs)), {}).first(*MODEL_KEYS)
        model = {"model": {"name": name}} if name else {}
        if flatten(self._their_overrides).keys().isdisjoint(MODEL_KEYS):
            return merge([model, self.ours])
        return merge([self._our_file, model, self._our_overrides])

    def translate(self, below: Layer) -> Translation:
        """All of it in our keys, to go on top of `below`."""
        # With --env, their keys adjust that preset. Without, they describe a run of their trainer's.
        preset = flatten(merge([below, self.ours])) if "env" in self.ours else {}
        translated, notes, mistakes = self._apply_table(self._theirs, preset)
        env = {"env": self.env} if self.env else {}
        layer = merge([env, nest(translated), self._our_file, self._our_overrides])
        if self._their_overrides and layer != merge([layer, nest(translated), self._our_overrides]):
            # Our keys in the file hide some of theirs. What their overrides changed must still win.
            from_file: Layer = {}
            with contextlib.suppress(UsageError):  # The file may be incomplete by itself.
                from_file = self._apply_table(self._their_file, preset).layer
            changed = dict(item for item in translated.items() if item not in from_file.items())
            layer = merge([layer, nest(changed), self._our_overrides])
        if flatten(self._theirs).get("lora.enabled") is True and not _lora(layer)["rank"]:
            layer = merge([layer, {"lora": {"rank": _RAGEN_LORA_RANK}}])
        unknown = [
            f"{UNKNOWN} '{key}'. {suggest(key, TABLE, list_all=False)}".rstrip()
            for key in self._unknown[:MAX_MISTAKES]
        ]
        return Translation(layer, notes, unknown + mistakes)

    def _apply_table(self, layer: Layer, preset: Layer) -> Translation:
        resolved = self._interpolated(layer)
        tags = resolved.pop(TAGS, None) or {}
        written = flatten(layer)  # This leaves out the defaults, and references to whole sections.
        theirs = Theirs({k: v for k, v in flatten(resolved).items() if k in written}, preset)
        ours: dict[str, Any] = {}
        no_effect = defaultdict[str, list[str]](list)
        mistakes = []
        for key in sorted(theirs, key=lambda key: _TABLE_ORDER[_entry(key)]):
            rule = TABLE[_entry(key)]
            if isinstance(rule, NoEffect):
                no_effect[rule.reason].append(key)
            elif theirs[key] not in (None, ""):
                try:
                    settings = apply_rule(rule, theirs[key], theirs)
                except ValueError as error:
                    mistakes.append(f"{key}={theirs[key]!r}: {error}")
                    continue
                except (TypeError, AttributeError):
                    mistakes.append(f"{key}={theirs[key]!r}: the value is of the wrong type.")
                    continue
                ours |= settings or {}
                if settings is None:
                    no_effect["what they adjust is off or not given"].append(key)
        for tag in dict.fromkeys(
            [*ours.get("train.tags", ()), *ours.get("val.tags", ()), self.env]
        ):
            if tag and tag in tags:
                try:
                    ours[f"envs.{tag}"] = translate_tag(tag, tags[tag], no_effect)
                except Mistakes as error:
                    mistakes += error.lines
        notes = [f"No effect, as {why}: {', '.join(keys)}." for why, keys in no_effect.items()]
        with_tags = {self._with_env_tag(key): value for key, value in ours.items()}
        return Translation(with_tags, notes, mistakes)

    def _interpolated(self, layer: Layer) -> Layer:
        return interpolate(layer, {**VERL_DEFAULTS, "lora": _lora(self.ours)}) if layer else {}

    def _with_env_tag(self, key: str) -> str:
        """`<env>.max_actions` -> `envs.sokoban.max_actions`."""
        if not key.startswith(ENV):
            return key
        key = key.removeprefix(ENV)
        envs = self.ours.get("envs") if self.env is None else env_layer(self.env, [])["envs"]
        if not isinstance(envs, dict) or len(envs) != 1:
            raise UsageError(f"{key} is set for one environment: give it with --env.")
        return f"envs.{next(iter(envs))}.{key}"


def _lora(ours: Layer) -> Layer:
    """The `lora` section with its defaults. RAGEN has the same keys, and refers to them."""
    defaults = {"rank": 0, "alpha": None, "target_modules": None}
    return defaults | ours["lora"] if isinstance(ours.get("lora"), dict) else defaults


def _entry(key: str) -> str:
    """The name or pattern under which the table lists `key`; empty if there is none."""
    if key in TABLE:
        return key
    return next((entry for entry in TABLE if "*" in entry and fnmatch.fnmatchcase(key, entry)), "")


def _separate(layer: Layer) -> tuple[Layer, Layer, list[str]]:
    """Their keys, ours, and the unknown ones in their sections. Other unknown keys count as ours."""
    layer = nest({str(key): value for key, value in layer.items()})
    # The user chooses the names inside these two, so they are not looked up in the table.
    tags = {TAGS: layer.pop(TAGS)} if TAGS in layer else {}
    custom = {"custom": layer.pop("custom")} if "custom" in layer else {}
    theirs, ours, unknown = {}, {}, []
    for key, value in flatten(layer).items():
        if _entry(key):
            theirs[key] = value
        elif key.split(".")[0] not in _THEIR_SECTIONS:
            ours[key] = value
        elif value not in (None, {}):
            unknown.append(key)
    if theirs or tags:
        return nest(theirs) | tags, nest(ours) | custom, unknown
    # Flattening and nesting again would split a tag such as `maze.v2`.
    return {}, {key: layer[key] for key in nest(ours)} | custom, unknown
