"""Generates and scores reasoning-gym's questions, and keeps the library's hazards from the host."""

import ast
import base64
import dataclasses
import functools
import inspect
import json
import math
import pickle
import re
import warnings
from collections.abc import Callable
from typing import Any

from ragenv.envs.own_globals import OwnGlobals
from ragenv.errors import Outage, UsageError, first_line, require, suggest
from ragenv.sandbox import Sandbox, SandboxSettings

Entry = dict[str, Any]
"""A `question`, with its `answer` and `metadata`."""

_LONGEST_ANSWER = 20_000
_SOLUTION_KEYS = ("possible_answer", "example_correct_answer", "example_answer", "solution")
# These go through sets, whose order is fixed only under the sandbox's own hash seed.
_DEPEND_ON_HASHES = (
    "isomorphic_strings",
    "list_functions",
    "polynomial_multiplication",
    "ransom_note",
)
# The library's scorer takes any text for `True`.
_SCORED_BY_TEXT = ("game_of_life_halting",)

_MATH_FUNCTIONS = "sin|cos|tan|sec|csc|cot|asin|acos|atan|sinh|cosh|tanh|exp|log|ln|sqrt|abs|Abs|pi"
_MATHEMATICS = re.compile(rf"(?:[\d\s+\-*/^().]|\b(?:{_MATH_FUNCTIONS}|[A-Za-z])\b)*+")

_LOAD = """
import base64, pickle, random, sys
kind, config, arguments = pickle.loads(base64.b64decode(sys.stdin.read()))
dataset = kind(config=config)
"""
_SCORE = _LOAD + "print(); print(float(dataset.score_answer(*arguments)))"
_GENERATE = (
    _LOAD + "random.seed(config.seed); print(base64.b64encode(pickle.dumps(dataset[0])).decode())"
)


def _is_no_code(answer: str) -> bool:
    """Whether `eval` would find a plain value in it, or no Python at all."""
    try:
        ast.literal_eval(answer)
    except SyntaxError:
        return True
    except (ValueError, TypeError, MemoryError, RecursionError):
        return False
    return True


# Some scorers evaluate the answer as Python. They run in a sandbox, and only on an answer that passes
# the test for their call, since code could print a score of its own.
_IS_HARMLESS: dict[str, Callable[[str], object]] = {
    "parse_expr(": _MATHEMATICS.fullmatch,
    "eval(": _is_no_code,
}


def names() -> list[str]:
    return sorted(_factory().DATASETS.keys() - {"composite"})


class QuestionGenerator:
    """One of the library's generators, at one difficulty. `config` is JSON."""

    def __init__(self, name: str, level: int | None, config: str) -> None:
        if name not in names():
            hint = suggest(name, names(), list_all=False)
            raise UsageError(f"reasoning-gym has no task '{name}'. {hint}")
        self.name = name
        self._kind, config_class = _factory().DATASETS[name]
        self._config = _configured(name, config_class, level, json.loads(config))
        source = inspect.getsource(self._kind.score_answer)
        self._is_harmless = next(
            (rule for call, rule in _IS_HARMLESS.items() if call in source), None
        )

    @property
    def runs_replies(self) -> bool:
        """Whether its scorer executes the answer as Python."""
        return self._is_harmless is not None

    def generate(self, seed: int) -> Entry:
        config = dataclasses.replace(self._config, seed=seed, size=1)
        if self.name in _DEPEND_ON_HASHES:
            if (printed := self._in_sandbox(_GENERATE, config)) is None:
                raise Outage(f"reasoning-gym's {self.name} failed to make a question.")
            # Unpickling is safe, since no reply has been in that interpreter.
            return dict(pickle.loads(base64.b64decode(printed)))
        with OwnGlobals(seed).in_place(), _without_syntax_warnings():
            return dict(self._kind(config=config)[0])

    def score(self, answer: str, entry: Entry) -> float:
        """From 0 to 1. An answer on which the scorer fails is wrong."""
        if entry["answer"] is not None and answer == str(entry["answer"]).strip():
            return 1.0
        if self.name in _SCORED_BY_TEXT:
            return float(answer.lower() == entry["answer"].lower())
        if not answer or len(answer) > _LONGEST_ANSWER:
            return 0.0
        try:
            if self._is_harmless is None:
                with OwnGlobals(0).in_place():
                    score = float(self._scorer.score_answer(answer, entry))
            elif self._is_harmless(answer):
                score = float(self._in_sandbox(_SCORE, self._config, answer, entry) or 0)
            else:
                score = 0.0
        except (Outage, UsageError):
            raise
        except Exception:
            return 0.0
        return min(max(score, 0.0), 1.0) if math.isfinite(score) else 0.0

    def solution(self, entry: Entry) -> str | None:
        """The answer or, where many are right, the library's example of one."""
        if entry["answer"] is not None:
            return str(entry["answer"])
        examples = [entry["metadata"][key] for key in _SOLUTION_KEYS if key in entry["metadata"]]
        texts = [each if isinstance(each, str) else json.dumps(each) for each in examples]
        return next((text for text in texts if self.score(text, entry) >= 1), None)

    @functools.cached_property
    def _scorer(self) -> Any:
        return self._kind(config=dataclasses.replace(self._config, seed=0, size=1))

    def _in_sandbox(self, program: str, config: Any, *arguments: Any) -> str | None:
        """The last line that `program` prints, or None if it fails."""
        data = base64.b64encode(pickle.dumps((self._kind, config, arguments))).decode()
        with _sandbox().open() as interpreter:
            run = interpreter.run(program, data, keep=1 << 20)
        return None if run.failed else run.stdout.split()[-1]


def _configured(name: str, config_class: Any, level: int | None, changes: dict[str, Any]) -> Any:
    known = [field.name for field in dataclasses.fields(config_class)]
    for key in changes:
        if key not in known or key in ("seed", "size"):
            hint = suggest(key, {*known} - {"seed", "size"})
            raise UsageError(f"config.{key} is no setting of {name}. {hint}")
    try:
        config = config_class()
        if level is not None and _factory().has_curriculum(name):
            curriculum = _factory().create_curriculum(name)
            curriculum.set_global_level(level)
            config = curriculum.generate_configuration()
        config = dataclasses.replace(config, **changes)
        getattr(config, "validate", lambda: None)()
    except (AssertionError, TypeError, ValueError) as error:
        raise UsageError(f"{name} refuses this level or config: {first_line(error)}") from None
    return config


def _without_syntax_warnings() -> Any:
    """Hide the warnings that the library causes when it compiles its bundled code."""
    return warnings.catch_warnings(action="ignore", category=SyntaxWarning)


@functools.cache
def _factory() -> Any:
    with OwnGlobals(0).in_place(), _without_syntax_warnings():
        return require("reasoning_gym.factory", "reasoning-gym")


@functools.cache
def _sandbox() -> Sandbox:
    return Sandbox(SandboxSettings(packages=("reasoning_gym",), seconds=5))
