"""One policy in both seats of a game."""

import itertools

import pytest

from ragenv.rollout import Ending
from ragenv_train.run_folder.checkpoints import Checkpoints
from tests.runs import call_train, weights

SMALL = {"train": {"groups": 4, "group_size": 6}, "val.groups": 2, "filter.ratio": 1}


def played(tmp_path, settings=None, steps=1):
    seen = []
    result = call_train(
        tmp_path,
        SMALL | (settings or {}),
        env="tictactoe",
        model="micro",
        steps=steps,
        on_step=seen.append,
    )
    return result, [step.episodes for step in seen]


def test_each_seat_is_a_group_and_the_two_tell_of_one_game(tmp_path):
    result, [episodes] = played(tmp_path)
    assert [(e.group, e.seat) for e in episodes] == [(g, g % 2) for g in range(4) for _ in range(6)]
    for first, second in zip(
        episodes[:6] + episodes[12:18], episodes[6:12] + episodes[18:], strict=True
    ):
        both = filter(None, itertools.chain(*itertools.zip_longest(first.turns, second.turns)))
        log = [f"Player {n % 2}: [{turn.outcome.executed[0]}]" for n, turn in enumerate(both)]
        assert first.final_observation.splitlines()[1:] == log
        assert first.final_observation == second.final_observation and first.score == -second.score
        assert (first.success, second.success) == (first.score == 1, second.score == 1)
    row = result.metrics[1]
    assert row["logprob_gap"] < 1e-4 and row["train/env/win"] == row["train/env/loss"] > 0
    assert row["val/episodes"] == 2


def test_each_seat_has_its_own_running_baseline_which_is_resumed(tmp_path):
    _, [first, second] = played(tmp_path / "whole", steps=2)
    assert {episode.score for episode in second} <= {-1, 0, 1}
    means = {"tictactoe/0": 0.0, "tictactoe/1": 0.0}
    for episode in first + second:
        seat = f"tictactoe/{episode.seat}"
        means[seat] = 0.95 * means[seat] + 0.05 * episode.score
    stored = Checkpoints(tmp_path / "whole").latest().state.source_position["seat_means"]
    assert all(means.values()) and stored == pytest.approx(means)
    call_train(
        tmp_path / "parts", SMALL, env="tictactoe", model="micro", on_step=lambda step: step.stop()
    )
    played(tmp_path / "parts", steps=2)
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")


def test_a_seat_that_runs_out_of_turns_forfeits(tmp_path):
    _, [episodes] = played(tmp_path, {"turn.max_turns": 2, "turn.max_actions": 3})
    for episode in episodes:
        assert [len(turn.outcome.executed) for turn in episode.turns] == [1, 1]
        assert (episode.ending, episode.success, episode.score) == [
            (Ending.TURN_LIMIT, False, -1),
            (Ending.TERMINATED, True, 1),
        ][episode.seat]


def test_another_tag_keeps_its_groups(tmp_path):
    other = {"envs.Bandit": {"id": "ragenv/Bandit-v0"}, "train.groups": 2}
    _, [episodes] = played(tmp_path, other)
    assert sorted({(e.group, e.tag) for e in episodes}) == [
        (0, "tictactoe"),
        (1, "tictactoe"),
        (2, "Bandit"),
    ]
