"""The context manager turns chats into prompts, and episodes into rows of tokens."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from ragenv.chat.image_tokens import ImageTokens, TextOnly
from ragenv.chat.renderer import Renderer
from ragenv.chat.template import ChatTemplate, Tokenizer
from ragenv.config import ContextSettings, RewardSettings
from ragenv.rollout.episode import Episode
from ragenv.rollout.rewards import normalize_scores, place_rewards, sum_rewards, turn_rewards
from ragenv.rollout.rows import Row, join_episodes


class ContextManager:
    """Builds prompts for a Hugging Face tokenizer, and training rows from episodes.

    `rewards` is for `rows` alone, which ragenv's own trainer does not use: it takes each step itself.
    `end_ids` are tokens that end a reply, besides the tokenizer's and the chat template's own.
    With `finds_choices`, each turn records which tokens of its reply choose an action.
    `image_tokens` lets prompts hold images.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: ContextSettings | None = None,
        rewards: RewardSettings | None = None,
        *,
        end_ids: Iterable[int] = (),
        finds_choices: bool = False,
        image_tokens: ImageTokens | None = None,
    ) -> None:
        self._tokenizer, self._end_ids = tokenizer, tuple(end_ids)
        self._finds_choices = finds_choices
        self._settings = settings or ContextSettings()
        self._rewards = rewards or RewardSettings()
        self._renderers: dict[Hashable, Renderer] = {}
        self._image_tokens = image_tokens or TextOnly()
        self.template = ChatTemplate(tokenizer, self._settings, self._image_tokens.reserved_ids)

    def renderer(self, overrides: Mapping[str, Any], has_tools: bool) -> Renderer:
        """The renderer for an environment, whose tag may override some context settings."""
        key = (repr(overrides), has_tools)
        if key not in self._renderers:
            settings = self._settings.updated(overrides)
            self._renderers[key] = Renderer(
                self._tokenizer,
                settings,
                has_tools,
                self._image_tokens,
                self._end_ids,
                self._finds_choices,
            )
        return self._renderers[key]

    def rows(self, episodes: Sequence[Episode]) -> list[Row]:
        """Token rows, in order, for the episodes that have a reply and did not end in an error.

        Their rewards go through steps 5 and 6 of `ragenv_train/loop.py`: normalisation and placement.
        """
        trainable = {index: each for index, each in enumerate(episodes) if each.trainable}
        rewards = list(map(turn_rewards, trainable.values()))
        scores = normalize_scores(sum_rewards(rewards), list(trainable.values()), self._rewards)
        rewards = place_rewards(rewards, scores, self._rewards)
        return join_episodes(trainable, rewards, self._settings.train_on).split()
