"""The settings that a model was trained with, and whether this user is the one who gave them.

A model's folder may be anybody's. So training leaves a note in the user's cache, and only a folder
with such a note may name the user's environment variables.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from ragenv.config.files import cache_root, with_paths
from ragenv.config.loader import Layer, Reference, escape, section
from ragenv.config.play import PlaySettings
from ragenv.config.references import KeyPath, leaves, map_leaves
from ragenv.config.settings import GYM_ENV, ContextSettings

_REPLY_FORMAT = ("dialect", "think", "restrict_actions", "action_separator")
_OF_A_TURN = ("max_actions", "min_turns", "force_last_answer", "call_tool_first")


def trained_with(prompt_format: Layer, model: str) -> Layer:
    """The settings for playing in a model's `ragenv_prompt.json`, as a layer to merge.

    Unless the model is the user's own, each `Reference` stays one, and is refused if it is used.
    """
    kept = {key: prompt_format[key] for key in PlaySettings.model_fields if key in prompt_format}
    references = _reference_paths(prompt_format)
    is_trusted = bool(references) and is_own(model, prompt_format)

    def as_setting(path: KeyPath, value: Any) -> Any:
        if path not in references:
            return escape(value)
        return str(value) if is_trusted else Reference(value)

    layer: Layer = map_leaves(with_paths(kept, prompt_format.get("paths", {})), as_setting)
    return layer


def format_for(trained: Layer, now: Layer, with_replies: bool) -> Layer:
    """What a model keeps of the settings that it was `trained` with, on the task in `now`.

    On the same kind of environment it keeps its splits and its observations, and `with_replies` its
    prompts and replies too.
    """
    envs = {}
    for tag, env in now["envs"].items():
        if before := same_env(trained, tag, env):
            envs[tag] = _tasks_of(before, env)
            if before is trained["envs"].get(tag):  # A variant has rules of its own.
                envs[tag] |= {key: before[key] for key in ("instructions", "extra_instructions")}
                if with_replies:
                    envs[tag] |= {"turn": before["turn"], "context": before["context"]}
    if not with_replies:
        return {"envs": envs}
    context, turn = dict(trained["context"]), trained["turn"]
    if len(envs) < len(now["envs"]):
        # Only an environment that lists its actions is known to take every format without tools.
        fits = now["context"]["restrict_actions"] and context["dialect"] not in (
            "tool_call",
            "code",
        )
        keys = [*_REPLY_FORMAT, "max_reply_tokens"] if fits else []
        return {"envs": envs, "context": {key: context[key] for key in keys}}
    del context["chat_template"], context["train_on"]
    # The format may need more room than the task gives, and the task more than the model had.
    context["max_tokens"] = max(context["max_tokens"], now["context"]["max_tokens"])
    kept_turn = {key: turn[key] for key in _OF_A_TURN}
    if not section(now, "val").get("max_turns"):  # Otherwise the model stored validation's limit.
        kept_turn["max_turns"] = max(turn["max_turns"], now["turn"]["max_turns"])
    return {"envs": envs, "context": context, "turn": kept_turn}


def format_changes(trained: Layer, context: ContextSettings) -> list[str]:
    """A warning, if replies now have another format than the model was `trained` in."""
    changes = [
        f"context.{key}: {trained['context'][key]} -> {getattr(context, key)}"
        for key in _REPLY_FORMAT
        if getattr(context, key) != trained["context"][key]
    ]
    warning = f"The model was trained in another reply format: {', '.join(changes)}."
    return [warning] if changes else []


def same_env(trained: Layer, tag: str, env: Layer) -> Layer | None:
    """The model's environment of the same kind as `env`, by preference the one with the same tag."""
    candidates = filter(None, [trained["envs"].get(tag), *trained["envs"].values()])
    return next((each for each in candidates if _kind(each) == _kind(env)), None)


def _kind(env: Layer) -> str:
    name = section(env, "options").get("env") if env.get("id") == GYM_ENV else env.get("id")
    return registered_name(str(name))


def registered_name(env: str) -> str:
    """An id without the file or module that registers it."""
    return env.rpartition(":")[2]


def _tasks_of(before: Layer, env: Layer) -> Layer:
    """How the model was shown its tasks, and the rules that split them."""

    def located(files: Any) -> Any:
        return map_leaves(files, lambda _, name: os.path.realpath(str(name)))

    style = {key: value for key, value in before["options"].items() if key == "observation"}
    files = section(env, "options").get("dataset")
    if isinstance(files, dict) and located(files) != located(before["options"].get("dataset")):
        return {"options": style}  # The first rules would train on what these files hold out.
    return {"options": style, "split_version": before["split_version"]}


def run_of(model: str) -> Path | None:
    """The run folder that `model` is, or that holds it as a model or a checkpoint."""
    path = Path(model).expanduser().resolve()
    if path.parent.name == "checkpoints" and (path.parent.parent / "config.yaml").is_file():
        return path.parent.parent
    candidates = (path, path.parent) if path.is_dir() else ()
    return next((each for each in candidates if (each / "checkpoints").is_dir()), None)


def note_as_own(folder: Path, prompt_format: Layer) -> None:
    """Record that the user gave the settings of the run or the exported model in `folder`."""
    with contextlib.suppress(OSError):  # Without the note, the user is asked for them again.
        note = _note(folder.resolve(), prompt_format)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def is_own(model: str, prompt_format: Layer) -> bool:
    folders = (Path(model).expanduser().resolve(), run_of(model))
    return any(_note(folder, prompt_format).exists() for folder in folders if folder)


def _reference_paths(prompt_format: Layer) -> list[KeyPath]:
    return [tuple(path) for path in prompt_format.get("references", ())]


def _note(folder: Path, prompt_format: Layer) -> Path:
    """It holds for one place, and for the text of the settings that can name an address or a key."""
    references = _reference_paths(prompt_format)
    texts = [
        json.dumps([path, value, path in references])
        for path, value in leaves(prompt_format)
        if isinstance(value, str) and (path[0] in ("envs", "custom", "judge") or path in references)
    ]
    digest = hashlib.sha256(json.dumps([str(folder), *sorted(texts)]).encode())
    return cache_root() / "own-runs" / digest.hexdigest()
