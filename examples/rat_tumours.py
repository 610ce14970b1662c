"""Tumour rates in 71 groups of control rats: what do 70 earlier experiments say about the last?

The counts are from Tarone (1982), Biometrics 38, 215-220.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist
from common import panels, save

import jaxbayes as jb

# fmt: off
TUMOURS = np.array([
    0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2,
    1, 5, 2, 5, 3, 2, 7, 7, 3, 3, 2, 9, 10, 4, 4, 4, 4, 4, 4, 4, 10, 4, 4, 4, 5, 11, 12, 5, 5,
    6, 5, 6, 6, 6, 6, 16, 15, 15, 9, 4,
])
RATS = np.array([
    20, 20, 20, 20, 20, 20, 20, 19, 19, 19, 19, 18, 18, 17, 20, 20, 20, 20, 19, 19, 18, 18, 25,
    24, 23, 20, 20, 20, 20, 20, 20, 10, 49, 19, 46, 27, 17, 49, 47, 20, 20, 13, 48, 50, 20, 20,
    20, 20, 20, 20, 20, 48, 19, 19, 19, 22, 46, 49, 20, 20, 23, 19, 22, 20, 20, 20, 52, 46, 47,
    24, 14,
])
# fmt: on


def experiments(rats, tumours=None):
    usual = numpyro.sample("usual", dist.Uniform(0, 1))
    likeness = numpyro.sample("likeness", dist.LogNormal(3, 1.5))
    with numpyro.plate("experiments", len(rats)):
        rate = numpyro.sample("rate", dist.Beta(usual * likeness, (1 - usual) * likeness))
        numpyro.sample("tumours", dist.Binomial(rats, rate), obs=tumours)


post = jb.fit(experiments, {"rats": RATS, "tumours": TUMOURS})
print(post.summary().loc[["usual", "likeness", "rate[0]", "rate[70]"]].round(4))
print(f"The last experiment saw {TUMOURS[-1] / RATS[-1]:.3f}, which shrinks to", post["rate[70]"])
new = post.predict({"rats": [20]})["tumours[0]"]
print(f"A new group of 20 has no tumour with probability {new.pmf(0):.4f}")

left, right = panels(1, 2)
jb.plot.forest(post, "rate", raw=TUMOURS / RATS, ax=left)
jb.plot.marginal(new, "tumours in a new group of 20", ax=right)
save(left, "rat-tumours")
