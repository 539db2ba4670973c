"""4 groups of 8 episodes of 3 turns, sampled with log-probs, always on the CPU."""

import argparse
import asyncio
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.speed.models import run_settings
from benchmarks.speed.peers import llama_server, vllm_cpu
from benchmarks.speed.peers.episodes import REPLY_TOKENS, Completion, Player, Turn, play
from benchmarks.speed.work import Done, Skipped
from ragenv.rollout import Request, Sampling
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.networks import load_policy
from ragenv_train.models.loading import load_model
from ragenv_train.samplers.replica import make_engine


def ragenv(args: argparse.Namespace) -> Iterator[Done]:
    settings, seeds = _settings(args), itertools.count()
    engine = make_engine(settings, lambda: load_policy(settings.model, settings.seed))

    async def sample(prompt: list[int]) -> Completion:
        request = Request(tuple(prompt), REPLY_TOKENS, Sampling(), next(seeds), frozenset())
        reply = await engine.sample(request)
        return list(reply.ids), list(reply.logprobs)

    own = Player(os.getpid(), lambda repeat: asyncio.run(play(sample, repeat)))
    yield from _repeats(own, settings.model.name)


def llama_cpp(args: argparse.Namespace) -> Iterator[Done]:
    if not args.llama_server:
        raise Skipped("give --llama-server PATH")
    model, threads = _settings(args).model, torch.get_num_threads()
    with llama_server.started(args.llama_server, model, threads, args.llama_flags) as peer:
        yield from _repeats(peer, model.name)


def vllm(args: argparse.Namespace) -> Iterator[Done]:
    if not args.vllm_python:
        raise Skipped("give --vllm-python PATH")
    model, threads = _settings(args).model, torch.get_num_threads()
    options = {"model": model.name, "dtype": model.dtype} | args.vllm_options
    with vllm_cpu.started(args.vllm_python, threads, options) as peer:
        yield from _repeats(peer, model.name)


def _settings(args: argparse.Namespace) -> RunSettings:
    return run_settings(args, {"model": {"device": "cpu"}})


def _repeats(peer: Player, model: str) -> Iterator[Done]:
    gap = _logprob_gap(peer.play(0)[-1], model)
    yield Done()
    for repeat in itertools.count(1):
        cpu_at_start = _cpu_seconds(peer.pid)
        work = _work_done(peer.play(repeat))
        cpu = _cpu_seconds(peer.pid) - cpu_at_start
        remark = f"{work}; {gap:.0e} nats from transformers; {cpu:.1f} s of CPU"
        status = Path(f"/proc/{peer.pid}/status").read_text()
        yield Done(remark=remark, peak_bytes=int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) << 10)


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _work_done(turns: list[Turn]) -> str:
    read = sum(len(prompt) for prompt, _, _ in turns)
    logprobs = [logprob for _, _, logprobs in turns for logprob in logprobs]
    mean = sum(logprobs) / len(logprobs)
    return f"{read} prompt tokens, {len(logprobs)} sampled at a mean log-prob of {mean:.1f}"


@torch.no_grad()
def _logprob_gap(turn: Turn, model: str) -> float:
    """The largest difference between a turn's log-probs and those of plain transformers."""
    prompt, reply, logprobs = turn
    ids = torch.tensor([prompt + reply[:-1]])
    logits = load_model(model)(input_ids=ids, logits_to_keep=len(reply)).logits[0]
    expected = logits.log_softmax(-1)[range(len(reply)), reply]
    return float((expected - torch.tensor(logprobs)).abs().max())
