"""A model behind an OpenAI-compatible endpoint, as an agent. It is the only importer of openai."""

import asyncio
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ragenv.config import ContextSettings
from ragenv.errors import Outage, UsageError, require
from ragenv.rollout import Reply, Stop, Turn
from ragenv.rollout.agents import NO_PROMPT
from ragenv.rollout.conversation import Conversation, NativeCalls, make_conversation
from ragenv.rollout.dialects import END_THINK, THINK, AnswerTags, FunctionCalls
from ragenv.rollout.episode import Move
from ragenv.rollout.instance import Instance
from ragenv.runs import append_line, read_lines
from ragenv.splits import task_id
from ragenv.tools import calls
from ragenv.tools.protocol import CallError

KEY_VARIABLE = "OPENAI_API_KEY"

_MAX_FAILURES = 20

_Said = dict[str, Any]


def public_url(url: str) -> str:
    """A key in the URL would end up in the result's files."""
    parts = urlsplit(url)
    if (
        parts.scheme not in ("http", "https")
        or not parts.netloc
        or "@" in parts.netloc
        or parts.query
    ):
        raise UsageError(
            f"--api-base must be like http://host:port/v1, with any key in {KEY_VARIABLE}."
        )
    return url.rstrip("/")


class ApiAgent:
    """Every answer is written to `log` at once, and is never asked for again."""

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
        self._key = os.environ.get(KEY_VARIABLE, "")
        # The client backs off between tries, and waits as long as Retry-After says.
        self._client = self._openai.AsyncOpenAI(
            base_url=url, api_key=self._key or "none", timeout=seconds, max_retries=retries
        )
        self._url, self._model, self._settings, self._temperature = (
            url,
            model,
            settings,
            temperature,
        )
        self._log, self._answers = log, {said["request"]: said for said in read_lines(log)}
        self._slots, self._first = asyncio.Semaphore(concurrency), asyncio.Lock()
        self._proven, self._failures = False, 0
        self._limit_name = "max_tokens"

    @property
    def tokens(self) -> dict[str, int]:
        return {
            kind: sum(said[kind] for said in self._answers.values())
            for kind in ("prompt", "completion")
        }

    async def aclose(self) -> None:
        await self._client.close()

    async def move(self, instance: Instance, turns: Sequence[Turn], seed: int) -> Move | None:
        situation = instance.situations[-1]
        settings = self._settings.updated({**situation.briefing.context, "observations": "message"})
        if settings.restrict_actions:
            raise UsageError(
                "An API cannot be restricted to listed actions: context.restrict_actions=false."
            )
        conversation = make_conversation(settings, situation.briefing, NativeCalls.TAGGED)
        request: dict[str, Any] = {
            "messages": _messages(conversation, instance, turns),
            "seed": seed >> 32,
        }
        if tools := conversation.native_tools(situation.briefing):
            request["tools"] = list(map(json.loads, tools))
        if (said := await self._answer(request, settings.max_reply_tokens)) is None:
            return None
        text, stop = _as_sampled(said, conversation)
        actions, starts = conversation.dialect.read(text, situation.demand, stop is Stop.LENGTH)
        return Move(NO_PROMPT, Reply((), (), stop), text, actions, (0,) * len(starts))

    async def _answer(self, request: dict[str, Any], limit: int) -> _Said | None:
        name = task_id(json.dumps(request))
        if name not in self._answers:
            async with self._first:  # Until one request has worked, they go one at a time.
                if not self._proven:
                    said, self._proven = await self._ask(request, limit), True
                    return self._keep(name, said)
            async with self._slots:
                return self._keep(name, await self._ask(request, limit))
        return self._answers[name]

    def _keep(self, name: str, said: _Said | None) -> _Said | None:
        if said is not None:
            self._answers[name] = said
            append_line(self._log, {"request": name, **said})
        return said

    async def _ask(self, request: dict[str, Any], limit: int) -> _Said | None:
        """None if the prompt is too long for the model."""
        try:
            response = await self._client.chat.completions.create(
                model=self._model,
                temperature=self._temperature,
                **request,
                **{self._limit_name: limit},
            )
            choice, usage = response.choices[0], response.usage
            if choice.finish_reason in ("error", "abort"):
                raise self._openai.OpenAIError(f"the reply ended in '{choice.finish_reason}'")
            self._failures = 0
            return {
                "text": self._hidden(choice.message.content or ""),
                "calls": [
                    [c.function.name, c.function.arguments] for c in choice.message.tool_calls or ()
                ],
                "cut": choice.finish_reason == "length",
                "prompt": getattr(usage, "prompt_tokens", None) or 0,
                "completion": getattr(usage, "completion_tokens", None) or 0,
            }
        except (
            self._openai.OpenAIError,
            AttributeError,
            IndexError,
            TypeError,
            ValueError,
        ) as error:
            status, cause = getattr(error, "status_code", None), self._hidden(str(error))[:400]
            if (
                status == 400
                and "max_completion_tokens" in cause
                and self._limit_name == "max_tokens"
            ):
                self._limit_name = "max_completion_tokens"
                return await self._ask(request, limit)
            if status == 400 and self._proven and re.search("context.length", cause):
                return None
            raise self._failure(error, status, cause) from None

    def _failure(self, error: Exception, status: int | None, cause: str) -> Exception:
        """An outage ends one episode. Before any answer, or after many, the evaluation stops."""
        if not isinstance(error, self._openai.OpenAIError):
            cause = "its answer is not a chat completion"
        hint = f" Check {KEY_VARIABLE}." * (status in (401, 403))
        hint += " Check --api-base and --model." * (status in (None, 404) and not self._proven)
        self._failures += 1
        kind: type[Exception] = Outage if self._failures < _MAX_FAILURES else ConnectionError
        if not self._proven:
            passing = status == 429 or isinstance(error, self._openai.APITimeoutError)
            kind = ConnectionError if passing else UsageError
        return kind(f"{self._url} failed: {cause}{hint}")

    def _hidden(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _as_sampled(said: _Said, conversation: Conversation) -> tuple[str, Stop]:
    """An API has no prefill and drops stop strings, so the reply is cut here to how it would read."""
    dialect, text = conversation.dialect, said["text"]
    stop = Stop.LENGTH if said["cut"] else Stop.END_TOKEN
    for string in dialect.stop_strings:
        if string in text:
            text, stop = text[: text.index(string) + len(string)], Stop.STOP_STRING
    if isinstance(dialect, AnswerTags) and "<answer>" in text and END_THINK not in text:
        before, tag, rest = text.partition("<answer>")
        text = f"{THINK}{before}{END_THINK}" * (dialect.opening == THINK) + tag + rest
    elif dialect.opening == THINK and END_THINK not in text and stop is not Stop.LENGTH:
        text = THINK + END_THINK + text  # The server keeps the reasoning to itself.
    for name, arguments in said["calls"]:
        call = f'{{"name": {json.dumps(name)}, "arguments": {arguments or "{}"}}}'
        text += f"{calls.OPEN}\n{call}\n{calls.CLOSE}"
    return text, stop


def _messages(
    conversation: Conversation, instance: Instance, turns: Sequence[Turn]
) -> list[dict[str, Any]]:
    oldest = conversation.oldest(len(turns))
    chat: list[dict[str, Any]] = [
        {"role": role, "content": text}
        for role, text in conversation.opening(instance.situations, turns, oldest)
    ]
    for index in range(oldest, len(turns)):
        turn, between = turns[index], conversation.between(instance.situations, turns, index + 1)
        made = (
            _native_calls(turn, index) if isinstance(conversation.dialect, FunctionCalls) else None
        )
        if made:
            chat.append(
                {
                    "role": "assistant",
                    "content": turn.text.partition(calls.OPEN)[0],
                    "tool_calls": made,
                }
            )
            pairs = zip(made, turn.outcome.results, strict=True)
            chat += (
                {"role": "tool", "tool_call_id": call["id"], "content": text}
                for call, text in pairs
            )
        else:
            chat.append({"role": "assistant", "content": turn.text})
            chat.append({"role": "user", "content": "\n".join(text for _, text in between)})
    return chat


def _native_calls(turn: Turn, index: int) -> list[dict[str, Any]] | None:
    """None if one is malformed, which a server would refuse to be shown as a call."""
    try:
        made = [calls.read_call(action) for action in turn.outcome.executed]
    except CallError:
        return None
    return [
        {
            "id": f"c{index:04d}{n:04d}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(given)},
        }
        for n, (name, given) in enumerate(made)
    ]
