"""However a mini-batch is cut into passes and shared among ranks, its gradient is the same."""

import dataclasses
import functools
import random
from unittest.mock import patch

import pytest
import torch

from ragenv.rollout import Sampling
from ragenv_train.learner import optimise
from ragenv_train.learner.ranks import Ranks
from tests.models import (
    make_batch,
    make_learner,
    make_row,
    random_rows,
    small_model,
    small_policy,
    update_on,
)

CHOICES = (
    [f"advantage.estimator={name}" for name in ("gae", "turn_gae", "bi_level_gae", "grpo", "rloo")],
    [f"loss.policy={name}" for name in ("ppo", "turn_ppo", "gspo", "cispo")],
    [f"loss.aggregation={name}" for name in ("token-mean", "seq-mean-token-mean")],
    ["kl.reward_coef=0", "kl.reward_coef=0.3", "kl.loss_coef=0.2"],
    ["train.top_p=1", "train.top_k=3", "train.top_p=0.5"],
    ["critic.backbone=own", "critic={backbone: shared, hidden: 8, policy_weight: 0.5}"],
    ["imitation.weight=0", "imitation.weight=0.3"],
)
# With a large epsilon, AdamW's step follows the gradient's size, and does not blow up its rounding.
OPTIMISER = "{lr: 1e-2, eps: 1e-1, max_grad_norm: 1e9}"


@dataclasses.dataclass(frozen=True)
class Peek(Ranks):
    """Hands out the passes of one rank among several, and needs no other process."""

    def sum(self, values):
        return values


def accumulate_on_ranks(accumulate, size, learner, *batches):
    """What FSDP does, in one process: each rank computes its share, and the gradients are averaged."""
    alone, results = learner.ranks, []
    learner.passes.kept = None
    for rank in range(size):
        learner.ranks = learner.passes.ranks = Peek(alone.device, rank, size)
        results.append(accumulate(learner, *batches))
    learner.ranks = learner.passes.ranks = alone
    for optimizer in learner.optimizers.values():
        for weight in optimizer.weights.values():
            weight.grad /= size
    return sum(logprobs for logprobs, _ in results), results[0][1]


def gradients(settings, rows, packed=True, tokens=4096, ranks=1):
    """The gradient of each optimiser step of two epochs, for the policy and for any critic."""
    own = (
        f"actor={OPTIMISER}",
        f"critic={OPTIMISER}",
        f"update={{epochs: 2, micro_batch_tokens: {tokens}}}",
    )
    learner, found = make_learner(small_policy(packed=packed), *own, *settings), []
    if reference := learner.networks.reference:
        reference.output_layer.weight.data.mul_(0.5)
    if critic := learner.networks.critic:
        critic.head.weight.data.copy_(torch.linspace(-0.3, 0.3, 32))

    def record(adamw, *_):
        found.append(
            torch.cat([weight.grad.flatten() for weight in adamw.param_groups[0]["params"]])
        )

    for optimizer in learner.optimizers.values():
        optimizer.adamw.register_step_pre_hook(record)
    imitated = [make_batch(rows[:4])] * 2 if learner.settings.imitation.weight else []
    with patch.object(
        optimise, "_accumulate", functools.partial(accumulate_on_ranks, optimise._accumulate, ranks)
    ):
        update_on(learner, rows, imitated=imitated)
    return found


@pytest.mark.parametrize("seed", range(16))
def test_batching_never_changes_the_gradient(seed):
    rng = random.Random(seed)
    settings = [rng.choice(options) for options in CHOICES]
    # Each episode has two rows, and so two turns.
    rows = [dataclasses.replace(row, episode=n // 2) for n, row in enumerate(random_rows(seed))]
    whole = gradients(settings, rows)
    cut = gradients(
        settings, rows, rng.random() < 0.7, rng.choice([1, 100, 200]), rng.choice([1, 2, 5])
    )
    errors = [(one - other).norm() / other.norm() for one, other in zip(cut, whole, strict=True)]
    assert all(error < 1e-3 for error in errors), (settings, errors)


def test_a_token_outside_the_kept_set_is_scored_among_that_set_and_itself_alone():
    logits = small_model()(torch.tensor([[2, 3]])).logits[0, -1].detach()
    first, second, third, fourth = logits.topk(4).indices.tolist()
    rows = [make_row(n, [2, 3, token], [0, 0, 1]) for n, token in enumerate([first, third, fourth])]
    found = make_learner(small_policy()).logprobs(make_batch(rows), Sampling(top_k=2))
    among = ([first, second], [third, first, second], [fourth, first, second])
    assert found == pytest.approx([logits[ids].log_softmax(0)[0].item() for ids in among], abs=1e-4)
