"""Which tasks a step plays, and what is added to its episodes."""

import asyncio
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ragenv import UsageError
from ragenv.rollout import Ending, Episode
from ragenv_train import loop
from ragenv_train.config.play import CurriculumSettings
from ragenv_train.play.rewards import SeatBaselines, add_overlong_penalties
from ragenv_train.play.task_order import ByLevel, BySuccess
from tests.models import run_settings
from tests.runs import call_train, metrics, played_seeds, weights
from tests.scripted import BARE, run, scripted_env
from tests.selecting import scored, select


def played(tasks, wins):
    """Four episodes of each task, of which `wins(task)` are won."""
    return [
        Episode(
            task[0],
            group,
            member,
            task[1],
            None,
            "",
            (),
            "",
            Ending.TERMINATED,
            member < wins(task),
        )
        for group, task in enumerate(tasks)
        for member in range(4)
    ]


def test_a_level_opens_the_next_once_it_is_won_often_enough():
    settings = CurriculumSettings(by="level", window=12, threshold=0.75)
    order = ByLevel({"a": 3, "b": 3, "c": 2}, {"a": 0, "b": 100, "c": 200}, settings)
    steps = []
    for wins in (4, 4, 2, 2, 4, 4, 4, 4, 4, 4, 4):
        steps.append(order.next_tasks())
        order.observe(played(steps[-1], lambda task, wins=wins: 4 if task[0] == "a" else wins))
    tags = ["".join(tag for tag, _ in tasks) for tasks in steps]
    assert tags == ["aaaaaaaa"] * 2 + ["aaaabbbb"] * 4 + ["aabbcccc"] * 5
    assert max(Counter(task for tasks in steps for task in tasks).values()) == 1


def test_tasks_that_are_sometimes_won_are_drawn_five_times_as_often():
    order = BySuccess({"a": 1}, {"a": 50}, {"a": 6}, CurriculumSettings(by="success"), seed=0)
    # The first five tasks were won from 0 to 4 times out of 4. The sixth is still to be played.
    order.observe(played([("a", 50 + n) for n in range(5)], lambda task: task[1] - 50))
    drawn = Counter(seed for _ in range(3600) for _, seed in order.next_tasks())
    assert [drawn[50 + n] for n in range(6)] == pytest.approx(
        [200, 200, 1000, 1000, 200, 1000], rel=0.2
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"curriculum.by": "success"}, "generates its own"),
        ({"curriculum.by": "level"}, "two or more levels"),
        ({"overlong.buffer": 33}, "at most context.max_reply_tokens=32"),
        ({"refill.rounds": 1, "train.group_size": 1, "filter.ratio": 1}, "looks for spread"),
    ],
)
def test_settings_of_play_that_cannot_work_are_refused(tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        call_train(tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("rounds", "kept", "batches_left"), [(1, [1], 2), (9, [1, 4], 1)])
def test_a_batch_is_refilled_until_enough_groups_have_spread(
    tokenizer, monkeypatch, rounds, kept, batches_left
):
    scores = ([1, 1, 1, 0], [0, 0, 0, 0], [0, 1, 0, 5], [0, 1, 0, 1])
    batches = [scored(tokenizer, each) for each in scores]

    async def play_batch(trainer, step, first_group):
        return [replace(each, group=first_group + each.group) for each in batches.pop(0)]

    monkeypatch.setattr(loop, "_play_batch", play_batch)
    given = ["train.groups=2", f"refill.rounds={rounds}", "filter.ratio=1"]
    episodes = asyncio.run(loop._play_step(SimpleNamespace(settings=run_settings(*given)), 1))
    selection, *_ = select(tokenizer, episodes, *given)
    assert [episode.group for episode in selection.episodes[::2]] == kept
    assert len(batches) == batches_left


def test_a_task_that_comes_again_in_a_refill_is_played_anew(tmp_path):
    (tmp_path / "level.txt").write_text("#########\n#@    $.#\n#########")
    settings = {
        "options": {"levels": str(tmp_path / "level.txt"), "split": None},
        "refill": {"rounds": 2, "metric": "success"},
        "turn.max_turns": 4,
    }
    steps = []
    call_train(tmp_path / "run", settings, steps=1, on_step=steps.append)
    moves = [turn.text for episode in steps[0].episodes for turn in episode.turns]
    assert (
        len(moves) == 6 * 16 and len({tuple(moves[at : at + 16]) for at in range(0, 96, 16)}) == 6
    )


def test_the_overlong_penalty_grows_across_the_buffer(tokenizer):
    replies = [[9] * (length - 1) + [0] for length in (5, 6, 7, 10)]
    env, context = scripted_env(rewards=[0, 0, 0, 1]), {**BARE, "max_reply_tokens": 10}
    episodes, *_ = run(tokenizer, replies, env, context=context)
    settings = run_settings("overlong={buffer: 4, penalty: 2}", "context.max_reply_tokens=10")
    [episode] = add_overlong_penalties([replace(episodes[0], tag="sokoban")], settings)
    assert [turn.outcome.penalty for turn in episode.turns] == [0, 0, -0.5, -2]


def test_a_seats_baseline_changes_what_is_learned_and_not_the_episodes(tokenizer):
    scores = [1, 0, -1, 0]
    episodes = [replace(each, seat=each.group) for each in scored(tokenizer, scores)]
    baselines = SeatBaselines(["env"], decay=0.5)
    for expected in (scores, [0.75, -0.25, -0.75, 0.25]):  # The means are 0, and then ±0.25.
        selection, *_ = select(
            tokenizer, episodes, "reward.normalization=identity", baselines=baselines
        )
        assert selection.batch.rewards_N[1::2].tolist() == selection.scores_E.tolist() == expected
        assert [episode.score for episode in selection.episodes] == scores


def test_a_task_beyond_the_set_leaves_the_curriculum_as_it_was():
    order = BySuccess({"a": 1}, {"a": 50}, {"a": 2}, CurriculumSettings(by="success"), seed=0)
    order.observe(played([("a", 51), ("a", 52)], lambda task: 0))
    assert order.position()["low_weight"] == {"a": [1]}


def test_a_resumed_run_with_other_groups_neither_repeats_nor_skips_a_task(tmp_path):
    for steps, groups in ((1, 4), (2, 2), (3, 3)):
        settings = {
            "train.groups": groups,
            "saved_groups": 4,
            "filter.ratio": 1,
            "turn.max_turns": 1,
        }
        call_train(tmp_path, settings, steps=steps)
    assert played_seeds(tmp_path) == list(range(10_000, 10_009))
    call_train(tmp_path, settings | {"train.first_seed": 500_000}, steps=4)
    assert played_seeds(tmp_path)[9:] == [500_009, 500_010, 500_011]


EASY = {"id": "ragenv/Sokoban-v0", "options": {"solution_length": [1, 1]}}
BY_LEVEL = {
    "envs.easy": EASY,
    "train.tags": ["easy", "sokoban"],
    "curriculum": {"by": "level", "window": 6, "threshold": 0.1},
    "imitation": {"weight": 1, "alone": True, "replay": 5, "updates": 2, "batch_episodes": 3},
}
BY_SUCCESS = {
    "options": {"levels": "levels.txt", "split": None},
    "curriculum.by": "success",
    "refill.rounds": 2,
    "imitation": {"weight": 0.1, "replay": 5, "batch_episodes": 3},
    "critic": {"hidden": 8, "sees_progress": True, "policy_weight": 0.1},
}


@pytest.mark.parametrize("recipe", [BY_LEVEL, BY_SUCCESS], ids=["level", "success"])
def test_curricula_refilling_and_replay_resume_bit_for_bit(tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(tmp_path)
    rows = ["#@$.#", "#@ $.#", "#@$ .#", "#@  $.#", "#@ $ .#", "#@$  .#"]
    boards = ["\n".join(["#" * len(row), row, "#" * len(row)]) for row in rows]
    (tmp_path / "levels.txt").write_text("\n\n".join(boards))
    settings = recipe | {"turn.max_turns": 4, "val.every": 2}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    call_train(whole, settings, model="micro", steps=5)
    call_train(
        parts, settings, model="micro", steps=5, on_step=lambda s: s.number == 2 and s.stop()
    )
    call_train(parts, settings, model="micro", steps=5)
    assert weights(parts) == weights(whole)
    assert metrics(parts, timings=False) == metrics(whole, timings=False)
    lines = metrics(whole)
    assert "imitation/loss" in lines[2]
    if recipe is BY_LEVEL:
        assert ["train/sokoban/success" in line for line in lines[3:5]] == [False, True]
    else:
        assert max(line["train/tasks"] for line in lines[1:]) > 2


def test_the_validation_limit_on_turns_wins_over_a_tags_own(tmp_path):
    settings = {
        "val.max_turns": 3,
        "envs.sokoban.turn.max_turns": 6,
        "options.solution_length": [7, 9],
    }
    call_train(tmp_path, settings, steps=1)
    assert (metrics(tmp_path)[1]["val/turns"], metrics(tmp_path)[1]["train/turns"]) == (3, 6)
