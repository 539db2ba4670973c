"""Turns messages into ids through a model's own chat template.

All that is known of a template is learned by rendering probes, never from the model's name. Text
inside a message can never become one of the template's control tokens.
"""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from ragenv.chat import calls
from ragenv.chat.call_formats import CallFormat
from ragenv.chat.call_formats.native import ONE_CALL, NativeCallFormat
from ragenv.chat.call_formats.rendering import PROBE_TOOLS, CallRenderer
from ragenv.chat.dialects import Dialect
from ragenv.chat.format import with_results_from_user
from ragenv.chat.image_tokens import with_content_parts
from ragenv.chat.message import ChatRefused, ContextFull, Ids, Message
from ragenv.chat.openai import as_openai
from ragenv.chat.reasoning import END_THINK, THINK
from ragenv.config import ContextSettings
from ragenv.errors import UsageError
from ragenv.files.text import read_text

LONGEST_TOKEN = 128  # In characters.

_REPLY, _SYSTEM = "RagenvReplyProbe", "RagenvSystemProbe"
_SPLIT = "\ufdd0"  # A Unicode noncharacter. The text on either side is encoded separately.
_REPLY_TAGS = {THINK, END_THINK, "<answer>", "</answer>", calls.OPEN, calls.CLOSE}
_QUESTION = Message.of("user", "A")
_PROBE_CHAT = (_QUESTION, Message.of("assistant", _REPLY))
_UNUSUAL_ORDERS = (
    ("system",),
    ("system", "system", "assistant", "assistant", "system", "user", "user", "system", "user"),
)


class Tokenizer(Protocol):
    """The part of a Hugging Face tokenizer that ragenv uses."""

    @property
    def eos_token_id(self) -> Any: ...
    @property
    def added_tokens_decoder(self) -> Mapping[int, Any]: ...
    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any: ...
    def encode(self, *args: Any, **kwargs: Any) -> Any: ...
    def decode(self, *args: Any, **kwargs: Any) -> Any: ...


class ChatTemplate:
    """Encodes chats for one tokenizer, and knows what its template does with turns and tools.

    `placeholders` are the ids that a vision-language model reserves for images and videos.
    """

    def __init__(
        self, tokenizer: Tokenizer, settings: ContextSettings, placeholders: Ids = ()
    ) -> None:
        self._tokenizer, self._settings, self._placeholders = tokenizer, settings, placeholders
        path = settings.chat_template
        self._source = None if path is None else read_text(Path(path))
        # The members of a group, and all episodes that reach one state, ask for the same ids.
        self.bridge = functools.lru_cache(maxsize=4096)(self._bridge)
        self.decode = functools.lru_cache(maxsize=1024)(self._decode)

        self._has_system_role = True
        self._native: NativeCallFormat | None = None
        self._needs_parts = False  # The probe on the next line reads it.
        self._needs_parts = bool(placeholders) and not self._shows_plain_text()
        conversation = self._render([*_PROBE_CHAT, Message.of("user", "B")], ending="header")
        if _REPLY not in conversation:
            raise UsageError("The chat template drops the assistant's messages.")
        self._has_system_role = self._shows_system_message()
        self._takes_any_order = all(map(self._shows_in_order, _UNUSUAL_ORDERS))
        self.turn_end = self._leading_added_token(conversation.partition(_REPLY)[2])
        """The token with which the template ends a reply, if it has one."""

        native = self._native_call_format()
        self.misread_calls = native.misread if native else []
        """The kinds of tool call that the template writes, and that cannot be read back."""
        self._native = native if native and ONE_CALL not in native.misread else None
        self.call_format = self._native or CallFormat()
        self.call_end = self.turn_end
        """The token with which it ends a reply that calls a tool."""
        if self._native and self._native.shows_results:
            after_call = self._native.renderer.after_calls(["A"], ["B"], "header")
            self.call_end = self._leading_added_token(after_call)
            conversation += after_call
        conversation += "".join(self.call_format.markers) + self._decode(placeholders)
        self._control_tokens = self._find_control_tokens(conversation)

    def open_reply(self, dialect: Dialect) -> tuple[str, str]:
        """The text to add to the generation prompt, and the start of the reply that it then holds.

        Some templates open a think block themselves: it is then used, or else closed.
        """
        opening = dialect.opening
        prompt = self._render([_QUESTION])
        if not prompt.rstrip().endswith(THINK):
            return opening, opening
        if dialect.think:
            return "", prompt[prompt.rindex(THINK) :]
        return f"{END_THINK}\n\n{opening}", opening

    def keeps_history(self, dialect: Dialect, role: str) -> bool:
        """Whether a prompt starts with the one before and its reply, after a message from `role`."""
        if role == "tool" and self._native and not self._native.is_plain_json:
            return True  # Rendering anew would need each call as data, and a malformed one is not.
        prefill, start = self.open_reply(dialect)
        sampled = dialect.write([_REPLY], "so").removeprefix(dialect.opening)
        reply = Message.of("assistant", start + sampled)
        later = self._render([_QUESTION, reply, Message.of(role, "B")])
        # SmolVLM's template puts a space before a reply, which the model itself writes there.
        gaps = ("", " ") if self._placeholders else ("",)
        header = self._render([_QUESTION])
        return later.startswith(tuple(header + gap + prefill + sampled for gap in gaps))

    def encode(self, text: str, markers: frozenset[str] = frozenset()) -> Ids:
        """Encode plain text, in which no control token is recognised but the `markers`."""
        return self._encode(self._escape(text, markers))

    def encode_around(self, before: str, text: str = "", after: str = "") -> Ids:
        """Encode the three in a row. Control tokens are recognised in `before` and `after` only."""
        return self._encode(before + self._escape(text) + after)

    def strip_control_tokens(self, text: str, markers: frozenset[str]) -> str:
        """`text` with no control token but the `markers`."""
        return self._control_tokens.sub(lambda token: token[0] if token[0] in markers else "", text)

    def _decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def prompt(
        self,
        messages: tuple[Message, ...],
        tools: tuple[str, ...],
        prefill: str,
        markers: frozenset[str] = frozenset(),
    ) -> Ids:
        """Encode a whole conversation, ready for the next reply. Replies may hold the `markers`."""
        if self._native and not self._native.renderer.shows_results_alone:
            messages = with_results_from_user(messages)
        if not self._takes_any_order:
            messages = _in_usual_order(messages)
        schemas = [json.loads(self._escape(tool)) for tool in tools]
        return self._encode_prompt(
            self._render(self._escaped(messages, markers), schemas) + prefill
        )

    def _escaped(self, messages: Sequence[Message], markers: frozenset[str]) -> list[Message]:
        escaped = []
        for message in messages:
            text = self._escape(
                message.text, markers if message.role == "assistant" else frozenset()
            )
            # Writing a call anew undoes JSON's escapes, which could hide a control token.
            made = [calls.write_call(*calls.read_call(action)) for action in message.calls]
            escaped.append(Message.of(message.role, text, map(self._escape, made)))
        return escaped

    def _bridge(
        self, messages: tuple[Message, ...], prefill: str, called: tuple[str, ...] = ()
    ) -> Ids:
        """Encode what lies between two replies: the end of a turn, `messages`, and the next header.

        If the messages are results in the role `tool`, then `called` names the tool of each.
        """
        if not called and self._native and not self._native.renderer.shows_results_alone:
            messages = with_results_from_user(messages)
        if not called and not self._takes_any_order:
            messages = _taking_turns(messages)
        escaped = self._escaped(messages, self.call_format.markers)
        if called and self._native:
            names = list(map(self._escape, called))
            results = [message.text for message in escaped]
            between = self._native.renderer.after_calls(
                names, results, self._settings.prompt_ending
            )
        else:
            between = self._render([*_PROBE_CHAT, *escaped]).partition(_REPLY)[2]
        return self._encode_prompt(between + prefill)

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Any] = (), ending: str | None = None
    ) -> str:
        as_text = bool(self._native and self._native.renderer.arguments_as_text)
        return self._apply(
            as_openai(messages, as_text), tools, ending or self._settings.prompt_ending
        )

    def _apply(self, messages: Sequence[dict[str, Any]], tools: Sequence[Any], ending: str) -> str:
        chat = list(messages)
        if not self._has_system_role:
            chat = _with_system_from_user(chat)
        if self._placeholders:
            chat = [with_content_parts(message, self._needs_parts) for message in chat]
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    chat,
                    tools=list(tools) or None,
                    chat_template=self._source,
                    tokenize=False,
                    add_generation_prompt=ending == "header",
                    continue_final_message=ending == "open",
                    enable_thinking=self._settings.think,
                )
            )
        except Exception as error:  # A template is a program, and may raise anything.
            if self._source is None and not getattr(self._tokenizer, "chat_template", True):
                raise UsageError(
                    "The model has no chat template. Use an instruct model, or set "
                    "context.chat_template."
                ) from None
            name = self._settings.chat_template or "The model's chat template"
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise ChatRefused(f"{name} failed{line}: {error}") from error

    def _shows_plain_text(self) -> bool:
        """Some templates show a message only if its content is a list of parts."""
        try:
            return _REPLY in self._render([Message.of("user", _REPLY)], ending="header")
        except UsageError:
            return False

    def _shows_system_message(self) -> bool:
        try:
            return _SYSTEM in self._render(
                [Message.of("system", _SYSTEM), _QUESTION], ending="header"
            )
        except UsageError:
            return False

    def _shows_in_order(self, roles: Sequence[str]) -> bool:
        """Whether messages with these roles are neither refused, nor dropped, nor moved."""
        texts = [f"RagenvProbe{number}" for number in range(len(roles))]
        try:
            written = self._render(list(map(Message.of, roles, texts)), PROBE_TOOLS, "header")
        except UsageError:
            return False
        return re.findall(r"RagenvProbe\d", written) == texts

    def _native_call_format(self) -> NativeCallFormat | None:
        try:
            renderer = CallRenderer(self._apply)
        except UsageError:
            return None
        added = [token.content for token in self._tokenizer.added_tokens_decoder.values()]
        return NativeCallFormat(renderer, self._tokenizer, added)

    def _leading_added_token(self, text: str) -> Ids:
        return tuple(
            id for id in self._encode(text)[:1] if id in self._tokenizer.added_tokens_decoder
        )

    def _encode_prompt(self, text: str) -> Ids:
        """Encoding a text that cannot possibly fit would only hold up every other episode."""
        settings = self._settings
        is_never_cut = not settings.rolls and not settings.max_first_tokens
        if is_never_cut and len(text) > settings.max_tokens * LONGEST_TOKEN:
            raise ContextFull
        return self._encode(text)

    def _encode(self, text: str) -> Ids:
        pieces = (self._tokenizer.encode(p, add_special_tokens=False) for p in text.split(_SPLIT))
        return tuple(id for piece in pieces for id in piece)

    def _escape(self, text: str, markers: frozenset[str] = frozenset()) -> str:
        """Split each control token, so that `<|im_end|>` is encoded as `<` and `|im_end|>`."""

        def split(match: re.Match[str]) -> str:
            token = match[0]
            return token if token in markers else token[0] + _SPLIT + token[1:]

        text = text.replace(_SPLIT, "").encode(errors="replace").decode()
        return self._control_tokens.sub(split, text)

    def _find_control_tokens(self, conversation: str) -> re.Pattern[str]:
        """Special tokens, and other added tokens that the template uses to delimit turns."""
        tokens = {
            token.content
            for token in self._tokenizer.added_tokens_decoder.values()
            if token.special or (token.content.strip() and token.content in conversation)
        }
        ordered = sorted(tokens - _REPLY_TAGS, reverse=True)  # A token comes before its prefixes.
        return re.compile("|".join(map(re.escape, ordered)) or "(?!)")  # (?!) never matches.


def _with_system_from_user(chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template with no role `system`: that message opens the user's first one instead."""
    if chat[0]["role"] != "system":
        return chat
    system, *rest = chat
    texts = [system["content"]]
    if rest and rest[0]["role"] == "user":
        texts.append(rest.pop(0)["content"])
    return [{"role": "user", "content": "\n\n".join(filter(None, texts))}, *rest]


def _in_usual_order(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Any chat that a hosted API accepts, as one system message at most, and then turns."""
    system = list(itertools.takewhile(lambda message: message.role == "system", messages))
    return _joined(system) + (_taking_turns(messages[len(system) :]) or (Message.of("user", ""),))


def _taking_turns(messages: Sequence[Message]) -> tuple[Message, ...]:
    """The user speaks first, and nobody speaks twice in a row. System messages become the user's."""
    chat = [each._replace(role="user") if each.role == "system" else each for each in messages]
    if chat and chat[0].role == "assistant":
        chat.insert(0, Message.of("user", ""))
    return _joined(chat)


def _joined(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Each run of messages in one role becomes one message. Tools' results stay apart."""
    chat: list[Message] = []
    for role, run in itertools.groupby(messages, key=lambda message: message.role):
        if role == "tool":
            chat += run
        else:
            joined = list(run)
            text = "\n\n".join(each.text for each in joined if each.text)
            chat.append(Message.of(role, text, [call for each in joined for call in each.calls]))
    return tuple(chat)
