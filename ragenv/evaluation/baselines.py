"""Policies that need no model: random play, the best fixed sequence, a lookup table, and the oracle."""

import asyncio
import functools
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from statistics import fmean

from ragenv.chat.calls import is_call
from ragenv.config import EnvSettings
from ragenv.config.play import PlaySettings
from ragenv.evaluation import scores
from ragenv.evaluation.blind import Plan, beam_search, outcome
from ragenv.evaluation.lookup import LookupTable
from ragenv.evaluation.seen import first_observation
from ragenv.rollout import Episode
from ragenv.rollout.instance import Instance
from ragenv.rollout.loop import play_all
from ragenv.rollout.pool import EnvPool
from ragenv.rollout.scripts import TextPlayer, oracle, portion

POLICIES = ("random", "blind", "lookup", "oracle")

_FIRST_SEED = 1 << 20
_TASKS = 512
_LOOKUP_TASKS = 2000
_SLOW_TASKS = 12
_COMMON_PLANS = 12
_EPISODES_AT_ONCE = 256


def has_valid_action(episodes: Sequence[Episode]) -> bool:
    """Without one, the baseline that played them does not apply to their environment."""
    return any(turn.outcome.valid for episode in episodes for turn in episode.turns)


class _TrainingPlans:
    """What the baselines learn from one tag's training tasks."""

    def __init__(self, tag: str, settings: EnvSettings, lookup_tasks: int | None) -> None:
        self._tag, self._settings, self._lookup_tasks = tag, settings, lookup_tasks

    @functools.cached_property
    def solutions(self) -> list[Plan]:
        """The oracle's plans, without their tool calls."""
        plans = []
        with closing(EnvPool(self._tag, self._settings, "train")) as pool:
            env = pool.acquire()
            for seed in self._seeds(pool):
                env.reset(seed=seed)
                plan = getattr(env.unwrapped, "solve", lambda: None)() or ()
                plans.append(tuple(action for action in plan if not is_call(action)))
            pool.release(env)
        return list(filter(None, plans))

    @functools.cached_property
    def best(self) -> Plan:
        """The best of the oracle's commonest plans and, if actions are listed, of a beam search."""
        with closing(EnvPool(self._tag, self._settings, "train")) as pool:
            env = pool.acquire()
            seeds = self._seeds(pool)
            budget = self._settings.max_actions
            commonest = Counter(self.solutions).most_common(_COMMON_PLANS)
            plans = [plan[:budget] for plan, _ in commonest]
            env.reset(seed=seeds[0])
            actions = getattr(env.unwrapped, "actions", None)
            if actions and not pool.is_slow:
                plans.append(beam_search(env, _FIRST_SEED, tuple(actions), budget))
            wins = {plan: sum(bool(outcome(env, seed, plan)) for seed in seeds) for plan in plans}
            pool.release(env)
        return max(wins, key=wins.__getitem__, default=())

    @functools.cached_property
    def table(self) -> LookupTable:
        with closing(EnvPool(self._tag, self._settings, "train")) as pool:
            count = self._lookup_tasks or (_SLOW_TASKS if pool.is_slow else _LOOKUP_TASKS)
            seeds = self._seeds(pool, min(count, pool.task_count or count))
            env = pool.acquire()
            table = LookupTable(env, seeds, self._settings.max_actions)
            pool.release(env)
        return table

    def _seeds(self, pool: EnvPool, count: int | None = None) -> range:
        count = count or (_SLOW_TASKS if pool.is_slow else _TASKS)
        seeds = range(_FIRST_SEED, _FIRST_SEED + count)
        pool.prepare(seeds)
        return seeds


class Baselines:
    def __init__(self, settings: PlaySettings, lookup_tasks: int | None = None) -> None:
        self._context = settings.context
        judge_decides = settings.judge is not None and settings.judge.success_at is not None
        self._apply = not (settings.has_own_agent or judge_decides)
        self._training = {
            tag: _TrainingPlans(tag, env, lookup_tasks) for tag, env in settings.envs.items()
        }

    def agent(self, policy: str) -> TextPlayer:
        for training in self._training.values():  # Made now, and not in the middle of an episode.
            if policy == "blind":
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

        None is played if it would run the user's own agent, or need a judge's verdicts.
        """
        played = {}
        for policy in POLICIES if self._apply else ():
            agent = self.agent(policy)
            if policy == "lookup" and not any(each.table.plans for each in self._training.values()):
                continue  # With no oracle, it is random play again.
            instances = make_instances()
            episodes = []
            for start in range(0, len(instances), _EPISODES_AT_ONCE):
                batch = instances[start : start + _EPISODES_AT_ONCE]
                episodes += asyncio.run(play_all(batch, agent))
            if has_valid_action(episodes):
                played[policy] = episodes
        return played

    def figures(self, played: Mapping[str, Sequence[Episode]]) -> dict[str, scores.Figures]:
        """Each policy's success. Lookup also says what its table is made of, and what it knows."""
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
        known = portion(instance, table.actions(instance.game.observation, count))
        return known or await self._random(instance, seed)

    async def _random(self, instance: Instance, seed: int) -> Sequence[str]:
        """Draw from the listed actions, or else from those in the oracle's training plans."""
        options = instance.game.actions or [
            action for plan in self._training[instance.slot.tag].solutions for action in plan
        ]
        count = instance.game.actions_per_turn
        return portion(instance, random.Random(seed).choices(options, k=count) if options else ())

    async def _blind(self, instance: Instance, seed: int) -> Sequence[str]:
        done = sum(len(turn.outcome.proposed) for turn in instance.turns)
        return portion(instance, self._training[instance.slot.tag].best[done:])
