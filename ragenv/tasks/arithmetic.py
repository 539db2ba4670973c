"""Evaluates arithmetic exactly, by walking its syntax tree. Size and time are bounded."""

import ast
import decimal
import math
import operator
import re
import warnings
from collections.abc import Callable
from fractions import Fraction
from typing import Any

MAX_LENGTH = 1000
MAX_BITS = 8192

_SIGNS = str.maketrans({"\u00d7": "*", "\u00f7": "/", "\u2212": "-"})
_LEADING_ZEROS = re.compile(r"(?<![\w.])0+(?=\d)")
_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_ALLOWED = "use only numbers, parentheses and + - * / // % **"
_ROUNDING = decimal.Context(prec=30, Emax=1000, Emin=-1000)
_TOO_LARGE = "the result is too large"


class ExpressionError(ValueError):
    """Its message is meant for the model that wrote the expression."""


def evaluate(expression: str) -> Fraction:
    if len(expression) > MAX_LENGTH:
        raise ExpressionError(f"the expression is longer than {MAX_LENGTH} characters")
    source = _LEADING_ZEROS.sub("", " ".join(expression.translate(_SIGNS).split()))
    if re.search(r"\d,\d", source):
        raise ExpressionError("write numbers without commas")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ExpressionError(f"this is not an arithmetic expression; {_ALLOWED}") from None
    try:
        return _value(tree.body)
    except ZeroDivisionError:
        raise ExpressionError("division by zero") from None
    except (OverflowError, decimal.Overflow):
        raise ExpressionError(_TOO_LARGE) from None
    except RecursionError:
        raise ExpressionError("the expression is nested too deeply") from None


def format_number(value: Fraction) -> str:
    """A whole number in full, and any other to 15 significant digits."""
    if value.denominator == 1:
        return str(value.numerator)
    context = decimal.Context(prec=15)
    rounded = context.divide(value.numerator, value.denominator).normalize(context)
    return format(rounded, "f" if -15 < rounded.adjusted() < 15 else "e")


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            if isinstance(number, float) and math.isinf(number):
                raise OverflowError
            return Fraction(repr(number))  # 0.1 means one tenth, not the nearest binary fraction.
        case ast.UnaryOp(ast.UAdd() | ast.USub() as sign, operand):
            return _value(operand) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, ast.Pow(), right):
            return _power(_value(left), _value(right))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            result = Fraction(_OPERATORS[type(operation)](_value(left), _value(right)))
            if abs(result) >= 1 << MAX_BITS:
                raise OverflowError
            return result if _bits(result) <= 2 * MAX_BITS else Fraction(float(result))
        case ast.BinOp(op=ast.BitXor()):
            raise ExpressionError("write a power with **, not ^")
    raise ExpressionError(_ALLOWED)


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator == 1 and _bits(base) * abs(exponent) <= MAX_BITS:
        return base**exponent.numerator
    if base < 0 and exponent.denominator != 1:
        raise ExpressionError("a negative number has no real root")
    if not base and exponent < 0:
        raise ZeroDivisionError
    power = _ROUNDING.power(
        _ROUNDING.divide(base.numerator, base.denominator),
        _ROUNDING.divide(exponent.numerator, exponent.denominator),
    )
    if power.adjusted() >= _ROUNDING.prec:  # Its last digits would be made up.
        raise OverflowError
    return Fraction(power)


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
