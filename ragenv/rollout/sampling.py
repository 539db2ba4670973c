"""What the episode loop asks of a model."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ragenv.chat.grammar import ActionGrammar
from ragenv.chat.message import Ids, PlacedImages
from ragenv.rollout.episode import Reply


class Sampling(NamedTuple):
    """How a token is drawn: temperature, then top-k, then top-p. Temperature 0 is greedy."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k is not None


@dataclass(slots=True)  # A frozen one takes three times as long to make, in every turn.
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
    images: PlacedImages = ()
    """The prompt's images. Prompts with the same ids and other images are different prompts."""


class Sampler(Protocol):
    async def sample(self, request: Request) -> Reply:
        """One reply of at least one token. Many calls are in flight at once."""
        ...
