"""Every preset and example trains."""

import json

import pytest

from ragenv.config.loader import PRESETS, names_in
from ragenv_train.cli import main
from tests.alfworld_games import needs_planner, write_download
from tests.runs import GPU_PRESETS, OWN_TASKS, with_slow_marks
from tests.servers import ask, tool_server

SMALL = ["train.groups=3", "train.group_size=2", "val.groups=3", "filter.ratio=1"]
SMALL += ["val.before_training=true", "val.baselines=false"]
FEW_GAMES = "envs.textworld.options.instance_ids={train: [1, 2], val: [3, 5], test: [6, 6]}"
TOOLS = "[calculator, examples/notebook_tool.py:gcd, examples/notebook_tool.py:Notebook]"
# A random model's replies run on to their limit, so shorter ones make most of these quicker.
BRIEF = ["turn.max_turns=3", "context.max_reply_tokens=12"]
CLIPPED = "context.max_observation_tokens=64"
EXTRA = {
    "textworld": [FEW_GAMES, CLIPPED, *BRIEF],
    "textworld_ppo": [FEW_GAMES, CLIPPED, "val.max_turns=2", "warm_start.episodes=2"],
    "textworld_warm": [FEW_GAMES, CLIPPED, "turn.max_turns=4", "warm_start.episodes=2"],
    "calculator_warm": ["warm_start.episodes=4", "context.max_reply_tokens=160", "filter.rank=std"],
    "reasoning_gym_aiw": ["warm_start.episodes=2"],
    "reasoning_gym_levels": ["train.groups=4", "val.groups=4", *BRIEF],
    "textarena": ["options.view=cells", "envs.textarena.instructions=Play.", *BRIEF],
    "tictactoe": ["train.groups=2"],
    "sokoban_grid": ["warm_start.episodes=4"],
    "sokoban_imitation": [
        "envs.sokoban.options.solution_length=[1,1]",
        "train.groups=12",
        "imitation.updates=2",
    ],
    "sokoban_think": ["warm_start.episodes=4", *BRIEF],
    "mix": [FEW_GAMES, CLIPPED, "envs.textworld.turn.max_turns=2", "turn.max_turns=2"],
    "calculator": [f"options.tools={TOOLS}", *BRIEF],
}


def train(out, env, *arguments, steps=2):
    flags = ["--env", env, "--model", "tiny", "--steps", str(steps), "--out", str(out)]
    assert main([*flags, "--dtype", "float32", *SMALL, *arguments]) == 0
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "env",
    [
        *with_slow_marks(sorted({*names_in(PRESETS)} - {*OWN_TASKS})),
        "LargerSokoban",
        "examples/guess_number.py:GuessNumber-v0",
    ],
)
def test_it_trains(tmp_path, env):
    extra = EXTRA.get(env, BRIEF)
    if env == "gsm8k":
        rows = [
            {"question": f"{n} and 1?", "answer": f"<<{n}+1=>>\n#### {n + 1}"} for n in range(40)
        ]
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        extra = [f"options.dataset={tmp_path}/rows.json", *BRIEF]
    lines = train(tmp_path / "run", env, *extra)
    assert [line["val/errors"] for line in lines[::2]] == [0, 0]
    assert all(line["learner/trained_tokens"] and line["logprob_gap"] < 1e-4 for line in lines[1:])
    if env == "mix":
        assert {f"train/{tag}/score" for tag in ("sokoban", "textworld", "calculator")} < set(
            lines[1]
        )


@needs_planner
@pytest.mark.parametrize("env", ["alfworld", "alfworld_free_text"])
def test_alfworld_trains(tmp_path, env):
    games = f"options.games={write_download(tmp_path)}"
    [before, line] = train(tmp_path / "run", env, games, "turn.max_turns=3", steps=1)
    assert line["learner/trained_tokens"] and line["logprob_gap"] < 1e-4
    assert (before["val/env/success_cool"], line["train/errors"]) == (0, 0)


@pytest.mark.parametrize("env", GPU_PRESETS)
def test_its_gpu_recipe_resolves(env, capsys):
    assert main(["--env", env, "--profile", "gpu", "--dry-run"]) == 0
    assert "name: Qwen/" in capsys.readouterr().out


def test_a_step_through_a_real_tool_server(tmp_path):
    # A random model never writes a call, so each episode is made to start with one.
    with tool_server() as (url, _):
        settings = [f"options.tool_server={url}", "turn.call_tool_first=true", *BRIEF]
        [_, line] = train(tmp_path, "math", *settings, steps=1)
        served = ask(url, route="/metrics")[1]
    assert (served["actions"], served["episodes"], line["train/errors"]) == (3 + 6 + 3, 0, 0)
