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
from numpyro.distributions import constraints, transforms
from numpyro.distributions.util import sum_rightmost

from jaxbayes._ir.convert import apply
from jaxbayes._model.densities import classes, families, private, supports
from jaxbayes._model.densities.supports import elementwise, every, holds, in_support
from jaxbayes._model.densities.tails import log_mass, log_tails, normal_score, truncation

_PROBABILITIES = {
    **dict.fromkeys([dist.BernoulliProbs, dist.BinomialProbs, dist.GeometricProbs], "probs"),
    **dict.fromkeys([dist.discrete.ZeroInflatedProbs, dist.ZeroInflatedPoisson], "gate"),
}


class Pointwise(NamedTuple):
    """A density in rows: the batch axes, then `independent` axes that NumPyro would have summed."""

    log_prob: Any
    support: Any
    arguments: dict[str, Any]
    """Conditions on the distribution's own arguments, by what they require."""
    mask: Any = True
    independent: int = 0


def unvalidated(fn: Any) -> Any:
    """A copy that does not validate. NumPyro's own switch would reach every thread.

    What a user's class holds is left alone: its ``log_prob`` may rely on their checks of support.
    """
    if type(fn) in (list, tuple):
        return type(fn)(map(unvalidated, fn))
    if not isinstance(fn, dist.Distribution):
        return fn
    fn = copy.copy(fn)
    if classes.is_stock(fn) or classes.wrapper_class(fn):
        vars(fn).update({key: unvalidated(value) for key, value in vars(fn).items()})
    private.stop_validating(fn)
    return fn


def pointwise(fn: Any, value: Any) -> Pointwise:
    """The density of an unvalidated distribution at a value."""
    fn = within_rounding(fn)
    wrapper = classes.wrapper_class(fn)
    if wrapper is None or families.has_form(fn):
        return _plain(fn, value)
    part = _WRAPPERS[wrapper](fn, value)
    if classes.is_stock(fn) or classes.support_wrapper(fn):
        return part
    part = _by_event(part)
    return part._replace(support=apply("and", part.support, in_support(fn, value)))


def within_rounding(fn: Any) -> Any:
    """The same distribution, with a probability that rounding cannot take above 1."""
    if name := _PROBABILITIES.get(type(fn)):
        fn = copy.copy(fn)
        setattr(fn, name, apply("probability", jnp.asarray(getattr(fn, name), float)))
    return fn


def _plain(fn: Any, value: Any) -> Pointwise:
    inside = True if isinstance(fn, dist.Unit) else in_support(fn, value)
    return Pointwise(families.log_prob(fn, value), inside, _arguments(fn))


def _constraints(fn: Any) -> dict[str, Any]:
    """The constraints on a distribution's attributes, with those that it does not declare."""
    if type(fn) in (dist.WishartCholesky, dist.InverseWishartCholesky):
        return {"concentration": constraints.greater_than(fn.event_shape[-1] - 1)}
    if classes.is_stock(fn) and type(fn) is not dist.BetaProportion:
        return fn.arg_constraints
    # An inherited density needs what its own class requires, in whatever terms it was given.
    owner: Any = next(kind for kind in type(fn).__mro__ if "log_prob" in vars(kind))
    inherited = getattr(owner, "arg_constraints", None)
    return (inherited if isinstance(inherited, dict) else {}) | dict(fn.arg_constraints)


def _arguments(fn: Any) -> dict[str, Any]:
    """`Pointwise.arguments`. A matrix needs none: if not positive definite, its factor is NaN."""
    conditions = {}
    for name, constraint in _constraints(fn).items():
        base = elementwise(constraint)
        if constraints.is_dependent(base) or base is constraints.real or base.event_dim > 1:
            continue
        given = vars(fn).get(name)
        # NumPyro 0.22 checks a circulant row frequency by frequency; its transform is checked too.
        if given is not None and base is not constraints.positive_definite_circulant_vector:
            requirement = f"the {name} of {type(fn).__name__} must be in {describe(base)}"
            conditions[requirement] = every(
                holds(base, given), constraint.event_dim - base.event_dim
            )
    return conditions


def describe(constraint: Any) -> str:
    """A constraint in words, without the tracers that its bounds may be."""
    base = elementwise(constraint)
    sides = {"its lower bound": "lower_bound", "its upper bound": "upper_bound"}
    ends = [(side, getattr(base, field)) for side, field in sides.items() if hasattr(base, field)]
    shown = [f"{end:g}" if isinstance(end, int | float) else side for side, end in ends]
    name = "".join(f"_{c.lower()}" if c.isupper() else c for c in type(base).__name__).strip("_")
    plain = not ends or name.endswith(("positive", "nonnegative", "unit_interval"))
    return f"the set {name}" if plain else f"the set {name}({', '.join(shown)})"


def _by_event(part: Pointwise, dims: int = 0) -> Pointwise:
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
    mask = private.mask(fn)
    mask = jnp.reshape(mask, jnp.shape(mask) + (1,) * part.independent)
    return part._replace(mask=apply("and", part.mask, mask))


def _transformed(fn: Any, value: Any) -> Pointwise:
    log_jacobian, dims, y = 0.0, fn.event_dim, jnp.asarray(value, float)
    by_parts = not supports.is_as_declared(fn)
    inside = True if by_parts else in_support(fn, value)
    for transform in reversed(supports.steps(fn)):
        # An affine map reaches every value, and its codomain takes a traced scale to be positive.
        affine = type(transform) is transforms.AffineTransform
        image = constraints.real if affine else transform.codomain
        x, batch = transform.inv(y), dims - image.event_dim
        if by_parts and not affine:
            reach = every(holds(image, y), dims - elementwise(image).event_dim)
            inside = apply("and", inside, reach)
        log_jacobian += sum_rightmost(transform.log_abs_det_jacobian(x, y), batch)
        dims, y = batch + (0 if affine else transform.domain.event_dim), x
    base = _by_event(pointwise(fn.base_dist, y), dims - fn.base_dist.event_dim)
    if by_parts:
        inside = apply("and", inside, base.support)
    return Pointwise(base.log_prob - log_jacobian, inside, base.arguments | _arguments(fn))


def _or_impossible(part: Pointwise) -> Any:
    """The log density, with -inf outside the support."""
    return jnp.where(part.support, part.log_prob, -math.inf)


def _folded(fn: Any, value: Any) -> Pointwise:
    if len(fn.transforms) > 1:
        raise NotImplementedError(
            "NumPyro's density of a folded, transformed distribution leaves the transform out. "
            "Give the base distribution its own loc and scale."
        )
    x = jnp.asarray(value, float)
    right, left = (_by_event(pointwise(fn.base_dist, side)) for side in (x, -x))
    log_prob = apply("logaddexp", _or_impossible(right), _or_impossible(left))
    inside = apply("and", in_support(fn, x), apply("or", right.support, left.support))
    return Pointwise(log_prob, inside, right.arguments)


def _truncated(fn: Any, value: Any) -> Pointwise:
    base = pointwise(fn.base_dist, value)
    kept = log_mass(fn.base_dist, *(truncation(fn) or ()))
    inside = apply("and", in_support(fn, value), base.support)
    return Pointwise(base.log_prob - kept, inside, base.arguments)


def _censored(side: int) -> Callable[[Any, Any], Pointwise]:
    def censored(fn: Any, value: Any) -> Pointwise:
        base = _by_event(pointwise(fn.base_dist, value))
        tail = log_tails(fn.base_dist, jnp.asarray(value, float))[side]
        inside = apply("or", fn.censored, base.support)
        return Pointwise(jnp.where(fn.censored, tail, base.log_prob), inside, base.arguments)

    return censored


def _interval_censored(fn: Any, value: Any) -> Pointwise:
    low, high = (jnp.asarray(value, float)[..., i] for i in (0, 1))
    left, right, _, both, exact = private.censoring_masks(fn, jnp.asarray(value, float))
    base = _by_event(pointwise(fn.base_dist, low))
    (below_low, above_low), (below_high, above_high) = (
        log_tails(fn.base_dist, x) for x in (low, high)
    )
    log_prob = jnp.where(exact, base.log_prob, log_mass(fn.base_dist, low, high))
    log_prob = jnp.where(both, apply("logaddexp", below_low, above_high), log_prob)
    log_prob = jnp.where(left, below_high, jnp.where(right, above_low, log_prob))
    inside = (~exact | base.support) & (left | right | exact | (low < high))
    return Pointwise(log_prob, inside, base.arguments)


def _zero_inflated(fn: Any, value: Any) -> Pointwise:
    base, zero = _by_event(pointwise(fn.base_dist, value)), jnp.asarray(value) == 0
    rest = jnp.log1p(-fn.gate)
    at_zero = apply("logaddexp", jnp.log(fn.gate), rest + _or_impossible(base))
    log_prob = jnp.where(zero, at_zero, rest + base.log_prob)
    return Pointwise(log_prob, apply("or", zero, base.support), base.arguments | _arguments(fn))


def _hurdle(fn: Any, value: Any) -> Pointwise:
    zero = jnp.asarray(value) == 0
    base = _by_event(pointwise(fn.base_dist, jnp.where(zero, 1, value)))
    crossed = jnp.log1p(-fn.gate) + base.log_prob
    if supports.is_discrete(fn.base_dist):
        none = _by_event(pointwise(fn.base_dist, jnp.zeros((), int)))
        crossed -= apply("log1mexp", _or_impossible(none))
    log_prob = jnp.where(zero, jnp.log(fn.gate), crossed)
    return Pointwise(log_prob, apply("or", zero, base.support), base.arguments | _arguments(fn))


def _copula(fn: Any, value: Any) -> Pointwise:
    x = jnp.asarray(value, float)
    margins = _by_event(pointwise(fn.marginal_dist, x), 1)
    z = normal_score(fn.marginal_dist, x)
    independent = -0.5 * (z * z + math.log(2 * math.pi)).sum(-1)
    return margins._replace(log_prob=margins.log_prob + fn.base_dist.log_prob(z) - independent)


def _checked_by(part: Callable[[Any, Any], Pointwise]) -> Callable[[Any, Any], Pointwise]:
    """A distribution's own density, under the conditions of one that it is built on as well."""

    def checked(fn: Any, value: Any) -> Pointwise:
        outer, inner = _plain(fn, value), _by_event(part(fn, jnp.asarray(value)))
        inside = apply("and", outer.support, inner.support)
        return Pointwise(outer.log_prob, inside, outer.arguments | inner.arguments)

    return checked


def _start_of_path(fn: Any, path: Any) -> Pointwise:
    return pointwise(fn.init_dist, jnp.moveaxis(path, -fn.event_dim, 0)[0])


def _mixture(fn: Any, value: Any) -> Pointwise:
    if isinstance(fn, dist.MixtureSameFamily):
        spread = jnp.expand_dims(jnp.asarray(value), fn.mixture_dim)
        part = _by_event(pointwise(fn.component_distribution, spread))
        logs = _or_impossible(part)
        inside = jnp.broadcast_to(part.support, jnp.shape(logs))
        arguments = {requirement: every(ok, 1) for requirement, ok in part.arguments.items()}
    else:
        parts = [_by_event(pointwise(one, value)) for one in fn.component_distributions]
        columns = jnp.broadcast_arrays(*map(_or_impossible, parts))
        logs = jnp.stack(columns, -1)
        inside = jnp.stack([jnp.broadcast_to(p.support, columns[0].shape) for p in parts], -1)
        arguments = {
            f"{requirement} in component {i}": ok
            for i, part in enumerate(parts)
            for requirement, ok in part.arguments.items()
        }
    return Pointwise(families.log_mixed(fn, logs), inside.any(-1), arguments)


_WRAPPERS: dict[Any, Callable[[Any, Any], Pointwise]] = {
    dist.ExpandedDistribution: _expanded,
    dist.Independent: _independent,
    dist.MaskedDistribution: _masked,
    dist.TransformedDistribution: _transformed,
    dist.FoldedDistribution: _folded,
    **dict.fromkeys(classes.TRUNCATED, _truncated),
    dist.LeftCensoredDistribution: _censored(0),
    dist.RightCensoredDistribution: _censored(1),
    dist.IntervalCensoredDistribution: _interval_censored,
    **dict.fromkeys(classes.ZERO_INFLATED, _zero_inflated),
    **dict.fromkeys(classes.HURDLES, _hurdle),
    **dict.fromkeys(classes.MIXTURES, _mixture),
    dist.GaussianCopula: _copula,
    dist.SineSkewed: _checked_by(lambda fn, value: pointwise(fn.base_dist, value)),
    dist.EulerMaruyama: _checked_by(_start_of_path),
}
