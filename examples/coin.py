"""A bent coin under several priors: when does the prior matter?"""

import numpyro
import numpyro.distributions as dist
from common import describe, panels, report, save

import jaxbayes as jb

TRUTH = 0.78
PRIORS = {
    "flat": lambda: dist.Uniform(0, 1),
    "normal": lambda: dist.TruncatedNormal(0.5, 0.05, low=0, high=1),
    "box": lambda: dist.Uniform(0.5, 0.7),
    "good": lambda: dist.TruncatedNormal(0.75, 0.05, low=0, high=1),
}
TOSSES = {"4of5": {"heads": 4, "flips": 5}, "78of100": {"heads": 78, "flips": 100}}


def coin(prior, flips, heads=None):
    theta = numpyro.sample("theta", PRIORS[prior]())
    numpyro.sample("heads", dist.Binomial(flips, theta), obs=heads)


answers, axes = {}, panels(2, 3)
for row, (tosses, data) in zip(axes, TOSSES.items()):
    posts = {prior: jb.fit(coin, data | {"prior": prior}) for prior in PRIORS}
    for ax, prior in zip(row, ["flat", "normal", "box"]):
        key, post = f"coin.{prior}.{tosses}", posts[prior]
        answers[f"{key}.mode"] = post["theta"].mode()
        answers |= describe(key, post["theta"]) | {f"{key}.log_evidence": post.log_evidence}
        jb.plot.updating(post, ax=ax).set_title(
            f"{prior} prior, {data['heads']} of {data['flips']}"
        )
    for prior, post in posts.items():
        squared = post.expect(lambda theta: (theta - TRUTH) ** 2)
        answers[f"coin.rms_error.{tosses}.{prior}"] = squared**0.5

five_heads = posts["flat"].derive(lambda theta: theta**5)
answers |= describe("coin.five_heads", five_heads, [0.05, 0.5, 0.95])
report(answers)
print(f"Predicted directly: {posts['flat'].predict({'flips': 5})['heads'].pmf(5):.7f}")
print(f"In closed form: {jb.conjugate.binomial(78, 100).predictive(5).pmf(5):.7f}")
print(f"If theta were known to be {TRUTH}: {TRUTH**5:.7f}")

save(axes[0, 0], "coin")
save(jb.plot.marginal(five_heads, "chance of five heads in a row", prob=0.9), "coin-five-heads")
