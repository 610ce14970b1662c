"""Stock families where NumPyro's own form cancels, clamps or overflows, against mpmath."""

import mpmath as mp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxbayes as jb
from jaxbayes._model.read import read

V = np.array([0.5, 0.25, 0.25])
HALF = mp.mpf(1) / 2


def above(law):
    return dist.RightCensoredDistribution(law, True)


def below(law):
    return dist.LeftCensoredDistribution(law, True)


def student_tail(df, z):
    def density(x):
        return (1 + x * x / df) ** (-(df + 1) / 2)

    # As a ratio to the density at z, so that the quadrature meets numbers near 1.
    step = (df + z * z) / (df * z)
    area = mp.quad(lambda u: density(z + u * step) / density(z), [0, 1, 10, 100, mp.inf])
    return area * step * density(z) * mp.rf(df / 2, HALF) / mp.sqrt(df * mp.pi)


def negative_binomial(r, k):
    return mp.rf(r, k) / mp.factorial(k) * (3 / (3 + r)) ** k * mp.exp(-r * mp.log1p(3 / r))


def copula(rate):
    """Of two exponential margins, at 1 and 2, with a correlation of 0.6."""
    a, b = (
        mp.findroot(lambda z, x=x: mp.log(mp.ncdf(-z)) + rate * x, mp.sqrt(2 * rate * x))
        for x in (1, 2)
    )
    rho = mp.mpf(0.6)
    form = (rho**2 * (a * a + b * b) - 2 * rho * a * b) / (1 - rho**2)
    return rate**2 * mp.exp(-3 * rate - form / 2) / mp.sqrt(1 - rho**2)


HUGE = (0.01, 3.0, 1e9, 1e18, 1e40)
# name: (the distribution at t, an outcome, its density at t, values of t)
CASES = {
    "Dirichlet-multinomial": (
        lambda t: dist.DirichletMultinomial(t * V, 9),
        [6, 0, 3],
        lambda t: 84 * mp.rf(t / 2, 6) * mp.rf(t / 4, 3) / mp.rf(t, 9),
        (1e-30, *HUGE),
    ),
    "beta negative binomial": (
        lambda t: dist.BetaNegativeBinomial(t, 2 * t, 3.0),
        4,
        lambda t: 15 * mp.rf(t, 4) * mp.rf(2 * t, 3) / mp.rf(3 * t, 7),
        HUGE,
    ),
    "beta negative binomial of many failures": (
        lambda t: dist.BetaNegativeBinomial(2.0, t, t),
        4,
        lambda t: mp.rf(t, 4) / 24 * mp.beta(6, 2 * t) / mp.beta(2, t),
        HUGE,
    ),
    "multivariate Student": (
        lambda t: dist.MultivariateStudentT(t, np.zeros(2), np.eye(2)),
        [1.0, 2.0],
        lambda t: (1 + 5 / t) ** (-t / 2 - 1) / (2 * mp.pi),
        HUGE,
    ),
    "LKJ": (
        lambda t: dist.LKJCholesky(2, t),
        np.eye(2),
        lambda t: 1 / mp.beta(t, HALF),
        HUGE,
    ),
    "half-Cauchy": (
        lambda t: dist.HalfCauchy(1 / t),
        2.0,
        lambda t: 2 * t / mp.pi / (1 + 4 * t * t),
        (0.5, 1e200),
    ),
    "Dagum": (
        lambda t: dist.Dagum(t, 1.0, 1 / t),
        2.0,
        lambda t: t / 2 * (2 * t) ** t / (1 + 2 * t) ** (t + 1),
        HUGE,
    ),
    "von Mises": (
        lambda t: dist.VonMises(0.0, t),
        1e-9,
        lambda t: mp.exp(t * mp.cos(1e-9)) / (2 * mp.pi * mp.besseli(0, t)),
        (3.0, 1e18),
    ),
    "power law": (
        lambda t: dist.DoublyTruncatedPowerLaw(t - 2, 1.0, 50.0),
        9.0,
        lambda t: (t - 1) * 9 ** (t - 2) / (50 ** (t - 1) - 1),
        (0.5, 1 + 2.0**-40, 4000.0),
    ),
    "projected normal": (
        lambda t: dist.ProjectedNormal(t * np.array([1.0, 0.0])),
        [-1.0, 0.0],
        lambda t: (mp.npdf(t) - t * mp.ncdf(-t)) * mp.npdf(0),
        (0.5, 9.0, 11.0, 300.0),
    ),
    "hurdle of negative binomials": (
        lambda t: dist.HurdleNegativeBinomial2(0.25, 3.0, t),
        2,
        lambda t: 0.75 * negative_binomial(t, 2) / (1 - negative_binomial(t, 0)),
        (1e-20, *HUGE),
    ),
    "truncated gamma": (
        lambda t: dist.TruncatedGamma(2.0, t, low=1.0),
        1.5,
        lambda t: t * t * 1.5 * mp.exp(-t / 2) / (1 + t),
        (0.01, 3.0, 1e4),
    ),
    "Student tail at any degrees of freedom": (
        lambda t: above(dist.StudentT(t)),
        3.0,
        lambda t: student_tail(t, 3),
        (3.0, 9e3, 1.1e4, 1e9, 1e18),
    ),
    "far Student tail": (
        lambda t: above(dist.StudentT(t)),
        70.0,
        lambda t: student_tail(t, 70),
        (30.0, 900.0, 9e3, 1.1e4, 1e18),
    ),
    "beta tail": (
        lambda t: below(dist.Beta(t, 2.0)),
        0.5,
        lambda t: HALF**t * (1 + t / 2),
        (3.0, 5e3),
    ),
    "negative binomial tail": (
        lambda t: above(dist.NegativeBinomial2(3.0, t)),
        40,
        lambda t: 1 - sum(negative_binomial(t, k) for k in range(41)),
        (0.5, 9e5, 2e6, 1e18),
    ),
    "soft Laplace tail": (
        lambda t: above(dist.SoftLaplace(-t, 1.0)),
        0.0,
        lambda t: 2 / mp.pi * mp.atan(mp.exp(-t)),
        (0.5, 50.0, 1e4),
    ),
    "asymmetric Laplace tail": (
        lambda t: above(dist.AsymmetricLaplace(-t, 1.0, 2.0)),
        0.0,
        lambda t: mp.exp(-2 * t) / 5,
        (0.5, 1e4),
    ),
    "Levy tail": (
        lambda t: below(dist.Levy(0.0, t)),
        1.0,
        lambda t: mp.erfc(mp.sqrt(t / 2)),
        (0.5, 1e4),
    ),
    "Dagum tail": (
        lambda t: above(dist.Dagum(2.0, 1.0, 1 / t)),
        1.0,
        lambda t: 1 - (1 + 1 / t) ** -2,
        HUGE,
    ),
    "power law tail": (
        lambda t: above(dist.LowerTruncatedPowerLaw(-1 - t, 1.0)),
        2.0,
        lambda t: HALF**t,
        (0.5, 1e4),
    ),
    "mixture tail": (
        lambda t: above(
            dist.MixtureGeneral(
                dist.Categorical(np.array([0.25, 0.75])),
                [dist.Exponential(t), dist.Exponential(2 * t)],
            )
        ),
        1.0,
        lambda t: mp.exp(-t) / 4 + 0.75 * mp.exp(-2 * t),
        (0.5, 1e4),
    ),
    "copula": (
        lambda t: dist.GaussianCopula(dist.Exponential(t), np.array([[1, 0.6], [0.6, 1]])),
        [1.0, 2.0],
        copula,
        (0.9, 50.0, 700.0),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_density_keeps_its_digits_at_extreme_arguments(name):
    law, outcome, exact, values = CASES[name]

    def model(y):
        t = numpyro.sample("t", jb.dist.Flat(dist.constraints.positive))
        numpyro.sample("y", law(t), obs=y)

    logs = read(model, {"y": np.array(outcome)}).rows.log_likelihood(np.log([values]))[0]

    with mp.workdps(70):
        expected = [float(mp.log(exact(mp.mpf(t)))) for t in values]
    assert logs == pytest.approx(expected, rel=1e-9, abs=1e-8)


def test_a_concentration_whose_likelihood_levels_off_keeps_the_tail_of_its_prior():
    def model(counts):
        size = numpyro.sample("size", dist.HalfCauchy(3.0))
        numpyro.sample("counts", dist.DirichletMultinomial(size * V, 20), obs=counts)

    size = jb.fit(model, {"counts": np.array([[10, 5, 5], [13, 2, 5], [7, 8, 5]])})["size"]

    assert size.mean() == size.std() == np.inf


def gamma_poisson(y):
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 1e-11))), obs=y)


@pytest.mark.parametrize("count", [150_000_123_456, 400_000_123_456, 900_000_123_456])
def test_the_evidence_of_a_huge_count_is_within_its_error(count):
    post = jb.fit(gamma_poisson, {"y": count})
    exact = 2 * np.log(1e-11) + np.log(count + 1) - (count + 2) * np.log1p(1e-11)
    assert post.log_evidence == pytest.approx(exact, abs=post.error)


def test_a_count_that_drowns_in_rounding_is_refused_for_that():
    with pytest.raises(jb.AccuracyError, match="Rounding moves the log density"):
        jb.fit(gamma_poisson, {"y": 4_000_001_234_567})


@pytest.mark.parametrize("n", [10**9, 10**11])
@pytest.mark.parametrize("successes", [lambda n: n // 2, lambda n: n - 2], ids=["half", "most"])
def test_the_evidence_of_very_many_trials_is_within_its_error(n, successes):
    def model(n, k):
        numpyro.sample("k", dist.Binomial(n, numpyro.sample("p", dist.Beta(1, 1))), obs=k)

    post = jb.fit(model, {"n": n, "k": successes(n)})
    assert post.log_evidence == pytest.approx(-np.log(n + 1), abs=3 * post.error)
