"""Priors for a scale: a change of coordinates is not a change of prior, if the Jacobian is kept."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from common import report, save
from datasets import VALUES
from numpyro.distributions.constraints import positive

import jaxbayes as jb

# Each prior is on some function of sigma, and comes with the way back to sigma. The first three
# are the same prior. Their evidences differ only because d(sigma²)/sigma² = 2 d(sigma)/sigma.
PRIORS = {
    "inverse_sigma2": (jb.dist.ScalePrior(), jnp.sqrt),
    "inverse_sigma": (jb.dist.ScalePrior(), lambda sigma: sigma),
    "flat_log_sigma": (jb.dist.Flat(), jnp.exp),
    "flat_sigma": (jb.dist.Flat(positive), lambda sigma: sigma),
    "flat_sigma2": (jb.dist.Flat(positive), jnp.sqrt),
}


def normal(name, y=None):
    prior, to_sigma = PRIORS[name]
    mu = numpyro.sample("mu", jb.dist.Flat())
    sigma = numpyro.deterministic("sigma", to_sigma(numpyro.sample("scale", prior)))
    numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


answers, ax = {}, None
for name in PRIORS:
    post = jb.fit(normal, {"name": name, "y": VALUES})
    answers[f"scale.{name}.mean_sigma"] = post["sigma"].mean()
    answers[f"scale.{name}.mean_sigma2"] = post.expect(lambda sigma: sigma**2)
    answers[f"scale.{name}.log_evidence"] = post.log_evidence
    ax = jb.plot.marginal(post, "sigma", prob=None, label=name, ax=ax)


def waiting_time(y=None):
    theta = numpyro.sample("theta", jb.dist.ScalePrior())
    numpyro.sample("y", dist.Exponential(1 / theta), obs=y)


# Under the prior 1/theta, the ratio y/theta is Exponential(1) after the data just as before them.
post = jb.fit(waiting_time, {"y": 2.0})
ratio = post.derive(lambda theta, y: y / theta)
answers["scale.pivot.median"] = post["theta"].median()
answers["scale.pivot.log_evidence"] = post.log_evidence
report(answers)
print(f"y/theta has mean {ratio.mean():.6f} and sd {ratio.std():.6f}.")
print(f"The mean of theta is {post['theta'].mean()}.")
save(ax, "scale-priors")
