"""Nuisance parameters: what they cost, and four ways to remove one without a prior."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import panels, report, save
from datasets import FLIGHTS, VALUES
from numpyro.distributions.constraints import positive
from scipy.special import comb

import jaxbayes as jb
from jaxbayes.dist import Flat, ScalePrior


def normal(y):
    mu, variance = numpyro.sample("mu", Flat()), numpyro.sample("variance", ScalePrior())
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variance)), obs=y)


def gamma(y):
    shape, rate = numpyro.sample("shape", ScalePrior()), numpyro.sample("rate", ScalePrior())
    numpyro.sample("y", dist.Gamma(shape, rate), obs=y)


def o_rings(temperature, failures):
    alpha, beta = numpyro.sample("alpha", Flat()), numpyro.sample("beta", Flat())
    numpyro.sample("failures", dist.Binomial(6, logits=alpha + beta * temperature), obs=failures)


information = {
    "normal": jb.likelihood.information(normal, {"y": 0}, "mu", at={"mu": 0, "variance": 9}),
    "gamma": jb.likelihood.information(gamma, {"y": 1}, "shape", at={"shape": 3, "rate": 2}),
    "challenger": jb.likelihood.information(o_rings, FLIGHTS, "beta"),
}
answers = {}
for name, found in information.items():
    answers[f"fisher.{name}.i11"] = found.matrix.loc[found.name, found.name]
    for field in ("loss", "bound_known", "bound_unknown"):
        answers[f"fisher.{name}.{field}"] = getattr(found, field)


def sum_of_squares(ss, n):
    """A marginal likelihood uses a statistic whose law is free of the nuisance parameter."""
    variance = numpyro.sample("variance", ScalePrior())
    numpyro.sample("ss", dist.Gamma((n - 1) / 2, 0.5 / variance), obs=ss)


def two_groups(successes):
    """Two groups of 4 trials, the first with `ratio` times the odds of the second."""
    ratio, odds = numpyro.sample("ratio", ScalePrior()), numpyro.sample("odds", ScalePrior())
    logits = jnp.log(odds * jnp.array([ratio, 1]))
    numpyro.sample("successes", dist.Binomial(4, logits=logits), obs=successes)


def given_the_total(first):
    """A conditional likelihood fixes a statistic that holds all that is known of the nuisance."""
    ratio, k = numpyro.sample("ratio", Flat(positive)), np.arange(5)
    logits = np.log(comb(4, k) * comb(4, 4 - k)) + k * jnp.log(ratio)
    numpyro.sample("first", dist.Categorical(logits=logits), obs=first)


profile, integrated = jb.likelihood.profile, jb.likelihood.integrated
values, groups = {"y": VALUES}, {"successes": [3, 1]}
spread = {"ss": VALUES.var() * len(VALUES), "n": len(VALUES)}
curves = {
    "variance.profile": (profile(normal, values, "variance"), 9),
    "variance.integrated": (integrated(normal, values, "variance"), 9),
    "variance.marginal": (profile(sum_of_squares, spread, "variance"), 9),
    "mean.profile": (profile(normal, values, "mu"), 6),
    "odds.conditional": (profile(given_the_total, {"first": 3}, "ratio"), 1),
    "odds.profile": (profile(two_groups, groups, "ratio"), 1),
}
for name, (curve, value) in curves.items():
    answers[f"nuisance.{name}.maximiser"] = curve.maximiser
    answers[f"nuisance.{name}.log_ratio"] = curve.log_ratio(value)
report(answers)

left, right = panels(1, 2)
variances, ratios = np.linspace(3.5, 14, 100), np.geomspace(0.1, 1000, 100)
for ax, x, prefix in ((left, variances, "variance."), (right, ratios, "odds.")):
    for style, name in zip(["-", "-", ":"], [name for name in curves if name.startswith(prefix)]):
        ax.plot(x, np.exp(curves[name][0].log_ratio(x)), style, label=name.removeprefix(prefix))
density = jb.fit(normal, values)["variance"].pdf(variances)
left.plot(variances, density / density.max(), "k--", label="posterior")
# On a log axis, the density is that of the log of the ratio.
density = jb.fit(two_groups, groups)["ratio"].pdf(ratios) * ratios
right.plot(ratios, density / density.max(), "k--", label="posterior")
left.set(xlabel="variance", ylabel="share of the maximum")
right.set(xlabel="odds ratio", xscale="log")
for ax in (left, right):
    ax.legend(frameon=False, fontsize="small")
save(left, "nuisance")
