"""`ragenv.trl_factory`, with which TRL's `GRPOTrainer` trains on ragenv's environments."""

import functools
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from ragenv.chat.calls import FORM
from ragenv.chat.message import Content, as_lines, shown_with
from ragenv.config.resolve import play_settings
from ragenv.errors import UsageError
from ragenv.rollout.game import Game
from ragenv.rollout.pool import EnvPool
from ragenv.splits import Split

Shown = str | list[dict[str, Any]]
"""Text, or TRL's parts of text and images."""

# A text model's chat template may drop such parts without a word, and the factory never sees the model.
_NEEDS_VISION = (
    "This environment shows images. Give GRPOTrainer a vision-language model, and pass vision=True "
    "to trl_factory."
)


def trl_factory(
    env: str, *, split: Split = "train", vision: bool = False, **options: Any
) -> Callable[[], Any]:
    """An `environment_factory` for TRL. `env` is a Gymnasium id, a preset or a standard tag.

    `options` are the environment's own. Each row of TRL's dataset needs a `seed`, which chooses its task.
    `vision` says that the model takes images. Without it, an observation with an image is an error.
    """
    settings = play_settings(env)
    tag = settings.only_tag()
    own = settings.envs[tag]
    pool = EnvPool(tag, own.model_copy(update={"options": own.options | options}), split)
    pool.refuse_self_play()
    new_game = functools.partial(Game.stepwise, pool, settings.turn)
    cost_of_leaving = functools.cache(functools.partial(_cost_of_leaving, new_game))
    return lambda: RagenvEnvironment(new_game(), cost_of_leaving, vision)


def _cost_of_leaving(new_game: Callable[[], Game], moves: int) -> float:
    """What a model is charged for leaving an episode with so many moves unused.

    Where moves or wrong answers cost something, leaving for free would beat trying. So the charge is
    what wasting those moves costs on the first task, and at least `turn.unfinished_penalty`.
    """
    with closing(new_game()) as game:
        wasted = [_waste(game, moves, listed) for listed in (False, True)]
        return min(game.rules.unfinished_penalty, *wasted)


def _waste(game: Game, moves: int, listed: bool) -> float:
    """The return of so many moves: the first `listed` action each time, or else empty ones."""
    game.reset(seed=0)
    game.turns_left = moves
    total = 0.0
    # An environment or a reward function that cannot take an empty action sets no price on it.
    with suppress(Exception):
        while not game.ending:
            total += game.act(game.actions[0] if listed and game.actions else "")
    return total


class RagenvEnvironment:
    """TRL offers the model each public method but `reset` and `get_reward` as a tool."""

    def __init__(self, game: Game, cost_of_leaving: Callable[[int], float], vision: bool) -> None:
        self._game, self._cost_of_leaving, self._vision = game, cost_of_leaving, vision
        self._reward = 0.0
        self._has_lost_an_image = False

    def reset(self, seed: int | None = None, **row: Any) -> Shown:
        if seed is None:
            raise UsageError(
                "Give each row of the dataset a seed, so that the episodes of a group share their task."
            )
        game = self._game
        game.reset(int(seed))
        self._reward = 0.0
        lines = [game.instructions, "Take each action by calling the tool act."]
        if game.tools:
            lines.append(f"An action is your final answer, or else a call {FORM} of one of these:")
            lines += game.tools
        chat = [piece for message in game.messages for piece in ("", message.content)][1:]
        opening = as_lines(chat) if chat else shown_with(game.text, game.images)
        return self._shown(as_lines([*filter(None, lines), self._with_actions(opening)]))

    def act(self, action: str) -> Shown:
        """Take one action, and see what follows.

        Args:
            action: The action, or the final answer.
        """
        game = self._game
        self._reward += game.act(str(action))
        observation = shown_with(game.text, game.images)
        if game.ending:
            return self._shown(as_lines([observation, "Take no more actions."]))
        return self._shown(self._with_actions(observation))

    def get_reward(self) -> float:
        if self._has_lost_an_image:  # TRL shows a tool's error to the model, and would go on.
            raise UsageError(_NEEDS_VISION)
        unused = self._game.moves_left
        total = self._reward + (self._cost_of_leaving(unused) if unused else 0.0)
        return round(total, 9)  # Equal returns must not differ by the order of their terms.

    def _with_actions(self, observation: Content) -> Content:
        actions = self._game.actions
        return (
            as_lines([observation, f"Actions: {', '.join(actions)}."]) if actions else observation
        )

    def _shown(self, content: Content) -> Shown:
        if len(content) == 1:
            return str(content[0])
        if not self._vision:
            self._has_lost_an_image = True
            raise UsageError(_NEEDS_VISION)
        return [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image", "image": part.to_pillow()}
            for part in content
            if part
        ]
