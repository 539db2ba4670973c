"""The games that ragenv has words for: Gymnasium's toy text and classic control, and MiniGrid."""

import functools
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from ragenv.envs import minigrid_views
from ragenv.envs.gym.rules import LastStep, Rules, may_change_the_game
from ragenv.envs.gym.table import Table, table_of
from ragenv.images import Image, Pixels

_HOMES = ("gymnasium.envs.toy_text", "gymnasium.envs.classic_control")


def rules_for(env: gymnasium.Env[Any, Any]) -> Rules:
    """A subclass of a game may have other rules, and so may a game in a wrapper."""
    kind = type(env.unwrapped)
    # Every level is a subclass, and only adds its layout and its mission.
    if any(each.__module__ == "minigrid.minigrid_env" for each in kind.__mro__):
        return _AnyMiniGrid(env) if may_change_the_game(env) else MiniGrid(env)
    is_plain = kind.__module__.startswith(_HOMES) and not may_change_the_game(env)
    return _GAMES.get(kind.__name__, Rules)(env) if is_plain else Rules(env)


def games_with_words() -> list[str]:
    """The ids of Gymnasium's own games that ragenv knows."""
    homes = {
        name: str(spec.entry_point).partition(":") for name, spec in gymnasium.registry.items()
    }
    return [
        name
        for name, (home, _, kind) in homes.items()
        if home.startswith(_HOMES) and kind in _GAMES
    ]


class _TableGame(Rules):
    """Its state is one number, `s`, and it lists its transitions."""

    is_slow = False
    has_goal = is_well_behaved = True

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.deterministic = all(
            len(possible) == 1 or len({after for chance, after, *_ in possible if chance}) == 1
            for by_action in self.world.P.values()
            for possible in by_action.values()
        )
        if not self.deterministic:
            self.instructions += " A move may take you sideways instead."

    def is_goal(self, state: int) -> bool:
        raise NotImplementedError

    @functools.cached_property
    def table(self) -> Table:  # type: ignore[override]
        return table_of(self.world.P, self.is_goal)

    def is_won(self, last: LastStep) -> bool:
        return last.terminated and self.is_goal(self.world.s)

    def solve(self) -> list[int] | None:
        state = int(self.world.s)
        return self.table.path(state) if self.deterministic else [self.table.best_action(state)]


class Taxi(_TableGame):
    names = ("south", "north", "east", "west", "pickup", "dropoff")
    instructions = (
        "Drive the taxi to the passenger, pick them up, and drop them off at their destination. "
        "North is up."
    )
    legend = (
        "T is the taxi, and R, G, Y and B are stops. It can cross : but not |. Rows and columns "
        "count from 0, at the top left."
    )
    _STOPS = "RGYB"

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        if getattr(self.world, "fickle_passenger", False):
            self.deterministic = False
            self.instructions += " The passenger may change their destination."

    def is_goal(self, state: int) -> bool:
        *_, passenger, destination = self.world.decode(state)
        return bool(passenger == destination)

    def text(self, observation: int) -> str:
        """Gymnasium's rendering marks the taxi, the passenger and the destination only by colours."""
        row, column, passenger, destination = self.world.decode(observation)
        rows = _rows_of(self.world.desc)
        stop = rows[row + 1][2 * column + 1].strip()
        return "\n".join(
            [
                *_marked(rows, row + 1, 2 * column + 1, "T"),
                f"Taxi: row {row}, column {column}{f', at {stop}' if stop else ''}",
                f"Passenger: {f'at {self._STOPS[passenger]}' if passenger < 4 else 'in the taxi'}",
                f"Destination: {self._STOPS[destination]}",
            ]
        )


class CliffWalking(_TableGame):
    names = ("up", "right", "down", "left")
    instructions = (
        "Walk to the goal at the bottom right in few steps. Stepping off the cliff costs 100, and "
        "puts you back at the start."
    )
    legend = "Symbols: x you, o ground, C cliff, T goal."
    _ROWS = (*["o" * 12] * 3, "o" + "C" * 10 + "T")

    def is_goal(self, state: int) -> bool:
        return bool(state == self.world.nS - 1)

    def text(self, observation: int) -> str:
        row, column = divmod(observation, len(self._ROWS[0]))
        return "\n".join(map(" ".join, _marked(self._ROWS, row, column, "x")))


class FrozenLake(_TableGame):
    names = ("left", "down", "right", "up")
    instructions = "Cross the frozen lake to the goal without falling into a hole."
    legend = "Symbols: P you, S start, F ice, H hole, G goal."

    def is_goal(self, state: int) -> bool:
        return bool(self.world.desc.flat[state] == b"G")

    def text(self, observation: int) -> str:
        row, column = divmod(observation, self.world.ncol)
        return "\n".join(map(" ".join, _marked(_rows_of(self.world.desc), row, column, "P")))

    def task(self, observation: Any) -> str:
        return self.text(int(self.world.s))


def _rows_of(characters: Any) -> list[str]:
    return [row.tobytes().decode() for row in characters]


def _marked(rows: Sequence[str], row: int, column: int, mark: str) -> list[str]:
    return [*rows[:row], rows[row][:column] + mark + rows[row][column + 1 :], *rows[row + 1 :]]


class Blackjack(Rules):
    names = ("stick", "hit")
    instructions = (
        "Play a hand of blackjack. Take cards or stop, to end nearer to 21 than the dealer without "
        "going over. The dealer then draws to 17. A usable ace counts as 11, or as 1 if needed."
    )
    has_goal = is_well_behaved = True
    penalty_at_limit = -1.0  # Or it would pay never to finish a bad hand.

    def text(self, observation: tuple[int, int, int]) -> str:
        total, shown, has_ace = observation
        ace = ", with a usable ace" if has_ace else ""
        return f"Your sum: {total}{ace}\nDealer shows: {'ace' if shown == 1 else shown}"

    def task(self, observation: Any) -> str:
        """A task is a whole deal, with the hidden card and the cards to come.

        Holding out by the hidden card alone would skew the odds that training sees.
        """
        deck = self.world.np_random.bit_generator.state["state"]
        return f"{self.world.player} {self.world.dealer} {deck}"

    def is_won(self, last: LastStep) -> bool:
        return last.terminated and last.reward > 0

    def solve(self) -> list[int]:
        """Basic strategy, which looks only at what a player sees."""
        cards, shown = self.world.player, self.world.dealer[0]
        total = sum(cards)
        if 1 in cards and total <= 11:
            return [int(total + 10 < (19 if shown in (9, 10, 1) else 18))]
        return [int(total < (12 if shown in (4, 5, 6) else 13 if shown in (2, 3) else 17))]


class _Control(Rules):
    """Its observation is a few numbers. Unless a subclass differs, it ends only when it is won."""

    labels: Sequence[str]
    deterministic = has_goal = is_slow = is_well_behaved = True
    _SHRINK = 4

    def text(self, observation: Any) -> str:
        pairs = zip(self.labels, observation, strict=True)
        return "\n".join(f"{label}: {value:.3g}" for label, value in pairs)

    def picture(self, observation: Any) -> tuple[str, Pixels]:
        """No frame repeats, and at full size those of one batch would fill many gigabytes."""
        return "", np.array(Image.of(self.env.render()).to_pillow().reduce(self._SHRINK))

    def is_won(self, last: LastStep) -> bool:
        return last.terminated


class CartPole(_Control):
    names = ("left", "right")
    instructions = "Push the cart so that the pole stays upright, and the cart stays on the track."
    legend = "Positive is right. The angle must stay within 0.21, and the position within 2.4."
    labels = ("Cart position", "Cart velocity", "Pole angle", "Pole angular velocity")
    has_goal = False

    def is_won(self, last: LastStep) -> bool:
        return not last.terminated


class MountainCar(_Control):
    names = ("left", "coast", "right")
    instructions = "Drive up the right hill. The engine is too weak, so swing to gather speed."
    legend = "Positive is right. The goal is at 0.5."
    labels = ("Position", "Velocity")


class Acrobot(_Control):
    names = ("clockwise", "coast", "anticlockwise")
    instructions = "Turn the joint between two hanging links, to swing the free end high up."
    legend = "Angle 1 is 0 when the upper link hangs down, and angle 2 when the links are in line."
    labels = (
        "Cosine of angle 1", "Sine of angle 1", "Cosine of angle 2", "Sine of angle 2",
        "Angular velocity 1", "Angular velocity 2",
    )  # fmt: skip


class _AnyMiniGrid(Rules):
    """What holds for a level whatever a wrapper does to its actions, rewards or ending."""

    picture_legend = minigrid_views.PICTURE_LEGEND
    is_slow = True

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.remembers = type(self.world).__module__.startswith("minigrid.envs.babyai")

    def text(self, observation: Any) -> str:
        return minigrid_views.in_words(observation)

    def picture(self, observation: Any) -> tuple[str, Pixels]:
        """Its rendering shows the whole grid, of which the agent may see only a part."""
        return minigrid_views.mission(observation), minigrid_views.as_picture(observation)

    def task(self, observation: Any) -> str:
        return minigrid_views.task_of(self.world)

    def state(self, observation: Any) -> object:
        return super().state(observation), tuple(self.world.agent_pos)


class MiniGrid(_AnyMiniGrid):
    instructions = (
        f"{minigrid_views.RULES} Stay out of lava. In a mission to go to a thing, you may have to "
        "say when you are done."
    )
    has_goal = True

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        usual = (*minigrid_views.ACTIONS, "done")
        if (count := int(self.world.action_space.n)) <= len(usual):
            self.names = usual[:count]
        home = type(self.world).__module__
        self.deterministic = home.startswith("minigrid.") and "dynamicobstacles" not in home

    def is_won(self, last: LastStep) -> bool | None:
        """A level of the user's own may have other rewards, so its own word comes first."""
        said = super().is_won(last)
        return last.terminated and last.reward > 0 if said is None else said


_GAMES: dict[str, type[Rules]] = {
    f"{game.__name__}Env": game
    for game in (Taxi, CliffWalking, FrozenLake, Blackjack, CartPole, MountainCar, Acrobot)
}
