"""`ragenv/Gym-v0`, on Gymnasium's and MiniGrid's real games and on environments of a user's own."""

import enum
import io
import itertools
import json
import random
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import ragenv
from ragenv import UsageError
from ragenv.authoring.checks import check
from ragenv.cli import main
from ragenv.config import EnvSettings
from ragenv.config.resolve import play_settings
from ragenv.envs.gym.views import describe, without_colours
from ragenv.evaluation.blind import beam_search, plan_wins
from ragenv.evaluation.evaluate import PlayerSettings
from ragenv.evaluation.formats import settings_for
from ragenv.images import Image
from ragenv.rollout.game import Game
from ragenv.rollout.pool import EnvPool
from ragenv.user.code import UserCode


def make(env, **options):
    return gym.make("ragenv/Gym-v0", env=env, **options).unwrapped


def game_of(env, /, **options):
    settings = play_settings(env, {"options": options})
    tag = settings.only_tag()
    return Game.stepwise(EnvPool(tag, settings.envs[tag], "train"), settings.turn)


def play(env, choose, seed=0):
    """The return of a whole episode, and whether it was won."""
    observation, total = env.reset(seed=seed)[0], 0.0
    while not env.is_over:
        observation, reward, _, _, info = env.step(choose(observation))
        total += reward
    return total, info["success"]


class Line(gym.Env):
    """Walk to either end. It pays for both, and its actions are -1, 0 and 1."""

    class Actions(enum.IntEnum):
        back = -1
        wait = 0
        ahead = 1

    metadata = {"render_modes": ["ansi"]}  # noqa: RUF012

    def __init__(self, length=5, render_mode=None):
        self.length, self.render_mode = length, render_mode
        self.action_space = spaces.Discrete(3, start=-1)
        self.observation_space = spaces.Discrete(length)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(1, self.length - 1))
        return self.place, {}

    def step(self, action):
        assert action in self.action_space
        self.place += action
        ends = self.place in (0, self.length - 1)
        return self.place, 1.0 if ends else -0.5, ends, False, {}

    def render(self):
        return "." * self.place + "\x1b[41m.\x1b[0m" + "." * (self.length - self.place - 1) + "\n"


class Fixed(gym.Env):
    """It has the spaces that it is given, and shows one sample for ever."""

    def __init__(self, seen=None, actions=None):
        self.observation_space = seen or spaces.Discrete(2)
        self.action_space = actions or spaces.Discrete(2)
        self.observation_space.seed(0)
        self.seen = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.seen, {}

    def step(self, action):
        assert action in self.action_space
        self.action = action
        return self.seen, 0.0, False, False, {}


@pytest.mark.parametrize(
    "env",
    [
        "CliffWalking-v1",  # test_conformance.py has Taxi.
        "MiniGrid-Fetch-5x5-N2-v0",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("Blackjack-v1", "FrozenLake-v1", "CartPole-v1", "BabyAI-Synth-v0")
        ),
    ],
)
def test_a_plain_id_is_fit_to_train_on(env):
    settings = play_settings(env)
    [(tag, own)] = settings.envs.items()
    findings = check(tag, own, episodes=2, turn=settings.turn)
    assert [each for each in findings if each.status not in ("ok", "skipped")] == []


def test_taxis_text_tells_every_state_from_every_other():
    env = make("Taxi-v4")
    assert len({env._inner.show(state) for state in range(500)}) == 500
    state = env._inner.env.unwrapped.encode(0, 4, 2, 3)
    lines = env._inner.show(state).splitlines()
    assert lines[1] == "|R: | : :T|"
    assert lines[-3:] == ["Taxi: row 0, column 4, at G", "Passenger: at Y", "Destination: B"]


def test_the_users_names_stand_for_the_actions_in_order():
    env = make("CliffWalking-v1", actions=["N", "E", "S", "W"])
    start, _ = env.reset(seed=0)
    assert env.actions == ("N", "E", "S", "W") and start.endswith("x C C C C C C C C C C T")
    assert env.step(" e")[:2] == (start, -100)
    assert env.step("up")[1:] == (
        -1,
        False,
        False,
        {"success": False, "valid": False, "effective": False},
    )
    assert [env.step(action)[4]["effective"] for action in "SN"] == [False, True]
    assert env.solve() == ["E"] * 11 + ["S"]


def test_frozen_lake_is_won_on_the_goal_whatever_the_rewards():
    env = make("FrozenLake-v1", is_slippery=False, reward_schedule=(0, 5, 0))
    assert play(env, lambda _: "down") == (5, False)
    assert play(env, lambda _: env.solve()[0]) == (0, True)
    assert env.deterministic and not make("FrozenLake-v1").deterministic
    closed = make("FrozenLake-v1", is_slippery=False, desc=["SH", "HG"])
    closed.reset(seed=0)
    assert closed.solve() is None


def test_the_oracle_mostly_crosses_slippery_ice():
    env = make("FrozenLake-v1")
    assert sum(play(env, lambda _: env.solve()[0], seed)[1] for seed in range(60)) > 35


def test_a_draw_at_blackjack_is_no_win():
    env = make("Blackjack-v1")
    results = {play(env, lambda _: env.solve()[0], seed) for seed in range(60)}
    assert results == {(1, True), (0, False), (-1, False)}


def test_cart_pole_is_won_only_by_lasting():
    def balance(observation):
        *_, angle, turning = map(float, re.findall(r": (\S+)", observation))
        return "right" if angle + turning > 0 else "left"

    env = make("CartPole-v1")
    total, won = play(env, lambda _: "left")
    assert total > 0 and not won
    assert play(env, balance) == (500, True)


def test_a_time_limit_is_no_win_where_moves_cost():
    assert play(make("MountainCar-v0"), lambda _: "coast") == (-200, False)


def test_minigrid_is_lost_in_lava_and_won_on_the_goal():
    env = make("MiniGrid-DistShift1-v0")
    assert play(env, lambda _: "forward") == (0, False)
    moves = iter(["forward", "forward", "right", "forward", "forward"])
    assert play(make("MiniGrid-Empty-5x5-v0"), lambda _: next(moves))[1]
    assert make("MiniGrid-Dynamic-Obstacles-5x5-v0").actions == ("left", "right", "forward")


def test_an_unknown_ending_is_lost_and_the_user_is_told(caplog):
    with UserCode().active():
        total, won = play(make(Line, length=3), lambda _: "ahead")
    assert (total, won) == (1, False) and "Set the option success" in caplog.text


def test_a_known_game_with_other_rewards_is_not_judged_by_them():
    paid = gym.wrappers.TransformReward(gym.make("Blackjack-v1"), lambda reward: reward + 5)
    assert play(make(paid), lambda _: "1")[1] is False


@pytest.mark.parametrize(
    ("success", "wins"),
    [
        ("terminated", [True, True]),
        ("survived", [False, False]),
        ("rewarded", [True, True]),
        (1, [True, False]),
        (lambda observation, reward, total: observation == 3, [False, True]),
    ],
)
def test_the_user_says_what_is_a_win(success, wins):
    env = make(Line, length=4, success=success, observation="description")
    seed = next(seed for seed in range(20) if env.reset(seed=seed)[0] == "Observation: 1")
    assert [play(env, lambda _, a=action: a, seed)[1] for action in ("back", "ahead")] == wins


@pytest.mark.parametrize("env", ["Taxi-v4", "CliffWalking-v1", "Blackjack-v1"])
def test_doing_nothing_earns_less_than_the_least_harmful_move(env):
    def total(action):
        game.reset(0)
        return sum(
            game.act(action) for _ in itertools.takewhile(lambda _: not game.ending, range(999))
        )

    with closing(game_of(env, max_episode_steps=1000)) as game:
        game.reset(0)
        assert total("") < total(game.actions[0]) and game.env.move_cost == (env != "Blackjack-v1")


def test_no_start_is_in_two_splits():
    def starts(split):
        env = make("Taxi-v4", split=split)
        return {env.reset(seed=seed)[0] for seed in range(40)}

    train, val, test = map(starts, ("train", "val", "test"))
    assert len(train | val | test) == len(train) + len(val) + len(test) > 50


def test_a_game_with_one_start_holds_none_out_but_has_other_luck():
    def walks(split):
        env = make("CliffWalkingSlippery-v1", split=split)
        assert not env.has_splits
        return [(env.reset(seed=3)[0], *(env.step("up")[0] for _ in range(20))) for _ in range(2)]

    train, val, test = map(walks, ("train", "val", "test"))
    assert train[0] == train[1] and len({train[0], val[0], test[0]}) == 3


def test_deals_that_look_alike_are_different_tasks():
    env = make("Blackjack-v1", split="test")
    resets = [env.reset(seed=seed) for seed in range(60)]
    assert len({info["task_id"] for _, info in resets}) == 60 > len({text for text, _ in resets})


def test_the_mask_lists_only_the_open_actions():
    env = make("Taxi-v4", mask=True)
    env.reset(seed=0)
    for action in env.solve():
        assert action in env.actions and len(env.actions) < 6
        *_, info = env.step(action)
    assert info["success"]


@pytest.mark.parametrize(
    ("env", "least"), [("CliffWalking-v1", 150), ("FrozenLake-v1", 4), ("Taxi-v4", 15)]
)
def test_the_search_by_table_finds_a_plan_that_wins_the_real_game(env, least):
    with closing(game_of(env)) as game:
        game.reset(0)
        plan = beam_search(game, 0, game.actions, min(game.moves_left, 50))
        assert sum(bool(plan_wins(game, seed, plan)) for seed in range(5000, 5150)) >= least


def test_an_own_environment_keeps_its_names_its_colours_and_its_cost():
    env = EnvPool("own", EnvSettings(id=f"{__name__}:Line", options={"length": 3}), "val").acquire()
    assert env.reset(seed=0)[0] == '...\nRed background: "." at line 1, column 2'
    assert (env.actions, env.move_cost) == (("back", "wait", "ahead"), 0.5)
    assert env.step("back")[0].endswith("column 1")
    assert make(Fixed, actions=None, seen=spaces.Discrete(3)).actions == ("0", "1")


def test_a_rendering_is_not_shown_past_a_wrapper_that_hides_the_state():
    def hidden(inner):
        return gym.wrappers.TransformObservation(inner, lambda _: 0, None)

    assert make(hidden(Line())).reset(seed=0)[0] == "Observation: 0"
    assert make(hidden(gym.make("Taxi-v4"))).reset(seed=0)[0] == "Observation: 0"
    with pytest.raises(UsageError, match="no wrapper that may change the observation"):
        make(hidden(gym.make("Taxi-v4")), observation="image")


def test_an_environment_that_gives_text_is_played_as_it_is():
    class Words(Fixed):
        def __init__(self, **options):
            super().__init__()
            self.seen, self.options = "Hello.", options

    with UserCode().active() as code:
        settings = EnvSettings(id=code.as_data(Words, "env"), options={"observation": "short"})
        env = EnvPool("own", settings, "train").acquire()
    assert type(env) is Words and env.options == {"observation": "short"}


def test_an_environment_leaves_the_global_generators_and_prints_nothing(capsys):
    class Loud(Fixed):
        def step(self, action):
            print("step")
            return random.randrange(10**9), 0.0, False, False, {}

    before = random.getstate()
    env = make(Loud)
    seen = [(env.reset(seed=seed), env.step("0")[0])[1] for seed in (1, 2, 1)]
    assert seen[0] == seen[2] != seen[1]
    assert random.getstate() == before and capsys.readouterr().out == ""


def test_values_are_described_plainly():
    observation = {
        "hand": (14, np.int64(3), True),
        "board": np.array([[0, 1], [1, 0]], np.int8),
        "body": {"speed": np.array([0.123456, 12345.6], np.float32), "name": "Bo"},
        "parts": (2, np.array([1, 0])),
    }
    assert describe(observation).splitlines() == [
        "hand: 14, 3, 1", "board:", "0 1", "1 0", "body.speed: 0.1235, 12346", "body.name: Bo",
        "parts[0]: 2", "parts[1]: 1, 0",
    ]  # fmt: skip


def test_colours_become_words():
    rendering = "\x1b[2J\na\x1b[1;34mR\x1b[22mb\x1b[0m\r\n\x1b[48;5;31m \x1b[mc\x1b[34md\n"
    assert without_colours(rendering).splitlines() == [
        "aRb",
        " cd",
        'Blue text, bold: "R" at line 1, column 2',
        'Blue text: "b" at line 1, column 3; "d" at line 2, column 3',
        'Background colour 31: " " at line 2, column 1',
    ]


@pytest.mark.parametrize("shape", [(30, 40, 3), (30, 40), (3, 30, 40), (30, 40, 1)])
def test_an_observation_of_pixels_is_the_picture(shape):
    pixels = spaces.Box(0, 255, shape, np.uint8)
    env = make(Fixed, seen=spaces.Dict(eye=pixels, fuel=spaces.Discrete(1)), observation="image")
    observation, _ = env.reset(seed=0)
    assert observation["text"] == "fuel: 0" and observation["image"].shape == (30, 40, 3)
    assert set(observation["image"].flat) == set(env._inner.env.seen["eye"].flat)
    with pytest.raises(UsageError, match="set observation=image"):
        make(Fixed, seen=pixels)


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_grid_worlds_picture_shows_only_what_the_agent_sees(wrapped):
    from minigrid.core.world_object import Ball

    def after_turning(ball_at):
        env.reset(seed=0)
        world = env._inner.env.unwrapped if wrapped else env._world
        world.agent_pos, world.agent_dir = (3, 3), 3
        world.grid.set(*ball_at, Ball("purple"))
        observation = env.step("right")[0]  # It now faces the higher columns.
        assert observation["text"] == f"Goal: {world.mission}."
        return Image.of(observation["image"])

    env = gym.make("ragenv/BabyAI-v0", level="GoToObj", observation="image").unwrapped
    env = make("MiniGrid-Empty-8x8-v0", observation="image") if wrapped else env
    assert after_turning((1, 3)) == after_turning((2, 3)) != after_turning((4, 3))


def test_drawing_is_silent_needs_no_screen_and_leaves_sigterm_alone():
    program = (
        "import os, signal, time, gymnasium, ragenv\n"
        "def make(): return gymnasium.make('ragenv/Gym-v0', env='Taxi-v4', observation='image')\n"
        "first, second = make(), make()\n"
        "first.close()\n"
        "assert second.reset(seed=0)[0]['image'].std() > 0\n"
        "os.kill(os.getpid(), signal.SIGTERM), time.sleep(5)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (-15, "", "")


@pytest.mark.parametrize(
    ("actions", "count"),
    [
        (spaces.Box(-1, 1, (2,)), 9),
        (spaces.MultiDiscrete([2, 3], start=[-1, 5]), 6),
        (spaces.MultiBinary([1, 3]), 8),
    ],
)
def test_the_wrapper_that_a_refusal_gives_works(actions, count, tmp_path, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Odd-v0", lambda: Fixed(actions=actions))
    monkeypatch.setitem(gym.registry, "Odd-v0", spec)
    with pytest.raises(UsageError, match="needs Discrete") as refusal:
        EnvPool("odd", EnvSettings(id="Odd-v0"), "train")
    (tmp_path / "wrapped.py").write_text(str(refusal.value).partition("\n\n")[2])
    env = EnvPool("odd", EnvSettings(id=f"{tmp_path}/wrapped.py:make"), "train").acquire()
    env.reset(seed=0)
    taken = {(env.step(name), str(env._inner.env.unwrapped.action))[1] for name in env.actions}
    assert len(taken) == count


def test_a_long_observation_can_be_shortened_as_the_refusal_says():
    def shortened():
        inner = Fixed(spaces.Box(0, 1, (2000,)))
        return gym.wrappers.TransformObservation(inner, lambda seen: f"{len(seen)} cells", None)

    with pytest.raises(UsageError, match=r"TransformObservation\(env, shorten, None\)"):
        make(Fixed, seen=spaces.Box(0, 1, (2000,)))
    assert make(shortened).reset(seed=0)[0] == "2000 cells"


@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        ("Blackjack-v1", {"actions": ["stop"]}, "has 2 actions, and not 1"),
        ("Blackjack-v1", {"actions": ["go", "Go"]}, "a name of its own"),
        ("Blackjack-v1", {"actions": ["a||b", "c"]}, "no name for an action"),
        ("Blackjack-v1", {"success": "won"}, "choose terminated, survived, rewarded"),
        ("Blackjack-v1", {"observation": "imag"}, "'text', 'description' or 'image'"),
        ("Blackjack-v1", {"mask": True}, "needs an action_mask"),
        ("Blackjack-v1", {"natral": True, "observation": "text"}, "Did you mean 'natural'"),
        ("Blackjack-v1", {"sucess": 1}, "Did you mean 'success'"),
        ("Blakjack-v1", {}, "Did you mean: `Blackjack`"),
        ("ragenv/Gym-v0", {}, "env is required"),
        ("ragenv/Gym-v0", {"env": "ragenv/Bandit-v0"}, "play it as it is"),
        (f"{__name__}:Fixed", {"observation": "image"}, "has no picture"),
    ],
)
def test_a_mistake_is_named(env, options, cause):
    with pytest.raises(UsageError, match=cause):
        game_of(env, **options)


@pytest.mark.parametrize(
    ("env", "inner", "moves"),
    [
        ("Taxi-v4", None, 25),
        ("CartPole-v1", None, 500),
        ("MiniGrid-Empty-5x5-v0", None, 64),
        ("ragenv/Gym-v0", "CartPole-v1", 500),
        ("ragenv/Gym-v0", "never_imported.py:Maze", 100),
        ("never_imported.py:Taxi-v4", None, 10),
    ],
)
def test_each_game_has_the_moves_that_it_needs(env, inner, moves):
    settings = play_settings(env, {"options": {"env": inner}} if inner else {})
    assert (settings.turn.max_turns, settings.turn.max_actions) == (moves, 1)
    assert settings.envs[settings.only_tag()].max_actions == moves


def test_an_own_class_is_evaluated_from_python():
    settings = {"options.success": "terminated", "options.length": 200}
    result = ragenv.evaluate(
        env=Line, policy="random", episodes=5, baselines=False, settings=settings
    )
    assert len({episode.task_id for episode in result.episodes}) == 5
    assert all(turn.outcome.valid for episode in result.episodes for turn in episode.turns)


@pytest.mark.parametrize(
    ("options", "given", "risky"),
    [
        ({"env": "mine.py:Maze"}, {}, "options.env"),
        ({"env": "Taxi-v4", "success": "mine.py:won"}, {"env": "Taxi-v4"}, "options.success"),
        ({"env": "Taxi-v4", "success": "terminated"}, {}, None),
        ({"env": "MiniGrid-Empty-5x5-v0", "success": 0.5}, {}, None),
        ({"env": "MiniGrid-mine.py:Taxi-v4"}, {}, "options.env"),
        ({"env": "Taxi-v4", "command": "survived"}, {}, "options.command"),
    ],
)
def test_a_strangers_model_runs_no_code(options, given, risky, tmp_path):
    model = shutil.copytree(Path(__file__).parents[2] / "stored/v1/ppo/model", tmp_path / "model")
    stored = json.loads((path := model / "ragenv_prompt.json").read_text())
    stored["envs"]["sokoban"] |= {"id": "ragenv/Gym-v0", "options": options}
    path.write_text(json.dumps(stored))
    arguments = PlayerSettings(model=str(model)), None, {"options": given}
    if risky is None:
        assert settings_for(*arguments).envs["sokoban"].options == options
        return
    with pytest.raises(UsageError, match=f"{risky}, which can run code"):
        settings_for(*arguments)


def test_play_writes_each_picture_to_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("sys.stdin", io.StringIO("up\n"))
    assert main(["play", "CliffWalking-v1", "options.observation=image"]) == 0
    files = re.findall(r"The picture is in (.+)\]", capsys.readouterr().out)
    raw = gym.make("CliffWalking-v1", render_mode="rgb_array")
    drawn = [(raw.reset(), raw.render())[1], (raw.step(0), raw.render())[1]]
    assert [Image.decode(Path(file).read_bytes()) for file in files] == list(map(Image.of, drawn))


def test_the_list_names_gymnasiums_games(capsys, monkeypatch):
    monkeypatch.setattr("ragenv.cli.listing.FAMILIES", {})  # Importing them takes seconds.
    assert main(["list", "--json", "taxi"]) == 0
    assert json.loads(capsys.readouterr().out)["gymnasium"] == ["Taxi-v4"]
