"""With `tune`: the rule is tuned while that gains, and then a network goes on from it.

Both are offered to the gate, whose selection keeps the rule unless the network is clearly better.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cpi_jax._src.base.control import Kernel, branch, loop, xp
from cpi_jax._src.base.pytree import f32, is_key
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.interfaces.algorithm import Info
from cpi_jax._src.interfaces.chooser import Chooser
from cpi_jax._src.interfaces.judge import Proposal
from cpi_jax._src.methods.loop import learning
from cpi_jax._src.policies.coerce import as_stored
from cpi_jax._src.policies.function import UniformPolicy
from cpi_jax._src.policies.mixture import Mixture
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.tuning.search import Search, Tuner
from cpi_jax._src.world.mdp import MDP

NETWORK_STEPS = 2**16  # With fewer, a network would not even catch up with the rule.
TUNING_SHARE = 0.3  # The most of the learning, if a network can have the rest.


class Standing(NamedTuple):
    """`learner` is the network's memory. It is blank until that has `started`."""

    search: Search
    learner: Any
    started: Any


@dataclasses.dataclass(frozen=True)
class Race:
    """`chooser` is None where the budget is known to be too small for a network."""

    problem: MDP
    tuner: Tuner
    chooser: Chooser | None

    def propose(
        self, policy: Mixture, now: Standing, meter: Meter, effort: Any, most: Any
    ) -> tuple[Proposal, Standing, Meter]:
        before = meter.spent
        now, meter = self._tune(now, meter, effort * ~now.started, most)
        tuned, info = self.tuner.best(now.search), Info(False, estimated_return=now.search.value)
        yes, blank = xp.array(True), jax.tree.map(lambda stack: stack[0], policy.components)
        likeliest = blank if blank.sharpens else None
        proposal = Proposal(policy, blank, yes, ~yes, f32(0), info.as_arrays(), likeliest)
        if self.chooser is not None:
            most -= (meter.spent - before).rounded()
            proposal, now, meter = self._learn(proposal, tuned, now, meter, effort, most)
        return proposal._replace(tuned=tuned, steps=(meter.spent - before).rounded()), now, meter

    def _tune(self, now: Standing, meter: Meter, effort: Any, most: Any) -> tuple[Standing, Meter]:
        def going(carry: tuple[Search, Meter]) -> Any:
            spent = (carry[1].spent - meter.spent).rounded()
            fits = spent + self.tuner.next_cost(carry[0]) / 2 < most
            return (spent < effort) & fits & (carry[1].faults == 0)

        search, after = loop(going, lambda x: self.tuner.generation(*x), (now.search, meter))
        if self.chooser is not None:
            may_yield = ~now.started & (most >= NETWORK_STEPS) & (after.faults == 0)
            found = search, after
            search, after = branch(may_yield, lambda: self.tuner.check(*found), lambda: found)
        return now._replace(search=search), after

    def _learn(
        self, idle: Proposal, tuned: Mixture, now: Standing, meter: Meter, effort: Any, most: Any
    ) -> tuple[Proposal, Standing, Meter]:
        steps = now.search.steps
        is_over = now.search.stalled | (steps >= TUNING_SHARE * (steps + most))
        starts = ~now.started & is_over & (most >= NETWORK_STEPS) & (meter.faults == 0)
        started, given = now.started | starts, (self.problem, self.chooser)
        memory, meter = branch(
            starts, lambda: _starting(*given, tuned.first, meter), lambda: (now.learner, meter)
        )
        proposal, memory, meter = branch(
            started,
            lambda: learning(*given, idle.base, memory, meter, f32(effort * started), f32(most)),
            lambda: (idle, memory, meter),
        )
        return proposal, Standing(now.search, memory, started), meter


def blank_start(
    problem: MDP, chooser: Chooser | None, rule: Policy, meter: Meter
) -> tuple[Policy, Any]:
    """Zeros in the shape of the network, and of its learner's memory."""
    if chooser is None:
        return UniformPolicy(problem.space), None

    def shapes() -> tuple[Policy, Any]:
        memory, after = _start(problem, chooser, rule, meter)
        like = chooser._like(problem.for_learning(), rule, memory, after)
        return as_stored(problem, like), memory

    blank = jax.eval_shape(shapes)
    return jax.tree.map(lambda x: meter.key if is_key(x) else jnp.zeros_like(x), blank)


def _start(problem: MDP, chooser: Chooser, rule: Policy, meter: Meter) -> tuple[Any, Meter]:
    return chooser._first_memory(problem.for_learning(), rule, meter)


_starting = Kernel(_start)
