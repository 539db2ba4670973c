"""What all engines share."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from ragenv.rollout import Request, Sampler, Stop
from ragenv_train.models.weights import Weights

Decode = Callable[[list[int]], str]


class Engine(Sampler, Protocol):
    """Its other methods are called only while no reply is in flight."""

    def load(self, weights: Weights) -> None:
        """Wake, take new weights, and forget all that was computed with the old ones."""
        ...

    def rest(self) -> None:
        """Give back what memory can be spared. The next call is `load`."""
        ...

    def close(self) -> None: ...


class StopRule:
    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        self._token_text = functools.cache(lambda id: decode([id]))

    def __call__(self, request: Request, ids: Sequence[int]) -> Stop | None:
        """Why the reply ends with the last of `ids`, if it does."""
        if ids[-1] in request.end_ids:
            return Stop.END_TOKEN
        if request.grammar and not request.grammar.allowed(tuple(ids)):
            return Stop.COMPLETE
        for string in request.stop_strings:
            # A token is at least one byte, so the string lies within that many of the last tokens.
            may_end_it = not string.isascii() or string[-1] in self._token_text(ids[-1]) + " "
            if may_end_it and string in self._decode(list(ids[-len(string.encode()) - 1 :])):
                return Stop.STOP_STRING
        return Stop.LENGTH if len(ids) >= request.max_tokens else None
