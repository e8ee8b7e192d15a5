"""The paper's stop rule, and its own step, which is taken where no tested one passes."""

import dataclasses
from typing import Any

import numpy as np

from cpi_jax._src.base.control import branch, parallel_kernel, xp
from cpi_jax._src.base.pytree import f32, i32, select
from cpi_jax._src.gate.schedule import Schedule
from cpi_jax._src.gate.state import Bound, State
from cpi_jax._src.gate.world import World
from cpi_jax._src.interfaces.algorithm import Info, Stop
from cpi_jax._src.interfaces.judge import Proposal
from cpi_jax._src.methods.optimality import Advantages, Plan, bound_advantages, conservative_step
from cpi_jax._src.world.mdp import MDP


@dataclasses.dataclass(frozen=True)
class StopRule:
    """With a tolerance, it looks for convergence after each failure. At the end, for any bound.

    Attributes:
        accuracy: ε in units of the return, or 0 if there is no tolerance.
        may_step: nothing but the gain from μ is asked of an update.
    """

    problem: MDP
    schedule: Schedule
    delta: Any
    accuracy: Any
    least_gain: Any
    may_step: bool
    block: int

    def __call__(self, state: State, proposal: Proposal, info: Info) -> tuple[State, Info]:
        progress, closing = state.progress, state.progress.closing
        wanted = xp.where(
            closing, progress.ending != Stop.CONVERGED, ~info.updated & (self.accuracy > 0)
        )
        wanted &= state.stop == Stop.RUNNING
        stepping = ~closing & proposal.sound & state.policy.has_room() & self.may_step
        steps, search_steps = self.schedule.bounding_steps(progress, state.meter)
        greedy_target = xp.where(stepping, self.accuracy / 3, np.inf)
        targets = f32(2 * self.accuracy), f32(greedy_target)
        plan = Plan(*targets, f32(search_steps), f32(steps * wanted), closing)
        delta = f32(xp.where(closing, self.delta / 2, self.delta))  # The closing test had the rest.
        given = World(self.problem, self.block), state.policy, proposal.newcomer, plan, delta
        found, bounds, meter = branch(
            wanted,
            lambda: _bounding(*given, state.bounds, state.meter),
            lambda: (Advantages(f32(np.inf), f32(-np.inf)), state.bounds, state.meter),
        )
        converged = ~closing & (found.best_at_most < plan.target)
        slope = xp.minimum(
            state.proved.slope, found.best_at_most / (1 - f32(self.problem.discount))
        )
        ending = i32(xp.where(converged, Stop.CONVERGED, progress.ending))
        state = state._replace(
            proved=state.proved._replace(slope=slope),
            progress=progress._replace(ending=ending),
            bounds=bounds,
            meter=meter,
        )
        # No δ was spent on 𝔸 unless it was asked for.
        shown = (found.greedy_at_least >= plan.greedy_target) & ~converged
        alpha, gain = conservative_step(self.problem, xp.where(shown, found.greedy_at_least, 0))
        stepped = self._stepping(state, proposal, f32(alpha), f32(gain))
        return select(shown & (gain > self.least_gain), stepped, (state, info))

    def _stepping(
        self, state: State, proposal: Proposal, alpha: Any, gain: Any
    ) -> tuple[State, Info]:
        """Corollary 4.2's step."""
        own = Bound.of(state.proved.own.gain + gain)
        start = select(self.problem.restarts_at_start(), own, Bound.of(-np.inf))
        return state._replace(
            policy=state.policy.mixed(proposal.newcomer, alpha),
            candidate=state.candidate._replace(exists=xp.array(False)),
            proved=state.proved._replace(own=own, start=start, slope=f32(np.inf)),
            notes=state.notes._replace(value=f32(np.nan)),
            updates=state.updates + 1,
        ), Info(True, alpha=alpha, gain_at_least=gain).as_arrays()


@parallel_kernel
def _bounding(
    world: World, policy: Any, greedy: Any, plan: Plan, delta: Any, bounds: Any, meter: Any
) -> Any:
    return bound_advantages(world._problem, policy, greedy, plan, delta, bounds, meter, world.block)
