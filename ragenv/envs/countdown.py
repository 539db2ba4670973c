"""`ragenv/Countdown-v0`."""

import functools
import json
import random
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PositiveInt

from ragenv.config.validation import Needs, Unless
from ragenv.core import StepResult
from ragenv.envs.base import EnvOptions, TaskEnv
from ragenv.errors import UsageError
from ragenv.splits import Split, task_id
from ragenv.tasks.arithmetic import ExpressionError, evaluate
from ragenv.tasks.tables import Table, TableRow, read_table
from ragenv.tasks.task_sets import Files, Generated, from_files

RIGHT_NUMBERS_REWARD = 0.1

_TOLERANCE = Fraction(1, 100_000)
_COLUMNS = ("nums", "numbers", "target", "reward_model")
_MAX_NUMBERS = 12
_GROUP_OF_THOUSANDS = re.compile(r"\d\.\d{3}(?!\d)|\d[, ]0\d\d(?!\d)")
_FOUR_OPERATIONS = re.compile(r"(?!.*(?:\*\s*\*|/\s*/))[\d\s()+\-*/\u00d7\u00f7\u2212]+", re.DOTALL)


class CountdownOptions(EnvOptions):
    count: Annotated[int, Unless("dataset")] = Field(default=4, ge=2, le=_MAX_NUMBERS)
    """A generated task has this many numbers."""
    largest: Annotated[int, Unless("dataset")] = Field(default=100, ge=5)
    """The numbers of a generated task are drawn from 1 up to this one."""
    dataset: Files | None = None
    """Tasks are read from this dataset, which has the columns `nums` and `target`. Rows that
    addition and subtraction alone cannot solve are left out."""
    max_rows: Annotated[PositiveInt | None, Needs("dataset")] = None
    """Only this many rows are used, from the top of each dataset."""


class Puzzle(NamedTuple):
    id: str
    numbers: tuple[int, ...]
    target: int


class CountdownEnv(TaskEnv[Puzzle]):
    """Reach a target with given numbers. `options` are the fields of `CountdownOptions`."""

    instructions = (
        "Write an expression that equals the target. Use each number exactly once, with + - * / "
        "and parentheses."
    )

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        settings = CountdownOptions.parse(options)
        if settings.dataset:
            self.tasks = from_files(
                settings.dataset,
                split,
                lambda name: _puzzles(read_table(name, _COLUMNS), settings.max_rows),
            )
        else:
            draw = functools.partial(_draw, settings.count, settings.largest)
            self.tasks = Generated(draw, split, "with so few numbers. Raise count or largest.")

    def begin(self, task: Puzzle) -> str:
        return f"Numbers: {', '.join(map(str, task.numbers))}\nTarget: {task.target}"

    def play(self, action: str) -> StepResult:
        task = self.task
        expression = action.partition("=")[0]
        reward = 0.0
        try:
            value = evaluate(expression)
            valid = bool(_FOUR_OPERATIONS.fullmatch(expression))
        except ExpressionError:
            valid = False
        if valid and sorted(map(int, re.findall(r"\d+", expression))) == sorted(task.numbers):
            reward = 1.0 if abs(value - task.target) < _TOLERANCE else RIGHT_NUMBERS_REWARD
        info = {"success": reward == 1, "valid": valid, "effective": valid}
        return "Right." if reward == 1 else "Wrong.", reward, True, False, info

    def solve(self) -> list[str] | None:
        expression = _signed_sum(self.task.numbers, self.task.target)
        return [expression] if expression and not self.is_over else None


def _puzzle(numbers: Sequence[int], target: int) -> Puzzle:
    return Puzzle(task_id(f"{sorted(numbers)} {target}"), tuple(numbers), target)


def _draw(count: int, largest: int, rng: random.Random) -> Iterator[Puzzle]:
    while True:
        numbers = [rng.randint(1, largest) for _ in range(count)]
        target = sum(number * rng.choice((1, -1)) for number in numbers)
        if target > 0:
            yield _puzzle(numbers, target)


def _signed_sum(numbers: Sequence[int], target: int) -> str | None:
    """An expression that only adds and subtracts, if there is one: `[2, 5], 3` -> `"5 - 2"`."""
    sums: dict[int, list[str]] = {0: []}
    for number in numbers:
        sums = {
            total + value: [*terms, f"{sign} {number}"]
            for total, terms in sums.items()
            for sign, value in (("+", number), ("-", -number))
        }
    if target not in sums:
        return None
    additions_first = sorted(sums[target], key=lambda term: term[0])
    return " ".join(additions_first).removeprefix("+ ")


@functools.lru_cache(maxsize=8)
def _puzzles(table: Table, max_rows: int | None) -> list[Puzzle]:
    puzzles = (_from_row(row) for row in table.rows[:max_rows])
    solvable = [puzzle for puzzle in puzzles if _signed_sum(puzzle.numbers, puzzle.target)]
    if not solvable:
        raise UsageError(f"No row of {table.name} can be solved with + and - alone.")
    return solvable


def _from_row(row: TableRow) -> Puzzle:
    numbers = row.find("nums", "numbers", "reward_model.ground_truth.numbers")
    target = row.find("target", "reward_model.ground_truth.target")
    if numbers is None or target is None:
        raise row.missing("nums" if numbers is None else "target")
    for cell in (numbers, target):
        if isinstance(cell, str) and _may_have_thousands(cell):
            raise UsageError(
                f"{row.place}: {cell!r:.80} could have a mark between thousands. Write each number "
                "in digits alone, and part the numbers in one way."
            )
    try:
        parts = numbers if isinstance(numbers, list) else re.findall(r"[^\s,;\[\]]+", str(numbers))
        *values, goal = (Fraction(str(part)) for part in (*parts, target))
        whole = all(value.denominator == 1 for value in (*values, goal))
        if whole and 0 < len(values) <= _MAX_NUMBERS and min(values) >= 0:
            return _puzzle([int(value) for value in values], int(goal))
    except (ValueError, ZeroDivisionError):
        pass
    raise UsageError(
        f"{row.place}: nums must be up to {_MAX_NUMBERS} whole numbers, none negative, and target "
        f"a whole number, not {json.dumps([numbers, target], default=str)[1:-1]}."
    )


def _may_have_thousands(cell: str) -> bool:
    """As `2.000`, `2 000` and `1,500 3` may. The commas of `1,500,3` part three numbers."""
    separators = set(re.findall(r"(?<=\d)[\s,;]+(?=\d)", cell))
    has_odd_comma = len(separators) > 1 and re.search(r"\d,\d{3}(?!\d)", cell)
    return bool(has_odd_comma or _GROUP_OF_THOUSANDS.search(cell))
