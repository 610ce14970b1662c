"""Four ways to evaluate and normalise one midpoint grid, each returning its log evidence.

Each maker takes a regression and its data, and returns ``evaluate(box)``. All work in float64.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer.util import log_density
from scipy import optimize

import jaxbayes as jb
from benchmarks.likelihoods import DISPERSION, HALF_LOG_2PI, PRIOR_SD, Regression

Box = dict[str, tuple[float, float, int]]
Evaluate = Callable[[Box], float]
Data = dict[str, np.ndarray]

REACH = 10
"""Half the side of a box, in conditional sds at the mode."""


def _midpoints(box: Box) -> tuple[list[np.ndarray], float]:
    """The nodes on each axis, and the log volume of a cell."""
    axes = [low + (high - low) * (np.arange(n) + 0.5) / n for low, high, n in box.values()]
    return axes, sum(np.log((high - low) / n) for low, high, n in box.values())


def with_jaxbayes(regression: Regression, data: Data) -> Evaluate:
    model = regression.model()

    def evaluate(box: Box) -> float:
        with warnings.catch_warnings(action="ignore", category=jb.GridWarning):
            return jb.fit(model, data, grid=box).log_evidence

    return evaluate


def with_vmap(regression: Regression, data: Data) -> Evaluate:
    """Plain jit(vmap(log_density)) over every node, with NumPyro's validation off.

    The data are closed over, so that XLA folds their gammaln terms: as arguments, a binomial runs
    ten times slower. The three stages are compiled apart, as fusing them is slower too.
    """
    model = regression.model()
    with jax.enable_x64(True):
        constants = jax.device_put(data)
    densities = jax.jit(jax.vmap(lambda at: log_density(model, (), constants, at)[0]))
    normalise = jax.jit(jax.nn.logsumexp)

    @jax.jit
    def nodes(axes: list[jax.Array]) -> dict[str, jax.Array]:
        return dict(zip(regression.names, (x.ravel() for x in jnp.meshgrid(*axes, indexing="ij"))))

    def evaluate(box: Box) -> float:
        axes, log_cell = _midpoints(box)
        with jax.enable_x64(True), numpyro.validation_enabled(False):
            return float(normalise(densities(nodes(axes)))) + log_cell

    return evaluate


def _by_hand(regression: Regression, data: Data, sum_terms: Callable[..., np.ndarray]) -> Evaluate:
    """All that lies outside the inner loop. The intercept is one axis, and the rest another."""
    family = regression.family
    y = np.log(data["y"]) if family.logged else data["y"].astype(float)
    k = data.get("k", np.ones_like(y)).astype(float)
    x = np.reshape([data[f"x{i + 1}"] for i in range(regression.predictors)], (-1, len(y)))

    def log_prior(values: np.ndarray) -> np.ndarray:
        return -0.5 * (values / PRIOR_SD) ** 2 - np.log(PRIOR_SD) - HALF_LOG_2PI

    def evaluate(box: Box) -> float:
        (a, *axes), log_cell = _midpoints(box)
        others = (
            np.column_stack([g.ravel() for g in np.meshgrid(*axes)]) if axes else np.empty((1, 0))
        )
        d = np.exp(others[:, 0]) if regression.free_dispersion else np.array([DISPERSION])
        rest = np.broadcast_to(family.rest(d[:, None], y, k), (len(d), len(y))).sum(1)
        offsets = others[:, : len(x)] @ x
        values = sum_terms(a, offsets, np.resize(d, len(others)), y, k)  # (others, a)
        values += log_prior(a)
        values += (log_prior(others).sum(1) + rest)[:, None]
        top = values.max()
        values -= top
        return top + np.log(np.exp(values, out=values).sum()) + log_cell

    return evaluate


def with_numpy(regression: Regression, data: Data) -> Evaluate:
    """Broadcast over the nodes, one row at a time, so that memory does not grow with the rows."""

    def sum_terms(a: Any, offsets: Any, d: Any, y: Any, k: Any) -> np.ndarray:
        term = regression.family.term
        return sum(term(a + offsets[:, [r]], d[:, None], y[r], k[r]) for r in range(len(y)))

    return _by_hand(regression, data, sum_terms)


@functools.cache
def _numba_loop(formula: Callable[..., Any], has_predictor: bool) -> Callable[..., np.ndarray]:
    import numba

    # OpenMP's spinning threads add milliseconds to each call on a machine that is not idle.
    numba.config.THREADING_LAYER = "workqueue"
    term = numba.njit(formula, fastmath=True, error_model="numpy")

    @numba.njit(parallel=True, fastmath=True, error_model="numpy")
    def sum_terms(a, offsets, d, y, k):
        values = np.empty((len(d), len(a)))
        for node in numba.prange(values.size):
            j, i = divmod(np.int64(node), len(a))
            intercept, dispersion, total = a[i], d[j], 0.0
            for r in range(len(y)):
                eta = intercept + offsets[j, r] if has_predictor else intercept
                total += term(eta, dispersion, y[r], k[r])
            values[j, i] = total
        return values

    return sum_terms


def with_numba(regression: Regression, data: Data) -> Evaluate:
    """A parallel fastmath loop over the nodes, with all that can be hoisted out of it hoisted."""
    return _by_hand(
        regression, data, _numba_loop(regression.family.term, regression.predictors > 0)
    )


KERNELS = {
    "jaxbayes": with_jaxbayes,
    "jit(vmap)": with_vmap,
    "Numba": with_numba,
    "NumPy": with_numpy,
}


def box_around_mode(regression: Regression, data: Data, cells: int, reach: float = REACH) -> Box:
    """The box that a user would lay after finding the mode and its curvature."""
    evaluate = with_numba(regression, data)

    def height(point: np.ndarray) -> float:
        # One cell of unit volume has the density at its middle for its evidence.
        return evaluate({name: (x - 0.5, x + 0.5, 1) for name, x in zip(regression.names, point)})

    size, step = len(regression.names), 0.01
    mode = optimize.minimize(lambda x: -height(x) / len(data["y"]), np.zeros(size)).x
    box = {}
    for name, middle, move in zip(regression.names, mode, step * np.eye(size)):
        sd = step / np.sqrt(2 * height(mode) - height(mode + move) - height(mode - move))
        box[name] = (float(middle - reach * sd), float(middle + reach * sd), cells)
    return box
