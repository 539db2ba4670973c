"""The renderer turns a chat into the ids of a prompt, and a reply's ids back into text.

Sampled ids are never encoded again. A later prompt either holds them as they were, or is rendered
anew as the start of a separate row, in which the earlier replies carry no loss.

A prompt may end in the first part of the reply. That is the dialect's opening, such as `<think>`, and
then any forced start: a chat's prefill, or `<tool_call>` if a call is required.
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ragenv.chat import calls
from ragenv.chat.call_formats.native import ONE_CALL
from ragenv.chat.choices import Choice, listed_choices
from ragenv.chat.format import ChatFormat
from ragenv.chat.grammar import ActionGrammar
from ragenv.chat.image_tokens import ImageTokens, expanded, with_marks, with_notes_for_images
from ragenv.chat.message import (
    CUT_MARK,
    NO_PROMPT,
    Chat,
    Ids,
    Message,
    Prompt,
    ToolChoice,
    images_in,
)
from ragenv.chat.reasoning import END_THINK
from ragenv.chat.template import ChatTemplate, Tokenizer
from ragenv.config import ContextSettings
from ragenv.errors import UsageError
from ragenv.user.code import warn_once


class Decoded(NamedTuple):
    text: str
    plain_text: str
    """The text without the template's control tokens."""
    actions: tuple[str, ...]
    call_starts: tuple[int, ...]
    """For each tool call, the index of the id at which it starts."""
    choices: tuple[Choice, ...]


class Renderer:
    """`end_ids` are tokens that end a reply, besides the tokenizer's and the template's own.

    With `finds_choices`, decoding a free reply also finds the tokens that choose its actions.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: ContextSettings,
        has_tools: bool,
        image_tokens: ImageTokens,
        end_ids: Iterable[int] = (),
        finds_choices: bool = False,
    ) -> None:
        self._settings, self._image_tokens = settings, image_tokens
        self._finds_choices = finds_choices and not settings.restrict_actions
        self._template = template = ChatTemplate(tokenizer, settings, image_tokens.reserved_ids)
        self.format = ChatFormat(settings, has_tools, template.call_format)
        call_format = self.format.call_format
        self._markers = call_format.markers if call_format else frozenset()
        if call_format and template.misread_calls:
            _warn_of_misread_calls(template.misread_calls)
        self._opening, self._reply_start = template.open_reply(self.format.dialect)
        self._turn_end = template.turn_end
        if settings.turn_end is not None:
            self._turn_end = template.encode_around(settings.turn_end)
        self._call_end = template.call_end if call_format and settings.turn_end is None else ()
        ends = self._find_ends(tokenizer)
        self._end_id = ends[0]
        self.end_ids = frozenset((*ends, *self._call_end, *end_ids, *settings.end_ids))
        self.appends = self._can_append()
        """Whether a prompt keeps the ids of the earlier replies, or is rendered anew from text."""

        # Episodes that reach one state get the same prompt, and many give the same reply.
        self._whole = functools.lru_cache(maxsize=4096)(self._render_whole)
        self._preamble_length = functools.lru_cache(maxsize=256)(self._measure_preamble)
        self.decode = functools.lru_cache(maxsize=1024)(self._decode)
        self.shorten = functools.lru_cache(maxsize=1024)(self._shorten)
        self._spellings = functools.lru_cache(maxsize=256)(self._spell)
        self.grammar = functools.lru_cache(maxsize=256)(self._make_grammar)

    def render(self, chat: Chat, opens_reply: bool = True) -> Prompt:
        """The prompt. If it `opens_reply`, it ends in the dialect's first tag, such as `<think>`."""
        opening = self._opening if opens_reply else ""
        if chat.asks_for_summary:  # It has no reasoning, and none of the dialect's tags.
            think, tag = self._settings.think, self.format.dialect.opening
            return self._render(chat, opening + END_THINK if think else opening.removesuffix(tag))
        if not (forced := self.forced_start(chat)):
            return self._render(chat, opening)
        if self._settings.think:  # The reasoning that the prompt opens stays empty.
            opening += END_THINK
        prompt = self._render(chat, opening)
        forced_ids = self._template.encode(forced, frozenset() if chat.prefill else self._markers)
        return prompt.followed_by(forced_ids)

    def forced_start(self, chat: Chat) -> str:
        """The start of the reply, if the chat decides it: a prefill, or a required call's opening."""
        if chat.tool_choice == "required":
            return self._template.call_format.opening(chat.required_tool)
        return chat.prefill

    def reply_start(self, chat: Chat) -> str:
        """The part of the reply that the prompt already holds, apart from any prefill."""
        goes_on = self.format.spliced and chat.messages[-1].role == "tool"
        if chat.prefill or chat.asks_for_summary or goes_on:
            return ""
        return self.forced_start(chat) or self._reply_start

    def encode(self, reply: str) -> Ids:
        return self._template.encode(reply, self._markers)

    def end_of(self, reply: str) -> Ids:
        """The token that ends this reply. Some templates have another one after a tool call."""
        if self._call_end and self.format.dialect.read(reply, "auto", cut_off=False).call_starts:
            return self._call_end
        return (self._end_id,)

    def _render(self, chat: Chat, opening: str) -> Prompt:
        earlier = chat.earlier if self.appends else None
        start, known = earlier or (NO_PROMPT, 0)
        images = images_in(chat.messages[known:])
        if not self._image_tokens.reserved_ids:
            if images:
                chat = chat._replace(messages=tuple(map(with_notes_for_images, chat.messages)))
                for image in images_in(chat.messages):
                    self._image_tokens.expand(image)  # It says why the model cannot see them.
            return self._render_text(chat, opening)
        marked = chat._replace(messages=tuple(map(with_marks, chat.messages)))
        return expanded(self._render_text(marked, opening), start, images, self._image_tokens)

    def _render_text(self, chat: Chat, opening: str) -> Prompt:
        """The prompt is the ids of each sampled reply, with a rendered bridge after each."""
        messages, earlier = chat.messages, chat.earlier
        if len(messages) == 1:
            return self._whole(messages, chat.tools, opening)
        known = earlier.message_count if earlier else 0
        replies = [n for n in range(known, len(messages)) if messages[n].ids is not None]
        if earlier:
            replies.insert(0, known - 1)
        if not replies:
            return self._whole(messages, chat.tools, opening)
        if not self.appends:
            bridge = self._bridge(messages[replies[-1] :], messages[replies[-1]].ids or (), opening)
            ids = self._whole(messages, chat.tools, opening).ids
            return Prompt(ids, False, min(len(bridge), len(ids)))
        if earlier:
            ids = earlier.prompt.ids
        else:
            ids = self._whole(messages[: replies[0]], chat.tools, self._opening).ids
        for reply, next_reply in itertools.pairwise([*replies, len(messages)]):
            if reply >= known:
                ids += messages[reply].ids or ()
            next_opening = opening if next_reply == len(messages) else self._opening
            bridge = self._bridge(messages[reply:next_reply], ids, next_opening)
            ids += bridge
        return Prompt(ids, False, len(bridge))

    def _render_whole(
        self, messages: tuple[Message, ...], tools: tuple[str, ...] | None, opening: str
    ) -> Prompt:
        chat = self.format.with_system(self.format.laid_out(messages), tools)
        schemas = self.format.native_tools(tools)
        ids = self._template.prompt(chat, schemas, opening, self._markers)
        system = chat[:1] if chat[0].role == "system" else ()
        return Prompt(ids, False, len(ids) - self._preamble_length(system, schemas))

    def _measure_preamble(self, system: tuple[Message, ...], tools: tuple[str, ...]) -> int:
        """How many ids come before the first user message's text: where two such prompts differ."""
        a, b = (self._template.prompt((*system, Message.of("user", x)), tools, "") for x in "AB")
        return next((n for n, id in enumerate(a) if id != b[n]), 0)

    def _bridge(self, exchange: Sequence[Message], before: Ids, opening: str) -> Ids:
        """The ids that end a reply's turn, show what followed it, and ask for the next reply.

        `exchange` is the reply and the messages after it. `before` ends in the reply's ids.
        """
        template, end = self._template, self._turn_end
        reply, shown = exchange[0], tuple(exchange[1:])
        if self.format.has_tools:
            results = [each.text for each in itertools.takewhile(_is_result, shown)]
            later = shown[len(results) :]
            shown = self.format.results(self.format.text_of(reply), results) if results else ()
            if self.format.spliced and shown:
                output = template.encode(shown[0].text)
                return output + self._bridge((reply, *later), output, opening) if later else output
            shown += tuple(self.format.laid_out(later))
        if separator := self._settings.turn_separator:
            start, _, rest = separator.partition("{obs}")
            observation = "\n".join(message.text for message in shown)
            ids = template.encode_around(start, observation, rest + opening)
        elif shown and all(map(_is_result, shown)) and reply.calls:
            called = tuple(calls.called_tool(action) or "unknown" for action in reply.calls)
            ids = template.bridge(shown, opening, called)[len(template.call_end) :]
            end = template.call_end if self._settings.turn_end is None else end
        else:
            ids = template.bridge(shown, opening)[len(template.turn_end) :]
        already_ended = before[-len(end) :] == end
        return ids if already_ended else end + ids

    def _decode(
        self,
        start: str,
        ids: Ids,
        cut_off: bool,
        choice: ToolChoice,
        tools: tuple[str, ...],
        listed: tuple[str, ...] | None,
    ) -> Decoded:
        """Read the reply that is `start` and then `ids`, which lack the end token."""

        @functools.cache
        def text_up_to(count: int) -> str:
            text = start + self._template.decode(ids[:count])
            return self._template.strip_control_tokens(text, self._markers)

        def token_at(offset: int) -> int:
            """The tokens "Hm", ". <", "tool" end at 2, 5 and 9, so character 4 is in token 1."""
            return bisect.bisect_right(range(1, len(ids)), offset, key=lambda n: len(text_up_to(n)))

        plain_text, dialect = text_up_to(len(ids)), self.format.dialect
        parsed = dialect.read(plain_text, choice, cut_off, tools)
        spans = dialect.action_spans(plain_text, parsed) if self._finds_choices and ids else []
        choices = []
        for first, stop in spans:
            token = token_at(first)
            if listed and not self.format.has_tools:
                lead = plain_text[len(text_up_to(token)) : first]  # Often a space.
                spellings = self._spellings(lead, listed, opens_reply=token == 0)
                choices += listed_choices(ids, token, spellings)
            elif first < stop:
                choices.append(Choice(token, token_at(stop - 1) + 1))
        text = start + self._template.decode(ids)
        call_starts = tuple(map(token_at, parsed.call_starts))
        return Decoded(text, plain_text, parsed.actions, call_starts, tuple(choices))

    def _spell(self, lead: str, actions: tuple[str, ...], opens_reply: bool) -> list[Ids]:
        """The ids of each action, where the text `lead` comes before it in its first token."""
        # SentencePiece puts a space before the start of a text, but not after a line break.
        before = "" if opens_reply else "\n"
        skipped = len(self._template.encode(before))
        return [self._template.encode(before + lead + action)[skipped:] for action in actions]

    def _shorten(self, text: str) -> str:
        """An observation within its limit. With room for 5, `both` turns abcdefgh into abc[...]gh."""
        template, keep = self._template, self._settings.observation_keep
        limit = self._settings.max_observation_tokens or 0
        ids = template.encode(text)
        if len(ids) <= limit:
            return text
        for room in range(limit - len(template.encode(CUT_MARK)), 0, -1):
            head = {"start": room, "end": 0, "both": (room + 1) // 2}[keep]
            tail = room - head
            ends = (ids[:head], ids[len(ids) - tail :])
            short = CUT_MARK.join(template.decode(end).strip("\ufffd") for end in ends)
            if len(template.encode(short)) <= limit:  # Tokens may split anew at the cut.
                return short
        return CUT_MARK

    def _make_grammar(self, actions: tuple[str, ...], limit: int) -> ActionGrammar:
        encode, separator = self._template.encode, self._settings.action_separator
        later = tuple(encode(f" {separator} {action}") for action in actions)
        return ActionGrammar(tuple(map(encode, actions)), later, limit, self._end_id)

    def _find_ends(self, tokenizer: Tokenizer) -> list[int]:
        """The tokens that end a reply. The first is the usual one."""
        ends = [id for id in (*self._template.turn_end, tokenizer.eos_token_id) if id is not None]
        if len(self._turn_end) == 1:
            ends.insert(0, self._turn_end[0])
        # A token that also stands between a reply's text and its calls is no end.
        inside = {self._template.encode_around(marker) for marker in self._markers}
        if not (ends := [id for id in ends if (id,) not in inside]):
            raise UsageError("Neither the tokenizer nor its chat template has an end token.")
        return ends

    def _can_append(self) -> bool:
        settings = self._settings
        if self.format.spliced or settings.turn_separator or settings.turn_end is not None:
            if settings.history == "rerender":
                raise UsageError(
                    "context.history=rerender leaves every turn to the chat template, so it cannot "
                    "go with spliced observations, turn_separator or turn_end."
                )
            return True
        if settings.history != "auto":
            return settings.history == "append"
        call_format = self.format.call_format
        role = "tool" if call_format and call_format.shows_results else "user"
        if settings.prompt_ending != "header":
            return True
        return self._template.keeps_history(self.format.dialect, role)


def _is_result(message: Message) -> bool:
    return message.role == "tool"


def _warn_of_misread_calls(kinds: Sequence[str]) -> None:
    outcome = "A model that writes such a call will have it misread."
    if ONE_CALL in kinds:
        outcome = f"The model is asked for JSON in {calls.OPEN} tags instead."
    warn_once(
        f"Tool calls do not parse back as the chat template writes them ({', '.join(kinds)}). "
        f"{outcome} context.chat_template sets another template."
    )
