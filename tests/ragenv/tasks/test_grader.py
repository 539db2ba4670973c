"""The pairs of answers in pairs.txt, and the ways to mark an answer, in each environment that grades one."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import pytest

from ragenv import UsageError
from ragenv.tasks import grader
from ragenv.tasks.answers import final_answer
from ragenv.tasks.grader import Grader

ENVIRONMENTS = {"QA": {}, "Calculator": {}, "CodeSandbox": {"task": "math"}}


def pairs():
    """Each reply, right answer, question and reward."""
    for line in Path(__file__).with_name("pairs.txt").read_text("utf-8").splitlines():
        if line and not line.startswith("#"):
            pair, _, question = line.partition(" ?? ")
            reply, sign, truth = re.fullmatch(r"(.+) (=/?=>?) (.+)", pair).groups()
            yield reply, truth, question, "/" not in sign
            if not sign.endswith(">"):
                yield truth, reply, question, "/" not in sign


@pytest.fixture(params=ENVIRONMENTS)
def rewards(request, tmp_path):
    def rewards(replies, truths, questions=None):
        questions = questions or [""] * len(truths)
        rows = [
            {"question": f"{number}. {question}", "answer": truth}
            for number, (question, truth) in enumerate(zip(questions, truths, strict=True))
        ]
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        options = ENVIRONMENTS[request.param] | {"dataset": tmp_path / "rows.json"}
        env = gym.make(f"ragenv/{request.param}-v0", **options)
        for index, reply in enumerate(replies):
            env.reset(options={"index": index})
            yield env.step(reply)[1]

    return rewards


def test_pairs_of_answers(rewards):
    table = list(pairs())
    replies, truths, questions, _ = zip(*table, strict=True)
    earned = rewards([f"So \\boxed{{{reply}}}." for reply in replies], truths, questions)
    assert [row for row, reward in zip(table, earned, strict=True) if reward != row[-1]] == []


MARKED = {
    "<answer>12</answer>": 1, "<answer>\n12\n</answer>": 1, r"<answer>So \boxed{12}</answer>": 1,
    "<answer>#### 12</answer>": 1, r"\boxed 12": 1, r"So $\boxed 12$ it is.": 1, r"\boxed 12. Done": 1,
    r"\boxed \frac{24}{2}": 1, r"\fbox{ 12.0}": 1, "#### 1\n#### 12": 1, r"\boxed{6}, no, \boxed{12}": 1,
    r"\boxed{6}, no, <answer>12</answer>": 1, "\\boxed{12}\n#### Step 3: check": 1,
    r"\boxed{12}, in a \boxed as asked": 1, "<answer>12</answer> as <answer>...</answer> asks": 1,
    r"<answer>12</answer>, no, \boxed{6}": 0, r"\boxed 12 or 13": 0, r"\boxed 123": 0, r"\boxed 12.5": 0,
    r"\boxed{12} \boxed{13": 0, "<think><answer>12</answer>": 0, "<answer>12 13</answer>": 0,
}  # fmt: skip


def test_ways_to_mark_the_answer(rewards):
    assert dict(zip(MARKED, rewards(MARKED, ["12"] * len(MARKED)), strict=True)) == MARKED


@pytest.mark.parametrize("reply", [r"\boxed{17", "17", r"\boxed{}", "<answer></answer>", "####"])
def test_no_answer(reply):
    assert final_answer(reply) is None


@pytest.mark.parametrize(
    ("answer", "truth"),
    [("6*7", "42"), ("1990-1995", "1991-1996"), ("3, 1, 2", "1, 2, 3"), ("2 and 9", "9, 2")],
)
def test_only_a_task_of_mathematics_reads_everything_as_a_formula(answer, truth):
    assert Grader(mathematics=True).is_right(answer, truth)
    assert not Grader().is_right(answer, truth)


def test_grading_from_threads_beside_a_power_tower():
    answers = [("9^{9^{9^9}}", "1"), *((rf"\sqrt{{{n * n}}}", str(n)) for n in range(16))]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda pair: Grader(mathematics=True).is_right(*pair), answers))
    assert results == [False] + [True] * 16


def test_questions_need_no_sandbox_but_mathematics_does(monkeypatch, caplog):
    def refuse(isolation):
        raise UsageError("The sandbox needs Linux.")

    monkeypatch.setattr(grader, "formula_comparer", refuse)
    without = Grader(isolation="one that no other test has cached")
    assert without.is_right("x² + 1", "x^2+1") and not without.is_right("1 + x^2", "x^2+1")
    assert "only if it is written as in the dataset. The sandbox needs Linux." in caplog.text
    with pytest.raises(UsageError, match="needs Linux"):
        Grader(mathematics=True)
