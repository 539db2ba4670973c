"""`ragenv/ReasoningGym-v0`."""

import functools
import json
from collections.abc import Iterator
from random import Random
from typing import Any, NamedTuple

from pydantic import Field, NonNegativeInt

from ragenv.chat.calls import without_answer_mark
from ragenv.chat.reasoning import after_reasoning
from ragenv.config.validation import Names, Settings
from ragenv.core import StepResult
from ragenv.envs.base import TaskEnv
from ragenv.envs.reasoning_gym.library import Entry, QuestionGenerator, names
from ragenv.splits import Split, task_id
from ragenv.tasks.answers import tagged_answer
from ragenv.tasks.task_sets import Generated


class ReasoningGymOptions(Settings):
    task: Names = Field(default=("leg_counting",), min_length=1)
    """One of reasoning-gym's tasks, a list of them to mix, or `all`."""
    level: NonNegativeInt | None = None
    """The level of the task's curriculum, from 0. A task with fewer levels takes its hardest. By
    default the task has the library's own settings."""
    config: dict[str, Any] = Field(default_factory=dict)
    """The task's own settings, such as `max_terms`. They win over those of `level`."""
    partial_credit: bool = False
    """If true, the reward is the library's score, which often pays for a wrong answer too. Otherwise
    it is 1 for a full score, and else 0."""


class Question(NamedTuple):
    id: str
    generator: QuestionGenerator
    entry: Entry


class ReasoningGymEnv(TaskEnv[Question]):
    """Answer one question. `options` are the fields of `ReasoningGymOptions`."""

    instructions = "Give your final answer between <answer> and </answer>."
    tools = ()
    only_answers = True
    is_slow = True

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        self._options = settings = ReasoningGymOptions.parse(options)
        chosen = tuple(names()) if settings.task == ("all",) else settings.task
        config = json.dumps(settings.config)
        generators = tuple(_generator(name, settings.level, config) for name in chosen)
        self.tasks = _questions(generators, split)
        self.blocking = any(generator.runs_replies for generator in generators)

    def begin(self, task: Question) -> str:
        self.reference_answer = str(task.entry["answer"] or "")
        return str(task.entry["question"])

    def play(self, action: str) -> StepResult:
        question = self.task
        answer = tagged_answer(after_reasoning(without_answer_mark(action))).strip()
        score = question.generator.score(answer, question.entry)
        won = score >= 1
        reward = score if self._options.partial_credit else float(won)
        metrics = {"score": score, question.generator.name: float(won)}
        info = {"success": won, "valid": bool(answer), "effective": True, "metrics": metrics}
        return "Right." if won else "Wrong.", reward, True, False, info

    def solve(self) -> list[str] | None:
        answer = self.task.generator.solution(self.task.entry)
        return None if answer is None else [f"<answer>{answer}</answer>"]


_generator = functools.lru_cache(maxsize=1024)(QuestionGenerator)


@functools.lru_cache(maxsize=256)
def _questions(
    generators: tuple[QuestionGenerator, ...], split: Split | None
) -> Generated[Question]:
    def candidates(rng: Random) -> Iterator[Question]:
        generator = rng.choice(generators)  # Once, so that each has its share in every split.
        while True:
            entry = generator.generate(rng.getrandbits(31))
            yield Question(task_id(entry["question"]), generator, entry)

    return Generated(candidates, split, "at this level. Raise it.")
