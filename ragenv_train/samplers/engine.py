"""What all engines share."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Protocol

from ragenv.chat.message import Ids
from ragenv.rollout import Reply, Request, Sampler, Stop
from ragenv_train.models.weights import Weights

Decode = Callable[[list[int]], str]  # A tokenizer's `decode`.


class Engine(Sampler, Protocol):
    """A sampler whose weights can be replaced. These methods need no reply to be in flight."""

    def load(self, weights: Weights) -> None:
        """Wake, take new weights, and forget all that was computed with the old ones."""
        ...

    def sleep(self) -> None:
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
            # Decoding is slow, so first see whether the last token can have ended the string.
            may_end_it = not string.isascii() or string[-1] in self._token_text(ids[-1]) + " "
            # A token is at least one byte, so the string lies within that many of the last tokens.
            if may_end_it and string in self._decode(list(ids[-len(string.encode()) - 1 :])):
                return Stop.STOP_STRING
        return Stop.LENGTH if len(ids) >= request.max_tokens else None


class PartialReply:
    """A request, and its reply so far. `options` are the ids that its grammar allows next, if any."""

    def __init__(self, request: Request, stop_rule: StopRule) -> None:
        self.request = request
        self.rng = random.Random(request.seed)
        self.ids: list[int] = []
        self.options = request.grammar.allowed(()) if request.grammar else ()
        self._stop_rule = stop_rule
        self._logprobs: list[float] = []
        self._allowed: list[Ids] = []

    def append(self, token: int, logprob: float) -> Reply | None:
        """Add a token, and return the whole reply if it ends there."""
        self.ids.append(token)
        self._logprobs.append(logprob)
        self._allowed.append(self.options)
        if stop := self._stop_rule(self.request, self.ids):
            allowed = tuple(self._allowed) if self.request.grammar else None
            return Reply(tuple(self.ids), tuple(self._logprobs), stop, allowed)
        if self.request.grammar:
            self.options = self.request.grammar.allowed(tuple(self.ids))
        return None
