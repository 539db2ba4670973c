"""What a run takes over from a model that ragenv trained: its profile, reply format and splits."""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

from ragenv.config.loader import Layer, Reference, escape, read_layer
from ragenv.config.references import KeyPath, leaves, map_leaves, unresolved
from ragenv.config.trained import trained_with
from ragenv.files.runs import PROMPT_FORMAT_FILE, read_prompt_format
from ragenv_train.config.models import RANDOM_MODELS
from ragenv_train.config.settings import RunSettings

_REPLY_FORMAT = ("dialect", "think", "restrict_actions", "action_separator")
_NOT_OF_THE_PROMPT = ("chat_template", "train_on")
_PROMPT_OF_ENV = ("instructions", "extra_instructions", "turn", "context")
_OF_A_TURN = ("max_actions", "min_turns", "force_last_answer", "call_tool_first")


class Inherited(NamedTuple):
    profile: str
    settings: Layer
    """At least `envs`, `turn` and `context`."""

    def layer(self, preset: Layer, envs: Layer) -> Layer:
        """What goes on top of `preset`, whose defaults are filled in, for a run that plays `envs`."""
        own = {tag: self._same_env(tag, env) for tag, env in envs.items()}
        kept = {tag: _format_of_env(env, envs[tag]) for tag, env in own.items() if env}
        if len(kept) < len(envs):
            return {"envs": kept, **self._for_other_env(preset)}
        for tag, env in own.items():
            if env and env is self.settings["envs"].get(tag):  # A variant has rules of its own.
                kept[tag] |= {key: env[key] for key in _PROMPT_OF_ENV}
        context, turn = self.settings["context"], self.settings["turn"]
        layer: Layer = {
            "envs": kept,
            "context": {key: context[key] for key in context if key not in _NOT_OF_THE_PROMPT},
            "turn": {key: turn[key] for key in _OF_A_TURN},
        }
        # The format may need more room than the preset gives, and the task more than the model had.
        layer["context"]["max_tokens"] = max(context["max_tokens"], preset["context"]["max_tokens"])
        if not preset["val"]["max_turns"]:  # Otherwise the model has stored validation's limit.
            layer["turn"]["max_turns"] = max(turn["max_turns"], preset["turn"]["max_turns"])
        return layer

    def changes(self, settings: RunSettings) -> list[str]:
        """How the reply format of `settings` differs from the one that was inherited."""
        before = self.settings["context"]
        return [
            f"context.{key}: {before[key]} -> {now}"
            for key in _REPLY_FORMAT
            if (now := getattr(settings.context, key)) != before[key]
        ]

    def _same_env(self, tag: str, env: Any) -> Layer | None:
        """The stored environment of the same kind, by preference the one with the same tag."""
        stored = self.settings["envs"]
        candidates = [stored[tag]] if tag in stored else []
        kind = str(env.get("id") if isinstance(env, dict) else None).rpartition(":")[2]
        alike = (e for e in [*candidates, *stored.values()] if e["id"].rpartition(":")[2] == kind)
        return next(alike, None)

    def _for_other_env(self, preset: Layer) -> Layer:
        """Only an environment that lists its actions is known to take every format without tools."""
        context = self.settings["context"]
        if not preset["context"]["restrict_actions"] or context["dialect"] in ("tool_call", "code"):
            return {}
        return {"context": {key: context[key] for key in (*_REPLY_FORMAT, "max_reply_tokens")}}


def from_model(name: str, subfolder: str = "", *, offline: bool) -> Inherited | None:
    """None if ragenv did not train the model."""
    stored = find_prompt_format(name, subfolder, offline=offline)
    return Inherited(stored["profile"], trained_with(stored, name)) if stored else None


def from_run(folder: Path, model: Inherited) -> Inherited:
    """A run that has begun goes on as it began, whatever has become of the `model` it started from."""
    if (stored := _settings_of_run(folder)) is None:
        return model
    of_model = dict(leaves(model.settings))

    def as_setting(path: KeyPath, value: Any) -> Any:
        # A reference that the command does not give again has come from the model.
        return of_model.get(path, value) if isinstance(value, Reference) else escape(value)

    return Inherited(stored["profile"], map_leaves(stored, as_setting))


def from_first_format(folder: Path) -> Layer | None:
    """What a run that began in format 1 keeps, although the presets now say otherwise."""
    stored = _settings_of_run(folder)
    if stored is None or any(env.get("split_version") != 1 for env in stored["envs"].values()):
        return None
    envs = {tag: {"split_version": 1, "turn": env["turn"]} for tag, env in stored["envs"].items()}
    penalties = {key: stored["turn"][key] for key in ("format_penalty", "length_penalty")}
    return {"envs": envs, "turn": penalties}


def _settings_of_run(folder: Path) -> Layer | None:
    """None unless a run has begun in `folder`."""
    if not ((folder / "config.yaml").is_file() and (folder / "checkpoints").is_dir()):
        return None
    stored = unresolved(read_layer(folder / "config.yaml"))
    is_whole = stored.keys() >= {"format_version", "profile", "envs", "turn", "context"}
    return stored if is_whole else None


def find_prompt_format(name: str, subfolder: str = "", *, offline: bool = False) -> Layer | None:
    """The `ragenv_prompt.json` of a model, a run's model, or a model on the hub."""
    folder = Path(name).expanduser() / subfolder
    if name in RANDOM_MODELS:
        return None
    if Path(name).expanduser().exists():
        is_run = (folder / "config.yaml").is_file() and not (folder / "config.json").exists()
        return read_prompt_format(str(folder / "model" if is_run else folder))
    from huggingface_hub import hf_hub_download

    file = None
    with contextlib.suppress(Exception):  # If it cannot be fetched at all, loading it says why.
        file = hf_hub_download(
            name, PROMPT_FORMAT_FILE, subfolder=subfolder or None, local_files_only=offline
        )
    return read_prompt_format(str(Path(file).parent)) if file else None


def _format_of_env(env: Layer, now: Layer) -> Layer:
    """What the environment `now` takes from `env`, in which the model was trained."""
    style = {key: value for key, value in env["options"].items() if key == "observation"}
    files = now["options"].get("dataset") if isinstance(now.get("options"), dict) else None
    if isinstance(files, dict) and _located(files) != _located(env["options"].get("dataset")):
        return {"options": style}  # The first rules would train on what these files hold out.
    return {"options": style, "split_version": env["split_version"]}


def _located(files: Any) -> Any:
    return map_leaves(files, lambda _, name: os.path.realpath(str(name)))
