"""A chooser that reads the table itself, for studies of step rules. It takes no simulator step."""

from typing import Any

import jax
import jax.numpy as jnp

from cpi_jax._src.base.count import Count
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.pytree import Scalar, f32
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.exact.analysis import analyse, backup
from cpi_jax._src.interfaces.chooser import Chooser
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.table import TablePolicy
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP, require_table


class ExactGreedy(Chooser, kw_only=True):
    """Greedy on the exact values, optionally spoilt as in Scherrer's study of 2014.

    Attributes:
        noise: adds to each value a uniform error of up to this share of the largest value.
        basis: `[states, n]`. The values are then projected on these features.
        restart_share: the projection weights states by d_{π,μ} at 0, and by μ at 1.
    """

    noise: Scalar = 0.0
    basis: Any = None
    restart_share: Scalar = 0.0

    def __post_init__(self) -> None:
        self._check_number("noise", 0)
        self._check_number("restart_share", 0, 1)

    def _preflight(self, problem: MDP, policy: Policy, budget: Count) -> None:
        problem.require_discounting("The exact chooser")

    def choose(
        self, problem: MDP, policy: Policy, memory: None, meter: Meter, effort: jax.Array
    ) -> tuple[Policy, None, Meter]:
        table = require_table(problem, "The exact chooser", sees_state=True)
        found, (key, meter) = analyse(table, policy), meter.split()
        share = self.restart_share
        weights = (1 - share) * found.live_occupancy + share * table.restart_distribution()
        return self.greedy_on(table, found.values, weights, key), memory, meter

    def greedy_on(
        self, table: TabularMDP, values: jax.Array, weights: jax.Array, key: jax.Array
    ) -> TablePolicy:
        errors = jax.random.uniform(key, values.shape, values.dtype, -1, 1)
        values += self.noise * abs(values).max() * errors
        if self.basis is not None:
            basis, root = jnp.asarray(self.basis), jnp.sqrt(jnp.maximum(weights, 0))
            if basis.ndim != 2 or len(basis) != len(values):
                raise InputError(f"basis must have shape ({len(values)}, n), not {basis.shape}.")
            with jax.default_matmul_precision("highest"):
                values = basis @ jnp.linalg.lstsq(root[:, None] * basis, root * values)[0]
        return TablePolicy(f32(jax.nn.one_hot(backup(table, values).argmax(1), table.num_actions)))
