import json
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import gymnasium as gym
import pytest

from ragenv import Outage, UsageError
from ragenv.chat.calls import write_call
from ragenv.cli import main
from ragenv.server.episodes import EpisodeStore
from ragenv.tools.calculator import Calculator
from tests.servers import ask, stand_in, tool_server

COUNT = write_call("python", {"code": "n = globals().get('n', 0) + 1; print(n)"})


@pytest.fixture(scope="module")
def url():
    with tool_server("sandbox.persistent=true") as (url, _):
        yield url


def remote(url, **settings):
    env = gym.make("ragenv/Calculator-v0", tools="python", tool_server={"url": url, **settings})
    env.reset(seed=0)
    return env


def test_the_protocol(url):
    actions = [
        "```python\nprint(6*7)\n```",
        "```python\nx = input()\n```\n```python\nprint(x)\n```\n```output",
        "<python>print(42)</python>",
        'So.<tool_call>{"name": "calculator", "arguments": {"expression": "6*7"}}</tool_call>',
        "```py\n1/0\n```",
        "Nothing.",
    ]
    body = {"trajectory_ids": list("abcdef"), "actions": actions, "is_last_step": [True] * 6}
    _, reply = ask(url, body | {"extra_fields": [{"stdin": "42"}] * 6})
    *plain, failed, invalid = reply["observations"]
    assert plain == ["\n```result\n42\n```\n", "\n42\n```\n", "\n<result>\n42\n</result>\n", "42"]
    assert "ZeroDivisionError" in failed["obs"]
    assert (invalid["obs"], invalid["available_tools"]) == ("", ["python", "calculator"])
    assert (reply["dones"], reply["valids"]) == ([False] * 6, [True] * 5 + [False])
    _, closed = ask(url, {"trajectory_ids": ["a"], "actions": [""], "finish": [True]})
    assert (closed["observations"], closed["dones"], closed["valids"]) == ([""], [True], [True])
    assert ask(url, route="/health")[1]["status"] == "healthy"


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        ({"trajectory_ids": ["a"], "actions": []}, {}, 422),
        ({"trajectory_ids": [], "actions": []}, {}, 422),
        (b"{", {}, 422),
        (b" " * ((16 << 20) + 1), {}, 413),
        ({"trajectory_ids": ["a"], "actions": [""]}, {"Origin": "http://localhost"}, 403),
    ],
    ids=range(5),
)
def test_bad_requests(url, body, headers, status):
    assert ask(url, body, **headers)[0] == status


def test_many_clients_keep_their_own_state_and_leave_none(url):
    def episode(_):
        env = remote(url)
        counts = [env.step(COUNT)[0] for _ in range(3)]
        env.step("Done.")
        return counts

    before = ask(url, route="/metrics")[1]["episodes"]
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(episode, range(16))) == [["1", "2", "3"]] * 16
    assert ask(url, route="/metrics")[1]["episodes"] == before


def test_a_lost_answer_is_asked_for_again_without_a_second_effect(url):
    posts = []

    def lossy(method, path, headers, body):
        reply = ask(url, body or None, path)
        if body:
            posts.append(body)
        return None if body and len(posts) % 2 else reply

    with stand_in(lossy) as proxy:
        env = remote(proxy)
        assert [env.step(COUNT)[0] for _ in range(2)] == ["1", "2"]
    assert len(posts) == 4


def test_a_server_that_dies_or_restarts_is_an_outage():
    with tool_server("sandbox.persistent=true") as (url, process):
        first, second = remote(url, retries=1), remote(url, retries=1)
        assert first.step(COUNT)[0] == second.step(COUNT)[0] == "1"
        process.kill()
    with pytest.raises(Outage, match="did not answer"):
        first.step(COUNT)
    with pytest.raises(UsageError, match="did not answer"):
        remote(url, retries=0)
    with tool_server("sandbox.persistent=true", port=urlsplit(url).port):
        with pytest.raises(Outage, match="state is gone"):
            second.step(COUNT)
        second.reset()
        assert second.step(COUNT)[0] == "1"


def test_a_server_of_verl_tools_kind_gets_code_in_its_form_and_no_repeats():
    posts = []

    def answer(method, path, headers, body):
        if not body:
            return 200, {"status": "healthy", "tools": ["python_code"]}
        posts.append(json.loads(body))
        observation = {"obs": "\n<result>\n42\n</result>\n", "reward": 0.5}
        return (
            (200, {"observations": [observation], "dones": [False], "valids": [True]})
            if len(posts) == 1
            else None
        )

    with stand_in(answer) as url:
        env, call = remote(url), write_call("python", {"code": "print(42)"})
        assert env.step(call)[:2] == ("42", 0.5)
        with pytest.raises(Outage):
            env.step(call)
        env.close()
    assert [post["actions"] for post in posts] == [["<python>print(42)</python>"]] * 2 + [[""]]
    assert posts[-1]["finish"] == posts[-1]["is_last_step"] == [True]


def test_a_token_is_demanded(monkeypatch, capsys):
    monkeypatch.delenv("RAGENV_TOOL_TOKEN", raising=False)
    assert main(["serve", "--host", "0.0.0.0"]) == 2  # Refused before anything is bound.
    assert "RAGENV_TOOL_TOKEN" in capsys.readouterr().err
    with tool_server(RAGENV_TOOL_TOKEN="sesame") as (url, _):
        with pytest.raises(UsageError, match=r"401.*RAGENV_TOOL_TOKEN"):
            remote(url)
        monkeypatch.setenv("RAGENV_TOOL_TOKEN", "sesame")
        assert remote(url).step(COUNT)[0] == "1"


def test_abandoned_episodes_expire():
    episodes = EpisodeStore([Calculator()], 600)
    episodes.answer("a", "", {})
    episodes.expire(600)
    assert len(episodes) == 1
    with tool_server("--expire", "1") as (url, _):
        remote(url).step(COUNT)
        for _ in range(300):
            if (counts := ask(url, route="/metrics")[1])["expired"]:
                break
            time.sleep(0.1)
    assert (counts["expired"], counts["episodes"]) == (1, 0)


@pytest.mark.parametrize(
    ("output", "worked"),
    [
        ("Execution timed out after 5 seconds.", False),
        ("Execution blocked: it imports os.", False),
        ('  File "x", line 1\nSyntaxError: invalid syntax', False),
        ("Executions: 3", True),
    ],
)
def test_verl_tools_words_for_a_failed_program(output, worked):
    observation = f"\n<result>\n{output}\n</result>\n"
    reply = {"observations": [observation], "dones": [False], "valids": [True]}
    with stand_in(lambda *_: (200, reply)) as url:
        env = remote(url)
        assert env.step(write_call("python", {"code": "1"}))[4]["effective"] == worked
        env.close()
