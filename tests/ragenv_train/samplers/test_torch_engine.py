import asyncio
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from ragenv.rollout import Request, Sampling, Stop
from ragenv_train.models.weights import plain_weights
from ragenv_train.samplers.prepacking import Prepacked
from ragenv_train.samplers.torch_engine import TorchEngine
from tests.models import make_batch, make_learner, plain_logprobs, small_model, small_policy
from tests.scripted import BARE, run, sokoban

FREE = {"max_reply_tokens": 6}
RESTRICTED = {**BARE, "restrict_actions": True}
WARM = Sampling(0.7)
REQUEST = Request((5, 6, 7), max_tokens=8, sampling=Sampling(), seed=0, end_ids=frozenset())


def play(tokenizer, policy, context=FREE, seed=0, sampling=WARM, **options):
    sampler = TorchEngine(policy, tokenizer.decode, **options)
    turn = {"max_turns": 3, "max_actions": 3}
    return run(
        tokenizer,
        sampler,
        sokoban(),
        context=context,
        turn=turn,
        seed=seed,
        groups=2,
        group_size=4,
        sampling=sampling,
    )


def sample(sampler, requests):
    async def together():
        return await asyncio.gather(*map(sampler.sample, requests))

    return asyncio.run(together())


def sampled_logprobs(rows):
    return np.concatenate([row.logprobs[row.sampled] for row in rows])


def replies(episodes):
    return [tuple(turn.reply.ids for turn in episode.turns) for episode in episodes]


def with_logits(logits):
    """A policy whose logits are the same after every prompt."""
    policy = small_policy()
    layer = policy.output_layer
    layer.weight.data.zero_()
    layer.bias = torch.nn.Parameter(torch.full((layer.out_features,), -1e4))
    for id, logit in logits.items():
        layer.bias.data[id] = logit
    return policy


@pytest.mark.parametrize("context", [FREE, RESTRICTED, {**FREE, "history_window": 2}])
@pytest.mark.parametrize(
    "config", [{}, {"kind": "mistral", "sliding_window": 9}, {"kind": "bloom"}]
)
def test_logprobs_are_those_of_plain_transformers(tokenizer, device, context, config):
    _, rows, _ = play(tokenizer, small_policy(device, **config), context)
    expected = plain_logprobs(small_model(device=device, **config), rows, 0.7)
    assert sampled_logprobs(rows) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    "options", [{"max_replies": 3}, {"cache_tokens": 50}, {"tokens_per_pass": 1}]
)
def test_batching_and_eviction_do_not_change_the_replies(tokenizer, device, options):
    expected, rows, _ = play(tokenizer, small_policy(device))
    episodes, other_rows, _ = play(tokenizer, small_policy(device), **options)
    assert replies(episodes) == replies(expected)
    assert sampled_logprobs(other_rows) == pytest.approx(sampled_logprobs(rows), abs=1e-4)


def test_a_prefix_is_computed_once_across_members_and_turns(tokenizer):
    policy, computed = small_policy(), []
    policy.backbone.register_forward_hook(lambda _, __, hidden: computed.append(len(hidden)))
    _, rows, _ = play(tokenizer, policy)
    assert sum(computed) == len(
        {tuple(row.ids[:n]) for row in rows for n in range(1, len(row.ids))}
    )


def test_members_share_a_board_but_not_a_random_stream(tokenizer):
    first, again, other = (play(tokenizer, small_policy(), seed=seed)[0] for seed in (5, 5, 6))
    assert len({episode.task_id for episode in first[:4]}) == 1
    assert first == again
    assert len({*replies(first), *replies(other)}) == 16


def test_restricted_replies_are_always_valid(tokenizer):
    episodes, *_ = play(tokenizer, small_policy(), RESTRICTED)
    outcomes = [turn.outcome for episode in episodes for turn in episode.turns]
    assert {outcome.penalty for outcome in outcomes} == {0}
    assert {len(outcome.proposed) for outcome in outcomes} == {1, 2, 3}


def test_tokens_follow_the_distribution_at_their_temperature(tokenizer):
    sampler = TorchEngine(with_logits({3: 2, 4: 0}), tokenizer.decode)
    requests = [
        replace(REQUEST, max_tokens=1, seed=seed, sampling=Sampling(temperature))
        for seed in range(2000)
        for temperature in (0.5, 1)
    ]
    drawn = sample(sampler, requests)
    assert max(reply.logprobs[0] for reply in drawn[::2]) == pytest.approx(-0.0181, abs=1e-4)
    assert Counter(reply.ids for reply in drawn[::2])[4,] == pytest.approx(36, abs=20)
    assert Counter(reply.ids for reply in drawn[1::2])[4,] == pytest.approx(238, abs=45)


@pytest.mark.parametrize(
    ("change", "length", "stop"),
    [
        ({}, 8, Stop.LENGTH),
        ({"stop_strings": ("no", "boxboxb")}, 3, Stop.STOP_STRING),
        ({"stop_strings": ("boxbox",), "max_tokens": 2}, 2, Stop.STOP_STRING),
        ({"end_ids": "box"}, 1, Stop.END_TOKEN),
    ],
)
def test_stopping(tokenizer, change, length, stop):
    [box] = tokenizer.encode("box")
    change = {"end_ids": {box}} if "end_ids" in change else change
    [reply] = sample(
        TorchEngine(with_logits({box: 0}), tokenizer.decode), [replace(REQUEST, **change)]
    )
    assert (reply.ids, reply.stop) == ((box,) * length, stop)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_after_an_update_it_equals_a_cold_sampler(tokenizer, device, dtype, monkeypatch):
    monkeypatch.setattr("ragenv_train.samplers.prepacking._MIN_FP32_WEIGHTS", 0)
    policy = small_policy(device, dtype)
    sampler = TorchEngine(policy.sampling_copy(), tokenizer.decode)
    before = sample(sampler, [REQUEST])
    policy.model.model.layers[0].self_attn.v_proj.weight.data.mul_(-2)
    sampler.load(plain_weights(policy.model))
    cold = sample(TorchEngine(policy.sampling_copy(), tokenizer.decode), [REQUEST])
    assert sample(sampler, [REQUEST]) == cold != before
    assert {weight.dtype for weight in policy.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("sampling", "drawn"),
    [
        (Sampling(top_k=2), {3: -0.3133, 4: -1.3133}),
        (Sampling(top_p=0.7), {3: -0.3133, 4: -1.3133}),
        (Sampling(top_p=0.7, top_k=2), {3: 0}),
        (Sampling(0.5, top_p=0.8), {3: 0}),
        (Sampling(0), {3: -0.4076}),
    ],
)
def test_top_k_top_p_and_greedy(tokenizer, sampling, drawn):
    sampler = TorchEngine(with_logits({3: 2, 4: 1, 5: 0}), tokenizer.decode)
    requests = [replace(REQUEST, max_tokens=1, seed=seed, sampling=sampling) for seed in range(99)]
    found = {reply.ids[0]: reply.logprobs[0] for reply in sample(sampler, requests)}
    assert found == pytest.approx(drawn, abs=1e-4)


@pytest.mark.parametrize("context", [FREE, RESTRICTED])
@pytest.mark.parametrize("sampling", [Sampling(0.7, 0.8), Sampling(1, 0.9, 3), Sampling(0)])
def test_the_learner_scores_the_same_truncated_distribution(tokenizer, device, context, sampling):
    policy = small_policy(device)
    _, rows, _ = play(tokenizer, policy, context, sampling=sampling)
    found = make_learner(policy).logprobs(make_batch(rows), sampling)
    assert found == pytest.approx(sampled_logprobs(rows), abs=2e-4)


def test_a_broken_model_raises_in_every_caller(tokenizer):
    sampler = TorchEngine(with_logits({3: np.nan}), tokenizer.decode, max_replies=1)
    with pytest.raises(FloatingPointError, match="not finite"):
        sample(sampler, [REQUEST] * 3)


@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_prepacked_matrices_give_the_plain_products_and_leave_the_layer_trainable(dtype, gap):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(256, 512).to(dtype), torch.randn(1, 5, 256).to(dtype)
    expected = layer(rows).detach()
    with torch.inference_mode(), Prepacked(layer):
        torch.testing.assert_close(layer(rows), expected, atol=gap, rtol=0)
    layer(rows).sum().backward()
    assert layer.weight.grad.abs().sum() > 0
