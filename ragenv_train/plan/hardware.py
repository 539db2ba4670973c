"""Choices that depend on the machine."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

from ragenv.errors import UsageError
from ragenv_train.config.models import ModelSettings

_GC_THRESHOLD = 20_000
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # Options of glibc's mallopt.


def has_gpu() -> bool:
    return torch.cuda.is_available()


def choose_device(settings: ModelSettings, remote: bool = False) -> str:
    """`cpu` or `cuda`. On a `remote` cluster the GPUs may all be elsewhere, so they go unchecked."""
    if settings.device == "auto" and remote and not has_gpu():
        raise UsageError(
            "This machine has no GPU, and the cluster may. Set model.device to cuda or cpu."
        )
    if settings.device == "cuda" and not (remote or has_gpu()):
        raise UsageError("model.device=cuda, but torch finds no CUDA GPU.")
    if settings.device != "auto":
        return settings.device
    return "cuda" if has_gpu() else "cpu"


def choose_dtype(settings: ModelSettings) -> str:
    """bf16 where the hardware has instructions for it; emulated, it is slower than fp32."""
    if settings.dtype != "auto":
        return settings.dtype
    if settings.device == "cuda" or (settings.device != "cpu" and has_gpu()):
        native = not has_gpu() or torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        cpuinfo = Path("/proc/cpuinfo")
        flags = cpuinfo.read_text().split() if cpuinfo.exists() else []
        native = "avx512_bf16" in flags or "amx_bf16" in flags
    return "bfloat16" if native else "float32"


def tune_process() -> None:
    """Set up Python's garbage collector and the C allocator for work on large tensors."""
    gc.freeze()  # Each full collection would otherwise walk through all of torch.
    gc.set_threshold(_GC_THRESHOLD)
    # glibc would unmap each large tensor, only to fault the pages in again on the next pass.
    _set_malloc(max_mappings=0, trim_threshold=-1)


@contextlib.contextmanager
def tuned_process() -> Iterator[None]:
    """`tune_process` for the length of the block, in a process that may be the user's own."""
    thresholds = gc.get_threshold()
    tune_process()
    try:
        yield
    finally:
        if thresholds[0] != _GC_THRESHOLD:  # Otherwise the process was tuned before the block.
            gc.unfreeze()
            gc.set_threshold(*thresholds)
            _set_malloc(max_mappings=65_536, trim_threshold=128 * 1024)  # glibc's defaults.


def _set_malloc(max_mappings: int, trim_threshold: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, max_mappings)
        libc.mallopt(_M_TRIM_THRESHOLD, trim_threshold)
        libc.malloc_trim(0)
