from unittest.mock import patch

import numpy as np
import pytest
import torch

from ragenv import UsageError
from ragenv.rollout import Sampling
from ragenv_train.learner.packing import pack
from ragenv_train.models.loading import context_limit, load_model
from ragenv_train.models.policy import Policy
from tests.models import make_batch, make_learner, plain_logprobs, random_rows, small_model

SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("kind", "config", "packed"),
    [
        ("llama", {}, True),
        ("qwen2", {"tie_word_embeddings": True}, True),
        ("qwen2", {"use_sliding_window": True, **SLIDING}, True),
        ("qwen3", {}, True),
        ("mistral", {"sliding_window": 7}, True),
        ("gemma3_text", {"final_logit_softcapping": 2.0, **SLIDING}, True),
        ("granite", {"logits_scaling": 4.0}, True),
        ("cohere", {}, True),
        ("phi", {}, True),
        ("gpt2", {}, True),
        ("phimoe", {"sliding_window": 7, "num_local_experts": 2}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
        ("mamba", {}, False),
        ("bloom", {}, False),
    ],
)
def test_architectures_score_as_plain_transformers_does(device, kind, config, packed):
    rows = random_rows(0)
    model = small_model(kind, device, **config)
    expected = plain_logprobs(model, rows, 0.7)
    policy = Policy(model, torch.float32)
    learner = make_learner(policy, "advantage.estimator=grpo")
    assert policy.backbone.packed == packed
    assert learner.logprobs(make_batch(rows), Sampling(0.7)) == pytest.approx(expected, abs=1e-4)


def test_a_model_that_fails_the_probe_is_not_packed():
    model = small_model()
    # Mixing neighbours in the row is right for separate rows, and wrong for a tree.
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))
    assert not Policy(model, torch.float32).backbone.packed
    assert model.config._attn_implementation == "sdpa"


def test_a_model_with_unknown_logit_arithmetic_is_refused():
    model = small_model()
    model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits * 2))
    with pytest.raises(UsageError, match="logits"):
        Policy(model, torch.float32)


def test_positions_that_depend_on_the_batch_are_out_of_bounds():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = small_model("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert context_limit(model.config) == 64 < model.config.max_position_embeddings


def test_the_tiny_model(tokenizer):
    state = torch.get_rng_state()
    model, same, other = (load_model("tiny", seed) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model.lm_head.weight, same.lm_head.weight)
    assert not torch.equal(model.lm_head.weight, other.lm_head.weight)
    assert 0.9e6 < model.num_parameters() < 1.2e6
    assert tokenizer.decode(tokenizer.encode("any tëxt 😀\n  √")) == "any tëxt 😀\n  √"
    assert len(tokenizer.encode("# _ X P √ #")) == 6


@pytest.mark.parametrize(("key_bias", "plain"), [(0, True), (3000, False)])
def test_bf16_attention_rounds_scores_only_where_they_are_small(key_bias, plain):
    model = small_model("qwen2", use_sliding_window=True, **SLIDING)
    layer = model.model.layers[0].self_attn
    layer.k_proj.bias.data[3] = key_bias  # As in Qwen2.5, on a dimension that hardly rotates.
    rows = random_rows(0)
    expected = plain_logprobs(model, rows)
    learner = make_learner(Policy(model, torch.bfloat16), "advantage.estimator=grpo")
    assert layer.ragenv_has_small_scores == plain
    if plain:
        assert abs(learner.logprobs(make_batch(rows), Sampling()) - expected).mean() < 0.03


def test_bf16_gradients_point_where_those_of_fp32_do():
    [micro] = pack(batch := make_batch(random_rows(1)), np.arange(len(batch)), 10_000, shared=True)
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        backbone = Policy(small_model(), dtype).backbone
        backbone(micro.branches)[:, 0].sum().backward()
        gradients.append(backbone.model.layers[0].self_attn.k_proj.weight.grad.flatten())
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


@pytest.mark.parametrize(("scale", "fused_layers"), [(1, 0), (100, 1)])
def test_scores_that_grow_after_the_probe_are_not_rounded(scale, fused_layers):
    policy, rows = Policy(small_model(), torch.bfloat16), make_batch(random_rows(0))
    policy.model.model.layers[0].self_attn.k_proj.weight.data.mul_(scale)
    [micro] = pack(rows, np.arange(len(rows)), 10_000, shared=True)
    functional = torch.nn.functional
    with patch.object(
        functional, "scaled_dot_product_attention", wraps=functional.scaled_dot_product_attention
    ) as fused:
        policy.backbone(micro.branches)
    assert fused.call_count == fused_layers
