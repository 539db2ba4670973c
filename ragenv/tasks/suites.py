"""Reads a programming task's tests from the forms that datasets give them in."""

import ast
import builtins
import re
import warnings
from typing import Any

from ragenv.errors import UsageError
from ragenv.tasks.programs import Tests
from ragenv.tasks.tables import TableRow, structured

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign)
# The sandbox gives the tests these.
_SUPPLIED = ("isclose", "Counter", "OrderedDict", "defaultdict", "deque")
_RUN_CASE = """
import unittest
result = unittest.defaultTestLoader.loadTestsFromTestCase({}).run(unittest.TestResult())
assert result.testsRun and result.wasSuccessful()"""
# `fn_name` names a function or a method of `Solution`. The expected result may be in a list of one.
_CALL_BY_NAME = """
try: function = {name}
except KeyError: function = Solution().{name}
def listed(x): return list(map(listed, x)) if isinstance(x, (list, tuple)) else x
result = listed(function(*{given!r}))
assert {wanted!r} in (result, [result])"""


def read_tests(value: Any, solution: str, question: str, row: TableRow) -> Tests:
    tests = structured(value)
    if isinstance(tests, list) and tests and all(isinstance(case, dict) for case in tests):
        tests = {f"{key}s": [case.get(key) for case in tests] for key in ("input", "output")}
    if isinstance(tests, dict):
        return _from_pairs(tests, row)
    # A function with a built-in's name is taken from the program only if the task defines it.
    defined = [*_definitions(solution), *re.findall(r"(?<![ \t]{2})\bdef ([^\W_]\w*)\(", question)]
    shadowed = next((n for n in defined if hasattr(builtins, n) and f"{n}(" in str(tests)), "")
    entry_point = str(row.find("entry_point", "extra_info.entry_point") or shadowed)
    setup = row.find("test_setup_code", "test_imports", "extra_info.setup") or ""
    setup = "\n".join(setup) if isinstance(setup, list) else str(setup)
    if isinstance(tests, str) and "def check(" in tests and _statements(question):
        setup = setup or question  # As in HumanEval, the question is the function's stub.
    asserts = [tests] if isinstance(tests, str) else tests
    if not (isinstance(asserts, list) and asserts and all(map(_statements, asserts))):
        raise UsageError(f"{row.place}: the tests must be Python, or inputs and outputs.")
    runnable = tuple(_with_calls(test, entry_point, row) for test in asserts)
    return Tests(asserts=runnable, setup=setup, entry_point=entry_point)


def unnamed_definitions(tests: Tests, solution: str, prompt: str) -> list[str]:
    """The signature of each function or class that the tests take from the program, unless the
    prompt has it. No program could pass without them."""
    statements = [top for test in (tests.setup, *tests.asserts) for top in _statements(test)]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    own = {name for node in nodes for name in _bound_names(node)}
    if not _statements(tests.setup):  # A stub with no body does not parse.
        own.update(re.findall(r"\w+", tests.setup))
    signatures = _as_called(nodes) | _imports(solution) | _definitions(solution)
    used = [node.id for node in nodes if isinstance(node, ast.Name) and node.id in signatures]
    wanted = [name for name in used if name not in own and not _is_given(name)]
    if tests.called:
        wanted = [tests.called]
    elif tests.entry_point:
        wanted = [tests.entry_point, *wanted]
    unnamed = [name for name in wanted if not re.search(rf"\b{re.escape(name)}\(", prompt)]
    return [signatures.get(name, f"def {name}(...)") for name in dict.fromkeys(unnamed)]


def _is_given(name: str) -> bool:
    return hasattr(builtins, name) or name in _SUPPLIED


def _as_called(nodes: list[ast.AST]) -> dict[str, str]:
    """With no reference program, a call shows only how many arguments there are."""
    signatures = {}
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            arguments = [f"arg{number + 1}" for number in range(len(node.args))]
            arguments += [keyword.arg for keyword in node.keywords if keyword.arg]
            signatures[node.func.id] = f"def {node.func.id}({', '.join(arguments)})"
    return signatures


def _imports(program: str) -> dict[str, str]:
    imports = [node for node in _statements(program) if isinstance(node, ast.ImportFrom)]
    return {each.asname or each.name: ast.unparse(node) for node in imports for each in node.names}


def _bound_names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name]
    return [node.arg] if isinstance(node, ast.arg) else []


def _definitions(program: str) -> dict[str, str]:
    """The signatures of a program's top-level functions and classes, by name."""
    signatures = {}
    for node in _statements(program):
        if isinstance(node, ast.FunctionDef):
            signatures[node.name] = f"def {node.name}({ast.unparse(node.args)})"
        elif isinstance(node, ast.ClassDef):
            methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
            lines = [f"    def {each.name}({ast.unparse(each.args)})" for each in methods]
            signatures[node.name] = "\n".join([f"class {node.name}", *lines])
    return signatures


def _with_calls(test: str, entry_point: str, row: TableRow) -> str:
    """A test that only defines things would pass any program, so what it defines is called."""
    statements = _statements(test)
    if not all(isinstance(node, _DEFINITIONS) or _is_inert(node) for node in statements):
        return test
    calls = []
    for node in statements:
        if isinstance(node, ast.FunctionDef) and node.name == "check" and entry_point:
            calls.append(f"check({entry_point})")
        elif isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
            calls.append(f"{node.name}()")
        elif isinstance(node, ast.ClassDef) and "TestCase" in ast.dump(node):
            calls.append(_RUN_CASE.format(node.name))
    if not calls:
        raise UsageError(
            f"{row.place}: a test checks nothing. It needs an assert, a test_ function, a "
            "TestCase, or a check function and an entry_point column."
        )
    return "\n".join([test, *calls])


def _is_inert(statement: ast.stmt) -> bool:
    """A docstring, or what only a script would run."""
    if isinstance(statement, ast.If):
        return "__name__" in ast.unparse(statement.test)
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _from_pairs(tests: dict[str, Any], row: TableRow) -> Tests:
    inputs, outputs = tests.get("inputs"), tests.get("outputs")
    lists = isinstance(inputs, list) and isinstance(outputs, list)
    if not (inputs and outputs and lists) or len(inputs) != len(outputs) or None in outputs:
        raise UsageError(
            f"{row.place}: the tests need as many outputs as inputs, and at least one."
        )
    pairs = list(zip(inputs, outputs, strict=True))
    if name := tests.get("fn_name"):
        calls = (_CALL_BY_NAME.format(name=name, given=args, wanted=want) for args, want in pairs)
        return Tests(asserts=tuple(calls), called=name)
    return Tests(cases=tuple((_stream(stdin), _stream(stdout)) for stdin, stdout in pairs))


def _stream(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    return "\n".join(str(line) for line in lines if line is not None)


def _statements(code: object) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of escapes such as "\d".
            return ast.parse(code).body if isinstance(code, str) else []
    except (SyntaxError, ValueError, RecursionError):
        return []
