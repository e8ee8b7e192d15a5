"""Fresh episodes of one policy or of a pair, block after block, and the bounds that they give.

Every test and every estimate of a return is made of `gather`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cpi_jax._src.base.control import Kernel, each, loop, xp
from cpi_jax._src.base.pytree import f32, i32
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.returns import Draw, Returns, Source
from cpi_jax._src.gate.measures import Measures
from cpi_jax._src.gate.world import World, sampling
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.stats.bounded import Evidence
from cpi_jax._src.stats.floored import PILOT, Floor, Floored
from cpi_jax._src.stats.moments import Moments
from cpi_jax._src.world.faults import Fault


class Tally(NamedTuple):
    """Arrays have a row for each policy's return, unless only a gain is wanted, then one for that.

    Attributes:
        levels: `[2, rows]`, the δ of each lower bound and of each upper one.
        floor, ceiling: what those bounds rest on if there is no range, and otherwise NaN.
        ended: the share of episodes that ended by themselves, for each policy.
        broken: the last policy of a pair gave NaN or an action that is not allowed.
        open: more blocks may be added.
        measures: of metrics, requirements and scenarios, if the problem has any.
    """

    evidence: Evidence | Floored
    levels: Any
    seen: Moments
    lower: Any
    upper: Any
    floor: Floor
    ceiling: Floor
    blocks: Any
    steps: Any
    ended: Any
    broken: Any
    open: Any
    measures: Measures | None

    @staticmethod
    def empty(world: World, policies: int, levels: Any, worst_gain: Any = jnp.inf) -> "Tally":
        """`worst_gain` is the least that these policies have been seen to gain in one episode."""
        rows, paired = levels.shape[1], policies == 2
        is_gain = paired & (xp.arange(rows) == rows - 1)
        measures, levels = Measures.sharing(world, policies, levels)
        evidence: Evidence | Floored
        if world.bounded:
            (low, high), width = world.sample_range, world.gain_range
            limits = xp.where(is_gain, -width, low), xp.where(is_gain, width, high)
            evidence = Evidence.empty(*limits, (rows,))
        else:
            evidence = Floored.empty(xp.where(is_gain, worst_gain, xp.inf))
        far = xp.full(rows, xp.inf, xp.float32)
        unknown = Floor(far * xp.nan, far * xp.nan)
        return Tally(
            *(evidence, f32(levels), Moments.empty((rows,)), -far, far, unknown, unknown),
            *(i32(0), f32(0), xp.zeros(policies, xp.float32), xp.array(False), xp.array(True)),
            measures,
        )

    @property
    def episodes(self) -> Any:
        """Of each policy; or with scenarios, how many of those."""
        return self.seen.samples[0]


def gather(
    world: World,
    policies: Sequence[Policy],
    source: Source,
    tally: Tally,
    meter: Meter,
    wanted: Callable[[Tally], Any],
    planned: Any = 0,
) -> tuple[Tally, Meter]:
    """Add blocks of `wanted(tally)` episodes, until that is 0 or they cannot be paid for.

    The bounds hold at all times at once, so `wanted` may follow any rule. Rollouts are cut late
    enough for `planned` samples.
    """
    key, meter = meter.split()

    def next_draw(tally: Tally, meter: Meter) -> Draw:
        count = xp.where(tally.open, wanted(tally), 0)
        steps, seen = meter.affordable(2**30, len(policies)), xp.maximum(tally.episodes, planned)
        ended, done = tally.ended.mean(), tally.episodes
        return world.draw(source, key, tally.blocks, count, steps, seen, ended, done)

    def add_block(carry: tuple[Tally, Meter, Draw]) -> tuple[Tally, Meter, Draw]:
        tally, meter, draw = carry
        _, found = each(lambda _, policy: (None, world.returns(policy, draw)), None, policies)
        for place, returns in enumerate(found):
            pardoned = Fault.ACTION.value if place else 0  # A candidate's fault only rejects it.
            meter = meter.charged(returns.steps, returns.faults & ~pardoned)
        tally = observing(tally, found, draw.count)
        return tally, meter, next_draw(tally, meter)

    start = tally, meter, next_draw(tally, meter)
    return loop(lambda carry: carry[2].count > 0, add_block, start)[:2]


def until(world: World, episodes: Any) -> Callable[[Tally], Any]:
    """For `gather`: so many episodes in all. Without a range, the first few are the pilot."""

    def wanted(tally: Tally) -> Any:
        missing = xp.maximum(episodes - tally.episodes, 0)
        pilot = xp.minimum(xp.clip(xp.minimum(episodes, world.most_pairs) / 64, PILOT, 64), missing)
        has_pilot = world.has_measures or not world.bounded
        return xp.where(has_pilot & (tally.blocks == 0), pilot, missing)

    return wanted


def prepare_gathering(
    world: World, policies: Sequence[Policy], levels: Any, key: jax.Array
) -> None:
    """Where the host drives: begin to compile the kernels of `gather`."""
    draw = world.draw(world.source(start=True), key, 0, 0, 0, 0, 0)
    found = [sampling.prepare(world, world.sampled(policy), draw) for policy in policies]
    observing.prepare(Tally.empty(world, len(policies), levels), found, draw.count)


@functools.partial(Kernel, brief_from=1e6)
def observing(tally: Tally, found: list[Returns], asked: jax.Array) -> Tally:
    rows, valid = [returns[:3] for returns in found], found[0].valid & found[-1].valid
    if len(found) == 2:
        old, new = found
        rows.append((new.value - old.value, new.lower - old.upper, new.upper - old.lower))
    value, lower, upper = map(jnp.stack, zip(*rows[-len(tally.lower) :], strict=True))
    evidence, seen = tally.evidence.add(lower, upper, valid), Moments.of(value, valid)
    lower, upper = evidence.bounds(tally.levels)
    if isinstance(evidence, Floored):  # A loss that is met late undoes earlier bounds.
        floor, ceiling = evidence.floors(tally.levels)
        tally = tally._replace(floor=floor, ceiling=ceiling)
    else:
        lower, upper = jnp.maximum(tally.lower, lower), jnp.minimum(tally.upper, upper)

    faults = jnp.stack([returns.faults for returns in found])
    void, seen = (faults != 0).any(), tally.seen.joined(seen)
    ended = tally.ended * tally.episodes + f32([returns.ended for returns in found])
    return tally._replace(
        evidence=evidence,
        seen=seen,
        lower=jnp.where(void, -jnp.inf, lower),
        upper=jnp.where(void, jnp.inf, upper),
        blocks=tally.blocks + 1,
        steps=tally.steps + sum(f32(returns.steps) for returns in found),
        ended=ended / jnp.maximum(seen.samples[0], 1),
        broken=(faults[1:] & Fault.ACTION.value != 0).any(),
        open=~void & (valid.sum() == asked),  # To go on would skip a sample for being long.
        measures=tally.measures and tally.measures.added(found, valid),
    )
