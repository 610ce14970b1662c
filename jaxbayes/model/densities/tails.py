"""Log distribution and survival functions that hold in the far tails.

Censoring and truncation are built on these. NumPyro takes the log of a clipped ``cdf``, which stops
at -36 on one side, and can give a truncated density of +inf.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy import special

from jaxbayes.kernel.graph.convert import apply

Tails = tuple[Any, Any]
"""The logs of the mass below and above a value. The one that is not used costs nothing."""


def _hazard(cumulative: Any) -> Tails:
    return apply("log1mexp", -cumulative), -cumulative


def _symmetric(log_cdf: Any, z: Any) -> Tails:
    return log_cdf(z), log_cdf(-z)


def _log_ndtr(z: Any) -> Any:
    return apply("log_ndtr", z)


def _from_smaller_tail(z: Any, log_tail: Any) -> Tails:
    rest = apply("log1mexp", log_tail)
    return jnp.where(z < 0, log_tail, rest), jnp.where(z < 0, rest, log_tail)


def _student(fn: Any, x: Any) -> Tails:
    z = (x - fn.loc) / fn.scale
    tail = special.betainc(fn.df / 2, 0.5, fn.df / (fn.df + z * z)) / 2
    return _from_smaller_tail(z, jnp.log(tail))


def _gamma(fn: Any, x: Any) -> Tails:
    """Where an incomplete gamma function underflows, the start of its expansion takes over."""
    a, z = fn.concentration, fn.rate * jnp.maximum(x, 0.0)
    lead = special.xlogy(a, z) - z - special.gammaln(a)
    low = high = jnp.zeros(jnp.shape(lead))
    for k in range(12, 0, -1):
        low, high = z / (a + k) * (1 + low), k * (k - a) / (z - a + 2 * k + 1 - high)
    below, above = special.gammainc(a, z), special.gammaincc(a, z)
    return (
        jnp.where(below > 1e-290, jnp.log(below), lead - jnp.log(a) + jnp.log1p(low)),
        jnp.where(
            (above > 1e-290) | jnp.isinf(z), jnp.log(above), lead - jnp.log(z - a + 1 - high)
        ),
    )


def _folded(near: Any, far: Any) -> Tails:
    return jnp.log(near), far + math.log(2)


def _positive(x: Any) -> Any:
    return jnp.maximum(x, 0.0)


def _standard(fn: Any, x: Any) -> Any:
    return (x - fn.loc) / fn.scale


_FAMILIES: dict[type, Any] = {
    dist.Normal: lambda fn, x: _symmetric(_log_ndtr, _standard(fn, x)),
    dist.LogNormal: lambda fn, x: _symmetric(_log_ndtr, _standard(fn, jnp.log(_positive(x)))),
    dist.Logistic: lambda fn, x: _symmetric(lambda z: -apply("softplus", -z), _standard(fn, x)),
    dist.Cauchy: lambda fn, x: _symmetric(
        lambda z: jnp.log(jnp.arctan2(1.0, -z) / math.pi), _standard(fn, x)
    ),
    dist.Laplace: lambda fn, x: _from_smaller_tail(
        x - fn.loc, -jnp.abs(_standard(fn, x)) - math.log(2)
    ),
    dist.StudentT: _student,
    dist.Exponential: lambda fn, x: _hazard(fn.rate * _positive(x)),
    dist.Weibull: lambda fn, x: _hazard(weibull_hazard(fn, x)),
    dist.Gompertz: lambda fn, x: _hazard(fn.concentration * jnp.expm1(fn.rate * _positive(x))),
    dist.Pareto: lambda fn, x: _hazard(fn.alpha * _positive(jnp.log(x / fn.scale))),
    dist.Gumbel: lambda fn, x: _hazard(jnp.exp(-_standard(fn, x)))[::-1],
    dist.Gamma: _gamma,
    dist.Chi2: _gamma,
    dist.InverseGamma: lambda fn, x: _gamma(fn, 1 / _positive(x))[::-1],
    dist.HalfNormal: lambda fn, x: _folded(
        special.erf(_positive(x) / fn.scale / math.sqrt(2)), _log_ndtr(-_positive(x) / fn.scale)
    ),
    dist.HalfCauchy: lambda fn, x: tuple(
        jnp.log(jnp.arctan2(*sides) * 2 / math.pi)
        for sides in ((_positive(x), fn.scale), (fn.scale, _positive(x)))
    ),
    dist.Beta: lambda fn, x: (
        jnp.log(special.betainc(fn.concentration1, fn.concentration0, jnp.clip(x, 0, 1))),
        jnp.log(special.betainc(fn.concentration0, fn.concentration1, 1 - jnp.clip(x, 0, 1))),
    ),
    dist.Poisson: lambda fn, x: _gamma(_Shape(jnp.floor(x) + 1), fn.rate)[::-1],
}


class _Shape:
    """The gamma distribution of unit rate, by which a Poisson tail is a waiting time."""

    def __init__(self, concentration: Any) -> None:
        self.concentration, self.rate = concentration, 1.0


def weibull_hazard(fn: Any, x: Any) -> Any:
    """(x / scale) ** concentration, with the logs apart so that each is taken only once."""
    return jnp.exp(fn.concentration * (jnp.log(_positive(x)) - jnp.log(fn.scale)))


def log_tails(fn: Any, x: Any) -> Tails:
    """The logs of P(X <= x) and P(X > x)."""
    while type(fn) is dist.ExpandedDistribution:
        fn = fn.base_dist
    if type(fn) in _FAMILIES:
        return _FAMILIES[type(fn)](fn, x)
    if (
        isinstance(fn, dist.TransformedDistribution)
        and type(fn).cdf is dist.TransformedDistribution.cdf
    ):
        sign = 1
        for transform in reversed(fn.transforms):
            sign, x = sign * transform.sign, transform.inv(x)
        below, above = log_tails(fn.base_dist, x)
        return jnp.where(sign > 0, below, above), jnp.where(sign > 0, above, below)
    if (bounds := truncation(fn)) is not None:
        low, high = bounds
        x = jnp.clip(x, low, high)
        kept = log_mass(fn.base_dist, low, high)
        return log_mass(fn.base_dist, low, x) - kept, log_mass(fn.base_dist, x, high) - kept
    below = jnp.clip(fn.cdf(x), 0.0, 1.0)
    return jnp.log(below), jnp.log1p(-below)


def truncation(fn: Any) -> tuple[Any, Any] | None:
    """The bounds of one of NumPyro's truncated distributions, with None for an open side."""
    kinds = (
        dist.LeftTruncatedDistribution,
        dist.RightTruncatedDistribution,
        dist.TwoSidedTruncatedDistribution,
    )
    return (getattr(fn, "low", None), getattr(fn, "high", None)) if type(fn) in kinds else None


def log_mass(fn: Any, low: Any, high: Any) -> Any:
    """The log of the mass between two values, from whichever tail they lie in."""
    if low is None or high is None:
        return log_tails(fn, high)[0] if low is None else log_tails(fn, low)[1]
    (below_low, above_low), (below_high, above_high) = log_tails(fn, low), log_tails(fn, high)
    # The larger and the smaller mass, as seen from the nearer end.
    outer, inner = jnp.minimum(below_high, above_low), jnp.minimum(below_low, above_high)
    by_tails = outer + apply("log1mexp", inner - outer)
    if not hasattr(fn, "loc"):
        return by_tails
    # Two close tails cancel. The density is then nearly flat, and Simpson's rule is exact.
    middle = fn.log_prob((low + high) / 2)
    ends = jnp.exp(fn.log_prob(low) - middle) + jnp.exp(fn.log_prob(high) - middle)
    by_rule = middle + jnp.log((high - low) * (4 + ends) / 6)
    return jnp.where(outer - inner < 1e-5, by_rule, by_tails)
