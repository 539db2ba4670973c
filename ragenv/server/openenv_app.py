"""Serves one of ragenv's environments in OpenEnv's protocol, with OpenEnv's own server."""

import functools
import uuid
from collections.abc import Callable
from typing import Any, get_args

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import Field
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ragenv.config.play import PlaySettings
from ragenv.rollout.direct import DirectPlay
from ragenv.rollout.pool import EnvPool
from ragenv.server.app import refusal_of
from ragenv.splits import Split
from ragenv.user.code import UserCode, current_user_code


class RagenvAction(Action):  # type: ignore[misc]
    action: str = Field(description="One action, a tool call as JSON, or the final answer")


class RagenvObservation(Observation):  # type: ignore[misc]
    text: str = Field(description="What the player sees")
    instructions: str = Field(default="", description="The goal and the rules")
    actions: list[str] | None = Field(default=None, description="The actions open now, if listed")
    tools: list[dict[str, Any]] | None = Field(default=None, description="The tools' schemas")


class _Served(Environment):  # type: ignore[misc]
    """One session. The server makes one for each client."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, start: Callable[[Split], DirectPlay], user_code: UserCode) -> None:
        super().__init__()
        self._start, self._user_code = start, user_code
        self._play: DirectPlay | None = None
        self._state = State()

    @property
    def state(self) -> State:
        return self._state

    def reset(
        self, seed: int | None = None, episode_id: str | None = None, split: Split = "train"
    ) -> RagenvObservation:
        if split not in get_args(Split):
            raise ValueError("split must be train, val or test.")
        self.close()
        with self._user_code.active():
            self._play = self._start(split)
            text, info = self._play.reset(seed)
        self._state = State(episode_id=episode_id or uuid.uuid4().hex)
        return self._observation(self._play, text, metadata={"task_id": info.get("task_id")})

    def step(self, action: RagenvAction, timeout_s: float | None = None) -> RagenvObservation:
        if self._play is None:
            raise ValueError(
                "Reset first. Only a WebSocket session keeps its episode between calls."
            )
        with self._user_code.active():
            text, reward, terminated, truncated, info = self._play.step(action.action)
        self._state.step_count += 1
        metadata = {key: bool(info[key]) for key in ("valid", "effective") if key in info}
        details = metadata | {
            "success": bool(info.get("success")),
            "truncated": truncated,
            "metrics": {name: float(value) for name, value in info.get("metrics", {}).items()},
        }
        done = terminated or truncated
        return self._observation(self._play, text, reward=reward, done=done, metadata=details)

    def close(self) -> None:
        play, self._play = self._play, None
        if play is not None:
            play.close()

    def _observation(self, play: DirectPlay, text: str, **fields: Any) -> RagenvObservation:
        return RagenvObservation(
            text=text,
            instructions=play.instructions,
            actions=play.actions,
            tools=play.tools,
            **fields,
        )


def make_app(settings: PlaySettings, sessions: int, token: str | None) -> ASGIApp:
    tag = settings.only_tag()
    pool_of = functools.cache(functools.partial(EnvPool, tag, settings.envs[tag]))

    def start(split: Split) -> DirectPlay:
        return DirectPlay(pool_of(split), settings.turn)

    start("train").close()  # A bad setting is an error now, and not for the first client.
    factory = functools.partial(_Served, start, current_user_code())
    app = create_fastapi_app(factory, RagenvAction, RagenvObservation, max_concurrent_envs=sessions)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else refusal_of(Headers(scope=scope), token)
        if refusal is None:
            await app(scope, receive, send)
        else:
            await PlainTextResponse(refusal.detail, refusal.status_code)(scope, receive, send)

    return guarded
