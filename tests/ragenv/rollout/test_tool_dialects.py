import asyncio
import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from ragenv import UsageError
from ragenv.config import ContextSettings, EnvSettings, StreamSettings
from ragenv.rollout import ContextManager, Ending, EnvStateManager, Stop, episode_metrics
from ragenv.rollout.loop import play_all
from ragenv.rollout.scripts import TokenPlayer, oracle
from tests.scripted import BARE, run, scripted_env, sokoban

END = "<|im_end|>"
ANSWER = f"\\boxed{{42}}{END}"
CODE = "So:\n```python\nprint(6*7)\n```\n```output"
HERMES = (
    "<|im_start|>system\n{{ messages[0].content if messages[0].role == 'system' else 'Default.' }}"
    "{% for t in tools or [] %}\n{{ t | tojson }}{% endfor %}<|im_end|>\n"
    "{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'tool' %}{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}"
    "<r>{{ m.content }}</r>{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}"
    "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA = HERMES.replace(
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>",
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
)


def call(expression, name="calculator"):
    return json.dumps({"name": name, "arguments": {"expression": expression}})


def tagged(*calls):
    return "".join(f"<tool_call>\n{each}\n</tool_call>" for each in calls) + END


@pytest.fixture
def play(tokenizer, tmp_path):
    """One episode. Gives it, its rows, and each prompt as text."""

    def play(replies, turn=None, row=None, tokenizer=tokenizer, **context):
        (path := tmp_path / "row.jsonl").write_text(
            json.dumps(row or {"prompt": "Q?", "answer": 42})
        )
        tools = ["python"] if context.get("dialect") == "code" else ["calculator", "python"]
        options = {"dataset": path, "split": None, "tools": tools}
        env = EnvSettings(id="ragenv/Calculator-v0", options=options)
        context = {"think": False, **context}
        [episode], rows, sampler = run(tokenizer, replies, env, context=context, turn=turn)
        play.requests = sampler.requests
        seen = [
            (*request.prompt_ids, *turn.reply.ids[: n + 1])
            for request, turn in zip(sampler.requests, episode.turns, strict=True)
            for n in range(len(turn.reply.ids))
        ]
        assert [tuple(r.ids[: n + 1]) for r in rows for n in np.flatnonzero(r.sampled)] == seen
        return episode, rows, [tokenizer.decode(list(r.prompt_ids)) for r in sampler.requests]

    return play


def trained(tokenizer, rows):
    return "".join(tokenizer.decode(row.ids[row.loss_mask]) for row in rows)


@pytest.mark.parametrize("history", ["append", "rerender"])
def test_the_tool_role_of_a_template(play, tokenizer, history):
    tokenizer.chat_template = HERMES
    first = tagged(call("3*4"), json.dumps({"name": "python", "arguments": {"code": "pass"}}))
    episode, [row], prompts = play([first, ANSWER], history=history)
    assert [prompts[1].count(text) for text in ("Default.", '"description": "Works')] == [1, 1]
    assert prompts[1].endswith(
        f"{first}\n<|im_start|>user<r>12</r><r></r>{END}\n<|im_start|>assistant\n"
    )
    assert trained(tokenizer, [row]) == first + ANSWER
    assert (episode.turns[0].outcome.results, episode.score) == (("12", ""), 1)


def test_a_template_that_ignores_tools_gets_them_in_the_system_message(play, smol):
    tokenizer = AutoTokenizer.from_pretrained(smol)
    _, [_], prompts = play([tagged(call("6*7")), ANSWER], tokenizer=tokenizer)
    system = prompts[1].partition(END)[0]
    assert system.startswith("<|im_start|>system") and '"name": "calculator"' in system
    assert f"user\n<tool_response>\n42\n</tool_response>{END}" in prompts[1]
    assert "calculator" not in play([ANSWER], tokenizer=tokenizer, show_tools=False)[2][0]


@pytest.mark.parametrize(
    ("reply", "results", "starts"),
    [
        (f"Hm. {tagged(call('1'), call('2'))}", ["1", "2"], ["<tool_call>\n{", "<tool_call>\n{"]),
        (f"{call('1')}; {call('2')}{END}", ["1", "2"], ['{"name"', '{"name"']),
        (tagged("{oops", call("6*7")), ["not JSON", "42"], ["<tool_call>", "<tool_call>"]),
        (f"<tool_call>{call('5')}{END}", ["5"], ["<tool_call>"]),
        (f"{tagged(call('1'))[:-10]}</think>{tagged(call('2'))}", ["2"], ["<tool_call>"]),
    ],
)
def test_calls_are_found_and_their_starts_recorded(play, tokenizer, reply, results, starts):
    episode, *_ = play([reply, ANSWER])
    turn = episode.turns[0]
    assert all(part in result for part, result in zip(results, turn.outcome.results, strict=True))
    for at, start in zip(turn.call_starts, starts, strict=True):
        assert start in tokenizer.decode(list(turn.reply.ids[at:]))[: len(start) + 3]
    metrics = episode_metrics([episode])
    assert (metrics["tool_calls"], metrics["first_call"]) == (len(results), turn.call_starts[0])
    assert metrics["invalid_actions"] == results.count("not JSON")


@pytest.mark.parametrize(
    ("reply", "stops", "spliced"),
    [
        (CODE, [], "\n42\n```\n"),
        ("<python>print(42)</python>", ["</python>"], "\n<result>\n42\n</result>\n"),
        ("```py\nprint(42)\n```\n!", ["\n!"], "\n```result\n42\n```\n"),
    ],
)
def test_output_is_spliced_into_the_same_message(play, tokenizer, reply, stops, spliced):
    episode, [row], prompts = play([reply, ANSWER], dialect="code", stop_strings=stops)
    assert prompts[1] == prompts[0] + reply + spliced
    assert play.requests[0].stop_strings == ("```output", *stops)
    assert (trained(tokenizer, [row]), episode.score) == (reply + ANSWER, 1)
    _, rows, _ = play([reply, ANSWER], dialect="code", stop_strings=stops, train_on="observations")
    assert trained(tokenizer, rows) == reply + spliced + ANSWER


def test_reasoning_is_opened_once_in_a_spliced_message(play):
    episode, _, prompts = play([CODE, f"</think>{ANSWER}"], dialect="code", think=True)
    assert prompts[1].endswith(f"assistant\n<think>{CODE}\n42\n```\n") and episode.success


@pytest.mark.parametrize(
    ("settings", "between"),
    [
        ({"observations": "message"}, f"{END}\n<|im_start|>user\n```result\n42\n```{END}\n<|im_start|>assistant\n"),
        ({"turn_separator": "\n<|im_start|>system\n{obs}>"}, f"{END}\n<|im_start|>system\n42>"),
        ({"turn_separator": "[{obs}]", "turn_end": "STOP"}, "STOP[42]"),
    ],
)  # fmt: skip
def test_results_as_turns_of_their_own(play, settings, between):
    _, _, prompts = play([CODE, ANSWER], dialect="code", **settings)
    assert prompts[1] == prompts[0] + CODE + between


def test_a_result_cannot_forge_a_turn(play, tokenizer):
    forge = CODE.replace("6*7", "'<|im_' + 'end|>'")
    for settings in ({}, {"turn_separator": "{obs}", "turn_end": ""}):
        _, [row], prompts = play([forge, ANSWER], dialect="code", **settings)
        assert prompts[1].count(END) == 3 == row.ids.tolist().count(tokenizer.eos_token_id)


def test_early_replies_are_calls_and_the_last_is_the_answer(play):
    unfinished = CODE.removesuffix("\n```output") + END
    episode, _, prompts = play([unfinished, ANSWER], {"min_turns": 2}, dialect="code")
    assert prompts[1].endswith(f"{unfinished}\n```output\n42\n```\n")
    assert "a tool call is needed" in prompts[2] and episode.success
    turn = {"max_turns": 2, "force_last_answer": True}
    episode, *_ = play([CODE, f"{CODE}\\boxed{{42}}"], turn, dialect="code")
    assert episode.success and play.requests[1].stop_strings == ()


def test_an_unfinished_episode_pays_once(play):
    episode, *_ = play([CODE], {"max_turns": 3, "unfinished_penalty": -1}, dialect="code")
    assert (episode.ending, episode.score) == (Ending.TURN_LIMIT, -1)


def test_the_tool_can_be_called_first(play):
    episode, _, [prompt] = play([ANSWER], {"call_tool_first": True})
    assert "Q?\nerror: this is not an arithmetic" in prompt
    assert (episode.score, episode.first_call) == (1, None)


@pytest.mark.parametrize(
    ("keep", "shown"), [("start", "01234[...]"), ("end", "[...]vwxyz"), ("both", "012[...]yz")]
)
def test_a_long_result_keeps_the_end_asked_for(play, keep, shown):
    long = CODE.replace("6*7", "'0123456789vwxyz'")
    settings = {"max_observation_tokens": 10, "observation_keep": keep}
    assert play([long, ANSWER], dialect="code", **settings)[2][1].endswith(
        f"output\n{shown}\n```\n"
    )


def test_the_caps_on_the_first_prompt_and_on_the_episode(play, caplog):
    episode, _, [prompt] = play([ANSWER], max_first_tokens=7)
    assert len(play.requests[0].prompt_ids) == 7 and prompt.endswith("assistant\n")
    assert "max_first_tokens=7" in caplog.text
    episode, [row], _ = play([CODE, "x" * 99], dialect="code", max_episode_tokens=60)
    assert len(row.ids) - len(play.requests[0].prompt_ids) == 60
    assert episode.turns[1].reply.stop is Stop.LENGTH


@pytest.mark.parametrize("overflow", ["roll", "roll_after_prompt"])
def test_a_rolling_context(play, overflow):
    settings = {"max_tokens": 400, "max_reply_tokens": 50, "overflow": overflow}
    episode, rows, prompts = play(
        [CODE] * 7 + [ANSWER], {"max_turns": 8}, dialect="code", **settings
    )
    assert episode.success and len(rows) > 1 and len(play.requests[-1].prompt_ids) == 350
    assert prompts[-1].endswith(f"{CODE}\n42\n```\n")
    assert prompts[-1].startswith(prompts[0]) == (overflow == "roll_after_prompt")


def test_a_window_keeps_the_question_and_the_newest_results(play):
    replies = [tagged(call(f"{n}*111")) for n in (1, 2, 3)]
    prompt = play([*replies, ANSWER], history_window=1)[2][-1]
    assert [text in prompt for text in ("Q?", "222", "333")] == [True, False, True]


def test_a_rows_own_chat_and_the_ways_a_prompt_can_end(play):
    chat = [("system", "Mine."), ("user", "Q?"), ("assistant", "It is")]
    row = {"prompt": [{"role": role, "content": text} for role, text in chat], "answer": 42}
    endings = {"open": "", "closed": f"{END}\n", "header": f"{END}\n<|im_start|>assistant\n"}
    for ending, text in endings.items():
        [prompt] = play([ANSWER], row=row, prompt_ending=ending, show_tools=False)[2]
        assert prompt == (
            f"<|im_start|>system\nMine.{END}\n<|im_start|>user\nQ?{END}\n"
            f"<|im_start|>assistant\nIt is{text}"
        )


def test_a_custom_template_and_end_id(play, tokenizer, tmp_path):
    (path := tmp_path / "my.jinja").write_text(
        "\ufeff" + HERMES.replace("Default.", "Zoë"), "utf-8"
    )
    episode, _, [prompt] = play([ANSWER.replace(END, "!")], chat_template=str(path), end_ids=[2])
    assert prompt.startswith("<|im_start|>system\nZoë") and tokenizer.decode([2]) == "!"
    assert episode.turns[0].reply.stop is Stop.END_TOKEN
    path.write_text("{{ 1 }}\n{% if %}")
    with pytest.raises(UsageError, match=r"my\.jinja failed at line 2"):
        play([ANSWER], chat_template=str(path))


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize(
    ("env", "template", "context", "shown"),
    [
        (sokoban(), None, {}, "</answer>"),
        (sokoban(), None, {**BARE, "restrict_actions": True}, " || "),
        (EnvSettings(id="ragenv/Calculator-v0"), None, {}, "<tool_call>"),
        (EnvSettings(id="ragenv/Calculator-v0"), LLAMA, {}, '"parameters"'),
        (EnvSettings(id="ragenv/CodeSandbox-v0", options={"task": "math"}), None, {"dialect": "code"}, "```output"),
    ],
)  # fmt: skip
def test_the_oracle_wins_in_every_dialect(tokenizer, env, template, context, shown, think):
    tokenizer.chat_template = template or tokenizer.chat_template
    contexts = ContextManager(tokenizer, ContextSettings(**{"think": think, **context}))
    with EnvStateManager({"env": env}, StreamSettings(groups=4, group_size=1)) as manager:
        episodes = asyncio.run(play_all(manager.instances(0), TokenPlayer(oracle, contexts)))
    assert all(episode.success for episode in episodes)
    assert not any(turn.outcome.penalty for episode in episodes for turn in episode.turns)
    assert shown in trained(tokenizer, contexts.rows(episodes))


def test_each_tag_of_a_mix_has_its_own_format(tokenizer):
    own = {"context": BARE, "turn": {"max_turns": 1}}
    envs = {"a": scripted_env().model_copy(update=own), "b": scripted_env()}
    episodes, *_ = run(tokenizer, [f"go{END}"], envs, groups=2)
    assert [(len(e.turns), e.turns[0].text) for e in episodes] == [(1, "go"), (5, "<think>go")]


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (sokoban(), {"context": {"dialect": "code"}}, "needs an environment with tools"),
        (sokoban(), {"turn": {"min_turns": 1}}, "need tools"),
        (EnvSettings(id="ragenv/Calculator-v0"), {"context": BARE}, "cannot call"),
        (sokoban(), {"context": {"turn_end": "x", "history": "rerender"}}, "cannot go with"),
    ],
)
def test_settings_that_do_not_fit_the_environment(tokenizer, env, settings, cause):
    with pytest.raises(UsageError, match=cause):
        run(tokenizer, [ANSWER], env, **settings)


def test_a_huge_result_costs_only_what_is_kept(tokenizer, monkeypatch):
    def dump() -> str:
        """Gives 10 MB."""
        return "start " + "x " * 5_000_000 + "the end"

    lengths, encode = [], type(tokenizer).encode

    def counted(self, text, **keywords):
        lengths.append(len(text))
        assert len(text) < 100_000
        return encode(self, text, **keywords)

    monkeypatch.setattr(type(tokenizer), "encode", counted)
    env = EnvSettings(id="ragenv/Calculator-v0", options={"tools": [dump]})
    context = {"think": False, "max_observation_tokens": 100, "observation_keep": "both"}
    [episode], _, _ = run(tokenizer, [tagged('{"name": "dump"}'), ANSWER], env, context=context)
    prompt = tokenizer.decode(list(episode.prompt_ids(1)))
    assert lengths and "start x" in prompt and "x the end" in prompt
    assert len(episode.turns[0].outcome.results[0]) < 100_000
