"""Choices that depend on the machine."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

from ragenv.config.resolve import RANDOM_MODELS
from ragenv.errors import UsageError
from ragenv_train.config.models import ModelSettings
from ragenv_train.models.loading import load_config, source_of

# In a narrower model, a CPU spends more time converting to bf16 than its products save.
_MIN_BF16_WIDTH = 128
_GC_THRESHOLD = 100_000  # A step's own objects should not set off a collection.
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
    """bf16 where it is the faster: the hardware has instructions for it, and the model gains."""
    if settings.dtype != "auto":
        return settings.dtype
    if settings.device == "cuda" or (settings.device != "cpu" and has_gpu()):
        faster = not has_gpu() or torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        faster = cpu_has_bf16() and not _is_narrow(settings)
    return "bfloat16" if faster else "float32"


def cpu_has_bf16() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text().split() if cpuinfo.exists() else []
    return "avx512_bf16" in flags or "amx_bf16" in flags


def _is_narrow(model: ModelSettings) -> bool:
    """A model on the hub counts as wide, so that this choice needs no download."""
    if model.name not in RANDOM_MODELS and not Path(source_of(model.name)).is_dir():
        return False
    config = load_config(model.name, model.subfolder).get_text_config()
    return getattr(config, "hidden_size", _MIN_BF16_WIDTH) < _MIN_BF16_WIDTH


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
