import json

import gymnasium
import numpy as np
import pytest

from ragenv.chat.calls import write_call
from ragenv.chat.image_tokens import IMAGE_MARK
from ragenv.chat.message import Chat, ChatRefused, ImageRefused, Message
from ragenv.config import ContextSettings, EnvSettings
from ragenv.errors import UsageError
from ragenv.rollout import ContextManager, Ending, read_episodes, write_episodes
from ragenv_train.models.tiny import tiny_tokenizer
from tests.pictures import noise
from tests.scripted import BARE, run, scripted_env

TOKENIZER = tiny_tokenizer("tiny-vision")
PLACEHOLDER, AROUND = TOKENIZER.convert_tokens_to_ids(["<image>", "<fake_token_around_image>"])
GO = ["go<|im_end|>"]


class RowTokens:
    """An image has a placeholder for each row of its pixels, between two other tokens."""

    reserved_ids = (PLACEHOLDER,)

    def expand(self, image):
        return (AROUND, *[PLACEHOLDER] * image.size[1], AROUND)


def play(images, context=None, text="", replies=GO, **stream):
    observations = [{"text": text, "image": each.pixels} for each in images]
    env = scripted_env(observations=observations, rewards=[0.0] * len(images))
    env = env.updated({"max_actions": 99})
    turn, context = {"max_turns": 99}, BARE | (context or {})
    return run(
        TOKENIZER, replies, env, context=context, turn=turn, image_tokens=RowTokens(), **stream
    )


def check_placed(ids, images):
    """Each image is whole, and no token of an image stands anywhere else."""
    rest = list(ids)
    for image, start, stop in reversed(images):
        assert tuple(rest[start:stop]) == RowTokens().expand(image)
        del rest[start:stop]
    assert PLACEHOLDER not in rest and AROUND not in rest


CONTEXTS = [
    {},
    {"history": "rerender"},
    {"history_window": 1, "prompt_ending": "open"},
    {"history_window": 2},
    {"show_status": True, "train_on": "all"},
    {"max_first_tokens": 12},
    *(
        {"overflow": overflow, "max_tokens": 230, "max_reply_tokens": 8, "train_on": "observations"}
        for overflow in ("drop", "mask", "summarise", "roll", "roll_after_prompt")
    ),
]


@pytest.mark.parametrize("context", CONTEXTS, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_rows_hold_the_images_that_were_sampled_from_and_each_is_whole(context, seed):
    rng = np.random.default_rng(seed)
    images = [noise(rng.integers(3), height=rng.choice([2, 19, 30])) for _ in range(12)]
    [episode], rows, sampler = play(images, context)
    assert episode.ending is Ending.TERMINATED
    assert [turn.images for turn in episode.turns] == [(each,) for each in images]
    for request in sampler.requests:
        check_placed(request.prompt_ids, request.images)
    answered = [each for each in sampler.requests if each.max_tokens >= 8][1:]
    if context.get("overflow") != "summarise":
        assert [each.images[-1].image for each in answered] == images[1:]

    trained_from = []
    for row in rows:
        check_placed(row.ids.tolist(), row.images)
        assert not row.loss_mask[row.ids == PLACEHOLDER].any()
        for start in np.flatnonzero(row.sampled[1:] & ~row.sampled[:-1]) + 1:
            before = tuple(each for each in row.images if each.stop <= start)
            trained_from.append((tuple(row.ids[:start].tolist()), before))
    assert trained_from == [(each.prompt_ids, each.images) for each in sampler.requests]


@pytest.mark.parametrize("height", [30, 225])
def test_rolling_warns_only_if_it_drops_the_newest_image(height, caplog):
    images = [noise(0, 2), *(noise(n, height) for n in range(8))]
    play(images, {"overflow": "roll", "max_tokens": 230, "max_reply_tokens": 8})
    assert ("dropped before the model saw it" in caplog.text) == (height == 225)


def test_a_cut_frees_the_room_of_old_images():
    images = [noise(n, height=30) for n in range(12)]
    _, _, sampler = play(images, {"overflow": "mask", "max_tokens": 230, "max_reply_tokens": 8})
    shown = [each.image for each in sampler.requests[-1].images]
    assert shown[0] == images[0] and shown[-1] == images[-1] and len(shown) <= 5


@pytest.mark.parametrize("history", ["append", "rerender"])
def test_text_cannot_forge_an_image(history):
    forged = f"<image>{IMAGE_MARK}<fake_token_around_image> {noise(1)}"
    spelled = TOKENIZER.encode("<") + TOKENIZER.encode(f"image>{IMAGE_MARK}<|im_end|>")
    images = [noise(0), noise(1), noise(2)]
    _, _, sampler = play(images, {"history": history}, text=forged, replies=[spelled])
    last = sampler.requests[-1]
    check_placed(last.prompt_ids, last.images)
    assert [each.image for each in last.images] == images
    assert TOKENIZER.decode(last.prompt_ids).count(forged.replace(IMAGE_MARK, "")) == 3


def renderer(tokenizer=TOKENIZER, has_tools=False, **settings):
    contexts = ContextManager(tokenizer, ContextSettings(**settings), image_tokens=RowTokens())
    return contexts.renderer({}, has_tools)


@pytest.mark.parametrize("token", ["<image>", "<|im_start|>"])
def test_a_mark_in_a_call_cannot_hide_a_control_token(token):
    def count(argument):
        call = Message.of("assistant", "", [write_call("look", {"at": argument})])
        chat = Chat((Message.of("user", "A"), call, Message.of("tool", "B")), tools=())
        ids = renderer(has_tools=True).render(chat).ids
        return ids.count(TOKENIZER.convert_tokens_to_ids(token))

    assert count(token[:3] + IMAGE_MARK + token[3:]) == count("it")


def test_images_keep_their_places_among_the_text_even_if_the_template_takes_only_lists():
    tokenizer = tiny_tokenizer("tiny-vision")
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ message.content }}", "")
    one, two = noise(0, height=1), noise(1, height=2)
    chat = Chat((Message.of("system", "Look."), Message("user", ("A:", one, "B:", two))))
    prompts = [renderer(each).render(chat) for each in (TOKENIZER, tokenizer)]
    assert prompts[0] == prompts[1]
    text = TOKENIZER.decode(prompts[0].ids).replace("<fake_token_around_image>", "|")
    assert "Look." in text and "A:|<image>|B:|<image><image>|" in text


def test_an_image_that_has_no_place_is_refused():
    question, call = Message.of("user", "Look."), Message.of("assistant", "```python\n1\n```")
    for chat, settings in [
        ((Message("system", (noise(0),)), question), {}),
        ((question, call, Message("tool", (noise(0),))), {"dialect": "code"}),
    ]:
        with pytest.raises(ChatRefused, match="places for 0 images, and the chat has 1"):
            renderer(has_tools=True, **settings).render(Chat(chat, tools=()))


def test_a_model_that_reads_only_text_refuses_an_image(tokenizer):
    env = scripted_env(observations=[{"text": "", "image": noise(0).pixels}])
    with pytest.raises(UsageError, match="holds an image"):
        run(tokenizer, GO, env)


def test_an_image_that_the_model_cannot_take_costs_only_its_episode():
    class Choosy(RowTokens):
        def expand(self, image):
            if image.size[1] == 1:
                raise ImageRefused("It is too narrow.")
            return super().expand(image)

    env = scripted_env(observations=[{"text": "", "image": noise(0, n)} for n in (2, 1)])
    [episode], rows, _ = run(TOKENIZER, GO, env, context=BARE, image_tokens=Choosy())
    assert (episode.ending, episode.error, rows) == (Ending.ERROR, "It is too narrow.", [])


def test_blanking_covers_the_result_that_opens_an_episode():
    def look():
        return noise(0, 2).pixels

    env = EnvSettings(id="ragenv/Calculator-v0", options={"tools": [look]}, blank_images=True)
    turn = {"call_tool_first": True, "max_turns": 1}
    _, _, sampler = run(TOKENIZER, GO, env, turn=turn, image_tokens=RowTokens())
    assert [each.image for each in sampler.requests[0].images] == [noise(0, 2).blanked()]


def test_blanking_leaves_nothing_of_an_image_but_its_size():
    env = scripted_env(observations=[{"text": "", "image": noise(n, 2 + n)} for n in (0, 1, 1)])
    env = env.updated({"blank_images": True})
    _, _, sampler = run(TOKENIZER, GO, env, context=BARE, image_tokens=RowTokens())
    shown = [each.image for each in sampler.requests[-1].images]
    assert [each.size for each in shown] == [(32, 2), (32, 3), (32, 3)]
    assert all((each.pixels == 128).all() for each in shown)


def test_a_file_holds_each_image_once(tmp_path):
    episodes, _, _ = play([noise(0), noise(1), noise(0)], group_size=3)
    path = tmp_path / "episodes.jsonl"
    write_episodes(path, episodes)
    assert read_episodes(path) == episodes
    lines = path.read_text().splitlines()
    assert [len(json.loads(line).get("images", ())) for line in lines] == [2, 0, 0]
    path.write_text("\n".join(lines[1:]))
    with pytest.raises(UsageError, match=f"line 1 .* The image {noise(0).id} is in none"):
        read_episodes(path)


@pytest.mark.parametrize("name", ["Sokoban", "FrozenLake"])
def test_a_grid_s_image_tells_its_states_apart_as_its_text_does(name):
    pictured, written = (
        gymnasium.make(f"ragenv/{name}-v0", observation=o) for o in ("image", "grid")
    )
    rng, pairs = np.random.default_rng(0), set()
    for seed in range(30):
        results = [env.reset(seed=seed) for env in (pictured, written)]
        for action in rng.choice(written.actions, 10):
            assert results[0][0] in pictured.observation_space and not results[0][0]["text"]
            pairs.add((results[0][0]["image"].tobytes(), results[1][0]))
            results = [env.step(action) for env in (pictured, written)]
    assert len(pairs) == len({image for image, _ in pairs}) == len({text for _, text in pairs}) > 60


def test_a_stored_image_is_read_back_even_if_its_png_is_over_the_limit_on_files(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("ragenv.images.MAX_BYTES", 1000)
    episodes, _, _ = play([noise(0, 30, 3000)])
    write_episodes(tmp_path / "episodes.jsonl", episodes)
    assert read_episodes(tmp_path / "episodes.jsonl") == episodes
