"""Policies that need no model: random play, the best fixed sequence, and the oracle."""

import asyncio
import functools
import random
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing

from ragenv.config import EnvSettings
from ragenv.config.presets import PlaySettings
from ragenv.evaluation.blind import Plan, beam_search, outcome
from ragenv.rollout import Episode, Turn
from ragenv.rollout.agents import TextAgent, oracle, portion
from ragenv.rollout.instance import Instance
from ragenv.rollout.loop import play_all
from ragenv.rollout.pool import EnvPool
from ragenv.tools.calls import is_call

POLICIES = ("random", "blind", "oracle")

_FIRST_SEED = 1 << 20
_TASKS = 512
_SLOW_TASKS = 12
_COMMON_PLANS = 12
_EPISODES_AT_ONCE = 256


class _TrainingPlans:
    """What a policy that never sees an observation can learn from one tag's training tasks."""

    def __init__(self, tag: str, settings: EnvSettings) -> None:
        self._tag, self._settings = tag, settings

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
            if actions and not pool.threaded:
                plans.append(beam_search(env, _FIRST_SEED, tuple(actions), budget))
            wins = {plan: sum(bool(outcome(env, seed, plan)) for seed in seeds) for plan in plans}
            pool.release(env)
        return max(wins, key=wins.__getitem__, default=())

    def _seeds(self, pool: EnvPool) -> range:
        seeds = range(_FIRST_SEED, _FIRST_SEED + (_SLOW_TASKS if pool.threaded else _TASKS))
        pool.prepare(seeds)
        return seeds


class Baselines:
    def __init__(self, settings: PlaySettings) -> None:
        self._context = settings.context
        self._training = {tag: _TrainingPlans(tag, env) for tag, env in settings.envs.items()}

    def agent(self, policy: str) -> TextAgent:
        if policy == "blind":
            for training in self._training.values():
                training.best  # noqa: B018 - Searched now, and not in the middle of an episode.
        scripts = {"random": self._random, "blind": self._blind, "oracle": oracle}
        return TextAgent(scripts[policy], self._context)

    def play(self, make_instances: Callable[[], list[Instance]]) -> dict[str, list[Episode]]:
        """Each policy's episodes. A policy that makes no valid action is left out."""
        played = {}
        for policy in POLICIES:
            agent = self.agent(policy)
            instances = make_instances()
            episodes = []
            for start in range(0, len(instances), _EPISODES_AT_ONCE):
                batch = instances[start : start + _EPISODES_AT_ONCE]
                episodes += asyncio.run(play_all(batch, agent))
            if any(turn.outcome.valid for episode in episodes for turn in episode.turns):
                played[policy] = episodes
        return played

    async def _random(self, instance: Instance, turns: Sequence[Turn], seed: int) -> Sequence[str]:
        """Draw from the listed actions, or else from those in the oracle's training plans."""
        situation = instance.situations[-1]
        options = situation.actions or [
            action for plan in self._training[instance.slot.tag].solutions for action in plan
        ]
        count = situation.briefing.actions_per_turn
        return portion(instance, random.Random(seed).choices(options, k=count) if options else ())

    async def _blind(self, instance: Instance, turns: Sequence[Turn], seed: int) -> Sequence[str]:
        done = sum(len(turn.outcome.proposed) for turn in turns)
        return portion(instance, self._training[instance.slot.tag].best[done:])
