"""Decides which secrets an address is sent, and keeps them out of any text that comes back.

OpenAI's variables go only to OpenAI, or to `OPENAI_BASE_URL`. Any other address gets only the key
that the user named for it. Requests to this machine never pass through a proxy.
"""

import contextlib
import ipaddress
import json
import os
import re
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from ragenv.config.api_model import OPENAI_KEY, ApiModel
from ragenv.errors import UsageError, required_variable

_OPENAI_HOST = re.compile(r"([a-z]+\.)?api\.openai\.com")  # It has regions, such as `eu`.
_OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
_SHORTEST_KEY = 4
_LONGER_THAN_A_WORD = 15


def secret_headers(model: ApiModel) -> dict[str, str]:
    """The headers that identify the user to this model's endpoint."""
    if model.key_variable is None:
        return {}
    if model.key_variable == OPENAI_KEY:
        return _openai_headers() | bearer_if_set(OPENAI_KEY) if is_openai(model.url) else {}
    return (_openai_headers() if is_openai(model.url) else {}) | bearer(model.key_variable)


def bearer(variable: str) -> dict[str, str]:
    """The header that carries the key in an environment variable, which must be set."""
    key = _header_value(required_variable(variable), variable)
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


def is_openai(url: str) -> bool:
    """Whether OpenAI's variables are meant for this endpoint."""
    scheme, host, port, _ = address = _address(url)
    if (scheme, port) == ("https", 443) and _OPENAI_HOST.fullmatch(host):
        return True
    # The path counts too, since a gateway may serve other people's endpoints on the same host.
    with contextlib.suppress(ValueError):
        return address == _address(os.environ.get("OPENAI_BASE_URL", ""))
    return False


def is_loopback(url: str) -> bool:
    """Whether the URL names this machine. No name server is asked."""
    host = (urlsplit(url).hostname or "").rstrip(".")
    if host.rpartition(".")[2] == "localhost":
        return True
    try:
        [(*_, (number, *_)), *_] = socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)
    except (OSError, UnicodeError):
        return False
    address = ipaddress.ip_address(number)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _address(url: str) -> tuple[str, str, int, str]:
    """The scheme, host, port and path, which are equal however one endpoint is written."""
    parts = urlsplit(url.strip())
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return parts.scheme, parts.hostname or "", port, parts.path.rstrip("/")


def _openai_headers() -> dict[str, str]:
    """The further headers that OpenAI's own client takes from the environment."""
    headers = {
        name: _header_value(os.environ[variable], variable)
        for name, variable in _OPENAI_HEADERS.items()
        if os.environ.get(variable)
    }
    for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
        name, colon, value = _header_value(line, "OPENAI_CUSTOM_HEADERS").partition(":")
        if colon:
            headers[name.strip().title()] = value.strip()
    return headers


def _header_value(value: str, variable: str) -> str:
    """An HTTP library would refuse a bad value too, but would quote it in its error."""
    value = value.strip()
    if not (value.isascii() and value.isprintable()):
        raise UsageError(f"The environment variable {variable} must be one line of ASCII text.")
    return value
