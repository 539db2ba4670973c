"""The paged engine with images, against plain transformers. The kernels' twins stand in for them."""

from dataclasses import replace

import pytest

pytest.importorskip("triton")

from ragenv.config.resolve import TINY_VISION
from ragenv_train.config.models import ModelSettings
from ragenv_train.learner.networks import load_policy
from ragenv_train.models.loading import load_model
from ragenv_train.models.vision import Vision
from ragenv_train.models.weights import plain_weights
from ragenv_train.samplers.paged.engine import PagedEngine
from ragenv_train.samplers.paged.runner import Runner
from ragenv_train.samplers.replica import make_engine
from ragenv_train.samplers.torch_engine import TorchEngine
from tests.image_requests import TALL, WIDE, gap_to_plain, image_requests, request_of
from tests.interpreter import KERNEL_DEVICE
from tests.models import run_settings
from tests.ragenv_train.samplers.test_paged_engine import GRAMMAR, assert_same
from tests.ragenv_train.samplers.test_torch_engine import sample
from tests.vision_models import save_vision_model

pytestmark = pytest.mark.usefixtures("twins")

# With the second, every image spans passes, and the sequences evict each other.
LIMITS = [{"cache_tokens": 2048}, {"tokens_per_pass": 16, "cache_tokens": 160}]


def policy_of(name, **settings):
    policy = load_policy(ModelSettings(name=name, dtype="float32", **settings), 0)
    return policy.to(KERNEL_DEVICE), policy.backbone.vision.processor


def next_turns(processor, requests, replies):
    """Each goes on from its reply, with one more image."""
    later = []
    for request, reply in zip(requests, replies, strict=True):
        known = request.prompt_ids + reply.ids
        new = request_of(processor, range(len(known)), TALL, range(9, 12))
        ids = known + new.prompt_ids[len(known) :]
        later.append(replace(request, prompt_ids=ids, images=request.images + new.images))
    return later


@pytest.mark.parametrize(
    "kind", ["smolvlm", "qwen3_vl", pytest.param("qwen2_5_vl", marks=pytest.mark.slow)]
)
def test_two_turns_have_plain_transformers_logprobs_under_any_limits(tmp_path, kind):
    name = save_vision_model(kind, tmp_path)
    tiles = {"do_image_splitting": True} if kind == "smolvlm" else {}
    model = load_model(name)
    for limits in LIMITS:
        policy, processor = policy_of(name, image_processor=tiles)
        engine = PagedEngine(policy, str, longest=32, **limits)
        assert engine.runner.network.is_fused == (kind == "smolvlm")
        requests = image_requests(processor, max_tokens=10)  # That takes two bursts.
        replies = sample(engine, requests)
        later = next_turns(processor, requests, replies)
        replies += sample(engine, later)
        assert gap_to_plain(model, processor, requests + later, replies) < 1e-4


def test_restricted_replies_are_the_plain_engines(tmp_path):
    name = save_vision_model("qwen2_vl", tmp_path)
    (paged, processor), (plain, _) = policy_of(name), policy_of(name)
    requests = [replace(each, grammar=GRAMMAR) for each in image_requests(processor, max_tokens=6)]
    assert_same(
        sample(PagedEngine(paged, str, longest=32, cache_tokens=1024), requests),
        sample(TorchEngine(plain, str), requests),
    )


def test_a_trained_tower_encodes_a_groups_image_once_for_each_version(monkeypatch):
    policy, processor = policy_of(TINY_VISION)
    engine, runs, run_tower = (
        PagedEngine(policy, str, longest=32, cache_tokens=256),
        [],
        Vision._run_tower,
    )

    def counted(vision, inputs, device):
        runs.append(len(inputs["pixel_values"]))
        return run_tower(vision, inputs, device)

    monkeypatch.setattr(Vision, "_run_tower", counted)
    group = [request_of(processor, range(40, 44), WIDE, range(5, 7), seed=n) for n in range(4)]
    for seed in (1, 2):
        model = load_model(TINY_VISION, seed)
        engine.load(plain_weights(model))
        assert gap_to_plain(model, processor, group, sample(engine, group)) < 1e-4
    assert runs == [1, 1]


@pytest.mark.usefixtures("fast_paths")
@pytest.mark.parametrize(
    "fault", [None, "_parts", pytest.param("_reply_shift", marks=pytest.mark.slow)]
)
def test_it_is_chosen_only_if_it_reads_an_image_rightly(tmp_path, monkeypatch, caplog, fault):
    name = save_vision_model("qwen3_vl", tmp_path)
    if fault:
        monkeypatch.setattr(Runner, fault, lambda *_: {"_parts": [], "_reply_shift": 0}[fault])
    settings = run_settings(
        f"model.name={name}", "sampler.engine=torch", "sampler.cache_tokens=512"
    )
    engine = make_engine(settings, lambda: policy_of(name)[0])
    assert type(engine) is (TorchEngine if fault else PagedEngine)
    assert ("Its log-probs differ" in caplog.text) == bool(fault)
