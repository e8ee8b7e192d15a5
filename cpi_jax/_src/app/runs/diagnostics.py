"""Where a policy goes on a table, and how far from optimal it is."""

from typing import Any

import numpy as np

from cpi_jax._src import theory
from cpi_jax._src.exact import solver
from cpi_jax._src.exact.linear import Matrices
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.world.table import TabularMDP

NEGLIGIBLE = 1e-14  # Occupancy below this is the linear solver's noise.


def diagnose(table: TabularMDP, policy: Policy) -> dict[str, Any]:
    """The fields of a `Result` that describe the final policy beyond its returns."""
    best, values = solver.optimum(table), solver.values(table, policy)
    distance = {"distance_to_optimal": max(float(table.start @ (best.values - values)), 0.0)}
    if table.criterion.end is not None:  # The rest is Theorem 6.2's, which needs a discount.
        return distance
    visited = solver.occupancy(table, policy)
    needed = solver.occupancy(table.with_restart("start"), best.policy)
    with np.errstate(divide="ignore"):
        mismatch = float((needed[needed > NEGLIGIBLE] / visited[needed > NEGLIGIBLE]).max())
    advantages = Matrices.of(table).action_values(values).max(1) - values
    best_advantage = float(visited @ np.maximum(advantages, 0))
    bounded = np.isfinite(mismatch)
    return distance | {
        "occupancy": visited,
        "mismatch": mismatch if bounded else None,
        "distance_at_most": (
            theory.distance_bound(best_advantage, mismatch, table.discount) if bounded else None
        ),
    }
