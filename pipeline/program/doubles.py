"""Transcendental functions that are good to float64, built from arithmetic that every backend has.

Backends approximate these only in float32. That is too coarse for a model that asks for float64,
as a phase accumulator does. Each function takes and returns a Program's values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

_HALVINGS = 12  # bring the largest useful exponent, 710, under 0.2
_PI_HIGH = round(math.pi * 2**20) / 2**20  # so few bits that its multiples are exact
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is what math.pi itself lacks


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = x * total + coefficient
    return total


def _expm1_of_magnitude(x: Any) -> Any:
    small = x.map("abs").map("min", 710.0) * 2.0**-_HALVINGS
    result = small * _polynomial(small, [1 / math.factorial(n) for n in range(1, 13)])
    for _ in range(_HALVINGS):
        result = result * (result + 2)
    return result


def _exp(x: Any) -> Any:
    grown = _expm1_of_magnitude(x) + 1
    return (x < 0).where(1 / grown, grown)


def _log(x: Any) -> Any:
    """Corrects the float32 logarithm. Four square roots bring any float64 into float32's range."""
    guess = x.sqrt().sqrt().sqrt().sqrt().float().log().map("float64") * 16
    error = x * _exp(-guess) - 1
    corrected = guess + error * _polynomial(error, [1, -1 / 2, 1 / 3])
    return (guess.map("abs") < 708).where(corrected, guess)


def _is_even(whole: Any) -> Any:
    return (whole * 0.5).map("floor").map("eq", whole * 0.5)


def _sine(x: Any, half_turns_ahead: float) -> Any:
    whole = (x * (1 / math.pi) + half_turns_ahead).map("round")
    taken_off = whole - half_turns_ahead
    rest = x - taken_off * _PI_HIGH - taken_off * _PI_LOW
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(11)]
    result = rest * _polynomial(rest * rest, series)
    return _is_even(whole).where(result, -result)


def _tanh(x: Any) -> Any:
    grown = _expm1_of_magnitude(x.map("abs").map("min", 20.0) * 2)
    magnitude = grown / (grown + 2)
    return (x < 0).where(-magnitude, magnitude)


def _atan(x: Any) -> Any:
    """Corrects the float32 angle by the tangent of its error."""
    x = x.map("max", -1e30).map("min", 1e30)
    guess = x.float().map("atan").map("float64")
    sine, cosine = _sine(guess, 0), _sine(guess, 0.5)
    return guess + (x * cosine - sine) / (cosine + x * sine)


def _erf(x: Any) -> Any:
    """A series whose terms all have one sign (Abramowitz and Stegun, 7.1.6). Past 6, erf is 1."""
    x = x.map("max", -6.0).map("min", 6.0)
    series: Any = 1.0
    for odd in range(201, 1, -2):
        series = x * x * (2 / odd) * series + 1
    return x * series * _exp(-(x * x)) * (2 / math.sqrt(math.pi))


def _pow(x: Any, exponent: Any) -> Any:
    magnitude = _exp(exponent * _log(x.map("abs")))
    is_whole = exponent.map("floor").map("eq", exponent)
    of_negative = is_whole.where(_is_even(exponent).where(magnitude, -magnitude), math.nan)
    is_one = exponent.map("eq", 0) | x.map("eq", 1)
    return is_one.where(1.0, (x < 0).where(of_negative, magnitude))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": _exp,
    "log": _log,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
    "tanh": _tanh,
    "atan": _atan,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (_exp(-x) + 1),
    "pow": _pow,
}
