"""`ragenv/Terminal-v0`."""

import weakref
from collections.abc import Sequence
from typing import Annotated, Any

from ragenv.chat.calls import CallError, is_call, read_call, without_answer_mark
from ragenv.config.validation import Names, Needs, Unless
from ragenv.core import StepResult
from ragenv.envs.base import EnvOptions, TaskEnv
from ragenv.envs.reward_functions import Score
from ragenv.envs.terminal.generated import Levels, Templates, generated_tasks
from ragenv.envs.terminal.harbor import HarborTask, build_all, harbor_tasks
from ragenv.envs.terminal.task import TerminalTask
from ragenv.envs.terminal.tools import Bash, Edit
from ragenv.errors import Outage
from ragenv.runtime.threads import start_thread
from ragenv.splits import Split
from ragenv.tasks.task_sets import Files, Listed
from ragenv.tools.toolbox import Toolbox
from ragenv.workspace import Broken, Workspace, WorkspaceSettings, backend_for

LAST_REPLY = "Done."


class TerminalOptions(WorkspaceSettings, EnvOptions):
    tasks: Files | None = None
    """[Harbor's task folders](harbor.md): one task, a folder of them, or one such folder for each split.
    Without it, tasks are generated."""
    exclude: Annotated[Names, Needs("tasks")] = ()
    """The tasks to leave out, by the names of their folders. A name may hold `*` and `?`."""
    skip_unsupported: Annotated[bool, Needs("tasks")] = False
    """Leave out the tasks that need [what ragenv cannot give](harbor.md#what-is-refused)."""
    level: Annotated[Levels, Unless("tasks")] = (1,)
    """The level of the generated tasks, or a list of levels: 1 is files and text, 2 is data, and 3
    is a bug in a Python package."""
    templates: Annotated[Templates, Unless("tasks")] = "usual"
    """Which templates the tasks are generated from. Those that are `held_out` are never among the
    `usual` ones, so they show whether a model can do a kind of task that it has not trained on."""


class TerminalEnv(TaskEnv[TerminalTask]):
    """Do a task in a shell. `options` are the fields of `TerminalOptions`.

    An action is a tool call in JSON. Any other ends the episode, and the task's tests then run.
    """

    instructions = "Do this task in a Linux shell. When it is done, reply without calling a tool."
    tools = (Bash.schema, Edit.schema)
    blocking = True
    test_output = ""
    """The end of what a Harbor task's tests last printed. The model never sees it."""

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        settings = TerminalOptions.parse(options)
        names = set(WorkspaceSettings.model_fields)
        self._backend = backend_for(WorkspaceSettings(**settings.model_dump(include=names)))
        if settings.tasks:
            self.tasks, self.has_splits = harbor_tasks(
                settings.tasks, split, self._backend, settings.exclude, settings.skip_unsupported
            )
        else:
            self._backend.base_image()  # A back end may have none, which is an error.
            self.tasks = generated_tasks(settings.level, settings.templates, split)
        self._workspace: Workspace | None = None

    def prepare(self, seeds: Sequence[int]) -> None:
        if isinstance(self.tasks, Listed):
            build_all([self.tasks.pick(seed, None, self.np_random) for seed in seeds])

    def begin(self, task: TerminalTask) -> str:
        self.end_episode()
        self._solution_left = list(task.solution or ())
        return task.instruction

    def workspace(self) -> Workspace:
        """The episode's workspace. It starts on first use, since many resets only look at a task."""
        if self._workspace is None:
            self._workspace = self.task.open(self._backend)
            # A rollout drops an environment without closing it if a call is interrupted or too slow.
            self._finalizer = weakref.finalize(self, start_thread, self._workspace.close)
            self._finalizer.atexit = False
        return self._workspace

    def play(self, action: str) -> StepResult:
        try:
            if is_call(action):
                return self._call(action)
            # In the last turn, even a call ends the episode. It is invalid, so that stopping pays.
            return self._result(self.grade(), is_valid=not is_call(without_answer_mark(action)))
        except Broken as error:
            return self._result(Score(0.0, False, {}), str(error))
        except Outage:
            self.end_episode()
            raise

    def grade(self) -> Score:
        """End all of the model's processes, and then run the task's tests."""
        workspace = self.workspace()
        workspace.hand_over()
        if not isinstance(self.task, HarborTask):
            return self.task.grade(workspace)
        score, self.test_output = self.task.run_tests(workspace)
        return score

    def solve(self) -> list[str] | None:
        return None if self.task.solution is None else [*self._solution_left, LAST_REPLY]

    def end_episode(self) -> None:
        self.is_over = True
        workspace, self._workspace = self._workspace, None
        if workspace is not None:
            self._finalizer.detach()
            workspace.close()

    def close(self) -> None:
        self.end_episode()

    def _call(self, action: str) -> StepResult:
        info = {"success": False, "valid": False, "effective": False}
        try:
            call = read_call(action)
            result = Toolbox([Bash(self.workspace()), Edit(self.workspace())]).call(*call)
        except CallError as error:
            return f"error: {error}", 0.0, False, False, info
        if self._solution_left and call == read_call(self._solution_left[0]):
            del self._solution_left[0]
        info |= {"valid": True, "effective": not result.failed}
        return result.text, 0.0, False, False, info

    def _result(self, score: Score, cause: str = "", is_valid: bool = True) -> StepResult:
        text = cause or ("The tests pass." if score.success else "The tests fail.")
        info = {
            "success": score.success,
            "valid": is_valid,
            "effective": True,
            "metrics": score.parts,
        }
        return text, score.value, True, False, info
