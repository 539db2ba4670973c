"""One rank of a large run in this process, and a count of the bytes that torch allocates for it."""

import contextlib
import gc
import itertools
import os
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from ragenv.user.code import current_user_code
from ragenv_train.learner.ranks import Ranks
from ragenv_train.workers.ray import actors


@contextlib.contextmanager
def counted_bytes(*folders):
    """Afterwards, `peak` and `left` tell what the block allocated.

    torch reports a mapped file as an allocation. Those of the files in `folders` are left out.
    """
    count = SimpleNamespace()
    gc.collect()
    # The profiler sees only this thread, so transformers must not read weights in others.
    with (
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        torch.autograd.profiler.profile(profile_memory=True) as profile,
    ):
        torch.autograd._enable_record_function(False)  # Recording each operator would be slow.
        try:
            yield count
        finally:
            torch.autograd._enable_record_function(True)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    mapped = {path.stat().st_size for each in folders for path in Path(each).rglob("*.safetensors")}
    changes = [event.nbytes() for event in events if abs(event.nbytes()) not in mapped]
    totals = list(itertools.accumulate(changes))
    count.peak, count.left = max(totals), totals[-1]


def make_actor(kind):
    with patch.object(actors, "tune_process"):
        return kind(os.curdir, None, current_user_code())


@contextlib.contextmanager
def one_rank(settings, rank=0):
    """A started `LearnerActor` on torch's fake process group. Sizes are real, and values are not."""
    if (size := settings.cluster.workers) > 1:
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        actor = make_actor(actors.LearnerActor)
        with patch.object(dist, "init_process_group"):
            actor.start(settings, rank, rendezvous="")
        with patch.object(Ranks, "gather", lambda _, value: [value]):  # No other rank sends any.
            yield actor
    finally:
        if size > 1:
            dist.destroy_process_group()
