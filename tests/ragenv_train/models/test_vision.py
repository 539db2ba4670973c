import asyncio
import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoProcessor

from ragenv.chat.message import Chat, ChatRefused, ImageRefused, Message, PlacedImage
from ragenv.config import ContextSettings
from ragenv.errors import UsageError
from ragenv.rollout import ContextManager, Request, Sampling
from ragenv_train.config.models import ModelSettings
from ragenv_train.learner.networks import load_policy
from ragenv_train.models.families import QWEN_VL, SMOL_VLM
from ragenv_train.models.image_processor import load_image_tokens
from ragenv_train.models.layout import Branch
from ragenv_train.models.loading import load_model, load_tokenizer
from ragenv_train.models.vision import Vision
from ragenv_train.samplers.torch_engine import TorchEngine
from tests.models import make_batch, make_learner, make_row, small_policy, update_on
from tests.pictures import noise
from tests.vision_models import plain_logprobs, save_vision_model

FAMILIES = (*SMOL_VLM, *QWEN_VL)
TILES = {"do_image_splitting": True}
WIDE, TALL, OTHER_WIDE = noise(0, 32, 64), noise(1, 48, 16), noise(2, 32, 64)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    names = {}
    return lambda kind: (
        names.get(kind)
        or names.setdefault(kind, save_vision_model(kind, tmp_path_factory.mktemp(kind)))
    )


def load(name, **settings):
    """The policy, and the same model and image processor as plain transformers has them."""
    policy = load_policy(ModelSettings(name=name, dtype="float32", **settings), 0)
    return policy, load_model(name), policy.backbone.vision.processor._processor


def sequence(policy, *pieces):
    """The ids and placed images of a sequence of ids and images."""
    ids, images = [], []
    for piece in pieces:
        own = [piece] if isinstance(piece, int) else policy.backbone.vision.processor.expand(piece)
        if not isinstance(piece, int):
            images.append(PlacedImage(piece, len(ids), len(ids) + len(own)))
        ids += own
    return tuple(ids), tuple(images)


def sequences(policy):
    """They differ in an image alone, in its place, in the text after it, or have none."""
    return [
        sequence(policy, 40, 41, WIDE, 42, 43, TALL, 44, 45, 46),
        sequence(policy, 40, 41, OTHER_WIDE, 42, 43, TALL, 44, 45, 46),
        sequence(policy, 40, 41, WIDE, 42, 47, WIDE, 44, 45, 46),
        sequence(policy, 40, TALL, 42, 43, 44),
        sequence(policy, 40, 41, 42, 43, 44),
    ]


def rows_of(policy):
    rows = []
    for episode, (ids, images) in enumerate(sequences(policy)):
        mask = [n > 0 and id < 100 for n, id in enumerate(ids)]
        for image in images:
            mask[image.start : image.stop] = [False] * (image.stop - image.start)
        rows.append(replace(make_row(episode, ids, mask, reward=episode), images=images))
    return rows


@pytest.mark.parametrize(
    ("kind", "options"), [*((each, {}) for each in FAMILIES), ("idefics3", TILES)]
)
def test_the_learner_s_logprobs_and_gradients_are_those_of_plain_transformers(saved, kind, options):
    policy, plain, processor = load(saved(kind), train_vision=True, image_processor=options)
    rows, learner = rows_of(policy), make_learner(policy)
    batch = make_batch(rows)
    expected = torch.cat(
        [plain_logprobs(plain, processor, r.ids, r.images)[r.loss_mask[1:]] for r in rows]
    )
    [micro] = learner.passes.plan(batch, np.arange(len(batch)))
    found = learner.passes.run_policy(batch, micro, Sampling()).logprobs[np.argsort(micro.tokens)]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert abs(expected[batch.row_N == 0] - expected[batch.row_N == 1]).max() > 0.01

    found.sum().backward()
    expected.sum().backward()
    for (name, own), plains in zip(
        policy.model.named_parameters(), plain.parameters(), strict=True
    ):
        torch.testing.assert_close(own.grad, plains.grad, atol=2e-3, rtol=1e-3, msg=name)


def sample(engine, requests):
    async def together():
        return await asyncio.gather(*map(engine.sample, requests))

    return asyncio.run(together())


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("limits", [{}, {"tokens_per_pass": 3, "cache_tokens": 48}])
def test_the_sampler_s_logprobs_are_those_of_plain_transformers(saved, kind, limits, device):
    policy, plain, processor = load(saved(kind))
    engine = TorchEngine(policy.to(device), str, **limits)
    requests = [
        Request(ids, 4, Sampling(), seed, frozenset(), images=images)
        for seed, (ids, images) in enumerate(sequences(policy) * 2)
    ]
    replies = sample(engine, requests[:1]) + sample(engine, requests[1:])
    for request, reply in zip(requests, replies, strict=True):
        with torch.no_grad():
            expected = plain_logprobs(
                plain, processor, request.prompt_ids + reply.ids, request.images
            )
        assert reply.logprobs == pytest.approx(
            expected[-4:].tolist(), abs=1e-4 if device == "cpu" else 0.02
        )


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.0), Sampling(1.0, top_k=2)])
def test_a_placeholder_is_never_sampled(saved, sampling):
    policy, _, _ = load(saved("qwen2_5_vl"))
    reserved = list(policy.reserved_ids)
    policy.output_layer.bias = torch.nn.Parameter(torch.zeros(policy.output_layer.out_features))
    policy.output_layer.bias.data[reserved] = 100
    [reply] = sample(TorchEngine(policy, str), [Request((40, 41), 20, sampling, 0, frozenset())])
    assert len(reserved) == 2 and not set(reply.ids) & set(reserved)
    assert min(reply.logprobs) > -20


@pytest.mark.parametrize("more", [[], ["lora.rank=2", "lora.target_modules=[q_proj]"]])
def test_a_frozen_tower_encodes_each_image_once_for_all_networks(saved, monkeypatch, more):
    policy, _, _ = load(saved("idefics3"), train_vision=True if more else None)
    learner = make_learner(
        policy, "kl.loss_coef=0.1", "critic.backbone=own", "actor.lr=0.01", *more
    )
    before, encoded, run_tower = copy.deepcopy(policy.model.state_dict()), [], Vision._run_tower

    def counting(vision, inputs, device):
        encoded.append(len(inputs["pixel_values"]))
        return run_tower(vision, inputs, device)

    monkeypatch.setattr(Vision, "_run_tower", counting)
    requests = [
        Request(ids, 2, Sampling(), 0, frozenset(), images=i) for ids, i in sequences(policy)
    ]
    sample(TorchEngine(policy.sampling_copy(), str), requests * 3)
    for step in (11, 12):
        update_on(learner, rows_of(policy), step)
    assert sum(encoded) == 3
    changed = [n for n, w in policy.model.state_dict().items() if not torch.equal(w, before[n])]
    assert changed and not any("vision_model" in name or "connector" in name for name in changed)


def test_a_pass_in_fp32_never_reads_features_that_were_rounded_to_bf16(saved):
    (policy, _, _), (untouched, _, _) = load(saved("qwen3_vl")), load(saved("qwen3_vl"))
    ids, images = sequence(policy, 40, WIDE, 41)
    branches = [Branch(np.array(ids), np.arange(len(ids)), 0, images)]
    policy.backbone.dtype = torch.bfloat16
    rounded = policy.backbone(branches)
    policy.backbone.dtype = torch.float32
    expected = untouched.backbone(branches)
    assert torch.equal(policy.backbone(branches), expected)
    assert 0 < (rounded - expected).norm() < 0.1 * expected.norm()


def test_the_critic_and_the_reference_see_the_images(saved):
    policy, _, _ = load(saved("qwen2_5_vl"))
    learner = make_learner(policy, "kl.loss_coef=0.1", "critic.backbone=own")
    batch, networks = make_batch(rows_of(policy)[:2]), learner.networks
    own = learner.logprobs(batch, Sampling())
    assert learner.logprobs(batch, Sampling(), networks.reference) == pytest.approx(own)
    torch.nn.init.normal_(networks.critic.head.weight)
    [micro] = learner.passes.plan(batch, np.arange(len(batch)))
    values = learner.passes.run_critic(batch, micro, None)[np.argsort(micro.tokens)].view(2, -1)
    assert values[0, 0] == values[1, 0] and abs(values[0, -1] - values[1, -1]) > 0.01


def test_a_trained_tower_has_a_gradient_in_a_pass_without_images(saved):
    policy, _, _ = load(saved("qwen3_vl"), train_vision=True)
    policy.backbone([Branch(np.arange(40, 44), np.arange(4), 0)]).sum().backward()
    gradients = [weight.grad for weight in policy.backbone.vision.tower["visual"].parameters()]
    assert all(each is not None and not each.any() for each in gradients)


def test_a_text_model_is_never_given_placeholders_without_their_pixels():
    branch = Branch(np.arange(40, 44), np.arange(4), 0, (PlacedImage(WIDE, 1, 3),))
    with pytest.raises(UsageError, match="A critic and a teacher must see"):
        small_policy().backbone([branch])


def test_a_model_that_reads_images_in_another_way_is_refused(saved, monkeypatch):
    monkeypatch.setattr(Vision, "positions", lambda _, part: np.tile(part.indices, (3, 1)))
    with pytest.raises(UsageError, match="reads images in an unsupported way"):
        load(saved("qwen2_vl"))


@pytest.mark.parametrize("options", [{}, TILES, {"max_image_size": {"longest_edge": 16}}])
def test_a_prompt_has_the_ids_that_the_saved_processor_gives(saved, tmp_path, options):
    name = saved("idefics3")
    tokens = load_image_tokens(ModelSettings(name=name, image_processor=options))
    tokenizer = load_tokenizer(name)
    for part in (AutoConfig.from_pretrained(name), tokenizer):
        part.save_pretrained(tmp_path)
    tokens.save(tmp_path)
    contexts = ContextManager(
        tokenizer, ContextSettings(dialect="bare", think=False), image_tokens=tokens
    )
    prompt = contexts.renderer({}, False).render(Chat((Message("user", ("A", WIDE, "B", TALL)),)))
    content = [
        *({"type": "text", "text": "A"}, {"type": "image", "image": WIDE.to_pillow()}),
        *({"type": "text", "text": "B"}, {"type": "image", "image": TALL.to_pillow()}),
    ]
    expected = AutoProcessor.from_pretrained(tmp_path).apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
    )
    assert list(prompt.ids) == expected["input_ids"][0]
    assert (prompt.images[0].stop - prompt.images[0].start > 7) == (options == TILES)


def test_qwen_s_large_images_are_scaled_down_and_its_refusals_are_worded(saved):
    tokens = load_image_tokens(ModelSettings(name=saved("qwen2_5_vl")))
    assert len(tokens.expand(noise(0, 1024, 1024))) == 1024
    with pytest.raises(ImageRefused, match="cannot take an image of 4000 x 2 pixels"):
        tokens.expand(noise(0, 2, 4000))
    misspelt = ModelSettings(name=saved("qwen2_5_vl"), image_processor={"max_pixel": 1})
    with pytest.raises(UsageError, match=r"has no key max_pixel.*max_pixels"):
        load_image_tokens(misspelt).expand(WIDE)


def test_another_family_is_refused_by_name(monkeypatch):
    config = SimpleNamespace(model_type="gemma3", vision_config={})
    monkeypatch.setattr("ragenv_train.models.image_processor.load_config", lambda *_: config)
    with pytest.raises(ChatRefused, match=r"family gemma3.*SmolVLM"):
        load_image_tokens(ModelSettings(name="google/gemma-3-4b-it")).expand(WIDE)


def test_a_key_that_is_no_setting_of_the_processor_never_reaches_transformers(saved):
    settings = ModelSettings(name=saved("qwen2_5_vl"), image_processor={"subfolder": "other"})
    with pytest.raises(UsageError, match="has no key subfolder"):
        load_image_tokens(settings).expand(WIDE)


def test_a_text_model_s_settings_for_images_get_a_warning(caplog):
    load_image_tokens(ModelSettings(name="micro", train_vision=True))
    assert "have no effect, since micro is shown no images" in caplog.text
