import io
import json
import subprocess
import sys

import gymnasium as gym
import pytest

from ragenv.cli import main
from ragenv.config.presets import standard_tags
from ragenv.config.resolve import play_settings
from ragenv.rollout.pool import EnvPool

EXAMPLE = "examples/guess_number.py:GuessNumber-v0"


def test_list(capsys):
    assert main(["list", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert listed["presets"]["sokoban"].startswith("Sokoban: ")
    assert "sokoban" in listed["tasks"] and "sokoban_ppo" not in listed["tasks"]
    assert listed["recipes"]["torl"].startswith("verl-tool's ToRL")
    assert "ragenv/TextWorld-v0" in listed["ids"] and "LargerSokoban" in listed["tags"]


@pytest.mark.parametrize("tag", standard_tags())
def test_each_standard_tag_can_be_won_within_its_budget(tag):
    settings = play_settings(tag).envs[tag]
    env = EnvPool(tag, settings, "val").acquire()
    env.reset(seed=0)
    assert 0 < len(env.unwrapped.solve()) <= settings.max_actions


def test_play(level, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(":hint\njump\nleft\nup\nup\n"))
    assert main(["play", "sokoban", f"options.levels={level['levels']}", "options.split=null"]) == 0
    shown = capsys.readouterr().out
    assert "Left\nUp\nUp" in shown and "(not understood)" in shown
    assert shown.endswith("Won. Return 10.5.\n")


def test_the_example_environment_is_fit(capsys):
    assert main(["check", EXAMPLE, "--json"]) == 0
    assert {
        each["status"]
        for each in json.loads(capsys.readouterr().out)["findings"]
        if each["check"] != "tools"
    } == {"ok"}


def test_check_calls_a_tool_that_imports_the_module_beside_it(tmp_path, capsys):
    (tmp_path / "beside_the_tool.py").write_text("TABLE = {}")
    (tmp_path / "tool.py").write_text(
        "from beside_the_tool import TABLE\n"
        "def look_up(key: str) -> str:\n    'Looks up.'\n    return TABLE.entry(key)"
    )
    for tools, status in (
        (f"calculator, {tmp_path}/tool.py:look_up", "warning"),
        ("calculator", "ok"),
    ):
        assert (
            main(["check", "calculator", f"options.tools=[{tools}]", "--episodes", "2", "--json"])
            == 0
        )
        [found] = (
            f for f in json.loads(capsys.readouterr().out)["findings"] if f["check"] == "tools"
        )
        assert found["status"] == status and ("AttributeError" in found["detail"]) == (
            status != "ok"
        )


@pytest.mark.parametrize(
    "command", ["ragenv --version", "ragenv eval --help", "ragenv_train --help"]
)
def test_help_does_not_load_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", *command.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert done.stdout and " ragenv" in done.stderr and " torch" not in done.stderr


@pytest.mark.parametrize(
    ("fault", "check", "cause"),
    [
        ("global", "seeding", "second time"),
        ("hash", "seeding", "new process"),
        ("number", "text", "must be text"),
        ("number", "gymnasium", "observation space"),
        ("raises", "junk", "raises ValueError"),
        ("easy", "junk", "win at once"),
        ("nan", "rewards", "is nan"),
        ("oracle", "oracle", "does not end in"),
        ("splits", "splits", "held-out tasks are among"),
    ],
)
def test_check_catches_broken_environments(capsys, fault, check, cause):
    arguments = ["tests.broken_envs:Broken-v0", f"options.fault='{fault}'"]
    assert main(["check", *arguments, "--json"]) == 1
    findings = {each["check"]: each for each in json.loads(capsys.readouterr().out)["findings"]}
    assert findings[check]["status"] == "failed" and cause in findings[check]["detail"]


@pytest.mark.parametrize(("declared", "status"), [(0.1, "ok"), (0, "warning")])
def test_check_finds_a_move_cost_that_is_not_declared(capsys, monkeypatch, declared, status):
    monkeypatch.setattr("ragenv.authoring.checks._CHECKS", ("rewards",))
    monkeypatch.setattr("ragenv.envs.sokoban.env.SokobanEnv.move_cost", declared)
    assert main(["check", "sokoban", "--episodes", "3", "--json"]) == 0
    [found] = json.loads(capsys.readouterr().out)["findings"]
    assert found["status"] == status and ("move_cost = 0.1" in found["detail"]) == (not declared)


def test_check_gives_up_on_a_step_that_hangs_and_goes_on(capsys, monkeypatch):
    monkeypatch.setattr("ragenv.authoring.checks._CHECKS", ("junk", "text"))
    arguments = ["tests.broken_envs:Broken-v0", "options.fault=hangs", "--seconds", "1"]
    assert main(["check", *arguments, "--json"]) == 1
    junk, text = json.loads(capsys.readouterr().out)["findings"]
    assert (junk["status"], junk["detail"]) == ("failed", "it did not finish in 1 s")
    assert text["check"] == "text"


@pytest.mark.parametrize(
    ("preset", "option", "suffix"),
    [
        ("calculator", "dataset", "parquet"),
        ("calculator", "dataset", "jsonl"),
        ("math", "dataset", "parquet"),
        ("code", "dataset", "parquet"),
        ("countdown", "dataset", "parquet"),
        ("sokoban", "levels", "txt"),
    ],
)
def test_written_tasks_are_read_back_and_won(tmp_path, preset, option, suffix):
    sizes = {"train": 12, "val": 3, "test": 4}
    flags = [word for split, size in sizes.items() for word in (f"--{split}", str(size))]
    flags += ["--format", suffix] * (suffix != "txt")
    assert main(["data", preset, "--out", str(tmp_path), "--demonstrations", *flags]) == 0
    settings, seen = play_settings(preset).envs[preset], set()
    for split, size in sizes.items():
        env = gym.make(settings.id, **settings.options, **{option: tmp_path / f"{split}.{suffix}"})
        for index in range(size):
            seen.add(env.reset(options={"index": index})[1]["task_id"])
            assert [env.step(action) for action in env.unwrapped.solve()][-1][4]["success"]
    assert len(seen) == 19
    chats = [json.loads(line) for line in (tmp_path / "demonstrations.jsonl").open()]
    assert len(chats) == 12 and all(
        chat["actions"][-1] in chat["messages"][-1]["content"] for chat in chats
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("play sokobam", "Did you mean 'sokoban'"),
        ("play sokoban options.sise=3", "Did you mean 'size'"),
        ("play sokoban steps=3", "Unknown setting 'steps'"),
        ("play mix", "takes one environment"),
        ("check no_such:Env-v0", "Cannot import no_such"),
        ("check mine.py", "as in mine.py:MyEnv-v0"),
        ("data sokoban --out tests", "in use"),
        ("data bandit --out no/such", "--demonstrations"),
        ("serve --port 0 --tool calcultor", "Did you mean 'calculator'"),
    ],
)
def test_a_mistake_exits_with_2(capsys, arguments, cause):
    assert main(arguments.split()) == 2
    assert cause in capsys.readouterr().err


def test_check_says_why_a_shaped_reward_lets_junk_win(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ragenv.authoring.checks._CHECKS", ("junk",))
    (tmp_path / "shaped.py").write_text("def score(**_): return 0.1")
    assert main(["check", "calculator", f"options.reward_function={tmp_path}/shaped.py:score"]) == 1
    assert "Any score above 0 counts as a win" in " ".join(capsys.readouterr().out.split())
