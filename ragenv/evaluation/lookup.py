"""A table of the oracle's play on training tasks. What it wins, a model can win by memory alone."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from ragenv.errors import UsageError
from ragenv.evaluation.blind import Plan
from ragenv.rollout.actions import step_as_listed
from ragenv.rollout.pool import Env

logger = logging.getLogger(__name__)


class LookupTable:
    def __init__(self, env: Env, seeds: Sequence[int], max_actions: int) -> None:
        """Let the oracle play the tasks, and note its plan at each observation."""
        self.tasks = len(seeds)
        self.plans = defaultdict[str, list[Plan]](list)
        failures = []
        for seed in seeds:
            try:
                self._note(env, seed, max_actions)
            except UsageError:
                raise
            except Exception as error:  # As in an episode, a failure costs only its own task.
                failures.append(error)
        if failures:
            logger.warning("%d of the lookup table's tasks failed: %r", len(failures), failures[0])

    def _note(self, env: Env, seed: int, max_actions: int) -> None:
        solve = getattr(env.unwrapped, "solve", lambda: None)
        observation, _ = env.reset(seed=seed)
        for _ in range(max_actions):
            if not (plan := solve()):
                return
            self.plans[observation].append(tuple(plan))
            observation, _, terminated, truncated, _ = step_as_listed(env, plan[0])
            if terminated or truncated:
                return

    def actions(self, observation: str, count: int) -> Plan:
        """The oracle's most common next `count` actions; none if it never met the observation."""
        starts = Counter(plan[:count] for plan in self.plans.get(observation, ()))
        return max(starts, key=starts.__getitem__, default=())
