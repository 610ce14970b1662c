"""Draws that can be trusted: run the chains, judge them, and try the usual remedies in turn.

A run that is only too short goes on. One that diverges or does not mix is tuned again, for longer
and with smaller steps. In low dimension it then gets jumps between modes, and last an ensemble
sampler, which needs no gradient. Draws that fail are never used but for tuning.

The limits are those of Vehtari and others (2021), "Rank-normalization, folding, and localization".
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxbayes._mcmc import rounding, warmup
from jaxbayes._mcmc.kernels import BLOCK
from jaxbayes._mcmc.pilots import Pilots
from jaxbayes._mcmc.sampler import CHAINS, NoGradientError, Path, Sampler
from jaxbayes._model.draws import points_of
from jaxbayes._numerics.monte_carlo import Diagnostics, diagnose
from jaxbayes.errors import AccuracyError

STEPS, LONGEST = 1000, 8000
"""The draws of each chain, and the most to which they are extended for the diagnostics' sake."""
WORST_R_HAT, LEAST_ESS, MOST_DIVERGENT = 1.01, 400, 1e-3
"""A smaller share of divergent transitions cannot move a mean by as much as its error."""
APART = 1.2
"""Chains with a higher r-hat are in different places, which more of the same will not cure."""
ACCEPTANCE, SECOND_ACCEPTANCE, HALVINGS = 0.85, 0.95, 3
"""The rates that the two warm-ups aim for, and how often the steps are then halved."""
MOST_EVALUATIONS = 10_000_000
"""No remedy starts after this many, which is about what one run with the deepest trees takes."""
MOST_VALUES = 2**26
"""Draws times parameters that may be kept: half a gigabyte."""
MOST_NAMED = 5


class Sample(NamedTuple):
    """The draws of one run."""

    path: Path
    points: np.ndarray
    """In the target's own coordinates, (d, chains, steps)."""
    values: np.ndarray
    """The scalar parameters, (scalars, chains, steps)."""
    diagnostics: Diagnostics
    thinning: int = 1
    """One in so many steps is kept, where all would not fit in memory."""

    @property
    def steps(self) -> int:
        return self.points.shape[2]

    @property
    def diverges(self) -> bool:
        return self.path.diverged.mean() > MOST_DIVERGENT

    @property
    def least_ess(self) -> np.ndarray:
        return np.minimum(self.diagnostics.ess_bulk, self.diagnostics.ess_tail)

    @property
    def unmixed(self) -> np.ndarray:
        """For each scalar."""
        return ~((self.diagnostics.r_hat <= WORST_R_HAT) & (self.least_ess >= LEAST_ESS))

    @property
    def is_sound(self) -> bool:
        return not (self.diverges or self.unmixed.any())


def sound_sample(sampler: Sampler, more_steps: Callable[[Sample], int]) -> Sample:
    """A run that passes every check, and for which the caller wants no ``more_steps``."""
    failed: list[Sample] = []
    for _ in _attempts(sampler, failed):
        sample = _extended(sampler, None, STEPS)
        while steps := more_steps(sample) if sample.is_sound else _steps_to_mix(sampler, sample):
            sample = _extended(sampler, sample, steps)
        if sample.is_sound:
            rounding.check_clear_of_bounds(sampler.target, sample.points)
            return sample
        failed[:] = [sample]
        if sampler.evaluations > MOST_EVALUATIONS:
            break
    raise _refusal(sampler, sample)


def _attempts(sampler: Sampler, failed: list[Sample]) -> Iterator[None]:
    """Tune the sampler for each attempt in turn. ``failed`` holds the run of the one before."""
    try:
        warmup.warm_up(sampler, ACCEPTANCE)
    except NoGradientError:
        if not sampler.low_dimension:
            raise
        kernels, z = ["AIES"], warmup.possible_points(sampler)
    else:
        yield
        if failed[0].diverges or not sampler.low_dimension:
            warmup.warm_up_again(sampler, failed[0].path, SECOND_ACCEPTANCE)
            yield
        for _ in range(HALVINGS):
            if failed[0].diverges:
                sampler.step_sizes /= 2
                yield
        kernels, z = ["AIES"] if failed[0].diverges else ["NUTS", "AIES"], failed[0].path.z
    for kernel in kernels if sampler.low_dimension else ():
        Pilots(sampler, sampler.evaluate(z.reshape(-1, sampler.size))[2]).warm_up(kernel)
        yield
        z = failed[0].path.z


def most_steps(sampler: Sampler) -> int:
    return max(STEPS, MOST_VALUES // CHAINS // sampler.potential.size)


def _steps_to_mix(sampler: Sampler, sample: Sample) -> int:
    """How many more steps may make a run sound, or 0 if that is not to be hoped for."""
    longest = LONGEST // sample.thinning
    needed = sample.steps * LEAST_ESS / sample.least_ess.min()
    if sample.diverges or sample.diagnostics.r_hat.max() > APART or needed > 2 * longest:
        return 0
    more = max(sample.steps, BLOCK * math.ceil(needed / BLOCK) - sample.steps)
    room = most_steps(sampler) - sample.steps
    return max(0, min(more, longest - sample.steps, room if room >= BLOCK else sample.steps))


def _extended(sampler: Sampler, sample: Sample | None, steps: int) -> Sample:
    """A run with so many further steps, or with fewer once it has diverged too often.

    If they would not fit in memory, every second draw is dropped, from now on as well.
    """
    thinning = sample.thinning if sample else 1
    if sample and sample.steps + steps > most_steps(sampler):
        path = Path(*(x[:, ::2] for x in sample.path))
        sample = sample._replace(path=path, points=sample.points[..., ::2])
        thinning, steps = 2 * thinning, math.ceil(steps / 2)
    paths, done = [], sample.steps if sample else 0
    allowed = MOST_DIVERGENT * CHAINS * (done + steps) - (
        sample.path.diverged.sum() if sample else 0
    )
    stride = BLOCK * max(2, steps // STEPS)
    for start in range(0, steps, stride):
        path = sampler.advance(thinning * min(stride, steps - start)).first_walker()
        paths.append(Path(*(np.ascontiguousarray(x[:, ::thinning]) for x in path)))
        if (allowed := allowed - paths[-1].diverged.sum()) < 0:
            break
    path = Path.joined(paths)
    _, sites, unconstrained = sampler.evaluate(path.z.reshape(-1, sampler.size))
    points = points_of(sampler.target, sites, unconstrained.u).reshape(-1, *path.z.shape[:2])
    if sample:
        path, points = Path.joined([sample.path, path]), np.dstack([sample.points, points])
    values = sampler.target.values(points)
    rounding.check_resolved(sampler, path)
    return Sample(path, points, values, diagnose(values), thinning)


def _refusal(sampler: Sampler, sample: Sample) -> AccuracyError:
    """Names the symptom, and the parameters that show it most."""
    names, r_hat = np.array(sampler.target.names), sample.diagnostics.r_hat

    def listed(scores: np.ndarray, chosen: np.ndarray) -> str:
        worst = [i for i in np.argsort(-scores, kind="stable") if chosen[i]]
        more = f" and {len(worst) - MOST_NAMED:,} more" * (len(worst) > MOST_NAMED)
        return ", ".join(map(repr, names[worst[:MOST_NAMED]].tolist())) + more

    if sample.diverges:
        diverged, median = sample.path.diverged, np.median(sample.values, (1, 2), keepdims=True)
        sides = np.abs(np.sign(sample.values - median)[:, diverged].mean(axis=1))
        symptom = (
            f"{diverged.mean():.1%} of the transitions diverged, mostly on one side of "
            f"{listed(sides, sides >= 0.8 * sides.max())}. The posterior has a funnel, an edge or "
            "a cliff there. Tighten those priors, or choose parameters in which it is smoother."
        )
    else:
        symptom = (
            f"they did not mix in {listed(r_hat, sample.unmixed)}: the r-hat is up to "
            f"{r_hat.max():.3f} (limit {WORST_R_HAT}), and the effective sample size down to "
            f"{sample.least_ess.min():.0f} (limit {LEAST_ESS}). The posterior may be improper, or "
            "have separate modes. Tighten those priors or, if labels or signs can switch, fix them "
            "with an ordered or a positive support."
        )
    return AccuracyError(
        f"The chains failed, even after a longer warm-up and other remedies: {symptom}"
    )
