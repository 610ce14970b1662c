"""Moments that diverge only where another parameter is far from the mode."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate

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
