"""A guessing rate plus its complement times a saturated curve is 1, whatever the rounding."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxbayes as jb


def guessing(curve, n, y=None):
    guess = numpyro.sample("guess", dist.Beta(2, 8))
    numpyro.sample("y", dist.Binomial(n, guess + (1 - guess) * curve), obs=y)


def by_simplex(curve, n, y=None):
    weights = numpyro.sample("w", dist.Dirichlet(np.array([2.0, 3, 5])))
    numpyro.deterministic("guess", weights[0])
    numpyro.sample(
        "y", dist.Binomial(n, jnp.stack([1 + 0 * curve, curve, curve], -1) @ weights), obs=y
    )


@pytest.mark.parametrize("model", [guessing, by_simplex])
def test_saturated_rows_leave_the_conjugate_posterior_and_are_predicted(model):
    post = jb.fit(model, {"curve": np.array([0.0, 1.0]), "n": 20, "y": np.array([3, 20])})
    exact = stats.beta(5, 25)
    assert post.log_evidence == pytest.approx(stats.betabinom(20, 2, 8).logpmf(3), abs=1e-6)
    assert post["guess"].std() == pytest.approx(exact.std(), rel=1e-5)
    prediction = post.predict({"curve": np.array([1.0, 0.0]), "n": 500})
    assert prediction["y[0]"].sf(499) == pytest.approx(1, abs=1e-6)
    assert prediction.summary().loc[["y[0]", "y[1]"], "mean"].tolist() == pytest.approx(
        [500, 500 * exact.mean()], rel=1e-5
    )
    assert (prediction.sample(2000, seed=0)["y"][:, 0] == 500).all()


@pytest.mark.parametrize(
    ("outcome", "failure"),
    [
        (lambda p: dist.Categorical(jnp.stack([p, 1 - p], -1)), 1),
        (lambda p: dist.Binomial(1, 1 - p), 1),
        (lambda p: dist.ZeroInflatedPoisson(p, 40.0), 40),
    ],
)
def test_nor_does_its_complement_fall_below_zero(outcome, failure):
    def model(curve, y):
        guess = numpyro.sample("guess", dist.Beta(2, 8))
        numpyro.sample("y", outcome(guess + (1 - guess) * curve), obs=y)

    data = {"curve": np.array([0.0, 0, 0, 1, 1]), "y": failure * np.array([0, 1, 1, 0, 0])}
    assert jb.fit(model, data)["guess"].std() == pytest.approx(stats.beta(3, 10).std(), rel=1e-6)


def test_a_failure_far_up_the_curve_keeps_its_digits():
    """Its probability, (1 - guess) exp(-60), is far below the rounding of 1."""

    def model(x, y):
        guess = numpyro.sample("guess", dist.Beta(2, 8))
        curve = 1 / (1 + jnp.exp(-x - numpyro.sample("shift", dist.Normal())))
        numpyro.sample("y", dist.Bernoulli(guess + (1 - guess) * curve), obs=y)

    post = jb.fit(model, {"x": 60.0, "y": 0})
    assert post.log_evidence == pytest.approx(np.log(0.8) - 60 + 0.5, abs=1e-6)


def test_a_probability_that_is_really_above_one_is_still_refused():
    post = jb.fit(guessing, {"curve": 0.0, "n": 20, "y": 3})
    with pytest.raises(jb.errors.JaxBayesError, match="invalid arguments"):
        post.predict({"curve": 1 + 1e-9, "n": 20}).summary()
