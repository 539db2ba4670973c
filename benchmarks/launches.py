"""Counts the operations that the host issues for one PPO update. It needs Triton, and no GPU.

    python -m benchmarks.launches

On a GPU each operation is a launch. The model has Qwen2.5-0.5B's 24 layers and 14 heads, but is so narrow
that its arithmetic takes little time. The update has a critic of its own, recomputes activations, fits
in one pass, and ends by handing the weights to the sampler and checking them.

Each of torch's operators counts, unless it is a view. So does each kernel, and each sampler's pass that a
GPU would replay as a graph. torch's compiler writes its Triton kernels as for a GPU. They cannot run
here, so they write zeros.
"""

import argparse
import contextlib
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch._inductor import config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from transformers import Qwen2Config, Qwen2ForCausalLM

from benchmarks.speed.models import run_settings
from ragenv_train.kernels import drawing, flash, layers, paged_attention, paged_cache, softmax
from ragenv_train.learner.trials import LayerTrial
from ragenv_train.loop import learn, play
from ragenv_train.models import activations, attention, llama
from ragenv_train.models.tiny import tiny_tokenizer
from ragenv_train.samplers.paged.graphs import Graphs
from ragenv_train.self_test.speed import QWEN_SHAPE
from ragenv_train.trainer import open_trainer

_NARROW = {
    "hidden_size": 112,
    "intermediate_size": 64,
    "vocab_size": 8192,
    "tie_word_embeddings": False,
}
_RECIPE = {
    "model": {"device": "cpu"},
    "context": {"max_reply_tokens": 28, "stop_strings": []},
    "turn": {"max_turns": 1},
    "train": {"groups": 4, "group_size": 2},
    "val": {"groups": 1},
    "filter": {"ratio": 1},
}
_KERNELS = {
    drawing: ["draw"],
    flash: ["forward", "backward"],
    layers: ["add_and_norm", "swiglu"],
    paged_attention: ["attend"],
    paged_cache: ["store"],
    softmax: ["log_sum_and_entropy", "logit_gradient"],
}


class _Launches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts: Counter[str] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise nothing would be compiled while it counts.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts[op.__name__] += not op.is_view
        return op(*args, **kwargs or {})

    def as_one(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            before = self.counts.copy()
            with _disable_current_modes():
                result = function(*args, **kwargs)
            self.counts = before + Counter([name])
            return result

        return counted


def _write_zeros(kernel: Any, *args: Any, **_: Any) -> None:
    for name, argument in zip(kernel.fn.arg_names, args, strict=False):
        if "out_ptr" in name:
            argument.zero_()


@contextlib.contextmanager
def _as_on_a_gpu(launches: _Launches) -> Iterator[None]:
    changes: list[Any] = [
        patch.dict(os.environ, TRITON_INTERPRET="1"),
        config.patch(cpu_backend="triton", force_pointwise_cat=True, force_disable_caches=True),
        config.patch(compile_threads=1),
        patch("torch.utils._triton.triton_hash_with_backend", lambda: "none"),
        patch.object(CachingAutotuner, "precompile"),
        patch.object(CachingAutotuner, "run", launches.as_one("compiled kernel", _write_zeros)),
        patch.object(LayerTrial, "check"),  # Zeros would fail it.
        patch.object(Graphs, "run", launches.as_one("graph", Graphs.run)),
        # On CUDA, a plain pass has one kernel for each norm, and one for attention.
        patch.object(llama, "rms_norm", launches.as_one("rms_norm", activations.rms_norm)),
        patch.object(attention, "_unfused_is_faster", lambda *_: False),
    ]
    for module, names in _KERNELS.items():
        for name in names:
            twin = getattr(module, f"plain_{name}")
            changes.append(patch.object(module, name, launches.as_one(name, twin)))
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(change)
        yield


def count_updates(model: str, fast: bool) -> list[Counter[str]]:
    """For the first update, which also makes the optimisers' state, and for the second."""
    launches, counts = _Launches(), []
    passes = {"update": {"recompute_activations": True, "micro_batch_tokens": 4096}}
    with _as_on_a_gpu(launches) if fast else contextlib.nullcontext():
        settings = run_settings(argparse.Namespace(model=model, dtype="bfloat16"), _RECIPE | passes)
        with open_trainer(settings) as trainer:
            for step in (1, 2):
                episodes = play(trainer, step)
                launches.counts.clear()
                with launches:
                    learn(trainer, step, episodes)
                counts.append(launches.counts.copy())
    return counts


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        Qwen2ForCausalLM(Qwen2Config.from_dict(QWEN_SHAPE | _NARROW)).save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        for name, fast in (("plain", False), ("fast", True)):
            first, second = count_updates(folder, fast)
            commonest = ", ".join(f"{op} {count}" for op, count in second.most_common(4))
            print(
                f"{name}: {second.total()} operations ({commonest}); {first.total()} in the first update"
            )


if __name__ == "__main__":
    main()
