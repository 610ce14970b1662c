"""Normal data with an unknown mean and variance, on the grid and in closed form."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import describe, panels, report, save
from datasets import VALUES
from jax.scipy.stats import norm

import jaxbayes as jb


def observe(mu, sigma2, y):
    sigma = numpyro.deterministic("sigma", jnp.sqrt(sigma2))
    numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


def vague(y=None):
    observe(numpyro.sample("mu", jb.dist.Flat()), numpyro.sample("sigma2", jb.dist.ScalePrior()), y)


def conjugate(y=None):
    """A guess of 5 at the variance is worth 4 values, and a guess of 3 at the mean is worth 2."""
    sigma2 = numpyro.sample("sigma2", dist.InverseGamma(4 / 2, 4 * 5 / 2))
    observe(numpyro.sample("mu", dist.Normal(3, jnp.sqrt(sigma2 / 2))), sigma2, y)


n, ybar = len(VALUES), VALUES.mean()
post = jb.fit(vague, {"y": VALUES})
posts = {
    "vague": post,
    "known_mean": post.condition(mu=5),
    "conjugate": jb.fit(conjugate, {"y": VALUES}),
}
exact = {
    "vague": jb.conjugate.normal(VALUES),
    "known_mean": jb.conjugate.normal(VALUES, known_mean=5),
    "conjugate": jb.conjugate.normal(VALUES, prior=jb.conjugate.NormalInverseGamma(3, 2, 2, 10)),
}

answers = {"normal.ybar": ybar, "normal.ss": ((VALUES - ybar) ** 2).sum()}
for prior, fit in posts.items():
    for name in [*fit.names, "sigma"]:
        answers |= describe(f"normal.{prior}.{name}", fit[name])
    if "mu" in fit.names:
        answers |= describe(f"normal.{prior}.y_new", fit.predict()["y"])
    answers[f"normal.{prior}.log_evidence"] = fit.log_evidence
    gap = fit["sigma2"].mean() - exact[prior]["sigma2"].mean()
    print(f"{prior}: the mean of sigma2 is within {abs(gap):.0e} of the closed form")


def averaged_density(x):
    """The density of mu given sigma, averaged over the posterior of sigma."""
    return post.expect(lambda sigma: norm.pdf(x, ybar, sigma / n**0.5))


answers["normal.vague.mu_bin"] = post.prob(lambda mu: (mu > 4.5) & (mu < 5.5))
answers["normal.vague.mu_density"] = averaged_density(5.5)
report(answers)

(pair, mean), (variance, new) = panels(2, 2)
draws = post.sample(4000, seed=0)
jb.plot.joint(post, "mu", "sigma2", ax=pair)
pair.plot(draws["mu"][:300], draws["sigma2"][:300], ".", color="black", markersize=2)

x = np.linspace(*post["mu"].interval(0.999), 25)
mean.hist(draws["mu"], 40, density=True, color="0.8", label="draws")
mean.plot(x, averaged_density(x), "o", color="C1", fillstyle="none", label="averaged")
mean.plot(x, exact["vague"]["mu"].pdf(x), "+", color="black", label="exact t")
jb.plot.marginal(post, "mu", prob=None, label="grid", color="C0", ax=mean)

jb.plot.marginal(post, "sigma2", prob=None, label="unknown mean", ax=variance)
jb.plot.marginal(posts["known_mean"], "sigma2", prob=None, label="known mean", ax=variance)
jb.plot.predictive(post, ax=new)
save(pair, "normal")
