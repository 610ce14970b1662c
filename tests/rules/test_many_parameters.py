"""Posteriors of 4 to 12 parameters, against closed forms."""

import itertools
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import assert_matches
from numpyro.distributions import constraints
from scipy import integrate, special, stats
from threadpoolctl import threadpool_info

import jaxbayes as jb

AIM = 1e-3
LEVELS = np.array([0.025, 0.5, 0.975])


agrees = partial(assert_matches, aim=AIM)


def regression(x, y):
    beta = numpyro.sample("beta", jb.dist.Flat(shape=(x.shape[1],)))
    sigma = numpyro.sample("sigma", jb.dist.ScalePrior())
    numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def table(rows, columns=4):
    rng = np.random.default_rng(rows)
    x = rng.normal(1.0, 1.0, (rows, columns))
    return {"x": x, "y": rng.normal(x[:, 0] - x[:, 1], 2.0)}


def contrast(data, weights):
    """The exact Student t posterior of a combination of the coefficients."""
    x, y = data["x"], data["y"]
    estimate, (squares,), *_ = np.linalg.lstsq(x, y)
    freedom = len(y) - x.shape[1]
    scale = np.sqrt(squares / freedom * weights @ np.linalg.solve(x.T @ x, weights))
    return stats.t(freedom, weights @ estimate, scale)


@pytest.fixture(scope="module")
def post():
    return jb.fit(regression, table(24))


@pytest.mark.parametrize("freedom", [1, 2, 3, 20])
def test_student_tails_have_the_moments_that_exist(freedom):
    data = table(4 + freedom)
    fitted = jb.fit(regression, data)
    x, squares = data["x"], np.linalg.lstsq(data["x"], data["y"])[1][0]
    evidence = special.gammaln(freedom / 2) - freedom / 2 * np.log(np.pi * squares) - np.log(2)

    assert fitted.error <= AIM
    assert fitted.log_evidence == pytest.approx(
        evidence - np.linalg.slogdet(x.T @ x)[1] / 2, abs=AIM
    )
    agrees(fitted["beta[2]"], contrast(data, np.eye(4)[2]))


def test_a_derived_distribution_is_smooth_and_right(post):
    exact = contrast(table(24), np.array([1.0, -2.0, 0.0, 0.5]))
    marginal = post.derive(lambda beta: beta[0] - 2 * beta[1] + beta[3] / 2)
    x = exact.ppf(np.linspace(0.02, 0.98, 49))

    agrees(marginal, exact)
    assert marginal.cdf(x) == pytest.approx(exact.cdf(x), abs=3 * AIM)
    assert marginal.pdf(x) == pytest.approx(exact.pdf(x), rel=0.03)
    assert marginal.cdf(marginal.ppf(LEVELS)) == pytest.approx(LEVELS, abs=1e-9)
    assert np.ravel(marginal.hdi(0.9)) == pytest.approx(exact.interval(0.9), abs=0.03 * exact.std())


def test_a_distribution_knows_the_ends_of_its_support(post):
    assert list(post["sigma"].ppf([0.0, 1.0])) == [0, np.inf]
    assert list(post["beta[0]"].ppf([0.0, 1.0])) == [-np.inf, np.inf]


def test_a_distribution_may_have_an_atom(post):
    exact = contrast(table(24), np.eye(4)[0])
    cut = exact.ppf(0.3)
    marginal = post.derive(lambda beta: jnp.maximum(beta[0], cut))

    assert marginal.cdf([cut - 1e-6, cut + 1e-6]) == pytest.approx([0, 0.3], abs=3 * AIM)
    assert marginal.ppf([0.2, 0.8]) == pytest.approx(
        [cut, exact.ppf(0.8)], abs=10 * AIM * exact.std()
    )


@pytest.mark.parametrize("chance", [0.3, 1e-3, 1e-12])
def test_rare_events_keep_their_digits(post, chance):
    level = contrast(table(24), np.array([1.0, 1.0, 0.0, 0.0])).isf(chance)
    assert post.prob(lambda beta: beta[0] + beta[1] > level) == pytest.approx(chance, rel=1e-2)


def test_an_impossible_event_has_no_probability(post):
    assert post.prob(lambda sigma: sigma < 0) == 0


def test_an_expectation_follows_a_steep_tail(post):
    squares = np.linalg.lstsq(*table(24).values())[1][0]
    exact = stats.invgamma(10, scale=squares / 2).moment(8)
    assert post.expect(lambda sigma: sigma**16) == pytest.approx(exact, rel=3 * AIM)
    assert post.expect(lambda sigma: sigma**22) == np.inf


def test_a_ratio_has_no_mean(post):
    assert not np.isfinite(post.derive(lambda beta: beta[0] / beta[2]).mean())


def test_draws_are_independent_and_exact(post):
    draws = post.sample(20_000, seed=1)["beta"][:, 1]

    assert len(np.unique(draws)) == len(draws)
    assert stats.kstest(draws, contrast(table(24), np.eye(4)[1]).cdf).pvalue > 0.01
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 4 / np.sqrt(len(draws))


def test_the_nodes_are_the_posterior(post):
    weights = np.exp(post.grid.log_weights)
    assert weights.sum() == pytest.approx(1)
    assert weights @ post.grid.nodes["sigma"] == pytest.approx(post["sigma"].mean(), rel=1e-9)


def test_answers_repeat_and_survive_pickling(post):
    threads = threadpool_info()
    for other in (jb.fit(regression, table(24)), pickle.loads(pickle.dumps(post))):
        assert other.log_evidence == post.log_evidence
        assert other["beta[3]"].interval(0.9) == post["beta[3]"].interval(0.9)
    assert threadpool_info() == threads


def test_a_tolerance_is_met():
    data = table(40)
    fitted, exact = jb.fit(regression, data, tol=2e-4), contrast(data, np.eye(4)[0])

    assert fitted.error <= 2e-4
    assert fitted["beta[0]"].std() == pytest.approx(exact.std(), rel=2e-4)


def test_a_simplex_with_poles():
    prior, counts = np.full(5, 0.4), np.array([9, 0, 3, 0, 1])

    def model():
        share = numpyro.sample("share", dist.Dirichlet(prior))
        numpyro.sample("counts", dist.Multinomial(13, share), obs=counts)

    fitted = jb.fit(model)
    exact = stats.dirichlet_multinomial.logpmf(counts, prior, 13)
    assert fitted.log_evidence == pytest.approx(exact, abs=AIM)
    for k in (0, 1):
        agrees(fitted[f"share[{k}]"], stats.beta(0.4 + counts[k], 14.6 - counts[k]))


def test_a_pole_over_hundreds_of_decades_keeps_its_mean():
    def model():
        x = numpyro.sample("x", dist.MultivariateNormal(jnp.zeros(3), 0.5 + jnp.eye(3)))
        numpyro.sample("rate", dist.Gamma(0.002, 1.0))
        numpyro.sample("last", dist.Normal(x.sum(), 1.0))

    rate = jb.fit(model, tol=1e-2)["rate"]
    assert rate.mean() == pytest.approx(0.002, abs=1e-2 * np.sqrt(0.002))


def test_a_correlation_factor():
    fitted = jb.fit(lambda: numpyro.sample("factor", dist.LKJCholesky(4, 2.0)))
    agrees(fitted.derive(lambda factor: factor[2] @ factor[3]), stats.beta(3, 3, -1, 2))


def test_an_ordered_vector():
    def model():
        x = numpyro.sample("x", jb.dist.Flat(constraints.ordered_vector, (4,)))
        numpyro.factor("prior", dist.Normal().log_prob(x).sum())

    fitted = jb.fit(model)
    assert fitted.log_evidence == pytest.approx(-np.log(24), abs=AIM)
    assert fitted["x[3]"].ppf(LEVELS) == pytest.approx(special.ndtri(LEVELS**0.25), abs=7 * AIM)


def test_a_thin_curved_ridge_from_a_scan():
    def model():
        a = numpyro.sample("a", dist.Normal())
        x = numpyro.sample("x", jb.dist.Flat(shape=(4,)))

        def step(before, value):
            return value, dist.Normal(0.5 * before, 0.1).log_prob(value)

        numpyro.factor("path", jax.lax.scan(step, a * a, x)[1].sum())

    fitted = jb.fit(model)
    assert fitted.log_evidence == pytest.approx(0, abs=AIM)
    assert fitted["x[0]"].std() == pytest.approx(np.sqrt(0.51), rel=AIM)
    agrees(fitted["a"], stats.norm())


def test_hard_edges():
    y = np.random.default_rng(0).uniform(0, [1, 10, 100, 1000], (9, 4))

    def model():
        top = numpyro.sample("top", dist.Pareto(0.01, 1.0).expand([4]).to_event(1))
        numpyro.sample("y", dist.Uniform(0.0, top), obs=y)

    top, exact = jb.fit(model)["top[2]"], stats.pareto(10, scale=y[:, 2].max())
    agrees(top, exact)
    assert top.ppf(0.0) == pytest.approx(y[:, 2].max(), abs=AIM * exact.std())


def test_switched_labels_share_the_evidence():
    y = np.random.default_rng(0).normal(np.repeat([-9.0, 0.0, 12.0], [12, 20, 30]), 1.0)

    def model():
        mean = numpyro.sample("mean", dist.Normal(0.0, 10.0).expand([3]).to_event(1))
        share = numpyro.sample("share", dist.Dirichlet(np.ones(3)))
        mixture = dist.MixtureSameFamily(dist.Categorical(share), dist.Normal(mean, 1.0))
        numpyro.sample("y", mixture, obs=y)

    # The clusters are so far apart that each point's label is certain, up to the 3! namings.
    exact = np.log(6 * 2) + special.gammaln([13, 21, 31]).sum() - special.gammaln(65)
    for part in np.split(y, [12, 32]):
        exact += stats.multivariate_normal.logpdf(part, cov=np.eye(len(part)) + 100)
    fitted = jb.fit(model)
    assert fitted.log_evidence == pytest.approx(exact, abs=AIM)
    assert fitted["mean[1]"].cdf([-4.0, 6.0]) == pytest.approx([1 / 3, 2 / 3], abs=AIM)
    assert len(fitted["mean[1]"].hdi(0.9)) == 3


@pytest.mark.parametrize("written_as", ["distribution", "factor"])
def test_a_narrow_component_inside_a_broad_one(written_as):
    centres = np.array([np.zeros(5), [1.1, 0.0, -2.3, 0.6, 1.7]])
    parts = dist.MultivariateNormal(centres, np.array([4.0, 1e-4])[:, None, None] * np.eye(5))

    def model():
        if written_as == "distribution":
            numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(np.ones(2) / 2), parts))
        else:
            x = numpyro.sample("x", jb.dist.Flat(shape=(5,)))
            logs = [dist.Normal(at, sd).log_prob(x).sum() for at, sd in zip(centres, [2.0, 0.01])]
            numpyro.factor("mixture", jnp.logaddexp(*logs) - np.log(2))

    fitted = jb.fit(model)
    assert fitted.log_evidence == pytest.approx(0, abs=AIM)
    assert fitted["x[2]"].mean() == pytest.approx(-1.15, abs=AIM * fitted["x[2]"].std())


def test_a_faint_plateau_takes_away_a_mean():
    def model():
        rate = numpyro.sample("rate", dist.HalfCauchy(1.0))
        numpyro.sample("rest", dist.MultivariateNormal(jnp.zeros(3), 0.5 + jnp.eye(3)))
        numpyro.sample("y", dist.Normal(1 / (1 + rate), 0.12), obs=0.5)

    assert jb.fit(model)["rate"].mean() == np.inf


def test_the_neck_of_a_funnel_is_not_lost():
    y, shape = np.array([0.3, -0.5, 0.4, 0.9, -0.1]), 0.5 + 0.5 * np.eye(5)

    def model():
        spread = numpyro.sample("spread", dist.Exponential(2.0))
        factor = spread * np.linalg.cholesky(shape)
        level = numpyro.sample("level", dist.MultivariateNormal(np.zeros(5), scale_tril=factor))
        numpyro.sample("y", dist.Normal(level, 1.0), obs=y)

    spread = np.linspace(0, 8, 801)
    mass = [stats.multivariate_normal.pdf(y, cov=np.eye(5) + s * s * shape) for s in spread]
    mass = mass * stats.expon.pdf(spread, scale=0.5)
    evidence, first = integrate.simpson([mass, mass * spread], x=spread)
    fitted = jb.fit(model)
    assert fitted.log_evidence == pytest.approx(np.log(evidence), abs=AIM)
    marginal = fitted["spread"]
    assert marginal.mean() == pytest.approx(first / evidence, abs=AIM * marginal.std())


def test_points_are_scattered_where_a_product_rule_gives_up(monkeypatch):
    refusal = jb.AccuracyError("Not traced.")
    monkeypatch.setattr("jaxbayes._rules.trapezoid.rule.solve", lambda *_: [])
    monkeypatch.setattr("jaxbayes._rules.adaptive.rule.solve", lambda *_, **__: [(0, refusal)])
    data = table(20, columns=2)
    fitted = jb.fit(regression, data)

    assert 1e-6 < fitted.error <= AIM
    agrees(fitted["beta[0]"], contrast(data, np.eye(2)[0]))
    with pytest.raises(jb.AccuracyError, match="Not traced"):
        jb.fit(regression, data, tol=1e-6)


def test_switches_among_continuous_parameters():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(25, 4))
    y = rng.normal(x @ [1.0, 0.0, 0.4, 0.0], 1.0)

    def model():
        on = numpyro.sample("on", dist.Bernoulli(0.5).expand([2]).to_event(1))
        beta = numpyro.sample("beta", dist.Normal().expand([4]).to_event(1))
        numpyro.sample("y", dist.Normal(x @ (beta * jnp.append(jnp.ones(2), on)), 1.0), obs=y)

    choices = np.array(list(itertools.product([1], [1], [0, 1], [0, 1])))
    logs = [stats.multivariate_normal.logpdf(y, cov=np.eye(25) + x * on @ x.T) for on in choices]
    fitted = jb.fit(model)
    assert fitted.log_evidence == pytest.approx(special.logsumexp(logs) - np.log(4), abs=AIM)
    assert fitted["on[0]"].pmf(1) == pytest.approx(special.softmax(logs) @ choices[:, 2], abs=AIM)


def test_collinear_columns_are_improper():
    data = table(30)
    data["x"][:, 3] = data["x"][:, 0] - data["x"][:, 1]
    with pytest.raises(jb.ImproperPosteriorError, match=r"beta\[3\]"):
        jb.fit(regression, data)


def test_a_plateau_far_from_the_peak_is_improper():
    def model(y):
        spread = numpyro.sample("spread", jb.dist.ScalePrior())
        effect = numpyro.sample("effect", dist.Normal().expand([4]).to_event(1))
        numpyro.sample("y", dist.Normal(jnp.cumsum(spread * effect), 1.0), obs=y)

    with pytest.raises(jb.ImproperPosteriorError, match="'spread' falls"):
        jb.fit(model, {"y": [2.0, -1.0, 1.5, 3.0]})


def test_separated_classes_are_improper():
    def model(x, y):
        beta = numpyro.sample("beta", jb.dist.Flat(shape=(4,)))
        numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)

    x = np.random.default_rng(0).normal(size=(30, 4))
    with pytest.raises(jb.ImproperPosteriorError, match="beta"):
        jb.fit(model, {"x": x, "y": x.sum(axis=1) > 0})
