"""One episode's model behind an API: each chat becomes a request of OpenAI's Chat Completions."""

import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ragenv.api_models.replies import ApiReply
from ragenv.chat import calls
from ragenv.chat.dialects import AnswerTags, Dialect
from ragenv.chat.format import ChatFormat, keeping_images, with_results_from_user
from ragenv.chat.message import Chat, ChatRefused, ContextFull, Message, images_in
from ragenv.chat.openai import as_openai, with_images_after_results
from ragenv.chat.reasoning import END_THINK, THINK, in_reasoning
from ragenv.images import Image
from ragenv.rollout import Stop
from ragenv.rollout.model import Completion, Model

# Providers count an image's tokens differently. These are typical figures.
_PIXELS_PER_TOKEN = 750
_FEWEST_IMAGE_TOKENS, _MOST_IMAGE_TOKENS = 85, 1600

LoggedReply = dict[str, Any]
"""A line of the log: `text`, `calls`, `cut`, and the token counts `prompt` and `completion`.

It may also have `returned` and `call_extras`: the server's own fields of the message and of each call.
"""

Ask = Callable[[dict[str, Any], int], Awaitable[LoggedReply | None]]
"""Is given a request and the most tokens for its reply. Returns None if the prompt is too long."""


class RemoteModel(Model):
    def __init__(self, chat_format: ChatFormat, ask: Ask) -> None:
        super().__init__(chat_format)
        self._ask = ask
        self._replies: list[LoggedReply] = []
        # The server's context may be far larger, so the default waits until it refuses a prompt.
        if chat_format.settings.overflow in ("mask", "summarise"):
            self.context_tokens = chat_format.settings.max_tokens

    async def reply(self, chat: Chat) -> Completion:
        if chat.prefill:
            raise ChatRefused("An API model cannot go on from the start of a reply.")
        request = {"messages": self._messages(chat), "seed": chat.seed >> 32}
        request |= _tool_fields(chat, self.format.native_tools(chat.tools))
        if (logged := await self._ask(request, self.reply_tokens(chat))) is None:
            refused = self.count_tokens(chat)
            self.context_tokens = max(min(refused, self.context_tokens or refused) * 3 // 4, 1)
            raise ContextFull("less than it needs")
        if chat.asks_for_summary:
            stop = Stop.LENGTH if logged["cut"] else Stop.END_TOKEN
            return self.completion_of(chat, logged["text"], stop)
        self._replies.append(logged)
        completion = self.completion_of(chat, *_as_sampled(logged, self.format.dialect))
        completion.usage = (logged["prompt"], logged["completion"])
        return completion

    def count_tokens(self, chat: Chat) -> int:
        return super().count_tokens(chat) + sum(map(_estimated_tokens, images_in(chat.messages)))

    def _messages(self, chat: Chat) -> list[dict[str, Any]]:
        """A reply that made calls goes back with the fields that the server gave it."""

        def lay_out(said: Sequence[Message]) -> Sequence[Message]:
            # A server refuses a result that answers no listed call.
            shown = with_results_from_user(self.format.laid_out(said), "\n".join)
            return self.format.with_system(shown, chat.tools)

        said = [self._with_calls_apart(chat.messages, n) for n in range(len(chat.messages))]
        messages = with_images_after_results(keeping_images(lay_out, said))
        entries = as_openai(messages)
        unused = list(self._replies)
        for message, entry in reversed(list(zip(messages, entries, strict=True))):
            entry.pop("name", None)
            if message.calls and (source := _take_source(message.calls, unused)):
                entry |= source.get("returned", {})
                extras = source.get("call_extras", ())
                for call, extra in zip(entry["tool_calls"], extras, strict=False):
                    if extra:
                        call["extra_content"] = extra
        return entries

    def _with_calls_apart(self, messages: Sequence[Message], index: int) -> Message:
        """This model's own reply spells its calls out. If each has a result, they go as data instead."""
        reply, call_format = messages[index], self.format.call_format
        made = reply.calls
        answers = [message.role for message in messages[index + 1 : index + 1 + len(made)]]
        is_answered = bool(made) and answers == ["tool"] * len(made)
        if reply.ids is None or not (
            is_answered and call_format and call_format.takes_as_data(made)
        ):
            return reply
        return Message.of(reply.role, reply.text.partition(calls.OPEN)[0], made)


def as_logged(reply: ApiReply) -> LoggedReply:
    return {
        "text": reply.text + reply.refusal,
        "calls": [[call.name, call.arguments] for call in reply.calls],
        "returned": reply.reasoning,
        "call_extras": [call.extra_content for call in reply.calls],
        "cut": reply.is_cut_off,
        "prompt": reply.prompt_tokens,
        "completion": reply.reply_tokens,
    }


def _estimated_tokens(image: Image) -> int:
    width, height = image.size
    return min(max(width * height // _PIXELS_PER_TOKEN, _FEWEST_IMAGE_TOKENS), _MOST_IMAGE_TOKENS)


def _take_source(actions: Sequence[str], replies: list[LoggedReply]) -> LoggedReply | None:
    """Remove and return the latest of `replies` that starts with these calls."""
    wanted = list(map(calls.read_call, actions))
    for index in reversed(range(len(replies))):
        own = filter(
            calls.is_well_formed, calls.find_calls(_calls_in_tags(replies[index]), 0).values()
        )
        if list(map(calls.read_call, own))[: len(wanted)] == wanted:
            return replies.pop(index)
    return None


def _tool_fields(chat: Chat, tools: Sequence[str]) -> dict[str, Any]:
    """The fields of a request that say which tools there are, and which must be called."""
    if not tools:
        return {}
    fields: dict[str, Any] = {"tools": list(map(json.loads, tools))}
    if chat.required_tool:
        fields["tool_choice"] = {"type": "function", "function": {"name": chat.required_tool}}
    elif chat.tool_choice in ("none", "required"):
        fields["tool_choice"] = chat.tool_choice
    if chat.one_call:
        fields["parallel_tool_calls"] = False
    return fields


def _as_sampled(logged: LoggedReply, dialect: Dialect) -> tuple[str, Stop]:
    """The reply as a sampler would give it. An API takes no prefill, and is sent no stop strings."""
    text = logged["text"]
    stop = Stop.LENGTH if logged["cut"] else Stop.END_TOKEN
    for string in dialect.stop_strings:
        if string in text:
            text = text[: text.index(string) + len(string)]
            stop = Stop.STOP_STRING
    shows_reasoning = THINK in text or END_THINK in text
    if isinstance(dialect, AnswerTags) and "<answer>" in text and not shows_reasoning:
        reasoning, tag, rest = text.partition("<answer>")
        text = dialect.thought(reasoning) + tag + rest
    elif not shows_reasoning and (stop is not Stop.LENGTH or logged.get("returned")):
        text = dialect.thought("") + text  # The server keeps the reasoning to itself.
    elif not shows_reasoning and dialect.think:
        text = THINK + text  # It was cut off in reasoning that its template had opened.
    if logged["calls"] and in_reasoning(text, len(text)):
        text += END_THINK  # The server has found these calls outside it.
    return text + _calls_in_tags(logged), stop


def _calls_in_tags(logged: LoggedReply) -> str:
    """Its tool calls, as a sampler would have written them."""
    return "".join(
        calls.in_tags(f'{{"name": {json.dumps(name)}, "arguments": {arguments or "{}"}}}')
        for name, arguments in logged["calls"]
    )
