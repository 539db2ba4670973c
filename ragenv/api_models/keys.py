"""Decides which keys a model's endpoint is sent.

OpenAI's variables go only to OpenAI, or to `OPENAI_BASE_URL`. Any other address gets only the key
that the user named for it.
"""

import contextlib
import os
import re
from urllib.parse import urlsplit

from ragenv.config.settings import OPENAI_KEY, ApiModel
from ragenv.runtime.secrets import bearer, bearer_if_set, header_value

_OPENAI_HOST = re.compile(r"([a-z]+\.)?api\.openai\.com")  # It has regions, such as `eu`.
_OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}


def secret_headers(model: ApiModel) -> dict[str, str]:
    """The headers that identify the user to this model's endpoint."""
    if model.key_variable is None:
        return {}
    if model.key_variable == OPENAI_KEY:
        return _openai_headers() | bearer_if_set(OPENAI_KEY) if is_openai(model.url) else {}
    return (_openai_headers() if is_openai(model.url) else {}) | bearer(model.key_variable)


def is_openai(url: str) -> bool:
    """Whether OpenAI's variables are meant for this endpoint."""
    scheme, host, port, _ = address = _address(url)
    if (scheme, port) == ("https", 443) and _OPENAI_HOST.fullmatch(host):
        return True
    # The path counts too, since a gateway may serve other people's endpoints on the same host.
    with contextlib.suppress(ValueError):
        return address == _address(os.environ.get("OPENAI_BASE_URL", ""))
    return False


def _address(url: str) -> tuple[str, str, int, str]:
    """The scheme, host, port and path, which are equal however one endpoint is written."""
    parts = urlsplit(url.strip())
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return parts.scheme, parts.hostname or "", port, parts.path.rstrip("/")


def _openai_headers() -> dict[str, str]:
    """The further headers that OpenAI's own client takes from the environment."""
    headers = {
        name: header_value(os.environ[variable], variable)
        for name, variable in _OPENAI_HEADERS.items()
        if os.environ.get(variable)
    }
    for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
        name, colon, value = header_value(line, "OPENAI_CUSTOM_HEADERS").partition(":")
        if colon:
            headers[name.strip().title()] = value.strip()
    return headers
