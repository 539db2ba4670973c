"""One environment for the length of one episode: budgets, penalties and the reason it ended."""

import asyncio
import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ragenv.chat.calls import write_call
from ragenv.chat.dialects import Demand
from ragenv.config import TurnSettings
from ragenv.errors import Outage, UsageError
from ragenv.rollout.actions import listed_spelling
from ragenv.rollout.episode import Ending, Outcome
from ragenv.rollout.pool import Env, EnvPool
from ragenv.rollout.results import BadResult, checked_reset, checked_step
from ragenv.rollout.situation import CUT_MARK, Briefing, Situation
from ragenv.rollout.table import Table
from ragenv.runtime.threads import in_thread
from ragenv.user.tracebacks import with_user_frames

if TYPE_CHECKING:
    from ragenv.rollout.recording import Recording

T = TypeVar("T")

# Most turns of a game end in one of a few ways, and finding a record is quicker than making it.
_shared_outcome = functools.lru_cache(maxsize=256)(Outcome)

VALIDATION_ROUND = -1
"""The round whose random draws every validation and evaluation uses, so that results pair up."""


@dataclass(frozen=True, slots=True)
class Slot:
    """An episode's place in a run, which decides all its random draws."""

    tag: str
    run_seed: int
    round_index: int
    """Which batch of its stream the episode is in, from 0. Training step 1 plays round 0."""
    group: int
    member: int
    env_seed: int


class Instance:
    """Plays one episode. The environment's errors, except `UsageError`, come out as `Outage`."""

    def __init__(self, slot: Slot, pool: EnvPool, turns: TurnSettings) -> None:
        self.slot = slot
        self.seat: int | None = None
        self.table: Table | None = None
        """In self-play, where it meets the episodes that have the other seats."""
        self.task_id: str | None = None
        self.instructions = self.observation = self.picture = self.reference_answer = ""
        self.situations: list[Situation] = []
        """One for each turn so far, and one for the coming turn."""
        self.success = False
        self.ending: Ending | None = None
        self.metrics: dict[str, float] = {}
        self.kept_characters: int | None = None
        """If set, each later observation is cut to this many characters from each of its ends."""
        self._pool, self._settings, self.turn_settings = pool, pool.settings, turns
        self._actions: tuple[str, ...] | None = None
        self._actions_left, self._turns_left = pool.settings.max_actions, turns.max_turns
        self._env: Env | None = None
        self._unwrapped: Env | None = None
        self._in_call = False

    @property
    def closing_penalty(self) -> float:
        finished = self.ending in (Ending.TERMINATED, Ending.ERROR)
        return 0.0 if finished else self.turn_settings.unfinished_penalty

    async def reset(self) -> None:
        await self._call(self._reset)

    @property
    def has_own_agent(self) -> bool:
        """Whether the user's own agent plays the episode, and calls the model when it likes."""
        return self._attribute("run_own_agent") is not None

    async def run_own_agent(self, recording: "Recording") -> float:
        """Let it play to the end, and return its score."""
        score = await self._attribute("run_own_agent")(recording, self._settings.seconds)
        self.observation = ""
        if score is None:
            self.ending = recording.limit_reached
            return 0.0
        self.ending, self.success = Ending.TERMINATED, score.success
        self.metrics |= score.parts
        return float(score.value)

    async def act(self, actions: Sequence[str], cut_off: bool = False, text: str = "") -> Outcome:
        """Play one turn: the recognised actions of the reply `text`, while the episode lasts."""
        if note_reply := self._attribute("note_reply"):
            note_reply(text)
        return await self._call(
            self._act, tuple(actions[: self.turn_settings.max_actions]), cut_off
        )

    async def wait_for_turn(self) -> float:
        """In self-play, let the other seats move. Returns the reward that their moves bring."""
        if self.table is None or not self._attribute("is_waiting"):
            return 0.0
        if not await self.table.wait_while(lambda: self._attribute("is_waiting")):
            if self.table.has_failed:
                raise Outage("The episode of another seat ended in an error.")
            self._attribute("forfeit")()  # The seat whose turn it is has reached one of its limits.
        reward, _ = await self._call(lambda: self._take(self._attribute("catch_up")(), ""))
        coming = self.situations.pop()
        self.situations.append(coming._replace(observation=self.observation, actions=self._actions))
        return reward

    async def solve(self) -> list[str] | None:
        return await self._call(self._attribute("solve") or (lambda: None))

    async def finish(self) -> None:
        if self._attribute("tools") is not None and (end_episode := self._attribute("end_episode")):
            await self._call(end_episode)

    def release(self) -> None:
        """Hand the environment back. One that failed is closed, and one still in a call is left."""
        if self.table:
            self.table.leave(failed=self.ending in (None, Ending.ERROR))
        env, self._env = self._env, None
        if env is not None and not self._in_call:
            self._pool.release(env, reusable=self.ending not in (None, Ending.ERROR))

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        try:
            if not self._pool.threaded:
                return function(*args)
            self._in_call = True
            async with asyncio.timeout(self._settings.seconds) as limit:
                return await in_thread(self._call_in_thread, function, *args)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            if self._pool.threaded and limit.expired():
                raise Outage(f"A call took over {self._settings.seconds:g} s.") from None
            if isinstance(error, Outage | BadResult):
                raise Outage(str(error)) from error
            cause = f"{type(error).__name__}: {error}"
            if isinstance(error, SystemExit):
                cause = f"The environment called sys.exit({error.code!r})."
            raise Outage(with_user_frames(cause, error)) from error

    def _call_in_thread(self, function: Callable[..., T], *args: Any) -> T:
        try:
            return function(*args)
        finally:
            self._in_call = False

    def _attribute(self, name: str) -> Any:
        return getattr(self._unwrapped, name, None)

    def _reset(self) -> None:
        self._env = self._pool.acquire()
        seating = (
            {"options": {"seat": self.seat, "shared": self.table.shared}} if self.table else {}
        )
        observation, info = checked_reset(self._env.reset(seed=self.slot.env_seed, **seating))
        if isinstance(info.get("seat"), int):
            self.seat = info["seat"]
            self._note_metrics(info)
        self._unwrapped = self._env.unwrapped
        self.task_id = None if info.get("task_id") is None else str(info["task_id"])
        self._observe(observation)
        self.reference_answer = str(self._attribute("reference_answer") or "")
        tools, messages = self._attribute("tools"), self._attribute("messages") or ()
        own_instructions = "" if messages else self._text("instructions")
        self.instructions = self._settings.instructions_for(own_instructions)
        self.briefing = Briefing(
            self.instructions,
            self._text("goal"),
            tuple((message["role"], message["content"]) for message in messages),
            None if tools is None else tuple(json.dumps(t, ensure_ascii=False) for t in tools),
            min(self.turn_settings.max_actions, self._settings.max_actions),
            self._settings.context,
        )
        turns = self.turn_settings
        if tools is None and (turns.min_turns or turns.call_tool_first or turns.force_last_answer):
            raise UsageError(
                "turn.min_turns, turn.call_tool_first and turn.force_last_answer need tools, and "
                f"{self._settings.id} has none."
            )
        self._add_situation(self._call_first(tools[0]) if turns.call_tool_first and tools else ())

    def _call_first(self, schema: Mapping[str, Any]) -> tuple[str, ...]:
        """An empty call, which costs no action and earns nothing."""
        assert self._env is not None
        required = (schema["function"].get("parameters") or {}).get("required") or ()
        call = write_call(schema["function"]["name"], dict.fromkeys(required, ""))
        return (str(self._env.step(call)[0]),)

    def _act(self, proposed: tuple[str, ...], cut_off: bool) -> Outcome:
        executed: list[str] = []
        rewards: list[float] = []
        results: list[str] = []
        valid = effective = 0
        first_list = self._actions
        for written in proposed:
            action = listed_spelling(written, self._actions)
            is_over = self.ending or len(executed) == self._actions_left
            if is_over or (self.table and self._attribute("is_waiting")):
                # The action cannot be played any more. If it is a known one, it costs no penalty.
                valid += action is not None or listed_spelling(written, first_list) is not None
                continue
            if action is None:
                continue
            reward, info = self._step(action)
            executed.append(action)
            rewards.append(reward)
            if self.briefing.tools is not None:
                results.append(self.observation)
            understood = bool(info.get("valid", True))
            valid += understood
            if info.get("effective", understood):
                effective += 1
        self._actions_left -= len(executed)
        self._turns_left -= 1
        if not self.ending and not (self._actions_left and self._turns_left):
            self.ending = Ending.TURN_LIMIT if self._actions_left else Ending.ACTION_LIMIT
        self._add_situation(tuple(results))
        penalty = 0.0
        if cut_off:
            penalty = self.turn_settings.length_penalty
        elif not proposed or valid < len(proposed):
            penalty = self.turn_settings.format_penalty
        fields = (proposed, tuple(executed), valid, effective, math.fsum(rewards), penalty)
        return Outcome(*fields, tuple(results)) if results else _shared_outcome(*fields)

    def _add_situation(self, results: tuple[str, ...]) -> None:
        demand = (
            Demand.CALL if len(self.situations) < self.turn_settings.min_turns else Demand.EITHER
        )
        is_last = 1 in (self._turns_left, self._actions_left)
        if (self.turn_settings.force_last_answer and is_last) or self._attribute("only_answers"):
            demand = Demand.ANSWER
        self.situations.append(
            Situation(
                self.briefing, self.observation, results, self._actions, self._actions_left, demand
            )
        )

    def _step(self, action: str) -> tuple[float, Mapping[str, Any]]:
        assert self._env is not None
        return self._take(self._env.step(action), action)

    def _take(self, result: Any, action: str) -> tuple[float, Mapping[str, Any]]:
        observation, reward, terminated, truncated, info = checked_step(result, action)
        self._observe(observation)
        if (kept := self.kept_characters) and len(self.observation) > 2 * kept:
            self.observation = self.observation[:kept] + CUT_MARK + self.observation[-kept:]
        self._note_metrics(info)
        if terminated or truncated:
            self.ending = Ending.TERMINATED if terminated else Ending.TRUNCATED
            self.success = bool(info.get("success", False))
        return reward, info

    def _note_metrics(self, info: Mapping[str, Any]) -> None:
        if "metrics" in info:
            self.metrics |= {str(name): float(value) for name, value in info["metrics"].items()}

    def _observe(self, observation: object) -> None:
        if not isinstance(observation, str):
            kind = type(observation).__name__
            failure = BadResult if self._pool.has_given_text else UsageError
            raise failure(f"{self._settings.id} must give text observations, not {kind}.")
        self._pool.has_given_text = True
        self.observation, self.picture = observation, self._text("picture")
        listed = self._attribute("actions")
        self._actions = None if listed is None else tuple(listed)

    def _text(self, name: str) -> str:
        if not isinstance(text := self._attribute(name) or "", str):
            raise UsageError(
                f"{self._settings.id}: {name} must be text, not {type(text).__name__}."
            )
        return text
