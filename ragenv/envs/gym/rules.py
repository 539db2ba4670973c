"""What ragenv knows about an environment beyond Gymnasium's interface, and how it finds that out."""

import copy
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium

from ragenv.envs.gym.table import Table
from ragenv.envs.gym.views import fingerprint

_LONG_EPISODE = 50
_LISTS_OF_NAMES = ("get_action_meanings", "action_names", "actions", "Actions")


class LastStep(NamedTuple):
    """What the environment returned when an episode ended."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]
    total: float
    """The sum of the episode's rewards."""


class Rules:
    """Serves any environment, by what it says of itself. A subclass knows one game."""

    names: Sequence[str] | None = None
    """The actions' names, in the order of their numbers."""
    instructions = "Choose the actions that earn the most reward."
    legend = ""
    """Explains what `text` returns."""
    picture_legend = ""
    deterministic = False
    has_goal = False
    """True if it is known to be won by reaching a goal, and not by lasting until its time limit."""
    penalty_at_limit = 0.0
    remembers = False
    """True if an episode can depend on earlier ones, so that each needs a new environment."""
    is_well_behaved = False
    """True if it neither prints nor uses a global random generator. Guarding it would double its time."""
    table: Table | None = None

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.env = env
        self.world: Any = env.unwrapped
        self.is_well_behaved = self.is_well_behaved and not wrappers_of(env)
        own = getattr(self.world, "instructions", None)
        if own and isinstance(own, str):
            self.instructions = own
        if self.names is None and env.action_space is self.world.action_space:
            self.names = _own_names(self.world)

    @property
    def is_slow(self) -> bool:
        """Whether the baselines should try only a few tasks."""
        is_long = self.env.spec and (self.env.spec.max_episode_steps or 0) > _LONG_EPISODE
        return bool(is_long) or getattr(self.world, "is_slow", False) is True

    @property
    def has_words(self) -> bool:
        return type(self).text is not Rules.text

    def text(self, observation: Any) -> str:
        """The observation in words that suit the game."""
        raise NotImplementedError

    def picture(self, observation: Any) -> tuple[str, Any]:
        """A text, and the environment's drawing."""
        return "", copy.copy(self.env.render())  # It may draw into the same array again.

    def task(self, observation: Any) -> str:
        """After a reset, the text that tells this task from another."""
        return fingerprint(observation)

    def state(self, observation: Any) -> object:
        """An action is effective if it changes this."""
        return fingerprint(observation)

    def is_won(self, last: LastStep) -> bool | None:
        """None if the environment does not say. A reward alone is no sign: CartPole pays for a fall."""
        for key in ("success", "is_success"):
            if key in last.info:
                return bool(last.info[key])
        threshold = self.env.spec.reward_threshold if self.env.spec else None
        if threshold is None or may_change_the_game(self.env):  # It would be for other rewards.
            return None
        # Where every step costs, an early time limit alone would keep the return high enough.
        return last.total >= threshold and (last.terminated or threshold > 0)

    def solve(self) -> list[int] | None:
        """The oracle's next actions, by their places in `names`."""
        return None


def wrappers_of(env: gymnasium.Env[Any, Any]) -> list[gymnasium.Env[Any, Any]]:
    """Those that may change something, from the outermost."""
    harmless = (
        gymnasium.wrappers.OrderEnforcing,
        gymnasium.wrappers.PassiveEnvChecker,
        gymnasium.wrappers.RecordEpisodeStatistics,
        gymnasium.wrappers.TimeLimit,
    )
    found: list[gymnasium.Env[Any, Any]] = []
    while isinstance(env, gymnasium.Wrapper):
        if not isinstance(env, harmless):
            found.append(env)
        env = env.env
    return found


def may_change_the_game(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether a wrapper may change the actions, the rewards or the ending."""
    return any(not isinstance(each, gymnasium.ObservationWrapper) for each in wrappers_of(env))


def may_change_the_observation(env: gymnasium.Env[Any, Any]) -> bool:
    """If a wrapper does, a rendering would show what that is there to hide."""
    others = gymnasium.ActionWrapper, gymnasium.RewardWrapper
    return not all(isinstance(each, others) for each in wrappers_of(env))


def _own_names(world: Any) -> list[str] | None:
    """The names in an enum or a list of the environment's, or from a method such as Atari's."""
    first, count = int(world.action_space.start), int(world.action_space.n)
    for attribute in _LISTS_OF_NAMES:
        found = getattr(world, attribute, None)
        if attribute.startswith("get_") and callable(found):
            found = found()
        if isinstance(found, enum.EnumType):
            members: list[enum.Enum] = list(found)
            found = {each.value: each.name for each in members if isinstance(each.value, int)}
        if isinstance(found, Mapping):
            found = [found.get(number) for number in range(first, first + count)]
        if isinstance(found, list | tuple) and len(found) == count and not why_unusable(found):
            return list(found)
    return None


def why_unusable(names: Sequence[object]) -> str | None:
    """What is wrong with these names for actions, if anything."""
    for name in names:
        if not (isinstance(name, str) and name.isprintable() and name.strip()) or "||" in name:
            return f"{name!r} is no name for an action. Use one line of text, without ||."
    if len({str(name).strip().casefold() for name in names}) < len(names):
        return "each action needs a name of its own."
    return None
