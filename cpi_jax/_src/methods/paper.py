"""Conservative Policy Iteration exactly as in §5 of the paper."""

import dataclasses
import warnings
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from cpi_jax._src import theory
from cpi_jax._src.base.count import Count
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.noise import Noise
from cpi_jax._src.base.pytree import f32, i32, is_traced, static, take
from cpi_jax._src.choosers.learned import Learned
from cpi_jax._src.choosers.oracle import ExactGreedy
from cpi_jax._src.choosers.pooled import Pooled
from cpi_jax._src.engine.episodes import Launch, roll_out
from cpi_jax._src.engine.horizons import horizon_for
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.samples import (
    BLOCK,
    WALK_TAIL,
    occupancy_error,
    probabilities_at,
    sample_states,
    weighed,
)
from cpi_jax._src.exact.analysis import policy_advantage
from cpi_jax._src.interfaces.algorithm import Claims, Info, Stop
from cpi_jax._src.interfaces.chooser import Chooser
from cpi_jax._src.interfaces.judge import Decision, Judge, LoopState, Proposal
from cpi_jax._src.methods.loop import CertifyingAlgorithm, JudgedAlgorithm
from cpi_jax._src.methods.optimality import conservative_step
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.stats.bounded import Evidence
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import require_table

CHOOSER_SHARE = 1 / 16  # The paper leaves the chooser's cost open. This is per estimate.


class PaperCPI(CertifyingAlgorithm, JudgedAlgorithm, kw_only=True):
    """The paper's algorithm, with its sample count, stop rule and step. It is very expensive.

    `converged` is the paper's stop rule. It bounds OPT only if the chooser is ε-greedy, which
    nothing checks, so the certificate gives no bound on the first-order gain. A mixture cannot be
    compressed without a test, so without a plain table the run ends after `capacity` updates.

    It states the cost of a sampled run first, and refuses if one estimate would exceed the budget.
    It stalls if a step would gain less than float32 rounding could lose.

    Attributes:
        epsilon, tolerance: the accuracy, as for `CPI`. Default: ε = 0.01.
        delta: the probability that any update fails to improve J_μ.
        exact: use the exact policy advantage and greedy policy of a table. No simulator step is
            taken, and nothing is certified.
    """

    name: ClassVar[str] = "cpi-paper"
    exact: bool = static(default=False)
    capacity: int = static(default=256)
    max_updates: int = static(default=50_000)

    def __post_init__(self) -> None:
        if self.epsilon is None and self.tolerance is None:
            vars(self)["epsilon"] = 0.01
        super().__post_init__()
        if self.exact and isinstance(self.chooser, Pooled | Learned):
            raise InputError("The exact mode takes no samples, so it needs the exact chooser.")

    def default_chooser(self, problem: MDP, budget: Count) -> Chooser:
        return ExactGreedy() if self.exact else super().default_chooser(problem, budget)

    def samples(self, problem: MDP) -> jax.Array:
        """k, the restarts in one estimate of the policy advantage."""
        width, delta = problem.return_width(), self._own_delta
        count = theory.samples_per_estimate(
            self._accuracy(problem), delta, width, problem.num_actions
        )
        return jnp.maximum(count, 1)

    def horizon(self, problem: MDP) -> jax.Array:
        """Long enough to keep the bias from cutting Q below ε/12, half of what is allowed."""
        tail = self._accuracy(problem) / (12 * problem.return_width())
        return horizon_for(problem, jnp.minimum(tail, 0.5))

    def estimate_cost(self, problem: MDP) -> jax.Array:
        """The expected steps in one estimate, if no episode ends early."""
        walk = problem.discount / (1 - f32(problem.discount))
        return self.samples(problem) * (walk + self.horizon(problem))

    def preflight(self, problem: MDP, policy: Policy, budget: Count) -> None:
        problem.require_each_action("The method cpi-paper")
        problem.require_range("The method cpi-paper")
        super().preflight(problem, policy, budget)
        if self.exact or is_traced((self, problem, budget)):
            return
        cost, width = float(self.estimate_cost(problem)), problem.return_width()
        calls = float(theory.max_chooser_calls(self._accuracy(problem), width))
        facts = (
            f"One estimate of the policy advantage takes {float(self.samples(problem)):.2g} "
            f"restarts, about {cost:.2g} steps, and a run may need {calls:.2g} of them."
        )
        advice = "Raise epsilon, use exact advantages, or use the method cpi."
        if cost > int(budget):
            raise InputError(f"{facts} The budget is {int(budget):.2g} steps. {advice}")
        if not self._resolvable(problem):
            raise InputError(f"{facts} That is finer than float32 sampling resolves. {advice}")
        warnings.warn(facts, stacklevel=5)

    def judge(self, problem: MDP) -> Judge:
        return PaperJudge(problem, self)

    def claims(self, state: LoopState) -> Claims | None:
        if self.exact:
            return None
        gain = jnp.where(state.meter.faults == 0, state.record, jnp.nan)
        return Claims(f32(self.delta), gain, f32(jnp.inf), f32(jnp.inf), f32(-jnp.inf))

    def _estimate(
        self, problem: MDP, policy: Policy, greedy: Policy, meter: Meter, wanted: jax.Array
    ) -> tuple[jax.Array, jax.Array, Meter]:
        """The mean of k samples, and whether the budget allowed them all."""

        def add_block(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            _, missing, total, meter = carry
            x, valid, meter = importance_samples(
                problem, policy, greedy, meter, missing, self.horizon(problem)
            )
            missing -= i32(valid.sum())
            return valid.any() & (missing > 0), missing, total.add(x, x, valid), meter

        bound = problem.num_actions * problem.return_width()
        start = wanted, i32(self.samples(problem)), Evidence.empty(-bound, bound), meter
        _, missing, total, meter = jax.lax.while_loop(lambda carry: carry[0], add_block, start)
        return total.means[0], (missing == 0) & (meter.faults == 0), meter

    def _resolvable(self, problem: MDP) -> jax.Array:
        """Whether k fits an int32, and the sampler's own errors fit the other ε/12 of the bias."""
        steps = 1 / (1 - f32(problem.discount))
        bias = 2 * problem.return_width() * occupancy_error(problem) + 2 * problem.slack(steps)
        return (self.samples(problem) < 2.0**31) & (bias <= self._accuracy(problem) / 12)


@dataclasses.dataclass(frozen=True)
class PaperJudge(Judge):
    """Its record is the sum of the gains that Corollary 4.2 gives."""

    paper: PaperCPI

    def first_record(self) -> jax.Array:
        return f32(0)

    def allowance(self, state: LoopState) -> tuple[jax.Array, Any]:
        cost = f32(0) if self.paper.exact else self.paper.estimate_cost(self.problem)
        effort = self._active(state) * jnp.minimum(CHOOSER_SHARE * cost, state.meter.left)
        return effort, 2 * effort

    def decide(self, state: LoopState, proposal: Proposal, meter: Meter) -> tuple[Decision, Meter]:
        problem, paper, greedy = self.problem, self.paper, proposal.newcomer
        sound = proposal.sound
        accuracy, wanted = paper._accuracy(problem), self._active(state) & sound

        # Estimate the policy advantage to within ε/3. It is NaN if the proposal is broken.
        if paper.exact:
            table = require_table(problem, "The exact mode")
            advantage, known = policy_advantage(table, state.policy, greedy), wanted
        else:
            advantage, known, meter = paper._estimate(problem, state.policy, greedy, meter, wanted)

        # Stop if it is below 2ε/3. Otherwise take the conservative step.
        small = known & (advantage < 2 * accuracy / 3)
        alpha, gain = conservative_step(problem, f32(advantage) - accuracy / 3)
        updated = known & (advantage >= 2 * accuracy / 3) & (paper.exact | (gain > 0))
        endings = {
            Stop.CONVERGED: small,
            Stop.ITERATIONS: self._full(state),
            Stop.BUDGET: ~known & sound,
            Stop.STALLED: ~updated,
        }
        info = Info(updated, alpha=alpha, gain_at_least=jnp.nan if paper.exact else gain)
        return Decision(info, endings, state.record + jnp.where(updated, gain, 0)), meter

    def _full(self, state: LoopState) -> jax.Array:
        return (state.updates >= self.paper.max_updates) | ~state.policy.has_room()

    def _active(self, state: LoopState) -> jax.Array:
        resolvable = self.paper.exact or self.paper._resolvable(self.problem)
        return state.running & ~self._full(state) & resolvable


def importance_samples(
    problem: MDP, policy: Policy, greedy: Policy, meter: Meter, count: Any, horizon: jax.Array
) -> tuple[jax.Array, jax.Array, Meter]:
    """A block of x = n·Q̂(s,a)·(π′(a|s) − π(a|s)), each from one restart, and which are valid.

    The trajectory stops at s ∼ d_{π,μ}, takes a uniformly random a, and goes on: no state is
    used twice. Q̂ is measured from the low end of its range, as the paper's rewards start at 0.
    """
    count = meter.affordable(jnp.minimum(count, BLOCK), horizon_for(problem, WALK_TAIL) + horizon)
    states, meter = sample_states(problem, policy, meter, count)
    key, meter = meter.split()
    picked = Noise.of(key, jnp.arange(BLOCK)).action % problem.num_actions
    (old,), meter = probabilities_at(problem, [policy], states, meter)
    new = weighed(problem, greedy, states)
    allowed = jax.vmap(problem.view)(states.state).mask & ~states.ended[:, None]
    taken = allowed & (jnp.arange(problem.num_actions) == i32(picked)[:, None])

    def launch(noise: Noise, index: jax.Array) -> Launch:
        return Launch(take(states.state, index), horizon, taken[index])

    episodes, meter = roll_out(problem, policy, launch, meter, count, BLOCK, each_action=True)
    q = episodes.lower - problem.return_bounds()[0]
    x = problem.num_actions * (jnp.where(taken, q, 0) * (new - old)).sum(1)
    return x, states.valid, meter
