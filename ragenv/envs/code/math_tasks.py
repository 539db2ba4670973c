"""Mathematical problems that a short program solves.

Each kind works out its answer here, and writes a program that reaches it again, by another route
where there is one. `size` is 10, 100 or 1000, by level.
"""

import datetime
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from random import Random

from ragenv.chat.fences import fenced
from ragenv.splits import task_id
from ragenv.tasks.problems import Problem

_Exercise = tuple[str, str, int | Fraction]
"""The question, the program and the answer."""

_FRACTIONS = "from fractions import Fraction\n"


def generate(kinds: Sequence[str] | None, level: int | None, rng: Random) -> Iterator[Problem]:
    while True:
        kind = rng.choice(kinds or list(KINDS))
        task_level = level or rng.randint(1, 3)
        question, program, answer = KINDS[kind](rng, 10**task_level)
        yield Problem(
            id=task_id(question),
            question=question,
            answer=str(answer),
            solution=fenced(program),
            data_source="math",
            extra_info={"kind": kind, "level": task_level},
        )


def _factors(n: int) -> dict[int, int]:
    """Each prime factor with its exponent: `12` -> `{2: 2, 3: 1}`."""
    exponents: dict[int, int] = {}
    prime = 2
    while n > 1:
        if prime * prime > n:
            prime = n
        if n % prime:
            prime += 1
        else:
            exponents[prime] = exponents.get(prime, 0) + 1
            n //= prime
    return exponents


def power_remainder(rng: Random, size: int) -> _Exercise:
    base, exponent, modulus = (rng.randint(3, 3 * size) for _ in range(3))
    question = f"What is the remainder when {base}^{exponent} is divided by {modulus}?"
    return question, f"print(pow({base}, {exponent}, {modulus}))", base**exponent % modulus


def least_common_multiple(rng: Random, size: int) -> _Exercise:
    a, b, c = sorted(rng.sample(range(2, 5 * size), 3))
    pair = a * b // math.gcd(a, b)
    question = f"Find the least common multiple of {a}, {b} and {c}."
    return question, f"import math\nprint(math.lcm({a}, {b}, {c}))", pair * c // math.gcd(pair, c)


def divisor_sum(rng: Random, size: int) -> _Exercise:
    n = rng.randint(2 * size, 60 * size)
    total = math.prod((p ** (k + 1) - 1) // (p - 1) for p, k in _factors(n).items())
    program = f"print(sum(d for d in range(1, {n + 1}) if {n} % d == 0))"
    return f"What is the sum of the positive divisors of {n}?", program, total


def coprime_count(rng: Random, size: int) -> _Exercise:
    n = rng.randint(2 * size, 60 * size)
    count = math.prod((p - 1) * p ** (k - 1) for p, k in _factors(n).items())
    program = f"import math\nprint(sum(math.gcd(k, {n}) == 1 for k in range(1, {n + 1})))"
    question = f"How many integers from 1 to {n} have no factor above 1 in common with {n}?"
    return question, program, count


def prime_count(rng: Random, size: int) -> _Exercise:
    low = rng.randint(2, 10 * size)
    high = low + rng.randint(10, 20 + size // 2)
    test = "all(n % d for d in range(2, int(n**0.5) + 1))"
    count = sum(_factors(n) == {n: 1} for n in range(low, high + 1))
    question = f"How many primes lie between {low} and {high}, inclusive?"
    return question, f"print(sum({test} for n in range({low}, {high + 1})))", count


def digit_sum(rng: Random, size: int) -> _Exercise:
    base, exponent = rng.randint(2, 99), rng.randint(5, 15 + size // 4)
    total = sum(int(digit) for digit in str(base**exponent))
    program = f"print(sum(map(int, str({base}**{exponent}))))"
    return f"What is the sum of the digits of {base}^{exponent}?", program, total


def factorial_power(rng: Random, size: int) -> _Exercise:
    n, prime = rng.randint(size, 3 * size + 50), rng.choice((2, 3, 5, 7, 11, 13))
    program = (
        f"import math\nvalue, k = math.factorial({n}), 0\nwhile value % {prime} == 0:\n"
        f"    value, k = value // {prime}, k + 1\nprint(k)"
    )
    power = sum(n // prime**k for k in range(1, n.bit_length()))
    return f"Find the largest k such that {prime}^k divides {n}!.", program, power


def committees(rng: Random, size: int) -> _Exercise:
    teachers, students = (rng.randint(5, 12 + size // 20) for _ in range(2))
    seats = rng.randint(2, 8)
    question = (
        f"A club has {teachers} teachers and {students} students. How many committees of {seats} "
        "people include at least one teacher?"
    )
    difference = f"comb({teachers + students}, {seats}) - comb({students}, {seats})"
    program = f"from math import comb\nprint({difference})"
    ways = sum(math.comb(teachers, k) * math.comb(students, seats - k) for k in range(1, seats + 1))
    return question, program, ways


def dice_probability(rng: Random, size: int) -> _Exercise:
    dice = len(str(size))  # 2, 3 or 4.
    sides = rng.randint(4, 16)
    total = rng.randint(dice + 1, dice * sides - 1)
    ways = sum(
        (-1) ** k * math.comb(dice, k) * math.comb(total - k * sides - 1, dice - 1)
        for k in range((total - dice) // sides + 1)
    )
    question = (
        f"{dice} fair dice, each numbered 1 to {sides}, are rolled. As a fraction, what is the "
        f"probability that they add up to {total}?"
    )
    program = (
        f"{_FRACTIONS}from itertools import product\n"
        f"rolls = product(range(1, {sides + 1}), repeat={dice})\n"
        f"print(Fraction(sum(sum(roll) == {total} for roll in rolls), {sides}**{dice}))"
    )
    return question, program, Fraction(ways, sides**dice)


def recurrence(rng: Random, size: int) -> _Exercise:
    first, second, p, q = (rng.randint(1, 6) for _ in range(4))
    n = rng.randint(5, 8 + size // 40) + len(str(size))
    terms = [first, second]
    while len(terms) < n:
        terms.append(p * terms[-1] + q * terms[-2])
    question = (
        f"A sequence has a(1) = {first}, a(2) = {second} and a(n) = {p}a(n-1) + {q}a(n-2). "
        f"Find a({n})."
    )
    program = f"a, b = {first}, {second}\nfor _ in range({n - 1}):\n    a, b = b, {p} * b + {q} * a"
    return question, f"{program}\nprint(a)", terms[-1]


def linear_system(rng: Random, size: int) -> _Exercise:
    x, y = (rng.randint(-size, size) for _ in range(2))
    a, b, c, d = (rng.randint(2, size) for _ in range(4))
    e, f = a * x + b * y, c * x - d * y
    question = f"If {a}x + {b}y = {e} and {c}x - {d}y = {f}, what is x times y?"
    program = (
        f"det = {a} * {d} + {b} * {c}\nx = ({e} * {d} + {b} * {f}) // det\n"
        f"y = ({c} * {e} - {a} * {f}) // det\nprint(x * y)"
    )
    return question, program, x * y


def quadratic_root(rng: Random, size: int) -> _Exercise:
    small, large = sorted(rng.sample(range(1, 4 * size), 2))
    total, product = small + large, small * large
    program = f"import math\nprint(({total} + math.isqrt({total}**2 - 4 * {product})) // 2)"
    return f"Find the larger root of x^2 - {total}x + {product} = 0.", program, large


def fraction_sum(rng: Random, size: int) -> _Exercise:
    low, gap = rng.randint(1, 3 * size), rng.randint(1, 2)
    high = low + rng.randint(3, size)
    ends = (Fraction(1, low + k) - Fraction(1, high + 1 + k) for k in range(gap))
    question = f"As a fraction, what is the sum of 1/(k(k+{gap})) for k from {low} to {high}?"
    program = f"print(sum(Fraction(1, k * (k + {gap})) for k in range({low}, {high + 1})))"
    return question, _FRACTIONS + program, sum(ends, Fraction()) / gap


def multiples_count(rng: Random, size: int) -> _Exercise:
    a, b = sorted(rng.sample(range(2, 20), 2))
    n = rng.randint(5 * size, 50 * size)
    question = f"How many integers from 1 to {n} are divisible by {a} or by {b}?"
    program = f"print(sum(k % {a} == 0 or k % {b} == 0 for k in range(1, {n + 1})))"
    return question, program, n // a + n // b - n // math.lcm(a, b)


def remainders(rng: Random, size: int) -> _Exercise:
    a = rng.randint(3, 3 + size // 4 + 10)
    b = a + rng.choice([gap for gap in range(1, 8) if math.gcd(a, gap) == 1])
    n = rng.randrange(1, a * b)
    question = (
        f"Find the smallest positive integer that leaves remainder {n % a} when divided by {a} "
        f"and remainder {n % b} when divided by {b}."
    )
    search = f"n for n in range(1, {a * b}) if n % {a} == {n % a} and n % {b} == {n % b}"
    return question, f"print(next({search}))", n


def triangle_area(rng: Random, size: int) -> _Exercise:
    (a, b), (c, d), (e, f) = [(rng.randint(0, size), rng.randint(0, size)) for _ in range(3)]
    doubled = abs(a * (d - f) + c * (f - b) + e * (b - d))
    if not doubled:
        return triangle_area(rng, size)
    question = f"Find the area of the triangle with corners ({a}, {b}), ({c}, {d}) and ({e}, {f})."
    cross = f"({c} - {a}) * ({f} - {b}) - ({e} - {a}) * ({d} - {b})"
    return question, f"{_FRACTIONS}print(Fraction(abs({cross}), 2))", Fraction(doubled, 2)


def days_between(rng: Random, size: int) -> _Exercise:
    days = rng.randint(2 * size, 30 * size)
    start = datetime.date(1950, 1, 1) + datetime.timedelta(rng.randrange(25_000))
    end = start + datetime.timedelta(days)
    later, earlier = (f"date({day.year}, {day.month}, {day.day})" for day in (end, start))
    program = f"from datetime import date\nprint(({later} - {earlier}).days)"
    return f"How many days after {start} is {end}?", program, days


# A seed picks a kind by its place here.
_MAKERS = (
    power_remainder, least_common_multiple, divisor_sum, coprime_count, prime_count, digit_sum,
    factorial_power, committees, dice_probability, recurrence, linear_system, quadratic_root,
    fraction_sum, multiples_count, remainders, triangle_area, days_between,
)  # fmt: skip
KINDS = {make.__name__: make for make in _MAKERS}
