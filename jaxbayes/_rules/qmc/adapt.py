"""Adaptive importance sampling: refit the proposal to its own weighted nodes, round by round.

The proposal that minimises the variance of a self-normalised estimate is the posterior times the
size of the integrand's deviation. So each fit weights a point by its *influence* on the errors as
well as by its mass. Each round has fresh nodes, and only the last gives the answer, so the
adaptation brings no bias of its own.

The scrambles cannot show mass that all of them miss. So the heaviest points of the round before,
the Metropolis walks and the probes of the tails are checked against the new proposal. Mass that
they show where it could expect no node is *uncovered*. It counts as error, and joins the next fit.

Oh and Berger (1992), "Adaptive importance sampling in Monte Carlo integration".
Cappé, Douc, Guillin, Marin and Robert (2008), "Adaptive importance sampling in general mixture
classes".
"""

from typing import NamedTuple

import numpy as np

from jaxbayes._core.density import LOG_ZERO, PYTHON_COST, Density, nothing
from jaxbayes._core.limits import EXTREME_SD
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.samples import WeightedSample, effective, joined, logsumexp
from jaxbayes._rules.qmc import settings
from jaxbayes._rules.qmc.explore import WALK_STEPS, temper_from_prior, walk
from jaxbayes._rules.qmc.importance import ImportanceSample
from jaxbayes._rules.qmc.proposal import EM_STEPS, Proposal, Scored
from jaxbayes._rules.qmc.stopping import FEWEST_NODES, StoppingRule, forecast
from jaxbayes._rules.qmc.sums import ImportanceSums, Integrand
from jaxbayes._rules.qmc.tail_diagnostics import SLOW_SHARE, TailDiagnostics
from jaxbayes._search.modes import Modes
from jaxbayes._tails import divergence, extrapolation
from jaxbayes.errors import AccuracyError


class _Round(NamedTuple):
    number: int
    size: int
    sums: ImportanceSums
    efficiency: float
    """The effective share of its first nodes, as they are weighted for a fit."""
    needed: float
    """The forecast of the nodes that would meet the aim."""


class _Uncovered(NamedTuple):
    sample: WeightedSample
    """Weighted for the next fit."""
    error: float


def adapt(
    density: Density,
    proposal: Proposal,
    integrand: Integrand,
    aim: float,
    budget: float,
    divergent: np.ndarray | float = 0.0,
    proper: bool = False,
    impatient: bool = False,
) -> tuple[ImportanceSums, TailDiagnostics]:
    """The last round, after about ``budget`` nanoseconds of estimated work at the most.

    ``divergent`` is what the tails are known to add to the moments. ``proper`` promises that the
    integrals exist, however far out their mass lies. If ``impatient``, it gives up early on an sd
    that lies very far out.
    """
    learner = _Learner(density, proposal, may_temper=integrand.evidence)
    size = max(settings.FIRST_NODES, settings.COMPONENT_NODES * _effective_components(proposal))
    fewest = FEWEST_NODES
    if density.cost >= PYTHON_COST and aim >= settings.LOOSE_AIM:
        size, fewest = size // settings.SAVINGS[0], fewest // settings.SAVINGS[1]
    index, repeats, tails = 0, 0, None
    while True:
        nodes = ImportanceSample(density, learner.proposal, size, seed=index)
        points, log_weights = _first_nodes(nodes, proper)
        sums = ImportanceSums(nodes, integrand, nodes.first)
        sums.divergent += divergent  # a poor round may hide a divergence, but cannot invent one
        # The first round's proposal was never fitted, so its bulk is not kept either.
        if not tails or abs(tails.log_evidence - sums.log_evidence) > settings.MOVED:
            tails = TailDiagnostics(sums)
        elif index == 1:
            tails = tails.with_bulk_of(sums)
        if not proper:
            tails.mark_divergent(sums)
        divergent = sums.divergent
        efficiency = effective(np.exp(log_weights) * sums.emphasis(points)) / sums.count
        latest = _Round(index, size, sums, efficiency, forecast(sums.count, sums.error, aim))

        left = budget - learner.spent
        collapsed = efficiency < settings.COLLAPSED and repeats < settings.MOST_REPEATS and left > 0
        settled = index >= settings.EARLY_ROUNDS and efficiency > settings.SETTLED
        stopping = StoppingRule(
            aim, size, left / nodes.cost, index == 0, collapsed, fewest, settled
        )
        if (limit := stopping.node_limit(sums.count, sums.error)) and (
            stopping.is_last(sums.count) or stopping.covers(learner.uncovered(sums, tails).error)
        ):
            stopping.refine(sums, limit)
        uncovered = learner.uncovered(sums, tails)
        if stopping.accepts(sums.count, sums.errors.max(), uncovered.error) or (
            impatient and _is_stuck_far_out(latest)
        ):
            sums.error = max(sums.error, uncovered.error)
            return sums, tails

        tails.follow_ridges |= index > 1 and uncovered.error > aim
        learner.refit(latest, uncovered.sample)
        index, repeats = index + 1, repeats + collapsed
        too_small = size < FEWEST_NODES and repeats % settings.REPEATS_AT_ONE_SIZE == 0
        if too_small or not collapsed:
            size *= 2


def _is_stuck_far_out(latest: _Round) -> bool:
    """Whether the early rounds have passed with no digit of an extreme sd."""
    sums, k = latest.sums, len(latest.sums.scale)
    extreme = sums.scale > EXTREME_SD * sums.standard.unit
    return latest.number >= settings.EARLY_ROUNDS and bool(
        (sums.errors[-k:][extreme] > settings.NO_DIGIT).any()
    )


def _first_nodes(nodes: ImportanceSample, proper: bool) -> WeightedSample:
    """The first nodes of a round, unless they show that there is no answer."""
    sample, axes = nodes.listed(nodes.first), nodes.density.axes
    if not len(sample.log_weights):
        raise AccuracyError(
            "The posterior is confined to a sliver that no node fell in, so no accuracy can be "
            "given. Try parameters in which its support is a box."
        )
    if not proper:
        divergence.check_proper(axes, sample)
    return sample


class _Learner:
    """What is carried from one round to the next: the proposal, and the points it must cover."""

    def __init__(self, density: Density, proposal: Proposal, may_temper: bool) -> None:
        self.density, self.proposal, self.may_temper = density, proposal, may_temper
        self.retained = WeightedSample(np.empty((len(density.axes), 0)), np.empty(0))
        """With the logs of their parts in the evidence."""
        self.variance = np.inf
        """That of the last round's weights, over their squared mean."""
        self.spent, self.selections = 0.0, settings.SELECTIONS

    def uncovered(self, sums: ImportanceSums, tails: TailDiagnostics) -> _Uncovered:
        """Known mass where the nodes are too sparse to have met it."""
        retained = self.retained._replace(log_weights=self.retained.log_weights - sums.log_evidence)
        points, logs = sums.uncovered(joined(retained, *tails.probes(sums)))
        total, (least, most) = logsumexp(logs), settings.UNCOVERED_LOG_SHARES
        logs = logs - max(total - most, 0)
        points, logs = points[:, logs > least], logs[logs > least]
        if len(logs):
            logs = logs + np.log(sums.emphasis(points) / sums.influence(points))
        return _Uncovered(
            WeightedSample(points, logs), settings.UNCOVERED_FACTOR * float(np.exp(total))
        )

    def refit(self, latest: _Round, uncovered: WeightedSample) -> None:
        (index, size, sums, efficiency, needed), density = latest, self.density
        early, count = index < settings.EARLY_ROUNDS, len(self.proposal.fitted)
        sample = joined(_fit_sample(sums), uncovered)
        self.spent += sums.count * sums.nodes.cost + count * len(density.axes) * settings.FIT_COST
        if index > settings.EARLY_ROUNDS or (index > 0 and efficiency < settings.UNEVEN):
            walkers = min(size // settings.NODES_PER_WALKER, settings.MOST_WALKERS)
            sample = _with_walks(sums, sample, walkers, seed=index)
            self.spent += WALK_STEPS * walkers * density.cost
        points, logs = sample.take(np.argsort(-sample.log_weights)[: settings.RETAINED])
        logs = logs - np.log(sums.emphasis(points)) + sums.log_evidence
        self.retained = WeightedSample(points, logs)

        before, self.variance = self.variance, 1 / efficiency - 1
        stalled = self.variance > settings.STALLED * before
        stalled &= size > settings.FIRST_NODES or not early
        stalled &= efficiency < settings.EVEN or needed > settings.MANY_NODES
        splits, scored = 0, self._scored(latest, sample)
        if scored and self.selections:
            budget = settings.SELECTION_SHARE * _work_ahead(latest)
            better = self.proposal.reselected(scored, min(budget, settings.SELECTION_BUDGET))
            stalled &= better is self.proposal
            self.proposal, self.selections = better, self.selections - 1
        if stalled and needed * sums.nodes.cost > settings.WORTH_SPLITTING:
            most = settings.MOST_DOUBLED
            splits = min(count, max(most - count, 2 * (count < 2 * most)))
        self.spent += EM_STEPS * len(sample.log_weights) * self.proposal.cost * (count > 1)
        self.proposal = self.proposal.refitted(*sample, splits)
        in_tail = index >= settings.BOOSTED_FROM and efficiency > settings.BOOSTED_EFFICIENCY
        if scored and in_tail and count < settings.MOST_BOOSTED:
            self.proposal = self.proposal.boosted(scored)

        if self.may_temper and efficiency < (settings.LOST if early else settings.COLLAPSED):
            self.may_temper, (component, log_evidence) = False, temper_from_prior(density)
            if count == 1 and log_evidence > sums.log_evidence - settings.COMPARABLE:
                self.proposal = self.proposal.with_only(component)
            else:
                self.proposal = self.proposal.with_component(component, settings.JOINED_SHARE)

    def _scored(self, latest: _Round, sample: WeightedSample) -> Scored | None:
        """Points on which to compare proposals, if the round shows enough and the gain may pay."""
        informative = latest.number > 0 and latest.efficiency > settings.COLLAPSED
        if not informative or _work_ahead(latest) < settings.WORTH_RESHAPING:
            return None
        few = sample.thinned(min(settings.SCORED_POINTS, latest.size))
        self.spent += len(few.log_weights) * self.density.cost
        log_emphasis = np.log(latest.sums.emphasis(few.points))
        return Scored(few, self.density.log_density(few.points) + log_emphasis)


def _work_ahead(latest: _Round) -> float:
    """In nanoseconds. By the last of the early rounds, the forecasts have proved too hopeful."""
    late = latest.number >= settings.EARLY_ROUNDS - 1
    return max(latest.needed, late * settings.LATE_MULTIPLE * latest.size) * latest.sums.nodes.cost


def _effective_components(proposal: Proposal) -> int:
    """The effective number of components, at about the nearest power of two."""
    return 2 ** int(np.log2(1.4 * effective(proposal.shares)))


def _fit_sample(sums: ImportanceSums) -> WeightedSample:
    """Points that stand for all the nodes of a round, weighted by mass times emphasis."""
    most = max(
        settings.FIT_SAMPLE,
        2 * settings.COMPONENT_NODES * _effective_components(sums.nodes.proposal),
    )
    batches = []
    for points, logs in sums.nodes.weighted(sums.sizes):
        points, logs = points[:, logs > LOG_ZERO], logs[logs > LOG_ZERO] - sums.log_evidence
        if len(logs):
            batch = WeightedSample(points, logs + np.log(sums.emphasis(points)))
            share = 1 + len(logs) * most // sums.count
            batches.append(batch.thinned(share) if sums.count > 1.5 * most else batch)
    return joined(*batches)


def _with_walks(
    sums: ImportanceSums, sample: WeightedSample, walkers: int, seed: int
) -> WeightedSample:
    """The sample, with its heavy points shared out over the places that walks from them reach.

    The nodes and the visited points are two samples of one target. The balance heuristic weights
    each point by the harmonic sum of the weights that it would have in either.
    """
    nodes = sums.nodes
    visited = walk(nodes.density, nodes.proposal, sample.resampled(walkers), sums.emphasis, seed)
    as_visited = logsumexp(sample.log_weights) - np.log(visited.shape[1])
    as_nodes = sums.log_share(visited) + np.log(sums.emphasis(visited))
    as_nodes += np.log(max(sums.count / settings.FIT_SAMPLE, 1))  # as if thinned like the rest
    points, logs = joined(sample, WeightedSample(visited, as_nodes))
    return WeightedSample(points, -np.logaddexp(-logs, -as_visited))


def extrapolate(sums: ImportanceSums, tails: TailDiagnostics, aim: float) -> None:
    """Complete finished sums with the moments whose tails outlast the floats."""
    if not sums.divergent.any():
        return

    def log_mass(reweighted: Density, modes: Modes, aim: float) -> Estimate:
        equal = modes._replace(log_density=-np.linalg.slogdet(modes.cov_sqrt)[1])
        first, mass = Proposal.on_modes(reweighted, equal), Integrand(nothing, evidence=True)
        last = adapt(reweighted, first, mass, aim, settings.TAIL_BUDGET, proper=True)[0]
        return Estimate(last.log_evidence, last.error)

    (divergent, nodes), standard = tails.divergence(sums), sums.standard
    bulk = tails.modes().take(slice(1))
    tail = extrapolation.Extrapolation(
        tails.density, bulk, nodes, log_mass, lambda: sums.log_evidence, settings.TAIL_AIM * aim
    )
    limits = tail.limits(standard.z, divergent[: 1 + standard.second], SLOW_SHARE)
    moments = Estimate((sums.mean, sums.scale), sums.error)
    (sums.mean, sums.scale), sums.error = extrapolation.with_limits(
        limits, standard.centre, standard.unit, moments, standard.second
    )
