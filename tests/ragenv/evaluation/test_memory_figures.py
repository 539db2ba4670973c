"""The figures that show how much of a success could be memory."""

import numpy as np
import pytest

import ragenv
import ragenv_train
from ragenv import TextEnv, UsageError
from ragenv.evaluation.baselines import LookupTable
from ragenv.evaluation.seen import SEEN_FILE, Seen
from tests.runs import call_train, metrics
from tests.scripted import game_of


class Parity(TextEnv):
    """Training shows the numbers from 0 to 5, and the other splits those from 4 to 11."""

    actions = ("even", "odd")

    def __init__(self, split="train"):
        super().__init__()
        self.split = split
        self.numbers = range(6) if split == "train" else range(4, 12)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = self.numbers[seed % len(self.numbers)]
        return str(self.number), {"task_id": f"{self.split} {self.number}"}

    def solve(self):
        return [self.actions[self.number % 2]]

    def step(self, action):
        won = [action] == self.solve()
        return "Done.", float(won), True, False, {"success": won}


class Hidden(Parity):
    def reset(self, **keywords):
        return "?", super().reset(**keywords)[1]


class Fragile(Parity):
    def solve(self):
        return {0: ["even"], 2: ["even"]}[self.number]


def test_the_table_gives_the_oracles_most_common_action():
    table = LookupTable(game_of(f"{__name__}:Hidden"), seeds=[0, 1, 3])
    assert (table.actions("?", 1), table.actions("!", 1)) == (("odd",), ())


def test_a_task_that_fails_costs_the_table_only_that_task(caplog):
    assert set(LookupTable(game_of(f"{__name__}:Fragile"), seeds=range(3)).plans) == {"0", "2"}
    assert "1 of the lookup table's tasks failed: KeyError(1)" in caplog.text


def test_lookup_wins_what_it_knows_and_guesses_the_rest():
    result = ragenv.evaluate(env=Parity, policy="lookup", episodes=8, samples=50, lookup_tasks=6)
    wins = np.reshape(
        [
            each.success
            for each in sorted(result.episodes, key=lambda e: int(e.turns[0].observation))
        ],
        (8, 50),
    )
    assert wins[:2].all() and 0.3 < wins[2:].mean() < 0.7
    lookup = result.metrics["baselines"]["lookup"]
    assert (lookup["success"], lookup["known"], lookup["training_tasks"]) == (
        pytest.approx(wins.mean()),
        0.25,
        6,
    )
    assert "6 training tasks, and knows 25.0%" in result.summary


def test_a_run_records_what_it_met_and_its_models_carry_that_along(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"train.groups": 3, "val": {"groups": 8, "every": 1}, "context.max_reply_tokens": 2}
    for steps in (1, 2):  # The first step meets 4, 5 and 0.
        summary = call_train(tmp_path / "run", settings, env=Parity, steps=steps).summary
    assert [line["val/seen"] for line in metrics(tmp_path / "run")] == [0, 0.25, 0.25]
    assert "the model met 25.0% of the first observations" in summary
    assert "On the other 6 tasks it wins" in summary

    ragenv_train.export(tmp_path / "run", step="last", out="exported")
    call_train(tmp_path / "next", settings, env=Parity, model="exported", steps=0)
    assert metrics(tmp_path / "next")[0]["val/seen"] == 0.25
    (tmp_path / "exported" / SEEN_FILE).unlink()
    call_train(tmp_path / "unknown", settings, env=Parity, model="exported", steps=0)
    assert "val/seen" not in metrics(tmp_path / "unknown")[0]
    result = ragenv.evaluate(model="run", env=Parity, episodes=8)
    others = [
        each.success for each in result.episodes if each.turns[0].observation not in ("4", "5")
    ]
    seen = result.metrics["seen"]
    assert (seen["share"], seen["others"]["tasks"], seen["others"]["success"]) == (
        0.25,
        6,
        np.mean(others),
    )


def test_a_damaged_or_newer_record_is_refused_by_name(tmp_path):
    (tmp_path / SEEN_FILE).write_bytes(b"PK\x03\x04 cut")
    with pytest.raises(UsageError, match=f"{SEEN_FILE} is damaged"):
        Seen.read(tmp_path)
    np.savez(tmp_path / SEEN_FILE, format_version=3, hashes=[])
    with pytest.raises(UsageError, match="version"):
        Seen.read(tmp_path)
