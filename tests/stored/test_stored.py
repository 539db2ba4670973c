"""What each release stored still opens whole."""

import json
import shutil
from pathlib import Path

import gymnasium
import pytest
import torch
from safetensors.torch import load_file

from ragenv.cli import main as ragenv
from ragenv.config.loader import read_layer
from ragenv.evaluation.evaluate import PlayerSettings
from ragenv.evaluation.formats import settings_for
from ragenv.rollout import read_episodes, write_episodes
from ragenv_train.cli import main as train
from ragenv_train.config.resolve import resolve
from tests.runs import metrics
from tests.runs import train as train_anew
from tests.stored.make import COMMON, RUNS


@pytest.fixture(
    autouse=True, params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name
)
def in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))


def holds(new, old):
    """A later version may add fields."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize(
    ("run", "way"), [("ppo", "config"), ("ppo", "command"), ("lora", "command")]
)
def test_a_run_goes_on_as_it_would_have(run, way):
    """With the command that began it too, although that now begins a run on the grid."""
    folder = Path(shutil.copytree(run, "runs/sokoban-base-0"))
    before = metrics(folder)
    command = f"{COMMON} {RUNS[run]}" if way == "command" else f"--config {run}/config.yaml"
    assert train([*command.split(), "--steps", "3"]) == 0
    assert metrics(folder)[:-1] == before
    expected = load_file(f"{run}-step-3.safetensors")
    torch.testing.assert_close(
        load_file(folder / "model/model.safetensors"), expected, atol=2e-4, rtol=0
    )


def test_episodes_lose_nothing():
    for path in Path("ppo/episodes").glob("*.jsonl"):
        write_episodes("again.jsonl", read_episodes(path))
        new, old = (
            list(map(json.loads, each.read_text().splitlines()))
            for each in (Path("again.jsonl"), path)
        )
        assert old and holds(
            new, [record | {"format_version": new[0]["format_version"]} for record in old]
        )


def test_a_model_plays_in_its_own_format_and_results_can_be_compared(capsys):
    assert (
        ragenv(
            [
                "eval",
                "--model",
                "ppo",
                "--episodes",
                "3",
                "--out",
                "new",
                "--against",
                "evaluation",
                "--json",
                "--no-baselines",
            ]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["paired"]["tasks"] == 3
    new, old = (
        {e.task_id: e.prompt_ids(0) for e in read_episodes(f"{name}/episodes.jsonl")}
        for name in ("new", "evaluation")
    )
    assert new == old
    assert ragenv(["report", "ppo", "evaluation"]) == 0
    assert all(task in Path("report-ppo-evaluation.html").read_text("utf-8") for task in old)


def test_tasks_and_demonstrations():
    assert (
        gymnasium.make("ragenv/Calculator-v0", dataset="data/train.parquet").unwrapped.task_count
        == 3
    )
    source = ["warm_start.source=data/demonstrations.jsonl", "context.max_reply_tokens=160"]
    assert train_anew("warm", *source, "val.groups=1", env="calculator", steps=0) == 0
    assert metrics(Path("warm"))[0]["warm_start/episodes"] == 3


def test_another_recipe_is_another_run():
    shutil.copytree("ppo", "runs/sokoban-base-0")
    given = {"env": "sokoban", "model": {"name": "base"}, "recipe": "starpo_s"}
    given["options"] = read_layer(Path("ppo/config.yaml"))["envs"]["sokoban"]["options"]
    assert resolve(None, given, bool).out.endswith("-starpo_s")
    assert resolve(None, given | {"out": "ppo"}, bool).context.think  # Not the stored run's.


def test_a_model_plays_its_own_task_in_a_named_recipes_format():
    played = settings_for(PlayerSettings(model="ppo"), None, recipe="starpo_s")
    assert played.context.think and played.envs["sokoban"].options["solution_length"] == [1, 2]
