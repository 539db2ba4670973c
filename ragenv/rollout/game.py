"""The rules of one episode. Whatever plays an environment does so through a `Game`."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ragenv.chat.calls import write_call
from ragenv.chat.message import CUT_MARK, Message, ToolChoice, images_in, shown_with
from ragenv.config import TurnSettings
from ragenv.core import TextEnv, declared
from ragenv.errors import UsageError
from ragenv.images import Image, with_image_names
from ragenv.rollout.contract import (
    BadResult,
    checked_reset,
    checked_step,
    read_message,
    read_observation,
)
from ragenv.rollout.episode import Ending, Outcome
from ragenv.rollout.pool import Env, EnvPool

# Most turns of a game end in one of a few ways, and finding a record is quicker than making it.
_shared_outcome = functools.lru_cache(maxsize=256)(Outcome)


def listed_spelling(action: str, listed: Sequence[str] | None) -> str | None:
    """`action` as it is listed, or None if it is not. An environment with no list takes anything.

    Letter case and surrounding spaces do not matter, unless they tell two listed actions apart.
    """
    if listed is None or action in listed:
        return action
    if action.strip() in listed:
        return action.strip()
    wanted = action.strip().casefold()
    return next((name for name in listed if name.strip().casefold() == wanted), None)


class Game:
    """Plays an environment from `pool`: matches actions, keeps the budgets, and gives penalties.

    An episode is `reset`, then `play` for each turn until `ending` is set, then `finish`.
    """

    env: TextEnv
    """What the environment declares. Like the attributes below, it is set by `reset`."""
    goal: str
    text: str
    """The text of the latest observation."""
    images: tuple[Image, ...]
    """The images of the latest observation."""
    observation: str
    """The text, and a name for each image. Observations are the same if these are."""
    messages: tuple[Message, ...]
    """The chat that opens the episode, if the environment has one."""
    tools: tuple[str, ...] | None
    """Each tool's schema, as JSON. None if the environment is not one with tools."""
    actions: tuple[str, ...] | None
    """The actions that are open now, if the environment lists them."""
    results: tuple[Message, ...]
    """With tools, what each action of the latest turn gave."""
    info: Mapping[str, Any]
    """From the latest reset or step."""
    outcome: Outcome
    """What came of the latest call of `act`."""

    def __init__(self, pool: EnvPool, rules: TurnSettings) -> None:
        self._pool, self.settings, self.rules = pool, pool.settings, rules
        self.actions_per_turn = min(rules.max_actions, self.settings.max_actions)
        self.kept_characters = 0
        """If set, each later observation is cut to this many characters from each of its ends."""
        self._stepped: Env | None = None
        self._start_over()

    @classmethod
    def stepwise(cls, pool: EnvPool, turn: TurnSettings) -> Self:
        """A game for a caller that sends one action at a time, to `act`.

        Each action is a turn of its own, so there is a turn for each action that the rules allow.
        """
        rules = turn.updated(pool.settings.turn)
        one_by_one = {"max_turns": rules.max_turns * rules.max_actions, "max_actions": 1}
        return cls(pool, rules.updated(one_by_one))

    def _start_over(self) -> None:
        self.task_id: str | None = None
        self.seat: int | None = None
        self.instructions = self.picture = self.reference_answer = ""
        self.text = self.observation = ""
        self.images = self.messages = self.results = ()
        self.ending: Ending | None = None
        self.success = False
        self.metrics: dict[str, float] = {}
        self.actions_left, self.turns_left = self.settings.max_actions, self.rules.max_turns

    def reset(self, seed: int | None, seating: dict[str, Any] | None = None) -> None:
        """Start an episode. In self-play, `seating` holds the environment's `seat` and `shared`."""
        self._start_over()
        self._is_seated = seating is not None
        self._stepped = self._stepped or self._pool.acquire()
        options = {"options": seating} if seating else {}
        observation, self.info = checked_reset(self._stepped.reset(seed=seed, **options))
        self.env = env = declared(self._stepped)
        if isinstance(self.info.get("seat"), int):
            self.seat = self.info["seat"]
            self._note_metrics()
        self.task_id = None if self.info.get("task_id") is None else str(self.info["task_id"])
        self._observe(observation)
        self._draw()
        self.reference_answer = str(env.reference_answer or "")
        self.messages = tuple(map(read_message, env.messages or ()))
        if self.settings.blank_images:
            self.messages = tuple(map(Message.blanked, self.messages))
        own_instructions = "" if self.messages else self._text("instructions", env.instructions)
        self.instructions = self.settings.instructions_for(own_instructions)
        self.goal = self._text("goal", env.goal)
        self._set_up_tools(env.tools)

    @property
    def opening(self) -> str:
        """After `reset`, the task as one text: the opening chat, or else the first observation."""
        return "\n\n".join(message.transcript for message in self.messages) or self.observation

    @property
    def new_images(self) -> tuple[Image, ...]:
        """The images that have come since the last turn, or else those that open the episode."""
        if self.turns_left < self.rules.max_turns:
            return images_in(self.results) if self.results else self.images
        opening = images_in(self.messages) if self.messages else self.images
        return opening + images_in(self.results)  # `turn.call_tool_first` gives a result.

    @property
    def moves_left(self) -> int:
        """How many more turns of one action each the episode can have."""
        return 0 if self.ending else min(self.actions_left, self.turns_left)

    @property
    def tool_choice(self) -> ToolChoice:
        """Whether the coming reply is read as a call, as the final answer, or as either."""
        is_last = self.turns_left == 1 or self.actions_left == 1
        if (self.rules.force_last_answer and is_last) or self.env.only_answers:
            return "none"
        turns_played = self.rules.max_turns - self.turns_left
        return "expected" if turns_played < self.rules.min_turns else "auto"

    def portion(self, plan: Sequence[str]) -> Sequence[str]:
        """As much of a plan as fits in a turn. With tools that is one call, whose result comes first."""
        return plan[: self.actions_per_turn if self.tools is None else 1]

    def play(self, actions: Sequence[str], cut_off: bool = False, text: str = "") -> Outcome:
        """Play one turn: the known actions of the reply `text`, while the episode lasts."""
        self.env.note_reply(text)
        proposed = tuple(actions[: self.rules.max_actions])
        executed: list[str] = []
        rewards: list[float] = []
        results: list[Message] = []
        valid = effective = 0
        first_list = self.actions
        for written in proposed:
            action = listed_spelling(written, self.actions)
            if self.ending or not self.actions_left or (self._is_seated and self.env.is_waiting):
                # The action cannot be played any more. If it is a known one, it costs no penalty.
                valid += action is not None or listed_spelling(written, first_list) is not None
            elif action is not None:
                rewards.append(self.step(action))
                executed.append(action)
                self.actions_left -= 1
                if self.tools is not None:
                    results.append(Message(self._role(), shown_with(self.text, self.images)))
                understood = bool(self.info.get("valid", True))
                valid += understood
                effective += bool(self.info.get("effective", understood))
        self._end_turn(tuple(results))
        penalty = self.penalty(cut_off, is_malformed=not proposed or valid < len(proposed))
        if not executed and not valid:
            penalty += self._idle_penalty()
        fields = (proposed, tuple(executed), valid, effective, math.fsum(rewards), penalty)
        if results:
            return Outcome(*fields, tuple(result.transcript for result in results))
        return _shared_outcome(*fields)

    def act(self, action: str) -> float:
        """Play one action as a turn. Returns its reward with all penalties, or 0 after the end."""
        if self.ending:
            return 0.0
        self.outcome = self.play([action], text=action)
        return self.outcome.reward + self.outcome.penalty + (self.finish() if self.ending else 0.0)

    def penalty(self, cut_off: bool, is_malformed: bool) -> float:
        """What a reply costs, apart from the environment's own rewards."""
        if cut_off:
            return self.rules.length_penalty
        return self.rules.format_penalty if is_malformed else 0.0

    def step(self, action: str) -> float:
        """Give the environment one action as it is, outside the budgets. Returns its reward."""
        assert self._stepped is not None
        return self._take(self._stepped.step(action), action)

    def catch_up(self) -> float:
        """In self-play, see what the other seats have done. Returns the reward that it brings."""
        reward = self._take(self.env.catch_up(), "")
        self._draw()
        return reward

    def solve(self) -> list[str] | None:
        return self.env.solve()

    def finish(self) -> float:
        """Let the environment free what the episode holds. Returns the penalty for meeting a limit."""
        penalty = 0.0
        if self.ending is not Ending.TERMINATED:
            penalty = self.rules.unfinished_penalty + self.env.penalty_at_limit()
        self.env.end_episode()
        return penalty

    def close(self) -> None:
        """Hand the environment back. One that failed, or did not end its episode, is not reused."""
        env, self._stepped = self._stepped, None
        if env is not None:
            self._pool.release(env, reusable=self.ending not in (None, Ending.ERROR))

    def _idle_penalty(self) -> float:
        if self.rules.idle_penalty is not None:
            return self.rules.idle_penalty
        return -self.env.move_cost * min(self.actions_per_turn, self.actions_left)

    def _set_up_tools(self, schemas: Sequence[Mapping[str, Any]] | None) -> None:
        rules = self.rules
        self.tools, self.results = None, ()
        if schemas is None:
            if rules.min_turns or rules.call_tool_first or rules.force_last_answer:
                raise UsageError(
                    "turn.min_turns, turn.call_tool_first and turn.force_last_answer need tools, "
                    f"and {self.settings.id} has none."
                )
            return
        self.tools = tuple(json.dumps(schema, ensure_ascii=False) for schema in schemas)
        if rules.call_tool_first and schemas:  # An empty call costs no action and earns nothing.
            assert self._stepped is not None
            function = schemas[0]["function"]
            required = (function.get("parameters") or {}).get("required") or ()
            call = write_call(function["name"], dict.fromkeys(required, ""))
            result = Message("tool", shown_with(*read_observation(self._stepped.step(call)[0])))
            self.results = (result.blanked() if self.settings.blank_images else result,)

    def _end_turn(self, results: tuple[Message, ...]) -> None:
        self.results = results
        self._draw()
        self.turns_left -= 1
        if not self.ending and not (self.actions_left and self.turns_left):
            self.ending = Ending.TURN_LIMIT if self.actions_left else Ending.ACTION_LIMIT

    def _take(self, result: Any, action: str) -> float:
        observation, reward, terminated, truncated, self.info = checked_step(result, action)
        self._observe(observation, self.kept_characters)
        self._note_metrics()
        if terminated or truncated:
            self.ending = Ending.TERMINATED if terminated else Ending.TRUNCATED
            self.success = bool(self.info.get("success", False))
        return reward

    def _role(self) -> str:
        """Who says the latest observation, in an environment with tools."""
        if (role := self.info.get("role", "tool")) not in ("tool", "user"):
            raise UsageError(
                f"{self.settings.id}: info['role'] must be tool or user, not {role!r}."
            )
        return str(role)

    def _note_metrics(self) -> None:
        if "metrics" in self.info:
            self.metrics |= {str(name): float(each) for name, each in self.info["metrics"].items()}

    def _observe(self, observation: object, kept: int = 0) -> None:
        try:
            text, images = read_observation(observation)
        except UsageError as error:
            failure = BadResult if self._pool.has_been_observed else UsageError
            raise failure(f"{self.settings.id}: {error}") from None
        self._pool.has_been_observed = True
        if kept and len(text) > 2 * kept:
            text = text[:kept] + CUT_MARK + text[-kept:]
        if self.settings.blank_images:
            images = tuple(image.blanked() for image in images)
        self.text, self.images = text, images
        self.observation = with_image_names(text, images) if images else text
        listed = self.env.actions
        self.actions = None if listed is None else tuple(listed)

    def _draw(self) -> None:
        """Note the picture. It can cost as much as a step, so this is done once for each turn."""
        self.picture = self._text("picture", self.env.picture)

    def _text(self, name: str, value: object) -> str:
        if not isinstance(text := value or "", str):
            raise UsageError(f"{self.settings.id}: {name} must be text, not {type(text).__name__}.")
        return text
