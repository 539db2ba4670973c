"""The learner's fast paths against its plain ones."""

import gc
import logging
from functools import partial

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from ragenv_train.kernels import flash, softmax
from ragenv_train.learner import logprobs, optimizer
from ragenv_train.models import compiled, flash_tree
from ragenv_train.models.attention import FastPaths
from ragenv_train.models.layout import Branch
from tests.interpreter import IS_INTERPRETED, KERNEL_DEVICE
from tests.models import make_learner, random_rows, small_policy, update_on

pytestmark = pytest.mark.usefixtures("twins", "fast_paths")

RECIPE = ["update.mini_batch_episodes=null", "update.micro_batch_tokens=300", "loss.entropy=0.1", "train.temperature=0.7"]  # fmt: skip
FLASH = IS_INTERPRETED  # On a GPU it does not run in fp32, and the self-test checks it in bf16.


def gradients(monkeypatch, *overrides, **config):
    """The learner, its metrics, and the gradients of an update."""
    learner = make_learner(small_policy(KERNEL_DEVICE, **config), *RECIPE, *overrides)
    found = {}
    generator = torch.Generator().manual_seed(0)
    for network in learner.networks.named().values():
        for name, weight in network.named_parameters():
            if (
                "lora_B" in name or name == "head.weight"
            ):  # At zero, they would pass no gradient on.
                weight.detach().copy_(0.1 * torch.randn(weight.shape, generator=generator))

    def record(self, lr):
        found.update({(id(self) == id(learner.optimizers["policy"]), n): w.grad for n, w in self.weights.items()})  # fmt: skip
        return 1.0

    monkeypatch.setattr(optimizer.Optimizer, "step", record)
    return learner, update_on(learner, random_rows(0)), found


def assert_same_update(monkeypatch, *overrides, **config):
    learner, metrics, found = gradients(monkeypatch, *overrides, **config)
    _, plain_metrics, expected = gradients(monkeypatch, *overrides, "update.eager=true", **config)
    assert metrics == pytest.approx(plain_metrics, rel=1e-4, abs=1e-5)
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 1e-4 * gradient.norm() + 1e-7, name
    return learner


@pytest.mark.parametrize(
    ("recipe", "config"),
    [
        ("update.recompute_activations=true kl.loss_coef=0.1", {"kind": "qwen2", "tie_word_embeddings": True}),
        ("lora.rank=2 lora.alpha=6 lora.target_modules=[q_proj,v_proj,down_proj] kl.loss_coef=0.1", {}),
        (
            "critic.backbone=shared critic.policy_weight=0.5 train.top_p=0.9",
            {"kind": "qwen3", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        ),
    ],
)  # fmt: skip
def test_the_gradient_is_the_plain_paths(monkeypatch, recipe, config):
    monkeypatch.setattr(flash_tree, "KEYS_PER_RUN", 500)
    monkeypatch.setitem(logprobs.LOGITS_PER_CHUNK, KERNEL_DEVICE, 10_000)
    learner = assert_same_update(monkeypatch, *recipe.split(), **config)
    assert learner.networks.policy.backbone.fast == FastPaths(FLASH, compiled=True)
    assert learner.networks.policy.fused_output


@pytest.mark.parametrize(
    ("config", "flash", "fused", "message"),
    [
        ({"kind": "mistral", "sliding_window": 9}, FLASH, True, "plain layers: only those of Llama"),
        ({"kind": "granite", "logits_scaling": 2.0}, FLASH, True, "plain layers"),
        ({"kind": "gemma2"}, False, False, "plain output layer: the model's logits have a bias or a cap"),
        ({"kind": "bloom"}, False, True, "plain attention: the model cannot run on prefix trees"),
    ],
    ids=str,
)  # fmt: skip
def test_other_families_take_what_suits_them_and_say_what_does_not(monkeypatch, caplog, config, flash, fused, message):  # fmt: skip
    policy = assert_same_update(monkeypatch, "advantage.estimator=grpo", **config).networks.policy
    assert (policy.backbone.fast, policy.fused_output) == (FastPaths(flash), fused)
    assert f"The policy takes {'the ' * (not fused)}{message}" in caplog.text
    assert "failed its check" not in caplog.text


def without_the_keys_gradient(*given):
    queries, keys, values = flash.plain_backward(*given)
    return queries, 0.9 * keys, values


def no_compiler(graph, inputs):
    raise RuntimeError("No working C compiler")


def with_a_wrong_epsilon(per_token, norm, projections, epsilon):
    return compiled._after_attention._function(per_token, norm, projections, 0.1)


FAULTS = {
    "plain attention, because the fast path failed its check: Its results differ": (
        flash, "backward", without_the_keys_gradient,
    ),
    "plain layers, because the fast path failed its check: Its results differ": (
        compiled._after_attention, "_compiled", with_a_wrong_epsilon,
    ),
    "No working C compiler": (
        compiled._after_attention, "_compiled", partial(torch.compile, backend=no_compiler)(compiled._after_attention._function),
    ),
    "plain output layer, because the fast path failed its check: Its results differ": (
        softmax, "log_sum_and_entropy", lambda logits, scale: softmax.plain_log_sum_and_entropy(logits, 1.0),
    ),
}  # fmt: skip


@pytest.mark.skipif(not IS_INTERPRETED, reason="FlashAttention needs bf16 on a GPU")
@pytest.mark.parametrize("message", FAULTS)
def test_a_path_that_fails_is_named_and_the_others_are_kept(monkeypatch, caplog, message):
    caplog.set_level(logging.INFO)
    for function in (compiled._before_attention, compiled._after_attention):
        monkeypatch.setattr(function, "_compiled", function._function)
    monkeypatch.setattr(*FAULTS[message])
    policy = assert_same_update(monkeypatch, "advantage.estimator=grpo").networks.policy
    assert message in caplog.text
    assert sum([*policy.backbone.fast, policy.fused_output]) == 2


def test_the_trials_leave_no_layer_behind():
    def layers():
        return sum(type(each).__name__ == "LlamaDecoderLayer" for each in gc.get_objects())

    gc.collect()
    before = layers()
    learner = make_learner(small_policy(KERNEL_DEVICE), "advantage.estimator=grpo")
    assert layers() - before == len(learner.networks.policy.backbone.model.layers)


def test_a_failure_to_compile_in_mid_pass_does_not_upset_recomputation(monkeypatch, caplog):
    """The frozen first layer and the trained second one each need a version of their own."""
    graphs = []

    def once(graph, inputs):
        graphs.append(graph)
        backend = no_compiler if len(graphs) > 1 else torch._dynamo.lookup_backend("aot_eager")
        return backend(graph, inputs)

    function = compiled._after_attention
    monkeypatch.setattr(function, "_compiled", torch.compile(function._function, backend=once))
    backbone = small_policy(KERNEL_DEVICE).backbone
    backbone.model.layers[0].requires_grad_(False)
    backbone.recompute_activations()
    branches = [Branch(np.arange(40), np.arange(40), 0)]

    def gradient(fast):
        backbone.fast = fast
        weight = backbone.model.embed_tokens.weight
        return torch.autograd.grad(backbone(branches)[:, 0].sum(), weight)

    found, expected = gradient(FastPaths(compiled=True)), gradient(FastPaths())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert len(graphs) == 2 and "No working C compiler" in caplog.text
