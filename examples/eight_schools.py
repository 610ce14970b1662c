"""Did coaching raise test scores? Eight schools, partly pooled.

The estimates are from Rubin (1981), Journal of Educational Statistics 6, 377-401.
"""

import numpyro
import numpyro.distributions as dist
from common import panels, save

import jaxbayes as jb

SCHOOLS = {
    "gain": [28, 8, -3, 7, -1, 1, 18, 12],
    "standard_error": [15, 10, 16, 11, 9, 11, 10, 18],
}


def coaching(standard_error, gain=None):
    average = numpyro.sample("average", dist.Normal(0, 15))
    spread = numpyro.sample("spread", dist.HalfNormal(10))
    with numpyro.plate("schools", len(standard_error)):
        offset = numpyro.sample("offset", dist.Normal(0, spread))
        effect = numpyro.deterministic("effect", average + offset)
        numpyro.sample("gain", dist.Normal(effect, standard_error), obs=gain)


post = jb.fit(coaching, SCHOOLS)
print(post)
print(f"Chance that A beats C: {post.prob(lambda effect: effect[0] > effect[2]):.4f}")
ninth = post.predict({"standard_error": [12]})["effect[0]"]
print(f"Chance that coaching helps in a ninth school: {ninth.sf(0):.4f}")

left, right = panels(1, 2)
jb.plot.forest(post, "effect", raw=SCHOOLS["gain"], labels=list("ABCDEFGH"), ax=left)
jb.plot.marginal(post, "spread", ax=right)
save(left, "eight-schools")
