import copy
import dataclasses

import numpy as np
import pytest
import torch

from ragenv import RunError, UsageError
from ragenv.rollout import Sampling
from ragenv_train.algorithms.losses import Tokens, ppo
from ragenv_train.config.models import ActorSettings
from ragenv_train.learner import logprobs as token_logprobs
from ragenv_train.learner.critic import Critic
from ragenv_train.learner.optimizer import learning_rate
from tests import models
from tests.models import (
    VOCABULARY,
    make_batch,
    make_row,
    plain_scores,
    random_rows,
    small_model,
    small_policy,
)

KL = ("kl.reward_coef=0.3", "kl.loss_coef=0.2", "loss.aggregation=seq-mean-token-mean")
BASE = (
    "loss={entropy: 0.1, clip_low: 0.05, clip_high: 0.1, dual_clip: 1.2, value_clip: 0.1}",
    "actor={lr: 1e-2, max_grad_norm: 1e9}",
    "update.mini_batch_episodes=null",
    "train.temperature=0.7",
)


def make_learner(*overrides, policy=None, critic=None):
    own = (
        f"critic={{backbone: {critic}, lr: 1e-2, max_grad_norm: 1e9}}"
        if critic
        else "advantage.estimator=grpo"
    )
    learner = models.make_learner(policy or small_policy(), *BASE, own, *overrides)
    if critic:
        head = learner.networks.critic.head.weight
        head.data.copy_(torch.linspace(-0.3, 0.3, head.shape[1]))
    if reference := learner.networks.reference:
        reference.output_layer.weight.data.mul_(0.5)
    return learner


def estimate(batch, rewards_N, values_N):
    return np.sin(np.arange(len(batch))) + rewards_N - batch.rewards_N - values_N, np.cos(
        np.arange(len(batch))
    )


def update(learner, rows, estimate=estimate, step=1, has_loss=None):
    """The metrics, and the gradient of each optimiser step."""
    gradients = []

    def record(adamw, *_):
        weights = adamw.param_groups[0]["params"]
        gradients.append(torch.cat([weight.grad.flatten() for weight in weights]).cpu())

    for optimizer in learner.optimizers.values():
        optimizer.adamw.register_step_pre_hook(record)
    return models.update_on(learner, rows, step, estimate, has_loss), gradients


def flat_gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu()


@pytest.mark.parametrize("seed", range(3))
def test_two_epochs_equal_plain_ppo_on_separate_rows(device, seed):
    rows = random_rows(seed)
    learner = make_learner("update.epochs=2", "actor.betas=[0.5, 0.6]", policy=small_policy(device))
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
        loss = (
            ppo(Tokens(logprobs, old, advantages), learner.settings.loss).loss_N - 0.1 * entropies
        )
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
    expected, whole = update(make_learner(*KL, policy=small_policy(device), critic=critic), rows)
    monkeypatch.setitem(token_logprobs.LOGITS_PER_CHUNK, device, logits * VOCABULARY)
    learner = make_learner(
        *KL,
        f"update.micro_batch_tokens={tokens}",
        f"update.recompute_activations={tokens > 1}",
        policy=small_policy(device, packed=packed),
        critic=critic,
    )
    metrics, parts = update(learner, rows)
    torch.testing.assert_close(parts, whole, atol=1e-5, rtol=1e-4)
    del expected["learner/packed_tokens"], metrics["learner/packed_tokens"]
    assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("loss", ["gspo", "cispo"])
def test_other_losses_equal_their_papers_on_separate_rows_however_they_are_batched(loss):
    # Each episode has two rows, and each row is a pass of its own.
    rows = [dataclasses.replace(row, episode=n // 2) for n, row in enumerate(random_rows(3))]
    own = f"loss={{policy: {loss}, entropy: 0, aggregation: seq-mean-token-mean}}"
    learner = make_learner(own, "update={epochs: 2, micro_batch_tokens: 1}")
    advantages = torch.tensor([1.0, -1, 2, -2, 0.5, -0.5])

    def by_episode(batch, _, values):
        return advantages.numpy()[batch.episode_N], values

    metrics, gradients = update(learner, rows, by_episode)
    assert 0 < metrics["policy/clipped"] < 1 and len(gradients) == 2

    model, old = small_model(), None
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for gradient in gradients:
        by_row = [plain_scores(model, row, 0.7)[0] for row in rows]
        new = [torch.cat(by_row[n : n + 2]) for n in range(0, len(rows), 2)]
        old = old or [logprobs.detach() for logprobs in new]
        for logprobs, before, advantage in zip(new, old, advantages, strict=True):
            if loss == "gspo":
                ratio = (logprobs - before).mean().exp()
                gain = torch.minimum(ratio * advantage, ratio.clamp(0.95, 1.1) * advantage)
            else:
                weights = (logprobs - before).exp().clamp(max=1.1).detach()
                gain = (weights * advantage * logprobs).mean()
            (-gain / len(new)).backward()
        torch.testing.assert_close(gradient, flat_gradient(model), atol=2e-4, rtol=1e-3)
        adamw.step()
        adamw.zero_grad()


def test_the_loss_is_a_mean_over_tokens_not_over_micro_batches():
    rows = [make_row(0, [2, 3], [0, 1]), make_row(1, [4] * 6, [0] + [1] * 5)]
    advantages = np.array([-6.0, 0, 0, 0, 0, 0])
    learner = make_learner("update.micro_batch_tokens=1")
    assert update(learner, rows, lambda _, __, values: (advantages, values))[0]["policy/loss"] == 1


@pytest.mark.parametrize("critic", ["own", "shared"])
def test_a_value_is_read_just_before_its_token_and_learns_its_return(critic):
    rows, seen = random_rows(1, count=3), []
    learner = make_learner("loss.entropy=0", "loss.value_clip=0.5", critic=critic)
    hidden = [
        small_model().model(torch.tensor(r.ids)[None])[0][0, :-1][r.loss_mask[1:]] for r in rows
    ]
    expected = (
        learner.networks.critic.head(torch.layer_norm(torch.cat(hidden), [32]))
        .detach()
        .numpy()[:, 0]
    )

    def fixed_returns(batch, _, values_N):
        seen.append(values_N)
        return np.zeros(len(batch)), np.full(len(batch), 2.0)

    losses = [update(learner, rows, fixed_returns)[0]["value/loss"] for _ in range(12)]
    assert seen[0] == pytest.approx(expected, abs=1e-4)
    assert losses[-1] < losses[0] / 2


def test_later_mini_batches_are_compared_with_the_pre_update_policy():
    rows = random_rows(2)
    learner = make_learner("update.mini_batch_episodes=5")
    before = learner.logprobs(make_batch(rows), Sampling(0.7))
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
    learner.networks.policy.backbone.register_forward_hook(lambda *_: calls.append(1))
    update(learner, random_rows(0))
    assert len(calls) == 1


@pytest.mark.parametrize("rows", [[], [make_row(0, [2, 3], [0, 0])], "infinite"])
def test_an_empty_batch_or_an_infinite_gradient_changes_nothing(rows):
    learner = make_learner(critic="own")
    before = copy.deepcopy(learner.networks.policy.state_dict())
    if rows == "infinite":
        metrics, _ = update(learner, random_rows(0), lambda _, __, v: (v + np.inf, v + np.inf))
        assert metrics["learner/skipped_steps"] == 2
    else:
        metrics, gradients = update(learner, rows)
        assert (metrics["learner/trained_tokens"], gradients) == (0, [])
    torch.testing.assert_close(learner.networks.policy.state_dict(), before, atol=0, rtol=0)
    assert not any(optimizer.adamw.state for optimizer in learner.optimizers.values())


def test_frozen_weights_stay_as_they_are():
    learner = make_learner("actor={freeze_embeddings: true, frozen_layers: 1}")
    update(learner, random_rows(0))
    for name, weight in small_model().state_dict().items():
        frozen = any(part in name for part in ("embed", "lm_head", "layers.0"))
        assert torch.equal(learner.networks.policy.model.state_dict()[name], weight) == frozen, name
    with pytest.raises(UsageError, match="has 2 layers"):
        make_learner("actor={freeze_embeddings: true, frozen_layers: 2}")


def test_gradient_clipping_and_weight_decay():
    metrics, [gradient] = update(make_learner("actor.max_grad_norm=0.01"), random_rows(0))
    assert gradient.norm().item() == pytest.approx(0.01, rel=1e-3)
    assert metrics["policy/grad_norm"] > 0.1
    learner = make_learner("actor.weight_decay=10", "loss.entropy=0")
    update(learner, random_rows(0), lambda _, __, values: (values, values))
    torch.testing.assert_close(
        learner.networks.policy.output_layer.weight, 0.9 * small_model().lm_head.weight
    )


def test_the_learning_rate_rises_and_falls():
    def rates(**settings):
        return [learning_rate(step, 10, ActorSettings(lr=1, **settings)) for step in range(1, 11)]

    assert rates(warmup_steps=3, decay_share=0.4) == [0.25, 0.5, 0.75, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]
    assert rates(decay="cosine", decay_share=0.2, final_lr_share=0.2)[-3:] == pytest.approx(
        [1, 0.8, 0.4]
    )
    assert set(rates()) == {1}


def test_kl_goes_into_the_reward_or_into_the_loss():
    rows, seen = random_rows(0), []
    learner = make_learner(
        "kl.reward_coef=0.01", "kl.loss_coef=1", "kl.loss_estimator=k2", "loss.entropy=0"
    )
    batch, reference = make_batch(rows), small_model()
    reference.lm_head.weight.data.mul_(0.5)
    model, fixed = small_model(), models.plain_logprobs(reference, rows, 0.7)
    gaps = torch.cat([plain_scores(model, row, 0.7)[0] for row in rows]) - torch.tensor(fixed)
    _, [gradient] = update(learner, rows, lambda _, rewards, v: (seen.append(rewards), (v, v))[1])
    assert seen[0] == pytest.approx(batch.rewards_N - 0.01 * gaps.detach().numpy(), abs=1e-5)
    (gaps**2 / 2).mean().backward()
    torch.testing.assert_close(gradient, flat_gradient(model), atol=2e-4, rtol=1e-3)
    assert make_learner().networks.reference is None


def test_importance_weights_are_truncated():
    rows = [make_row(0, [2, 3, 4], [0, 1, 1])]
    learner = make_learner("loss.importance_cap=2")
    rows[0].logprobs[1:] = learner.logprobs(make_batch(rows), Sampling(0.7)) - np.log([0.5, 9])
    metrics, _ = update(learner, rows, lambda _, __, values: (values - 1, values))
    assert metrics["policy/loss"] == pytest.approx((0.5 + 2) / 2)


def test_the_critic_warms_up_alone():
    learner = make_learner("update.critic_warmup=1", critic="shared")
    assert [len(update(learner, random_rows(0), step=step)[1]) for step in (1, 2)] == [1, 2]


def test_an_episode_without_loss_is_scored_but_not_trained_on():
    rows = random_rows(0, count=3)

    def ones(batch, _, values):
        return values + 1, values

    metrics, found = update(make_learner(), rows, ones, has_loss=[True, False, True])
    torch.testing.assert_close(
        found, update(make_learner(), rows[::2], ones)[1], atol=1e-5, rtol=1e-4
    )
    metrics, found = update(make_learner(), rows, has_loss=[False] * 3)
    assert found == [] and metrics["logprob_gap"] > 0


@pytest.mark.parametrize("most", [150, 0])
def test_a_pass_that_runs_out_of_memory_is_split_and_tried_again(most):
    rows, learner = random_rows(4), make_learner(critic="own")

    def limited(module, inputs, hidden):
        if len(hidden) > most and torch.is_grad_enabled():  # After the policy's backward pass.
            raise torch.OutOfMemoryError

    learner.networks.critic.backbone.register_forward_hook(limited)
    if most:
        expected = update(make_learner(critic="own"), rows)[1]
        torch.testing.assert_close(update(learner, rows)[1], expected, atol=1e-5, rtol=1e-4)
        assert learner.passes.budget < 4096
    else:
        with pytest.raises(RunError, match="out of memory"):
            update(learner, rows)


def test_offloading_changes_nothing(device):
    learners = [make_learner(policy=small_policy(device), critic="own") for _ in range(2)]
    for _ in range(2):
        learners[0].move(offloaded=True)
        assert learners[0].networks.policy.backbone.device.type == "cpu"
        learners[0].move(offloaded=False)
        one, other = (update(learner, random_rows(0))[0] for learner in learners)
    assert one == pytest.approx(other, rel=1e-3, abs=1e-4)


def test_what_stands_at_a_masked_position_never_reaches_the_loss():
    rows = random_rows(0)
    for row in rows:
        row.logprobs[~row.loss_mask] = row.rewards[~row.loss_mask] = -np.inf
    learner = make_learner()
    metrics = models.update_on(learner, rows)
    assert metrics["policy/grad_norm"] > 0 and np.isfinite(list(metrics.values())).all()


@pytest.mark.parametrize("weight", [0, 0.5])
def test_a_shared_critic_trains_the_policy_with_its_weight(weight):
    rows = random_rows(1, count=3)
    own = (
        "loss={entropy: 0, value_clip: 99}",
        f"critic={{hidden: 8, sees_progress: false, policy_weight: {weight}}}",
    )
    learner = make_learner(*own, critic="shared")
    critic, model = copy.deepcopy(learner.networks.critic), small_model()
    _, gradients = update(learner, rows, lambda _, __, values: (0 * values, 0 * values + 2))

    states = [model.model(torch.tensor(r.ids)[None])[0][0, :-1][r.loss_mask[1:]] for r in rows]
    states = torch.cat(states)
    values = critic(states, torch.arange(len(states)))
    (0.5 * (values - 2) ** 2).mean().backward()
    model.lm_head.weight.grad = torch.zeros_like(model.lm_head.weight)
    expected = [weight * flat_gradient(model), flat_gradient(critic)]
    torch.testing.assert_close(gradients, expected, atol=2e-4, rtol=1e-3)


def test_a_hidden_layer_lets_the_critic_fit_what_a_linear_head_cannot():
    states = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
    returns = (states[:, 0] * states[:, 1]).sign()

    def error(hidden):
        critic = Critic(None, 8, hidden)
        adam = torch.optim.Adam(critic.parameters(), lr=1e-2)
        for _ in range(200):
            loss = (critic(states, torch.arange(256)) - returns).square().mean()
            loss.backward()
            adam.step()
            adam.zero_grad()
        return loss.item()

    assert error(64) < 0.3 and error(0) > 0.9


def test_turn_level_ppo_trains_the_critic_only_where_a_turn_starts():
    rows = [make_row(0, [2, 3, 4, 5], [0, 1, 1, 1]), make_row(1, [2, 4], [0, 1])]
    learner = make_learner("advantage.estimator=turn_gae", critic="own")
    learner.networks.critic.head.weight.data.zero_()
    returns = np.array([2.0, 9, 9, 4])
    assert update(learner, rows, lambda *_: (returns, returns))[0]["value/loss"] == (2 + 8) / 2
