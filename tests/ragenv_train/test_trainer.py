import asyncio
import json
from unittest.mock import patch

import numpy as np
import pytest
import torch

from ragenv import RunError
from ragenv.config import EnvSettings
from ragenv.rollout import read_episodes
from ragenv_train.algorithms import losses
from ragenv_train.algorithms.aspo import aspo
from ragenv_train.samplers.torch_engine import TorchEngine
from ragenv_train.trainer import open_trainer
from tests.models import run_settings
from tests.runs import metrics, train
from tests.scripted import BARE, run, scripted_env
from tests.selecting import END, scored, select


def test_the_filter_ranks_raw_scores_and_normalisation_comes_before_it(tokenizer):
    overrides = ["filter.ratio=0.34", "reward.normalization=mean", "reward.grouping=batch"]
    selection, *_ = select(tokenizer, scored(tokenizer, [0, 0.1, 0, 10, 0.95, 0.95]), *overrides)
    assert selection.batch.rewards_N == pytest.approx([0, -2, 0, 8])
    assert selection.metrics["filter/kept_spread"] == pytest.approx(7.0711, abs=1e-4)
    assert selection.metrics["filter/no_signal"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("train_on", ["replies", "all"])
def test_gae_runs_over_sampled_tokens_and_returns_are_not_whitened(tokenizer, train_on):
    overrides = ["advantage.gamma=0.5", "advantage.lam=0.4", f"context.train_on={train_on}"]
    selection, advantages, returns = select(tokenizer, scored(tokenizer, [1, 0]), *overrides)
    sampled = selection.batch.sampled_N
    assert returns[sampled] == pytest.approx([0.35, 1, 0.15, 0])
    assert (advantages[sampled].mean(), advantages[sampled].std(ddof=1)) == pytest.approx((0, 1))
    assert advantages[0] == advantages[sampled][0]


def test_a_baseline_counts_episodes_and_not_rows_and_reads_raw_scores(tokenizer):
    context = {**BARE, "history_window": 1}
    [long], *_ = run(
        tokenizer, [[9] * 6 + [0], [9, 9, 0], [0]], scripted_env(rewards=[0, 1]), context=context
    )
    [short], *_ = run(tokenizer, [[9, 0]], scripted_env(rewards=[0]), context=context)
    overrides = [
        "advantage.estimator=grpo",
        "advantage.divide_by_std=false",
        "reward.normalization=asym_clip",
    ]
    assert select(tokenizer, [long, short], *overrides)[1].tolist() == [0.5] * 10 + [-0.5] * 2


def calculator_episodes(tokenizer, tmp_path, *scripts):
    (tmp_path / "row.jsonl").write_text('{"question": "?", "answer": 1}')
    env = EnvSettings(
        id="ragenv/Calculator-v0", options={"dataset": tmp_path / "row.jsonl", "split": None}
    )
    call = '<tool_call>{"name": "calculator", "arguments": {"expression": "1"}}</tool_call>'
    replies = ([reply.replace("CALL", call) + END for reply in script] for script in scripts)
    return [run(tokenizer, each, env, context={"think": False})[0][0] for each in replies]


@pytest.mark.parametrize(
    ("marks", "calls"),
    [
        ("[call]", [5, 0, None, None]),
        ("[fence]", [1, None, 0, None]),
        ("[call, fence]", [1, 0, 0, None]),
    ],
)
def test_aspo_shifts_advantages_and_leaves_value_targets(tokenizer, tmp_path, marks, calls):
    right = "\\boxed{1}"
    scripts = (["1```1CALL", right], ["CALL", right], [f"```{right}"], ["CALL", "no"])
    episodes = calculator_episodes(tokenizer, tmp_path, *scripts)
    _, plain, plain_returns = select(tokenizer, episodes)
    with patch("ragenv_train.learner.estimate.aspo", wraps=aspo) as called:
        _, shifted, returns = select(
            tokenizer, episodes, "aspo.enabled=true", f"aspo.marks={marks}"
        )
    assert called.call_args.args[3] == calls
    assert (shifted[0] < plain[0], shifted[-1] == plain[-1]) == (True, True)
    assert (returns == plain_returns).all()


def test_unfinished_and_void_episodes_can_go_without_loss(tokenizer, tmp_path):
    episodes = calculator_episodes(tokenizer, tmp_path, ["CALL"], ["no"], ["\\boxed{2}"])
    for setting, has_loss in (
        ("skip_unfinished", [False, True, True]),
        ("skip_void", [True, False, True]),
    ):
        selection, *_ = select(tokenizer, episodes, f"loss.{setting}=true")
        trained = selection.batch.episode_N[np.concatenate(selection.mini_batches)]
        assert [number in trained for number in range(3)] == has_loss


def test_a_step_that_keeps_no_group_still_logs_its_gap(tmp_path):
    assert (
        train(
            tmp_path,
            "filter.rank=variance_share",
            "turn.max_turns=1",
            "options.solution_length=[5,9]",
        )
        == 0
    )
    line = metrics(tmp_path)[1]
    assert (line["filter/kept"], line["learner/trained_tokens"]) == (0, 0) and line[
        "logprob_gap"
    ] < 1e-5


@pytest.mark.parametrize(("bad_steps", "status"), [([2], 0), ([2, 3, 4], 1)])
def test_a_gradient_that_is_not_finite(tmp_path, monkeypatch, capsys, bad_steps, status):
    def faulty(tokens, settings):
        return losses.ppo(tokens, settings).loss_N * (np.inf if tokens.step in bad_steps else 1)

    monkeypatch.setitem(losses.POLICY_LOSSES.built_in, "ppo", faulty)
    assert train(tmp_path, "checkpoints={every: 4, keep: 9}", "val.every=1", steps=5) == status
    assert len(read_episodes(tmp_path / "episodes/skipped-000002.jsonl")) == 8
    assert json.loads((tmp_path / "warnings.jsonl").open().readline())["step"] == 2
    assert (tmp_path / "model").exists() == (not status)
    assert (tmp_path / "checkpoints/step-000004").exists()
    assert (tmp_path / "checkpoints/step-000001").exists()


def test_training_on_validation_tasks_is_reported(tmp_path, level, caplog):
    assert (
        train(tmp_path / "run", f"options.levels={level['levels']}", "options.split=null", steps=1)
        == 0
    )
    assert "Training has met validation tasks" in caplog.text


def test_run_length_in_epochs(tmp_path):
    (tmp_path / "six.csv").write_text("question,answer\n" + "".join(f"Q{n},1\n" for n in range(6)))
    (one := tmp_path / "one.csv").write_text("question,answer\nOther,1\n")
    files = f"options.dataset={{train: {tmp_path}/six.csv, val: {one}, test: {one}}}"
    settings = [files, "epochs=2", "saved_groups=2", "filter.ratio=1", "context.max_reply_tokens=2"]
    assert train(tmp_path / "run", *settings, env="calculator") == 0
    steps = [read_episodes(path) for path in sorted((tmp_path / "run/episodes").glob("train-*"))]
    assert len(steps) == 6 and len({episode.task_id for step in steps[:3] for episode in step}) == 6
    for stop in (2, 3):  # Within an epoch, and at its end.
        own = [each for each in settings if each != "epochs=2"]
        for total in (stop, 6):
            assert train(tmp_path / str(stop), *own, env="calculator", steps=total) == 0
        again = map(read_episodes, sorted((tmp_path / f"{stop}/episodes").glob("train-*")))
        assert [[e.task_id for e in step] for step in again] == [
            [e.task_id for e in step] for step in steps
        ]


@pytest.mark.parametrize("settings", ["model.dtype=bfloat16", "lora.rank=4"])
def test_a_sync_that_does_nothing_is_caught(device, monkeypatch, settings):
    def nudge(learner):
        for weight in learner.optimizers["policy"].weights.values():
            weight.data.add_(torch.randn_like(weight), alpha=0.003)

    with open_trainer(run_settings(settings, "val.groups=1", f"model.device={device}")) as trainer:
        workers = trainer.workers
        for version in (1, 2):
            workers.run(nudge)
            workers.publish(version)
        monkeypatch.setattr(TorchEngine, "load", lambda *_: None)
        workers.run(nudge)
        with pytest.raises(RunError, match="does not have the learner's weights"):
            workers.publish(3)


def test_staleness_is_bounded_and_recorded_per_turn(tmp_path):
    assert train(tmp_path, "sampler.staleness=2", steps=6) == 0
    assert max(line["staleness/max"] for line in metrics(tmp_path)[1:]) in (1, 2)
    versions = {
        t.reply.version
        for e in read_episodes(tmp_path / "episodes/train-000006.jsonl")
        for t in e.turns
    }
    assert versions <= {3, 4, 5}
    assert "importance_cap: 2.0" in (tmp_path / "config.yaml").read_text()


def test_weights_never_change_within_a_reply():
    from ragenv.rollout import Reply, Stop
    from ragenv_train.samplers.replica import Replica

    class Slow:
        weights = 0

        async def sample(self, pause):
            before = self.weights
            await asyncio.sleep(pause)
            return Reply((before, self.weights), (), Stop.LENGTH)

        def load(self, weights):
            self.weights = weights

    async def overlapping():
        replica = Replica(Slow())
        return await asyncio.gather(replica.sample(0.01), replica.load(7, 1), replica.sample(0))

    first, _, second = asyncio.run(overlapping())
    assert (first.ids, first.version, second.ids, second.version) == ((0, 0), 0, (7, 7), 1)


@pytest.mark.parametrize("estimator", ["grpo", "gigpo", "reinforce_pp_baseline"])
def test_a_kl_penalty_keeps_its_own_scale_in_a_group_of_equal_scores(tokenizer, estimator):
    reference = np.array([-1.0, -2, -1, 0])  # The two episodes' KL is 3 and 1.
    own = (f"advantage.estimator={estimator}", "kl.reward_coef=0.001")
    _, advantages, _ = select(tokenizer, scored(tokenizer, [1, 1]), *own, reference=reference)
    assert advantages == pytest.approx([-0.001, -0.001, 0.001, 0.001])
