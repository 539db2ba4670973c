"""Without a GPU, Triton's interpreter runs the kernels. Import this before anything imports Triton.

Triton chooses the interpreter when a kernel is defined. The variable is removed again afterwards, since
it would also send every training run down the slow interpreted path.
"""

import importlib
import importlib.util
import os
import pkgutil

import pytest
import torch

import ragenv_train.kernels

HAS_TRITON = importlib.util.find_spec("triton") is not None
IS_INTERPRETED = not torch.cuda.is_available()
KERNEL_DEVICE = "cpu" if IS_INTERPRETED else "cuda"

MODULES = []
if HAS_TRITON:
    os.environ["TRITON_INTERPRET"] = str(int(IS_INTERPRETED))
    for found in pkgutil.iter_modules(ragenv_train.kernels.__path__):
        MODULES.append(importlib.import_module(f"ragenv_train.kernels.{found.name}"))
    importlib.import_module("triton.experimental.gluon")  # The first launch would import it.
    del os.environ["TRITON_INTERPRET"]


@pytest.fixture
def twins(monkeypatch):
    """Without a GPU, each kernel is replaced by its plain twin, which is far quicker."""
    for module in MODULES if IS_INTERPRETED else ():
        for name, twin in list(vars(module).items()):
            if name.startswith("plain_"):
                monkeypatch.setattr(module, name.removeprefix("plain_"), twin)


@pytest.fixture
def fast_paths(monkeypatch):
    """Runs take the GPU's paths. Their layers are traced as for compiling, and the trace is run."""
    from ragenv_train.models import compiled

    monkeypatch.setenv("TRITON_INTERPRET", str(int(IS_INTERPRETED)))
    for function in (compiled._before_attention, compiled._after_attention):
        monkeypatch.setattr(function, "has_failed", False)
        if IS_INTERPRETED:
            traced = torch.compile(
                function._function, fullgraph=True, dynamic=False, backend="eager"
            )
            monkeypatch.setattr(function, "_compiled", traced)
