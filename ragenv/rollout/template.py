"""Turns messages into ids through a model's own chat template.

All that is known of a template is learned by rendering probes, never from the model's name. Text
inside a message can never become one of the template's control tokens.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ragenv.errors import UsageError
from ragenv.rollout.dialects import END_THINK, THINK, Dialect
from ragenv.rollout.episode import Ids

Message = tuple[str, str]
"""A role and its content."""

_REPLY = "RagenvReplyProbe"
_CUT = "\ufdd0"  # A Unicode noncharacter. The text on either side is encoded separately.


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
    def __init__(self, tokenizer: Tokenizer, dialect: Dialect, system_message: str | None) -> None:
        self._tokenizer = tokenizer
        self._think = dialect.opening == THINK
        self._system = () if system_message is None else (("system", system_message),)
        # The members of a group, and all episodes that reach one state, ask for the same ids.
        self.prompt = functools.lru_cache(maxsize=4096)(self._prompt)
        self.bridge = functools.lru_cache(maxsize=4096)(self._bridge)
        self.decode = functools.lru_cache(maxsize=1024)(self._decode)

        first = self._render([*self._system, ("user", "A")])
        second = self._render([*self._system, ("user", "A"), ("assistant", _REPLY), ("user", "B")])
        if _REPLY not in second:
            raise UsageError("The chat template drops the assistant's messages.")
        self._markers = self._find_markers(second)
        self._prefill, self.reply_start = _open_reply(first, dialect.opening)

        reply = self.reply_start + (dialect.wrap(_REPLY).removeprefix(dialect.opening))
        history = self._render([*self._system, ("user", "A"), ("assistant", reply), ("user", "B")])
        sampled = first + self._prefill + reply.removeprefix(self.reply_start)
        self.keeps_history = history.startswith(sampled)
        """Whether a later prompt still holds an earlier prompt and its reply as they were."""

        one, other = self.prompt((("user", "A"),)), self.prompt((("user", "B"),))
        self.preamble_length = next((n for n, id in enumerate(one) if id != other[n]), 0)
        """How many ids come before the text of the first user message."""

        closing = self.bridge((("user", "A"),))[0]
        ends = [closing if closing in tokenizer.added_tokens_decoder else None]
        self.end_ids = tuple(id for id in [*ends, tokenizer.eos_token_id] if id is not None)
        """The tokens that end a reply, the template's own first."""

    def encode(self, text: str) -> Ids:
        """Plain text, in which no control token is recognised."""
        return self._encode(self._defuse(text))

    def strip_markers(self, text: str) -> str:
        return self._markers.sub("", text)

    def _decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _prompt(self, messages: tuple[Message, ...]) -> Ids:
        """A whole conversation, ready for the next reply."""
        defused = [(role, self._defuse(text)) for role, text in (*self._system, *messages)]
        return self._encode(self._render(defused) + self._prefill)

    def _bridge(self, messages: tuple[Message, ...]) -> Ids:
        """What follows a reply: the end of its turn, `messages`, and the next reply's start."""
        defused = [(role, self._defuse(text)) for role, text in messages]
        text = self._render([("user", "A"), ("assistant", _REPLY), *defused])
        return self._encode(text.partition(_REPLY)[2] + self._prefill)

    def _render(self, messages: Sequence[Message]) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    [{"role": role, "content": content} for role, content in messages],
                    tokenize=False,
                    add_generation_prompt=True,
                    enable_thinking=self._think,
                )
            )
        except Exception as error:  # A template is a program, and may raise anything.
            if not getattr(self._tokenizer, "chat_template", True):
                raise UsageError("The model has no chat template; use an instruct model.") from None
            raise UsageError(f"The model's chat template failed: {error}") from error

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
        markers -= {THINK, END_THINK, "<answer>", "</answer>"}
        return re.compile("|".join(map(re.escape, sorted(markers, reverse=True))) or "(?!)")


def _open_reply(generation_prompt: str, opening: str) -> tuple[str, str]:
    """What to add to the generation prompt, and how the reply then reads before its first token.

    Some templates open a think block themselves: it is then used, or else closed.
    """
    if not generation_prompt.rstrip().endswith(THINK):
        return opening, opening
    if opening == THINK:
        return "", generation_prompt[generation_prompt.rindex(THINK) :]
    return f"{END_THINK}\n\n{opening}", opening
