"""Moves that every way of playing must reward alike. Each environment's oracle plays them too."""

import gymnasium

from ragenv import TextEnv
from ragenv.chat.calls import write_call
from ragenv.config.play import PlaySettings
from ragenv.envs.calculator import CalculatorEnv
from ragenv.tasks.problems import Problem
from ragenv.tasks.task_sets import Listed


class _FollowsMoves:
    deterministic = False  # The moves may lose.

    def __init__(self, split="train", moves=(), **options):
        super().__init__(**options)
        self.moves = list(moves)

    def reset(self, **keywords):
        self.replies = 0
        return super().reset(**keywords)

    def note_reply(self, text):
        self.replies += 1
        super().note_reply(text)

    def solve(self):
        return self.moves[self.replies :]


class _Fork(TextEnv):
    """Going left wins, and going right costs 1. Any other spelling raises."""

    actions = ("right", "left")

    def reset(self, *, seed=None, options=None):
        return "A fork.", {}

    def step(self, action):
        won = action == "left"
        return "A fork.", {"left": 1.0, "right": -1.0}[action], won, False, {"success": won}


class Fork(_FollowsMoves, _Fork):
    pass


class Sums(_FollowsMoves, CalculatorEnv):
    def __init__(self, split="train", moves=()):
        super().__init__(moves=moves, penalties={"no_tool_use": -2})
        self.tasks = Listed([Problem("0", "What is 6 * 7?", "42")])


gymnasium.register("tests/Fork-v0", entry_point=Fork, disable_env_checker=True)

CALL = write_call("calculator", {"expression": "6 * 7"})
CASES = {  # The environment, the moves, their return, and whether they win.
    "a win": ("Fork", ["right", "left"], 0, True),
    "another letter case": ("Fork", [" LEFT "], 1, True),
    "an unknown action": ("Fork", ["jump", "left"], 0.75, True),
    "out of actions": ("Fork", ["right"] * 3, -3.5, False),
    "out of turns": ("Fork", ["jump"] * 4, -1.5, False),
    "a call and an answer": ("Sums", [CALL, r"\boxed{42}"], 1, True),
    "an answer alone": ("Sums", [r"\boxed{42}"], -1, True),
    "a call of no tool": ("Sums", [write_call("abacus", {}), CALL, r"\boxed{41}"], -0.25, False),
}


def settings_for(env, moves):
    own = {"id": f"{__name__}:{env}", "options": {"moves": moves}, "max_actions": 3}
    turn = {"max_turns": 4, "max_actions": 1, "format_penalty": -0.25, "unfinished_penalty": -0.5}
    return PlaySettings.parse({"envs": {"env": own}, "turn": turn})
