"""Training against a stand-in that keeps vLLM's rules on lengths, weight names and memory."""

import asyncio
import contextlib
import json
import os
from types import SimpleNamespace

import pytest
import torch

from ragenv import RunError, UsageError
from ragenv.config.loader import parse_overrides
from ragenv.config.resolve import TINY
from ragenv.rollout import Request, Sampling, Stop
from ragenv_train.cli import main
from ragenv_train.config.resolve import resolve
from ragenv_train.models.loading import load_config, load_model
from ragenv_train.models.weights import plain_weights
from ragenv_train.samplers.replica import make_engine
from ragenv_train.samplers.vllm_base import CheckpointFormat
from ragenv_train.workers.local import LocalWorkers
from tests import fake_vllm
from tests.checkpoint_formats import FAMILIES, saved
from tests.models import run_settings, small_model
from tests.runs import GPU_PRESETS, metrics, with_slow_marks
from tests.shared_card import WORKING_BYTES, pretend_gpu, ray_in_this_process

SMALL = ["train.groups=3", "train.group_size=2", "val.groups=3", "val.baselines=false"]
SMALL += ["filter.ratio=1", "turn.max_turns=1", "context.max_reply_tokens=3"]
FEW_GAMES = "envs.textworld.options.instance_ids={train: [1, 2], val: [3, 3], test: [45, 45]}"
EXTRA = {
    "calculator": ["update.critic_warmup=0"],
    "calculator_warm": [
        "warm_start.episodes=1",
        "context.max_reply_tokens=160",
        "turn.max_turns=3",
    ],
    "mix": [FEW_GAMES, "envs.textworld={turn: {max_turns: 1}, context: {max_reply_tokens: 3}}"],
    "reasoning_gym_levels": ["train.groups=4", "val.groups=4"],
    "sokoban_grid": ["warm_start.episodes=2", "context.max_reply_tokens=96"],
    "textworld": [FEW_GAMES],
    "textworld_warm": [
        FEW_GAMES,
        "warm_start.episodes=1",
        "context.max_reply_tokens=64",
        "turn.max_turns=4",
    ],
}
POSITIONS = {"Qwen/Qwen2.5-Math-1.5B": 4096, TINY: 8192}  # The other Qwen models have 32,768.


def small_qwen(folder, positions=32_768):
    """A saved model of the presets' family, and its number of weights."""
    model = small_model(
        "qwen2", num_hidden_layers=1, max_position_embeddings=positions, tie_word_embeddings=True
    )
    embeddings = model.get_input_embeddings().weight.data
    embeddings[:, 0] = 3  # With this and the next line, about half of all tokens end the reply.
    embeddings[model.config.eos_token_id, 0] += 1.5
    return saved(folder, model), model.num_parameters()


def train(out, env, model, *overrides, steps):
    flags = ["--env", env, "--model", str(model), "--out", str(out), "--steps", str(steps)]
    return main([*flags, "--profile", "gpu", "--dtype", "float32", *SMALL, *overrides])


def open_workers(model, *overrides):
    settings = run_settings(f"model.name={model}", "advantage.estimator=grpo", *overrides)
    return contextlib.closing(LocalWorkers(settings))


def open_engine(model, *overrides):
    settings = run_settings(f"model.name={model}", "sampler.engine=vllm", *overrides)
    return contextlib.closing(make_engine(settings, None))


def nudge(learner, size):
    generator = torch.Generator().manual_seed(0)
    for weight in learner.optimizers["policy"].weights.values():
        weight.data.add_(torch.randn(weight.shape, generator=generator), alpha=size)


def ask(sampler, prompt_length, max_tokens):
    request = Request((7,) * prompt_length, max_tokens, Sampling(), 0, frozenset())
    return asyncio.run(sampler.sample(request))


def share_a_card(monkeypatch, size):
    card = fake_vllm.Card(size)
    pretend_gpu(monkeypatch, card)
    return card, fake_vllm.install(monkeypatch, card)


def smallest_card(settings, weights):
    """The bytes in which a run fits only if the learner never works beside an awake vLLM."""
    trained = 2 if settings.advantage.estimator == "gae" else 1
    networks = trained + settings.kl.needs_reference
    at_rest = 1.01 * weights * (4 * networks + 8 * trained)
    if settings.update.offload:
        return at_rest + 1.01 * weights * WORKING_BYTES * networks
    return at_rest / (1 - settings.sampler.memory_share)


@pytest.mark.parametrize("env", with_slow_marks(GPU_PRESETS))
def test_a_gpu_preset_starts_steps_resumes_and_exports(tmp_path, monkeypatch, env):
    preset = resolve(None, parse_overrides([f"env={env}", "profile=gpu"]), lambda: True)
    model, weights = small_qwen(tmp_path / "base", POSITIONS.get(preset.model.name, 32_768))
    extra = EXTRA.get(env, [])
    if env == "gsm8k":
        rows = [{"question": f"{n} and 1?", "answer": f"#### {n + 1}"} for n in range(40)]
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        extra = [f"options.dataset={tmp_path}/rows.json"]
    card, engines = share_a_card(monkeypatch, smallest_card(preset, weights))

    for steps in (1, 2):
        card.held.clear()  # Each command has a process of its own.
        assert train(tmp_path / "run", env, model, *extra, steps=steps) == 0

    lines = metrics(tmp_path / "run")
    assert [line["step"] for line in lines] == [0, 1, 2]
    assert all(line["logprob_gap"] < 1e-4 for line in lines)
    assert all(line["learner/trained_tokens"] for line in lines[1:])
    assert len(engines) == 2 and all(engine.sleeps for engine in engines)
    assert load_model(str(tmp_path / "run")).num_parameters() == weights


def test_on_ray_too_the_learner_loads_only_while_vllm_sleeps(tmp_path, monkeypatch):
    model, weights = small_qwen(tmp_path / "base")
    settings = ["cluster.env_workers=1", "update.offload=true", "sampler.memory_share=0.9"]
    card, engines = share_a_card(monkeypatch, smallest_card(run_settings(*settings), weights))
    ray_in_this_process(monkeypatch)
    for steps in (1, 2):
        card.held.clear()
        assert train(tmp_path / "run", "sokoban", model, *settings, steps=steps) == 0
    assert len(engines) == 2 and metrics(tmp_path / "run")[2]["logprob_gap"] < 1e-4


def test_a_card_too_small_for_both_is_explained(tmp_path, monkeypatch):
    model, weights = small_qwen(tmp_path)
    card, _ = share_a_card(monkeypatch, 10 * weights)
    with (
        open_workers(model, "sampler.memory_share=0.9") as workers,
        pytest.raises(RunError, match=r"update\.offload=true"),
    ):
        workers.publish(0)
    card.held.clear()
    with open_workers(model, "sampler.memory_share=0.9", "update.offload=true") as workers:
        workers.publish(0)


@pytest.mark.parametrize("family", FAMILIES)
def test_converted_weights_are_those_of_the_checkpoint(tmp_path, family):
    stored = fake_vllm.read_weights(saved(tmp_path, FAMILIES[family]()))
    model = load_model(str(tmp_path))
    assert set(model.state_dict()) - set(stored)
    read = []
    weights = (read.append(name) or (name, weight) for name, weight in plain_weights(model))
    layers = CheckpointFormat(str(tmp_path), torch.float32).layers(weights)
    sent = next(layers)
    assert len(read) < len(model.state_dict()) / 2
    for layer in layers:
        sent |= layer
    if model.config.tie_word_embeddings:
        sent = {name: weight for name, weight in sent.items() if "lm_head" not in name}
    expected = {name: weight for name, weight in stored.items() if ".visual." not in name}
    torch.testing.assert_close(sent, expected, atol=0, rtol=0)


@pytest.mark.parametrize("route", ["memory", "server", "ray"])
@pytest.mark.parametrize(("family", "adapter"), [("mixtral", []), ("qwen3_5", ["lora.rank=2"])])
def test_new_weights_arrive_under_the_checkpoints_names(
    tmp_path, monkeypatch, family, adapter, route
):
    model = saved(tmp_path, FAMILIES[family]())
    with contextlib.ExitStack() as stack:
        if route == "server":
            stack.callback(os.umask, os.umask(0o022))
            settings = [f"sampler.url={stack.enter_context(fake_vllm.serve(model, 256))}"]
        else:
            fake_vllm.install(monkeypatch)
            settings = ["sampler.engine=vllm"]
        if route == "ray":
            ray_in_this_process(monkeypatch)
            settings += ["sampler.replicas=1"]
        workers = stack.enter_context(
            open_workers(
                model, "context={max_tokens: 256, max_reply_tokens: 8}", *adapter, *settings
            )
        )
        [sampler] = workers.copies
        workers.publish(0)
        before = ask(sampler, 20, 1)
        workers.run(nudge, 0.1)
        workers.publish(1)  # It compares the sampler's log-probs with the learner's.
        assert ask(sampler, 20, 1).logprobs != pytest.approx(before.logprobs, abs=0.01)


def test_with_tensor_parallelism_the_weights_pass_through_a_private_folder(tmp_path, monkeypatch):
    engines = fake_vllm.install(monkeypatch)
    model = saved(tmp_path / "base", FAMILIES["mixtral"]())
    other = saved(tmp_path / "other", small_model("mixtral", seed=1, num_local_experts=3))
    settings = f"sampler={{replicas: 1, tensor_parallel: 2, weights_folder: {tmp_path}}}"
    with open_engine(model, settings) as engine:
        engine.load(plain_weights(load_model(str(other))))
        assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("ragenv-*")] == [0o700]
    torch.testing.assert_close(engines[0].weights, fake_vllm.read_weights(other))
    assert not list(tmp_path.glob("ragenv-*"))
    with pytest.raises(UsageError, match=r"Cannot write to sampler\.weights_folder"):
        open_engine(model, f"sampler.weights_folder={tmp_path}/missing")


def test_a_prompt_and_its_reply_may_fill_the_models_whole_context(tmp_path, monkeypatch):
    fake_vllm.install(monkeypatch)
    model, _ = small_qwen(tmp_path, positions=64)
    context = "context={max_tokens: 64, max_reply_tokens: 8}"
    with fake_vllm.serve(model, 64) as url:
        for place in ([], [f"sampler.url={url}"]):
            with open_engine(model, context, *place) as engine:
                for room in (1, 8):
                    reply = ask(engine, 64 - room, room)
                    assert (len(reply.ids), reply.stop) == (room, Stop.LENGTH)
    with open_workers(
        model, "sampler.engine=vllm", "context={max_tokens: 16, max_reply_tokens: 8}"
    ) as workers:
        workers.publish(0)  # The sync check's prompts are longer than this context.
    with pytest.raises(UsageError, match=r"could not start: max_model_len \(65\) is above"):
        open_engine(model, context, "context.max_tokens=65")


def test_a_choice_among_more_tokens_than_vllm_takes_is_explained(monkeypatch):
    fake_vllm.install(monkeypatch)
    grammar = SimpleNamespace(allowed=lambda _: tuple(range(1025)))
    request = Request((7,), 1, Sampling(), 0, frozenset(), grammar=grammar)
    with open_engine(TINY) as engine, pytest.raises(UsageError, match="choice of 1025 tokens"):
        asyncio.run(engine.sample(request))


def test_a_server_that_would_rescale_the_positions_is_refused(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    lengths = {"original_max_position_embeddings": 64, "max_position_embeddings": 128}
    model = saved(tmp_path, small_model("phi3", rope_parameters=rope, **lengths))
    context = "context={max_tokens: 64, max_reply_tokens: 8}"
    with fake_vllm.serve(model, 65) as url, pytest.raises(UsageError, match="--max-model-len 64"):
        open_engine(model, context, f"sampler.url={url}")


def test_a_stale_prefix_cache_is_caught(tmp_path, monkeypatch):
    fake_vllm.install(monkeypatch)
    monkeypatch.setattr(fake_vllm.LLM, "reset_prefix_cache", lambda _: True)
    with open_workers(small_qwen(tmp_path)[0], "sampler.engine=vllm") as workers:
        workers.publish(0)
        workers.run(nudge, 0.05)
        with pytest.raises(RunError, match="nats away"):
            workers.publish(1)


def test_in_bf16_an_update_may_round_away_but_a_dead_sync_is_caught(tmp_path, monkeypatch):
    engines = fake_vllm.install(monkeypatch)
    model = saved(tmp_path, small_model(max_position_embeddings=4096).bfloat16())
    with open_workers(model, "sampler.engine=vllm", "model.dtype=bfloat16") as workers:
        [sampler] = workers.copies
        workers.publish(0)
        before = ask(sampler, 6, 1)
        workers.run(nudge_the_norms, 5e-4)
        workers.publish(1)
        assert ask(sampler, 6, 1).logprobs == before.logprobs

        monkeypatch.setattr(engines[0], "reload_weights", lambda **_: None)
        with pytest.raises(RunError, match="its output did not change"):
            for version in range(2, 99):  # Each of these is too small to show by itself.
                workers.run(nudge_the_norms, 1e-3)
                workers.publish(version)


def nudge_the_norms(learner, size):
    """Their weights are 1, and the next number in bf16 is 1.008."""
    for name, weight in learner.optimizers["policy"].weights.items():
        if "norm" in name:
            weight.data.add_(size)


@pytest.mark.parametrize("family", ["qwen2", "gemma3"])
def test_the_learner_gets_neither_vllms_compiled_code_nor_its_config(tmp_path, monkeypatch, family):
    monkeypatch.setenv("VLLM_USE_BYTECODE_HOOK", "1")
    engines, seen = fake_vllm.install(monkeypatch), []
    model = str(saved(tmp_path, FAMILIES[family]()))
    config_class, decoder = type(load_config(model)), load_model(model).get_decoder()

    def while_vllm_steps(*_):
        seen.append(decoder.forward.__code__.co_name == "compiled")
        return [7], [0.0]

    with open_engine(model, "context={max_tokens: 64, max_reply_tokens: 8}") as engine:
        engines[-1].complete = while_vllm_steps
        ask(engine, 4, 1)
    assert seen == [False] and type(load_config(model)) is config_class


def test_torch_keeps_its_threads_except_while_vllm_samples(monkeypatch):
    engines, seen = fake_vllm.install(monkeypatch), []
    threads = torch.get_num_threads()
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(2)
    try:
        with open_engine(TINY) as engine:
            seen.append(torch.get_num_threads())
            engines[0].complete = lambda *_: seen.append(torch.get_num_threads()) or ([7], [0.0])
            ask(engine, 4, 1)
            seen.append(torch.get_num_threads())
    finally:
        torch.set_num_threads(threads)
    assert seen == [2, 1, 2]
