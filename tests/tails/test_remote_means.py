"""Moments that are finite, but come from values too large for a rule to sum."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

import jaxbayes as jb


def single():
    sample("a", dist.Normal().expand([1]))


def gaussian():
    sample("a", dist.Normal().expand([5]))


def mixed():
    sample("a", dist.Normal().expand([2]))
    sample("b", dist.Gamma(3, 1).expand([2]))
    sample("c", dist.StudentT(6))


@pytest.mark.parametrize(("model", "s"), [(single, 12), (gaussian, 8), (mixed, 10)])
def test_the_sd_of_a_very_wide_lognormal_is_finite(model, s):
    found = jb.fit(model).derive(lambda a: jnp.exp(s * a[0]))
    assert found.std() == pytest.approx(np.exp(s * s), rel=max(3 * found.error, 1e-5))
    assert found.distribution.estimated_moments.error < 1e-2
