"""Reads a programming task's tests from the forms that datasets give them in."""

import ast
import builtins
import doctest
import functools
import re
from typing import Any

from ragenv.errors import UsageError
from ragenv.tasks.outlines import outline, statements, unchecked_comparison
from ragenv.tasks.programs import Tests
from ragenv.tasks.tables import TableRow, structured

# The sandbox gives the tests these.
_SUPPLIED = ("isclose", "Counter", "OrderedDict", "defaultdict", "deque")
_DEFINED_IN_TEXT = re.compile(r"(?<![ \t]{2})\b(?:def (?=\w+\()|class (?=[A-Z]))([^\W_]\w*)")
# `fn_name` names a function or a method of `Solution`. The expected result may be in a list of one.
_CALL_BY_NAME = """
import solution
function = getattr(solution, {name!r}, None) or getattr(Solution(), {name!r})
def listed(x): return list(map(listed, x)) if isinstance(x, (list, tuple)) else x
result = listed(function(*{given!r}))
assert {wanted!r} in (result, [result])"""
_RUN_EXAMPLES = """
import doctest
examples = doctest.DocTestParser().get_doctest({text!r}, globals(), "examples", None, 0)
assert not doctest.DocTestRunner(verbose=False).run(examples).failed"""


def read_tests(value: Any, solution: str, question: str, row: TableRow) -> Tests:
    """The row's tests. Those that no program could fail are refused."""
    given = structured(value)
    if isinstance(given, list) and given and all(isinstance(case, dict) for case in given):
        given = {f"{key}s": [case.get(key) for case in given] for key in ("input", "output")}
    if isinstance(given, dict):
        return _from_pairs(given, row)
    pieces = [given] if isinstance(given, str) else given
    if not (isinstance(pieces, list) and pieces and all(map(_is_test_code, pieces))):
        raise UsageError(f"{row.place}: the tests must be Python, or inputs and outputs.")
    entry_point = str(row.find("entry_point", "extra_info.entry_point") or "").strip()
    setup = _setup(pieces, question, row)
    # A built-in's name is taken from the program only if the task defines it.
    defined = dict.fromkeys([*_definitions(solution), *_DEFINED_IN_TEXT.findall(question)])
    redefined = [name for name in defined if _is_given(name) and f"{name}(" in str(pieces)]
    pieces = _without_copies(pieces, setup, solution, entry_point)
    asserts = _runnable(pieces, setup, entry_point, row)
    if not (entry_point or redefined or _may_use_program(_nodes(setup, *asserts))):
        raise UsageError(
            f"{row.place}: the tests never use the program, so every program would pass them. If "
            "they hold a copy of its function, name that function in an entry_point column."
        )
    return Tests(asserts, setup=setup, entry_point=entry_point, redefined=tuple(redefined))


def unnamed_definitions(tests: Tests, solution: str, prompt: str) -> list[str]:
    """The signature of each function or class that the tests take from the program, unless the
    prompt has it. No program could pass without them."""
    nodes = _nodes(tests.setup, *tests.asserts)
    signatures = _as_called(nodes) | _imports(solution) | _definitions(solution)
    own = {name for node in nodes for name in _bound_names(node)}
    if not statements(tests.setup):  # A stub with no body does not parse.
        own.update(re.findall(r"\w+", tests.setup))
    used = [node.id for node in nodes if isinstance(node, ast.Name) and node.id in signatures]
    wanted = [*tests.to_define, *_taken_from_solution(nodes)]
    wanted += [name for name in used if name not in own and not _is_given(name)]
    if tests.called:
        wanted = [tests.called]
    unnamed = [name for name in wanted if not _is_named(name, prompt)]
    if method := re.fullmatch(r"(\w+)\(.*\)\.(\w+)", tests.entry_point):
        owner, name = method.groups()
        signatures[owner] = _definitions(solution).get(owner, f"class {owner}\n    def {name}(...)")
        unnamed = [each for each in unnamed if each != owner]
        if owner not in prompt or not _is_named(name, prompt):
            unnamed.insert(0, owner)
    signatures |= {name: name for name in _variables(solution) if name not in signatures}
    return [signatures.get(name, f"def {name}(...)") for name in dict.fromkeys(unnamed)]


def _is_named(name: str, prompt: str) -> bool:
    """Whether the prompt shows a call or a definition of `name`. A mere mention does not count."""
    name = re.escape(name)
    return bool(re.search(rf"\b{name}\(|\bclass {name}:", prompt))


def _is_test_code(piece: object) -> bool:
    return isinstance(piece, str) and bool(statements(piece) or _has_examples(piece))


def _has_examples(text: str) -> bool:
    """Whether the text holds a doctest that expects something."""
    try:
        return any(example.want for example in doctest.DocTestParser().get_examples(text))
    except ValueError:
        return False


def _setup(pieces: list[str], question: str, row: TableRow) -> str:
    setup = row.find("test_setup_code", "test_imports", "extra_info.setup")
    if setup or not any("def check(" in piece for piece in pieces):
        return "\n".join(setup) if isinstance(setup, list) else str(setup or "")
    # In HumanEval's layout, `prompt` holds the code that comes before the program.
    starts = [code for code in (question, row.find("prompt")) if isinstance(code, str)]
    return next((code for code in starts if _defines_something(code)), "")


def _defines_something(code: str) -> bool:
    """Whether the text is Python that defines or imports something. A single word also parses."""
    return any(not isinstance(node, ast.Expr | ast.AnnAssign) for node in statements(code))


def _runnable(pieces: list[str], setup: str, entry_point: str, row: TableRow) -> tuple[str, ...]:
    """The pieces, each of which can fail. One that only prepares something joins the next."""
    runnable, waiting = [], ""
    for piece in pieces:
        if comparison := unchecked_comparison(piece):
            raise UsageError(
                f"{row.place}: nothing checks {ast.unparse(comparison)!r:.80}, so a wrong program "
                "would pass it. Put an assert before it."
            )
        code = waiting + _with_call(piece, setup, entry_point)
        if outline(code, setup).can_fail:
            runnable.append(code)
            waiting = ""
        else:
            waiting = f"{code}\n"
    if waiting:
        raise UsageError(
            f"{row.place}: a test checks nothing, so a wrong program would pass it. It needs an "
            "assert that is run: at the top level, in a test that pytest finds, or in a check "
            "function beside an entry_point column."
        )
    return tuple(runnable)


def _with_call(piece: str, setup: str, entry_point: str) -> str:
    """The piece, with a call that runs HumanEval's `check` or a doctest. pytest would run neither."""
    body = statements(piece)
    if not body:
        return _RUN_EXAMPLES.format(text=piece)
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    if entry_point and "check" in functions and not outline(piece, setup).tests:
        others = [node for top in body if top is not functions["check"] for node in ast.walk(top)]
        if not any(isinstance(node, ast.Name) and node.id == "check" for node in others):
            return f"{piece}\ncheck({entry_point})"
    if ">>>" in piece and not outline(piece, setup).can_fail:
        documented: list[ast.Module | ast.FunctionDef] = [ast.Module(body, []), *functions.values()]
        text = "\n\n".join(ast.get_docstring(node) or "" for node in documented)
        return piece + _RUN_EXAMPLES.format(text=text) if _has_examples(text) else piece
    return piece


def _without_copies(pieces: list[str], setup: str, solution: str, entry_point: str) -> list[str]:
    """The pieces without any copy of the solution, which they would test in place of the program."""
    nodes = _nodes(setup, *pieces)
    copies = {entry_point, *_taken_from_solution(nodes)}
    if not (entry_point or _may_use_program(nodes)):
        copies.update(_definitions(solution))

    def without_copies(piece: str) -> str:
        body = statements(piece)
        kept = [node for node in body if getattr(node, "name", None) not in copies]
        return piece if len(kept) == len(body) else "\n".join(map(ast.unparse, kept))

    return list(map(without_copies, pieces))


def _nodes(*codes: str) -> list[ast.AST]:
    return [node for code in codes for node in _nodes_of(code)]


@functools.lru_cache(maxsize=8)
def _nodes_of(code: str) -> list[ast.AST]:
    """Every node but the constants, of which tests can hold very many."""
    nodes: list[ast.AST] = list(statements(code))
    for node in nodes:  # The list grows.
        children = node.elts if isinstance(node, ast.List) else ast.iter_child_nodes(node)
        nodes += [child for child in children if not isinstance(child, ast.Constant)]
    return nodes


def _may_use_program(nodes: list[ast.AST]) -> bool:
    """Whether a name is used that must be the program's, or code that cannot be read here."""
    own = {name for node in nodes for name in _bound_names(node)}
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules.update(
        each.name for node in nodes if isinstance(node, ast.Import) for each in node.names
    )
    if modules & {"solution", "doctest", "importlib"} or used & {"eval", "exec"}:
        return True
    return not all(map(_is_given, used - own))


def _taken_from_solution(nodes: list[ast.AST]) -> list[str]:
    names = []
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            names += [each.name for each in node.names if each.name != "*"]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            is_module = getattr(node.func.value, "id", "") == "solution"
            names += [node.func.attr] if is_module and _imports_solution(nodes) else []
    return names


def _imports_solution(nodes: list[ast.AST]) -> bool:
    """Whether `solution` is an imported module here. It often names an instance of `Solution`."""
    return any(isinstance(node, ast.Import) and "solution" in _bound_names(node) for node in nodes)


def _variables(program: str) -> list[str]:
    assignments = [node for node in statements(program) if isinstance(node, ast.Assign)]
    return [each.id for node in assignments for each in node.targets if isinstance(each, ast.Name)]


def _is_given(name: str) -> bool:
    return hasattr(builtins, name) or name in _SUPPLIED


def _as_called(nodes: list[ast.AST]) -> dict[str, str]:
    """Signatures such as `def f(arg1, arg2)`, guessed from the calls in the tests."""
    signatures = {}
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            arguments = [f"arg{number + 1}" for number in range(len(node.args))]
            arguments += [keyword.arg for keyword in node.keywords if keyword.arg]
            signatures[node.func.id] = f"def {node.func.id}({', '.join(arguments)})"
    return signatures


def _imports(program: str) -> dict[str, str]:
    imports = [node for node in statements(program) if isinstance(node, ast.ImportFrom)]
    return {each.asname or each.name: ast.unparse(node) for node in imports for each in node.names}


def _bound_names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler):
        return [node.name or ""]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [each.asname or each.name.partition(".")[0] for each in node.names]
    return [node.arg] if isinstance(node, ast.arg) else []


def _definitions(program: str) -> dict[str, str]:
    """The signatures of a program's top-level functions and classes, by name."""
    signatures = {}
    for node in statements(program):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            keyword = "def" if isinstance(node, ast.FunctionDef) else "async def"
            signatures[node.name] = f"{keyword} {node.name}({ast.unparse(node.args)})"
        elif isinstance(node, ast.ClassDef):
            methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
            lines = [f"    def {each.name}({ast.unparse(each.args)})" for each in methods]
            signatures[node.name] = "\n".join([f"class {node.name}", *lines])
    return signatures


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
    cases = tuple((_stream(stdin), _stream(stdout)) for stdin, stdout in pairs)
    if not any(stdout.strip() for _, stdout in cases):
        raise UsageError(f"{row.place}: every output is blank, so an empty program would pass.")
    return Tests(cases=cases)


def _stream(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    return "\n".join(str(line) for line in lines if line is not None)
