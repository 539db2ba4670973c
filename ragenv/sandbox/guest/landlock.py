"""Limits which files a process can open. See the kernel's userspace-api/landlock."""

import os
import stat
import struct
from collections.abc import Iterable

from . import kernel

DEVICES = ("/dev/null", "/dev/urandom")

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PATH_BENEATH = 1
_LEAST_VERSION = 3  # The first that governs truncation.
_WRITE, _READ, _LIST, _REMOVE, _CREATE, _TRUNCATE = 1 << 1, 1 << 2, 1 << 3, 1 << 5, 1 << 8, 1 << 14
_REMOVE_FOLDER, _CREATE_FOLDER, _MOVE = 1 << 4, 1 << 7, 1 << 13
_USE_FILES = _READ | _WRITE | _REMOVE | _CREATE | _TRUNCATE
_USE_FOLDERS = _LIST | _REMOVE_FOLDER | _CREATE_FOLDER | _MOVE
_ALL_RIGHTS = (1 << 15) - 1

Rule = tuple[int, int]
"""Rights, and the descriptor of the file or folder beneath which they hold."""


def obstacle() -> str | None:
    """Why Landlock cannot be used here, or None if it can."""
    try:
        version = kernel.call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return "Landlock is off or missing"
    return None if version >= _LEAST_VERSION else f"Landlock is version {version}, not 3 or later"


def reading_rules(readable: Iterable[str]) -> list[Rule]:
    """Opened once in the parent, so that each child only has to hand them to the kernel."""
    rules = [(_READ | _WRITE, os.open(path, os.O_PATH)) for path in DEVICES]
    for path in readable:
        descriptor = os.open(path, os.O_PATH)
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        rights = _READ | _LIST if is_folder else _READ
        rules.append((rights, descriptor))
    return rules


def restrict(rules: list[Rule], folder: str) -> None:
    """From now on allow `rules`, and files and folders in `folder`. The caller closes descriptors."""
    working = (_USE_FILES | _USE_FOLDERS, os.open(folder, os.O_PATH))
    ruleset = kernel.call("syscall", _CREATE_RULESET, struct.pack("Q", _ALL_RIGHTS), 8, 0)
    for rule in (*rules, working):
        kernel.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", *rule), 0)
    kernel.call("syscall", _RESTRICT_SELF, ruleset, 0)
