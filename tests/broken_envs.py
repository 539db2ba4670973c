"""The example environment, with one fault each."""

import random
import threading

import gymnasium

from examples.guess_number import GuessNumber


class Broken(GuessNumber):
    def __init__(self, fault, split="train"):
        super().__init__("train" if fault == "splits" else split, width=4)
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        extra = {"global": random.random(), "hash": hash("x")}.get(self.fault, "")
        return len(observation) if self.fault == "number" else f"{observation}{extra}", info

    def step(self, action):
        if self.fault == "raises":
            int(action)
        if self.fault == "hangs" and action == "quit":
            threading.Event().wait(20)
        if self.fault == "easy":
            action = str(self.secret)
        observation, reward, *rest = super().step(action)
        return observation, float("nan") if self.fault == "nan" else reward, *rest

    def solve(self):
        return super().solve()[: -1 if self.fault == "oracle" else None]


gymnasium.register("Broken-v0", entry_point=Broken)
