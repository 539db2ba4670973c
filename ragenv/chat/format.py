"""How a chat is laid out as text for a model: its system message, tool calls and their results."""

import itertools
from collections.abc import Callable, Sequence

from ragenv.chat import fences
from ragenv.chat.call_formats import CallFormat
from ragenv.chat.dialects import AnswerTags, BareLine, CodeFences, Dialect, FunctionCalls
from ragenv.chat.image_tokens import IMAGE_MARK, ROLES_WITH_IMAGES, with_marks
from ragenv.chat.message import ChatRefused, Message, images_in
from ragenv.chat.reasoning import END_THINK, THINK
from ragenv.config import ContextSettings
from ragenv.errors import UsageError


class ChatFormat:
    """The format that `settings` choose, for an environment that does or does not have tools."""

    def __init__(
        self, settings: ContextSettings, has_tools: bool, call_format: CallFormat | None = None
    ) -> None:
        _check_dialect(settings.dialect, has_tools)
        self.settings, self.has_tools = settings, has_tools
        self.dialect: Dialect
        self.spliced = False
        """Whether a tool's result continues the message of the reply that called the tool."""
        self.call_format: CallFormat | None = None
        """How tool calls are written, in the dialect `tool_call`."""
        if not has_tools:
            kind = BareLine if settings.dialect == "bare" else AnswerTags
            self.dialect = kind(settings.think, settings.action_separator, settings.stop_strings)
        elif settings.dialect == "code":
            self.dialect = CodeFences(settings.think, settings.stop_strings)
            self.spliced = settings.observations != "message" and not settings.turn_separator
        else:
            self.call_format = call_format or CallFormat()
            self.dialect = FunctionCalls(settings.think, settings.stop_strings, self.call_format)
            self.spliced = settings.observations == "spliced"

    def native_tools(self, tools: tuple[str, ...] | None) -> tuple[str, ...]:
        """The schemas that the chat template, or the server, is to show."""
        shown = self.settings.show_tools and self.call_format and self.call_format.shows_tools
        return (tools or ()) if shown else ()

    def with_system(
        self, messages: Sequence[Message], tools: tuple[str, ...] | None
    ) -> tuple[Message, ...]:
        """`messages` with the system message of the settings, and with guidance on the tools."""
        system = self.settings.system_message
        guidance = "" if tools is None else self._guidance(tools)
        if messages[0].role == "system":
            system = messages[0].text if system is None else system
            messages = messages[1:]
        if system is None and not guidance:
            return tuple(messages)
        return Message.of("system", "\n\n".join(filter(None, [system, guidance]))), *messages

    def laid_out(self, messages: Sequence[Message]) -> list[Message]:
        """`messages` as a template or a server takes them.

        Calls stay data where they can. Any others are written into their replies' text.
        """
        chat: list[Message] = []
        for is_result, run in itertools.groupby(messages, key=lambda each: each.role == "tool"):
            if is_result and chat and chat[-1].role == "assistant" and not chat[-1].calls:
                for shown in self.results(chat[-1].text, [result.text for result in run]):
                    _append(chat, shown, joins=True)
                continue
            for message in run:
                if self._keeps_calls(message):
                    chat.append(message)
                else:
                    joins = self.spliced or message.ids is not None
                    _append(chat, Message.of(message.role, self.text_of(message)), joins)
        return chat

    def text_of(self, message: Message) -> str:
        """A message's text, with its calls as the model would write them."""
        if message.ids is None and (made := message.calls):
            return self.dialect.with_calls(message.text, made)
        return message.text

    def results(self, reply: str, results: Sequence[str]) -> tuple[Message, ...]:
        """The messages that show what the tool calls in `reply` gave."""
        output = "\n".join(results)
        if self.settings.turn_separator:
            return (Message.of("user", output),)
        if isinstance(self.dialect, CodeFences):
            if self.spliced:
                return (Message.of("assistant", self.dialect.splice(reply, output)),)
            return (Message.of("user", fences.wrap_output("", output).strip()),)
        if self.spliced:
            return (Message.of("assistant", f"\n{results_in_tags(results)}\n"),)
        if self.call_format and not self.call_format.shows_results:
            return (Message.of("user", results_in_tags(results)),)
        return tuple(Message.of("tool", result) for result in results)

    def _keeps_calls(self, message: Message) -> bool:
        is_own_layout = self.spliced or self.settings.turn_separator
        if self.call_format is None or is_own_layout or message.ids is not None:
            return False
        return bool(message.calls) and self.call_format.takes_as_data(message.calls)

    def _guidance(self, tools: tuple[str, ...]) -> str:
        lines = []
        if tools and self.settings.show_tools and not self.native_tools(tools):
            if self.call_format is None:
                lines.append(
                    "To run Python, write a ```python block that prints what you need, and then "
                    f"{fences.OUTPUT_FENCE} on a new line. The output will follow."
                )
            else:
                example = self.call_format.example()
                lines += ["You have these tools:", *tools, "To call one, write:", example]
        if self.settings.think:
            lines.append(f"First reason between {THINK} and {END_THINK}.")
        return "\n".join(lines)


def keeping_images(
    lay_out: Callable[[Sequence[Message]], Sequence[Message]], messages: Sequence[Message]
) -> Sequence[Message]:
    """`lay_out(messages)`, with each image in its place. A layout itself handles only text."""
    images = images_in(messages)
    if not images:
        return lay_out(messages)
    laid_out = lay_out(list(map(with_marks, messages)))
    shown = (message.text for message in laid_out if message.role in ROLES_WITH_IMAGES)
    if sum(text.count(IMAGE_MARK) for text in shown) != len(images):
        raise ChatRefused("An image must be in a message of the user or of a tool.")
    remaining, chat = iter(images), []
    for message in laid_out:
        if message.role in ROLES_WITH_IMAGES:
            first, *later = message.text.split(IMAGE_MARK)
            rest = (part for text in later for part in (next(remaining), text))
            message = Message(message.role, (first, *rest))
        chat.append(message)
    return chat


def results_in_tags(results: Sequence[str]) -> str:
    """Tools' results as the text of an ordinary message, for a template with no role for them."""
    return "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)


def with_results_from_user(
    messages: Sequence[Message], join: Callable[[Sequence[str]], str] = results_in_tags
) -> tuple[Message, ...]:
    """Each run of results that follows no listed call becomes one message from the user."""
    chat: list[Message] = []
    for role, run in itertools.groupby(messages, key=lambda message: message.role):
        if role == "tool" and not (chat and chat[-1].calls):
            chat.append(Message.of("user", join([result.text for result in run])))
        else:
            chat += run
    return tuple(chat)


def _append(chat: list[Message], message: Message, joins: bool) -> None:
    """Add a message. If it `joins`, two in a row from the assistant become one."""
    if joins and chat and message.role == chat[-1].role == "assistant":
        message = Message.of("assistant", chat.pop().text + message.text)
    chat.append(message)


def _check_dialect(dialect: str, has_tools: bool) -> None:
    if not has_tools and dialect in ("tool_call", "code"):
        raise UsageError(f"context.dialect={dialect} needs an environment with tools.")
    if has_tools and dialect in ("answer", "bare"):
        raise UsageError(
            f"context.dialect={dialect} cannot call this environment's tools. Set it "
            "to tool_call or code, for this tag alone under envs.TAG.context."
        )
