"""Images in vLLM: against the stand-in, and against a real vLLM where one is installed."""

import contextlib
from dataclasses import replace

import pytest
import torch

from ragenv import RunError, UsageError
from ragenv.chat.message import PlacedImage
from ragenv.config.resolve import MICRO, TINY, TINY_VISION
from ragenv_train.models import tiny
from ragenv_train.models.image_processor import load_image_processor
from ragenv_train.models.loading import load_model
from ragenv_train.models.weights import plain_weights
from ragenv_train.samplers.replica import make_engine
from ragenv_train.workers.local import LocalWorkers
from tests import fake_vllm
from tests.image_requests import WIDE, gap_to_plain, image_requests, request_of
from tests.models import run_settings
from tests.ragenv_train.samplers.test_torch_engine import REQUEST, sample
from tests.ragenv_train.samplers.test_vllm import DEVICE, ENGINE, needs_vllm
from tests.runs import metrics, train
from tests.servers import stand_in
from tests.vision_models import save_vision_model

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONTEXT = "context={max_tokens: 512, max_reply_tokens: 8}"
REAL = pytest.param("real", marks=needs_vllm)
# With each, an image becomes something else than with the model's own settings.
OPTIONS = {
    "smolvlm": {},
    "idefics3": {"size": {"longest_edge": 60}, "image_mean": [0.2, 0.3, 0.4]},
    "qwen2_5_vl": {"max_pixels": 4096},
    "qwen3_vl": {"min_pixels": 4096},
}


@pytest.fixture(params=["stand-in", REAL])
def vllm(request, monkeypatch):
    """The settings for either vLLM. The real one's kernels need heads of at least 32."""
    if request.param == "stand-in":
        fake_vllm.install(monkeypatch)
        return ENGINE
    monkeypatch.setitem(tiny._SHAPES[MICRO], "head_dim", 32)
    return [*ENGINE, DEVICE]


def settings_for(name, *overrides):
    return run_settings(f"model.name={name}", "advantage.estimator=grpo", CONTEXT, *overrides)


def open_engine(settings):
    return contextlib.closing(make_engine(settings, None))


@pytest.mark.parametrize(
    "kind",
    [
        "smolvlm",
        "qwen3_vl",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("idefics3", "qwen2_5_vl")),
    ],
)
def test_replies_have_plain_transformers_logprobs_before_and_after_new_weights(
    tmp_path, vllm, kind
):
    old, new = (save_vision_model(kind, tmp_path / str(n), seed=n, head_dim=32) for n in (0, 1))
    settings = settings_for(old, *vllm, f"model.image_processor={OPTIONS[kind]}")
    processor = load_image_processor(settings.model)
    requests = image_requests(processor, max_tokens=2)
    with open_engine(settings) as engine:
        before = gap_to_plain(load_model(old), processor, requests, sample(engine, requests))
        engine.load(plain_weights(load_model(new)))
        after = gap_to_plain(load_model(new), processor, requests, sample(engine, requests))
    print(before, after)
    assert max(before, after) < 1e-3


def test_a_placeholder_is_never_sampled(tmp_path, vllm):
    name = save_vision_model("qwen2_vl", tmp_path, head_dim=32)
    settings, model = settings_for(name, *vllm), load_model(name)
    processor = load_image_processor(settings.model)
    requests = [request_of(processor, range(40, 44), WIDE, range(5, 7), max_tokens=1)]
    model.lm_head.weight.data[list(processor.reserved_ids)] = 50 * torch.tensor([[1.0], [-1.0]])
    with open_engine(settings) as engine:
        engine.load(plain_weights(model))
        [reply] = sample(engine, requests)
    assert reply.ids[0] not in processor.reserved_ids
    assert gap_to_plain(model, processor, requests, [reply]) < 1e-3


def test_a_prompt_that_vllm_expands_otherwise_is_refused(vllm):
    settings = settings_for(TINY_VISION, *vllm)
    request = request_of(load_image_processor(settings.model), WIDE, range(5, 7))
    [(image, start, stop)] = request.images
    shorter = replace(
        request, prompt_ids=request.prompt_ids[1:], images=(PlacedImage(image, start, stop - 1),)
    )
    with open_engine(settings) as engine, pytest.raises(RunError, match="has 41 tokens, and the"):
        sample(engine, [shorter])


def test_tiny_vision_trains(tmp_path, vllm):
    recipe = ["options.observation=image", "turn.max_turns=2", "val.groups=1", "filter.ratio=1"]
    assert train(tmp_path, *recipe, *vllm, env="frozen_lake", model=TINY_VISION) == 0
    gaps = [line["logprob_gap"] for line in metrics(tmp_path)[1:]]
    print(gaps)
    assert len(gaps) == 2 and max(gaps) < 1e-4


@needs_vllm
def test_real_weights_of_smolvlm():
    settings = settings_for(SMOL_VLM, *ENGINE, DEVICE)
    processor, model = load_image_processor(settings.model), load_model(SMOL_VLM)
    requests = [request_of(processor, range(400, 410), WIDE, range(500, 510), max_tokens=8)]
    with open_engine(settings) as engine:
        engine.load(plain_weights(model))
        gap = gap_to_plain(model, processor, requests, sample(engine, requests))
    print(gap)
    assert gap < 1e-3


def nudge_the_tower(learner):
    for module in learner.networks.policy.backbone.vision.tower.values():
        for weight in module.parameters():
            weight.data.mul_(1.5)


def test_the_sync_check_finds_a_tower_that_did_not_arrive(monkeypatch):
    engines = fake_vllm.install(monkeypatch)
    with contextlib.closing(LocalWorkers(settings_for(TINY_VISION, *ENGINE))) as workers:
        for version in (0, 1):
            workers.run(nudge_the_tower)
            workers.publish(version)
        monkeypatch.setattr(engines[0], "reload_weights", lambda **_: None)
        workers.run(nudge_the_tower)
        with pytest.raises(RunError, match="does not have the learner's weights"):
            workers.publish(2)
    assert engines[0].limits == {"image": 512, "video": 0}


def test_a_model_that_reads_only_text_is_given_no_images(monkeypatch):
    engines = fake_vllm.install(monkeypatch)
    request = replace(REQUEST, images=(PlacedImage(WIDE, 0, 1),))
    with (
        open_engine(settings_for(TINY, *ENGINE)) as engine,
        pytest.raises(UsageError, match="cannot be shown"),
    ):
        sample(engine, [request])
    assert not any(engines[0].limits.values())


def test_an_image_that_vllm_cannot_take_is_explained(monkeypatch):
    engines = fake_vllm.install(monkeypatch)
    settings = settings_for(TINY_VISION, *ENGINE)
    request = request_of(load_image_processor(settings.model), WIDE, range(5, 7))
    with open_engine(settings) as engine:
        engines[0].limits["image"] = 0
        with pytest.raises(RunError, match="could not take an image: At most 0"):
            sample(engine, [request])


def test_a_server_is_refused_before_it_is_asked_anything():
    asked = []
    with (
        stand_in(lambda *request: asked.append(request)) as url,
        pytest.raises(UsageError, match=r"take no images\. Remove sampler\.url"),
    ):
        make_engine(settings_for(TINY_VISION, f"sampler.url={url}"), None)
    assert not asked
