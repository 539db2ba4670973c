"""Turns messages into ids through a model's own chat template.

All that is known of a template is learned by rendering probes, never from the model's name. Text
inside a message can never become one of the template's control tokens.
"""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from ragenv.config import ContextSettings
from ragenv.errors import UsageError
from ragenv.rollout.conversation import NativeCalls
from ragenv.rollout.dialects import END_THINK, THINK, Dialect
from ragenv.rollout.episode import Ids
from ragenv.rollout.situation import Message
from ragenv.textfiles import read_text
from ragenv.tools import calls
from ragenv.tools.protocol import function_schema

_REPLY, _TOOL, _RESULT = "RagenvReplyProbe", "ragenv_tool_probe", "RagenvResultProbe"
_CUT = "\ufdd0"  # A Unicode noncharacter. The text on either side is encoded separately.
_REPLY_TAGS = {THINK, END_THINK, "<answer>", "</answer>", calls.OPEN, calls.CLOSE}
_EXCHANGE = (("user", "A"), ("assistant", _REPLY))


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
    def __init__(self, tokenizer: Tokenizer, settings: ContextSettings) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        path = settings.chat_template
        self._source = None if path is None else read_text(Path(path))
        # The members of a group, and all episodes that reach one state, ask for the same ids.
        self.prompt = functools.lru_cache(maxsize=4096)(self._prompt)
        self.bridge = functools.lru_cache(maxsize=4096)(self._bridge)
        self.decode = functools.lru_cache(maxsize=1024)(self._decode)

        conversation = self._render([*_EXCHANGE, ("user", "B")], ending="header")
        if _REPLY not in conversation:
            raise UsageError("The chat template drops the assistant's messages.")
        self.native_calls, with_result = self._probe_tools()
        self._markers = self._find_markers(conversation + with_result)
        closing = self._encode(conversation.partition(_REPLY)[2])[0]
        self.closing = (closing,) if closing in tokenizer.added_tokens_decoder else ()
        """The token with which the template ends a reply, if it has one."""

    def open_reply(self, dialect: Dialect) -> tuple[str, str]:
        """What to add to the generation prompt, and how a reply reads before its first token.

        Some templates open a think block themselves: it is then used, or else closed.
        """
        opening, prompt = dialect.opening, self._render([("user", "A")])
        if not prompt.rstrip().endswith(THINK):
            return opening, opening
        if opening == THINK:
            return "", prompt[prompt.rindex(THINK) :]
        return f"{END_THINK}\n\n{opening}", opening

    def keeps_history(self, dialect: Dialect, role: str) -> bool:
        """Whether a prompt still holds an earlier one and its reply, once `role` has spoken."""
        prefill, start = self.open_reply(dialect)
        sampled = dialect.write([_REPLY], "so").removeprefix(dialect.opening)
        later = self._render([("user", "A"), ("assistant", start + sampled), (role, "B")])
        return later.startswith(self._render([("user", "A")]) + prefill + sampled)

    def encode(self, text: str) -> Ids:
        """Plain text, in which no control token is recognised."""
        return self._encode(self._defuse(text))

    def encode_around(self, before: str, text: str = "", after: str = "") -> Ids:
        """Plain `text` between two pieces of the user's own, which may hold control tokens."""
        return self._encode(before + self._defuse(text) + after)

    def strip_markers(self, text: str) -> str:
        return self._markers.sub("", text)

    def _decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _prompt(self, messages: tuple[Message, ...], tools: tuple[str, ...], prefill: str) -> Ids:
        """A whole conversation, ready for the next reply."""
        defused = [(role, self._defuse(text)) for role, text in messages]
        schemas = [json.loads(self._defuse(tool)) for tool in tools]
        return self._encode(self._render(defused, schemas) + prefill)

    def _bridge(self, messages: tuple[Message, ...], prefill: str) -> Ids:
        """What follows a reply: the end of its turn, `messages`, and the next reply's start."""
        defused = [(role, self._defuse(text)) for role, text in messages]
        return self._encode(self._render([*_EXCHANGE, *defused]).partition(_REPLY)[2] + prefill)

    def _render(
        self,
        messages: Sequence[Message | dict[str, Any]],
        tools: Sequence[Any] = (),
        ending: str | None = None,
    ) -> str:
        ending = ending or self._settings.prompt_ending
        chat = [m if isinstance(m, dict) else {"role": m[0], "content": m[1]} for m in messages]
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
            raise UsageError(f"{name} failed{line}: {error}") from error

    def _probe_tools(self) -> tuple[NativeCalls, str]:
        """A template is used for tools if it shows schemas and results, and calls in a known form."""
        tools = [function_schema(_TOOL, "Probes.", text="Any")]
        call = {"type": "function", "function": {"name": _TOOL, "arguments": {"text": "x"}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            asked = self._render([("user", "A")], tools, "closed")
            called = self._render([("user", _REPLY), calling], tools, "closed").partition(_REPLY)[2]
            answered = self._render([*_EXCHANGE, ("tool", _RESULT)], tools, "header")
        except UsageError:
            return NativeCalls.NONE, ""
        if _TOOL in asked and _RESULT in answered.partition(_REPLY)[2]:
            if re.search(rf'{calls.OPEN}\s*\{{\s*"name":\s*"{_TOOL}"', called):
                return NativeCalls.TAGGED, answered
            if re.search(rf'(?<!\[)\{{\s*"name":\s*"{_TOOL}",\s*"parameters"', called):
                return NativeCalls.BARE, answered
        return NativeCalls.NONE, ""

    def _encode(self, text: str) -> Ids:
        pieces = (self._tokenizer.encode(p, add_special_tokens=False) for p in text.split(_CUT))
        return tuple(id for piece in pieces for id in piece)

    def _defuse(self, text: str) -> str:
        text = text.replace(_CUT, "").encode(errors="replace").decode()
        return self._markers.sub(lambda marker: marker[0][0] + _CUT + marker[0][1:], text)

    def _find_markers(self, conversation: str) -> re.Pattern[str]:
        """Special tokens, and other added tokens that the template uses to delimit turns."""
        markers = {
            token.content
            for token in self._tokenizer.added_tokens_decoder.values()
            if token.special or (token.content.strip() and token.content in conversation)
        }
        ordered = sorted(markers - _REPLY_TAGS, reverse=True)
        return re.compile("|".join(map(re.escape, ordered)) or "(?!)")
