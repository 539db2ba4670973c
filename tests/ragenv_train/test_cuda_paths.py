"""The plain paths for CUDA, in bf16, on the stand-in device of `tests/fake_cuda.py`. It is not a GPU.

Each `check_` function runs in the process that has that device.
"""

import asyncio
from unittest.mock import patch

import numpy as np
import pytest
import torch

from ragenv.chat.grammar import ActionGrammar
from ragenv.rollout import Request, Sampling
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.ranks import Ranks
from ragenv_train.models.probe import probe
from ragenv_train.models.weights import plain_weights
from ragenv_train.samplers.replica import make_engine
from tests import fake_cuda
from tests.models import random_rows, run_settings, save_model, small_model, small_policy, update_on
from tests.runs import GPU_PRESETS, metrics, train

PLAIN = ["update.eager=true", "sampler.eager=true", "update.recompute_activations=true"]
ON_CUDA = ["model.device=cuda", "model.dtype=bfloat16", "sampler.engine=torch", *PLAIN]
ONE_LAYER = {"num_hidden_layers": 1}


@pytest.fixture(scope="module")
def on_device():
    with fake_cuda.process() as process:
        yield lambda check, *arguments: process.submit(check, *arguments).result()


def assert_products_were_in_bf16():
    """All but the few of the value head and of a restricted vocabulary."""
    counts = fake_cuda.multiplications
    assert counts[torch.bfloat16] > 0.98 * counts.total(), f"Not in bf16: {counts}"


def check_learner(*overrides):
    """One update gives what it gives on the CPU in fp32, and offloading empties the device."""
    settings, rows = run_settings(*ON_CUDA, *overrides), random_rows(0, 6)
    step = settings.update.critic_warmup + 1
    plain = Learner(small_policy(**ONE_LAYER), settings, Ranks(torch.device("cpu")))
    expected = update_on(plain, rows, step)

    fake_cuda.multiplications.clear()
    held_before = fake_cuda.bytes_on_device()
    policy = small_policy(dtype=torch.bfloat16, **ONE_LAYER)
    learner = Learner(policy, settings, Ranks(torch.device("cuda")))
    measured = update_on(learner, rows, step)
    assert_products_were_in_bf16()
    assert measured.keys() == expected.keys()
    for name in measured.keys() & {"policy/grad_norm", "value/grad_norm", "policy/entropy"}:
        assert measured[name] == pytest.approx(expected[name], rel=0.05), name

    learner.move(offloaded=True)
    assert fake_cuda.bytes_on_device() <= held_before, "Something stayed on the device."
    learner.move(offloaded=False)
    for optimizer in learner.optimizers.values():
        for weight, state in optimizer.adamw.state.items():
            assert all(t.is_cuda and t.dtype == torch.float32 for t in (weight, *state.values()))
    assert probe(learner.networks.policy) == pytest.approx(probe(plain.networks.policy), abs=0.25)
    weights = {name: weight.cpu() for name, weight in plain_weights(policy.model)}
    expected_weights = dict(plain_weights(plain.networks.policy.model))
    torch.testing.assert_close(weights, expected_weights, atol=1e-4, rtol=0)


def check_every_preset():
    seen = []
    for env in GPU_PRESETS:
        settings = run_settings(*ON_CUDA, f"env={env}")
        if settings not in seen:
            seen.append(settings)
            check_learner(f"env={env}")
    return len(seen)


def test_the_learner_of_every_gpu_preset(on_device):
    assert on_device(check_every_preset) > 1


@pytest.mark.parametrize(
    "recipe",
    [
        "lora.rank=2 critic.backbone=shared critic.hidden=0 kl.loss_coef=0.1 loss.importance_cap=2 train.top_p=0.9",
        "advantage.estimator=grpo loss.policy=gspo update.mini_batch_episodes=3 train.top_k=50",
        "advantage.estimator=turn_gae loss.policy=turn_ppo critic.backbone=shared critic.hidden=8 "
        "critic.policy_weight=0.1 critic.sees_progress=true",
    ],
)
def test_the_learner_with_settings_that_no_preset_has(on_device, recipe):
    on_device(check_learner, *recipe.split())


def check_sampler(config):
    """After new weights arrive from the host, replies have plain transformers' log-probs."""
    settings = run_settings(*ON_CUDA)
    engine = make_engine(settings, lambda: small_policy(dtype=torch.bfloat16, seed=1, **config))
    model = small_model(**config)
    engine.sleep()
    engine.load(plain_weights(model))
    grammar = ActionGrammar(((5,), (6, 7)), ((9, 5), (9, 6, 7)), limit=2, end_id=0)
    requests = [
        Request((5, 6, 7, 8, 9, 10), 4, Sampling(0.7), 0, frozenset()),
        Request((5, 6, 7, 8, 9, 10), 4, Sampling(0.7), 1, frozenset()),
        Request((5, 6, 11), 3, Sampling(0.0), 2, frozenset()),
        Request((5, 6, 12), 2, Sampling(1.0, top_p=0.9999, top_k=10_000), 3, frozenset()),
        Request((5, 6, 7, 13), 4, Sampling(), 4, frozenset({0}), grammar=grammar),
    ]

    async def together():
        return await asyncio.gather(*map(engine.sample, requests))

    fake_cuda.multiplications.clear()
    replies = asyncio.run(together())
    engine.close()
    assert_products_were_in_bf16()
    for request, reply in zip(requests, replies, strict=True):
        logits = model(torch.tensor([request.prompt_ids + reply.ids])).logits[0].detach()
        logits = logits[len(request.prompt_ids) - 1 :] / (request.sampling.temperature or 1)
        for index, id in enumerate(reply.ids):
            options = list(reply.allowed[index] if reply.allowed else range(logits.shape[1]))
            expected = logits[index, options].log_softmax(-1)[options.index(id)]
            assert reply.logprobs[index] == pytest.approx(expected, abs=0.25)


@pytest.mark.parametrize(
    "config",
    [
        {"kind": "qwen2", "tie_word_embeddings": True},
        {"kind": "mistral", "sliding_window": 4},
        {"kind": "lfm2", "layer_types": ["conv", "full_attention"]},
    ],
    ids=lambda config: config["kind"],
)
def test_the_torch_sampler(on_device, config):
    on_device(check_sampler, config)


def check_run(folder):
    model = save_model(small_model(max_position_embeddings=8192, **ONE_LAYER), folder / "base")
    recipe = ["--profile", "laptop", "--dtype", "bfloat16", "model.device=cuda", *PLAIN]
    recipe += ["sampler.engine=torch", "update.offload=true", "critic.backbone=own"]
    recipe += ["kl.loss_coef=0.1", "warm_start={source: oracle, episodes: 1, epochs: 1}"]
    recipe += ["train.groups=1", "train.group_size=3", "filter.ratio=1"]
    recipe += ["val.groups=1", "val.before_training=false"]
    fake_cuda.multiplications.clear()
    for steps in (1, 2):
        assert train(folder / "run", *recipe, model=model, steps=steps) == 0
    assert fake_cuda.multiplications[torch.bfloat16]


def test_a_run_warm_starts_offloads_resumes_and_exports(on_device, tmp_path):
    on_device(check_run, tmp_path)
    warm, *steps = metrics(tmp_path / "run")
    assert np.isfinite(warm["warm_start/loss"])
    assert [line["step"] for line in steps] == [1, 2]
    assert all(line["logprob_gap"] < 0.05 and line["policy/grad_norm"] for line in steps)
    assert (tmp_path / "run/model/model.safetensors").exists()


def offload_only_the_weights(learner, offloaded):
    for module in learner.networks.named().values():
        module.to("cpu" if offloaded else "cuda")


def autocast_only_the_cpu(device_type, *args, **kwargs):
    return torch.amp.autocast("cpu", *args, **kwargs)


FAULTS = {
    "same device": (torch.Tensor, "new_tensor", lambda _, values: torch.tensor(values)),
    "to numpy": (torch.Tensor, "cpu", lambda tensor: tensor),
    "Not in bf16": (torch, "autocast", autocast_only_the_cpu),
    "stayed on the device": (Learner, "move", offload_only_the_weights),
}


def check_with_fault(message):
    with patch.object(*FAULTS[message]):
        check_learner("advantage.estimator=grpo")


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_that_only_a_gpu_would_show_is_caught(on_device, message):
    with pytest.raises((AssertionError, RuntimeError, TypeError), match=message):
        on_device(check_with_fault, message)
