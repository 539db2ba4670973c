"""Between text and tokens: prompts on the way in, masks and rewards on the way out.

Sampled ids are never encoded again. A later prompt either holds them as they were, or is rendered
anew as the start of a separate row, in which the earlier replies carry no loss.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence

from ragenv.config import ContextSettings, RewardSettings
from ragenv.errors import UsageError
from ragenv.rollout.dialects import make_dialect
from ragenv.rollout.episode import Episode, Ids, Prompt, Reply, Stop, Turn, context_ids
from ragenv.rollout.rewards import normalize
from ragenv.rollout.rows import Row, episode_rows
from ragenv.rollout.sampling import ActionGrammar, Request
from ragenv.rollout.template import ChatTemplate, Message, Tokenizer
from ragenv.rollout.wording import Situation, Wording


class ContextManager:
    """Builds prompts for a Hugging Face tokenizer, and training rows from episodes.

    `end_ids` are tokens that end a reply, besides the tokenizer's and the chat template's own.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: ContextSettings | None = None,
        rewards: RewardSettings | None = None,
        *,
        end_ids: Iterable[int] = (),
    ) -> None:
        self._settings = settings = settings or ContextSettings()
        self._rewards = rewards or RewardSettings()
        self._dialect = make_dialect(settings.dialect, settings.think)
        self._wording = Wording(self._dialect, settings.action_separator, settings.show_status)
        self._template = ChatTemplate(tokenizer, self._dialect, settings.system_message)
        if not self._template.end_ids:
            raise UsageError("Neither the tokenizer nor its chat template has an end token.")
        self._end_ids = frozenset((*self._template.end_ids, *end_ids))
        self._grammar = functools.lru_cache(maxsize=256)(self._make_grammar)
        self.history = settings.history
        """`append` or `rerender`."""
        if self.history == "auto":
            self.history = "append" if self._template.keeps_history else "rerender"

    def rows(self, episodes: Sequence[Episode]) -> list[Row]:
        """Token rows, in order, for the episodes that have a reply and did not end in an error."""
        indices = [index for index, episode in enumerate(episodes) if episode.trainable]
        scores = normalize(
            [episodes[index].score for index in indices],
            [self._normalization_group(episodes[index]) for index in indices],
            self._rewards.normalization,
        )
        rows: list[Row] = []
        for index, score in zip(indices, scores, strict=True):
            turns = episodes[index].turns
            if self._rewards.placement == "per_turn":
                rewards = [turn.outcome.reward + turn.outcome.penalty for turn in turns]
            else:
                rewards = [0.0] * (len(turns) - 1) + [score]
            rows += episode_rows(index, episodes[index], rewards, self._settings.response_mask)
        return rows

    def request(
        self, situations: Sequence[Situation], turns: Sequence[Turn], temperature: float, seed: int
    ) -> tuple[Prompt, Request] | None:
        """Ask for the turn after `turns`; None if its prompt leaves no room for a reply."""
        settings, situation = self._settings, situations[-1]
        before = context_ids(turns)
        ids, observed = self._prompt_ids(situations, turns, before)
        room = min(settings.max_reply_tokens, settings.max_tokens - len(ids))
        if room < 1:
            return None
        continues = bool(before) and ids[: len(before)] == before
        new = ids[len(before) :] if continues else ids
        grammar = None
        if settings.restrict_actions:
            limit = min(situation.actions_per_turn, situation.actions_left)
            grammar = self._grammar(situation.actions, limit)
        stops = self._dialect.stop_strings
        request = Request(ids, room, temperature, seed, self._end_ids, stops, grammar)
        return Prompt(new, continues, min(observed, len(new))), request

    def parse(self, reply: Reply) -> tuple[str, list[str]]:
        """A reply's text and its actions. One that was cut off has none."""
        ids = reply.ids[:-1] if reply.stop is Stop.END_TOKEN else reply.ids
        text = self._template.reply_start + self._template.decode(ids)
        if reply.stop is Stop.LENGTH:
            return text, []
        answer = self._dialect.unwrap(self._template.strip_markers(text))
        pieces = (piece.strip() for piece in answer.split(self._settings.action_separator))
        return text, [piece for piece in pieces if piece]

    def _prompt_ids(
        self, situations: Sequence[Situation], turns: Sequence[Turn], before: Ids
    ) -> tuple[Ids, int]:
        """The next prompt, and how many ids at its end are new."""

        def message(index: int) -> Message:
            reward = turns[index - 1].outcome.reward if index else None
            return "user", self._wording.turn(situations, index, reward)

        def bridge(index: int) -> Ids:
            ids = self._template.bridge((message(index),))
            return ids[1:] if ids[0] == turns[index - 1].reply.ids[-1] in self._end_ids else ids

        now = len(turns)
        oldest = max(0, now + 1 - (self._settings.history_window or now + 1))
        if now and not oldest and self.history == "append":
            return before + (tail := bridge(now)), len(tail)
        messages = [("user", self._wording.introduction(situations[oldest]) + message(oldest)[1])]
        if self.history == "rerender":
            for index in range(oldest, now):
                messages += [("assistant", turns[index].text), message(index + 1)]
            ids = self._template.prompt(tuple(messages))
        else:
            ids = self._template.prompt(tuple(messages))
            for index in range(oldest, now):
                ids += turns[index].reply.ids + bridge(index + 1)
        return ids, len(ids) - self._template.preamble_length if oldest == now else len(bridge(now))

    def _make_grammar(self, actions: tuple[str, ...] | None, limit: int) -> ActionGrammar:
        if not actions:
            raise UsageError(
                "context.restrict_actions=true needs an environment that lists its actions."
            )
        separator, encode = self._settings.action_separator, self._template.encode
        first = tuple(encode(action) for action in actions)
        later = tuple(encode(f" {separator} {action}") for action in actions)
        return ActionGrammar(first, later, limit, self._template.end_ids[0])

    def _normalization_group(self, episode: Episode) -> Hashable:
        by_grouping = {"state": episode.group, "inductive": episode.tag, "batch": None}
        return by_grouping[self._rewards.grouping]
