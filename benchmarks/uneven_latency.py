"""The episode loop beside lockstep turns, on an environment whose steps take uneven times.

python benchmarks/uneven_latency.py

Both sides use the same loop, threads, model and delays. Lockstep only adds a barrier before each turn.
"""

import argparse
import asyncio
import time
from statistics import median
from typing import Any

import gymnasium
import torch

from ragenv import TextEnv
from ragenv.config import ContextSettings, EnvSettings, StreamSettings, TurnSettings
from ragenv.rollout import ContextManager, EnvStateManager, Reply, Request, Sampler, play
from ragenv_train.models.policy import Policy
from ragenv_train.models.tiny import tiny_model, tiny_tokenizer
from ragenv_train.samplers.torch_engine import TorchEngine

EPISODES, TURNS = 64, 8


class Uneven(TextEnv):
    """Like a code tool: a call takes 20 ms, but one in twenty runs into a limit of 1 s."""

    actions = ("up", "down")
    blocking = True

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        return f"Task {seed}", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        time.sleep(1.0 if self.np_random.random() < 0.05 else 0.02)
        return "Go on.", 0.0, False, False, {}


class Lockstep:
    """A sampler that waits until every episode has asked for its next reply."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._barrier = sampler, asyncio.Barrier(EPISODES)

    async def sample(self, request: Request) -> Reply:
        await self._barrier.wait()
        return await self._sampler.sample(request)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    gymnasium.register("Uneven-v0", entry_point=lambda **_: Uneven())
    tokenizer: Any = tiny_tokenizer()
    engine = TorchEngine(Policy(tiny_model(0), torch.float32), tokenizer.decode)
    context = ContextManager(
        tokenizer, ContextSettings(dialect="bare", think=False, restrict_actions=True)
    )
    stream, turn = (
        StreamSettings(groups=EPISODES, group_size=1),
        TurnSettings(max_turns=TURNS, max_actions=1),
    )
    seconds: dict[str, list[float]] = {"free": [], "lockstep": []}
    with EnvStateManager({"uneven": EnvSettings(id="Uneven-v0")}, stream, turn) as manager:
        for step in range(5):
            for name, times in seconds.items():
                engine.sleep()
                start = time.perf_counter()
                sampler = engine if name == "free" else Lockstep(engine)
                asyncio.run(play(manager, context, sampler, step=step))
                times.append(time.perf_counter() - start)
    free, lockstep = map(median, seconds.values())
    print(
        f"episode loop {free:.2f} s, lockstep {lockstep:.2f} s: {lockstep / free:.2f} times as fast"
    )


if __name__ == "__main__":
    main()
