"""The folder of a run that has no `--out`. The same command finds it again, and another task does not."""

import contextlib
import json
from pathlib import Path

from ragenv.config.files import named_files, with_paths
from ragenv.config.loader import Layer, merge, read_layer
from ragenv.config.references import unresolved
from ragenv.config.storable import without_typed_secrets
from ragenv.config.trained import registered_name
from ragenv.errors import UsageError
from ragenv.files.locks import LOCK_FILE
from ragenv.files.migrations import FIRST_FORMAT_GPU_MODELS
from ragenv.files.runs import folder_name
from ragenv.splits import task_id
from ragenv_train.config.settings import RunSettings


def default_folder(settings: RunSettings, names_model: bool) -> Path:
    """`runs/<env>-<model>-<seed>`. If another task has that, the task's digest is added."""
    wanted = settings.model_dump(mode="json")
    if settings.profile == "gpu" and settings.env in FIRST_FORMAT_GPU_MODELS and not names_model:
        earlier = merge([wanted, {"model": {"name": FIRST_FORMAT_GPU_MODELS[settings.env]}}])
        if _has_first_format_run(_usual_folder(earlier), earlier):
            return _usual_folder(earlier)
    usual, digest = _usual_folder(wanted), task_digest(wanted)
    own = usual.with_name(f"{usual.name}-{digest}")
    is_free = _digest_of_run(usual) in (None, digest) or _has_first_format_run(usual, wanted)
    return usual if is_free and not own.exists() else own


def task_digest(settings: Layer) -> str:
    """A short hash of the model, and of the environments with their options and datasets.

    It stays the same if a key is renewed, or if a file's path is spelt in another way.
    """
    envs = without_typed_secrets({"envs": settings["envs"]})["envs"]
    task = {
        "model": [settings["model"]["name"], settings["model"]["subfolder"]],
        "envs": {tag: [env["id"], env["options"]] for tag, env in envs.items()},
    }
    paths = {name: _shortest(Path(path)) for name, path in named_files(task).items()}
    return task_id(json.dumps(with_paths(task, paths), sort_keys=True))[:6]


def _usual_folder(settings: Layer) -> Path:
    env = settings["env"] or "+".join(settings["train"]["tags"] or settings["envs"])
    parts = (registered_name(env), Path(settings["model"]["name"]).name, settings["seed"])
    return Path("runs", folder_name(*parts))


def _shortest(path: Path) -> str:
    """Relative if it can be, so that a project's folder can be moved together with its runs."""
    path = path.resolve()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _digest_of_run(folder: Path) -> str | None:
    """A run writes its digest into its lock as it starts. Failing that, its settings give it."""
    with contextlib.suppress(OSError):
        if digest := (folder / LOCK_FILE).read_text("utf-8"):
            return digest
    with contextlib.suppress(UsageError, KeyError):
        return task_digest(unresolved(read_layer(folder / "config.yaml")))
    return None


def _has_first_format_run(folder: Path, wanted: Layer) -> bool:
    """Whether a run of the `wanted` task began there in format 1.

    In such a run the machine chose how observations are shown, and columns were guessed. So the
    command need not name that style, and may now name the columns.
    """
    with contextlib.suppress(UsageError, KeyError):
        stored = unresolved(read_layer(folder / "config.yaml"))
        for tag, env in stored["envs"].items():
            before, now = env["options"], wanted["envs"][tag]["options"]
            if env["split_version"] != 1:
                return False
            if "observation" not in now:
                before.pop("observation", None)
            if isinstance(now.get("columns"), dict):
                before["columns"] = now["columns"] | (before.get("columns") or {})
        return task_digest(stored) == task_digest(wanted)
    return False
