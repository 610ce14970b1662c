"""Tables of outcomes that have a density, but no CDF or no moments."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms
from scipy import special, stats

import jaxbayes as jb
from jaxbayes._inference import predictor

LEVELS, NOISE = np.array([0.025, 0.5, 0.975]), 0.4


class Bare(dist.Distribution):
    """Another distribution's density, and nothing else of it."""

    support = dist.constraints.real
    pytree_data_fields = ("inner",)

    def __init__(self, inner):
        self.inner = inner
        super().__init__(inner.batch_shape)

    def log_prob(self, value):
        return self.inner.log_prob(value)


def through(*steps):
    return lambda mean: dist.TransformedDistribution(dist.Normal(mean, NOISE), list(steps))


def table_of(outcome, x, y, new, most_fits=0):
    def model(x, y=None):
        b = numpyro.sample("b", dist.Normal().expand(x.shape[1:]))
        numpyro.sample("y", outcome(x @ b), obs=y)

    post = jb.fit(model, {"x": x, "y": y})
    with mock.patch.object(predictor, "solve", wraps=predictor.solve) as solve:
        table = post.predict({"x": new}).summary()
    assert solve.call_count <= most_fits
    return table


@pytest.mark.parametrize(
    ("d", "outcome", "transform"),
    [
        (1, lambda m: Bare(dist.Normal(1e6 + 50 * m, 50 * NOISE)), lambda z: 1e6 + 50 * z),
        (4, lambda m: Bare(dist.Normal(m, NOISE)), lambda z: z),
        (2, through(transforms.SigmoidTransform()), special.expit),
        (
            2,
            through(transforms.ExpTransform(), transforms.AffineTransform(3, -2)),
            lambda z: 3 - 2 * np.exp(z),
        ),
    ],
    ids=["far from zero", "real", "interval", "bounded above"],
)
def test_a_transformed_normal_prediction_has_its_closed_form(d, outcome, transform):
    rng = np.random.default_rng(d)
    x, new = rng.normal(size=(15, d)), rng.normal(size=(9, d))
    z = rng.normal(x @ np.full(d, 0.4), NOISE)
    table = table_of(outcome, x, transform(z), new)

    covariance = np.linalg.inv(np.eye(d) + x.T @ x / NOISE**2)
    centre = (new @ covariance @ x.T @ z / NOISE**2)[:, None]
    spread = np.sqrt(NOISE**2 + (new @ covariance * new).sum(axis=1))[:, None]
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    values, weights = transform(centre + spread * nodes), weights / weights.sum()
    mean = values @ weights
    sd = np.sqrt((values - mean[:, None]) ** 2 @ weights)
    quantiles = np.sort(transform(centre + spread * stats.norm.ppf(LEVELS)), axis=1)
    gaps = np.abs(table.to_numpy() - np.column_stack([mean, sd, quantiles])) / sd[:, None]
    assert gaps[:, :2].max() <= table.attrs["error"] < 7e-3
    assert gaps[:, 2:].max() <= 10 * table.attrs["error"]


@pytest.mark.parametrize("noise", [dist.Laplace, lambda m, s: dist.StudentT(4, m, s)])
def test_a_kink_or_a_heavy_tail_agrees_with_the_family_that_has_a_cdf(noise):
    rng = np.random.default_rng(0)
    x, new = rng.normal(size=(12, 1)), rng.normal(size=(8, 1))
    y = rng.normal(x[:, 0], NOISE)
    found = table_of(lambda m: Bare(noise(m, NOISE)), x, y, new)
    exact = table_of(lambda m: noise(m, NOISE), x, y, new)
    gaps = (found - exact).abs().div(exact["sd"], axis=0).to_numpy()
    assert gaps[:, :2].max() <= found.attrs["error"] + exact.attrs["error"]
    assert gaps[:, 2:].max() <= 10 * found.attrs["error"]


def test_an_outcome_with_no_variance_is_given_none():
    x = np.linspace(-1, 1, 8)[:, None]
    table = table_of(lambda m: Bare(dist.StudentT(1.9, m, NOISE)), x, x[:, 0], x / 2, 8)
    assert (table["sd"] == np.inf).all()


@pytest.mark.parametrize(
    ("prior", "rows", "finite"),
    [
        (dist.HalfCauchy(1.0), 40, [False, False]),
        (dist.HalfCauchy(1.0), 2000, [False, False]),
        (dist.HalfNormal(0.7), 40, [True, False]),
        (dist.HalfNormal(0.4), 40, [True, True]),
    ],
)
def test_moments_that_extreme_parameters_take_away_are_infinite(prior, rows, finite):
    """The k-th is a multiple of E[exp(k² s² / 2)], whose divergence no sample shows."""

    def model(x, y=None):
        base = dist.Normal(x, numpyro.sample("s", prior))
        numpyro.sample("y", dist.TransformedDistribution(base, transforms.ExpTransform()), obs=y)

    x = np.linspace(-1, 1, rows)
    post = jb.fit(model, {"x": x, "y": np.exp(x + 0.2 * np.sin(40 * x))})
    prediction = post.predict({"x": x[:8] / 2})
    table, one = prediction.summary(), prediction["y[0]"]
    assert ((table[["mean", "sd"]] < np.inf) == finite).all(axis=None)
    assert [one.mean() < np.inf, one.std() < np.inf] == finite
    assert table["50%"].to_numpy() == pytest.approx(np.exp(x[:8] / 2), rel=1e-3)


def test_a_faint_narrow_mode_far_away_is_not_dropped():
    def outcome(m):
        parts = [dist.Normal(m, NOISE), dist.Normal(m + 47.0, NOISE)]
        return dist.MixtureGeneral(dist.Categorical(np.array([0.999, 0.001])), parts)

    x = np.linspace(-1, 1, 8)[:, None]
    table = table_of(lambda m: Bare(outcome(m)), x, x[:, 0], x / 2, 8)
    variance = NOISE**2 + (x[:, 0] / 2) ** 2 / (1 + (x**2).sum() / NOISE**2) + 0.999e-3 * 47**2
    assert table["sd"].to_numpy() == pytest.approx(np.sqrt(variance), rel=7e-3)


def test_a_heavy_tail_in_the_log_of_a_scale_takes_the_mean_of_one_outcome_away():
    """It is a multiple of E[exp(s)], and the posterior of s falls only like a power."""

    def model(y=None, z=None):
        s = numpyro.sample("s", dist.StudentT(3))
        numpyro.sample("y", dist.StudentT(4, s, 0.2).expand([40]), obs=y)
        numpyro.sample("z", dist.FoldedDistribution(dist.Normal(0, jnp.exp(s))), obs=z)

    post = jb.fit(model, {"y": 0.2 * np.sin(40 * np.linspace(-1, 1, 40)), "z": 1.2})
    assert post.predict({})["z"].mean() == np.inf
