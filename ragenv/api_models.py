"""What all the models behind an OpenAI-compatible endpoint share: a judge, an opponent, a player."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat

from ragenv.errors import Outage, first_line, require
from ragenv.validation import Settings, Url

MALFORMED_RESPONSE = (AttributeError, LookupError, TypeError, ValueError)
"""What reading a response raises, if it is not a chat completion."""


class ApiModel(Settings):
    url: Url
    """An OpenAI-compatible endpoint, such as `http://localhost:8000/v1`."""
    model: str
    """The name of the model there."""
    key_variable: str = "OPENAI_API_KEY"
    """The environment variable that holds the endpoint's key."""
    seconds: PositiveFloat = 120.0
    """How many seconds a request may take."""
    retries: NonNegativeInt = 5
    """How many times a failed request is sent again."""

    def client_options(self) -> dict[str, Any]:
        key = os.environ.get(self.key_variable) or "none"
        limits = {"timeout": self.seconds, "max_retries": self.retries}
        return {"base_url": self.url, "api_key": key, **limits}

    def without_key(self, text: str) -> str:
        key = os.environ.get(self.key_variable, "")
        return text.replace(key, "[key]") if len(key) >= 8 else text

    @contextlib.contextmanager
    def failing_as_outage(self, role: str) -> Iterator[None]:
        """For a block that makes a request and reads its response."""
        try:
            yield
            return
        except require("openai", "api").OpenAIError as error:
            cause = self.without_key(first_line(error))[:400]
        except MALFORMED_RESPONSE:
            cause = "its answer is not a chat completion"
        raise Outage(f"The {role} at {self.url} failed: {cause}")
