import os
import random
import subprocess
import sys
from collections import deque
from statistics import fmean

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from ragenv import UsageError
from ragenv.envs.sokoban.levels import read_levels
from ragenv.envs.sokoban.search import solve

STRIDES = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}


def make(**options):
    return gym.make("ragenv/Sokoban-v0", **options)


def load(tmp_path, text, **options):
    (tmp_path / "board.txt").write_text(text)
    env = make(levels=tmp_path / "board.txt", **options)
    return env, *env.reset()


def find(observation, symbols):
    rows = observation.replace(" ", "").split("\n")
    return frozenset(
        (r, c) for r, row in enumerate(rows) for c, s in enumerate(row) if s in symbols
    )


def plain_move(walls, player, boxes, move):
    down, right = STRIDES[move]
    to, beyond = ((player[0] + n * down, player[1] + n * right) for n in (1, 2))
    if to in walls or (to in boxes and beyond in walls | boxes):
        return player, boxes
    return to, (boxes - {to} | {beyond} if to in boxes else boxes)


def plain_shortest(observation):
    """A forward search that shares nothing with the environment."""
    walls, targets = find(observation, "#"), find(observation, "O√S")
    start = (*find(observation, "PS"), find(observation, "X√"))
    distance, queue = {start: 0}, deque([start])
    while queue:
        state = queue.popleft()
        if state[1] == targets:
            return distance[state]
        for move in STRIDES:
            if (after := plain_move(walls, *state, move)) not in distance:
                distance[after] = distance[state] + 1
                queue.append(after)
    return None


def test_worked_example(level):
    env = make(**level, observation="compact")
    assert env.reset()[0] == "######\n#O####\n#__###\n#X_###\n#_P_##\n######"
    assert env.unwrapped.solve() == ["Left", "Up", "Up"]
    steps = [env.step(action) for action in ("Left", " up ", "UP")]
    assert [step[1] for step in steps] == pytest.approx([-0.1, -0.1, 10.9])
    assert [step[2:4] for step in steps] == [(False, False), (False, False), (True, False)]
    assert steps[-1][4] == {"success": True, "valid": True, "effective": True}
    assert env.step("Down")[:3] == (steps[-1][0], 0.0, True)


@pytest.mark.parametrize(("action", "valid"), [("Down", True), ("jump", False), ("", False)])
def test_blocked_and_unknown_actions_are_charged_and_change_nothing(level, action, valid):
    env = make(**level, max_steps=2)
    start, _ = env.reset()
    info = {"success": False, "valid": valid, "effective": False}
    assert env.step(action) == (start, -0.1, False, False, info)
    assert env.step(action)[2:4] == (False, True)


def test_a_win_on_the_last_step_is_not_truncated(level):
    env = make(**level, max_steps=3)
    env.reset()
    assert [env.step(move) for move in ("Left", "Up", "Up")][-1][2:4] == (True, False)


def test_boxes_pay_on_and_off_targets(tmp_path):
    env, *_ = load(tmp_path, "#######\n#@$.  #\n#  $. #\n#######")
    assert [env.step("Right")[1] for _ in range(2)] == pytest.approx([0.9, -1.1])


@pytest.mark.parametrize("seed", range(10))
def test_random_play_follows_plain_rules(seed):
    env, rng = make(size=7, num_boxes=3, solution_length=(1, 12)), random.Random(seed)
    observation, _ = env.reset(seed=seed)
    walls, targets = find(observation, "#"), find(observation, "O√S")
    state = (*find(observation, "PS"), find(observation, "X√"))
    for move in rng.choices(list(STRIDES), k=60):
        observation, _, won, _, _ = env.step(move)
        state = plain_move(walls, *state, move)
        assert (*find(observation, "PS"), find(observation, "X√")) == state
        assert won == (state[1] == targets)
        if won:
            break


@pytest.mark.parametrize(
    ("options", "seeds", "lengths"),
    [
        ({}, 300, (1, 10)),
        ({"num_boxes": 2}, 500, (1, 20)),
        ({"solution_length": (7, 8)}, 30, (7, 8)),
        ({"size": (5, 8), "solution_length": (1, 1)}, 30, (1, 1)),
    ],
)
def test_boards_are_unsolved_and_the_oracle_is_optimal(options, seeds, lengths):
    env = make(**options)
    for seed in range(seeds):
        shortest = plain_shortest(env.reset(seed=seed)[0])
        moves = env.unwrapped.solve()
        assert lengths[0] <= len(moves) == shortest <= lengths[1]
        assert [env.step(move)[2] for move in moves] == [False] * (shortest - 1) + [True]


def test_default_boards_take_about_four_moves():
    env = make()
    assert 3.7 < fmean(plain_shortest(env.reset(seed=seed)[0]) for seed in range(600)) < 4.3


def test_the_oracle_gives_up_on_a_lost_board_and_past_its_budget(tmp_path):
    env, *_ = load(tmp_path, "######\n# $@.#\n#    #\n######")
    assert env.unwrapped.solve() is not None
    env.step("Left")
    assert env.unwrapped.solve() is None
    assert solve(read_levels(tmp_path / "board.txt")[0], budget=3) is None


def test_past_the_exact_search_boards_are_still_solvable_and_in_range(monkeypatch):
    monkeypatch.setattr("ragenv.envs.sokoban.generator._SEARCH_BUDGET", 30)
    env = make(size=7, num_boxes=2, solution_length=(4, 25))
    lengths = [plain_shortest(env.reset(seed=seed)[0]) for seed in range(30)]
    assert 4 <= min(lengths) < 15 < max(lengths) <= 25


def test_a_large_board_is_generated():
    assert make(size=20, num_boxes=10).reset(seed=0)[0].count("X") == 10


def symmetries(observation):
    grid = np.array([list(row) for row in observation.replace(" ", "").split("\n")])
    return {np.rot90(side, turns).tobytes() for side in (grid, grid.T) for turns in range(4)}


@pytest.mark.parametrize("size", [5, 6])
def test_splits_share_no_board_even_rotated_or_mirrored(size):
    seen = {}
    for split in ("train", "val", "test"):
        env = make(split=split, size=size)
        seen[split] = set().union(*(symmetries(env.reset(seed=seed)[0]) for seed in range(300)))
    assert sum(map(len, seen.values())) == len(set().union(*seen.values()))


def test_a_task_is_named_by_content_and_the_name_is_stable(tmp_path):
    boards = ["#####\n#@$.#\n#####", "######\n##.$@#\n######\n######", "###\n#.#\n#$#\n#@#\n###"]
    assert {load(tmp_path, board)[2]["task_id"] for board in boards} == {"b5637072183cf0be"}
    assert load(tmp_path, "######\n#@$ .#\n######")[2]["task_id"] != "b5637072183cf0be"


def test_a_seed_gives_one_board_in_every_process_and_leaves_global_state_alone():
    code = (
        "import gymnasium, ragenv; env = gymnasium.make('ragenv/Sokoban-v0', split='val');"
        "print([env.reset(seed=seed)[1]['task_id'] for seed in range(5)])"
    )
    before = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    env = make(split="val")
    env.reset(seed=99), env.step("Up"), env.reset()
    here = [env.reset(seed=seed)[1]["task_id"] for seed in range(5)]
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before  # noqa: NPY002
    for salt in ("1", "2"):
        variables = {**os.environ, "PYTHONHASHSEED": salt}
        printed = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
        assert printed == f"{here}\n"


def test_the_legend_follows_the_symbols(level):
    env = make(**level, symbols="W.GCBA@")
    assert env.reset()[0].split("\n")[3:5] == ["W B . W W W", "W . A . W W"]
    assert (
        "W wall, . floor, G target, C box on a target, B box, A you" in env.unwrapped.instructions
    )
    assert "#" not in env.unwrapped.instructions


def test_words(level, tmp_path):
    assert make(**level, observation="words").reset()[0] == (
        "Target from box: two up\nWalls: down\nBox: one up one left"
    )
    assert load(tmp_path, "######\n#@$ .#\n#  * #\n######", observation="words")[1].split("\n") == [
        "Target from box 1: two right, one down one right",
        "Target from box 2: one up one right, same cell",
        "Walls: up left",
        "Box 1: one right",
        "Box 2: one down two right",
    ]


def test_render(level):
    env = make(**level, render_mode="ansi", observation="words")
    env.reset()
    assert env.render().split("\n")[4] == "# _ P _ # #"
    env = make(**level, render_mode="rgb_array")
    env.reset()
    before = env.render()
    env.step("Right")
    assert (before.shape, before.dtype) == ((96, 96, 3), np.uint8)
    changed = np.argwhere((env.render() != before).any(axis=2)) // 16
    assert set(map(tuple, changed.tolist())) == {(4, 2), (4, 3)}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": 4, "num_boxes": 5}, "too small for num_boxes=5"),
        ({"size": 5, "solution_length": (60, 70)}, r"solution_length=\(60, 70\)"),
        ({"solution_length": (5, 2)}, "solution_length"),
        ({"solution_length": (5, 6), "max_steps": 4}, "max_steps"),
        ({"num_boxes": 0}, "num_boxes"),
        ({"num_box": 2}, "Did you mean 'num_boxes'"),
        ({"symbols": "##_OXPS"}, "symbols"),
        ({"observation": "picture"}, "observation"),
        ({"split": "dev"}, "split"),
        ({"levels": "x.txt", "size": 8}, "size has no effect with levels"),
        ({"levels": "missing.txt"}, "Cannot read missing.txt"),
    ],
)
def test_bad_settings_fail_when_the_environment_is_made(options, cause):
    with pytest.raises(UsageError, match=cause):
        make(**options)


def test_stepping_needs_a_reset():
    with pytest.raises(gym.error.ResetNeeded):
        make().step("Up")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("observation", ["grid", "compact", "words"])
def test_gymnasium_accepts_it(observation):
    check_env(make(observation=observation).unwrapped)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_vector_environments(mode):
    envs = gym.make_vec("ragenv/Sokoban-v0", num_envs=2, vectorization_mode=mode)
    singles = [make(), make()]
    try:
        observations, _ = envs.reset(seed=5)
        assert list(observations) == [env.reset(seed=5 + n)[0] for n, env in enumerate(singles)]
        observations, rewards, *_ = envs.step(("Up", "left"))
        expected = [singles[0].step("Up")[:2], singles[1].step("left")[:2]]
        assert list(zip(observations, rewards, strict=True)) == expected
    finally:
        envs.close()
