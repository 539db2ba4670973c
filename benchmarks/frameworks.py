"""Trains the agents in examples/frameworks, which each call a tool through another library.

    python -m benchmarks.frameworks [NAME ...]

It needs the packages anthropic, openai-agents, langgraph and langchain-openai. A warm start first
teaches the micro model to call the tool, so that the RL steps hold real calls and their results.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from statistics import fmean

import ragenv_train
from ragenv.chat.calls import write_call

EXAMPLES = Path(__file__).parent.parent / "examples" / "frameworks"
NAMES = ("openai", "anthropic", "agents_sdk", "langgraph")
SETTINGS = {
    "options.columns.solution": "replies",
    "warm_start": {"source": "oracle", "episodes": 256, "epochs": 3, "lr": 4e-3},
    "train": {"groups": 8, "group_size": 4},
    "val": {"groups": 8, "before_training": False},
    "turn.max_turns": 4,
    "actor.lr": 1e-4,
}


def write_tasks(path: Path) -> None:
    rows = [
        {
            "question": f"{a} and {b}?",
            "answer": str(a + b),
            "replies": [write_call("add", {"a": a, "b": b}), str(a + b)],
        }
        for a in range(10)
        for b in range(10)
    ]
    path.write_text(json.dumps(rows), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    os.environ["LANGSMITH_TRACING"] = "false"
    with tempfile.TemporaryDirectory() as scratch:
        write_tasks(tasks := Path(scratch, "tasks.json"))
        for name in parser.parse_args().names or NAMES:
            result = ragenv_train.train(
                agent=f"{EXAMPLES}/with_{name}.py:agent",
                dataset=tasks,
                model="micro",
                steps=3,
                dtype="float32",
                out=Path(scratch, name),
                settings=SETTINGS,
            )
            steps = result.metrics[1:]
            print(
                f"{name:<12}logprob_gap at most {max(row['logprob_gap'] for row in steps):.1e}, "
                f"{fmean(row.get('train/tool_use', 0) for row in steps):.0%} with a tool call, "
                f"{fmean(row['train/turns'] for row in steps):.2f} turns, "
                f"{sum(row['train/errors'] for row in steps)} errors",
                flush=True,
            )


if __name__ == "__main__":
    main()
