"""What each release stored of a run on images still opens whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ragenv.rollout import read_episodes
from ragenv_train.cli import main as train

RELEASES = sorted(run.parent for run in Path(__file__).parent.glob("v*/images"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_its_images_are_whole_and_the_run_goes_on_as_it_would_have(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "stored"))
    path = Path("images/episodes/val-000002.jsonl")
    stored = {
        id for line in path.read_text().splitlines() for id in json.loads(line).get("images", ())
    }
    shown = {
        each.image.id
        for episode in read_episodes(path)
        for turn in episode.turns
        for each in turn.prompt.images
    }
    assert shown and shown <= stored  # An image's id is a hash of its pixels.

    assert train(["--config", "images/config.yaml", "--out", "images", "--steps", "3"]) == 0
    found, expected = map(
        load_file, ("images/model/model.safetensors", "images-step-3.safetensors")
    )
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
