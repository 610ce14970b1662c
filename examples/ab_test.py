"""An A/B test: how likely is B to be better, and what would a wrong choice cost?"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from common import panels, save

import jaxbayes as jb

TOLERABLE = 1e-4
"""The conversion rate that we are willing to lose, on average, by deciding now."""


def pages(visits, sales=None):
    a = numpyro.sample("a", dist.Beta(1, 19))
    b = numpyro.sample("b", dist.Beta(1, 19))
    numpyro.sample("sales", dist.Binomial(visits, jnp.stack([a, b])), obs=sales)


post = jb.fit(pages, {"visits": [2400, 2350], "sales": [108, 134]})  # made-up counts
lift = post.derive(lambda a, b: b / a - 1)
losses = {
    "A": post.expect(lambda a, b: jnp.maximum(b - a, 0)),
    "B": post.expect(lambda a, b: jnp.maximum(a - b, 0)),
}
print(f"Chance that B is better: {post.prob(lambda a, b: b > a):.4f}")
print("Lift: {:.1%}, with 95% from {:.1%} to {:.1%}".format(lift.median(), *lift.interval(0.95)))
for page, loss in losses.items():
    print(f"Expected loss of choosing {page}: {loss:.6f}")
best = min(losses, key=losses.get)
print(f"Choose {best}." if losses[best] < TOLERABLE else "Keep testing.")

left, right = panels(1, 2)
for name in post.names:
    jb.plot.marginal(post[name], "conversion rate", label=name.upper(), ax=left)
jb.plot.marginal(lift, "lift of B over A", ax=right)
save(left, "ab-test")
