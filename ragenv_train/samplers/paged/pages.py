"""Which pages of the cache each sequence holds, and which full pages can be used again.

A full page is named by a hash of the keys of all the tokens up to its end. A new sequence takes the pages
that have its names, so a group's prompt and an episode's earlier turns are computed and stored once. A
page that no sequence holds keeps its name until its room is needed, and the longest unused goes first.
"""

import hashlib
import math
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ragenv_train.kernels.paged_cache import PAGE
from ragenv_train.samplers.cursor import Cursor

SPARE_PAGE = 0
"""No sequence holds it. Padding reads and writes there."""


@dataclass
class _Holding:
    pages: list[int] = field(default_factory=list)
    names: list[bytes] = field(default_factory=list)
    """Of its first pages, as far as they are full."""


class Pages:
    """Hands out the pages from 1 to `count`."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._never_used = SPARE_PAGE + 1  # The first such page.
        self._empty: list[int] = []
        self._unheld: OrderedDict[int, None] = OrderedDict()  # Named pages, oldest first.
        self._holders: Counter[int] = Counter()
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        self._holdings: dict[Cursor, _Holding] = {}

    def of(self, cursor: Cursor) -> list[int]:
        return self._holdings[cursor].pages

    def schedule(self, cursors: Sequence[Cursor], steps: int) -> list[Cursor]:
        """Give pages for `steps` more tokens to as many of the first `cursors` as fit, and return those.

        All other sequences lose their pages. A sequence that gets its first pages has `computed` set
        to the tokens that they already have. The caller must then compute the rest of each sequence
        but its last token, in the order given, since later ones may count on those pages.
        """
        for ended in self._holdings.keys() - set(cursors):
            self._release(ended)
        later_holders = [cursor for cursor in cursors if cursor in self._holdings]
        for number, cursor in enumerate(cursors):
            tokens = min(cursor.length - 1 + steps, len(cursor.ids))
            while not self._grow(cursor, math.ceil(tokens / PAGE)):
                if not later_holders or later_holders[-1] in cursors[:number]:
                    return list(cursors[:number])
                self._release(later_holders.pop())
            self._name_full_pages(cursor, cursor.length - 1)
        return list(cursors)

    def _grow(self, cursor: Cursor, pages: int) -> bool:
        """Have it hold this many pages, if there is room."""
        is_new = cursor not in self._holdings
        holding = self._look_up(cursor) if is_new else self._holdings[cursor]
        lacking = pages - len(holding.pages)
        room = self.count + 1 - self._never_used + len(self._empty) + len(self._unheld)
        if is_new:
            room -= sum(page in self._unheld for page in holding.pages)
        if lacking > room:
            return False
        if is_new:
            self._holdings[cursor] = holding
            cursor.computed = PAGE * len(holding.pages)
            self._holders.update(holding.pages)
            for page in holding.pages:
                self._unheld.pop(page, None)
        for _ in range(lacking):
            holding.pages.append(self._take_page())
        return True

    def _look_up(self, cursor: Cursor) -> _Holding:
        """The pages that have the start of this sequence. Its last token is always computed anew."""
        found = _Holding()
        while PAGE * (len(found.pages) + 1) < cursor.length:
            name = _next_name(cursor, found.names)
            if name not in self._by_name:
                break
            found.pages.append(self._by_name[name])
            found.names.append(name)
        return found

    def _take_page(self) -> int:
        if self._empty:
            page = self._empty.pop()
        elif self._never_used <= self.count:
            page = self._never_used
            self._never_used += 1
        else:
            page, _ = self._unheld.popitem(last=False)
            del self._by_name[self._names.pop(page)]
        self._holders[page] = 1
        return page

    def _name_full_pages(self, cursor: Cursor, tokens: int) -> None:
        """A page stays nameless if another has the same tokens already."""
        holding = self._holdings[cursor]
        for page in holding.pages[len(holding.names) : tokens // PAGE]:
            name = _next_name(cursor, holding.names)
            holding.names.append(name)
            if name not in self._by_name:
                self._by_name[name] = page
                self._names[page] = name

    def _release(self, cursor: Cursor) -> None:
        self._name_full_pages(cursor, cursor.computed)
        # A page is of no use without those before it, so the last is the first to be evicted.
        for page in reversed(self._holdings.pop(cursor).pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._names:
                self._unheld[page] = None
            else:
                self._empty.append(page)
        cursor.forget()


def _next_name(cursor: Cursor, names: list[bytes]) -> bytes:
    """The name of the page that follows those with `names`."""
    keys = cursor.keys[PAGE * len(names) : PAGE * (len(names) + 1)]
    return hashlib.blake2b((names[-1] if names else b"") + keys.tobytes(), digest_size=16).digest()
