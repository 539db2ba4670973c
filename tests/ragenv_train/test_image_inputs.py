"""Training on the images of datasets, tools and chats."""

import json

import pytest

from ragenv import UsageError
from ragenv.cli import main as ragenv
from ragenv.rollout import read_episodes, write_episodes
from tests.pictures import noise, png, write_pictured
from tests.ragenv.tasks.test_dataset_images import qa
from tests.ragenv_train.test_warm_start import episodes
from tests.runs import metrics, train

SEES = "model.name=tiny-vision"
TOOL = """
import PIL.Image
from ragenv.tools import EpisodeState

def start(row):
    return row["task_images"]

def flip(images: EpisodeState) -> PIL.Image.Image:
    return images[0].transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT)
"""


def inputs(played):
    return sorted(
        [
            (turn.prompt.ids, [each.image.id for each in turn.prompt.images])
            for turn in episode.turns
        ]
        for episode in played
    )


def test_a_run_on_a_dataset_and_a_tool(tmp_path):
    (tmp_path / "own.py").write_text(TOOL)
    tool = [f"options.tools={tmp_path}/own.py:flip", f"options.state={tmp_path}/own.py:start"]
    small = ["turn.call_tool_first=true", "context.show_tools=false", "context.max_reply_tokens=2"]
    given = ["--dataset", write_pictured(tmp_path, 40), *tool, *small]
    assert train(tmp_path / "run", *given, env="qa", model="tiny-vision") == 0
    assert max(line["logprob_gap"] for line in metrics(tmp_path / "run")) < 1e-5
    played = read_episodes(next((tmp_path / "run/episodes").glob("train-*")))
    for episode in played:
        asked, flipped = (each.image for each in episode.turns[0].prompt.images)
        assert asked == noise(int(episode.reference_answer), 4, 4)
        assert (flipped.pixels == asked.pixels[:, ::-1]).all()
    assert played


def test_a_text_model_is_refused_before_it_is_loaded(tmp_path, capsys, monkeypatch):
    monkeypatch.delattr("ragenv_train.trainer._start_workers")
    assert train(tmp_path / "run", "--dataset", write_pictured(tmp_path, 40), env="qa") == 2
    assert "qa shows images. The model tiny reads only text" in capsys.readouterr().err


def test_every_kind_of_file_teaches_the_same_images(tmp_path):
    same = ["options.observation=image", "context.think=false", "envs.sokoban.instructions=Play."]
    sizes = ["--train=2", "--val=0", "--test=0", "--demonstrations", "--profile=tiny"]
    assert ragenv(["data", "sokoban", f"--out={tmp_path}", *sizes, *same]) == 0
    same += [SEES, "env=sokoban", "profile=tiny"]
    played = episodes(tmp_path / "demonstrations.jsonl", *same)
    assert len(played) == 2 and all(turn.prompt.images for each in played for turn in each.turns)
    write_episodes(tmp_path / "episodes.jsonl", played)
    assert inputs(episodes(tmp_path / "episodes.jsonl", *same)) == inputs(played)


def test_a_chat_is_left_out_only_if_it_shows_a_held_out_image(tmp_path):
    dataset = write_pictured(tmp_path, 30)
    (tmp_path / "30.png").write_bytes(png(30))
    said = [{"from": "human", "value": "<image>What is this?"}, {"from": "gpt", "value": "Noise."}]
    chats = [{"conversations": said, "image": f"{n}.png"} for n in range(31)]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    given = ["env=qa", f"options.dataset={dataset}", "warm_start.episodes=99"]
    taught = episodes(tmp_path / "chats.json", *given, SEES)
    trained = [int(task.answer) for task in qa(dataset, split="train").tasks.tasks]
    shown = [placed.image for each in taught for placed in each.turns[0].prompt.images]
    assert len(trained) < 30 and shown == [noise(n, 4, 4) for n in [*trained, 30]]
    with pytest.raises(UsageError, match=r"chats\.json, row 1: .* reads only text"):
        episodes(tmp_path / "chats.json", "env=bandit")
