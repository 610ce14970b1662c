"""Each form of a CDF, built from a known distribution, against SciPy or its order of accuracy."""

import numpy as np
import pytest
from helpers import scipy_distribution
from scipy import stats

import jaxbayes as jb
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.qmc import SCRAMBLES
from jaxbayes._univariate.base import QUANTILE_ALLOWANCE, Distribution, Moments
from jaxbayes._univariate.cells import CubicCells, PiecewiseCubic, line_cells
from jaxbayes._univariate.crossings import (
    CoarseLineDensities,
    LevelCrossings,
    LineDensities,
    PiecewiseCrossings,
)
from jaxbayes._univariate.discrete import Discrete
from jaxbayes._univariate.empirical import Empirical
from jaxbayes._univariate.implicit import Implicit
from jaxbayes._univariate.mixture import mixture
from jaxbayes._univariate.smoothed import ScoreSpline, Smoothed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
Q = np.array([0.025, 0.1, 0.37, 0.6, 0.975])
ACROSS = np.linspace(-8, 8, 41)
"""The places of parallel lines through a standard bivariate normal."""


def cdf_error(form, exact):
    return np.abs(form.cdf(exact.ppf(Q)) - Q).max()


def assert_close(form, exact, error, density_error):
    x = exact.ppf(Q)
    assert cdf_error(form, exact) < error
    assert form.sf(x) == pytest.approx(1 - Q, abs=error)
    assert exact.cdf(form.ppf(Q)) == pytest.approx(Q, abs=error)
    assert form.density(x) == pytest.approx(exact.pdf(x), rel=density_error)
    assert np.interp(x[2], *form.plot_points()) == pytest.approx(exact.pdf(x[2]), rel=0.05)


def crossings(function, cells, across=ACROSS, lines=LineDensities):
    samples = np.outer(stats.norm.pdf(across), stats.norm.pdf(np.linspace(-8, 8, 2 * cells + 1)))

    def along(line, position):
        return function(16 * position / cells - 8, across[line, None])

    crossed = LevelCrossings(lines(samples), along, many=len(across) > 1)
    return PiecewiseCrossings(crossed, 0.0, lambda seen: seen)


@pytest.mark.parametrize(
    ("function", "across", "exact"),
    [
        (lambda a, b: np.exp(-a), np.zeros(1), stats.lognorm(1)),
        (lambda a, b: (a - 0.01) ** 2, np.zeros(1), stats.ncx2(1, 1e-4)),
        (lambda a, b: 4 * a + 3 * b, ACROSS, stats.norm(0, 5)),
    ],
)
def test_level_crossings(function, across, exact):
    assert_close(crossings(function, 400, across), exact, 1e-7, 1e-4)


@pytest.mark.parametrize(("lines", "order"), [(LineDensities, 4), (CoarseLineDensities, 6)])
def test_the_order_of_level_crossings(lines, order):
    x = np.linspace(-2, 2, 101)
    forms = (crossings(lambda a, b: a + 0 * b, n, np.zeros(1), lines) for n in (40, 80))
    coarse, fine = (np.abs(form.cdf(x) - stats.norm.cdf(x)).max() for form in forms)
    assert np.log2(coarse / fine) > order - 0.3


def test_a_clipped_function_has_a_point_mass():
    form = crossings(lambda a, b: np.maximum(a + b, 0.3), 200)
    assert form.cdf(np.array([0.3])) == pytest.approx(stats.norm.cdf(0.3 / 2**0.5), abs=1e-6)
    assert form.ppf(np.array([0.2])) == 0.3


def cubic_cells(nodes):
    a = np.linspace(-8, 8, nodes)
    density = np.outer(stats.norm.pdf(ACROSS), stats.norm.pdf(a))
    values = -4 * a + 3 * ACROSS[:, None]
    return CubicCells([line_cells(np.zeros(len(ACROSS), int), values, density, a)])


def test_cubic_cells_and_their_order():
    exact = stats.norm(0, 5)
    coarse, fine = (PiecewiseCubic(cubic_cells(n), lambda: cubic_cells(21), 1e-7) for n in (41, 81))

    assert_close(fine, exact, 2e-6, 1e-3)
    assert np.log2(cdf_error(coarse, exact) / cdf_error(fine, exact)) > 3.5
    assert np.abs(fine.ppf(Q) - exact.ppf(Q)).max() / 5 < fine.error < 1e-3


def test_cubic_cells_of_many_distributions_at_once():
    a, scales = np.linspace(-8, 8, 161), np.array([1e-6, 1.0, 1e6])
    density = np.tile(stats.norm.pdf(a), (3, 1))
    cells = CubicCells([line_cells(np.arange(3), np.outer(scales, np.exp(a)), density, a)], 3)
    assert cells.ppf(0.9, 1e-7) / scales == pytest.approx(stats.lognorm(1).ppf(0.9), rel=1e-4)


def test_a_table():
    exact, k = stats.binom(6, 0.5), np.arange(-1.0, 8, 0.5)
    table = Discrete(np.r_[:7.0, :7], np.tile(exact.pmf(np.arange(7)), 2), 0.0, complete=True)
    q = np.r_[Q, exact.cdf([1, 2, 3]), 1]

    assert table.cdf(k) == pytest.approx(exact.cdf(k))
    assert table.density(k) == pytest.approx(exact.pmf(k))
    assert table.ppf(q).tolist() == [*exact.ppf(Q), 1, 2, 3, 6]
    assert table.moments[:2] == pytest.approx((exact.mean(), exact.std()))


def even_sample(exact, n):
    return Empirical(exact.ppf(np.arange(0.5, n) / n), 1 / n)


def test_a_sample():
    assert_close(even_sample(stats.gamma(3), 10_000), stats.gamma(3), 1e-6, 0.02)


@pytest.mark.parametrize("exact", [stats.norm(3, 2), stats.gamma(3), stats.t(3)])
def test_a_smoothed_sample_is_within_its_error(exact):
    rng, n = np.random.default_rng(0), 2048
    values = exact.ppf((np.arange(n) + rng.random((SCRAMBLES, n))) / n)
    form = Smoothed(ScoreSpline(values, np.ones(values.shape)), lambda _: exact.support())

    assert_close(form, exact, 3e-4, 0.02)
    assert np.abs(form.ppf(Q) - exact.ppf(Q)).max() / exact.std() < QUANTILE_ALLOWANCE * form.error
    assert form.ppf(np.array([0.0, 1.0])).tolist() == list(exact.support())


def implicit(exact, rough, error=0.0):
    def between(low, high):
        upper = high == np.inf
        return Estimate(exact.sf(low) if upper else exact.cdf(high) - exact.cdf(low), error)

    return Implicit(between, rough, 1e-8)


def test_an_implicit_cdf_corrects_its_rough_one():
    exact = stats.gamma(3)
    form = implicit(exact, even_sample(stats.gamma(3.02), 5000))

    assert_close(form, exact, 1e-8, 1e-6)
    assert form.sf(np.array([60.0])) == pytest.approx(exact.sf(60), rel=1e-12, abs=0)
    assert form.ppf(np.array([1 - 1e-9])) == pytest.approx(exact.ppf(1 - 1e-9))


def test_an_implicit_cdf_on_integers():
    exact, k = stats.poisson(40), np.arange(100.0)
    form = implicit(exact, Discrete(k, stats.poisson(46).pmf(k), 0.0))

    assert form.ppf(Q).tolist() == exact.ppf(Q).tolist()
    assert form.density(np.array([41, 41.5])) == pytest.approx([exact.pmf(41), 0])


def test_an_implicit_cdf_refuses_a_poor_integral():
    with pytest.raises(jb.AccuracyError, match="probability between"):
        implicit(stats.norm(), even_sample(stats.norm(), 99), 0.1).cdf(np.zeros(1))


def test_a_mixture():
    weights, parts = np.array([0.3, 0.7]), [(-2, 1), (3, 2)]
    form = mixture([scipy_distribution(stats.norm(*part)) for part in parts], weights, 1e-9)
    exact = stats.Mixture([stats.Normal(mu=m, sigma=s) for m, s in parts], weights=weights)

    assert form.ppf(Q) == pytest.approx(exact.icdf(Q), abs=1e-7)
    assert form.density(Q) == pytest.approx(exact.pdf(Q))
    assert form.sf(Q) == pytest.approx(exact.ccdf(Q))
    assert form.moments() == pytest.approx((exact.mean(), exact.standard_deviation()))


def test_a_mixture_with_a_table_lands_on_its_values():
    table = Distribution.known(Discrete(np.array([0.1]), np.ones(1), 0.0, complete=True))
    form = mixture([table, scipy_distribution(stats.norm())], np.array([0.5, 0.5]), 0.0)
    assert form.ppf(np.array([0.1, 0.5])).tolist() == [pytest.approx(stats.norm.ppf(0.2)), 0.1]


def test_refused_moments_leave_the_quantiles_of_a_mixture():
    def accept(error, part):
        if error > 0.01:
            raise jb.AccuracyError(part)

    poor = Distribution(lambda: even_sample(stats.norm(), 999), lambda: Moments(0, 1, 1), 0, accept)
    form = mixture([poor, scipy_distribution(stats.norm())], np.array([0.5, 0.5]), 0.0)

    assert form.ppf(np.array([0.5])) == pytest.approx(0, abs=1e-9)
    assert form.error == 1
    with pytest.raises(jb.AccuracyError, match="mean and sd"):
        form.moments()
