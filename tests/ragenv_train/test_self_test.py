import contextlib
import dataclasses
import functools
import importlib
import inspect
import re
import signal
import sys
import tempfile
import threading
import time
from multiprocessing.context import SpawnProcess
from pathlib import Path

import pytest
import torch

from ragenv.console.command import Terminated
from ragenv.errors import RunError
from ragenv.rollout import Sampling
from ragenv_train import self_test
from ragenv_train.cli import main
from ragenv_train.models.backbone import Backbone
from ragenv_train.models.policy import Policy
from ragenv_train.run_folder.checkpoints import Checkpoints
from ragenv_train.samplers.torch_engine import TorchEngine
from ragenv_train.self_test import Skipped, checks, run_checks, speed


def broken(*names):
    return dict.fromkeys(names, "tests.broken_checks")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working, home and temporary folder."""
    (folder := tmp_path / "folder").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def pid_file(tmp_path, monkeypatch):
    """Where the hanging check writes the id of the process that it started."""
    monkeypatch.setenv("PID_FILE", str(tmp_path / "pid"))
    return tmp_path / "pid"


def verdicts(out):
    return re.findall(r"(?m)^(\w+) +(\w+) +\d+ s  (.*)", out)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid_file):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid_file.read_text()}/stat").read_text().split()[2] == "Z"
    return True


def test_a_failure_hides_no_other_check_and_no_file_is_left(monkeypatch, capfd, folder):
    names = ["raises", "crashes", "exits", "skips", "litters"]
    monkeypatch.setattr(self_test, "run_checks", functools.partial(run_checks, broken(*names)))
    assert main(["--self-test"]) == 1
    out = capfd.readouterr().out
    assert verdicts(out) == [
        ("raises", "FAILED", "a wrong answer"),
        ("crashes", "FAILED", "Its process ended abruptly, with exit status -9."),
        ("exits", "FAILED", "Its process ended abruptly, with exit status 0."),
        ("skips", "skipped", "no such device"),
        ("litters", "passed", "3 files"),
    ]
    assert "in raises" in out and "noise" not in out
    assert out.endswith("1 passed, 3 failed, 1 skipped.\n")
    assert not list(folder.iterdir())


def test_a_skipped_check_is_no_failure():
    assert run_checks(broken("skips")) == 0


def test_a_hanging_check_is_ended_with_its_children(pid_file, monkeypatch, capfd):
    join = SpawnProcess.join

    def join_once_it_hangs(process, seconds=None):
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        join(process, seconds)

    monkeypatch.setattr(SpawnProcess, "join", join_once_it_hangs)
    assert run_checks(broken("hangs"), seconds=0.1) == 1
    out = capfd.readouterr().out
    assert verdicts(out) == [("hangs", "FAILED", "It did not end within 0.1 seconds.")]
    assert "in hangs" in out
    wait_until(lambda: has_ended(pid_file))


def test_sigterm_leaves_no_process_and_no_file(pid_file, folder):
    def terminate():
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    threading.Thread(target=terminate).start()
    with pytest.raises(Terminated):
        run_checks(broken("hangs"))
    wait_until(lambda: has_ended(pid_file))
    assert not list(folder.iterdir())


def test_every_check_is_listed_and_documented():
    public = {
        name: module.__name__
        for module in (checks, speed)
        for name, each in inspect.getmembers(module, inspect.isfunction)
        if each.__module__ == module.__name__ and not name.startswith("_")
    }
    assert public == self_test.CHECKS
    page = (Path(__file__).parents[2] / "docs/scaling.md").read_text("utf-8")
    assert all(f"| {name.replace('_', ' ')} |" in page for name in self_test.CHECKS)


def test_other_arguments_are_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--self-test", "--model", "tiny"])
    assert "takes no other arguments" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name,remark",
    [
        ("device", "with torch"),
        ("precision", "log-prob gap in float32"),
        ("packing", "gradient error"),
        ("torch_sampler", r"log-prob gap .*, [\d,]+ tokens/s, peak \d+\.\d GiB"),
        ("resume", "bit for bit|update error"),
        ("export", "log-prob gap"),
    ],
)
def test_a_check_passes(name, remark):
    assert re.search(remark, getattr(checks, name)())


def forks_see_nothing(forward, backbone, branches, *rest):
    """The second branch is computed as if it had no prefix."""
    if len(branches[0].ids) > 100:
        trunk, fork = branches
        branches = [trunk, type(fork)(fork.ids[fork.start :], fork.nodes[fork.start :], 0)]
    return forward(backbone, branches, *rest)


def other_temperature(sample, engine, request):
    return sample(engine, dataclasses.replace(request, sampling=Sampling(0.5)))


def forgetful_optimiser(step, adamw):
    """Its state is lost on resuming."""
    if not hasattr(adamw, "has_stepped"):
        adamw.has_stepped = True
        adamw.state.clear()
    return step(adamw)


@pytest.mark.parametrize(
    "name,owner,attribute,fault,message",
    [
        ("device", torch, "mm", lambda mm, a, b: mm(a, b.T), "The error on"),
        (
            "precision",
            Policy,
            "forward",
            lambda forward, *args: forward(*args) * 1.01,
            "gap in float32",
        ),
        ("packing", Backbone, "forward", forks_see_nothing, "gradient error"),
        (
            "packing",
            Backbone,
            "forward",
            lambda forward, *args: (h := forward(*args)).detach() + (h - h.detach()) / 2,
            "gradient error",
        ),
        ("packing", checks, "Policy", lambda make, *args: make(*args, packed=False), "plain rows"),
        (
            "torch_sampler",
            TorchEngine,
            "sample",
            other_temperature,
            "log-prob gap|learner's weights",
        ),
        ("resume", torch.optim.AdamW, "step", forgetful_optimiser, "update error"),
        (
            "export",
            Checkpoints,
            "find",
            lambda find, checkpoints, _: find(checkpoints, "last"),
            "log-prob gap",
        ),
    ],
)
def test_a_check_fails_if_its_path_is_broken(monkeypatch, name, owner, attribute, fault, message):
    original = getattr(owner, attribute)
    monkeypatch.setattr(owner, attribute, lambda *args: fault(original, *args))
    with pytest.raises(RunError, match=message):
        getattr(checks, name)()


@pytest.mark.parametrize(
    "name,package", [("vllm_sync", "vllm"), ("vllm_sleep", "vllm"), ("two_workers", "ray")]
)
def test_a_missing_package_skips_its_checks(monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(Skipped, match=f"{package} is not installed"):
        getattr(checks, name)()


@pytest.mark.usefixtures("twins", "fast_paths")
@pytest.mark.parametrize(
    ("name", "owner", "attribute", "fault"),
    [
        ("paged_sampler", "kernels.layers", "swiglu", lambda gated: 2 * gated),
        ("flash_attention", "kernels.flash", "backward", lambda grads: [2 * g for g in grads]),
        ("compiled_layers", "models.compiled", "after_attention", lambda hidden: hidden + 0.1),
        ("fused_output", "kernels.softmax", "logit_gradient", lambda gradient: 2 * gradient),
    ],
)
@pytest.mark.slow
def test_a_fast_path_passes_with_its_speed_up_and_fails_if_broken(
    monkeypatch, name, owner, attribute, fault
):
    assert "times as fast as the plain path" in getattr(speed, name)()
    module = importlib.import_module(f"ragenv_train.{owner}")
    original = getattr(module, attribute)
    monkeypatch.setattr(module, attribute, lambda *args: fault(original(*args)))
    with pytest.raises(ArithmeticError, match="differ from the plain path's"):
        getattr(speed, name)()
