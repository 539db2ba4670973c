"""A stand-in for a CUDA device, for a build of torch that has none.

In `process()`, tensors can be put on "cuda". torch takes them for CUDA tensors, so CUDA's autocast
rules and every `device.type == "cuda"` branch apply. Their values are in host memory, and the CPU's
kernels compute them. As on a GPU, it is an error to mix devices, or to hand such a tensor to numpy.

Triton's kernels run under its interpreter. `Graph` stands in for a CUDA graph, and is as strict. None of
this shows anything of CUDA's own kernels, streams, allocator or speed, nor of NCCL.
"""

import contextlib
import ctypes
import functools
import gc
import sys
import weakref
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.cuda_operators import CUDA_ONLY
from tests.processes import FORKS

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
CARD_BYTES = 1 << 30
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PRODUCTS = {aten.mm, aten.addmm, aten._grouped_mm}

multiplications = Counter()
"""How many the device has done in products with weight matrices, by their type."""
launches = Counter()
"""How many operators, kernels and graphs the host has issued, by name. Views do not count."""
_watch = SimpleNamespace(graph=None, sync_mode="default")
_storages = weakref.WeakSet()
_kept = []  # What torch points to without owning it.


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        _storages.add(host.untyped_storage())
        with torch.inference_mode(host.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=CUDA
            )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **kwargs or {})

    def __repr__(self):
        return f"CudaTensor({self.host})"

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        _host_waits("tolist")
        return self.host.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        return self.host.numpy(force=True)


def _run(op, *args, **kwargs):
    """Run one of torch's operators on the host, and put its results where CUDA would."""
    if _is_composite(op):  # Inference mode hands over operators such as `to` and `linear` whole.
        return op.decompose(*args, **kwargs)
    given = {}

    def on_host(tensor):
        host = tensor.host if isinstance(tensor, CudaTensor) else tensor
        given[id(host)] = tensor
        return host

    def placed(host):
        if (tensor := given.get(id(host))) is None:
            return CudaTensor(host) if target.type == "cuda" else host
        if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):  # As after `squeeze_`.
            tensor.data = CudaTensor(host)
        return tensor

    host_args = _map(on_host, args)
    host_kwargs = {name: _map(on_host, value) for name, value in kwargs.items()}
    _check_devices(op, args, given.values())
    if _involves_the_host(op, args, kwargs, given.values()):
        _host_waits(op)
    target = kwargs.get("device") or CUDA
    if target.type == "cuda" and "device" in kwargs:
        host_kwargs["device"] = "cpu"
    result = _launch(op, host_args, host_kwargs)
    if op.overloadpacket in _PRODUCTS:
        left = args[op.overloadpacket is aten.addmm]
        multiplications[result.dtype] += result.numel() * left.shape[-1]
    return _map(placed, result)


def _launch(op, args, kwargs):
    call = functools.partial(CUDA_ONLY.get(op, op), *args, **kwargs)
    if op.is_view:
        return call()
    if _watch.graph is None:
        launches[op.__name__] += 1
        return call()
    result = args[0] if op._schema.is_mutable else call()  # A capture changes no tensor.
    if "empty" in op.__name__:  # No kernel fills it yet, and a stray value could be a bad index.
        result.zero_()
    _watch.graph.calls.append((call, result))
    return result


def _involves_the_host(op, args, kwargs, tensors):
    """Whether it moves values between the devices, or its result's shape depends on values."""
    if op.overloadpacket is aten.index:
        return any(
            each is not None and (each.is_cpu or each.dtype == torch.bool) for each in args[1]
        )
    reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
    to_host = op is aten._to_copy.default and (kwargs.get("device") or CUDA).type == "cpu"
    copies = op in (aten.copy_.default, aten._to_copy.default)
    return reads_values or to_host or any(each.is_cpu and (each.ndim or copies) for each in tensors)


def _host_waits(what):
    if _watch.graph is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing: {what}")
    if _watch.sync_mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {what}")


class Graph:
    """A replay runs no Python of the pass. It repeats each call, on the very tensors of the capture."""

    def __init__(self):
        self.calls = []

    @contextlib.contextmanager
    def capturing(self, pool, capture_error_mode):
        launches["capture"] += 1
        _watch.graph = self
        try:
            yield
        finally:
            _watch.graph = None

    def replay(self):
        launches["replay"] += 1
        for call, captured in self.calls:
            for old, new in zip(tree_leaves(captured), tree_leaves(call()), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


def _interpret_kernels():
    """The interpreter gets the host's tensors."""
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def on_host(kernel, *args, **kwargs):
        def call():
            run(kernel, *hosts, **kwargs)

        hosts = _map(lambda tensor: tensor.host, args)
        if _watch.graph is None:
            launches[kernel.__name__] += 1
            call()
        else:
            _watch.graph.calls.append((call, None))

    InterpretedFunction.run = on_host


@functools.cache
def _is_composite(op):
    return op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def _map(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_map(function, each) for each in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _check_devices(op, args, tensors):
    """CUDA takes from the host only a scalar, the indices into a CUDA tensor, or a copy's other side."""
    if op in (aten.copy_.default, aten._foreach_copy_.default):
        return
    if op.overloadpacket in _INDEXING and args[0].is_cuda:
        tensors = args[2:3]
    for tensor in tensors:
        if tensor.is_cpu and (tensor.ndim or (op._schema.is_mutable and tensor is args[0])):
            raise RuntimeError(f"Expected all tensors to be on the same device in {op}.")


def bytes_on_device():
    gc.collect()
    return sum(storage.nbytes() for storage in _storages)


def _add_device_guard():
    """torch has a dummy guard for CUDA builds that find no GPU. Have it take this build for one.

    It asks the registered guard, a C++ object, how many devices there are. This one always says 0.
    """
    zero = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    methods = (type(zero) * 64)(*[zero] * 64)
    guard = ctypes.pointer(methods)
    c10 = _library("c10")
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = ctypes.addressof(guard)  # After the CPU's.
    torch._C._ensureCUDADeviceGuardSet()


def _claim_cuda_is_built():
    """The backward pass asks a C++ object whether CUDA is there. Replace two of its methods."""
    get_hooks = _library("torch_cpu")._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
    hooks = get_hooks()
    yes = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    methods = (ctypes.c_void_p * 128)(*hooks[0][:128])
    # After two destructors come isBuilt, isAvailable and hasPrimaryContext.
    methods[2] = methods[4] = ctypes.cast(yes, ctypes.c_void_p)
    hooks[0] = methods
    _kept.extend([yes, methods])


def _library(name):
    return ctypes.CDLL(Path(torch.__file__).parent / "lib" / f"lib{name}.so")


def process():
    """An executor whose one process has the device."""
    if torch.backends.cuda.is_built() or sys.platform != "linux":
        pytest.skip("needs Linux, and a build of torch without CUDA")
    return ProcessPoolExecutor(1, FORKS, initializer=install)


def install():
    """Give this process the device, for good. It must end with `os._exit`, as a fork does."""
    _add_device_guard()
    _claim_cuda_is_built()
    gc.freeze()
    torch.autograd.set_multithreading_enabled(False)

    factories = torch.library.Library("_", "IMPL")
    factories.fallback(_run, "CUDA")
    _kept.append(factories)
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then builds on the host, and moves.
    torch.__future__.set_swap_module_params_on_conversion(True)  # `to` keeps each Parameter.

    torch.cuda._lazy_init = lambda: None
    torch.cuda.synchronize = torch.cuda.set_device = lambda device=None: None
    torch.cuda.is_available = lambda: True
    torch.cuda.is_bf16_supported = lambda including_emulation=True: True
    torch.cuda.device_count = lambda: 1
    torch.cuda.current_device = lambda: 0
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, Graph.capturing
    torch.cuda.graph_pool_handle = torch.cuda.current_stream = lambda: None
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.get_sync_debug_mode = lambda: _watch.sync_mode
    torch.cuda.set_sync_debug_mode = functools.partial(setattr, _watch, "sync_mode")
    torch.cuda.empty_cache = lambda: launches.update(["empty_cache"])
    _interpret_kernels()
    torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(total_memory=CARD_BYTES)
