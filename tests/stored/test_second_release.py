"""Release 92d634d also wrote format 1. Its runs have a record of observations, and a dataset's splits.

`commands.json` has the command that began each run, on the model `v1/base`.
"""

import json
import shutil
from pathlib import Path

import pytest

import ragenv
from ragenv.config.loader import read_layer
from ragenv.rollout import read_episodes
from ragenv_train.cli import main as train
from ragenv_train.config.settings import RunSettings
from tests.runs import metrics


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    here = Path(__file__).parent
    monkeypatch.chdir(shutil.copytree(here / "92d634d", tmp_path / "stored"))
    shutil.copytree(here / "v1/base", "base")


def tasks(path):
    return {(episode.task_id, episode.turns[0].observation) for episode in read_episodes(path)}


@pytest.mark.parametrize(
    ("run", "out"), [("qa", "qa"), ("grid", "runs/sokoban_grid-base-0")], ids=["--out", "no --out"]
)
def test_the_command_that_began_a_run_goes_on_with_its_settings_and_tasks(run, out, caplog):
    """For a new run on this model, `sokoban_grid` now has other instructions, penalties and rates."""
    command = json.loads(Path("commands.json").read_text())[run].split()
    folder = Path(run if run == out else shutil.copytree(run, out))
    before = RunSettings.from_stored(read_layer(folder / "config.yaml")).model_dump()
    validated = tasks(folder / "episodes/val-000001.jsonl")
    assert train([*command, *["--out", out] * (run == out), "--steps", "2"]) == 0
    after = RunSettings.from_stored(read_layer(folder / "config.yaml")).model_dump()
    changed = {key for key in after if after[key] != before[key]}
    assert changed <= {"steps", "update"} and after["update"]["mini_batch_episodes"] is None
    assert tasks(folder / "episodes/val-000002.jsonl") == validated
    assert "val/seen" in metrics(folder)[2] and "validation tasks" not in caplog.text


def test_a_model_is_evaluated_on_the_splits_that_it_was_trained_with():
    result = ragenv.evaluate(model="qa", split="val", episodes=2, baselines=False, out="scores")
    played = {(episode.task_id, episode.turns[0].observation) for episode in result.episodes}
    assert played == tasks(Path("qa/episodes/val-000001.jsonl"))
