"""A model behind an OpenAI-compatible endpoint, as a player."""

import asyncio
import json
from pathlib import Path
from typing import Any

from ragenv.api_models.client import ApiClient
from ragenv.api_models.replies import ApiReply, PromptTooLong
from ragenv.chat.call_formats import CallFormat
from ragenv.chat.format import ChatFormat
from ragenv.config import ContextSettings
from ragenv.config.settings import OPENAI_KEY, ApiModel
from ragenv.config.validation import plain_url
from ragenv.errors import Outage, UsageError
from ragenv.evaluation.remote_model import LoggedReply, RemoteModel, as_logged
from ragenv.files.runs import append_line, read_lines
from ragenv.rollout.instance import Instance
from ragenv.rollout.model import Model
from ragenv.runtime.http import HttpError
from ragenv.splits import task_id
from ragenv.user.code import warn_once

_MAX_FAILURES = 20


def public_url(url: str) -> str:
    """`url`, checked to hold no key, since it ends up in the result's files."""
    try:
        return plain_url(url).rstrip("/")
    except ValueError as error:
        advice = f"Put any key in {OPENAI_KEY}, or in a variable that --key-variable names."
        raise UsageError(f"--api-base: {error} {advice}") from None


class ApiPlayer:
    """Asks an endpoint for each reply. Each goes to `log` at once, and is never asked for again."""

    def __init__(
        self,
        endpoint: ApiModel,
        settings: ContextSettings,
        temperature: float,
        log: Path,
        concurrency: int,
    ) -> None:
        self._client = ApiClient(endpoint, "The model", "--key-variable")
        self._url = endpoint.url
        self._settings = settings
        self._temperature = temperature
        self._log = log
        self._replies = {line["request"]: line for line in read_lines(log)}
        self._slots = asyncio.Semaphore(concurrency)
        self._first_request = asyncio.Lock()
        self._has_answered = False
        self._failures_in_a_row = 0
        self._limit_name = "max_tokens"

    @property
    def tokens(self) -> dict[str, int]:
        logged = self._replies.values()
        return {kind: sum(line[kind] for line in logged) for kind in ("prompt", "completion")}

    def model_for(self, instance: Instance) -> Model:
        game = instance.game
        settings = self._settings.updated({**game.settings.context, "observations": "message"})
        if settings.restrict_actions:
            raise UsageError(
                "An API cannot be restricted to listed actions: context.restrict_actions=false."
            )
        chat_format = ChatFormat(
            settings, game.tools is not None, CallFormat(shows_tools=True, shows_results=True)
        )
        return RemoteModel(chat_format, self._complete)

    async def _complete(self, request: dict[str, Any], limit: int) -> LoggedReply | None:
        digest = task_id(json.dumps(request))
        if digest in self._replies:
            return self._replies[digest]
        async with self._first_request:  # Until one request has worked, they go one at a time.
            if not self._has_answered:
                return self._record(digest, await self._ask(request, limit))
        async with self._slots:
            return self._record(digest, await self._ask(request, limit))

    def _record(self, digest: str, logged: LoggedReply | None) -> LoggedReply | None:
        if logged is not None:
            self._replies[digest] = logged
            append_line(self._log, {"request": digest, **logged})
        return logged

    async def _ask(self, request: dict[str, Any], limit: int) -> LoggedReply | None:
        """Send the request. Returns None if the prompt is too long for the model."""
        try:
            try:
                reply = await self._send(request, limit)
            except PromptTooLong as error:
                if not self._has_answered:  # If nothing fits, the settings are at fault.
                    await self._send({"messages": [{"role": "user", "content": "Hi"}]}, limit)
                outcome = "Unless context.overflow can cut it to fit, its episode counts as lost."
                warn_once(f"A prompt was too long for the model. {outcome}", str(error))
                return None
        except HttpError as error:
            raise self._failure(error, request) from None
        if reply.is_filtered:  # That is the server's doing, not the model's.
            raise Outage(f"{self._url} withheld the reply (content_filter).")
        if reply.refusal:
            warn_once("A refusal is scored as a reply. The model refused a task:", reply.refusal)
        return as_logged(reply)

    async def _send(self, request: dict[str, Any], limit: int) -> ApiReply:
        fields = {"temperature": self._temperature, **request, self._limit_name: limit}
        try:
            reply = await self._client.acomplete(fields)
        except HttpError as error:
            # OpenAI's reasoning models know the limit only by a newer name, and say so.
            asks_for_it = error.status == 400 and "max_completion_tokens" in str(error)
            if isinstance(error, PromptTooLong) or not asks_for_it or "max_tokens" not in fields:
                raise
            self._limit_name = "max_completion_tokens"
            return await self._send(request, limit)
        self._has_answered = True
        self._failures_in_a_row = 0
        return reply

    def _failure(self, error: HttpError, request: dict[str, Any]) -> Exception:
        """An outage ends one episode. Before any answer, or after many outages, the evaluation stops."""
        self._failures_in_a_row += 1
        if self._has_answered:
            is_down = self._failures_in_a_row >= _MAX_FAILURES
            return ConnectionError(str(error)) if is_down else Outage(str(error))
        if error.status in (408, 429):
            return ConnectionError(str(error))
        advice = ""
        if isinstance(error, PromptTooLong):
            advice = " Not even one word fits, so lower context.max_reply_tokens."
        elif error.status in (400, 422):
            advice = " If it refuses a field, remove that with --request FIELD=null."
            if any(isinstance(message["content"], list) for message in request["messages"]):
                advice += " The prompt holds images, so the model must be one that takes them."
        elif error.status in (None, 200, 404):
            advice = " Check --api-base and --model."
        return UsageError(f"{error}{advice}")
