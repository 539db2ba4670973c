"""Each parser gets seeded mutations of good input. It may refuse them, but only in its own way."""

import contextlib
import functools
from random import Random

import gymnasium
import pytest

from ragenv import UsageError
from ragenv.chat.call_formats import CallFormat
from ragenv.chat.dialects import AnswerTags, BareLine, CodeFences, FunctionCalls
from ragenv.chat.fences import find_code, last_program
from ragenv.config.loader import parse_overrides
from ragenv.config.resolve import play_settings
from ragenv.envs.sokoban.levels import read_levels
from ragenv.envs.textworld.commands import BadCommand, clean
from ragenv.tasks.answers import final_answer
from ragenv.tasks.arithmetic import ExpressionError, evaluate, format_number
from ragenv.tasks.columns import Columns
from ragenv.tasks.grader import Grader
from ragenv.tasks.problems import problems
from ragenv.tasks.tables import read_table
from ragenv.tools.loading import load_tools
from ragenv_train.config.resolve import resolve

ROUNDS = 250
ODD = [*"\0\n\r\t\"'\\{}[]():,;#$@*-.=&!|0", "é", "٣", "²", "😀", "\u2028", "null", "1e999", "${", "**", "[]", "{}", "9" * 30, "true", " "]  # fmt: skip


def mutations(good, rounds=ROUNDS):
    for seed in range(rounds):
        rng, text = Random(seed), good
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(text) + 1)
            stop, other = start + rng.choice([0, 1, 1, 3, 12]), rng.randrange(len(good))
            text = (
                text[:start]
                + rng.choice(["", *rng.sample(ODD, 3), good[other : other + 9]])
                + text[stop:]
            )
        yield text


def outcomes(read, good, refusal, rounds=ROUNDS):
    """Whether each mutation was taken. Some must be and some not, or the fuzzing shows nothing."""
    taken = set()
    for text in mutations(good, rounds):
        try:
            read(text)
            taken.add(True)
        except refusal as error:
            assert str(error)
            taken.add(False)
        except Exception as error:
            pytest.fail(f"{text!r}: {error!r}")
    return taken


def dataset(needs):
    return lambda path: problems(read_table(str(path)), Columns(), needs, None)


def tools(path):
    from ragenv.sandbox import SandboxSettings

    return load_tools([str(path)], SandboxSettings())


FILES = {
    "levels.txt": (read_levels, "; 1\n######\n#.####\n#  ###\n#$ ###\n# @ ##\n######\n"),
    "sums.csv": (dataset("answer"), 'question;answer\n"1; and 2";3,5\nfour;4\n'),
    "sums.jsonl": (dataset("answer"), '{"prompt": [{"role": "user", "content": "a"}], "reward_model": {"ground_truth": 1}, "extra_info": {"tools_kwargs": {"calculator": {}}}}\n'),
    "code.jsonl": (dataset("tests"), '{"question": "a", "tests": ["assert f(1) == 2"]}\n{"question": "b", "tests": {"inputs": ["1"], "outputs": ["2"]}}\n'),
    "tools.yaml": (tools, "tools:\n- class_name: calculator\n  config: {}\n  tool_schema: {function: {name: c, parameters: {properties: {expression: {}}}}}\n"),
    "play.yaml": (lambda path: play_settings(None, config=path), "envs:\n  a: &a {id: b, options: {size: [6, 6]}}\n  c: *a\nturn: {max_turns: '${envs.a.options.size.0}'}\nval: {tags: [a]}\n"),
    "train.yaml": (lambda path: resolve(path, {}, bool), "env: bandit\nmodel: {name: tiny}\ntrain: {tags: [bandit]}\nprofiles: {tiny: {steps: 3}}\n"),
    "verl.yaml": (lambda path: resolve(path, {"env": "bandit"}, bool), "actor_rollout_ref: {rollout: {n: 4}, actor: {optim: {lr: 1e-6}}}\nalgorithm: {adv_estimator: grpo}\ndata: {train_batch_size: 8}\n"),
}  # fmt: skip


@pytest.mark.parametrize("name", FILES)
def test_files(tmp_path, name):
    read, good = FILES[name]

    def through_a_file(text):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}{name}"
        path.write_text(text, "utf-8")
        read(path)

    through_a_file(good)
    rounds = ROUNDS // 3 if name.endswith(".yaml") else ROUNDS
    assert outcomes(through_a_file, good, UsageError, rounds) == {True, False}


@pytest.mark.parametrize(
    ("read", "good", "refusal"),
    [
        (lambda text: parse_overrides([text]), "a.b={c: [1, !!int 2], d: '${e}'}", UsageError),
        (
            lambda text: format_number(evaluate(text)),
            "(12.5 + 7) * -3 ** 2 // 4 % 5 / 1e3",
            ExpressionError,
        ),
        (clean, "take the red key from chest", BadCommand),
    ],
)
def test_lines(read, good, refusal):
    assert outcomes(read, good, refusal) == {True, False}


@pytest.mark.parametrize(
    "dialect", [AnswerTags(True, "||", ()), BareLine(True, "||", ()), FunctionCalls(True, (), CallFormat()), CodeFences(True, ())]
)  # fmt: skip
def test_any_reply_can_be_read(dialect):
    call = '{"name": "python", "arguments": {"code": "print(1)"}}'
    for text in mutations(dialect.write([call, call], "so")):
        for choice in ("auto", "none", "expected"):
            actions, starts = dialect.read(text, choice, cut_off=False)
            assert all(isinstance(action, str) for action in actions)
            assert list(starts) == sorted(starts) and all(0 <= at < len(text) for at in starts)


@pytest.mark.parametrize(
    "good", [r"So \boxed{-1{,}200 \frac{3}{4} \text{ cm}}", "#### x = 1.5e3/7 dollars."]
)
def test_any_answer_equals_itself(good):
    answers = list(filter(None, map(final_answer, mutations(good))))
    assert answers and all(Grader().is_right(answer, answer) for answer in answers)


@pytest.mark.parametrize("name", ["Calculator", "Countdown"])
def test_any_action_is_an_ordinary_step(name):
    with contextlib.closing(gymnasium.make(f"ragenv/{name}-v0")) as env:
        reset = functools.partial(env.reset, seed=0)
        reset()
        for action in mutations(env.unwrapped.solve()[0]):
            reset()
            observation, reward, *_ = env.step(action)
            assert observation.encode() and -2 < reward <= 1


def test_long_repeats_that_once_took_quadratic_time(tmp_path):
    assert find_code("<python>" * 200_000) is last_program("<python>" * 200_000) is None
    (path := tmp_path / "levels.txt").write_text("#" + "$" * 1_000_000 + "x")
    with pytest.raises(UsageError, match="holds no Sokoban level"):
        read_levels(path)
