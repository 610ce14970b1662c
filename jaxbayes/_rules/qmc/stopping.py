"""When to stop refitting the proposal, and how many nodes to spend on the one that there is.

After each round there are two ways to reduce the error: to *refine*, by adding nodes from the same
proposal, or to *refit* the proposal and start again on twice the nodes. These are the rules.

1. A round whose weights have collapsed is not refined, as its error estimate is no guide.
2. The round is the last if the budget cannot pay for another. It is then refined with all that is
   left, unless even Monte Carlo's rate would leave the answer useless.
3. Any other round but the first is refined if the forecast of the nodes that it needs is a modest
   multiple of its size, and if its proposal covers the mass that was seen before.
4. A round gives the answer if it is the last, or if it has enough nodes and both its error and its
   uncovered mass meet the aim.
"""

from dataclasses import dataclass

from jaxbayes._rules.qmc.sums import ImportanceSums

RATE = 1.5
"""The nodes needed grow as about this power of the accuracy. It is 2 for Monte Carlo, and tends to
1 or less for scrambled nets on smooth integrands."""
FEWEST_NODES, MOST_NODES = 2**15, 2**25
"""Of an answer. Fewer may all miss a thin tail, so that the scrambles agree on a wrong number. The
log weights of more would not fit in memory."""
ROUNDS_AHEAD = 8
"""A refit pays only if the budget holds this many times the round's size: twice it for the next
round, and two doublings of that."""
MODEST = 16.0
"""The multiple of its size up to which refining a round is cheaper than the rounds that it
saves."""
SETTLED_FACTOR = 3.0
"""It is so many times larger once refits have little left to gain, for a rising cost."""
OVERRUN = 1.5
"""The factor by which the nodes may pass that limit, and the uncovered mass the aim, at first: the
forecast is rough, and more nodes cover more."""
NEARLY, EXTENSION = 1.6, 8
"""An error within this factor of the aim is worth up to so many times the nodes again."""
USELESS = 0.05
"""Five times the largest error that a fit may return. The budget is not spent to arrive above
it."""


def forecast(count: float, error: float, aim: float) -> float:
    """The nodes at which an error from ``count`` nodes should have fallen to the aim."""
    return count * (error / aim) ** RATE


@dataclass(frozen=True)
class StoppingRule:
    """The rules above, for one round."""

    aim: float
    size: int
    """The nodes that the round began with."""
    budget: float
    """The nodes that the rest of the budget would pay for."""
    first: bool
    collapsed: bool
    fewest: int = FEWEST_NODES
    settled: bool = False
    """Whether the early rounds have passed, and left the weights fairly even."""

    @property
    def affordable(self) -> float:
        return min(max(self.budget, 2.0 * FEWEST_NODES), MOST_NODES)

    def is_last(self, count: int) -> bool:
        """Rule 2, for a round that has ``count`` nodes by now."""
        spent = self.affordable < max(ROUNDS_AHEAD * self.size, 2 * count)
        return spent and not self.collapsed

    def node_limit(self, count: int, error: float) -> float:
        """Rules 1 to 3: the nodes up to which to refine, or 0 to leave the round as it is."""
        if self.is_last(count):
            at_best = error * (count / self.affordable) ** 0.5
            return self.affordable if at_best < max(USELESS, self.aim) else 0
        if self.first or self.collapsed:
            return 0
        multiple = MODEST * (SETTLED_FACTOR if self.settled else 1)
        modest = min(multiple * max(self.size, FEWEST_NODES // 2), self.affordable)
        worthwhile = forecast(count, error, self.aim) < modest
        return min(OVERRUN * modest, self.affordable) if worthwhile else 0

    def covers(self, uncovered: float) -> bool:
        """The last condition of rule 3."""
        return uncovered < OVERRUN * self.aim

    def accepts(self, count: int, error: float, uncovered: float) -> bool:
        """Rule 4."""
        return self.is_last(count) or (count >= self.fewest and max(error, uncovered) <= self.aim)

    def refine(self, sums: ImportanceSums, limit: float) -> None:
        """Add nodes until the aim is met, and stop at the limit unless it is nearly met."""
        while sums.count < self.fewest:
            sums.extend(2 * sums.sizes)
        sums.refine(self.aim, limit)
        if sums.error < NEARLY * self.aim:
            sums.refine(self.aim, min(EXTENSION * sums.count, self.affordable))
