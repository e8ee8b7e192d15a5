"""The one loop that runs any algorithm, whole under `jit` or a round at a time from the host."""

from typing import Any

import jax
import jax.numpy as jnp

from cpi_jax._src.algorithms.interface import Algorithm, AlgorithmState, Claims, Stop
from cpi_jax._src.base.count import Count
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.pytree import Pytree, i32
from cpi_jax._src.policies.coerce import PolicyLike, is_plain_table
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.stamp import by_stamp, stamped
from cpi_jax._src.problem.mdp import MDP


class History(Pytree):
    """`[max_updates]`, one entry for each update, then padding: 0 steps and NaN."""

    simulator_steps: Count
    alpha: jax.Array
    gain_at_least: jax.Array
    estimated_return: jax.Array


class Run(Pytree):
    """A run as arrays, so that it can pass through `jit` and `vmap`.

    Attributes:
        state: the algorithm's own state.
        updates: how many entries of `history` are filled.
        certificate: `delta`, `gain_at_least`, `first_order_gain_at_most` and `start_loss_at_most`,
            or None.
    """

    state: AlgorithmState
    updates: jax.Array
    history: History
    certificate: Claims | None

    @property
    def policy(self) -> Policy:
        return self.state.policy

    @property
    def stop(self) -> jax.Array:
        """A `Stop` code."""
        return self.state.stop

    @property
    def simulator_steps(self) -> Count:
        """Read it with `int` or `np.asarray`."""
        return self.state.meter.spent


def run(
    problem: MDP, algorithm: Algorithm, key: jax.Array, *, budget: Any, init: PolicyLike = None
) -> Run:
    """Run `algorithm` from the policy `init` until it stops, within `budget` simulator steps.

    This is a pure function: use it under `jit`, and under `vmap` over keys, settings and
    same-shaped tables. A fault gives `Stop.FAILED` and a NaN certificate, not an error.
    """
    check_algorithm(algorithm)
    policy, budget = algorithm.checked_inputs(problem, init, budget)
    return _run(stamped_for(problem, algorithm, policy), algorithm, policy, key, budget)


def check_algorithm(algorithm: Any) -> None:
    if isinstance(algorithm, type):
        raise InputError(f"Give an algorithm, not its class: write {algorithm.__name__}().")
    if not isinstance(algorithm, Algorithm):
        raise InputError(f"Expected an algorithm such as CPI(), not {algorithm!r}.")


def stamped_for(problem: MDP, algorithm: Algorithm, first: Policy) -> MDP:
    """`problem`, stamped with all the code that a run's claims are about."""
    if is_plain_table(problem):  # What is certified there is stored as a table.
        return problem
    key = jax.eval_shape(jax.random.key, 0)
    stored = jax.eval_shape(begin, problem, algorithm, first, key, Count.of(1)).policy
    return stamped(problem, first, stored)


@by_stamp
def begin(problem: MDP, algorithm: Algorithm, policy: Policy, key: jax.Array, budget: Count) -> Run:
    state = algorithm.init(problem, key, budget=budget, init=policy)
    zeros = jnp.zeros(algorithm.max_updates, jnp.int32)
    nans = jnp.full(algorithm.max_updates, jnp.nan, jnp.float32)
    history = History(Count(zeros, zeros), nans, nans, nans)
    return Run(state, i32(0), history, algorithm.claims(state))


@by_stamp
def advance(problem: MDP, algorithm: Algorithm, now: Run) -> Run:
    """One step of the algorithm, with its update recorded."""
    state, info = algorithm.step(problem, now.state)
    entry = History(state.meter.spent, info.alpha, info.gain_at_least, info.estimated_return)
    place = jnp.where(info.updated, now.updates, algorithm.max_updates)
    history = jax.tree.map(lambda old, new: old.at[place].set(new, mode="drop"), now.history, entry)
    return Run(state, now.updates + i32(info.updated), history, algorithm.claims(state))


@jax.jit
def _run(problem: MDP, algorithm: Algorithm, policy: Policy, key: jax.Array, budget: Count) -> Run:
    return jax.lax.while_loop(
        lambda now: now.stop == Stop.RUNNING,
        lambda now: advance(problem, algorithm, now),
        begin(problem, algorithm, policy, key, budget),
    )
