"""Predicted moments under a log link, which draw on the far tails of a weak posterior."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.special import gammaln, psi

import jaxbayes as jb
from jaxbayes._inference.predictive_mixture import PredictiveMixtures
from jaxbayes._rules.qmc import rule

SHAPES = np.array([3.0, 4.0, 2.5, 5.0, 3.5])
NEW = np.random.default_rng(0).uniform(0.3, 1.6, (12, len(SHAPES)))


def counts(x=NEW[:1], y=None):
    """The rate is a product of powers of gamma variables, whose moments are known."""
    logs = jnp.log(numpyro.sample("g", dist.Gamma(SHAPES, SHAPES)))
    numpyro.sample("y", dist.Poisson(jnp.exp(2 * x @ logs)), obs=y)


def moment(powers):
    return np.exp((gammaln(SHAPES + powers) - gammaln(SHAPES) - powers * np.log(SHAPES)).sum(-1))


@pytest.fixture(scope="module")
def prior():
    with mock.patch("jaxbayes._solver.structure.scalar_groups", lambda *_: None):
        return jb.prior(counts, {"x": NEW[:1], "y": np.ones(1, int)})


@pytest.fixture
def tilted(monkeypatch):
    """The results of each tilted integral."""
    results, tilted_mean = [], rule.tilted_mean

    def noted(*arguments):
        results.append(tilted_mean(*arguments))
        return results[-1]

    monkeypatch.setattr(rule, "tilted_mean", noted)
    return results


@pytest.mark.slow
def test_each_row_of_a_table_has_its_moments_within_the_stated_error(prior, tilted):
    table = prior.predict({"x": NEW}).summary()
    mean = moment(2 * NEW)
    sd = np.sqrt(mean + moment(4 * NEW) - mean**2)

    assert len(tilted) >= len(NEW) and all(tilted) and table.attrs["error"] < 1e-2
    assert (
        np.abs(table[["mean", "sd"]].to_numpy().T - [mean, sd]) < table.attrs["error"] * sd
    ).all()


def test_a_steep_mean_keeps_its_sign(prior, tilted):
    """The mean of g**p log(g) is the derivative of that of g**p."""
    power = 6.0
    found = prior.expect(lambda g: -(g**power).prod() * jnp.log(g[0]))
    exact = -moment(power) * (psi(SHAPES[0] + power) - np.log(SHAPES[0]))

    assert tilted and found == pytest.approx(exact, rel=4e-3)


def test_moments_that_cannot_be_found_leave_the_quantiles_of_a_table(prior, monkeypatch):
    moments = PredictiveMixtures.moments

    def spoilt(self, members):
        mean, sd, error = moments(self, members)
        return mean, sd, np.where(members == 2, 0.3, error)

    monkeypatch.setattr(PredictiveMixtures, "moments", spoilt)
    with pytest.warns(UserWarning, match="The table has nan for 'y'"):
        table = prior.predict({"x": NEW / 2}).summary()

    assert table.columns[table.isna().any()].tolist() == ["mean", "sd"]
    assert table.index[table["sd"].isna()].tolist() == ["y[2]"]
    assert table.attrs["error"] < 1e-2
