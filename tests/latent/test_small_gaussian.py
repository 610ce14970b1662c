"""Questions about small regressions, whose coefficients are integrated exactly.

Under flat priors and 1 / sigma, every coefficient and prediction is Student's t.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, sample
from scipy import stats

import jaxbayes as jb


def regression(x, y=None):
    beta = sample("beta", jb.dist.Flat(shape=(3,)))
    sample("y", dist.Normal(x @ beta, sample("sigma", jb.dist.ScalePrior())), obs=y)


def rows(n):
    rng = np.random.default_rng(n)
    x = np.column_stack([np.ones(n), np.arange(n), rng.normal(size=n)])
    return x, rng.normal(x @ [1, 0.1, -1], 0.3)


def student(x, y, at, noise):
    best, (squares,), *_ = np.linalg.lstsq(x, y)
    freedom, leverage = len(y) - len(at), at @ np.linalg.solve(x.T @ x, at)
    return stats.t(freedom, at @ best, np.sqrt(squares / freedom * (noise + leverage)))


@pytest.mark.parametrize("origin", [738_000, 2e7])
def test_an_uncentred_predictor_changes_no_prediction(origin):
    (x, y), new, shift = rows(30), np.array([1, 40, 0.0]), np.array([0, origin, 0])
    post = jb.fit(regression, {"x": x + shift, "y": y})
    predicted = post.predict({"x": [new + shift]})["y[0]"]
    assert predicted.interval(0.95) == pytest.approx(student(x, y, new, 1).interval(0.95), abs=1e-3)
    apart = [student(np.delete(x, i, 0), np.delete(y, i), x[i], 1).logpdf(y[i]) for i in range(30)]
    np.testing.assert_allclose(post.loo().pointwise, apart, atol=6e-3)


@pytest.mark.parametrize("n", [4, 5, 6])
def test_few_rows_leave_a_coefficient_the_moments_of_its_t(n):
    x, y = rows(n)
    slope, exact = jb.fit(regression, {"x": x, "y": y})["beta[1]"], student(x, y, np.eye(3)[1], 0)
    expected = (exact.mean(), exact.std()) if n > 4 else (np.nan, np.nan)
    np.testing.assert_allclose([slope.mean(), slope.std()], expected, rtol=1e-4)


def test_an_event_on_a_coefficient_and_the_noise():
    x, y = rows(15)
    best, (squares,), *_ = np.linalg.lstsq(x, y)
    post, bound = jb.fit(regression, {"x": x, "y": y}), np.sqrt(squares / stats.chi2.isf(0.2, 12))
    chance = post.prob(lambda beta, sigma: (beta[1] > best[1]) & (sigma < bound))
    assert chance == pytest.approx(0.1, abs=1e-3)


@pytest.mark.slow
def test_an_event_on_an_effect_and_a_hyperparameter_of_another_scale():
    def model():
        sample("w", dist.MultivariateNormal(np.zeros(15), np.eye(15) + 1))
        sample("small", dist.HalfNormal(1e-3))

    post, large = jb.fit(model), 2 * stats.norm.sf(1)
    one = post.prob(lambda w, small: (w[0] > 1) & (small > 1e-3))
    two = post.prob(lambda w, small: (w[0] > 0) & (w[1] > 0) & (small > 1e-3))
    every = post.prob(lambda w, small: (w.sum() > 0) & (small > 1e-3))
    assert [one, two] == pytest.approx([stats.norm.sf(0.5**0.5) * large, large / 3], abs=1.5e-3)
    either = post.prob(lambda w, small: (jnp.abs(w[0] - w[1]) < 0.05) | (small > 2.5e-3))
    near, beyond = 2 * stats.norm.cdf(0.05 / 2**0.5) - 1, 2 * stats.norm.sf(2.5)
    assert either == pytest.approx(near + beyond - near * beyond, abs=1e-3)
    assert every == pytest.approx(large / 2, abs=3e-3)


def test_a_guard_against_an_exact_zero_is_no_rare_branch():
    x, y = rows(20)
    post = jb.fit(regression, {"x": x, "y": y})
    guarded = post.derive(lambda beta: jnp.hypot(beta[0], beta[2]))
    plain = post.derive(lambda beta: jnp.sqrt(beta[0] ** 2 + beta[2] ** 2))
    assert guarded.mean() == pytest.approx(plain.mean(), abs=3e-3 * plain.std())


def test_a_covariance_with_heavy_tails():
    x, y = rows(7)
    squares = np.linalg.lstsq(x, y)[1][0]
    covariance = jb.fit(regression, {"x": x, "y": y}).cov().to_numpy()[:3, :3]
    np.testing.assert_allclose(covariance, squares / 2 * np.linalg.inv(x.T @ x), rtol=2e-3)


@pytest.mark.parametrize("columns", [3, 20])
def test_a_lognormal_prediction_has_no_sd_under_a_half_normal_noise(columns):
    def model(x, y=None):
        beta = sample("beta", dist.Normal().expand([columns]))
        sample("y", dist.LogNormal(x @ beta, sample("sigma", dist.HalfNormal(1))), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, columns)) / columns
    post = jb.fit(model, {"x": x, "y": rng.lognormal(0, 0.3, 40)})
    predicted = post.predict({"x": x[:1]})["y[0]"]
    assert np.isfinite(predicted.mean())
    assert predicted.std() == np.inf


def test_a_prior_alone_whose_noise_is_flat_is_improper():
    def model(y=None):
        a = sample("a", jb.dist.Flat(shape=(3,)))
        factor("sum", -(a.sum() ** 2))
        sample("y", dist.Normal(a[np.arange(6) % 3], jnp.exp(sample("s", jb.dist.Flat()))), obs=y)

    with pytest.raises(jb.ImproperPosteriorError):
        jb.prior(model, {"y": np.arange(6.0)}).summary()


def test_a_column_of_zeros_under_a_flat_prior_is_named():
    x, y = rows(10)
    with pytest.raises(jb.ImproperPosteriorError, match=r"'beta\[2\]'"):
        jb.fit(regression, {"x": x * [1, 1, 0], "y": y})


@pytest.mark.parametrize(
    ("count", "columns", "leverage"), [(40, 20, 1), (40, 20, 30), (12, 3, 1), (30, 2, 300)]
)
def test_the_far_tail_of_a_prediction_keeps_its_digits(count, columns, leverage):
    def model(x, y=None):
        beta = sample("beta", jb.dist.Flat(shape=(columns,)))
        sample("y", dist.Normal(x @ beta, sample("sigma", jb.dist.ScalePrior())), obs=y)

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(count, columns)), rng.normal(size=count)
    new = leverage * rng.normal(size=columns)
    predicted = jb.fit(model, {"x": x, "y": y}).predict({"x": [new]})["y[0]"]
    exact, tails = student(x, y, new, 1), np.array([1e-4, 1e-7, 1e-12])
    np.testing.assert_allclose(predicted.sf(exact.isf(tails)), tails, rtol=5e-3)
    np.testing.assert_allclose(predicted.cdf(exact.ppf(tails)), tails, rtol=5e-3)
    at = exact.isf(tails[:2])
    np.testing.assert_allclose(predicted.pdf(at), exact.pdf(at), rtol=5e-3)


@pytest.mark.parametrize("power", [0.5, -0.5], ids=["variance", "precision"])
def test_the_exponential_of_a_students_t_has_no_mean(power):
    def model(x, y):
        prior = dist.InverseGamma(1.0, 1.0) if power > 0 else dist.Gamma(1.0, 1.0)
        sd = sample("v", prior) ** power
        sample("y", dist.Normal(x @ sample("b", dist.Normal(0, 3 * sd).expand([3])), sd), obs=y)

    x, y = rows(8)
    assert jb.fit(model, {"x": x, "y": y}).derive(lambda b: jnp.exp(b[0] / 10)).mean() == np.inf


@pytest.mark.parametrize("count", [8, 30])
def test_a_table_of_many_predictions_has_three_digits(count):
    (x, y), new = rows(count), np.random.default_rng(1).normal(size=(12, 3))
    table = jb.fit(regression, {"x": x, "y": y}).predict({"x": new}).summary()
    for got, at in zip(table.to_numpy(), new):
        exact = student(x, y, at, 1)
        want = [exact.mean(), exact.std(), *exact.ppf([0.025, 0.5, 0.975])]
        np.testing.assert_allclose(got, want, atol=5e-3 * exact.std())


def test_too_many_values_are_not_drawn():
    x, y = rows(8)
    post = jb.fit(regression, {"x": x, "y": y})
    with pytest.raises(jb.JaxBayesError, match="250,000,000 for draws of 4 values"):
        post.sample(10**9, seed=0)
    with pytest.raises(jb.JaxBayesError, match="for draws of 8 values"):
        post.predict().sample(2 * 10**8, seed=0)


def test_a_table_of_narrow_noise_does_not_step_with_the_outer_nodes():
    def model(x, gain, y=None, reading=None):
        beta = sample("beta", jb.dist.Flat(shape=(3,)))
        sigma = sample("sigma", jb.dist.ScalePrior())
        sample("y", dist.Normal(x @ beta, sigma), obs=y)
        sample("reading", dist.Normal(gain * sigma, 1e-3), obs=reading)

    (x, y), gain = rows(30), np.linspace(1, 2, 8)
    post = jb.fit(model, {"x": x, "y": y, "gain": np.zeros(8), "reading": np.zeros(8)})
    table = post.predict({"gain": gain}).summary().loc["reading[0]":]
    variance = stats.invgamma(27 / 2, scale=np.linalg.lstsq(x, y)[1][0] / 2)
    exact = np.outer(gain, variance.ppf([0.025, 0.5, 0.975]) ** 0.5)
    off = (table[["2.5%", "50%", "97.5%"]].to_numpy() - exact) / table[["sd"]].to_numpy()
    assert np.abs(off).max() < 1e-2


def test_a_table_under_three_hyperparameters_is_that_of_the_closed_form():
    def model(x, group, y=None):
        beta = sample("beta", jb.dist.Flat(shape=(3,)))
        sigma = sample("sigma", jb.dist.ScalePrior().expand([3]))
        sample("y", dist.Normal(beta[group] * x, sigma[group]), obs=y)

    rng, group = np.random.default_rng(0), np.arange(45) % 3
    x, y, new = rng.normal(size=45), rng.normal(size=45), np.linspace(-2, 2, 9)
    post = jb.fit(model, {"x": x, "group": group, "y": y})
    assert "3 hyperparameters" in post.method
    table = post.predict({"x": new, "group": group[:9]}).summary()
    for got, at, rows_of_group in zip(table.to_numpy(), new, group[:9, None] == group):
        exact = student(x[rows_of_group, None], y[rows_of_group], at[None], 1)
        want = [exact.mean(), exact.std(), *exact.ppf([0.025, 0.5, 0.975])]
        np.testing.assert_allclose(got, want, atol=1e-2 * exact.std())
