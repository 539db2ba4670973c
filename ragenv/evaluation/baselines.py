"""Policies that need no model: random play, the best fixed sequence, a lookup table, and the oracle."""

import functools
import logging
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from statistics import fmean
from typing import Literal, get_args

from ragenv.chat.calls import is_call
from ragenv.config import EnvSettings, TurnSettings
from ragenv.config.play import PlaySettings
from ragenv.console.progress import counting, progress
from ragenv.envs.gym.env import GymEnv
from ragenv.errors import UsageError
from ragenv.evaluation import scores
from ragenv.evaluation.blind import Plan, beam_search, plan_wins
from ragenv.evaluation.seen import first_observation
from ragenv.rollout import Episode
from ragenv.rollout.game import Game
from ragenv.rollout.instance import Instance
from ragenv.rollout.loop import play_all
from ragenv.rollout.pool import EnvPool
from ragenv.rollout.progress import playing
from ragenv.rollout.scripts import TextPlayer, oracle
from ragenv.runtime.threads import run_async

logger = logging.getLogger(__name__)

PolicyName = Literal["random", "blind", "lookup", "oracle"]
POLICIES: tuple[PolicyName, ...] = get_args(PolicyName)

_FIRST_SEED = 1 << 20
_TASKS = 512
_LOOKUP_TASKS = 2000
_SLOW_TASKS = 12
_COMMON_PLANS = 12
_EPISODES_AT_ONCE = 256


def has_valid_action(episodes: Sequence[Episode]) -> bool:
    """Whether any action was valid. A baseline that makes none does not apply to the environment."""
    return any(turn.outcome.valid for episode in episodes for turn in episode.turns)


class LookupTable:
    """The oracle's plan at each observation that it met. What this wins, a model can win by memory."""

    def __init__(self, game: Game, seeds: Sequence[int]) -> None:
        self.tasks = len(seeds)
        self.plans = defaultdict[str, list[Plan]](list)
        failures = []
        for seed in counting("Filling the lookup table", seeds, "tasks"):
            try:
                game.reset(seed)
                while not game.ending and (plan := game.solve()):
                    self.plans[game.observation].append(tuple(plan))
                    game.act(plan[0])
            except UsageError:
                raise
            except Exception as error:  # As in an episode, a failure costs only its own task.
                failures.append(error)
        if failures:
            logger.warning("%d of the lookup table's tasks failed: %r", len(failures), failures[0])

    def actions(self, observation: str, count: int) -> Plan:
        """The oracle's most common next `count` actions; none if it never met the observation."""
        starts = Counter(plan[:count] for plan in self.plans.get(observation, ()))
        return max(starts, key=starts.__getitem__, default=())


class _TrainingPlans:
    """What the baselines learn from one tag's training tasks."""

    def __init__(
        self, tag: str, settings: EnvSettings, turn: TurnSettings, lookup_tasks: int | None
    ) -> None:
        self._new_pool = functools.partial(EnvPool, tag, settings, "train")
        self._turn, self._lookup_tasks = turn, lookup_tasks
        self.is_blind_wanted = False
        """If the user asks for blind play by name, a slow Gymnasium environment is searched too."""

    @functools.cached_property
    def solutions(self) -> list[Plan]:
        """The oracle's plans, without their tool calls."""
        plans = []
        with self._open() as (pool, game):
            for seed in counting("Solving", _seeds(pool), "training tasks"):
                game.reset(seed)
                plans.append(tuple(action for action in game.solve() or () if not is_call(action)))
        return list(filter(None, plans))

    @functools.cached_property
    def best(self) -> Plan:
        """The best of the oracle's commonest plans and, if actions are listed, of a beam search."""
        commonest = Counter(self.solutions).most_common(_COMMON_PLANS)
        with self._open() as (pool, game):
            seeds = _seeds(pool)
            game.reset(seeds[0])
            length = game.moves_left
            plans = [plan[:length] for plan, _ in commonest]
            is_worth_waiting = self.is_blind_wanted and isinstance(game.env, GymEnv)
            if game.actions and (is_worth_waiting or not pool.is_slow):
                plans.append(beam_search(game, _FIRST_SEED, game.actions, length))
            wins = {
                plan: sum(bool(plan_wins(game, seed, plan)) for seed in seeds)
                for plan in counting("Trying", plans, "sequences of actions")
            }
        return max(wins, key=wins.__getitem__, default=())

    @functools.cached_property
    def table(self) -> LookupTable:
        with self._open() as (pool, game):
            count = self._lookup_tasks or (_SLOW_TASKS if pool.is_slow else _LOOKUP_TASKS)
            return LookupTable(game, _seeds(pool, min(count, pool.task_count or count)))

    @contextmanager
    def _open(self) -> Iterator[tuple[EnvPool, Game]]:
        with closing(self._new_pool()) as pool, closing(Game.stepwise(pool, self._turn)) as game:
            yield pool, game


def _seeds(pool: EnvPool, count: int | None = None) -> range:
    count = count or (_SLOW_TASKS if pool.is_slow else _TASKS)
    seeds = range(_FIRST_SEED, _FIRST_SEED + count)
    pool.prepare(seeds)
    return seeds


def _play_in_batches(instances: Sequence[Instance], player: TextPlayer) -> list[Episode]:
    episodes = []
    with playing("Playing", instances):
        for start in range(0, len(instances), _EPISODES_AT_ONCE):
            episodes += run_async(play_all(instances[start : start + _EPISODES_AT_ONCE], player))
    return episodes


class Baselines:
    def __init__(self, settings: PlaySettings, lookup_tasks: int | None = None) -> None:
        self._context = settings.context
        judge_decides = settings.judge is not None and settings.judge.success_at is not None
        asks_an_api = any(isinstance(env.simulated_user, dict) for env in settings.envs.values())
        self._apply = not (settings.has_own_agent or judge_decides or asks_an_api)
        self._training = {
            tag: _TrainingPlans(tag, env, settings.turn, lookup_tasks)
            for tag, env in settings.envs.items()
        }

    def player(self, policy: str, by_name: bool = False) -> TextPlayer:
        for training in self._training.values():  # Made now, and not in the middle of an episode.
            if policy == "blind":
                training.is_blind_wanted = by_name
                _ = training.best
            elif policy == "lookup":
                _ = training.table
        scripts = {
            "random": self._random,
            "blind": self._blind,
            "lookup": self._lookup,
            "oracle": oracle,
        }
        return TextPlayer(scripts[policy], self._context)

    def play(self, make_instances: Callable[[], list[Instance]]) -> dict[str, list[Episode]]:
        """Each policy's episodes. A policy that makes no valid action is left out.

        There are no baselines for the user's own agent, or where a judge decides what a success is.
        Nor are there any with a model as the simulated user, which they would send many requests.
        """
        played: dict[str, list[Episode]] = {}
        for policy in POLICIES if self._apply else ():
            with progress(f"The {policy} baseline"):
                player = self.player(policy)
                if policy == "lookup" and not any(t.table.plans for t in self._training.values()):
                    continue  # With no oracle, it is random play again.
                episodes = _play_in_batches(make_instances(), player)
            if has_valid_action(episodes):
                played[policy] = episodes
        return played

    def figures(self, played: Mapping[str, Sequence[Episode]]) -> dict[str, scores.Figures]:
        """Each policy's success. Lookup adds the size of its table, and the share of tasks found in it."""
        figures = {policy: scores.success(episodes) for policy, episodes in played.items()}
        if "lookup" in played:
            tables = {tag: training.table for tag, training in self._training.items()}
            firsts = [group[0] for group in scores.by_task(played["lookup"]).values()]
            figures["lookup"] |= {
                "training_tasks": sum(table.tasks for table in tables.values()),
                "known": fmean(first_observation(e) in tables[e.tag].plans for e in firsts),
            }
        return figures

    async def _lookup(self, instance: Instance, seed: int) -> Sequence[str]:
        table = self._training[instance.slot.tag].table
        count = instance.game.actions_per_turn
        known = instance.game.portion(table.actions(instance.game.observation, count))
        return known or await self._random(instance, seed)

    async def _random(self, instance: Instance, seed: int) -> Sequence[str]:
        """Draw from the listed actions, or else from those in the oracle's training plans."""
        options = instance.game.actions or [
            action for plan in self._training[instance.slot.tag].solutions for action in plan
        ]
        count = instance.game.actions_per_turn
        return instance.game.portion(
            random.Random(seed).choices(options, k=count) if options else ()
        )

    async def _blind(self, instance: Instance, seed: int) -> Sequence[str]:
        done = sum(len(turn.outcome.proposed) for turn in instance.turns)
        return instance.game.portion(self._training[instance.slot.tag].best[done:])
