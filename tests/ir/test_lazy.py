"""Lazy evaluation gives the values of plain NumPy, and skips the branches that no point takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbayes._ir.convert import convert
from jaxbayes._ir.evaluate import operation
from jaxbayes._ir.lazy import LazyEvaluator
from jaxbayes._ir.node import node
from jaxbayes._jax.tracing import make_jaxpr


def evaluate(function, points):
    """The function at points ``(3, n)``, and the operations that ran."""
    ran = set()

    def semantics(x):
        return lambda *args: ran.add(x.op) or operation(x)(*args)

    jaxpr = make_jaxpr(lambda u: [function(jnp, u)], [jax.ShapeDtypeStruct((3,), float)])
    outputs = convert(jaxpr, [node("point", (), (0,), (3,))])
    (value,) = LazyEvaluator(outputs, semantics)({}, points[:, None])
    return value[..., 0, :], ran


def either(xp, u):
    return xp.where(u[0] > 0, xp.sin(u[1]), xp.cos(u[2]))


def shared(xp, u):
    return either(xp, u) + xp.sin(u[1])


def nested(xp, u):
    return xp.where(u[0] > 0, xp.where(xp.tanh(u[1]) > 0, xp.sin(u), u[2]), xp.cos(u[2]))


def twice(xp, u):
    return either(xp, u) * xp.where(u[0] > 0, 2 + xp.sin(u[1]), u[1])


@pytest.mark.parametrize(
    ("function", "signs", "expected"),
    [
        (either, [1, 1], {"sin"}),
        (either, [-1, -1], {"cos"}),
        (either, [1, -1], {"sin", "cos"}),
        (shared, [-1, -1], {"sin", "cos"}),
        (nested, [-1, -1], {"cos"}),
        (nested, [1, 1], {"tanh", "sin"}),
        (twice, [-1, -1], {"cos"}),
    ],
)
def test_only_what_some_point_needs_is_computed(function, signs, expected):
    points = np.array([signs, [0.3, 0.4], [0.5, 0.6]], float)
    assert evaluate(function, points)[1] & {"sin", "cos", "tanh"} == expected


@pytest.mark.parametrize("function", [either, shared, nested, twice])
def test_values_are_those_of_numpy(function):
    rng = np.random.default_rng(0)
    for _ in range(20):
        points = rng.normal(size=(3, 4)) + rng.choice([-5, 0, 5], (3, 1))
        value, _ = evaluate(function, points)
        expected = np.broadcast_to(function(np, points), (*value.shape[:-1], 4))
        np.testing.assert_allclose(value, expected, rtol=1e-15)
