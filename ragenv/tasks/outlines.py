"""What can be told of a piece of test code without running it.

pytest finds and runs the tests. An outline only says what it must find, and whether anything in the
code can fail.
"""

import ast
import functools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_CHECKING_CALLS = ("assert", "raises", "warns", "fail", "deprecated_call")
_SWITCHES = ("skip", "xfail", "expectedFailure")
_CATCHES_ASSERTS = ("AssertionError", "Exception", "BaseException")


@dataclass(frozen=True)
class Outline:
    tests: tuple[str, ...]
    """The functions and classes that pytest must collect."""
    helpers: tuple[str, ...]
    """Functions that are named like tests, but that the code calls by itself."""
    skipped: tuple[str, ...]
    """Tests that the author skips or expects to fail, as `test_a` or `Class.test_a`."""
    is_script: bool
    """It has no tests for pytest to collect, and its top level checks something."""
    as_main: bool
    """Whether to run what stands under `if __name__ == "__main__"`, which may check something too."""
    can_fail: bool


@functools.lru_cache(maxsize=8)
def statements(code: str) -> list[ast.stmt]:
    """The top-level statements, or none if it is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Of escapes such as "\d".
            return ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError):
        return []


@functools.lru_cache(maxsize=4096)
def outline(code: str, setup: str = "") -> Outline:
    body = statements(code)
    definitions = [node for node in body if isinstance(node, _Definition)]
    top_level = [node for node in body if not isinstance(node, _Definition)]
    helpers = _helpers(definitions, top_level)
    skipped = [name for node in definitions for name in _switched_off(node)]
    tests = [
        node
        for node in definitions
        if _is_test(node, definitions) and node.name not in (*helpers, *skipped)
    ]
    known = [node for node in (*statements(setup), *body) if isinstance(node, _Definition)]
    for_scripts = list(filter(_is_for_scripts, top_level))
    others = [node for node in known if node not in tests]
    fixtures = [node for node in definitions if "fixture" in _decorators(node)] if tests else []
    can_fail = _reaches_check([*top_level, *tests, *fixtures], known)
    return Outline(
        tests=tuple(node.name for node in tests),
        helpers=tuple(helpers),
        skipped=tuple(skipped),
        is_script=can_fail and not tests,
        as_main=_reaches_check(for_scripts, others) or not tests,
        can_fail=can_fail,
    )


def unchecked_comparison(code: str) -> ast.Compare | None:
    """A comparison that stands alone, or that a test returns, so that its `assert` is missing."""
    body = statements(code)
    called = {_last_name(call) for call in _calls(body)} if "return" in code else set()
    tests = set(outline(code).tests) - called
    waiting = [node for node in body if not isinstance(node, _Definition) or node.name in tests]
    # `with` and `try` are not entered, since a comparison there may be meant to raise.
    for node in waiting:  # The list grows.
        if isinstance(node, ast.Expr | ast.Return) and isinstance(node.value, ast.Compare):
            return node.value
        if isinstance(node, _Definition | ast.For | ast.While | ast.If):
            waiting += [
                each
                for each in node.body
                if not isinstance(each, _Definition)
                or (isinstance(node, ast.ClassDef) and _is_test(each, []))
            ]
    return None


def _is_test(node: _Definition, definitions: list[_Definition]) -> bool:
    if not isinstance(node, ast.ClassDef):
        return node.name.startswith("test") and "fixture" not in _decorators(node)
    family = [node]
    for child in family:  # The list grows by the bases that the code defines.
        names = list(map(_last_name, child.bases))
        classes = [each for each in definitions if isinstance(each, ast.ClassDef)]
        family += [each for each in classes if each.name in names and each not in family]
    is_case = any(_last_name(base).endswith("TestCase") for each in family for base in each.bases)
    settings = [ast.unparse(each) for each in node.body if isinstance(each, ast.Assign)]
    if not (is_case or node.name.startswith("Test")) or "__test__ = False" in settings:
        return False
    members = [member for each in family for member in each.body if isinstance(member, _Definition)]
    return any(member.name == "runTest" or _is_test(member, []) for member in members)


def _helpers(definitions: list[_Definition], top_level: list[ast.stmt]) -> list[str]:
    """The `test...` functions that the code calls by itself. pytest must not collect them."""
    names = [node.name for node in definitions if node.name.startswith("test")]
    if not names:
        return []
    always_run = [node for node in top_level if not _is_for_scripts(node)]
    calls = _calls(always_run)
    calls += [call for call in _calls([*definitions, *top_level]) if call.args or call.keywords]
    called = {call.func.id for call in calls if isinstance(call.func, ast.Name)}
    return [name for name in names if name in called]


def _calls(nodes: Iterable[ast.AST]) -> list[ast.Call]:
    return [node for top in nodes for node in ast.walk(top) if isinstance(node, ast.Call)]


def _is_for_scripts(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def _last_name(node: ast.AST) -> str:
    """`pytest.mark.skip(reason="")` -> `"skip"`."""
    if isinstance(node, ast.Call):
        return _last_name(node.func)
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _decorators(node: _Definition) -> list[str]:
    return list(map(_last_name, node.decorator_list))


def _is_switched_off(node: _Definition) -> bool:
    def has_condition(decorator: ast.expr) -> bool:
        if _last_name(decorator) != "xfail" or not isinstance(decorator, ast.Call):
            return False
        return bool(decorator.args) or any(each.arg == "condition" for each in decorator.keywords)

    return any(
        _last_name(decorator) in _SWITCHES and not has_condition(decorator)
        for decorator in node.decorator_list
    )


def _switched_off(node: _Definition) -> Iterator[str]:
    if _is_switched_off(node):
        yield node.name
    elif isinstance(node, ast.ClassDef):
        for member in node.body:
            if isinstance(member, _Definition):
                yield from (f"{node.name}.{name}" for name in _switched_off(member))


def _reaches_check(roots: list[ast.stmt], definitions: list[_Definition]) -> bool:
    """Whether the statements, or the definitions that they use, hold a check that can fail."""
    unvisited = {node.name: node for node in definitions}
    waiting: list[ast.AST] = list(roots)
    while waiting:
        node = waiting.pop()
        if _is_check(node):
            return True
        if isinstance(node, ast.Name) and node.id in unvisited:
            waiting.append(unvisited.pop(node.id))
        elif isinstance(node, ast.Try) and any(map(_swallows_asserts, node.handlers)):
            waiting += [*node.handlers, *node.orelse, *node.finalbody]
        elif not (isinstance(node, _Definition) and _is_switched_off(node)):
            waiting += ast.iter_child_nodes(node)
    return False


def _swallows_asserts(handler: ast.ExceptHandler) -> bool:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return any(kind is None or _last_name(kind) in _CATCHES_ASSERTS for kind in kinds)


def _is_check(node: ast.AST) -> bool:
    if isinstance(node, ast.Assert):
        return not _is_always_true(node.test)
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.Raise)
    name = _last_name(node)
    if name in ("exit", "quit"):  # A script may report by its status.
        return any(_is_failing_status(argument) for argument in node.args)
    is_empty = name == "assertTrue" and any(map(_is_always_true, node.args[:1]))
    return name.lstrip("_").startswith(_CHECKING_CALLS) and not is_empty


def _is_failing_status(status: ast.expr) -> bool:
    if isinstance(status, ast.Constant):
        return bool(status.value)
    return _last_name(status) != "main"  # The runners' own `main` does nothing here.


def _is_always_true(condition: ast.expr) -> bool:
    """As are `True`, `x or True`, and `(x == 1, "message")`, which is a tuple."""
    if isinstance(condition, ast.Constant):
        return bool(condition.value)
    if isinstance(condition, ast.BoolOp):
        combine = any if isinstance(condition.op, ast.Or) else all
        return combine(map(_is_always_true, condition.values))
    if isinstance(condition, ast.Tuple | ast.List):
        return bool(condition.elts)
    return isinstance(condition, ast.GeneratorExp | ast.Lambda)
