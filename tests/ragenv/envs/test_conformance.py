"""What every registered environment must do."""

from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import data_equivalence

from ragenv import UsageError
from ragenv.authoring.checks import check
from ragenv.config import EnvSettings

# OpenEnv-v0 needs a server, and ALFWorld-v0 its games and planner. Each is tested with those.
APART = ("ragenv/OpenEnv-v0", "ragenv/ALFWorld-v0")
IDS = [name for name in gym.registry if name.startswith("ragenv/") and name not in APART]
NEEDED = {
    "ragenv/Gym-v0": {"env": "Taxi-v4"},
    "ragenv/TextWorld-v0": {"instance_ids": (1, 12)},
    "ragenv/QA-v0": {"dataset": str(Path(__file__).parents[3] / "examples/capitals.jsonl")},
}
VARIANTS = [
    *((name, NEEDED.get(name, {})) for name in IDS),
    ("ragenv/CodeSandbox-v0", {"task": "math"}),
    ("ragenv/FrozenLake-v0", {"slippery": False}),
    ("ragenv/Sokoban-v0", {"observation": "image"}),
    ("ragenv/BabyAI-v0", {"level": "GoToObj", "observation": "image"}),
    *(
        pytest.param((name, {**options, "observation": "image"}), marks=pytest.mark.slow)
        for name, options in [
            ("ragenv/FrozenLake-v0", {"slippery": False}),
            ("ragenv/Gym-v0", {"env": "Blackjack-v1"}),
        ]
    ),
]


@pytest.fixture(params=VARIANTS, ids=str)
def variant(request):
    return request.param


def test_it_is_fit_to_train_on(variant):
    findings = list(
        check("env", EnvSettings(id=variant[0], options=variant[1], max_actions=20), episodes=5)
    )
    unfit = [finding for finding in findings if finding.status != "ok"]
    if "QA" in variant[0]:
        assert unfit.pop(0).detail == "there is no instructions"
    no_tools = not any(name in variant[0] for name in ("Calculator", "CodeSandbox", "Terminal"))
    skipped = ["tools"] * no_tools + ["oracle"] * ("TextArena" in variant[0])
    skipped += ["splits"] * any(name in variant[0] for name in ("Bandit", "TextArena"))
    assert [(each.check, each.status) for each in unfit] == [(name, "skipped") for name in skipped]


def second(batch):
    return {key: batch[key][1] for key in batch} if isinstance(batch, dict) else batch[1]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_vector_environments(variant, mode):
    envs = gym.make_vec(variant[0], 2, vectorization_mode=mode, **variant[1])
    single = gym.make(variant[0], **variant[1])
    observations, _ = envs.reset(seed=3)
    assert data_equivalence(second(observations), single.reset(seed=4)[0])
    action = (single.unwrapped.solve() or ["4"])[0]
    observations, rewards, *_ = envs.step(("look", action))
    assert data_equivalence((second(observations), float(rewards[1])), single.step(action)[:2])
    envs.close()


def test_a_finished_episode_pays_nothing_more(variant):
    env = gym.make(variant[0], render_mode="ansi", **variant[1])
    with pytest.raises(ResetNeeded):
        env.step("look")
    env.reset(seed=0)
    for _ in range(100):
        action = (env.unwrapped.solve() or ["Up"])[0]
        observation, _, terminated, _, _ = env.step(action)
        if terminated:
            break
    assert env.render() == observation or variant[1]["observation"] == "image"
    assert env.step(action)[1:3] == (0, True)


@pytest.mark.parametrize("name", IDS)
@pytest.mark.parametrize(
    ("options", "cause"),
    [({"split": "dev"}, "split='dev'"), ({"colour": 1}, "Unknown setting 'colour'")],
)
def test_bad_options(name, options, cause):
    with pytest.raises(UsageError, match=cause):
        gym.make(name, **NEEDED.get(name, {}), **options)
