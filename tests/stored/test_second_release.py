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
from tests.runs import metrics


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    here = Path(__file__).parent
    monkeypatch.chdir(shutil.copytree(here / "92d634d", tmp_path / "stored"))
    shutil.copytree(here / "v1/base", "base")


def tasks(path):
    return {(episode.task_id, episode.turns[0].observation) for episode in read_episodes(path)}


@pytest.mark.parametrize("run", ["qa", "grid"])
def test_the_command_that_began_a_run_goes_on_with_its_settings_and_tasks(run, caplog):
    command = json.loads(Path("commands.json").read_text())[run].split()
    before = read_layer(Path(run, "config.yaml"))
    validated = tasks(Path(run, "episodes/val-000001.jsonl"))
    assert train([*command, "--out", run, "--steps", "2"]) == 0
    after = read_layer(Path(run, "config.yaml"))
    assert (after["turn"], after["envs"]) == (before["turn"], before["envs"])
    assert tasks(Path(run, "episodes/val-000002.jsonl")) == validated
    assert "val/seen" in metrics(Path(run))[2] and "validation tasks" not in caplog.text


def test_a_model_is_evaluated_on_the_splits_that_it_was_trained_with():
    result = ragenv.evaluate(model="qa", split="val", episodes=2, baselines=False, out="scores")
    played = {(episode.task_id, episode.turns[0].observation) for episode in result.episodes}
    assert played == tasks(Path("qa/episodes/val-000001.jsonl"))
