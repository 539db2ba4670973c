"""Checks the environments against public data that nobody here wrote.

python benchmarks/public_data.py --gsm8k test.jsonl --humaneval HumanEval.jsonl.gz --boxoban 000.txt

--mbpp, --kodcode, --leetcode and --classeval take further programming tasks. docs/results.md says
where the files come from.
"""

import argparse
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

from ragenv.chat.calls import write_call
from ragenv.chat.fences import fenced
from ragenv.envs.calculator import CalculatorEnv
from ragenv.envs.code.env import CodeSandboxEnv
from ragenv.envs.sokoban.env import SokobanEnv
from ragenv.tasks.grader import Grader
from ragenv.tasks.quantities import as_number

Checks = Iterator[tuple[str, bool]]

PROGRAMS: dict[str, dict[str, Any]] = {
    "HumanEval": {},
    "MBPP": {},
    "KodCode": {},
    "LeetCode": {"columns": {"question": "query"}},
    "ClassEval": {},
}


def gsm8k(name: str) -> Checks:
    env = CalculatorEnv(dataset=name)
    for index in range(env.task_count or 0):
        env.reset(options={"index": index})
        solution = env.task.solution or ""
        for expression, value in re.findall(r"<<([^<>=]+)=([^<>]*)>>", solution):
            result = env.step(write_call("calculator", {"expression": expression}))[0]
            yield "GSM8K steps reproduced", Grader().is_right(str(result), value)
        yield "GSM8K reference answers graded right", env.step(solution)[1] == 1
        env.reset(options={"index": index})
        changed = (as_number(env.task.answer or "") or 0) + 1
        wrong = f"{solution.rpartition('####')[0]}#### {changed}"
        yield "GSM8K changed answers graded wrong", env.step(wrong)[1] == 0


def programs(title: str, name: str, **options: Any) -> Checks:
    """Prints why each failing reference fails, and the median time that grading one takes."""
    env = CodeSandboxEnv(dataset=name, **options)
    seconds = []
    for index in range(env.task_count or 0):
        env.reset(options={"index": index})
        start = time.perf_counter()
        passes = env.step((env.solve() or [""])[0])[1] == 1
        seconds.append(time.perf_counter() - start)
        if not passes:
            print(f"  {env.task.place}: {env.test(env.reference_program()).failure}")
        yield f"{title} reference solutions pass", passes
        for empty in ("pass", "    pass"):  # A whole program, and the body of a stub.
            env.reset(options={"index": index})
            if passes := env.step(fenced(empty))[1] > 0:
                break
        yield f"{title} empty solutions fail", not passes
    print(f"{title}: grading a reference solution takes {median(seconds) * 1e3:.1f} ms")


def boxoban(name: str) -> Checks:
    env = SokobanEnv(levels=name, max_steps=1000)
    for index in range(env.task_count or 0):
        env.reset(options={"index": index})
        steps = [env.step(move) for move in env.solve() or env.actions]
        yield "Boxoban levels load and play", all(step[4]["valid"] for step in steps)
        yield "Boxoban levels solved within the oracle's budget", steps[-1][4]["success"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    checks: dict[str, Callable[[str], Checks]] = {
        check.__name__: check for check in (gsm8k, boxoban)
    }
    for title, options in PROGRAMS.items():
        checks[title.lower()] = partial(programs, title, **options)
    for name in checks:
        parser.add_argument(f"--{name}", metavar="PATH")
    for name, path in vars(parser.parse_args()).items():
        counts = Counter(checks[name](path) if path else ())
        for label in dict.fromkeys(label for label, _ in counts):
            print(f"{label}: {counts[label, True]} of {counts[label, True] + counts[label, False]}")


if __name__ == "__main__":
    main()
