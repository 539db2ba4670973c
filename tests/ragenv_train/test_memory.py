"""The memory that `--dry-run` predicts, against the bytes that torch allocates on a CPU."""

import asyncio
import functools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import LlamaConfig

from ragenv.rollout import Request, Sampling
from ragenv_train.cli import main
from ragenv_train.models.loading import load_config
from ragenv_train.models.probe import probe
from ragenv_train.plan.memory import estimate_memory
from ragenv_train.workers.ray.actors import SamplerActor
from tests.counted_memory import counted_bytes, make_actor, one_rank
from tests.models import make_row, run_settings, save_model, small_model, update_on

# In each of these, another term of the estimate is the largest.
SHAPES = {
    "wide": {"hidden_size": 256, "head_dim": 64, "intermediate_size": 896, "num_hidden_layers": 4},
    "deep": {"hidden_size": 64, "head_dim": 16, "intermediate_size": 224, "num_hidden_layers": 20},
    "narrow": {"hidden_size": 64, "head_dim": 16, "intermediate_size": 224, "vocab_size": 64},
    "wordy": {"hidden_size": 128, "head_dim": 32, "vocab_size": 4096, "tie_word_embeddings": True},
    "other": {"hidden_size": 256, "head_dim": 32, "intermediate_size": 64, "vocab_size": 4096},
    "many keys": {"hidden_size": 64, "head_dim": 64, "num_hidden_layers": 6},
}
GRPO = "advantage.estimator=grpo"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(shape):
        model = small_model(initializer_range=0.02, **SHAPES[shape]).bfloat16()
        return save_model(model, tmp_path_factory.mktemp("model"))

    return save


def bf16_settings(model, *overrides):
    passes = ["update.recompute_activations=true", "update.micro_batch_tokens=4096"]
    return run_settings(f"model.name={model}", "model.dtype=bfloat16", *passes, *overrides)


def on_gpu(settings):
    return settings.model_copy(update={"model": settings.model.updated({"device": "cuda"})})


def full_passes(settings, count):
    """Rows with a loss on every token, which give each worker `count` full passes."""
    rng, length = np.random.default_rng(0), settings.update.micro_batch_tokens // 4
    vocabulary, mask = load_config(settings.model.name).vocab_size, np.arange(length) > 0
    return [
        make_row(episode, rng.integers(2, vocabulary, length), mask, rng.normal())
        for episode in range(4 * count * settings.cluster.workers)
    ]


def count_an_update(settings):
    """The peak is in its second pass, which finds the gradients of the first."""
    folders = settings.model.name, settings.critic.model
    rows, step = full_passes(settings, 2), settings.update.critic_warmup + 1
    with counted_bytes(*filter(None, folders)) as count, one_rank(settings) as actor:
        actor.run(make_optimiser_state)
        actor.run(update_on, rows, step)
    return count


def make_optimiser_state(learner):
    for optimizer in learner.optimizers.values():
        for weight in optimizer.weights.values():
            weight.grad = torch.zeros_like(weight)
        optimizer.step(lr=0.0)


@pytest.mark.parametrize(
    ("shape", "workers", "tokens", "recipe"),
    [
        ("wide", 8, 16, "kl.loss_coef=0.1"),
        ("wide", 64, 16, f"{GRPO} update.recompute_activations=false"),
        ("wide", 8, 16, "lora.rank=8 critic.backbone=shared kl.loss_coef=0.1"),
        ("wordy", 64, 16, "critic.model={critic} actor.freeze_embeddings=true"),
        ("wordy", 8, 128, GRPO),
        ("narrow", 8, 512, GRPO),
        ("narrow", 1, 512, f"{GRPO} model.dtype=float32 update.recompute_activations=false"),
    ],
)
def test_the_estimate_for_an_update(saved, shape, workers, tokens, recipe):
    sizes = [f"cluster.workers={workers}", f"update.micro_batch_tokens={tokens}"]
    recipe = recipe.format(critic=saved("other")).split()
    apart = ["sampler.replicas=1", "update.mini_batch_episodes=null"]
    settings = bf16_settings(saved(shape), *sizes, *apart, *recipe)
    memory, count = estimate_memory(settings), count_an_update(settings)
    assert count.left == pytest.approx(sum(memory.sampling.values()), rel=0.02)
    assert 0.6 < count.peak / sum(memory.updating.values()) < 1.1


def test_no_rank_keeps_a_bf16_copy_of_the_model_during_a_pass(saved, monkeypatch):
    recipe = [GRPO, "cluster.workers=64", "update.micro_batch_tokens=8"]
    settings = bf16_settings(saved("deep"), *recipe, "update.mini_batch_episodes=null")
    rows = full_passes(settings, 1)
    with one_rank(settings) as actor:
        in_bf16 = 2 * actor.run(lambda learner: learner.networks.policy.model.num_parameters())
        with counted_bytes() as count:
            actor.run(update_on, rows)
        cached = functools.partial(with_cache, torch.autocast)
        monkeypatch.setattr(torch, "autocast", cached)
        with counted_bytes() as faulty:
            actor.run(lambda learner: probe(learner.networks.policy))
    assert count.peak < in_bf16 < faulty.peak


def with_cache(autocast, *args, **kwargs):
    return autocast(*args, **kwargs | {"cache_enabled": True})


@pytest.mark.parametrize(("shape", "cache_tokens"), [("many keys", 384), ("wide", 64)])
def test_the_estimate_for_a_sampler_whose_cache_overflows(saved, monkeypatch, shape, cache_tokens):
    """Without oneDNN's copies of the matrices, a CPU holds what a GPU would."""
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)
    recipe = [f"sampler.cache_tokens={cache_tokens}", "sampler.batched_tokens=64"]
    settings = bf16_settings(saved(shape), "sampler.max_replies=12", "cluster.workers=8", *recipe)
    prompts = np.random.default_rng(0).integers(2, 64, (cache_tokens // 32, 60)).tolist()
    requests = [Request(tuple(ids), 3, Sampling(), 0, frozenset()) for ids in prompts]
    actor = make_actor(SamplerActor)

    async def sample():
        await actor.start(settings)
        await asyncio.gather(*map(actor.sample, requests))

    with counted_bytes(settings.model.name) as count:
        asyncio.run(sample())
    memory = estimate_memory(on_gpu(settings)).sampling
    expected = sum(memory.values()) - memory["weights"] - memory["optimisers"]
    assert 0.7 < count.peak / expected < 1.1


def test_samplers_and_offloading_change_only_their_own_part(monkeypatch):
    card = SimpleNamespace(total_memory=10**9)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)

    def totals(*overrides, engine="vllm"):
        settings = bf16_settings("tiny", "model.device=cuda", "sampler.engine=torch", *overrides)
        sampler = settings.sampler.updated({"engine": engine})  # It need not be installed.
        memory = estimate_memory(settings.model_copy(update={"sampler": sampler}))
        return np.array([sum(part.values()) for part in memory])

    alone, share = totals("sampler.replicas=1"), 0.5 * card.total_memory
    assert totals() - alone == pytest.approx([0, share])
    assert totals("sampler.staleness=1") - alone == pytest.approx([share, share])
    assert totals("update.offload=true") == pytest.approx([alone[0], share])
    more = totals("sampler.memory_share=0.75", engine="torch") - totals(engine="torch")
    assert more == pytest.approx([0, share / 2], rel=1e-3)


def test_a_dry_run_says_what_it_cannot_count_or_build(caplog, capsys):
    flags = ["--env", "sokoban", "--model", "tiny", "--dry-run"]
    assert main([*flags, "model.device=cuda", "cluster.address=auto"]) == 0
    assert "while updating (weights" in caplog.text
    assert ("comes on top" in caplog.text) != torch.cuda.is_available()
    assert main([*flags, "critic.backbone=own", "critic.model=no/such"]) == 0
    assert "There is no memory estimate" in caplog.text
    assert main([*flags, "lora.rank=2", "lora.target_modules=[nothing]"]) == 2
    assert "lora.target_modules" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("column", "workers", "shape"),
    [
        (2, 1, (151_936, 896, 4864, 24, 14, 2)),
        (3, 8, (152_064, 3584, 18_944, 28, 28, 4)),
        (4, 64, (128_256, 8192, 28_672, 80, 64, 8)),
    ],
)
def test_the_table_in_the_docs(tmp_path, column, workers, shape):
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
    sizes = dict(zip([*names, "num_attention_heads", "num_key_value_heads"], shape, strict=True))
    LlamaConfig(**sizes, tie_word_embeddings=workers == 1).save_pretrained(tmp_path)
    recipe = [f"cluster.workers={workers}", "sampler.replicas=1"]
    memory = estimate_memory(on_gpu(bf16_settings(tmp_path, *recipe))).updating
    lines = (Path(__file__).parents[2] / "docs/scaling.md").read_text().splitlines()
    for name, size in (memory | {"total": sum(memory.values())}).items():
        [row] = [line for line in lines if line.startswith(f"| {name.capitalize()} |")]
        assert float(row.split("|")[column]) == round(size / 1e9, 1), name
