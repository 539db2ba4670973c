"""The HTTP client, against a stand-in for vLLM's server."""

import asyncio
import contextlib
import json
import threading
import time

import pytest

from ragenv import Outage
from ragenv.rollout import Request, Sampling
from ragenv_train.samplers.vllm_server import VllmServer
from tests.models import run_settings
from tests.servers import stand_in

REQUEST = Request((5, 6), max_tokens=1, sampling=Sampling(), seed=0, end_ids=frozenset())
COMPLETION = 200, {"choices": [{"token_ids": [7], "logprobs": {"token_logprobs": [-0.5]}}]}


@contextlib.contextmanager
def client_of(complete, tokenizer, *overrides):
    """`complete(headers)` answers the requests for completions."""

    def answer(method, path, headers, body):
        if path == "/v1/completions":
            return complete(headers)
        tokens = tokenizer.encode(json.loads(body)["prompt"]) if path == "/tokenize" else []
        return 200, {"data": [{"id": "tiny"}], "tokens": tokens}

    with stand_in(answer) as url:
        settings = run_settings(f"sampler.url={url}", *overrides)
        with contextlib.closing(VllmServer(settings, tokenizer)) as client:
            yield client


def test_requests_run_together_and_carry_the_key(tokenizer, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    all_arrived = threading.Barrier(3, timeout=20)

    def complete(headers):
        all_arrived.wait()
        return COMPLETION if headers["Authorization"] == "Bearer key" else (401, {})

    async def three(client):
        return await asyncio.gather(*(client.sample(REQUEST) for _ in range(3)))

    with client_of(complete, tokenizer) as client:
        replies = asyncio.run(three(client))
    assert [(reply.ids, reply.logprobs) for reply in replies] == [((7,), (-0.5,))] * 3


def test_the_key_is_neither_shown_nor_redirected(tokenizer, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")

    def complete(headers):
        return 307, headers["Authorization"].encode(), {"Location": "/elsewhere"}

    with (
        client_of(complete, tokenizer) as client,
        pytest.raises(Outage, match=r"307: Bearer \[key"),
    ):
        asyncio.run(client.sample(REQUEST))


@pytest.mark.parametrize(
    ("complete", "seconds", "cause"),
    [
        (lambda _: (500, b"no memory"), 20, "answered 500: no memory"),
        (lambda _: (200, b"<html>"), 20, "did not answer with a JSON object: <html>"),
        (lambda _: None, 20, "did not answer.*Server disconnected"),
        (lambda _: time.sleep(0.5), 0.05, "timed out after 0.05 seconds"),
    ],
)
def test_a_failed_request_is_an_outage(tokenizer, complete, seconds, cause):
    server = client_of(complete, tokenizer, f"sampler.seconds={seconds}")
    with server as client, pytest.raises(Outage, match=cause):
        asyncio.run(client.sample(REQUEST))
