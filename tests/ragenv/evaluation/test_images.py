"""Evaluations on images: models behind an API, the judge, the folder, and the figures on memory."""

import json
import re

import pytest

import ragenv
from ragenv.evaluation.seen import Seen
from ragenv.images import Image
from ragenv.rollout import read_episodes
from tests.camera import Camera
from tests.own_agents import write_rows
from tests.pictures import noise
from tests.ragenv.endpoint import test_images as agents
from tests.ragenv.evaluation.test_api import completion
from tests.servers import stand_in

BOARDS = {"options.observation": "image"}


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.setenv("RAGENV_CACHE", str(tmp_path / "cache"))
    given = {"episodes": 1, "baselines": False, "out": tmp_path / "out", "retries": 0}
    return lambda **keywords: ragenv.evaluate(**given | keywords)


def parts_of(message):
    content = message["content"]
    if isinstance(content, str):
        return [content]
    return [part.get("text") or Image.from_base64(part["image_url"]["url"]) for part in content]


def images_in(messages):
    return [part for each in messages for part in parts_of(each) if isinstance(part, Image)]


class Api:
    """Keeps the messages of each request. `reply` makes the answer from them."""

    def __init__(self, reply):
        self.chats, self._reply = [], reply

    def __call__(self, method, path, headers, body):
        self.chats.append(json.loads(body)["messages"])
        return self._reply(self.chats[-1])


def calling(*names):
    calls = [{"id": "x", "function": {"name": name, "arguments": "{}"}} for name in names]
    return completion(None, "tool_calls", tool_calls=calls)


def test_an_api_is_shown_every_board_and_no_name(evaluate):
    with stand_in(api := Api(lambda chat: completion("<answer>Up</answer>"))) as url:
        [episode] = evaluate(env="sokoban", api_base=url, model="m", settings=BOARDS).episodes
    assert len(episode.turns) > 1
    assert images_in(api.chats[-1]) == [turn.images[0] for turn in episode.turns]
    assert "[image " not in json.dumps(api.chats)


def test_the_images_of_results_follow_in_a_message_from_the_user(evaluate):
    def reply(chat):
        return completion("Done.") if len(chat) > 3 else calling("look", "look")

    with stand_in(api := Api(reply)) as url:
        evaluate(env=Camera, api_base=url, model="m", settings={"turn.max_actions": 2})
    *_, called, first, second, shown = api.chats[1]
    assert [call["id"] for call in called["tool_calls"]] == [
        first["tool_call_id"],
        second["tool_call_id"],
    ]
    assert second["content"] == "View 2:\n[Image 2 is in the next message.]"
    assert shown["role"] == "user"
    assert parts_of(shown) == [
        "Image 1 from the tool:",
        noise(1),
        "Image 2 from the tool:",
        noise(2),
    ]


def test_an_agents_images_reach_the_api(evaluate, tmp_path):
    def agent(task, client):
        return float(bool(agents.messages(client)))

    with stand_in(api := Api(lambda chat: calling("add"))) as url:
        evaluate(agent=agent, dataset=write_rows(tmp_path / "rows.jsonl"), api_base=url, model="m")
    question = next(message for message in api.chats[1] if message["role"] == "user")
    assert parts_of(question) == ["Is", agents.A, "red?"]
    assert parts_of(api.chats[1][-1]) == ["Image 1 from the tool:", agents.B]


@pytest.mark.parametrize(
    "error", ["The prompt is too long.", "At most 4 image(s) may be provided."]
)
def test_drop_makes_room_among_images(evaluate, error):
    def reply(chat):
        return (400, {"error": error}) if len(images_in(chat)) > 4 else calling("look")

    settings = {"context.overflow": "drop", "context.max_reply_tokens": 16, "turn.max_turns": 8}
    with stand_in(api := Api(reply)) as url:
        [episode] = evaluate(env=Camera, api_base=url, model="m", settings=settings).episodes
    assert len(episode.turns) == 8 and any(turn.follows_cut for turn in episode.turns)
    first, *_, last = images_in(api.chats[-1])
    assert (first, last) == (noise(0), noise(7))


def test_images_count_towards_the_context(evaluate):
    settings = {"context": {"overflow": "mask", "max_reply_tokens": 16, "max_tokens": 500}}
    with stand_in(api := Api(lambda chat: calling("look"))) as url:
        evaluate(env=Camera, api_base=url, model="m", settings=settings | {"turn.max_turns": 8})
    assert len(api.chats) == 8 and max(len(images_in(chat)) for chat in api.chats) <= 500 // 85


def test_a_large_photo_is_sent_as_a_jpeg_file_of_its_size(evaluate):
    with stand_in(api := Api(lambda chat: completion("Done."))) as url:
        evaluate(env=Camera, api_base=url, model="m", settings={"options.side": 600})
    assert "data:image/jpeg" in json.dumps(api.chats) and images_in(api.chats[0])[0].size == (
        600,
        600,
    )


def test_an_api_that_refuses_images_stops_the_evaluation(evaluate):
    with (
        stand_in(Api(lambda chat: (400, {"error": "m is not multimodal"}))) as url,
        pytest.raises(ragenv.UsageError, match=r"not multimodal.*The prompt holds images"),
    ):
        evaluate(env=Camera, api_base=url, model="m")


def verdict(chat):
    return completion(json.dumps({re.search(r"scores_\w+", chat[0]["content"])[0]: [1]}))


def judged(evaluate, url, **judge):
    settings = BOARDS | {"judge": {"url": url, "model": "j", "rubric": "Quick.", **judge}}
    settings["turn.max_actions"] = 1
    return evaluate(env="sokoban", policy="oracle", out=None, settings=settings).episodes[0]


def test_the_judge_sees_each_image_after_its_name(evaluate):
    with stand_in(api := Api(verdict)) as url:
        episode = judged(evaluate, url)
        judged(evaluate, url)
        judged(evaluate, url, max_images=2)
    boards = [*(turn.images[0] for turn in episode.turns), *episode.final_images]
    whole, ends = api.chats  # The second verdict was in the cache.
    material, *attached = parts_of(whole[1])
    assert len(boards) > 2 and attached == [part for each in boards for part in (repr(each), each)]
    assert re.findall(r"\[image \w+\]", material) == list(map(repr, boards))
    assert images_in(ends) == [boards[0], boards[-1]]


def test_a_judge_that_reads_only_text_must_be_declared(evaluate):
    with stand_in(Api(lambda chat: (400, {}) if images_in(chat) else verdict(chat))) as url:
        with pytest.raises(ragenv.RunError, match=r"set judge\.max_images=0"):
            judged(evaluate, url)
        assert judged(evaluate, url, max_images=0).metrics["judge"] == 1


@pytest.mark.parametrize("lost", [1, 40], ids=["its last line break", "part of a line"])
def test_a_folder_resumes_and_stores_each_image_once(evaluate, tmp_path, lost):
    given = {"env": "sokoban", "policy": "oracle", "settings": BOARDS}
    evaluate(**given, episodes=3)
    path = tmp_path / "out/episodes.jsonl"
    path.write_bytes(path.read_bytes()[:-lost])
    result = evaluate(**given, episodes=4, samples=2)
    assert sorted(read_episodes(path), key=lambda e: (e.env_seed, e.member)) == result.episodes
    stored = [
        id for line in path.read_text().splitlines() for id in json.loads(line).get("images", ())
    ]
    assert len(stored) == len(set(stored)) > 4

    given |= {"policy": "random", "out": tmp_path / "random", "against": tmp_path / "out"}
    assert evaluate(**given, episodes=4).metrics["paired"]["difference"] < 0


def test_memory_is_measured_on_images_as_it_is_on_text(evaluate):
    def figures(observation):
        given = {"env": "sokoban", "out": None, "settings": {"options.observation": observation}}
        (seen := Seen()).add(evaluate(**given, policy="oracle", episodes=4).episodes)
        lookup = evaluate(**given, policy="lookup", lookup_tasks=100, episodes=16).episodes
        return seen.figures(lookup)["share"], [[t.outcome for t in e.turns] for e in lookup]

    share, moves = figures("image")
    assert 0 < share < 1 and (share, moves) == figures("grid")
