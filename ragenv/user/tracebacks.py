"""Says where in the user's own code an error arose."""

import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

import gymnasium

from ragenv.errors import printable

_MAX_FRAMES = 4
_PACKAGES = ("site-packages", "dist-packages")
_RAGENV = Path(__file__).parents[1]
_NEVER_THE_USERS = (_RAGENV, _RAGENV.with_name("ragenv_train"), Path(gymnasium.__file__).parent)


def with_user_frames(message: str, error: BaseException) -> str:
    """`message`, followed by the last lines of the user's code that led to `error`, if there are any."""
    return with_frames(message, traceback.extract_tb(error.__traceback__))


def with_frames(message: str, stack: Iterable[traceback.FrameSummary]) -> str:
    """`message`, followed by the last lines of the user's code in `stack`."""
    frames = list(filter(_may_be_users, stack))
    not_installed = [frame for frame in frames if not _is_installed(Path(frame.filename))]
    lines = [message]
    for frame in (not_installed or frames)[-_MAX_FRAMES:]:
        lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}')
        if frame.line:
            lines.append(f"    {frame.line}")
    return printable("\n".join(lines))


def _may_be_users(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename)
    is_python = path.is_relative_to(sysconfig.get_path("stdlib")) and not _is_installed(path)
    is_ours = any(map(path.is_relative_to, _NEVER_THE_USERS))
    return not (is_python or is_ours or frame.filename.startswith("<frozen"))


def _is_installed(path: Path) -> bool:
    return any(part in _PACKAGES for part in path.parts)
