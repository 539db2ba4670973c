"""Reads the rows of a dataset as tasks for a simulated user.

The scenario and the oracle's steps are taken out of a row before its other columns are recognised.
So neither can be mistaken for a question or a passage, and be shown to the model.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ragenv.chat.calls import write_call
from ragenv.errors import UsageError
from ragenv.tasks.columns import SCENARIOS, Columns
from ragenv.tasks.image_marks import id_with_images
from ragenv.tasks.problems import Problem, Problems, problems, say_once, without_nulls
from ragenv.tasks.sheets import folded
from ragenv.tasks.tables import Table, TableRow, as_text, structured

GREETING = "Hello."
"""The user's first message, in a dataset that has only scenarios."""

# Beside a scenario, a column such as `description` is more likely about the task than a part of it.
_OPENINGS = ("question", "prompt", "messages")


@functools.lru_cache(maxsize=8)
def conversations(
    table: Table,
    columns: Columns,
    needs: str | None,
    max_rows: int | None,
    needs_scenario: bool,
    image_folder: str | None = None,
) -> Problems:
    """As `problems`, with each row's `scenario` and `steps`. The scenario counts in a task's id."""
    rows = table.rows[:max_rows]
    scenario = columns.scenario or _first_present(SCENARIOS, rows)
    if needs_scenario and not scenario:
        raise rows[0].missing("scenario", " Name what the user is told with columns.scenario.")
    solution = columns.solution or "solution"
    has_steps = any(isinstance(structured(row.find(solution)), list) for row in rows)
    hidden = {"scenario": scenario, "solution": solution if has_steps else None}
    hidden = {role: name for role, name in hidden.items() if name}

    shown = [_without(row, hidden.values()) for row in rows]
    changes: dict[str, Any] = dict.fromkeys(hidden)
    if scenario and not columns.question:
        changes["question"] = _first_present(_OPENINGS, shown) or "greeting"
        if not _first_present([changes["question"]], shown):
            shown = [replace(row, values={**row.values, "greeting": GREETING}) for row in shown]
    visible = Table(table.name, tuple(shown))
    found = problems(visible, columns.updated(changes), needs, None, image_folder=image_folder)
    if hidden:
        roles = "; ".join(f"{role} = {name}" for role, name in hidden.items())
        say_once(f"Columns of {table.name} that the model never sees: {roles}.")

    tasks = [
        _with_hidden(problem, row, scenario, hidden.get("solution"))
        for problem, row in zip(found.all, rows, strict=True)
    ]
    _check_that_tasks_differ(tasks, rows)
    return found._replace(all=tasks)


def _first_present(names: Iterable[str], rows: Sequence[TableRow]) -> str | None:
    return next((name for name in names if any(row.find(name) is not None for row in rows)), None)


def _without(row: TableRow, columns: Iterable[str | None]) -> TableRow:
    """The row without these columns. For `input.scenario`, all of `input` goes. `extra_info` stays."""
    named = [name if name in row.values else name.partition(".")[0] for name in columns if name]
    gone = {folded(name) for name in named if name != "extra_info"}
    return replace(row, values={k: v for k, v in row.values.items() if folded(k) not in gone})


def _with_hidden(
    problem: Problem, row: TableRow, scenario: str | None, solution: str | None
) -> Problem:
    steps = structured(row.find(solution)) if solution else None
    if not isinstance(steps, list | None):
        raise UsageError(f"{row.place}: {solution} must be a list of replies and tool calls.")
    problem = replace(problem, row=row.values, steps=tuple(_step(s, row) for s in steps or ()))
    if scenario is None:
        return problem
    if (cell := row.find(scenario)) is None:
        raise row.missing(scenario)
    text = as_text(cell).encode(errors="replace").decode()
    id = id_with_images(f"{problem.id}\n{text}", problem.image_files)
    return replace(problem, id=id, scenario=text)


def _step(step: Any, row: TableRow) -> str:
    """One step of a solution as an action: a reply's text, or a tool call in JSON."""
    if isinstance(step, str):
        return step
    call = without_nulls(step) if isinstance(step, dict) else {}
    arguments = structured(call.get("arguments", call.get("kwargs", {})))
    if not (isinstance(call.get("name"), str) and isinstance(arguments, dict)):
        raise UsageError(
            f"{row.place}: a step of the solution must be a reply, or a call with a name and "
            f"arguments, not {step!r:.80}."
        )
    return write_call(call["name"], arguments)


def _check_that_tasks_differ(tasks: Sequence[Problem], rows: Sequence[TableRow]) -> None:
    """Refuse rows that mostly differ only in columns which do not count in a task's id."""
    count = len({task.id for task in tasks})
    if tasks[0].scenario or 2 * count >= len(rows):
        return
    if 2 * count < len({as_text(dict(row.values)) for row in rows}):
        raise UsageError(
            f"{rows[0].place}: the {len(rows)} rows have only {count} different questions, so they "
            "count as that many tasks. Name the column that tells them apart with columns.scenario."
        )
