"""Integrals over an event, with a proposal for that event alone, so that a rare one keeps its
digits.

The event's mass is the evidence of the density that is restricted to it, over that of the fit.
"""

import numpy as np

from jaxbayes._core.density import Density, Function
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._rules.qmc.adapt import adapt
from jaxbayes._rules.qmc.proposal import Proposal
from jaxbayes._rules.qmc.sums import ImportanceSums, Integrand
from jaxbayes._search.global_search import search_within
from jaxbayes._search.modes import Modes

MOST_MODES = 8
"""Inside the event. The adaptation splits their components if it has more."""
LOOSEST_AIM = 4e-3
"""A mean's error is twice this, and must stay under the 1e-2 at which it would be refused."""


def first_proposal(restricted: Density, bulk: Modes) -> Proposal | None:
    """Components on the modes inside the event, or None if no point inside it can be found."""
    search = search_within(restricted, bulk, MOST_MODES)
    return search and Proposal.on_modes(restricted, search.modes)


def integrate(
    restricted: Density, first: Proposal, function: Function, aim: float, budget: float
) -> ImportanceSums:
    """The event's evidence, and the means of k quantities given it."""
    integrand = Integrand(function, evidence=True)
    return adapt(restricted, first, integrand, min(aim, LOOSEST_AIM), budget)[0]


def unconditional(sums: ImportanceSums, log_evidence: float, error: float) -> Estimate:
    """The mass of the event and then the k means, under a density with this evidence and error."""
    mass = np.exp(sums.log_evidence - log_evidence)
    # Each mean is a product of two estimates, and has the errors of both.
    relative = np.hypot(sums.error, error) * np.append(1, 2 * sums.scale)
    return Estimate(mass * np.append(1, sums.mean), mass * relative)
