"""Files in Hugging Face dataset repositories, named `hf://owner/repository/path`."""

from pathlib import Path

from ragenv.errors import UsageError, first_line, require

PREFIX = "hf://"


def local_file(name: str, *, optional: bool = False) -> Path | None:
    """The file itself, or a cached download of it. None if it is `optional` and does not exist."""
    if not name.startswith(PREFIX):
        path = Path(name).expanduser()
        return None if optional and not path.is_file() else path
    hub = require("huggingface_hub", "data")
    repository, path_in_repo = _parts(name)
    try:
        return Path(hub.hf_hub_download(repository, path_in_repo, repo_type="dataset"))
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
    repository, path_in_repo = _parts(name)
    try:
        entries = hub.list_repo_tree(repository, path_in_repo or None, repo_type="dataset")
        return sorted(entry.path.rpartition("/")[2] for entry in entries)
    except Exception as error:
        raise UsageError(f"Cannot list {name}: {first_line(error)}") from error


def _parts(name: str) -> tuple[str, str]:
    """`"hf://me/sums/main/a.csv"` -> `("me/sums", "main/a.csv")`."""
    parts = name.removeprefix(PREFIX).removeprefix("datasets/").strip("/").split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])
