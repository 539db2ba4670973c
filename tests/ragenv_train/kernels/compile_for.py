"""Compiles each kernel as its launcher calls it, for a GPU that need not be there.

Usage: python compile_for.py CAPABILITY SHAPE. It prints a line of JSON for each kernel.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from ragenv_train.kernels import drawing, layers, paged_attention, paged_cache, softmax

# The type, hidden size, heads, key heads, head size, whether heads are normed, window and cap.
SHAPES = {
    "qwen2.5-0.5b": (torch.bfloat16, 896, 14, 2, 64, False, None, None),
    "qwen3-1.7b": (torch.bfloat16, 2048, 16, 8, 128, True, None, None),
    "gemma2-2b": (torch.bfloat16, 2304, 8, 4, 256, False, 4096, 50.0),
    "qwen2.5-3b-fp32": (torch.float32, 2048, 16, 2, 128, False, None, None),
}
VOCABULARY = 151_936


def only_compile(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_and_report(kernel, *args, **kwargs):
        binary = run(kernel, *args, **kwargs | {"warmup": True})
        ptx = binary.asm["ptx"]
        facts = {
            "name": kernel.__name__,
            "shared_bytes": binary.metadata.shared,
            "cubin_bytes": len(binary.asm["cubin"]),
            "tensor_cores": "mma.sync" in ptx or "wgmma" in ptx,
            "narrow_loads": ptx.count("ld.global.b16"),
        }
        print(json.dumps(facts))

    triton.JITFunction.run = compile_and_report


def launch_all(dtype, width, heads, key_heads, dim, normed, window, cap):
    added, numbers = torch.empty(16, width, dtype=dtype), torch.zeros(16, dtype=torch.int64)
    layers.add_and_norm(added.float(), added, torch.empty(width), 1e-6)
    layers.swiglu(added)
    cache = paged_cache.LayerCache(key_heads, dim, dtype, torch.device("cpu"))
    norms = (torch.empty(dim), torch.empty(dim), 1e-6) if normed else ()
    rotation = None if cap else paged_cache.Rotation(*torch.empty(2, 16, dim), *norms)
    all_heads = torch.empty(16, heads + 2 * key_heads, dim, dtype=dtype)
    queries = paged_cache.store(all_heads, cache, numbers, rotation)
    for block in (1, 16):
        where = paged_attention.Queries(numbers, numbers, torch.zeros(2, 225).int(), block)
        paged_attention.attend(queries, cache, where, 0.125, window, cap)
    logits = torch.empty(16, VOCABULARY)
    for uniforms in (numbers.double(), None):
        drawing.draw(logits, 1.5, uniforms)
    log_sums, entropies = softmax.log_sum_and_entropy(logits, 1.5)
    rows = softmax.Rows(numbers, log_sums, entropies, log_sums, entropies)
    softmax.logit_gradient(logits, 0, 1.5, rows, dtype)


if __name__ == "__main__":
    only_compile(int(sys.argv[1]))
    launch_all(*SHAPES[sys.argv[2]])
