"""Question answering, and rewards of the user's own."""

import json

import gymnasium as gym
import pytest

import ragenv
from ragenv import UsageError
from ragenv.config import EnvSettings
from ragenv.tools import ToolResult
from tests.own_agents import END, write_rows
from tests.scripted import run


def make(tmp_path, row, **options):
    (tmp_path / "one.jsonl").write_text(json.dumps(row))
    env = gym.make("ragenv/QA-v0", dataset=tmp_path / "one.jsonl", **options)
    env.reset(seed=0)
    return env


@pytest.mark.parametrize(
    ("truth", "reply", "right"),
    [
        ("Eiffel Tower", "the eiffel  tower.", True), (["Rome", "Roma"], "ROMA", True),
        ("U.S. Navy", "US Navy", True), ("O'Brien", "O\u2019Brien", True), ("A", "a.", True),
        ("1000", "1,000", True), (3.5, "3.50", True), ("Paris", "<think>Rome?</think> Paris", True),
        ("Paris", "So: <answer>Rome</answer> no, <answer> Paris </answer>", True),
        ("Paris", "It is \\boxed{Paris}", True), ("東京", "東京。", True), ("+", "+", True),
        ('{"a": 1}', '{"a": 1}', True), ("Caf\u00e9", "Cafe\u0301", True),
        ("Paris", "Paris or Rome", False), ("Paris", "", False), ("A", "the", False),
        ("3.5", "35", False), ("-5", "5", False), ("C++", "C", False), ("+", "-", False),
        ("Vitamin A", "Vitamin", False), ("route 3.5", "route 35", False), ("कि", "का", False),
        ("C", "A, C", False), ("B", "A B", False), ("or C", "A or C", False), ("x<5", "x>5", False),
        ("1-2", "1+2", False), ("2*3", "2^3", False), ("O", "O-", False), ("Jean-Luc", "**jean luc**", True),
        ("Paris", "<think>Paris", False), ("-5 and 2", "5 and 2", False),
    ],
)  # fmt: skip
def test_normalised_exact_match(tmp_path, truth, reply, right):
    _, reward, done, _, info = make(tmp_path, {"question": "Q?", "answer": truth}).step(reply)
    assert (reward, done, info["success"]) == (right, True, right)


def test_the_preset_adds_nothing_to_the_prompt_or_the_reward(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl")
    result = ragenv.evaluate(env="qa", dataset=rows, model="tiny", episodes=1, out=tmp_path / "out")
    [episode] = result.episodes
    vocabulary = json.loads((tmp_path / "out/vocabulary.json").read_text())
    prompt = "".join(vocabulary[id] for id in episode.prompt_ids(0))
    assert (
        prompt == f"<|im_start|>user\n{episode.turns[0].observation}{END}\n<|im_start|>assistant\n"
    )
    assert episode.score == 0 and result.metrics["baselines"]["oracle"]["success"] == 1


def look(word: str) -> ToolResult:
    """Looks a word up."""
    return ToolResult(word.upper(), metrics={"letters": len(word)})


def test_a_reward_function_sees_the_row_and_the_conversation(tmp_path, tokenizer):
    def reward(data_source, solution_str, ground_truth, extra_info, messages):
        seen.update(extra_info, messages=messages, reply=solution_str)
        return {"score": 0.5, "tidy": True}

    seen = {}
    row = {"question": "Q?", "db": "shop", "extra_info": {"index": 4}}
    (tmp_path / "one.jsonl").write_text(json.dumps(row))
    options = {
        "dataset": {"train": f"{tmp_path}/one.jsonl", "val": write_rows(tmp_path / "val.jsonl")},
        "tools": [look],
        "reward_function": reward,
    }
    calls = "".join(
        f'<tool_call>{{"name": "look", "arguments": {{"word": "{w}"}}}}</tool_call>'
        for w in ("a", "abc")
    )
    env = EnvSettings(id="ragenv/QA-v0", options=options)
    [episode], _, _ = run(
        tokenizer, [f"Hm. {calls}{END}", "Done" + END], env, context={"think": False}
    )
    question, calling, first, second, answer = seen.pop("messages")
    assert seen == {"question": "Q?", "db": "shop", "index": 4, "num_turns": 2, "reply": "Done"}
    assert [m["content"] for m in (question, calling, first, second, answer)] == [
        "Q?",
        f"Hm. {calls}",
        "A",
        "ABC",
        "Done",
    ]
    assert [call["id"] for call in calling["tool_calls"]] == [
        first["tool_call_id"],
        second["tool_call_id"],
    ]
    assert episode.metrics == {"look/letters": 2, "tidy": 1, "execution_error": 0}


def test_without_tools_a_reply_in_json_is_the_answer(tmp_path, tokenizer):
    def reward(solution_str, **_):
        return solution_str == reply

    reply = '{"name": "Ada"} {"name": "Bo"}'
    options = {"dataset": write_rows(tmp_path / "rows.jsonl"), "reward_function": reward}
    env = EnvSettings(id="ragenv/QA-v0", options=options)
    assert run(tokenizer, [reply + END], env, context={"think": False})[0][0].success


def brevity(solution_str, **_):
    return {"score": 1 / len(solution_str), "letters": len(solution_str)}


REWARDS = {"right": {"function": "builtin"}, "brief": {"function": brevity, "weight": 0.5}}


def test_weighted_rewards_add_up_and_the_first_decides_success(tmp_path):
    for reply, total, won in (("Rome", 1.125, True), ("Oslo", 0.125, False)):
        env = make(tmp_path, {"question": "Q?", "answer": "Rome"}, rewards=REWARDS)
        _, reward, _, _, info = env.step(reply)
        assert (reward, info["success"]) == (total, won)
        assert info["metrics"] == {"right": won, "brief": 0.25, "brief/letters": 4}


def test_the_parts_reach_the_summary_the_json_and_the_report(tmp_path):
    (tmp_path / "rows.json").write_text(
        json.dumps([{"question": f"{n}?", "answer": "Rome"} for n in range(40)])
    )
    given = {"dataset": tmp_path / "rows.json", "settings": {"options.rewards": REWARDS}}
    result = ragenv.evaluate(env="qa", policy="oracle", out=tmp_path / "out", **given)
    assert result.metrics["metrics"] == {"right": 1, "brief": 0.25, "brief/letters": 4}
    assert "brief/letters" in result.summary and "brief/letters" in result.report.read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "has no answer"),
        ({"rewards": REWARDS}, "has no answer"),
        (
            {"rewards": REWARDS, "reward_function": brevity},
            "reward_function has no effect with rewards",
        ),
        ({"rewards": {"a": {"function": brevity, "wieght": 2}}}, "Did you mean 'rewards.a.weight'"),
        ({"tools": [{"serch": "docs"}]}, "must have the key 'mcp' or 'search'"),
    ],
)
def test_a_mistake_is_named(tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        make(tmp_path, {"question": "Q?"}, **options)
