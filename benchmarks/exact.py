"""Exact marginals that SciPy lacks or rounds badly, and the distance of a fit from the truth."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, stats

LEVELS = (0.025, 0.5, 0.975)
QUANTILE_ALLOWANCE = 10
"""Quantiles are promised to ten times the error of the rest."""


@dataclass(frozen=True)
class Summary:
    """The mean, the sd and the quantiles at LEVELS of one scalar."""

    mean: float
    sd: float
    quantiles: tuple[float, ...]

    @classmethod
    def of(cls, law: Any) -> "Summary":
        """Read a frozen SciPy distribution or a jaxbayes marginal."""
        return cls(float(law.mean()), float(law.std()), tuple(float(law.ppf(q)) for q in LEVELS))

    @property
    def width(self) -> float:
        """The sd or, where there is none, a quarter of the central 95% interval."""
        return self.sd if math.isfinite(self.sd) else (self.quantiles[-1] - self.quantiles[0]) / 4


def from_cdf(mean: float, sd: float, cdf: Callable[[float], float]) -> Summary:
    """Invert a cdf. By Chebyshev's inequality every level lies within 10 sds of the mean."""

    def quantile(level: float) -> float:
        return mean + sd * optimize.brentq(lambda z: cdf(mean + sd * z) - level, -10, 10)

    return Summary(float(mean), float(sd), tuple(float(quantile(q)) for q in LEVELS))


def normal_mixture(weights: np.ndarray, means: np.ndarray, sds: np.ndarray) -> Summary:
    mean = weights @ means
    sd = np.sqrt(weights @ (sds**2 + (means - mean) ** 2))
    return from_cdf(mean, sd, lambda x: weights @ stats.norm.cdf(x, means, sds))


def truncated(law: Any, low: float, high: float) -> tuple[float, Summary]:
    """The log mass of a smooth law between two bounds, and the law cut to them.

    Gauss-Legendre sums keep their digits in slivers and far tails, where the closed forms cancel.
    """
    nodes, weights = np.polynomial.legendre.leggauss(100)

    def masses(end: float) -> tuple[np.ndarray, np.ndarray]:
        x = low + (end - low) * (nodes + 1) / 2
        return x, law.pdf(x) * weights * (end - low) / 2

    x, mass = masses(high)
    total = mass.sum()
    mean = mass @ x / total
    sd = np.sqrt(mass @ (x - mean) ** 2 / total)
    summary = from_cdf(mean, sd, lambda x: masses(np.clip(x, low, high))[1].sum() / total)
    return math.log(total), summary


def _distance(got: float, true: float, unit: float) -> float:
    if math.isfinite(got) and math.isfinite(true):
        return abs(got - true) / unit
    return 0.0 if math.isfinite(got) == math.isfinite(true) else math.inf


def errors(
    post: Any, log_evidence: float, truth: Mapping[str, Summary]
) -> Iterator[tuple[float, str]]:
    """Each error of a posterior, in the units of ``post.error``, with what it is the error of."""
    yield _distance(post.log_evidence, log_evidence, 1.0), "log evidence"
    for name, true in truth.items():
        got = Summary.of(post[name])
        yield _distance(got.mean, true.mean, true.width), f"mean of {name}"
        yield _distance(got.sd, true.sd, true.width), f"sd of {name}"
        unit = QUANTILE_ALLOWANCE * true.width
        for level, a, b in zip(LEVELS, got.quantiles, true.quantiles):
            yield _distance(a, b, unit), f"{level} quantile of {name}"
