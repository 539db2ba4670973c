"""Self-imitation and distillation: learning from something other than advantages of rewards."""

import dataclasses

import numpy as np
import pytest
import torch

from ragenv import UsageError
from ragenv_train.config.algorithm import ImitationSettings
from ragenv_train.learner.imitation import Imitation, worth_imitating
from ragenv_train.models.tiny import tiny_model, tiny_tokenizer
from tests.models import (
    make_batch,
    make_learner,
    plain_scores,
    random_rows,
    save_model,
    small_model,
    small_policy,
    update_on,
)
from tests.runs import call_train, metrics
from tests.selecting import scored, select


@pytest.fixture
def episodes(tokenizer):
    """Three groups, whose replies are the digits from 0 to 5. Only 2, 3 and 5 win."""
    played = scored(tokenizer, [5, 1, 1, 2, 9, 1])
    return [dataclasses.replace(each, success=n in (2, 3, 5)) for n, each in enumerate(played)]


def replies(tokenizer, batches):
    return [tokenizer.decode(batch.ids_N, skip_special_tokens=True) for batch in batches]


def test_only_wins_are_imitated(episodes):
    assert worth_imitating(episodes, "won") == [episodes[n] for n in (2, 3, 5)]
    assert worth_imitating(episodes, "best") == [episodes[n] for n in (3, 5)]


def test_without_replay_each_win_is_imitated_once(tokenizer, episodes):
    imitation = Imitation(ImitationSettings(weight=1, episodes="won"), seed=0)
    found = replies(tokenizer, imitation.batches(episodes, step=1, mini_batches=2))
    assert len(found) == 2 and sorted("".join(found)) == ["2", "3", "5"]
    assert imitation.batches(episodes[:2], step=2, mini_batches=2) == []


def test_replay_keeps_the_latest_wins(tokenizer, episodes):
    settings = ImitationSettings(weight=1, alone=True, episodes="won", replay=2, updates=3)
    imitation = Imitation(settings, seed=0)
    assert imitation.batches(episodes[:2], step=1, mini_batches=0) == []
    imitation.batches(episodes, step=2, mini_batches=0)
    found = replies(tokenizer, imitation.batches(episodes[:2], step=3, mini_batches=0))
    assert list(map(len, found)) == [16] * 3 and set("".join(found)) == {"3", "5"}


@pytest.mark.parametrize("beside_ppo", [False, True])
def test_the_likelihood_joins_the_gradient_with_its_weight(beside_ppo):
    rows, found = random_rows(0, count=4), []
    own = ("advantage.estimator=grpo", "loss.entropy=0", "actor.max_grad_norm=1e9")
    learner = make_learner(
        small_policy(), "imitation={weight: 0.3, entropy: 0.2}", "train.temperature=0.7", *own
    )
    weights = list(learner.networks.policy.parameters())
    adamw = learner.optimizers["policy"].adamw
    adamw.register_step_pre_hook(
        lambda *_: found.append([weight.grad.clone() for weight in weights])
    )
    logged = update_on(
        learner, rows, 1, lambda _, __, v: (v - 1, v), [beside_ppo] * 4, [make_batch(rows[:2])]
    )

    model = small_model()
    logprobs, entropies = zip(*(plain_scores(model, row, 0.7) for row in rows), strict=True)
    likelihood = -torch.cat(logprobs[:2]).mean()
    imitation = likelihood - 0.2 * torch.cat(entropies[:2]).mean()
    (0.3 * imitation + beside_ppo * torch.cat(logprobs).mean()).backward()
    torch.testing.assert_close(found, [[w.grad for w in model.parameters()]], atol=2e-4, rtol=1e-3)
    assert logged["imitation/loss"] == pytest.approx(likelihood.item(), abs=1e-4)


def test_imitation_alone_needs_a_weight(tmp_path):
    with pytest.raises(UsageError, match="Set weight=1"):
        call_train(tmp_path, {"imitation.alone": True})


def test_the_teacher_shifts_each_advantage(tokenizer):
    episodes = scored(tokenizer, [1, 0])  # The sampler's log-probs are -0.01 and -0.02.
    teacher = np.array([-1, -0.02, -0.01, -3])
    own = ("advantage={estimator: grpo, divide_by_std: false}", "distill={teacher: tiny, coef: 2}")
    _, advantages, _ = select(tokenizer, episodes, *own, teacher=teacher)
    assert advantages == pytest.approx([0.5 - 2 * 0.99, 0.5, -0.5, -0.5 - 2 * 2.98])


def test_a_student_comes_to_play_like_its_teacher_with_no_reward(tmp_path):
    teacher = tiny_model(1)
    teacher.lm_head.weight.data.mul_(3)
    settings = {
        "distill.teacher": save_model(teacher, tmp_path / "teacher"),
        "advantage.estimator": "none",
        "train": {"groups": 4, "group_size": 16},
        "turn.max_turns": 1,
        "filter.ratio": 1,
        "loss.entropy": 0,
        "actor.lr": 1e-3,
    }
    call_train(tmp_path / "run", settings, model="micro", steps=12)
    divergences = [line["distill/kl"] for line in metrics(tmp_path / "run")[1:]]
    assert np.mean(divergences[-3:]) < divergences[0] / 3
    assert b"teacher." not in next((tmp_path / "run").glob("checkpoints/*/rank-0*")).read_bytes()


def test_a_teacher_with_another_vocabulary_is_refused(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(save_model(small_model(vocab_size=600), tmp_path / "student"))
    with pytest.raises(UsageError, match="another vocabulary"):
        call_train(tmp_path / "run", {"distill.teacher": "tiny"}, model=tmp_path / "student")
