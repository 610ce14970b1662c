"""The interface of a scalar's distribution: a `CDF` and `Moments`, joined in a `Distribution`.

The two parts are separate integrals with separate errors. So a quantile never waits for a moment,
and is still given where the moments are refused.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxbayes._core.limits import WORST_USABLE
from jaxbayes._numerics.floats import ignore_fp_errors

CENTRAL = np.array([0.025, 0.16, 0.5, 0.84, 0.975])
"""The levels of the central quantiles, which a stated error covers."""
QUANTILE_ALLOWANCE = 10.0
"""Central quantiles are within this many times the stated error, in sds."""
VALLEY = 0.1
"""The central 2% lies in a valley if it is this wide, beside the central 68%: four times usual."""
PLOT_LEVELS = (1 + np.tanh(np.linspace(-5.5, 5.5, 121))) / 2
"""The levels of quantiles that trace a density, out to 2e-5 in each tail."""
MOMENTS, DISTRIBUTION = "The mean and sd", "The distribution"
"""How a refusal names each part."""


class Moments(NamedTuple):
    """A moment is inf where it diverges, and nan where it is undefined."""

    mean: float
    sd: float
    error: float
    """Of either, in sds."""


class CDF(ABC):
    """A distribution without its moments. The methods map flat float64 arrays to flat arrays."""

    discrete = False
    atom: float | None = None
    """Where a distribution that is not discrete is known to have a point mass."""
    moments: Moments | None = None
    """Those of a table, where they are better than an integral of a step function would be."""

    def __init__(self, error: float) -> None:
        self._error = error

    @cached_property
    def error(self) -> float:
        """That of the central quantiles in sds, divided by `QUANTILE_ALLOWANCE`."""
        return self._error

    @abstractmethod
    def cdf(self, x: np.ndarray) -> np.ndarray: ...

    def sf(self, x: np.ndarray) -> np.ndarray:
        return 1 - self.cdf(x)

    @abstractmethod
    def density(self, x: np.ndarray) -> np.ndarray:
        """The density or, for a discrete distribution, the probability."""

    @abstractmethod
    def ppf(self, q: np.ndarray) -> np.ndarray:
        """Quantiles. Those of 0 and 1 are the ends of the support, as far as they are known."""

    def rough_ppf(self, q: np.ndarray) -> np.ndarray:
        """Central quantiles to a hundredth of an sd or so, where those are far quicker."""
        return self.ppf(q)

    @abstractmethod
    def plot_points(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted points that resolve every mode, and a quick density at each, good for a plot.

        A discrete distribution gives the values that hold its mass, and their probabilities.
        """


@dataclass(frozen=True, eq=False)
class Distribution:
    """A `CDF` and `Moments`, each computed when it is first wanted and checked whenever used."""

    find_cdf: Callable[[], CDF]
    find_moments: Callable[[], Moments]
    least_error: float = 0.0
    """That of the fit, which no answer improves on."""
    accept: Callable[[float, str], None] = lambda error, part: None
    """Raises if the error of one part, which it names, is too large for that part to be given."""
    far_tail: Callable[[float, bool], float | None] | None = None
    """The mass above a value, or else up to it, if that can be found relative to itself."""

    @staticmethod
    def known(cdf: CDF, moments: Moments | None = None) -> "Distribution":
        """From a table or from draws, with their own moments unless others are given."""
        known = moments or cdf.moments
        assert known
        return Distribution(lambda: cdf, lambda: known)

    @cached_property
    @ignore_fp_errors
    def estimated_cdf(self) -> CDF:
        return self.find_cdf()

    @cached_property
    @ignore_fp_errors
    def estimated_moments(self) -> Moments:
        return self.find_moments()

    @property
    def discrete(self) -> bool:
        return self.estimated_cdf.discrete

    @property
    def cdf_error(self) -> float:
        return max(self.least_error, self.estimated_cdf.error)

    def as_cdf(self) -> CDF:
        """The CDF with the error of its fit, for when it stands in for that of another fit."""
        cdf = copy(self.estimated_cdf)
        cdf.error = self.cdf_error
        return cdf

    @property
    def error(self) -> float:
        """The worse of the errors of the two parts."""
        return max(self.cdf_error, self.estimated_moments.error)

    @cached_property
    @ignore_fp_errors
    def valley_error(self) -> float:
        """Like `CDF.error`, for a median between two modes, where the CDF is all but level."""
        if self.discrete or not self.cdf_error < WORST_USABLE:
            return 0.0
        cdf = self.estimated_cdf
        low, before, after, high = cdf.rough_ppf(np.array([0.16, 0.49, 0.51, 0.84]))
        if not after - before > VALLEY * (high - low):
            return 0.0
        doubt = np.ptp(cdf.ppf(0.5 + self.cdf_error * np.array([-1, 1])))
        return float(2 * doubt / (high - low) / QUANTILE_ALLOWANCE)

    def moments(self) -> tuple[float, float]:
        mean, sd, error = self.estimated_moments
        self.accept(error, MOMENTS)
        return mean, sd

    @property
    def _accepted(self) -> CDF:
        self.accept(self.estimated_cdf.error, DISTRIBUTION)
        return self.estimated_cdf

    @ignore_fp_errors
    def density(self, x: np.ndarray) -> np.ndarray:
        return self._accepted.density(x)

    @ignore_fp_errors
    def cdf(self, x: np.ndarray) -> np.ndarray:
        return self._accepted.cdf(x)

    @ignore_fp_errors
    def sf(self, x: np.ndarray) -> np.ndarray:
        return self._accepted.sf(x)

    @ignore_fp_errors
    def ppf(self, q: np.ndarray) -> np.ndarray:
        return self._accepted.ppf(q)

    @ignore_fp_errors
    def plot_points(self) -> tuple[np.ndarray, np.ndarray]:
        return self._accepted.plot_points()


def quantile_error(
    ppf: Callable[[np.ndarray], np.ndarray], q: np.ndarray, cdf_error: np.ndarray | float
) -> float:
    """How far an error of the CDF moves the worst of the quantiles at ``q``, in sds.

    A quarter of the central 95% stands in for the sd, which need not exist. At the edge of a gap
    in the support, a quantile's error is that of its better side.
    """
    middle, up, down = (ppf(np.clip(at, 0, 1)) for at in (q, q + cdf_error, q - cdf_error))
    sd = np.ptp(ppf(CENTRAL[[0, -1]])) / 4
    return float(np.minimum(up - middle, middle - down).max(initial=0) / (sd or np.inf))
