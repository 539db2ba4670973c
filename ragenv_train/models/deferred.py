"""Weights that stay in their files, so that a process can handle a model that it could not hold.

transformers maps a checkpoint's files into memory, which costs nothing. What costs memory is the
copy that it then makes of each tensor, to cast it to fp32 or to stack it with other experts. Here
those copies are only written down, and are made anew each time that the weight is used.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ragenv.runtime.variables import temporary_variables

_aten = torch.ops.aten
_COPIES = {_aten._to_copy, _aten.clone, _aten.cat, _aten.stack}


class Deferred(Tensor):
    """Acts as a read-only tensor on the CPU, and holds no values. Each operator calls `read`."""

    read: Callable[[], Tensor]

    def __new__(cls, like: Tensor, read: Callable[[], Tensor]) -> Self:
        tensor = cls._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype)
        tensor.read = lambda: read()  # deepcopy shares a function, but would copy a partial's data.
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in (_aten.detach.default, _aten.clone.default) and not kwargs:
            return Deferred(args[0], args[0].read)
        if op._schema.is_mutable and isinstance(args[0], Deferred):
            raise RuntimeError(f"{op} would change a weight that is still in its file.")
        return _run(op, args, kwargs or {})


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """In this block, a tensor that transformers reads from a file becomes a `Deferred`."""
    # transformers would otherwise read in other threads, where the mode does not apply.
    with temporary_variables({"HF_DEACTIVATE_ASYNC_LOAD": "1"}), _Deferring():  # type: ignore[no-untyped-call]
        yield


def read_in(tensors: Iterable[Tensor]) -> None:
    """Turn each `Deferred` into an ordinary tensor in place, so that tied weights stay tied."""
    for tensor in tensors:
        if isinstance(tensor, Deferred):
            values = tensor.read()
            if _is_in_a_file(values):  # Copies of a model must not share their values.
                values = values.clone()
            if isinstance(tensor, nn.Parameter):
                values = nn.Parameter(values, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, values)


class _Deferring(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        only_moves_values = op.is_view or op.overloadpacket in _COPIES
        if not (only_moves_values and all(map(_is_in_a_file, tensors))):
            return op(*args, **kwargs)
        on_meta = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
        result = op(*tree_map_only(Tensor, _without_values, args), **on_meta)
        run = functools.partial(_run, op, args, kwargs)
        if isinstance(result, Tensor):
            return Deferred(result, run)
        return [Deferred(part, lambda n=n: run()[n]) for n, part in enumerate(result)]  # type: ignore[misc]


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Deferred, lambda tensor: tensor.read(), (args, kwargs))
    return op(*args, **kwargs)


def _is_in_a_file(tensor: Tensor) -> bool:
    """The storage of a mapped file differs from torch's own in that it cannot be resized."""
    return isinstance(tensor, Deferred) or not tensor.untyped_storage().resizable()


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
