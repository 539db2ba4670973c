"""The model, as an episode sees it: `reply(chat)` gives the next message.

The episode loop is one client of it, and a user's own agent is the other.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from ragenv.chat.choices import Choice
from ragenv.chat.format import ChatFormat
from ragenv.chat.grammar import ActionGrammar
from ragenv.chat.message import NO_PROMPT, Chat, ContextFull, Prompt
from ragenv.chat.renderer import Renderer
from ragenv.chat.template import LONGEST_TOKEN
from ragenv.errors import UsageError
from ragenv.rollout.episode import Reply, Stop, Turn
from ragenv.rollout.sampling import Request, Sampling
from ragenv.user.code import warn_once

_CHARACTERS_PER_TOKEN = 4


@dataclass(slots=True)
class Completion:
    """A model's reply to a chat, with its record in ids."""

    prompt: Prompt
    """It holds all the ids that the model saw."""
    reply: Reply
    text: str
    """The reply as it was written, starting with any tag that the prompt opened for it."""
    plain_text: str
    """The text without the template's control tokens."""
    actions: tuple[str, ...]
    call_starts: tuple[int, ...]
    """For each tool call, the index in `reply.ids` at which it starts."""
    choices: tuple[Choice, ...] = ()
    usage: tuple[int, int] | None = None
    """The lengths of the prompt and the reply, from a model that counts tokens and gives no ids."""


class Model:
    """Writes the replies of one episode. The methods here suit a model that has no tokenizer."""

    kept_characters = 0
    """An observation may be cut to this many characters at each end, as no prompt shows more of it.
    0 means that it must stay whole."""

    context_tokens: int | None = None
    """The most tokens in a prompt and its reply, as `count_tokens` counts them, if that is known."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self.format = chat_format

    async def reply(self, chat: Chat) -> Completion:
        """Raises `ContextFull` or `ChatRefused` if the chat cannot be answered."""
        raise NotImplementedError

    def count_tokens(self, chat: Chat) -> int:
        """The length of the chat's prompt. Without a tokenizer, it is an estimate."""
        texts = [text for message in chat.messages for text in (message.text, *message.calls)]
        return math.ceil(sum(map(len, [*texts, *(chat.tools or ())])) / _CHARACTERS_PER_TOKEN)

    def reply_tokens(self, chat: Chat) -> int:
        """The most tokens that the reply may have, if the context has room for them."""
        limit = self.format.settings.max_reply_tokens
        wanted = chat.max_tokens or limit
        return wanted if chat.asks_for_summary else min(wanted, limit)

    def shorten(self, observation: str) -> str:
        """The observation within `context.max_observation_tokens`."""
        return observation

    def completion_of(self, chat: Chat, text: str, stop: Stop) -> Completion:
        """The record of a reply that is only text. It holds no ids, so every call starts at 0."""
        cut_off = stop is Stop.LENGTH
        actions, starts = self.format.dialect.read(
            text, chat.tool_choice, cut_off, chat.tools or ()
        )
        return Completion(NO_PROMPT, Reply((), (), stop), text, text, actions, (0,) * len(starts))


class TokenModel(Model):
    """Renders each chat within the limits on tokens, and has `sample` write the reply's ids.

    `turns` are the episode's turns so far, and `group` is the number of its group.
    """

    def __init__(
        self,
        renderer: Renderer,
        sample: Callable[[Chat, Request], Awaitable[Reply]],
        sampling: Sampling,
        turns: Sequence[Turn],
        group: int,
    ) -> None:
        super().__init__(renderer.format)
        self._renderer, self._settings = renderer, renderer.format.settings
        self._sample, self._sampling = sample, sampling
        self._turns, self._group = turns, group
        self.kept_characters = (self._settings.max_observation_tokens or 0) * LONGEST_TOKEN
        self.context_tokens = self._settings.max_tokens
        self._rendered: tuple[Chat, Prompt] | None = None

    async def reply(self, chat: Chat) -> Completion:
        renderer = self._renderer
        whole = self._render(chat)
        prompt = self._rolled(whole) if self._turns else self._within_first_limit(whole)
        is_restricted = self._settings.restrict_actions and not chat.asks_for_summary
        request = Request(
            prompt.ids,
            self._room(chat, len(prompt.ids), whole.observed),
            self._sampling,
            chat.seed,
            renderer.end_ids,
            self._stop_strings(chat),
            self._grammar(chat) if is_restricted else None,
            self._group,
            prompt.images,
        )
        reply = await self._sample(chat, request)
        written = reply.ids[:-1] if reply.stop is Stop.END_TOKEN else reply.ids
        start, cut_off = renderer.reply_start(chat), reply.stop is Stop.LENGTH
        tools = chat.tools or ()
        decoded = renderer.decode(start, written, cut_off, chat.tool_choice, tools, chat.actions)
        return Completion(prompt, reply, *decoded)

    def count_tokens(self, chat: Chat) -> int:
        return len(self._render(chat).ids)

    def shorten(self, observation: str) -> str:
        return self._renderer.shorten(observation) if self.kept_characters else observation

    def _render(self, chat: Chat) -> Prompt:
        """A chat is usually counted and then answered, and is rendered once for both."""
        if self._rendered is None or self._rendered[0] is not chat:
            self._rendered = (chat, self._renderer.render(chat))
        return self._rendered[1]

    def _room(self, chat: Chat, prompt_length: int, observed: int) -> int:
        """The most tokens that the reply may have."""
        settings = self._settings
        room = min(self.reply_tokens(chat), settings.max_tokens - prompt_length)
        if settings.max_episode_tokens and not chat.asks_for_summary:
            # The first prompt does not count, and nor do summaries.
            observations = [*(turn.prompt.observed for turn in self._turns), observed][1:]
            used = sum(len(turn.reply.ids) for turn in self._turns) + sum(observations)
            room = min(room, settings.max_episode_tokens - used)
        if room < 1:
            raise ContextFull
        return room

    def _stop_strings(self, chat: Chat) -> tuple[str, ...]:
        stops = chat.stop_strings
        if chat.tool_choice != "none":
            stops = self.format.dialect.stop_strings + stops
        if chat.one_call and chat.tools and self.format.call_format:
            stops += self.format.call_format.stop_strings()
        return stops

    def _grammar(self, chat: Chat) -> ActionGrammar:
        if not chat.actions:
            raise UsageError(
                "context.restrict_actions=true needs an environment that lists its actions."
            )
        return self._renderer.grammar(chat.actions, chat.max_actions)

    def _within_first_limit(self, prompt: Prompt) -> Prompt:
        limit = self._settings.max_first_tokens
        if limit and len(prompt.ids) > limit:
            warn_once(f"A first prompt lost its start to context.max_first_tokens={limit}.")
            return prompt.without_first(len(prompt.ids) - limit)
        return prompt

    def _rolled(self, prompt: Prompt) -> Prompt:
        """Drop the oldest ids to make room for a whole reply, if `context.overflow` says so.

        With a budget of 4, abcdef becomes cdef, or abef if the first prompt ab is kept.
        """
        settings = self._settings
        if not settings.rolls:
            return prompt
        budget = settings.max_tokens - settings.max_reply_tokens
        kept = self._turns[0].prompt if settings.overflow == "roll_after_prompt" else NO_PROMPT
        if len(prompt.ids) <= budget or len(kept.ids) >= budget:
            return prompt
        rest = prompt.without_first(len(prompt.ids) - budget + len(kept.ids))
        newest = len(prompt.ids) - prompt.observed
        if sum(each.start >= newest for each in prompt.images) > len(rest.images):
            warn_once("An image was dropped before the model saw it. Raise context.max_tokens.")
        ids = kept.ids + rest.ids
        images = (*kept.images, *(each.moved(len(kept.ids)) for each in rest.images))
        return Prompt(ids, False, min(prompt.observed, len(ids)), images)
