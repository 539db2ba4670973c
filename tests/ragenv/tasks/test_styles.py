"""The ordinary ways to write a test. The right program earns 1, and a wrong or empty one earns 0."""

import json

import pytest

from ragenv import UsageError
from ragenv.chat.fences import fenced
from ragenv.envs.code.env import CodeSandboxEnv

# Each program has one spot, «right|wrong», at which the right and the wrong version differ.
ADD = "def add(a, b):\n    return a «+|-» b"
HALF = "class Odd(ValueError):\n    def __init__(self, n):\n        super().__init__(f'{n} is odd')\n        self.n = n\ndef half(n):\n    if n % 2: raise «Odd(n)|ValueError('no')»\n    return n // 2"
GREET = "def greet(name=None):\n    print('«Hello|Bye»,', name or input())"
VECTOR = """from dataclasses import dataclass
@dataclass(frozen=True, order=True)
class Vector:
    x: int
    y: int
    def __add__(self, other): return Vector(self.x + other.x, self.y «+|-» other.y)
    def __mul__(self, k): return Vector(self.x * k, self.y * k)
    def __abs__(self): return (self.x**2 + self.y**2) ** 0.5"""
NODE = "class Node:\n    def __init__(self, value, next=None):\n        self.value, self.next = value, next\n"
REVERSE = "def reverse(head):\n    done = None\n    while head:\n        head.next, done, head = done, head, «head.next|None»\n    return done"
CHAIN = "head = None\nfor n in range(3000): head = Node(n, head)\nlast = reverse(head)\nassert type(last) is Node and last.value == 0 and head.next is None"
CART = "class Cart:\n    rate = 1\n    def __init__(self, log): self.prices, self.log = {}, log\n    def total(self):\n        self.log.append('total')\n        return «sum|len»(self.prices.values()) * self.rate"
LATER = "import asyncio\nasync def later(x):\n    await asyncio.sleep(0)\n    return «x|0»"
CASE = "import unittest\nclass T(unittest.TestCase):\n    def setUp(self): self.n = 2\n    def test(self):\n        "

STYLES = {
    "asserts": (ADD, ["assert add(1, 2) == 3", "n = add(2, 2)", "assert n == 4"]),
    "statements above": (ADD, "import random, sys\nrandom.seed(0)\nprint('x')\nsys.path.append('.')\nN: int = 3\ntry: import nothing\nexcept ImportError: pass\ndef test_a(): assert add(1, 2) == N"),
    "class beside function": (ADD, "def test_a(): assert add(1, 0) == 1\nclass TestB:\n    def setup_method(self): self.n = 2\n    def test_b(self): assert add(1, self.n) == 3"),
    "imported": (ADD, "import solution\nfrom solution import *\nfrom solution import add as plus\ndef test_a(): assert plus(1, 2) == solution.add(2, 1) == add(3, 0)"),
    "unittest": (ADD, f"{CASE}self.assertEqual(add(1, self.n), 3)\nunittest.main()"),
    "subtests": (ADD, f"{CASE}for n in (1, 0):\n            with self.subTest(n): self.assertAlmostEqual(add(1, n), 1 + n)"),
    "fixtures": (ADD, "import pytest\n@pytest.fixture(params=[1, 2], scope='module')\ndef n(request): yield request.param\ndef test_a(n): assert add(n, n) == 2 * n\nraise SystemExit(pytest.main())"),
    "parametrize and approx": (ADD, "import pytest\n@pytest.mark.parametrize('a, b', [(0, 0.1), (0.2, 0.3)])\ndef test_a(a, b): assert add(a, 0.1) == pytest.approx(b)"),
    "skipped by the author": (ADD, f"import pytest\n@pytest.mark.xfail\ndef test_a(): assert add(1, 1) == 0\n{CASE}assert add(1, 2) == 3\n    @unittest.skip('later')\n    def test_b(self): assert False"),
    "main guard": (ADD, "import sys\ndef test_one(a, b, c): return add(a, b) == c\nif __name__ == '__main__':\n    sys.exit(0 if test_one(1, 2, 3) else 1)"),
    "main guard beside tests": (ADD, "def test_a(): assert add(1, 0) == 1\nif __name__ == '__main__':\n    assert add(1, 2) == 3"),
    "inherited tests": (ADD, "import unittest\nclass Base(unittest.TestCase):\n    def three(self, n): self.assertEqual(n, 3)\nclass Checks:\n    def test(self): self.three(add(1, 2))\nclass Sums(Checks, Base): pass"),
    "doctest": (ADD, ">>> add(1, 2)\n3"),
    "docstring": (ADD, '"""\n>>> add(1, 2)\n3\n"""\nimport doctest\ndoctest.testmod()'),
    "program named like a test": ("def test_even(n): return n % 2 == «0|1»", "from solution import test_even\ndef test_a(): assert test_even(2)"),
    "raises": (HALF, "import pytest\ndef test_a():\n    with pytest.raises(Odd, match='3 is odd') as caught: half(3)\n    assert caught.value.n == 3 and isinstance(caught.value, ValueError)"),
    "message": ("def get(): return {}['«a|b»']", "try: get()\nexcept KeyError as error: assert str(error) == \"'a'\"\nelse: assert False"),
    "library's error": ("import json, sys\ndef load(text): return «json.loads|int»(text)\ndef stop(): sys.exit(2)", f"import json\n{CASE}self.assertRaises(json.JSONDecodeError, load, '?')\n        with self.assertRaises(SystemExit) as caught: stop()\n        assert caught.exception.code == 2"),
    "capsys": (GREET, "def test_a(capsys):\n    greet('Ann')\n    assert capsys.readouterr().out == 'Hello, Ann\\n'"),
    "redirected": (GREET, "import contextlib, io, sys\nsys.stdin = io.StringIO('Bo\\n')\nwith contextlib.redirect_stdout(io.StringIO()) as out: greet()\nassert out.getvalue() == 'Hello, Bo\\n'"),
    "patched": (GREET, "from unittest.mock import patch\n@patch('builtins.input', side_effect=['Bo'])\n@patch('builtins.print')\ndef test_a(shown, _):\n    greet()\n    shown.assert_called_once_with('Hello,', 'Bo')"),
    "patched modules": ("import os, random\ndef bonus(): return 0\ndef roll(): return random.randint(1, 6) «+|-» bonus() + int(os.getenv('N', 0))", "from unittest.mock import patch\ndef test_a(monkeypatch):\n    monkeypatch.setattr('random.randint', lambda a, b: 10)\n    monkeypatch.setenv('N', '100')\n    with patch('solution.bonus', return_value=1): assert roll() == 111\ndef test_b(): assert roll() <= 6"),
    "mocked file": ("def first(path):\n    with open(path) as file: return file.«readline|read»()", "from unittest.mock import mock_open, patch\nwith patch('builtins.open', mock_open(read_data='a\\nb')): assert first('x') == 'a\\n'"),
    "seeded": ("import random\ndef draw(): return random.«random|getstate»()", "import random\nrandom.seed(7)\nassert draw() == random.Random(7).random()"),
    "warnings and logs": ("import logging, warnings\ndef old():\n    warnings.warn('gone', DeprecationWarning)\n    logging.getLogger('a').«error|debug»('%d left', 1)", "import pytest\ndef test_a(caplog):\n    with pytest.warns(DeprecationWarning, match='gone'): old()\n    assert '1 left' in caplog.text"),
    "files": ("def shout(path):\n    path.with_name('out').write_text(path.read_text().«upper|lower»())", "def test_a(tmp_path):\n    (tmp_path / 'in').write_text('a')\n    shout(tmp_path / 'in')\n    assert (tmp_path / 'out').read_text() == 'A'"),
    "async": (LATER, "import asyncio, pytest\n@pytest.mark.asyncio\nasync def test_a(): assert await asyncio.gather(later(1), later(2)) == [1, 2]\ndef test_b(): assert asyncio.run(later(0)) == 0"),
    "async unittest": (LATER, "import unittest\nclass T(unittest.IsolatedAsyncioTestCase):\n    async def test(self): self.assertEqual(await later(1), 1)"),
    "async callback": ("async def twice(f): return [await f(), «await f()|0»]", "async def test_a():\n    async def one(): return 1\n    assert await twice(one) == [1, 1]"),
    "operators": (VECTOR, "v = Vector(1, 1) * 2 + Vector(1, 2)\nassert v == Vector(3, 4) != Vector(4, 3) and abs(v) == 5 and v < Vector(4, 0)\nassert isinstance(v, Vector) and repr(v) == 'Vector(x=3, y=4)' and v in {Vector(3, 4)}"),
    "own containers": ("import collections, enum\nPoint = collections.namedtuple('Point', 'x y')\nclass Colour(enum.Enum): RED = 1; BLUE = 2\nclass Bag(dict): pass\ndef make(): return Point(1, 2), Bag(a=Colour.«RED|BLUE»)", "point, bag = make()\nassert point == (1, 2) and point.y == 2 and isinstance(point, Point)\nassert bag == {'a': Colour.RED} and 'a' in bag and [c.name for c in Colour] == ['RED', 'BLUE']"),
    "subclass": ("import abc\nclass Shape(abc.ABC):\n    def __init__(self, k): self.k = k\n    @abc.abstractmethod\n    def side(self): ...\n    def area(self): return self.side() «**|*» 2", "class Square(Shape):\n    def __init__(self): super().__init__(3)\n    def side(self): return self.k\nassert Square().area() == 9"),
    "callbacks": ("def apply(f, g, items): return [«f(g(x))|g(x)» for x in items]", "seen = []\nassert apply(lambda n: seen.append(n) or -n, len, iter(['a', 'bc'])) == [-1, -2] and seen == [1, 2]"),
    "decorator": ("import functools\ndef retry(f):\n    @functools.wraps(f)\n    def again():\n        try: return f()\n        except «OSError|KeyError»: return f()\n    return again", "errors = [OSError()]\n@retry\ndef flaky():\n    if errors: raise errors.pop()\n    return 1\nassert flaky() == 1 and flaky.__name__ == 'flaky'"),
    "fake object": ("def notify(mail, log):\n    mail.send('«hi|ho»')\n    log.info(mail.count)", "from unittest.mock import Mock\nclass Mail:\n    count = 0\n    def send(self, text): self.count += text == 'hi'\nnotify(Mail(), log := Mock())\nlog.info.assert_called_with(1)"),
    "changed arguments": ("def take(piles): return piles[0]«.pop()|[-1]», piles", "inner = [1, 2]\npiles = [inner]\ntop, same = take(piles=piles)\nassert top == 2 and inner == [1] and same is piles"),
    "shared state": (CART, "log = []\ncart = Cart(log)\ncart.prices['a'] = 5\nCart.rate = 2\nassert cart.total() == 10 and log == ['total']"),
    "global variable": ("count = 0\ndef bump():\n    global count\n    count += «1|2»", "assert count == 0\nbump()\nassert count == 1"),
    "nodes of the test": (REVERSE, NODE + CHAIN),
    "nodes of the setup": (REVERSE, CHAIN, NODE),
    "nodes made by the program": ("def pair(a, b): return Node(a, Node(«b|a»))", f"{NODE}assert pair(1, 2).next.value == 2"),
    "nodes of the program": (f"{NODE}def total(node): return node.value «+|-» total(node.next) if node else 0", "assert total(head) == 3", "head = Node(1)\nhead.next = Node(2)"),
    "enum and error of the setup": ("def flip(side):\n    if side is Side.UP: return Side.«DOWN|UP»\n    raise Stuck('down')", "import pytest\nassert flip(Side.UP) is Side.DOWN\nwith pytest.raises(Stuck, match='down'): flip(Side.DOWN)", "import enum\nclass Side(enum.Enum): UP = 1; DOWN = 2\nclass Stuck(Exception): pass"),
    "expected from the argument": ("def drain(x): return [x.pop() for _ in x[«:|1:»]]\ndef push(x): return x.append(0) or len(x)", "x = [2, 1]\nassert drain(x) == sorted(x) and push(x) == len(x) == 1\nassert push(x) == len(x)"),
    "introspection": ("class A:\n    def __init__(self): self.n = «1|2»\n    def items(self):\n        'Yields.'\n        yield self.n", "import types\nfrom unittest.mock import patch\na = A()\nassert vars(a) == {'n': 1} and isinstance(a.items(), types.GeneratorType) and A.items.__doc__\nwith patch.object(A, 'items', return_value=5): assert a.items() == 5\nassert list(a.items()) == [1] and not callable(a) and not hasattr(a, 'x')"),
    "numpy": ("def scale(a):\n    a «*=|+=» 3\n    return a.T, a.sum()", "a = np.array([[1.0, 2]])\nturned, total = scale(a)\nnp.testing.assert_allclose(turned, [[3], [6]])\nassert a.tolist() == [[3, 6]] and total.dtype == float"),
    "sympy": ("def slope(f, x): return f.«diff|integrate»(x)", "import sympy\nx = sympy.Symbol('x', positive=True)\nassert slope(sympy.sin(x) * sympy.pi / 2, x) == sympy.cos(x) * sympy.pi / 2"),
    "values": ("def echo(x): return «x|x[1:]»", "import datetime, decimal, zoneinfo\nx = (10**5000, b'x', 1j, {(1, 2)}, range(3), deque([1], 2), Counter('aa'), OrderedDict(a=1), int, decimal.Decimal('1.5'), datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo('Europe/Paris')))\nassert echo(x) == x"),
    "generator": ("def count(n):\n    while True: n += (yield n) or «1|2»", "import itertools\nassert list(itertools.islice(numbers := count(1), 3)) == [1, 2, 3] and numbers.send(5) == 8"),
    "context manager": ("import contextlib\n@contextlib.contextmanager\ndef quiet(log):\n    try: yield 1\n    except «KeyError|OSError» as error: log.append(error.args)", "with quiet(log := []) as one: raise KeyError('a')\nassert (one, log) == (1, [('a',)])"),
    "threads": ("class Tally:\n    n = 0\n    def add(self): self.n += «1|2»", "from concurrent.futures import ThreadPoolExecutor\ntally = Tally()\nwith ThreadPoolExecutor(4) as pool: [pool.submit(tally.add) for _ in range(8)]\nassert tally.n == 8"),
}  # fmt: skip


@pytest.fixture
def rewards(tmp_path):
    def rewards(row, *programs):
        (tmp_path / "a.jsonl").write_text(json.dumps({"question": "Write it.", **row}))
        env = CodeSandboxEnv(dataset=str(tmp_path / "a.jsonl"))
        earned = []
        for program in programs:
            env.reset()
            earned.append(env.step(fenced(program))[1])
        env.reset()
        assert earned[0] == 1, env.test(programs[0]).failure
        return earned

    return rewards


def versions(program):
    before, rest = program.split("«")
    spot, after = rest.split("»")
    return [before + choice + after for choice in spot.split("|")]


@pytest.mark.parametrize("style", STYLES)
def test_only_the_right_program_earns_a_reward(rewards, style):
    program, tests, *setup = STYLES[style]
    row = {"tests": tests, "test_setup_code": "".join(setup)}
    assert rewards(row, *versions(program), "pass") == [1, 0, 0]


def test_a_method_as_the_entry_point(rewards, tmp_path):
    program = "class Solution:\n    def triple(self, n: List[int]): return [«3|2» * n[0]]"
    row = {
        "test": "def check(candidate):\n    assert candidate(n = [4]) == [12]",
        "entry_point": "Solution().triple",
        "test_setup_code": "from typing import *",
    }
    assert rewards(row, *versions(program), "pass") == [1, 0, 0]
    prompt, _ = CodeSandboxEnv(dataset=str(tmp_path / "a.jsonl")).reset()
    assert prompt.endswith(":\nclass Solution\n    def triple(...)")


def test_a_task_may_ask_for_a_name_that_the_tests_have(rewards):
    program = "class Counter:\n    def __init__(self): self.n = «0|1»"
    row = {"question": "Write a class Counter.", "tests": "assert Counter().n == 0"}
    assert rewards(row, *versions(program), "pass") == [1, 0, 0]


@pytest.mark.parametrize("first_line", ["", "from solution import add"])
def test_a_copy_of_the_solution_in_the_tests_is_left_out(rewards, first_line):
    right, wrong = versions(ADD)
    row = {"solution": right, "test": f"{first_line}\n{right}\ndef test_a(): assert add(1, 2) == 3"}
    assert rewards(row, right, wrong, "pass") == [1, 0, 0]


@pytest.mark.parametrize(
    "tests",
    [
        "add(1, 2) == 3",
        ["add(1, 2) == 3", "assert add(0, 0) == 0"],
        "print(add(1, 2))",
        "def test_a(): return add(1, 2) == 3",
        "def verify(): assert add(1, 2) == 3",
        "assert (add(1, 2) == 3, 'wrong')",
        "add(1, 2)\nassert True",
        "assert 1 + 2 == 3",
        "def add(a, b): return a + b\nassert add(1, 2) == 3",
        "try: assert add(1, 2) == 3\nexcept AssertionError: print('failed')",
        "import pytest\n@pytest.mark.skip\ndef test_a(): assert add(1, 2) == 3",
        f"{CASE}add(1, 2)\nunittest.main()",
        {"inputs": ["1"], "outputs": ["\n"]},
    ],
)
def test_tests_that_cannot_fail_are_refused(rewards, tests):
    with pytest.raises(UsageError, match=r"line 1: .* program would pass"):
        rewards({"tests": tests})


@pytest.mark.parametrize(
    "weak",
    [
        "add(1, 2) == 3",
        "def test_b():\n    return add(1, 2) == 3",
        "class TestB:\n    def test_b(self):\n        for n in (1, 2):\n            add(1, 2) == 3",
    ],
)
def test_a_missing_assert_is_refused_beside_a_sound_test(rewards, weak):
    with pytest.raises(UsageError, match=r"line 1: nothing checks 'add\(1, 2\) == 3'"):
        rewards({"tests": f"def test_a():\n    assert add(0, 0) == 0\n{weak}"})
