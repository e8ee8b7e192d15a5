"""CPI's uncertified relatives: the same loop, with a rule for α in place of a test."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from cpi_jax._src import theory
from cpi_jax._src.base.count import Count
from cpi_jax._src.base.pytree import Scalar, f32, i32, static
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.exact.analysis import Analysis, analyse
from cpi_jax._src.interfaces.algorithm import Info, Stop, call_extension
from cpi_jax._src.interfaces.chooser import Chooser
from cpi_jax._src.interfaces.judge import Decision, Judge, LoopState, Proposal
from cpi_jax._src.methods.loop import JudgedAlgorithm
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.table import tabulate
from cpi_jax._src.world.faults import Fault
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP, require_table

RESOLUTION = 2.0**-20  # Exact gains below this share of the values are float32 noise.


@dataclasses.dataclass(frozen=True)
class RuleJudge(Judge):
    step_size: Callable[[MDP, Policy, Policy], Scalar]
    rounds: int

    def allowance(self, state: LoopState) -> tuple[jax.Array, Any]:
        effort = state.meter.left / jnp.maximum(self.rounds - state.rounds, 1)
        return state.running * effort, state.meter.limit

    def decide(self, state: LoopState, proposal: Proposal, meter: Meter) -> tuple[Decision, Meter]:
        alpha = f32(call_extension(self.step_size, self.problem, proposal.base, proposal.newcomer))
        wanted, valid = state.running & proposal.sound, (alpha >= 0) & (alpha <= 1)
        meter = meter.charged(0, i32(wanted & ~valid) * Fault.STEP_SIZE.value)
        updated = wanted & valid & (alpha > 0)
        endings = {
            Stop.STALLED: ~updated & (meter.spent.rounded() == 0),
            Stop.BUDGET: meter.left < self.allowance(state)[0] / 2,
            Stop.ITERATIONS: state.rounds + 1 >= self.rounds,
        }
        return Decision(Info(updated, alpha=alpha), endings, None), meter


class StepRule(JudgedAlgorithm, abc.ABC, kw_only=True):
    """Choose, then mix with the α that `step_size` gives.

    An α of 0 or a broken proposal skips the round. If the chooser takes no samples, it ends
    the run as stalled.

    Attributes:
        chooser: default: `Pooled(plan=False)` on a table, else `PolicySearch`.
        max_updates: the number of rounds, which share the budget equally.
        capacity: the most components that a mixture keeps.
    """

    max_updates: int = static(default=64)

    @abc.abstractmethod
    def step_size(self, problem: MDP, policy: Policy, greedy: Policy) -> Scalar:
        """α, from 0 to 1."""

    def judge(self, problem: MDP) -> Judge:
        return RuleJudge(problem, self.step_size, self.max_updates)


class FixedStep(StepRule, kw_only=True):
    """CPI(α): a fixed step towards a policy that is greedy under d_{π,μ}.

    Attributes:
        alpha: the step, above 0 and at most 1.
    """

    name: ClassVar[str] = "cpi-alpha"
    alpha: Scalar = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("alpha", 0, 1, "(]")

    def step_size(self, problem: MDP, policy: Policy, greedy: Policy) -> Scalar:
        return self.alpha


class API(StepRule, kw_only=True):
    """Approximate policy iteration: a full step to a policy that is greedy under μ.

    That is what defines it, so its chooser's `restart_share` is always taken as 1.
    """

    name: ClassVar[str] = "api"
    capacity: int = static(default=2)  # One holds the policy, so that there is always room.

    def chooser_for(self, problem: MDP, budget: Count) -> Chooser:
        chooser = super().chooser_for(problem, budget)
        return chooser._replace(restart_share=1.0) if hasattr(chooser, "restart_share") else chooser

    def step_size(self, problem: MDP, policy: Policy, greedy: Policy) -> Scalar:
        return 1.0


class ExactRule(StepRule, abc.ABC, kw_only=True):
    """One that reads exact advantages and d_{π,μ} from a discounted table."""

    def preflight(self, problem: MDP, policy: Policy, budget: Count) -> None:
        problem.require_discounting(f"The method {self.name}")
        super().preflight(problem, policy, budget)


class LineSearch(ExactRule, kw_only=True):
    """CPI+: the best of 1 and of 2ⁱ times the paper's step, by exact evaluation on a table."""

    name: ClassVar[str] = "cpi-plus"

    def step_size(self, problem: MDP, policy: Policy, greedy: Policy) -> Scalar:
        table, current, target, found, each = _compare(problem, policy, greedy, self.name)
        advantage = (found.live_occupancy * each).sum()
        least = theory.conservative_alpha(advantage, table.return_width(), table.discount)

        def try_step(carry: tuple) -> tuple:
            step, best_step, best = carry
            alpha = jnp.minimum(step, 1)
            value = analyse(table, (1 - alpha) * current + alpha * target).restart_return
            return 2 * step, jnp.where(value > best, alpha, best_step), jnp.maximum(value, best)

        bar = found.restart_return + RESOLUTION * abs(found.values).max()
        first = f32(jnp.where(advantage > 0, jnp.maximum(least, RESOLUTION), 2))
        return jax.lax.while_loop(lambda carry: carry[0] < 2, try_step, (first, f32(0), bar))[1]


class USPI(ExactRule, kw_only=True):
    """Safe policy iteration: on a table, the step that maximises a lower bound on the gain."""

    name: ClassVar[str] = "uspi"
    max_updates: int = static(default=1024)

    def step_size(self, problem: MDP, policy: Policy, greedy: Policy) -> Scalar:
        table, current, target, found, each = _compare(problem, policy, greedy, self.name)
        advantage = (found.live_occupancy * each).sum()
        distance = (found.live_occupancy * abs(target - current).sum(1)).sum()
        # An episode that has ended is in a state of its own, with an advantage of 0.
        ends = (table.destination < 0).any()
        span = jnp.ptp(jnp.append(each, jnp.where(ends, 0, each[0])))
        alpha = theory.uspi_alpha(advantage, distance, span, table.discount)
        return jnp.where(advantage > RESOLUTION * abs(found.values).max(), alpha, 0)


def _compare(
    problem: MDP, policy: Policy, greedy: Policy, name: str
) -> tuple[TabularMDP, jax.Array, jax.Array, Analysis, jax.Array]:
    """The table, both policies on it, the first one's analysis, and E_{a∼π′} A(s,a) by state."""
    table = require_table(problem, f"The method {name}")
    current, target = tabulate(table, policy), tabulate(table, greedy)
    found = analyse(table, current)
    return (
        table,
        current,
        target,
        found,
        (target * jnp.where(table.mask, found.advantages, 0)).sum(1),
    )
