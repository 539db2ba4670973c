"""Tools that return images, from the function to the model's prompt."""

import json
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import PIL.Image
import pytest

from ragenv import UsageError
from ragenv.chat.calls import write_call
from ragenv.config import EnvSettings
from ragenv.images import Image
from ragenv.tools import EpisodeState, Tool, ToolResult, function_tool
from ragenv.tools.loading import _VerlTool
from ragenv.tools.remote import RemoteTool, ToolServerSettings, connect
from ragenv.tools.toolbox import Toolbox
from tests.pictures import noise, png, write_pictured
from tests.ragenv.rollout.test_image_prompts import TOKENIZER, RowTokens, check_placed
from tests.scripted import run
from tests.servers import tool_server

A, B = noise(0, 4, 4), noise(1, 4, 4)
SCHEMA = {"type": "function", "function": {"name": "look", "parameters": {}}}
NOTE = "[image, which cannot be shown as text]"


def result_of(tool, shows_images=True):
    result = Toolbox([tool], shows_images=shows_images).call("look", {})
    return result.text, list(result.images)


def giving(make):
    def look():
        return make()

    return function_tool(look)


@pytest.mark.parametrize(
    ("value", "text", "images"),
    [
        (A.to_pillow(), "", [A]),
        (A.pixels, "", [A]),
        (("Here", png(0)), "Here", [A]),
        (png(0)[:-30], "error: OSError: The image is damaged: image file is truncated", []),
        (np.zeros((1, 1, 3)), '"[[[0. 0. 0.]]]"', []),
        (("Here", A.to_pillow(), "and", B.pixels), "Here\nand", [A, B]),
        ({"text": "Here", "image": [A.pixels, B.pixels]}, "Here", [A, B]),
        ({"n": 2, "plots": [A.to_pillow(), B.pixels]}, '{"n": 2, "plots": ["[image 1]", "[image 2]"]}', [A, B]),
        (ToolResult("Here", images=A.pixels), "Here", [A]),
        (np.zeros((1, 2), np.uint8), '"[[0 0]]"', []),
        ({"text": "Here", "image": "python:3"}, '{"text": "Here", "image": "python:3"}', []),
    ],
)  # fmt: skip
def test_what_a_function_may_return(value, text, images):
    assert result_of(giving(lambda: value)) == (text, images)


def test_other_kinds_of_tool():
    class Own(Tool):
        schema = SCHEMA

        def execute(self, state, arguments):
            return "Here", A.to_pillow()

    verl = SimpleNamespace(
        create=lambda: "id",
        execute=lambda *_: (SimpleNamespace(text="Here", image=[A.to_pillow()]), 0, {}),
    )
    sent = {"obs": "Here", "image": f"data:image/png;base64,{A.to_base64()}"}
    server = SimpleNamespace(schemas={}, send=lambda *_: (sent, False, True))
    for tool in (Own(), _VerlTool(verl, SCHEMA), RemoteTool(SCHEMA, server)):
        assert result_of(tool) == ("Here", [A])
    assert result_of(Own(), shows_images=False) == (f"Here\n{NOTE}", [])


def test_our_tool_server_sends_them(tmp_path):
    (file := tmp_path / "look.py").write_text(
        "from tests.pictures import noise\n"
        "def look():\n"
        "    return 'Here', noise(0, 4, 4).pixels, noise(1, 4, 4).pixels\n"
    )
    with tool_server("--tool", f"{file}:look") as (url, _):
        remote = RemoteTool(SCHEMA, connect(ToolServerSettings(url=url)))
        assert result_of(remote) == ("Here", [A, B])


def test_a_bad_size_is_the_models_mistake_and_a_bad_type_the_users():
    text, images = result_of(giving(lambda: A.to_pillow().crop((1, 1, 1, 3))))
    assert text.startswith("error: ") and "0 x 2" in text and not images
    with pytest.raises(UsageError, match="array of float64"):
        result_of(giving(lambda: ToolResult("", images=[A.pixels / 255])))


class Figure:
    def savefig(self):
        """Matplotlib's figures have this."""


@pytest.mark.parametrize(
    ("value", "found"),
    [
        (np.zeros((32, 32, 4), np.uint8), r"\(32, 32, 4\)"),
        (np.zeros((3, 32, 32), np.uint8), r"\(3, 32, 32\)"),
        ({"plot": np.zeros((32, 32, 3))}, "float64"),
        (("Here", Figure()), "not Figure"),
    ],
)
def test_an_image_in_another_form_is_not_passed_on_as_text(value, found):
    with pytest.raises(UsageError, match=f"A tool returned an image .*{found}"):
        result_of(giving(lambda: value))


def first_image(row):
    return {"image": row["task_images"][0]}


def strip(rows: int, state: EpisodeState) -> tuple[str, PIL.Image.Image]:
    """Shows the top rows."""
    return "word " * 40, state["image"].crop((0, 0, 4, rows))


def chart(seed: int):
    return "Done.", noise(seed, 30, 4).pixels


def calls(name, *arguments):
    written = (f"<tool_call>{write_call(name, each)}</tool_call>" for each in arguments)
    return "".join(written) + "<|im_end|>"


def play(tmp_path, replies, context, tokens, has_image=True, **options):
    dataset = write_pictured(tmp_path, 1)
    files = {"train": dataset, "val": None, "test": None}
    options |= {"dataset": files, "columns": {"image": "image" if has_image else False}}
    env = EnvSettings(id="ragenv/QA-v0", options=options, max_actions=99, split_version=2)
    context, turn = {"dialect": "tool_call", "think": False} | context, {"max_turns": 99, "max_actions": 2}  # fmt: skip
    [episode], _, sampler = run(
        TOKENIZER, [*replies, "0<|im_end|>"], env, context=context, turn=turn, image_tokens=tokens
    )
    assert episode.success
    return sampler.requests


def test_the_prompt_has_the_tasks_image_and_those_of_several_results(tmp_path):
    replies = [calls("strip", {"rows": 1}, {"rows": 3})]
    context = {"max_observation_tokens": 20}
    first, second = play(tmp_path, replies, context, RowTokens(), tools=[strip], state=first_image)
    assert [each.image for each in first.images] == [A]
    strips = [Image.of(A.pixels[:1]), Image.of(A.pixels[:3])]
    assert [each.image for each in second.images] == [A, *strips]
    check_placed(second.prompt_ids, second.images)
    assert TOKENIZER.decode(second.prompt_ids).count("[...]") == 2  # Only the texts were shortened.


@pytest.mark.parametrize("overflow", ["mask", "drop", "roll_after_prompt"])
def test_old_results_lose_their_images_whole(tmp_path, overflow):
    replies = [calls("chart", {"seed": seed}) for seed in range(10)]
    context = {"overflow": overflow, "max_tokens": 1000, "max_reply_tokens": 100}
    requests = play(tmp_path, replies, context, RowTokens(), tools=[chart])
    for turn, request in enumerate(requests[1:]):
        check_placed(request.prompt_ids, request.images)
        assert (request.images[0].image, request.images[-1].image) == (A, noise(turn, 30, 4))
    assert len(requests[-1].images) < 11


def test_a_model_that_reads_only_text_gets_a_note(tmp_path):
    replies = [calls("chart", {"seed": seed}) for seed in range(2)]
    *_, last = play(tmp_path, replies, {}, None, has_image=False, tools=[chart])
    assert TOKENIZER.decode(last.prompt_ids).count(f"Done.\n{NOTE}") == 2 and not last.images


def test_a_reward_function_sees_the_result_and_a_declared_image_needs_vision():
    def reward(data_source, solution_str, ground_truth, extra_info, messages):
        return Image.from_base64(messages[2]["content"][1]["image_url"]["url"]) == noise(3, 30, 4)

    env = gym.make("ragenv/Calculator-v0", tools=[chart], reward_function=reward)
    env.reset(seed=0)
    env.step(json.dumps({"name": "chart", "arguments": {"seed": 3}}))
    assert env.step("1")[1] == 1 and not env.unwrapped.needs_vision
    assert gym.make("ragenv/Calculator-v0", tools=[strip]).unwrapped.needs_vision
