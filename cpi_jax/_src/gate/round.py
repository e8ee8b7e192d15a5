"""One round of certified CPI: learn, select, test, accept. docs/guarantee.md has the proof.

A round reads from the top: `Gate.round` names each step, and the steps follow in that order.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cpi_jax._src.base.control import branch, xp
from cpi_jax._src.base.pytree import Scalar, f32, i32, select
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.gate.ledger import share_of, unspent
from cpi_jax._src.gate.measures import Measures
from cpi_jax._src.gate.outlook import Outlook
from cpi_jax._src.gate.schedule import Outcome, Plan, Schedule
from cpi_jax._src.gate.selection import Candidate, Selection, select_best
from cpi_jax._src.gate.state import Bound, Notes, Proved, Setback, State
from cpi_jax._src.gate.testing import Aim, Claim, Finding, test
from cpi_jax._src.gate.world import World
from cpi_jax._src.interfaces.algorithm import Info, Stop, first_reason, stop_reason
from cpi_jax._src.interfaces.judge import Proposal
from cpi_jax._src.policies.policy import Improvable
from cpi_jax._src.world.faults import Fault

REPORTED = 1 / 90  # Of a test's δ, for each of the five other ends that a report may show.

Propose = Callable[[Improvable, Any, Meter, Any, Any], tuple[Proposal, Any, Meter]]
StopRule = Callable[[State, Proposal, Info], tuple[State, Info]]


@dataclasses.dataclass(frozen=True)
class Gate:
    """It lives for one round. What must last is in the `State`.

    Attributes:
        propose: `(policy, memory, meter, effort, most steps) -> (proposal, memory, meter)`.
        learns_alone: proposals do not depend on the accepted policy.
        stop_rule: the paper's bound on OPT, if one is wanted.
        from_start: gains are from D, and otherwise from μ.
        guarded: although they are from μ, the policy that is returned may not lose from D.
        least_gain: what each update must gain.
        over_first: every candidate is tested against the first policy, and not the accepted one.
    """

    world: World
    schedule: Schedule
    propose: Propose
    learns_alone: bool
    stop_rule: StopRule | None
    delta: Any
    from_start: bool
    guarded: bool
    start_margin: Scalar | None
    least_gain: Any
    over_first: bool
    max_updates: int

    def round(self, state: State) -> tuple[State, Info]:
        began, running = state.meter.spent, state.stop == Stop.RUNNING
        plan = self.schedule.plan(state.progress, state.notes.outlook, state.meter)
        plan = Plan(*(f32(xp.where(running, part, 0)) for part in plan))

        # 1. Learn. The chooser has keys of its own, so no test sees its samples.
        arguments = state.policy, state.memory, state.meter, plan.effort, plan.most
        proposal, memory, meter = self.propose(*arguments)
        state = state._replace(memory=memory, meter=meter)

        def judge() -> tuple[State, Info, Selection, Any]:
            closing = running & state.progress.closing
            claims = self._claims(state, closing)
            # 2. Select.
            now, selection = self._select(state, claims, proposal, plan.episodes)
            # 3. Test.
            is_new, before = running & self._has_newcomer(now, closing), now.meter.spent
            now, findings = self._test(now, claims, selection, is_new, closing)
            tested = (now.meter.spent - before).rounded()
            # 4. Accept.
            now, info = self._accept(now, findings, is_new, closing)
            now = branch(closing, lambda: self.confirm(now, findings), lambda: now)
            # 5. Stop?
            if self.stop_rule is not None:
                sound = now.notes.broken == state.notes.broken
                now, info = self.stop_rule(now, proposal._replace(sound=sound), info)
            return now, info, selection, tested

        def go_on() -> tuple[State, Info, Selection, Any]:
            idle = Selection.of(state.candidate, state.notes.outlook)
            return state, Info(xp.array(False)).as_arrays(), idle, f32(0)

        due = running & (state.progress.closing | (plan.episodes > 0))
        after, info, selection, tested = branch(due if self.learns_alone else True, judge, go_on)
        spent = (after.meter.spent - began).rounded()
        outcome = Outcome(selection, info.updated, proposal.steps, tested, spent)
        return self._next(after, state.progress.closing, outcome), info.beside(proposal.info)

    def _claims(self, state: State, closing: Any) -> list[Claim]:
        """The gain, and if that is from μ, what must hold from D."""
        world, proved = self.world, state.proved.own.gain
        over_first = closing | self.over_first
        # A bound that awaits the closing test is no bar to that test.
        beaten = xp.where(closing & self._provisional, 0, proved)
        gain = Claim(
            source=world.source(start=self.from_start),
            baseline=select(over_first, state.first, state.policy),
            threshold=f32(xp.maximum(self.least_gain, xp.where(over_first, beaten, 0))),
            share=f32(1),
            known=f32(-np.inf),
            worst=state.notes.rare_loss,
        )
        if self.from_start or (world.is_exact and self.start_margin is None):
            return [gain]
        wanted = ~world.restarts_at_start & (closing | (self.start_margin is not None))
        share = f32(xp.where(wanted, 0.5, 0))
        guard = Claim(
            world.source(start=True), state.first, self._least_start_gain, share, *gain[4:]
        )
        return [gain._replace(share=1 - share), guard]

    def _select(
        self, state: State, claims: list[Claim], proposal: Proposal, episodes: Any
    ) -> tuple[State, Selection]:
        """A learner's candidate is kept until a later one is as good. A chooser's lasts a round."""
        key, meter = state.meter.split()
        offered = proposal._replace(
            base=self.world.making_room(proposal.base, key), sound=proposal.sound & proposal.differs
        )
        held = state.candidate
        held = held._replace(exists=held.exists & (self.learns_alone | state.progress.closing))
        unseen = (state.updates == 0) & xp.isnan(state.notes.value)
        is_offered = offered.sound | (offered.tuned is not None)
        episodes = xp.where(is_offered | held.exists | unseen, episodes, 0)
        limits = episodes, self.schedule.smallest_alpha, state.notes.outlook
        selection, meter = select_best(self.world, claims, held, offered, *limits, meter)

        notes, seen = state.notes, selection.baseline
        notes = notes._replace(
            outlook=selection.outlook,
            rare_loss=xp.minimum(notes.rare_loss, selection.rare_loss),
            value=xp.where((state.updates == 0) & (seen.samples > 0), seen.mean, notes.value),
            flat=xp.where(seen.samples > 1, seen.deviation <= 1e-5 * abs(seen.mean), notes.flat),
            broken=notes.broken + selection.broken + i32(~proposal.sound),
        )
        if proposal.tuned is not None:
            notes = notes._replace(
                rivals=xp.where(seen.samples > 0, selection.rivals, notes.rivals)
            )
        return state._replace(candidate=selection.best, notes=notes, meter=meter), selection

    def _has_newcomer(self, state: State, closing: Any) -> Any:
        """Whether to test the candidate. If not, the closing test is of the accepted policy."""
        waiting = state.candidate.exists & state.candidate.unproved
        waiting &= (state.updates < self.max_updates) & (state.progress.ending != Stop.CONVERGED)
        return waiting & (~closing | self.learns_alone | (state.updates == 0))

    def _test(
        self, state: State, claims: list[Claim], selection: Selection, is_new: Any, closing: Any
    ) -> tuple[State, list[Finding]]:
        """Each test's share of δ is set before its samples are drawn. The last has the rest."""
        progress, meter, proved = state.progress, state.meter, state.proved
        aim = self.schedule.aim(progress, selection, claims[0].threshold, meter)
        aim = select(closing, self.schedule.closing_aim(progress, meter), aim)
        again = closing & ~is_new & (state.updates > 0)
        aim = select(is_new | again, aim, Aim(f32(0), f32(0), f32(0), closing))
        left = unspent(self.delta, state.bounds) / (1 if self.stop_rule is None else 2)
        delta = f32(xp.where(closing, left, share_of(self.delta, state.bounds)))

        # What is proved of the accepted policy stays so, and the test can only add to it.
        bounds = zip(claims, (proved.own, proved.start), strict=False)
        claims = [c._replace(known=f32(xp.where(again, b.gain, -np.inf))) for c, b in bounds]
        claims[0] = claims[0]._replace(threshold=f32(xp.where(again, 0, claims[0].threshold)))
        subject = select(is_new, state.candidate.policy, state.policy)
        findings, meter = test(self.world, subject, claims, delta * self.levels, aim, meter)

        broken, seen = xp.any(xp.stack([each.broken for each in findings])), findings[0].outlook
        notes, measured = state.notes, (seen.gains.samples > 0) & ~broken
        notes = notes._replace(
            outlook=select(measured & (closing | self.learns_alone), seen, notes.outlook),
            rare_loss=xp.fmin(notes.rare_loss, seen.gains.least),
            broken=notes.broken + i32(broken),
        )
        return state._replace(
            candidate=state.candidate._replace(exists=state.candidate.exists & ~broken),
            meter=meter.charged(0, i32(broken & again) * Fault.ACTION.value),
            bounds=state.bounds + i32(~closing & (aim.steps > 0)),
            notes=notes,
        ), findings

    def _accept(
        self, state: State, findings: list[Finding], is_new: Any, closing: Any
    ) -> tuple[State, Info]:
        """A candidate is accepted if every claim holds. Bounds over earlier policies add up."""
        gain, old, over_first = findings[0], state.proved, closing | self.over_first
        passed = xp.all(xp.stack([each.passes for each in findings]))
        accepted, renewed = is_new & passed, closing & ~is_new & (state.updates > 0)

        own = _bound(gain)._replace(gain=gain.lower[-1] + xp.where(over_first, 0, old.own.gain))
        own = own._replace(figures=xp.where(over_first, own.figures, np.nan))
        start = _bound(findings[1]) if len(findings) > 1 else Bound.of(-np.inf)
        start = select(self.from_start | self.world.restarts_at_start, own, start)
        slope = f32(xp.where(accepted, np.inf, old.slope))
        length = old.looked_ahead if gain.long_run is None else f32(gain.long_run.length)
        # Otherwise the test still tells of the first policy, if that is the one to be returned.
        kept = select(state.updates == 0, _with_figures(old, own, start), old)
        proved = select(
            accepted | renewed, Proved(own, start, slope, length, gain.is_excused), kept
        )
        from_start = self.from_start | self.world.restarts_at_start
        if (measured := select(from_start, gain.measured, findings[-1].measured)) is not None:
            is_news = accepted | ((renewed | (state.updates == 0)) & (measured.samples > 0))
            state = state._replace(measured=select(is_news, measured, state.measured))

        value = f32(gain.value[1] if len(gain.value) > 1 else np.nan)
        known = accepted | (renewed & xp.isfinite(value))
        info = Info(
            accepted,
            alpha=state.candidate.alpha,
            gain_at_least=gain.lower[-1],
            floor=gain.floor.level,
            over_first=over_first,
        )
        return state._replace(
            policy=select(accepted, state.candidate.policy, state.policy),
            candidate=state.candidate._replace(unproved=state.candidate.unproved & ~accepted),
            proved=proved,
            notes=state.notes._replace(value=xp.where(known, value, state.notes.value)),
            updates=state.updates + i32(accepted),
        ), info.as_arrays()

    def confirm(self, state: State, findings: list[Finding] | None) -> State:
        """At the end, go back to the first policy unless the accepted one has passed all it must.

        A run that was interrupted has no closing test, and so no `findings`.
        """
        world, proved, no = self.world, state.proved, xp.array(False)
        gains = no if findings is None else findings[0].holds
        claimed = self.from_start | world.restarts_at_start  # The gain that was tested is from D.
        if world.is_exact and (self._provisional or not self.from_start):
            in_doubt = (state.updates > 0) & (self._provisional | ~claimed)
            exact = functools.partial(world.exact_start_gain, state.first, state.policy)
            gain, error = branch(in_doubt, exact, lambda: (proved.start.gain, f32(0)))
            proved = proved._replace(start=Bound.of(gain - error))
            safe = gain >= xp.where(claimed, 0, self._least_start_gain)
        else:
            safe = proved.start.gain >= self._least_start_gain
        passed = no if findings is None else xp.all(xp.stack([each.holds for each in findings]))
        stands = (proved.own.gain > 0) & safe & (passed | (not self._provisional))
        stands |= proved.is_excused

        gained = gains | ((proved.own.gain > 0) & (not self._provisional))
        setback = xp.where(claimed, Setback.UNSEEN, Setback.FROM_START) * (gained & ~stands)
        if findings is not None and (long_run := findings[0].long_run) is not None:
            faded = (long_run.length > 0) & ~long_run.bears_out(0)
            setback = xp.where(faded, Setback.LONG_RUN, setback)
        withdrawn, candidate = ~stands & (state.updates > 0), state.candidate
        waiting = candidate.exists & candidate.unproved & self.learns_alone
        demoted = Candidate(state.policy, f32(1), xp.array(True), xp.array(True))
        nothing = _with_figures(Proved.nothing(), proved.own, proved.start)
        return state._replace(
            policy=select(withdrawn, state.first, state.policy),
            candidate=select(withdrawn & ~waiting, demoted, candidate),
            proved=select(withdrawn, nothing, proved),
            notes=state.notes._replace(
                setback=i32(setback),
                value=xp.where(withdrawn, nothing.own.figures[0, 0], state.notes.value),
            ),
        )

    def _next(self, state: State, closed: Any, outcome: Outcome) -> State:
        """With the next round's effort, and any reason to close the run or to stop it."""
        ending = state.progress.ending
        progress = self.schedule.after(state.progress, outcome, state.meter)
        full = first_reason({Stop.ITERATIONS: state.updates >= self.max_updates})
        for reason in (full, ending):  # The later outranks the earlier.
            progress = progress._replace(
                ending=xp.where(reason == Stop.RUNNING, progress.ending, reason)
            )
        endings = {why: closed & (ending == why) for why in Stop}
        return state._replace(progress=progress, stop=stop_reason(state.stop, state.meter, endings))

    def first_state(self, first: Improvable, memory: Any, meter: Meter) -> State:
        no, unknown = xp.array(False), f32(np.nan)
        measures, _ = Measures.sharing(self.world, 2, self.levels)
        return State(
            gain_from="start" if self.from_start else "restart",
            policy=first,
            first=first,
            candidate=Candidate(first, f32(1), no, no),
            memory=memory,
            meter=meter,
            bounds=i32(0),
            proved=Proved.nothing(),
            progress=self.schedule.first(meter),
            notes=Notes(Outlook.unknown(self.world), f32(np.inf), unknown, no, i32(0), i32(0)),
            updates=i32(0),
            stop=i32(Stop.RUNNING),
            measured=None if measures is None else measures.found(1),
        )

    @property
    def levels(self) -> np.ndarray:
        """Of a test's δ, for each of its bounds. An exact report needs none on returns."""
        levels = np.full((2, 1 if self.world.is_exact else 3), REPORTED, np.float32)
        levels[0, -1] = 1
        return levels

    @property
    def _provisional(self) -> bool:
        """Only the closing test is large enough to meet rare losses, or looks far ahead."""
        return not self.world.bounded or self.world.longest_episode is not None

    @property
    def _least_start_gain(self) -> Any:
        if self.start_margin is not None:
            return -f32(self.start_margin)
        return f32(0 if self.guarded else -np.inf)


def _bound(finding: Finding) -> Bound:
    rows = finding.value, finding.lower, finding.upper, xp.append(finding.ended, np.nan)
    figures = xp.stack([xp.broadcast_to(f32(row), 3) for row in rows])
    return Bound(finding.lower[-1], finding.floor, figures)


def _with_figures(proved: Proved, own: Bound, start: Bound) -> Proved:
    return proved._replace(
        own=proved.own._replace(figures=own.figures),
        start=proved.start._replace(figures=start.figures),
    )
