"""Log densities of the families whose NumPyro form clamps, cancels or is slow.

Each is written so that the graph's identities and row algebra can see through it, and so that it
stays right at any value of its parameters. Every other class, a subclass of these included, uses
its own ``log_prob``.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from jax.scipy.special import i0e, logsumexp, ndtr

from jaxbayes._ir.convert import apply
from jaxbayes._ir.shapes import SHORT
from jaxbayes._model.densities import private
from jaxbayes._model.densities.classes import is_stock

_FAR_SIDE = 10.0
"""This many sds out, a normal's partial moments cancel, and a continued fraction is exact."""
_FRACTION_TERMS = 16
"""Enough for that fraction to reach rounding there."""
_FEW_COORDINATES = 4
"""The terms of a forward substitution, and so its compile time, grow as the square of these."""


def _times(weight: Any, x: Any) -> Any:
    return apply("times", weight, x)


def _log_factorial(k: Any) -> Any:
    return apply("lgamma", k + 1.0)


def _log_choose(n: Any, k: Any) -> Any:
    return -apply("betaln", n - k + 1.0, k + 1.0) - jnp.log(n + 1.0)


def _log_sigmoid(z: Any) -> Any:
    return lax.neg(apply("softplus", apply("neg", z)))


def _trials(fn: Any, successes: Any, failures: Any) -> Any:
    """The log chance of a sequence of trials, from whichever of probs and logits was given."""
    p = fn.probs if "probs" in fn.arg_constraints else apply("logistic", fn.logits)
    return _times(successes, apply("log", p)) + _times(failures, apply("log1p", apply("neg", p)))


def _binomial(fn: Any, k: Any) -> Any:
    return _log_choose(fn.total_count, k) + _trials(fn, k, fn.total_count - k)


def _beta_binomial(fn: Any, k: Any) -> Any:
    a, b, n = fn.concentration1, fn.concentration0, fn.total_count
    rising = apply("log_rising", a, k) + apply("log_rising", b, n - k)
    return _log_choose(n, k) + rising - apply("log_rising", a + b, n)


def _negative_binomial(fn: Any, k: Any) -> Any:
    r = fn.concentration
    ways = apply("log_rising", r, k) - _log_factorial(k)
    if "probs" in fn.arg_constraints:
        return ways + _trials(fn, k, r)
    odds = jnp.log(fn.rate)
    return ways + _times(k, _log_sigmoid(-odds)) + r * _log_sigmoid(odds)


def _beta_negative_binomial(fn: Any, k: Any) -> Any:
    a, b, n = fn.concentration1, fn.concentration0, fn.n
    small, large = jnp.minimum(a, n), jnp.maximum(a, n)
    at_zero = apply("log_rising", b, small) - apply("log_rising", b + large, small)
    rising = apply("log_rising", a, k) + apply("log_rising", n, k)
    return at_zero + rising - apply("log_rising", a + b + n, k) - _log_factorial(k)


def _log_arrangements(counts: Any) -> Any:
    return _log_choose(jnp.cumsum(counts, -1), counts).sum(-1)


def _multinomial(fn: Any, counts: Any) -> Any:
    return _log_arrangements(counts) + _times(counts, log_shares(fn)).sum(-1)


def _dirichlet_multinomial(fn: Any, counts: Any) -> Any:
    a = jnp.asarray(fn.concentration, float)
    rising = apply("log_rising", a, counts).sum(-1) - apply("log_rising", a.sum(-1), counts.sum(-1))
    return _log_arrangements(counts) + rising


def _dirichlet(fn: Any, x: Any) -> Any:
    a = jnp.asarray(fn.concentration, float)
    constant = apply("lgamma", a.sum(-1)) - apply("lgamma", a).sum(-1)
    return _times(a - 1.0, jnp.log(x)).sum(-1) + constant


def _beta(fn: Any, x: Any) -> Any:
    a, b = fn.concentration1, fn.concentration0
    return _times(a - 1.0, jnp.log(x)) + _times(b - 1.0, jnp.log1p(-x)) - apply("betaln", a, b)


def _kumaraswamy(fn: Any, x: Any) -> Any:
    a, b = fn.concentration1, fn.concentration0
    rest = apply("log1mexp", a * jnp.log(x))
    return jnp.log(a) + jnp.log(b) + _times(a - 1.0, jnp.log(x)) + _times(b - 1.0, rest)


def _student(fn: Any, x: Any) -> Any:
    df, z = fn.df, (x - fn.loc) / fn.scale
    constant = apply("log_rising", df / 2, 0.5) - 0.5 * jnp.log(df * math.pi) - jnp.log(fn.scale)
    return constant - (df + 1) / 2 * jnp.log1p(z * z / df)


def _whitened(fn: Any, x: Any) -> tuple[Any, Any]:
    """The squared Mahalanobis distance of x, and the diagonal of the Cholesky factor.

    A few coordinates are written out by forward substitution, so that sums over rows see them.
    """
    lower, size = jnp.asarray(fn.scale_tril, float), fn.event_shape[0]
    if size > _FEW_COORDINATES:
        diagonal = jnp.where(jnp.eye(size, dtype=bool), lower, 0.0).sum(-1)
        return private.squared_mahalanobis(lower, x - fn.loc), diagonal
    z: list[Any] = []
    for i, residual in enumerate(_columns(x - fn.loc)):
        rest = reduce(jnp.subtract, (lower[..., i, j] * z[j] for j in range(i)), residual)
        z.append(rest / lower[..., i, i])
    return reduce(jnp.add, map(jnp.square, z)), jnp.stack(
        [lower[..., i, i] for i in range(size)], -1
    )


def _multivariate_normal(fn: Any, x: Any) -> Any:
    distance, diagonal = _whitened(fn, x)
    return -(distance + fn.event_shape[0] * math.log(2 * math.pi)) / 2 - jnp.log(diagonal).sum(-1)


def _multivariate_student(fn: Any, x: Any) -> Any:
    df, size = fn.df, fn.event_shape[0]
    constant = apply("log_rising", df / 2, size / 2) - size / 2 * jnp.log(df * math.pi)
    distance, diagonal = _whitened(fn, x)
    log_volume = jnp.log(jnp.abs(diagonal)).sum(-1)
    return constant - log_volume - (df + size) / 2 * jnp.log1p(distance / df)


def _lkj_cholesky(fn: Any, x: Any) -> Any:
    a, log_prob = fn.concentration, fn.dimension * (1 - fn.dimension) / 4 * math.log(math.pi)
    for row in range(1, fn.dimension):
        later = fn.dimension - 1 - row
        log_prob += apply("log_rising", a + later / 2, row / 2)
        log_prob += _times(2 * a - 2 + later, jnp.log(x[..., row, row]))
    return log_prob


def _half_cauchy(fn: Any, x: Any) -> Any:
    log_scale = jnp.log(fn.scale)
    return math.log(2 / math.pi) - log_scale - apply("softplus", 2 * (jnp.log(x) - log_scale))


def dagum_logit(fn: Any, x: Any) -> Any:
    return fn.sharpness * (jnp.log(x) - jnp.log(fn.scale))


def _dagum(fn: Any, x: Any) -> Any:
    a, z = fn.concentration, dagum_logit(fn, x)
    return jnp.log(a) + jnp.log(fn.sharpness) - jnp.log(x) + a * _log_sigmoid(z) + _log_sigmoid(-z)


def _power_law(fn: Any, x: Any) -> Any:
    power, low, high = 1.0 + fn.alpha, jnp.log(fn.low), jnp.log(fn.high)
    share = apply("log1mexp", -jnp.abs(power) * (high - low)) - jnp.log(jnp.abs(power))
    total = jnp.where(power > 0, power * high, power * low) + share
    return _times(fn.alpha, jnp.log(x)) - jnp.where(power == 0, jnp.log(high - low), total)


def _von_mises(fn: Any, x: Any) -> Any:
    k = jnp.asarray(fn.concentration, float)
    return -2 * k * jnp.sin((x - fn.loc) / 2) ** 2 - jnp.log(2 * math.pi * i0e(k))


def _projected_normal(fn: Any, x: Any) -> Any:
    """Along the ray through x, the density is a partial moment of a normal that is centred at t."""
    order, t = fn.event_shape[0] - 1, (fn.concentration * x).sum(-1)
    if order not in (1, 2):
        return fn.log_prob(x)
    first = jnp.exp(-t * t / 2) / math.sqrt(2 * math.pi) + t * ndtr(t)
    near = jnp.log(first if order == 1 else t * first + ndtr(t))
    ratio, far = 0.0, apply("log_ndtr", t)
    for n in range(_FRACTION_TERMS, 0, -1):
        ratio = n / (ratio - t)
        far += jnp.log(ratio) if n <= order else 0.0
    across = ((fn.concentration - t[..., None] * x) ** 2).sum(-1)
    return jnp.where(t < -_FAR_SIDE, far, near) - (across + order * math.log(2 * math.pi)) / 2


def _delta(fn: Any, value: Any) -> Any:
    """A latent Delta is traced at its own value, where there is nothing to compare."""
    return jnp.broadcast_to(fn.log_density, fn.batch_shape) if value is fn.v else fn.log_prob(value)


def weibull_hazard(fn: Any, x: Any) -> Any:
    """(x / scale) ** concentration, with the logs apart so that each is taken only once."""
    return jnp.exp(fn.concentration * (jnp.log(jnp.maximum(x, 0.0)) - jnp.log(fn.scale)))


def _weibull(fn: Any, x: Any) -> Any:
    k = fn.concentration
    rise = _times(k - 1.0, jnp.log(x) - jnp.log(fn.scale))
    return jnp.log(k) - jnp.log(fn.scale) + rise - weibull_hazard(fn, x)


def log_shares(fn: Any) -> Any:
    """The log probabilities of a categorical distribution, along the last axis."""
    if type(fn) in (dist.CategoricalProbs, dist.MultinomialProbs):
        return jnp.log(fn.probs)
    return fn.logits - log_sum(fn.logits)[..., None]


def log_mixed(fn: Any, logs: Any) -> Any:
    """The log of a mixture's weighted mean of its components' values, given along the last axis."""
    shares = log_shares(fn.mixing_distribution)
    return log_sum(shares + logs) - log_sum(shares)


def log_sum(logs: Any) -> Any:
    """logsumexp over the last axis; if that is short, as elementwise arithmetic."""
    if jnp.shape(logs)[-1] > SHORT:
        return logsumexp(logs, axis=-1)
    return reduce(lambda a, b: apply("logaddexp", a, b), _columns(logs))


def _columns(x: Any) -> list[Any]:
    return [lax.index_in_dim(x, i, -1, keepdims=False) for i in range(jnp.shape(x)[-1])]


def _pick(options: list[Any], k: Any) -> Any:
    return reduce(jnp.add, (_times(k == i, option) for i, option in enumerate(options)))


def _categorical(fn: Any, k: Any) -> Any:
    logs = log_shares(fn)
    if logs.shape[-1] <= SHORT:
        return _pick(_columns(logs), k)
    # A value out of range is for the check of the support to report.
    at = jnp.clip(jnp.nan_to_num(k), 0, logs.shape[-1] - 1).astype(int)
    if logs.ndim == 1:
        return logs[at]
    shape = jnp.broadcast_shapes(logs.shape[:-1], at.shape)
    logs, at = jnp.broadcast_to(logs, (*shape, logs.shape[-1])), jnp.broadcast_to(at, shape)
    return jnp.take_along_axis(logs, at[..., None], axis=-1)[..., 0]


def _ordered_logistic(fn: Any, k: Any) -> Any:
    cuts, eta = _columns(jnp.asarray(fn.cutpoints)), fn.predictor
    inner = [
        _log_sigmoid(high - eta) + _log_sigmoid(eta - low) + apply("log1mexp", low - high)
        for low, high in pairwise(cuts)
    ]
    return _pick([_log_sigmoid(cuts[0] - eta), *inner, _log_sigmoid(eta - cuts[-1])], k)


NEGATIVE_BINOMIALS = (
    *(dist.GammaPoisson, dist.NegativeBinomial2),
    *(dist.NegativeBinomialLogits, dist.NegativeBinomialProbs),
)
_FORMS: dict[Any, Callable[[Any, Any], Any]] = {
    dist.OrderedLogistic: _ordered_logistic,
    dist.BernoulliProbs: lambda fn, k: _trials(fn, k, 1.0 - k),
    dist.BernoulliLogits: lambda fn, k: _trials(fn, k, 1.0 - k),
    dist.BinomialProbs: _binomial,
    dist.BinomialLogits: _binomial,
    dist.GeometricProbs: lambda fn, k: _trials(fn, 1.0, k),
    dist.GeometricLogits: lambda fn, k: _trials(fn, 1.0, k),
    dist.CategoricalProbs: _categorical,
    dist.CategoricalLogits: _categorical,
    dist.BetaBinomial: _beta_binomial,
    **dict.fromkeys(NEGATIVE_BINOMIALS, _negative_binomial),
    private.HurdleNegativeBinomial2: _negative_binomial,
    dist.BetaNegativeBinomial: _beta_negative_binomial,
    dist.MultinomialProbs: _multinomial,
    dist.MultinomialLogits: _multinomial,
    dist.DirichletMultinomial: _dirichlet_multinomial,
    dist.Dirichlet: _dirichlet,
    dist.Beta: _beta,
    dist.BetaProportion: _beta,
    dist.Dagum: _dagum,
    dist.DoublyTruncatedPowerLaw: _power_law,
    dist.HalfCauchy: _half_cauchy,
    dist.LKJCholesky: _lkj_cholesky,
    dist.MultivariateNormal: _multivariate_normal,
    dist.MultivariateStudentT: _multivariate_student,
    dist.ProjectedNormal: _projected_normal,
    dist.VonMises: _von_mises,
    dist.Kumaraswamy: _kumaraswamy,
    dist.LogUniform: lambda fn, x: -jnp.log(x) - jnp.log(jnp.log(fn.high) - jnp.log(fn.low)),
    dist.StudentT: _student,
    dist.Weibull: _weibull,
}


def has_form(fn: Any) -> bool:
    return type(fn) in _FORMS and is_stock(fn)


def log_prob(fn: Any, value: Any) -> Any:
    """The log density of a distribution that wraps no other, inside its support."""
    if type(fn) is dist.Delta:
        return _delta(fn, value)
    if has_form(fn):
        return _FORMS[type(fn)](fn, jnp.asarray(value, float))
    return fn.log_prob(value)
