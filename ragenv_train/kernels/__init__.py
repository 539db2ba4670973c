"""GPU kernels. Each function `f` stands beside its plain twin `plain_f`, which is ordinary torch.

The twin says what the kernel computes, and the tests compare the two. Most kernels are written in
Triton, which comes with torch's CUDA build for Linux. So import their modules only when they are used.
With `TRITON_INTERPRET=1`, Triton runs them on a CPU, very slowly.
"""

import os

TILE = 1024
"""How many numbers one program of an element-wise kernel handles, unless one row has more."""


def run_on(device: str) -> bool:
    """Whether a run on this type of device takes the GPU's fast paths."""
    return device == "cuda" or (device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1")
