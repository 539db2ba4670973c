"""However a run ends, its finished steps are saved and its status says so. Nor does it mislead later."""

import functools
import os
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import ragenv
from ragenv import UsageError
from ragenv.cli import main as ragenv_command
from ragenv_train import loop, warm_start
from ragenv_train.run_folder import saver
from ragenv_train.run_folder.checkpoints import Checkpoints
from ragenv_train.workers import WorkerLost
from tests.processes import signal_at_call, train_in_a_process
from tests.runs import arguments, call_train, metrics, names, train, weights

ENV = """
import os, signal, sys, time, ragenv
calls = 0
class Env(ragenv.TextEnv):
    actions = ("a", "b")
    def reset(self, *, seed=None, options=None):
        return {reset}
    def step(self, action):
        global calls
        calls += 1
        if calls == 20:
            {fault}
        return "End.", float(action == "a"), True, False, {{"success": action == "a"}}
"""
LISTED = ["context={restrict_actions: true, dialect: bare}", "filter.ratio=1"]


def env_file(tmp_path, fault="pass", reset='"Go.", {}'):
    (tmp_path / "mine.py").write_text(ENV.format(fault=fault, reset=reset))
    return f"{tmp_path}/mine.py:Env"


def last_step(out):
    return Checkpoints(out).latest().state.step


def write_sums(path, offset=0):
    Path(path).write_text(
        "question,answer\n" + "".join(f"{n}+1?,{n + offset}\n" for n in range(60))
    )


SUMS = ["turn.max_turns=1", "context.max_reply_tokens=2", "options.dataset=sums.csv"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("return None, 0, True, False, {}", "and not NoneType"),
        ("sys.exit()", 'sys.exit(None).\n  File "{file}", line 12, in step\n    sys.exit()'),
        ("{}['key']", """KeyError: 'key'\n  File "{file}", line 12, in step"""),
        ("return 'End.', None, True, False, {}", "is None, and not a finite number"),
        ("return 'End.', 0, True, {}", "step() must return (observation, reward, terminated, "),
    ],
)
def test_one_bad_step_is_one_failed_episode(tmp_path, caplog, fault, cause):
    assert train(out := tmp_path / "run", *LISTED, env=env_file(tmp_path, fault), steps=3) == 0
    assert [row["train/errors"] for row in metrics(out)[1:]] == [0, 1, 0]
    assert cause.format(file=tmp_path / "mine.py") in caplog.text


def test_a_reset_that_returns_only_the_observation(tmp_path, capsys):
    assert train(tmp_path / "run", *LISTED, env=env_file(tmp_path, reset='"Go"')) == 1
    assert "reset() must return (observation, info), not 'Go'" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_one_signal_is_enough_while_an_environment_hangs(tmp_path, number):
    env = env_file(tmp_path, f"os.kill(os.getpid(), {int(number)}); time.sleep(999)")
    done = train_in_a_process(arguments(tmp_path / "run", *LISTED, env=env, steps=3), seconds=90)
    assert (done.returncode, last_step(tmp_path / "run")) == (128 + number, 1), done.stderr
    assert "Traceback" not in done.stderr


def loss_that_fails(at_call, calls):
    def loss(tokens, settings):
        calls.append(1)
        if len(calls) == at_call:
            raise ZeroDivisionError
        return -tokens.advantages_N * tokens.ratio_N

    return loss


def test_an_error_in_the_loss_loses_no_step(tmp_path, caplog):
    def run(name, at_call):
        settings = {"loss.policy": loss_that_fails(at_call, []), "update.mini_batch_episodes": 2}
        return call_train(tmp_path / name, settings, steps=3).out

    for name, at_call in (("before", 5), ("amid", 6)):  # A step has two optimiser steps.
        with pytest.raises(ZeroDivisionError):
            run(name, at_call)
        assert last_step(tmp_path / name) == 2
        assert ("also hold a part of step 3" in caplog.text) == (name == "amid")
    assert weights(run("before", None)) == weights(run("whole", None))
    assert len(metrics(run("amid", None))) == 4


@pytest.mark.parametrize("steps", [2, 3])
def test_an_error_in_validation_loses_no_step(tmp_path, monkeypatch, steps):
    validate = loop.validate

    def fails_at_step_two(trainer, recorder):
        if recorder.step == 2:
            raise ZeroDivisionError
        validate(trainer, recorder)

    whole = call_train(tmp_path / "whole", {"val.every": 2}, steps=steps).out
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "validate", fails_at_step_two)
        call_train(tmp_path / "run", {"val.every": 2}, steps=steps)
    assert last_step(tmp_path / "run") == 2
    resumed = call_train(tmp_path / "run", {"val.every": 2}, steps=steps).out
    assert weights(resumed) == weights(whole)
    assert metrics(resumed, timings=False) == metrics(whole, timings=False)
    assert names(resumed / "episodes") == names(whole / "episodes")


def test_sys_exit_in_the_users_code_is_not_success(tmp_path, capsys):
    code = "import sys\ndef mine(experience, settings):\n    if experience.step == 2: sys.exit(0)\n"
    (tmp_path / "mine.py").write_text(code + "    return experience.rewards_ET\n")
    assert train(tmp_path / "run", f"advantage.estimator={tmp_path}/mine.py:mine") == 1
    assert last_step(tmp_path / "run") == 1 and 'mine.py", line 3' in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["kl.loss_coef=0.1", "lora.rank=2"])
def test_an_interrupted_warm_start_goes_on_bit_for_bit(tmp_path, recipe):
    given = ["warm_start={source: oracle, episodes: 8, epochs: 2, batch_episodes: 2}", recipe]
    whole, out = tmp_path / "whole", tmp_path / "run"
    assert train_in_a_process(arguments(whole, *given, steps=1)).returncode == 0
    in_update = ("ragenv_train.warm_start", "accumulate_likelihood", 5, signal.SIGTERM)
    stop = functools.partial(signal_at_call, *in_update)
    assert train_in_a_process(arguments(out, *given, steps=1), prepare=stop).returncode == 143
    assert len(Checkpoints(out).latest().state.warm_start.losses) == 5
    done = train_in_a_process(arguments(out, *given, steps=1))
    assert "Going on with the warm start from update 5" in done.stderr
    assert weights(out) == weights(whole) and names(out) == names(whole)
    assert metrics(out, timings=False) == metrics(whole, timings=False)


def test_a_warm_start_is_saved_by_the_clock_and_begins_anew_with_other_settings(
    tmp_path, monkeypatch, caplog
):
    def run(name, lr):
        given = {"source": "oracle", "episodes": 4, "batch_episodes": 2, "lr": lr}
        settings = {"warm_start": given, "cluster.max_restarts": 0}
        return call_train(tmp_path / name, settings, model="micro", steps=0).out

    checkpoints = Checkpoints(tmp_path / "stopped")
    # Neither of these stops saves anything: a lost worker, and Ctrl-C while the checkpoint loads.
    for function, error, raised in (
        ("_finish", WorkerLost, ragenv.RunError),
        ("load_state", KeyboardInterrupt, KeyboardInterrupt),
    ):
        with monkeypatch.context() as patch, pytest.raises(raised):
            patch.setattr(saver, "_SECONDS_BETWEEN_WARM_SAVES", -1)
            patch.setattr(warm_start, function, Mock(side_effect=error))
            run("stopped", lr=0.1)
        assert len(checkpoints.latest().state.warm_start.losses) == 2 and checkpoints.best() is None
    assert weights(run("stopped", lr=0.01)) == weights(run("whole", lr=0.01))
    assert "begins anew" in caplog.text and checkpoints.latest().state.warm_start is None


def test_a_sweep_into_one_folder_does_not_report_the_first_arm_again(tmp_path, capsys):
    assert train(tmp_path) == 0
    capsys.readouterr()
    assert train(tmp_path, "advantage.estimator=grpo") == 2
    out, err = capsys.readouterr()
    assert not out and "--out" in err and "advantage.estimator: gae -> grpo" in err
    assert train(tmp_path, "checkpoints.keep=3") == 0


def test_a_rewritten_dataset_is_not_compared_with_the_old_one(
    tmp_path, monkeypatch, capsys, caplog
):
    monkeypatch.chdir(tmp_path)
    write_sums("sums.csv")
    assert train("run", *SUMS, env="calculator", steps=1) == 0
    assert "  before " in capsys.readouterr().out
    write_sums("sums.csv", offset=1)
    assert train("run", *SUMS, env="calculator", steps=1) == 2
    assert train("run", *SUMS, env="calculator", steps=2) == 0
    summary = capsys.readouterr().out
    assert "sums.csv has changed" in caplog.text
    assert "  before " not in summary and "  after " in summary
    assert '"tasksChanged":true' in Path("run/report.html").read_text().replace(" ", "")


def test_a_relative_dataset_is_found_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sums("sums.csv")
    assert train("run", *SUMS, env="calculator", steps=1) == 0
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for model in ("../run", "../run/checkpoints/step-000001"):
        result = ragenv.evaluate(model=model, episodes=2, baselines=False, out=Path(model).name)
        assert all("+1?" in episode.turns[0].observation for episode in result.episodes)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_under_the_logs_is_named(tmp_path):
    def fill(step):
        (tmp_path / "episodes/.train-000002.jsonl.partial").symlink_to("/dev/full")

    with pytest.raises(OSError, match=r"No space left.*train-000002\.jsonl'"):
        call_train(tmp_path, on_step=fill)
    assert last_step(tmp_path) == 2 and not list(tmp_path.rglob("*.partial"))


def test_a_full_disk_under_ragenv_data_leaves_nothing_in_the_way(tmp_path, monkeypatch, capsys):
    write_text = Path.write_text

    def full_at_the_second_file(path, text, **keywords):
        write_text(path, text[:10] if "val" in path.name else text, **keywords)
        if "val" in path.name:
            raise OSError(28, os.strerror(28))

    command = ["data", "calculator", "--out", str(tmp_path), "--format", "jsonl", "--train", "2"]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", full_at_the_second_file)
        assert ragenv_command(command) == 1
    assert f"{tmp_path}/val.jsonl" in capsys.readouterr().err and not names(tmp_path)
    assert ragenv_command(command) == 0


def test_too_many_episodes_are_refused_at_once(tmp_path):
    with pytest.raises(UsageError, match="over the limit of 2,000,000 episodes"):
        call_train(tmp_path, {"train.groups": 10_000_000}, dry_run=True)
    assert ragenv_command(["eval", "--env=bandit", "--policy=random", "--episodes=3000000"]) == 2
    assert ragenv_command(["data", "sokoban", "--train=3000000", f"--out={tmp_path}"]) == 2


def test_a_run_whose_last_validation_fails_whole_is_no_success(tmp_path, capsys):
    env = env_file(tmp_path, "calls -= 1; raise KeyError")  # From then on, every call fails.
    assert train(tmp_path / "run", *LISTED, env=env, steps=2) == 1
    assert "last validation failed" in capsys.readouterr().err and last_step(tmp_path / "run") == 2
