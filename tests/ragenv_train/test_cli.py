import json
import os
import subprocess
import sys

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from ragenv.config import ContextSettings
from ragenv.rollout import ContextManager, read_episodes
from ragenv_train.cli import main
from tests.models import plain_logprobs
from tests.runs import metrics, train, weights


def test_the_command_runs_offline_and_writes_its_folder(tmp_path):
    command = [sys.executable, "-m", "ragenv_train", "--env", "sokoban", "--model", "tiny"]
    done = subprocess.run(
        [*command, "--steps", "3", "--dtype", "float32"],
        cwd=tmp_path,
        env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    out = tmp_path / "runs/sokoban-tiny-0"
    lines = metrics(out)
    assert [(line["step"], "val/success" in line) for line in lines] == [
        (0, True), (1, False), (2, False), (3, True)
    ]  # fmt: skip
    assert max(line["logprob_gap"] for line in lines) < 1e-5
    assert "Task sokoban, with the recipe grid_ppo. Profile tiny" in done.stderr
    assert "Held-out success on 500 tasks" in done.stdout
    assert f"after         {lines[-1]['val/success']:6.1%}  (95% interval" in done.stdout
    assert len({e.group for e in read_episodes(out / "episodes/train-000002.jsonl")}) == 1

    # Plain transformers, given the exported folder alone, reproduces the last validation.
    prompt_format = json.loads((out / "model/ragenv_prompt.json").read_text())
    context = ContextManager(
        AutoTokenizer.from_pretrained(out / "model"), ContextSettings(**prompt_format["context"])
    )
    rows = context.rows(read_episodes(out / "episodes/val-000003.jsonl")[:3])
    logprobs = plain_logprobs(AutoModelForCausalLM.from_pretrained(out / "model"), rows, 0.5)
    assert logprobs == pytest.approx([row.logprobs[-1] for row in rows], abs=1e-4)


@pytest.mark.parametrize(
    ("estimator", "steps"), [("gae", 80), pytest.param("grpo", 40, marks=pytest.mark.slow)]
)
def test_the_tiny_model_learns_to_read_the_board(tmp_path, estimator, steps):
    # Each board takes one move, so no policy that ignores the board wins much more than a quarter.
    arguments = [
        "envs.sokoban.options.solution_length=[1,1]",
        "envs.sokoban.max_actions=1",
        *("train.groups=16", "train.group_size=8", "filter.ratio=1", "val.groups=40"),
        f"advantage.estimator={estimator}",
    ]
    assert train(tmp_path, *arguments, "actor.decay_share=0.5", steps=steps) == 0
    first, *_, last = metrics(tmp_path)
    assert first["val/success"] < 0.5
    assert last["val/success"] > 0.9


@pytest.mark.parametrize(
    ("dtype", "gap"), [("float32", 1e-5), pytest.param("bfloat16", 2e-2, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "reward.placement=per_turn update.mini_batch_episodes=2 update.epochs=2",
        "advantage.estimator=bi_level_gae reward.placement=per_turn kl.reward_coef=0.1 kl.target=0.1",
        "advantage.estimator=gigpo lora.rank=2 kl.loss_coef=0.1 update.offload=true",
        "advantage.estimator=reinforce_pp sampler.staleness=1 actor.lr=1e-9 loss.skip_void=false",
        "advantage.estimator=grpo context.train_on=all context.history_window=2",
    ],
)
def test_the_gpu_recipe(tmp_path, device, dtype, gap, arguments):
    recipe = ["--recipe", "starpo_s", "context.max_reply_tokens=8", "turn.max_turns=3"]
    recipe += ["envs.sokoban.instructions=Push.", "context.show_status=false", "val.groups=2"]
    recipe += [f"model.device={device}", f"model.dtype={dtype}", "train.temperature=0.8"]
    assert train(tmp_path, *recipe, "actor.lr=1e-3", *arguments.split()) == 0
    for line in metrics(tmp_path):
        assert None not in line.values()
        assert line["logprob_gap"] < gap


def test_a_real_model(tmp_path, smol):
    assert train(tmp_path, "turn.max_turns=2", model=smol, steps=1) == 0
    assert max(line["logprob_gap"] for line in metrics(tmp_path)) < 1e-4


def test_a_run_is_decided_by_its_configuration(tmp_path):
    train(tmp_path / "first", "val.every=1", "saved_groups=0")
    torch.manual_seed(99)
    main(["--config", str(tmp_path / "first/config.yaml"), "--out", str(tmp_path / "again")])
    train(tmp_path / "other", "--seed", "1")
    assert weights(tmp_path / "first") == weights(tmp_path / "again") != weights(tmp_path / "other")
    saved = sorted(path.name for path in (tmp_path / "first/episodes").glob("*.jsonl"))
    assert saved == [f"val-00000{step}.jsonl" for step in range(3)]


def test_a_dry_run_prints_only_the_settings(tmp_path, capsys):
    assert (
        main(["--env", "sokoban", "--dry-run", "--model", "no/such", "--out", str(tmp_path / "x")])
        == 0
    )
    printed = yaml.safe_load(capsys.readouterr().out)
    assert printed["model"]["name"] == "no/such"
    assert printed["model"]["dtype"] in ("float32", "bfloat16")
    assert not (tmp_path / "x").exists()


def test_a_recipe_that_does_not_suit_its_task_is_named(tmp_path, capsys):
    assert train(tmp_path / "run", "--recipe", "listed_moves", env="calculator") == 2
    assert "The recipe listed_moves sets context.dialect," in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.name=./no/such/folder", "--model tiny"),
        ("envs.sokoban.options.num_boxes=9", "envs.sokoban: size=(6, 6) is too small"),
        ("context.max_tokens=10", "context.max_tokens=10"),
        ("context.max_tokens=99999", "8192 tokens at most"),
        ("advantage.estimator=gro", "Did you mean 'grpo'"),
        ("epochs=1", "finite set of tasks"),
        ("warm_start.source=no.jsonl", "Cannot read no.jsonl"),
        ("stepz=1", "Did you mean 'steps'"),
    ],
)
def test_a_mistake_exits_with_2_and_leaves_nothing(tmp_path, capsys, override, cause):
    assert train(tmp_path / "run", override) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_dry_run_gives_sizes_and_checks_the_options(capsys, caplog):
    assert (
        main(
            [
                "--env",
                "sokoban",
                "--dry-run",
                "--model",
                "tiny",
                "critic.lr=1",
                "advantage.estimator=rloo",
            ]
        )
        == 0
    )
    assert "plays 256 episodes" in caplog.text and "Memory per worker" in caplog.text
    assert "critic.lr has no effect with advantage.estimator=rloo" in caplog.text
    assert main(["--env", "sokoban", "--dry-run", "options.sise=7"]) == 2


def test_an_earlier_run_is_never_overwritten(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_text("mine")
    assert train(tmp_path) == 2
    assert "--out" in capsys.readouterr().err
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_an_environment_that_always_fails_stops_the_run(tmp_path, capsys):
    arguments = [
        "envs.Scripted.options.rewards=[]",
        "context.dialect=bare",
        "context.max_reply_tokens=3000",
    ]
    assert train(tmp_path, *arguments, env="tests.scripted:tests/Scripted-v0") == 1
    assert "failed in its environment: IndexError" in capsys.readouterr().err
