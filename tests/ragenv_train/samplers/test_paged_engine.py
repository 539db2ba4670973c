"""The paged engine against the plain one. Without a GPU, the kernels' twins stand in for them."""

import asyncio
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from ragenv.chat.grammar import ActionGrammar
from ragenv.rollout import Request, Sampling, Stop
from ragenv_train.kernels import drawing, paged_attention, paged_cache
from ragenv_train.models.lora import add_adapter
from ragenv_train.models.policy import Policy
from ragenv_train.models.weights import plain_weights
from ragenv_train.samplers.paged.engine import PagedEngine
from ragenv_train.samplers.paged.network import Network
from ragenv_train.samplers.replica import make_engine
from ragenv_train.samplers.torch_engine import TorchEngine
from tests.interpreter import KERNEL_DEVICE
from tests.models import run_settings, small_model, small_policy
from tests.ragenv_train.samplers.test_torch_engine import REQUEST, sample, with_logits

pytestmark = pytest.mark.usefixtures("twins")

GRAMMAR = ActionGrammar(((5,), (6, 7, 8)), ((9, 5), (9, 6, 7, 8)), limit=3, end_id=0)
SAMPLINGS = [Sampling(0.7), Sampling(0), Sampling(1, top_k=5), Sampling(0.8, top_p=0.6)]


def engines(tokenizer, config=(), **limits):
    paged = small_policy(KERNEL_DEVICE, **dict(config))
    plain = small_policy(KERNEL_DEVICE, **dict(config))
    return PagedEngine(paged, tokenizer.decode, longest=32, **limits), TorchEngine(
        plain, tokenizer.decode
    )


def converse(engine, seed, episodes=10, turns=3):
    """Each turn's prompt extends the one before. Episodes share their start, and sample in every way."""
    rng = np.random.default_rng(seed)
    starts = [tuple(rng.integers(2, 99, length).tolist()) for length in (1, 16, 17, 40)]

    async def episode(number):
        own, prompt, replies = np.random.default_rng([seed, number]), starts[number % 4], []
        for _ in range(turns):
            request = Request(
                prompt,
                max_tokens=int(own.integers(1, 22)),
                sampling=SAMPLINGS[own.integers(4)],
                seed=int(own.integers(99)),
                end_ids=frozenset(range(12)) - {5, 6, 7, 8, 9},
                stop_strings=("e",),
                grammar=GRAMMAR if own.random() < 0.25 else None,
            )
            replies.append(await engine.sample(request))
            prompt += replies[-1].ids + tuple(own.integers(2, 99, own.integers(9)).tolist())
        return replies

    async def together():
        return await asyncio.gather(*map(episode, range(episodes)))

    return [reply for replies in asyncio.run(together()) for reply in replies]


def assert_same(found, expected):
    assert [(r.ids, r.stop, r.allowed) for r in found] == [
        (r.ids, r.stop, r.allowed) for r in expected
    ]
    logprobs = [np.concatenate([reply.logprobs for reply in each]) for each in (found, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


@pytest.mark.parametrize(
    ("seed", "limits"),
    list(enumerate([{}, {"cache_tokens": 1}, {"cache_tokens": 200}, {"max_replies": 3}, {"tokens_per_pass": 1}])),
)  # fmt: skip
def test_it_gives_the_plain_engines_replies_under_any_limits(tokenizer, seed, limits):
    paged, plain = engines(tokenizer, **limits)
    expected = converse(plain, seed)
    assert len({reply.stop for reply in expected}) >= 3
    assert_same(converse(paged, seed), expected)


@pytest.mark.parametrize(
    ("config", "is_fused"),
    [
        ({"kind": "qwen2", "tie_word_embeddings": True}, True),
        ({"kind": "qwen3", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, True),
        ({"attention_bias": True, "mlp_bias": True}, True),
        ({"hidden_act": "gelu"}, False),
        ({"kind": "mistral", "sliding_window": 9}, False),
        ({"kind": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}, False),
        ({"kind": "granite", "logits_scaling": 2.0}, False),
        ({"kind": "gpt2"}, False),
    ],
    ids=str,
)  # fmt: skip
def test_model_families(tokenizer, config, is_fused):
    paged, plain = engines(tokenizer, config)
    paged.check()
    assert paged.runner.network.is_fused == is_fused
    assert_same(converse(paged, 0, episodes=4, turns=2), converse(plain, 0, episodes=4, turns=2))


def test_a_reply_that_ends_at_the_models_last_position_is_not_computed_past_it(tokenizer):
    paged, plain = engines(tokenizer, {"kind": "gpt2", "max_position_embeddings": 32})
    requests = [replace(REQUEST, prompt_ids=(5,) * 30, max_tokens=2), REQUEST]
    assert_same(sample(paged, requests), sample(plain, requests))


def test_full_pages_are_computed_once_across_members_and_turns(tokenizer, monkeypatch):
    paged, _ = engines(tokenizer)
    prefilled, prefill = [], paged.runner._prefill
    monkeypatch.setattr(
        paged.runner, "_prefill", lambda x: (prefilled.append(x.shape[1]), prefill(x))
    )
    first = [
        replace(REQUEST, prompt_ids=tuple(range(2, 67)), max_tokens=20, seed=n) for n in range(4)
    ]
    replies = sample(paged, first)
    sample(paged, [replace(r, prompt_ids=r.prompt_ids + reply.ids) for r, reply in zip(first, replies, strict=True)])  # fmt: skip
    assert prefilled == [64, 4 * 16]  # Then each has only the start of its sixth page to compute.


def test_new_weights_with_an_adapter_reach_the_joined_matrices(tokenizer):
    paged, plain = engines(tokenizer, {"kind": "qwen2"})
    before = converse(paged, 0, episodes=2, turns=1)
    trained = small_policy(kind="qwen2", seed=1).model
    add_adapter(trained, run_settings("lora.rank=2").lora, seed=0)
    for name, weight in trained.named_parameters():
        if "lora_B" in name or "bias" in name:
            torch.nn.init.normal_(weight, std=0.2)
    for engine in (paged, plain):
        engine.load(plain_weights(trained))
    after = converse(paged, 0, episodes=2, turns=1)
    assert_same(after, converse(plain, 0, episodes=2, turns=1))
    assert after != before


def test_tokens_past_a_stop_are_dropped(tokenizer):
    [box] = tokenizer.encode("box")
    policy = with_logits({box: 0}).to(KERNEL_DEVICE)
    [reply] = sample(
        PagedEngine(policy, tokenizer.decode), [replace(REQUEST, stop_strings=("boxboxb",))]
    )
    assert (reply.ids, reply.stop) == ((box,) * 3, Stop.STOP_STRING)


def test_a_broken_model_raises(tokenizer):
    engine = PagedEngine(with_logits({3: np.nan}).to(KERNEL_DEVICE), tokenizer.decode)
    with pytest.raises(FloatingPointError, match="not finite"):
        sample(engine, [REQUEST] * 2)


def test_running_out_of_memory_halves_the_cache_and_changes_no_reply(
    tokenizer, monkeypatch, caplog
):
    paged, plain = engines(tokenizer, cache_tokens=2048)
    calls, forward = iter(range(10**6)), Network.__call__

    def fails_twice(*args):
        if next(calls) in (0, 12):
            raise torch.OutOfMemoryError
        return forward(*args)

    monkeypatch.setattr(Network, "__call__", fails_twice)
    assert_same(converse(paged, 1), converse(plain, 1))
    assert "keeps up to 512 tokens" in caplog.text


def test_resting_frees_the_cache(tokenizer):
    paged, _ = engines(tokenizer)
    sample(paged, [REQUEST])
    caches = paged.runner.network.caches._of_layer.values()
    assert sum(cache.rows.numel() for cache in caches) > 65_536
    paged.sleep()
    assert sum(cache.rows.numel() for cache in caches) == 0


def chosen_engine(*overrides, **config):
    settings = run_settings("sampler.engine=torch", "sampler.cache_tokens=512", *overrides)
    return make_engine(settings, lambda: small_policy(**config))


@pytest.mark.usefixtures("fast_paths")
def test_it_is_chosen_unless_the_user_or_the_model_rules_it_out(caplog):
    caplog.set_level(logging.INFO)
    assert type(chosen_engine()) is PagedEngine
    assert "The sampler uses a paged cache, fused layers" in caplog.text
    assert type(chosen_engine("sampler.eager=true")) is TorchEngine
    assert "plain path" not in caplog.text
    assert type(chosen_engine(kind="bloom")) is TorchEngine
    assert "The sampler takes the plain path: the model cannot run on prefix trees." in caplog.text


def fails_to_compile(*_):
    raise RuntimeError("at 12:4:") from OSError("Failed to find C compiler.")


FAULTS = {
    "Failed to find C compiler": (paged_cache, "store", fails_to_compile),
    "Its log-probs differ": (
        paged_attention,
        "attend",
        lambda queries, cache, where, scaling, *_: paged_attention.plain_attend(queries, cache, where, scaling, 128),
    ),
    "Its draws differ": (drawing, "draw", lambda logits, scale, u: drawing.plain_draw(logits, scale, u if u is None else u * 0.9)),
}  # fmt: skip


@pytest.mark.usefixtures("fast_paths")
@pytest.mark.parametrize("message", FAULTS)
def test_after_a_failed_check_the_plain_engine_samples_rightly(
    tokenizer, monkeypatch, caplog, message
):
    monkeypatch.setattr(*FAULTS[message])
    engine = chosen_engine(kind="qwen2")
    assert (
        f"The sampler takes the plain path, because the fast path failed its check: {message}"
        in caplog.text
    )
    assert type(engine) is TorchEngine
    assert_same(
        sample(engine, [REQUEST]), sample(engines(tokenizer, {"kind": "qwen2"})[1], [REQUEST])
    )


def test_a_llama_with_biases_passes_the_check_in_bf16():
    model = small_model(attention_bias=True, mlp_bias=True, num_hidden_layers=1).to(KERNEL_DEVICE)
    assert PagedEngine(Policy(model, torch.bfloat16).sampling_copy(), str).check() < 0.05
