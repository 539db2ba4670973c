"""Real Ray, with gloo. Each run has a process of its own, and starts Ray as the product does."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from ragenv.rollout import read_episodes
from ragenv_train.models.tiny import tiny_model
from ragenv_train.workers.ray import connection
from tests.models import save_model
from tests.own_agents import write_rows
from tests.processes import train_in_a_process
from tests.runs import arguments, command, metrics, train

# With a large epsilon, AdamW's step follows the gradient's size, and does not blow up its rounding.
PPO = [
    "actor={optimizer: adamw, eps: 1e-2, lr: 0.01, warmup_steps: 0, decay_share: 0}",
    "critic={eps: 1e-2, backbone: own, decay_share: 0}",
    *("train.groups=3", "train.group_size=3", "filter.ratio=0.67", "saved_groups=3"),
    *("kl.reward_coef=0.1", "kl.loss_coef=0.1", "checkpoints={every: 1, keep: 9}"),
]
OWN_LOSS = """
import ragenv
from ragenv_train.algorithms.losses import ppo
def loss(tokens, settings, custom):
    ragenv.log_metric("scaled", custom.scale * tokens.old_logprobs_N)
    return ppo(tokens, settings).loss_N
"""


def on_ray(out, *overrides, **flags):
    done = train_in_a_process(arguments(out, "cluster.start_seconds=300", *overrides, **flags))
    assert done.returncode == 0, done.stderr
    return done.stderr


def model(out):
    return load_file(out / "model/model.safetensors")


def replies(out, step):
    episodes = read_episodes(out / f"episodes/train-{step:06d}.jsonl")
    return [[turn.reply.ids for turn in episode.turns] for episode in episodes]


@pytest.mark.slow
@pytest.mark.parametrize("trains_tower", [True, False])
def test_two_workers_see_the_images_that_one_process_sees(tmp_path, trains_tower):
    recipe = [*PPO, "--env=sokoban", "options.observation=image", "turn.max_turns=3"]
    recipe += [f"model.train_vision={trains_tower}", "update.micro_batch_tokens=400"]
    on_ray(tmp_path / "two", "--workers", "2", *recipe, model="tiny-vision", steps=1)
    assert train(tmp_path / "one", *recipe, model="tiny-vision", steps=1) == 0
    torch.testing.assert_close(model(tmp_path / "two"), model(tmp_path / "one"), atol=1e-5, rtol=0)
    assert metrics(tmp_path / "two")[1]["logprob_gap"] < 1e-5


def test_two_workers_take_the_step_of_one_process(tmp_path):
    recipe = [*PPO, "val.before_training=false", "val.groups=1", "turn.max_turns=3"]
    on_ray(tmp_path / "two", "--workers", "2", *recipe, model="micro", steps=1)
    assert train(tmp_path / "one", *recipe, model="micro", steps=1) == 0
    torch.testing.assert_close(model(tmp_path / "two"), model(tmp_path / "one"), atol=1e-5, rtol=0)
    assert metrics(tmp_path / "two")[1]["policy/grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        # One episode per mini-batch often leaves a rank with nothing; 150 tokens gives uneven shares.
        "update.mini_batch_episodes=1 update.micro_batch_tokens=150 update.recompute_activations=true turn.max_turns=3",
        "lora.rank=4 critic={backbone:shared,hidden:8,policy_weight:0.5} cluster.env_workers=1 "
        "critic.sees_progress=true "
        "warm_start={source:oracle,episodes:8,eps:1e-2} imitation={weight:0.1,replay:4} "
        "distill.teacher=micro refill.rounds=1",
        "actor.optimizer=muon actor.lr=1e-3 turn.max_turns=3",
    ],
    ids=["full", "lora", "muon"],
)
def test_two_workers_match_one_process_and_their_checkpoint_resumes_on_one(tmp_path, recipe):
    recipe = [*PPO, *(word.replace(":", ": ") for word in recipe.split())]
    (tmp_path / "own.py").write_text(OWN_LOSS)
    recipe += [f"loss.policy={tmp_path}/own.py:loss", "custom.scale=2"]
    # Workers read a saved model a layer at a time, and one process reads it whole.
    recipe += ["--model", save_model(tiny_model(0).bfloat16(), tmp_path / "start")]
    alone = [word for word in recipe if not word.startswith("cluster")]
    one, two = tmp_path / "one", tmp_path / "two"
    on_ray(two, "--workers", "2", *recipe)
    assert train(one, *alone) == 0
    assert replies(two, 2) == replies(one, 2)
    torch.testing.assert_close(model(two), model(one), atol=1e-5, rtol=0)
    for name in ("policy/grad_norm", "policy/loss", "value/loss", "custom/scaled"):
        assert metrics(two)[2][name] == pytest.approx(metrics(one)[2][name], rel=1e-3, abs=1e-6)
    before = model(one)
    assert train(one, *alone, steps=3) == train(two, *alone, steps=3) == 0
    torch.testing.assert_close(model(two), model(one), atol=1e-5, rtol=0)
    assert max((before[name] - weight).abs().max() for name, weight in model(one).items()) > 1e-4


@pytest.mark.slow
def test_the_users_own_agent_plays_in_an_environment_worker(tmp_path):
    agent = f"{Path(__file__).with_name('test_agents.py')}:branching"
    own = ["--agent", agent, "--dataset", write_rows(tmp_path / "rows.jsonl")]
    own += ["context.max_reply_tokens=6", "val.before_training=false", "cluster.env_workers=1"]
    on_ray(tmp_path / "run", "--workers", "2", *own, env="agent", steps=1)
    row = metrics(tmp_path / "run")[1]
    assert row["logprob_gap"] < 1e-4 and row["policy/grad_norm"] > 0 and row["train/turns"] == 4


def descendants(pid):
    children = [
        int(c)
        for path in Path(f"/proc/{pid}/task").glob("*/children")
        for c in path.read_text().split()
    ]
    return [*children, *(each for child in children for each in descendants(child))]


def listening(pids):
    """The addresses, in the kernel's hexadecimal, on which these processes accept connections."""
    inodes = set()
    for pid in pids:
        for path in Path(f"/proc/{pid}/fd").glob("*"):
            try:
                inodes.add(str(path.readlink()))
            except OSError:
                continue
    rows = [
        line.split()
        for name in ("tcp", "tcp6")
        for line in Path(f"/proc/net/{name}").read_text().splitlines()
    ]
    return {
        row[1].partition(":")[0]
        for row in rows
        if row[3] == "0A" and f"socket:[{row[9]}]" in inodes
    }


@pytest.mark.slow
def test_a_killed_worker_costs_no_more_than_the_steps_since_the_checkpoint(tmp_path):
    settings = [
        "--workers",
        "2",
        "sampler.replicas=1",
        "sampler.staleness=1",
        "checkpoints={every: 2, keep_best: false}",
        "val.every=1",
    ]
    log, seen = [], set()
    with subprocess.Popen(
        command(tmp_path, *settings, steps=6), stderr=subprocess.PIPE, text=True
    ) as run:
        for line in run.stderr:
            log.append(line)
            if line.startswith("Worker processes"):
                workers = re.findall(r"\d+", line)
            if line.startswith("Validation at step 3:") and not seen:
                seen = {run.pid, *descendants(run.pid)}
                addresses = listening(seen)
                os.kill(int(workers[1]), signal.SIGKILL)
            if line.startswith("Validation at step 5:"):
                seen |= set(descendants(run.pid))
    assert run.returncode == 0, "".join(log)
    assert "Going on from step 2" in "".join(log)
    assert [line["step"] for line in metrics(tmp_path)] == list(range(7))
    assert addresses and all(address.endswith("0100007F") for address in addresses)
    states = [
        path.read_text().split()[2] for pid in seen for path in Path("/proc").glob(f"{pid}/stat")
    ]
    assert set(states) <= {"Z"}


TWO_NODES = """
import sys
from ragenv_train.cli import main
from ragenv_train.workers.ray.resources import Resources
from ragenv_train.workers.ray.connection import private_environment
with private_environment(Resources(2, 1, 2, 0, 0, 2, 0)):
    from ray.cluster_utils import Cluster
    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=1, object_store_memory=100 << 20, include_dashboard=False)
    given = [*sys.argv[1:], f"cluster.address={cluster.address}"]
    try:
        print("STATUS", main([*given, "--workers", "3"]), main([*given, "--workers", "2"]))
    finally:
        cluster.shutdown()
"""


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap for a network of its own")
@pytest.mark.slow
def test_a_run_spans_two_nodes(tmp_path):
    loopback_only = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
    given = arguments(tmp_path, "cluster.workers_per_node=1")
    done = subprocess.run(
        [*loopback_only, sys.executable, "-c", TWO_NODES, *given],
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert "STATUS 2 0" in done.stdout and "needs 3 CPUs, and there are 2" in done.stderr, (
        done.stderr
    )
    assert len(list(tmp_path.glob("checkpoints/step-000002/rank-*"))) == 2


PLACE_OF_THE_STORE = """
import sys, ray
ray._private.utils.get_shared_memory_bytes = lambda: 64e6
ray._common.utils.get_system_memory = lambda: 1e12
print(ray._private.services.determine_plasma_store_config(int(sys.argv[1]), ".")[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_a_store_too_large_for_shared_memory_goes_to_the_disk(monkeypatch, caplog):
    """Ray only chooses the place of its store here. It does not start."""
    places = []

    def init(object_store_memory, **_):
        asking = [sys.executable, "-c", PLACE_OF_THE_STORE, str(object_store_memory)]
        places.extend(subprocess.check_output(asking, text=True).split())

    ray = Mock(init=init, is_initialized=lambda: False, nodes=list)
    monkeypatch.setattr(connection, "import_ray", lambda: ray)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=64e6))
    with connection.connected(None, Mock(workers=1, store_bytes=30 * 10**9)):
        assert places == ["."] and "they need 30.0 GB" in caplog.text


def test_what_cannot_be_placed_fails_before_anything_starts(tmp_path, capsys, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert train(tmp_path, f"cluster.address={address}") == 2
        assert train(tmp_path, f"sampler.url=http://{address}") == 2
    assert train(tmp_path, "--workers", "2", "cluster.workers_per_node=1") == 2
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    card = SimpleNamespace(total_memory=80 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    assert train(tmp_path, "--workers", "999", "model.device=cuda") == 2
    monkeypatch.setitem(sys.modules, "ray", None)
    assert train(tmp_path, "--workers", "2") == 2
    causes = [
        "No Ray cluster answers",
        "The request for /v1/models failed",
        "needs cluster.address",
        "needs 999 GPUs",
        "'ray' extra",
    ]
    assert all(
        cause in line
        for cause, line in zip(causes, capsys.readouterr().err.splitlines(), strict=True)
    )


def test_ray_always_asks_for_a_token():
    """Ray's clusters authenticate by default only from 2.61 on."""
    root = Path(__file__).parents[2]
    assert "    ray>=2.61\n" in (root / "setup.cfg").read_text("utf-8")
    assert "RAY_AUTH_MODE=token" in (root / "docs/scaling.md").read_text("utf-8")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delitem(sys.modules, "ray", raising=False)
        with connection.private_environment(SimpleNamespace(workers=1)):
            assert os.environ["RAY_AUTH_MODE"] == "token" and os.environ["RAY_AUTH_TOKEN"]
