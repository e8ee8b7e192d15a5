"""PSDP∞ (Scherrer, 2014): policy search by dynamic programming, for an infinite horizon."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from cpi_jax._src.base.count import Count
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.pytree import f32, i32, select
from cpi_jax._src.choosers.oracle import ExactGreedy
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.exact.analysis import analyse, backup, transition_matrix
from cpi_jax._src.interfaces.algorithm import Algorithm, Info, Stop, stop_reason
from cpi_jax._src.methods.loop import checked_first
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.table import TablePolicy, tabulate
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP, require_table, successor

MAX_STATES = 2048


class PSDPState(NamedTuple):
    policy: TablePolicy
    meter: Meter
    stop: jax.Array
    actions: jax.Array  # [max_updates, states]: the sequence, last step first.
    length: jax.Array
    values: jax.Array  # Of one pass through the sequence, and then of the first policy.
    passage: jax.Array  # [states, states]: the discounted transition matrix of one pass.


class PSDP(Algorithm, kw_only=True):
    """PSDP∞: puts each new greedy policy in front of the sequence so far. Exact, on a table.

    Its result is the sequence, repeated for ever. What is returned is the stationary policy that
    takes each action in each state as often as that does from μ, which has the same J_μ, but
    not always the same J_D. It takes at most 2,048 states.

    Attributes:
        chooser: the greedy step, always weighted by μ.
        max_updates: the length of the sequence.
    """

    name: ClassVar[str] = "psdp"
    chooser: ExactGreedy = ExactGreedy()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.chooser, ExactGreedy):
            raise InputError("PSDP is greedy on the values of a sequence, so needs ExactGreedy.")

    def preflight(self, problem: MDP, policy: Policy, budget: Count) -> None:
        problem.require_discounting("The method psdp")

    def first_state(self, problem: MDP, policy: Policy, meter: Meter) -> PSDPState:
        table = require_table(problem, "The method psdp", sees_state=True)
        if table.num_states > MAX_STATES:
            raise InputError(f"psdp keeps a dense matrix, so takes at most {MAX_STATES} states.")
        first, meter = checked_first(table, TablePolicy(tabulate(table, policy)), meter)
        return PSDPState(
            policy=first,  # type: ignore[arg-type]
            meter=meter,
            stop=i32(Stop.RUNNING),
            actions=jnp.zeros((self.max_updates, table.num_states), jnp.int32),
            length=i32(0),
            values=f32(analyse(table, first).values),
            passage=jnp.eye(table.num_states, dtype=jnp.float32),
        )

    def step(self, problem: MDP, state: PSDPState) -> tuple[PSDPState, Info]:
        table, (key, meter) = require_table(problem, "The method psdp"), state.meter.split()
        greedy = self.chooser.greedy_on(
            table, state.values, table.restart_distribution(), key
        ).table
        actions = state.actions.at[state.length].set(i32(greedy.argmax(1)))
        length = state.length + 1
        passage = f32(jnp.dot(transition_matrix(table, greedy), state.passage, precision="highest"))
        after = PSDPState(
            policy=_stationary(table, actions, length, passage, greedy),
            meter=meter,
            stop=stop_reason(state.stop, meter, {Stop.ITERATIONS: length >= self.max_updates}),
            actions=actions,
            length=length,
            values=f32(jnp.where(greedy > 0, backup(table, state.values), 0).sum(1)),
            passage=passage,
        )
        running = state.stop == Stop.RUNNING
        return select(running, after, state), Info(running)


def _stationary(
    table: TabularMDP, actions: jax.Array, length: jax.Array, passage: jax.Array, default: jax.Array
) -> TablePolicy:
    """π(a|s) = d(s,a)/d(s) of the repeated sequence, and `default` where it never goes."""
    weights = f32(jnp.where(table.destination < 0, 0, table.discount * table.probability))

    def take_step(turn: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple:
        visits, here = carry
        taken = here[:, None] * f32(jax.nn.one_hot(actions[length - 1 - turn], table.num_actions))
        flow = weights * taken.ravel()[table.pair]
        return visits + taken, jax.ops.segment_sum(flow, successor(table.destination), len(here))

    beginnings = jnp.linalg.solve(jnp.eye(len(passage)) - passage.T, table.restart_distribution())
    start = jnp.zeros_like(default), f32(jnp.maximum(beginnings, 0))
    visits, _ = jax.lax.fori_loop(i32(0), length, take_step, start)
    totals = visits.sum(1, keepdims=True)
    return TablePolicy(jnp.where(totals > 1e-30, visits / totals, default))
