"""The folder of a run that has no `--out`. The same command finds it again, and another task does not."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from ragenv.config.files import named_files, with_paths
from ragenv.config.loader import Layer, read_layer
from ragenv.config.references import unresolved
from ragenv.config.storable import without_typed_secrets
from ragenv.errors import UsageError
from ragenv.files.locks import LOCK_FILE
from ragenv.splits import task_id
from ragenv_train.config.settings import RunSettings


def default_folder(settings: RunSettings) -> Path:
    """`runs/<env>-<model>-<seed>`. If another task has that, the task's digest is added."""
    env = (settings.env or "+".join(settings.train.tags or settings.envs)).rpartition(":")[2]
    parts = (env, Path(settings.model.name).name, settings.seed)
    usual = Path("runs", "-".join(re.sub(r"[^\w.+-]", "_", str(part)) for part in parts))
    wanted = settings.model_dump(mode="json")
    digest = task_digest(wanted)
    own = usual.with_name(f"{usual.name}-{digest}")
    return own if own.exists() or _digest_of_run(usual, wanted) not in (None, digest) else usual


def task_digest(settings: Layer) -> str:
    """A short hash of the model, and of the environments with their options and datasets.

    It stays the same if a key is renewed, or if a file's path is spelt in another way.
    """
    envs = without_typed_secrets({"envs": settings["envs"]})["envs"]
    task = {
        "model": [settings["model"]["name"], settings["model"]["subfolder"]],
        "envs": {tag: [env["id"], _task_options(env["options"])] for tag, env in envs.items()},
    }
    paths = {name: _shortest(Path(path)) for name, path in named_files(task).items()}
    return task_id(json.dumps(with_paths(task, paths), sort_keys=True))[:6]


def _task_options(options: dict[str, Any]) -> dict[str, Any]:
    """`observation` only says how a task is shown, and differs from profile to profile."""
    return {key: value for key, value in options.items() if key != "observation"}


def _shortest(path: Path) -> str:
    """Relative if it can be, so that a project's folder can be moved together with its runs."""
    path = path.resolve()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _digest_of_run(folder: Path, wanted: Layer) -> str | None:
    """A run writes its digest into its lock as it starts. Failing that, its settings give it."""
    with contextlib.suppress(OSError):
        if digest := (folder / LOCK_FILE).read_text("utf-8"):
            return digest
    with contextlib.suppress(UsageError, KeyError):
        stored = unresolved(read_layer(folder / "config.yaml"))
        return task_digest(_with_added_columns(stored, wanted))
    return None


def _with_added_columns(stored: Layer, wanted: Layer) -> Layer:
    """A run of format 1 had its columns guessed. To name them now makes no other task of it."""
    for tag, env in stored["envs"].items():
        added = wanted["envs"].get(tag, {}).get("options", {}).get("columns")
        if env["split_version"] == 1 and isinstance(added, dict):
            env["options"]["columns"] = added | (env["options"].get("columns") or {})
    return stored
