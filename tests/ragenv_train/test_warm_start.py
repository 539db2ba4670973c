import json

import pytest

from ragenv import UsageError
from ragenv.cli import main as ragenv
from ragenv.rollout import write_episodes
from ragenv_train.sources.environments import Environments, EnvironmentSettings
from ragenv_train.warm_start.formats import Demonstrations
from tests.models import run_settings
from tests.runs import metrics, train

GAMES = "options.instance_ids={train: [1, 2], val: [3, 3], test: [45, 45]}"


def episodes(source, *overrides):
    settings = run_settings("val.groups=1", "warm_start={source: oracle, episodes: 4}", *overrides)
    with Environments(settings.part(EnvironmentSettings)) as envs:
        return Demonstrations(envs, settings.warm_start.episodes).read(str(source))


def tokens(episodes):
    return sorted([(turn.prompt.ids, turn.reply.ids) for turn in e.turns] for e in episodes)


def test_it_teaches_and_the_metrics_keep_its_share_apart(tmp_path, capsys):
    easy = [
        "options.solution_length=[1,1]",
        "val.groups=40",
        "warm_start={source: oracle, episodes: 600}",
    ]
    assert (
        train(tmp_path, *easy, "turn.max_turns=1", "actor.lr=1e-6", "kl.loss_coef=1", steps=1) == 0
    )
    first, second = metrics(tmp_path)
    assert first["val/success"] < 0.5 and first["warm_start/val/success"] > 0.9
    assert first["warm_start/loss"] < first["warm_start/first_loss"] / 5
    assert second["kl/loss"] < 1e-6 and "warmed " in capsys.readouterr().out
    warm = ["--model", str(tmp_path / "warm_model"), "--out", str(tmp_path / "scores")]
    assert ragenv(["eval", *warm, "--episodes", "20", "--no-baselines", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["success"] > 0.8


@pytest.mark.parametrize("env", ["sokoban", "calculator", "math"])
def test_every_kind_of_file_gives_the_same_tokens(tmp_path, env):
    same = [f"env={env}", "context.think=false"]
    sizes = ["--train", "4", "--val", "0", "--test", "0"]
    assert ragenv(["data", env, "--out", str(tmp_path), *sizes, "--demonstrations", same[1]]) == 0
    played = episodes(tmp_path / "demonstrations.jsonl", *same)
    write_episodes(tmp_path / "episodes.jsonl", played)
    assert len(played) == 4 and tokens(episodes(tmp_path / "episodes.jsonl", *same)) == tokens(
        played
    )
    if env != "math":  # A chat does not say which part of a spliced message was the tool's.
        chats = [
            {"messages": json.loads(line)["messages"]}
            for line in (tmp_path / "demonstrations.jsonl").open()
        ]
        (tmp_path / "chats.json").write_text(json.dumps(chats))
        assert tokens(episodes(tmp_path / "chats.json", *same)) == tokens(played)


def test_saved_episodes_are_taught_in_the_runs_own_format(tmp_path):
    write_episodes(tmp_path / "episodes.jsonl", episodes("oracle"))
    replayed = episodes(tmp_path / "episodes.jsonl", "profile=tiny")
    assert tokens(replayed) == tokens(episodes("oracle", "profile=tiny"))
    assert all(turn.reply.allowed for episode in replayed for turn in episode.turns)


def test_meow_tea_taros_lists_and_no_held_out_game(tmp_path):
    sizes = ["--train", "2", "--val", "1", "--test", "0"]
    assert ragenv(["data", "textworld", "--out", str(tmp_path), *sizes, GAMES]) == 0
    both = (tmp_path / "train.jsonl").read_text() + (tmp_path / "validation.jsonl").read_text()
    (tmp_path / "both.jsonl").write_text(both)
    oracle = episodes("oracle", "env=textworld", GAMES, "warm_start.episodes=2")
    assert tokens(episodes(tmp_path / "both.jsonl", "env=textworld", GAMES)) == tokens(oracle)


def test_validation_tasks_are_never_taught(tmp_path):
    write_episodes(tmp_path / "val.jsonl", episodes("oracle", "options.split=val"))
    with Environments(run_settings("val.groups=1").part(EnvironmentSettings)) as envs:
        [board] = envs.held_out.values()
    chat = [{"role": "user", "content": f"Solve:\n{board}"}, {"role": "assistant", "content": "Up"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    for name in ("val.jsonl", "chat.jsonl"):
        with pytest.raises(UsageError, match="nothing to learn from"):
            episodes(tmp_path / name)


def test_the_oracle_can_play_other_tags_than_rl_does():
    own = (
        "train.tags=[sokoban]",
        "warm_start.tags=[FrozenLake]",
        "envs.FrozenLake.id=ragenv/FrozenLake-v0",
    )
    assert {episode.tag for episode in episodes("oracle", *own)} == {"FrozenLake"}
    with pytest.raises(UsageError, match="warm_start: tags names 'absent'"):
        episodes("oracle", "warm_start.tags=[absent]")
