"""What the endpoint costs: a training step with an agent, and with the same episodes as an environment.

    python -m benchmarks.endpoint [--model M] [--steps N]

Each episode has two replies. Their prompts are the same on both sides, and the model is asked for a
long text, so that nearly every reply runs to its limit.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean, median
from typing import Any

import ragenv_train
from ragenv import TextEnv

FOLLOW_UP = "Go on."
SETTINGS = {
    "train": {"groups": 8, "group_size": 8},
    "val": {"groups": 1, "every": None, "before_training": False, "baselines": False},
    "context": {"think": False, "max_reply_tokens": 24},
    "turn": {"max_turns": 2, "length_penalty": 0, "format_penalty": 0},
    "reward.normalization": "identity",
    "filter.ratio": 1,
    "actor.lr": 1e-6,
}


def question(number: int) -> str:
    return f"Write a long story about the number {100 + number % 900}."


class Stories(TextEnv):
    has_splits = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self.messages = [{"role": "user", "content": question(seed or 0)}]
        return question(seed or 0), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return FOLLOW_UP, len(action) % 2, False, False, {}


async def async_agent(task: dict[str, str], client: Any) -> float:
    chat = [{"role": "user", "content": task["question"]}]
    for _ in range(2):
        answer = await client.chat.completions.create(model="policy", messages=chat)
        chat += [answer.choices[0].message, {"role": "user", "content": FOLLOW_UP}]
    return len(answer.choices[0].message.content) % 2


def plain_agent(task: dict[str, str], client: Any) -> float:
    chat = [{"role": "user", "content": task["question"]}]
    for _ in range(2):
        answer = client.chat.completions.create(model="policy", messages=chat)
        chat += [answer.choices[0].message, {"role": "user", "content": FOLLOW_UP}]
    return len(answer.choices[0].message.content) % 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tasks = Path(scratch, "tasks.json")
        tasks.write_text(json.dumps([{"question": question(n)} for n in range(900)]), "utf-8")
        plain_prompts = {"context.dialect": "bare", "context.show_status": False}
        sides: dict[str, dict[str, Any]] = {
            "environment": {"env": Stories, "settings": SETTINGS | plain_prompts},
            "async agent": {"agent": async_agent, "dataset": tasks, "settings": SETTINGS},
            "plain agent": {"agent": plain_agent, "dataset": tasks, "settings": SETTINGS},
        }
        seconds = {}
        for name, side in sides.items():
            out = Path(scratch, name)
            rows = ragenv_train.train(model=args.model, steps=args.steps, out=out, **side).metrics[
                1:
            ]
            seconds[name] = median(row["time/sample"] + row["time/learn"] for row in rows)
            print(
                f"{name:<13}{seconds[name]:7.2f} s a step, {seconds[name] / seconds['environment']:.2f}x; "
                f"{median(row['time/sample'] for row in rows):.2f} s of it sampling; "
                f"{fmean(row['learner/trained_tokens'] for row in rows):.0f} tokens trained",
                flush=True,
            )


if __name__ == "__main__":
    main()
