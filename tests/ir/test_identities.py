"""Each identity against NumPy's value of its left side, as written."""

import itertools
import math

import numpy as np
import pytest
from scipy import special

from jaxbayes._ir import shapes
from jaxbayes._ir.build import IDENTITIES, joint_shape, simplify
from jaxbayes._ir.evaluate import Evaluator
from jaxbayes._ir.node import const, node
from jaxbayes._ir.ops import ELEMENTWISE

U, V = (node("point", (), (i,)) for i in range(2))
DATA = node("input", (), ("data",), (3,))
INPUTS = {DATA: np.array([-1.5, 0.25, 2.0])[:, None, None]}
POINTS = np.random.default_rng(0).normal(size=(2, 1, 200))


def written(op, *args):
    """A node that no identity has touched."""
    args = tuple(x if hasattr(x, "op") else const(float(x)) for x in args)
    return node(op, args, (), joint_shape(args), ELEMENTWISE[op].dtype)


def instance(pattern, names):
    if isinstance(pattern, tuple):
        return written(pattern[0], *(instance(part, names) for part in pattern[1:]))
    return names[pattern] if isinstance(pattern, str) else pattern


def names_in(pattern):
    if isinstance(pattern, tuple):
        return sorted({name for part in pattern[1:] for name in names_in(part)})
    return [pattern] if isinstance(pattern, str) else []


ROWS = written("add", U, DATA)
OPERANDS = [
    *(U, written("exp", V), written("logistic", U), written("sqrt", V), DATA, const(-2.0)),
    written("select", written("lt", U, V), written("exp", U), 2),
    shapes.concatenate([ROWS, written("exp", ROWS)], 0),
    shapes.reduction("reduce_prod", ROWS),
    shapes.reduction("reduce_prod", written("logistic", ROWS)),
]


def bindings(pattern):
    """Operands for the names of a pattern. Some patterns come with a promise about them."""
    names, w = names_in(pattern), written("mul", U, math.sqrt(0.5))
    if "near" in names:
        size = written("abs", w)
        return [
            {"z": U, "near": written("lt", size, 0.7), "sign": written("lt", 0, w), "size": size}
        ]
    if "low" in names:
        x = written("add", -1, written("mul", 3, written("logistic", U)))
        given = {"x": x, "low": const(-1.0), "high": const(2.0), "z": U, "a": const(1.0)}
        return [{name: given[name] for name in names}]
    if pattern == ("sub", 1, ("add", "a", "b")):
        weight, rest = written("logistic", U), written("logistic", written("neg", U))
        sides = (
            [w, written("mul", DATA, w), written("mul", written("mul", w, V), ROWS)]
            for w in (weight, rest)
        )
        return [{"a": a, "b": b} for a, b in itertools.product(*sides)]
    if names == ["c"]:
        return [{"c": written("lt", U, DATA)}]
    pool = OPERANDS if len(names) == 1 else OPERANDS[:6]
    choices = itertools.product(pool, repeat=len(names))
    return [dict(zip(names, chosen)) for chosen in choices if any(x.varies for x in chosen)]


CASES = [((op, *operands), rewrite) for op in IDENTITIES for operands, rewrite in IDENTITIES[op]]


@pytest.mark.parametrize(("pattern", "rewrite"), CASES, ids=[str(p)[:50] for p, _ in CASES])
def test_an_identity_keeps_the_value(pattern, rewrite):
    compared = 0
    for names in bindings(pattern):
        if (right := rewrite(**names)) is not None:
            sides = Evaluator([instance(pattern, names), right])(INPUTS, POINTS)
            before, after = np.broadcast_arrays(*(side.astype(float) for side in sides))
            defined = ~np.isnan(before)  # where it is not, a cancellation may remove the cause
            np.testing.assert_allclose(after[defined], before[defined], rtol=1e-9, atol=1e-12)
            compared += defined.sum()

    assert compared


def at(x, u):
    return Evaluator([x])(INPUTS, np.full((2, 1, 1), u))[0].item()


@pytest.mark.parametrize(
    ("inner", "u", "exact"),
    [
        (("exp", "z"), -2000.0, -2000.0),
        (("logistic", "z"), -2000.0, -2000.0),
        (("sub", 1, ("logistic", "z")), 2000.0, -2000.0),
        (("sub", 1, ("ndtr", "z")), 50.0, special.log_ndtr(-50.0)),
        (("sub", 1, ("exp", "z")), -1e-30, math.log(1e-30)),
        (("add", ("exp", "z"), ("exp", "z")), 2000.0, 2000 + math.log(2)),
    ],
)
def test_a_logarithm_is_exact_where_its_argument_leaves_the_floats(inner, u, exact):
    def built(part):
        if isinstance(part, tuple):
            return simplify(part[0], *map(built, part[1:]))
        return U if part == "z" else float(part)

    assert at(built(("log", inner)), u) == pytest.approx(exact, rel=1e-14)


def test_the_log_of_a_product_keeps_its_domain():
    x = simplify("log", shapes.reduction("reduce_prod", ROWS))

    assert at(x, -1.0) == pytest.approx(math.log(2.5 * 0.75))
    assert math.isnan(at(x, 1.0))
    assert not at(x, 1.5) > -math.inf
