"""Certified Conservative Policy Iteration: its options, and the gate that they make."""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import numpy as np

from cpi_jax._src import theory
from cpi_jax._src.base.control import xp
from cpi_jax._src.base.count import Count
from cpi_jax._src.base.errors import InputError, check_choice
from cpi_jax._src.base.kernels import on_cpu
from cpi_jax._src.base.pytree import Scalar, f32, is_traced, select, static
from cpi_jax._src.choosers.learned import PolicySearch
from cpi_jax._src.choosers.learner import LANES, default_learner, lanes_for
from cpi_jax._src.choosers.pooled import Pooled
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.samples import BLOCK, block_for
from cpi_jax._src.gate.round import Gate
from cpi_jax._src.gate.schedule import Doubling, Schedule
from cpi_jax._src.gate.state import State
from cpi_jax._src.gate.steady import Growing, Once, Steady
from cpi_jax._src.gate.tally import prepare_gathering
from cpi_jax._src.gate.world import World
from cpi_jax._src.interfaces.algorithm import Claims, Info, Review
from cpi_jax._src.interfaces.chooser import Chooser
from cpi_jax._src.methods.loop import CertifyingAlgorithm, choosing, learning
from cpi_jax._src.methods.provable import check_provable
from cpi_jax._src.methods.race import NETWORK_STEPS, Race, Standing, blank_start
from cpi_jax._src.methods.steering import Steered
from cpi_jax._src.methods.stop_rule import StopRule
from cpi_jax._src.policies.coerce import is_plain_table
from cpi_jax._src.policies.mixture import Mixture
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.tuning.search import Tuner
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP

RARE = 20
TESTED_SHARE = 0.01  # Of a budget: about the steps of one policy in a test's largest block.
SOURCES = "start", "restart"
OTHER_SOURCE_STEPS = 0.015  # Of `solve`'s budget: for the report's figures from μ.
TUNED_EPISODES_APART = 200  # Tuning gains early, so a small run soon knows what its test will need.


@dataclasses.dataclass(frozen=True)
class Fit:
    """What a call settles, beside the user's options.

    Attributes:
        tunes: the first policy is a rule whose parameters are searched.
        schedule: a learner's.
        lanes, block: the width of a learner's batch, and of a test's if the device sets that.
    """

    tunes: bool = False
    schedule: type[Steady] = Steady
    lanes: int = LANES
    block: int | None = None


class CPI(CertifyingAlgorithm, kw_only=True):
    """Takes proposals from a chooser, and keeps only what is shown to gain.

    Attributes:
        delta: the probability that any claim of the run is false.
        gain_from: "start" tests gains in J_D, and "restart" in J_μ alone, as the paper does.
            Default: "start" with a `Learner`, and "restart" with a tolerance. Any other chooser's
            updates gain in J_μ, and the result is returned only if it does not lose in J_D.
        tolerance: stop as converged once the first-order gain is shown to be below this.
        epsilon: the same in the paper's normalised units: tolerance = 2ε/(1 − γ)².
        start_margin: where gains are in J_μ, require that each policy is shown to lose less than
            this in J_D, against the first policy.
        chooser: proposes policies. Default: `Pooled` on a table without features. Otherwise a
            `Learner` that needs no tuning, or `PolicySearch` if there is a tolerance.
        patience: stop as stalled after this many doublings of the sample sizes bring nothing. With
            a `Learner`, after this many more proposals in a row fall clearly short of the best.
        first_order: spend steps on a bound on the first-order gain. Default: with a tolerance, or
            on a table with a discount, no horizon and finite-sample evidence.
        capacity: the most components that a mixture keeps. Tables need none.
        max_updates: stop after this many updates.
        block_size: the most samples between two looks at a test. On a GPU, `solve` raises the
            default to what the budget can fill.
    """

    name: ClassVar[str] = "cpi"
    _made_of_kernels: ClassVar[bool] = True
    _tests_once: ClassVar[bool] = True
    gain_from: str | None = static(default=None)
    start_margin: Scalar | None = None
    patience: int = 6
    first_order: bool | None = static(default=None)
    block_size: int = static(default=BLOCK)
    _fit: Fit = static(default=Fit(), init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("start_margin", 0, ends="()")
        self._check_count("patience", 0, 60)
        self._check_count("block_size", 32, 2**16)
        if self.gain_from is not None:
            check_choice("gain_from", self.gain_from, SOURCES)
        if not isinstance(self.first_order, bool | None):
            raise InputError(f"first_order must be True or False, not {self.first_order!r}.")
        if self.first_order is False and self._has_tolerance:
            raise InputError("A tolerance is a bound on the first-order gain, so it needs one.")
        if self.gain_from == "start" and self._has_tolerance:
            raise InputError('A tolerance is about the gain from restarts: gain_from="restart".')

    def preflight(self, problem: MDP, policy: Policy, budget: Count) -> None:
        if self._has_tolerance or self.first_order:
            user = "A tolerance" if self._has_tolerance else "first_order"
            problem.require_each_action(user)
            problem.require_range(user)
        if World(problem).tests_once:
            self._check_one_test(problem, budget)
        super().preflight(problem, policy, budget)

    def chooser_for(self, problem: MDP, budget: Count) -> Chooser:
        chooser = super().chooser_for(problem, budget)
        if not problem._requirements:
            return chooser
        return Steered(chooser, World(problem, self.block_size), f32(budget.rounded()))

    def default_chooser(self, problem: MDP, budget: Count) -> Chooser:
        if is_plain_table(problem):
            return Pooled()
        if self._has_tolerance:
            return PolicySearch()
        return default_learner(problem, budget, self._fit.lanes)

    def first_state(self, problem: MDP, policy: Policy, meter: Meter) -> State:
        if not self._fit.tunes:
            first, memory, meter = self._beginning(problem, policy, meter)
            return self._gate(problem, meter, first).first_state(first, memory, meter)
        like, learner = blank_start(problem, self._rival(problem, meter), policy, meter)
        first = Mixture.of(policy, like, self.capacity)
        gate = self._gate(problem, meter, first)
        search = Tuner(gate.world, first, gate.from_start).begin()
        state = gate.first_state(first, Standing(search, learner, xp.array(False)), meter)
        return state._replace(notes=state.notes._replace(rivals=f32([np.nan] * 2)))

    def step(self, problem: MDP, state: State) -> tuple[State, Info]:
        state, info = self._gate(problem.frozen(), state.meter, state.first).round(state)
        return state, info._replace(estimated_return=state.notes.value)

    def claims(self, state: State) -> Claims:
        own, start, slope, looked_ahead, is_excused = state.proved
        margin = f32(np.inf if self.start_margin is None else self.start_margin)
        bounds = own.gain, slope, margin, start.gain
        gain, slope, margin, start_gain = select(state.meter.faults == 0, bounds, (np.nan,) * 4)
        return Claims(
            *(f32(self.delta), f32(gain), f32(slope), f32(margin), f32(start_gain)),
            gain_from=state.gain_from,
            floor=own.floor.level,
            unseen_share=own.floor.unseen_share,
            start_floor=start.floor.level,
            start_unseen_share=start.floor.unseen_share,
            looked_ahead=looked_ahead,
            _is_excused=is_excused,
            _measured=state.measured,
        )

    def _tuning(self) -> Self:
        if self._has_tolerance or (self.chooser and not self.chooser._learns_alone):
            raise InputError("tune goes with a learner, and not with a tolerance or other chooser.")
        return self._fitted(tunes=True)

    def _without_budget(self, problem: MDP) -> Self:
        # A user's own learner may take steps too long for a stage.
        if self.chooser or is_plain_table(problem) or self._fit.tunes or self._bounding(problem):
            return self
        return self._fitted(schedule=Growing)

    def _filling_device(self, problem: MDP, steps: int) -> Self:
        if on_cpu() or problem.on_host:
            return self
        episodes = TESTED_SHARE * steps / float(World(problem).episode_steps)
        is_free = self.block_size == BLOCK and episodes > BLOCK
        return self._fitted(lanes=lanes_for(steps), block=block_for(episodes) if is_free else None)

    def _fitted(self, **changes: Any) -> Self:
        return self._replace(_fit=dataclasses.replace(self._fit, **changes))

    def _bounding(self, problem: MDP) -> bool:
        """Whether steps are spent on the first-order gain."""
        is_usual = isinstance(problem, TabularMDP) and problem.is_as_in_the_paper
        return self._has_tolerance or (is_usual if self.first_order is None else self.first_order)

    def _check_one_test(self, problem: MDP, budget: Count) -> None:
        others = {
            "a tolerance": self._has_tolerance,
            "first_order": self.first_order,
            "start_margin": self.start_margin is not None,
            'gain_from="restart"': self.gain_from == "restart",
            "a chooser that is no Learner": self.chooser and not self.chooser._learns_alone,
        }
        for other in filter(others.get, others):
            given = "Requirements" if problem._requirements else "Scenarios"
            raise InputError(f"{given} are tested once, from starts, and do not go with {other}.")
        if not is_traced(budget):
            steps = float(Steady.SHARES[-1]) * int(budget)
            check_provable(World(problem), steps, self.delta)

    def _rival(self, problem: MDP, meter: Meter) -> Chooser | None:
        """What learns a network from the tuned rule, unless the budget is too small for one."""
        is_small = self._steps is not None and self._steps <= NETWORK_STEPS
        return None if is_small else self.chooser_for(problem, meter.limit)

    def _schedule(
        self, world: World, learns_alone: bool, bounding: bool, accuracy: Any
    ) -> Schedule:
        if not learns_alone:
            return Doubling(world, self.patience, bounding, accuracy)
        kind = Once if world.tests_once else self._fit.schedule
        apart = TUNED_EPISODES_APART if self._fit.tunes else kind.episodes_apart
        return kind(world, self.patience, bounding, apart)

    def _gate(self, problem: MDP, meter: Meter, first: Any) -> Gate:
        world = World(problem, self._fit.block or self.block_size)
        chooser, bounding = self.chooser_for(problem, meter.limit), self._bounding(problem)
        learns_alone, accuracy = chooser._learns_alone, self._accuracy(problem)
        schedule = self._schedule(world, learns_alone, bounding, accuracy)
        # ε²/(72R) in units of the return. It bounds the number of updates.
        least_gain = f32(0)
        if self._has_tolerance:
            least_gain = theory.conservative_gain(
                accuracy / 3, xp.maximum(problem.return_width(), 1e-30)
            )
        by_default = self.gain_from is None and not self._has_tolerance
        from_start = self.gain_from == "start" or (by_default and learns_alone)
        propose: Any = functools.partial(learning if learns_alone else choosing, problem, chooser)
        if self._fit.tunes:
            tuner = Tuner(world, first, from_start)
            propose = Race(problem, tuner, self._rival(problem, meter)).propose
        limits = self._own_delta, accuracy, least_gain, self.start_margin is None, self.block_size
        return Gate(
            world=world,
            schedule=schedule,
            propose=propose,
            learns_alone=learns_alone,
            stop_rule=StopRule(problem, schedule, *limits) if bounding else None,
            delta=self._own_delta,
            from_start=from_start,
            guarded=by_default,
            start_margin=self.start_margin,
            least_gain=least_gain,
            over_first=not problem.bounded or (learns_alone and not self._has_tolerance),
            max_updates=self.max_updates,
        )

    def _report_share(self, problem: MDP) -> float:
        return 0 if problem.restarts_at_start() else OTHER_SOURCE_STEPS

    def _review(self, problem: MDP, state: State) -> Review:
        gate, notes, (own, start, *_) = (
            self._gate(problem, state.meter, state.first),
            state.notes,
            state.proved,
        )
        outlook, candidate = notes.outlook, state.candidate
        gain, error, worst = (
            xp.where(outlook.gains.samples > 0, figure, np.nan)
            for figure in (outlook.gains.mean, outlook.gains.error, outlook.gains.least)
        )
        worst = xp.fmin(worst, notes.rare_loss)
        from_restart = not gate.from_start or problem.restarts_at_start()
        tuner = Tuner(gate.world, state.first, gate.from_start)  # type: ignore[arg-type]
        return Review(
            first=state.first,
            candidate=candidate.policy,
            has_candidate=candidate.exists
            & candidate.unproved
            & (((own.gain <= 0) & ~state.proved.is_excused) | (gain > 0)),
            figures=xp.stack(
                [start.figures, select(from_restart, own.figures, np.nan * own.figures)]
            ),
            gain=gain,
            error=error,
            worst=worst,
            rare_loss=worst < -RARE * xp.maximum(outlook.gains.most, abs(gain)),
            steps=outlook.steps_to_show(gate.world, gain),
            broken=notes.broken,
            flat=notes.flat,
            setback=notes.setback,
            rivals=notes.rivals,
            tuned=tuner.best(state.memory.search).first if self._fit.tunes else None,
        )

    def _learners_policy(self, problem: MDP, state: State) -> Policy | None:
        chooser = self.chooser_for(problem, state.meter.limit)
        if self._fit.tunes or not chooser._learns_alone:
            return None
        return chooser._like(problem.for_learning(), state.policy, state.memory, state.meter)

    def _interrupted(self, problem: MDP, state: State) -> State:
        return self._gate(problem, state.meter, state.first).confirm(state, None)

    def _prepare(self, problem: MDP, state: State) -> None:
        gate: Any = self._gate(problem, state.meter, state.first)
        if not self._fit.tunes:
            kernel, given = gate.propose.func, gate.propose.args
            kernel.prepare(*given, state.policy, state.memory, state.meter, f32(0), f32(0))
        prepare_gathering(gate.world, [state.policy] * 2, gate.levels, state.meter.key)

    @property
    def _has_tolerance(self) -> bool:
        return self.tolerance is not None or self.epsilon is not None
