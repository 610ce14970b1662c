"""The settings of the trapezoid rule.

A grid is accepted only on its own error estimate. So those under "The error estimate" bear on the
truth of an answer, and the others only on its cost, or on when the adaptive rule takes over.
Lengths "in t" are in the coordinate before the sinh map, which is in sds within the bulk.
"""

# Which problems the rule is tried on.

ONE_MODE = 6.0
"""Modes within this many sds of the highest share its grid, as even the first grid covers them."""
MOST_NODES = {1: 2_000, 2: 100_000, 3: 800_000, 4: 6_000_000}
"""By the number of axes. With more nodes than this, the adaptive rule is the cheaper one."""
FURTHEST = 30.0
"""In t, which is about 30,000 sds. A longer tail may diverge, which only the adaptive rule
tests."""
ATTEMPTS = 6
"""The grids tried on one problem. Geometric convergence needs two or three."""
ONE_NODE = 0.9
"""With this much aliasing, one node holds a sum. In three axes, no grid is tried after a second
such, as the step would have to shrink tenfold."""

# The error estimate.

SECOND_FREQUENCY, SECOND_FREQUENCY_GAIN = 0.94, 4.0
"""A share of the Nyquist frequency, and the factor on its coefficient. Where a slope changes by J
half way between two nodes, the error is J h² / 24. Half the coefficient at ω radians a step is
J h² cos(ω/2) / (8 sin²(ω/2)), which here is 3.5 times less. A lower frequency would need less gain,
but a smooth density has more of it."""
SLOWEST_DECAY = 0.01
"""From node to node. A tail that is level or rising counts as a hundred times its last term."""
REACH = 3.0
"""How many of its own half-widths a grid may end short of a point that the search says may matter.
The estimate of the tail holds that far, but could not see a plateau further out."""
CONSTANT = 1e-9
"""A quantity whose spread is below this share of its mean is constant, up to rounding."""
NEGLIGIBLE_WEIGHT = 1e-40
"""A function may overflow at a lighter node, which is too far out to add to any sum."""

# Between the nodes.

LOWEST = 300.0
"""Nats below the highest node at which logs are levelled before they are interpolated."""
SPLINE_STEPS, SPLINE_SLACK = {1: 0.3, 2: 0.3, 3: 0.3, 4: 0.4}, 1.35
"""By the number of axes. Over steps that are so many times longer, a spline through the weights
rings, and would put draws in the far tails. The logs are then interpolated onto these."""
SCATTERED_STEPS = {1: 0.02, 2: 0.08, 3: 0.25, 4: 0.4}
"""The same for scattered points, whose weights vary with the slope across one cell."""

# The first grid and the next.

EXTENT, EXTENT_PER_DIGIT = 3.0, 0.35
STEP_TIMES_DIGITS, SPARE_DIGITS = 3.0, 2.7
"""The first grid's half-width in t, and its step, for the digits that the aim asks for. They are
just enough for a Gaussian and its second moment to pass the error estimate."""
STEP_FACTORS = (0.45, 0.9)
"""The range by which a step shrinks. It is an extrapolation, so it is neither bold nor idle."""
ALIASING_ALLOWED, ALIASING_SOUGHT = 0.5, 0.2
"""Shares of the aim: the aliasing that needs no finer step, and what a finer step aims for."""
TAIL_SOUGHT = 1e-4
"""The share of the aim left beyond each end. It is small, as a cut tail also looks like
aliasing."""
LEAST_EXTENT = 2.0
"""The half-width in t that an axis always keeps."""
MOST_GROWTH, LEAST_DECAY_PER_STEP = 5.0, 0.05
"""Bounds on extending a tail at once, in t and in nats, as its rate is known only at its end."""

# Cost.

NODES_AT_ONCE = 2**17
"""Problems are taken in groups of about this many nodes, which stay in the processor's cache."""
WORTH_PRUNING = 5e7
"""Nanoseconds of evaluation above which skipping a grid's empty corners repays the second call."""
WORTH_INTERPOLATING, INTERPOLATION_SHARE = 1e9, 0.1
"""If a grid took more nanoseconds than WORTH_INTERPOLATING, the grids of its marginals are
interpolated from it, provided that the error of doing so is within this share of the aim."""
EMPTY = 21.0
"""Nats below the highest node, a factor of 1e-9, at which a region counts as empty."""
