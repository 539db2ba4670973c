"""The settings that a model was trained with, and whether this user is the one who gave them.

A model's folder may be anybody's. So training leaves a note in the user's cache, and only a folder
with such a note may name the user's environment variables.
"""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from ragenv.config.files import cache_root, with_paths
from ragenv.config.loader import Layer, Reference, escape
from ragenv.config.presets import PlaySettings
from ragenv.config.references import KeyPath, leaves, map_leaves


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
