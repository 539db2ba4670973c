"""One prompt format in tokens: the ids that ask for a turn, and what a reply's ids say.

Sampled ids are never encoded again. A later prompt either holds them as they were, or is rendered
anew as the start of a separate row, in which the earlier replies carry no loss.
"""

import bisect
import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence

from ragenv.config import ContextSettings
from ragenv.errors import UsageError
from ragenv.rollout.conversation import NativeCalls, make_conversation
from ragenv.rollout.dialects import END_THINK, THINK, CodeFences, Demand
from ragenv.rollout.episode import Ids, Move, Prompt, Reply, Stop, Turn, context_ids
from ragenv.rollout.sampling import ActionGrammar, Request, Sampling
from ragenv.rollout.situation import Briefing, Message, Situation
from ragenv.rollout.template import ChatTemplate, Tokenizer

logger = logging.getLogger(__name__)

_CUT_MARK = "[...]"


class Prompter:
    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: ContextSettings,
        briefing: Briefing | None,
        end_ids: Iterable[int],
    ) -> None:
        self._settings = settings
        self._template = template = ChatTemplate(tokenizer, settings)
        self._conversation = make_conversation(settings, briefing, template.native_calls)
        self._dialect = self._conversation.dialect
        self._prefill, self._reply_start = template.open_reply(self._dialect)
        custom = settings.turn_end
        self._closing = template.closing if custom is None else template.encode_around(custom)
        own = (*(self._closing if len(self._closing) == 1 else ()), *template.closing)
        if not (ends := [id for id in (*own, tokenizer.eos_token_id) if id is not None]):
            raise UsageError("Neither the tokenizer nor its chat template has an end token.")
        self._end_id, self._end_ids = ends[0], frozenset((*ends, *end_ids, *settings.end_ids))
        self._grammar = functools.lru_cache(maxsize=256)(self._make_grammar)
        self._shortened = functools.lru_cache(maxsize=1024)(self._shorten)
        self._preamble = functools.lru_cache(maxsize=256)(self._measure_preamble)
        self.history = self._choose_history(briefing)
        """`append` or `rerender`."""

    def request(
        self,
        situations: Sequence[Situation],
        turns: Sequence[Turn],
        sampling: Sampling,
        seed: int,
        affinity: int = 0,
    ) -> tuple[Prompt, Request] | None:
        """Ask for the turn after `turns`; None if no room is left for a reply."""
        settings, situation = self._settings, situations[-1]
        if settings.max_observation_tokens:
            situations = [self._within_limit(each, n) for n, each in enumerate(situations)]
        before = context_ids(turns)
        ids, observed = self._prompt_ids(situations, turns, before)
        ids = self._rolled(ids, turns[0].prompt.ids) if turns else self._first(ids)
        room = min(settings.max_reply_tokens, settings.max_tokens - len(ids))
        if settings.max_episode_tokens:
            used = sum(len(turn.reply.ids) for turn in turns) + observed * bool(turns)
            used += sum(turn.prompt.observed for turn in turns[1:])
            room = min(room, settings.max_episode_tokens - used)
        if room < 1:
            return None
        continues = bool(before) and ids[: len(before)] == before
        new = ids[len(before) :] if continues else ids
        grammar = None
        if settings.restrict_actions:
            limit = min(situation.briefing.actions_per_turn, situation.actions_left)
            grammar = self._grammar(situation.actions, limit)
        stops = () if situation.demand is Demand.ANSWER else self._dialect.stop_strings
        request = Request(ids, room, sampling, seed, self._end_ids, stops, grammar, affinity)
        return Prompt(new, continues, min(observed, len(new))), request

    def read(self, prompt: Prompt, reply: Reply, demand: Demand, turns: Sequence[Turn]) -> Move:
        ids = reply.ids[:-1] if reply.stop is Stop.END_TOKEN else reply.ids
        start = self._start(len(turns))

        def spoken(count: int) -> str:
            return self._template.strip_markers(start + self._template.decode(ids[:count]))

        reading = self._dialect.read(spoken(len(ids)), demand, reply.stop is Stop.LENGTH)
        calls = tuple(
            bisect.bisect_right(range(1, len(ids)), offset, key=lambda count: len(spoken(count)))
            for offset in reading.call_starts
        )
        actions = self._conversation.completed(reading.actions, turns)
        return Move(prompt, reply, start + self._template.decode(ids), actions, calls)

    def encode_reply(self, said: str | Sequence[str], request: Request, turn: int) -> Reply:
        """The reply that a sampler would have given for this text or these actions."""
        text = said if isinstance(said, str) else self._dialect.write(said)
        if self._start(turn):
            supplied = text.startswith(self._reply_start)
            text = text.removeprefix(self._reply_start if supplied else self._dialect.opening)
        elif not isinstance(said, str):  # The message goes on, and its reasoning is behind it.
            text = text.removeprefix(THINK + END_THINK)
        grammar = request.grammar
        if grammar:
            first, *later = self._dialect.read(text, Demand.EITHER, False).actions or [""]
            ids = self._template.encode(first) + sum(map(self._after_separator, later), ())
            stop = Stop.END_TOKEN if grammar.allowed(ids) else Stop.COMPLETE
        else:
            ids = self._template.encode(text)
            stopped = any(string in text for string in request.stop_strings)
            stop = Stop.STOP_STRING if stopped else Stop.END_TOKEN
        ids += (self._end_id,) * (stop is Stop.END_TOKEN or not ids)
        if len(ids) > request.max_tokens:
            ids, stop = ids[: request.max_tokens], Stop.LENGTH
        allowed = tuple(grammar.allowed(ids[:n]) for n in range(len(ids))) if grammar else None
        return Reply(ids, (0.0,) * len(ids), stop, allowed)

    def transcribe(self, chat: Sequence[Message]) -> Iterator[tuple[Prompt, Reply]]:
        """The turns of a chat from elsewhere, in the ids that it would have if it were played."""
        template, settings = self._template, self._settings
        before: Ids = ()
        last = -1
        for index in (n for n, (role, _) in enumerate(chat) if role == "assistant" and n):
            text = chat[index][1]
            prefill = self._prefill if text.startswith(self._dialect.opening) else ""
            if before and self.history == "append":
                bridge = template.bridge(tuple(chat[last + 1 : index]), prefill)
                ids = before + bridge[bridge[0] == before[-1] :]
            else:
                ids = template.prompt(self._conversation.with_system(chat[:index]), (), prefill)
            if (room := settings.max_tokens - len(ids)) < 1:
                return
            request = Request(ids, room, Sampling(), 0, self._end_ids, self._dialect.stop_strings)
            reply = self.encode_reply(text, request, 0)
            continues = bool(before) and ids[: len(before)] == before
            yield Prompt(ids[len(before) * continues :], continues, 0), reply
            before, last = ids + reply.ids, index

    def _start(self, turn: int) -> str:
        return "" if turn and self._conversation.spliced else self._reply_start

    def _choose_history(self, briefing: Briefing | None) -> str:
        settings = self._settings
        if self._conversation.spliced or settings.turn_separator or settings.turn_end is not None:
            if settings.history == "rerender":
                raise UsageError(
                    "context.history=rerender leaves every turn to the chat template, so it cannot "
                    "go with spliced observations, turn_separator or turn_end."
                )
            return "append"
        if settings.history != "auto":
            return settings.history
        native = self._template.native_calls is not NativeCalls.NONE
        has_tools = briefing is not None and briefing.tools is not None
        role = (
            "tool" if native and has_tools and not isinstance(self._dialect, CodeFences) else "user"
        )
        plain = settings.prompt_ending != "header" or self._template.keeps_history(
            self._dialect, role
        )
        return "append" if plain else "rerender"

    def _prompt_ids(
        self, situations: Sequence[Situation], turns: Sequence[Turn], before: Ids
    ) -> tuple[Ids, int]:
        """The next prompt, and how many ids at its end are new."""
        conversation, now = self._conversation, len(turns)
        oldest = conversation.oldest(now)
        if now and not oldest and self.history == "append":
            return before + (tail := self._bridge(situations, turns, now)), len(tail)
        tools = conversation.native_tools(situations[0].briefing)
        opening = conversation.opening(situations, turns, oldest)
        if self.history == "rerender":
            chat = tuple(conversation.messages(situations, turns))
            ids = self._template.prompt(chat, tools, self._prefill)
        else:
            ids = self._template.prompt(opening, tools, self._prefill)
            for index in range(oldest, now):
                ids += turns[index].reply.ids + self._bridge(situations, turns, index + 1)
        if oldest < now:
            return ids, len(self._bridge(situations, turns, now))
        return ids, len(ids) - self._preamble(opening[: opening[0][0] == "system"], tools)

    def _measure_preamble(self, system: tuple[Message, ...], tools: tuple[str, ...]) -> int:
        """How many ids come before the first user's own words."""
        one, other = (self._template.prompt((*system, ("user", x)), tools, "") for x in "AB")
        return next((n for n, id in enumerate(one) if id != other[n]), 0)

    def _bridge(self, situations: Sequence[Situation], turns: Sequence[Turn], index: int) -> Ids:
        """The ids between the reply before turn `index` and that turn's own."""
        template, messages = self._template, self._conversation.between(situations, turns, index)
        if self._conversation.spliced:
            return template.encode(messages[0][1])
        if separator := self._settings.turn_separator:
            before, _, after = separator.partition("{obs}")
            ids = template.encode_around(before, messages[0][1], after + self._prefill)
        else:
            ids = template.bridge(messages, self._prefill)[len(template.closing) :]
        reply, closing = turns[index - 1].reply.ids, self._closing
        return ids if reply[len(reply) - len(closing) :] == closing else closing + ids

    def _first(self, ids: Ids) -> Ids:
        limit = self._settings.max_first_tokens
        if limit and len(ids) > limit:
            _warn_of_cut(limit)
            return ids[-limit:]
        return ids

    def _rolled(self, ids: Ids, first: Ids) -> Ids:
        """The newest ids that leave room for a whole reply, behind the first prompt if it is kept."""
        settings = self._settings
        budget = settings.max_tokens - settings.max_reply_tokens
        kept = first if settings.overflow == "roll_after_prompt" else ()
        if settings.overflow == "end" or len(ids) <= budget or len(kept) >= budget:
            return ids
        return kept + ids[len(kept) - budget :]

    def _within_limit(self, situation: Situation, turn: int) -> Situation:
        """The first observation is the task, which has a limit of its own."""
        return dataclasses.replace(
            situation,
            observation=self._shortened(situation.observation) if turn else situation.observation,
            results=tuple(map(self._shortened, situation.results)),
        )

    def _shorten(self, text: str) -> str:
        template, keep = self._template, self._settings.observation_keep
        ids, limit = template.encode(text), self._settings.max_observation_tokens or 0
        if len(ids) <= limit:
            return text
        for room in range(limit - len(template.encode(_CUT_MARK)), 0, -1):
            head = {"start": room, "end": 0, "both": (room + 1) // 2}[keep]
            ends = (ids[:head], ids[len(ids) - room + head :])
            short = _CUT_MARK.join(template.decode(end).strip("\ufffd") for end in ends)
            if len(template.encode(short)) <= limit:  # Tokens may split anew at the cut.
                return short
        return _CUT_MARK

    def _after_separator(self, action: str) -> Ids:
        return self._template.encode(f" {self._settings.action_separator} {action}")

    def _make_grammar(self, actions: tuple[str, ...] | None, limit: int) -> ActionGrammar:
        if not actions:
            raise UsageError(
                "context.restrict_actions=true needs an environment that lists its actions."
            )
        first, later = map(self._template.encode, actions), map(self._after_separator, actions)
        return ActionGrammar(tuple(first), tuple(later), limit, self._end_id)


@functools.cache
def _warn_of_cut(limit: int) -> None:
    logger.warning("A first prompt lost its start to context.max_first_tokens=%d.", limit)
