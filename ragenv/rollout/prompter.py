"""A `Prompter` builds each turn's prompt as ids, and reads the reply's ids, in one prompt format.

Sampled ids are never encoded again. A later prompt either holds them as they were, or is rendered
anew as the start of a separate row, in which the earlier replies carry no loss.
"""

import bisect
import functools
import logging
from collections.abc import Iterable, Sequence

from ragenv.chat import calls
from ragenv.chat.call_formats.native import ONE_CALL
from ragenv.chat.dialects import Demand
from ragenv.chat.reasoning import END_THINK, THINK
from ragenv.chat.template import ChatTemplate, Tokenizer
from ragenv.config import ContextSettings
from ragenv.errors import UsageError
from ragenv.rollout.conversation import make_conversation
from ragenv.rollout.episode import Ids, Move, Prompt, Reply, Stop, Turn, context_ids, stored_prompt
from ragenv.rollout.sampling import ActionGrammar, Request, Sampling
from ragenv.rollout.situation import CUT_MARK, Briefing, Message, Situation

logger = logging.getLogger(__name__)

LONGEST_TOKEN = 128  # In characters.


class Prompter:
    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: ContextSettings,
        briefing: Briefing,
        end_ids: Iterable[int],
    ) -> None:
        self._settings = settings
        self._template = template = ChatTemplate(tokenizer, settings)
        self._conversation = make_conversation(settings, briefing, template.call_format)
        call_format = self._conversation.call_format
        self._markers = call_format.markers if call_format else frozenset()
        if call_format and template.misread_calls:
            _warn_of_misread_calls(tuple(template.misread_calls))
        self._dialect = self._conversation.dialect
        self._prefill, self._reply_start = template.open_reply(self._dialect)
        self._turn_end = template.turn_end
        if settings.turn_end is not None:
            self._turn_end = template.encode_around(settings.turn_end)
        ends = [id for id in (*template.turn_end, tokenizer.eos_token_id) if id is not None]
        if len(self._turn_end) == 1:
            ends.insert(0, self._turn_end[0])
        if call_format:  # A token that also stands between a reply's text and its calls is no end.
            inside = {template.encode_around(marker) for marker in call_format.markers}
            ends = [id for id in ends if (id,) not in inside]
        if not ends:
            raise UsageError("Neither the tokenizer nor its chat template has an end token.")
        self._end_id = ends[0]
        self._call_end = template.call_end if call_format and settings.turn_end is None else ()
        self._end_ids = frozenset((*ends, *self._call_end, *end_ids, *settings.end_ids))
        self._grammar = functools.lru_cache(maxsize=256)(self._make_grammar)
        self._shortened = functools.lru_cache(maxsize=1024)(self._shorten)
        self._preamble_length = functools.lru_cache(maxsize=256)(self._measure_preamble)
        # Episodes that reach one state get the same prompt, and many give the same reply.
        self._opening = functools.lru_cache(maxsize=4096)(self._encode_opening)
        self._parsed = functools.lru_cache(maxsize=1024)(self._parse)
        self.history = self._choose_history()
        self.kept_characters = (settings.max_observation_tokens or 0) * LONGEST_TOKEN
        """How much of either end of an observation a prompt may show, or 0 if it shows all."""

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
            situations = [self._with_short_observations(s, n) for n, s in enumerate(situations)]
        whole, previous = self._whole_prompt(situations, turns)
        ids = whole.ids
        ids = self._roll(ids, turns[0].prompt.ids) if turns else self._cut_first_prompt(ids)
        room = min(settings.max_reply_tokens, settings.max_tokens - len(ids))
        if settings.max_episode_tokens:  # The first prompt does not count.
            observed_counts = [*(turn.prompt.observed for turn in turns), whole.observed]
            used = sum(len(turn.reply.ids) for turn in turns) + sum(observed_counts[1:])
            room = min(room, settings.max_episode_tokens - used)
        if room < 1:
            return None
        grammar = None
        if settings.restrict_actions:
            limit = min(situation.briefing.actions_per_turn, situation.actions_left)
            grammar = self._grammar(situation.actions, limit)
        stops = () if situation.demand is Demand.ANSWER else self._dialect.stop_strings
        request = Request(ids, room, sampling, seed, self._end_ids, stops, grammar, affinity)
        if previous or ids is not whole.ids:
            return stored_prompt(ids, previous, whole.observed), request
        return whole, request

    def read(
        self, prompt: Prompt, reply: Reply, situation: Situation, turns: Sequence[Turn]
    ) -> Move:
        """Decode a reply, and find its actions and the tokens at which its tool calls start."""
        start = self._supplied_start(len(turns))
        tools = situation.briefing.tools or ()
        text, actions, call_starts = self._parsed(
            start, reply.ids, reply.stop, situation.demand, tools
        )
        if self._conversation.spliced:
            actions = self._conversation.with_whole_answer(actions, turns)
        return Move(prompt, reply, text, actions, call_starts)

    def encode_reply(self, content: str | Sequence[str], request: Request, turn: int) -> Reply:
        """The reply that a sampler would have given, for its text or for its list of actions."""
        text = content if isinstance(content, str) else self._dialect.write(content)
        if start := self._supplied_start(turn):
            text = text.removeprefix(start if text.startswith(start) else self._dialect.opening)
        elif not isinstance(content, str):  # A spliced message has done its reasoning already.
            text = text.removeprefix(THINK + END_THINK)
        grammar = request.grammar
        if grammar:
            first, *later = self._dialect.read(text, Demand.EITHER, cut_off=False).actions or [""]
            ids = self._template.encode(first) + sum(map(self._after_separator, later), ())
            stop = Stop.END_TOKEN if grammar.allowed(ids) else Stop.COMPLETE
        else:
            ids = self._template.encode(text, self._markers)
            stopped = any(string in text for string in request.stop_strings)
            stop = Stop.STOP_STRING if stopped else Stop.END_TOKEN
        if stop is Stop.END_TOKEN or not ids:
            ids += self._end_of(text)
        if len(ids) > request.max_tokens:
            ids, stop = ids[: request.max_tokens], Stop.LENGTH
        allowed = tuple(grammar.allowed(ids[:n]) for n in range(len(ids))) if grammar else None
        return Reply(ids, (0.0,) * len(ids), stop, allowed)

    def _parse(
        self, start: str, ids: Ids, stop: Stop, demand: Demand, tools: tuple[str, ...]
    ) -> tuple[str, tuple[str, ...], tuple[int, ...]]:
        """A reply's text, its actions, and the tokens at which its tool calls start."""
        ids = ids[:-1] if stop is Stop.END_TOKEN else ids

        def text_up_to(count: int) -> str:
            text = start + self._template.decode(ids[:count])
            return self._template.strip_control_tokens(text, self._markers)

        def token_at(offset: int) -> int:
            """The tokens "Hm", ". <", "tool" end at 2, 5 and 9, so character 4 is in token 1."""
            return bisect.bisect_right(range(1, len(ids)), offset, key=lambda n: len(text_up_to(n)))

        cut_off = stop is Stop.LENGTH
        actions, offsets = self._dialect.read(text_up_to(len(ids)), demand, cut_off, tools)
        return start + self._template.decode(ids), actions, tuple(map(token_at, offsets))

    def _end_of(self, reply: str) -> Ids:
        """The token that ends this reply. Some templates have another one after a tool call."""
        if self._call_end and self._dialect.read(reply, Demand.EITHER, cut_off=False).call_starts:
            return self._call_end
        return (self._end_id,)

    def _supplied_start(self, turn: int) -> str:
        """The part of that turn's reply that the prompt already holds, such as `<think>`."""
        return "" if turn and self._conversation.spliced else self._reply_start

    def _choose_history(self) -> str:
        """Decide if a prompt extends the last one's ids (`append`) or is encoded anew (`rerender`)."""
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
        call_format = self._conversation.call_format
        role = "tool" if call_format and call_format.shows_results else "user"
        if settings.prompt_ending != "header" or self._template.keeps_history(self._dialect, role):
            return "append"
        return "rerender"

    def _whole_prompt(
        self, situations: Sequence[Situation], turns: Sequence[Turn]
    ) -> tuple[Prompt, Ids]:
        """The next prompt in full, and the last turn's prompt and reply if it may start with them."""
        conversation, turn = self._conversation, len(turns)
        oldest = conversation.oldest_turn(turn)
        tools = conversation.native_tools(situations[0].briefing)
        if oldest == turn:
            return self._opening(conversation.first_messages(situations, turns, oldest), tools), ()
        previous, bridge = context_ids(turns), self._bridge(situations, turns, turn)
        if self.history == "rerender":
            chat = tuple(conversation.messages(situations, turns))
            ids = self._template.prompt(chat, tools, self._prefill, self._markers)
        elif oldest == 0:
            ids = previous + bridge
        else:
            chat = conversation.first_messages(situations, turns, oldest)
            ids = self._template.prompt(chat, tools, self._prefill)
            for index in range(oldest, turn):
                ids += turns[index].reply.ids + self._bridge(situations, turns, index + 1)
        return Prompt(ids, False, len(bridge)), previous

    def _encode_opening(self, chat: tuple[Message, ...], tools: tuple[str, ...]) -> Prompt:
        """A prompt that holds no earlier reply."""
        ids = self._template.prompt(chat, tools, self._prefill)
        system = chat[:1] if chat[0][0] == "system" else ()
        return Prompt(ids, False, len(ids) - self._preamble_length(system, tools))

    def _measure_preamble(self, system: tuple[Message, ...], tools: tuple[str, ...]) -> int:
        """How many ids come before the first user message's text: where two such prompts differ."""
        a, b = (self._template.prompt((*system, ("user", text)), tools, "") for text in "AB")
        return next((n for n, id in enumerate(a) if id != b[n]), 0)

    def _bridge(self, situations: Sequence[Situation], turns: Sequence[Turn], index: int) -> Ids:
        """The ids between the replies of turns `index - 1` and `index`."""
        messages = self._conversation.observation_messages(situations, turns, index)
        turn = turns[index - 1]
        return self._after_reply(turn.reply.ids, turn.outcome.executed, messages, self._prefill)

    def _after_reply(
        self, reply: Ids, actions: Sequence[str], messages: tuple[Message, ...], prefill: str
    ) -> Ids:
        """The ids that end a reply's turn, show `messages`, and ask for the next reply."""
        template, end = self._template, self._turn_end
        if self._conversation.spliced:
            return template.encode(messages[0][1])
        if separator := self._settings.turn_separator:
            before, _, after = separator.partition("{obs}")
            ids = template.encode_around(before, messages[0][1], after + prefill)
        elif all(role == "tool" for role, _ in messages) and actions:
            called = tuple(calls.called_tool(action) or "unknown" for action in actions)
            ids = template.bridge(messages, prefill, called)[len(template.call_end) :]
            end = template.call_end if self._settings.turn_end is None else end
        else:
            ids = template.bridge(messages, prefill)[len(template.turn_end) :]
        already_ended = reply[-len(end) :] == end
        return ids if already_ended else end + ids

    def _cut_first_prompt(self, ids: Ids) -> Ids:
        limit = self._settings.max_first_tokens
        if limit and len(ids) > limit:
            _warn_of_cut(limit)
            return ids[-limit:]
        return ids

    def _roll(self, ids: Ids, first_prompt: Ids) -> Ids:
        """Drop the oldest ids to make room for a whole reply.

        With a budget of 4, abcdef becomes cdef, or abef if the first prompt ab is kept.
        """
        settings = self._settings
        budget = settings.max_tokens - settings.max_reply_tokens
        kept = first_prompt if settings.overflow == "roll_after_prompt" else ()
        if settings.overflow == "end" or len(ids) <= budget or len(kept) >= budget:
            return ids
        return kept + ids[-(budget - len(kept)) :]

    def _with_short_observations(self, situation: Situation, turn: int) -> Situation:
        """The first observation is spared: it is the task, which has a separate limit."""
        return situation._replace(
            observation=self._shortened(situation.observation) if turn else situation.observation,
            results=tuple(map(self._shortened, situation.results)),
        )

    def _shorten(self, text: str) -> str:
        """`text` within the token limit. With room for 5, `both` turns abcdefgh into abc[...]gh."""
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

    def _after_separator(self, action: str) -> Ids:
        return self._template.encode(f" {self._settings.action_separator} {action}")

    def _make_grammar(self, actions: tuple[str, ...] | None, limit: int) -> ActionGrammar:
        if not actions:
            raise UsageError(
                "context.restrict_actions=true needs an environment that lists its actions."
            )
        first = tuple(map(self._template.encode, actions))
        later = tuple(map(self._after_separator, actions))
        return ActionGrammar(first, later, limit, self._end_id)


@functools.cache
def _warn_of_misread_calls(kinds: tuple[str, ...]) -> None:
    outcome = "A model that writes such a call will have it misread."
    if ONE_CALL in kinds:
        outcome = f"The model is asked for JSON in {calls.OPEN} tags instead."
    logger.warning(
        "Tool calls do not parse back as the chat template writes them (%s). %s "
        "context.chat_template sets another template.",
        ", ".join(kinds),
        outcome,
    )


@functools.cache
def _warn_of_cut(limit: int) -> None:
    logger.warning("A first prompt lost its start to context.max_first_tokens=%d.", limit)
