"""`ragenv/OpenEnv-v0`: an environment that a running OpenEnv server holds."""

import contextlib
import functools
import json
import threading
import time
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any, Literal

from gymnasium.error import ResetNeeded
from pydantic import PositiveFloat

from ragenv.core import TextEnv
from ragenv.envs.base import Step, check_split
from ragenv.errors import Outage, UsageError, first_line, require, required_variable, suggest
from ragenv.splits import Split, task_id
from ragenv.tasks.tables import as_text
from ragenv.user_metrics import numbers_in
from ragenv.validation import Settings, Url

_TEST_SEEDS = 1 << 30
_NOT_SHOWN = ("metadata", "done", "reward")
_SECONDS_BETWEEN_TRIES = 2

_session_ended = threading.Condition()


class OpenEnvOptions(Settings):
    url: Url
    """The address of the server."""
    action_field: str | None = None
    """The field of the server's action that takes the model's text. By default it is the only
    required field, if that holds text. Without one, the model writes the whole action as JSON."""
    observation_field: str | None = None
    """The field of the observation that the model is shown. By default it is shown all of them."""
    on_error: Literal["outage", "invalid"] = "outage"
    """Whether an action on which the server raises ends the episode as an `outage`, or is the model's
    own `invalid` action."""
    token_variable: str | None = None
    """The environment variable that holds a bearer token for the server."""
    seconds: PositiveFloat = 60.0
    """How many seconds the server may take to answer."""
    wait_seconds: PositiveFloat = 540.0
    """For how many seconds an episode waits for a free session, if the server has too few."""


class OpenEnvEnv(TextEnv):
    """Each episode holds one of the server's sessions. `options` are the fields of `OpenEnvOptions`."""

    blocking = True

    def __init__(
        self, *, split: Split | None = None, render_mode: None = None, **options: Any
    ) -> None:
        super().__init__()
        self._split = check_split(split) or "train"
        self._options = settings = OpenEnvOptions.parse(options)
        self._client_class = require("openenv.core.generic_client", "openenv").GenericEnvClient
        schemas = _schemas(settings)
        self._action_field = _text_field(schemas["action"], settings.action_field)
        fields = schemas["observation"].get("properties", {})
        self._is_ours = schemas["observation"].get("title") == "RagenvObservation"
        self._shown_field = settings.observation_field or ("text" if self._is_ours else None)
        if self._shown_field and self._shown_field not in fields:
            hint = suggest(self._shown_field, fields)
            raise UsageError(f"The server's observation has no field {self._shown_field}. {hint}")
        self.has_splits = self._is_ours
        if self._action_field is None:
            form = json.dumps(_without_metadata(schemas["action"]))
            self.instructions = f"An action is a JSON object with this schema: {form}"
        self._session: Any = None
        self._is_started = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        sent = int(self.np_random.integers(_TEST_SEEDS)) if seed is None else seed
        if self._split == "test" and not self._is_ours:  # Validation starts from the same seeds.
            sent += _TEST_SEEDS
        result = self._first_result(sent)
        self._total, self._won, self._is_over, self._is_started = 0.0, False, False, True
        text = self._read(result.observation)
        metadata = result.observation.get("metadata") or {}
        return text, {"task_id": str(metadata.get("task_id") or task_id(ascii(text)))}

    def step(self, action: str) -> Step:
        if not self._is_started:
            raise ResetNeeded("Call reset() before playing.")
        if self._is_over:
            return "The episode is over.", 0.0, True, False, {"success": self._won}
        try:
            result = self._send(self._session.step, self._as_fields(str(action)))
        except ValueError as error:
            return f"error: {error}", 0.0, False, False, {"success": False, "valid": False}
        metadata = result.observation.get("metadata") or {}
        reward = float(result.reward or 0)
        self._total += reward
        self._is_over = bool(result.done)
        self._won = self._is_over and bool(metadata.get("success", self._total > 0))
        truncated = self._is_over and bool(metadata.get("truncated"))
        info = {key: metadata[key] for key in ("valid", "effective") if key in metadata}
        info |= {"success": self._won, "metrics": numbers_in(metadata.get("metrics") or {})}
        terminated = self._is_over and not truncated
        return self._read(result.observation), reward, terminated, truncated, info

    def on_idle(self) -> None:
        """Give the session back, so that another episode can have it."""
        session, self._session = self._session, None
        if session is not None:
            with contextlib.suppress(Exception):  # A server that is gone has no session to free.
                session.close()
            with _session_ended:
                _session_ended.notify()

    def close(self) -> None:
        self.on_idle()

    def _first_result(self, seed: int) -> Any:
        settings = self._options
        deadline = time.monotonic() + settings.wait_seconds
        while True:
            session = self._session or self._client_class(
                settings.url, message_timeout_s=settings.seconds, headers=_headers(settings)
            ).sync()  # fmt: skip
            try:
                result = self._send(session.reset, seed=seed, split=self._split)
            except Outage as outage:
                self._session = None
                with contextlib.suppress(Exception):
                    session.close()
                if "CAPACITY_REACHED" not in str(outage) or time.monotonic() > deadline:
                    raise
                with _session_ended:
                    _session_ended.wait(_SECONDS_BETWEEN_TRIES)
            else:
                self._session = session
                return result

    def _send(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:  # The client's errors differ only in their text.
            if args and "VALIDATION_ERROR" in str(error):
                raise ValueError("the action does not fit the schema") from None
            cause = first_line(error)
            if args and "EXECUTION_ERROR" in str(error) and self._options.on_error == "invalid":
                raise ValueError(cause) from None
            raise Outage(f"The OpenEnv server at {self._options.url} failed: {cause}") from error

    def _as_fields(self, action: str) -> dict[str, Any]:
        action = action.encode(errors="replace").decode()
        if self._action_field:
            return {self._action_field: action}
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(action), dict):
                return fields
        raise ValueError("the action must be a JSON object")

    def _read(self, observation: Mapping[str, Any]) -> str:
        if self._is_ours:
            self.instructions = observation["instructions"]
            self.actions, self.tools = observation["actions"], observation["tools"]
        if self._shown_field:
            return as_text(observation.get(self._shown_field))
        shown = {
            k: v for k, v in observation.items() if k not in _NOT_SHOWN and v not in (None, "")
        }
        if len(shown) == 1:
            return as_text(*shown.values())
        return "\n".join(f"{name}: {as_text(value)}" for name, value in shown.items())


@functools.lru_cache(maxsize=16)
def _schemas(settings: OpenEnvOptions) -> dict[str, Any]:
    request = urllib.request.Request(f"{settings.url.rstrip('/')}/schema", None, _headers(settings))
    try:
        with urllib.request.urlopen(request, timeout=settings.seconds) as response:
            schemas = json.load(response)
        return {name: dict(schemas[name]) for name in ("action", "observation")}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{settings.url} is no OpenEnv server: {first_line(error)}") from None


def _headers(settings: OpenEnvOptions) -> dict[str, str]:
    if settings.token_variable is None:
        return {}
    return {"Authorization": f"Bearer {required_variable(settings.token_variable)}"}


def _text_field(schema: Mapping[str, Any], given: str | None) -> str | None:
    fields = _without_metadata(schema)["properties"]
    if given and given not in fields:
        raise UsageError(f"The server's action has no field {given}. {suggest(given, fields)}")
    needed = schema.get("required") or list(fields)
    is_plain = len(needed) == 1 and fields[needed[0]].get("type") == "string"
    return given or (needed[0] if is_plain else None)


def _without_metadata(schema: Mapping[str, Any]) -> dict[str, Any]:
    fields = {
        name: each for name, each in schema.get("properties", {}).items() if name != "metadata"
    }
    return {key: schema[key] for key in ("required", "$defs") if key in schema} | {
        "properties": fields
    }
