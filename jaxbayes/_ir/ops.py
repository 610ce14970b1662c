"""The operations of the graph, each with one record of all that is known about it.

Every pass reads these records, so a new operation is one entry here. The default of each property
claims nothing: an operation that does not state it is unbounded, inexact, not smooth and of unknown
curvature. That can cost speed, but never gives a wrong answer. Only a `domain` must be stated.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special as sc

from jaxbayes._ir import arrays, bounds, special, tables
from jaxbayes._ir.bounds import REALS, TINY, Interval, hull, within
from jaxbayes._ir.special import where

FLOAT = np.dtype(np.float64)


@dataclass(frozen=True, slots=True)
class Op:
    """One operation. The table that lists it says whether it is elementwise, moves or reduces."""

    numpy: Any = None
    """From the arguments' values to the result. Unless elementwise, it takes the node first."""
    jax: Any = None
    """The same, inside a trace."""
    cost: float = 0.5
    """Rough nanoseconds of compiled code for each element of `work`."""
    work: Callable[[Any], float] = lambda x: max(x.size, x.args[0].size)
    """How many elements a node goes through."""
    vectorised: Any = None
    """A form for JAX that is quicker to run, and slower to compile."""
    dtype: Any = FLOAT
    """The type of an elementwise result. That of a predicate is bool."""
    bounds: Callable[..., Interval] = lambda *args: REALS
    """From the arguments to bounds on the result."""
    domain: tuple[Interval, ...] = ()
    """For the first arguments, the range outside which the result may be NaN."""
    picks: slice | None = None
    """The arguments whose elements it passes on unchanged, if that is all it does."""
    rounds: Literal["never", "unless integers", "always"] = "always"
    """Whether the result has a rounding error."""
    leaves_range: bool = False
    """Whether it can underflow or overflow: give 0 or inf from finite arguments other than 0."""
    integer: Literal["always", "if the arguments are"] | None = None
    """Whether the result is an integer."""
    int64: str = ""
    """For a sum or a product, the operation that does it again in int64, with all its digits."""
    smoothness: Literal["smooth", "root", "switch"] | None = None
    """A root has a kink where its first argument touches zero, as in ``sqrt(z ** 2)``. A switch has
    a kink or a jump where its argument, or the difference of its two, changes sign. What jumps only
    where a condition does counts as smooth, since the condition is another node."""
    curvature: Literal["affine", "convex", "concave"] | None = None
    slope: Literal[-1, 0, 1] = 0
    """1 if it rises with every argument, and -1 if it falls."""
    compares: bool = False
    """Whether it compares two numbers."""
    margin: str = ""
    """For a logical operation, the one that gives its margin from the margins of its arguments."""
    commutes: bool = False
    """Whether a pattern of an identity matches its arguments in either order."""
    repeats: str = ""
    """For a reduction or a running one, the elementwise operation that it repeats."""
    neutral: float = math.nan
    """For a reduction, its result over no elements."""
    varies: bool = False
    """For a leaf, whether it differs from point to point."""


def _int64(xp: Any, x: Any) -> Any:
    """An integer as int64. Floats beyond its range go to its ends, as they do in XLA."""
    if xp is not np:
        return lax.convert_element_type(x, np.int64)
    if x.dtype == np.int64:
        return x
    return np.where(x >= 2.0**63, 2**63 - 1, x.astype(np.int64))


def _integer(in_numpy: Any, in_jax: Any, cost: float, dtype: Any = np.int64, **rest: Any) -> Op:
    """An operation whose arguments are first cast to int64."""

    def cast(xp: Any, function: Any, *args: Any) -> Any:
        return function(*(_int64(xp, x) for x in args))

    forms = partial(cast, np, in_numpy), partial(cast, jnp, in_jax)
    return Op(*forms, cost, dtype=np.dtype(dtype), **rest)


def _quotient(a: Any, b: Any) -> Any:
    """Towards zero, and -1 where b is 0, as in XLA."""
    return np.where(b == 0, -1, (a - np.fmod(a, b)) // b)


def _remainder(a: Any, b: Any) -> Any:
    return np.where(b == 0, a, np.fmod(a, b))


def _wrap(x: Any, largest: Any) -> Any:
    return ((x + largest + 1) & (2 * largest + 1)) - largest - 1


def _times(w: Any, x: Any) -> Any:
    """A zero weight differs from a plain product only where that is NaN, which one sum shows."""
    product = np.multiply(w, x, dtype=float)
    return np.where(w == 0, 0.0, product) if np.isnan(product.sum()) else product


def _probability(xp: Any, p: Any) -> Any:
    return xp.where(p < 1 + 2.0**-49, xp.minimum(p, 1.0), p)


def _generic(form: Callable[..., Any], **rest: Any) -> Op:
    """An operation with one form, which takes numpy or jax.numpy first."""
    return Op(partial(form, np), partial(form, jnp), **rest)


def _table(summarise: Callable[..., np.ndarray]) -> Op:
    return Op(lambda x, *columns: summarise(*x.params, *columns))


_NOT_NEGATIVE, _UNIT, _EMPTY = (0.0, math.inf), (-1.0, 1.0), (math.inf, -math.inf)
_PROBABILITY, _LOG_PROBABILITY = within(TINY, 1.0), within(-math.inf, 0.0)

_SMOOTH: dict[str, Any] = {"smoothness": "smooth"}
_EXACT: dict[str, Any] = {"rounds": "never", "integer": "if the arguments are"}
_ARITHMETIC: dict[str, Any] = _SMOOTH | {
    "rounds": "unless integers",
    "integer": "if the arguments are",
}
_LINEAR: dict[str, Any] = {"curvature": "affine", "slope": 1}
_CONVEX: dict[str, Any] = _SMOOTH | {"curvature": "convex", "slope": 1}
_CONCAVE: dict[str, Any] = _SMOOTH | {"curvature": "concave", "slope": 1}
_STEP: dict[str, Any] = {"rounds": "never", "integer": "always"}
_PRODUCT: dict[str, Any] = _ARITHMETIC | {"leaves_range": True, "int64": "int_mul"}
_TAIL: dict[str, Any] = _SMOOTH | {"leaves_range": True}
_KINK: dict[str, Any] = _EXACT | {"smoothness": "switch"}
_MOVE: dict[str, Any] = _SMOOTH | _EXACT | _LINEAR | {"picks": slice(None), "bounds": hull}
_predicate = partial(Op, cost=0.05, dtype=np.dtype(np.bool_))

ELEMENTWISE: dict[str, Op] = {
    # Arithmetic.
    "add": Op(
        np.add,
        lax.add,
        0.05,
        bounds=bounds.add,
        commutes=True,
        int64="int_add",
        **_ARITHMETIC,
        **_LINEAR,
    ),
    "sub": Op(np.subtract, lax.sub, 0.05, bounds=bounds.sub, int64="int_sub", **_ARITHMETIC),
    "mul": Op(np.multiply, lax.mul, 0.05, bounds=bounds.mul, commutes=True, **_PRODUCT),
    "div": Op(np.divide, lax.div, 0.2, bounds=bounds.div, rounds="unless integers", **_TAIL),
    # w * x, and 0 where w is 0 whatever x is: a weight, a mask or an xlogy.
    "times": Op(
        _times,
        lambda w, x: where(lax.eq(w, 0.0), 0.0, lax.mul(w, x)),
        0.1,
        bounds=bounds.mul,
        leaves_range=True,
        **_ARITHMETIC,
    ),
    "neg": Op(
        np.negative,
        lax.neg,
        0.05,
        bounds=bounds.neg,
        int64="int_sub",
        curvature="affine",
        slope=-1,
        **_SMOOTH,
        **_EXACT,
    ),
    "square": Op(
        np.square,
        lambda x: lax.mul(x, x),
        0.05,
        bounds=bounds.power_of_abs,
        curvature="convex",
        **_PRODUCT,
    ),
    "sqrt": Op(
        np.sqrt,
        lax.sqrt,
        0.3,
        bounds=bounds.power_of_abs,
        domain=(_NOT_NEGATIVE,),
        smoothness="root",
        curvature="concave",
        slope=1,
    ),
    "cbrt": Op(np.cbrt, lax.cbrt, 10, smoothness="root"),
    "pow": Op(
        np.power,
        lax.pow,
        8,
        vectorised=special.power,
        bounds=bounds.same_sign,
        domain=(_NOT_NEGATIVE,),
        smoothness="root",
        leaves_range=True,
    ),
    # Kinks and jumps.
    "abs": Op(np.abs, lax.abs, 0.05, bounds=bounds.power_of_abs, **_KINK),
    "max": Op(
        np.maximum, lax.max, 0.05, vectorised=special.maximum, bounds=bounds.maximum, **_KINK
    ),
    "min": Op(np.minimum, lax.min, 0.05, bounds=bounds.minimum, **_KINK),
    "sign": Op(np.sign, lax.sign, 0.1, bounds=within(*_UNIT), smoothness="switch", **_STEP),
    "floor": Op(np.floor, lax.floor, 0.05, **_STEP),
    "ceil": Op(np.ceil, lax.ceil, 0.05, **_STEP),
    "trunc": Op(np.trunc, jnp.trunc, 0.1, **_STEP),
    "rint": Op(np.rint, jnp.rint, 0.05, **_STEP),
    "rem": Op(np.fmod, lax.rem, 5, rounds="unless integers"),
    # Exponentials and logarithms.
    "exp": Op(
        np.exp,
        lax.exp,
        0.5,
        vectorised=special.exp,
        bounds=bounds.exp,
        leaves_range=True,
        **_CONVEX,
    ),
    "expm1": Op(np.expm1, lax.expm1, 1, bounds=bounds.expm1, **_CONVEX),
    "log": Op(np.log, lax.log, 1, vectorised=special.log, domain=(_NOT_NEGATIVE,), **_CONCAVE),
    "log1p": Op(
        np.log1p, lax.log1p, 1, vectorised=special.log1p, domain=((-1.0, math.inf),), **_CONCAVE
    ),
    "logistic": Op(
        lambda z: 1 / (1 + np.exp(-z)),
        lax.logistic,
        0.7,
        vectorised=special.logistic,
        bounds=_PROBABILITY,
        **_TAIL,
    ),
    "softplus": Op(
        lambda z: np.maximum(z, 0.0) + np.log1p(np.exp(-np.abs(z))),
        partial(special.softplus, special.softplus_tail),
        1.5,
        vectorised=partial(special.softplus, special.vectorised_softplus_tail),
        bounds=within(TINY, math.inf),
        leaves_range=True,
        **_CONVEX,
    ),
    # softplus(z) - max(z, 0).
    "softplus_tail": Op(
        lambda z: np.log1p(np.exp(-np.abs(z))),
        special.softplus_tail,
        1,
        vectorised=special.vectorised_softplus_tail,
    ),
    "logaddexp": Op(
        np.logaddexp,
        partial(special.logaddexp, special.softplus_tail),
        1.5,
        vectorised=partial(special.logaddexp, special.vectorised_softplus_tail),
        **_CONVEX,
    ),
    "log1mexp": _generic(
        special.log1mexp,
        cost=4,
        vectorised=special.vectorised_log1mexp,
        bounds=_LOG_PROBABILITY,
        domain=((-math.inf, 0.0),),
        curvature="concave",
        slope=-1,
        **_SMOOTH,
    ),
    # Circular and hyperbolic functions.
    "sin": Op(np.sin, lax.sin, 1, vectorised=special.sin, bounds=within(*_UNIT), **_SMOOTH),
    "cos": Op(np.cos, lax.cos, 1, vectorised=special.cos, bounds=within(*_UNIT), **_SMOOTH),
    "tan": Op(np.tan, lax.tan, 10, **_SMOOTH),
    "asin": Op(np.arcsin, lax.asin, 10, domain=(_UNIT,)),
    "acos": Op(np.arccos, lax.acos, 10, domain=(_UNIT,)),
    "atan": Op(np.arctan, lax.atan, 10, **_SMOOTH),
    "atan2": Op(np.arctan2, lax.atan2, 10),
    "sinh": Op(np.sinh, lax.sinh, 3, **_SMOOTH),
    "cosh": Op(np.cosh, lax.cosh, 3, **_SMOOTH),
    "tanh": Op(np.tanh, lax.tanh, 1, bounds=within(*_UNIT), **_SMOOTH),
    "asinh": Op(np.arcsinh, lax.asinh, 10, **_SMOOTH),
    "acosh": Op(np.arccosh, lax.acosh, 10, domain=((1.0, math.inf),)),
    "atanh": Op(np.arctanh, lax.atanh, 10, domain=(_UNIT,), **_SMOOTH),
    # Special functions.
    "erf": Op(sc.erf, lax.erf, 8, bounds=within(*_UNIT), **_SMOOTH),
    "erfc": Op(sc.erfc, lax.erfc, 8, **_TAIL),
    "erf_inv": Op(sc.erfinv, lax.erf_inv, 10, domain=(_UNIT,), **_SMOOTH),
    "ndtr": Op(
        sc.ndtr,
        lambda z: lax.mul(lax.erfc(lax.mul(z, -math.sqrt(0.5))), 0.5),
        1.5,
        vectorised=special.ndtr,
        bounds=_PROBABILITY,
        **_TAIL,
    ),
    "log_ndtr": Op(sc.log_ndtr, special.log_ndtr, 2.5, bounds=_LOG_PROBABILITY, **_CONCAVE),
    "lgamma": Op(sc.gammaln, lax.lgamma, 20, vectorised=special.lgamma, **_SMOOTH),
    "log_rising": _generic(
        special.log_rising, cost=5, vectorised=special.vectorised_log_rising, **_SMOOTH
    ),
    "betaln": _generic(special.betaln, cost=10, vectorised=special.vectorised_betaln, **_SMOOTH),
    "digamma": Op(sc.digamma, lax.digamma, 20, **_SMOOTH),
    "bessel_i0e": Op(sc.i0e, lax.bessel_i0e, 10),
    "bessel_i1e": Op(sc.i1e, lax.bessel_i1e, 10),
    "igamma": Op(sc.gammainc, jnp.vectorize(lax.igamma), 300, domain=(_NOT_NEGATIVE,) * 2, **_TAIL),
    "igammac": Op(
        sc.gammaincc, jnp.vectorize(lax.igammac), 300, domain=(_NOT_NEGATIVE,) * 2, **_TAIL
    ),
    "regularized_incomplete_beta": Op(
        sc.betainc,
        jnp.vectorize(lax.betainc),
        500,
        domain=(_NOT_NEGATIVE, _NOT_NEGATIVE, (0.0, 1.0)),
        **_SMOOTH,
    ),
    # Integers with all their digits.
    "int_add": _integer(np.add, lax.add, 0.1, bounds=bounds.int_sum),
    "int_sub": _integer(np.subtract, lax.sub, 0.1, bounds=bounds.int_sum),
    "int_mul": _integer(np.multiply, lax.mul, 0.2, bounds=bounds.int_mul),
    "int_div": _integer(_quotient, lax.div, 5, bounds=bounds.int_div),
    "int_rem": _integer(_remainder, lax.rem, 5, bounds=bounds.int_rem),
    # int_wrap(x, largest) is x as a signed type with that largest value holds it.
    "int_wrap": _integer(_wrap, _wrap, 0.2, bounds=bounds.int_wrap),
    "int_lt": _integer(np.less, lax.lt, 0.1, bool),
    "int_eq": _integer(np.equal, lax.eq, 0.1, bool),
    # between(x, low, high, z) is x, with the promise that it is low + (high - low) logistic(z).
    "between": Op(
        lambda x, *_: x,
        lambda x, *_: x,
        0,
        bounds=lambda x, low, high, z: (low.low, high.high),
        rounds="never",
        **_SMOOTH,
    ),
    # A sum that should be at most 1, as w + (1 - w) p is, without what rounding has put above that.
    "probability": _generic(_probability, cost=0.1, bounds=hull, **_SMOOTH | _EXACT | _LINEAR),
    # Conditions.
    "select": Op(
        np.where,
        where,
        0.05,
        bounds=lambda condition, a, b: hull(a, b),
        picks=slice(1, None),
        **_SMOOTH | _EXACT,
    ),
    "number": Op(
        lambda x: x.astype(float),
        lambda x: lax.convert_element_type(x, float),
        0.05,
        bounds=bounds.number,
        **_SMOOTH | _EXACT,
    ),
    "lt": _predicate(np.less, lax.lt, smoothness="switch", compares=True),
    "le": _predicate(np.less_equal, lax.le, smoothness="switch", compares=True),
    "eq": _predicate(np.equal, lax.eq, compares=True),
    "is_finite": _predicate(np.isfinite, lax.is_finite),
    "is_integer": _predicate(lambda x: np.floor(x) == x, lambda x: lax.eq(lax.floor(x), x)),
    # What is left of a comparison that bounds settle. It is true unless `Node.may_be_nan`.
    "is_defined": _predicate(lambda x: x == x, lambda x: lax.eq(x, x)),
    "and": _predicate(np.logical_and, lax.bitwise_and, margin="min", **_SMOOTH),
    "or": _predicate(np.logical_or, lax.bitwise_or, margin="max", **_SMOOTH),
    "not": _predicate(np.logical_not, lax.bitwise_not, margin="neg", **_SMOOTH),
}

MOVES: dict[str, Op] = {
    "broadcast": _generic(arrays.broadcast, **_MOVE),
    "reshape": _generic(arrays.reshape, **_MOVE),
    "transpose": _generic(arrays.transpose, **_MOVE),
    "slice": _generic(arrays.cut, **_MOVE),
    "index": _generic(arrays.index, cost=0, **_MOVE),
    "concatenate": _generic(arrays.concatenate, **_MOVE),
    "take": _generic(
        arrays.take,
        cost=2,
        work=lambda x: x.size,
        bounds=lambda table, positions: hull(table),
        picks=slice(1),
        rounds="never",
        **_SMOOTH,
    ),
}

REDUCTIONS: dict[str, Op] = {
    "reduce_sum": _generic(
        arrays.total, repeats="add", neutral=0.0, bounds=bounds.same_sign, **_ARITHMETIC, **_LINEAR
    ),
    "reduce_prod": _generic(
        arrays.over_axes("prod"), repeats="mul", neutral=1.0, bounds=bounds.same_sign, **_TAIL
    ),
    "reduce_max": _generic(
        arrays.over_axes("max"), repeats="max", neutral=-math.inf, bounds=hull, **_EXACT
    ),
    "reduce_min": _generic(
        arrays.over_axes("min"), repeats="min", neutral=math.inf, bounds=hull, **_EXACT
    ),
    "reduce_and": _generic(
        arrays.over_axes("all"), repeats="and", neutral=True, margin="reduce_min", **_SMOOTH
    ),
    "reduce_or": _generic(
        arrays.over_axes("any"), repeats="or", neutral=False, margin="reduce_max", **_SMOOTH
    ),
}

OTHERS: dict[str, Op] = {
    "cumsum": _generic(
        arrays.along_axis("cumsum"), repeats="add", bounds=bounds.same_sign, **_SMOOTH, **_LINEAR
    ),
    "cumprod": _generic(arrays.along_axis("cumprod"), repeats="mul", **_TAIL),
    "argmax": _generic(arrays.along_axis("argmax"), rounds="never"),
    "argmin": _generic(arrays.along_axis("argmin"), rounds="never"),
    "dot": _generic(
        arrays.dot,
        cost=0.1,
        work=lambda x: math.sqrt(x.size * x.args[0].size * x.args[1].size),
        **_SMOOTH,
    ),
    "search": _generic(
        arrays.search, cost=3, work=lambda x: x.size * x.args[0].size.bit_length(), rounds="never"
    ),
    # An opaque primitive gives a list, and any of its results may be NaN.
    "opaque": Op(
        lambda x, *args: x.params[0].eager(*args),
        lambda x, *args: x.params[0].traced(*args),
        1,
        lambda x: x.params[0].cost,
        rounds="never",
    ),
    "result": _generic(
        lambda xp, x, results: results[x.params[0]], domain=(_EMPTY,), rounds="unless integers"
    ),
    # The summaries of data that sums over rows run on.
    "distinct": _table(tables.distinct),
    "qr_factor": _table(tables.qr_factor),
    "order": _table(tables.order),
    "running": _table(tables.running),
    # The sum of a body, or of each of several, over a table's rows. Each back end has its own loop.
    "rowsum": Op(cost=0),
}

LEAVES: dict[str, Op] = {
    "const": Op(),
    "input": Op(),  # data
    "latent": Op(varies=True, curvature="affine", **_SMOOTH),  # a parameter, in the model's units
    "point": Op(varies=True),  # coordinates of the point
    "runtime": Op(varies=True),  # a scalar that is set with no new data stage
    "slot": Op(varies=True),  # a scalar argument of a kernel, or of the body of a row sum
    "array": Op(varies=True),  # an array argument of a kernel
    "column": Op(varies=True),  # a column of the table, in the body of a row sum
}

OPS = ELEMENTWISE | MOVES | REDUCTIONS | OTHERS | LEAVES
UNKNOWN = Op()
"""The record of an operation that a caller adds, and interprets itself."""
