"""Agents in a process that has few files to open, or that is killed."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.own_agents import has_ended

FEW_FILES = """
import asyncio, json, resource, ssl, openai, ragenv

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 128))
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
never_closed = []

async def given_client(task, client):
    chat = [{"role": "user", "content": "Hi"}]
    calls = [client.chat.completions.create(model="m", messages=chat) for _ in range(5)]
    return len(await asyncio.gather(*calls)) == 5

async def own_client(task, client):
    http = openai.DefaultAsyncHttpxClient(verify=NO_TLS)
    own = openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key, http_client=http)
    never_closed.append(own)
    return await given_client(task, own)

for agent, more in ((own_client, {}), (given_client, {"options.concurrency": 24})):
    settings = {"options.columns.solution": "reply", "turn.max_turns": 5, **more}
    result = ragenv.evaluate(agent=agent, dataset="rows.json", policy="oracle", episodes=24, settings=settings)
    print(sum(episode.success for episode in result.episodes))
"""

HANGS = "setsid sleep 90 & apart=$!; sleep 0.2; (sleep 90 & echo $$ $apart $! > pids); sleep 90"
STARTS_A_CHILD = f"""
import subprocess
def agent(task, client):
    subprocess.run({HANGS!r}, shell=True, start_new_session=True)
"""


@pytest.fixture(autouse=True)
def rows(tmp_path):
    rows = [{"question": f"Task {n}", "reply": "Yes"} for n in range(400)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))


def test_no_episode_is_lost_for_lack_of_open_files(tmp_path):
    command = [sys.executable, "-c", FEW_FILES]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["24", "24"], done.stderr[-2000:]
    assert "Traceback" not in done.stderr and "only 5 agents play at once" in done.stderr


@pytest.mark.parametrize(
    "agent",
    [["--agent-command", f"sh -c '{HANGS}'"], ["--agent", "mine.py:agent"]],
    ids=lambda a: a[0],
)
def test_an_agents_processes_end_quietly_when_ragenv_is_killed(tmp_path, agent):
    (tmp_path / "mine.py").write_text(STARTS_A_CHILD)
    os.mkfifo(tmp_path / "pids")
    command = [sys.executable, "-m", "ragenv", "eval", *agent, "--dataset", "rows.json"]
    command += ["--policy", "oracle", "--episodes", "1", "options.columns.solution=reply"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as ragenv:
        read = subprocess.run(["cat", "pids"], cwd=tmp_path, capture_output=True, timeout=60)
        os.killpg(ragenv.pid, signal.SIGKILL)
        assert [has_ended(int(pid)) for pid in read.stdout.split()] == [True] * 3
        assert "Traceback" not in ragenv.stderr.read()


LEAVES_A_CHILD = """
import subprocess, ragenv

def start():
    print(subprocess.Popen(["sleep", "90"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid)

def agent(task, client):
    start()
    return len(client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}]).choices)

settings = {"options.columns.solution": "reply"}
ragenv.evaluate(agent=agent, dataset="rows.json", policy="oracle", episodes=1, settings=settings)
start()
"""


def test_what_a_function_left_running_ends_with_ragenv_and_a_later_process_does_not(tmp_path):
    command = [
        sys.executable,
        "-c",
        LEAVES_A_CHILD,
    ]  # The watcher holds standard error until it ends.
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    agents, users = map(int, done.stdout.split())
    later = psutil.Process(users)
    status = later.status()
    later.kill()
    assert has_ended(agents) and status == psutil.STATUS_SLEEPING
