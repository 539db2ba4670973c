"""Separates other trainers' keys from ragenv's own, and applies the table to them."""

import fnmatch
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ragenv.config.loader import Layer, flatten, interpolate, merge, nest, read_layer
from ragenv.config.presets import env_layer
from ragenv.errors import UsageError, suggest
from ragenv.textfiles import read_text
from ragenv_train.config.foreign.ragen_envs import translate_tags
from ragenv_train.config.foreign.rules import ENV, Function, Ours, Plumbing, Theirs
from ragenv_train.config.foreign.table import TABLE, VERL_DEFAULTS, implied_env
from ragenv_train.config.settings import RunSettings

_TAGS = "custom_envs"
_RAGEN_RANK = 64
_PATTERNS = [key for key in TABLE if "*" in key]
_OWN_SECTIONS = {*RunSettings.model_fields, "options"}


def read_config(path: Path, profiles: Sequence[str] = ()) -> Layer:
    if path.suffix.lower() != ".toml":
        # RAGEN's files include verl's defaults by a link, and ragenv's defaults stand in for them.
        return read_layer(path, profiles, skipped={"ppo_trainer"})
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None


class Translation:
    """A file with overrides on top, as one `layer` of ragenv's own keys.

    An override under a foreign name also reaches every key of the file that refers to it.
    """

    def __init__(self, file: Layer, given: Layer, below: Layer | None = None) -> None:
        (their_file, own_file), (their_given, own_given) = _separate(file), _separate(given)
        self.own = merge([own_file, own_given])
        # With --env, their keys adjust that preset. Without, they describe a run of their trainer's.
        self._below = flatten(merge([below or {}, self.own])) if "env" in self.own else {}
        self.notes: list[str] = []
        """The keys that have no effect here, with the reason."""
        both = merge([their_file, their_given])
        self.env: str | None = self.own.get("env")
        if self.env is None and "envs" not in self.own:
            self.env = implied_env(flatten(both))
        self.env = None if self.env is None else str(self.env)
        final = self._translate(both)
        try:
            notes, before = self.notes, self._translate(their_file) if their_given else final
        except UsageError:  # The overrides supply what the file lacks.
            before = {}
        self.notes = notes
        overridden = {
            key: value for key, value in final.items() if (key, value) not in before.items()
        }
        implied = {"env": self.env} if self.env else {}
        self.layer = merge([implied, nest(final), own_file, nest(overridden), own_given])
        if flatten(both).get("lora.enabled") is True and not _lora(self.layer)["rank"]:
            self.layer = merge([self.layer, {"lora": {"rank": _RAGEN_RANK}}])

    def _translate(self, layer: Layer) -> dict[str, Any]:
        if not layer:
            return {}
        given = flatten(layer).keys()  # A reference to a whole section is not looked into.
        resolved = interpolate(layer, merge([VERL_DEFAULTS, {"lora": _lora(self.own)}]))
        tags = resolved.pop(_TAGS, None) or {}
        theirs = Theirs({key: value for key, value in flatten(resolved).items() if key in given})
        theirs.below = self._below
        ours: dict[str, Any] = {}
        idle: dict[str, list[str]] = {}
        for key in sorted(theirs, key=lambda key: list(TABLE).index(_entry(key) or "")):
            rule = TABLE[_entry(key) or ""]
            if isinstance(rule, Plumbing):
                idle.setdefault(rule.reason, []).append(key)
            elif theirs[key] not in (None, ""):
                found = _apply(key, rule, theirs)
                ours |= found or {}
                if found is None:
                    idle.setdefault("what they adjust is off or not given", []).append(key)
        selected = [*ours.get("train.tags", ()), *ours.get("val.tags", ()), self.env]
        ours |= translate_tags(tags, [tag for tag in selected if tag], idle)
        self.notes = [f"No effect, as {why}: {', '.join(keys)}." for why, keys in idle.items()]
        return {self._placed(key): value for key, value in ours.items()}

    def _placed(self, key: str) -> str:
        if not key.startswith(ENV):
            return key
        envs = self.own.get("envs") if self.env is None else env_layer(self.env, [])["envs"]
        if not isinstance(envs, dict) or len(envs) != 1:
            raise UsageError(
                f"{key.removeprefix(ENV)} is set for one environment: give it with --env."
            )
        return f"envs.{next(iter(envs))}.{key.removeprefix(ENV)}"


def _apply(key: str, rule: str | Function, theirs: Theirs) -> Ours | None:
    if isinstance(rule, str):
        return dict.fromkeys(rule.split(), theirs[key])
    try:
        return rule(theirs[key], theirs)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{key}={theirs[key]!r}: {error}") from None


def _lora(own: Layer) -> Layer:
    """RAGEN's `lora` keys are also ragenv's, and its other keys refer to them."""
    given = own.get("lora")
    return {"rank": 0, "alpha": None, "target_modules": None} | (
        given if isinstance(given, dict) else {}
    )


def _entry(key: str) -> str | None:
    if key in TABLE:
        return key
    return next((pattern for pattern in _PATTERNS if fnmatch.fnmatchcase(key, pattern)), None)


def _separate(layer: Layer) -> tuple[Layer, Layer]:
    """Theirs and ours. An unknown key counts as ours, to be refused there, unless it looks theirs."""
    theirs, own = {}, {}
    for key, value in flatten({k: v for k, v in layer.items() if k != _TAGS}).items():
        section = key.partition(".")[0]
        if _entry(key):
            theirs[key] = value
        elif section not in _OWN_SECTIONS and any(
            re.match(rf"{re.escape(section)}\.", k) for k in TABLE
        ):
            if value not in (None, {}):
                raise UsageError(f"Unknown setting '{key}'. {suggest(key, TABLE, list_all=False)}")
        else:
            own[key] = value
    tags = {_TAGS: layer[_TAGS]} if _TAGS in layer else {}
    if not theirs and not tags:
        return {}, {key: value for key, value in layer.items() if key in nest(own)}
    return nest(theirs) | tags, nest(own)
