"""Measure the rounding inside a kernel, by running it in NumPy with every result perturbed.

This is Monte Carlo arithmetic: each inexact result is multiplied by 1 + eps or 1 - eps at random,
and the spread of a few runs estimates the rounding error. It sees what no bound on the final sum
can: cancellation within a user's own expression, such as (1 - exp(-k t)) / k at a tiny k. It is far
slower than the kernel, and is meant for a few points.

Those runs also saturate where a result overflows. That shows an infinity which has come back as a
wrong number, as in exp(z - log(1 + 2 exp(z))).

Parker (1997), Monte Carlo Arithmetic: exploiting randomness in floating-point arithmetic.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxbayes._backend.program import Staged
from jaxbayes._core.density import LOG_ZERO
from jaxbayes._ir.evaluate import Evaluator, Semantics, operation
from jaxbayes._ir.node import EXACT_LIMIT, Node
from jaxbayes._ir.ops import ELEMENTWISE

_RUNS = 4
"""The first is not perturbed. Three more give the order of the error, which is all that is used."""
_LARGEST = 1e308
_MOST_ROWS = 2000
"""A longer table is sampled, which bounds the time."""


def noise(staged: Staged, points: np.ndarray) -> np.ndarray:
    """How far a log density moves at points ``(d, problems, n)``: inf if it may be undefined."""
    rng, runs = np.random.default_rng(0), np.repeat(points, _RUNS, axis=2)
    sizes = np.finfo(float).eps * (np.arange(runs.shape[2]) % _RUNS > 0)

    def perturbed(x: Node, *args: Any) -> Any:
        value = operation(x)(*args)
        if x.spec.rounds == "never" or not np.issubdtype(value.dtype, np.floating):
            return value
        error = np.copysign(sizes, rng.random(value.shape[:-1] + sizes.shape) - 0.5)
        if x.spec.rounds == "unless integers":
            parts = [value, *args] if x.op in ELEMENTWISE else [value]
            error = error * ~np.all(np.broadcast_arrays(*map(_is_integer, parts)), axis=0)
        value = value * (1 + error)
        if x.spec.leaves_range and np.isinf(value).any():
            regular = operation(x)(*(np.where(np.isfinite(a), np.sign(a), a) for a in args))
            overflowed = np.isinf(value) & np.isfinite(regular) & (sizes > 0)
            value = np.where(overflowed, np.sign(value) * _LARGEST, value)
        return value

    def semantics(x: Node) -> Callable[..., Any]:
        return partial(_rowsum, x, semantics) if x.op == "rowsum" else partial(perturbed, x)

    with np.errstate(all="ignore"):
        (logs,) = Evaluator([staged.kernel.output], (), semantics).run(partial(staged.leaf, runs))
        logs = np.broadcast_to(logs, runs.shape[1:]).reshape(*points.shape[1:], _RUNS)
        # A move across a hard edge is no noise, but one into an overflow or a NaN is.
        moves = np.where((logs > LOG_ZERO) | (logs == -np.inf), abs(logs - logs[..., :1]), 0)
        return np.where(logs[..., 0] > LOG_ZERO, moves.max(axis=-1), 0)


def _is_integer(value: np.ndarray) -> np.ndarray:
    return (np.floor(value) == value) & (abs(value) < EXACT_LIMIT)


def _rowsum(x: Node, semantics: Semantics, table: np.ndarray, *scalars: Any) -> np.ndarray:
    stride = max(1, -(-table.shape[1] // _MOST_ROWS))
    rows, evaluator = table[:, ::stride], Evaluator(x.params, (), semantics)
    bodies = evaluator.run(lambda y: (rows if y.op == "column" else scalars)[y.params[0]])
    totals = np.broadcast_arrays(*(terms.sum(axis=0) * stride for terms in bodies))
    return np.stack(totals) if x.shape else totals[0]
