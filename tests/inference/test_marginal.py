"""A marginal's manners, its highest-density set and its mode."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import ANSWERS, FALSE_ALARM, alone, challenger, coin, salary, vague_normal
from scipy import optimize, stats

import jaxbayes as jb


def test_arguments_keep_their_shape_and_odd_ones_follow_scipy():
    got, exact = jb.fit(coin, {"flips": 6, "heads": 4})["p"], stats.beta(5, 3)
    x = np.array([[np.nan, -np.inf, -1.0, 0.0], [0.5, 1.0, 2.0, np.inf]])
    for method in ("pdf", "cdf", "sf", "ppf"):
        np.testing.assert_allclose(getattr(got, method)(x), getattr(exact, method)(x), atol=1e-5)
        assert isinstance(getattr(got, method)(0.5), float)
        assert getattr(got, method)([]).shape == (0,)
    assert got.var() == pytest.approx(exact.var(), rel=1e-6)


def test_misuse_is_named():
    beta, count = challenger()["beta"], alone(dist.Poisson(3.0))["x"]
    for call, words in [
        (lambda: beta.pmf(0), "Use pdf"),
        (lambda: count.pdf(0), "Use pmf"),
        (lambda: beta.interval(95), "0.95"),
        (lambda: beta.hdi(-0.1), "0.95"),
        (lambda: beta.cdf("low"), "number"),
        (lambda: beta.rvs(2.5, seed=0), "whole number"),
        (lambda: beta.rvs(2, seed=None), "seed"),
    ]:
        with pytest.raises(jb.JaxBayesError, match=words):
            call()


@pytest.mark.parametrize(
    ("distribution", "exact", "mode"),
    [
        (dist.Gamma(2.5, 1e9), stats.gamma(2.5, scale=1e-9), 1.5e-9),
        (dist.Cauchy(1.0, 2.0), stats.cauchy(1, 2), 1),
        (dist.LogNormal(0.0, 1.5), stats.lognorm(1.5), np.exp(-2.25)),
        (jb.dist.Triangular(0.0, 1.0, 4.0), stats.triang(0.25, 0, 4), 1),
    ],
)
@pytest.mark.parametrize("prob", [0.1, 0.9])
def test_hdi_and_mode_of_one_peak(distribution, exact, mode, prob):
    def imbalance(tail):
        return np.diff(exact.pdf(exact.ppf([tail, tail + prob])))[0]

    tail = optimize.brentq(imbalance, 1e-12, 1 - prob - 1e-12, xtol=1e-15)
    got, unit = alone(distribution)["x"], np.ptp(exact.interval(0.68)) / 2
    (piece,) = got.hdi(prob)
    assert piece == pytest.approx(exact.ppf([tail, tail + prob]), abs=1e-5 * unit)
    assert got.mode() == pytest.approx(mode, abs=1e-4 * unit)


def test_hdi_ends_exactly_on_a_bound():
    p = jb.fit(coin, {"flips": 40, "heads": 0})["p"]
    assert p.hdi(0.95) == [(0, pytest.approx(1 - 0.05 ** (1 / 41), abs=1e-7))]
    assert p.mode() == 0
    offer = jb.fit(salary, {"friend": 93.0})["offer"]
    assert offer.hdi(0.95) == [pytest.approx((ANSWERS["salary.hdi_lower"], 98), abs=1e-5)]
    assert offer.mode() == pytest.approx(98, abs=1e-6)


def test_hdi_comes_in_pieces():
    parts = dist.Normal(jnp.array([-1.8, 1.8]), 0.004)
    got = alone(dist.MixtureSameFamily(dist.Categorical(jnp.array([0.25, 0.75])), parts))["x"]

    def radii(z):
        return np.array([z, np.sqrt(z * z + 2 * np.log(3))])

    z = optimize.brentq(lambda z: [0.25, 0.75] @ (2 * stats.norm.cdf(radii(z)) - 1) - 0.95, 0, 5)
    exact = np.array([[-1.8], [1.8]]) + 0.004 * np.outer(radii(z), [-1, 1])
    np.testing.assert_allclose(got.hdi(0.95), exact, atol=1e-7)

    tail = stats.beta(0.5, 0.5).ppf(0.4)
    poles = alone(dist.Beta(0.5, 0.5))["x"].hdi(0.8)
    np.testing.assert_allclose(poles, [(0, tail), (1 - tail, 1)], atol=1e-5)


def test_a_flat_top_gives_one_central_piece():
    got = alone(dist.Uniform(1.0, 3.0))["x"]
    ((low, high),) = got.hdi(0.9)
    assert high - low == pytest.approx(1.8, abs=1e-5)
    assert (low + high) / 2 == pytest.approx(2, abs=0.01)
    assert got.mode() == pytest.approx(2, abs=0.01)


def test_hdi_of_integers():
    assert alone(dist.Poisson(3.0))["x"].hdi(0.9) == [(1, 6)]
    assert alone(dist.Poisson(7.5))["x"].mode() == 7


def test_hdi_of_a_derived_quantity_has_equal_ends():
    got = challenger()["theta[13]"]
    ((low, high),) = got.hdi(0.9)
    assert got.cdf(high) - got.cdf(low) == pytest.approx(0.9, abs=1e-6)
    assert got.pdf(low) == pytest.approx(got.pdf(high), rel=1e-4)
    assert low < got.mode() < got.median()


def test_rvs():
    got = alone(dist.Gamma(2.5, 2.0))["x"]
    draws = got.rvs(20_000, seed=1)
    assert stats.kstest(draws, stats.gamma(2.5, scale=0.5).cdf).pvalue > FALSE_ALARM
    assert np.array_equal(draws, got.rvs(20_000, seed=1))
    assert alone(dist.Poisson(3.0))["x"].rvs(5, seed=0).dtype == np.int64


def test_a_far_tail_keeps_its_relative_accuracy():
    y = np.array([0.7, 0.8, 2.4])
    post, exact = jb.fit(vague_normal, {"y": y}), stats.t(2, y.mean(), stats.sem(y))
    x = np.array([30.0, 300.0, 1000.0])
    assert post["mu"].sf(x) == pytest.approx(exact.sf(x), rel=1e-4)
    assert post.derive(lambda mu: 2 * mu).cdf(-600) == pytest.approx(exact.cdf(-300), rel=1e-4)
    assert post["sigma"].cdf(-1.0) == 0


def test_the_error_covers_a_median_in_the_valley_between_two_modes():
    parts = dist.Normal(np.array([-6.0, 3.0]), np.array([1.0, 0.5]))
    got = alone(dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), parts))["x"]
    assert abs(got.median()) <= 10 * got.error * got.std()  # both parts are 6 sds from zero
    assert got.error > 1e-4
