"""One renderer serves any chat: whoever wrote it, and whatever it keeps of an episode."""

import asyncio
import json

import pytest

from benchmarks.chat_templates import tokenizer_for
from ragenv.chat.calls import write_call
from ragenv.chat.message import Chat, Message
from ragenv.config import ContextSettings, EnvSettings, StreamSettings
from ragenv.rollout import ContextManager, EnvStateManager, play
from tests.ragenv.rollout.test_call_formats import TEMPLATES, context_for, every_format
from tests.scripted import BARE, ScriptedEnv, ScriptedSampler, run, scripted_env

END = "<|im_end|>"


def rendered(tokenizer, argument):
    call = write_call("run_it", {"code": argument})
    messages = (Message.of("user", "Q"), Message.of("assistant", "So", [call]), Message.of("tool", "R"))  # fmt: skip
    return list(context_for(tokenizer).renderer({}, has_tools=True).render(Chat(messages)).ids)


@every_format
def test_a_chat_from_elsewhere_is_rendered_as_its_template_would(name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    arguments = json.dumps({"code": "1"}) if "text" in name else {"code": "1"}
    function = {"name": "run_it", "arguments": arguments}
    chat = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "So", "tool_calls": [{"function": function}]},
        {"role": "tool", "name": "run_it", "content": "R"},
    ]
    expected = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(rendered(tokenizer, "1")) == expected


@every_format
def test_an_argument_cannot_become_a_control_token(name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    [end] = tokenizer.encode(END, add_special_tokens=False)
    assert rendered(tokenizer, END).count(end) == rendered(tokenizer, "1").count(end)


def test_another_history_keeps_sampled_ids_and_shares_rows_between_its_cuts(tokenizer):
    def masked_from_turn_two(conversation):
        messages = conversation.since(0)
        if len(conversation.turns) < 2:
            return messages
        return (*messages[:2], Message.of("user", "[gone]"), *messages[3:])

    spelt_out = [id for letter in "wall" for id in tokenizer.encode(letter)] + tokenizer.encode(END)
    sampler = ScriptedSampler(tokenizer, [spelt_out])
    env = scripted_env(observations=("A", "secret", "C", "D"), rewards=(0, 0, 0, 1))
    context = ContextManager(tokenizer, ContextSettings(**BARE))
    with EnvStateManager({"env": env}, StreamSettings(groups=1, group_size=1)) as manager:
        [episode] = asyncio.run(play(manager, context, sampler, history=masked_from_turn_two))

    prompts = [request.prompt_ids for request in sampler.requests]
    assert ["secret" in tokenizer.decode(list(ids)) for ids in prompts] == [
        False,
        True,
        False,
        False,
    ]
    assert list(prompts[2][len(prompts[0]) :][: len(spelt_out)]) == spelt_out
    assert [episode.prompt_ids(turn) for turn in range(4)] == prompts
    rows = context.rows([episode])
    assert [row.ids[row.loss_mask].tolist() for row in rows] == [spelt_out * 2] * 2


class Customer(ScriptedEnv):
    """A call gets a tool's result, and anything else gets the user's words."""

    tools = ()

    def step(self, action):
        *result, info = super().step(action)
        return *result, info | ({} if action.startswith("{") else {"role": "user"})


@pytest.mark.parametrize("observations", ["message", "spliced"])
def test_with_tools_an_observation_may_come_from_the_user(observations):
    tokenizer = tokenizer_for(TEMPLATES["tags"])
    options = {"observations": ("Help", "Result", "Thanks")}
    env = EnvSettings(id=f"{__name__}:Customer", options=options)
    replies = [write_call("look", {}) + END, "Done" + END]
    _, _, sampler = run(tokenizer, replies, env, context={"think": False, "observations": observations})  # fmt: skip
    prompt = tokenizer.decode(list(sampler.requests[-1].prompt_ids))
    assert prompt.endswith(f"Done{END}\n<|im_start|>user\nThanks{END}\n<|im_start|>assistant\n")
    assert ("<|im_start|>tool\nResult" in prompt) == (observations == "message")
