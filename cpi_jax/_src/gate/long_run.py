"""Whether a gain over an average's window lasts, as far ahead as some steps can see."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cpi_jax._src.base.control import each, xp
from cpi_jax._src.base.pytree import f32, i32
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.returns import Returns, Source
from cpi_jax._src.gate.headroom import slack_of
from cpi_jax._src.gate.world import World
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.stats.moments import Moments
from cpi_jax._src.world.faults import Fault

LONG_RUN_SHARE = 0.25  # Of a test's steps.
FEWEST, MOST = 4, 128  # Episodes of each policy.
KEPT = 0.5  # Of the gain over the window.
ERRORS, NOTABLE = 3.5, 0.1  # A fall counts if it is so many standard errors, and this of the gain.


class LongRun(NamedTuple):
    """Of the gain, or of one policy's own mean, in long episodes. NaN if they met a fault.

    Attributes:
        late: over the second half of `length` steps.
        change: that, less the same episodes' over the window from a sixteenth to an eighth of them.
        keeps_limits: no requirement on a mean or a ratio is clearly broken in the late steps.
        window: the estimate for the problem's own window, once there is one.
    """

    late: Moments
    change: Moments
    length: Any
    steps: Any
    keeps_limits: Any
    window: Any = np.nan

    def bears_out(self, threshold: Any) -> Any:
        """Whether the gain is above `threshold` at the end, and not on its way down to it."""
        excess, fall = self.late.mean - threshold, -self.change.mean
        falling = (fall > ERRORS * self.change.error) & (fall > NOTABLE * excess)
        # A few noisy episodes may be above it by chance, but seldom keep most of a gain so.
        kept = (excess > 0) & (excess > KEPT * (self.window - threshold))
        return (self.late.samples > 0) & (kept | (excess > ERRORS * self.late.error)) & ~falling

    def capping(self, bound: Any) -> Any:
        """A lower bound for the window, but no more than the late gain if that is clearly less."""
        less = (self.late.samples > 0) & (self.late.mean + 2 * self.late.error < bound)
        return xp.where(less, self.late.mean, bound)

    def mirrored(self) -> "LongRun":
        """Of the baseline over the candidate."""
        late, change = (each._replace(mean=-each.mean) for each in (self.late, self.change))
        return self._replace(late=late, change=change, window=-self.window)


def look_ahead(
    world: World, policies: Sequence[Policy], source: Source, steps: Any, meter: Meter
) -> tuple[LongRun, Meter]:
    """Within `steps`. More of them buy both more episodes and longer ones."""
    key, meter = meter.split()
    usual, began = f32(source.warm_up + source.window), meter.spent
    share = xp.minimum(steps, meter.left) / (1.126 * len(policies))  # For each late run.
    count = xp.floor(xp.clip(xp.sqrt(share / usual) / 2, FEWEST, min(MOST, world.block)))
    length = i32(xp.minimum(xp.minimum(share, 2.0**29) / count, world.longest_episode))
    count = xp.where(length >= usual, count, 0)

    def run(meter: Meter, item: tuple[Policy, Any]) -> tuple[Meter, Returns]:
        policy, end = item
        window = source._replace(warm_up=end // 2, window=xp.maximum(end - end // 2, 1))
        draw = world.draw(window, key, 0, count, meter.affordable(2**30, 1), 0, 0)
        found = world.returns(policy, draw)
        # Whatever else goes wrong only this far out is a sign of instability, and voids no bound.
        return meter.charged(found.steps, found.faults & Fault.HOST.value), found

    items = [(policy, end) for end in (length // 8, length) for policy in policies]
    meter, found = each(run, meter, items)
    values = [xp.where(returns.faults == 0, returns.value, xp.nan) for returns in found]
    if len(policies) == 2:
        values = [values[1] - values[0], values[3] - values[2]]
    (early, late), valid = values, found[-1].valid
    spent = (meter.spent - began).rounded()
    figures = Moments.of(late, valid), Moments.of(late - early, valid), length, spent
    return LongRun(*figures, _keeps_limits(world, *found[-2:])), meter


def _keeps_limits(world: World, baseline: Returns, own: Returns) -> Any:
    """A chance is left out, since it is another over a longer window."""
    if not world.requirements:
        return xp.array(True)
    slack, is_chance = slack_of(world, baseline, own), [bool(x.event) for x in world.requirements]
    is_kept = xp.array(is_chance) | (slack.mean + ERRORS * slack.error >= 0)
    return (own.faults == 0) & own.valid.any() & is_kept.all()
