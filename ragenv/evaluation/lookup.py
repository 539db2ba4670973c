"""A table of the oracle's play on training tasks. What it wins, a model can win by memory alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ragenv.evaluation.blind import Plan
from ragenv.rollout.pool import Env


class LookupTable:
    def __init__(self, env: Env, seeds: Sequence[int], max_actions: int) -> None:
        """Let the oracle play the tasks, and note its plan at each observation."""
        self.tasks = len(seeds)
        self.plans = defaultdict[str, list[Plan]](list)
        solve = getattr(env.unwrapped, "solve", lambda: None)
        for seed in seeds:
            observation, _ = env.reset(seed=seed)
            for _ in range(max_actions):
                if not (plan := solve()):
                    break
                self.plans[observation].append(tuple(plan))
                observation, _, terminated, truncated, _ = env.step(plan[0])
                if terminated or truncated:
                    break

    def actions(self, observation: str, count: int) -> Plan:
        """The oracle's most common next `count` actions; none if it never met the observation."""
        starts = Counter(plan[:count] for plan in self.plans.get(observation, ()))
        return max(starts, key=starts.__getitem__, default=())
