"""`ragenv/QA-v0`."""

from typing import Any, Literal

from ragenv.envs.tool_env import Grade, ToolEnv, ToolOptions
from ragenv.splits import Split


class QAOptions(ToolOptions):
    match: Literal["exact", "none"] = "exact"
    """With `exact`, the answer must be one of the row's, however it is spelled. With `none`, rows
    need no answer and nothing is graded, which leaves it to a judge."""


class QAEnv(ToolEnv):
    """Answer a dataset's questions. `options` are the fields of `QAOptions`."""

    asks_for_a_marked_answer = False

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        settings = QAOptions.parse(options)
        self._matches = settings.match == "exact"
        self.set_up_problems(settings, split, (), "answer" if self._matches else None, None)
        self.only_answers = not self.tools

    def grade(self, reply: str) -> Grade:
        return super().grade(reply) if self._matches else Grade(0.0, bool(reply.strip()))

    def solve(self) -> list[str] | None:
        return None if self.task.answer is None else [self.task.answer]
