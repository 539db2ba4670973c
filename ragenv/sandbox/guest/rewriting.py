"""Two small changes to the code of tests, made just before it runs."""

import ast
import re
from collections.abc import Callable
from typing import Any

from .proxies import Proxy, ProxyClass
from .tests_side import TestsSide

_MAY_COMPUTE_EXPECTED = re.compile(r"==\s*[\w.]+\(\s*[A-Za-z_]|assertEqual")


def rewritten(code: str) -> ast.Module | str:
    if "super(" not in code and not _MAY_COMPUTE_EXPECTED.search(code):
        return code
    tree = _ExpectedFromOriginals().visit(_ExplicitSuper().visit(ast.parse(code)))
    module: ast.Module = ast.fix_missing_locations(tree)
    return module


def helpers(side: TestsSide) -> dict[str, Any]:
    """The names that rewritten code uses."""
    originals: dict[int, Any] = {}

    def keep(place: int, function: Any, argument: Any) -> Callable[[Any], Any]:
        # The length after the call is the usual way to check a function that adds or removes.
        is_reference = function is not len and not isinstance(function, Proxy | ProxyClass)
        originals[place] = _copy_of_data(argument) if is_reference else argument
        return lambda result: result

    def super_of(kind: Any, instance: Any) -> Any:
        if isinstance(kind, ProxyClass):
            return _Super(lambda name: side.ask("inherited", kind, instance, name))
        return super(kind, instance)

    return {"_ragenv_keep": keep, "_ragenv_originals": originals, "_ragenv_super": super_of}


class _ExpectedFromOriginals(ast.NodeTransformer):
    """In `f(x) == sorted(x)`, gives `sorted` the list as it was before `f` had it.

    Otherwise a program could pass by emptying the list.
    """

    def __init__(self) -> None:
        self._places = 0

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Eq):
            node.left = self._keeping(node.left, node.comparators[0])
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if getattr(node.func, "attr", "") == "assertEqual" and len(node.args) > 1:
            node.args[0] = self._keeping(node.args[0], node.args[1])
        return node

    def _keeping(self, actual: ast.expr, expected: ast.expr) -> ast.expr:
        if not (isinstance(actual, ast.Call) and isinstance(expected, ast.Call)):
            return actual
        if not re.fullmatch(r"[\w.]+", function := ast.unparse(expected.func)):
            return actual
        passed = {node.id for node in actual.args if isinstance(node, ast.Name)}
        for index, argument in enumerate(expected.args):
            if isinstance(argument, ast.Name) and argument.id in passed:
                self._places += 1
                keep = _expression(f"_ragenv_keep({self._places}, {function}, {argument.id})")
                actual = ast.Call(keep, [actual], [])
                expected.args[index] = _expression(f"_ragenv_originals[{self._places}]")
        return actual


class _ExplicitSuper(ast.NodeTransformer):
    """Makes `super()` work in a subclass of the program's class, which lives on the program's side."""

    def __init__(self) -> None:
        self._instance = ""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer = self._instance
        self._instance = node.args.args[0].arg if node.args.args else ""
        self.generic_visit(node)
        self._instance = outer
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self._instance and getattr(node.func, "id", "") == "super" and not node.args:
            return _expression(f"_ragenv_super(__class__, {self._instance})")
        return self.generic_visit(node)


class _Super:
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self.look_up = look_up

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "look_up")(name)


def _expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def _copy_of_data(value: Any) -> Any:
    """A copy of nested lists, dicts and sets, which holds the same other objects."""
    if type(value) is list:
        return list(map(_copy_of_data, value))
    if type(value) is dict:
        return {key: _copy_of_data(item) for key, item in value.items()}
    return set(value) if type(value) is set else value
