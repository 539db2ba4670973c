"""Real MCP servers, built with the official SDK."""

import asyncio
import contextlib
import gc
import json
import socket
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import pytest
import uvicorn
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError
from starlette.responses import JSONResponse

from ragenv import Outage, UsageError
from ragenv.images import Image
from tests.own_agents import write_rows
from tests.pictures import noise
from tests.ragenv.endpoint.test_agents import has_ended
from tests.servers import stand_in

SERVER = '''
import os, socket, sys
from mcp.server.mcpserver import MCPServer
server = MCPServer("test", log_level="CRITICAL")

@server.tool()
def divide(a: int, b: int) -> int:
    """Divides."""
    return a // b

@server.tool()
def about() -> str:
    return f"{os.getpid()} {os.environ.get('SHOWN')} {os.environ.get('SECRET')}"

@server.tool()
def words(text: str) -> list[str]:
    return text.split()

@server.tool()
def crash() -> str:
    os._exit(1)

if sys.argv[1:]:
    import uvicorn
    from starlette.responses import Response
    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        is_let_in = dict(scope.get("headers", ())).get(b"authorization") == b"Bearer right"
        answer = app if is_let_in or scope["type"] != "http" else Response(status_code=401)
        await answer(scope, receive, send)

    config = uvicorn.Config(guarded, log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
'''


def make(tmp_path, **entry):
    env = gym.make("ragenv/QA-v0", dataset=write_rows(tmp_path / "rows.jsonl"), tools=[entry])
    env.reset(seed=0)
    return env


def use(env, name, **arguments):
    return env.step(json.dumps({"name": name, "arguments": arguments}))[0]


def test_over_stdio(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOWN", "yes")
    monkeypatch.setenv("SECRET", "key")
    monkeypatch.setenv("ITS_KEY", "the-key-of-the-server")
    entry = {"mcp": [sys.executable, "-c", SERVER], "variables": ["SHOWN", "ITS_KEY"]}
    envs = [make(tmp_path, **entry) for _ in range(8)]
    assert envs[0].unwrapped.tools[0]["function"]["description"] == "Divides."
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda env, n: use(env, "divide", a=6 * n, b=3), envs, range(8))
    assert list(results) == [str(2 * n) for n in range(8)]
    assert use(envs[0], "divide", a=1, b=0).startswith("error: ")
    assert use(envs[0], "words", text="1 the-key-of-the-server") == "1\n[key]"
    [about] = {use(env, "about") for env in envs}
    assert about.endswith(" yes None")
    with pytest.raises(Outage, match=r"(?s)MCP server .* failed"):
        use(envs[0], "crash")
    pid = int(use(envs[1], "about").split()[0])
    del envs
    gc.collect()
    assert pid != int(about.split()[0]) and has_ended(pid)


def test_over_http(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "right")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        command = [sys.executable, "-c", SERVER, str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()])
    try:
        env = make(tmp_path, mcp=url, only=["divide"], token_variable="TOKEN")
        assert use(env, "divide", a=6, b=3) == "2" and len(env.unwrapped.tools) == 1
        with pytest.raises(UsageError, match="NO_SUCH_TOKEN is not set"):
            make(tmp_path, mcp=url, token_variable="NO_SUCH_TOKEN")
        with pytest.raises(UsageError, match="Did you mean 'divide'"):
            make(tmp_path, mcp=url, only=["divid"], token_variable="TOKEN")
        with pytest.raises(UsageError, match=r"cannot be used.*HTTP status 401"):
            make(tmp_path, mcp=url)
    finally:
        server.kill()
        server.wait()
    with pytest.raises(Outage):
        use(env, "divide", a=6, b=3)
    with pytest.raises(UsageError, match="cannot be used"):
        make(tmp_path, mcp=url)


def text(words):
    return {"type": "text", "text": words}


async def list_tools(context, parameters):
    counted = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    return {
        "tools": [
            {"name": "act", "inputSchema": {"type": "object", "properties": {"result": True}}},
            {"name": "count", "inputSchema": {"type": "object"}, "outputSchema": counted},
        ]
    }


@contextlib.contextmanager
def legacy_server():
    """A server with sessions, in this process. A call's arguments say what it does.

    Sessions in `lost` get 404, and the statuses in `statuses` are sent in place of the next answers.
    """
    state = types.SimpleNamespace(sessions=[], lost=set(), statuses=[], calls=0)

    async def call_tool(context, parameters):
        state.calls += 1
        given = parameters.arguments
        await asyncio.sleep(given.get("sleep", 0))
        if "code" in given:
            raise MCPError(given["code"], "No such city")
        return given["result"]

    server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
    app = server.streamable_http_app()

    async def gateway(scope, receive, send):
        headers, answer = dict(scope.get("headers", ())), app
        session = headers.get(b"mcp-session-id")
        if session and session not in state.sessions:
            state.sessions.append(session)
        if session in state.lost:
            answer = JSONResponse({}, 404)
        elif headers.get(b"mcp-protocol-version", b"") >= b"2026":
            answer = JSONResponse({}, 400)
        elif state.statuses and scope.get("method") == "POST":
            answer = JSONResponse({}, state.statuses.pop())
        await answer(scope, receive, send)

    config = uvicorn.Config(gateway, log_config=None, timeout_graceful_shutdown=0)
    web = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        state.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        thread = threading.Thread(target=web.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield state
        finally:
            web.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def server():
    with legacy_server() as state:
        yield state


@pytest.fixture(scope="module")
def env(server, tmp_path_factory):
    return make(tmp_path_factory.mktemp("mcp"), mcp=server.url)


LINK = {"type": "resource_link", "uri": "file:///a.txt", "name": "a.txt", "description": "Notes"}
SOUND = {"type": "audio", "data": "AA==", "mimeType": "audio/wav"}
EMBEDDED = {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "Inside"}}


@pytest.mark.parametrize(
    ("name", "arguments", "shown"),
    [
        ("act", {"result": {"content": [LINK, EMBEDDED]}}, "[a.txt](file:///a.txt): Notes\nInside"),
        ("act", {"result": {"content": [SOUND]}}, "[audio, which cannot be shown as text]"),
        ("count", {"result": {"content": [text("Done")], "structuredContent": {"n": 1}}}, 'Done\n{"n": 1}'),
        ("count", {"result": {"content": [text('{"n":1}')], "structuredContent": {"n": 1}}}, '{"n":1}'),
    ],
)  # fmt: skip
def test_every_kind_of_content_is_shown(env, name, arguments, shown):
    env.reset(seed=0)
    assert use(env, name, **arguments) == shown


def test_images_are_shown_unless_they_are_turned_off(server, env, tmp_path):
    files = [noise(seed, 4, 4).to_base64() for seed in (0, 1)]
    image = {"type": "image", "data": files[0], "mimeType": "image/png"}
    blob = {"uri": "file:///a.png", "blob": files[1], "mimeType": "image/png"}
    damaged = image | {"data": "AA=="}
    content = [text("Page"), image, {"type": "resource", "resource": blob}, damaged]
    env.reset(seed=0)
    shown = use(env, "act", result={"content": content})
    assert shown["text"].startswith("Page\n[image, which cannot be shown: The image is in none")
    assert list(map(Image.of, shown["image"])) == [noise(0, 4, 4), noise(1, 4, 4)]

    blind = make(tmp_path, mcp=server.url, images=False)
    blind.reset(seed=0)
    shown = use(blind, "act", result={"content": content[:2]})
    assert shown == "Page\n[image, which cannot be shown as text]"


@pytest.mark.parametrize(
    ("name", "arguments", "shown"),
    [
        ("count", {"result": {"content": [], "structuredContent": {"n": "x"}}}, "not of type 'integer'"),
        ("count", {"result": {"content": [text("Three")]}}, "Three"),
        ("act", {"code": -32000}, "No such city"),
        ("act", {"code": -32001}, "No such city"),
        ("act", {"code": -32602}, "No such city"),
        ("act", {}, "Internal server error"),  # The handler raises KeyError.
        ("act", {"result": {"content": [{"type": "smell"}]}}, "invalid result"),
        ("act", {"result": json.loads("[" * 220 + "]" * 220)}, "too deeply nested"),
    ],
)  # fmt: skip
def test_a_bad_answer_is_an_observation_and_the_session_lives(server, env, name, arguments, shown):
    env.reset(seed=0)
    sessions = list(server.sessions)
    observation = use(env, name, **arguments)
    assert observation.startswith("error") and shown in observation
    assert use(env, "act", result={"content": [text("Alive")]}) == "Alive"
    assert server.sessions == sessions


def test_a_lost_session_is_replaced_and_each_call_runs_once(server, tmp_path):
    envs = [make(tmp_path, mcp=server.url) for _ in range(6)]
    server.lost.update(server.sessions)
    sessions, calls = len(server.sessions), server.calls
    with ThreadPoolExecutor(6) as threads:
        shown = threads.map(lambda env: use(env, "act", result={"content": [text("A")]}), envs)
    assert list(shown) == ["A"] * 6
    assert (len(server.sessions), server.calls) == (sessions + 1, calls + 6)


@pytest.mark.parametrize("status", [401, 429, 500, 503])
def test_a_gateways_failure_is_not_blamed_on_the_model(server, env, status):
    env.reset(seed=0)
    sessions = list(server.sessions)
    server.statuses.append(status)
    with pytest.raises(Outage, match=f"HTTP status {status}"):
        use(env, "act")
    assert use(env, "act", result={"content": [text("A")]}) == "A" and server.sessions == sessions


def test_a_timeout_starts_a_new_session_and_no_key_is_shown_or_proxied(
    server, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOKEN", "the-secret-token")
    with stand_in(lambda *_: (502, {})) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        env = make(tmp_path, mcp=f"{server.url}?key=secret", token_variable="TOKEN", seconds=2)
        sessions = len(server.sessions)
        with pytest.raises(Outage, match="/mcp failed"):
            use(env, "act", sleep=60)
        assert use(env, "act", result={"content": [text("the-secret-token")]}) == "[key]"
    assert len(server.sessions) == sessions + 1


@pytest.mark.parametrize("command", ["no-such-program", "true", "sleep 30"])
def test_a_program_that_is_no_server_is_refused(tmp_path, command):
    with pytest.raises(UsageError, match=f"The MCP server {command} cannot be used"):
        make(tmp_path, mcp=command, seconds=0.2)
