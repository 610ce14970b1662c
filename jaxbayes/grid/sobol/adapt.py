"""Refit a mixture to its own weighted nodes, on ever more of them, until the aim is within reach.

The mixture is fitted to the posterior times the leverage of each point, so it looks hardest where
an error would matter most. Each round lays fresh nodes, and only the last gives the answer. What an
earlier round saw and the last does not cover is added to the error, and so is the mass that the
outskirts show beyond the furthest node.
"""

from functools import cached_property

import numpy as np

from jaxbayes.density import FLOOR, Density
from jaxbayes.errors import AccuracyError
from jaxbayes.grid import tails
from jaxbayes.grid.peaks import Peaks, admit, spread, triangular
from jaxbayes.grid.sobol import outskirts
from jaxbayes.grid.sobol.mixture import Mixture, log_sum, on_prior, temper, thin
from jaxbayes.grid.sobol.nodes import Nodes
from jaxbayes.grid.sobol.points import SCRAMBLES, shifts, sobol
from jaxbayes.grid.sobol.tally import TAIL, Goal, Tally
from jaxbayes.grid.sobol.transport import Transport
from jaxbayes.grid.sobol.warps import effective

FIRST_NODES, FEWEST_NODES, MOST_NODES = 2**12, 2**15, 2**25
"""Of the first round, and of any that may give the answer."""
SAMPLE = 2**16
"""The most points that a round hands on to the next fit."""
WITHIN_REACH = 12.0
"""How many times its nodes a round may be expected to need, and still be refined, not refitted."""
RATE = 1.5
"""The nodes needed grow as about this power of the accuracy: Monte Carlo's would be 2."""
SETTLING_ROUNDS = 12
"""The most rounds that are repeated at one size because their weights have collapsed."""
EVEN = 0.85
"""The effective share of the nodes above which more parts would not pay."""
MOST_SPLIT = 16
WITNESSES = 32
HEAVY = 0.15
"""The share of a second moment from beyond the bulk at which it may well not exist."""
DEBUG = False


class Survey:
    """The bulk of a posterior as a few equal draws, and the outskirts around it."""

    def __init__(self, tally: Tally) -> None:
        self.density, self.log_evidence = tally.nodes.density, tally.log_evidence
        self.points, self.logs = tally.nodes.listed(tally.nodes.at_most(tally.sizes, 2**14))
        levels = (np.arange(256) + 0.5) / 256
        self.draws = self.points[:, np.searchsorted(np.cumsum(np.exp(self.logs)), levels)]
        self.straight = outskirts.straight(self.density, self.draws)

    @cached_property
    def curved(self) -> tuple[np.ndarray, np.ndarray]:
        return outskirts.curved(self.density, self.draws, self.log_evidence)

    def beyond(self, tally: Tally) -> tuple[np.ndarray, np.ndarray]:
        """The outskirts, in as much detail as the tails of the quantities call for."""
        z = np.abs(tally.z(self.points))
        moment = z ** (1 + tally.goal.second) * np.exp(self.logs)
        remote = (moment * (z > 2 * TAIL * (1 if tally.goal.second else 3))).sum(axis=1)
        if not (remote > HEAVY * moment.sum(axis=1)).any():
            return self.straight
        return _join(self.straight, self.curved)

    def judge(self, tally: Tally) -> None:
        """Raise if the posterior is improper, and else tell the tally which moments diverge."""
        points, logs = _join((self.points, self.logs), self.beyond(tally))
        logs = logs - log_sum(logs)
        tails.check_proper(self.density.axes, points, logs, tails.walls(self.density.axes))
        wild = np.array(tails.divergence(self.density.axes, points, logs, tally.z(points)))
        tally.wild = tally.wild + wild
        tally.judge()

    def escaped(self, tally: Tally) -> tuple[np.ndarray, np.ndarray]:
        """The outskirts that hold more mass than the nodes could have noticed there."""
        points, logs = self.beyond(tally)
        if not len(logs):
            return points, logs
        ratios = self.density.log_density(points) - tally.nodes.mixture.log_density(points)
        unseen = ratios - np.log(tally.count) - tally.log_evidence > logs
        return points[:, unseen], logs[unseen]

    def doubt(self, tally: Tally) -> float:
        points, logs = self.escaped(tally)
        return float((np.exp(logs) * tally.leverage(points)).max()) if len(logs) else 0.0

    def peaks(self) -> Peaks:
        """A few places in the bulk, each with its overall shape."""
        point = self.draws[:, 16::32].T
        low, centre, high = np.quantile(self.draws, [0.02, 0.5, 0.98], axis=1, keepdims=True)
        frame = triangular(self.draws.clip(low, high) - centre) / np.sqrt(self.draws.shape[1])
        frame += np.diag(1e-9 * spread(frame) + 0.3 * (high == low)[:, 0])
        height, which = self.density.log_density(point.T), np.zeros(len(point), int)
        return Peaks(which, point, np.tile(frame, (len(point), 1, 1)), height, which > 0)


def _join(*parts: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    points, logs = (np.concatenate(each, axis=-1) for each in zip(*parts))
    return points, logs


def _sample(tally: Tally) -> tuple[np.ndarray, np.ndarray]:
    """Points and log shares, leverage included, that stand for all the nodes of a round."""
    parts = []
    for points, logs in tally.nodes.weighted(tally.sizes):
        points, logs = points[:, logs > FLOOR], logs[logs > FLOOR] - tally.log_evidence
        if len(logs):
            logs = logs + np.log(tally.leverage(points))
            if tally.count > 1.5 * SAMPLE:
                index, kept = thin(np.exp(logs), 1 + len(logs) * SAMPLE // tally.count)
                points, logs = points[:, index], np.log(kept)
            parts.append((points, logs))
    return _join(*parts)


def scout(density: Density) -> Transport:
    """Close in on the mass from the prior, in tempered steps.

    The highest density may lie far from the mass, as in the neck of a funnel.
    """
    part, d = on_prior(density), len(density.axes)
    for shift in shifts(0, 40, d):
        points = part.forward(sobol(shift, 0, FIRST_NODES // SCRAMBLES).reshape(d, -1))
        own = part.log_density(points)
        logs = density.log_density(admit(density.axes, points))
        usable = (logs > FLOOR) & (own > FLOOR)
        if usable.sum() < 4 * d:
            break
        points, logs = points[:, usable], (logs - own)[usable]
        weights = temper(logs, len(logs) / 12)
        if effective(np.exp(logs - logs.max())) > len(logs) / 16:
            return part.refitted(points, weights)
        part = part.recentred(points, weights, 7.0)
    return part


def adapt(
    density: Density,
    mixture: Mixture,
    goal: Goal,
    aim: float,
    budget: float,
    wild: np.ndarray | float = 0.0,
) -> tuple[Tally, Survey]:
    """The last round, after about ``budget`` nanoseconds of estimated work at the most."""
    size, settling, survey = FIRST_NODES, 0, None
    # Heavy nodes of earlier rounds: where they are, and the log of their part in the evidence.
    seen, seen_logs = np.empty((len(density.axes), 0)), np.empty(0)
    for step in range(100):
        nodes = Nodes(density, mixture, size, step)
        if not len(nodes.listed(nodes.first)[1]):
            raise AccuracyError(
                "The posterior is confined to a sliver that no node fell in, so no accuracy can be "
                "given. Try parameters in which its support is a box."
            )
        tally = Tally(nodes, goal, nodes.first)
        tally.wild += wild
        points, logs = nodes.listed(nodes.first)
        tails.check_proper(density.axes, points, logs, tails.walls(density.axes))
        even = effective(np.exp(logs)) / tally.count
        collapsed = even < 0.05 and settling < SETTLING_ROUNDS
        if survey is None or abs(survey.log_evidence - tally.log_evidence) > 0.2 or step == 1:
            survey = Survey(tally)
        if not collapsed:
            survey.judge(tally)

        affordable = min(max(budget / nodes.cost, 2.0 * FEWEST_NODES), MOST_NODES)
        needed = tally.count * (tally.error / aim) ** RATE
        last = affordable < 8 * size and not collapsed
        if last or (step and not collapsed and needed < WITHIN_REACH * max(size, 2**14)):
            most = affordable if last else min(affordable, 2 * WITHIN_REACH * max(size, 2**14))
            while tally.count < FEWEST_NODES:
                tally.extend(2 * tally.sizes)
            tally.refine(aim, most)
            last |= most == affordable
            done = tally.error <= aim or last
        else:
            done = False
        budget -= tally.count * nodes.cost

        # An earlier node counts for no more than it would if this round had laid it.
        if len(seen_logs):
            again = density.log_density(seen) - mixture.log_density(seen) - np.log(tally.count)
            seen_logs = np.minimum(seen_logs, again)
        missed = _join((seen, seen_logs - tally.log_evidence), survey.escaped(tally))
        missed_logs = missed[1] + (np.log(tally.leverage(missed[0])) if len(missed[1]) else 0)
        doubt = float(np.exp(missed_logs.max(initial=-np.inf)))
        if DEBUG:
            print(f"{step} n={tally.count} K={len(mixture.fitted)} even={even:.3f} err={tally.error:.1e} doubt={doubt:.1e} Z={tally.log_evidence:.4f} left={budget/1e9:.1f}", tally.errors.argmax())
        if done and (last or doubt < aim):
            tally.error = max(tally.error, doubt)
            break

        points, logs = _sample(tally)
        top = np.argsort(-logs)[:WITNESSES]
        own = logs[top] - np.log(tally.leverage(points[:, top])) + tally.log_evidence
        best = np.argsort(seen_logs)[-4 * WITNESSES :]
        seen, seen_logs = _join((seen[:, best], seen_logs[best]), (points[:, top], own))
        worth = missed_logs > np.log(aim / 100)
        points, logs = _join((points, logs), (missed[0][:, worth], missed_logs[worth].clip(max=-3)))
        parts = len(mixture.fitted)
        splits = min(parts, max(MOST_SPLIT - parts, parts // 8)) if step and even < EVEN else 0
        mixture = mixture.refitted(points, logs, splits)
        if step == 0 and even < 0.2 and goal.evidence:
            mixture = mixture.joined([scout(density)])
        settling += collapsed
        size = size if collapsed and (settling % 4 or size >= 2**15) else 2 * size
    return tally, survey
