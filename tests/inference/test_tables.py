"""A table states its error and meets a tolerance, under each rule, against closed forms."""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxbayes as jb

Q = np.array([0.025, 0.5, 0.975])
NEAR = 6
"""The first new inputs, which lie within the data."""
RULES = {"trapezoid": (2, False), "exactly": (5, False), "quasi-Monte Carlo": (4, True)}


@functools.cache
def regression(rule, rows=14):
    """A fit, new inputs from within the data to far outside, and the predictive Student's t."""
    count, disguised = RULES[rule]

    def model(x, y=None):
        variance = numpyro.sample("variance", dist.InverseGamma(3.0, 2.0))
        b = numpyro.sample("b", dist.Normal(0, 2 * jnp.sqrt(variance)).expand([count]))
        b = jnp.arcsinh(jnp.sinh(b)) if disguised else b
        numpyro.deterministic("gap", b[1] - b[0])
        numpyro.sample("y", dist.Normal(x @ b, jnp.sqrt(variance)), obs=y)

    rng = np.random.default_rng(count)
    x, new = rng.normal(size=(rows, count)), rng.normal(size=(12, count))
    y, new = rng.normal(x.sum(axis=1)), new * np.geomspace(0.1, 12, 12)[:, None]
    shape = np.linalg.inv(x.T @ x + np.eye(count) / 4)
    mean, freedom = shape @ x.T @ y, 6 + rows
    variance = (4 + y @ y - y @ x @ mean) / freedom
    leverage = np.einsum("ij,jk,ik->i", new, shape, new)
    contrast = np.eye(count)[1] - np.eye(count)[0]
    centres = np.append(contrast @ mean, new @ mean)
    scales = np.sqrt(variance * np.append(contrast @ shape @ contrast, 1 + leverage))
    post = jb.fit(model, {"x": x, "y": y})
    assert rule in post.method
    return post, new, stats.t(freedom, centres[:, None], scales[:, None])


def true_error(table, exact):
    rows = table.loc[["gap", *(f"y[{i}]" for i in range(len(table) - 1))]].to_numpy()
    wanted = np.hstack([exact.mean(), exact.std(), exact.ppf(Q)])[: len(rows)]
    return (np.abs(rows - wanted) / wanted[:, 1:2] / [1, 1, 10, 10, 10]).max()


@pytest.mark.parametrize("rule", RULES)
def test_a_table_of_predictions_is_within_the_error_that_it_states(rule):
    post, new, exact = regression(rule)
    table = post.predict({"x": new}).summary()
    assert true_error(table, exact) < min(table.attrs["error"], 1.5e-3)
    assert table.attrs["error"] < 5e-3
    assert table.loc["gap", "2.5%"] == pytest.approx(post["gap"].ppf(0.025), rel=1e-12)


@pytest.mark.parametrize(
    ("rule", "tol"),
    [
        ("trapezoid", 1e-5),
        ("exactly", 1e-5),
        pytest.param("quasi-Monte Carlo", 5e-4, marks=pytest.mark.slow),
    ],
)
def test_a_table_meets_its_own_tolerance(rule, tol):
    post, new, exact = regression(rule)
    table = post.predict({"x": new[:NEAR]}).summary(tol=tol)
    assert true_error(table, exact) < tol
    assert table.attrs["error"] <= tol


def test_every_kind_of_table_takes_a_tolerance():
    def coin(flips, heads=None):
        numpyro.sample(
            "heads", dist.Binomial(flips, numpyro.sample("p", dist.Beta(1, 1))), obs=heads
        )

    data, wanted = {"flips": 9, "heads": 2}, stats.beta(3, 8).ppf(Q)
    post = jb.fit(coin, data, tol=0.01)
    for table in (
        post.summary(tol=1e-10),
        post.band(lambda p, x: p * x, [1.0], tol=1e-10),
        post.derive(lambda p: jnp.array([p, p])).summary(tol=1e-10),
        jb.fit_many(coin, [data, data]).summary(tol=1e-10),
    ):
        np.testing.assert_allclose(table.to_numpy()[0, -3:], wanted, rtol=0, atol=2e-10)
        assert table.attrs["error"] <= 1e-10
    table = (
        jb.average(dict.fromkeys("ab", jb.fit(coin, data))).predict({"flips": 1}).summary(tol=1e-6)
    )
    assert table.loc["heads", "mean"] == pytest.approx(3 / 11, abs=1e-6)
    with pytest.warns(jb.GridWarning):
        coarse = jb.fit(coin, data, grid={"p": (0, 1, 12)})
    with pytest.raises(jb.AccuracyError, match="short of tol=1e-10"):
        coarse.summary(tol=1e-10)
    with pytest.raises(jb.JaxBayesError, match="tol must be a number between 0 and 1"):
        post.summary(tol=2)


def test_a_scalar_site_that_uses_the_new_inputs_is_not_taken_from_the_fit():
    def model(x, y=None):
        b = numpyro.sample("b", dist.Normal(0, 1))
        numpyro.deterministic("at_x", b * x)
        numpyro.sample("y", dist.Normal(b * x, 1), obs=y)

    post = jb.fit(model, {"x": 1.0, "y": 2.0})
    assert post["at_x"].mean() == pytest.approx(1)
    assert post.predict({"x": 3.0}).summary().loc["at_x", "mean"] == pytest.approx(3)


@pytest.mark.parametrize("coupled", [False, True])
def test_a_table_of_twelve_effects_with_no_hyperparameter(coupled):
    def model(x, y=None):
        b = numpyro.sample("b", dist.Normal(0, 1).expand([12]))
        numpyro.sample("y", dist.Normal(x @ b if coupled else x * b, 1), obs=y)

    design = np.tri(12) if coupled else np.eye(12)
    x, y = design if coupled else np.ones(12), np.linspace(-2, 2, 12)
    hat = design @ np.linalg.solve(design.T @ design + np.eye(12), design.T)
    exact = stats.norm((hat @ y)[:, None], np.sqrt(1 + np.diag(hat))[:, None])
    table = jb.fit(model, {"x": x, "y": y}).predict({"x": x}).summary()
    np.testing.assert_allclose(table.iloc[:, 2:], exact.ppf(Q), atol=5e-3)


@pytest.mark.parametrize("groups", [1, 3])
def test_a_table_has_no_sd_where_the_noise_lacks_one_with_the_faintest_probability(groups):
    def model(group, y=None):
        freedom = numpyro.sample("freedom", dist.Gamma(2, 0.1))
        scale = numpyro.sample("scale", dist.HalfNormal(2))
        centre = numpyro.sample("centre", dist.Normal(0, 5).expand([groups]))
        numpyro.sample("y", dist.StudentT(freedom, centre[group], scale), obs=y)

    group, y = np.arange(200) % groups, stats.norm.ppf((np.arange(200) + 0.5) / 200)
    prediction = jb.fit(model, {"group": group, "y": y}).predict({"group": group[:8]})
    assert not np.isfinite(prediction.summary()["sd"]).any()


def test_many_slanted_kinks_stop_at_three_digits_that_hold():
    """The scale is conjugate given the line, which leaves a sum over two axes."""

    def model(x, y=None):
        a, b = numpyro.sample("a", dist.Normal(0, 3)), numpyro.sample("b", dist.Normal(0, 3))
        scale = numpyro.sample("scale", dist.InverseGamma(3, 1))
        numpyro.deterministic("ahead", a + 2 * b)
        numpyro.sample("y", dist.Laplace(a + b * x, scale), obs=y)

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=60), rng.laplace(size=60)
    a, b = np.meshgrid(*[np.linspace(-1.2, 1.2, 601)] * 2)
    misses = sum(np.abs(v - a - b * u) for u, v in zip(x, y))
    weights = ((1 + misses) / 60) ** -63 * np.exp(-(a * a + b * b) / 18)
    mean = np.average(a + 2 * b, weights=weights)
    sd = np.average((a + 2 * b - mean) ** 2, weights=weights) ** 0.5

    post = jb.fit(model, {"x": x, "y": y})
    assert post.error < 1e-3
    assert post.evaluations < 6e6
    assert post["b"].mean() == pytest.approx(
        np.average(b, weights=weights), abs=post.error * post["b"].std()
    )
    table = post.predict({"x": x[:8]}).summary()
    assert table.loc["ahead"].tolist()[:2] == pytest.approx(
        [mean, sd], abs=table.attrs["error"] * sd
    )
