"""Interpolate, differentiate and integrate by the polynomial through the nearest few nodes.

The polynomials are evaluated by the barycentric formula (Berrut and Trefethen 2004, "Barycentric
Lagrange interpolation"). With m nodes a step h apart, the error is of order h**m. SciPy has no form
of it in which each row has its own nodes.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import leggauss

from jaxbayes._numerics.trapezoid import stretch, stretch_slope

STENCIL = 8
"""Wider polynomials would gain little, and carry the steep far tails into the bulk."""
MOST_SAG, MOST_BULGE = 1.0, 4.0
"""Nats by which an interpolated log density may lie below and above the chord. Beside a jump the
polynomial rings, while a concave log density only bulges."""
DIFFERENCE_STEP = 1e-5
"""For a derivative, as a share of the least gap: about the cube root of the floats' precision."""


def interpolator(known: np.ndarray, x: np.ndarray, stencil: int = STENCIL) -> np.ndarray:
    """The matrix (known, x) from values at sorted nodes to those at x, constant past the ends."""
    stencil, x = min(stencil, len(known)), x.clip(known[0], known[-1])
    first = (np.searchsorted(known, x, "right") - stencil // 2).clip(0, len(known) - stencil)
    used = first[:, None] + np.arange(stencil)
    terms = _barycentric(known[used], x[:, None])[:, 0]
    matrix = np.zeros((len(known), len(x)))
    matrix[used, np.arange(len(x))[:, None]] = terms / terms.sum(axis=1, keepdims=True)
    return matrix


def log_interpolated(logs: np.ndarray, known: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Log weights (..., known) along an axis of a trapezoid grid, at the places x.

    The polynomials are those of the log density before the stretch, which are exact for a Gaussian.
    """
    logs = logs - np.log(stretch_slope(known))
    flat = logs.reshape(-1, len(known))
    chord, curved = (flat @ matrix for matrix in _stretched(known.tobytes(), x.tobytes()))
    curved -= chord
    chord += curved.clip(-MOST_SAG, MOST_BULGE, out=curved)
    chord += np.log(stretch_slope(x))
    return chord.reshape(*logs.shape[:-1], len(x))


@lru_cache(maxsize=128)
def _stretched(known: bytes, x: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The matrices of the chords and of the polynomials. The ticks of grids recur."""
    places = stretch(np.frombuffer(known)), stretch(np.frombuffer(x))
    return interpolator(*places, 2), interpolator(*places)


class Calculus(NamedTuple):
    slopes: np.ndarray  # (n, n) from values to derivatives
    cells: np.ndarray  # (n, n - 1) from values to the integral between each node and the next


def calculus(nodes: np.ndarray) -> Calculus:
    """The matrices that values at these sorted nodes are multiplied by, on the right."""
    return _calculus(nodes.tobytes())


@lru_cache(maxsize=64)
def _calculus(key: bytes) -> Calculus:
    nodes = np.frombuffer(key)
    gaps, (x, w) = np.diff(nodes), leggauss(STENCIL // 2)
    inside = nodes[:-1, None] + gaps[:, None] * (x + 1) / 2
    cells = interpolator(nodes, inside.ravel()).reshape(len(nodes), *inside.shape) @ w * gaps / 2
    step = DIFFERENCE_STEP * gaps.min()
    low, high = np.clip([nodes - step, nodes + step], nodes[0], nodes[-1])
    return Calculus((interpolator(nodes, high) - interpolator(nodes, low)) / (high - low), cells)


def interpolate(known: np.ndarray, values: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The polynomials through ``values`` at ``known`` (both (p, m)), at ``x`` (p, n)."""
    terms = _barycentric(known, x)
    return (terms * values[:, None, :]).sum(axis=2) / terms.sum(axis=2)


def _barycentric(known: np.ndarray, x: np.ndarray) -> np.ndarray:
    """What the value at each node counts for at each x (p, n, m), up to a factor for each x."""
    # In quarters of the range, the products neither overflow nor underflow.
    span = np.ptp(known, axis=1)[:, None, None] / 4
    gaps = (known[:, :, None] - known[:, None, :]) / span + np.eye(known.shape[1])
    distance = (x[:, :, None] - known[:, None, :]) / span
    return 1 / (gaps.prod(axis=2)[:, None, :] * np.where(distance == 0, 1e-200, distance))
