import json
import random
import re
from itertools import islice

import gymnasium as gym
import pytest

from ragenv import UsageError
from ragenv.chat.calls import write_call
from ragenv.chat.fences import fenced
from ragenv.envs.code import code_tasks, math_tasks
from ragenv.tasks.arithmetic import evaluate

CALCULATOR, CODE = "ragenv/Calculator-v0", "ragenv/CodeSandbox-v0"
SUM = write_call("calculator", {"expression": "6*7"})


@pytest.fixture
def make(tmp_path):
    def make(name=CALCULATOR, row=None, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        path.write_text(json.dumps(row or {"question": "Six sevens?", "answer": 42}))
        env = gym.make(name, dataset=path, **options)
        env.reset()
        return env

    return make


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ('{"name": "calculator", "arguments": {"expression": "1"}', "not JSON: Expecting ','"),
        ('{"arguments": {}}', "has no name"),
        ('{"name": "calculator", "arguments": [3, 4]}', "arguments must be an object"),
        (
            '{"name": "calcultor", "arguments": {}}',
            "no tool 'calcultor'; the tools are: calculator",
        ),
        ('{"name": "calculator", "arguments": {}}', "needs the argument 'expression'"),
        (write_call("calculator", {"expression": "1", "x": 2}), "has no argument 'x'"),
        (write_call("calculator", {"expression": [1]}), "must be of type string"),
        ("<tool_call>calculator(1)</tool_call>", "not in the form"),
        ('{"a":' * 100_000, "too deeply nested"),
    ],
    ids=lambda text: text[:40],
)
def test_a_malformed_call_gets_its_own_message_and_play_goes_on(make, action, message):
    env = make()
    observation, reward, terminated, _, info = env.step(action)
    assert message in observation and len(observation) < 200
    assert (reward, terminated, info["valid"]) == (0, False, False)
    assert env.step(SUM)[0] == "42"


@pytest.mark.parametrize(
    "call",
    [
        {"name": "calculator", "parameters": {"expression": "6*7"}},
        {"name": "calculator", "arguments": '{"expression": "6*7"}'},
        {"name": "calculator", "arguments": {"expression": 42}},
    ],
)
def test_other_spellings_of_a_call(make, call):
    assert make().step(json.dumps(call))[0] == "42"


@pytest.mark.parametrize(
    ("actions", "reward"),
    [
        ([SUM, "so</think>\\boxed{42.0}"], 1),
        ([SUM, "so</think>#### 41"], -1),
        ([SUM, "\\boxed{42}"], 0.5),
        ([SUM, "\\boxed{42}</think>42"], -1.25),
        (["so</think>\\boxed{42}"], 0.875),
        (['{"', '{"', SUM, "so</think>\\boxed{42}"], 0.9375),
        ([SUM.replace("*7", "/0"), "so</think>\\boxed{42}"], 0.96875),
    ],
)
def test_penalties(make, actions, reward):
    names = ("think_format", "answer_format", "no_tool_use", "invalid_action", "execution_error")
    env = make(wrong_reward=-1, penalties={name: -(0.5**n) for n, name in enumerate(names, 1)})
    assert sum(env.step(action)[1] for action in actions) == reward


def test_the_answer_checker_never_reveals_the_answer(make):
    env = make(row={"question": "?", "answer": "So.\n#### 1,234"}, tools="calc_gsm8k_reward")
    guesses = ("7", "it is 1234", "none")
    replies = [env.step(write_call("calc_gsm8k_reward", {"answer": each}))[0] for each in guesses]
    assert replies == ["7 scores 0.0", "1234 scores 1.0", "error: the answer holds no number"]


def test_a_worked_solution_gives_the_oracle_its_calls(make):
    env = make(row={"question": "?", "answer": "<<2*3=6>>6 then <<6*7=42>>42\n#### 42"})
    assert env.step(env.unwrapped.solve()[0])[0] == "6"
    assert env.unwrapped.solve() == [SUM, "\\boxed{42}"]


def test_rows_switch_tools_on_and_give_them_arguments(make):
    def row(**tools_kwargs):
        return {"question": "?", "answer": 1, "extra_info": {"tools_kwargs": tools_kwargs}}

    both, third = ["calculator", "python"], write_call("calculator", {"expression": "1/3"})
    env = make(row=row(calculator={"create_kwargs": {"digits": 3}}, python=None), tools=both)
    assert [tool["function"]["name"] for tool in env.unwrapped.tools] == ["calculator"]
    assert env.step(third)[0] == "0.333"
    assert "the tools are: none" in make(row=row(), tools=both).step(third)[0]
    with pytest.raises(UsageError, match="line 1: tools_kwargs names 'search'"):
        make(row=row(search={}))


def test_a_custom_reward_function(make, tmp_path):
    (tmp_path / "my reward.py").write_text(
        "def score(data_source, solution_str, ground_truth, extra_info):\n"
        "    right = solution_str == ground_truth['word'] + data_source + extra_info['end']\n"
        "    return {'score': 0.25, 'acc': right, 'pred': solution_str, 'size': 3}\n"
    )
    row = {"prompt": "?", "data_source": "b", "extra_info": {"end": "c"}}
    row["reward_model"] = {"ground_truth": {"word": "a"}}
    env = make(row=row, reward_function=f"{tmp_path}/my reward.py:score")
    _, reward, _, _, info = env.step("abc")
    assert (reward, info["success"], info["metrics"]["size"]) == (0.25, True, 3)
    env.reset()
    assert not env.step("abd")[4]["success"]
    with pytest.raises(UsageError, match="Did you mean 'score'"):
        make(reward_function=f"{tmp_path}/my reward.py:scores")


@pytest.mark.parametrize(("steps", "digits"), [(1, 1), (2, 4), (6, 2)])
def test_generated_sums_have_the_size_asked_for_and_the_right_answer(steps, digits):
    env = gym.make(CALCULATOR, style="arithmetic", steps=steps, digits=digits)
    for seed in range(100):
        expression = env.reset(seed=seed)[0].removeprefix("What is ").removesuffix("?")
        assert len(expression.split()) == 2 * steps + 1
        assert len(expression.split()[0].strip("(")) == digits
        assert env.step(f"#### {evaluate(expression)}")[1] == 1


@pytest.mark.parametrize("kind", math_tasks.KINDS)
@pytest.mark.parametrize("level", [1, 2, 3])
def test_each_kind_of_sum_agrees_with_its_program_in_every_split(kind, level):
    for split in ("train", "val", "test"):
        env = gym.make(CODE, task="math", kinds=[kind], level=level, split=split)
        env.reset(seed=level)
        call, answer = env.unwrapped.solve()
        assert f"\\boxed{{{env.step(call)[0]}}}" == answer


@pytest.mark.parametrize("kind", code_tasks.KINDS)
def test_each_kind_of_program_passes_its_tests_and_no_constant_does(kind):
    env = gym.make(CODE, kinds=[kind], split="val", grading="pass_rate")
    env.reset(seed=0)
    assert env.step(env.unwrapped.solve()[0])[1] == 1
    for task in islice(code_tasks.generate([kind], None, random.Random(0)), 30):
        assert len({test.rpartition(" == ")[2] for test in task.tests.asserts}) > 1
        assert not [test for test in task.tests.asserts if test[7:] in task.question]


def test_there_are_enough_kinds():
    assert min(len(math_tasks.KINDS), len(code_tasks.KINDS)) >= 15


@pytest.mark.parametrize(("grading", "reward"), [("all", -1), ("pass_rate", 0.5)])
def test_the_last_program_is_graded_whether_it_was_written_or_run(make, grading, reward):
    row = {"prompt": "?", "extra_info": {"test_cases": ["assert f(0) == 0", "assert f(1) == 2"]}}
    env, half = make(CODE, row, grading=grading, wrong_reward=-1), "def f(x): return x"
    assert env.step(f"{fenced('def f(x): return 2 * x')}\nNo:\n{fenced(half)}")[1] == reward
    env.reset()
    env.step(write_call("python", {"code": half}))
    assert env.step("Done.")[1] == reward


def test_state_lasts_for_an_episode_and_no_longer(make):
    def python(code):
        return env.step(write_call("python", {"code": code}))[0]

    look = "import os; print(globals().get('x'), os.listdir())"
    for persistent, seen in ((True, "1 ['a']"), (False, "None []")):
        env = make(CODE, task="math", sandbox={"persistent": persistent})
        assert python("x = 1; open('a', 'w').close(); x") == ""
        assert python(look) == seen
        env.reset()
        assert python(look) == "None []"


def test_restating_a_generated_question_earns_nothing():
    env = gym.make(CODE, task="math", kinds=["power_remainder"])
    base, exponent, modulus = re.findall(r"\d+", env.reset(seed=0)[0])
    assert env.step(f"\\boxed{{{base}^{{{exponent}}} \\mod {modulus}}}")[1] == 0


def test_odd_arguments_and_fences_are_graded_like_any_other(make):
    env = make(CODE, {"prompt": "?", "tests": ["assert f() == 1"]})
    assert env.step('{"name": "python", "arguments": {"code": "print(\'\\ud83d\')"}}')[0] == "?"
    env.step(write_call("python", {"code": 5}))
    assert env.step("Done.")[1] == 0
    env.reset()
    assert (
        env.step(f"{fenced('f = int')}\n1. Or:\n   ```Py\n   def f():\n       return 1\n   ```")[1]
        == 1
    )


def test_a_box_in_a_tool_result_earns_nothing(make):
    env = make(CODE, task="math")
    assert env.step(write_call("python", {"code": r"print('\\boxed{42}')"}))[0] == "\\boxed{42}"
    assert env.step("There.")[1] == 0
