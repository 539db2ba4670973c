"""Choices that depend on the machine."""

import ctypes
import gc
import platform
from pathlib import Path

import torch

from ragenv.errors import UsageError
from ragenv_train.config.models import ModelSettings

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def has_gpu() -> bool:
    return torch.cuda.is_available()


def choose_device(settings: ModelSettings, remote: bool = False) -> str:
    """On a cluster the GPUs may all be elsewhere, so there `cuda` is taken at its word."""
    if settings.device == "auto" and remote and not has_gpu():
        raise UsageError(
            "This machine has no GPU, and the cluster may. Set model.device to cuda or cpu."
        )
    if settings.device == "cuda" and not (remote or has_gpu()):
        raise UsageError("model.device=cuda, but torch finds no CUDA GPU.")
    return settings.device if settings.device != "auto" else "cuda" if has_gpu() else "cpu"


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
    """For a process that ragenv has to itself, once its imports are done."""
    gc.freeze()  # Each full collection would otherwise walk through all of torch.
    gc.set_threshold(20_000)
    # glibc would unmap each large tensor, only to fault the pages in again on the next pass.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
