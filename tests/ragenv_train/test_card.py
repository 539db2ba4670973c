"""The settings that a run chooses for its GPU."""

from types import SimpleNamespace

import pytest
import torch
from transformers import Qwen2Config

from ragenv_train.config.models import ModelSettings
from ragenv_train.models.tiny import tiny_config
from ragenv_train.plan import hardware
from ragenv_train.plan.card import fit_to_card
from ragenv_train.plan.memory import estimate_memory
from ragenv_train.self_test.speed import QWEN_SHAPE
from tests.models import run_settings


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """The settings for a model of Qwen2.5-0.5B's shape, on a card of so many GiB."""
    Qwen2Config(**QWEN_SHAPE).save_pretrained(tmp_path)

    def on_card(gib, *overrides, engine="torch", earlier=None):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gib))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(total_memory=gib << 30))  # fmt: skip
        settings = run_settings(f"model.name={tmp_path}", "model.dtype=bfloat16", "model.device=cpu", *overrides)  # fmt: skip
        model, sampler = settings.model.updated({"device": "cuda"}), settings.sampler.updated({"engine": engine})  # fmt: skip
        return fit_to_card(
            settings.model_copy(update={"model": model, "sampler": sampler}), earlier
        )

    return on_card


def choices(settings):
    update = settings.update
    return update.micro_batch_tokens, update.recompute_activations, update.offload


@pytest.mark.parametrize(
    ("gib", "engine", "overrides", "expected"),
    [
        (80, "torch", "", (16_384, False, False)),
        (48, "torch", "", (8192, False, False)),
        (22, "torch", "", (4096, True, False)),  # What the smaller "24 GB" cards have.
        (48, "torch", "cluster.workers=2", (8192, False, False)),
        (24, "vllm", "", (16_384, True, True)),
        (80, "vllm", "", (16_384, False, False)),
        (24, "torch", "lora.rank=8", (4096, False, False)),
        (80, "torch", "context.max_tokens=32000", (16_384, True, False)),
        (48, "torch", "sampler.staleness=1", (4096, False, False)),
    ],
)
def test_the_fastest_choice_that_fits_is_taken(plan, caplog, gib, engine, overrides, expected):
    settings = plan(gib, *overrides.split(), engine=engine)
    assert choices(settings) == expected
    assert all(sum(part.values()) <= 0.9 * (gib << 30) for part in estimate_memory(settings))
    assert "may not fit" not in caplog.text


def test_the_users_values_are_kept_and_the_others_fit_around_them(plan):
    assert choices(plan(24, "update.micro_batch_tokens=100", "update.offload=true")) == (
        100,
        True,
        True,
    )
    assert choices(plan(80, "update.recompute_activations=true")) == (16_384, True, False)
    assert plan(24, "sampler.cache_tokens=77").sampler.cache_tokens == 77


def test_a_card_that_is_too_small_gets_the_smallest_choice_and_a_warning(plan, caplog):
    assert choices(plan(16)) == (2048, True, True)
    assert "The update may not fit" in caplog.text


def test_a_card_on_another_machine_gets_the_careful_choice(plan):
    assert choices(plan(0, engine="vllm")) == (4096, True, True)
    assert choices(plan(0, "sampler.staleness=1", engine="vllm")) == (4096, True, False)


def test_a_resumed_run_plans_anew_on_a_gpu_and_keeps_its_passes_on_a_cpu(plan):
    fresh = run_settings("model.device=cpu")
    on_cpu = fit_to_card(run_settings("model.device=cpu", "update.micro_batch_tokens=4096"))
    on_gpu = plan(80, earlier=on_cpu)
    assert choices(on_gpu) == (16_384, False, False)
    assert choices(fit_to_card(fresh, on_cpu)) == (4096, False, False)
    assert (
        choices(fit_to_card(fresh, on_gpu)) == choices(fit_to_card(fresh)) == (2048, False, False)
    )


@pytest.mark.parametrize("has_bf16", [True, False])
def test_a_cpu_takes_bf16_only_for_a_model_that_gains_by_it(monkeypatch, tmp_path, has_bf16):
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: has_bf16)
    tiny_config("micro").save_pretrained(tmp_path)
    names = ["micro", str(tmp_path), "tiny", "on/the-hub"]
    chosen = [hardware.choose_dtype(ModelSettings(name=name, device="cpu")) for name in names]
    assert chosen == ["float32"] * 2 + ["bfloat16" if has_bf16 else "float32"] * 2
