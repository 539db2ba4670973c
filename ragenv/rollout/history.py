"""What a prompt keeps of an episode's earlier turns.

Each prompt extends the one before, until one would leave no room for a reply. The history is then
*cut*: `context.overflow` frees most of the context at once, and the prompts extend one another again.
So the turns between two cuts share their ids, and are trained in one row.
"""

import bisect
import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ragenv.chat.message import NO_PROMPT, Chat, ContextFull, Earlier, Message, Prompt
from ragenv.chat.reasoning import after_reasoning
from ragenv.rollout.conversation import Conversation, Kept
from ragenv.rollout.episode import Summary, stored_prompt
from ragenv.rollout.model import Completion
from ragenv.splits import task_id
from ragenv.user.code import warn_once

_DROPPED = "[Earlier turns are left out.]"
_SUMMARISED = "[Earlier turns are left out. Your summary of them:]\n"

# Shares of the room between the first prompt and the longest one.
_KEPT_WHOLE = 1 / 4  # The newest turns, and any summary.
_QUOTED = 1 / 4  # A user's messages from the dropped turns.
_MOST_AFTER_MASKING = 3 / 4  # If masking leaves more, turns are dropped too.
_KEPT_IF_MASKING_FAILS = 1 / 2

_Length = Callable[[Kept], int]


class Answered(NamedTuple):
    """A turn's reply, and what was done to make room for it."""

    completion: Completion
    prompt: Prompt
    """The completion's prompt, in the form that a turn stores."""
    follows_cut: bool
    summary: Summary | None


class History:
    """Asks the model for each reply of one episode, in a prompt that fits its context."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation, self._game = conversation, conversation.game
        self._model, self._settings = conversation.model, conversation.model.format.settings
        self._request = Message.of("user", self._settings.summary_request)
        self._first_length = self._request_length = 0
        self._kept = self._last_kept = Kept()
        self._last_messages: tuple[Message, ...] = ()
        self._last_turn = NO_PROMPT  # The last prompt, followed by its reply.
        self._summary: Summary | None = None

    async def reply(self, seed: int) -> Answered:
        """The reply to what the game shows now. Raises `ContextFull` if no cut makes room for it."""
        self._conversation.observe()
        self._summary = None
        self._slide_window()
        uncut = self._kept
        chat, completion = await self._ask(seed)
        follows_cut = self._kept != uncut
        prompt = completion.prompt
        if len(chat.messages) > 1 and not self._summary:
            prompt = stored_prompt(prompt, self._last_turn)
        if self._kept.note and self._kept.first == self._conversation.turn:
            # The newest observation shares its message with copies of the task and the summary.
            prompt = replace(prompt, observed=0)
        self._last_kept, self._last_messages = self._kept, chat.messages
        self._last_turn = completion.prompt.followed_by(completion.reply.ids)
        return Answered(completion, prompt, follows_cut, self._summary)

    async def _ask(self, seed: int) -> tuple[Chat, Completion]:
        """Ask for the reply, after a cut if the prompt needs one.

        If an API refuses the prompt as too long, the model lowers its limit, and this tries again.
        """
        chat = self._chat(self._kept, seed)
        if not self._settings.cuts_history or not self._conversation.turn:
            completion = await self._model.reply(chat)
            self._measure_first(chat)
            return chat, completion
        refused = None
        while True:
            limit = self._model.context_tokens
            try:
                if limit and self._count(chat) > self._longest(limit, self._first_length):
                    await self._cut(limit, seed)
                    chat = self._chat(self._kept, seed)
                if chat == refused:
                    raise ContextFull
                refused = chat
                return chat, await self._model.reply(chat)
            except ContextFull:
                if self._model.context_tokens == limit:
                    raise

    def _measure_first(self, chat: Chat) -> None:
        """Note the length of the first prompt, which no cut shortens, and of asking for a summary."""
        if not self._settings.cuts_history:
            return
        self._first_length = self._count(chat)
        if self._settings.overflow == "summarise":
            messages = (*chat.messages, Message.of("assistant", "."), self._request)
            self._request_length = self._count(Chat(messages, chat.tools)) - self._first_length

    def _slide_window(self) -> None:
        """Apply `context.history_window`. Without tools, it drops the first observation too."""
        if window := self._settings.history_window:
            first = self._conversation.turn - (window if self._has_tools else window - 1)
            if first > 0:
                first = max(first, self._kept.first)
                self._kept = self._kept._replace(first=first, repeats_start=False)

    async def _cut(self, limit: int, seed: int) -> None:
        """Free most of the context. If the newest observation is still too long, shorten it."""
        kept = self._kept
        if kept.first < self._last_droppable:
            if self._settings.overflow == "summarise" and not self._summary:
                self._summary = await self._summarise(limit, seed)
            cut = self._without_old_turns(kept, limit)
            # The note may be longer than the turns that it replaces.
            if self._summary or self._length(cut) <= self._length(kept):
                kept = cut
        shortest = self._length(kept.shortening(self._conversation.turn, 0))
        self._kept = self._shortened(kept, self._longest(limit, shortest), self._length)

    def _without_old_turns(self, kept: Kept, limit: int) -> Kept:
        """Drop or mask the oldest turns. A user's messages in dropped turns are quoted."""
        start = self._first_length
        room = self._longest(limit, start) - start
        quoted, quote_length = self._quote_within(_QUOTED * room)
        kept = kept._replace(quoted=quoted)
        if self._summary:
            kept = kept._replace(note=_SUMMARISED + self._summary.text)
        dropped = self._dropped(kept, start + quote_length + _KEPT_WHOLE * room, self._length)
        if self._settings.overflow != "mask":
            return dropped
        masked = kept._replace(first_shown=max(dropped.first + self._has_tools, kept.first_shown))
        if self._length(masked) <= start + _MOST_AFTER_MASKING * room:
            return masked
        return self._dropped(masked, start + _KEPT_IF_MASKING_FAILS * room, self._length)

    def _quote_within(self, tokens: float) -> tuple[int, int]:
        """The characters and tokens of the longest quote of a user that fits in `tokens`.

        A user may state the goal only after the opening message, so a cut must not lose their words.
        """
        quote = functools.partial(self._conversation.user_quote, self._last_droppable)
        if not (whole := quote()):
            return 0, 0

        def count(text: str) -> int:
            return self._count(Chat((Message.of("user", text),), self._game.tools))

        around = count(".")
        characters = len(whole)
        if count(whole) - around > tokens:
            sizes = range(1, len(whole))
            characters = bisect.bisect(sizes, tokens, key=lambda size: count(quote(size)) - around)
        return characters, count(quote(characters)) - around if characters else 0

    async def _summarise(self, limit: int, seed: int) -> Summary | None:
        """Ask for a summary, in a prompt that extends the last one if it fits. None if no prompt fits."""

        def length(kept: Kept) -> int:
            return self._count(self._summary_chat(kept, seed, limit))

        tokens, kept = self._summary_tokens(limit), self._last_kept
        if self._has_tools:  # The newest results are shown again after the cut.
            kept = self._shortened(kept, limit - tokens, length)
        if length(kept) > limit - (tokens + 1) // 2 and kept.first < self._conversation.turn - 1:
            kept = self._dropped(kept, limit - tokens, length, self._conversation.turn - 1)
        if length(kept) >= limit:
            warn_once("Turns were dropped with no room for a summary. Raise context.max_tokens.")
            return None
        completion = await self._model.reply(self._summary_chat(kept, seed, limit))
        prompt = replace(stored_prompt(completion.prompt, self._last_turn), observed=0)
        return Summary(prompt, completion.reply, after_reasoning(completion.plain_text).strip())

    def _dropped(self, kept: Kept, target: float, length: _Length, last: int | None = None) -> Kept:
        """Drop the fewest turns that bring the prompt down to `target`: one or more, up to `last`."""
        last = self._last_droppable if last is None else last
        kept = kept._replace(note=kept.note or _DROPPED)
        options = [kept._replace(first=first) for first in range(kept.first + 1, last + 1)]
        return options[bisect.bisect(options[:-1], False, key=lambda each: length(each) <= target)]

    def _shortened(self, kept: Kept, target: int, length: _Length) -> Kept:
        """Shorten the newest observation, if that is needed to bring the prompt down to `target`."""
        turn = self._conversation.turn
        shortest = length(kept.shortening(turn, 0))
        characters = kept.shortened.get(turn, self._conversation.newest_characters)
        while (now := length(kept)) > max(target, shortest):
            share = max(target - shortest, 0) / (now - shortest)
            characters = int(characters * (0.25 if now == sys.maxsize else min(share, 0.95)))
            kept = kept.shortening(turn, characters)
        return kept

    def _longest(self, limit: int, shortest: int) -> int:
        """The length of the longest prompt that leaves room for a reply and any summary.

        That room is at most half of what a prompt of `shortest` tokens leaves free.
        """
        wanted = self._settings.max_reply_tokens
        if self._settings.overflow == "summarise":
            wanted += self._summary_tokens(limit)
        limit -= self._request_length
        return limit - max(min(wanted, (limit - shortest) // 2), 1)

    def _summary_tokens(self, limit: int) -> int:
        wanted = self._settings.max_summary_tokens or limit // 8
        return max(min(wanted, (limit - self._first_length) // 4), 1)

    @property
    def _has_tools(self) -> bool:
        return self._game.tools is not None

    @property
    def _last_droppable(self) -> int:
        """The latest turn that a prompt can start with. A tool's result needs its call before it."""
        return self._conversation.turn - self._has_tools

    def _length(self, kept: Kept) -> int:
        return self._count(self._chat(kept, seed=0))

    def _count(self, chat: Chat) -> int:
        try:
            return self._model.count_tokens(chat)
        except ContextFull:  # It is far too long to be worth encoding.
            return sys.maxsize

    def _chat(self, kept: Kept, seed: int) -> Chat:
        game, messages = self._game, self._conversation.messages(kept)
        max_actions = min(game.actions_per_turn, game.actions_left)
        earlier = self._earlier(messages)
        return Chat(
            messages, game.tools, game.tool_choice, seed, earlier, game.actions, max_actions
        )

    def _summary_chat(self, kept: Kept, seed: int, limit: int) -> Chat:
        """The chat that asks for a summary. Without tools, the newest observation is not yet shown."""
        said = self._conversation.messages(kept)
        messages = (*(said if self._has_tools else said[:-1]), self._request)
        return Chat(
            messages,
            self._game.tools,
            "none",
            int(task_id(f"summary {seed}"), 16) >> 1,
            self._earlier(messages),
            max_tokens=self._summary_tokens(limit),
            asks_for_summary=True,
        )

    def _earlier(self, messages: tuple[Message, ...]) -> Earlier | None:
        """The last turn, if `messages` start with its prompt's messages and with its reply."""
        count = len(self._last_messages)
        if (
            not self._last_turn.ids
            or len(messages) <= count
            or messages[:count] != self._last_messages
        ):
            return None
        is_next = messages[count] == self._conversation.reply(-1)
        return Earlier(self._last_turn, count + 1) if is_next else None
