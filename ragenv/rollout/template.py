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
_SPLIT = "\ufdd0"  # A Unicode noncharacter. The text on either side is encoded separately.
_REPLY_TAGS = {THINK, END_THINK, "<answer>", "</answer>", calls.OPEN, calls.CLOSE}
_PROBE_CHAT = (("user", "A"), ("assistant", _REPLY))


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
    """Encodes chats for one tokenizer, and knows what its template does with turns and tools."""

    def __init__(self, tokenizer: Tokenizer, settings: ContextSettings) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        path = settings.chat_template
        self._source = None if path is None else read_text(Path(path))
        # The members of a group, and all episodes that reach one state, ask for the same ids.
        self.prompt = functools.lru_cache(maxsize=4096)(self._prompt)
        self.bridge = functools.lru_cache(maxsize=4096)(self._bridge)
        self.decode = functools.lru_cache(maxsize=1024)(self._decode)

        conversation = self._render([*_PROBE_CHAT, ("user", "B")], ending="header")
        if _REPLY not in conversation:
            raise UsageError("The chat template drops the assistant's messages.")
        self.native_calls, tool_conversation = self._probe_tools()
        self._control_tokens = self._find_control_tokens(conversation + tool_conversation)
        after_reply = self._encode(conversation.partition(_REPLY)[2])[0]
        self.turn_end: Ids = (after_reply,) if after_reply in tokenizer.added_tokens_decoder else ()
        """The token with which the template ends a reply, if it has one."""

    def open_reply(self, dialect: Dialect) -> tuple[str, str]:
        """The text to add to the generation prompt, and the start of the reply that it then holds.

        Some templates open a think block themselves: it is then used, or else closed.
        """
        opening = dialect.opening
        prompt = self._render([("user", "A")])
        if not prompt.rstrip().endswith(THINK):
            return opening, opening
        if dialect.think:
            return "", prompt[prompt.rindex(THINK) :]
        return f"{END_THINK}\n\n{opening}", opening

    def keeps_history(self, dialect: Dialect, role: str) -> bool:
        """Whether a prompt starts with the one before and its reply, after a message from `role`."""
        prefill, start = self.open_reply(dialect)
        sampled = dialect.write([_REPLY], "so").removeprefix(dialect.opening)
        later = self._render([("user", "A"), ("assistant", start + sampled), (role, "B")])
        return later.startswith(self._render([("user", "A")]) + prefill + sampled)

    def encode(self, text: str) -> Ids:
        """Encode plain text, in which no control token is recognised."""
        return self._encode(self._escape(text))

    def encode_around(self, before: str, text: str = "", after: str = "") -> Ids:
        """Encode the three in a row. Control tokens are recognised in `before` and `after` only."""
        return self._encode(before + self._escape(text) + after)

    def strip_control_tokens(self, text: str) -> str:
        return self._control_tokens.sub("", text)

    def _decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _prompt(self, messages: tuple[Message, ...], tools: tuple[str, ...], prefill: str) -> Ids:
        """Encode a whole conversation, ready for the next reply."""
        escaped = [(role, self._escape(text)) for role, text in messages]
        schemas = [json.loads(self._escape(tool)) for tool in tools]
        return self._encode(self._render(escaped, schemas) + prefill)

    def _bridge(self, messages: tuple[Message, ...], prefill: str) -> Ids:
        """Encode what lies between two replies: the end of a turn, `messages`, and the next header."""
        escaped = [(role, self._escape(text)) for role, text in messages]
        after_reply = self._render([*_PROBE_CHAT, *escaped]).partition(_REPLY)[2]
        return self._encode(after_reply + prefill)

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
        """The template's form of call, and a conversation with a tool result as it renders one.

        A template is used for tools only if it shows schemas and results, and calls in a known form.
        """
        tools = [function_schema(_TOOL, "Probes.", text="Any")]
        call = {"type": "function", "function": {"name": _TOOL, "arguments": {"text": "x"}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            with_schema = self._render([("user", "A")], tools, "closed")
            with_call = self._render([("user", _REPLY), calling], tools, "closed")
            with_result = self._render([*_PROBE_CHAT, ("tool", _RESULT)], tools, "header")
        except UsageError:
            return NativeCalls.NONE, ""
        if _TOOL in with_schema and _RESULT in with_result.partition(_REPLY)[2]:
            call_text = with_call.partition(_REPLY)[2]
            if re.search(rf'{calls.OPEN}\s*\{{\s*"name":\s*"{_TOOL}"', call_text):
                return NativeCalls.TAGGED, with_result
            if re.search(rf'(?<!\[)\{{\s*"name":\s*"{_TOOL}",\s*"parameters"', call_text):
                return NativeCalls.BARE, with_result
        return NativeCalls.NONE, ""

    def _encode(self, text: str) -> Ids:
        pieces = (self._tokenizer.encode(p, add_special_tokens=False) for p in text.split(_SPLIT))
        return tuple(id for piece in pieces for id in piece)

    def _escape(self, text: str) -> str:
        """Split each control token, so that `<|im_end|>` is encoded as `<` and `|im_end|>`."""
        text = text.replace(_SPLIT, "").encode(errors="replace").decode()
        return self._control_tokens.sub(lambda token: token[0][0] + _SPLIT + token[0][1:], text)

    def _find_control_tokens(self, conversation: str) -> re.Pattern[str]:
        """Special tokens, and other added tokens that the template uses to delimit turns."""
        tokens = {
            token.content
            for token in self._tokenizer.added_tokens_decoder.values()
            if token.special or (token.content.strip() and token.content in conversation)
        }
        ordered = sorted(tokens - _REPLY_TAGS, reverse=True)  # A token comes before its prefixes.
        return re.compile("|".join(map(re.escape, ordered)) or "(?!)")  # (?!) never matches.
