"""A new environment. Try it, check it and train on it:

ragenv play examples/guess_number.py:GuessNumber-v0
ragenv check examples/guess_number.py:GuessNumber-v0
ragenv-train --env examples/guess_number.py:GuessNumber-v0 --model tiny --steps 3
"""

import gymnasium

from ragenv import TextEnv
from ragenv.splits import split_of, task_id


class GuessNumber(TextEnv):
    instructions = "Find the secret number. After each guess you see the range that is left."

    def __init__(self, split="train", width=32):
        super().__init__()
        self.split, self.width = split, width

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        while True:  # Draw until the task's content falls in this split.
            self.low = int(self.np_random.integers(100))
            self.high = self.low + self.width - 1
            self.secret = self.low + int(self.np_random.integers(self.width))
            name = task_id(f"{self.low} {self.high} {self.secret}")
            if split_of(name) == self.split:
                return f"It is from {self.low} to {self.high}.", {"task_id": name}

    def step(self, action):
        guess = {str(n): n for n in range(self.low, self.high + 1)}.get(action.strip())
        if guess == self.secret:
            return "Right!", 1.0, True, False, {"success": True}
        if guess is not None and guess < self.secret:
            self.low = guess + 1
        elif guess is not None:
            self.high = guess - 1
        info = {"valid": guess is not None}
        return f"It is from {self.low} to {self.high}.", 0.0, False, False, info

    def solve(self):
        """Halve the range each time. An oracle that named the secret at once would teach nothing."""
        low, high, guesses = self.low, self.high, []
        while (middle := (low + high) // 2) != self.secret:
            low, high = (middle + 1, high) if middle < self.secret else (low, middle - 1)
            guesses.append(str(middle))
        return [*guesses, str(middle)]


gymnasium.register("GuessNumber-v0", entry_point=GuessNumber)
