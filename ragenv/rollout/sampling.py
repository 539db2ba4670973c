"""What the episode loop asks of a model."""

import functools
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ragenv.chat.message import Ids
from ragenv.rollout.episode import Reply


class Sampling(NamedTuple):
    """How a token is drawn: temperature, then top-k, then top-p. Temperature 0 is greedy."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k is not None


@dataclass(frozen=True)
class ActionGrammar:
    """Restricts a reply to listed actions: at least one, and at most `limit`."""

    first: tuple[Ids, ...]
    later: tuple[Ids, ...]
    """The same actions, each with the separator before it."""
    limit: int
    end_id: int

    @functools.lru_cache(maxsize=1 << 14)  # noqa: B019 - Grammars are few, and reused for a whole run.
    def allowed(self, reply: Ids) -> Ids:
        """The ids that may follow `reply`, in order; none once there is nothing left to choose.

        With actions Up = (1,) and Down = (2, 3), separator (9,), limit 2 and end id 0:
        () -> (1, 2); (2,) -> (3,); (1,) -> (0, 9); (1, 9, 1) -> ().
        """
        next_ids: set[int] = set()
        parses = {(0, 0)}  # (ids consumed, actions completed)
        while parses:
            consumed, completed = parses.pop()
            if completed and consumed == len(reply):
                next_ids.add(self.end_id)
            if completed == self.limit:
                continue
            for action in self.later if completed else self.first:
                written = reply[consumed : consumed + len(action)]
                if written == action:
                    parses.add((consumed + len(action), completed + 1))
                elif written == action[: len(written)]:
                    next_ids.add(action[len(written)])
        return () if next_ids <= {self.end_id} else tuple(sorted(next_ids))


@dataclass(frozen=True, slots=True)
class Request:
    prompt_ids: Ids
    max_tokens: int
    sampling: Sampling
    seed: int
    """The reply's only source of randomness."""
    end_ids: frozenset[int]
    stop_strings: tuple[str, ...] = ()
    """The reply ends with the token that completes one of these, and keeps it."""
    grammar: ActionGrammar | None = None
    """If given, each token is drawn from `grammar.allowed(reply so far)`, renormalised."""
    affinity: int = 0
    """Requests with the same number share a prefix, and are best served by one cache."""
    prompt_keys: Ids | None = None
    """A key for each token of the prompt, as in `Row.keys`. By default the keys are the ids."""


class Sampler(Protocol):
    async def sample(self, request: Request) -> Reply:
        """One reply of at least one token. Many calls are in flight at once."""
        ...
