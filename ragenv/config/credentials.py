"""Recognises a key or a password that was typed into a setting as it is.

Any text could be one, so this goes by the usual names and forms. A secret that is given as
`${oc.env:NAME}` needs no recognising.
"""

import os
import re

MIN_LENGTH = 8
"""A shorter value is not searched for in other text, where it could occur by chance."""

_NAME_OF_SECRET = re.compile(
    r"^token$|(^|_)(password|passwd|passphrase|authorization|cookie|credentials?"
    r"|(api|access|auth|bearer|client|hf|private|refresh|secret|session)_?(key|token|secret))$"
)
_NAME_OF_SECRET_OR_WORD = re.compile(r"(^|_)(key|token|secret|auth)$")
"""Such as `answer_key` and `stop_token`, which hold no secret."""
_RANDOM_TEXT = re.compile(rf"(?![a-z_.]+\d?$)[\w.~+/=:-]{{{MIN_LENGTH},}}", re.ASCII)
_NO_SECRET = re.compile(r"none|empty|<.*>|.{0,2}", re.IGNORECASE)
"""What a local server takes as a key, a model's special token, or a piece in a game."""
_SECRETS_IN_TEXT = (
    re.compile(r"://[^/\s:@]*:([^/\s]+)@"),  # The password in a URL.
    re.compile(r"https?://([^/\s:@]+)@"),  # A token as the user's name.
    re.compile(r"\b(?:Bearer|Authorization: *\w+) +(?![a-z]+\b(?!-))([\w.~+/=-]{8,})"),
    re.compile(r"\b((?:sk-|hf_|ghp_|github_pat_|AIza)(?=[\w-]*[A-Z\d])[\w-]{20,})"),
)
_NAMED_IN_TEXT = re.compile(
    r"""(?<![\w-])(?=(--[\w-]+[ ]|[\w-]+=|[Xx]-[\w-]+:[ ]?)['"]?([^\s&;'"]+))"""
)
"""`--api-key VALUE`, `token=VALUE` or `X-Api-Key: VALUE`."""


def names_a_secret(name: str) -> bool:
    """Whether a setting or a variable with this name may hold a secret."""
    words = _words(name)
    return bool(_NAME_OF_SECRET.search(words) or _NAME_OF_SECRET_OR_WORD.search(words))


def secrets_in(text: str, name: str) -> list[str]:
    """The parts of `text` that are secret, if it is the value of the setting `name`."""
    found = [value for value in secret_variables() if value in text]
    if text not in found:
        found += [secret for pattern in _SECRETS_IN_TEXT for secret in pattern.findall(text)]
        found += [value for key, value in _NAMED_IN_TEXT.findall(text) if _is_secret(key, value)]
    if not found and _is_secret(name, text):
        found = [text]
    return [secret for secret in dict.fromkeys(found) if "${" not in secret]


def secret_variables() -> dict[str, str]:
    """The name of each environment variable that holds a secret, by its value."""
    return {
        value: name
        for name, value in sorted(os.environ.items())
        if len(value) >= MIN_LENGTH and not value.isalpha() and _is_secret(name, value)
    }


def _is_secret(name: str, value: str) -> bool:
    words = _words(name)
    if _NAME_OF_SECRET.search(words):
        return not _NO_SECRET.fullmatch(value)
    return bool(_NAME_OF_SECRET_OR_WORD.search(words) and _RANDOM_TEXT.fullmatch(value))


def _words(name: str) -> str:
    """`X-Api-Key`, `--x-api-key` and `xApiKey` all give `x_api_key`."""
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()
