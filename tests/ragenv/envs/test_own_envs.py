"""The user's own environment, written as docs/extending.md describes it."""

import re
from pathlib import Path

import gymnasium
import pytest

import ragenv
from ragenv import TextEnv, UsageError
from ragenv.config import EnvSettings
from ragenv.envs.bandit import BanditEnv
from ragenv.rollout.pool import EnvPool
from ragenv.user.code import UserCode
from tests.scripted import BARE, run

CLASS = "import gymnasium, ragenv\nclass {}(ragenv.TextEnv):\n    instructions = 'Mine.'\n"


@pytest.fixture
def load(tmp_path):
    """Gives the environment that `name` stands for in a file with this `source`."""

    def load(source, name):
        (tmp_path / "mine.py").write_text(source)
        with UserCode().active():
            return EnvPool("own", EnvSettings(id=f"{tmp_path}/mine.py:{name}"), "train").acquire()

    before = set(gymnasium.registry)
    yield load
    for name in set(gymnasium.registry) - before:
        del gymnasium.registry[name]


@pytest.mark.parametrize("name", ["Blackjack", "Taxi", "Unversioned"])
def test_a_class_comes_before_a_registered_id_of_its_name(load, name):
    gymnasium.register("Unversioned", entry_point=BanditEnv)
    assert load(CLASS.format(name), name).instructions == "Mine."


def test_a_missing_class_is_not_taken_for_someone_elses_id(load):
    with pytest.raises(UsageError, match="defines no 'Blackjack'"):
        load("", "Blackjack")


@pytest.mark.parametrize("name", ["Game", "Game-v0"])
def test_an_id_that_the_file_registers_is_found(load, name):
    source = CLASS.format("GameEnv") + "gymnasium.register('Game-v0', entry_point=GameEnv)"
    assert load(source, name).spec.id == "Game-v0"


def test_the_base_class_declares_each_documented_member_and_lets_it_be_set():
    page = (Path(__file__).parents[3] / "docs/extending.md").read_text()
    table = page.partition("### What an environment can provide")[2].partition("###")[0]
    names = re.findall(r"^\| `(\w+)(?:\(.*?\))?` \|", table, re.MULTILINE)
    assert {"task_count", "is_slow", "picture", "prepare"} <= set(names)
    for env in (TextEnv(), gymnasium.make("ragenv/Bandit-v0").unwrapped):
        for name in names:
            setattr(env, name, getattr(env, name))


class Doors(TextEnv):
    prepared = ()

    def __init__(self, split):
        super().__init__()
        self.task_count, self.is_slow, self.has_splits = 5, True, True
        self.instructions, self.actions = "Open one.", ["left", "right"]

    def prepare(self, seeds):
        Doors.prepared = list(seeds)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picture, self.reference_answer = "#@#", "left"
        return f"Room {seed % 5}.", {"task_id": str(seed % 5)}

    def step(self, action):
        self.picture = "@ #"
        return "Open.", 1.0, True, False, {"success": action == "left", "metrics": {"doors": 2}}

    def solve(self):
        return ["left"]


def test_members_that_an_instance_sets_take_effect(tokenizer):
    settings = EnvSettings(id=f"{__name__}:Doors")
    pool = EnvPool("own", settings, "train")
    assert (pool.task_count, pool.is_slow, pool.threaded) == (5, True, False)
    [episode], _, _ = run(tokenizer, ["Left<|im_end|>"], settings, context=BARE)
    assert (episode.turns[0].picture, episode.final_picture) == ("#@#", "@ #")
    assert (episode.success, episode.reference_answer, episode.metrics) == (
        True,
        "left",
        {"doors": 2},
    )
    assert Doors.prepared == [episode.env_seed]
    result = ragenv.evaluate(env=Doors, policy="oracle", episodes=20, baselines=False)
    assert {episode.task_id for episode in result.episodes} == set("01234")
