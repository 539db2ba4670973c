"""Against a real vLLM, where one is installed; and the client's checks against a stand-in."""

import asyncio
import contextlib
import functools
import importlib.util
import json
import os
import socket
import subprocess
import sys
import time

import pytest
import torch

from ragenv import Outage, RunError
from ragenv.rollout import Request, Sampling, Stop
from ragenv_train.models.loading import load_model
from ragenv_train.models.probe import probe_plain_model
from ragenv_train.models.weights import plain_weights
from ragenv_train.samplers.replica import make_engine
from ragenv_train.samplers.sync_check import SyncCheck
from ragenv_train.samplers.vllm_engine import VllmEngine
from ragenv_train.samplers.vllm_server import VllmServer
from ragenv_train.trainer import open_trainer
from tests.checkpoint_formats import FAMILIES, saved
from tests.models import make_batch, make_row, run_settings
from tests.runs import metrics, train
from tests.servers import stand_in

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

DEVICE = f"model.device={'cuda' if torch.cuda.is_available() else 'cpu'}"
SMALL = [
    DEVICE,
    "context.max_tokens=512",
    "turn.max_turns=2",
    "train.temperature=0.7",
    "val.groups=2",
]
FREE = [
    "context={restrict_actions: false, max_reply_tokens: 6}",
    "train={top_k: 50, top_p: 0.8}",
    "filter.ratio=1",
]
SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64}  # For vLLM's kernels.
ENGINE = ["sampler={engine: vllm, eager: true, batched_tokens: 1024, max_replies: 32}"]


def assert_trained(out):
    lines = metrics(out)
    assert len(lines) == 4 and max(line["logprob_gap"] for line in lines) < 1e-3
    assert all(line["policy/grad_norm"] > 0 for line in lines[1:])
    print([line["logprob_gap"] for line in lines])


def nudge(learner):
    for weight in learner.optimizers["policy"].weights.values():
        weight.data.add_(torch.randn_like(weight), alpha=0.003)


def assert_a_dead_sync_is_caught(trainer, kind, monkeypatch):
    for version in (1, 2):
        trainer.workers.sleep_samplers()
        trainer.workers.run(nudge)
        trainer.workers.publish(version)
    monkeypatch.setattr(kind, "load", lambda *_: None)
    monkeypatch.setattr(kind, "sleep", lambda *_: None)
    trainer.workers.run(nudge)
    with pytest.raises(RunError, match="does not have the learner's weights"):
        trainer.workers.publish(3)


def through_transformers(monkeypatch):
    """From 0.35 on, vLLM runs Llama and Qwen2 like this without being told to."""
    import vllm

    monkeypatch.setattr(vllm, "LLM", functools.partial(vllm.LLM, model_impl="transformers"))


@needs_vllm
def test_an_engine_trains_a_real_model(tmp_path, smol, monkeypatch):
    through_transformers(monkeypatch)
    for steps in (2, 3):  # The second command resumes.
        assert train(tmp_path, "--profile", "laptop", *SMALL, *ENGINE, model=smol, steps=steps) == 0
    assert_trained(tmp_path)


@needs_vllm
@pytest.mark.parametrize("rank", [0, 4])
def test_adapters_sleep_the_prefix_cache_and_a_dead_sync(smol, monkeypatch, rank):
    settings = run_settings(
        f"model.name={smol}", f"lora.rank={rank}", "advantage.estimator=grpo", *SMALL, *ENGINE
    )
    with open_trainer(settings) as trainer:
        engine, long = (
            trainer.workers.replica.engine,
            Request(tuple(range(100, 400)), 1, Sampling(0), 0, frozenset()),
        )
        engine._sleeps = True  # It frees nothing on a CPU, but takes the same calls.
        trainer.workers.publish(0)
        before = asyncio.run(engine.sample(long))
        trainer.workers.sleep_samplers()
        trainer.workers.run(nudge)
        trainer.workers.publish(1)
        after = asyncio.run(engine.sample(long))
        again = asyncio.run(engine.sample(long))
        assert again.logprobs == pytest.approx(after.logprobs, abs=1e-3)
        row = make_row(0, long.prompt_ids + after.ids, [0] * 300 + [1])
        [expected] = trainer.workers.learner.logprobs(make_batch([row]), Sampling())
        assert after.logprobs[0] == pytest.approx(expected, abs=1e-3) != before.logprobs[0]
        with monkeypatch.context() as patch:
            patch.setattr(engine._llm, "reset_prefix_cache", lambda: False)
            with pytest.raises(Outage, match="could not reset"):
                engine.load(iter(()))
        assert_a_dead_sync_is_caught(trainer, VllmEngine, monkeypatch)


def pack_the_experts(model):
    """vLLM's CPU kernel needs its experts packed, and vLLM packs only those it loads at the start."""
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


@needs_vllm
@pytest.mark.parametrize("family", ["qwen2", "mixtral", "qwen3_moe", "qwen3_5"])
def test_converted_weights_arrive_and_the_whole_context_is_usable(tmp_path, monkeypatch, family):
    for seed, name in enumerate(("old", "new")):
        saved(tmp_path / name, FAMILIES[family](seed=seed, max_position_embeddings=512, **SIZES))
    new = load_model(str(tmp_path / "new"))
    expected = probe_plain_model(new)
    if family == "qwen2":
        through_transformers(monkeypatch)
    dtype = "bfloat16" if family == "qwen3_5" else "float32"  # Its kernels have no fp32.
    settings = run_settings(f"model.name={tmp_path}/old", f"model.dtype={dtype}", *SMALL, *ENGINE)
    with contextlib.closing(make_engine(settings, None)) as engine:
        with pytest.raises(RunError, match="nats away"):
            asyncio.run(SyncCheck(settings.model)([engine], expected))
        engine.load(plain_weights(new))
        if not torch.cuda.is_available():
            engine._llm.apply_model(pack_the_experts)
        asyncio.run(SyncCheck(settings.model)([engine], expected))
        for room in (1, 8):
            request = Request((7,) * (512 - room), room, Sampling(0), 0, frozenset())
            reply = asyncio.run(engine.sample(request))
            assert (len(reply.ids), reply.stop) == (room, Stop.LENGTH)


@needs_vllm
def test_the_learner_never_runs_vllms_compiled_code(tmp_path, monkeypatch):
    through_transformers(monkeypatch)
    monkeypatch.setenv("VLLM_USE_AOT_COMPILE", "0")  # From 0.35 on, it is off for such a model.
    folder = str(saved(tmp_path, FAMILIES["qwen2"](max_position_embeddings=512, **SIZES)))
    model, seen = load_model(folder), set()
    expected = probe_plain_model(model)
    settings = run_settings(f"model.name={folder}", *SMALL, *ENGINE, "sampler.eager=false")
    with contextlib.closing(make_engine(settings, None)) as engine:
        [decoder] = engine._llm.apply_model(lambda vllms: vllms.model)
        plain_code = model.model.forward.__code__

        def during_a_pass(frame, event, _):
            seen.add(model.model.forward.__code__ is plain_code)

        sys.setprofile(during_a_pass)
        try:
            asyncio.run(SyncCheck(settings.model)([engine], expected))
        finally:
            sys.setprofile(None)
        assert type(decoder) is type(model.model) and decoder.compiled and seen == {True}
        assert probe_plain_model(model) == pytest.approx(expected)
        assert probe_plain_model(load_model(folder)) == pytest.approx(expected)


@pytest.fixture(scope="module")
def server(smol):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = (
        "--host 127.0.0.1 --enforce-eager --dtype float32 --max-model-len 1024 --max-num-seqs 32"
    )
    flags += f" --logprobs-mode processed_logprobs --port {port} --model {smol} --distributed-executor-backend uni"
    own = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    own["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *flags.split()]
    with subprocess.Popen(command, env=os.environ | own) as process:
        try:
            while process.poll() is None:
                with socket.socket() as client:
                    if not client.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(1)
            yield f"sampler.url=http://127.0.0.1:{port}"
        finally:
            process.terminate()


@needs_vllm
def test_a_server_trains_a_real_model(tmp_path, smol, server, monkeypatch):
    assert train(tmp_path, "--profile", "laptop", *SMALL, *FREE, server, model=smol, steps=3) == 0
    assert_trained(tmp_path)
    with open_trainer(
        run_settings(f"model.name={smol}", "advantage.estimator=grpo", *SMALL, server)
    ) as trainer:
        trainer.workers.publish(0)
        request = Request(
            tuple(trainer.envs.tokenizer.encode("1, 2, 3,")),
            20,
            Sampling(0),
            0,
            frozenset(),
            ("5,",),
        )
        reply = asyncio.run(trainer.workers.replica.engine.sample(request))
        assert (trainer.envs.tokenizer.decode(reply.ids), reply.stop) == (
            " 4, 5,",
            Stop.STOP_STRING,
        )
        assert_a_dead_sync_is_caught(trainer, VllmServer, monkeypatch)


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ({"/v1/models": (200, {"data": [{"id": "other"}]})}, 2, "has other, not tiny"),
        (
            {"/v1/models": (200, {"data": [{"id": "tiny", "max_model_len": 99}]})},
            2,
            "server's limit of 99",
        ),
        ({"/tokenize": (200, {"tokens": [1]})}, 2, "another tokenizer"),
        ({"/is_paused": (404, {})}, 2, "VLLM_SERVER_DEV_MODE=1"),
        ({"/reset_prefix_cache": (200, {"success": False})}, 1, "could not reset"),
        ({}, 1, "does not have the learner's weights"),
    ],
)
def test_a_server_that_does_not_fit_is_refused(tmp_path, tokenizer, capsys, fault, status, cause):
    def answer(method, path, headers, body):
        choice = {"token_ids": [5], "logprobs": {"token_logprobs": [-0.5]}}
        tokens = tokenizer.encode(json.loads(body)["prompt"]) if path == "/tokenize" else []
        return fault.get(
            path, (200, {"data": [{"id": "tiny"}], "tokens": tokens, "choices": [choice]})
        )

    with stand_in(answer) as url:
        assert train(tmp_path, f"sampler.url={url}") == status
    assert cause in capsys.readouterr().err
