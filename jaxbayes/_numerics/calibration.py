"""Small samples that stand for a large weighted one, by calibration weighting.

A few points are drawn, with emphasis on the tails. Their weights are then changed as little as will
give them the large sample's means of the coordinates, their squares and their products. So only
what a quadratic leaves of an integrand adds to the error, and for a smooth one that is little.

Deville and Särndal (1992), "Calibration estimators in survey sampling".
"""

import numpy as np

SATURATION = 6.0
"""The sds at which the coordinates level off, so that no remote point rules a weight."""
SHARES, TEMPERING = np.array([0.55, 0.35, 0.1]), 0.25
"""Of the points that are drawn by weight, by weight times the fourth power of the distance, and by
this power of the weight, which reaches the lightest."""
POINTS_PER_TERM = 3
"""With fewer, a sample matches only the leading terms."""


class Subsampler:
    """Of points (d, r, n) with weights (r, n), which are r estimates of one distribution."""

    def __init__(self, points: np.ndarray, weights: np.ndarray) -> None:
        self._points, self._weights = points, weights / weights.sum(axis=1, keepdims=True)
        (d, r, n), flat = points.shape, self._weights.ravel() / len(weights)
        offsets = points.reshape(d, -1) - (points.reshape(d, -1) @ flat)[:, None]
        covariance = (offsets * flat) @ offsets.T
        unit = np.sqrt(covariance.diagonal()) + 1e-150
        root = np.linalg.cholesky(covariance / np.outer(unit, unit) + 1e-12 * np.eye(d))
        z = np.ones((1 + d, r, n))
        np.matmul(np.linalg.inv(root) / unit, offsets, out=z[1:].reshape(d, -1))
        self._z = z.clip(-SATURATION, SATURATION, out=z)
        i, j = np.triu_indices(1 + d)
        order = np.argsort((i > 0) * (1 + (i != j)), kind="stable")
        self._pairs = i[order], j[order]
        """Of rows of z, whose products are the constant, coordinates, squares and the rest."""
        self._totals = np.array(
            [((z[:, k] * w) @ z[:, k].T)[self._pairs] for k, w in enumerate(self._weights)]
        )
        remoteness = sum(np.square(np.square(row)) for row in z[1:]) + 1e-9
        parts = self._weights, self._weights * remoteness, self._weights**TEMPERING
        self._chances = np.tensordot(SHARES, [x / x.sum(axis=1, keepdims=True) for x in parts], 1)
        self._cumulative = self._chances.cumsum(axis=1)

    def __call__(self, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Independent samples (d, count, size), each from one of the r in turn, and their weights.

        Those of a sample add up to 1, and a few may be negative.
        """
        source = np.arange(count)[:, None] % len(self._weights)
        strata = (np.arange(size) + np.random.default_rng(size).random((count, size))) / size
        chosen = np.array(
            [c[:-1].searchsorted(u * c[-1]) for c, u in zip(self._cumulative[source[:, 0]], strata)]
        )
        weights = self._weights[source, chosen] / self._chances[source, chosen] / size
        z, (i, j) = self._z[:, source, chosen], (x[: size // POINTS_PER_TERM] for x in self._pairs)
        terms = (z[i] * z[j]).swapaxes(0, 1)
        weighted = terms * weights[:, None]
        missing = self._totals[source[:, 0], : len(i)] - weighted.sum(axis=2)
        gram = weighted @ terms.mT + 1e-10 * np.eye(len(i))  # the square of a flag is the flag
        weights += (np.linalg.solve(gram, missing[..., None]).mT @ weighted)[:, 0]
        return self._points[:, source, chosen], weights / weights.sum(axis=1, keepdims=True)
