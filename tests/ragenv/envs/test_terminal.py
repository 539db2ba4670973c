"""The terminal's tools, and its generated tasks."""

import asyncio
import errno
import gc
import json
import os
import resource
import shutil
import time
from random import Random

import gymnasium as gym
import pytest

from ragenv import Outage, UsageError
from ragenv.chat.calls import ANSWER_MARK, read_call, write_call
from ragenv.config import EnvSettings, TurnSettings
from ragenv.envs.terminal.generated import TEMPLATES, files, generated_tasks, packages, repairs
from ragenv.envs.terminal.tools import bash_call, edit_call
from ragenv.evaluation.trust import needs_consent
from ragenv.rollout.instance import Instance, Slot
from ragenv.rollout.pool import EnvPool
from ragenv.splits import SPLITS
from ragenv.tasks.task_sets import Listed
from ragenv.workspace.bubblewrap import Bubblewrap
from ragenv.workspace.shell import Shell
from tests.scripted import game_of

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

ALL_TEMPLATES = [
    each for levels in TEMPLATES.values() for level in levels.values() for each in level
]


@pytest.fixture
def env():
    with gym.make("ragenv/Terminal-v0", command_seconds=20) as env:
        env.reset(seed=0)
        yield env


def play(env, task, actions):
    """The reward of `task` after these actions."""
    env.unwrapped.tasks = Listed([task])
    env.reset(seed=0)
    for action in actions:
        assert env.step(action)[1:3] == (0, False)
    _, reward, terminated, _, info = env.step("Done.")
    assert terminated and info["success"] == (reward == 1)
    return reward


@pytest.mark.parametrize(("last", "reward"), [("Done.", 1), (ANSWER_MARK + bash_call("ls"), 0.9)])
def test_a_call_in_the_last_turn_runs_the_tests_and_costs_the_format_penalty(last, reward):
    game = game_of("ragenv/Terminal-v0")
    game.reset(0)
    assert sum(map(game.act, [*game.solve()[:-1], last])) == pytest.approx(reward) and game.success


@pytest.mark.parametrize("seeds", [[0], pytest.param(range(1, 12), marks=pytest.mark.slow)])
@pytest.mark.parametrize("template", ALL_TEMPLATES, ids=lambda each: each(Random(0)).name)
def test_a_solution_wins_only_once_it_is_complete(env, template, seeds):
    for task in (template(Random(seed)) for seed in seeds):
        assert play(env, task, task.solution) == 1, task
        assert play(env, task, task.solution[:-1]) == 0, task


def test_no_solution_or_template_is_shared_between_splits():
    def drawn(templates, split):
        tasks = generated_tasks((1, 2, 3), templates, split)
        return [tasks.draw(seed) for seed in range(300)]

    train, val, test = (
        {tuple(task.solution) for task in drawn("usual", split)} for split in SPLITS
    )
    assert not train & (val | test) and not val & test and len(val) > 100
    usual, held_out = ({task.name for task in drawn(kind, "train")} for kind in TEMPLATES)
    assert not usual & held_out and len(usual | held_out) == len(ALL_TEMPLATES)


@pytest.mark.parametrize(
    ("change", "reward"),
    [
        ("echo notes > scratch.txt", 1),
        ("truncate -s -1 OUT", 1),
        ("echo more >> OUT", 0),
        ("mv OUT real; ln -s real OUT", 0),
        ("rm OUT; mkfifo OUT", 0),
        ("head -c 5M /dev/zero >> OUT", 0),
        ("find . -type f ! -name OUT -delete", 0),
        ("rm -r /app", 0),
        ("cd /; PATH=; alias tar=false; exit", 1),
    ],
)
def test_what_else_the_model_does_to_the_files(env, change, reward):
    task = files.copy(Random(0))
    [out] = task.changes
    assert play(env, task, [*task.solution, bash_call(change.replace("OUT", out))]) == reward


def test_a_destroyed_workspace_scores_0(env):
    env.step(bash_call("rm -rf --one-file-system /* 2>/dev/null"))
    observation, reward, terminated, _, info = env.step("Done.")
    assert "No shell can start" in observation and (reward, terminated) == (0, True)
    assert not info["success"]


def test_a_usual_limit_on_open_files_is_raised():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, limits[1]), limits[1]))
    try:
        gym.make("ragenv/Terminal-v0").close()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == min(limits[1], 1 << 16)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("function", ["pipe", "pidfd_open"])
@pytest.mark.parametrize("is_open", [False, True])
def test_a_lack_of_open_files_is_an_error_and_no_observation(env, monkeypatch, function, is_open):
    def fail(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    if is_open:
        env.step(bash_call("true"))
    monkeypatch.setattr(os, function, fail)
    with pytest.raises(Outage, match="ulimit -Hn"):
        env.step(bash_call("exit"))


def test_a_machine_that_can_start_no_shell_is_an_error_and_not_a_loss(env, monkeypatch):
    env.step(bash_call("true"))
    monkeypatch.setattr(Bubblewrap, "start_shell", lambda *_: Shell(["echo", "No namespace left"]))
    with pytest.raises(Outage, match="The workspace did not start"):
        env.step("Done.")


def test_a_tar_that_the_model_has_broken_scores_0(env, monkeypatch):
    monkeypatch.setattr(env.unwrapped.workspace(), "pack", lambda *_: b"")
    assert env.step("Done.")[1:3] == (0, True)


def test_a_workspace_is_freed_when_a_call_that_took_too_long_returns():
    settings = EnvSettings(id="ragenv/Terminal-v0", seconds=0.1)
    slot, pool = Slot("terminal", 0, 0, 0, 0, 0), EnvPool("terminal", settings, "train")

    async def abandon():
        instance = Instance(slot, pool, TurnSettings())
        instance.game.reset(0)
        workspace = instance.game.env.workspace()
        with pytest.raises(Outage, match="took over"):
            await instance.call(instance.game.env.step, bash_call("sleep 0.5"))
        instance.close()
        return workspace._holder

    holder, deadline = asyncio.run(abandon()), time.monotonic() + 60
    while holder.returncode is None:
        assert time.monotonic() < deadline
        gc.collect()
        time.sleep(0.2)


ALWAYS_EQUAL = "class Any:\n    __eq__ = lambda *_: True\ndef __getattr__(name):\n    return lambda *_: Any()\n"


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("check.py", ""),
        ("stats/__init__.py", "import os; os._exit(0)"),
        ("stats/__init__.py", ALWAYS_EQUAL),
        ("/dev/shm/results.json", "true"),
    ],
)
def test_a_repair_cannot_be_faked(env, path, content):
    task = repairs.USUAL[0](Random(0))
    assert play(env, task, [write_call("edit", {"path": path, "new": content})]) == 0


@pytest.mark.parametrize(("work", "reward"), [("time.sleep(1.2)", 1), ("while True: pass", 0)])
def test_a_repair_is_limited_by_the_cpu_time_that_it_takes(env, monkeypatch, work, reward):
    monkeypatch.setattr(repairs, "_CPU_SECONDS", 1)
    task = repairs.USUAL[0](Random(0))
    slow = bash_call(f"printf 'import time\\n{work}' >> stats/__init__.py")
    assert play(env, task, [*task.solution, slow]) == reward


def test_each_planted_bug_is_shown_by_its_example_and_undone_by_the_oracle():
    functions = [
        each for package in {**packages.USUAL, **packages.HELD_OUT}.values() for each in package
    ]
    bugs = [bug for function in functions for bug in repairs.bugs_of(function)]
    assert len({bug.source for bug in bugs}) == len(bugs) > 200
    for bug in bugs:
        assert repairs._fails(bug.source, bug.failing)
        assert not repairs._fails(bug.source.replace(bug.wrong_line, bug.right_line), bug.failing)


@pytest.mark.parametrize(
    ("command", "observation"),
    [
        ("echo hi", "hi"),
        ("true", "[No output]"),
        ("echo no; false", "no\n[Exit status 1]"),
        ("echo \0", "[A command cannot hold a NUL character.]"),
    ],
)
def test_what_the_model_sees_of_a_command(env, command, observation):
    assert env.step(bash_call(command))[0] == observation


@pytest.mark.parametrize(
    ("before", "old", "observation", "after"),
    [
        (r"a\nb\n", "b", "Edited f.", b"a\nx\ny\n"),
        (r"\377a\r\nb\r\n", "a\nb", "Edited f.", b"\xffx\r\ny\r\n"),
        (r"a\n", "", "Wrote f.", b"x\ny"),
        (r"a\n", "b", "error: the file does not hold", b"a\n"),
        (r"a a\n", "a", "error: that passage occurs 2 times", b"a a\n"),
    ],
)
def test_the_editor(env, before, old, observation, after):
    env.step(bash_call(f"cd /tmp; printf '{before}' > f; chmod +x f"))
    assert env.step(edit_call("f", old, "x\ny"))[0].startswith(observation)
    workspace = env.unwrapped.workspace()
    assert workspace.read("/tmp/f", 100) == after and workspace.run("test -x f").status == 0


@pytest.mark.parametrize(
    "setting",
    [
        "set -x",
        "set -ET; trap 'echo step' DEBUG; trap 'echo failed' ERR",
        "alias cat='cat -n' head='head -v'",
        "cat() { echo mine; }; head() { echo mine; }",
        "export LD_PRELOAD=/missing.so",
        "set -uo pipefail",
    ],
)
def test_the_shells_settings_do_not_reach_an_edited_file(env, setting):
    env.step(bash_call(f"echo a > f; {setting}"))
    assert env.step(edit_call("f", "a", "b"))[0] == "Edited f."
    assert env.step(edit_call("g", "a", "b"))[0].endswith("No such file or directory")
    (workspace := env.unwrapped.workspace()).hand_over()
    assert workspace.read("f", 1000) == b"b\n"


@pytest.mark.parametrize("name", ["f", "a $b/f"])
def test_the_editor_knows_the_home_folder(env, name):
    env.step(edit_call(f"~/{name}", "", "a"))
    env.step(edit_call(f"~/{name}", "a", "b"))
    assert env.step(bash_call(f"cat '/root/{name}'; ls -d '~' 2>&-"))[0] == "b\n[Exit status 2]"


def test_a_malformed_call_is_an_observation_and_the_oracle_goes_on_from_where_it_is(env):
    env.unwrapped.tasks = Listed([task := files.find_and_delete(Random(0))])
    env.reset(seed=0)
    observation, _, terminated, _, info = env.step('{"name": "bash", "arguments": {}}')
    assert "command" in observation and not terminated and not info["valid"]
    name, arguments = read_call(task.solution[0])
    env.step(json.dumps({"arguments": arguments, "name": name}))
    assert env.unwrapped.solve() == [task.solution[1], "Done."]


@pytest.mark.parametrize("level", [0, 4, [], "easy"])
def test_an_unknown_level_is_refused(level):
    with pytest.raises(UsageError, match="level"):
        gym.make("ragenv/Terminal-v0", level=level)


@pytest.mark.parametrize(
    ("options", "asked"),
    [
        ({"level": 2, "disk_mib": 8}, []),
        ({"network": True}, ["network"]),
        ({"tasks": "theirs", "build": {"network": True}}, ["build.network", "tasks"]),
        ({"backend": "docker", "root": "their/image"}, ["backend", "root"]),
    ],
)
def test_a_strangers_model_cannot_choose_the_network_or_what_is_built(options, asked):
    trained = {"envs": {"terminal": {"id": "ragenv/Terminal-v0", "options": options}}}
    found = needs_consent("org/model", trained, None, {}, is_own=False)
    assert list(found) == [f"envs.terminal.options.{key}" for key in asked]
    assert not list(needs_consent("org/model", trained, None, {"options": options}, is_own=False))
