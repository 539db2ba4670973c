"""`ragenv/QA-v0`: a question and its answer, or a conversation with a simulated user."""

from collections.abc import Callable
from random import Random
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ragenv.api_models.replies import PromptTooLong
from ragenv.chat.reasoning import after_reasoning
from ragenv.core import Observation, StepResult
from ragenv.envs.simulated_user import Said, UserModel, make_user
from ragenv.envs.tool_env import Grade, ToolEnv, ToolOptions
from ragenv.splits import Split
from ragenv.tasks.answers import final_answer
from ragenv.tasks.image_marks import replace_marks
from ragenv.tasks.problems import Problem, Problems
from ragenv.tasks.scenarios import conversations
from ragenv.tasks.tables import Table
from ragenv.user.code import warn_once

_NOTHING_HEARD = "Your message was empty."
_ANYTHING_ELSE = "Is there anything else that I can do for you?"
_USER_LEFT = "The user has ended the conversation."
_IMAGE_FOR_USER = "[image]"
_USER_IS_FULL = "The conversation has grown too long for the user."

_User = Annotated[
    str | UserModel | Callable[..., Any] | None,
    BeforeValidator(lambda given: UserModel.parse(given) if isinstance(given, dict) else given),
]


class QAOptions(ToolOptions):
    match: Literal["exact", "none"] = "exact"
    """With `exact`, the answer must be one of the row's, however it is spelled. With `none`, rows
    need no answer and nothing is graded, which leaves it to a judge."""
    user: _User = None
    """A simulated user, who answers each reply that is no call, and decides when the episode ends.
    It is a model as `{url: URL, model: NAME}`, or your function of the row and the messages, as
    `file.py:name`."""


class QAEnv(ToolEnv):
    """Answer a dataset's questions. `options` are the fields of `QAOptions`."""

    asks_for_a_marked_answer = False

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        settings = QAOptions.parse(options)
        self._matches = settings.match == "exact"
        self._user = None if settings.user is None else make_user(settings.user, settings.sandbox)
        self._has_model_user = isinstance(settings.user, UserModel)
        self.set_up_problems(settings, split, (), "answer" if self._matches else None, None)
        self.only_answers = not self.tools
        self.blocking = self.blocking or self._user is not None
        self.deterministic = not self._has_model_user

    def begin(self, task: Problem) -> Observation:
        question = super().begin(task)
        self._said: list[Said] = [
            {
                "role": it["role"],
                "content": replace_marks(it["content"], task.images, _IMAGE_FOR_USER),
            }
            for it in task.messages or [{"role": "user", "content": task.question}]
            if it["role"] in ("user", "assistant")
        ]
        """The conversation as the user knows it."""
        self._replies: list[str] = []
        """The policy's replies to the user, with their reasoning."""
        if task.images and self._has_model_user:
            warn_once("The simulated user sees no images, so its scenario must say what they show.")
        if self._user:
            self._user.begin(task, self._state, Random(self.np_random.bit_generator.random_raw()))
        return question

    def play(self, action: str) -> StepResult:
        observation, reward, terminated, truncated, info = super().play(action)
        if not (terminated or truncated) and self._steps + 1 == self.max_steps:
            reward += self.penalty_at_limit()
        return observation, reward, terminated, truncated, info

    def penalty_at_limit(self) -> float:
        """A conversation that the user did not end keeps its grade only if that is below 0.

        So stalling neither wins a task in which nothing is to be changed, nor escapes a bad grade.
        """
        if self._user is None or self.is_over or not self._transcript.has_reply:
            return 0.0
        _, reward, _, _, info = self._finish(self._replies[-1] if self._replies else "")
        if info["success"] and self._has_model_user:
            warn_once(
                "A conversation would have been won, but it reached a limit before the simulated user "
                "ended it. If many do, give options.user a stronger model, or raise turn.max_turns."
            )
        return min(reward, 0.0)

    def grade(self, reply: str) -> Grade:
        if not self._matches:
            return Grade(0.0, bool(reply.strip()))
        # A conversation often ends in a farewell, so the last reply that marks an answer counts.
        marked = [text for text in map(after_reasoning, self._replies) if final_answer(text)]
        return super().grade(marked[-1] if marked else reply)

    def solve(self) -> list[str] | None:
        if self._user is None:
            return None if self.task.answer is None else [self.task.answer]
        if not (steps := self.task.steps):
            return None
        # The user may talk for longer than the steps foresee.
        return list(steps[len(self.calls) + len(self._replies) :]) or [_ANYTHING_ELSE]

    def end_episode(self) -> None:
        if self._user:
            self._user.end()
        super().end_episode()

    def _problems_in(self, table: Table, needs: str | None) -> Problems:
        if self._user is None:
            return super()._problems_in(table, needs)
        options = self._tool_options
        return conversations(
            table,
            options.columns,
            needs,
            options.max_rows,
            self._has_model_user,
            options.image_folder,
        )

    def _answer(self, reply: str) -> StepResult:
        if self._user is None:
            return super()._answer(reply)
        self._transcript.add_answer(reply)
        words: str | None = _NOTHING_HEARD
        if heard := after_reasoning(reply).strip():
            self._replies.append(reply)
            self._said.append({"role": "assistant", "content": heard})
            try:
                words = self._user.answer(self._said)
            except PromptTooLong:  # If this were an outage, long replies would escape a bad grade.
                if len(self._replies) == 1:  # It has no room even for one exchange.
                    raise
                return _USER_IS_FULL, self.penalty_at_limit(), False, True, {"success": False}
            if words is not None:
                self._said.append({"role": "user", "content": words})
        if words is None:
            _, reward, terminated, truncated, info = self._finish(reply)
            return _USER_LEFT, reward, terminated, truncated, info
        self._transcript.add_user(words)
        info = {"success": False, "valid": bool(heard), "effective": bool(heard), "role": "user"}
        return words, 0.0, False, False, info
