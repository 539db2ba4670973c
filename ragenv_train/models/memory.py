"""Tells running out of memory from other errors."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """torch reports a failed allocation on the host as a plain `RuntimeError`."""
    is_declared = isinstance(error, (torch.OutOfMemoryError, MemoryError))
    return is_declared or "allocate memory" in str(error)
