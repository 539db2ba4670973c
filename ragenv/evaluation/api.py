"""A model behind an OpenAI-compatible endpoint, as an agent."""

import asyncio
import dataclasses
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from ragenv.api_models import MALFORMED_RESPONSE, ApiModel
from ragenv.config import ContextSettings
from ragenv.errors import Outage, UsageError, require
from ragenv.evaluation import api_messages
from ragenv.evaluation.api_messages import Completion
from ragenv.rollout import Ending, Stop, Turn
from ragenv.rollout.agents import text_answer, text_move
from ragenv.rollout.call_formats import CallFormat
from ragenv.rollout.chat import Answer, LimitReached, ModelCall, Refusal
from ragenv.rollout.conversation import make_conversation
from ragenv.rollout.episode import Move
from ragenv.rollout.instance import Instance
from ragenv.runs import append_line, read_lines
from ragenv.splits import task_id
from ragenv.terminal import printable

logger = logging.getLogger(__name__)

KEY_VARIABLE = "OPENAI_API_KEY"

_API_CALLS = CallFormat(shows_tools=True, shows_results=True)
# Some servers refuse the turn after a call unless these fields of the reply come back.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
_MAX_FAILURES = 20


def public_url(url: str) -> str:
    """`url`, checked to hold no key, since it ends up in the result's files."""
    parts = urlsplit(url)
    may_hold_key = "@" in parts.netloc or parts.query
    if parts.scheme not in ("http", "https") or not parts.netloc or may_hold_key:
        raise UsageError(
            f"--api-base must be like http://host:port/v1, with any key in {KEY_VARIABLE}."
        )
    return url.rstrip("/")


class ApiAgent:
    """Asks an endpoint for each reply. Each goes to `log` at once, and is never asked for again."""

    def __init__(
        self,
        url: str,
        model: str,
        settings: ContextSettings,
        temperature: float,
        log: Path,
        *,
        concurrency: int,
        seconds: float,
        retries: int,
    ) -> None:
        self._openai = require("openai", "api")
        endpoint = ApiModel.model_construct(url=url, model=model, seconds=seconds, retries=retries)
        self._without_key = endpoint.without_key
        # The client backs off between tries, and follows a Retry-After of up to two minutes.
        self._client = self._openai.AsyncOpenAI(**endpoint.client_options())
        self._url = url
        self._model = model
        self._settings = settings
        self._temperature = temperature
        self._log = log
        self._completions = {line["request"]: line for line in read_lines(log)}
        self._slots = asyncio.Semaphore(concurrency)
        self._first_request = asyncio.Lock()
        self._has_answered = False
        self._failures_in_a_row = 0
        self._limit_name = "max_tokens"
        self._refusals = 0
        self._by_episode: WeakKeyDictionary[Instance, list[Completion]] = WeakKeyDictionary()

    @property
    def tokens(self) -> dict[str, int]:
        logged = self._completions.values()
        return {kind: sum(line[kind] for line in logged) for kind in ("prompt", "completion")}

    async def aclose(self) -> None:
        await self._client.close()

    async def move(self, instance: Instance, turns: Sequence[Turn], seed: int) -> Move | None:
        situation = instance.situations[-1]
        settings = self._settings.updated({**situation.briefing.context, "observations": "message"})
        if settings.restrict_actions:
            raise UsageError(
                "An API cannot be restricted to listed actions: context.restrict_actions=false."
            )
        conversation = make_conversation(settings, situation.briefing, _API_CALLS)
        earlier = self._by_episode.setdefault(instance, [])
        messages = api_messages.of_episode(conversation, instance.situations, turns, earlier)
        request = {"messages": messages, "seed": seed >> 32}
        if tools := conversation.native_tools(situation.briefing):
            request["tools"] = list(map(json.loads, tools))
        if (completion := await self._complete(request, settings.max_reply_tokens)) is None:
            return None
        earlier.append(completion)
        text, stop = api_messages.as_sampled(completion, conversation.dialect)
        return text_move(text, stop, conversation.dialect, situation.demand)

    async def answer(self, instance: Instance, turns: Sequence[Turn], call: ModelCall) -> Answer:
        chat = call.request
        if chat.prefill:
            raise Refusal("An API model cannot go on from the start of a reply.", param="messages")
        settings = self._settings.updated(call.briefing.context)
        earlier = self._by_episode.setdefault(instance, [])
        request = {
            "messages": api_messages.of_chat(chat.messages, earlier),
            "seed": call.seed >> 32,
        }
        request |= api_messages.tool_fields(chat)
        limit = chat.reply_limit(settings.max_reply_tokens)
        if (completion := await self._complete(request, limit)) is None:
            message = "The prompt is longer than the model's maximum context length."
            raise LimitReached(Ending.CONTEXT_LIMIT, message)
        earlier.append(completion)
        stop = Stop.LENGTH if completion["cut"] else Stop.END_TOKEN
        move, reply = text_answer(
            completion["text"] + api_messages.calls_in_tags(completion), stop, chat, think=False
        )
        tokens = {"prompt_tokens": completion["prompt"], "reply_tokens": completion["completion"]}
        return Answer(move, dataclasses.replace(reply, **tokens))

    async def _complete(self, request: dict[str, Any], limit: int) -> Completion | None:
        digest = task_id(json.dumps(request))
        if digest in self._completions:
            return self._completions[digest]
        async with self._first_request:  # Until one request has worked, they go one at a time.
            if not self._has_answered:
                completion = await self._ask(request, limit)
                return self._record(digest, completion)
        async with self._slots:
            return self._record(digest, await self._ask(request, limit))

    def _record(self, digest: str, completion: Completion | None) -> Completion | None:
        if completion is not None:
            self._completions[digest] = completion
            append_line(self._log, {"request": digest, **completion})
        return completion

    async def _ask(self, request: dict[str, Any], limit: int) -> Completion | None:
        """Send the request. Returns None if the prompt is too long for the model."""
        options = {"temperature": self._temperature, **request, self._limit_name: limit}
        try:
            response = await self._client.chat.completions.create(model=self._model, **options)
            choice, usage = response.choices[0], response.usage
            if choice.finish_reason in ("error", "abort"):
                raise self._openai.OpenAIError(f"the reply ended in '{choice.finish_reason}'")
            completion = {
                **self._read_message(choice.message.model_dump(warnings=False)),
                "cut": choice.finish_reason == "length",
                "prompt": getattr(usage, "prompt_tokens", None) or 0,
                "completion": getattr(usage, "completion_tokens", None) or 0,
            }
        except (self._openai.OpenAIError, *MALFORMED_RESPONSE) as error:
            status = getattr(error, "status_code", None)
            cause = self._without_key(str(error))[:400]
            if status == 400:
                if "max_completion_tokens" in cause and self._limit_name == "max_tokens":
                    self._limit_name = "max_completion_tokens"
                    return await self._ask(request, limit)
                if self._has_answered and re.search("context.length", cause):
                    return None
            raise self._failure(error, status, cause) from None
        self._has_answered = True
        self._failures_in_a_row = 0
        if choice.finish_reason == "content_filter":  # That is the server's doing, not the model's.
            raise Outage(f"{self._url} withheld the reply (content_filter).")
        return completion

    def _read_message(self, message: dict[str, Any]) -> Completion:
        text = _text_of(message["content"])
        if refusal := message.get("refusal"):  # It is the model's own reply, and is scored as one.
            text += refusal
            self._refusals += 1
            if self._refusals == 1:
                logger.warning(
                    "The model refused a task: %s", printable(self._without_key(refusal))
                )
        made = message["tool_calls"] or ()
        returned = {field: message[field] for field in _REASONING_FIELDS if message.get(field)}
        return {
            "text": self._without_key(text),
            "calls": [[call["function"]["name"], call["function"]["arguments"]] for call in made],
            "returned": json.loads(self._without_key(json.dumps(returned))),
            "call_extras": [call.get("extra_content") for call in made],
        }

    def _failure(self, error: Exception, status: int | None, cause: str) -> Exception:
        """An outage ends one episode. Before any answer, or after many outages, the evaluation stops."""
        if not isinstance(error, self._openai.OpenAIError):
            cause = "its answer is not a chat completion"
        message = f"{self._url} failed: {cause}"
        if status in (401, 403):
            message += f" Check {KEY_VARIABLE}."
        if status in (None, 404) and not self._has_answered:
            message += " Check --api-base and --model."
        self._failures_in_a_row += 1
        if not self._has_answered:
            temporary = status == 429 or isinstance(error, self._openai.APITimeoutError)
            return ConnectionError(message) if temporary else UsageError(message)
        if self._failures_in_a_row < _MAX_FAILURES:
            return Outage(message)
        return ConnectionError(message)


def _text_of(content: Any) -> str:
    """Some servers give a list of parts, among which the reasoning is not of the type `text`."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type", "text") == "text")
    return content or ""
