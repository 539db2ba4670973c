"""The settings that every model behind an API has."""

import re
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator

from ragenv.config.validation import Settings, Url

OPENAI_KEY = "OPENAI_API_KEY"


class ApiModel(Settings):
    url: Url
    """An OpenAI-compatible endpoint, such as `http://localhost:8000/v1`."""
    model: str
    """The name of the model there."""
    key_variable: str | None = OPENAI_KEY
    """The environment variable that holds the endpoint's key, or null for no key. `OPENAI_API_KEY` is
    sent only to OpenAI, or to `OPENAI_BASE_URL`."""
    request: dict[str, Any] = Field(default_factory=dict)
    """Fields to set in each request, such as `reasoning_effort`. A field that is null is left out."""
    seconds: PositiveFloat = 120.0
    """How many seconds a request may take."""
    retries: NonNegativeInt = 5
    """How many times a failed request is sent again."""

    @field_validator("key_variable")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError("give the name of an environment variable, and not the key itself.")
        return name

    @field_validator("request")
    @classmethod
    def _leaves_the_chat_alone(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "messages" in fields or fields.get("stream"):
            raise ValueError("ragenv writes the messages itself, and reads no stream.")
        return fields
