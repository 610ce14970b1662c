"""What a prediction needs to know of an outcome's distribution, found while the model is traced.

Each aspect is an array of the outcome's shape, and describes one element given everything upstream.
Masks and censoring only say how a value was recorded, so they are stripped. An aspect is left out
if the distribution does not give it, or gives one that was written for another density.

| Aspect | Meaning |
|---|---|
| log_prob, log_cdf, log_sf | At a value that is given with each evaluation |
| valid | Whether the distribution's arguments meet their constraints |
| size | The total size of the arguments, which is NaN if an input has made any of them NaN |
| low, high | The bounds of the support |
| middle, width | A rough location and scale, which may be NaN |
| mean, variance, entropy | As in NumPyro |
| atom | The place of a point mass, in a distribution that is not discrete |
| joined | Present if the elements are parts of one event, so that the rest are marginals |
"""

import contextlib
import copy
import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular

from jaxbayes._ir.convert import apply
from jaxbayes._model.densities import classes, families, private, supports
from jaxbayes._model.densities.classes import can_trust, has_density_of
from jaxbayes._model.densities.pointwise import pointwise, within_rounding
from jaxbayes._model.densities.tails import log_tails, truncation

_NORMALS = (dist.MultivariateNormal, dist.LowRankMultivariateNormal, dist.GaussianRandomWalk)
_MISSING = (NotImplementedError, AttributeError, ImportError)
"""How NumPyro says that a family lacks a method, or needs a package that is not installed."""
_NEAR_ONE = 1e-4
"""An argument this close to 1 has lost four digits of its distance from 1."""
_FAR_TAIL, _MILLS_TERMS = 15.0, 6
"""At this many sds, the usual variance of a normal's tail and these terms both give 8 digits."""
_CLOSE_TAILS, _GAUSS_NODES = 0.7, 4
"""Between tails whose masses are in this ratio or closer, these nodes give eight digits."""
_NO_MASS = 40.0
"""A normal has no mass in float64 beyond this many sds."""

Sampler = Callable[..., np.ndarray]
SAMPLERS: dict[Any, tuple[tuple[str, ...], Sampler]] = {
    dist.Normal: (("loc", "scale"), np.random.Generator.normal),
    dist.Poisson: (("rate",), np.random.Generator.poisson),
    dist.GammaPoisson: (
        ("concentration", "rate"),
        lambda rng, shape, rate: rng.poisson(rng.gamma(shape) / rate),
    ),
    **dict.fromkeys(
        (dist.BernoulliProbs, dist.BernoulliLogits), (("probs",), lambda rng, p: rng.binomial(1, p))
    ),
    **dict.fromkeys(
        (dist.BinomialProbs, dist.BinomialLogits),
        (("total_count", "probs"), lambda rng, n, p: rng.binomial(n.astype(np.int64), p)),
    ),
}
"""Families drawn by NumPy, which compiles nothing. JAX also draws Poisson counts in float32."""


def uncensored(fn: Any) -> Any:
    """The distribution of the value itself."""
    fn = supports.unwrapped(fn)
    if not has_density_of(fn, classes.CENSORED):
        return fn
    # NumPyro 0.22 gives the base's arguments the wrapper's rank, but leaves its batch shape behind.
    base = copy.copy(uncensored(fn.base_dist))
    shape = jnp.broadcast_shapes(base.batch_shape, (1,) * len(fn.batch_shape))
    private.set_batch_shape(base, shape)
    return base


def is_interval(fn: Any) -> bool:
    """Whether each observation is a pair of bounds."""
    return has_density_of(supports.unwrapped(fn), dist.IntervalCensoredDistribution)


class _ContinuedWalk(dist.Distribution):
    """A random walk given its first steps, at a cost linear in its length."""

    support = dist.constraints.real_vector
    pytree_data_fields = ("first", "scale")

    def __init__(self, first: Any, scale: Any, size: int) -> None:
        self.first, self.scale = first, scale
        super().__init__((), (size,), validate_args=False)

    def _after(self, moves: Any) -> Any:
        return jnp.concatenate([self.first, self.first[-1] + moves])

    @property
    def mean(self) -> Any:
        return self._after(np.zeros(self.event_shape[0] - len(self.first)))

    @property
    def variance(self) -> Any:
        """That of the given steps is never used, and only has to be positive."""
        return self.scale**2 * np.maximum(np.arange(self.event_shape[0]) + 1 - len(self.first), 1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        assert not sample_shape
        steps = jax.random.normal(key, (self.event_shape[0] - len(self.first),))
        return self._after(self.scale * steps.cumsum())


def _of_one_element(fn: Any) -> Any:
    """The distribution of each element of an event, if it has a closed form."""
    if not fn.event_dim:
        return fn
    plain = {"validate_args": False}
    if isinstance(fn, _ContinuedWalk) or has_density_of(fn, _NORMALS):
        return dist.Normal(fn.mean, jnp.sqrt(fn.variance), **plain)
    if has_density_of(fn, dist.MultivariateStudentT):
        scale = jnp.sqrt(jnp.sum(fn.scale_tril**2, axis=-1))
        return dist.StudentT(jnp.expand_dims(fn.df, -1), fn.loc, scale, **plain)
    if has_density_of(fn, (dist.MultinomialProbs, dist.MultinomialLogits)):
        return dist.BinomialProbs(fn.probs, jnp.expand_dims(fn.total_count, -1), **plain)
    if has_density_of(fn, (dist.Dirichlet, dist.DirichletMultinomial)):
        concentration = fn.concentration
        rest = jnp.sum(concentration, axis=-1, keepdims=True) - concentration
        if has_density_of(fn, dist.Dirichlet):
            return dist.Beta(concentration, rest, **plain)
        return dist.BetaBinomial(concentration, rest, jnp.expand_dims(fn.total_count, -1), **plain)
    return None


def given_first(fn: Any, first: Any) -> Any:
    """A normal vector conditioned on its first elements, or None for another distribution."""
    if not has_density_of(fn, _NORMALS) or fn.batch_shape or jnp.ndim(first) != 1:
        return None
    k, size = len(first), fn.event_shape[0]
    if has_density_of(fn, dist.GaussianRandomWalk):
        return _ContinuedWalk(first, fn.scale, size)
    tril = fn.scale_tril
    whitened = solve_triangular(tril[:k, :k], first - fn.mean[:k], lower=True)
    loc = jnp.concatenate([first, fn.mean[k:] + tril[k:, :k] @ whitened])
    later = np.arange(size) >= k
    blocks = jnp.where(np.equal.outer(later, later), tril, 0.0)
    return dist.MultivariateNormal(loc, scale_tril=blocks, validate_args=False)


def _is_hurdle(fn: Any) -> bool:
    """Whether a distribution is continuous but for a point mass at zero."""
    return has_density_of(fn, dist.discrete.HurdleProbs) and not fn.support.is_discrete


def _atom(fn: Any) -> Any:
    """Where a distribution that is not discrete has a point mass, or None if it has none."""
    fn = supports.unwrapped(fn)
    if isinstance(fn, dist.MixtureGeneral):
        return next((x for x in map(_atom, fn.component_distributions) if x is not None), None)
    # A subclass is taken to keep its parent's, as one of no mass does no harm.
    return 0.0 if isinstance(fn, classes.HURDLES) else fn.v if isinstance(fn, dist.Delta) else None


def _log_beta_cdf(a: Any, b: Any, x: Any, rest: Any) -> Any:
    """The log of the incomplete beta function. `rest` is 1 - x, with all its digits."""
    near_one = rest < _NEAR_ONE
    above = apply("regularized_incomplete_beta", b, a, jnp.where(near_one, rest, 0.0))
    direct = jnp.log(apply("regularized_incomplete_beta", a, b, x))
    # The complement rounds relative to 1 - above, and the direct form relative to rest.
    return jnp.where(near_one & (1 - above > rest), jnp.log1p(-above), direct)


def _beta_tails(a: Any, b: Any, x: Any, rest: Any) -> tuple[Any, Any]:
    return _log_beta_cdf(a, b, x, rest), _log_beta_cdf(b, a, rest, x)


def _tails(fn: Any, x: Any) -> tuple[Any, Any]:
    """The logs of P(X <= x) and P(X > x), for x inside the range of the support."""
    fn, k = supports.unwrapped(fn), jnp.floor(x)
    if has_density_of(fn, (dist.BinomialProbs, dist.BinomialLogits)):
        return _beta_tails(fn.total_count - k, k + 1, 1 - fn.probs, fn.probs)
    if has_density_of(fn, dist.GammaPoisson) and type(fn).cdf is dist.GammaPoisson.cdf:
        return _beta_tails(fn.concentration, k + 1, 1 / (1 + 1 / fn.rate), 1 / (1 + fn.rate))
    if has_density_of(fn, (dist.GeometricProbs, dist.GeometricLogits)):
        above = (k + 1) * jnp.log1p(-fn.probs)
        return apply("log1mexp", above), above
    if has_density_of(fn, dist.discrete.ZeroInflatedProbs) and fn.support.is_discrete:
        above = jnp.log1p(-fn.gate) + _tails(fn.base_dist, x)[1]
        return apply("log1mexp", above), above
    if _is_hurdle(fn):
        gate, (below, above) = jnp.log(fn.gate), _tails_anywhere(fn.base_dist, x)
        below, above = (jnp.log1p(-fn.gate) + side for side in (below, above))
        return (
            jnp.where(x >= 0, apply("logaddexp", below, gate), below),
            jnp.where(x >= 0, above, apply("logaddexp", above, gate)),
        )
    if has_density_of(fn, dist.Delta):
        return jnp.where(x >= fn.v, 0.0, -math.inf), jnp.where(x >= fn.v, -math.inf, 0.0)
    if has_density_of(fn, dist.FoldedDistribution):
        above = apply("logaddexp", _tails(fn.base_dist, x)[1], _tails(fn.base_dist, -x)[0])
        return apply("log1mexp", jnp.minimum(above, 0.0)), above
    if has_density_of(fn, (dist.MixtureSameFamily, dist.MixtureGeneral)):
        if has_density_of(fn, dist.MixtureSameFamily):
            below, above = _tails_anywhere(fn.component_distribution, x)
        else:
            parts = [_tails_anywhere(one, x) for one in fn.component_distributions]
            below, above = (jnp.stack(jnp.broadcast_arrays(*side), -1) for side in zip(*parts))
        shares = families.log_shares(fn.mixing_distribution)
        return families.log_sum(shares + below), families.log_sum(shares + above)
    return log_tails(fn, x)


def _tails_anywhere(fn: Any, x: Any) -> tuple[Any, Any]:
    below, above = _tails(fn, x)
    low, high = _range(fn)
    under, over = x < low, x >= high
    return (
        jnp.where(under, -math.inf, jnp.where(over, 0.0, below)),
        jnp.where(under, 0.0, jnp.where(over, -math.inf, above)),
    )


def _range(fn: Any) -> supports.Range:
    fn = supports.unwrapped(fn)
    if has_density_of(fn, dist.MixtureSameFamily):
        parts = fn.component_distribution
        low, high = (jnp.broadcast_to(end, parts.batch_shape) for end in _range(parts))
        return supports.Range(low.min(axis=-1), high.max(axis=-1))
    if _is_hurdle(fn):
        low, high = _range(fn.base_dist)
        return supports.Range(jnp.minimum(low, 0.0), jnp.maximum(high, 0.0))
    if has_density_of(fn, dist.Delta):
        return supports.Range(fn.v, fn.v)
    if has_density_of(fn, dist.MixtureGeneral):
        lows, highs = zip(*map(_range, fn.component_distributions))
        return supports.Range(reduce(jnp.minimum, lows), reduce(jnp.maximum, highs))
    ends = supports.exact_range(fn) or supports.range_of(fn.support)
    return ends or supports.Range(-math.inf, math.inf)


def _moments(fn: Any) -> tuple[Any, Any]:
    if (bounds := truncation(fn)) is None:
        if isinstance(fn, dist.VonMises | dist.CategoricalProbs | dist.CategoricalLogits):
            raise NotImplementedError  # NumPyro's are circular, or NaN
        if isinstance(fn, dist.StudentT):  # NumPyro has inf for no mean, and NaN for its variance
            mean = jnp.where(fn.df > 1, fn.mean, jnp.nan)
            return mean, jnp.where(fn.df > 2, fn.variance, jnp.inf)
        return fn.mean, fn.variance
    if not has_density_of(fn.base_dist, dist.Normal):
        raise NotImplementedError
    return _truncated_normal_moments(fn.base_dist.loc, fn.base_dist.scale, *bounds)


def _normal_above(a: Any) -> tuple[Any, Any, Any]:
    """The log mass, mean and variance of a standard normal above a.

    Far out, where the usual form cancels, they come from the continued fraction of Mills' ratio.
    """
    log_mass, far = apply("log_ndtr", -a), a > _FAR_TAIL
    rest = 0.0
    for k in range(_MILLS_TERMS, 1, -1):
        rest = k / (a + rest)
    excess, mean = 1 / (a + rest), jnp.exp(-a * a / 2 - log_mass) / math.sqrt(2 * math.pi)
    variance = jnp.where(far, excess * (rest - excess), 1 - mean * (mean - a))
    return log_mass, jnp.where(far, a + excess, mean), variance


def _truncated_normal_moments(loc: Any, scale: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """From the tail beyond the end that is nearer to `loc`, less the tail beyond the other."""
    one_sided = low is None or high is None
    rising = high is None if one_sided else high - loc >= loc - low
    near = (low if rising else high) if one_sided else jnp.where(rising, low, high)
    unit = jnp.where(rising, scale, -scale)
    a = jnp.maximum((near - loc) / unit, -_NO_MASS)
    log_mass, mean, variance = _normal_above(a)
    if not one_sided:
        width = jnp.minimum((high - low) / scale, 2 * _NO_MASS)
        log_cut, mean_cut, variance_cut = _normal_above(a + width)
        cut, shift = jnp.exp(log_cut - log_mass), mean_cut - mean
        mean = mean - cut * shift / (1 - cut)
        variance = (variance - cut * variance_cut - cut * shift**2 / (1 - cut)) / (1 - cut)
        # Close tails cancel. The density is then so flat that a short Gauss rule is exact.
        total = first = second = jnp.zeros(())
        for x, weight in zip(*np.polynomial.legendre.leggauss(_GAUSS_NODES)):
            step = width * (x + 1) / 2
            mass = weight * jnp.exp(-step * (a + step / 2))
            total, first, second = total + mass, first + x * mass, second + x * x * mass
        close, first, second = cut > _CLOSE_TAILS, first / total, second / total
        mean = jnp.where(close, a + width * (first + 1) / 2, mean)
        variance = jnp.where(close, width**2 * (second - first**2) / 4, variance)
    return loc + unit * mean, scale**2 * variance


def _size_of_arguments(fn: Any) -> Any:
    """A condition such as exp(x) > 0 is settled by its form, and so misses a NaN among the data."""
    total, batch = jnp.zeros(()), fn.batch_shape
    for leaf in jax.tree.leaves(fn):
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating):
            size = jnp.abs(leaf).sum(tuple(range(len(batch), leaf.ndim)))
            if all(n in (1, m) for n, m in zip(size.shape[::-1], batch[::-1])):
                total = total + size
    return total


def aspects_of(fn: Any, x: Any) -> dict[str, Any]:
    """Those aspects of an uncensored distribution that NumPyro can give, at the scalar ``x``."""
    element = _of_one_element(fn)
    if element is None:
        return {}
    element = within_rounding(element)
    part = pointwise(element, jnp.broadcast_to(x, element.batch_shape))
    valid: Any = True
    for condition in part.arguments.values():
        valid = apply("and", valid, condition)
    aspects = {"log_prob": jnp.where(part.support, part.log_prob, -math.inf), "valid": valid}
    aspects["size"] = _size_of_arguments(element)
    aspects["low"], aspects["high"] = _range(element)
    if not element.support.is_discrete and (atom := _atom(element)) is not None:
        aspects["atom"] = atom
    left, aspects["middle"], right = supports.typical(element)
    aspects["width"] = jnp.abs(right - left) / 2
    with contextlib.suppress(*_MISSING):
        if can_trust(element, "cdf"):
            aspects["log_cdf"], aspects["log_sf"] = _tails_anywhere(element, x)
    with contextlib.suppress(*_MISSING):
        if can_trust(element, "mean") and can_trust(element, "variance"):
            aspects["mean"], aspects["variance"] = _moments(element)
    with contextlib.suppress(*_MISSING):
        if can_trust(element, "entropy"):
            aspects["entropy"] = element.entropy()
    return aspects


def arguments_of(fn: Any) -> dict[str, Any]:
    """Arrays that fix a distribution, with the moments that a joint one owes to its own shape."""
    arrays = jax.tree.leaves(fn)
    with contextlib.suppress(*_MISSING):
        arrays += [fn.mean, fn.variance] if fn.event_dim else []
    return {f"{type(fn).__name__} {i}": jnp.asarray(x) for i, x in enumerate(arrays)}


def draw_aspects(fn: Any, shape: tuple[int, ...], seed: Any) -> dict[str, Any]:
    """The arguments of a NumPy sampler, named as "Normal.loc" is, or else JAX's own draw."""
    fn = within_rounding(fn)
    for kind, (names, _) in SAMPLERS.items():
        if isinstance(fn, kind) and type(fn).sample is kind.sample:
            return {f"{kind.__name__}.{name}": getattr(fn, name) for name in names}

    def draw(seed: Any) -> Any:
        key = jax.random.key(seed.astype(jnp.int64))
        return fn.expand(shape[: len(shape) - fn.event_dim]).sample(key).astype(float)

    # Inside a loop of one step, the whole sampler is one node of the graph, and compiles as one.
    with contextlib.suppress(*_MISSING):
        return {"draw": jax.lax.map(draw, seed[None])[0]}
    return {}
