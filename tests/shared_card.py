"""Runs the trainer as if the learner and vLLM shared one GPU. The arithmetic is the CPU's."""

import contextlib
import functools
import inspect
from types import SimpleNamespace

import torch

from ragenv_train import kernels
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.ranks import Ranks
from ragenv_train.plan import hardware
from ragenv_train.workers import local
from ragenv_train.workers.ray import actors, workers

WORKING_BYTES = 4  # For each weight, while the learner works: gradients, activations or a gather.


class CpuCalledCuda(str):
    """torch reads this as the device "cpu". Code that asks for its type is told "cuda"."""

    type = "cuda"


def pretend_gpu(monkeypatch, card):
    """Enter the learner's memory in `card`. As in torch, it is freed only by `empty_cache`."""
    current = SimpleNamespace(learner=None, is_offloaded=False)

    def needed(working):
        if current.is_offloaded:
            return 0
        learner = current.learner
        networks = learner.networks.named().values()
        weights = [weight for network in networks for weight in network.parameters()]
        states = [s for each in learner.optimizers.values() for s in each.adamw.state.values()]
        moments = [tensor for state in states for tensor in state.values() if tensor.ndim]
        extra = WORKING_BYTES * sum(weight.numel() for weight in weights) if working else 0
        return sum(tensor.nbytes for tensor in weights + moments) + extra

    def grow(working=False):
        card.hold("learner", max(card.held.get("learner", 0), needed(working)))

    def after(owner, name, note):
        method = getattr(owner, name)

        @functools.wraps(method)
        def noted(*args, **kwargs):
            result = method(*args, **kwargs)
            note(*args, **kwargs)
            return result

        monkeypatch.setattr(owner, name, noted)

    def built(learner, *_, **__):
        current.learner, current.is_offloaded = learner, False
        card.hold("learner", needed(working=False))
        learner.networks.policy.register_forward_hook(lambda *_: grow(working=True))

    def moved(_, offloaded):
        current.is_offloaded = offloaded
        grow()

    after(Learner, "__init__", built)
    after(Learner, "move", moved)
    for module in (local, actors):
        monkeypatch.setattr(module, "Ranks", lambda _, *place: Ranks(CpuCalledCuda("cpu"), *place))
    monkeypatch.setattr(kernels, "run_on", lambda _: False)
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: card.hold("learner", needed(False)))


class _Reference:
    """Ray's handle on a result. The call is made when the handle is first awaited."""

    def __init__(self, function, *args):
        self._function, self._args = function, args

    def __await__(self):
        args = [arg._function() if isinstance(arg, _Reference) else arg for arg in self._args]
        result = self._function(*args)
        return (yield from result.__await__()) if inspect.isawaitable(result) else result


class _Handle:
    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, name):
        return SimpleNamespace(remote=functools.partial(_Reference, getattr(self._actor, name)))


def ray_in_this_process(monkeypatch):
    """Have `RayWorkers` make its actors here, where they see the stand-ins. One worker only."""

    def remote(kind):
        actor_class = SimpleNamespace(remote=lambda *args: _Handle(kind(*args)))
        return SimpleNamespace(options=lambda **_: actor_class)

    def wait(references, **_):
        for reference in references:
            list(reference.__await__())

    class RayError(Exception):
        pass

    ray = SimpleNamespace(
        remote=remote,
        put=lambda value: _Reference(lambda: value),
        wait=wait,
        kill=lambda _: None,
        exceptions=SimpleNamespace(RayError=RayError, RayTaskError=RayError),
        util=SimpleNamespace(
            placement_group=lambda *_, **__: SimpleNamespace(wait=lambda _: True),
            remove_placement_group=lambda _: None,
            scheduling_strategies=SimpleNamespace(PlacementGroupSchedulingStrategy=lambda *_: None),
        ),
    )
    monkeypatch.setattr(workers, "import_ray", lambda: ray)
    monkeypatch.setattr(workers, "connected", lambda *_: contextlib.nullcontext("unused"))
