"""Moments that diverge only where another parameter is far from the mode."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import jaxbayes as jb

Y = 0.2 * np.sin(40 * np.linspace(-1, 1, 400))


def model_of(prior, conditional):
    def model(y):
        s = numpyro.sample("s", prior)
        numpyro.sample("u", conditional(s))
        numpyro.sample("y", dist.Normal(0, s), obs=y)

    return model


def lognormal(s):
    return dist.LogNormal(0, s)


def finite(marginal):
    return [bool(np.isfinite(marginal.mean())), bool(np.isfinite(marginal.std()))]


@pytest.mark.parametrize(
    ("prior", "conditional", "expected"),
    [
        # The k-th moment of the lognormal is E[exp(k² s² / 2)].
        (dist.HalfCauchy(1), lognormal, [False, False]),
        (dist.Exponential(1), lognormal, [False, False]),
        (dist.HalfNormal(1.1), lognormal, [False, False]),
        (dist.HalfNormal(0.9), lognormal, [True, False]),
        (dist.HalfNormal(0.55), lognormal, [True, False]),
        (dist.HalfNormal(0.45), lognormal, [True, True]),
        (dist.Uniform(0, 1), lognormal, [True, True]),
        # These have the moments below their shape.
        (dist.HalfCauchy(1), lambda s: dist.StudentT(100 * s), [False, False]),
        (dist.HalfCauchy(1), lambda s: dist.StudentT(2.5 + 100 * s), [True, True]),
        (dist.HalfCauchy(1), lambda s: dist.Pareto(1.0, 100 * s), [False, False]),
        (dist.HalfCauchy(1), lambda s: dist.InverseGamma(1.5 + 100 * s), [True, False]),
        (dist.HalfCauchy(1), lambda s: dist.Normal(0, s), [True, True]),
    ],
)
def test_a_parameter_and_its_multiples_have_the_moments_of_theory(prior, conditional, expected):
    post = jb.fit(model_of(prior, conditional), {"y": Y})
    assert finite(post["u"]) == finite(post.derive(lambda u: 3 * u + 1)) == expected
    assert finite(post["s"]) == [True, True]


def test_what_grows_slowly_or_only_near_the_mode_keeps_its_moments():
    post = jb.fit(model_of(dist.HalfCauchy(1), lognormal), {"y": Y[::10]})

    def integral(f):
        def term(s):
            return f(s) * (s / 0.14) ** -40 * np.exp(-(Y[::10] ** 2).sum() / 2 / s**2) / (1 + s * s)

        return integrate.quad(term, 0.04, 1, epsabs=0)[0]

    def mean_of(f):
        return integral(f) / integral(np.ones_like)

    assert post.derive(lambda u: jnp.log(u)).std() == pytest.approx(mean_of(np.square) ** 0.5)
    capped = post.derive(lambda u, s: jnp.where(s < 1, u, 0))
    assert capped.mean() == pytest.approx(mean_of(lambda s: np.exp(s * s / 2)), rel=1e-5)


@pytest.mark.parametrize(
    ("prior", "expected"), [(dist.HalfCauchy(1), [True, False]), (dist.LogNormal(), [True, True])]
)
def test_a_likelihood_whose_scale_may_grow_leaves_the_tail_of_the_prior(prior, expected):
    """With s integrated out, the likelihood falls only as a power of log(median)."""

    def model(y):
        median, s = numpyro.sample("median", prior), numpyro.sample("s", dist.HalfCauchy(1))
        numpyro.sample("y", dist.LogNormal(jnp.log(median), s), obs=y)

    assert finite(jb.fit(model, {"y": np.exp(Y)})["median"]) == expected


def test_each_data_set_of_a_batch_has_its_own_verdict():
    def model(width, y):
        model_of(dist.HalfNormal(width), lognormal)(y)

    posts = jb.fit_many(model, [{"width": np.array(w), "y": Y} for w in (2.0, 0.4, 0.8)])
    assert [finite(post["u"]) for post in posts] == [[False, False], [True, True], [True, False]]


@pytest.mark.parametrize(
    ("prior", "family", "expected"),
    [
        (dist.Exponential(1), dist.Normal, [False, False]),
        (dist.HalfNormal(0.8), dist.Normal, [True, False]),
        (dist.HalfNormal(0.3), dist.Normal, [True, True]),
        (dist.HalfNormal(0.3), dist.Laplace, [False, False]),
    ],
)
def test_the_exponential_of_a_real_parameter_has_the_same_moments(prior, family, expected):
    post = jb.fit(model_of(prior, lambda s: family(0, s)), {"y": Y})
    assert finite(post.derive(lambda u: jnp.exp(u))) == expected


GROUP = np.arange(400) % 20
IN_GROUPS = {"group": GROUP, "y": 0.3 * np.cos(GROUP) + Y / 2}


def test_a_group_without_rows_keeps_the_tails_of_its_prior():
    def model(group, y):
        freedom = numpyro.sample("freedom", dist.Gamma(30, 1))
        u = numpyro.sample("u", dist.StudentT(freedom, 0, 0.3).expand([22]))
        numpyro.sample("y", dist.Normal(u[group], 0.1), obs=y)

    table = jb.fit(model, IN_GROUPS).summary()
    assert table.index[table["mean"].isna()].tolist() == ["u[20]", "u[21]"]
    assert np.isfinite(table["sd"]).sum() == 21


def test_so_does_a_new_effect_beside_the_groups():
    def model(group, y):
        tau = numpyro.sample("tau", dist.HalfCauchy(1))
        u = numpyro.sample("u", dist.Normal(0, tau).expand([20]))
        numpyro.sample("new", dist.LogNormal(0, tau))
        numpyro.sample("y", dist.Poisson(5 * jnp.exp(u[group])), obs=y)

    post = jb.fit(model, {"group": GROUP, "y": np.rint(5 * np.exp(IN_GROUPS["y"]))})
    assert post["new"].mean() == np.inf
    assert finite(post["tau"]) == [True, True]


def student(y=None, least=0.0):
    freedom = least + numpyro.sample("freedom", dist.Gamma(2, 0.1))
    numpyro.sample("y", dist.StudentT(freedom, numpyro.sample("m", dist.Normal(0, 3))), obs=y)


@pytest.mark.parametrize(("least", "mean"), [(0.0, np.nan), (1.0, 0.0)])
def test_a_predicted_student_t_has_no_mean_rather_than_an_infinite_one(least, mean):
    y = stats.t(5).ppf(np.linspace(0.02, 0.98, 20))
    outcome = jb.fit(student, {"y": y, "least": least}).predict({})["y"]
    assert outcome.mean() == pytest.approx(mean, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize("rows", range(300, 900, 75))
def test_its_mean_is_given_however_faint_the_region_with_no_variance_is(rows):
    y = stats.t(5).ppf((np.arange(rows) + 0.5) / rows)
    outcome = jb.fit(student, {"y": y}).predict({})["y"]
    assert outcome.mean() == pytest.approx(0, abs=1e-6)
    assert outcome.std() > 1.2


def test_a_skew_outcome_keeps_its_mean_where_its_sd_has_no_mean():
    """Given s, those grow as exp(s² / 2) and exp(s²), and the prior falls between the two."""

    def model(y=None):
        numpyro.sample("y", lognormal(numpyro.sample("s", dist.HalfNormal(0.9))), obs=y)

    outcome = jb.fit(model, {"y": np.exp(Y)}).predict({})["y"]
    assert finite(outcome) == [True, False]
