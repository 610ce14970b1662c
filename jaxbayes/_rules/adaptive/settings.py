"""The settings of the iterated rule's driver and refiner.

The reported error is summed over the panels that there are in the end. So most of these decide only
how much work is done, and where. The head of each other module holds the settings of its own job.
"""

# The budget. It counts evaluations at their estimated cost, and not seconds, so results repeat.

BUDGET = 8e9
"""Nanoseconds of estimated work for one integral: what one waits for, before asking for a tol."""
BOOKKEEPING = 250.0
"""Nanoseconds that the rule itself spends on a node."""
LEAST_GRIDS = 8
"""However costly the density, the budget covers this many first grids, for a few passes."""
USABLE, BUDGET_EXTENSION = 3e-3, 4.0
"""While the error is above `USABLE`, and so near to a refusal, the budget is extended so much."""
QUICK_BUDGET, NEAR, ENOUGH = 2.5e8, 20.0, 1e-4
"""From three continuous axes on, a pass may cost five times all before it. So unless a tolerance
was asked for, none starts after this much work if the error is within NEAR aims, and ENOUGH."""
SLOW, THREE_DIGITS = 6.0, 1e-3
"""Nor does one start within THREE_DIGITS if, at the rate of the last, it would take SLOW times that
work to come so near. That is the case with many slanted kinks."""
BRIEF = 4.0
"""First lines that take so many times that work give way to the other rules, if one succeeds."""

# The passes. Each refines all the panels whose weighted error is above a threshold, and lowers it.

PASSES = 16
"""Enough to lower the threshold by eight orders of magnitude, even at `LARGEST_FACTOR`."""
EARLY_PASSES = 3
"""These may still find new mass, so each replaces the one before even if its error is larger, and
each looks for divergence."""
FIRST_THRESHOLD = 1e-3
"""It is coarse, since errors are weighted by the moments, and those are not yet known."""
STOP_AT, THRESHOLD_SOUGHT = 0.8, 0.3
"""Shares of the aim: the error that ends the passes, and the one that the next pass is set for."""
BOLD_FACTOR, CAUTIOUS_FACTOR, LARGEST_FACTOR = 0.01, 0.2, 0.3
"""A pass multiplies the threshold by a factor between the bold or cautious one and the largest."""
BOLD_UNTIL = 1 / 15
"""The share of the budget after which passes are cautious, as one that outruns it is lost."""
MOST_NOISE = 1e-2
"""Panels are not cut for errors below the rounding noise, but this much is never put down to it."""

# Starting again with more nodes, after an audit has failed.

FINER, MOST_SUBPANELS = 8, 4096
"""How many times the nodes an innermost line gets, at each new start and in all."""
RESTART_SHARE = 1 / 6
"""The most of the budget that the first grid of a new start may take, so that it can be refined."""
FIRST_AUDIT, AUDIT_GROWTH = 40, 4
"""A refinement that drags on is audited after this many first grids' worth of evaluations, and each
time that they have grown by the second. An ordinary one has ended before."""

# Tails that are extrapolated.

TAIL_BUDGET_FACTOR, TAIL_AIM = 0.125, 1 / 3
"""The shares of the budget and of the aim for each of the several integrals behind such a tail."""

# When a line is resolved. Every line is, however light, before the lines outside it use its mass.

RESOLVED, RESOLVED_TAIL = 0.03, 3e-4
"""The error of a panel, and the mass beyond an end, as shares of their line. The tail is held to
less, as it is only extrapolated."""
MOST_PANELS_OUTERMOST, MOST_PANELS, MOST_PANELS_WEIGHTLESS = 3000, 300, 60
"""With this many panels a line counts as resolved, since rounding noise looks like modes at every
scale. There is one outermost line, and there are very many weightless ones."""
PANELS_PER_SUBPANEL = 4
"""A line has about this many first panels, so each further subpanel adds as many to those
limits."""
ROUNDS = 80
"""Of cutting one batch of lines: more than the 53 halvings that exhaust a float."""

# How the error is shared out.

MOST_REDUCTION = (3.0, 40.0, 150.0)
"""By level, the most by which a panel's error is reduced for fast convergence. The outermost line
gets little, as it is interpolated too. Further in there are so many panels that the few which are
misjudged cancel."""
LEVEL_RATIO = 40.0
"""A panel is this many times cheaper than one a level out, and is held to that much less error."""
TAIL_THRESHOLD = 0.25
"""Of a panel's threshold, for a tail: its error has a known sign, and costs one panel to remove."""
LEAST_DECAY = 1e-3
"""Nats over the width of a panel, below which a tail counts as level."""
PANELS_AT_ONCE = 1024
"""Their nodes and columns stay in the processor's cache."""
