"""Bounds on OPT, the best policy advantage, that assume nothing about the chooser.

For s from d_{π,μ} and Q̂ a mean of m rollouts, E[maxₐ Q̂(s,a) − Σₐ π(a|s) Q̂(s,a)] ≥ OPT by
Jensen's inequality. The gap shrinks as m grows, so m is raised until noise no longer hides OPT.
Everything here is in units of the return.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cpi_jax._src import theory
from cpi_jax._src.base.pytree import Scalar, f32, i32, repeat_while
from cpi_jax._src.engine.horizons import horizon_after
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.samples import (
    occupancy_error,
    probabilities_at,
    sample_action_values,
    sample_states,
    weighed,
)
from cpi_jax._src.gate.ledger import share_of
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.stats.bounded import Evidence
from cpi_jax._src.world.mdp import MDP, ROUNDING

FIRST_STATES, MAX_REPEATS = 32, 2**14
HEADROOM = 0.65  # Above this share of the target, doubling m is cheaper than more states.


class Plan(NamedTuple):
    """What a bound on OPT aims for, and with how many steps.

    Attributes:
        target: stop once OPT is shown to be below this.
        greedy_target: otherwise try to show that 𝔸 is above this; ∞ for no such attempt.
        search_steps: steps for trying values of m.
        steps: steps for a test that is on course.
        exhaustive: get the best bound that `steps` allow, even if it will miss the target.
    """

    target: Scalar
    greedy_target: Scalar
    search_steps: jax.Array
    steps: jax.Array
    exhaustive: jax.Array


class Advantages(NamedTuple):
    """OPT ≤ `best_at_most`, and the greedy policy's advantage 𝔸 ≥ `greedy_at_least`."""

    best_at_most: jax.Array
    greedy_at_least: jax.Array


class _Attempt(NamedTuple):
    going: jax.Array
    retry: jax.Array
    evidence: Evidence
    found: Advantages
    meter: Meter


def bound_advantages(
    problem: MDP,
    policy: Policy,
    greedy: Policy,
    plan: Plan,
    delta: Scalar,
    bounds: jax.Array,
    meter: Meter,
    block: int,
) -> tuple[Advantages, jax.Array, Meter]:
    """Try m = 1, 2, 4, … Each attempt has fresh samples, and takes the next shares of δ."""
    width, began = problem.return_width(), meter.spent
    bias = 2 * width * occupancy_error(problem)

    def attempt(carry: tuple, active: jax.Array) -> tuple:
        _, repeats, found, bounds, meter = carry
        deltas, before = share_of(delta, bounds + jnp.arange(2)), meter.spent
        bounds += active * (1 + i32(jnp.isfinite(plan.greedy_target)))
        earlier = (before - began).rounded()

        def add_block(now: _Attempt, active: jax.Array) -> _Attempt:
            seen, used = now.evidence.count, (now.meter.spent - before).rounded()
            count = _more_states(plan, seen, earlier, used, now.meter.left, block) * active
            lower, upper, valid, meter = _sample(
                problem, policy, greedy, now.meter, count, repeats, seen, block
            )
            evidence = now.evidence.add(lower, upper, valid)
            lows, highs = evidence.bounds(deltas)
            found = Advantages(
                jnp.minimum(now.found.best_at_most, highs[0] + bias),
                jnp.maximum(now.found.greedy_at_least, lows[1] - bias),
            )
            used = (meter.spent - before).rounded()
            going, retry = _next_attempt(plan, evidence, found, deltas, earlier, used, meter.left)
            retry &= repeats < MAX_REPEATS
            return _Attempt(going & ~retry & valid.any(), retry, evidence, found, meter)

        evidence = Evidence.empty(jnp.stack([f32(0), -width]), width, (2,))
        start = _Attempt(active, jnp.array(False), evidence, found, meter)
        end = repeat_while(lambda now: now.going, add_block, start)
        return end.retry, 2 * repeats, end.found, bounds, end.meter

    start = plan.steps > 0, i32(1), Advantages(f32(jnp.inf), f32(-jnp.inf)), bounds, meter
    return repeat_while(lambda carry: carry[0], attempt, start)[2:]


def _sample(
    problem: MDP,
    policy: Policy,
    greedy: Policy,
    meter: Meter,
    count: jax.Array,
    repeats: jax.Array,
    seen: jax.Array,
    block: int,
) -> tuple[jax.Array, jax.Array, jax.Array, Meter]:
    """The ends of each state's best and greedy advantage, `[2, block]`. Both are 0 once ended."""
    states, meter = sample_states(problem, policy, meter, count, block=block)
    horizon = horizon_after(problem, 4 * (seen + count))
    values, meter = sample_action_values(problem, policy, states, meter, repeats, horizon)
    (current,), meter = probabilities_at(problem, [policy], states, meter)
    proposed = weighed(problem, greedy, states)  # If it is broken, so is only its own bound.
    best = [end.max(-1) for end in values.advantages(current)]
    own = values.contrast(proposed - current)
    return jnp.stack([best[0], own[0]]), jnp.stack([best[1], own[1]]), values.valid, meter


def conservative_step(problem: MDP, advantage: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Corollary 4.2's α and its gain, less what storing the mixture in float32 could lose."""
    width, discount = problem.return_width(), f32(problem.discount)
    gain = theory.conservative_gain(advantage, width) - ROUNDING * width / (1 - discount)
    return theory.conservative_alpha(advantage, width, discount), gain


def _more_states(
    plan: Plan, seen: jax.Array, earlier: jax.Array, used: jax.Array, left: jax.Array, block: int
) -> jax.Array:
    """The size of the next block of a bound on OPT."""
    left = jnp.minimum(plan.steps - earlier - used, left)
    affordable = jnp.where(seen > 0, 0.8 * left * seen / jnp.maximum(used, 1), block)
    return i32(jnp.minimum(jnp.clip(seen / 2, FIRST_STATES, block), affordable))


def _next_attempt(
    plan: Plan,
    evidence: Evidence,
    found: tuple[jax.Array, jax.Array],
    deltas: jax.Array,
    earlier: jax.Array,
    used: jax.Array,
    left: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Whether to go on with this m, and whether to start again with twice as many rollouts."""
    best_at_most, greedy_at_least = found
    steps = jnp.minimum(plan.steps - earlier, used + left)
    reach = evidence.count * steps / jnp.maximum(used, 1)
    (_, greedy), (best, _) = evidence.means
    best_error, greedy_error = evidence.standard_error
    best_margin = evidence.margins(deltas, reach)[1, 0]
    greedy_margin = evidence.margins(deltas, reach * plan.search_steps / steps)[0, 1]

    settled = best_at_most < plan.target
    on_course = best - best_error + best_margin < plan.target
    noisy = best - best_error > jnp.where(plan.exhaustive, 4 * best_margin, HEADROOM * plan.target)
    # If even the chooser's policy has an advantage beyond the target, no m will do.
    beaten = (greedy_at_least >= plan.target) & ~plan.exhaustive
    greedy_due = (greedy_at_least < plan.greedy_target) & (used < plan.search_steps)
    greedy_due &= greedy - greedy_error - greedy_margin > plan.greedy_target
    next_try = 2 * FIRST_STATES * used / jnp.maximum(evidence.count, 1)
    can_retry = (earlier + used + next_try < plan.search_steps) & (evidence.count > 0)
    retry = noisy & can_retry & ~(settled | beaten | greedy_due)
    going = (on_course | greedy_due | plan.exhaustive) & (used < 0.95 * steps) & ~settled
    return going, retry
