"""The one test. It takes claims as data, and bounds each on fresh episodes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from cpi_jax._src.base.control import each, xp
from cpi_jax._src.base.pytree import f32, i32, take
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.returns import Source
from cpi_jax._src.gate.long_run import LONG_RUN_SHARE, LongRun, look_ahead
from cpi_jax._src.gate.measures import Measured
from cpi_jax._src.gate.outlook import Outlook
from cpi_jax._src.gate.tally import Tally, gather
from cpi_jax._src.gate.world import World
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.stats.floored import PILOT, Floor

FIRST_PAIRS = 128
PLANNED = 0.85  # Of a test's steps, for its scenarios. Replays and rounding take the rest.
MEASURED_PAIRS = 256  # A test that is decided goes on to so many, for the intervals of metrics.


class Claim(NamedTuple):
    """That the candidate gains more than `threshold` over `baseline`, in episodes from `source`.

    Attributes:
        share: of the test's δ and steps. With 0 it is not asked for.
        known: a bound on that gain which holds already.
        worst: the least that the candidate has been seen to gain in one episode. A floor is lower.
    """

    source: Source
    baseline: Policy
    threshold: Any
    share: Any = 1.0
    known: Any = -jnp.inf
    worst: Any = jnp.inf


class Aim(NamedTuple):
    """The steps that a test may take: if it may yet pass, if it cannot, and once it has.

    Under an average, a test that is `final` spends a part of them on the long run.
    """

    steps: Any
    hopeless: Any
    decided: Any
    final: Any


class Finding(NamedTuple):
    """What a test found of one claim.

    Attributes:
        holds: the gain is above the threshold, and every requirement is met.
        is_excused: they are met, and the gain need not be shown: the baseline breaks one, or there
            are few scenarios, and the candidate gains on most of them and in their mean.
        value, lower, upper: an estimate and bounds, in the rows of a `Tally`. The last is the gain.
        floor, ceiling: of the gain's bounds, if there is no range.
        ended: for each policy, the share of its episodes that ended by themselves.
    """

    holds: Any
    is_excused: Any
    value: Any
    lower: Any
    upper: Any
    floor: Floor
    ceiling: Floor
    ended: Any
    outlook: Outlook
    long_run: LongRun | None
    broken: Any
    measured: Measured | None

    @property
    def passes(self) -> Any:
        return self.holds | self.is_excused


def test(
    world: World, candidate: Policy, claims: Sequence[Claim], levels: Any, aim: Aim, meter: Meter
) -> tuple[list[Finding], Meter]:
    """Test each claim in turn, until one fails. They share `aim` and the `levels` of a `Tally`."""

    def test_one(carry: tuple[Meter, Any], claim: Claim) -> tuple[tuple[Meter, Any], Finding]:
        meter, share_left = carry
        # The last claim may have all the steps that the others left.
        steps = xp.minimum(claim.share * aim.steps, meter.left * claim.share / share_left)
        steps = xp.where(share_left > 0, steps, 0)
        scale = steps / xp.maximum(aim.steps, 1)
        own = Aim(steps, scale * aim.hopeless, scale * aim.decided, aim.final)
        finding, meter = _test(world, candidate, claim, claim.share * levels, own, meter)
        return (meter, f32(xp.where(finding.holds, share_left - claim.share, 0))), finding

    (meter, _), findings = each(test_one, (meter, f32(1)), claims)
    return findings, meter


def _test(
    world: World, candidate: Policy, claim: Claim, levels: Any, aim: Aim, meter: Meter
) -> tuple[Finding, Meter]:
    policies, long_run = [claim.baseline, candidate], None
    if world.longest_episode is not None:
        steps = LONG_RUN_SHARE * aim.steps * aim.final
        long_run, meter = look_ahead(world, policies, claim.source, steps, meter)
        aim = aim._replace(steps=aim.steps - long_run.steps)

    tally = Tally.empty(world, 2, levels, claim.worst)
    is_gain = xp.arange(len(tally.lower)) == len(tally.lower) - 1
    if world.bounded:
        tally = tally._replace(lower=f32(xp.where(is_gain, claim.known, tally.lower)))
    else:  # The test is there to meet rare losses, so it never passes early.
        aim = aim._replace(decided=aim.steps)

    if world.tests_once:
        aim = aim._replace(hopeless=aim.steps, decided=aim.steps)

    source = world.by_scenario(claim.source, PLANNED * aim.steps / (2 * world.episode_steps))
    wanted = functools.partial(_more_pairs, world, aim, claim.threshold)
    tally, meter = gather(world, policies, source, tally, meter, wanted)
    lower, outlook = tally.lower, _outlook(world, tally)
    holds, is_excused = lower[-1] > claim.threshold, xp.array(False)
    measured = None if tally.measures is None else tally.measures.found(source.repeats)
    if measured is not None:
        is_sound = ~tally.broken & (meter.faults == 0) & (long_run is None or long_run.keeps_limits)
        seems_to_gain = outlook.gains.mean > claim.threshold
        seems_to_gain &= long_run is None or long_run.bears_out(claim.threshold)
        holds &= is_sound & measured.are_met
        is_excused = is_sound & (measured.mends | (measured.wins_most & seems_to_gain))
    if long_run is not None:
        long_run = long_run._replace(window=outlook.gains.mean)
        holds &= ~aim.final | long_run.bears_out(claim.threshold)
        lower = xp.where(is_gain, long_run.capping(lower[-1]), lower)
    holds |= (claim.share == 0) | (xp.isneginf(claim.threshold) & ~tally.broken)
    bounds = lower, tally.upper, take(tally.floor, -1), take(tally.ceiling, -1)
    value = xp.where((tally.episodes > 0) & ~tally.broken, tally.seen.mean, xp.nan)
    rest: Any = tally.ended, outlook, long_run, tally.broken, measured
    return Finding(holds, is_excused, value, *bounds, *rest), meter


def _outlook(world: World, tally: Tally) -> Outlook:
    cost = xp.where(tally.episodes > 0, tally.steps / tally.episodes, 2 * world.episode_steps)
    return Outlook(take(tally.seen, -1), cost, tally.ended.mean())


def _more_pairs(world: World, aim: Aim, threshold: Any, tally: Tally) -> Any:
    """The size of the next block, or 0 to end the test. The bounds hold whatever this decides."""
    outlook, seen = _outlook(world, tally), tally.episodes
    # Hope allows for noise, and for a large gain in some event too rare to have been seen.
    hope = outlook.plus(2) + outlook.reach(world) / seen
    hopeful = (seen == 0) | (
        hope - outlook.margin(world, aim.steps, tally.levels[0, -1]) > threshold
    )
    allowed = xp.where(hopeful, aim.steps, aim.hopeless)
    allowed = xp.where(tally.upper[-1] < threshold, xp.minimum(aim.hopeless, aim.decided), allowed)
    allowed = xp.minimum(xp.where(tally.lower[-1] > threshold, aim.decided, allowed), aim.steps)
    if world.metrics:
        allowed = xp.where(aim.final & (seen < MEASURED_PAIRS), aim.steps, allowed)

    # Blocks grow with the test, so that it neither overshoots much nor looks too often.
    affordable = (allowed - tally.steps) / outlook.cost
    first = xp.clip(aim.steps / outlook.cost / 16, world.fewest_episodes, FIRST_PAIRS)
    first = first if world.knows_lengths else xp.where(seen == 0, world.fewest_episodes, first)
    count = xp.minimum(xp.maximum(seen / 2, first), xp.maximum(affordable, world.fewest_episodes))
    if not world.bounded:
        count = xp.where(seen == 0, xp.maximum(first / 2, PILOT), count)
    if world.has_scenarios:  # The pilot's are lost to the bounds.
        count = xp.where(seen == 0, PILOT, count)
    return i32(xp.where(tally.steps < 0.99 * allowed, xp.minimum(count, world.block), 0))
