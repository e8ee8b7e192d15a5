"""How a run's steps are shared between learning, selecting and testing. No claim rests on this."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import numpy as np

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.pytree import Scalar, f32, i32, select
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.gate.headroom import REQUIRING_SHARE
from cpi_jax._src.gate.long_run import LONG_RUN_SHARE
from cpi_jax._src.gate.outlook import Outlook
from cpi_jax._src.gate.selection import Selection
from cpi_jax._src.gate.testing import Aim
from cpi_jax._src.gate.world import World
from cpi_jax._src.interfaces.algorithm import Stop, first_reason

FEWEST_EPISODES = 12  # Of each candidate, to select one.


class Progress(NamedTuple):
    """What a schedule keeps.

    Attributes:
        effort: its one adaptive quantity: a round's steps, or the closing test's share.
        rounds, failures: how many have selected a candidate, and how many in a row were in vain.
        tested: the steps of their tests.
        ending: a `Stop` code. Once it is set, one more round closes the run.
    """

    effort: Any
    rounds: Any
    failures: Any
    tested: Any
    ending: Any

    @property
    def closing(self) -> Any:
        return self.ending != Stop.RUNNING


class Plan(NamedTuple):
    """For one round: the chooser's `effort` and its `most` steps, and each candidate's episodes."""

    effort: Any
    most: Any
    episodes: Any


class Outcome(NamedTuple):
    """What came of a round. The three counts are of steps."""

    selection: Selection
    accepted: Any
    learned: Any
    tested: Any
    spent: Any


class Schedule(Protocol):
    @property
    def smallest_alpha(self) -> float: ...

    def first(self, meter: Meter) -> Progress: ...

    def plan(self, progress: Progress, outlook: Outlook, meter: Meter) -> Plan: ...

    def aim(self, progress: Progress, selection: Selection, threshold: Any, meter: Meter) -> Aim:
        """For a test of the selected candidate, before the last round."""

    def closing_aim(self, progress: Progress, meter: Meter) -> Aim: ...

    def bounding_steps(self, progress: Progress, meter: Meter) -> tuple[Any, Any]:
        """The steps for a bound on OPT, and those of them for finding its m."""

    def after(self, progress: Progress, outcome: Outcome, meter: Meter) -> Progress: ...


@dataclasses.dataclass(frozen=True)
class Doubling:
    """For a chooser that improves on the accepted policy: double after a failure, until stalled.

    `bounding` says whether the last round bounds OPT, and `accuracy` is ε in units of the return.
    """

    world: World
    patience: Scalar
    bounding: bool
    accuracy: Any

    smallest_alpha = 2.0**-10
    RESERVE = 0.1  # Of the budget: kept for the last round.
    SELECTING, TESTING, SEARCHING, BOUNDING = 1 / 16, 4, 8, 64  # Multiples of a round's effort.
    LEAST_EFFORT, LARGEST_FIRST_EFFORT = 2.0**10, 2.0**21

    def first(self, meter: Meter) -> Progress:
        return Progress(self._first_effort(meter), i32(0), i32(0), f32(0), i32(Stop.RUNNING))

    def plan(self, progress: Progress, outlook: Outlook, meter: Meter) -> Plan:
        most = self._spare(meter) / 2 * ~progress.closing
        effort = xp.minimum(progress.effort, most / 2)
        episodes = xp.maximum(self.SELECTING * effort / (outlook.cost / 2), FEWEST_EPISODES)
        return Plan(effort, most, xp.where(progress.closing, 0, episodes))

    def aim(self, progress: Progress, selection: Selection, threshold: Any, meter: Meter) -> Aim:
        steps = xp.minimum(self.TESTING * progress.effort, self._spare(meter)) * ~selection.fails
        return Aim(steps, f32(0), steps / 32, xp.array(False))

    def closing_aim(self, progress: Progress, meter: Meter) -> Aim:
        last = self._last_steps(progress, meter)
        usual = last / 4 if self.bounding else last
        converged = xp.minimum(meter.spent.rounded() / 32, last)
        usual = xp.where(progress.ending == Stop.CONVERGED, converged, usual)
        return Aim(meter.left - (last - usual), usual / 4, usual, xp.array(True))

    def bounding_steps(self, progress: Progress, meter: Meter) -> tuple[Any, Any]:
        steps = xp.minimum(self.BOUNDING * progress.effort, meter.left)
        searching = xp.minimum(self.SEARCHING * progress.effort, steps / 4)
        last = self._last_steps(progress, meter)
        return select(progress.closing, (last, last / 4), (steps, searching))

    def after(self, progress: Progress, outcome: Outcome, meter: Meter) -> Progress:
        budget, effort, failed = meter.limit.rounded(), progress.effort, ~outcome.accepted
        needed = xp.minimum(xp.maximum(self.RESERVE * budget, self.LEAST_EFFORT), effort)
        endings = {
            Stop.BUDGET: failed & (self._spare(meter) < needed),
            Stop.STALLED: failed & (progress.failures >= self.patience),
        }
        factor = f32(xp.where(failed, 2, xp.where(outcome.spent < 2 * effort, 0.5, 1)))
        return progress._replace(
            effort=xp.maximum(xp.minimum(factor * effort, budget), self._first_effort(meter)),
            rounds=progress.rounds + 1,
            failures=i32(xp.where(failed, progress.failures + 1, 0)),
            ending=first_reason(endings),
        )

    def _spare(self, meter: Meter) -> Any:
        return xp.maximum(meter.left - self.RESERVE * meter.limit.rounded(), 0)

    def _last_steps(self, progress: Progress, meter: Meter) -> Any:
        """A run that ends early spends on its last round in proportion to what it has spent."""
        early = xp.maximum(
            meter.spent.rounded() * self.RESERVE / (1 - self.RESERVE), progress.effort
        )
        return xp.minimum(xp.where(progress.ending == Stop.BUDGET, meter.left, early), meter.left)

    def _first_effort(self, meter: Meter) -> Any:
        """A small share of the budget; less if a coarse tolerance needs less."""
        resolution = self.world.gain_range / (2 * self.accuracy)
        needed = xp.where(self.accuracy > 0, 4 * resolution**2 * self.world.episode_steps, xp.inf)
        effort = xp.fmin(meter.limit.rounded() / 128, needed)
        return f32(xp.clip(effort, self.LEAST_EFFORT, self.LARGEST_FIRST_EFFORT))


@dataclasses.dataclass(frozen=True)
class Steady:
    """For a learner that goes on whatever the verdicts: many short rounds, of which a few select.

    What they see of the gain sets the share of the budget that is kept for the closing test.
    """

    world: World
    patience: Scalar
    bounding: bool
    episodes_apart: int = 800  # The fewest episodes' worth of steps between two selections.

    smallest_alpha = 0.5
    SLICES, SELECTIONS = 128, 8
    # Of the budget: each candidate's in a selection and in the last one, all tests but the last,
    # and a bound on OPT.
    SELECTING, LAST_SELECTING, TESTING, BOUNDING = 0.001, 0.005, 0.03, 0.03
    SHARES = np.array([0.04, 0.06, 0.08, 0.11, 0.15, 0.2, 0.27, 0.35, 0.45, 0.55, 0.65], np.float32)
    USUAL_SHARE, BLIND_SHARE = 0.11, 0.3  # Without an estimate; and if none will come in time.
    FLOORED_SHARE = 0.15  # The least without a range, since only episodes can meet a rare loss.
    # A share of the budget goes to the test if it proves this times as large a share of the gain.
    PRICE_OF_LEARNING = 0.8

    def first(self, meter: Meter) -> Progress:
        blind = xp.maximum(self.BLIND_SHARE, self._least_share(2 * self.world.episode_steps, meter))
        share = f32(xp.where(self._selections(meter) > 1, self.USUAL_SHARE, blind))
        return Progress(share, i32(0), i32(0), f32(0), i32(Stop.RUNNING))

    def plan(self, progress: Progress, outlook: Outlook, meter: Meter) -> Plan:
        budget, selections = meter.limit.rounded(), self._selections(meter)
        learning = self._learning_left(progress, meter) * ~progress.closing
        # On scenarios a network soon learns them by heart, so selections come early.
        turn = (f32(progress.rounds + 1) / selections) ** (2 if self.world.has_scenarios else 1)
        due = (turn < 1) & (meter.spent.rounded() >= turn * (meter.spent.rounded() + learning))
        share = xp.where(progress.closing, self.LAST_SELECTING, self.SELECTING) * self._care
        episodes = xp.maximum(f32(share) * budget / (outlook.cost / 2), FEWEST_EPISODES)
        effort = xp.minimum((1 - progress.effort) * budget / self.SLICES, learning)
        return Plan(effort, learning, xp.where(due | progress.closing, episodes, 0))

    def aim(self, progress: Progress, selection: Selection, threshold: Any, meter: Meter) -> Aim:
        """The closing test is the better use of any step, so this one is made only if cheap."""
        budget, outlook = meter.limit.rounded(), selection.outlook
        steps = xp.maximum(self.TESTING * budget - progress.tested, 0) * (not self.world.tests_once)
        needed = outlook.steps_to_show(self.world, outlook.plus(0) - threshold, 0.002)
        least = xp.maximum(1.5 * needed, self.TESTING * budget / self.SELECTIONS)
        steps = xp.where(
            needed < steps, steps if self.world.bounded else xp.minimum(least, steps), 0
        )
        return Aim(f32(steps), f32(0), f32(xp.minimum(least, steps)), xp.array(False))

    def closing_aim(self, progress: Progress, meter: Meter) -> Aim:
        steps = xp.maximum(meter.left - self.BOUNDING * self.bounding * meter.limit.rounded(), 0)
        return Aim(steps, steps / 2, steps, xp.array(True))

    def bounding_steps(self, progress: Progress, meter: Meter) -> tuple[Any, Any]:
        steps = xp.minimum(self.BOUNDING * meter.limit.rounded(), meter.left)
        return steps, steps / 4

    def after(self, progress: Progress, outcome: Outcome, meter: Meter) -> Progress:
        selection, selected = outcome.selection, outcome.selection.baseline.samples > 0
        # A learner that starts below a good rule is not stalled while it is still catching up.
        in_vain = ~selection.is_new & ((selection.outlook.plus(-2) > 0) | (selection.broken > 0))
        in_vain &= not self.world.requirements  # Its prices have yet to settle.
        share = xp.where(selected, self._closing_share(selection.outlook, meter), progress.effort)
        progress = progress._replace(
            effort=f32(share),
            rounds=progress.rounds + i32(selected),
            failures=i32(xp.where(selected, (progress.failures + 1) * in_vain, progress.failures)),
            tested=progress.tested + outcome.tested,
        )
        spent = self._learning_left(progress, meter) < 1e-3 * meter.limit.rounded()
        stopped = outcome.learned == 0
        endings = {
            Stop.BUDGET: spent
            | (stopped & (self._learning_left(progress, meter) < 0.02 * meter.limit.rounded())),
            Stop.STALLED: stopped | (progress.failures > self.patience),
        }
        return progress._replace(ending=first_reason(endings))

    def _selections(self, meter: Meter) -> Any:
        episodes = meter.limit.rounded() / self.world.episode_steps
        return xp.clip(xp.floor(episodes / self.episodes_apart), 1, self.SELECTIONS)

    def _learning_left(self, progress: Progress, meter: Meter) -> Any:
        kept = (
            progress.effort + 4 * self.LAST_SELECTING * self._care + self.BOUNDING * self.bounding
        )
        return xp.maximum(meter.left - kept * meter.limit.rounded(), 0)

    def _least_share(self, cost: Any, meter: Meter) -> Any:
        """Without a range, or with requirements, a test of too few pairs shows nothing at all."""
        if not (pairs := self.world.fewest_pairs):
            return f32(0)
        needed = (pairs + 2 * FEWEST_EPISODES) * cost / (self._testing * meter.limit.rounded())
        least = REQUIRING_SHARE if self.world.requirements else self.FLOORED_SHARE
        return xp.clip(1.1 * needed, least, self.SHARES[-1])

    def _closing_share(self, outlook: Outlook, meter: Meter) -> Any:
        shares, gain = f32(self.SHARES), outlook.plus(1)
        unproved = outlook.margin(self.world, self._testing * shares * meter.limit.rounded()) / gain
        # What is not proved is not returned, so a test that may well fail is worth little.
        price = unproved + self.PRICE_OF_LEARNING * shares + xp.maximum(unproved - 0.5, 0)
        provable = (gain > 0) & (unproved[-1] < 1)
        share = xp.where(provable, shares[price.argmin()], self.USUAL_SHARE)
        return xp.maximum(share, self._least_share(outlook.cost, meter))

    @property
    def _care(self) -> int:
        """A run that tests only once spends on selection what earlier tests would have."""
        return 2 if self.world.tests_once else 1

    @property
    def _testing(self) -> float:
        """The part of the closing test that goes into its bound."""
        return 1 if self.world.longest_episode is None else 1 - LONG_RUN_SHARE
