"""The checks of `--self-test`. They run on the device that a run would choose, most with the tiny model."""

import importlib.util
import os
import resource
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ragenv_train
from ragenv.config.loader import merge, nest
from ragenv.config.resolve import TINY
from ragenv.errors import RunError
from ragenv.rollout import Sampling
from ragenv_train.config.models import ModelSettings
from ragenv_train.config.resolve import resolve
from ragenv_train.models.layout import Branch
from ragenv_train.models.loading import load_model
from ragenv_train.models.policy import Policy
from ragenv_train.models.probe import probe, probe_plain_model
from ragenv_train.plan import hardware
from ragenv_train.plan.automatic import fill_in
from ragenv_train.self_test import Skipped
from ragenv_train.trainer import open_trainer

_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.05}  # In nats per token, or as a share of a gradient.
_SMALL_RUN = {
    "env": "sokoban",
    "profile": "gpu",
    "recipe": "starpo_s",  # PPO on free replies, with a critic of its own.
    "steps": 2,
    "model": {"name": TINY},
    "sampler": {"engine": "torch"},
    "train": {"groups": 2, "group_size": 4},
    "val": {"groups": 1, "baselines": False, "before_training": False},
    "turn": {"max_turns": 2},
    "context": {"max_reply_tokens": 16},
    "filter": {"ratio": 1},
    "cluster": {"start_seconds": 300},
    "actor": {"lr": 1e-3},  # One update changes the log-probs by far more than the tolerance.
}
# For runs whose weights are compared. Among four moves, rounding hardly ever changes a draw. With a
# large epsilon, AdamW does not magnify the rounding of small gradients.
_REPEATABLE = {
    "recipe": "listed_moves+from_scratch",
    "actor": {"eps": 1e-2, "lr": 1e-2},
    "critic.eps": 1e-2,
}


def device() -> str:
    """Torch can use the machine's GPUs, and each of them multiplies correctly."""
    gpus = range(torch.cuda.device_count() if hardware.has_gpu() else 0)
    if not gpus and any(Path("/dev").glob("nvidia[0-9]*")):
        hidden = "CUDA_VISIBLE_DEVICES" in os.environ
        _require(
            hidden, f"This machine has an NVIDIA GPU that torch {torch.__version__} cannot use."
        )
    matrix = torch.rand(256, 256, generator=torch.Generator().manual_seed(0))
    for name in [f"cuda:{gpu}" for gpu in gpus] or ["cpu"]:
        product = torch.mm(matrix.to(name), matrix.to(name))
        _within(f"error on {name}", _distance(product, matrix.double() @ matrix.double()), 1e-3)
    names = ", ".join(torch.cuda.get_device_name(gpu) for gpu in gpus)
    return f"{names or 'CPU'}, in {_dtype()}, with torch {torch.__version__}"


def precision() -> str:
    """The policy's log-probs are those of plain transformers in fp32 on the CPU."""
    expected, remarks = probe_plain_model(load_model(TINY)), []
    for dtype in dict.fromkeys(["float32", _dtype()]):
        gap = np.abs(probe(_policy(dtype)) - expected).mean()
        remarks.append(_within(f"log-prob gap in {dtype}", gap, _TOLERANCE[dtype]))
    return ", ".join(remarks)


def packing() -> str:
    """A prefix tree gives the gradient that its two rows give in plain transformers."""
    rows = np.random.default_rng(0).integers(2, 256, (2, 500))
    rows[1, :200] = rows[0, :200]
    nodes = np.array([np.r_[0:500], np.r_[0:200, 500:800]])  # The second row forks at token 200.
    policy, plain = _policy(_dtype()), load_model(TINY)
    _require(policy.backbone.packed, "The model fell back to plain rows.")
    hidden = policy.backbone([Branch(rows[0], nodes[0], 0), Branch(rows[1], nodes[1], 200)])
    logprobs = policy.distribution(hidden[nodes[:, :-1].ravel()], Sampling()).logprobs
    ids = torch.from_numpy(rows)
    torch.nn.functional.nll_loss(logprobs, ids[:, 1:].flatten().to(hidden.device)).backward()
    plain(input_ids=ids, labels=ids).loss.backward()
    found, expected = (_joined([w.grad for w in m.parameters()]) for m in (policy.model, plain))
    return _within("gradient error", _distance(found, expected), _TOLERANCE[_dtype()])


def torch_sampler() -> str:
    """The torch sampler's log-probs are the learner's, before and after an update."""
    return _figures(_train("run"))


def resume() -> str:
    """A run that is stopped and resumed ends with the weights of an unbroken one."""
    exact = not hardware.has_gpu()
    settings = _REPEATABLE | {"model.dtype": _dtype() if exact else "float32"}
    unbroken = _train("unbroken", settings)
    _train("resumed", settings, on_step=ragenv_train.Step.stop)
    steps: list[int] = []
    resumed = _train("resumed", settings, on_step=lambda step: steps.append(step.number))
    _require(steps == [2], f"After step 1, the resumed run made the steps {steps}.")
    remark = _same_update(resumed, unbroken, 0 if exact else 0.01)
    return "the same weights, bit for bit" if exact else remark


def export() -> str:
    """In plain transformers, an exported checkpoint gives the log-probs that it sampled with."""
    steps: list[ragenv_train.Step] = []
    run = _train("run", {"checkpoints.every": 1}, on_step=steps.append)
    model = load_model(str(ragenv_train.export(run.out, out="exported", step=1)))
    episode = steps[1].episodes[0]
    reply = episode.turns[0].reply
    logits = model(input_ids=torch.tensor([episode.prompt_ids(0) + reply.ids[:-1]])).logits[0]
    logprobs = logits[-len(reply.ids) :].log_softmax(-1)[range(len(reply.ids)), list(reply.ids)]
    gap = (logprobs.detach() - torch.tensor(reply.logprobs)).abs().mean()
    return _within("log-prob gap", float(gap), _TOLERANCE[_dtype()])


def vllm_sync() -> str:
    """vLLM's log-probs are the learner's, before and after it is given new weights."""
    return _figures(_train("run", _vllm_settings()))


def vllm_sleep() -> str:
    """vLLM gives back its memory for an update, and wakes with the learner's weights."""
    given = merge([_SMALL_RUN, nest(_vllm_settings())])
    if not hardware.has_gpu():
        raise Skipped("vLLM sleeps only on a GPU")
    at_first = torch.cuda.mem_get_info()[0]
    with open_trainer(fill_in(resolve(None, given, hardware.has_gpu))) as trainer:
        trainer.workers.publish(0)
        awake = torch.cuda.mem_get_info()[0]
        trainer.workers.sleep_samplers()
        taken, freed = at_first - awake, torch.cuda.mem_get_info()[0] - awake
        trainer.workers.publish(1)  # This compares its log-probs with the learner's.
    remark = f"sleep freed {freed / 2**30:.1f} of {taken / 2**30:.1f} GiB"
    _require(freed > taken / 2, f"vLLM keeps its memory: {remark}.")
    return remark


def two_workers() -> str:
    """Two sharded workers make the update that one makes, and resume with the usual settings."""
    _skip_without("ray")
    if hardware.has_gpu() and torch.cuda.device_count() < 2:
        raise Skipped("there is only one GPU")
    in_fp32 = _REPEATABLE | {"model.dtype": "float32"}
    two = _train("two", in_fp32, workers=2)
    remark = _same_update(two, _train("one", in_fp32), 0.01)
    torch.cuda.empty_cache()
    usual = _REPEATABLE | {"model.dtype": _dtype(), "sampler.engine": "auto", "steps": 3}
    return f"{remark}, {_figures(_train('two', usual, workers=2))}"


def _dtype() -> str:
    return hardware.choose_dtype(ModelSettings())


def _policy(dtype: str) -> Policy:
    policy = Policy(load_model(TINY), getattr(torch, dtype))
    return policy.to(hardware.choose_device(ModelSettings()))


def _vllm_settings() -> dict[str, Any]:
    _skip_without("vllm")
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")  # In GiB, in place of half of all RAM.
    return {"sampler.engine": "vllm", "sampler.eager": not hardware.has_gpu()}


def _train(out: str, changes: dict[str, Any] | None = None, **flags: Any) -> ragenv_train.Result:
    settings = merge([_SMALL_RUN, nest(changes or {})])
    run = ragenv_train.train(out=out, settings=settings, **flags)
    for row in run.metrics[1:]:
        learned = row.get("policy/grad_norm") and not row.get("learner/skipped_steps")
        _require(learned, f"The gradient of step {row['step']} was zero or not finite.")
    return run


def _figures(run: ragenv_train.Result) -> str:
    """Require that the sampler agreed with the learner, and say what the run took."""
    gap = np.array([row["logprob_gap"] for row in run.metrics[1:]], dtype=float).max()
    unit = 2**30 if sys.platform == "darwin" else 2**20
    memory = f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit:.1f} GiB of RAM"
    if torch.cuda.is_initialized():
        memory += f" and {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB of GPU memory"
    speed = f"{run.metrics[-1]['tokens_per_second']:,.0f} tokens/s"
    return f"{_within('log-prob gap', gap, _TOLERANCE[_dtype()])}, {speed}, {memory}"


def _same_update(run: ragenv_train.Result, other: ragenv_train.Result, tolerance: float) -> str:
    start, found, expected = (
        _joined(list(load_model(str(name)).parameters())) for name in (TINY, run.model, other.model)
    )
    return _within("update error", _distance(found - start, expected - start), tolerance)


def _joined(tensors: list[Any]) -> Tensor:
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def _distance(found: Tensor, expected: Tensor) -> float:
    """The length of their difference, as a share of the length of `expected`."""
    return float((found.cpu() - expected).norm() / expected.norm())


def _within(name: str, value: float, tolerance: float) -> str:
    _require(value <= tolerance, f"The {name} is {value:.2g}, and may be at most {tolerance:g}.")
    return f"{name} {value:.1g}"


def _require(condition: object, failure: str) -> None:
    if not condition:
        raise RunError(failure)


def _skip_without(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise Skipped(f"{package} is not installed")
