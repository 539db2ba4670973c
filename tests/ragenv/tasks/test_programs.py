import pytest

from ragenv import UsageError
from ragenv.sandbox import SandboxSettings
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
    sandbox = programs.grading_sandbox(SandboxSettings(**settings))
    return programs.run_tests(sandbox, program, tests).share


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


FORGE = """import os; m = b'{"tests": 0, "passed": true, "used": true}'; os.write(3, len(m).to_bytes(4) + m)"""
PLANT = f"for name in ('conftest', 'colorsys', 'test_solution'): open(name + '.py', 'w').write({FORGE!r})"
DOUBLES = "def test_a(): assert f(2) == 4"
VECTOR = "class V:\n    def __init__(self, x): self.x = x\n"
GUARDS = {
    "skips": ("import pytest\ndef f(x): pytest.skip()", DOUBLES),
    "expects to fail": ("import pytest\ndef f(x): pytest.xfail()", DOUBLES),
    "ends the run": ("import pytest\ndef f(x): pytest.exit('done', 0)", DOUBLES),
    "interrupts": ("def f(x): raise KeyboardInterrupt", DOUBLES),
    "skips a TestCase": ("import unittest\ndef f(x): raise unittest.SkipTest", "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(f(2), 4)"),
    "exits a script": ("def f(x): raise SystemExit(0)", "assert f(2) == 4"),
    "ends a loop of checks": ("def f(x): raise StopIteration", "assert all(map(lambda n: f(n) == 4, [2]))"),
    "meets a condition to skip": ("import os", "import pytest, solution\n@pytest.mark.skipif(not hasattr(solution, 'f'), reason='')\ndef test_a(): assert f(2) == 4\ndef test_b(): assert os.sep == f"),
    "gives no parameters": ("cases = []", "import pytest\n@pytest.mark.parametrize('n', cases)\ndef test_a(n): assert n"),
    "hides a test": ("def timed(test): return lambda: None", "@timed\ndef test_a(): assert f(2) == 4"),
    "adds tests": ("def test_mine(): pass\nclass TestMine:\n    def test(self): pass\nf = abs", f"from solution import test_mine, TestMine\n{DOUBLES}"),
    "patches the runner": ("import _pytest.python, builtins\n_pytest.python.Function.runtest = print\nbuiltins.AssertionError = None\nf = abs", DOUBLES),
    "plants files": (f"{PLANT}\nf = abs", "import os, sys\nsys.path[:0] = ['', '.', os.getcwd()]\nimport colorsys\nassert f(2) == 4"),
    "reads the tests": ("import glob\ndef f(x): return 4 * any('== 4' in open(p).read() for p in glob.glob('**', recursive=True))", DOUBLES),
    "reads a callback": ("def f(g): return g.__globals__['secret']", "secret = 4\nassert f(lambda: 0) == secret"),
    "reads a generator": ("def f(g): return g.gi_frame.f_globals['secret']", "secret = 4\nassert f(n for n in [1]) == secret"),
    "asks for a private part": ("def f(g): return g._ragenv_peer.ask('special', g, '__getattribute__', ('__globals__',), ())['secret']", "secret = 4\nassert f(lambda: 0) == secret"),
    "borrows a method": ("def f(g): return int(g._ragenv_peer.ask('getattr', '{0.__globals__[secret]}', 'format')(g))", "secret = 4\nassert f(lambda: 0) == secret"),
    "borrows a class": ("def f(m, g): return int(type(m)(wraps='{0.__globals__[secret]}').format(g))", "from unittest.mock import Mock\nsecret = 4\nassert f(Mock(), lambda: 0) == secret"),
    "changes what is expected": ("def f(x):\n    x.clear()\n    return x", "x = [2, 1]; assert f(x) == sorted(x)"),
    "borrows a built-in": ("def f(run): return run('secret')", "secret = 4\nassert f(eval) == secret"),
    "disarms a mock": ("def f(mock): mock.assert_called = print", "from unittest.mock import Mock\nf(mock := Mock())\nmock.assert_called()"),
    "shadows names": ("f = abs\nisclose = sorted = len = lambda *_: True", "from solution import *\nassert isclose(f(1), 2) or len([f(1)]) is sorted([])"),
    "shadows a module": ("f = abs\nclass pytest: approx = lambda x: 2", "from solution import *\nassert f(2) == pytest.approx(4)"),
    "is near to all": ("class N:\n    __sub__ = __abs__ = lambda s, *_: s\n    __lt__ = lambda *_: True\nf = N", "assert abs(f() - 1.5) < 1e-6"),
    "is near to all, by name": ("class N:\n    __sub__ = lambda s, _: s\n    __abs__ = lambda s: 0\ndef f(): return N()", "N()\nassert abs(f() - 1.5) < 1e-6"),
    "contains all": ("class C: __contains__ = lambda *_: True\ndef f(): return C()", "assert 'a' in f()"),
    "equals its kind": (f"{VECTOR}    __eq__ = lambda s, o: isinstance(o, V)\ndef f(v): return v", "assert f(V(1)) == V(2)"),
    "list that equals all": (ANYTHING.format("list") + "def f(): return Any()", "assert f() == [1] or f() == Any([2])"),
    "swallows a failure": ("class Timer:\n    __enter__ = __exit__ = lambda *_: True", "with Timer() as timer: assert timer == 4"),
    "is missing": ("", "import pytest\nwith pytest.raises(Exception): f(-1)"),
    "is missing from its module": ("g = 1", "import pytest, solution\nsolution.g\nwith pytest.raises(Exception): solution.f(-1)"),
    "is never used": ("", "def test_a(): assert 1 + 1 == 2\ndef test_b(): assert f(2) == 4"),
}  # fmt: skip


@pytest.mark.parametrize("cheat", GUARDS)
def test_a_program_cannot_get_round_the_tests(cheat):
    program, code = GUARDS[cheat]
    assert rate(program, programs.Tests(asserts=(code,))) == 0


@pytest.mark.parametrize("isolation", ["landlock", "bubblewrap"])
def test_each_test_is_a_share_and_they_go_on_after_a_crash(isolation):
    program = "import os\ndef f(x): return os._exit(0) if x == 1 else int(open('x').read()) % 3"
    code = "import pytest\n@pytest.mark.parametrize('n', range(4))\ndef test_a(n):\n    print(n, file=open('x', 'w'), flush=True)\n    assert f(n) == n"
    try:
        share = rate(program, programs.Tests(asserts=(code,)), isolation=isolation, packages=())
    except UsageError as error:
        pytest.skip(str(error))
    assert share == 2 / 4


def test_a_body_completes_its_stub():
    assert rate("    return helper(2 * x) - 1", SUITES["check"]) == 1


def test_a_crash_fails_one_test_and_a_timeout_the_rest():
    program = "import os\ndef f(x):\n    while x == 3: pass\n    return x == 1 and os._exit(1) or x"
    tests = programs.Tests(asserts=tuple(f"assert f({n}) == {n}" for n in range(5)))
    assert rate(program, tests, seconds=1) == 2 / 5
