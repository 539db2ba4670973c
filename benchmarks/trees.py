"""This tree and those of earlier commits, for the benchmarks that compare them."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent


def check_out(commit: str, folder: Path) -> Path:
    """Write the files of `commit` into the new `folder`, and return that."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder
