import base64
import functools
import json
import os
import signal
import threading

import pytest

from ragenv import log_metric
from tests.processes import signal_at_call, train_in_a_process
from tests.runs import arguments, call_train, metrics, names, train, weights
from tests.servers import hub_files, python_on_hub, stand_in

IN_UPDATE = ("ragenv_train.loop", "with_advantages")
IN_SAMPLING = ("ragenv_train.play.environments", "play_all")
IN_A_REPLY = ("ragenv_train.samplers.torch_engine", "members_by_group")
IN_SAVE = ("ragenv_train.run_folder.checkpoints", "_flush")
ONE_AFTER_ANOTHER = """
import json, sys
from ragenv_train.cli import main
statuses = []
for arguments in json.loads(sys.argv[1]):
    statuses.append(main(arguments))
    print("THE RUN ENDED", file=sys.stderr)
print(*statuses)
"""
OFTEN = ["checkpoints.every=2", "val.every=3"]


def sabotaged(out, where, count, number, *overrides):
    prepare = functools.partial(signal_at_call, *where, count, number)
    return train_in_a_process(arguments(out, *OFTEN, *overrides, steps=6), prepare=prepare)


def saved(out):
    return [int(path.name[5:]) for path in sorted((out / "checkpoints").glob("step-??????"))]


@pytest.mark.parametrize(
    "recipe",
    [
        "critic.backbone=own kl.reward_coef=0.1 kl.target=0.01 kl.horizon=10 update.mini_batch_episodes=2",
        pytest.param(
            "advantage.estimator=grpo warm_start.source=oracle warm_start.episodes=16 model.dtype=bfloat16",
            marks=pytest.mark.slow,
        ),
        pytest.param("lora.rank=4 critic.backbone=own kl.loss_coef=0.1", marks=pytest.mark.slow),
    ],
    ids=["ppo", "grpo", "lora"],
)
def test_a_run_that_is_killed_again_and_again_ends_bit_for_bit_the_same(tmp_path, recipe):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert sabotaged(whole, IN_SAVE, 0, 0, *recipe.split()).returncode == 0
    for where, count in ((IN_SAVE, 8), (IN_UPDATE, 2), (IN_SAMPLING, 4)):
        assert sabotaged(broken, where, count, signal.SIGKILL, *recipe.split()).returncode == -9
    done = sabotaged(broken, IN_SAVE, 0, 0, *recipe.split())
    assert "Going on from step" in done.stderr, done.stderr
    assert weights(broken) == weights(whole)
    assert metrics(broken, timings=False) == metrics(whole, timings=False)
    assert names(broken / "episodes") == names(whole / "episodes")


@pytest.mark.parametrize(
    ("where", "count", "number"),
    [
        (IN_UPDATE, 1, signal.SIGTERM),
        (IN_SAMPLING, 3, signal.SIGINT),
        (IN_A_REPLY, 25, signal.SIGTERM),
    ],
)
def test_a_signal_saves_first(tmp_path, where, count, number):
    done = sabotaged(tmp_path, where, count, number)
    assert (done.returncode, saved(tmp_path)) == (128 + number, [1]), done.stderr
    assert "Traceback" not in done.stderr
    assert train(tmp_path, *OFTEN, steps=6) == 0
    assert [line["step"] for line in metrics(tmp_path)] == list(range(7))


def test_a_finished_run_says_so_and_can_be_extended(tmp_path, capsys, caplog):
    train(tmp_path, "actor.lr=0.001")
    before = weights(tmp_path)
    assert train(tmp_path, "actor.lr=0.001") == 0
    assert "has finished" in capsys.readouterr().out and weights(tmp_path) == before
    assert train(tmp_path, "actor.lr=0.01", steps=3) == 0
    assert "actor.lr: 0.001 -> 0.01" in caplog.text and weights(tmp_path) != before
    for change in ("env=frozen_lake", "seed=1", "lora.rank=2", "kl.loss_coef=1"):
        assert train(tmp_path, change, steps=4) == 2
        assert "cannot go on" in capsys.readouterr().err
    assert len(metrics(tmp_path)) == 4


def test_the_last_ones_and_the_best_are_kept(tmp_path):
    train(tmp_path, "checkpoints={every: 1, keep: 2}", "val.every=1", "val.groups=16", steps=7)
    scores = [line["val/success"] for line in metrics(tmp_path)[1:]]
    assert saved(tmp_path) == sorted({1 + scores.index(max(scores)), 6, 7})


def test_a_damaged_checkpoint_is_passed_over_and_never_silently(tmp_path, caplog, capsys):
    settings = [
        "checkpoints={every: 1, keep: 2, keep_best: false}",
        "actor.decay_share=0",
        "critic.decay_share=0",
    ]
    train(tmp_path / "whole", *settings, steps=3)
    train(out := tmp_path / "run", *settings)

    def damage(step):
        with (out / f"checkpoints/step-{step:06d}/rank-0.safetensors").open("r+b") as file:
            file.seek(-5, os.SEEK_END)
            file.write(b"junk")

    damage(2)
    assert train(out, *settings, steps=3) == 0
    assert "step-000002: rank-0.safetensors is not as it was written" in caplog.text
    assert weights(out) == weights(tmp_path / "whole")
    damage(2), damage(3)
    assert train(out, *settings, steps=4) == 2
    state = out / "checkpoints/step-000003/state.json"
    state.write_text(state.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert train(out, *settings, steps=4) == 2
    errors = capsys.readouterr().err
    assert "Every checkpoint" in errors and "format version 2" in errors


def test_a_full_disk_stops_the_run_with_its_last_checkpoint_whole(tmp_path, monkeypatch, capsys):
    train(tmp_path)

    def full(path):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("ragenv_train.run_folder.checkpoints._flush", full)
        assert train(tmp_path, steps=3) == 1
    assert "No space left" in capsys.readouterr().err and names(tmp_path / "checkpoints") == [
        "step-000002"
    ]
    assert train(tmp_path, steps=3) == 0


def test_wandb_gets_metrics_and_tables_in_one_run_across_a_resume(tmp_path, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))

    def own_metric(groups, settings):
        log_metric("mine", 1)
        return [0]

    threads = set(threading.enumerate())
    for steps in (1, 2):
        settings = {"wandb": {"project": "mine", "name": "first"}, "filter.rank": own_metric}
        call_train(tmp_path / "run", settings, steps=steps)
    assert set(threading.enumerate()) == threads
    logs = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert len(logs) == 2 and logs[0].name == logs[1].name
    assert b"logprob_gap" in logs[1].read_bytes() and b"custom/mine" in logs[1].read_bytes()
    [table] = logs[1].parent.glob("files/media/table/val/*.json")
    assert len(json.loads(table.read_text())["data"]) == 4


@pytest.mark.slow
def test_upload_and_resume_from_the_hub(tmp_path):
    (repo := tmp_path / "repo/checkpoint").mkdir(parents=True)
    commits, logins = [], []

    def answer(method, path, headers, body):
        if "/whoami" in path:
            logins.append(path)  # The third run's token is refused.
            return (200, {"name": "me"}) if len(logins) < 3 else (401, {"error": "bad token"})
        if "/repos/create" in path:
            return 200, {"url": f"{url}/me/mine"}
        if "/lfs-files" in path:
            return 200, []
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return 200, {
                "files": [
                    {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for f in files
                ]
            }
        if "/tree/" in path:
            return 200, [
                {"type": "file", "path": f"checkpoint/{f.name}", "size": 1, "oid": "0"}
                for f in repo.iterdir()
            ]
        if "/commit/" not in path:
            return hub_files(repo.parent)(method, path, headers, body)
        commits.append(path)
        if len(commits) == 1:
            return 403, {"error": "over quota"}
        for entry in map(json.loads, body.splitlines()):
            if entry["key"] == "file":
                (repo.parent / entry["value"]["path"]).write_bytes(
                    base64.b64decode(entry["value"]["content"])
                )
        return 200, {"commitUrl": f"{url}/me/mine/commit/{'c' * 40}", "commitOid": "c" * 40}

    runs = [
        arguments(tmp_path / name, "checkpoints={repo: me/mine, every: 1}", steps=steps)
        for name, steps in (("here", 2), ("elsewhere", 3), ("nowhere", 3))
    ]
    with stand_in(answer) as url:
        done = python_on_hub(url, tmp_path / "home", "-c", ONE_AFTER_ANOTHER, json.dumps(runs))
    first, second, third, _ = done.stderr.split("THE RUN ENDED")
    assert done.stdout.split()[-3:] == ["0", "0", "2"], done.stderr
    assert "step-000001 to me/mine FAILED" in first and "Going on from step 2" in second
    assert "Cannot look for a checkpoint" in third
    assert metrics(tmp_path / "elsewhere")[:3] == metrics(tmp_path / "here")
