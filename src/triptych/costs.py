"""The cost model: every threshold at which the work of a fit changes how it is done.

Costs are rough nanoseconds for one point of a density, worked out from the problem's size. They are
never measured, since the same seed must give the same numbers on any machine.
"""

NUMPY_CALL = 2e3
"""The overhead of one step of a graph."""
DECLARED_POINT = 1e5
"""What a point of a PyMC model is taken to cost, where points are not taken in batches."""
CHEAP_DRAW = 5e4
"""Below this a fit takes 8,000 draws by default, and above it 4,000."""
KEPT_VALUES = 200_000_000
"""By default a fit keeps no more draws than hold this many values, down to 480 draws."""

COSTLY_SEARCH = 1e6
"""Above this `pm.find_MAP` hands over to Newton early, and no long valley is followed."""
COSTLY_CURVATURE = 1e7
"""Above this differences are one-sided, and a search that ends on a boundary is not restarted."""
PROFILE_INTERVALS, PROFILE_CURVES = 5e7, 5e6
"""The most that one curvature may cost, summed over the parameters profiled."""
QUADRATURE, GRID_DRAW = 3e7, 3e6
"""The most that a sum over nodes may cost, for a search and for one proposal of a chain."""

MANY_GROUPS = 8000
"""Past so many in one grouping, the independence chain's grids are quicker than walkers."""

PILOT_RUN, PROPOSAL_BATCH = 1e7, 3e8
"""What is spent on a pilot run of the independence chain, and on one batch of its proposals."""
PROPOSAL, KEPT_DRAW, KEPT_PARAMETER = 150, 1500, 400
"""The overheads of a proposal, and of checking a kept draw and each of its parameters."""
SETUP, DECLARED_SETUP = 1e7, 4e8
"""What a regression and a PyMC model cost before their first draw."""
WALKER_DRAW, WALKER_POINTS = 6e4, 14
"""A draw by a Hamiltonian walker costs about that overhead, and that many points."""
TEAM_CALL, LONE_WALKER = 7e5, 5e5
"""The overhead of a regression's gradients, and the cost past which walkers do not share it."""
THREADED_WALKER = 1e5
"""Below this, threads lose more in waiting for Python's lock than they gain."""
DEAR_RUN, LONGEST_RUN = 1e10, 6e10
"""Past the first, walkers are content with 400 effective draws; past the second, they stop."""
WALKER_OVERHEAD = 2e6
"""A PyMC model whose gradient has more overhead than this is compiled for NUTS instead."""
DIFFERENCED = 12
"""Up to so many coordinates, a sampler's search for the mode of a PyMC model takes values alone."""
LEADING = 120
"""How many coordinates' correlations Hamiltonian walkers learn, where there are more."""
EFFECT_VALUES, EFFECT_DRAWS = 40_000_000, 1000
"""An effect takes at most that many rows times draws, but no fewer than these draws."""
EXACT_VALUES, EXACT_DRAWS = 4_000_000, (2000, 100_000)
"""The same, with the fewest and the most draws, for a function of an exact posterior."""
RESIDUAL_VALUES, RESIDUAL_DRAWS = 5_000_000, 32
"""The same for residuals."""
PREDICTED_VALUES, PREDICTED_DRAWS = 500_000_000, 500
"""The same for predicted means."""
LARGE_TABLE = 500
"""Past so many rows, outcomes' quantiles are solved no further than their Monte Carlo error."""
