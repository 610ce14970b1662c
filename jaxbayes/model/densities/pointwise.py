"""The log density of any NumPyro distribution, with the conditions under which it counts.

NumPyro's ``log_prob`` ignores the support unless validation is on, and never checks traced
arguments. Here the conditions come back apart from the density, so that each can be settled once a
data set, once a point, or not at all.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.util import sum_rightmost

from jaxbayes.kernel.graph.convert import apply
from jaxbayes.model.densities import families
from jaxbayes.model.densities.supports import (
    elementwise,
    every,
    holds,
    in_support,
    is_plain_transform,
)
from jaxbayes.model.densities.tails import log_mass, log_tails, truncation


class Pointwise(NamedTuple):
    """A density in rows: the batch axes, then `independent` axes that NumPyro would have summed."""

    log_prob: Any
    support: Any
    arguments: dict[str, Any]
    """Conditions on the distribution's own arguments, by what they require."""
    mask: Any = True
    independent: int = 0


def unvalidated(fn: Any) -> Any:
    """A copy that does not validate. NumPyro's own switch would reach every thread."""
    if isinstance(fn, list):
        return [unvalidated(item) for item in fn]
    if not isinstance(fn, dist.Distribution):
        return fn
    fn = copy.copy(fn)
    vars(fn).update({key: unvalidated(value) for key, value in vars(fn).items()})
    fn._validate_args = False
    return fn


def pointwise(fn: Any, value: Any) -> Pointwise:
    """The density of an unvalidated distribution at a value."""
    return (families.lookup(_WRAPPERS, fn) or _plain)(fn, value)


def _plain(fn: Any, value: Any) -> Pointwise:
    arguments = _arguments(fn)
    return Pointwise(families.log_prob(fn, value), in_support(fn, value), arguments)


def _arguments(fn: Any) -> dict[str, Any]:
    """A matrix that is not positive definite is not looked for: its factor is NaN."""
    conditions = {}
    for name, constraint in fn.arg_constraints.items():
        base = elementwise(constraint)
        if constraints.is_dependent(base) or base is constraints.real or base.event_dim > 1:
            continue
        given = vars(fn).get(name)
        if given is not None:
            requirement = f"the {name} of {type(fn).__name__} must be in {describe(base)}"
            conditions[requirement] = every(
                holds(base, given), constraint.event_dim - base.event_dim
            )
    return conditions


def describe(constraint: Any) -> str:
    """A constraint in words, without the tracers that its bounds may be."""
    base = elementwise(constraint)
    ends = [getattr(base, side) for side in ("lower_bound", "upper_bound") if hasattr(base, side)]
    shown = [f"{end:g}" if isinstance(end, int | float) else "..." for end in ends]
    name = "".join(f"_{c.lower()}" if c.isupper() else c for c in type(base).__name__).strip("_")
    plain = not ends or name.endswith(("positive", "nonnegative", "unit_interval"))
    return f"the set {name}" if plain else f"the set {name}({', '.join(shown)})"


def _whole_events(part: Pointwise, dims: int = 0) -> Pointwise:
    """Apply the mask, and join the independent axes and `dims` more into one event."""
    dims += part.independent
    shape = jnp.shape(part.log_prob)

    def join(condition: Any) -> Any:
        condition = (
            condition if part.mask is True else apply("or", ~jnp.asarray(part.mask), condition)
        )
        return every(jnp.broadcast_to(condition, shape), dims) if dims else condition

    log_prob = part.log_prob if part.mask is True else apply("times", part.mask, part.log_prob)
    arguments = {requirement: join(ok) for requirement, ok in part.arguments.items()}
    return Pointwise(
        sum_rightmost(log_prob, dims) if dims else log_prob, join(part.support), arguments
    )


def _expanded(fn: Any, value: Any) -> Pointwise:
    part = pointwise(fn.base_dist, value)
    rows = fn.batch_shape + fn.event_shape[: part.independent]
    shape = jnp.broadcast_shapes(rows, jnp.shape(part.log_prob))
    return part._replace(log_prob=jnp.broadcast_to(part.log_prob, shape))


def _independent(fn: Any, value: Any) -> Pointwise:
    part = pointwise(fn.base_dist, value)
    return part._replace(independent=part.independent + fn.reinterpreted_batch_ndims)


def _masked(fn: Any, value: Any) -> Pointwise:
    part = pointwise(fn.base_dist, value)
    mask = jnp.reshape(fn._mask, jnp.shape(fn._mask) + (1,) * part.independent)
    return part._replace(mask=apply("and", part.mask, mask))


def _transformed(fn: Any, value: Any) -> Pointwise:
    log_jacobian, dims, y = 0.0, fn.event_dim, jnp.asarray(value, float)
    inside = True if is_plain_transform(fn) else in_support(fn, value)
    for transform in reversed(fn.transforms):
        x, batch = transform.inv(y), dims - transform.codomain.event_dim
        if is_plain_transform(fn):
            reach = holds(transform.codomain, y)
            inside = apply(
                "and", inside, every(reach, dims - elementwise(transform.codomain).event_dim)
            )
        log_jacobian += sum_rightmost(transform.log_abs_det_jacobian(x, y), batch)
        dims, y = transform.domain.event_dim + batch, x
    base = _whole_events(pointwise(fn.base_dist, y), dims - fn.base_dist.event_dim)
    if is_plain_transform(fn):
        inside = apply("and", inside, base.support)
    return Pointwise(base.log_prob - log_jacobian, inside, base.arguments | _arguments(fn))


def _truncated(fn: Any, value: Any) -> Pointwise:
    base = pointwise(fn.base_dist, value)
    kept = log_mass(fn.base_dist, *(truncation(fn) or ()))
    return Pointwise(base.log_prob - kept, in_support(fn, value), base.arguments)


def _censored(side: int) -> Callable[[Any, Any], Pointwise]:
    def censored(fn: Any, value: Any) -> Pointwise:
        base = _whole_events(pointwise(fn.base_dist, value))
        tail = log_tails(fn.base_dist, jnp.asarray(value, float))[side]
        inside = apply("or", fn.censored, base.support)
        return Pointwise(jnp.where(fn.censored, tail, base.log_prob), inside, base.arguments)

    return censored


def _interval_censored(fn: Any, value: Any) -> Pointwise:
    low, high = (jnp.asarray(value, float)[..., i] for i in (0, 1))
    left, right, _, both, exact = fn._get_censoring_masks(jnp.asarray(value, float))
    base = _whole_events(pointwise(fn.base_dist, low))
    (below_low, above_low), (below_high, above_high) = (
        log_tails(fn.base_dist, x) for x in (low, high)
    )
    log_prob = jnp.where(exact, base.log_prob, log_mass(fn.base_dist, low, high))
    log_prob = jnp.where(both, apply("logaddexp", below_low, above_high), log_prob)
    log_prob = jnp.where(left, below_high, jnp.where(right, above_low, log_prob))
    inside = (~exact | base.support) & (left | right | exact | (low < high))
    return Pointwise(log_prob, inside, base.arguments)


def _zero_inflated(fn: Any, value: Any) -> Pointwise:
    base = _whole_events(pointwise(fn.base_dist, value))
    counted, zero = jnp.log1p(-fn.gate) + base.log_prob, jnp.asarray(value) == 0
    log_prob = jnp.where(zero, apply("logaddexp", jnp.log(fn.gate), counted), counted)
    return Pointwise(log_prob, base.support, base.arguments | _arguments(fn))


def _mixture(fn: Any, value: Any) -> Pointwise:
    if isinstance(fn, dist.MixtureSameFamily):
        spread = jnp.expand_dims(jnp.asarray(value), fn.mixture_dim)
        part = _whole_events(pointwise(fn.component_distribution, spread))
        inside = jnp.broadcast_to(part.support, jnp.shape(part.log_prob))
        logs = jnp.where(inside, part.log_prob, -math.inf)
        arguments = {requirement: every(ok, 1) for requirement, ok in part.arguments.items()}
    else:
        parts = [_whole_events(pointwise(one, value)) for one in fn.component_distributions]
        each = jnp.broadcast_arrays(*(jnp.where(p.support, p.log_prob, -math.inf) for p in parts))
        logs = jnp.stack(each, -1)
        inside = jnp.stack([jnp.broadcast_to(p.support, each[0].shape) for p in parts], -1)
        arguments = {
            f"{requirement} in component {i}": ok
            for i, part in enumerate(parts)
            for requirement, ok in part.arguments.items()
        }
    shares = families.log_shares(fn.mixing_distribution)
    log_prob = families.log_sum(shares + logs) - families.log_sum(shares)
    return Pointwise(log_prob, inside.any(-1), arguments)


_WRAPPERS: dict[Any, Callable[[Any, Any], Pointwise]] = {
    dist.ExpandedDistribution: _expanded,
    dist.Independent: _independent,
    dist.MaskedDistribution: _masked,
    dist.TransformedDistribution: _transformed,
    dist.LeftTruncatedDistribution: _truncated,
    dist.RightTruncatedDistribution: _truncated,
    dist.TwoSidedTruncatedDistribution: _truncated,
    dist.LeftCensoredDistribution: _censored(0),
    dist.RightCensoredDistribution: _censored(1),
    dist.IntervalCensoredDistribution: _interval_censored,
    dist.discrete.ZeroInflatedProbs: _zero_inflated,
    dist.discrete.ZeroInflatedLogits: _zero_inflated,
    dist.MixtureSameFamily: _mixture,
    dist.MixtureGeneral: _mixture,
    dist.LogUniform: _plain,
    dist.Unit: lambda fn, value: Pointwise(fn.log_prob(value), True, {}),
}
