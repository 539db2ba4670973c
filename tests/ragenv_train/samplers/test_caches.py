"""The torch sampler's caches: right under pressure, bounded, and cheap per token."""

import asyncio
import logging
from unittest.mock import patch

import numpy as np
import pytest
import torch

from ragenv.errors import RunError
from ragenv.rollout import Request, Sampling
from ragenv_train.models.layout import TreeLayout, lay_out
from ragenv_train.models.store import KeyValueStore
from ragenv_train.samplers.torch_engine import TorchEngine
from tests.models import small_model, small_policy

HYBRID = {"kind": "lfm2", "layer_types": ["conv", "full_attention"]}
MODELS = [{}, {"kind": "mistral", "sliding_window": 9}, HYBRID]


class Pairs:
    """A grammar of 12 tokens, in which every choice forces the token after it."""

    def allowed(self, ids):
        if len(ids) == 12:
            return ()
        return (ids[-1] + 1,) if len(ids) % 2 else (10, 20, 30)


def play(engine, seed, episodes=10, turns=3, longest_reply=45):
    """Episodes in groups, of uneven lengths and paces. Returns each turn's request and reply."""

    async def episode(number):
        rng = np.random.default_rng([seed, number])
        prompt = (*range(2, 20), *np.random.default_rng(number // 4).integers(2, 99, 9).tolist())
        played = []
        for _ in range(turns):
            grammar = Pairs() if rng.random() < 0.2 else None
            sampling = Sampling(float(rng.choice([0.05, 1])))  # Cold replies coincide.
            length = int(rng.integers(1, longest_reply))
            request = Request(
                prompt, length, sampling, int(rng.integers(1e9)), frozenset(), grammar=grammar
            )
            reply = await engine.sample(request)
            played.append((request, reply))
            prompt += (*reply.ids, *rng.integers(2, 99, rng.integers(0, 9)).tolist())
            for _ in range(rng.integers(0, 6)):
                await asyncio.sleep(0)
        return played

    async def together():
        return await asyncio.gather(*map(episode, range(episodes)))

    return [turn for played in asyncio.run(together()) for turn in played]


@torch.no_grad()
def assert_plain_logprobs(model, turns):
    for request, reply in turns:
        logits = model(torch.tensor([request.prompt_ids + reply.ids]), use_cache=False).logits[0]
        logits = logits[len(request.prompt_ids) - 1 : -1] / request.sampling.temperature
        for row, allowed in zip(logits, reply.allowed or (), strict=False):
            row[[id for id in range(len(row)) if id not in allowed]] = -np.inf
        expected = logits.log_softmax(-1)[range(len(logits)), reply.ids]
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def ask(engine, count, prompt_length, reply_length):
    prompt = tuple(np.random.default_rng(0).integers(2, 99, prompt_length).tolist())
    requests = [Request(prompt, reply_length, Sampling(), n, frozenset()) for n in range(count)]

    async def together():
        return await asyncio.gather(*map(engine.sample, requests))

    return asyncio.run(together())


def count_tokens(policy):
    """A list that gets the number of tokens in each pass."""
    counts = []
    embeddings = policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    return counts


@pytest.mark.parametrize("config", MODELS)
@pytest.mark.parametrize(("seed", "limit"), [(0, 65_536), (1, 700), (2, 250)])
def test_any_mix_of_requests_gets_plain_logprobs_at_any_limit(tokenizer, config, seed, limit):
    engine = TorchEngine(small_policy(**config), tokenizer.decode, cache_tokens=limit)
    assert_plain_logprobs(small_model(**config), play(engine, seed, episodes=8))


def test_the_tree_and_its_copies_stay_within_the_limit(tokenizer):
    engine = TorchEngine(small_policy(), tokenizer.decode, cache_tokens=900)
    stored, copied = [], []
    write = KeyValueStore.write

    def measured(store, name, first, rows):
        buffer = write(store, name, first, rows)
        stored.append(len(buffer))
        if (plan := engine._cache._plan) and plan.replies > 1:
            copied.append(plan.tokens)
        return buffer

    with patch.object(KeyValueStore, "write", measured):
        turns = play(engine, 3, episodes=24, longest_reply=20)
    assert sum(len(reply.ids) for _, reply in turns) > 700
    assert max(stored) == 900
    assert 0 < max(copied) <= 300


def test_rows_stay_within_the_limit(tokenizer):
    policy, sizes = small_policy(**HYBRID), []
    engine = TorchEngine(policy, tokenizer.decode, cache_tokens=200)
    policy.backbone.model.register_forward_pre_hook(
        lambda _, __, given: sizes.append(given["attention_mask"].numel()), with_kwargs=True
    )
    assert [len(reply.ids) for reply in ask(engine, 12, 20, 20)] == [20] * 12
    assert 100 < max(sizes) <= 200


@pytest.mark.parametrize("config", MODELS)
def test_long_prompts_are_computed_a_pass_at_a_time(tokenizer, config):
    policy = small_policy(**config)
    engine = TorchEngine(policy, tokenizer.decode, tokens_per_pass=16)
    counts = count_tokens(policy)
    assert_plain_logprobs(small_model(**config), play(engine, 7, episodes=5, longest_reply=6))
    assert 10 < max(counts) <= 16


def test_an_eviction_keeps_the_history_of_episodes_under_way(tokenizer):
    totals = []
    for limit in (65_536, 900):
        counts = count_tokens(policy := small_policy())
        engine = TorchEngine(policy, tokenizer.decode, cache_tokens=limit)
        play(engine, 4, episodes=4, turns=8, longest_reply=12)
        play(engine, 5, episodes=4, turns=8, longest_reply=12)
        play(engine, 6, episodes=4, turns=8, longest_reply=12)
        totals.append(sum(counts))
    assert totals[0] > 900
    assert totals[1] < totals[0] * 1.15


def test_a_token_plans_nothing_and_copies_only_its_own_keys(tokenizer):
    engine = TorchEngine(small_policy(), tokenizer.decode)
    gathered = []
    with_ancestors = TreeLayout.with_ancestors

    def measured(layout, name, rows):
        gathered.append(layout.keys.numel())
        return with_ancestors(layout, name, rows)

    with (
        patch("ragenv_train.samplers.decoding.lay_out", wraps=lay_out) as plans,
        patch.object(TreeLayout, "with_ancestors", measured),
    ):
        ask(engine, 8, 300, 65)
    assert plans.call_count == 2
    per_pass = gathered[::4]  # Two layers, each with keys and values.
    assert len(per_pass) == 65
    assert sorted(per_pass)[-4] < 16  # All but the prompt and each plan's first token.


@pytest.mark.parametrize("config", [HYBRID, {"kind": "mamba"}, {"kind": "bloom"}])
def test_a_model_that_does_not_pack_computes_each_token_once(tokenizer, config):
    policy = small_policy(**config)
    engine = TorchEngine(policy, tokenizer.decode)
    counts = count_tokens(policy)
    ask(engine, 4, 50, 10)
    assert counts == [50] + [4] * 9


def test_a_model_whose_cache_is_wrong_is_named_and_sampled_without_it(tokenizer, caplog):
    def mixing_model():
        model = small_model()
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))
        return model

    with patch("tests.models.small_model", lambda **_: mixing_model()):
        engine = TorchEngine(small_policy(), tokenizer.decode)
    assert "The cache of LlamaForCausalLM" in caplog.text
    assert_plain_logprobs(mixing_model(), play(engine, 0, episodes=3, longest_reply=6))


def run_out_of_memory(module, above):
    def check(_, inputs):
        if inputs[0].shape[:-1].numel() > above:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    module.register_forward_pre_hook(check)


@pytest.mark.parametrize("config", [{}, HYBRID])
@pytest.mark.parametrize("place", ["second layer", "output layer"])
def test_running_out_of_memory_changes_no_reply(tokenizer, caplog, config, place):
    expected = ask(TorchEngine(small_policy(**config), tokenizer.decode), 16, 5, 8)
    policy = small_policy(**config)
    engine = TorchEngine(policy, tokenizer.decode)
    second_layer = policy.model.model.layers[1].self_attn.q_proj
    run_out_of_memory(policy.output_layer if place == "output layer" else second_layer, above=12)
    with caplog.at_level(logging.WARNING):
        found = ask(engine, 16, 5, 8)
    assert "Out of memory" in caplog.text
    assert [reply.ids for reply in found] == [reply.ids for reply in expected]


def test_a_reply_that_cannot_fit_alone_is_an_error(tokenizer):
    policy = small_policy()
    run_out_of_memory(policy.output_layer, above=0)
    with pytest.raises(RunError, match="sampler is out of memory"):
        ask(TorchEngine(policy, tokenizer.decode), 2, 5, 8)
