"""Reads keys from environment variables, and keeps them out of any text that comes back."""

import json
import os
from collections.abc import Mapping

from ragenv.errors import UsageError, required_variable

_SHORTEST_KEY = 4
_LONGER_THAN_A_WORD = 15


def bearer(variable: str) -> dict[str, str]:
    """The header that carries the key in an environment variable, which must be set."""
    key = header_value(required_variable(variable), variable)
    return {"Authorization": f"Bearer {key}"} if key else {}


def bearer_if_set(variable: str) -> dict[str, str]:
    return bearer(variable) if variable in os.environ else {}


def without_secrets(text: str, headers: Mapping[str, str]) -> str:
    """`text` without the values of `headers`. A very short value is a placeholder, and stays."""
    for value in sorted(headers.values(), key=len, reverse=True):
        secret = value.removeprefix("Bearer ")
        if len(secret) >= _SHORTEST_KEY:
            in_json = json.dumps(secret)[1:-1]
            for form in (secret, in_json, in_json.replace("/", "\\/")):
                text = text.replace(form, "[key]")
    return text


def unlike_words(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers to hide in a reply. A model may well write "none", and that must stay as it is."""
    return {name: value for name, value in headers.items() if len(value) >= _LONGER_THAN_A_WORD}


def header_value(value: str, variable: str) -> str:
    """An HTTP library would refuse a bad value too, but would quote it in its error."""
    value = value.strip()
    if not (value.isascii() and value.isprintable()):
        raise UsageError(f"The environment variable {variable} must be one line of ASCII text.")
    return value
