"""The environment in which the user's own agent plays: it starts the agent, and waits for its end."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from ragenv.core import Observation, StepResult
from ragenv.endpoint import open_files
from ragenv.endpoint.dataset import DatasetTasks
from ragenv.endpoint.options import AgentOptions
from ragenv.endpoint.recording import Recording
from ragenv.endpoint.tasks import AgentTasks, Attempt, Result
from ragenv.endpoint.terminal import TerminalTasks
from ragenv.endpoint.workspace import AgentWorkspace
from ragenv.envs.base import TaskEnv
from ragenv.errors import Outage, UsageError, require
from ragenv.rollout import Ending
from ragenv.rollout.episode import with_added
from ragenv.rollout.instance import Instance
from ragenv.rollout.loop import OwnLoop
from ragenv.rollout.model import Model
from ragenv.splits import Split
from ragenv.user.code import warn_once

_TICK_SECONDS = 0.2
_FUNCTIONS_AT_ONCE, _PROGRAMS_AT_ONCE = 256, 32

_slots: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[int, asyncio.Semaphore]] = (
    WeakKeyDictionary()
)


class _StartAgain(Exception):
    """The agent was held up by that of another episode."""


class RunningAgent(Protocol):
    """The user's agent while it plays one episode."""

    @property
    def result(self) -> asyncio.Future[Any]:
        """What it returns, or an `Outage` that says how it failed."""

    async def explain_hang(self, message: str) -> str | None:
        """`message`, and where it hangs. None if it may be held up by another, and should start again."""

    def stop(self) -> None:
        """End it, as far as it can be ended."""


class AgentEnv(TaskEnv[Any], OwnLoop):
    """`options` are the fields of `AgentOptions`, and with `terminal` those of the terminal too.

    It has no `step`: the agent plays by itself.
    """

    tools = ()  # The agent offers its own with each call.

    def set_up(self, options: dict[str, Any], split: Split | None) -> None:
        others = (
            options.keys() - AgentOptions.model_fields.keys() if options.get("terminal") else ()
        )
        own = {key: value for key, value in options.items() if key not in others}
        self._options = settings = AgentOptions.parse(own)
        self._server = require("ragenv.endpoint.server", "agent")
        self._agent = (
            require("ragenv.endpoint.programs", "agent").ProgramAgent(settings.command)
            if settings.command
            else require("ragenv.endpoint.functions", "agent").FunctionAgent(
                settings.agent, settings.terminal
            )
        )
        self._source: AgentTasks = (
            TerminalTasks(settings, {key: options[key] for key in others}, split)
            if settings.terminal
            else DatasetTasks(settings, split)
        )
        env = self._source.env
        self.tasks, self.has_splits, self.blocking = env.tasks, env.has_splits, env.blocking
        self._recording: Recording | None = None

    def prepare(self, seeds: Sequence[int]) -> None:
        self._source.env.prepare(seeds)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        first = self._source.env.reset(seed=seed, options=options)
        self.reference_answer = self._source.env.reference_answer
        return first

    def step(self, action: str) -> StepResult:
        raise UsageError(
            "An agent plays its tasks by itself, so it needs a model or --policy oracle, in "
            "ragenv eval or in training."
        )

    def solve(self) -> list[str] | None:
        """The replies of the solution that have not yet been given."""
        replies = self._source.solution()
        given = self._recording.call_count if self._recording else 0
        return None if replies is None else replies[given:]

    async def play_turns(self, instance: Instance, model: Model) -> None:
        """Let the agent play. Its calls to the model become the turns."""
        game, turns = instance.game, instance.turns
        self._recording = recording = Recording(instance, model)
        try:
            score, ending = await self._play(instance, recording)
        finally:
            self._recording = None
            recording.close()
            turns += recording.turns()
        if not turns and not recording.limit_reached:
            raise Outage(
                "The agent made no call to the model. It must use the client that it is given, or "
                "as a program the variables OPENAI_BASE_URL and OPENAI_API_KEY."
            )
        game.observation = ""
        if score is None or not turns:
            game.ending = recording.limit_reached
            return
        game.ending, game.success = ending, score.success
        game.metrics |= score.parts
        turns[-1] = with_added(turns[-1], reward=float(score.value))

    async def _play(self, instance: Instance, recording: Recording) -> Result:
        slots, connections = self._share_open_files(recording.max_calls)
        async with slots:
            while True:
                async with self._source.attempt(instance) as attempt:
                    with contextlib.suppress(_StartAgain):
                        returned = await self._run(attempt, instance, recording, connections)
                        recording.close()
                        return await attempt.score(returned, recording.limit_reached)
                    recording.clear()

    def _share_open_files(self, max_calls: int) -> tuple[asyncio.Semaphore, int]:
        """The slots of the episodes that play at once, and how many connections each may open."""
        usual = _PROGRAMS_AT_ONCE if self._options.command else _FUNCTIONS_AT_ONCE
        fitting = open_files.episodes_that_fit(max_calls, self._source.open_files)
        at_once = self._options.concurrency or min(usual, fitting)
        slots_by_size = _slots.setdefault(asyncio.get_running_loop(), {})
        slots = slots_by_size.setdefault(at_once, asyncio.Semaphore(at_once))
        if slots.locked() and at_once == fitting:
            warn_once(
                f"The limit on open files lets only {at_once} agents play at once. For more, raise it "
                "(ulimit -Hn), lower turn.max_turns, or set options.concurrency."
            )
        return slots, open_files.connections_for_each(at_once, self._source.open_files)

    async def _run(
        self, attempt: Attempt, instance: Instance, recording: Recording, max_connections: int
    ) -> Any:
        """What the agent returns, or an `Outage` that says how it failed."""
        server, seconds = self._server.shared_server(), instance.game.settings.seconds
        with server.key_for(recording) as key:
            running: RunningAgent = self._agent.start(attempt, server.url, key, max_connections)
            try:
                if await _ends_in_time(running, recording, attempt.workspace, seconds):
                    return running.result.result() if running.result.done() else None
                setting = f"envs.{instance.slot.tag}.seconds"
                message = f"The agent hung: it made no call for {seconds:g} s ({setting})."
                if not (explained := await running.explain_hang(message)):
                    raise _StartAgain
                if recording.limit_reached in (Ending.TURN_LIMIT, Ending.CONTEXT_LIMIT):
                    return Outage(explained)  # It kept on trying a call that was refused.
                raise Outage(explained)
            finally:
                running.stop()


async def _ends_in_time(
    running: RunningAgent, recording: Recording, workspace: AgentWorkspace | None, seconds: float
) -> bool:
    """Wait until the agent ends or its workspace fails. Only its own time counts, from its last call on.

    Ticks are counted, and no clock is read, since the event loop stands still during an update. A tick
    that one command fills does not count. So a long command is no hang, but endless short ones are.
    """
    idle_seconds, call_count = 0.0, 0
    while idle_seconds < seconds:
        command = workspace and workspace.running
        await asyncio.wait(
            [running.result, recording.failure],
            timeout=_TICK_SECONDS,
            return_when=asyncio.FIRST_COMPLETED,
        )
        if recording.failure.done():
            raise recording.failure.result()
        if running.result.done() or (workspace and workspace.failure):
            return True
        if not (workspace and command and workspace.running is command):
            idle_seconds += _TICK_SECONDS
        if recording.is_answering or recording.call_count > call_count:
            idle_seconds, call_count = 0.0, recording.call_count
    return False
