"""Whole updates and runs on the fast paths, with the real kernels. Without a GPU they are interpreted."""

import logging
import os

import pytest
import torch

pytest.importorskip("triton")

from ragenv_train.kernels import softmax
from ragenv_train.learner.optimizer import Optimizer
from ragenv_train.models import compiled
from ragenv_train.models.weights import unsharded
from ragenv_train.workers.ray.actors import LearnerActor
from tests.counted_memory import make_actor
from tests.interpreter import IS_INTERPRETED, KERNEL_DEVICE
from tests.models import random_rows, run_settings, save_model, small_model, update_on
from tests.processes import FORKS
from tests.runs import metrics, train

without_a_gpu = pytest.mark.skipif(not IS_INTERPRETED, reason="a GPU has the self-test for this")

EAGER = ["update.eager=true", "sampler.eager=true"]


def use_the_real_compiler(monkeypatch):
    for function in (compiled._before_attention, compiled._after_attention):
        monkeypatch.setattr(function, "_compiled", None)


def record_gradients(monkeypatch):
    """A list to which each optimiser step adds its whole gradient."""
    gradients, step = [], Optimizer.step

    def recorded(optimizer, lr):
        gradients.append(
            torch.cat([unsharded(w.grad).flatten() for w in optimizer.weights.values()])
        )
        return step(optimizer, lr)

    monkeypatch.setattr(Optimizer, "step", recorded)
    return gradients


def relative_errors(found, expected):
    return [float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]


@pytest.mark.usefixtures("fast_paths")
@pytest.mark.parametrize("compiler", ["traced", pytest.param("real", marks=pytest.mark.slow)])
def test_the_command_makes_the_plain_paths_ppo_steps(tmp_path, monkeypatch, caplog, compiler):
    if compiler == "real":
        use_the_real_compiler(monkeypatch)
    caplog.set_level(logging.INFO, "ragenv_train")
    shape = {"num_key_value_heads": 1, "max_position_embeddings": 8192, "tie_word_embeddings": True}
    model = save_model(small_model("qwen2", **shape), tmp_path / "base")
    recipe = ["--profile", "gpu", f"model.device={KERNEL_DEVICE}", "sampler.engine=torch"]
    recipe += ["train.groups=1", "train.group_size=3", "filter.ratio=1", "turn.max_turns=2"]
    recipe += ["val.groups=1", "val.before_training=false", "context.max_reply_tokens=2"]
    recipe += ["envs.sokoban.instructions=Push", "update.micro_batch_tokens=384"]
    gradients = record_gradients(monkeypatch)
    assert train(tmp_path / "fast", *recipe, model=model, steps=2) == 0
    for path in ("a paged cache, fused layers", "compiled layers, a fused output layer"):
        assert path in caplog.text
    assert train(tmp_path / "plain", *recipe, *EAGER, model=model, steps=2) == 0

    gap = max(line["logprob_gap"] for line in metrics(tmp_path / "fast")[1:])
    error = max(
        relative_errors(gradients[:4], gradients[4:])
    )  # The policy's and the critic's, twice.
    print(f"logprob_gap {gap:.1g}, gradient error {error:.1g}")
    assert gap < 1e-4 and error < 1e-4


def gradients_of_a_rank(recipe, rank, folder):
    os.environ |= {"TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        compile_fully = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda f, **k: compile_fully(f, backend="aot_eager", **k)
        )
        monkeypatch.setattr(softmax, "logit_gradient", softmax.plain_logit_gradient)
        gradients = record_gradients(monkeypatch)
        actor = make_actor(LearnerActor)
        actor.start(run_settings(*recipe), rank, f"file://{folder}/rendezvous")
        actor.run(update_on, random_rows(0, 6))
        policy = actor.run(lambda learner: learner.networks.policy)
    return [each.tolist() for each in gradients], [*policy.backbone.fast, policy.fused_output]


@without_a_gpu
def test_two_sharded_ranks_get_the_gradient_of_one_plain_rank(tmp_path):
    model = save_model(
        small_model("qwen2", num_hidden_layers=3, tie_word_embeddings=True), tmp_path / "base"
    )
    recipe = [
        f"model.name={model}",
        "update.micro_batch_tokens=90",
        "update.recompute_activations=true",
    ]
    recipe += ["advantage.estimator=grpo"]
    calls = [([*recipe, "cluster.workers=2"], rank, tmp_path) for rank in range(2)]
    with FORKS.Pool(2) as ranks:
        [(found, paths), _] = ranks.starmap_async(gradients_of_a_rank, calls, 1).get(300)
        expected, _ = ranks.apply(gradients_of_a_rank, ([*recipe, *EAGER], 0, tmp_path))
    assert paths == [True, True, True]
    assert max(relative_errors(torch.tensor(found), torch.tensor(expected))) < 1e-4
