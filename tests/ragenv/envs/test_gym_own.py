"""`ragenv/Gym-v0` and environments of a user's own, with the slips that people make in them."""

import itertools
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from ragenv import TextSpace, UsageError
from ragenv.config import EnvSettings
from ragenv.images import Image
from ragenv.rollout.pool import EnvPool
from ragenv.user.code import UserCode
from tests.ragenv.envs.test_gym import Fixed, Line, game_of, make, play


@pytest.fixture(autouse=True)
def code():
    """Each warning is given once for a call, so each test is a call of its own."""
    with UserCode().active() as code:
        yield code


def pool_of(code, env, **options):
    return EnvPool("own", EnvSettings(id=code.as_data(env, "env"), options=options), "train")


@pytest.mark.parametrize("actions", [None, TextSpace(), spaces.Discrete(1), spaces.Box(0, 1)])
def test_a_text_environment_is_made_once_and_left_as_it_is(actions, code, capsys, caplog):
    class Words(gym.Env):
        def __init__(self):
            print("made")
            if actions is not None:
                self.action_space = self.observation_space = actions

        def reset(self, *, seed=None, options=None):
            return "Hello.", {}

        def close(self):
            print("closed")

    assert type(pool_of(code, Words).acquire()) is Words
    assert (capsys.readouterr().out, caplog.text) == ("made\n", "")


def test_one_that_gives_text_but_may_take_numbers_is_told_the_way(code, caplog):
    class Words(Fixed):
        def __init__(self):
            super().__init__(seen=spaces.Text(5))

    assert type(pool_of(code, Words).acquire()) is Words
    assert "If it takes numbers, play ragenv/Gym-v0 with options.env=" in caplog.text
    env = make(Words)
    assert env.reset(seed=0)[0] == env._inner.env.seen and env.step("1")[4]["valid"]


class Unseeded(Line):
    starts = itertools.count(1)

    def reset(self, *, seed=None, options=None):
        self.place = next(self.starts)
        return self.place, {}


@pytest.mark.parametrize(
    ("env", "options"), [(Unseeded, {"length": 10**6}), ("FrozenLake-v1", {"map_name": None})]
)
def test_no_task_is_called_held_out_if_seeds_do_not_repeat(env, options, caplog):
    assert make(Line, length=999).has_splits and not caplog.text
    assert not make(env, observation="description", **options).has_splits
    assert "does not give the same task for the same seed" in caplog.text


def test_a_task_id_of_none_is_no_id():
    class Unnamed(Line):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {"task_id": None}

    assert make(Unnamed, length=999).has_splits


def test_a_failure_names_the_line_and_the_mask_that_avoids_it():
    class Strict(Fixed):
        def reset(self, *, seed=None, options=None):
            return 0, {"action_mask": np.array([1, 0])}

        def step(self, action):
            return {0: 0}[action], 0.0, False, False, self.reset()[1]

    with pytest.raises(UsageError, match=r"(?s)KeyError: 1.*\{0: 0\}\[action\].*Set mask=true"):
        make(Strict)
    env = make(Strict, mask=True)
    env.reset(seed=0)
    assert [env.step(action)[4]["valid"] for action in "01"] == [True, False]


def test_keywords_that_are_handed_on_need_not_take_a_render_mode():
    class Child(Line):
        def __init__(self, **options):
            (lambda length: Line.__init__(self, length))(**options)

    assert make(Child, length=3).reset(seed=0)[0].startswith("...")


def test_no_window_is_opened():
    env = make(lambda: Line(render_mode="human"), observation="description")
    assert env._inner.env.render_mode is None


def test_its_own_cost_metrics_and_slowness_are_kept():
    class Declaring(Line):
        move_cost, is_slow = 0.25, True

        def step(self, action):
            return *super().step(action)[:4], {"metrics": {"far": np.float32(2), "path": [1]}}

    env = make(Declaring)
    env.reset(seed=0)
    assert (env.move_cost, env.is_slow, env.step("wait")[4]["metrics"]) == (0.25, True, {"far": 2})


def test_many_actions_are_not_searched_unasked():
    def with_actions(count):
        return make(lambda: Fixed(actions=spaces.Discrete(count)))

    assert with_actions(81).is_slow and not with_actions(4).is_slow


def test_an_option_that_never_reaches_its_parameter_is_named(caplog):
    make(lambda success=0.9: Line(), success=0.5)
    assert "ragenv reads the option success itself" in caplog.text


def test_a_class_can_be_given_a_time_limit_to_survive():
    options = {"env": f"{Line.__module__}:Line", "success": "survived", "max_episode_steps": 150}
    with closing(game_of("ragenv/Gym-v0", **options)) as game:
        game.reset(0)
        while not game.ending:
            game.act("wait")
        assert (game.success, game.actions_left) == (True, 0)


def test_a_longer_time_limit_replaces_the_registered_one():
    with closing(game_of("MountainCar-v0", max_episode_steps=300)) as game:
        game.reset(0)
        assert game.moves_left == 300 and play(game.env, lambda _: "coast")[0] == -300


@pytest.mark.parametrize(
    ("env", "options", "max_actions", "warns"),
    [
        ("CartPole-v1", {}, 100, True),
        ("CartPole-v1", {"max_episode_steps": 100}, 100, False),
        ("Taxi-v4", {}, 10, True),
        ("Taxi-v4", {}, 25, False),
        ("Taxi-v4", {"success": "survived"}, 25, True),
    ],
)
def test_a_budget_below_the_time_limit_is_named(env, options, max_actions, warns, caplog):
    EnvPool("own", EnvSettings(id=env, options=options, max_actions=max_actions), "train")
    assert (f"envs.own.max_actions ends an episode after {max_actions}" in caplog.text) == warns


def test_a_plain_wrapper_may_hide_the_state_too():
    class Blindfold(gym.Wrapper):
        def reset(self, **arguments):
            return 0, self.env.reset(**arguments)[1]

    assert make(Blindfold(Line())).reset(seed=0)[0] == "Observation: 0"


def test_minigrid_with_other_rewards_still_shows_only_the_agents_view():
    plain = make("MiniGrid-Empty-8x8-v0", observation="image")
    paid = gym.wrappers.TransformReward(
        gym.make("MiniGrid-Empty-8x8-v0"), lambda reward: reward + 1
    )
    first, second = plain.reset(seed=0)[0], make(paid, observation="image").reset(seed=0)[0]
    assert (first["text"], Image.of(first["image"])) == (second["text"], Image.of(second["image"]))


def test_a_refusal_does_not_propose_millions_of_actions():
    with pytest.raises(UsageError, match="List the actions to choose from"):
        make(lambda: Fixed(actions=spaces.Box(-1, 1, (17,))))
