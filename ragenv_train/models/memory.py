"""Tells running out of memory from other errors."""

import torch

_WORDINGS = ("allocate memory", ": out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """The host, CUDA's driver, Triton and cuBLAS report it as a plain `RuntimeError`."""
    is_declared = isinstance(error, (torch.OutOfMemoryError, MemoryError))
    return is_declared or any(words in str(error) for words in _WORDINGS)
