"""Where there is no answer, the refusal names the cause."""

import jax.numpy as jnp
import numpyro.distributions as dist
import pytest
from numpyro import sample

import jaxbayes as jb
from jaxbayes.dist import Flat, ScalePrior


def separated():
    logits = sample("slope", Flat()) * jnp.array([-1.0, -0.2, 0.5])
    sample("y", dist.Bernoulli(logits=logits), obs=jnp.array([0, 0, 1]))


def only_a_sum():
    sample("y", dist.Normal(sample("a", Flat()) + sample("b", Flat()), 1.0), obs=3.0)


def only_a_product():
    sample("y", dist.Normal(sample("a", Flat()) * sample("b", Flat()), 0.1), obs=3.0)


def unused():
    sample("spare", Flat())
    sample("y", dist.Normal(sample("mu", Flat()), 1.0), obs=3.0)


def one_reading():
    sample("y", dist.Normal(sample("mu", Flat()), sample("sigma", ScalePrior())), obs=3.0)


def low_plateau():
    # The likelihood falls by a factor of 1e9, and then no further.
    bump = jnp.exp(-(sample("mu", Flat()) ** 2))
    sample("y", dist.Bernoulli(1e-9 + 0.9 * bump), obs=1)


def one_serial_number():
    made = sample("made", dist.ImproperUniform(dist.constraints.positive_integer, (), ()))
    sample("serial", dist.DiscreteUniform(1, made), obs=60)


@pytest.mark.parametrize(
    ("model", "direction"),
    [
        (separated, "'slope' grows"),
        (only_a_sum, "'a' grows.*'b' falls|'a' falls.*'b' grows"),
        (only_a_product, "'[ab]' (grows|falls)"),
        (unused, "'spare' (grows|falls)"),
        (one_reading, "'sigma' (grows|falls)"),
        (low_plateau, "'mu' (grows|falls)"),
        (one_serial_number, "'made' grows"),
    ],
)
def test_an_improper_posterior_names_its_direction(model, direction):
    with pytest.raises(jb.ImproperPosteriorError, match=direction):
        jb.fit(model)


def test_a_very_long_ridge_that_does_end_is_no_false_alarm():
    def model(y):
        a, b = sample("a", dist.Normal(0, 1e7)), sample("b", dist.Normal(0, 1e7))
        sample("y", dist.Normal(a + b, 1.0), obs=y)

    assert jb.fit(model, {"y": 3.0})["a"].std() == pytest.approx(1e7 / 2**0.5, rel=1e-6)


def test_readings_that_no_value_can_reconcile():
    def model(y):
        x = sample("x", dist.Normal(0, 10))
        sample("y", dist.Uniform(x - 1, x + 1), obs=y)

    with pytest.raises(jb.ImpossibleDataError, match=r"'y'.*row"):
        jb.fit(model, {"y": [0.0, 0.5, 2.6]})


def test_a_tolerance_below_rounding_says_how_close_it_came():
    with pytest.raises(jb.AccuracyError, match=r"reached an error of \d.* Rounding"):
        jb.fit(lambda: sample("x", dist.Normal(1e6, 1e-3)), tol=1e-13)
