"""The client for models behind an API. Any host but loopback exists only as an in-process transport."""

import asyncio
import functools
import json

import httpx
import pytest

from ragenv.api_models.client import ApiClient
from ragenv.api_models.replies import PromptTooLong, says_too_long
from ragenv.config.settings import ApiModel
from ragenv.errors import UsageError
from ragenv.runtime.http import HttpError, is_loopback
from tests.ragenv.evaluation.test_api import completion
from tests.servers import stand_in

OPENAI = {
    "OPENAI_API_KEY": "sk-of-openai",
    "OPENAI_ORG_ID": "org-of-openai",
    "OPENAI_PROJECT_ID": "project-of-openai",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway: gate-of-openai\nX-Team: team-of-openai",
}
ALL_OF_OPENAI = {
    "authorization": "Bearer sk-of-openai",
    "openai-organization": "org-of-openai",
    "openai-project": "project-of-openai",
    "x-gateway": "gate-of-openai",
    "x-team": "team-of-openai",
}
OWN_KEY = "own/secret+key"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    own = {"OWN_KEY": f"{OWN_KEY}\n", "OPENAI_BASE_URL": "https://gateway.test/mine/v1/"}
    for name, value in (OPENAI | own).items():
        monkeypatch.setenv(name, value)


def client(url, **settings):
    model = ApiModel.parse({"url": url, "model": "m", "retries": 0} | settings)
    return ApiClient(model, "The judge", "judge.key_variable")


@pytest.fixture(params=["sync", "async"])
def ask(request):
    def ask(url, fields=(), **settings):
        if request.param == "sync":
            return client(url, **settings).complete(dict(fields))
        return asyncio.run(client(url, **settings).acomplete(dict(fields)))

    return ask


@pytest.mark.parametrize(
    ("url", "settings", "expected"),
    [
        ("https://api.openai.com/v1", {}, ALL_OF_OPENAI),
        ("https://EU.api.openai.com:443/v1/", {}, ALL_OF_OPENAI),
        ("https://gateway.test/mine/v1", {}, ALL_OF_OPENAI),
        ("https://api.openai.com/v1", {"key_variable": None}, {}),
        ("http://api.openai.com/v1", {}, {}),
        ("https://api.openai.com:8443/v1", {}, {}),
        ("https://api.openai.com.other.test/v1", {}, {}),
        ("https://myapi.openai.com/v1", {}, {}),
        ("https://other.test/api.openai.com/v1", {}, {}),
        ("https://gateway.test/theirs/v1", {}, {}),
        ("http://gateway.test/mine/v1", {}, {}),
        ("http://127.0.0.1:8000/v1", {}, {}),
        ("https://other.test/v1", {"key_variable": "OPENAI_API_KEY"}, {}),  # As stored runs have it.
        ("https://other.test/v1", {"key_variable": "OWN_KEY"}, {"authorization": f"Bearer {OWN_KEY}"}),
    ],
)  # fmt: skip
def test_which_secrets_an_address_is_sent(monkeypatch, url, settings, expected):
    def answer(request):
        sent.update(request.headers)
        return httpx.Response(200, json=completion("Hi")[1])

    sent = {}
    in_process = functools.partial(httpx.Client, transport=httpx.MockTransport(answer))
    monkeypatch.setattr(httpx, "Client", in_process)
    assert client(url, **settings).complete({}).text == "Hi"
    assert {k: v for k, v in sent.items() if "of-openai" in v or k == "authorization"} == expected


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_not_followed(ask, status):
    reached = []
    with (
        stand_in(lambda *_: reached.append(1) or completion("Hi")) as target,
        stand_in(lambda *_: (status, {}, {"Location": target})) as url,
        pytest.raises(HttpError, match=f"redirects to {target}"),
    ):
        ask(url, key_variable="OWN_KEY")
    assert not reached


def test_loopback_is_not_proxied_and_another_host_is(ask, monkeypatch):
    with (
        stand_in(lambda *_: completion("proxy")) as proxy,
        stand_in(lambda *_: completion("direct")) as url,
    ):
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy)
        monkeypatch.setenv("no_proxy", "")
        assert ask(url).text == ask(url.replace("127.0.0.1", "localhost")).text == "direct"
        monkeypatch.setattr("ragenv.runtime.http.is_loopback", lambda _: False)
        assert ask(url).text == "proxy"


def test_the_names_of_this_machine():
    own = [
        "LOCALHOST.",
        "a.localhost",
        "127.8.0.1",
        "127.1",
        "0.0.0.0",
        "[::1]",
        "[::ffff:127.0.0.1]",
    ]
    others = ["localhost.other.test", "127.0.0.1.other.test", "192.0.2.1", "[2001:db8::1]"]
    assert [host for host in own + others if is_loopback(f"http://{host}:80/v1")] == own


@pytest.mark.parametrize(
    "reply",
    [
        (401, {"error": f"Wrong key {OWN_KEY}"}),
        (500, ("x" * 595 + OWN_KEY).encode()),
        (400, json.dumps([OWN_KEY]).replace("+", "\\u002b").encode()),
        (200, {"echo": OWN_KEY}),
        (307, {}, {"Location": f"/{OWN_KEY}"}),
    ],
)
def test_no_error_holds_the_key(reply):
    with stand_in(lambda *_: reply) as url, pytest.raises(HttpError) as caught:
        client(url, key_variable="OWN_KEY").complete({})
    assert "[key]" in str(caught.value) and "own/" not in str(caught.value)


def test_a_reply_loses_the_key_but_no_word(monkeypatch):
    call = {"function": {"name": "f", "arguments": json.dumps([OWN_KEY])}}
    with stand_in(lambda *_: completion(f"none {OWN_KEY}", tool_calls=[call])) as url:
        reply = client(url, key_variable="OWN_KEY").complete({})
        assert (reply.text, reply.calls[0].arguments) == ("none [key]", '["[key]"]')
        monkeypatch.setenv("OWN_KEY", "none")
        assert client(url, key_variable="OWN_KEY").complete({}).text.startswith("none")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "http://me:secret@127.0.0.1/v1"}, "no password"),
        ({"url": "http://127.0.0.1/v1?key=secret"}, "no query"),
        ({"url": "http://127.0.0.1:secret/v1"}, "host:port"),
        ({"key_variable": "sk-secret"}, "not the key itself"),
        ({"key_variable": "UNSET_KEY"}, "UNSET_KEY is not set"),
        ({"key_variable": "BROKEN_KEY"}, "BROKEN_KEY must be one line"),
        ({"request": {"stream": True}}, "no stream"),
    ],
)
def test_a_mistake_is_named_without_the_key(monkeypatch, settings, message):
    monkeypatch.setenv("BROKEN_KEY", "secret\nsecret")
    with pytest.raises(UsageError, match=message) as caught:
        client(**{"url": "http://127.0.0.1/v1"} | settings)
    assert "secret" not in str(caught.value)


def test_a_server_that_wants_a_key_gets_the_setting_named():
    with (
        stand_in(lambda *_: (401, {})) as url,
        pytest.raises(HttpError, match=r"judge\.key_variable"),
    ):
        client(url).complete({})


def test_fields_are_set_and_removed(ask):
    with stand_in(lambda method, path, headers, body: completion(body.decode())) as url:
        reply = ask(
            url, {"seed": 1, "top_p": 1, "user": "é\ud83d"}, request={"seed": None, "top_p": 0.5}
        )
    assert json.loads(reply.text) == {"model": "m", "top_p": 0.5, "user": "é?"}


def test_only_what_may_pass_is_tried_again(ask):
    soon = {"Retry-After": "0.01"}
    script = [(429, {}, soon), (503, {}, soon), (500, b"Context size has been exceeded.", soon)]
    with stand_in(lambda *_: script.pop(0)) as url:
        with pytest.raises(PromptTooLong):
            ask(url, retries=5)
        script += [(400, b"No such field", soon), completion("Hi")]
        with pytest.raises(HttpError, match="400: No such field"):
            ask(url, retries=5)


def error(message, **more):
    return {"error": {"message": message, **more}}


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, error("No.", code="context_length_exceeded")),
        (400, error("Your input exceeds the context window of this model.")),
        (400, error("Invalid 'messages[1].content': string too long.", code="string_above_max_length", param="messages[1].content")),
        (400, error("the request exceeds the available context size", type="exceed_context_size_error")),
        (400, error("prompt is too long: 9 tokens > 8 maximum")),
        (400, error("input length and `max_tokens` exceed context limit: 5 + 4 > 8")),
        (400, [error("The input token count (9) exceeds the maximum number of tokens allowed (8).")]),
        (422, {"error": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8."}),
        (422, {"error": "Input validation error: `inputs` must have less than 8 tokens. Given: 9"}),
        (400, {"message": "'max_tokens' is too large: 4. This model's maximum context length is 8 tokens"}),
        (400, {"message": "The decoder prompt (length 9) is longer than the maximum model length of 8."}),
        (400, {"error": "This model's maximum prompt length is 8 but the request contains 9 tokens."}),
        (400, {"message": "Please reduce the length of the messages or completion."}),
        (400, {"message": "Input is too long for requested model."}),
        (400, error("Your request exceeded model token limit: 8")),
        (400, error("Range of input length should be [1, 8]")),
        (200, error("Provider returned error", metadata={"raw": "Too many tokens in the prompt"})),
        (413, "<html>Request Entity Too Large</html>"),
    ],
)  # fmt: skip
def test_a_prompt_is_too_long_in_any_providers_words(status, body):
    assert says_too_long(status, body)


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (429, error("Too many tokens in your prompts, please wait.")),
        (413, error("Request too large on tokens per minute (TPM)", code="rate_limit_exceeded")),
        (400, error("max_tokens is too large: 9. This model supports at most 8 completion tokens.")),
        (400, error("Input should be greater than 0", param="temperature")),
        (422, {"detail": [{"type": "greater_than", "msg": "Input should be greater than 0"}]}),
        (400, error("The prompt triggered the content management policy.", code="content_filter")),
        (422, {"detail": [{"msg": "Field required", "input": "My prompt is too long"}]}),
        (500, error("context deadline exceeded while reading the prompt")),
        (402, error("Prompt tokens limit exceeded. Add credits.")),
    ],
)  # fmt: skip
def test_other_errors_are_not_taken_for_a_long_prompt(status, body):
    assert not says_too_long(status, body)
