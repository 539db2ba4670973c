"""One environment, for a caller that brings its own prompts and model, such as another trainer."""

from collections.abc import Mapping
from typing import Any

from ragenv.config import TurnSettings
from ragenv.errors import UsageError
from ragenv.rollout.actions import step_as_listed
from ragenv.rollout.pool import EnvPool
from ragenv.rollout.results import checked_reset, checked_step


class DirectPlay:
    """It keeps to the tag's instructions, its limit on actions and its penalty for not finishing."""

    def __init__(self, pool: EnvPool, turns: TurnSettings) -> None:
        if pool.self_play_seats > 1:
            raise UsageError("Only ragenv's own trainer does self-play. Choose another opponent.")
        self._pool, self._env = pool, pool.acquire()
        self.unfinished_penalty = turns.updated(pool.settings.turn).unfinished_penalty
        self.actions_left = 0
        self._success = False

    @property
    def instructions(self) -> str:
        return self._pool.settings.instructions_for(self._attribute("instructions") or "")

    @property
    def actions(self) -> list[str] | None:
        listed = self._attribute("actions")
        return None if listed is None else list(listed)

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        tools = self._attribute("tools")
        return None if tools is None else list(map(dict, tools))

    def reset(self, seed: int | None) -> tuple[str, Mapping[str, Any]]:
        self.actions_left, self._success = self._pool.settings.max_actions, False
        observation, info = checked_reset(self._env.reset(seed=seed))
        if messages := self._attribute("messages"):
            observation = "\n\n".join(message["content"] for message in messages)
        return observation, info

    def step(self, action: str) -> tuple[str, float, bool, bool, Mapping[str, Any]]:
        if not self.actions_left:
            return "The episode is over.", 0.0, True, False, {"success": self._success}
        result = checked_step(step_as_listed(self._env, action), action)
        observation, reward, terminated, truncated, info = result
        self.actions_left = 0 if terminated or truncated else self.actions_left - 1
        self._success = bool(info.get("success"))
        truncated = not (terminated or self.actions_left)
        if truncated:
            reward += self.unfinished_penalty
        return observation, reward, bool(terminated), truncated, info

    def close(self) -> None:
        self._pool.release(self._env, reusable=False)

    def _attribute(self, name: str) -> Any:
        return getattr(self._env.unwrapped, name, None)
