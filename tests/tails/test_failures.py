"""Where a density cannot be computed, it is counted or refused, and never taken for zero."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from jax.scipy.special import erf, erfc, gammaln, log_ndtr
from numpyro import sample
from scipy import integrate, special, stats

import jaxbayes as jb


def exgaussian(log_density):
    """An exponentially modified normal, whose textbook formula is inf times 0 at a small tau."""

    def model(times):
        mu, tau = sample("mu", dist.Normal(0.5, 0.5)), sample("tau", dist.HalfNormal(0.3))
        rise, z = (mu - times) / tau + 0.08**2 / (2 * tau**2), (times - mu) / 0.08 - 0.08 / tau
        numpyro.factor("times", log_density(rise, z) - jnp.log(tau))

    return model


TIMES = 0.52 + 0.082 * stats.norm.ppf((np.arange(60) + 0.5) / 60)


def test_an_overflow_that_hides_mass_is_refused_with_its_site():
    model = exgaussian(lambda rise, z: jnp.log(jnp.exp(rise) * erfc(-z / np.sqrt(2)) / 2))
    with pytest.raises(jb.AccuracyError, match=r"'tau' falls past 0.002.*site 'times'.*overflows"):
        jb.fit(model, {"times": TIMES})


def test_cancellation_where_there_is_next_to_no_mass_is_counted_and_passed_over():
    post = jb.fit(exgaussian(lambda rise, z: rise + log_ndtr(z)), {"times": TIMES})
    nodes, weights = np.polynomial.legendre.leggauss(150)
    mu, tau = 0.48 + 0.16 * nodes[:, None], 0.1 + 0.1 * nodes
    z = (0.08 / tau - (TIMES[:, None, None] - mu) / 0.08) / np.sqrt(2)
    logs = np.log(special.erfcx(z) / (2 * tau)) - (TIMES[:, None, None] - mu) ** 2 / (2 * 0.08**2)
    mass = weights @ np.exp(logs.sum(axis=0) + stats.norm(0.5, 0.5).logpdf(mu)) * weights
    mean = np.average(tau, weights=mass * stats.halfnorm(scale=0.3).pdf(tau))
    assert post.error < 1e-4
    assert post["tau"].mean() == pytest.approx(mean, abs=3 * post.error * post["tau"].std())


def clearance(prior):
    def model(level):
        k = sample("k", prior)
        path = odeint(lambda c, t, k: -k * c, 1.0, np.array([0.0, 10, 30]), k)
        sample("level", dist.Normal(path[1:], 0.1), obs=level)

    return model


def test_mass_behind_a_step_limit_is_refused():
    with pytest.raises(jb.AccuracyError, match=r"'k' grows past.*site 'level'.*2,000 steps"):
        jb.fit(clearance(dist.LogNormal(3, 2)), {"level": [0.0, 0.01]})


def test_a_step_limit_that_hides_nothing_is_passed_over():
    prior, level = stats.lognorm(1, scale=0.1), np.array([0.4, 0.03])
    post = jb.fit(clearance(dist.LogNormal(np.log(0.1), 1)), {"level": level})

    def joint(k):
        return prior.pdf(k) * stats.norm(np.exp(-k * np.array([10, 30])), 0.1).pdf(level).prod()

    evidence = integrate.quad(joint, 0, 50, points=[0.1, 1])[0]
    assert post.log_evidence == pytest.approx(np.log(evidence), abs=1e-5)


def overdispersed(prior):
    def model(counts):
        size = sample("size", prior)
        ways = gammaln(counts + size) - gammaln(size)
        rest = size * jnp.log(size / (7 + size)) + counts * jnp.log(7 / (7 + size))
        numpyro.factor("counts", ways + rest)

    return model


@pytest.mark.parametrize("rows", [20, 200])
def test_a_heavy_tail_that_rounding_hides_still_has_no_sd(rows):
    """The likelihood tends to Poisson's, so the posterior keeps the tail of its prior."""
    counts = stats.nbinom(3, 0.3).ppf((np.arange(rows) + 0.5) / rows)
    size = jb.fit(overdispersed(dist.HalfCauchy(5)), {"counts": counts})["size"]
    assert size.std() == np.inf
    assert np.isfinite(
        jb.fit(overdispersed(dist.Exponential(0.1)), {"counts": counts})["size"].std()
    )


def test_a_product_that_underflows_is_not_zero():
    """Under the diffuse prior, most of the mass lies where x is 0 in float64."""

    def model():
        x = sample("x", dist.Gamma(0.002, 1.0))
        numpyro.factor("ratio", jnp.log(jnp.tanh(x) / jnp.sinh(x)))

    with pytest.raises(jb.AccuracyError, match=r"'x' falls.*site 'ratio'.*underflows"):
        jb.fit(model)


def test_a_survival_function_that_cancels_is_refused_where_it_matters():
    def model():
        mu = sample("mu", dist.Normal(-9.0, 0.3))
        numpyro.factor("survived", jnp.log(0.5 - 0.5 * erf(-mu / np.sqrt(2))))

    with pytest.raises(jb.AccuracyError, match=r"'mu' falls.*rounding"):
        jb.fit(model)


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda a: sample("y", dist.Normal(0 * jnp.sqrt(a), 1.0), obs=0.0),
        lambda a: numpyro.factor("y", jnp.log(jnp.sign(a)) + stats.norm.logpdf(0)),
        lambda a: numpyro.factor("y", jax.lax.cond(a > 0, lambda: -0.9189385332, lambda: -jnp.inf)),
    ],
)
def test_leaving_the_domain_of_a_function_is_a_true_zero(likelihood):
    post = jb.fit(lambda: likelihood(sample("a", dist.Normal(0, 1))))
    assert post.error < 1e-6
    assert post["a"].mean() == pytest.approx(stats.halfnorm.mean(), abs=1e-6)


@pytest.mark.parametrize("start", [0.0, 50.0])
def test_a_mean_answers_for_the_tail_that_overflows_even_within_a_rare_branch(start):
    def model():
        x = sample("x", dist.Pareto(1.0, 2.5))
        numpyro.factor("overflows", 1e-30 * jnp.log(jnp.exp(x / 1e3) + 1 + x * x))

    def mean(power):
        return post.expect(lambda x: jnp.where(x > start, x**power, 0) if start else x**power)

    post = jb.fit(model)
    assert mean(1) == pytest.approx(2.5 / 1.5 * max(start, 1) ** -1.5, rel=1e-4)
    assert mean(3) == np.inf
    with pytest.raises(jb.AccuracyError):
        mean(2.3)  # of which over 6% lies past the overflow
    assert post.prob(lambda x: x > 50) == pytest.approx(50**-2.5, rel=1e-4)


def test_failures_are_counted_with_many_parameters_and_with_groups():
    def model(y):
        rate = sample("rate", dist.LogNormal(5, 1.5))
        u = sample("u", dist.Normal(0, 1).expand([len(y)]))
        coupling = u.sum() if len(y) < 5 else 0.0
        sample("y", dist.Normal(u + coupling + jnp.sinh(rate) / jnp.cosh(rate), 1), obs=y)

    for rows in (3, 20):
        with pytest.raises(jb.AccuracyError, match=r"'rate' grows past 71\d.*overflows"):
            jb.fit(model, {"y": np.ones(rows)})


def test_each_data_set_of_a_batch_answers_for_its_own_failures():
    def model(centre):
        rate = sample("rate", dist.LogNormal(centre, 0.5))
        sample("y", dist.Normal(jnp.sinh(rate) / jnp.cosh(rate), 1), obs=1.0)

    with pytest.warns(UserWarning, match="overflows"):
        posts = jb.fit_many(model, [{"centre": centre} for centre in (2.5, 6.0, 3.0)])
    assert list(posts.errors) == [1]
    assert posts[0]["rate"].mean() == pytest.approx(np.exp(2.625), rel=1e-6)


def test_a_proper_prior_with_a_bounded_likelihood_is_not_called_improper():
    def remote():
        sample("y", dist.Bernoulli(logits=sample("a", dist.Cauchy(0, 1e85))), obs=1)

    def pole(y):
        sample("y", dist.Normal(0, sample("sigma", dist.HalfNormal(1))), obs=y)

    with pytest.raises(jb.AccuracyError, match="proper, as its prior is"):
        jb.fit(remote)
    with pytest.raises(jb.ImproperPosteriorError):
        jb.fit(pole, {"y": np.zeros(3)})


@pytest.mark.parametrize(
    ("prior", "factor"),
    [(dist.Normal(0, 1), lambda a: a * a / 2), (dist.Laplace(0, 3), lambda a: a / 3)],
)
def test_a_factor_that_cancels_its_prior_is_refused(prior, factor):
    with pytest.raises((jb.AccuracyError, jb.ImproperPosteriorError), match="'a'"):
        jb.fit(lambda: numpyro.factor("tilt", factor(sample("a", prior))))


def test_a_solver_that_stops_at_its_own_step_limit_has_failed():
    def model(mxstep):
        k, t = sample("k", dist.LogNormal(1.5, 1)), np.array([0, 1, 2, 5, 10.0])
        path = odeint(lambda c, t, k: k * (1 - c), 0.0, t, k, mxstep=mxstep)
        sample("y", dist.Normal(path, 0.05), obs=np.array([0, 0.97, 1.03, 0.99, 1.01]))

    with pytest.raises(jb.AccuracyError, match=r"'k' grows past.*mxstep"):
        jb.fit(lambda: model(40))


def test_an_overflow_that_comes_back_as_a_number_has_failed():
    def model():
        z = sample("r", dist.LogNormal(0, 1)) * np.array([0, 10, 20, 40, 80.0])
        mean = jnp.exp(np.log(0.01) + z - jnp.log(0.99 + 0.01 * jnp.exp(z)))
        sample("y", dist.Normal(mean, 0.05), obs=np.array([0.03, 0.95, 1.04, 0.98, 1.01]))

    with pytest.raises(jb.AccuracyError, match=r"'r' grows past 8\.\d.*overflow"):
        jb.fit(model)


def test_a_large_bounded_integer_is_proper():
    def model(y):
        sample("y", dist.DiscreteUniform(1, sample("n", dist.DiscreteUniform(1, 10**12))), obs=y)

    post = jb.fit(model, {"y": np.array([3, 81, 44, 120, 97, 15]) * 10**6})
    assert post["n"].mean() == pytest.approx(special.zeta(5, 1.2e8) / special.zeta(6, 1.2e8))
