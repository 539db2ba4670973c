"""OpenEnv both ways, with its real classes. `test_openenv.py` runs this where it is installed."""

import contextlib
import json
import socket
import threading
import uuid
from typing import Any

import gymnasium as gym
import pytest
import uvicorn
from fastmcp import FastMCP
from mcp.types import ImageContent
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.generic_client import GenericEnvClient

import ragenv
from ragenv import UsageError
from ragenv.config.resolve import play_settings
from ragenv.rollout.contract import read_observation
from ragenv.server.openenv_app import make_app
from tests.pictures import noise
from tests.runs import call_train
from tests.same_moves import CASES, settings_for
from tests.servers import ask, tool_server


@pytest.fixture(scope="module")
def sokoban():
    with tool_server("--env", "sokoban", "--protocol", "openenv", RAGENV_TOOL_TOKEN="t") as (
        url,
        _,
    ):
        yield url


def test_openenvs_client_plays_our_sokoban(sokoban):
    local = gym.make("ragenv/Sokoban-v0", split="val")
    with GenericEnvClient(sokoban, headers={"Authorization": "Bearer t"}).sync() as client:
        result = client.reset(seed=3, split="val")
        assert result.observation["text"] == local.reset(seed=3)[0]
        assert result.observation["actions"] == ["Up", "Down", "Left", "Right"]
        for action in local.unwrapped.solve():
            result = client.step({"action": action})
            assert (result.observation["text"], result.reward, result.done) == local.step(action)[
                :3
            ]
        assert result.metadata["success"] and client.step({"action": "Up"}).reward == 0
    with pytest.raises(ConnectionError), GenericEnvClient(sokoban).sync() as client:
        client.reset()


def test_our_own_server_keeps_its_tasks_splits_and_limit(sokoban, monkeypatch):
    monkeypatch.setenv("TOKEN", "t")
    settings = {"options": {"url": sokoban, "token_variable": "TOKEN"}}
    given = {"policy": "random", "episodes": 4, "baselines": False}
    remote = ragenv.evaluate(env="openenv", settings=settings, **given)
    local = ragenv.evaluate(
        env="sokoban", settings={"turn": {"max_turns": 20, "max_actions": 1}}, **given
    )
    for ours, theirs in zip(local.episodes, remote.episodes, strict=True):
        assert (ours.task_id, ours.score, ours.instructions) == (
            theirs.task_id,
            theirs.score,
            theirs.instructions,
        )


class Word(Action):
    message: str


class Pair(Action):
    a: int
    b: int


class Echo(Observation):
    echoed: str
    length: int = 0


class Counting(Environment):
    """Pays for a long message, and ends after two."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None):
        self.steps = 0
        return Echo(echoed=f"Say {seed}")

    def step(self, action, timeout_s=None):
        if getattr(action, "b", 0) < 0:
            raise ValueError("b must not be negative")
        self.steps += 1
        text = getattr(action, "message", None) or str(getattr(action, "a", ""))
        return Echo(echoed=text[:9], length=len(text), reward=len(text) / 10, done=self.steps == 2)


def serving(action, sessions, kind=Counting, observation=Echo):
    return running(create_fastapi_app(kind, action, observation, max_concurrent_envs=sessions))


@contextlib.contextmanager
def running(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.parametrize(("env", "moves", "score", "wins"), CASES.values(), ids=CASES)
def test_our_server_pays_what_training_does(env, moves, score, wins):
    with (
        running(make_app(settings_for(env, moves), 2, None)) as url,
        GenericEnvClient(url).sync() as client,
    ):
        client.reset(seed=0)
        results = [client.step({"action": move}) for move in moves]
    assert sum(result.reward for result in results) == score
    assert [result.done for result in results] == [False] * (len(moves) - 1) + [True]
    assert results[-1].metadata["success"] == wins


def test_our_client_does_not_pay_our_servers_format_penalty_as_well_as_its_own():
    with running(make_app(settings_for("Sums", []), 2, None)) as url:
        env = gym.make("ragenv/OpenEnv-v0", url=url)
        env.reset(seed=0)
        _, reward, _, _, info = env.step('{"name": "abacus", "arguments": {}}')
        env.close()
    assert (reward, info["valid"]) == (0, False)


def test_we_train_on_their_server_although_it_has_few_sessions(tmp_path):
    with serving(Word, sessions=3) as url:
        settings = {
            "options.url": url,
            "context": {"dialect": "bare", "max_reply_tokens": 400},
            "turn.max_turns": 3,
        }
        result = call_train(
            tmp_path,
            settings | {"val.groups": 1, "context.stop_strings": ["e"]},
            env="openenv",
            model="micro",
            steps=1,
        )
        assert ask(url, route="/health")[0] == 200
    row = result.metrics[1]
    assert (row["train/episodes"], row["train/errors"]) == (8, 0)
    assert row["logprob_gap"] < 1e-4 and row["policy/grad_norm"] > 0 and row["train/score"] > 0


def test_an_action_with_several_fields_is_json():
    with serving(Pair, sessions=1) as url:
        env = gym.make("ragenv/OpenEnv-v0", url=url)
        assert (
            env.reset(seed=5)[0] == "echoed: Say 5\nlength: 0"
            and '"a"' in env.unwrapped.instructions
        )
        assert [env.step(bad)[4]["valid"] for bad in ("seven", '{"a": 1}')] == [False, False]
        assert env.step(json.dumps({"a": 123, "b": 0}))[:2] == ("echoed: 123\nlength: 3", 0.3)
        with pytest.raises(ragenv.Outage, match="must not be negative"):
            env.step('{"a": 1, "b": -1}')
        env.close()
        env = gym.make("ragenv/OpenEnv-v0", url=url, on_error="invalid", observation_field="echoed")
        assert env.reset(seed=5)[0] == "Say 5" and not env.step('{"a": 1, "b": -1}')[4]["valid"]
        env.close()
        with pytest.raises(UsageError, match="Did you mean 'echoed'"):
            gym.make("ragenv/OpenEnv-v0", url=url, observation_field="echo")
    with pytest.raises(UsageError, match="is no OpenEnv server"):
        gym.make("ragenv/OpenEnv-v0", url=f"{url}/gone")


class Questions(Counting):
    """`kind` says what decides the question."""

    def reset(self, seed=None, episode_id=None, split=None, kind="constant"):
        super().reset()
        about = {"constant": 0, "random": uuid.uuid4(), "seed": seed % 60, "split": (split, seed)}
        return Echo(echoed=f"Question {about[kind]}")


def questions(url, split, kind, **options):
    env = gym.make("ragenv/OpenEnv-v0", url=url, split=split, reset={"kind": kind}, **options)
    with contextlib.closing(env):
        return [env.reset(seed=seed)[0] for seed in range(12)]


def test_a_servers_held_out_tasks_are_never_its_training_tasks():
    with serving(Word, 2, Questions) as url:
        for kind in ("seed", "split"):
            train, val, test = (set(questions(url, s, kind)) for s in ("train", "val", "test"))
            assert len(train | val | test) == len(train) + len(val) + len(test)
        assert len(test) == 12  # A server's own splits are played whole.
        assert questions(url, "val", "seed") == questions(url, "val", "seed")
        for kind, cause in (("constant", "the same first"), ("random", "different first")):
            with pytest.raises(UsageError, match=f"{cause} observation.*options.held_out=false"):
                questions(url, "test", kind)
        assert len(set(questions(url, "test", "constant", held_out=False))) == 1


class Shop(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server = FastMCP("shop")

        @server.tool
        def price(item: str, count: int = 1) -> str:
            """Look up a price."""
            return f"{count} {item}: {3 * count}"

        @server.tool
        def photo() -> ImageContent:
            """Show the shop."""
            return ImageContent(type="image", data=noise(0).to_base64(), mimeType="image/png")

        super().__init__(server)

    def reset(self, seed=None, episode_id=None, **_):
        return Observation(metadata={"question": "What do two pears cost?"})

    def _step_impl(self, action, timeout_s=None, **_):
        raise NotImplementedError


def test_a_server_that_takes_tool_calls_is_an_environment_with_tools():
    with serving(CallToolAction, 1, Shop, CallToolObservation) as url:
        env = gym.make("ragenv/OpenEnv-v0", url=url)
        assert env.reset(seed=0)[0] == "What do two pears cost?"
        tool, _ = env.unwrapped.tools
        assert list(tool["function"]["parameters"]["properties"]) == ["item", "count"]
        call = {"name": "price", "arguments": {"item": "pear", "count": 2}}
        assert env.step(json.dumps(call))[:3] == ("2 pear: 6", 0, False)
        assert read_observation(env.step('{"name": "photo"}')[0]) == ("", (noise(0),))
        text, *_, info = env.step('{"name": "steal"}')
        assert text.startswith("error:") and not info["effective"]
        assert not env.step('{"name": ')[4]["valid"]
        assert env.step("They cost 6.")[2]
        env.close()


def test_images_pass_through_our_server_and_our_client():
    settings = play_settings("sokoban", {"options": {"observation": "image"}})
    local = gym.make("ragenv/Sokoban-v0", observation="image", split="train")
    with running(make_app(settings, 2, None)) as url:
        remote = gym.make("ragenv/OpenEnv-v0", url=url)
        seen = [[env.reset(seed=3)[0]] for env in (local, remote)]
        for action in local.unwrapped.solve():
            for env, observations in zip((local, remote), seen, strict=True):
                observations.append(env.step(action)[0])
        remote.close()
    ours, theirs = (list(map(read_observation, observations)) for observations in seen)
    assert ours == theirs and len(set(ours)) == len(ours)


class Screen(Observation):
    goal: str = "Click."
    screenshot: Any


class Screens(Counting):
    def reset(self, seed=None, episode_id=None, form="base64"):
        data, pixels = noise(seed).to_base64(), noise(seed).pixels.tolist()
        forms = {"base64": data, "urls": [f"data:image/png;base64,{data}"], "pixels": pixels}
        return Screen(screenshot=(forms | {"arrays": [pixels], "damaged": data[:80]})[form])


def test_another_servers_images_are_shown_or_refused():
    def start(seed=0, form="base64", **options):
        env = gym.make("ragenv/OpenEnv-v0", url=url, reset={"form": form}, **options)
        with contextlib.closing(env):
            observation, info = env.reset(seed=seed)
        return read_observation(observation), info["task_id"]

    with serving(Word, 2, Screens, Screen) as url:
        for form in ("base64", "urls", "pixels", "arrays"):
            assert start(form=form, image_field="screenshot")[0] == ("Click.", (noise(0),))
        assert start(0, image_field="screenshot")[1] != start(1, image_field="screenshot")[1]
        assert start(observation_field="goal")[0] == ("Click.", ())
        with pytest.raises(UsageError, match=r"options\.image_field"):
            start()
        with pytest.raises(ragenv.Outage, match="image that cannot be read"):
            start(form="damaged", image_field="screenshot")
