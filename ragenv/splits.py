"""Tasks are named by their content, and the name decides the split: no seed can leak a task."""

import hashlib
from typing import Literal

Split = Literal["train", "val", "test"]


def task_id(content: str) -> str:
    """The name of the task with this canonical text; the same in every process and version."""
    return hashlib.blake2b(content.encode(), digest_size=8).hexdigest()


def split_of(task_id: str) -> Split:
    """One tenth of all tasks are for validation and one tenth for testing."""
    tenth = int(task_id, 16) % 10
    return "val" if tenth == 0 else "test" if tenth == 1 else "train"
