"""What will your offer be, given that a friend was offered within 5 thousand of it?"""

import numpy as np
import numpyro
import numpyro.distributions as dist
from common import describe, panels, report, save
from scipy.optimize import brentq

import jaxbayes as jb


def offers(friend=None):
    yours = numpyro.sample("yours", jb.dist.Triangular(90, 100, 110))
    numpyro.sample("friend", dist.Uniform(yours - 5, yours + 5), obs=friend)


post = jb.fit(offers, {"friend": 93.0})
yours = post["yours"]


def half_width(centre):
    """Of the interval around a centre that holds 95%."""
    return brentq(lambda h: yours.cdf(centre + h) - yours.cdf(centre - h) - 0.95, 0, 10)


answers = describe("salary", yours, [0.025, 0.975]) | {
    "salary.prior_below_93": jb.prior(offers)["yours"].cdf(93),
    "salary.better_than_friend": post.prob(lambda yours: yours > 93),
    "salary.mode": yours.mode(),
    "salary.median": yours.median(),
    "salary.log_evidence": post.log_evidence,
    "salary.half_width_mean": half_width(yours.mean()),
    "salary.half_width_median": half_width(yours.median()),
    "salary.hdi_lower": yours.hdi(0.95)[0][0],
}

# Which offer to the friend would leave you the least uncertain?
friend = np.arange(86.0, 115.0)
fits = jb.fit_many(offers, [{"friend": offer} for offer in friend])
sds = {offer: fit["yours"].std() for offer, fit in zip(friend, fits)}
answers |= {f"salary.sd_given.offer{offer}": sds[offer] for offer in (86, 90, 93, 95, 100)}
report(answers)
print(f"The most telling offers are the most extreme, such as {min(sds, key=sds.get):g}.")

left, right = panels(1, 2)
jb.plot.updating(post, ax=left)
right.plot(friend, list(sds.values()))
right.set(xlabel="friend's offer", ylabel="posterior sd of yours", ylim=0)
save(left, "salary")
