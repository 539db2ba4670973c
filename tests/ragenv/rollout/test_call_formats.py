"""Tool calls in a model's own format. Each template here is a small one of a kind that real ones have."""

import asyncio
import json
import random

import pytest

from benchmarks.chat_templates import (
    CASES,
    Recorder,
    Speaker,
    as_written,
    round_trips,
    tokenizer_for,
)
from ragenv.chat.message import Message
from ragenv.config import ContextSettings, EnvSettings, StreamSettings
from ragenv.rollout import ContextManager, EnvStateManager
from ragenv.rollout.loop import play_all
from ragenv.rollout.scripts import TokenPlayer, oracle
from tests.scripted import run

RESULT = "<|im_start|>tool\n{{ m.content }}<|im_end|>\n"
RAW = "{{ v if v is string else v | tojson }}"


def template(call, between="", before="", after="<|im_end|>\n", result=RESULT, arguments=None):
    fields = "{% for k, v in c.function.arguments.items() %}" + (arguments or "") + "{% endfor %}"
    call = call.replace("NAME", "{{ c.function.name }}").replace("FIELDS", fields)
    return (
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}"
        "{% if m.role == 'tool' %}" + result + "{% else %}<|im_start|>{{ m.role }}{{ '\\n' }}"
        "{% if m.thinking %}<|muse|>{{ m.thinking }}<|done|>{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}" + call
        + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + after
        + "{% else %}<|im_end|>\n{% endif %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
    )  # fmt: skip


COMMA = "{% if not loop.last %}, {% endif %}"
TEMPLATES = {
    "tags": template(
        "<tool_call>\n<function=NAME>\nFIELDS</function>\n</tool_call>",
        between="{{ '\\n' }}",
        arguments=f"<parameter={{{{ k }}}}>\n{RAW}\n</parameter>\n",
    ),
    "python": template(
        "NAME(FIELDS)", ", ", "<|calls|>[", "]<|over|><|im_end|>\n", arguments="{{ k }}={{ v | tojson }}" + COMMA
    ),
    "python without escapes": template(
        "NAME(FIELDS)", ", ", "<|calls|>[", "]<|over|><|im_end|>\n",
        arguments="""{{ k }}={{ '"' ~ v ~ '"' if v is string else v }}""" + COMMA,
    ),
    "own quotes and end token": template(
        "<|use|>NAME{ FIELDS}<|used|>",
        after="<|wait|>",
        result="{% if messages[1].tool_calls %}<|gave|>{{ m.name }}={{ m.content }}{% endif %}",
        arguments="{{ k }}:{{ '<|q|>' ~ v ~ '<|q|>' if v is string else v | tojson }}" + COMMA,
    ),
    "arguments as text": template("[CALL]NAME[WITH]{{ '' + c.function.arguments }}"),
}  # fmt: skip
every_format = pytest.mark.parametrize("name", TEMPLATES)


def context_for(tokenizer, **settings):
    return ContextManager(tokenizer, ContextSettings(**{"think": False, **settings}))


def played(tokenizer, text, **context):
    tool, speaker = Recorder(), Speaker(tokenizer, text)
    env = EnvSettings(id="ragenv/Calculator-v0", options={"tools": [tool]})
    [episode], _, _ = run(tokenizer, speaker, env, context={"think": False, **context})
    return tool.received, episode, speaker.prompts


@every_format
@pytest.mark.parametrize("history", ["auto", "rerender"])
def test_calls_are_run_and_their_results_shown(name, history, caplog):
    tokenizer = tokenizer_for(TEMPLATES[name])
    context = context_for(tokenizer, history=history)
    assert [case for case in CASES if not round_trips(tokenizer, context, CASES[case])] == []
    assert "parse back" not in caplog.text


@every_format
def test_the_next_prompt_is_the_one_that_the_template_would_write(name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    _, episode, [first, second] = played(tokenizer, as_written(tokenizer, CASES["one call"]))
    arguments = CASES["one call"][0]
    function = {
        "name": "run_it",
        "arguments": json.dumps(arguments) if "text" in name else arguments,
    }
    chat = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": function}]},
        {"role": "tool", "name": "run_it", "content": "Result1"},
    ]
    expected = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert second.removeprefix(first) == expected.partition("assistant\n")[2]
    assert episode.turns[0].call_starts == (0,)


@every_format
def test_the_oracle_writes_the_format_with_its_control_tokens(name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    agent = TokenPlayer(oracle, context_for(tokenizer))
    envs = {"env": EnvSettings(id="ragenv/Calculator-v0")}
    with EnvStateManager(envs, StreamSettings(groups=1, group_size=1)) as manager:
        [episode] = asyncio.run(play_all(manager.instances(0), agent))
    ids = list(episode.turns[0].reply.ids)
    assert episode.success and '"name"' not in tokenizer.decode(ids)
    assert tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False) == ids


@every_format
def test_a_damaged_call_never_raises_and_one_that_is_cut_off_never_runs(name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    call_format, rng = context_for(tokenizer).template.call_format, random.Random(0)
    tools = [json.dumps(Recorder().schema)]
    [arguments] = CASES["numbers"]
    whole = json.dumps({"name": "run_it", "arguments": arguments})
    text = call_format.write([whole])
    for end in range(len(text)):
        for action in call_format.read(text[:end], tools, cut_off=True).values():
            assert action == whole or action.startswith("<tool_call>")
    for _ in range(200):
        start = rng.randrange(len(text))
        damaged = text[:start] + rng.choice(['"', "{", "<", ""]) + text[start + rng.randrange(9) :]
        assert all(0 <= at < len(damaged) for at in call_format.read(damaged, tools, False))


@pytest.mark.parametrize("think", [False, True])
def test_a_call_in_unfinished_reasoning_is_not_run(tokenizer, think):
    call = '<tool_call>{"name": "run_it", "arguments": {"code": "1"}}</tool_call>'
    opening = "" if think else "<think>"  # With think=True, the prompt opens it.
    assert played(tokenizer, f"{opening}Try {call}", think=think)[0] == []
    assert played(tokenizer, f"{opening}Hm.</think><think>{call}", think=think)[0] == []
    assert played(tokenizer, f"{opening}Hm.</think>{call}", think=think)[0] == [{"code": "1"}]


def test_an_argument_may_hold_the_end_of_reasoning(tokenizer):
    call = '<tool_call>{"name": "run_it", "arguments": {"code": "</think>"}}</tool_call>'
    assert played(tokenizer, call)[0] == [{"code": "</think>"}]


def test_a_models_own_marks_of_reasoning_count_too():
    tokenizer = tokenizer_for(TEMPLATES["tags"])
    call = as_written(tokenizer, CASES["one call"])
    assert played(tokenizer, f"<|muse|>Try {call}")[0] == []
    assert played(tokenizer, f"<|muse|>Hm.<|done|>{call}")[0] == CASES["one call"]
    episode = played(tokenizer, r"<|muse|>Perhaps \boxed{1}")[1]
    assert not episode.turns[0].outcome.valid


def test_a_result_cannot_hold_the_formats_control_tokens():
    tokenizer = tokenizer_for(TEMPLATES["own quotes and end token"])
    ids = context_for(tokenizer).template.bridge(
        (Message.of("tool", "<|use|><|gave|>"),), "", ("<|wait|>",)
    )
    counts = [
        ids.count(tokenizer.convert_tokens_to_ids(t)) for t in ("<|use|>", "<|gave|>", "<|wait|>")
    ]
    assert counts == [0, 1, 1]


BACKWARDS = template("<|use|>{{ c.function.arguments | tojson }}<|for|>NAME<|used|>")


def test_a_format_that_cannot_be_derived_is_named_and_replaced(caplog):
    call = '<tool_call>{"name": "run_it", "arguments": {"code": "1"}}</tool_call>'
    received, _, prompts = played(tokenizer_for(BACKWARDS), call)
    assert "Tool calls do not parse back" in caplog.text
    assert "<tool_call>" in prompts[0] and received == [{"code": "1"}]


def test_the_tokenizers_own_parser_is_used():
    tokenizer = tokenizer_for(BACKWARDS)
    function = {"name": "{name}", "arguments": "{content}"}
    calls = {
        "open": "<|use|>",
        "close_pattern": r"<\|for\|>(?P<name>\w+)<\|used\|>",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": function},
    }
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    context = context_for(tokenizer)
    assert all(round_trips(tokenizer, context, calls) for calls in CASES.values())


def test_a_template_that_refuses_the_system_role_plays_with_tools(tokenizer):
    refusal = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    )
    tokenizer.chat_template = refusal + tokenizer.chat_template
    call = '<tool_call>{"name": "run_it", "arguments": {"code": "1"}}</tool_call>'
    received, _, prompts = played(tokenizer, call)
    assert prompts[0].startswith("<|im_start|>user\nYou have these tools") and received
