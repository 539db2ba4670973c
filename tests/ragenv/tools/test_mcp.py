"""Real MCP servers, built with the official SDK."""

import gc
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import pytest

from ragenv import Outage, UsageError
from tests.own_agents import write_rows
from tests.ragenv.endpoint.test_agents import has_ended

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
    entry = {"mcp": [sys.executable, "-c", SERVER], "variables": ["SHOWN"]}
    envs = [make(tmp_path, **entry) for _ in range(8)]
    assert envs[0].unwrapped.tools[0]["function"]["description"] == "Divides."
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda env, n: use(env, "divide", a=6 * n, b=3), envs, range(8))
    assert list(results) == [str(2 * n) for n in range(8)]
    assert use(envs[0], "divide", a=1, b=0).startswith("error: ")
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
        with pytest.raises(UsageError, match="cannot be used"):
            make(tmp_path, mcp=url)
    finally:
        server.kill()
        server.wait()
    with pytest.raises(Outage):
        use(env, "divide", a=6, b=3)
    with pytest.raises(UsageError, match="cannot be used"):
        make(tmp_path, mcp=url)


@pytest.mark.parametrize("command", ["no-such-program", "true", "sleep 30"])
def test_a_program_that_is_no_server_is_refused(tmp_path, command):
    with pytest.raises(UsageError, match=f"The MCP server {command} cannot be used"):
        make(tmp_path, mcp=command, seconds=0.2)
