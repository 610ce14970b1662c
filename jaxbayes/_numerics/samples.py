"""Weighted points, and ways to make fewer of them stand for all.

`resample` is stratified resampling (Kitagawa 1996, "Monte Carlo filter and smoother for
non-Gaussian nonlinear state space models"). `thin` is the resampling of Fearnhead and Clifford
(2003, "On-line inference for hidden Markov models via particle filters"). Both are deterministic
here: the golden-ratio sequence takes the place of random numbers.
"""

from typing import NamedTuple

import numpy as np

_GOLDEN = (5**0.5 - 1) / 2
WEIGHTLESS = 1e-12
"""Relative to the heaviest point: lighter ones are never worth keeping for their own sake."""
FULL_ENOUGH = 0.8
"""The share of the allowed points at which `thin` stops lowering its threshold."""
POWERS = 0.7 ** np.r_[:20, 20:200:4]
"""Those that `temper` tries. The last flatten even log weights that differ by 1e30."""


class WeightedSample(NamedTuple):
    points: np.ndarray  # (d, n)
    log_weights: np.ndarray  # (n,)

    def take(self, index: np.ndarray | slice) -> "WeightedSample":
        return WeightedSample(self.points[:, index], self.log_weights[index])

    def above(self, least: float) -> "WeightedSample":
        """The points whose log weights are higher."""
        if (keep := self.log_weights > least).all():
            return self
        return WeightedSample(self.points.compress(keep, axis=1), self.log_weights[keep])

    def normalised(self) -> "WeightedSample":
        """The same points, with weights that sum to one."""
        return WeightedSample(self.points, self.log_weights - logsumexp(self.log_weights))

    def resampled(self, n: int) -> np.ndarray:
        """Points (d, n) of equal weight."""
        return self.points[:, resample(self.log_weights, n)]

    def thinned(self, most: int) -> "WeightedSample":
        """Up to about ``most`` of the points, with the same total weight."""
        top = self.log_weights.max()
        index, weights = thin(np.exp(self.log_weights - top), most)
        return WeightedSample(self.points[:, index], np.log(weights) + top)


def joined(*samples: WeightedSample) -> WeightedSample:
    return WeightedSample(*(np.concatenate(field, axis=-1) for field in zip(*samples)))


def logsumexp(logs: np.ndarray, axis: int = 0) -> np.ndarray:
    """SciPy's function of that name, without its overhead of a tenth of a millisecond."""
    top = logs.max(axis=axis, initial=-1e300, keepdims=True)
    return np.log(np.exp(logs - top).sum(axis=axis)) + top.squeeze(axis)


def centre_and_width(
    draws: np.ndarray, fallback: np.ndarray | float = 0.5
) -> tuple[np.ndarray, np.ndarray]:
    """The median of each row of ``draws``, and half its central 68%, which is a Gaussian's sd.

    A row that is mostly one value gets the ``fallback``, by default half the step of an integer.
    """
    low, centre, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=1, method="nearest")
    return centre, np.where(high > low, (high - low) / 2, fallback)


def effective(weights: np.ndarray) -> float:
    """Kish's effective sample size, sum(w)**2 / sum(w**2)."""
    return float(weights.sum() ** 2 / (weights @ weights + 1e-300))


def resample(log_weights: np.ndarray, n: int) -> np.ndarray:
    """The sorted indices of n equally weighted points, one from each n-th of the total weight.

    The place within each stratum varies. A fixed place could keep step with the rows of a grid.
    """
    below = np.cumsum(np.exp(log_weights - log_weights.max()))
    within = (0.5 + np.arange(n) * _GOLDEN) % 1
    return np.searchsorted(below[:-1], below[-1] * (np.arange(n) + within) / n)


def thin(
    weights: np.ndarray, most: int, tol: float = 0.0, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The indices and new weights of up to about ``most`` distinct points that stand for all.

    Points above a threshold keep their weights. Lighter ones are kept with a chance of weight over
    threshold, and then weigh the threshold. Even where there is room for all, the
    points that together hold under a tenth of ``tol`` are thinned.
    """
    weights = np.maximum(weights, 0)
    least = max(tol / 10 * weights.mean(), WEIGHTLESS * weights.max())
    threshold = weights.sum() / most if len(weights) > most else least
    while threshold > least:
        filled = np.minimum(weights, threshold).sum() / threshold / most
        if filled > FULL_ENOUGH:
            break
        threshold *= filled  # which cannot overfill, as the count grows no faster than 1/threshold
    threshold = max(threshold, least)
    heavy = weights >= threshold
    marks = np.floor(
        np.cumsum(np.where(heavy, 0, weights)) / threshold + (0.5 + seed * _GOLDEN) % 1
    )
    index = np.flatnonzero(heavy | (np.diff(marks, prepend=0) > 0))
    return index, np.maximum(weights[index], threshold)


def temper(logs: np.ndarray, wanted: float, base: np.ndarray | float = 0.0) -> np.ndarray:
    """Weights ``exp(base + power * logs)``, for the highest power up to 1 at which the effective
    sample size reaches ``wanted``."""
    logs = logs - logs.max()
    for power in POWERS:
        tempered = base + power * logs
        weights = np.exp(tempered - tempered.max())
        if effective(weights) >= wanted:
            break
    return weights


def tail_index(log_weights: np.ndarray) -> float:
    """Hill's estimate of the Pareto shape k of the weights, from the largest 3 √n of them."""
    count = min(int(3 * np.sqrt(len(log_weights))), len(log_weights) // 5)
    largest = np.partition(log_weights, -count - 1)[-count - 1 :]
    return float(np.nan_to_num(np.mean(largest[1:] - largest[0]), nan=np.inf))
