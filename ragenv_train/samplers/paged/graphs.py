"""Replays a pass as a CUDA graph: one launch from the host, in place of hundreds."""

import logging
from collections.abc import Callable, Hashable

import torch

from ragenv.errors import first_line
from ragenv_train.models.fallback import is_out_of_memory

logger = logging.getLogger(__name__)

Pass = Callable[[], object]
"""It must read and write only tensors that outlive it, with no look at their values by the host."""


class Graphs:
    """The graphs share their working memory, since they never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self.enabled = device.type == "cuda"
        self.forget()

    def forget(self) -> None:
        """Call this when a tensor that the passes use is replaced."""
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle() if self.enabled else None

    def run(self, name: Hashable, compute: Pass) -> None:
        """Run the pass once. Passes with one `name` must do the same with the same tensors."""
        if graph := self._graphs.get(name):
            graph.replay()
            return
        compute()  # This also compiles its kernels, which a capture could not.
        if self.enabled:
            self._or_give_up(lambda: self._capture(name, compute))

    def try_out(self, compute: Pass) -> None:
        """Do without graphs if this pass waits for the GPU. That is gentler than a failed capture."""
        compute()
        if not self.enabled:
            return
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._or_give_up(compute)
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def _capture(self, name: Hashable, compute: Pass) -> None:
        """Capturing runs nothing. The learner may be at work in another thread meanwhile."""
        graph = torch.cuda.CUDAGraph()
        # A capture that fails leaves its own stream current. The outer block switches back.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"),
        ):
            compute()
        self._graphs[name] = graph

    def _or_give_up(self, attempt: Pass) -> None:
        try:
            attempt()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self.enabled = False
            logger.warning(
                "The sampler does without CUDA graphs, and is slower. Its pass cannot be captured: %s",
                first_line(error),
            )
