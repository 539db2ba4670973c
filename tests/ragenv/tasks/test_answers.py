from concurrent.futures import ThreadPoolExecutor

import pytest

from ragenv.tasks.answers import final_answer, same_answer
from ragenv.tasks.arithmetic import ExpressionError, as_text, evaluate
from ragenv.tasks.symbolic import symbolic_grader

BOTH = [
    (r"\boxed{\frac{3}{8}}", "3/8", r"\frac{3}{7}"),
    (r"\boxed{12,500}", "12500", "500"),
    (r"\boxed{12{,}500}", "12500", "500"),
    (r"\boxed{315}. So \boxed{315}", "315", "315315"),
    (r"\boxed{6}, no, \boxed{9}", "9", "6"),
    (r"\boxed{- 3/4}", "-0.75", "0.75"),
    (r"\boxed{3 1/4}", "13/4", "3"),
    (r"\boxed{\frac{1}{3^{60}}}", r"\frac{1}{3^{60}}", r"\frac{1}{3^{61}}"),
    (r"\fbox{17}", "17", "1"),
    (r"\boxed{ 19.0}" + " and so on" * 20, "19", "190"),
    (r"\boxed{3\frac12}", "3.5", "1.5"),
    ("#### 1\n#### $1,234.50.", "1234.5", "1"),
    ("\\boxed{7}\n#### Why it works", "7", "8"),
    ("\\boxed{7}\n#### Step 3: check", "7", "3"),
    (r"\boxed{0.0000004}", "0.0000004", "0.0000001"),
    (r"\boxed{0.0}", "0", r"\frac{1}{3^{60}}"),
    (r"\boxed{007}", "7", "0"),
    (r"\boxed{0.30000000000000004}", "0.3", "0.31"),
    (r"\boxed{123456789012345678}", "123456789012345678", "123456789012345679"),
    (r"\boxed{\text{Blue}}", "blue", "red"),
]


@pytest.fixture(params=["by value", "symbolic"])
def same(request):
    return same_answer if request.param == "by value" else symbolic_grader("auto").same


@pytest.mark.parametrize(("reply", "right", "wrong"), BOTH)
def test_answers(same, reply, right, wrong):
    assert same(final_answer(reply), right)
    assert not same(final_answer(reply), wrong)


@pytest.mark.parametrize("reply", [r"\boxed{17", "17", r"\boxed{}", r"\boxed{3} \boxed{17", "####"])
def test_no_answer(reply):
    assert final_answer(reply) is None


@pytest.mark.parametrize(
    "answer",
    ["41 or 42", "41, 42", "4 2", "42 Million", r"42 \text{ million}", "42 fourths", "4*2", "42/0"],
)
def test_hedging_earns_nothing(same, answer):
    assert not same(answer, "42")


def test_a_unit_is_passed_over_but_a_sum_is_not_worked_out():
    assert same_answer(r"42 \text{ red apples}", "42")
    assert not same_answer("5 cm", "5 km")
    assert not same_answer("6*7", "42")


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"\sqrt{2}", r"\frac{2}{\sqrt2}", r"\sqrt{3}"),
        ("(x+1)^2", "x^2+2x+1", "x^2+1"),
        ("(1, 2]", r"\left(1,2\right]", "(1, 2)"),
        (r"2\pi", r"2 \cdot \pi", "2"),
        ("0.333333", "1/3", "0.3"),
    ],
)
def test_symbolic_answers(answer, right, wrong):
    grader = symbolic_grader("auto")
    assert (grader.same(answer, right), grader.same(answer, wrong)) == (True, False)


def test_grading_from_threads_beside_a_power_tower():
    pairs = [("9^{9^{9^9}}", "1"), *((rf"\sqrt{{{n * n}}}", str(n)) for n in range(64))]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda pair: symbolic_grader("auto").same(*pair), pairs))
    assert results == [False] + [True] * 64


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("12+7*(3-1)", "26"), ("8/2", "4"), ("81//9+3", "12"), ("-7%3", "2"), ("0.1+0.2", "0.3"),
        ("2**90", str(2**90)), ("1.01**400", "53.5241172082944"), ("2**-2", "0.25"),
        ("05 \u00d7 3\n+ .5", "15.5"), ("9**0.5", "3"), ("1.0001**100000", "22015.4560485522"),
    ],
)  # fmt: skip
def test_the_calculator(expression, value):
    assert as_text(evaluate(expression)) == value


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("7**7**7**7", "too large"), ("(((7**60)**60)**60)**60", "too large"), ("1e999", "too large"),
        ("5/0", "division by zero"), ("0**-1", "division by zero"), ("2^3", r"with \*\*"),
        ("1,000", "without commas"), ("(-8)**0.5", "no real root"), ("abs(1)", "only numbers"),
        ("True+1", "only numbers"), ("'a'*9", "only numbers"), ("", "not an arithmetic"),
        ("1+" * 600, "longer than"), ("-" * 999 + "1", "nested"), ("\0", "not an arithmetic"),
    ],
    ids=lambda text: ascii(text[:20]),
)  # fmt: skip
def test_the_calculator_explains_what_it_will_not_do(expression, cause):
    with pytest.raises(ExpressionError, match=cause):
        evaluate(expression)


@pytest.mark.parametrize(
    ("reply", "cell"),
    [("Zo\u00eb", "Zoe\u0308"), ("7", "\uff17"), ("1200", "1.2E+03"), ("-3", "\u22123")],
)
def test_an_answer_as_a_file_may_spell_it(reply, cell):
    assert same_answer(reply, cell)
