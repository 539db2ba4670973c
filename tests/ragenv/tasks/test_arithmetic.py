import pytest

from ragenv.tasks.arithmetic import ExpressionError, evaluate, format_number


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("12+7*(3-1)", "26"), ("8/2", "4"), ("81//9+3", "12"), ("-7%3", "2"), ("0.1+0.2", "0.3"),
        ("2**90", str(2**90)), ("1.01**400", "53.5241172082944"), ("2**-2", "0.25"),
        ("05 \u00d7 3\n+ .5", "15.5"), ("9**0.5", "3"), ("1.0001**100000", "22015.4560485522"),
    ],
)  # fmt: skip
def test_the_calculator(expression, value):
    assert format_number(evaluate(expression)) == value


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
