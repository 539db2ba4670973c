"""Weights that stay in their files, and the workers that rely on them to hold no whole model."""

import asyncio
import copy
from operator import attrgetter
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from ragenv_train.learner import state
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.networks import load_policy
from ragenv_train.learner.ranks import Ranks
from ragenv_train.learner.state import load_state, save_state
from ragenv_train.models.deferred import Deferred, read_in
from ragenv_train.models.loading import load_model
from ragenv_train.models.policy import Policy
from ragenv_train.models.probe import probe
from ragenv_train.models.weights import plain_weights
from ragenv_train.run_folder import model_files
from ragenv_train.run_folder.export import write_policy
from ragenv_train.workers.ray import actors
from tests.counted_memory import counted_bytes, make_actor, one_rank
from tests.models import run_settings, save_model, small_model

KINDS = {
    "qwen2": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 3},  # transformers stacks its experts as it loads them.
}


@pytest.mark.parametrize(("kind", "dtype"), [("qwen2", torch.float32), ("mixtral", torch.bfloat16)])
def test_deferred_weights_act_as_the_loaded_ones(tmp_path, kind, dtype):
    name = save_model(small_model(kind, **KINDS[kind]).to(dtype), tmp_path)
    plain = Policy(load_model(name), torch.float32)
    deferred = Policy(load_model(name, deferred=True), torch.float32)
    assert deferred.backbone.packed
    assert probe(deferred) == pytest.approx(probe(plain), abs=1e-5)

    changed = copy.deepcopy(deferred)
    assert all(isinstance(weight, Deferred) for weight in changed.parameters())
    with torch.no_grad():
        with pytest.raises(RuntimeError, match="still in its file"):
            changed.output_layer.weight.zero_()
        read_in(changed.parameters())
        for weight in changed.parameters():
            weight.zero_()

    read_in(deferred.parameters())
    found, expected = dict(deferred.named_parameters()), dict(plain.named_parameters())
    assert all(type(each) is torch.nn.Parameter and each.requires_grad for each in found.values())
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("rank", [0, 2], ids=["full", "lora"])
def test_a_rank_gets_the_shards_that_plain_loading_gives_and_resumes(tmp_path, rank):
    name = save_model(small_model("mixtral", **KINDS["mixtral"]).bfloat16(), tmp_path)
    recipe = [f"model.name={name}", "kl.loss_coef=0.1", f"lora.rank={rank}", "cluster.workers=3"]
    settings = run_settings(*recipe)

    def shards(learner):
        networks = torch.nn.ModuleDict(learner.networks.named())
        assert len(networks) == (2 if rank else 3)
        return {name: weight.to_local() for name, weight in networks.named_parameters()}

    with one_rank(settings, rank=1) as actor:
        policy, ranks = load_policy(settings.model, settings.seed), actor.run(attrgetter("ranks"))
        plain = Learner(policy, settings, ranks)
        torch.testing.assert_close(actor.run(shards), shards(plain), atol=0, rtol=0)

        # One process trains and saves. A rank that resumes from that gets its rows of the result.
        policy = load_policy(settings.model, settings.seed)
        alone = Learner(policy, settings, Ranks(ranks.device))
        for weight in alone.optimizers["policy"].weights.values():
            weight.data.normal_()
        save_state(alone, tmp_path)
        with patch.object(state, "_base_fingerprint", lambda _: None):  # It needs real gathers.
            actor.run(load_state, tmp_path, None)
        found = actor.run(shards)
        for name, weight in alone.networks.policy.named_parameters():
            if len(weight) >= 3:
                assert torch.equal(found[f"policy.{name}"], weight.chunk(3)[1]), name


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_written_in_parts_is_the_same_model(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(model_files, "FILE_BYTES", 1)
    model = small_model(kind, **KINDS[kind])
    model_files.write_model(tmp_path, model, plain_weights(model))
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) >= 4
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """Its folder, and its bytes in fp32."""
    model = small_model(num_hidden_layers=8, hidden_size=64, intermediate_size=1024).bfloat16()
    return save_model(model, tmp_path_factory.mktemp("deep")), 4 * model.num_parameters()


@pytest.mark.parametrize(
    "recipe",
    [
        "cluster.workers=64 critic.model={name}",
        "cluster.workers=16 critic.backbone=shared lora.rank=1 lora.target_modules=[up_proj]",
    ],
    ids=["full", "lora"],
)
def test_no_rank_holds_a_whole_model_to_start_resume_publish_or_export(
    deep_model, tmp_path, monkeypatch, recipe
):
    name, model_bytes = deep_model
    monkeypatch.setattr(model_files, "FILE_BYTES", model_bytes // 16)
    monkeypatch.setattr(actors, "_CHUNK_BYTES", model_bytes // 16)
    recipe = [f"model.name={name}", "kl.loss_coef=0.1", *recipe.format(name=name).split()]
    settings = run_settings(*recipe)
    with counted_bytes(name, tmp_path) as count, one_rank(settings) as actor:
        actor.run(load_state, tmp_path, actor.run(save_state, tmp_path))
        assert len(actor.weights(store=len)) > 1
        actor.run(lambda learner: write_policy(learner.networks, learner.ranks, tmp_path / "model"))
    assert model_bytes / 8 < count.peak < 0.6 * model_bytes


def test_plain_loading_is_counted_as_a_whole_model(deep_model):
    name, model_bytes = deep_model
    with counted_bytes(name) as count:
        load_model(name)
    assert count.peak >= model_bytes


def test_a_bf16_sampler_never_holds_the_model_in_fp32(deep_model):
    name, model_bytes = deep_model
    settings = run_settings(f"model.name={name}", "model.dtype=bfloat16", "sampler.engine=torch")
    actor = make_actor(actors.SamplerActor)
    with counted_bytes(name) as count:
        asyncio.run(actor.start(settings))
    assert model_bytes / 2 < count.left <= count.peak < 0.75 * model_bytes
