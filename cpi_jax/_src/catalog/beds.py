"""What the published test beds share: each comes with its usual rule."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.noise import Noise, key_of
from cpi_jax._src.base.pytree import f32, i32, static
from cpi_jax._src.engine.episodes import Launch, roll_out
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.gate.world import counted_steps
from cpi_jax._src.policies.function import FunctionPolicy
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.problem import Problem

Rule = Callable[[jax.Array], jax.Array]

BLOCK = 64
ROUNDS = (BLOCK, 5), (2048, 1)  # The rollouts for each candidate, and how many go on.


class TestBed(Problem, kw_only=True):
    """`rule_for(problem)` makes the usual rule."""

    rule_for: Callable[[Problem], Rule] | None = static(default=None)

    def frozen(self) -> Self:
        return super().frozen()._replace(rule_for=None)  # Or equal beds would each compile.


def usual_rule(problem: MDP) -> Rule:
    """The rule that one of the catalog's test beds is usually run with.

    Its levels, if it has any, are the best on a grid, by a seeded simulation of a few seconds.
    """
    if not isinstance(problem, TestBed) or problem.rule_for is None:
        raise InputError(
            "Only these have a usual rule: zipkin, perishable, dual_sourcing, criss_cross, "
            "six_class, serial_chain and warehouse."
        )
    return problem.rule_for(problem)


def tuned(family: Callable[[Any, jax.Array], jax.Array], grid: Any, problem: Problem) -> Rule:
    """`family(levels, state)`, at the levels in `grid` that do best on common random numbers."""

    problem, grid = problem.frozen(), np.asarray(grid)

    def launch(noise: Noise, index: jax.Array) -> Launch:
        length = problem.criterion.end or counted_steps(problem)
        return Launch(jax.vmap(problem.draw_restart)(noise), i32(length))

    @jax.jit
    def value(levels: jax.Array, rollouts: int) -> jax.Array:
        policy = FunctionPolicy(family, problem.space, levels)

        def add_block(_: int, carry: tuple[jax.Array, Meter]) -> tuple[jax.Array, Meter]:
            episodes, meter = roll_out(problem, policy, launch, carry[1], i32(BLOCK), BLOCK)
            return carry[0] + episodes.total.sum(), meter

        return jax.lax.fori_loop(0, rollouts // BLOCK, add_block, (f32(0), Meter.of(key_of(0), 0)))[
            0
        ]

    for rollouts, kept in ROUNDS:
        values = np.array([value(levels, rollouts) for levels in grid])
        grid = grid[np.argsort(-values, kind="stable")[:kept]]
    return functools.partial(family, grid[0])


def sampler(exceeding: np.ndarray) -> Callable[[jax.Array], jax.Array]:
    """Draws a count from P(X > 0), P(X > 1), …, to a resolution of 2⁻³²."""
    thresholds = np.round(exceeding * (2**32 - 1)).astype(np.uint32)
    thresholds = thresholds[thresholds > 0]
    return lambda key: i32((jax.random.bits(key, dtype=jnp.uint32) < thresholds).sum())
