"""`ragenv.trl_factory`, with which TRL's `GRPOTrainer` trains on ragenv's environments."""

import functools
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from ragenv.chat.calls import FORM
from ragenv.config.resolve import play_settings
from ragenv.errors import UsageError
from ragenv.rollout.game import Game
from ragenv.rollout.pool import EnvPool
from ragenv.splits import Split


def trl_factory(env: str, *, split: Split = "train", **options: Any) -> Callable[[], Any]:
    """An `environment_factory` for TRL. `env` is a Gymnasium id, a preset or a standard tag.

    `options` are the environment's own. Each row of TRL's dataset needs a `seed`, which chooses its task.
    """
    settings = play_settings(env)
    tag = settings.only_tag()
    own = settings.envs[tag]
    pool = EnvPool(tag, own.model_copy(update={"options": own.options | options}), split)
    pool.refuse_self_play()
    new_game = functools.partial(Game.stepwise, pool, settings.turn)
    cost_of_leaving = functools.cache(functools.partial(_cost_of_leaving, new_game))
    return lambda: RagenvEnvironment(new_game(), cost_of_leaving)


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

    def __init__(self, game: Game, cost_of_leaving: Callable[[int], float]) -> None:
        self._game, self._cost_of_leaving = game, cost_of_leaving
        self._reward = 0.0

    def reset(self, seed: int | None = None, **row: Any) -> str:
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
        return "\n".join(filter(None, [*lines, self._with_actions(game.opening)]))

    def act(self, action: str) -> str:
        """Take one action, and see what follows.

        Args:
            action: The action, or the final answer.
        """
        self._reward += self._game.act(str(action))
        if self._game.ending:
            return f"{self._game.observation}\nTake no more actions."
        return self._with_actions(self._game.observation)

    def get_reward(self) -> float:
        unused = self._game.moves_left
        total = self._reward + (self._cost_of_leaving(unused) if unused else 0.0)
        return round(total, 9)  # Equal returns must not differ by the order of their terms.

    def _with_actions(self, observation: str) -> str:
        actions = self._game.actions
        return f"{observation}\nActions: {', '.join(actions)}." if actions else observation
