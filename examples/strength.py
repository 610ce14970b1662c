"""Three tests of a material's strength, taken in one at a time, under three kinds of noise."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from common import describe, panels, report, save

import jaxbayes as jb

READINGS = [1.05, 1.10, 1.15]


def uniform(x, error):
    return dist.Uniform(x - error, x + error)


def normal(x, error):
    """With the mean and the sd of the uniform error."""
    return dist.Normal(x, error / 3**0.5)


def lognormal(x, error):
    """With that mean and sd too."""
    variance = jnp.log1p(error**2 / 3 / x**2)
    return dist.LogNormal(jnp.log(x) - variance / 2, jnp.sqrt(variance))


def material(noise, spread=0.1, error=0.15):
    def model(reading=None):
        strength = numpyro.sample("strength", dist.Uniform(1 - spread, 1 + spread))
        numpyro.sample("reading", noise(strength, error), obs=reading)

    return model


MODELS = {
    "uniform": material(uniform),
    "wide_prior": material(uniform, spread=0.15),
    "wide_test": material(uniform, error=0.2),
    "wide_both": material(uniform, spread=0.15, error=0.2),
    "normal": material(normal),
    "lognormal": material(lognormal),
}

answers, runs = {}, {}
for name, model in MODELS.items():
    runs[name] = run = [jb.prior(model)]
    for count, reading in enumerate(READINGS, 1):
        run.append(run[-1].update({"reading": [reading]}))
        key, strength = f"strength.{name}.after{count}", run[-1]["strength"]
        if "normal" in name:
            answers |= describe(key, strength, [0.05, 0.5])
        else:
            answers[f"{key}.lower"], answers[f"{key}.upper"] = strength.interval(1)
            answers |= describe(key, strength, [])
        answers[f"{key}.log_evidence"] = run[-1].log_evidence
    gap = run[-1].log_evidence - jb.fit(model, {"reading": READINGS}).log_evidence
    print(f"{name}: one test at a time and all at once differ by {abs(gap):.0e} nats")
report(answers)

axes = panels(3, 3)
for row, name in zip(axes, ["uniform", "normal", "lognormal"]):
    for ax, reading, before, after in zip(row, READINGS, runs[name], runs[name][1:]):
        jb.plot.updating(after, since=before, ax=ax).set_title(f"{name} noise, reading {reading}")
save(axes[0, 0], "strength")
