import copy

import numpy as np
import pytest
import torch

from ragenv import UsageError
from ragenv_train.algorithms.losses import policy_loss
from ragenv_train.config.settings import ActorSettings, CriticSettings, LossSettings, UpdateSettings
from ragenv_train.learner import scoring
from ragenv_train.learner.batch import Batch
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.optimizer import lr_scale
from tests.models import VOCABULARY, make_row, plain_scores, random_rows, small_model, small_policy

LOSS = LossSettings(entropy=0.1, clip_low=0.05, clip_high=0.1, dual_clip=1.2, value_clip=0.1)


def make_learner(policy=None, critic=None, actor=None, loss=LOSS, **update):
    critic = critic and CriticSettings(backbone=critic, lr=1e-2, max_grad_norm=1e9)
    actor = ActorSettings(**{"lr": 1e-2, "max_grad_norm": 1e9, **(actor or {})})
    update = UpdateSettings(**{"mini_batch_episodes": None, **update})
    learner = Learner(policy or small_policy(), actor, critic, loss, update)
    if critic:
        head = learner.critic.head.weight
        head.data.copy_(torch.linspace(-0.3, 0.3, head.shape[1]))
    return learner


def estimate(batch, values_N):
    return np.sin(np.arange(len(batch))) - values_N, np.cos(np.arange(len(batch)))


def update(learner, rows, estimate=estimate, temperature=0.7):
    """The metrics, and the gradient of each optimiser step."""
    gradients = []

    def record(adamw, *_):
        weights = adamw.param_groups[0]["params"]
        gradients.append(torch.cat([weight.grad.flatten() for weight in weights]).cpu())

    for optimizer in learner.optimizers.values():
        optimizer.adamw.register_step_pre_hook(record)
    batch = Batch(rows, [row.episode // 3 for row in rows])
    return learner.update(batch, estimate, temperature, np.random.default_rng(0)), gradients


def flat_gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu()


@pytest.mark.parametrize("seed", range(3))
def test_two_epochs_equal_plain_ppo_on_separate_rows(device, seed):
    rows = random_rows(seed)
    learner = make_learner(small_policy(device), epochs=2, actor={"betas": (0.5, 0.6)})
    metrics, gradients = update(learner, rows)
    assert metrics["policy/clipped"] > 0
    assert metrics["policy/dual_clipped"] > 0
    assert metrics["learner/packed_tokens"] < metrics["learner/row_tokens"]

    model, old = small_model(device=device), None
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.5, 0.6))
    for gradient in gradients:
        scores = [plain_scores(model, row, 0.7) for row in rows]
        logprobs, entropies = (torch.cat(part) for part in zip(*scores, strict=True))
        old = logprobs.detach() if old is None else old
        advantages = torch.arange(len(old), device=device).sin()
        loss = policy_loss(logprobs, old, advantages, 0.05, 0.1, 1.2).loss_N - 0.1 * entropies
        loss.mean().backward()
        torch.testing.assert_close(gradient, flat_gradient(model), atol=2e-4, rtol=1e-3)
        adamw.step()
        adamw.zero_grad()


@pytest.mark.parametrize("critic", [None, "own", "shared"])
@pytest.mark.parametrize(
    ("packed", "tokens", "logits"),
    [(True, 1, 99), (True, 100, 99), (False, 300, 99), (True, 4096, 7)],
)
def test_batching_does_not_change_the_gradient(device, monkeypatch, critic, packed, tokens, logits):
    rows = random_rows(4)
    expected, whole = update(make_learner(small_policy(device), critic), rows)
    monkeypatch.setitem(scoring.LOGITS_PER_CHUNK, device, logits * VOCABULARY)
    learner = make_learner(small_policy(device, packed=packed), critic, micro_batch_tokens=tokens)
    metrics, parts = update(learner, rows)
    torch.testing.assert_close(parts, whole, atol=1e-5, rtol=1e-4)
    del expected["learner/packed_tokens"], metrics["learner/packed_tokens"]
    assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_the_loss_is_a_mean_over_tokens_not_over_micro_batches():
    rows = [make_row(0, [2, 3], [0, 1]), make_row(1, [4] * 6, [0] + [1] * 5)]
    advantages = np.array([-6.0, 0, 0, 0, 0, 0])
    learner = make_learner(micro_batch_tokens=1)
    assert update(learner, rows, lambda _, values: (advantages, values))[0]["policy/loss"] == 1


@pytest.mark.parametrize("critic", ["own", "shared"])
def test_a_value_is_read_just_before_its_token_and_learns_its_return(critic):
    rows, seen = random_rows(1, count=3), []
    learner = make_learner(critic=critic, loss=LossSettings(entropy=0))
    hidden = [
        small_model().model(torch.tensor(r.ids)[None])[0][0, :-1][r.loss_mask[1:]] for r in rows
    ]
    expected = learner.critic(torch.cat(hidden)).detach().numpy()

    def fixed_returns(batch, values_N):
        seen.append(values_N)
        return np.zeros(len(batch)), np.full(len(batch), 2.0)

    losses = [update(learner, rows, fixed_returns)[0]["value/loss"] for _ in range(12)]
    assert seen[0] == pytest.approx(expected, abs=1e-4)
    assert losses[-1] < losses[0] / 2


def test_later_mini_batches_are_compared_with_the_pre_update_policy():
    rows = random_rows(2)
    learner = make_learner(mini_batch_episodes=5)
    before = learner.logprobs(Batch(rows, [0] * 12), 0.7)
    for row, part in zip(
        rows, np.split(before, np.cumsum([r.loss_mask.sum() for r in rows])), strict=False
    ):
        row.logprobs[row.loss_mask] = part
    metrics, gradients = update(learner, rows)
    assert len(gradients) == 3
    assert metrics["logprob_gap"] < 1e-5
    assert metrics["policy/clipped"] > 0


@pytest.mark.parametrize("critic", [None, "own", "shared"])
def test_a_single_update_runs_the_policy_once(critic):
    learner, calls = make_learner(critic=critic), []
    learner.policy.backbone.register_forward_hook(lambda *_: calls.append(1))
    update(learner, random_rows(0))
    assert len(calls) == 1


@pytest.mark.parametrize("rows", [[], [make_row(0, [2, 3], [0, 0])], "infinite"])
def test_an_empty_batch_or_an_infinite_gradient_changes_nothing(rows):
    learner = make_learner(critic="own")
    before = copy.deepcopy(learner.policy.state_dict())
    if rows == "infinite":
        metrics, _ = update(learner, random_rows(0), lambda _, v: (v + np.inf, v + np.inf))
        assert metrics["learner/skipped_steps"] == 2
    else:
        assert update(learner, rows)[0] == {"learner/trained_tokens": 0}
    torch.testing.assert_close(learner.policy.state_dict(), before, atol=0, rtol=0)
    assert not any(optimizer.adamw.state for optimizer in learner.optimizers.values())


def test_frozen_weights_stay_as_they_are():
    learner = make_learner(actor={"freeze_embeddings": True, "frozen_layers": 1})
    update(learner, random_rows(0))
    for name, weight in small_model().state_dict().items():
        frozen = any(part in name for part in ("embed", "lm_head", "layers.0"))
        assert torch.equal(learner.policy.model.state_dict()[name], weight) == frozen, name
    with pytest.raises(UsageError, match="has 2 layers"):
        make_learner(actor={"freeze_embeddings": True, "frozen_layers": 2})


def test_gradient_clipping_and_weight_decay():
    metrics, [gradient] = update(make_learner(actor={"max_grad_norm": 0.01}), random_rows(0))
    assert gradient.norm().item() == pytest.approx(0.01, rel=1e-3)
    assert metrics["policy/grad_norm"] > 0.1
    learner = make_learner(actor={"weight_decay": 10}, loss=LossSettings(entropy=0))
    update(learner, random_rows(0), lambda _, values: (values, values))
    torch.testing.assert_close(
        learner.policy.output_layer.weight, 0.9 * small_model().lm_head.weight
    )


def test_the_learning_rate_rises_and_falls():
    settings = UpdateSettings(warmup_steps=3, decay_share=0.4)
    scales = [lr_scale(step, 10, settings) for step in range(1, 11)]
    assert scales == [0.25, 0.5, 0.75, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]
    assert {lr_scale(step, 10, UpdateSettings()) for step in range(1, 11)} == {1}
