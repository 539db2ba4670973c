"""A move earns the same however it is played, and making none never earns more than trying."""

import io

import gymnasium
import pytest

import ragenv
from ragenv import TextEnv
from ragenv.cli import main
from ragenv.config import EnvSettings
from ragenv.config.loader import PRESETS, names_in
from ragenv.config.resolve import play_settings
from ragenv.rollout.actions import listed_spelling
from tests.own_agents import END
from tests.scripted import BARE, run


class Fork(TextEnv):
    """Going left wins, and any other listed move costs 1. It takes only the exact spelling."""

    actions = ("right", "left")

    def reset(self, *, seed=None, options=None):
        return "A fork.", {}

    def step(self, action):
        won = action == "left"
        return "A fork.", {"left": 1.0, "right": -1.0}[action], won, False, {"success": won}


gymnasium.register("tests/Fork-v0", entry_point=Fork, disable_env_checker=True)


def in_trl(env, moves, seed=3, **options):
    player = ragenv.trl_factory(env, **options)()
    player.reset(seed=seed)
    for move in moves:
        player.act(move)
    return player.get_reward()


@pytest.mark.parametrize("move", ["left", "Left", " LEFT "])
def test_a_listed_action_is_matched_alike_everywhere(move, tokenizer, monkeypatch, capsys):
    [episode], _, _ = run(tokenizer, [move + END], EnvSettings(id="tests/Fork-v0"), context=BARE)
    assert episode.score == in_trl("tests/Fork-v0", [move]) == 1
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{move}\n"))
    assert main(["play", "tests/Fork-v0"]) == 0 and "Won. Return 1." in capsys.readouterr().out


def test_the_exact_spelling_comes_first():
    moves = ("bxc4", "Bxc4 ", "Bxc4", "STRASSE", "b")
    listed = ("Bxc4", "bxc4", "Straße")
    assert [listed_spelling(move, listed) for move in moves] == [
        "bxc4",
        "Bxc4",
        "Bxc4",
        "Straße",
        None,
    ]


@pytest.mark.parametrize(
    ("env", "options", "moves", "idle"),
    [
        ("ragenv/Sokoban-v0", {}, ["Up", "Down"] * 5, -1),
        ("ragenv/Calculator-v0", {"wrong_reward": -2}, [r"\boxed{0}"], -2),
        ("calculator", {}, [r"\boxed{0}"], -1),
        ("tests/Fork-v0", {}, ["right"] * 10, -10),
        ("ragenv/FrozenLake-v0", {}, ["Up"] * 10, 0),
    ],
)
def test_leaving_early_in_trl_earns_no_more_than_going_on(env, options, moves, idle):
    returns = [in_trl(env, moves[:count], **options) for count in range(len(moves) + 1)]
    assert returns[0] == idle and returns == sorted(returns)


SOKOBAN_RECIPES = [
    *((name, "gpu") for name in names_in(PRESETS) if name.startswith("sokoban_") or name == "mix"),
    ("sokoban_think", "tiny"),
    ("sokoban", "laptop"),
]


@pytest.mark.parametrize(("preset", "profile"), SOKOBAN_RECIPES)
def test_a_reply_with_no_move_earns_no_more_than_one_with_many(preset, profile, tokenizer):
    settings = play_settings(preset, profile=profile)
    env = settings.envs["sokoban"]
    turn = settings.turn.model_dump() | {"max_turns": 1}

    def score(reply):
        context = BARE | {"max_reply_tokens": 100}
        return run(tokenizer, [reply], env, turn=turn, context=context)[0][0].score

    tried = score(" || ".join(["Up"] * 5) + END)
    assert max(score(END), score("jump" + END), score("Up " * 100)) <= tried + 1e-9


@pytest.mark.parametrize("preset", ["sokoban", "starpo", "SimpleSokoban"])
def test_ragens_recipes_keep_their_penalty(preset):
    assert play_settings(preset).turn.format_penalty == -0.1
