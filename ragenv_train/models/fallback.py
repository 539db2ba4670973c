"""The failures that a run outlives: a fast path that fails its check, and a lack of memory."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from ragenv.errors import RunError, first_line

logger = logging.getLogger(__name__)

T = TypeVar("T")

_OUT_OF_MEMORY = ("allocate memory", ": out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class Unsuitable(Exception):
    """The fast path is not made for this model or device."""


def attempt(check: Callable[[], T], fallback: str) -> T | None:
    """Try out a fast path. If `check` raises an error, log the `fallback` and return None."""
    try:
        return check()
    except Unsuitable as reason:
        logger.warning("%s: %s.", fallback, reason)
    except Exception as error:  # Triton, torch's compiler and the driver each have their own kinds.
        logger.debug("A fast path failed its check.", exc_info=True)
        _require_working_gpu(error)
        logger.warning("%s, because the fast path failed its check: %s", fallback, gist(error))
    return None


def _require_working_gpu(failure: Exception) -> None:
    """After a kernel's fault, CUDA refuses all further work in this process."""
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        raise RunError(
            f"A fast path has left the GPU unusable: {gist(failure)} Start again with "
            "sampler.eager=true update.eager=true, and please report this."
        ) from failure


def gist(error: BaseException) -> str:
    """A compiler's own error starts with a place in the code, and its cause says what went wrong."""
    cause = getattr(error, "inner_exception", None) or error.__cause__
    return gist(cause) if cause else first_line(error)


def require_close(what: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise ArithmeticError(
            f"Its {what} differ from the plain path's by {error:.2g}, and {tolerance:.2g} is allowed."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """The host, CUDA's driver, Triton and cuBLAS report it as a plain `RuntimeError`."""
    is_declared = isinstance(error, (torch.OutOfMemoryError, MemoryError))
    return is_declared or any(words in str(error) for words in _OUT_OF_MEMORY)
