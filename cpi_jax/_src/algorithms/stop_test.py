"""Bounds on OPT, the best policy advantage, that assume nothing about the chooser.

For s from d_{π,μ} and Q̂ a mean of m rollouts, E[maxₐ Q̂(s,a) − Σₐ π(a|s) Q̂(s,a)] ≥ OPT by
Jensen's inequality. The gap shrinks as m grows, so m is raised until noise no longer hides OPT.
Everything here is in units of the return.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cpi_jax._src.algorithms.gain_test import block_size, horizon_after
from cpi_jax._src.algorithms.ledger import Ledger
from cpi_jax._src.base.pytree import Scalar, f32, i32, repeat_while
from cpi_jax._src.confidence import Evidence
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.problem.mdp import MDP
from cpi_jax._src.sampling.meter import Meter
from cpi_jax._src.sampling.samples import (
    occupancy_error,
    probabilities_at,
    sample_action_values,
    sample_states,
)

FIRST_BLOCK = 32
MAX_REPEATS = 2**14
HEADROOM = 0.65  # Above this share of the target, doubling m is cheaper than more states.


class Advantages(NamedTuple):
    """OPT ≤ `best_at_most`, and the greedy policy's advantage 𝔸 ≥ `greedy_at_least`."""

    best_at_most: jax.Array
    greedy_at_least: jax.Array


class Plan(NamedTuple):
    """What to aim for, and with how many steps.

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
    ledger: Ledger,
    plan: Plan,
    *,
    block: int,
    wanted: jax.Array,
) -> tuple[Advantages, Ledger]:
    """Try m = 1, 2, 4, … Each attempt has fresh samples and its own shares of δ."""
    width, began = problem.return_width(), ledger.meter.spent
    bias = 2 * width * occupancy_error(problem)

    def attempt(carry: tuple, active: jax.Array) -> tuple:
        _, repeats, found, ledger = carry
        delta, ledger = ledger.open_bound(active)
        greedy_delta, ledger = ledger.open_bound(active & jnp.isfinite(plan.greedy_target))
        deltas, before = jnp.stack([delta, greedy_delta]), ledger.meter.spent
        earlier = (before - began).rounded()

        def add_block(now: _Attempt, active: jax.Array) -> _Attempt:
            seen, used = now.evidence.count, (now.meter.spent - before).rounded()
            left = jnp.minimum(plan.steps - earlier - used, now.meter.left)
            affordable = jnp.where(seen > 0, 0.8 * left * seen / jnp.maximum(used, 1), block)
            count = jnp.minimum(block_size(seen, FIRST_BLOCK, block), affordable) * active
            lower, upper, valid, meter = _sample(
                problem, policy, greedy, now.meter, i32(count), repeats, seen, block
            )
            evidence = now.evidence.add(lower, upper, valid)
            lows, highs = evidence.bounds(deltas)
            found = Advantages(
                jnp.minimum(now.found.best_at_most, highs[0] + bias),
                jnp.maximum(now.found.greedy_at_least, lows[1] - bias),
            )
            used = (meter.spent - before).rounded()
            going, retry = _steer(plan, evidence, found, deltas, earlier, used, meter.left)
            retry &= repeats < MAX_REPEATS
            return _Attempt(going & ~retry & valid.any(), retry, evidence, found, meter)

        evidence = Evidence.empty(jnp.stack([f32(0), -width]), width, (2,))
        start = _Attempt(active, jnp.array(False), evidence, found, ledger.meter)
        end = repeat_while(lambda now: now.going, add_block, start)
        return end.retry, 2 * repeats, end.found, ledger._replace(meter=end.meter)

    start = wanted, i32(1), Advantages(f32(jnp.inf), f32(-jnp.inf)), ledger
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
    (current, proposed), meter = probabilities_at(problem, [policy, greedy], states, meter)
    best = [end.max(-1) for end in values.advantages(current)]
    own = values.contrast(proposed - current)
    return jnp.stack([best[0], own[0]]), jnp.stack([best[1], own[1]]), values.valid, meter


def _steer(
    plan: Plan,
    evidence: Evidence,
    found: Advantages,
    deltas: jax.Array,
    earlier: jax.Array,
    used: jax.Array,
    left: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Whether to go on with this m, and whether to start again with twice as many rollouts."""
    steps = jnp.minimum(plan.steps - earlier, used + left)
    reach = evidence.count * steps / jnp.maximum(used, 1)
    (_, greedy), (best, _) = evidence.means
    best_error, greedy_error = evidence.standard_error
    best_margin = evidence.margins(deltas, reach)[1, 0]
    greedy_margin = evidence.margins(deltas, reach * plan.search_steps / steps)[0, 1]

    settled = found.best_at_most < plan.target
    on_course = best - best_error + best_margin < plan.target
    noisy = best - best_error > jnp.where(plan.exhaustive, 4 * best_margin, HEADROOM * plan.target)
    # If even the chooser's policy has an advantage beyond the target, no m will do.
    beaten = (found.greedy_at_least >= plan.target) & ~plan.exhaustive
    greedy_due = (found.greedy_at_least < plan.greedy_target) & (used < plan.search_steps)
    greedy_due &= greedy - greedy_error - greedy_margin > plan.greedy_target
    next_try = 2 * FIRST_BLOCK * used / jnp.maximum(evidence.count, 1)
    can_retry = (earlier + used + next_try < plan.search_steps) & (evidence.count > 0)
    retry = noisy & can_retry & ~(settled | beaten | greedy_due)
    going = (on_course | greedy_due | plan.exhaustive) & (used < 0.95 * steps) & ~settled
    return going, retry
