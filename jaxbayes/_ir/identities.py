"""The identities that `build.simplify` applies to whatever varies from point to point.

A pattern is a name, a number or ``(op, *patterns)``; sums and products match in either order.
The first identity that matches applies, unless it declines by returning None.
"""

import math
from functools import partial
from typing import Any

from jaxbayes._ir import shapes
from jaxbayes._ir.build import (
    FALSE,
    IDENTITIES,
    MAX_DEPTH,
    NAN,
    ONE,
    TRUE,
    combine,
    is_elementwise,
    joint_shape,
    nonzero,
    simplify,
)
from jaxbayes._ir.node import BOOL, FLOAT, Node, const, node, walk

_UNDERFLOW = 1e-300
"""A bound below this says only that a value is positive by its form."""


def _identity(pattern: tuple[Any, ...], result: Any, when: Any = None) -> None:
    """Register a result, given as a function of the names or in the notation of a pattern."""

    def fill(template: Any, names: dict[str, Node]) -> Node:
        if isinstance(template, tuple):
            return simplify(template[0], *(fill(part, names) for part in template[1:]))
        return names[template] if isinstance(template, str) else const(template)

    def rewrite(**names: Node) -> Node | None:
        if when is not None and not when(**names):
            return None
        return result(**names) if callable(result) else fill(result, names)

    IDENTITIES.setdefault(pattern[0], []).append((pattern[1:], rewrite))


def _either_positive(a: Node, b: Node) -> bool:
    return (a.low > 0 or b.low > 0) and max(a.depth, b.depth) < MAX_DEPTH


def _has_no_pole(x: Node) -> Node:
    """Where the data make no part of x infinite, so that what is positive by its form is not 0.

    A power or an exponential is zero where it takes the log of a zero, as ``dose ** hill`` does.
    """
    parts = walk([x], lambda y: not (y.varies and is_elementwise(y)))
    suspects = (
        y
        for y in parts
        if not y.varies
        and y.dtype == FLOAT
        and math.inf in (-y.low, y.high)
        and (y.op == "const" or any(z.op in ("log", "log1p", "div") for z in walk([y])))
    )
    return combine("and", (simplify("is_finite", y) for y in suspects), TRUE)


def _is_defined(x: Node) -> Node:
    return simplify("is_defined", x) if x.may_be_nan else TRUE


def _below(a: Node, b: Node) -> Node | None:
    """Whether a < b where both are numbers, if their bounds settle it."""
    if b.high <= a.low:
        return FALSE
    if a.high >= b.low:
        return None
    if b.low - a.high > _UNDERFLOW:
        return TRUE
    regular = simplify("and", _has_no_pole(a), _has_no_pole(b))
    return simplify("or", regular, node("lt", (a, b), (), joint_shape((a, b)), BOOL))


def _compare(op: str, a: Node, b: Node) -> Node | None:
    """Settle "lt" or "le" by bounds. Either is false at a NaN, of which bounds say nothing."""
    holds = _below(a, b) if op == "lt" else _below(b, a)
    if holds is None:
        return None
    holds = holds if op == "lt" else simplify("not", holds)
    return combine("and", map(_is_defined, (a, b)), holds)


def _sign_of_product(op: str, a: Node, b: Node) -> Node | None:
    """Compare a * b with zero, where a is positive by its form."""
    if a.low <= 0:
        return None
    if op == "lt":
        return simplify("and", simplify("lt", 0.0, a), simplify("lt", 0.0, b))
    return (
        simplify("and", _is_defined(a), simplify("le", 0.0, b)) if _has_no_pole(a) is TRUE else None
    )


def _sign_of_quotient(op: str, a: Node, b: Node) -> Node | None:
    """Compare a / b with zero, where b is positive by its form."""
    return simplify("and", _is_defined(b), simplify(op, 0.0, a)) if b.low > 0 else None


def _log_of_parts(x: Node) -> Node | None:
    """Move a logarithm inside a rearrangement, where it meets fewer values or an exponential."""
    if x.depth > MAX_DEPTH:
        return None
    if x.op == "select" and (x.args[1].size == x.args[2].size == 1 or x.args[2] is NAN):
        return simplify("select", x.args[0], simplify("log", x.args[1]), simplify("log", x.args[2]))
    if x.op == "concatenate":
        return shapes.rebuild(x, [simplify("log", arg) for arg in x.args])
    if x.op in ("transpose", "slice") or (x.op == "take" and x.args[0].size <= x.size):
        return shapes.rebuild(x, [simplify("log", x.args[0]), *x.args[1:]])
    return None


def _log_of_product(x: Node) -> Node | None:
    """A sum of logs, which cannot underflow. It is NaN if an odd number of factors are negative."""
    if x.op != "reduce_prod" or x.dtype != FLOAT or x.depth > MAX_DEPTH:
        return None
    (factors,) = x.args
    total = shapes.reduction("reduce_sum", simplify("log", simplify("abs", factors)), x.params)
    if factors.low >= 0:
        return total
    signs = simplify("select", simplify("lt", factors, 0.0), -1.0, 1.0)
    sign = shapes.reduction("reduce_prod", signs, x.params)
    return simplify("select", simplify("lt", 0.0, sign), total, NAN)


def _power(a: Node, b: Node) -> Node | None:
    """a ** b by an exponential, whose log is then taken once. A scalar 2 ** k stays exact."""
    if not a.varies and (a.size == b.size == 1 or a.equals(-1)):
        return None
    log = simplify("times", b, log_base := simplify("log", simplify("abs", a)))
    if b.may_be_nan:  # 1 to any power is 1
        log = simplify("times", simplify("number", nonzero(log_base)), log)
    size = simplify("exp", log)
    negative = FALSE if a.low >= 0 else simplify("not", simplify("le", 0.0, a))
    if negative.varies:
        return None
    return simplify("mul", size, simplify("select", negative, simplify("pow", -1.0, b), 1.0))


def _factors(x: Node, depth: int = 3) -> list[Node]:
    nested = x.op == "mul" and depth
    return [y for arg in x.args for y in _factors(arg, depth - 1)] if nested else [x]


def _complement_of_mixture(a: Node, b: Node) -> Node | None:
    """1 - (w p + (1 - w) q) as w (1 - p) + (1 - w) (1 - q), which cannot round to below zero."""
    left, right = _factors(a), _factors(b)
    for weight in (x for x in left if x.varies and x.op != "add"):
        if (other := simplify("sub", ONE, weight)) in right:
            left.remove(weight)
            right.remove(other)
            p, q = (simplify("sub", ONE, combine("mul", rest, ONE)) for rest in (left, right))
            parts = ((weight, p), (other, q))
            return combine("add", (simplify("mul", w, x) for w, x in parts if not x.equals(0)))
    return None


def _may_round_up(p: Node) -> bool:
    """Whether it is a sum of terms that vary, or chooses among such sums."""
    return any(
        x.op in ("reduce_sum", "dot") or (x.op == "add" and all(arg.varies for arg in x.args))
        for x in walk([p], lambda x: not x.spec.picks)
        if x.high > 1
    )


def _has_complement(p: Node) -> bool:
    """Whether 1 - p has a better form than that."""
    rest = simplify("sub", ONE, p)
    return not (rest.op == "sub" and rest.args == (ONE, p))


# The complement of a probability.
_identity(("sub", 1, ("logistic", "z")), ("logistic", ("neg", "z")))
_identity(("sub", 1, ("ndtr", "z")), ("ndtr", ("neg", "z")))
_identity(("sub", 1, ("exp", "z")), ("neg", ("expm1", "z")))
_identity(("sub", 1, ("neg", ("expm1", "z"))), ("exp", "z"))
_identity(("sub", 1, ("sub", 1, "p")), "p")
_identity(("sub", 1, ("add", "a", "b")), _complement_of_mixture)
_identity(("sub", 1, ("probability", "p")), ("sub", 1, "p"), _has_complement)
# The weights of a mixture then need not add up to exactly 1. Nothing else can round past it.
_identity(("probability", "p"), "p", lambda p: not _may_round_up(p))

# Hand-written links.
_identity(("div", 1, ("add", 1, ("exp", "z"))), ("logistic", ("neg", "z")))
_identity(("div", ("exp", "z"), ("add", 1, ("exp", "z"))), ("logistic", "z"))
_identity(("mul", 0.5, ("add", 1, ("erf", "w"))), ("ndtr", ("mul", "w", math.sqrt(2))))
_identity(("mul", 0.5, ("erfc", "w")), ("ndtr", ("mul", "w", -math.sqrt(2))))
# JAX 0.10 traces ndtr as this expression, with no name to know it by.
_TAILS = ("select", "sign", ("sub", 2, ("erfc", "size")), ("erfc", "size"))
_NDTR = ("select", "near", ("add", 1, ("erf", ("mul", "z", 0.5 * math.sqrt(2)))), _TAILS)
_identity(("mul", 0.5, _NDTR), ("ndtr", "z"))

# Logarithms.
_identity(("log", ("exp", "z")), "z")
_identity(("log", ("logistic", "z")), ("neg", ("softplus", ("neg", "z"))))
_identity(("log", ("ndtr", "z")), ("log_ndtr", "z"))
_identity(("log", ("neg", ("expm1", "z"))), ("log1mexp", "z"))
_identity(("log", ("sqrt", "a")), ("mul", 0.5, ("log", "a")))
_identity(("log", ("square", "a")), ("mul", 2, ("log", ("abs", "a"))))
_identity(("log", ("number", "c")), ("select", "c", 0, -math.inf), lambda c: c.dtype == BOOL)
_identity(("log", ("add", 1, "a")), ("log1p", "a"))
_identity(("log", ("sub", 1, "a")), ("log1p", ("neg", "a")))
_identity(("log", ("add", ("exp", "a"), ("exp", "b"))), ("logaddexp", "a", "b"))
_identity(("log", ("mul", "a", "b")), ("add", ("log", "a"), ("log", "b")), _either_positive)
_identity(("log", ("div", "a", "b")), ("sub", ("log", "a"), ("log", "b")), _either_positive)
_identity(("log", "x"), _log_of_parts)
_identity(("log", "x"), _log_of_product)
_identity(("log1p", ("exp", "z")), ("softplus", "z"))
_identity(("log1p", ("expm1", "z")), "z")
_identity(("log1p", ("neg", "p")), ("log", ("sub", 1, "p")), _has_complement)
_identity(("logaddexp", "z", 0), ("softplus", "z"))
_identity(("logaddexp", 0, "z"), ("softplus", "z"))

# Powers.
_identity(("pow", "a", 2), ("square", "a"))
_identity(("pow", "a", 0.5), ("sqrt", "a"))
_identity(("pow", "a", -1), ("div", 1, "a"))
_identity(("pow", "a", "b"), _power)
_identity(("log", ("pow", "a", "b")), ("times", "b", ("log", "a")), lambda a, b: a.low >= 0)
_identity(("sqrt", ("exp", "z")), ("exp", ("mul", 0.5, "z")))
_identity(("div", 1, ("exp", "z")), ("exp", ("neg", "z")))
_identity(("mul", "a", "a"), ("square", "a"))

# Undoing the shift and scale of a support, which keeps a pole at its bound exact.
_identity(("sub", ("add", "a", "b"), "a"), "b")
_identity(("sub", "a", ("sub", "a", "b")), "b")
_identity(("div", ("mul", "a", "b"), "a"), "b", lambda a, b: a.low > 0)
_identity(("div", "a", ("div", "a", "b")), "b", lambda a, b: a.low > 0)
_identity(("sub", "a", ("mul", "a", ("logistic", "z"))), ("mul", "a", ("logistic", ("neg", "z"))))
_BETWEEN = ("between", "x", "low", "high", "z")
_ABOVE, _BELOW = (("mul", ("sub", "high", "low"), ("logistic", z)) for z in ("z", ("neg", "z")))
_identity(("sub", _BETWEEN, "low"), _ABOVE)
_identity(("add", _BETWEEN, "a"), _ABOVE, lambda a, low, **_: simplify("neg", low) is a)
_identity(("sub", "high", _BETWEEN), _BELOW)

# An infinite bound stays infinite when a parameter shifts or scales it.
for _end, _keeps, _loses in (math.inf, "max", "min"), (-math.inf, "min", "max"):
    _identity(("add", "a", _end), _end)
    _identity(("mul", "a", _end), _end, lambda a: a.low > 0)
    for _sides in ("a", _end), (_end, "a"):
        _identity((_keeps, *_sides), _end)
        _identity((_loses, *_sides), "a")

# Signs.
_identity(("mul", -1, "a"), ("neg", "a"))
_identity(("abs", "a"), "a", lambda a: a.low >= 0)
_identity(("abs", ("neg", "a")), ("abs", "a"))
_identity(("softplus_tail", ("neg", "a")), ("softplus_tail", "a"))
_identity(("abs", ("div", "a", "b")), ("div", ("abs", "a"), "b"), lambda a, b: b.low > 0)
_identity(("abs", ("mul", "a", "b")), ("mul", ("abs", "a"), "b"), lambda a, b: b.low > 0)
for _op in ("lt", "le"):
    _identity((_op, "a", "b"), partial(_compare, _op))
    _identity((_op, 0, ("mul", "a", "b")), partial(_sign_of_product, _op))
    _identity((_op, 0, ("mul", "b", "a")), partial(_sign_of_product, _op))
    _identity((_op, 0, ("div", "a", "b")), partial(_sign_of_quotient, _op))
_identity(("is_defined", "a"), lambda a: None if a.may_be_nan else TRUE)
_identity(("is_defined", ("sqrt", "a")), ("le", 0, "a"))
