"""One policy's gain over another from a table's start distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.control import driven_by, is_host_driven
from cpi_jax._src.base.pytree import f32
from cpi_jax._src.exact import finite, solver
from cpi_jax._src.exact.analysis import analyse, backup
from cpi_jax._src.policies.coerce import as_table
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.table import tabulate
from cpi_jax._src.world.table import TabularMDP

ROUNDING = 2.0**-21  # Of a value in float32, for each step that counts.
LATER = 32  # Under `jit`, a window this many times as late stands for the long run.


def start_gain(table: TabularMDP, baseline: Policy, candidate: Policy) -> tuple[Any, Any]:
    """The gain and a bound on its error. An average's is the less of window's and long run's."""
    windows = [table]
    if not is_host_driven():
        if table.average:
            windows.append(table.with_average(warm_up=LATER * table.criterion.end))
        values = jnp.stack([f32([values_of(t, p) for p in (baseline, candidate)]) for t in windows])
        gain = (f32(table.start) * (values[:, 1] - values[:, 0])).sum(1).min()
        return gain, 2 * ROUNDING * abs(values).max() * f32(table.criterion.steps)
    with driven_by(None):
        rows = [as_table(table, each) for each in (baseline, candidate)]
        solvers: list[Any] = [solver.values, *[finite.window_values] * table.average]
        found = np.array([[solve(table, each) for each in rows] for solve in solvers])
    gain, size = ((found[:, 1] - found[:, 0]) @ table.start).min(), abs(found).max()
    # The solver's own noise is no loss.
    return f32(0 if abs(gain) < 1e-12 * size else gain), f32(ROUNDING * abs(gain))


def values_of(table: TabularMDP, policy: Policy) -> jax.Array:
    """V in JAX. For an average it is the mean over the window."""
    criterion, rows = table.criterion, f32(tabulate(table, policy))
    if criterion.end is None:
        return analyse(table, rows).values
    paid = backup(table, jnp.zeros(table.num_states))

    def back(values: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
        q = backup(table, values) - (step < (criterion.warm_up or 0)) * paid
        acting = rows[step] if rows.ndim == 3 else rows
        return f32((acting * jnp.where(table.mask, q, 0)).sum(1)), None

    last, steps = jnp.zeros(table.num_states, jnp.float32), jnp.arange(criterion.end)
    return criterion.first_weight * jax.lax.scan(back, last, steps, reverse=True)[0]
