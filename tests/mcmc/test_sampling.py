"""Sampled posteriors against closed forms and quadrature, and the runs that must be refused."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import coin, compilations, vague_normal
from numpyro import sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import jaxbayes as jb
from jaxbayes._mcmc import bridge, convergence

COIN = {"flips": 20, "heads": 7}


def nuts(model, data=None, **options):
    return jb.fit(model, data, method="nuts", **options)


def assert_within_error(post, exact, names=None):
    """Each moment and the evidence against those of a posterior with far more digits."""
    assert abs(post.log_evidence - exact.log_evidence) < post.error
    for name in names or exact.names:
        got, true = post[name], exact[name]
        off = max(abs(got.mean() - true.mean()), abs(got.std() - true.std()))
        assert off <= got.error * true.std() + 1e-3, name


def test_the_stated_error_is_four_standard_errors_and_further_seeds_compile_nothing():
    exact, first = stats.beta(8, 14), nuts(coin, COIN)
    with compilations() as seen:
        fits = [nuts(coin, COIN, seed=seed) for seed in range(20)]
    z = np.array([(x["p"].mean() - exact.mean()) / exact.std() / x.error * 4 for x in fits])
    assert not seen and 0.5 < z.std() < 1.4 and np.abs(z).max() < 4
    assert max(abs(x.log_evidence + np.log(21)) for x in fits) < 0.02
    assert fits[0].summary().equals(first.summary()) and len(set(z)) == 20
    assert not jax.config.jax_enable_x64


def test_a_tolerance_is_met_or_refused():
    post = nuts(coin, COIN, tol=0.02)
    assert post.error <= 0.02 and abs(post["p"].mean() - 8 / 22) < 0.02 * post["p"].std()
    with pytest.raises(jb.AccuracyError, match=r"in 'p'.*larger tol"):
        nuts(coin, COIN, tol=1e-6)


def test_a_centred_funnel_is_sampled_without_bias():
    def schools(y, error):
        mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
        with numpyro.plate("schools", len(y)):
            sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau)), error), obs=y)

    # Rubin (1981).
    data = {"y": [28.0, 8, -3, 7, -1, 1, 18, 12], "error": [15.0, 10, 16, 11, 9, 11, 10, 18]}
    post, exact = nuts(schools, data), jb.fit(schools, data)
    assert_within_error(post, exact)
    assert post["tau"].cdf(exact["tau"].ppf(0.05)) == pytest.approx(0.05, abs=0.025)


def test_the_draws_of_constrained_sites_keep_their_values():
    def model():
        sample("simplex", dist.Dirichlet(jnp.array([2.0, 3.0, 5.0])))
        low = sample("low", dist.Uniform(-1, 3))
        sample("high", dist.Uniform(low, 4))
        sample("lower", dist.LKJCholesky(2, 2.0))
        sample("negative", dist.TruncatedNormal(0, 1, high=0))

    post = nuts(model)
    means = {"simplex[2]": 0.5, "low": 1, "high": 2.5, "negative": -np.sqrt(2 / np.pi)}
    for name, mean in (means | {"lower[1, 0]": 0}).items():
        assert abs(post[name].mean() - mean) < post[name].error * post[name].std()
    assert post["lower[1, 0]"].std() == pytest.approx(0.2**0.5, rel=post.error)
    assert abs(post.log_evidence) < post.error


def test_a_hard_edge_falls_back_on_the_ensemble():
    def model(y):
        sample("y", dist.Uniform(0, sample("top", jb.dist.ScalePrior())), obs=y)

    y = [3.0, 7.0, 12.0, 1.0, 9.0, 4.0, 2.0, 8.0, 5.0, 6.0]
    post, exact = nuts(model, {"y": y}), stats.pareto(len(y), scale=12)
    assert "AIES" in post.method
    assert abs(post["top"].mean() - exact.mean()) < post.error * exact.std()
    assert abs(post.log_evidence + 10 * np.log(12) + np.log(10)) < post.error
    loo = post.loo()  # without the largest value, no draw is where most of the mass is
    assert 2 in loo.refitted
    assert loo.pointwise[2] == pytest.approx(np.log(0.9 * 9**9 / 12**10), abs=loo.error)


def test_chains_in_different_modes_are_given_jumps():
    def model(y):
        sample("y", dist.Normal(sample("root", dist.Normal(0.4, 1)) ** 2, 0.02), obs=y)

    post = nuts(model, {"y": 3.2})
    assert "jumps" in post.method
    assert post.prob(lambda root: root < 0) == pytest.approx(
        special.expit(-0.8 * 3.2**0.5), abs=0.04
    )


def test_chains_that_cannot_mix_are_refused_by_name():
    def model():
        sample("calm", dist.Normal())
        signs = sample("signs", dist.Normal().expand([20]))
        numpyro.factor("wells", -50 * (signs**2 - 1) ** 2)

    with pytest.raises(jb.AccuracyError, match=r"did not mix in 'signs\[\d+\]'.*r-hat"):
        nuts(model)


def test_chains_that_keep_diverging_are_refused_by_name():
    def model():
        sample("calm", dist.Normal().expand([20]))
        numpyro.factor("cliff", jnp.where(sample("x", dist.Normal()) > 0.5, -jnp.inf, 0))

    with pytest.raises(jb.AccuracyError, match="diverged"):
        nuts(model)


@pytest.mark.parametrize(
    "likelihood",
    [lambda a, b: dist.Normal(a + b).log_prob(1.0), lambda a, b: jax.nn.log_sigmoid(a) - b**2],
)
def test_chains_that_drift_away_on_an_improper_posterior_are_refused(likelihood):
    def model():
        numpyro.factor("f", likelihood(sample("a", jb.dist.Flat()), sample("b", jb.dist.Flat())))

    with pytest.raises(jb.AccuracyError, match="improper"):
        nuts(model)


def test_mass_that_rounds_to_a_bound_is_refused():
    with pytest.raises(jb.AccuracyError, match="within rounding of a bound"):
        nuts(lambda: sample("p", dist.Beta(5, 0.05)))


def test_data_in_large_units_need_no_rescaling():
    y = np.random.default_rng(0).normal(3e8, 100, 50)
    post = nuts(vague_normal, {"y": y})
    assert abs(post["mu"].mean() - y.mean()) < post.error * post["mu"].std() < 2


@pytest.mark.slow
def test_a_model_without_a_gradient_is_sampled_by_the_ensemble():
    def model(y):
        a = sample("a", dist.Normal())
        double = jax.pure_callback(lambda x: 2 * np.asarray(x), a, a, vmap_method="expand_dims")
        sample("y", dist.Normal(double, 1), obs=y)

    post = nuts(model, {"y": 1.0})
    assert abs(post["a"].mean() - 0.4) < post.error * 0.2**0.5 and "AIES" in post.method


def test_an_evidence_that_cannot_be_found_is_nan_with_its_reason(monkeypatch):
    monkeypatch.setattr(bridge, "WORST_ERROR", 0.0)
    post = nuts(coin, COIN)
    assert np.isnan(post.log_evidence) and post.error == post.diagnostics["error"].max()
    assert "bridge sampling" in repr(post)
    table = jb.compare({"sampled": post, "exact": jb.fit(coin, COIN)})
    assert "bridge sampling" in table.loc["sampled", "note"] and table["probability"].isna().all()
    with pytest.raises(jb.JaxBayesError, match="bridge sampling"):
        jb.average({"sampled": post})


def test_an_unbounded_integer_is_sampled():
    def model(seen):
        sample("seen", dist.Binomial(sample("n", dist.Poisson(30.0)), 0.4), obs=seen)

    post = nuts(model, {"seen": 15})
    assert abs(post["n"].mean() - 33) < post.error * 18**0.5 and post["n"].discrete
    assert abs(post.log_evidence - stats.poisson(12).logpmf(15)) < post.error


STAY = np.array([[0.9, 0.1], [0.2, 0.8]])
SERIES = np.random.default_rng(1).normal(2.5 * (np.arange(40) // 10 % 2))


def hidden_markov(y):
    shift = sample("shift", dist.LogNormal(1, 0.5))

    def step(previous, y):
        state = sample("state", dist.Categorical(jnp.asarray(STAY)[previous]))
        sample("y", dist.Normal(shift * state, 1), obs=y)
        return state, None

    scan(step, 0, y)


def forward(y, shifts, keep):
    """The joint density with each shift, with ``keep`` (steps, 2) times each row's likelihood."""
    alpha = np.outer(stats.lognorm(0.5, scale=np.e).pdf(shifts), [1, 0])
    for value, kept in zip(y, keep):
        likelihood = 1 if np.isnan(value) else stats.norm.pdf(value - np.outer(shifts, [0, 1]))
        alpha = alpha @ STAY * likelihood * kept
    return alpha.sum(axis=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:With these draws")
def test_the_states_of_a_hidden_markov_model_are_summed_out_exactly():
    post, shifts, keep = (
        nuts(hidden_markov, {"y": SERIES}),
        np.arange(0.01, 8, 0.01),
        np.ones((40, 2)),
    )
    joint = forward(SERIES, shifts, keep)
    assert "summed out" in post.method
    assert post.log_evidence == pytest.approx(np.log(0.01 * joint.sum()), abs=0.02)
    assert post["shift"].mean() == pytest.approx(shifts @ joint / joint.sum(), abs=0.02)
    loo = post.loo()
    for t in (9, 10, 20, 39):
        second = forward(SERIES, shifts, np.where(np.arange(40)[:, None] == t, [0, 1], keep))
        assert post[f"state[{t}]"].pmf(1) == pytest.approx(second.sum() / joint.sum(), abs=0.03)
        without = forward(np.where(np.arange(40) == t, np.nan, SERIES), shifts, keep)
        assert loo.pointwise[t] == pytest.approx(np.log(joint.sum() / without.sum()), abs=0.2)
    assert post.predict()["y[15]"].mean() == pytest.approx(post["shift"].mean(), abs=0.1)


def test_a_mixture_with_a_class_for_each_row_equals_its_marginal_form():
    def prior():
        return sample("gap", dist.HalfNormal(20)), jnp.array([0.7, 0.3])

    def explicit(y):
        gap, shares = prior()
        with numpyro.plate("rows", len(y)):
            sample("y", dist.Normal(gap * sample("kind", dist.Categorical(shares))), obs=y)

    def marginal(y):
        gap, shares = prior()
        parts = dist.Normal(gap * jnp.arange(2))
        sample("y", dist.MixtureSameFamily(dist.Categorical(shares), parts), obs=y)

    data = {"y": np.random.default_rng(0).normal(12.0 * (np.arange(30) < 10))}
    post, exact = nuts(explicit, data), jb.fit(marginal, data)
    assert_within_error(post, exact)
    np.testing.assert_allclose(post.loo().pointwise, exact.loo().pointwise, atol=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "hmc"}, '"auto" or "nuts"'),
        ({"method": "nuts", "seed": 0.5}, "seed must be"),
        ({"method": "nuts", "grid": {"p": (0, 1, 10)}}, "takes no grid"),
        ({"method": "nuts", "devices": jax.devices()}, "takes no devices"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(jb.JaxBayesError, match=message):
        jb.fit(coin, COIN, **options)


def test_a_refusal_for_accuracy_shows_the_call_that_samples():
    with pytest.raises(jb.AccuracyError) as refusal:
        jb.fit(coin, COIN, tol=1e-18)
    assert str(refusal.value).count('jb.fit(model, data, method="nuts")') == 1


def test_a_run_that_outgrows_its_memory_is_thinned(monkeypatch):
    monkeypatch.setattr(convergence, "MOST_VALUES", 1)
    monkeypatch.setattr(convergence, "LEAST_ESS", 2500)
    post = jb.fit(lambda: numpyro.sample("x", dist.Gamma(3, 1)), method="nuts")
    assert "1,000 draws, thinned by" in post.method
    assert post["x"].mean() == pytest.approx(3, abs=post.error * 3**0.5)
