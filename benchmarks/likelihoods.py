"""Likelihood families, each as a NumPyro distribution and as a hand-written formula.

A family has a linear predictor ``eta``, and may have a dispersion ``d``. Its formula comes in two
parts, as a careful author of a kernel would write it: ``term`` depends on eta and runs in the inner
loop, and ``rest`` does not and is summed once. ``k`` is a row's trials, or its censoring flag.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import ndtr
from numpyro import sample
from scipy.special import expit, gammaln

PRIOR_SD = 2.0
DISPERSION = 1.5
"""The true dispersion, which a model with a predictor takes as known."""
STUDENT_DF = 4.0
HALF_LOG_2PI = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class Family:
    law: Callable[..., dist.Distribution]
    """(eta, d, k)"""
    draw: Callable[..., tuple[np.ndarray, np.ndarray | None]]
    """(rng, eta) -> (y, k)"""
    term: Callable[..., Any]
    """(eta, d, y, k), in operations that Numba compiles."""
    rest: Callable[..., Any]
    """(d, y, k)"""
    dispersed: bool = True
    logged: bool = False
    """Whether the formula takes log(y) in place of y."""


def _logit(eta, d, y, k):
    return y * eta - k * (np.maximum(eta, 0.0) + np.log1p(np.exp(-np.abs(eta))))


def _probit(eta, d, y, k):
    tail = math.erfc(abs(eta) / math.sqrt(2)) / 2 + 1e-300
    rare = y if eta < 0 else k - y
    return rare * math.log(tail) + (k - rare) * math.log1p(-tail)


def _single_probit(eta, d, y, k):
    return math.log(math.erfc((1 - 2 * y) * eta / math.sqrt(2)) / 2 + 1e-300)


def _choices(d, y, k):
    return gammaln(k + 1) - gammaln(y + 1) - gammaln(k - y + 1)


def _bernoulli(law: Callable[..., dist.Distribution], term: Callable[..., Any]) -> Family:
    def draw(rng, eta):
        return rng.binomial(1, expit(eta)), None

    return Family(lambda eta, d, k: law(eta), draw, term, _choices, dispersed=False)


def _binomial(law: Callable[..., dist.Distribution], term: Callable[..., Any]) -> Family:
    def draw(rng, eta):
        trials = rng.integers(2, 12, len(eta))
        return rng.binomial(trials, expit(eta)), trials

    return Family(lambda eta, d, k: law(eta, k), draw, term, _choices, dispersed=False)


def _lifetimes(rng, eta):
    life, end = np.exp(eta) * rng.weibull(DISPERSION, len(eta)), rng.uniform(1, 3, len(eta))
    return np.minimum(life, end), life > end


def _square(eta, d, y, k):
    return -0.5 / (d * d) * (y - eta) ** 2


_STUDENT_CONSTANT = gammaln((STUDENT_DF + 1) / 2) - gammaln(STUDENT_DF / 2)

FAMILIES = {
    "bernoulli_logits": _bernoulli(lambda eta: dist.Bernoulli(logits=eta), _logit),
    "bernoulli_probs": _bernoulli(lambda eta: dist.Bernoulli(jax.nn.sigmoid(eta)), _logit),
    "bernoulli_probit": _bernoulli(lambda eta: dist.Bernoulli(ndtr(eta)), _single_probit),
    "binomial_logits": _binomial(lambda eta, k: dist.Binomial(k, logits=eta), _logit),
    "binomial_probs": _binomial(lambda eta, k: dist.Binomial(k, jax.nn.sigmoid(eta)), _logit),
    "binomial_probit": _binomial(lambda eta, k: dist.Binomial(k, ndtr(eta)), _probit),
    "poisson": Family(
        lambda eta, d, k: dist.Poisson(jnp.exp(eta)),
        lambda rng, eta: (rng.poisson(np.exp(eta)), None),
        lambda eta, d, y, k: y * eta - np.exp(eta),
        lambda d, y, k: -gammaln(y + 1),
        dispersed=False,
    ),
    "negative_binomial": Family(
        lambda eta, d, k: dist.NegativeBinomial2(jnp.exp(eta), d),
        lambda rng, eta: (rng.poisson(rng.gamma(DISPERSION, np.exp(eta) / DISPERSION)), None),
        lambda eta, d, y, k: y * eta - (y + d) * np.log(d + np.exp(eta)),
        lambda d, y, k: gammaln(y + d) - gammaln(d) - gammaln(y + 1) + d * np.log(d),
    ),
    "normal": Family(
        lambda eta, d, k: dist.Normal(eta, d),
        lambda rng, eta: (rng.normal(eta, DISPERSION), None),
        _square,
        lambda d, y, k: -np.log(d) - HALF_LOG_2PI,
    ),
    "student_t": Family(
        lambda eta, d, k: dist.StudentT(STUDENT_DF, eta, d),
        lambda rng, eta: (eta + DISPERSION * rng.standard_t(STUDENT_DF, len(eta)), None),
        lambda eta, d, y, k: (
            -(STUDENT_DF + 1) / 2 * np.log(1 + (y - eta) ** 2 / (STUDENT_DF * d * d))
        ),
        lambda d, y, k: _STUDENT_CONSTANT - np.log(d * math.sqrt(STUDENT_DF * math.pi)),
    ),
    "gamma": Family(
        lambda eta, d, k: dist.Gamma(d, d * jnp.exp(-eta)),
        lambda rng, eta: (rng.gamma(DISPERSION, np.exp(eta) / DISPERSION), None),
        lambda eta, d, y, k: -d * (eta + y * np.exp(-eta)),
        lambda d, y, k: d * np.log(d) - gammaln(d) + (d - 1) * np.log(y),
    ),
    "lognormal": Family(
        lambda eta, d, k: dist.LogNormal(eta, d),
        lambda rng, eta: (rng.lognormal(eta, DISPERSION), None),
        _square,
        lambda d, y, k: -np.log(d) - HALF_LOG_2PI - y,
        logged=True,
    ),
    "censored_weibull": Family(
        lambda eta, d, k: dist.RightCensoredDistribution(dist.Weibull(jnp.exp(eta), d), k),
        _lifetimes,
        lambda eta, d, y, k: (1 - k) * d * (y - eta) - np.exp(d * (y - eta)),
        lambda d, y, k: (1 - k) * (np.log(d) - y),
        logged=True,
    ),
}


@dataclass(frozen=True)
class Regression:
    """A family with up to three predictors. With none, its dispersion is a parameter instead."""

    family: Family
    predictors: int

    @property
    def free_dispersion(self) -> bool:
        return self.family.dispersed and not self.predictors

    @property
    def names(self) -> list[str]:
        slopes = [f"b{i + 1}" for i in range(self.predictors)]
        return ["a", *slopes, *["log_d"] * self.free_dispersion]

    def model(self) -> Callable[..., None]:
        def model(y, k=None, x1=None, x2=None, x3=None):
            values = {name: sample(name, dist.Normal(0, PRIOR_SD)) for name in self.names}
            eta = values["a"]
            for name, x in zip(self.names[1:], (x1, x2, x3)[: self.predictors]):
                eta = eta + values[name] * x
            d = jnp.exp(values["log_d"]) if self.free_dispersion else DISPERSION
            sample("y", self.family.law(eta, d, k), obs=y)

        return model

    def data(self, rows: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(rows)
        x = rng.normal(size=(self.predictors, rows))
        y, k = self.family.draw(rng, 0.3 + 0.4 * x.sum(0))
        columns = {f"x{i + 1}": column for i, column in enumerate(x)}
        return {"y": y, **columns} | ({} if k is None else {"k": k})
