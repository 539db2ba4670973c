"""Faults in the middle of a run. Each ends in recovery or a clear stop, and leaves no process."""

import os
import subprocess
import uuid
from pathlib import Path

import pytest

from ragenv.rollout import read_episodes
from ragenv_train.run_folder.checkpoints import Checkpoints
from tests.processes import train_in_a_process
from tests.runs import arguments, command, metrics, train

HANGS = '''
import threading
calls = 0
def wait(text: str) -> str:
    """Hangs for ever from its {first}th call to its {last}th."""
    global calls
    calls += 1
    if {first} <= calls <= {last}:
        threading.Event().wait()
    return "ok"
'''
KILLS_THE_WORKER = """
import gymnasium, os, signal
from ragenv.envs.textworld.env import TextWorldEnv
from ragenv.envs.textworld.workers import workers
class Env(TextWorldEnv):
    def step(self, action):
        for worker in workers():
            if process := worker.process:
                os.kill(process.pid, signal.SIGKILL)
        return super().step(f"examine {self.np_random.integers(1 << 30)}")
gymnasium.register("Killing-v0", entry_point=Env)
"""
SHORT = ["turn.max_turns=1", "context.max_reply_tokens=2", "val.groups=2", "train.group_size=2"]


def run_alone(out, *overrides, **flags):
    """The process's result, once all that inherited its variables have ended."""
    mark = f"RAGENV_TEST_{uuid.uuid4().hex}"
    variables = flags.pop("variables", {})
    if variables:  # Python reads the locale when it starts.
        environment = os.environ | variables | {mark: "1"}
        given = command(out, *SHORT, *overrides, **flags)
        done = subprocess.run(given, env=environment, capture_output=True, encoding="utf-8")
    else:
        done = train_in_a_process(arguments(out, *SHORT, *overrides, **flags), {mark: "1"})
    left = subprocess.run(
        ["grep", "-ls", mark, *Path("/proc").glob("[0-9]*/environ")], capture_output=True
    )
    assert not left.stdout and "Traceback" not in done.stderr
    return done


def last_checkpoint(out):
    return Checkpoints(out).latest().state.step


@pytest.mark.parametrize(
    ("last", "status", "errors"), [(7, 0, [0, 1, 0, 0, 0]), (99, 1, [0, 4, 4])]
)
def test_a_hung_tool(tmp_path, last, status, errors):
    (tmp_path / "tool.py").write_text(HANGS.format(first=7, last=last))
    settings = [
        f"options.tools={tmp_path}/tool.py:wait",
        "turn.call_tool_first=true",
        "envs.calculator.seconds=2",
    ]
    done = run_alone(out := tmp_path / "run", *settings, env="calculator", steps=5)
    assert (done.returncode, [line["train/errors"] for line in metrics(out)[1:]]) == (
        status,
        errors,
    )
    assert "A call took over 2 s" in done.stderr and last_checkpoint(out) == len(errors)


def test_environment_workers_that_are_killed(tmp_path):
    (tmp_path / "killing.py").write_text(KILLS_THE_WORKER)
    settings = [
        f"envs.textworld.id={tmp_path}/killing.py:Killing-v0",
        "options.instance_ids={train: [1, 1], val: [3, 3], test: [6, 6]}",
    ]
    settings += ["val.groups=1", "val.before_training=false"]
    settings += [
        "options.admissible=true",
        "context.restrict_actions=true",
        "context.max_reply_tokens=64",
    ]
    done = run_alone(
        out := tmp_path / "run",
        *settings,
        "train={groups: 1}",
        "filter.ratio=1",
        env="textworld",
        steps=1,
    )
    assert done.returncode == 0, done.stderr
    line = metrics(out)[1]
    assert (
        line["train/episodes"] + line["train/errors"],
        last_checkpoint(out),
    ) == (2, 1)


def test_a_model_that_writes_only_junk_is_trained_on_and_the_run_says_so(tmp_path, caplog):
    assert train(tmp_path, *SHORT, env="SimpleSokoban", steps=4) == 0
    assert [line["train/valid"] for line in metrics(tmp_path)[1:]] == [0] * 4
    assert caplog.text.count("Few replies are valid") == 1 and last_checkpoint(tmp_path) == 4


@pytest.mark.slow
def test_spaces_and_accents_in_paths_and_text_under_a_c_locale(tmp_path):
    (folder := tmp_path / "mes données 数").mkdir()
    (folder / "é t.csv").write_text(
        "question,answer\n" + "".join(f"Ça fait {n} € ?,{n}\n" for n in range(40)), "utf-8"
    )
    (folder / "r é.yaml").write_text(
        f"options: {{dataset: {folder}/é t.csv}}\ncontext: {{system_message: Sé √}}", "utf-8"
    )
    variables = {"LC_ALL": "C", "LANG": "C"}
    done = run_alone(
        out := folder / "é run",
        f"--config={folder}/r é.yaml",
        env="calculator",
        variables=variables,
    )
    assert done.returncode == 0 and "Ça fait" in done.stdout
    assert "€" in read_episodes(out / "episodes/train-000001.jsonl")[0].turns[0].observation
    assert "Sé √" in (out / "config.yaml").read_text("utf-8")
