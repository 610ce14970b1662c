"""Hierarchical models against closed forms and plain sums over dense grids."""

import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib.figure import Figure
from numpyro import plate, sample
from scipy import integrate, optimize, special, stats

import jaxbayes as jb
from jaxbayes._model.groups import block

AIM = 1e-4
LEVELS = np.array([0.025, 0.5, 0.975])
TRIALS = {
    "y": np.array([2.1, -0.4, 3.3, 0.9, -1.7, 1.2]),
    "se": np.array([1.5, 1, 2, 0.8, 1.9, 1.1]),
}


class Truth:
    """A posterior on a dense product grid of the shared parameters."""

    def __init__(self, logs, *axes):
        self.log_evidence = special.logsumexp(logs) + sum(np.log(x[1] - x[0]) for x in axes)
        self.weights = special.softmax(logs)

    def mean(self, values):
        return (self.weights * values).sum()

    def moments(self, mean, variance=0.0):
        first = self.mean(mean)
        return first, np.sqrt(self.mean((mean - first) ** 2 + variance))

    def quantiles(self, cdf, low, high):
        return [
            optimize.brentq(lambda x, q: self.mean(cdf(x)) - q, low, high, (q,)) for q in LEVELS
        ]


def check(marginal, moments, quantiles=None, tol=AIM):
    assert (marginal.mean(), marginal.std()) == pytest.approx(moments, abs=tol * moments[1])
    if quantiles is not None:
        assert marginal.ppf(LEVELS) == pytest.approx(quantiles, abs=10 * tol * moments[1])


def centred(se, y=None, spread=1.0):
    mu = sample("mu", dist.Normal(0, 3))
    tau = sample("tau", dist.HalfNormal(spread))
    with plate("trial", len(se)):
        sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau)), se), obs=y)


def noncentred(se, y=None, spread=1.0):
    mu = sample("mu", dist.Normal(0, 3))
    tau = sample("tau", dist.HalfNormal(spread))
    with plate("trial", len(se)):
        theta = numpyro.deterministic("theta", mu + tau * sample("z", dist.Normal()))
        sample("y", dist.Normal(theta, se), obs=y)


class Gaussian(Truth):
    """Given tau, the mean and the effects are jointly normal."""

    def __init__(self, y, se, spread=1.0):
        log_tau = np.log(spread) + np.linspace(-22, 2.5, 2000)
        self.tau = np.exp(log_tau)
        total = se[:, None] ** 2 + self.tau**2
        self.variance = 1 / (1 / 9 + (1 / total).sum(axis=0))
        self.mu = self.variance * (y[:, None] / total).sum(axis=0)
        logs = stats.norm.logpdf(y[:, None], self.mu, np.sqrt(total)).sum(axis=0)
        logs += stats.norm.logpdf(self.mu, 0, 3) + np.log(2 * np.pi * self.variance) / 2
        super().__init__(logs + stats.halfnorm.logpdf(self.tau, 0, spread) + log_tau, log_tau)
        self.y, self.se, self.pooling = y, se, se[:, None] ** 2 / total

    def combination(self, weights, noise=0.0):
        """The conditional mean and variance of a weighted sum of the effects."""
        mean = weights @ (self.pooling * self.mu + (1 - self.pooling) * self.y[:, None])
        own = weights**2 @ self.pooling * self.tau**2
        return mean, own + (weights @ self.pooling) ** 2 * self.variance + noise**2

    def summary(self, mean, variance):
        quantiles = self.quantiles(lambda x: special.ndtr((x - mean) / variance**0.5), -99, 99)
        return self.moments(mean, variance), quantiles


@pytest.fixture(scope="module", params=[centred, noncentred])
def post(request):
    return jb.fit(request.param, TRIALS)


@pytest.fixture(scope="module")
def truth():
    return Gaussian(**TRIALS)


def test_the_funnel_in_either_form(post, truth):
    assert abs(post.log_evidence - truth.log_evidence) <= post.error <= AIM
    check(post["mu"], *truth.summary(truth.mu, truth.variance))
    check(post["tau"], truth.moments(truth.tau))
    check(post["theta[2]"], *truth.summary(*truth.combination(np.eye(6)[2])))
    assert list(post["tau"].ppf([0, 1])) == [0, np.inf]


def test_an_effect_has_a_smooth_density(post, truth):
    mean, variance = truth.combination(np.eye(6)[0])
    x = np.linspace(-1, 3, 9)
    exact = [truth.mean(stats.norm.pdf(each, mean, variance**0.5)) for each in x]
    assert post["theta[0]"].pdf(x) == pytest.approx(exact, rel=5e-3)


def test_a_posterior_that_is_all_neck_has_no_staircase():
    truth = Gaussian(**TRIALS, spread=1e-4)
    post = jb.fit(centred, TRIALS | {"spread": 1e-4})
    check(post["theta[1]"], *truth.summary(*truth.combination(np.eye(6)[1])))


@pytest.mark.parametrize("seed", [3, 8, 9, 20])
def test_random_funnels_are_within_their_own_error(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.choice([2, 3, 5, 12, 40]))
    se = np.exp(rng.normal(rng.normal(-0.5, 1.2), 0.7, count))
    spread = float(np.exp(rng.normal(0, 1.3)))
    y = rng.normal(rng.normal(1, spread * rng.choice([0, 1]), count), se)
    post, truth = jb.fit(centred, {"y": y, "se": se, "spread": spread}), Gaussian(y, se, spread)
    assert post.error <= AIM
    check(post["theta[1]"], *truth.summary(*truth.combination(np.eye(count)[1])), tol=post.error)


def test_a_shared_parameter_with_an_edge(truth):
    def model(se, y):
        mu, tau = sample("mu", dist.Normal(0, 3)), sample("tau", dist.HalfNormal(1))
        numpyro.factor("floor", jnp.where(mu > 0.3, 0, -jnp.inf))
        sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau).expand([6])), se), obs=y)

    # Given tau, the mean and an effect are bivariate normal, cut off at the floor.
    t, w = np.polynomial.legendre.leggauss(400)
    mu, rows = 0.3 + 3 * (t[:, None] + 1), slice(None, None, 8)
    weights = (
        truth.weights[rows]
        * w[:, None]
        * stats.norm.pdf(mu, truth.mu[rows], truth.variance[rows] ** 0.5)
    )
    pooling = truth.pooling[0, rows]
    mean, variance = pooling * mu + (1 - pooling) * truth.y[0], pooling * truth.tau[rows] ** 2
    cut = Truth(np.log(weights + 1e-300))
    post = jb.fit(model, TRIALS)
    assert post.log_evidence == pytest.approx(
        truth.log_evidence + np.log(24 * weights.sum()), abs=AIM
    )
    check(
        post["theta[0]"],
        cut.moments(mean, variance),
        cut.quantiles(lambda x: special.ndtr((x - mean) / variance**0.5), -9, 9),
    )


def test_a_moment_that_the_shared_tails_make_infinite():
    def model(y):
        spread = sample("spread", dist.HalfCauchy(1))
        u = sample("u", dist.LogNormal(0, spread).expand([6]))
        sample("y", dist.Poisson(u[:5]), obs=y)

    post = jb.fit(model, {"y": np.array([1, 4, 2, 9, 3])})
    assert post["u[5]"].mean() == post["u[5]"].std() == np.inf
    assert post["u[5]"].median() == pytest.approx(1, abs=1e-3)
    assert np.isfinite(post["u[4]"].std()) and post.error <= AIM


def test_the_forest_shows_each_group_beside_its_own_estimate(post):
    ax = jb.plot.forest(
        post, "theta", raw=TRIALS["y"], labels=list("ab$def"), ax=Figure().subplots()
    )
    _, medians, raw = (line.get_xdata() for line in ax.lines)
    assert medians[2] == post["theta[2]"].median()
    assert list(raw) == list(TRIALS["y"])
    assert [label.get_text() for label in ax.get_yticklabels()] == list("ab$def")
    with pytest.raises(jb.JaxBayesError, match="raw needs 6 values"):
        jb.plot.forest(post, "theta", raw=[1.0])


def test_functions_of_two_groups(post, truth):
    mean, variance = truth.combination(np.array([1.0, -1, 0, 0, 0, 0]))
    check(post.derive(lambda theta: theta[0] - theta[1]), *truth.summary(mean, variance))
    chance = truth.mean(special.ndtr(mean / variance**0.5))
    assert post.prob(lambda theta: theta[0] > theta[1]) == pytest.approx(chance, abs=AIM)


def test_a_function_of_every_group_reports_its_own_error(post, truth):
    average = post.derive(lambda theta: theta.mean())
    assert average.error < 3e-3
    check(
        average, *truth.summary(*truth.combination(np.full(6, 1 / 6))), tol=max(average.error, AIM)
    )


def test_means_events_and_functions_that_turn(post, truth):
    moments = [truth.combination(row) for row in np.eye(6)]
    squares = [truth.mean(mean**2 + variance) for mean, variance in moments]
    assert post.expect(lambda theta: theta**2) == pytest.approx(squares, rel=AIM)
    mean, sd = moments[3][0], moments[3][1] ** 0.5

    def within(x):
        return special.ndtr((x - mean) / sd) - special.ndtr((-x - mean) / sd)

    assert post.prob(lambda theta: abs(theta[3]) < 0.5) == pytest.approx(
        truth.mean(within(0.5)), abs=AIM
    )
    square = post.derive(lambda theta: theta[3] ** 2)
    exact = np.square(truth.quantiles(within, 0, 20))
    assert square.ppf(LEVELS) == pytest.approx(exact, abs=10 * AIM * square.std())
    below = truth.mean(special.ndtr(-truth.mu / truth.variance**0.5))
    assert post.prob(lambda mu: mu < 0) == pytest.approx(below, abs=AIM)


def test_predictions_for_known_and_new_groups(post, truth):
    check(post.predict()["y[4]"], *truth.summary(*truth.combination(np.eye(6)[4], noise=1.9)))
    new = post.predict({"se": [0.7, 2.0]})
    check(new["y[0]"], *truth.summary(truth.mu, truth.variance + truth.tau**2 + 0.7**2))
    draws = new.sample(4000, seed=0)["y"]
    assert stats.kstest(draws[:, 1], lambda x: np.interp(x, *_curve(new["y[1]"]))).pvalue > 1e-3


def _curve(marginal):
    x = marginal.mean() + marginal.std() * np.linspace(-5, 5, 61)
    return x, marginal.cdf(x)


def test_draws_and_covariances(truth):
    post = jb.fit(centred, TRIALS)
    draws = post.sample(20_000, seed=1)
    mean, variance = truth.combination(np.array([1.0, 0, 0, 0, -1, 0]))
    x = np.linspace(-8, 8, 2001)
    cdf = special.ndtr((x[:, None] - mean) / variance**0.5) @ truth.weights
    contrast = draws["theta"][:, 0] - draws["theta"][:, 4]
    assert stats.kstest(contrast, lambda at: np.interp(at, x, cdf)).pvalue > 1e-3
    pair = post.cov().loc[["theta[0]", "theta[4]"], ["theta[0]", "theta[4]"]].to_numpy()
    assert [1, -1] @ pair @ [1, -1] == pytest.approx(
        truth.moments(mean, variance)[1] ** 2, rel=1e-3
    )
    assert set(post.grid.nodes) == {"mu", "tau"}
    assert special.logsumexp(post.grid.log_weights) == pytest.approx(0, abs=1e-12)
    assert pickle.loads(pickle.dumps(post))["theta[1]"].median() == post["theta[1]"].median()


def test_conditioning_and_leaving_out(truth):
    post = jb.fit(centred, TRIALS)
    at = np.searchsorted(truth.tau, 0.8)
    mean, variance = (each[at] for each in truth.combination(np.eye(6)[5]))
    check(post.condition(tau=truth.tau[at])["theta[5]"], (mean, variance**0.5))
    mean, variance = truth.combination(np.eye(6)[0])
    density = truth.mean(stats.norm.pdf(1.0, mean, variance**0.5))
    given = post.condition(**{"theta[0]": 1.0})
    assert given.log_evidence == pytest.approx(truth.log_evidence + np.log(density), abs=AIM)
    rest = (Gaussian(*(np.delete(x, i) for x in TRIALS.values())) for i in range(6))
    exact = [truth.log_evidence - each.log_evidence for each in rest]
    assert post.loo().pointwise == pytest.approx(exact, abs=3 * AIM)


def test_a_summary_of_many_groups():
    rng = np.random.default_rng(0)
    se = rng.uniform(0.5, 2, 600)
    data = {"y": rng.normal(rng.normal(1, 0.8, 600), se), "se": se}
    post, truth = jb.fit(centred, data), Gaussian(**data)
    assert abs(post.log_evidence - truth.log_evidence) <= post.error <= AIM
    table = post.summary()
    for group in (0, 311, 599):
        moments, quantiles = truth.summary(*truth.combination(np.eye(600)[group]))
        row = table.loc[f"theta[{group}]"]
        assert row.to_numpy() == pytest.approx([*moments, *quantiles], abs=10 * AIM * moments[1])
    assert len(str(post).splitlines()) < 30


def counts(ward, exposure, wards, y=None):
    shape = sample("shape", dist.LogNormal(1, 1))
    rate = sample("rate", dist.LogNormal(0, 1))
    with plate("wards", wards):
        risk = sample("risk", dist.Gamma(shape, rate))
    sample("y", dist.Poisson(exposure * risk[ward]), obs=y)


def count_data():
    """Wards of very unequal size, of which the last has no rows."""
    rng = np.random.default_rng(3)
    ward = rng.permutation(np.r_[np.zeros(400, int), rng.integers(1, 14, 50)])
    exposure = rng.uniform(0.5, 2, len(ward))
    y = rng.poisson(exposure * rng.gamma(3, 0.5, 14)[ward])
    return {"ward": ward, "exposure": exposure, "wards": 15, "y": y}


def test_rows_that_reach_their_group_through_an_index():
    data = count_data()
    y, exposure, x = data["y"], data["exposure"], np.linspace(-4, 6, 250)
    a, b = np.exp(x)[:, None], np.exp(x)
    events, time = (np.bincount(data["ward"], each, 15)[:, None, None] for each in (y, exposure))
    logs = a * np.log(b) - (a + events) * np.log(b + time) + special.gammaln(a + events)
    logs = (logs - special.gammaln(a)).sum(axis=0) + stats.norm.logpdf(x, 1)[:, None]
    truth = Truth(
        logs + stats.norm.logpdf(x) + y @ np.log(exposure) - special.gammaln(y + 1).sum(), x, x
    )
    post = jb.fit(counts, data)
    assert abs(post.log_evidence - truth.log_evidence) <= post.error <= AIM
    for ward in (0, 5, 14):
        shape, rate = a + events[ward], b + time[ward]
        quantiles = truth.quantiles(
            lambda at, k=shape, r=rate: special.gammainc(k, r * at), 1e-9, 99
        )
        check(post[f"risk[{ward}]"], truth.moments(shape / rate, shape / rate**2), quantiles)
    ahead = post.predict({"ward": [5, 15], "exposure": [1.0, 1.0], "wards": 16})
    for row, (shape, rate) in enumerate([(a + events[5], b + time[5]), (a, b)]):
        exact = [truth.mean(stats.nbinom.pmf(k, shape, rate / (1 + rate))) for k in range(3)]
        assert ahead[f"y[{row}]"].pmf([0, 1, 2]) == pytest.approx(exact, abs=AIM)


def test_censored_times_with_a_frailty():
    rng = np.random.default_rng(4)
    site = np.arange(60) % 10
    times = rng.exponential(np.exp(rng.normal(0, 0.7, 10))[site])
    censored, times = times > 1.2, np.minimum(times, 1.2)

    def model(site, times, censored):
        level = sample("level", dist.Normal(0, 1))
        spread = sample("spread", dist.LogNormal(-0.5, 0.4))
        with plate("sites", 10):
            u = sample("u", dist.StudentT(6, 0, 1))
        lifetime = dist.Exponential(jnp.exp(level + spread * u[site]))
        sample("times", dist.RightCensoredDistribution(lifetime, censored), obs=times)

    level, log_spread, t = (
        np.linspace(-3, 3, 61),
        np.linspace(-3.2, 1.8, 61),
        np.linspace(-5, 5, 401),
    )
    u, spread = np.sinh(t), np.exp(log_spread)
    eta = level[:, None, None] + spread[:, None] * u
    prior = stats.t.logpdf(u, 6) + np.log(np.cosh(t) * (t[1] - t[0]))
    sums = zip(np.bincount(site, ~censored), np.bincount(site, times))
    lines = np.array([prior + deaths * eta - total * np.exp(eta) for deaths, total in sums])
    logs = special.logsumexp(lines, axis=-1).sum(axis=0) + stats.norm.logpdf(level)[:, None]
    truth = Truth(logs + stats.norm.logpdf(log_spread, -0.5, 0.4), level, log_spread)
    post = jb.fit(model, {"site": site, "times": times, "censored": censored})
    assert post.log_evidence == pytest.approx(truth.log_evidence, abs=AIM)
    check(post["spread"], truth.moments(spread))
    shares = special.softmax(lines[3], axis=-1)
    check(post["u[3]"], truth.moments(shares @ u, shares @ u**2 - (shares @ u) ** 2))


def test_a_class_for_each_row_with_labels_that_can_swap():
    rng = np.random.default_rng(5)
    y = np.r_[rng.normal(-1.5, 1, 25), rng.normal(2, 1, 35)]

    def model(y):
        centres = sample("centres", dist.Normal(jnp.array([-0.5, 0.5]), 3))
        with plate("rows", len(y)):
            z = sample("z", dist.Categorical(jnp.array([0.45, 0.55])))
            sample("y", dist.Normal(centres[z], 1), obs=y)

    x = np.linspace(-5, 5, 161)
    first = np.log(0.45) + stats.norm.logpdf(y[:, None, None], x[:, None])
    second = np.log(0.55) + stats.norm.logpdf(y[:, None, None], x)
    logs = np.logaddexp(first, second).sum(axis=0) + stats.norm.logpdf(x, 0.5, 3)
    truth = Truth(logs + stats.norm.logpdf(x, -0.5, 3)[:, None], x, x)
    post = jb.fit(model, {"y": y})
    assert abs(post.log_evidence - truth.log_evidence) <= post.error <= AIM
    check(post["centres[1]"], truth.moments(x))
    chances = special.expit(second - first)
    assert post["z[7]"].pmf(1) == pytest.approx(truth.mean(chances[7]), abs=AIM)
    same = truth.mean(chances[7] * chances[40] + (1 - chances[7]) * (1 - chances[40]))
    assert post.prob(lambda z: z[7] == z[40]) == pytest.approx(same, abs=AIM)
    assert post.summary().loc["z[7]", "50%"] == post["z[7]"].median()
    assert post.sample(4000, seed=0)["z"][:, 7].mean() == pytest.approx(
        post["z[7]"].mean(), abs=0.03
    )


def test_an_unbounded_count_for_each_group():
    seen = np.array([3, 9, 0, 14, 6, 7])

    def model(seen):
        rate = sample("rate", dist.Gamma(2, 0.1))
        with plate("ponds", len(seen)):
            sample("seen", dist.Binomial(sample("total", dist.Poisson(rate)), 0.4), obs=seen)

    # The unseen animals are a Poisson count with a gamma rate.
    shape, rate = 2 + seen.sum(), 0.1 + 0.4 * len(seen)
    exact = stats.nbinom(shape, rate / (rate + 0.6), loc=seen[1])
    total = jb.fit(model, {"seen": seen})["total[1]"]
    check(total, (exact.mean(), exact.std()), exact.ppf(LEVELS))
    assert total.pmf(18) == pytest.approx(exact.pmf(18), abs=AIM)


def test_lines_with_an_edge_and_no_shared_parameter():
    y = np.random.default_rng(6).uniform(0, 3, (5, 4))

    def model(y):
        top = sample("top", dist.Pareto(0.1, 2.0).expand([5]).to_event(1))
        sample("y", dist.Uniform(0, top[:, None]), obs=y)

    post, exact = jb.fit(model, {"y": y}), stats.pareto(6, scale=y[2].max())
    assert post.log_evidence == pytest.approx(np.log(0.01 / 3 / y.max(axis=1) ** 6).sum(), abs=AIM)
    check(post["top[2]"], (exact.mean(), exact.std()), exact.ppf(LEVELS))


def test_lines_with_two_distant_peaks():
    def model(y):
        with plate("groups", 4):
            sample("y", dist.Normal(sample("u", dist.Normal(1, 3)) ** 2, 0.5), obs=y)

    y, u = np.array([9.0, 16, 4, 25]), np.linspace(-7, 7, 20_001)
    truth = Truth(stats.norm.logpdf(u, 1, 3) + stats.norm.logpdf(16, u**2, 0.5), u)
    check(jb.fit(model, {"y": y})["u[1]"], truth.moments(u))


def test_four_shared_parameters_and_a_one_hot_design():
    rng = np.random.default_rng(7)
    design, x = np.eye(18)[np.arange(72) % 18], rng.normal(size=72)
    y = 1 + x / 2 + design @ rng.normal(0, 1, 18) + rng.normal(0, 0.5, 72)

    def model(design, x, y):
        beta = sample("beta", dist.Normal(0, 2).expand([2]))
        scales = sample("scales", dist.LogNormal(0, 0.5).expand([2]))
        u = sample("u", dist.Normal(0, scales[0]).expand([18]))
        mean = beta[0] + beta[1] * x + design @ u
        numpyro.factor("y", dist.Normal(mean, scales[1]).log_prob(y).sum() - 1)

    t, fixed = np.linspace(-1.6, 1.2, 40), 4 * (1 + np.outer(x, x))
    logs = []
    for between in np.exp(2 * t):
        variances, vectors = np.linalg.eigh(fixed + between * design @ design.T)
        scales = np.sqrt(variances + np.exp(2 * t)[:, None])
        logs.append(stats.norm.logpdf(y @ vectors, 0, scales).sum(axis=1))
    prior = stats.norm.logpdf(t, 0, 0.5)
    truth = Truth(logs + prior + prior[:, None] - 1, t, t)
    post = jb.fit(model, {"design": design, "x": x, "y": y})
    assert abs(post.log_evidence - truth.log_evidence) <= post.error <= AIM
    check(post["scales[0]"], truth.moments(np.exp(t)[:, None]))


def test_a_tolerance_is_met(truth):
    post = jb.fit(centred, TRIALS, tol=1e-7)
    assert abs(post.log_evidence - truth.log_evidence) <= post.error <= 1e-7


@pytest.mark.parametrize(
    "couple", [lambda u: u - u.mean(), lambda u: u + jnp.roll(u, 1), lambda u: u.at[7].add(u[8])]
)
def test_a_plate_is_no_promise_of_independence(couple):
    def model(y):
        spread = sample("spread", dist.HalfNormal(1))
        with plate("groups", 20):
            sample("y", dist.Normal(couple(sample("u", dist.Normal(0, spread))), 1), obs=y)

    with jax.enable_x64(True):
        matrix, y = np.array(jax.jacobian(couple)(jnp.zeros(20))), np.linspace(-1, 1, 20)

    def density(spread):
        normal = stats.multivariate_normal(cov=spread**2 * matrix @ matrix.T + np.eye(20))
        return normal.pdf(y) * stats.halfnorm.pdf(spread)

    post, evidence = jb.fit(model, {"y": y}), integrate.quad(density, 0, 9, epsabs=0)[0]
    assert abs(post.log_evidence - np.log(evidence)) < post.error <= 1e-4


def test_a_few_coupled_effects_get_the_ordinary_rule():
    def model(y):
        with plate("steps", 4):
            sample("y", dist.Normal(jnp.cumsum(sample("u", dist.Normal())), 1), obs=y)

    y, sums = np.array([0.3, 1.0, 0.2, 2.0]), np.tril(np.ones((4, 4)))
    exact = stats.multivariate_normal(cov=sums @ sums.T + np.eye(4)).logpdf(y)
    assert jb.fit(model, {"y": y}).log_evidence == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize("precision", [1, 30])
def test_a_flat_prior_on_the_log_spread_is_improper(precision):
    def model(y, se):
        mu, tau = sample("mu", jb.dist.Flat()), sample("tau", jb.dist.ScalePrior())
        with plate("trial", len(y)):
            sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau)), se / precision), obs=y)

    with pytest.raises(jb.ImproperPosteriorError, match="'tau' falls"):
        jb.fit(model, TRIALS)


def test_a_flat_prior_on_the_log_concentration_is_improper():
    def model(y):
        mean, size = sample("mean", dist.Beta(1, 1)), sample("size", jb.dist.ScalePrior())
        with plate("groups", len(y)):
            sample(
                "y",
                dist.Binomial(20, sample("p", dist.Beta(mean * size, (1 - mean) * size))),
                obs=y,
            )

    with pytest.raises(jb.ImproperPosteriorError, match="'size' grows"):
        jb.fit(model, {"y": np.array([1, 0, 9, 4, 15, 2, 7])})


def test_a_few_groups_can_bound_a_flat_prior():
    def model(exposure, y):
        level = sample("level", jb.dist.Flat())
        u = sample("u", dist.Gamma(4, 4).expand([len(y)]))
        sample("y", dist.Poisson(jnp.exp(level) * u * exposure), obs=y)

    exposure, y, x = np.linspace(1, 2, 200), 3 * (np.arange(200) == 57), np.linspace(-20, 0, 900)
    logs = stats.nbinom.logpmf(y, 4, 4 / (4 + np.exp(x)[:, None] * exposure)).sum(axis=1)
    check(jb.fit(model, {"exposure": exposure, "y": y})["level"], Truth(logs, x).moments(x))


def test_an_empty_group_with_a_flat_prior_is_improper():
    def model(y):
        sample("y", dist.Normal(sample("u", jb.dist.Flat(shape=(5,)))[:4], 1), obs=y)

    with pytest.raises(jb.ImproperPosteriorError, match=r"'u\[4\]'"):
        jb.fit(model, {"y": np.ones(4)})


def test_bad_rows_are_named():
    data = count_data()
    data["ward"][17] = 15
    with pytest.raises(jb.DataError, match="out of range in row 17"):
        jb.fit(counts, data)

    def model(y):
        chance = sample("chance", dist.Beta(1, 1))
        with plate("rows", len(y)):
            sample("y", dist.Uniform(0, 1 + sample("z", dist.Bernoulli(chance))), obs=y)

    with pytest.raises(jb.ImpossibleDataError, match="row 2"):
        jb.fit(model, {"y": np.array([0.5, 1.5, 2.5, 0.1])})


def test_many_data_sets():
    datasets = [TRIALS, TRIALS | {"y": TRIALS["y"][::-1]}]
    for post, data in zip(jb.fit_many(centred, datasets), datasets):
        assert post.log_evidence == pytest.approx(Gaussian(**data).log_evidence, abs=AIM)


def test_a_kink_in_the_prior_of_many_effects():
    def model(y):
        scale = sample("scale", dist.LogNormal(0, 0.5))
        sample("y", dist.Normal(sample("u", dist.Laplace(0, scale).expand([len(y)])), 1), obs=y)

    y, t, u = np.linspace(-3, 4, 50), np.linspace(-2, 2, 81), np.linspace(-12, 12, 4801)
    terms = stats.laplace.pdf(u, 0, np.exp(t)[:, None, None]) * stats.norm.pdf(y[:, None], u)
    logs = np.log(terms.sum(axis=2) * (u[1] - u[0])).sum(axis=1) + stats.norm.logpdf(t, 0, 0.5)
    truth, post = Truth(logs, t), jb.fit(model, {"y": y})
    assert post.log_evidence == pytest.approx(truth.log_evidence, abs=AIM)
    squares = truth.weights @ (terms @ u**2 / terms.sum(axis=2))
    assert post.expect(lambda u: u**2) == pytest.approx(squares, rel=AIM)


@pytest.mark.parametrize("centre", [-4.0, 1.0])
def test_a_kink_in_the_prior_of_a_hyperparameter(centre):
    def model(y):
        mu = sample("mu", dist.Laplace(centre, 1))
        sample("y", dist.Normal(sample("u", dist.Normal(mu, 1).expand([6])), 1), obs=y)

    y, mu = TRIALS["y"], np.linspace(-6, 6, 12_001)
    logs = stats.norm.logpdf(y[:, None], mu, 2**0.5).sum(axis=0) + stats.laplace.logpdf(mu, centre)
    truth, post = Truth(logs, mu), jb.fit(model, {"y": y})
    assert abs(post.log_evidence - truth.log_evidence) <= post.error <= AIM
    check(post["u[0]"], truth.moments((mu + y[0]) / 2, 0.5))


def test_an_event_that_needs_many_likely_classes_at_once():
    def model(y):
        sample("y", dist.Normal(sample("z", dist.Bernoulli(0.9).expand([20])), 1), obs=y)

    y = np.linspace(1, 2, 20)
    chance = special.expit(np.log(9) + y - 0.5).prod()
    assert jb.fit(model, {"y": y}).prob(lambda z: z.all()) == pytest.approx(chance, abs=3e-3)


def test_a_group_that_matters_only_inside_a_rare_event():
    def model(y):
        sample("y", dist.Poisson(sample("u", dist.Gamma(2.0).expand([20]))), obs=y)

    post = jb.fit(model, {"y": 100 * np.arange(20)})
    far, near = stats.gamma(1902, scale=0.5), stats.gamma(2, scale=0.5)
    level = far.isf(1e-30)
    chance = post.prob(lambda u: (u[19] > level) & (u[0] > 0.5))
    assert chance / 1e-30 == pytest.approx(near.sf(0.5), rel=1e-2)


@pytest.mark.parametrize(
    ("level", "spread", "trials"), [(0.5, 1, None), (8, 1, None), (12, 3, None), (0.5, 1, 100_000)]
)
def test_noncentred_effects_that_the_counts_pin_down(level, spread, trials):
    """A step of the hyperparameters can move each conditional by thousands of its own widths."""

    def model(y, centre):
        mu, tau = sample("mu", dist.StudentT(3, level, 2)), sample("tau", dist.HalfCauchy(1))
        u = sample("u", (dist.Normal(mu, tau) if centre else dist.Normal()).expand([10]))
        u = u if centre else mu + tau * u
        sample("y", dist.Binomial(trials, logits=u) if trials else dist.Poisson(jnp.exp(u)), obs=y)

    rng = np.random.default_rng(1)
    u = rng.normal(level, spread, 10)
    y = rng.binomial(trials, special.expit(u)) if trials else rng.poisson(np.exp(u))
    exact, post = (jb.fit(model, {"y": y, "centre": centre}) for centre in (True, False))
    assert post.log_evidence == pytest.approx(exact.log_evidence, abs=AIM)
    check(post["tau"], (exact["tau"].mean(), exact["tau"].std()), tol=2 * AIM)
    assert post.evaluations < 10 * exact.evaluations


def test_the_chance_of_an_event_in_each_of_many_groups():
    def model(y):
        u = numpyro.sample("u", dist.Normal(numpyro.sample("mu", dist.Normal()), 1).expand([30]))
        numpyro.sample("y", dist.Normal(u, 1), obs=y)

    y = np.linspace(-1, 2, 30)
    mean, variance = (y + y.sum() / 32) / 2, 1 / 2 + 1 / 64
    chances = jb.fit(model, {"y": y}).expect(lambda u: u > 0.5)
    np.testing.assert_allclose(chances, stats.norm.sf(0.5, mean, variance**0.5), atol=1e-3)


def test_the_chance_that_each_group_is_the_least():
    def model(y):
        tau = numpyro.sample("tau", dist.HalfNormal(1))
        u = numpyro.sample("u", dist.Normal(0, tau).expand([14]))
        numpyro.sample("y", dist.Normal(u, 0.4), obs=y)

    post = jb.fit(model, {"y": np.linspace(-2, 2, 14)})
    drawn = np.bincount(post.sample(100_000, seed=0)["u"].argmin(axis=1), minlength=14) / 1e5
    np.testing.assert_allclose(post.expect(lambda u: u == u.min()), drawn, atol=6e-3)


@pytest.mark.parametrize("compiled", [True, False])
def test_groups_of_many_unequal_rows_with_and_without_a_kernel(compiled, monkeypatch):
    def model(group, x, y):
        u = sample("u", dist.Normal(0, sample("tau", dist.LogNormal(0, 0.3))).expand([5]))
        sample("y", dist.Bernoulli(logits=u[group] + x), obs=y)

    rng = np.random.default_rng(0)
    group, x = np.repeat(np.arange(5), [14, 20, 31, 40, 45]), rng.normal(size=150)
    y = rng.logistic(x + group / 2 - 1) > 0
    monkeypatch.setattr(block, "_COMPILED_TERMS", 0 if compiled else np.inf)
    monkeypatch.setattr(block, "_COMPILED_POINTS", 0)
    with mock.patch.object(block, "Runner", wraps=block.Runner) as runner:
        post = jb.fit(model, {"group": group, "x": x, "y": y})
    assert runner.called == compiled

    t, u = np.linspace(-2, 2, 81), np.linspace(-7, 7, 561)
    rows = special.log_expit(np.where(y, 1, -1)[:, None] * (x[:, None] + u))
    likelihood = np.exp((group == np.arange(5)[:, None]) @ rows)
    terms = stats.norm.pdf(u, 0, np.exp(t)[:, None, None]) * likelihood
    logs = np.log(terms.sum(axis=2) * (u[1] - u[0])).sum(axis=1) + stats.norm.logpdf(t, 0, 0.3)
    truth = Truth(logs, t)
    assert post.log_evidence == pytest.approx(truth.log_evidence, abs=AIM)
    means = truth.weights @ (terms @ u / terms.sum(axis=2))
    assert [post[f"u[{j}]"].mean() for j in range(5)] == pytest.approx(means, abs=AIM)
