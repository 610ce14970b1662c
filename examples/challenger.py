"""The O-rings in full: both kinds of grid, draws, a band, a forecast and a check by NUTS."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from common import describe, panels, report, save
from datasets import FLIGHTS
from jax.nn import sigmoid

import jaxbayes as jb


def o_rings(temperature, failures=None):
    alpha = numpyro.sample("alpha", jb.dist.Flat())
    beta = numpyro.sample("beta", jb.dist.Flat())
    theta = numpyro.deterministic("theta", sigmoid(alpha + beta * temperature))
    numpyro.sample("failures", dist.Binomial(6, theta), obs=failures)


post = jb.fit(o_rings, FLIGHTS)
launch = post.predict({"temperature": [31]})

answers = {}
for name in post.names:
    answers |= describe(f"challenger.{name}", post[name])
    answers[f"challenger.mode_{name}"] = post.mode()[name]
for x in (31, 53, 70, 81):
    answers |= describe(f"challenger.theta{x}", post.predict({"temperature": [x]})["theta"])
answers["challenger.log_evidence"] = post.log_evidence
answers["challenger.correlation"] = post.corr().loc["alpha", "beta"]
answers["challenger.at_least_one"] = launch["failures"].sf(0)
answers["challenger.loo"] = post.loo().elpd
answers |= {f"challenger.pmf31.k{k}": launch["failures"].pmf(k) for k in range(7)}
report(answers)

# The textbook method: the midpoints of a box, chosen by hand. Most of its nodes miss the ridge.
boxed = jb.fit(o_rings, FLIGHTS, grid={"alpha": (-15, 27, 300), "beta": (-0.47, 0.18, 300)})
weights, draws = np.exp(boxed.grid.log_weights), boxed.sample(10_000, seed=0)
print(f"Evaluations: {boxed.evaluations:,} in the box, {post.evaluations:,} when self-placed")
for name in boxed.names:
    summed, error = weights @ boxed.grid.nodes[name], draws[name].std() / 100
    print(f"{name}: weighted sum {summed:.5f}, draws {draws[name].mean():.5f} ± {error:.5f}")

check = jb.cross_check(post)
print(check)

(pair, band), (forecast, nuts) = panels(2, 2)
jb.plot.joint(boxed, ax=pair)
pair.plot(draws["alpha"][:200], draws["beta"][:200], ".", color="black", markersize=2)
jb.plot.band(post, "theta", np.linspace(30, 85, 200), ax=band)
jb.plot.predictive(launch, ax=forecast)
jb.plot.cross_check(check, "beta", ax=nuts)
save(pair, "challenger-in-full")
