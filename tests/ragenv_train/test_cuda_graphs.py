"""The fast paths on the stand-in device of `tests/fake_cuda.py`, whose graphs are as strict as CUDA's.

Each `check_` function runs in the process that has that device.
"""

import logging
import logging.handlers
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")

from ragenv.rollout import Sampling
from ragenv_train.config.models import ModelSettings
from ragenv_train.kernels import drawing, layers, paged_attention, paged_cache, softmax
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.networks import load_policy
from ragenv_train.learner.ranks import Ranks
from ragenv_train.models.attention import FastPaths
from ragenv_train.models.loading import load_model
from ragenv_train.models.tiny import tiny_tokenizer
from ragenv_train.samplers.paged.engine import PagedEngine
from ragenv_train.samplers.paged.runner import Runner
from ragenv_train.samplers.torch_engine import TorchEngine
from tests import fake_cuda
from tests.image_requests import gap_to_plain, request_of
from tests.models import random_rows, run_settings, save_model, small_model, small_policy, update_on
from tests.pictures import noise
from tests.ragenv_train.samplers.test_paged_engine import GRAMMAR, assert_same
from tests.ragenv_train.samplers.test_torch_engine import REQUEST, sample
from tests.runs import metrics, train
from tests.vision_models import save_vision_model

ONE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def on_device():
    with fake_cuda.process() as process:
        yield lambda check, *arguments: process.submit(with_warnings, check, *arguments).result()


def with_warnings(check, *arguments):
    """Run the check with uncompiled layers, and return the warnings that it logged."""
    handler = logging.handlers.BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    fake_cuda.launches.clear()
    with (
        patch.object(logging.getLogger("ragenv_train"), "handlers", [handler]),
        patch.object(torch, "compile", lambda function, **_: function),
    ):
        check(*arguments)
    return "\n".join(record.getMessage() for record in handler.buffer)


def engines(**config):
    decode, config = tiny_tokenizer().decode, ONE_LAYER | config
    paged = PagedEngine(small_policy(**config).cuda(), decode, longest=32, cache_tokens=256)
    return paged, TorchEngine(small_policy(**config), decode)


def check_replays(config):
    """The second round is all replays, with other prompts and with the cache at another address."""
    paged, plain = engines(**config)
    held = []
    for first in (2, 30):
        request = replace(
            REQUEST, prompt_ids=tuple(range(first, first + 18)), max_tokens=3, seed=first
        )
        requests = [
            request,
            replace(request, sampling=Sampling(0)),
            replace(request, sampling=Sampling(1, top_p=0.9, top_k=20)),
            replace(request, grammar=GRAMMAR, max_tokens=1),
        ]
        fake_cuda.launches.clear()
        assert_same(sample(paged, requests), sample(plain, requests))
        held += [cache.rows for cache in paged.runner.network.caches._of_layer.values()]
        paged.sleep()
    assert fake_cuda.launches["replay"] == 1 + 3 * 3 + 1, fake_cuda.launches
    assert not {"capture", "_attend", "empty_cache"} & fake_cuda.launches.keys()

    longer = [replace(request, prompt_ids=tuple(range(2, 40)))]  # Its pages need a wider table.
    assert_same(sample(paged, longer), sample(plain, longer))


@pytest.mark.parametrize(
    "config", [{"kind": "qwen3"}, {"kind": "mistral", "sliding_window": 9}], ids=str
)
def test_replayed_passes_give_the_plain_engines_replies(on_device, config):
    assert on_device(check_replays, config) == ""


def check_images(kind, folder):
    """In the second round, only the pass with the image is no replay. The images' shifts differ."""
    name = save_vision_model(kind, folder)
    policy = load_policy(ModelSettings(name=name, dtype="float32"), 0)
    processor = policy.backbone.vision.processor
    paged = PagedEngine(policy.cuda(), str, longest=64, cache_tokens=128, tokens_per_pass=16)
    for image in (noise(0, 48, 64), noise(1, 32, 32)):
        text = range(40, 60 - len(processor.expand(image)))
        requests = [request_of(processor, image, text, max_tokens=2)]
        fake_cuda.launches.clear()
        assert gap_to_plain(load_model(name), processor, requests, sample(paged, requests)) < 1e-4
        paged.sleep()
    assert fake_cuda.launches["replay"] == 1 + 2 and "capture" not in fake_cuda.launches


@pytest.mark.parametrize(
    "kind",
    [
        "qwen3_vl",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("smolvlm", "qwen2_5_vl")),
    ],
)
def test_the_text_after_an_image_is_replayed(on_device, tmp_path, kind):
    assert on_device(check_images, kind, tmp_path) == ""


def check_launches(layers):
    """Replays are counted, and not run."""
    paged, _ = engines(kind="qwen2", num_hidden_layers=layers)
    totals = []
    with patch.object(fake_cuda.Graph, "replay", lambda _: fake_cuda.launches.update(["replay"])):
        for tokens in (1, 8, 28):
            fake_cuda.launches.clear()
            sample(
                paged,
                [replace(REQUEST, prompt_ids=(5,), max_tokens=tokens, seed=n) for n in range(4)],
            )
            totals.append(fake_cuda.launches.total())
    per_step = (totals[2] - totals[1]) / 20
    print(f"{per_step} operations for each decoding step")
    assert 1 <= per_step <= 3


@pytest.mark.parametrize("layers", [1, pytest.param(24, marks=pytest.mark.slow)])
def test_the_host_issues_at_most_three_operations_for_each_decoding_step(on_device, layers):
    assert on_device(check_launches, layers) == ""


def reads_a_value(logits, scale, uniforms):
    return drawing.plain_draw(logits, scale * (float(logits.sum()) * 0 + 1), uniforms)


def has_a_varying_shape(logits, scale, uniforms):
    return drawing.plain_draw(logits[logits[:, 0].isfinite()], scale, uniforms)


def copies_from_the_host(logits, scale, uniforms):
    return drawing.plain_draw(logits + torch.zeros(1).cuda(), scale, uniforms)


def check_uncapturable(draw):
    paged, plain = engines()
    with patch.object(drawing, "draw", draw):
        assert_same(sample(paged, [REQUEST]), sample(plain, [REQUEST]))


@pytest.mark.parametrize("draw", [reads_a_value, has_a_varying_shape, copies_from_the_host])
def test_a_pass_that_cannot_be_captured_runs_without_a_graph(on_device, draw):
    assert "does without CUDA graphs" in on_device(check_uncapturable, draw)


def check_model_that_waits():
    paged, _ = engines(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    paged.check()
    assert "capture" not in fake_cuda.launches


def test_a_model_that_waits_for_the_gpu_is_never_captured(on_device):
    assert "called a synchronizing CUDA operation" in on_device(check_model_that_waits)


def check_moved_buffer():
    send = Runner._send_inputs

    def to_a_new_buffer(runner, *args, **kwargs):
        runner._inputs = runner._inputs.clone()
        return send(runner, *args, **kwargs)

    with patch.object(Runner, "_send_inputs", to_a_new_buffer):
        engines()[0].check()


def test_the_check_at_the_start_finds_a_buffer_that_has_moved(on_device):
    with pytest.raises(ArithmeticError, match="differ from the plain path"):
        on_device(check_moved_buffer)


def check_learner(dtype, capability, fast):
    recipe = ["model.device=cuda", "sampler.engine=torch", "update.micro_batch_tokens=300"]
    settings, rows = run_settings(*recipe), random_rows(0, 6)
    config = {
        "kind": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    }
    expected = update_on(
        Learner(small_policy(**config), settings, Ranks(torch.device("cpu"))), rows
    )
    with (
        patch.object(torch.cuda, "get_device_capability", lambda _: capability),
        patch.object(softmax, "logit_gradient", softmax.plain_logit_gradient),
    ):
        learner = Learner(
            small_policy(dtype=dtype, **config), settings, Ranks(torch.device("cuda"))
        )
        fake_cuda.launches.clear()
        found = update_on(learner, rows)
    assert learner.networks.policy.backbone.fast == learner.networks.critic.backbone.fast == fast
    assert bool(fake_cuda.launches["_flash_attention_backward.default"]) == fast.flash
    assert fake_cuda.launches["_log_sum_and_entropy"]
    for name in ("policy/grad_norm", "value/grad_norm", "policy/entropy"):
        assert found[name] == pytest.approx(expected[name], rel=0.05), name


def test_the_learner_in_bf16(on_device):
    assert on_device(check_learner, torch.bfloat16, (8, 0), FastPaths(True, True)) == ""


def test_the_learner_on_a_card_without_bf16_or_flash_attention(on_device):
    warnings = on_device(check_learner, torch.float32, (7, 5), FastPaths(False, True))
    assert "takes plain attention: FlashAttention needs an Ampere GPU" in warnings


def check_run(folder):
    """The interpreter cannot multiply bf16, so twins stand in. A graph of twins cannot follow the cache."""
    model = save_model(small_model(max_position_embeddings=8192, **ONE_LAYER), folder / "base")
    recipe = [
        "--profile",
        "gpu",
        "--dtype",
        "bfloat16",
        "model.device=cuda",
        "sampler.engine=torch",
    ]
    recipe += [
        "train.groups=1",
        "train.group_size=3",
        "filter.ratio=1",
        "context.max_reply_tokens=4",
    ]
    recipe += [
        "val.groups=1",
        "val.before_training=false",
        "turn.max_turns=1",
        "context.max_tokens=400",
    ]
    twins = {
        layers: ["add_and_norm", "swiglu"], paged_cache: ["store"], paged_attention: ["attend"],
        softmax: ["logit_gradient"],
    }  # fmt: skip
    with pytest.MonkeyPatch.context() as monkeypatch:
        for module, names in twins.items():
            for name in names:
                monkeypatch.setattr(module, name, getattr(module, f"plain_{name}"))
        monkeypatch.setattr(
            "ragenv_train.samplers.paged.graphs.Graphs.run", lambda _, __, run: run()
        )
        monkeypatch.setattr("ragenv_train.learner.fast_paths._MOST_TOKENS", 300)
        assert train(folder / "run", *recipe, model=model, steps=2) == 0
    assert fake_cuda.launches["_draw"] and fake_cuda.launches["_flash_attention_backward.default"]
    assert "empty_cache" not in fake_cuda.launches


def test_a_run_in_bf16_takes_every_fast_path_and_never_empties_the_allocators_cache(
    on_device, tmp_path
):
    assert on_device(check_run, tmp_path) == ""
    assert all(line["logprob_gap"] < 0.05 for line in metrics(tmp_path / "run")[1:])
    assert "micro_batch_tokens: 16384" in (tmp_path / "run/config.yaml").read_text()
