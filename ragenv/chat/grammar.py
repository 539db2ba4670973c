"""Restricts a reply to an environment's listed actions, token by token."""

import functools
from dataclasses import dataclass

from ragenv.chat.message import Ids


@dataclass(frozen=True)
class ActionGrammar:
    """Allows at least one action, and at most `limit`. `first` holds the ids of each action."""

    first: tuple[Ids, ...]
    later: tuple[Ids, ...]
    """The same actions, each with the separator before it."""
    limit: int
    end_id: int

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property  # The cache of `allowed` asks for it at every token.
    def _hash(self) -> int:
        return hash((self.first, self.later, self.limit, self.end_id))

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
