"""Special functions in plain arithmetic, which XLA vectorises and which hold in the far tails.

XLA on a CPU calls the C library for each float64 logarithm, one element at a time. The polynomials
here run several times faster, to within a few units in the last place.

- log(2^k m) = k log 2 + 2 atanh((m - 1) / (m + 1)), for m within a factor sqrt(2) of 1, with the
  series of atanh economised by Chebyshev polynomials.
- exp(k log 2 + r) = 2^k P(r) / P(-r), for the Padé approximant P of degree six.
- The normal tail is a Chebyshev interpolant of the scaled complementary error function.
- Ratios of gamma functions use Stirling's series, differenced term by term.
- Sines reduce their argument by a multiple of pi, which is held in three parts.

Cody and Waite (1980), Software Manual for the Elementary Functions.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from jax import Array, lax
from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_PI_PARTS = (3.141592651605606, 1.98418714791870343106e-09, 1.14423774522196636802e-17)
_LOG_2_PARTS = (0.6931471803691238, 1.9082149292705877e-10)
_ROUNDER = 1.5 * 2**52 + 1022
"""Adding it rounds a number to an integer k, with the exponent of 2^(k - 1) in the last bits."""
_EXP_RANGE = (-708.5, 710.0)
"""Its ends give 0 and inf."""
_PADE = tuple(math.comb(6, k) / math.perm(12, k) for k in range(7))
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(11))
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_LONG_SERIES = 12
"""A longer polynomial is split into even and odd powers, whose steps do not wait for each other."""
_STIRLING_FROM = 100.0
"""From here three terms of Stirling's series are exact to rounding."""
_STIRLING_SHIFT = 8
"""From here all the terms in `_STIRLING` are."""
_LARGEST_RATIO = 0.1716
"""Just over (m - 1) / (m + 1) at m = sqrt(2)."""
_REDUCED_ANGLE = 1.6
"""Just over pi / 2, where `_SINE` is still exact to rounding."""


def where(condition: Any, a: Any, b: Any) -> Array:
    """Select among arrays that broadcast, without the tracing cost of ``jnp.where``."""
    shape = np.broadcast_shapes(np.shape(condition), np.shape(a), np.shape(b))
    return lax.select(*(broadcast_to(x, shape) for x in (condition, a, b)))


def broadcast_to(x: Any, shape: tuple[int, ...]) -> Array:
    return lax.broadcast_in_dim(x, shape, tuple(range(len(shape) - np.ndim(x), len(shape))))


def _horner(coefficients: Sequence[float], x: Array) -> Array:
    if len(coefficients) > _LONG_SERIES:
        even, odd = (_horner(coefficients[i::2], lax.mul(x, x)) for i in (0, 1))
        return lax.add(even, lax.mul(odd, x))
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = lax.add(lax.mul(total, x), coefficient)
    return total


def _coefficients(series: Any) -> list[float]:
    return series.convert(kind=Polynomial).coef.tolist()


@cache
def _atanh_series(limit: float, degree: int) -> list[float]:
    """Coefficients in s**2 of (2 atanh(s) - 2 s) / s**3, economised for s up to the limit."""
    taylor = Polynomial([2 / (2 * k + 3) for k in range(30)])
    short = taylor.convert(kind=Chebyshev, domain=[0, limit**2]).truncate(degree + 1)
    return _coefficients(short)


def _twice_atanh(s: Array, limit: float, degree: int) -> Array:
    """2 atanh(s) for |s| up to the limit, where this degree must reach the last place."""
    square = lax.mul(s, s)
    series = _horner(_atanh_series(limit, degree), square)
    return lax.mul(s, lax.add(lax.mul(square, series), 2.0))


def _exp_ratio(x: Array) -> tuple[Array, Array]:
    """exp(x) as a numerator and a denominator, for x within `_EXP_RANGE`."""
    shifted = lax.add(lax.mul(x, 1 / math.log(2)), _ROUNDER)
    bits = lax.bitcast_convert_type(shifted, np.int64)
    # This bit is set already. But XLA would cancel a constant that is added and then subtracted.
    same = lax.bitcast_convert_type(lax.bitwise_or(bits, np.int64(1 << 62)), float)
    power = lax.sub(same, _ROUNDER)
    for part in _LOG_2_PARTS:
        x = lax.sub(x, lax.mul(power, part))
    square = lax.mul(x, x)
    even, odd = _horner(_PADE[::2], square), lax.mul(x, _horner(_PADE[1::2], square))
    half = lax.bitcast_convert_type(lax.shift_left(bits, np.int64(52)), float)
    return lax.mul(half, lax.add(even, odd)), lax.mul(lax.sub(even, odd), 0.5)


def exp(x: Array) -> Array:
    """The division comes last, as XLA repeats the work after one for each use of a result.

    The abs keeps XLA from merging it with a later division, which would hide an overflow.
    """
    low, high = _EXP_RANGE
    return lax.abs(lax.div(*_exp_ratio(maximum(where(lax.gt(x, high), high, x), low))))


def log1p_unit(x: Array, unit: Any = 1.0) -> Array:
    """log(1 + x / unit), for a ratio from -1/2 to 1."""
    return _twice_atanh(lax.div(x, lax.add(x, 2 * unit)), 1 / 3, 9)


def _log_of_sum(total: Array, excess: Array) -> Array:
    """log(total), given total - 1 as `excess`, which near 1 is the more exact of the two."""
    bits = lax.bitcast_convert_type(total, np.int64)
    power = lax.shift_right_arithmetic(lax.sub(bits, np.int64(_SQRT_HALF_BITS)), np.int64(52))
    mantissa = lax.bitcast_convert_type(lax.sub(bits, lax.shift_left(power, np.int64(52))), float)
    x = lax.select(lax.eq(power, np.int64(0)), excess, lax.sub(mantissa, 1.0))
    result = lax.add(
        lax.mul(lax.convert_element_type(power, float), math.log(2)),
        _twice_atanh(lax.div(x, lax.add(x, 2.0)), _LARGEST_RATIO, 6),
    )
    result = lax.select(lax.lt(total, np.inf), result, total)
    return where(lax.gt(total, 0.0), result, where(lax.eq(total, 0.0), -np.inf, np.nan))


def log(x: Array) -> Array:
    return _log_of_sum(x, lax.sub(x, 1.0))


def log1p(x: Array) -> Array:
    return _log_of_sum(lax.add(x, 1.0), x)


@cache
def _tail_series() -> list[float]:
    """Coefficients in 2t - 1 of exp(z**2 / 2) ndtr(-z) / t, where t = 4 / (4 + z)."""

    def scaled(y: np.ndarray) -> np.ndarray:
        t = (y + 1) / 2
        return special.erfcx((4 / t - 4) * math.sqrt(0.5)) / (2 * t)

    return _coefficients(Chebyshev.interpolate(scaled, 21))


def _normal_tail(z: Array) -> tuple[Array, Array]:
    """The normal mass beyond |z|, as a factor and an exponent."""
    t = lax.div(4.0, lax.add(lax.abs(z), 4.0))
    scaled = lax.mul(t, _horner(_tail_series(), lax.sub(lax.add(t, t), 1.0)))
    return scaled, lax.mul(lax.mul(z, z), -0.5)


def ndtr(z: Array) -> Array:
    scaled, exponent = _normal_tail(z)
    tail = lax.mul(scaled, exp(exponent))
    return lax.select(lax.lt(z, 0.0), tail, lax.sub(1.0, tail))


def log_ndtr(z: Array) -> Array:
    scaled, exponent = _normal_tail(z)
    tail, below = lax.mul(scaled, exp(exponent)), lax.lt(z, 0.0)
    logarithm = _log_of_sum(
        lax.select(below, scaled, lax.sub(1.0, tail)),
        lax.select(below, lax.sub(scaled, 1.0), lax.neg(tail)),
    )
    return lax.select(below, lax.add(logarithm, exponent), logarithm)


def _lgamma(xp: Any, x: Any) -> Any:
    return special.gammaln(x) if xp is np else lax.lgamma(x)


def _series(x: Any) -> Any:
    """What Stirling's formula leaves of lgamma."""
    r = 1 / (x * x)
    return (1 / 12 - r * (1 / 360 - r / 1260)) / x


def log_rising(xp: Any, a: Any, k: Any) -> Any:
    """lgamma(a + k) - lgamma(a), without the cancellation at large a, for NumPy or JAX."""
    if xp is np and not (a > _STIRLING_FROM).any():
        return _lgamma(xp, a + k) - _lgamma(xp, a)
    b = a + k
    stirling = (a - 0.5) * xp.log1p(k / a) + k * (xp.log(b) - 1) + _series(b) - _series(a)
    return xp.where(xp.minimum(a, b) > _STIRLING_FROM, stirling, _lgamma(xp, b) - _lgamma(xp, a))


def betaln(xp: Any, a: Any, b: Any) -> Any:
    """The log of the beta function, for NumPy or JAX."""
    small, large = xp.minimum(a, b), xp.maximum(a, b)
    plain = _lgamma(xp, small) - log_rising(xp, large, small)
    if xp is np and not (small > _STIRLING_FROM).any():
        return plain
    # Where both are large, those two terms cancel.
    ratio, rest = small / large, _series(small) + _series(large) - _series(small + large)
    entropy = small * xp.log(ratio) - (small + large - 0.5) * xp.log1p(ratio)
    stirling = entropy + 0.5 * xp.log(2 * np.pi / small) + rest
    return xp.where(small > _STIRLING_FROM, stirling, plain)


def logistic(z: Array) -> Array:
    return lax.div(1.0, lax.add(exp(lax.neg(z)), 1.0))


def softplus_tail(z: Array) -> Array:
    """log(1 + exp(-|z|))."""
    return lax.log1p(lax.exp(lax.neg(lax.abs(z))))


def vectorised_softplus_tail(z: Array) -> Array:
    """The exponential and the logarithm share one division."""
    return log1p_unit(*_exp_ratio(maximum(lax.neg(lax.abs(z)), _EXP_RANGE[0])))


def softplus(tail: Callable[[Array], Array], z: Array) -> Array:
    return lax.add(maximum(z, 0.0), tail(z))


def logaddexp(tail: Callable[[Array], Array], a: Array, b: Array) -> Array:
    top = lax.max(a, b)
    return where(lax.is_finite(top), lax.add(top, tail(lax.sub(a, b))), top)


def log1mexp(xp: Any, z: Any) -> Any:
    """log(1 - exp(z)), as in Mächler (2012), Accurately computing log(1 - exp(-|a|))."""
    return xp.where(z > -math.log(2), xp.log(-xp.expm1(z)), xp.log1p(-xp.exp(z)))


def vectorised_log1mexp(z: Array) -> Array:
    return _log_of_sum(lax.neg(lax.expm1(z)), lax.neg(exp(z)))


def power(a: Any, b: Any) -> Array:
    """Its relative error is that of b log a. A negative number has only its integer powers."""
    a, b = (broadcast_to(x, np.broadcast_shapes(np.shape(a), np.shape(b))) for x in (a, b))
    size, half = exp(lax.mul(b, log(lax.abs(a)))), lax.mul(b, 0.5)
    signed = lax.select(lax.eq(lax.floor(half), half), size, lax.neg(size))
    signed = where(lax.eq(lax.floor(b), b), signed, np.nan)
    return where(lax.eq(b, 0.0) | lax.eq(a, 1.0), 1.0, lax.select(lax.lt(a, 0.0), signed, size))


def _correction(x: Array) -> Array:
    """What Stirling's formula leaves of lgamma, from `_STIRLING_SHIFT` on."""
    r = lax.div(1.0, x)
    return lax.mul(r, _horner(_STIRLING, lax.mul(r, r)))


def lgamma(x: Array) -> Array:
    """A small x is stepped up by the recurrence. One below zero is reflected first."""
    negative, size = lax.lt(x, 0.0), lax.abs(x)
    small, product = lax.lt(size, float(_STIRLING_SHIFT)), size
    for i in range(1, _STIRLING_SHIFT):
        product = lax.mul(product, lax.add(size, float(i)))
    product, a = where(small, product, 1.0), lax.select(small, size + _STIRLING_SHIFT, size)
    stirling = (a - 0.5) * (log(a) - 1.0) + (math.log(2 * math.pi) - 1) / 2 + _correction(a)
    # Gamma(x) Gamma(-x) = -pi / (x sin(pi x)).
    angle = math.pi * (x - lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN))
    sine = lax.abs(x * angle * _horner(_SINE, angle * angle)) / math.pi
    positive = stirling - log(lax.select(negative, product / sine, product))
    return lax.select(negative, lax.neg(positive), positive)


def vectorised_log_rising(a: Array, k: Array) -> Array:
    """Step a up by the gamma function's recurrence, until Stirling's series holds to rounding."""
    ratio: Any = 1.0
    for i in range(_STIRLING_SHIFT):
        ratio = lax.mul(ratio, lax.add(lax.div(k, lax.add(a, float(i))), 1.0))
    a = lax.add(a, float(_STIRLING_SHIFT))
    b = lax.add(a, k)
    series = (a - 0.5) * log1p(lax.div(k, a)) + k * (log(b) - 1.0)
    return series + (_correction(b) - _correction(a)) - log(ratio)


def vectorised_betaln(a: Array, b: Array) -> Array:
    """lgamma(a) is the log of a rising factorial from 1, less log(a)."""
    small, large = lax.min(a, b), lax.max(a, b)
    return (
        vectorised_log_rising(lax.full_like(small, 1.0), small)
        - log(small)
        - vectorised_log_rising(large, small)
    )


def _sine(x: Array, phase: float) -> Array:
    """sin(x + phase * pi), for a phase of 0 or 1/2. The parts of pi multiply without rounding."""
    turns = lax.round(lax.add(lax.mul(x, 1 / math.pi), phase), lax.RoundingMethod.TO_NEAREST_EVEN)
    for part in _PI_PARTS:
        x = lax.sub(x, lax.mul(lax.sub(turns, phase), part))
    # At a huge x nothing is left of the angle, but the result stays a sine.
    x = lax.clamp(-_REDUCED_ANGLE, x, _REDUCED_ANGLE)
    value = lax.mul(x, _horner(_SINE, lax.mul(x, x)))
    half = lax.mul(turns, 0.5)
    return lax.select(lax.eq(lax.floor(half), half), value, lax.neg(value))


def maximum(a: Any, b: Any) -> Array:
    """Against a constant this is one instruction, where lax.max tests both sides for NaN."""
    return where(lax.lt(a, b), b, a) if isinstance(b, float) else lax.max(a, b)


sin, cos = partial(_sine, phase=0.0), partial(_sine, phase=0.5)
