"""The local files that settings name, such as datasets, levels and the user's code."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

# A file's name may be followed by a name in it: `tools.py:search`, `book.xlsx@Sheet1`, `saved@test`.
_FILE_AND_REST = re.compile(r"(?P<file>.+?)(?P<rest>[:@][^/]*)?", re.DOTALL)
_KEYS_OF_FOLDERS = ("dataset", "games", "image_folder", "lists", "root", "search", "tasks")


def named_files(settings: Any, is_folder_key: bool = False) -> dict[str, str]:
    """The absolute path of each existing file or folder in `settings`, by the name that it has there."""
    found: dict[str, str] = {}
    if isinstance(settings, Mapping):
        for key, value in settings.items():
            found |= named_files(value, is_folder_key or key in _KEYS_OF_FOLDERS)
    elif isinstance(settings, list | tuple):
        for value in settings:
            found |= named_files(value, is_folder_key)
    elif isinstance(settings, str):
        for name, _ in _readings(settings):
            # A bare word is a setting's value, even if a folder happens to have its name.
            is_path = is_folder_key or re.search(r"\w[./]\w", name)
            if is_path and os.path.exists(path := Path(name).expanduser().absolute()):  # noqa: PTH110
                return {name: str(path)}
    return found


def with_paths(settings: Any, paths: Mapping[str, str]) -> Any:
    """`settings` with each name replaced by its entry in `paths`, if the file is still there."""
    if isinstance(settings, Mapping):
        return {key: with_paths(value, paths) for key, value in settings.items()}
    if isinstance(settings, list):
        return [with_paths(value, paths) for value in settings]
    for name, rest in _readings(settings) if isinstance(settings, str) else ():
        if name in paths and Path(paths[name]).exists():
            return paths[name] + rest
    return settings


def cache_root() -> Path:
    """The folder for what is slow or costly to make again."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ragenv"
    return Path(os.environ.get("RAGENV_CACHE") or usual).expanduser().resolve()


def checksum(path: Path) -> int:
    result = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            result = zlib.crc32(chunk, result)
    return result


def _readings(text: str) -> Iterator[tuple[str, str]]:
    """`"a.py:f"` is either the file `a.py:f`, or the file `a.py` followed by `:f`."""
    if not text.startswith("~") or text.startswith("~/"):
        yield text, ""
        if (parts := _FILE_AND_REST.fullmatch(text)) and parts["rest"]:
            yield parts["file"], parts["rest"]
