"""The context manager turns text into prompts, and episodes into masked and rewarded tokens."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from ragenv.chat.renderer import Renderer
from ragenv.chat.template import ChatTemplate, Tokenizer
from ragenv.config import ContextSettings, RewardSettings
from ragenv.rollout.episode import Episode
from ragenv.rollout.rewards import normalize
from ragenv.rollout.rows import JoinedRows, Row, join_episodes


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
        self._tokenizer, self._end_ids = tokenizer, tuple(end_ids)
        self._settings = settings or ContextSettings()
        self._rewards = rewards or RewardSettings()
        self._renderers: dict[Hashable, Renderer] = {}
        self.template = ChatTemplate(tokenizer, self._settings)

    def renderer(self, overrides: Mapping[str, Any], has_tools: bool) -> Renderer:
        """The renderer for an environment, whose tag may override some context settings."""
        key = (repr(overrides), has_tools)
        if key not in self._renderers:
            settings = self._settings.updated(overrides)
            self._renderers[key] = Renderer(self._tokenizer, settings, has_tools, self._end_ids)
        return self._renderers[key]

    def rows(self, episodes: Sequence[Episode]) -> list[Row]:
        """Token rows, in order, for the episodes that have a reply and did not end in an error."""
        return self.joined_rows(episodes, range(len(episodes))).split()

    def joined_rows(self, episodes: Sequence[Episode], only: Sequence[int]) -> JoinedRows:
        """Scores are normalised over all episodes, but rows are made for just the indices `only`.

        `Row.episode` indexes `only`: with only=[4, 7], episode 7's rows have 1.
        """
        trainable = [index for index, episode in enumerate(episodes) if episode.trainable]
        scores = normalize(
            [episodes[index].score for index in trainable],
            [self._normalization_group(episodes[index]) for index in trainable],
            self._rewards.normalization,
        )
        places = {index: place for place, index in enumerate(only)}
        wanted: dict[int, Episode] = {}
        rewards: list[float] = []
        for index, score in zip(trainable, scores, strict=True):
            if index not in places:
                continue
            wanted[places[index]] = episodes[index]
            turns = episodes[index].turns
            if self._rewards.placement == "per_turn":
                rewards += [turn.outcome.reward + turn.outcome.penalty for turn in turns]
            else:
                rewards += [0.0] * (len(turns) - 1) + [score]
        return join_episodes(wanted, rewards, self._settings.train_on)

    def _normalization_group(self, episode: Episode) -> Hashable:
        by_grouping = {"state": episode.group, "inductive": episode.tag, "batch": None}
        return by_grouping[self._rewards.grouping]
