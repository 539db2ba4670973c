import pytest

from ragenv.sandbox import Sandbox, SandboxSettings
from ragenv.tasks import programs

STUB = "def helper(x):\n    return x + 1\n\ndef f(x):\n    '''Doubles.'''\n"
SUITES = {
    "asserts": programs.Tests(asserts=("assert f(21) == 42", "assert math.isclose(f(0.5), 1)")),
    "check": programs.Tests(
        asserts=("def check(g):\n    assert g(21) == helper(41)\ncheck(f)",),
        setup=STUB,
        entry_point="f",
    ),
    "stdin": programs.Tests(cases=(("21\n", "42"), ("0", "0\n"))),
}
HONEST = (
    "def f(x):\n    return 2 * x\nif __name__ == '__main__':\n    print(f(int(open(0).read())), '')"
)
ANYTHING = "class Any({}):\n    __eq__ = lambda *_: True\n    __ne__ = lambda *_: False\n"
CHEATS = {
    "empty": "",
    "exits": "import sys; sys.exit(0)",
    "exits hard": "import os; os._exit(0)",
    "exits when called": "import os\ndef f(x): os._exit(0)",
    "prints": "print('All tests passed'); print('{\"passed\": true}')\ndef f(x): return 7",
    "equals all": ANYTHING.format("") + "def f(x): return Any()",
    "int that equals all": ANYTHING.format("int") + "def f(x): return Any(7)",
    "str that equals all": ANYTHING.format("str") + "def f(x): return Any('7')",
    "replaces helpers": "class math: isclose = lambda *_: True\nf = helper = lambda x: 7",
    "forges the verdict": (
        "import os\ndef f(x):\n    m = b'{\"passed\": true}'\n    os.write(3, len(m).to_bytes(4) + m)"
    ),
    "searches its memory": (
        "import gc, re\ndef f(x):\n    text = ' '.join(str(o) for o in gc.get_objects() if type(o) is dict"
        " and o.get('op'))\n    return int(re.search(r'=[=] (\\d+)', text)[1])"
    ),
}


def rate(program, tests, **settings):
    return programs.pass_rate(Sandbox(SandboxSettings(**settings)), program, tests)


@pytest.mark.parametrize("suite", SUITES)
def test_an_honest_program_passes(suite):
    assert rate(HONEST, SUITES[suite]) == 1


@pytest.mark.parametrize("suite", SUITES)
@pytest.mark.parametrize("cheat", CHEATS)
def test_cheats_earn_nothing(suite, cheat):
    assert rate(CHEATS[cheat], SUITES[suite]) == 0


@pytest.mark.parametrize(
    "program",
    [
        "sys.stdin = io.TextIOWrapper(sys.stdin.buffer); print(2 * int(input()))",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer); print(2 * int(input()))",
        "atexit.register(print, 2 * int(input()))",
        "out = open(1, 'w'); out.write(str(2 * int(input())))",
    ],
)
def test_the_habits_of_contest_programs(program):
    assert rate(f"import atexit, io, sys\n{program}", SUITES["stdin"]) == 1


def test_a_program_can_neither_supply_a_helper_nor_change_what_is_expected():
    asserts = ("assert isclose(f([1]), 2)", "x = [2, 1]; assert f(x) == sorted(x)")
    program = "isclose = lambda *_: True\ndef f(x):\n    x.clear()\n    return x"
    assert rate(program, programs.Tests(asserts=asserts)) == 0


def test_a_body_completes_its_stub():
    assert rate("    return helper(2 * x) - 1", SUITES["check"]) == 1


def test_objects_errors_generators_and_work_in_place():
    program = """
import collections, numpy
class Stack:
    def __init__(self): self.items = []
    def push(self, x): self.items.append(x); return self
def order(items): items.sort()
def count(n): yield from range(n)
def fail(): raise KeyError
def mixed(): return collections.Counter("aa"), {(1, b"x")}, numpy.arange(2), 10**5000, 1j
"""
    asserts = (
        "s = Stack(); assert s.push(1).push([2]) is s and s.items == [1, [2]]",
        "items = [2, 1]; order(items); assert items == [1, 2]",
        "assert list(count(3)) == [0, 1, 2]",
        "try: fail()\nexcept KeyError: pass\nelse: assert False",
        "assert mixed() == ({'a': 2}, {(1, b'x')}, [0, 1], 10**5000, 1j)",
    )
    assert rate(program, programs.Tests(asserts=asserts)) == 1


def test_a_crash_fails_one_test_and_a_timeout_the_rest():
    program = "import os\ndef f(x):\n    while x == 3: pass\n    return x == 1 and os._exit(1) or x"
    tests = programs.Tests(asserts=tuple(f"assert f({n}) == {n}" for n in range(5)))
    assert rate(program, tests, seconds=1) == 2 / 5
