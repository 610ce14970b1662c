"""Check a posterior against NumPyro's MCMC, and report the result."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from jaxbayes._analysis.agreement import LEAST_DRAWS, STATISTICS, check_by_mcmc
from jaxbayes._api.posterior import Posterior
from jaxbayes._core.progress import Progress
from jaxbayes._inference import checks, text
from jaxbayes._inference.text import MOST_PRINTED
from jaxbayes._jax.placement import on_own_devices
from jaxbayes.errors import JaxBayesError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class CrossCheck:
    """What `cross_check` found.

    Attributes
    ----------
    converged : bool
        Whether every r-hat is at most 1.05, every effective size is at least 100, and at most 0.5%
        of the transitions diverged. If not, the chains say nothing about the fit.
    table : pandas.DataFrame
        A row for each scalar. ``grid``, ``mcmc``, ``mcse`` and ``z`` compare the means. The same
        columns after ``sd_``, ``lower_`` and ``upper_`` compare the sds and the two 5% tails, the
        latter for up to 16 scalars. Then come ``r_hat`` and ``ess``. A z is NaN where it would mean
        nothing: for a mean without a finite sd, or an sd that a few extreme draws would decide.
    draws : dict
        The draws of each parameter, four chains end to end. Under AIES a chain is one walker.
    kernel : str
        "NUTS" or "AIES".
    divergences : int
        Divergent transitions after the warm-up.
    limit : float
        The largest absolute z that counts as agreement. It is about 4, and more with many scalars,
        for one false alarm in 1,000 checks.
    posterior : Posterior
        What was checked.

    Examples
    --------
    >>> import jaxbayes as jb, numpyro, numpyro.distributions as dist
    >>> def coin(flips, heads=None):
    ...     p = numpyro.sample("p", dist.Uniform(0, 1))
    ...     numpyro.sample("heads", dist.Binomial(flips, p), obs=heads)
    >>> check = jb.cross_check(jb.fit(coin, {"flips": 100, "heads": 78}))
    >>> check.kernel, check.draws["p"].shape
    ('NUTS', (4000,))
    """

    converged: bool
    _columns: Mapping[str, np.ndarray]
    draws: Mapping[str, np.ndarray]
    kernel: str
    divergences: int
    limit: float
    posterior: Posterior

    @cached_property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self._columns, index=self.posterior.fitted_model.shown_names)

    @property
    def agrees(self) -> bool:
        """Whether the chains converged, and every statistic is within Monte Carlo error."""
        return self.converged and self._worst()[0] <= self.limit

    @property
    def verdict(self) -> str:
        """One of "agrees", "disagrees" and "not converged"."""
        return "agrees" if self.agrees else "disagrees" if self.converged else "not converged"

    def _worst(self) -> tuple[float, str]:
        z = np.fmax(np.abs([self._columns[f"{prefix}z"] for prefix in STATISTICS]), 0)
        kind, row = np.unravel_index(z.argmax(), z.shape)
        name = self.posterior.fitted_model.shown_names[row]
        return float(z.max()), f"{list(STATISTICS.values())[kind]} of {name}"

    def _report(self) -> tuple[text.Rows, str]:
        rows = [["", "grid", "mcmc", "mcse", "z", "sd z", "lower z", "upper z", "r-hat", "ess"]]
        for name, row in self.table.head(MOST_PRINTED).iterrows():
            means = text.beside([row["grid"], row["mcmc"], row["mcse"]], row["sd_mcmc"])
            scores = [f"{row[f'{prefix}z']:.1f}" for prefix in STATISTICS]
            rows.append([name, *means, *scores, f"{row['r_hat']:#.4g}", f"{row['ess']:.0f}"])
        z, where = self._worst()
        finding = f"the largest |z| is {z:.1f}, for the {where}, and the limit is {self.limit:.1f}."
        verdicts = {
            "agrees": f"The grid agrees with {self.kernel}: {finding}",
            "disagrees": f"The grid disagrees with {self.kernel}: {finding}",
            "not converged": f"The {self.kernel} chains did not converge, so they say nothing "
            "about the grid. Try more draws.",
        }
        health = (
            f"largest r-hat {self.table['r_hat'].max():#.4g}, least effective size "
            f"{self.table['ess'].min():,.0f}, {self.divergences} divergences"
        )
        return rows, f"{verdicts[self.verdict]}\n{health}"

    def __repr__(self) -> str:
        return text.plain(*self._report())

    def _repr_html_(self) -> str:
        return text.html(*self._report())


@on_own_devices
def cross_check(
    post: Posterior, *, seed: int = 0, draws: int = 4000, progress: bool | None = None
) -> CrossCheck:
    """Run NumPyro's MCMC on a posterior's model and data, and compare the two.

    It uses NUTS, or the ensemble sampler AIES where there are hard edges or unbounded integers.
    The chains start far from the grid, so they can find mass that it lacks.

    Parameters
    ----------
    post : Posterior
        One that was integrated.
    seed : int, optional
        The same seed gives the same chains.
    draws : int, optional
        How many draws to keep, over four chains.
    progress : bool, optional
        As for `fit`.

    Returns
    -------
    CrossCheck
        The comparison, with its ``verdict``.

    Raises
    ------
    JaxBayesError
        If ``post`` was itself sampled, or ``draws`` is too small to judge a chain by.
    AccuracyError
        If much of the mass lies within rounding of a bound, where NumPyro cannot reach.

    Examples
    --------
    >>> import jaxbayes as jb, numpyro, numpyro.distributions as dist
    >>> def coin(heads):
    ...     p = numpyro.sample("p", dist.Uniform(0, 1))
    ...     numpyro.sample("heads", dist.Binomial(100, p), obs=heads)
    >>> jb.cross_check(jb.fit(coin, {"heads": 78})).verdict
    'agrees'
    """
    if not isinstance(post, Posterior):
        raise JaxBayesError(f"cross_check takes what jb.fit returns, not {type(post).__name__}.")
    if checks.count("draws", draws) < LEAST_DRAWS:
        raise JaxBayesError(f"draws must be at least {LEAST_DRAWS} to judge a chain, not {draws}.")
    if post.diagnostics is not None:
        raise JaxBayesError(
            "This posterior is itself from MCMC, so more of the same would not check it. See "
            "post.diagnostics, or fit with another seed."
        )
    with Progress(progress, "Sampling") as tick:
        rng = checks.generator(seed)
        agreement = check_by_mcmc(post.fitted_model, post.__getitem__, draws, rng, tick)
    return CrossCheck(*agreement, post)
