"""The settings of the adaptation, and of the questions that follow it.

The reported error comes from the last round's own scrambles. So those under "Uncovered mass" bear
on the truth of an answer, and the others on its cost. The stopping rule has its own in `stopping`.
"""

# Budgets, in nanoseconds of estimated work and not in seconds, so that results repeat.

BUDGET, QUESTION_BUDGET, TAIL_BUDGET = 2e10, 4e9, 1e9
"""For a fit, for a later question, and for each of the integrals behind an extrapolated tail."""
ALWAYS_AFFORDED = 3e5
"""The evaluations that a fit may make however costly they are: enough for a Gaussian posterior."""
FIT_COST = 3e6
"""To refit one axis of one component."""
TAIL_AIM = 0.2
"""The share of the aim for each of the several integrals behind an extrapolated tail."""

# The rounds.

FIRST_NODES = 2**12
"""Of the first round: some forty for each coefficient of the longest regression in a map."""
LOOSE_AIM, SAVINGS = 5e-3, (2, 4)
"""From this aim on, a missed tail must be heavier to matter. A costly density then has so many
times fewer nodes, in its first round and as the fewest of an answer."""
COMPONENT_NODES = 2048
"""The fewest nodes that a component can be fitted to."""
FIT_SAMPLE = 2**16
"""The most points that a round hands on to the next fit, which gains little from more."""
COLLAPSED, MOST_REPEATS, REPEATS_AT_ONE_SIZE = 0.1, 12, 3
"""Below this efficiency, which is the effective share of the nodes, a round's weights have
collapsed. A better proposal then pays more than further nodes, so the round is repeated at its
size. A small one is doubled after so many repeats, in case it was too small to learn from."""
LOST = 0.005
"""An efficiency this low, or a collapse that outlasts the early rounds, says that the mass is
elsewhere. It is then looked for once, by tempering from the prior."""
EARLY_ROUNDS = 3
"""An ordinary posterior is done within these, so costlier remedies wait for them to pass."""
SETTLED = 0.75
"""After them, this efficiency leaves a refit little to gain."""
NO_DIGIT = 0.3
"""An extreme sd with this error after those rounds is not worth a default fit's budget."""
UNEVEN, NODES_PER_WALKER, MOST_WALKERS = 0.6, 8, 4096
"""Below this efficiency, Metropolis walks help the next fit. They cost a few times the round."""
STALLED, WORTH_SPLITTING = 0.5, 1e9
"""More components make every node costlier. So they are split only where a refit has left this
share of the weights' variance, and the work that is expected is above the second."""
EVEN, MANY_NODES = 0.92, 2e6
"""From this efficiency on, the defensive components are half of that variance, and a split gains
only where so many nodes are needed."""
WORTH_RESHAPING, LATE_MULTIPLE, SCORED_POINTS = 4e8, 64, 6000
"""If more work is expected, which for a late round is at least that of this multiple of its nodes,
the proposal's weights are examined at so many points."""
SELECTIONS, SELECTION_SHARE, SELECTION_BUDGET = 2, 0.15, 2e8
"""Orders and warps are then tried, in so many rounds, for this share of that work up to a limit."""
BOOSTED_FROM, BOOSTED_EFFICIENCY, MOST_BOOSTED = 2, 0.3, 8
"""From this round and efficiency on, high weights mark a tail rather than an ill-fitted bulk. It
gets a component of its own, unless there are so many already."""
MOST_DOUBLED = 16
"""Components double up to this number, and then grow by two a round up to twice as many."""
JOINED_SHARE, COMPARABLE = 0.3, 1.0
"""The share of the nodes for a component that tempering found. It replaces a lone component
instead, unless its evidence is lower by more nats than the second."""

# Uncovered mass: what was seen before, at places where the last round could expect no node.

RETAINED = 256
"""The heaviest points of a round that the next must cover. Lighter ones are covered with them."""
UNCOVERED_FACTOR = 2.5
"""The mass that the nodes miss, over the part of it that the retained points and probes show."""
UNCOVERED_LOG_SHARES = (-20.0, -2.0)
"""In the next fit, a lighter uncovered point is dropped, and all together weigh at most the second:
the fit should heed them, and not be ruled by them."""
MOVED = 0.2
"""Nats of change in the evidence which show that the bulk has moved, so its tails are probed
again."""

# Questions.

RARE, RARE_AIM = 1e-2, 5.0
"""A less likely event would have under one digit at the default aim. It gets a proposal of its own,
and a relative error of so many times the aim."""
SMALL_EVENT = 0.1
"""Below this mass, the error allowed in a probability shrinks in proportion to it."""
EVENT_ERROR, EVENT_NODES = 0.3, 20
"""An event's proposal is fitted to the fit's nodes inside it, if they give its mass to this
relative error and are so many for each axis. Otherwise its modes are searched for."""
FIRST_FOR_QUESTION = 2**16 + 2**14
"""The nodes on which a mean is first tried. The fit may have needed far more, for its worst sd."""
OPTIMISM, NEAR_ENOUGH = 2.0, 3.0
"""The fit's nodes are doubled for a question if the forecast is within the first factor of the
budget. Failing that, a new proposal is adapted unless the error is within the second of the aim."""
QUICK_BUDGET, ENOUGH, ENOUGH_FOR_CDF = 5e8, 3e-3, 7e-3
"""Unless a tolerance was asked for, a question spends no more than QUICK_BUDGET on an error that is
already within ENOUGH, or for a distribution function ENOUGH_FOR_CDF. In a heavy tail, the error of
a quantile is several times that of its logarithm, and falls no faster than Monte Carlo's."""
TILTED_NODES, FEW_TILTED, ENOUGH_FOR_MANY, WORST_TILTED = 2**17, 2, 5e-3, 8e-3
"""A mean under its own tilt takes about as long as so many nodes. More than a few such means stop
at the first error. With one above the second, all are left to a proposal that they share."""
COLUMN_COST = 60.0
"""Nanoseconds for each quantity of a question at a node, which count where they are dozens."""
NEAR_FOR_CDF = 1.7
"""Nor is the sample doubled for a distribution function within this factor of the aim. Its error
is that of the plain counts, which the spline through them lowers by about as much."""
CDF_RATE = 1.8
"""A step gains little from even points: its nodes grow as about this power of the accuracy."""
REPLICATE_NODES = 2**10, 2**12, 2**15, 2**17, 2**19
"""The samples on which a table's quantiles are sought. The first two only steer the search."""
SEEDED_BUDGET, SEED_NODES, QUICK_NODES = 1.5e9, 2**14, 2**17
"""For a sample of a posterior that another rule has solved: its budget, that rule's nodes behind
its first proposal, and the nodes up to which it is refined once it is within ENOUGH."""
MOST_LISTED, MOST_SORTED, MOST_FAMILY_COORDINATES = 2**21, 2**19, 2**24
"""Limits of memory and time: the nodes that are held at once, those that a distribution is first
read off, and the coordinates that a family of functions is given at once."""
REPEATED, ATOMS = 1 / 4, 1 / 100
"""A function is discrete if its distinct values are below these shares of the draws, and then of
the nodes."""
DRAW_BIAS = 0.1
"""The share of the aim that rejection sampling may lose, by clipping the highest ratios."""
