"""The limits of the HTTP client. The tests of its users cover keys, redirects and retries."""

import asyncio
import gzip
import itertools
from types import SimpleNamespace

import pytest

from ragenv.runtime import http
from ragenv.runtime.http import HttpClient, HttpError, NotSent
from tests.servers import stand_in


@pytest.fixture(params=["sync", "async"])
def get(request):
    def get(url):
        client = HttpClient(url, "The server", {}, seconds=20)
        return client.request("/") if request.param == "sync" else asyncio.run(client.arequest("/"))

    return get


@pytest.mark.parametrize(
    "reply", [(b"x" * 2000, {}), (gzip.compress(b"x" * 2000), {"Content-Encoding": "gzip"})]
)
def test_an_answer_that_is_too_large_is_refused(get, monkeypatch, reply):
    with stand_in(lambda *_: (200, *reply)) as url:
        assert get(url).text == "x" * 2000
        monkeypatch.setattr(http, "_MAX_ANSWER_BYTES", 1999)
        with pytest.raises(HttpError, match="sent more than"):
            get(url)


def test_the_time_limit_is_for_the_whole_answer(get, monkeypatch):
    monkeypatch.setattr(http, "time", SimpleNamespace(monotonic=itertools.count(step=15).__next__))
    with stand_in(lambda *_: (200, b"x" * 10**6)) as url, pytest.raises(HttpError, match="timed"):
        get(url)


def test_only_a_request_that_never_left_counts_as_not_sent(get):
    with stand_in(lambda *_: None) as url, pytest.raises(HttpError) as hung_up:
        get(url)
    assert not isinstance(hung_up.value, NotSent)
    with pytest.raises(NotSent):
        get(url)


def test_the_users_own_server_is_never_reached_through_a_proxy(get, monkeypatch):
    with stand_in(lambda *_: (200, b"proxy")) as proxy, stand_in(lambda *_: (200, b"own")) as url:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setattr(http, "is_loopback", lambda _: False)
        assert get(url).text == "own"
