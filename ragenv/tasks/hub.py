"""Files in Hugging Face dataset repositories, named `hf://owner/repository[@revision]/path`."""

from pathlib import Path
from typing import Any

from ragenv.errors import UsageError, first_line, require

PREFIX = "hf://"


def local_file(name: str, *, optional: bool = False) -> Path | None:
    """The file itself, or a cached download of it. None if it is `optional` and does not exist."""
    if not name.startswith(PREFIX):
        path = Path(name).expanduser()
        return None if optional and not path.is_file() else path
    hub = require("huggingface_hub", "data")
    uri = _parsed(name)
    try:
        return Path(
            hub.hf_hub_download(
                uri.id, uri.path_in_repo, repo_type="dataset", revision=uri.revision
            )
        )
    except Exception as error:  # The client raises its own errors and those of its transport.
        # An outage is a LocalEntryNotFoundError too, and must not pass for a missing file.
        maybe_outage = isinstance(error, hub.errors.LocalEntryNotFoundError)
        missing = isinstance(error, hub.errors.EntryNotFoundError)
        if optional and missing and (hub.constants.HF_HUB_OFFLINE or not maybe_outage):
            return None
        raise UsageError(f"Cannot fetch {name}: {first_line(error)}") from error


def list_folder(name: str) -> list[str]:
    """The names of the files in a folder, sorted."""
    if not name.startswith(PREFIX):
        try:
            return sorted(path.name for path in Path(name).expanduser().iterdir())
        except OSError as error:
            raise UsageError(f"Cannot read {name}: {error.strerror}.") from error
    hub = require("huggingface_hub", "data")
    uri = _parsed(name)
    try:
        entries = hub.list_repo_tree(
            uri.id, uri.path_in_repo or None, repo_type="dataset", revision=uri.revision
        )
        return sorted(entry.path.rpartition("/")[2] for entry in entries)
    except Exception as error:
        raise UsageError(f"Cannot list {name}: {first_line(error)}") from error


def cache_of(repository: str) -> Path:
    """The folder in which the hub's client keeps the files of a dataset, named `owner/name`."""
    cache = require("huggingface_hub", "data").constants.HF_HUB_CACHE
    return Path(cache, f"datasets--{repository.replace('/', '--')}")


def with_blobs(folder: Path) -> tuple[Path, ...]:
    """The folder. In the hub's cache its files are links, so then also the folder that they lead to."""
    for parent in folder.resolve().parents:
        is_cache = parent.name == "snapshots" and parent.parent.name.startswith("datasets--")
        if is_cache and not (blobs := parent.with_name("blobs")).is_symlink():
            return folder, blobs
    return (folder,)


def _parsed(name: str) -> Any:
    """The repository, revision and path, as the hub's client reads them. `datasets/` is optional."""
    parts = name.removeprefix(PREFIX).removeprefix("datasets/").split("/")
    uri = f"{PREFIX}datasets/{'/'.join(filter(None, parts))}"
    try:
        return require("huggingface_hub", "data").parse_hf_uri(uri)
    except ValueError as error:
        raise UsageError(f"Cannot fetch {name}: {first_line(error)}") from error
