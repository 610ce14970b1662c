"""The O-rings of the space shuttle: what did 23 flights say about a launch at 31 °F?"""

import numpy as np
import numpyro
import numpyro.distributions as dist
from common import panels, save
from datasets import FLIGHTS
from jax.nn import sigmoid

import jaxbayes as jb


def o_rings(temperature, failures=None):
    alpha = numpyro.sample("alpha", jb.dist.Flat())
    beta = numpyro.sample("beta", jb.dist.Flat())
    numpyro.sample("failures", dist.Binomial(6, logits=alpha + beta * temperature), obs=failures)


def chance(alpha, beta, temperature):
    return sigmoid(alpha + beta * temperature)


post = jb.fit(o_rings, FLIGHTS)
print(post)
launch = post.predict({"temperature": [31]})
print(f"Chance of at least one failed ring at 31 °F: {launch['failures[0]'].sf(0):.7f}")

left, middle, right = panels(1, 3)
jb.plot.joint(post, "alpha", "beta", ax=left)
jb.plot.band(post, chance, np.linspace(30, 85, 200), ax=middle)
middle.set(xlabel="temperature (°F)", ylabel="chance that a ring fails")
jb.plot.predictive(launch, ax=right)
right.set(xlabel="failed rings at 31 °F")
save(left, "challenger")
save(jb.plot.corner(post), "challenger-corner")
