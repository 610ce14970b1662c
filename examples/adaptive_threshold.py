"""Find a detection threshold in few trials, by always testing the level that would teach most."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from common import panels, save
from jax.nn import sigmoid
from scipy.special import expit

import jaxbayes as jb

THRESHOLD, SPREAD, TRIALS = 1.3, 0.5, 30


def observer(level, seen=None):
    threshold = numpyro.sample("threshold", dist.Normal(0, 2))
    spread = numpyro.sample("spread", dist.LogNormal(-0.5, 0.5))
    chance = numpyro.deterministic("chance", sigmoid((level - threshold) / spread))
    numpyro.sample("seen", dist.Bernoulli(chance), obs=seen)


levels, rng = np.linspace(-5, 5, 41), np.random.default_rng(1)
run = [jb.prior(observer)]
for trial in range(1, TRIALS + 1):
    gains = run[-1].next_test([{"level": [level]} for level in levels])["information_gain"]
    level = levels[gains.to_numpy().argmax()]
    seen = rng.random() < expit((level - THRESHOLD) / SPREAD)  # a simulated observer answers
    run.append(run[-1].update({"level": [level], "seen": [seen]}))
    if trial % 5 == 0:
        threshold = run[-1]["threshold"]
        print(
            f"trial {trial:2}: level {level:5.2f}, expected gain {gains.max():.3f} nats, "
            f"threshold {threshold.mean():.2f} ± {threshold.std():.2f}"
        )
print(f"The simulated observer's threshold is {THRESHOLD}.")

left, right = panels(1, 2)
jb.plot.updating(run[::5], "threshold", ax=left)
jb.plot.band(run[-1], "chance", np.linspace(-2, 4, 60), ax=right)
save(left, "adaptive-threshold")
