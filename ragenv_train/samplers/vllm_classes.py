"""Keeps what vLLM does to transformers' classes away from a learner in the same process.

vLLM runs many families, such as Llama and Qwen2, on transformers' own code. It changes the
decoder's class in place, and the learner's models are of that class too. The changed class skips
forward hooks. Worse, for the length of each of its passes, vLLM puts its compiled code into the
class's `forward`, which a learner in another thread would then run.
"""

import functools
from types import FunctionType
from typing import Any

from torch import nn
from transformers import AutoConfig


class SharedClasses:
    """The classes of `config` and of the parts of `model`, as they are before vLLM starts."""

    def __init__(self, config: Any, model: nn.Module) -> None:
        self._config_class = type(config)
        classes = {type(module) for module in model.modules()}
        self._before = {cls: (cls.__bases__, dict(vars(cls))) for cls in classes}
        self.private: dict[type, type] = {}
        """For each class that vLLM changed, a subclass that keeps the changes."""

    def restore(self) -> None:
        """Undo vLLM's changes. `make_private` gives them back to vLLM's own model."""
        # For some families, vLLM registers a config class of its own.
        AutoConfig.register(self._config_class.model_type, self._config_class, exist_ok=True)
        for cls, (bases, attributes) in self._before.items():
            added_bases = [base for base in cls.__bases__ if base not in bases]
            if not added_bases:  # vLLM gives each class that it changes one more base.
                continue
            changes = {
                name: value
                for name, value in vars(cls).items()
                # Python cannot undo a new `__new__`. vLLM's builds ordinary instances.
                if value is not attributes.get(name) and name != "__new__"
            }
            cls.__bases__ = bases
            for name in changes:
                if name in attributes:
                    setattr(cls, name, attributes[name])
                else:
                    delattr(cls, name)
            own = {"forward": _copy_of(cls.forward), "__module__": cls.__module__}
            self.private[cls] = type(cls.__name__, (cls, *added_bases), changes | own)

    def make_private(self, vllm_model: nn.Module) -> None:
        for module in vllm_model.modules():
            if type(module) in self.private:
                module.__class__ = self.private[type(module)]


def _copy_of(function: Any) -> Any:
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
