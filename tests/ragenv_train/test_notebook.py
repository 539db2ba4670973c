"""Training inside a running event loop, as in a notebook."""

import sqlite3
import threading

import pytest

import ragenv
from ragenv_train.run_folder.checkpoints import Checkpoints
from tests.ragenv.runtime.test_threads import in_a_notebook, press_ctrl_c
from tests.runs import call_train, weights

LISTED = {"context.restrict_actions": True, "context.dialect": "bare", "filter.ratio": 1}


def env_that_calls(function, at_step):
    """`function` is called from within the environment's step with that number."""
    steps = []

    class Env(ragenv.TextEnv):
        actions = ("a", "b")

        def reset(self, *, seed=None, options=None):
            return "Go.", {}

        def prepare(self, seeds):
            assert threading.current_thread() is threading.main_thread()

        def step(self, action):
            steps.append(action)
            if len(steps) == at_step:
                function()
            return "End.", float(action == "a"), True, False, {"success": action == "a"}

    return Env


def test_an_interrupt_saves_the_last_step_even_if_an_environment_hangs(tmp_path):
    def hang():
        press_ctrl_c()
        release.wait(60)

    def train(name, function, at_step=20):
        return call_train(
            tmp_path / name, LISTED, env=env_that_calls(function, at_step), steps=2
        ).out

    release = threading.Event()
    with pytest.raises(KeyboardInterrupt):
        in_a_notebook(lambda: train("run", hang))
    release.set()
    assert Checkpoints(tmp_path / "run").latest().state.step == 1
    database = sqlite3.connect(":memory:")  # Only the thread that opened it may use it.
    answers = []
    resumed = in_a_notebook(
        lambda: train("run", lambda: answers.extend(database.execute("SELECT 1")), 1)
    )
    assert answers == [(1,)]
    assert weights(resumed) == weights(train("script", lambda: None))
