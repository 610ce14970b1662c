"""The distribution of one scalar, with the methods of a frozen SciPy distribution."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxbayes._inference import checks, text
from jaxbayes._jax.placement import keeps_devices
from jaxbayes._univariate.base import Distribution
from jaxbayes._univariate.hdi import highest_density_set
from jaxbayes._univariate.marginal_mode import mode
from jaxbayes.errors import AccuracyError, JaxBayesError

FAR_TAIL, MOST_FAR_TAILS = 1e-3, 8
"""A smaller tail is found again as an event, relative to itself, if a call has at most so many."""


@keeps_devices
class Marginal:
    """The distribution of a parameter, a derived quantity or a prediction.

    It reads like a frozen SciPy distribution. Moments and quantiles are separate integrals, which
    are found when first asked for. Any method raises `AccuracyError` if its own integral misses
    the accuracy that the fit was held to, so one kind may be given where the other is refused.

    Attributes
    ----------
    name : str
        The scalar that it describes.

    Examples
    --------
    The examples of the methods go on from this one, in which ``p`` is Beta(3, 2).

    >>> import jaxbayes as jb, numpyro, numpyro.distributions as dist
    >>> def coin(flips, heads=None):
    ...     p = numpyro.sample("p", dist.Uniform(0, 1))
    ...     numpyro.sample("heads", dist.Binomial(flips, p), obs=heads)
    >>> post = jb.fit(coin, {"flips": 3, "heads": 2})
    >>> p, heads = post["p"], post.predict({"flips": 2})["heads"]
    >>> p.discrete, heads.discrete
    (False, True)
    """

    def __init__(
        self,
        name: str,
        find_distribution: Callable[[], Distribution],
        draw: Callable[[int, np.random.Generator], np.ndarray],
        moments: tuple[float, float] | None = None,
    ) -> None:
        self.name, self._find_distribution, self._known_moments = name, find_distribution, moments
        self.draw = draw  # internal: the same as `rvs`, without its checks

    @cached_property
    def distribution(self) -> Distribution:
        """Internal. It can cost as much as a fit, so it waits until it is wanted."""
        return self._find_distribution()

    @property
    def discrete(self) -> bool:
        """Whether it has a ``pmf`` rather than a ``pdf``."""
        return self.distribution.discrete

    @property
    def error(self) -> float:
        """The error of the mean and sd, in sds. Central quantiles are within ten times it."""
        return float(max(self.distribution.error, self.distribution.valley_error))

    def mean(self) -> float:
        """Find the mean.

        Returns
        -------
        float
            It is ``inf`` or ``-inf`` if one tail diverges, and ``nan`` if both do.

        Examples
        --------
        >>> print(f"{p.mean():.4f}")
        0.6000
        """
        return np.float64((self._known_moments or self.distribution.moments())[0])

    def std(self) -> float:
        """Find the standard deviation.

        Returns
        -------
        float
            It is ``inf`` or ``nan`` if it does not exist.

        Examples
        --------
        >>> print(f"{p.std():.4f}")
        0.2000
        """
        return np.float64((self._known_moments or self.distribution.moments())[1])

    def var(self) -> float:
        """Find the variance.

        Returns
        -------
        float
            The square of `std`.

        Examples
        --------
        >>> print(f"{p.var():.4f}")
        0.0400
        """
        return self.std() ** 2

    def median(self) -> float:
        """Find the median.

        Returns
        -------
        float
            The value with half of the mass below it.

        Examples
        --------
        >>> print(f"{p.median():.4f}")
        0.6143
        """
        return self.ppf(0.5)

    def mode(self) -> float:
        """Find the value of highest density or probability.

        Returns
        -------
        float
            On a flat top, its middle. A point mass counts as denser than any other value.

        Examples
        --------
        >>> print(f"{p.mode():.3f}")
        0.667
        """
        return np.float64(mode(self.distribution))

    def pdf(self, x: ArrayLike) -> Any:
        """Find the density of a continuous quantity, leaving out any point mass.

        Parameters
        ----------
        x : array_like
            Values of the quantity.

        Returns
        -------
        float or ndarray
            In the shape of the argument.

        Raises
        ------
        JaxBayesError
            If the quantity is discrete.

        Examples
        --------
        >>> print(f"{p.pdf(0.5):.4f}")
        1.5000
        """
        if self.discrete:
            raise JaxBayesError(f"{self.name!r} is discrete, so it has no density. Use pmf.")
        return elementwise(self.distribution.density, x, 0.0, 0.0)

    def pmf(self, k: ArrayLike) -> Any:
        """Find the probability that a discrete quantity equals a value.

        Parameters
        ----------
        k : array_like
            Values of the quantity.

        Returns
        -------
        float or ndarray
            In the shape of the argument.

        Raises
        ------
        JaxBayesError
            If the quantity is continuous.

        Examples
        --------
        >>> heads.pmf([0, 1, 2]).round(4).tolist()
        [0.2, 0.4, 0.4]
        """
        if not self.discrete:
            raise JaxBayesError(f"{self.name!r} is continuous, so it has no pmf. Use pdf or cdf.")
        return elementwise(self.distribution.density, k, 0.0, 0.0)

    def cdf(self, x: ArrayLike) -> Any:
        """Find the probability of a value or less.

        Parameters
        ----------
        x : array_like
            Values of the quantity. Up to eight in a far tail keep their relative accuracy, down
            to 1e-12 at least. A smaller probability may be given as zero.

        Returns
        -------
        float or ndarray
            In the shape of the argument.

        Examples
        --------
        >>> print(f"{p.cdf(0.5):.4f}")
        0.3125
        """
        return elementwise(partial(self._tail, False), x, 0.0, 1.0)

    def sf(self, x: ArrayLike) -> Any:
        """Find the probability of more than a value.

        Parameters
        ----------
        x : array_like
            As for `cdf`.

        Returns
        -------
        float or ndarray
            In the shape of the argument.

        Examples
        --------
        >>> print(f"{heads.sf(0):.4f}")
        0.8000
        """
        return elementwise(partial(self._tail, True), x, 1.0, 0.0)

    def _tail(self, upper: bool, x: np.ndarray) -> np.ndarray:
        mass = np.array((self.distribution.sf if upper else self.distribution.cdf)(x))
        far = np.flatnonzero(mass < FAR_TAIL)
        if (far_tail := self.distribution.far_tail) and 0 < len(far) <= MOST_FAR_TAILS:
            low, high = self.distribution.ppf(np.array([0.0, 1.0]))
            for i in far[(low < x[far]) & (x[far] < high)].tolist():
                mass[i] = far_tail(x[i], upper) or mass[i]
        return mass

    def ppf(self, q: ArrayLike) -> Any:
        """Find quantiles.

        Parameters
        ----------
        q : array_like
            Probabilities. One outside 0 to 1 gives ``nan``.

        Returns
        -------
        float or ndarray
            In the shape of the argument.

        Examples
        --------
        >>> print(f"{p.ppf(0.3125):.4f}")
        0.5000
        """
        levels = _numbers(q)
        levels = np.where((levels >= 0) & (levels <= 1), levels, np.nan)
        return elementwise(self.distribution.ppf, levels, np.nan, np.nan)

    def interval(self, prob: float = 0.95) -> tuple[float, float]:
        """Find the equal-tailed interval.

        Parameters
        ----------
        prob : float, optional
            The mass inside it.

        Returns
        -------
        tuple of float
            Its two ends.

        Raises
        ------
        JaxBayesError
            If ``prob`` is not a probability.

        Examples
        --------
        >>> [round(end, 3) for end in p.interval(0.9)]
        [0.249, 0.902]
        """
        tail = (1 - checks.probability(prob)) / 2
        low, high = self.ppf([tail, 1 - tail]).tolist()
        return low, high

    def hdi(self, prob: float = 0.95) -> list[tuple[float, float]]:
        """Find the highest-density set, which is the shortest that holds a probability.

        On a flat top it is the central one. For a discrete quantity it is the fewest values that
        hold at least ``prob``, ends included.

        Parameters
        ----------
        prob : float, optional
            The mass inside it.

        Returns
        -------
        list of tuple
            Its ``(low, high)`` pieces in order. Several modes may give several.

        Raises
        ------
        JaxBayesError
            If ``prob`` is not a probability.

        Examples
        --------
        >>> [(round(low, 2), round(high, 2)) for low, high in p.hdi(0.9)]
        [(0.29, 0.93)]
        """
        return highest_density_set(self.distribution, checks.probability(prob))

    def rvs(self, n: int, *, seed: int | np.random.Generator) -> np.ndarray:
        """Make independent draws.

        Parameters
        ----------
        n : int
            The number of draws.
        seed : int or numpy.random.Generator
            The same integer gives the same draws.

        Returns
        -------
        ndarray
            Of int64 if the quantity takes only integers, and otherwise of float64.

        Raises
        ------
        JaxBayesError
            If ``n`` or ``seed`` is not a whole number from 0.

        Examples
        --------
        >>> p.rvs(1000, seed=0).shape
        (1000,)
        """
        draws = self.draw(checks.draws(n), checks.generator(seed))
        integer = self.discrete and (self.distribution.plot_points()[0] % 1 == 0).all()
        return draws.astype(np.int64) if integer else draws

    def table_cells(self) -> list[str]:
        """Internal: the mean, sd and central 95%, as they are printed."""
        quantiles = self.ppf([0.025, 0.5, 0.975]).tolist()
        width = quantiles[2] - quantiles[0]
        try:
            moments = [self.mean(), self.std()]
        except AccuracyError:
            moments, spread = [], width
        else:
            spread = min(moments[1], width) or moments[1]
            spread = spread if spread < np.inf else width
        cells = [] if moments else ["unknown", "unknown"]
        if not self.discrete:
            return cells + text.beside([*moments, *quantiles], spread)
        return cells + text.beside(moments, spread) + [f"{q:.15g}" for q in quantiles]

    def __repr__(self) -> str:
        mean, sd, low, _, high = self.table_cells()
        return f"Marginal({self.name!r}: mean {mean}, sd {sd}, 95% from {low} to {high})"

    def _repr_html_(self) -> str:
        return text.html([text.HEADER, [self.name, *self.table_cells()]], "")


def _numbers(x: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(x, float)
    except (TypeError, ValueError):
        raise JaxBayesError(f"Expected a number or an array of numbers, not {x!r}.") from None


def elementwise(
    method: Callable[[np.ndarray], np.ndarray], x: ArrayLike, below: float, above: float
) -> Any:
    """Apply a method to the finite elements, and give these values at the infinities."""
    x = _numbers(x)
    finite = np.isfinite(x)
    result = np.where(x == np.inf, above, np.where(x == -np.inf, below, np.nan))
    if finite.any():
        result[finite] = method(x[finite])
    return result[()]
