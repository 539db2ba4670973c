"""Small programming tasks. Each kind has a level, and parameters that make it many tasks.

The expected values come from running the reference solution, which is this module's own text.
"""

import functools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from random import Random
from string import Template
from typing import Any

from ragenv.splits import task_id
from ragenv.tasks.problems import Problem
from ragenv.tasks.programs import Tests

_TESTS = 10
_DRAWS = 60
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def _numbers(rng: Random) -> list[int]:
    return [rng.randint(-20, 60) for _ in range(rng.randint(0, 12))]


def _word(rng: Random, letters: str = _LETTERS) -> str:
    return "".join(rng.choices(letters, k=rng.randint(1, 11)))


# Draws a test's arguments, by the function's parameter list. `p` holds the task's `$` values.
_INPUTS: dict[str, Callable[[Random, dict[str, Any]], tuple[Any, ...]]] = {
    "numbers": lambda rng, _: (_numbers(rng),),
    "n": lambda rng, _: (rng.randint(1, 10 ** rng.randint(1, 4)),),
    "total": lambda rng, _: (rng.randint(0, 90),),
    "text": lambda rng, p: (" ".join(_word(rng, _LETTERS + p["c"] * 6) for _ in range(4)),),
    "word": lambda rng, p: (_word(rng, p["c"] * 2 + p["d"] + "x") * rng.randint(1, 2),),
    "first, second": lambda rng, _: (_word(rng, "abcd"), _word(rng, "abcd")),
    "spans": lambda rng, _: ([[3 * n, 3 * n + rng.randint(1, 20)] for n in _numbers(rng)],),
}


@dataclass(frozen=True)
class _Kind:
    """A task's template. `$k` is 2 to 9, `$m` 10 to 40, `$r` below `$k`; `$c` and `$d` are letters."""

    level: int
    parameters: str
    returns: str
    body: str


KINDS = {
    "sum_by_remainder": _Kind(
        1, "numbers", "the sum of the numbers n in the list for which n % $k is $r",
        "return sum(n for n in numbers if n % $k == $r)",
    ),
    "count_between": _Kind(
        1, "numbers", "how many numbers in the list are at least $k and at most $m",
        "return sum($k <= n <= $m for n in numbers)",
    ),
    "scale_and_shift": _Kind(
        1, "numbers", "a list with each number multiplied by $k and then lowered by $m",
        "return [n * $k - $m for n in numbers]",
    ),
    "clamp_all": _Kind(
        1, "numbers", "the list with numbers below $k raised to $k and those above $m lowered to $m",
        "return [min(max(n, $k), $m) for n in numbers]",
    ),
    "swap_letters": _Kind(
        1, "text", "the text with every '$c' turned into '$d' and every '$d' into '$c'",
        "return text.translate(str.maketrans('$c$d', '$d$c'))",
    ),
    "long_words": _Kind(
        1, "text", "a list of the text's words that have at least $k letters and contain '$c'",
        "return [word for word in text.split() if len(word) >= $k and '$c' in word]",
    ),
    "digits_in_base": _Kind(
        2, "n", "the sum of the digits of n + $m when it is written in base $k",
        """
        n, total = n + $m, 0
        while n:
            n, total = n // $k, total + n % $k
        return total
        """,
    ),
    "shift_cipher": _Kind(
        2, "text", "the text with each letter but '$c' moved $k places on in the alphabet, "
        "wrapping from z to a; spaces stay",
        "return ''.join(x if x in ' $c' else chr((ord(x) - 97 + $k) % 26 + 97) for x in text)",
    ),
    "best_window": _Kind(
        2, "numbers", "the largest sum of $k neighbouring numbers, or -$m if the list is too short",
        "return max((sum(numbers[i:i + $k]) for i in range(len(numbers) - $k + 1)), default=-$m)",
    ),
    "count_pairs": _Kind(
        2, "numbers", "the number of pairs of positions i < j whose numbers differ by at least $k "
        "and at most $m",
        "return sum($k <= abs(a - b) <= $m for i, a in enumerate(numbers) for b in numbers[:i])",
    ),
    "longest_run": _Kind(
        2, "word", "the length of the longest stretch of the word that holds only '$c' and '$d'",
        """
        best = run = 0
        for letter in word:
            run = run + 1 if letter in '$c$d' else 0
            best = max(best, run)
        return best
        """,
    ),
    "next_prime": _Kind(
        2, "n", "the smallest prime above $k * n + $m",
        """
        n = $k * n + $m + 1
        while any(n % d == 0 for d in range(2, int(n**0.5) + 1)):
            n += 1
        return n
        """,
    ),
    "count_change": _Kind(
        3, "total", "the number of ways to pay the total with coins worth 1, $k and $m, in any "
        "number and ignoring order",
        """
        ways = [1] + [0] * total
        for coin in (1, $k, $m):
            for amount in range(coin, total + 1):
                ways[amount] += ways[amount - coin]
        return ways[total]
        """,
    ),
    "edit_cost": _Kind(
        3, "first, second", "the least cost of turning the first word into the second, where "
        "adding or removing a letter costs $k and replacing one costs $m",
        """
        row = [$k * j for j in range(len(second) + 1)]
        for a in first:
            above, row = row, [row[0] + $k]
            for j, b in enumerate(second):
                row.append(min(above[j + 1] + $k, row[j] + $k, above[j] + $m * (a != b)))
        return row[-1]
        """,
    ),
    "longest_climb": _Kind(
        3, "numbers", "the length of the longest subsequence in which each number exceeds the one "
        "before by at least $k and at most $m",
        """
        best = []
        for n in numbers:
            best.append(1 + max((b for p, b in zip(numbers, best) if $k <= n - p <= $m), default=0))
        return max(best, default=0)
        """,
    ),
    "merge_spans": _Kind(
        3, "spans", "the sorted list of [start, end] spans that is left after merging those with a "
        "gap of at most $k between them, and then dropping those with end - start below $m",
        """
        merged = []
        for start, end in sorted(spans):
            if merged and start - merged[-1][1] <= $k:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        return [span for span in merged if span[1] - span[0] >= $m]
        """,
    ),
    "count_subsets": _Kind(
        3, "numbers", "the number of subsets of the list's positions, the empty one included, "
        "whose numbers have a sum s with s % $m equal to $r",
        """
        ways = [1] + [0] * ($m - 1)
        for n in numbers:
            ways = [ways[s] + ways[(s - n) % $m] for s in range($m)]
        return ways[$r]
        """,
    ),
    "fewest_moves": _Kind(
        3, "total", "the fewest moves that lead from 0 to the total, where a move adds 1, adds $m "
        "or multiplies by $k",
        """
        best = [0]
        for n in range(1, total + 1):
            before = [n - 1] + [n - $m] * (n >= $m) + [n // $k] * (n % $k == 0)
            best.append(1 + min(best[b] for b in before))
        return best[total]
        """,
    ),
}  # fmt: skip


def kinds_at_level(kinds: Sequence[str] | None, level: int | None) -> list[str]:
    return [name for name in kinds or KINDS if level in (None, KINDS[name].level)]


def generate(kinds: Sequence[str] | None, level: int | None, rng: Random) -> Iterator[Problem]:
    names = kinds_at_level(kinds, level)
    while True:
        name = rng.choice(names)
        k = rng.randint(2, 9)
        c, d = rng.sample(_LETTERS, 2)
        values = {"k": k, "m": rng.randint(10, 40), "r": rng.randrange(k), "c": c, "d": d}
        used = Template(KINDS[name].returns).get_identifiers()
        yield _problem(name, tuple((key, values[key]) for key in sorted(used)))


@functools.lru_cache(maxsize=4096)
def _problem(name: str, values: tuple[tuple[str, Any], ...]) -> Problem:
    kind = KINDS[name]
    filled = dict(values)
    returns = Template(kind.returns).substitute(filled)
    task = f"Write a function `{name}({kind.parameters})` that returns {returns}."
    body = Template(textwrap.dedent(kind.body).strip()).substitute(filled)
    solution = f"def {name}({kind.parameters}):\n{textwrap.indent(body, '    ')}"
    namespace: dict[str, Any] = {}
    exec(solution, namespace)
    rng = Random(task)
    by_result: dict[str, list[str]] = {}
    for _ in range(_DRAWS):
        arguments = _INPUTS[kind.parameters](rng, filled)
        call = f"{name}({', '.join(map(repr, arguments))})"
        by_result.setdefault(repr(namespace[name](*arguments)), []).append(call)
    # The results take turns, so that the first tests all differ and no constant passes them.
    checks_by_result = [
        [f"{call} == {result}" for call in dict.fromkeys(calls)]
        for result, calls in by_result.items()
    ]
    checks = [check for turn in zip_longest(*checks_by_result) for check in turn if check]
    *hidden, example = checks[: _TESTS + 1]
    return Problem(
        id=task_id(task),
        question=f"{task}\nFor example, {example}.",
        solution=solution,
        tests=Tests(asserts=tuple(f"assert {check}" for check in hidden), entry_point=name),
        data_source="code",
        extra_info={"kind": name, "level": kind.level},
    )
