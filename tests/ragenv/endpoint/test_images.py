"""Images from the user's own agent, through the real clients of the three APIs."""

import base64
import io
import json
import sys
import threading

import anthropic
import openai
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

import ragenv
from ragenv.endpoint import AgentEnv
from ragenv.images import MAX_BYTES, Image
from tests.own_agents import ADD, END, SCHEMA, TOOLS, as_anthropic, ask, call, user
from tests.pictures import noise
from tests.ragenv.rollout.test_image_prompts import TOKENIZER, RowTokens, check_placed

A, B, C = noise(1, height=2), noise(2, height=3), noise(3, height=2)


@pytest.fixture
def see(play):
    """As `play`, with a model that takes images."""
    return lambda *given, **more: play(
        *given, tokenizer=TOKENIZER, image_tokens=RowTokens(), **more
    )


def text(words, kind="text"):
    return {"type": kind, "text": words}


def image_url(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def input_image(data):
    return {"type": "input_image", "image_url": f"data:image/png;base64,{data}", "detail": "auto"}


def image_block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def chat_completions(client):
    chat = [user([text("Is"), image_url(A.to_base64()), text("red?")])]
    reply = ask(client, chat, tools=TOOLS).choices[0].message
    result = [text("Zoomed:"), image_url(B.to_base64())]
    chat += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": result}]
    return ask(client, chat, tools=TOOLS).usage.prompt_tokens


def responses(client, by_id=False):
    fields = {"model": "m", "tools": [{"type": "function", **ADD}]}
    items = [
        user([text("Is", "input_text"), input_image(A.to_base64()), text("red?", "input_text")])
    ]
    first = client.responses.create(input=items, **fields)
    items = [] if by_id else items + first.output
    result = [text("Zoomed:", "input_text"), input_image(B.to_base64())]
    items += [
        {"type": "function_call_output", "call_id": first.output[0].call_id, "output": result}
    ]
    fields |= {"previous_response_id": first.id} if by_id else {}
    return client.responses.create(input=items, **fields).usage.input_tokens


def responses_by_id(client):
    return responses(client, by_id=True)


def messages(client):
    client = as_anthropic(client)
    fields = {"model": "m", "tools": [{"name": "add", "input_schema": SCHEMA}]}
    chat = [user([text("Is"), image_block(A.to_base64()), text("red?")])]
    first = client.messages.create(messages=chat, max_tokens=300, **fields)
    result = {"type": "tool_result", "tool_use_id": first.content[0].id}
    result["content"] = [text("Zoomed:"), image_block(B.to_base64())]
    chat += [{"role": "assistant", "content": first.content}, user([result])]
    counted = client.messages.count_tokens(messages=chat, **fields).input_tokens
    client.messages.create(messages=chat, max_tokens=300, **fields)
    return counted


@pytest.mark.parametrize("talk", [chat_completions, responses, responses_by_id, messages])
def test_images_keep_their_places_and_the_sampled_ids_go_on(see, talk, monkeypatch):
    lengths, decoders, decode = [], [], Image.decode
    monkeypatch.setattr(
        Image, "decode", lambda data: decoders.append(threading.current_thread()) or decode(data)
    )
    monkeypatch.setattr("ragenv.endpoint.apis.content._decoded", {})
    replies = [call() + END, "No" + END]
    [episode], [row], sampler = see(lambda task, client: lengths.append(talk(client)) or 1, replies)
    first, second = sampler.requests
    assert [placed.image for placed in second.images] == [A, B]
    check_placed(second.prompt_ids, second.images)
    assert lengths == [len(second.prompt_ids)]
    before, after = TOKENIZER.decode(first.prompt_ids).split(
        TOKENIZER.decode(RowTokens().expand(A))
    )
    assert before.endswith("user\nIs") and after.startswith("red?")
    assert TOKENIZER.decode(row.ids[row.loss_mask]) == "".join(replies)
    assert [turn.images for turn in episode.turns] == [(A,), (B,)]
    assert episode.turns[0].observation == f"user: Is{A}red?"
    assert episode.turns[0].outcome.results == (f"Zoomed:{B}",)
    assert len(decoders) == 2 and "ragenv-endpoint" not in {thread.name for thread in decoders}


def test_chats_that_differ_only_in_an_image_are_apart(see):
    def agent(task, client):
        ask(client, [user([image_url(A.to_base64())])])
        for image in (C, A):
            said = {"role": "assistant", "content": "Yes"}
            ask(client, [user([image_url(image.to_base64())]), said, user("Sure?")])
        return 1

    [episode], _, sampler = see(agent)
    _, other, same = sampler.requests
    assert other.prompt_ids == same.prompt_ids and other.seed != same.seed
    assert [request.images[0].image for request in (other, same)] == [C, A]
    assert [turn.images for turn in episode.turns] == [(A,), (C,), ()]


def encoded(picture, kind="PNG"):
    picture.save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()


def send(client, part, role="user"):
    chat = [{"role": role, "content": [part]}, user("And?")]
    if part["type"] == "image":
        return as_anthropic(client).messages.create(model="m", max_tokens=9, messages=chat)
    if part["type"] == "input_image":
        return client.responses.create(model="m", input=chat)
    return ask(client, chat)


def refusal(client, part, role="user"):
    library = anthropic if part["type"] == "image" else openai
    with pytest.raises(library.BadRequestError) as refused:
        send(client, part, role)
    error = refused.value.response.json()["error"]
    assert error["type"] == "invalid_request_error"
    return error["message"]


@pytest.mark.parametrize("part", [image_url, input_image, image_block])
def test_bad_images_are_refused_with_their_cause(see, play, part):
    good = A.to_base64()

    def agent(task, client):
        assert "not base64" in refusal(client, part(str(good.encode())))
        assert "damaged" in refusal(client, part(good[:100]))
        assert "none of these formats" in refusal(client, part("AAAA"))
        assert "5000 x 1" in refusal(client, part(encoded(PIL.Image.new("RGB", (5000, 1)))))
        for role in ("system", "assistant"):
            assert f"not in the role {role}" in refusal(client, part(good), role)
        send(client, part(base64.encodebytes(base64.b64decode(good)).decode()))
        return 1

    assert [request.images[0].image for request in see(agent)[2].requests] == [A]

    def with_a_text_model(task, client):
        assert "holds an image" in refusal(client, part(good))
        ask(client)
        return 1

    assert len(play(with_a_text_model)[2].requests) == 1


def test_an_image_that_lies_elsewhere_is_refused_with_what_to_send(see):
    def agent(task, client):
        url = f"{client.base_url}cat.png"
        for part in (
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "image_url", "image_url": "cat.png"},
            {"type": "input_image", "image_url": url},
            {"type": "input_image", "file_id": "file-1"},
            {"type": "image", "source": {"type": "url", "url": url}},
            {"type": "image", "source": {"type": "file", "file_id": "file-1"}},
        ):
            message = refusal(client, part)
            assert "Send the image itself" in message and "base64" in message
        ask(client)
        return 1

    assert len(see(agent)[2].requests) == 1


@pytest.mark.slow
def test_a_request_has_room_for_the_largest_file(see):
    def agent(task, client):
        file = base64.b64decode(A.to_base64()).ljust(MAX_BYTES, b"\0")
        send(client, image_url(base64.b64encode(file).decode()))
        assert "limit of 32 MiB" in refusal(
            client, image_url(base64.b64encode(file + b"\0").decode())
        )
        return 1

    assert see(agent)[0][0].turns[0].images == (A,)


def test_blank_images_blanks_an_agents_too(tmp_path):
    (rows := tmp_path / "rows.json").write_text(
        json.dumps([{"question": str(n), "reply": "Yes"} for n in range(40)])
    )
    result = ragenv.evaluate(
        agent=lambda task, client: float(bool(send(client, image_url(A.to_base64())))),
        dataset=str(rows),
        policy="oracle",
        episodes=1,
        settings={"options.columns.solution": "reply", "envs.agent.blank_images": True},
    )
    assert result.episodes[0].turns[0].images == (A.blanked(),)


def test_a_program_gets_a_rows_bytes_in_base64(see, tmp_path):
    file = base64.b64decode(A.to_base64())
    rows = [{"question": str(n), "image": {"bytes": file, "path": "a.png"}} for n in range(20)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    program = """
import json, os, sys, urllib.request
url = "data:image/png;base64," + json.load(sys.stdin)["image"]["bytes"]
body = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}
key = {"x-api-key": os.environ["OPENAI_API_KEY"]}
route = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(route, json.dumps(body).encode(), key))
print(1)
"""
    options = {"dataset": str(tmp_path / "rows.parquet"), "columns": {"question": "question"}}
    [episode], _, _ = see([sys.executable, "-c", program], options=options)
    assert episode.turns[0].images == (A,)


def test_rows_are_split_by_their_images(tmp_path):
    rows = [
        {"question": ask, "image": f"{n}.png"} for n in range(40) for ask in ("What?", "Where?")
    ]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    splits = [
        AgentEnv(agent=lambda task, client: 0, dataset=str(path), split=split).tasks.tasks
        for split in ("train", "val", "test")
    ]
    assert len({task.id for tasks in splits for task in tasks}) == 80
    assert sum(len({task.row.values["image"] for task in tasks}) for tasks in splits) == 40
