"""Read NumPyro's constraints while a model is traced: as bounds, as conditions and as maps."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from jaxbayes.kernel.graph.convert import apply

_MONOTONE = (
    transforms.AffineTransform,
    transforms.ExpTransform,
    transforms.PowerTransform,
    transforms.SigmoidTransform,
    transforms.SoftplusTransform,
)
_CLOSED = (dist.Exponential, dist.HalfNormal, dist.HalfCauchy, dist.Pareto)
"""These have a finite density at the bound of a support that NumPyro leaves open."""


class Range(NamedTuple):
    low: Any
    high: Any


def elementwise(constraint: Any) -> Any:
    """A constraint without its wrappers that only join elements into an event."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def unwrapped(fn: Any) -> Any:
    """A distribution without its plates, masks and event dimensions."""
    while isinstance(fn, dist.ExpandedDistribution | dist.MaskedDistribution | dist.Independent):
        fn = fn.base_dist
    return fn


def is_plain_transform(fn: Any) -> bool:
    """Whether a distribution takes its support from its last transform, which may overstate it."""
    kind = dist.TransformedDistribution
    return isinstance(fn, kind) and type(fn).support is kind.support


def range_of(constraint: Any) -> Range | None:
    """The bounds of a constraint on single numbers, or None for any other."""
    constraint = elementwise(constraint)
    if constraint is constraints.boolean:
        return Range(0.0, 1.0)
    bounded = hasattr(constraint, "lower_bound") or hasattr(constraint, "upper_bound")
    if constraint.event_dim or not (bounded or constraint is constraints.real):
        return None
    return Range(
        getattr(constraint, "lower_bound", -math.inf), getattr(constraint, "upper_bound", math.inf)
    )


def _is_open(end: Any) -> bool:
    return isinstance(end, float) and math.isinf(end)


def exact_range(fn: Any) -> Range | None:
    """The bounds of a distribution whose support is exactly a range of single numbers."""
    fn = unwrapped(fn)
    if not is_plain_transform(fn):
        return range_of(fn.support)
    ends = exact_range(fn.base_dist)
    if ends is None or not all(type(t) in _MONOTONE for t in fn.transforms):
        return None
    low, high = ends
    for t in fn.transforms:
        if type(t) is transforms.AffineTransform and _is_open(low) and _is_open(high):
            continue
        forward = (lambda x: apply("logistic", x)) if type(t) is transforms.SigmoidTransform else t
        a, b = (forward(jnp.asarray(end, float)) for end in (low, high))
        low, high = jnp.minimum(a, b), jnp.maximum(a, b)
    return Range(low, high)


def holds(constraint: Any, value: Any, closed: bool = False) -> Any:
    """Whether a value meets a constraint, for each element or each event."""
    base, ends = elementwise(constraint), range_of(constraint)
    value = jnp.asarray(value, float)
    if ends is None:
        return base(value)
    is_open = type(base) in (
        constraints.greater_than,
        constraints.less_than,
        constraints.open_interval,
    )
    compare = "lt" if (is_open or base is constraints.positive) and not closed else "le"
    inside = apply("is_whole", value) if base.is_discrete else True
    for end, sides in ((ends.low, (ends.low, value)), (ends.high, (value, ends.high))):
        if not _is_open(end):
            inside = apply("and", inside, apply(compare, *sides))
    return inside


def in_support(fn: Any, value: Any) -> Any:
    """Whether a distribution that wraps no other could give each event of a value."""
    if constraints.is_dependent(fn.support):
        return True
    inside = holds(fn.support, value, closed=isinstance(fn, _CLOSED))
    if range_of(fn.support) is not None:
        inside = apply("and", inside, jnp.abs(jnp.asarray(value, float)) != math.inf)
    return every(inside, fn.event_dim - elementwise(fn.support).event_dim)


def every(condition: Any, dims: int) -> Any:
    """Whether a condition holds all along its last axes."""
    dims = min(dims, jnp.ndim(condition))
    return jnp.all(condition, axis=tuple(range(-dims, 0))) if dims > 0 else condition


def _stick_breaking(free: Any) -> tuple[Any, Any]:
    """A point of the simplex, made from its logs so that a pole at a face stays exact."""
    size = free.shape[-1]
    z = free - jnp.log(size - jnp.arange(size, dtype=float))
    broken, left = -apply("softplus", -z), -apply("softplus", z)
    zero = jnp.zeros((*free.shape[:-1], 1))
    logs = jnp.concatenate([broken, zero], -1) + jnp.concatenate([zero, jnp.cumsum(left, -1)], -1)
    return jnp.exp(logs), (logs[..., :-1] + left).sum()


def constrain(constraint: Any, free: Any) -> tuple[Any, Any]:
    """Map free coordinates into a constraint on vectors or matrices, with the log Jacobian."""
    if elementwise(constraint) is constraints.simplex:
        return _stick_breaking(free)
    transform = transforms.biject_to(constraint)
    value = transform(free)
    return value, jnp.sum(transform.log_abs_det_jacobian(free, value))


def landmarks(fn: Any) -> list[Any]:
    """The middles of a mixture's components, any of which may be too narrow for a scan to find."""
    fn = unwrapped(fn)
    if isinstance(fn, dist.MixtureSameFamily):
        return [typical(fn.component_distribution)[1]]
    if isinstance(fn, dist.MixtureGeneral):
        return [typical(component)[1] for component in fn.component_distributions]
    return []


def typical(fn: Any) -> tuple[Any, Any, Any]:
    """A low, a middle and a high value of a distribution, any of which may be NaN."""
    fn = unwrapped(fn)
    if isinstance(fn, dist.TransformedDistribution) and not fn.event_dim:
        values = [jnp.asarray(value, float) for value in typical(fn.base_dist)]
        for transform in fn.transforms:
            values = [transform(value) for value in values]
        return values[0], values[1], values[2]
    source = fn.base_dist if hasattr(fn, "base_dist") and not hasattr(fn, "loc") else fn
    if isinstance(fn, dist.HalfCauchy | dist.HalfNormal):
        return fn.scale / 3, fn.scale, fn.scale * 3
    if hasattr(source, "loc") and hasattr(source, "scale"):
        middle, spread = source.loc, source.scale
    else:
        try:
            middle, spread = fn.mean, jnp.sqrt(fn.variance)
        except (NotImplementedError, AttributeError, TypeError, ValueError):
            return math.nan, math.nan, math.nan
    return middle - spread, middle, middle + spread
