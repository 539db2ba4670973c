"""Serves one of ragenv's environments in OpenEnv's protocol, with OpenEnv's own server."""

import contextlib
import functools
import json
import uuid
from collections.abc import Sequence
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import Field
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ragenv.chat.message import images_in
from ragenv.config.play import PlaySettings
from ragenv.images import Image
from ragenv.rollout.episode import Ending
from ragenv.rollout.game import Game
from ragenv.rollout.pool import EnvPool
from ragenv.server.app import refusal_of
from ragenv.splits import SPLITS, Split
from ragenv.user.code import UserCode, current_user_code


class RagenvAction(Action):  # type: ignore[misc]
    action: str = Field(description="One action, a tool call as JSON, or the final answer")


class RagenvObservation(Observation):  # type: ignore[misc]
    text: str = Field(description="What the player sees")
    images: list[str] = Field(default=[], description="The images that it sees, as files in base64")
    instructions: str = Field(default="", description="The goal and the rules")
    actions: list[str] | None = Field(default=None, description="The actions open now, if listed")
    tools: list[dict[str, Any]] | None = Field(default=None, description="The tools' schemas")


class _Served(Environment):  # type: ignore[misc]
    """One session. The server makes one for each client."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, settings: PlaySettings, user_code: UserCode) -> None:
        super().__init__()
        self._settings, self._user_code = settings, user_code
        self._pools: dict[Split, EnvPool] = {}
        """The session's own, as an environment may work only in the thread that made it."""
        self._game: Game | None = None
        self._state = State()

    @property
    def state(self) -> State:
        return self._state

    def reset(
        self, seed: int | None = None, episode_id: str | None = None, split: Split = "train"
    ) -> RagenvObservation:
        if split not in SPLITS:
            raise ValueError("split must be train, val or test.")
        self._close_game()
        with self._user_code.active():
            if split not in self._pools:
                self._pools[split] = _pool(self._settings, split)
            game = Game.stepwise(self._pools[split], self._settings.turn)
            game.reset(seed)
        self._game = game
        self._state = State(episode_id=episode_id or uuid.uuid4().hex)
        text, images = game.text, game.images
        if game.messages:
            text = "\n\n".join(message.text for message in game.messages)
            images = images_in(game.messages)
        return _observation(game, text, images, metadata={"task_id": game.task_id})

    def step(self, action: RagenvAction, timeout_s: float | None = None) -> RagenvObservation:
        if (game := self._game) is None:
            raise ValueError(
                "Reset first. Only a WebSocket session keeps its episode between calls."
            )
        was_over = game.ending is not None
        with self._user_code.active():
            reward = game.act(action.action)
        self._state.step_count += 1
        metadata: dict[str, Any] = {
            "success": game.success,
            "truncated": game.ending not in (None, Ending.TERMINATED),
            "metrics": game.metrics,
        }
        if not was_over:
            metadata["valid"] = bool(game.outcome.valid)
            metadata["effective"] = bool(game.outcome.effective)
            metadata["format_penalty"] = game.outcome.penalty
        done = game.ending is not None
        return _observation(
            game, game.text, game.images, reward=reward, done=done, metadata=metadata
        )

    def close(self) -> None:
        self._close_game()
        for pool in self._pools.values():
            pool.close()

    def _close_game(self) -> None:
        game, self._game = self._game, None
        if game is not None:
            game.close()


def _observation(
    game: Game, text: str, images: Sequence[Image], **fields: Any
) -> RagenvObservation:
    return RagenvObservation(
        text=text,
        images=[image.to_base64() for image in images],
        instructions=game.instructions,
        actions=None if game.actions is None else list(game.actions),
        tools=None if game.tools is None else list(map(json.loads, game.tools)),
        **fields,
    )


def _pool(settings: PlaySettings, split: Split) -> EnvPool:
    tag = settings.only_tag()
    return EnvPool(tag, settings.envs[tag], split)


def make_app(settings: PlaySettings, sessions: int, token: str | None) -> ASGIApp:
    # A bad setting is an error now, and not for the first client.
    with contextlib.closing(_pool(settings, "train")) as pool:
        pool.refuse_self_play()
    factory = functools.partial(_Served, settings, current_user_code())
    app = create_fastapi_app(factory, RagenvAction, RagenvObservation, max_concurrent_envs=sessions)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else refusal_of(Headers(scope=scope), token)
        if refusal is None:
            await app(scope, receive, send)
        else:
            await PlainTextResponse(refusal.detail, refusal.status_code)(scope, receive, send)

    return guarded
