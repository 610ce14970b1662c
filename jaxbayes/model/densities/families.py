"""Log densities of the families whose NumPyro form clamps, cancels or is slow.

Each is written so that the graph's identities and row algebra can see through it, and so that it
stays right at any value of its parameters. Every other family uses its own ``log_prob``.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from jax.scipy.special import logsumexp

from jaxbayes.kernel.graph.convert import apply
from jaxbayes.kernel.graph.shapes import SHORT
from jaxbayes.model.densities.tails import weibull_hazard


def _times(weight: Any, x: Any) -> Any:
    return apply("times", weight, x)


def _log_factorial(k: Any) -> Any:
    return apply("lgamma", k + 1.0)


def _log_choose(n: Any, k: Any) -> Any:
    return apply("log_rising", n - k + 1.0, k) - _log_factorial(k)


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


def _weibull(fn: Any, x: Any) -> Any:
    k = fn.concentration
    rise = _times(k - 1.0, jnp.log(x) - jnp.log(fn.scale))
    return jnp.log(k) - jnp.log(fn.scale) + rise - weibull_hazard(fn, x)


def log_shares(fn: Any) -> Any:
    """The log probabilities of a categorical distribution, along the last axis."""
    if "probs" in fn.arg_constraints:
        return jnp.log(fn.probs)
    return fn.logits - log_sum(fn.logits)[..., None]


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
    dist.GammaPoisson: _negative_binomial,
    dist.NegativeBinomialLogits: _negative_binomial,
    dist.Beta: _beta,
    dist.Kumaraswamy: _kumaraswamy,
    dist.LogUniform: lambda fn, x: -jnp.log(x) - jnp.log(jnp.log(fn.high) - jnp.log(fn.low)),
    dist.StudentT: _student,
    dist.Weibull: _weibull,
}


def lookup(table: dict[Any, Any], fn: Any) -> Any:
    """The entry for a distribution's class or a base of it, unless ``log_prob`` is overridden."""
    for kind in type(fn).__mro__:
        if kind in table or "log_prob" in vars(kind):
            return table.get(kind)
    return None


def log_prob(fn: Any, value: Any) -> Any:
    """The log density of a distribution that wraps no other, inside its support."""
    form = lookup(_FORMS, fn)
    if form is None:
        return fn.log_prob(value)
    return form(fn, jnp.asarray(value, float))
