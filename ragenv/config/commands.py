"""A command that a setting holds. No shell runs it, so it is kept as a list of words."""

import os
import shlex
from typing import Annotated

from pydantic import BeforeValidator, Field

from ragenv.errors import UsageError

_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1"}


def as_words(command: object) -> object:
    """`"python 'my agent.py'"` -> `["python", "my agent.py"]`. A list stays as it is."""
    if isinstance(command, list | tuple):
        return [os.fspath(word) if isinstance(word, os.PathLike) else word for word in command]
    if not isinstance(command, str):
        return command
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"The command {command} cannot be read: {error}.") from None
    if operators := _SHELL_OPERATORS.intersection(words):
        raise UsageError(f"No shell runs the command, so {min(operators)} needs sh -c '...'.")
    return words


Command = Annotated[tuple[str, ...], BeforeValidator(as_words), Field(min_length=1)]
