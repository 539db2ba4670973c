from collections import Counter

import gymnasium as gym
import pytest

from ragenv import UsageError
from ragenv.envs.frozen_lake import Lake
from ragenv.tasks.task_sets import Listed


def lake(slippery):
    env = gym.make("ragenv/FrozenLake-v0", slippery=slippery, observation="compact", max_steps=3)
    env.unwrapped.tasks = Listed([Lake("0", ("_O_", "__G", "___"), (1, 1))])
    return env


@pytest.mark.parametrize(
    ("action", "observation", "reward", "over"),
    [
        (" right", "_O_\n__√\n___", 1, True),
        ("UP", "_X_\n__G\n___", 0, True),
        ("Left", "_O_\nP_G\n___", 0, False),
        ("jump", "_O_\n_PG\n___", 0, False),
    ],
)
def test_frozen_lake_rules(action, observation, reward, over):
    env = lake(slippery=False)
    env.reset(seed=0)
    assert env.step(action)[:4] == (observation, reward, over, False)


def test_frozen_lake_slips_sideways_and_never_back():
    env, places = lake(slippery=True), Counter()
    for seed in range(900):
        env.reset(seed=seed)
        places[env.step("Down")[0]] += 1
    assert set(places) == {"_O_\n__G\n_P_", "_O_\nP_G\n___", "_O_\n__√\n___"}
    assert all(250 < count < 350 for count in places.values())


def test_bandit():
    env = gym.make("ragenv/Bandit-v0")

    def pull(arm, seed):
        observation, _ = env.reset(seed=seed)
        _, reward, _, _, info = env.step(arm)
        return observation, reward, info["success"]

    orders, rewards, wins = zip(*(pull("dragon", seed) for seed in range(800)), strict=True)
    assert len(set(orders)) == 2 and all(wins) and set(rewards) == {0, 1}
    assert sum(rewards) == pytest.approx(200, abs=40)
    assert pull("Phoenix", 0)[1:] == (0.1, False)


@pytest.mark.parametrize(
    ("answer", "reward"),
    [
        ("3+5-2", 1), ("(5 + 3) - 2 = 6", 1), ("3*5-2", 0.1), ("3+3", 0), ("6", 0),
        ("3**5**2", 0), ("5.3+2", 0), ("__import__('os')", 0), ("3/(5-5)", 0),
    ],
)  # fmt: skip
def test_countdown(tmp_path, answer, reward):
    path = tmp_path / "rows.csv"
    path.write_text('Target;Nums\n1000;"[1, 2]"\n6;3 5 2\n')
    env = gym.make("ragenv/Countdown-v0", dataset=path)
    assert env.unwrapped.task_count == 1
    assert env.reset()[0] == "Numbers: 3, 5, 2\nTarget: 6"
    assert env.step(answer)[1:3] == (reward, True)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("FrozenLake", {"size": 2, "ice": 1}, "Found no"),
        ("Bandit", {"low_arm": "dragon"}, "different names"),
        ("Bandit", {"low_reward": 0.3}, "above low_reward"),
        ("Countdown", {"dataset": "x.csv", "count": 3}, "count has no effect with dataset"),
    ],
)
def test_bad_settings(name, options, cause):
    with pytest.raises(UsageError, match=cause):
        for split in ("train", "val", "test"):
            gym.make(f"ragenv/{name}-v0", split=split, **options)


def test_the_lakes_success_rate():
    env = gym.make("ragenv/FrozenLake-v0", success_rate=0.8, ice=1, size=9).unwrapped
    as_intended = []
    for seed in range(400):
        env.reset(seed=seed)
        row, column = env.task.start
        if 0 < row < 8:
            env.step("Down")
            as_intended.append(env._player == (row + 1, column))
    assert sum(as_intended) / len(as_intended) == pytest.approx(0.8, abs=0.07)


def test_a_bandit_with_several_pairs_of_arms():
    env = gym.make("ragenv/Bandit-v0", arm_pairs=[["a", "B"], ["c", "D"]]).unwrapped
    winners = set()
    for seed in range(env.task_count):
        for arm in range(2):
            env.reset(seed=seed)
            if env.step(env.actions[arm])[4]["success"]:
                winners.add(env.actions[arm])
    assert winners == {"B", "D"}


@pytest.mark.parametrize("row", ["1 1;2.000", "1.000 3;4", "1,500 3;504", "1 000 3;4"])
def test_countdown_refuses_a_number_that_could_have_thousands(tmp_path, row):
    path = tmp_path / "puzzles.csv"
    path.write_text(f"nums;target\n1,500,3;504.0\n{row}\n")
    with pytest.raises(UsageError, match=r"line 3: .* between thousands"):
        gym.make("ragenv/Countdown-v0", dataset=path)
