"""Certified Conservative Policy Iteration. docs/guarantee.md has the claims and their proof."""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from cpi_jax._src import theory
from cpi_jax._src.algorithms.choosers.chooser import Chooser
from cpi_jax._src.algorithms.choosers.learned import PolicySearch
from cpi_jax._src.algorithms.choosers.pooled import Pooled
from cpi_jax._src.algorithms.gain_test import certify_gain
from cpi_jax._src.algorithms.interface import Claims, Info, Stop, stop_reason
from cpi_jax._src.algorithms.ledger import Ledger
from cpi_jax._src.algorithms.mixing import CertifyingAlgorithm, conservative_step, with_room
from cpi_jax._src.algorithms.stop_test import Advantages, Plan, bound_advantages
from cpi_jax._src.base.count import Count
from cpi_jax._src.base.noise import split
from cpi_jax._src.base.pytree import Scalar, f32, i32, repeat_while, select, static
from cpi_jax._src.policies.coerce import is_plain_table
from cpi_jax._src.policies.mixture import Mixture
from cpi_jax._src.policies.policy import Blend, Improvable, Policy
from cpi_jax._src.policies.table import TablePolicy
from cpi_jax._src.problem.mdp import MDP
from cpi_jax._src.sampling.meter import Meter
from cpi_jax._src.sampling.samples import BLOCK

RESERVE = 0.1  # Of the budget: kept for the last bound on the first-order gain.
LARGEST_ALPHA, SMALLEST_ALPHA = 1.0, 2.0**-10
TEST_EFFORT, SEARCH_EFFORT, STOP_EFFORT = 4, 8, 64  # Caps, as multiples of a round's effort.
LEAST_EFFORT, LARGEST_FIRST_EFFORT = 2.0**10, 2.0**21


class CPIState(NamedTuple):
    policy: Improvable
    first: Policy
    memory: Any  # The chooser's.
    meter: Meter
    bounds: jax.Array  # How many shares of δ are spent.
    effort: jax.Array  # Steps for the chooser; the tests' caps follow it.
    failures: jax.Array  # Rounds since the last update.
    updates: jax.Array
    gain_at_least: jax.Array
    first_order_gain_at_most: jax.Array
    stop: jax.Array


class CPI(CertifyingAlgorithm, kw_only=True):
    """Mixes in greedy policies, and keeps only the mixtures that are shown to raise J_μ.

    Attributes:
        delta: the probability that any claim of the run is false.
        tolerance: stop as converged once the first-order gain is shown to be below this.
        epsilon: the same in the paper's normalised units: tolerance = 2ε/(1 − γ)².
        start_margin: also require that each policy is shown to lose less than this from the start
            distribution, against the first policy.
        chooser: proposes greedy policies. Default: `Pooled` on a table, else `PolicySearch`.
        patience: stop as stalled after this many doublings of the sample sizes bring nothing.
        capacity: the most components that a mixture keeps. Tables need none.
        max_updates: stop after this many updates.
        block_size: the most samples between two looks at a test.
    """

    name: ClassVar[str] = "cpi"
    start_margin: Scalar | None = None
    patience: int = 6
    block_size: int = static(default=BLOCK)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("start_margin", 0, ends="()")
        self._check_count("patience", 0, 60)
        self._check_count("block_size", 32, 2**16)

    def default_chooser(self, problem: MDP) -> Chooser:
        return Pooled() if is_plain_table(problem) else PolicySearch()

    def first_state(self, problem: MDP, policy: Policy, meter: Meter) -> CPIState:
        stored, memory, meter = self.prepare(problem, policy, meter)
        return CPIState(
            policy=stored,
            first=stored.first if isinstance(stored, Mixture) else stored,
            memory=memory,
            meter=meter,
            bounds=i32(0),
            effort=self._first_effort(problem, meter.limit),
            failures=i32(0),
            updates=i32(0),
            gain_at_least=f32(0),
            first_order_gain_at_most=f32(jnp.inf),
            stop=i32(Stop.RUNNING),
        )

    def step(self, problem: MDP, state: CPIState) -> tuple[CPIState, Info]:
        key, chooser_key, test_key, stop_key, room_key = split(state.meter.key, 5)
        meter, policy = state.meter._replace(key=key), state.policy
        running = state.stop == Stop.RUNNING
        improving = running & (state.updates < self.max_updates)

        # 1. Choose. Its samples have keys of their own, so no test ever sees them.
        lent = meter.lend(chooser_key, improving * _spare(meter) / 2)
        effort = jnp.minimum(state.effort, lent.left / 2)
        greedy, memory, lent = self.choose(problem, policy, state.memory, lent, effort)
        meter = meter.settle(lent)

        # 2. Test (1 − α)π + απ′ for α = 1, ½, ¼, … A full mixture is compressed before the test.
        base = with_room(problem, policy, room_key)
        ledger = Ledger(meter.lend(test_key, _spare(meter)), self._own_delta, state.bounds)
        tested, ledger = self._search_step_sizes(problem, state, base, greedy, ledger, improving)
        meter = meter.settle(ledger.meter)

        # 3. Stop? Only if no candidate passed.
        limits = self._limits(state, meter)
        ledger = ledger._replace(meter=meter.lend(stop_key, meter.limit))
        found, ledger = self._bound(
            problem, state, greedy, ledger, limits, running & ~tested.updated
        )
        meter = meter.settle(ledger.meter)
        converged = found.best_at_most < 2 * self._accuracy(problem)

        # 4. Fall back on the paper's step, or look harder.
        alpha, gain = conservative_step(problem, found.greedy_at_least)
        worthwhile = (gain > self._least_gain(problem)) & ~converged
        info = select(tested.updated, tested, Info(worthwhile, alpha=alpha, gain_at_least=gain))
        reasons = {Stop.CONVERGED: converged} | {
            why: due & ~info.updated for why, due in limits.items()
        }
        best = jnp.minimum(state.first_order_gain_at_most, found.best_at_most / _gap(problem))
        return CPIState(
            policy=select(info.updated, base.mixed(greedy, info.alpha), policy),
            first=state.first,
            memory=memory,
            meter=meter,
            bounds=ledger.bounds,
            effort=self._next_effort(problem, state, tested.updated, meter),
            failures=jnp.where(info.updated, 0, state.failures + 1),
            updates=state.updates + i32(info.updated),
            gain_at_least=state.gain_at_least + jnp.where(info.updated, info.gain_at_least, 0),
            first_order_gain_at_most=jnp.where(info.updated, jnp.inf, best),
            stop=stop_reason(state.stop, meter, reasons),
        ), info

    def claims(self, state: CPIState) -> Claims:
        margin = f32(jnp.inf if self.start_margin is None else self.start_margin)
        bounds = state.gain_at_least, state.first_order_gain_at_most, margin
        sound = state.meter.faults == 0
        return Claims(f32(self.delta), *(jnp.where(sound, bound, jnp.nan) for bound in bounds))

    def _search_step_sizes(
        self,
        problem: MDP,
        state: CPIState,
        base: Policy,
        greedy: Policy,
        ledger: Ledger,
        wanted: jax.Array,
    ) -> tuple[Info, Ledger]:
        """The first α that passes. Two results in a row that are lost in noise end the search."""
        test = functools.partial(
            certify_gain, problem, steps=TEST_EFFORT * state.effort, block=self.block_size
        )

        def going(carry: tuple[Info, jax.Array, Ledger]) -> jax.Array:
            last, unclear, _ = carry
            return wanted & ~last.updated & (unclear < 2) & (last.alpha > SMALLEST_ALPHA)

        def try_half(carry: tuple[Info, jax.Array, Ledger], active: jax.Array) -> tuple:
            last, unclear, ledger = carry
            candidate = Blend(base, greedy, last.alpha / 2)
            least = self._least_gain(problem)
            verdict, ledger = test(
                state.policy, candidate, problem.draw_restart, least, ledger, active
            )
            passed, clear = verdict.passed, verdict.clearly_fails
            if self.start_margin is not None:
                at_start, ledger = test(
                    state.first, candidate, problem.draw_start, -self.start_margin, ledger, passed
                )
                passed, clear = at_start.passed, clear | at_start.clearly_fails
            info = Info(
                passed,
                alpha=candidate.alpha,
                gain_at_least=verdict.gain_at_least,
                estimated_return=verdict.estimated_return,
            )
            return info, jnp.where(clear, 0, unclear + 1), ledger

        if isinstance(base, TablePolicy) and isinstance(greedy, TablePolicy):
            wanted &= (base.table != greedy.table).any()
        before = Info(jnp.array(False), alpha=f32(2 * LARGEST_ALPHA))
        info, _, ledger = repeat_while(going, try_half, (before, i32(0), ledger))
        return info, ledger

    def _bound(
        self,
        problem: MDP,
        state: CPIState,
        greedy: Policy,
        ledger: Ledger,
        limits: dict[Stop, jax.Array],
        wanted: jax.Array,
    ) -> tuple[Advantages, Ledger]:
        """Look for convergence if there is a tolerance; in the last round, for any bound."""
        accuracy, last = self._accuracy(problem), jnp.stack(list(limits.values())).any()
        may_fall_back = (accuracy > 0) & state.policy.has_room() & (self.start_margin is None)
        # A run that ends early spends on its last bound in proportion to what it has spent.
        closing = jnp.maximum(state.meter.spent.rounded() * RESERVE / (1 - RESERVE), state.effort)
        closing = jnp.where(limits[Stop.BUDGET], ledger.meter.left, closing)
        steps = jnp.minimum(jnp.where(last, closing, STOP_EFFORT * state.effort), ledger.meter.left)
        plan = Plan(
            target=2 * accuracy,
            greedy_target=jnp.where(may_fall_back & ~last, accuracy / 3, jnp.inf),
            search_steps=jnp.minimum(SEARCH_EFFORT * state.effort, steps / 4),
            steps=steps,
            exhaustive=last,
        )
        wanted &= (accuracy > 0) | last
        found, ledger = bound_advantages(
            problem, state.policy, greedy, ledger, plan, block=self.block_size, wanted=wanted
        )
        # No δ was spent on 𝔸 unless it was asked for.
        greedy_at_least = jnp.where(
            found.greedy_at_least >= plan.greedy_target, found.greedy_at_least, 0
        )
        return found._replace(greedy_at_least=greedy_at_least), ledger

    def _limits(self, state: CPIState, meter: Meter) -> dict[Stop, jax.Array]:
        """Which limits end the run if this round brings no update."""
        return {
            Stop.ITERATIONS: state.updates >= self.max_updates,
            Stop.BUDGET: _spare(meter)
            < jnp.clip(RESERVE * meter.limit.rounded(), LEAST_EFFORT, state.effort),
            Stop.STALLED: state.failures >= self.patience,
        }

    def _first_effort(self, problem: MDP, budget: Count) -> jax.Array:
        """A small share of the budget; less if a coarse tolerance needs less."""
        resolution = problem.return_width() / (2 * self._accuracy(problem))
        needed = jnp.nan_to_num(8 * resolution**2 / _gap(problem), nan=jnp.inf)
        return jnp.clip(
            jnp.minimum(budget.rounded() / 128, needed), LEAST_EFFORT, LARGEST_FIRST_EFFORT
        )

    def _next_effort(
        self, problem: MDP, state: CPIState, passed: jax.Array, meter: Meter
    ) -> jax.Array:
        """Double after a failure, and halve after an easy success."""
        easy = (meter.spent - state.meter.spent).rounded() < 2 * state.effort
        factor = jnp.where(passed, jnp.where(easy, 0.5, 1), 2)
        least = self._first_effort(problem, meter.limit)
        return f32(jnp.maximum(jnp.minimum(factor * state.effort, meter.limit.rounded()), least))

    def _least_gain(self, problem: MDP) -> jax.Array:
        """ε²/(72R) in units of the return. It bounds the number of updates."""
        width = jnp.maximum(problem.return_width(), 1e-30)
        return theory.conservative_gain(self._accuracy(problem) / 3, width)


def _gap(problem: MDP) -> jax.Array:
    return 1 - f32(problem.discount)


def _spare(meter: Meter) -> jax.Array:
    return jnp.maximum(meter.left - RESERVE * meter.limit.rounded(), 0)
