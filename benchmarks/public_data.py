"""Checks the environments against public data that nobody here wrote.

python benchmarks/public_data.py --gsm8k test.jsonl --humaneval HumanEval.jsonl.gz --boxoban 000.txt
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterator

from ragenv.envs.calculator.env import CalculatorEnv
from ragenv.envs.code.env import CodeSandboxEnv
from ragenv.envs.sokoban.env import SokobanEnv
from ragenv.tasks.answers import as_number, same_answer
from ragenv.tools.calls import write_call
from ragenv.tools.fences import fenced

Checks = Iterator[tuple[str, bool]]


def gsm8k(name: str) -> Checks:
    env = CalculatorEnv(dataset=name)
    for index in range(env.task_count or 0):
        env.reset(options={"index": index})
        solution = env.task.solution or ""
        for expression, value in re.findall(r"<<([^<>=]+)=([^<>]*)>>", solution):
            result = env.step(write_call("calculator", {"expression": expression}))[0]
            yield "GSM8K steps reproduced", same_answer(result, value)
        yield "GSM8K reference answers graded right", env.step(solution)[1] == 1
        env.reset(options={"index": index})
        changed = (as_number(env.task.answer or "") or 0) + 1
        wrong = f"{solution.rpartition('####')[0]}#### {changed}"
        yield "GSM8K changed answers graded wrong", env.step(wrong)[1] == 0


def humaneval(name: str) -> Checks:
    env = CodeSandboxEnv(dataset=name)
    for index in range(env.task_count or 0):
        env.reset(options={"index": index})
        yield "HumanEval reference solutions pass", env.step((env.solve() or [""])[0])[1] == 1
        env.reset(options={"index": index})
        yield "HumanEval empty solutions fail", env.step(fenced("    pass"))[1] == 0


def boxoban(name: str) -> Checks:
    env = SokobanEnv(levels=name, max_steps=1000)
    for index in range(env.task_count or 0):
        env.reset(options={"index": index})
        steps = [env.step(move) for move in env.solve() or env.actions]
        yield "Boxoban levels load and play", all(step[4]["valid"] for step in steps)
        yield "Boxoban levels solved within the oracle's budget", steps[-1][4]["success"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    checks = {check.__name__: check for check in (gsm8k, humaneval, boxoban)}
    for name in checks:
        parser.add_argument(f"--{name}", metavar="PATH")
    for name, path in vars(parser.parse_args()).items():
        counts = Counter(checks[name](path) if path else ())
        for label in dict.fromkeys(label for label, _ in counts):
            print(f"{label}: {counts[label, True]} of {counts[label, True] + counts[label, False]}")


if __name__ == "__main__":
    main()
