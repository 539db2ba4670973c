"""The three kinds of error, and helpers that word their messages."""

import difflib
import importlib
import os
from collections.abc import Iterable
from typing import Any


def printable(text: str) -> str:
    """`text` without control characters, so that a model cannot send the terminal escape codes."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


class _PrintableError(Exception):
    """Its message may quote a model's reply, a file or a server, and ends up in a terminal."""

    def __str__(self) -> str:
        return printable(Exception.__str__(self))


class UsageError(_PrintableError, ValueError):
    """A bad setting, file or name. Commands print the message alone and exit with status 2."""


class Outage(_PrintableError, RuntimeError):
    """A worker, sandbox or server failed. The episode is counted, and is never scored."""


class RunError(_PrintableError, RuntimeError):
    """A run or an evaluation could not go on. Commands print the message and exit with status 1."""


def check_format_version(found: object, latest: int, where: object) -> None:
    """Refuse a stored file whose format is neither the `latest` nor an earlier one."""
    if found not in range(1, latest + 1):
        raise UsageError(f"{where} has format version {found}; upgrade ragenv to read it.")


def suggest(name: str, known: Iterable[str], *, list_all: bool = True) -> str:
    """A sentence that offers the known name nearest to `name`, or else lists them all."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Known: {', '.join(names) or 'none'}." if list_all else ""


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return printable(str(error).strip().partition("\n")[0]) or type(error).__name__


def first_in_group(error: BaseException) -> BaseException:
    """The first of the errors that concurrent tasks raised together, or else `error` itself."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or module, extra) from error


def required_variable(name: str) -> str:
    """The value of an environment variable that a setting names."""
    if name not in os.environ:
        raise UsageError(f"The environment variable {name} is not set.")
    return os.environ[name]


def missing_extra(module: str, extra: str) -> UsageError:
    return UsageError(
        f"This needs the package {module}. Install ragenv with its '{extra}' extra, for example "
        f'with pip install ".[{extra}]" in its folder.'
    )
