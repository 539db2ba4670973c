"""The latest checkpoint, in a Hugging Face repository."""

import json
import logging
import shutil
import tempfile
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors

from ragenv.errors import UsageError, first_line

logger = logging.getLogger(__name__)

_INSIDE = "checkpoint"


def upload(repo: str, checkpoint: Path) -> str | None:
    """Replace the repository's checkpoint in one commit. Returns the reason if that fails."""
    api, files = HfApi(), {f"{_INSIDE}/{path.name}": path for path in checkpoint.iterdir()}
    try:
        api.create_repo(repo, private=True, exist_ok=True)
        stale = [name for name in _files(api, repo) if name not in files]
        operations = [CommitOperationAdd(name, path) for name, path in files.items()]
        api.create_commit(
            repo, [*operations, *map(CommitOperationDelete, stale)], commit_message=checkpoint.name
        )
    except Exception as error:  # The client raises its own errors and those of its transport.
        cause = f"The upload of {checkpoint.name} to {repo} FAILED: {first_line(error)}"
        logger.error("%s Training goes on, and the next checkpoint is tried again.", cause)
        return cause
    return None


def find(repo: str) -> list[str]:
    """The files of the repository's checkpoint; none if it has none, or does not exist yet."""
    try:
        HfApi().whoami()  # Without a login, a private repository looks as if it did not exist.
        return _files(HfApi(), repo)
    except errors.RepositoryNotFoundError:
        return []
    except Exception as error:  # Starting afresh would end in overwriting what may be there.
        raise UsageError(f"Cannot look for a checkpoint in {repo}: {first_line(error)}") from error


def download(repo: str, names: list[str], checkpoints: Path) -> None:
    checkpoints.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(suffix=".partial", dir=checkpoints) as draft:
        try:
            for name in names:
                HfApi().hf_hub_download(repo, name, local_dir=draft)
            step = int(json.loads(Path(draft, _INSIDE, "state.json").read_bytes())["step"])
        except Exception as error:
            raise UsageError(
                f"Cannot fetch the checkpoint in {repo}: {first_line(error)}"
            ) from error
        shutil.move(Path(draft, _INSIDE), checkpoints / f"step-{step:06d}")
    logger.info("Fetched step %d from %s.", step, repo)


def _files(api: HfApi, repo: str) -> list[str]:
    return [name for name in api.list_repo_files(repo) if name.startswith(f"{_INSIDE}/")]
