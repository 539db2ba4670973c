"""What may reach the game's interpreter: one command, in plain words, that starts with a known verb.

Unfiltered text can crash or hang the interpreter, run a whole quest in one step, write files and
reach debugging verbs.
"""

import re

MAX_LENGTH = 150

VERBS = frozenset(
    """
    go walk look l examine x read inventory inv i take get pick drop put insert open close shut lock
    unlock eat drink cook slice chop dice prepare wait north south east west n s e w
    """.split()  # noqa: SIM905
)

# The game's parser reads each of these as several moves.
_CHAINS = re.compile(r"[.,;\n\r]|\b(?:then|and|all|every\w*|each|both|but|except)\b")
_PLAIN = re.compile(r"[a-z0-9 '-]+")


class BadCommand(ValueError):
    """Its message is shown in place of the game's feedback."""


def clean(action: str) -> str:
    command = action.strip().removeprefix(">").rstrip(".! ").strip().lower()
    if len(command) > MAX_LENGTH:
        raise BadCommand("That command is too long.")
    if _CHAINS.search(command):
        raise BadCommand("Give one command at a time, about one thing.")
    words = command.split()
    if not words or words[0] not in VERBS:
        raise BadCommand("Start with a verb such as go, take, drop, put, open, unlock or examine.")
    command = " ".join(words)
    if not _PLAIN.fullmatch(command):
        raise BadCommand("Use only letters, digits and spaces.")
    return command
