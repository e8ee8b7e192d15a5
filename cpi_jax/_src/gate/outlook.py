"""Forecasts of what a test could show. They steer the spending, and no claim rests on them."""

from typing import Any, NamedTuple

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.pytree import f32
from cpi_jax._src.gate.world import World
from cpi_jax._src.stats.floored import FEWEST_SAMPLES, PILOT
from cpi_jax._src.stats.moments import Moments

USUAL_DELTA = 0.03
BETS_COST, RUNGS_COST = 1.7, 2.5  # What averaging over bets, and a ladder, add to ln(1/δ).
FEWEST_PAIRS = PILOT + FEWEST_SAMPLES  # For any claim without a range.


class Outlook(NamedTuple):
    """A candidate's gains so far, the steps that a pair takes, and the share that end early."""

    gains: Moments
    cost: Any
    ended: Any

    @staticmethod
    def unknown(world: World) -> "Outlook":
        return Outlook(Moments.empty(), 2 * world.episode_steps, f32(0))

    def plus(self, errors: float) -> Any:
        """The estimated gain, moved by so many standard errors."""
        return self.gains.mean + errors * self.gains.error

    def reach(self, world: World) -> Any:
        """How far below the mean a bound must fear that a sample lies."""
        if world.bounded:
            return world.gain_range
        gains = self.gains
        return xp.maximum(1.5 * (gains.most - gains.least), 1e-30)

    def margin(self, world: World, steps: Any, delta: Any = USUAL_DELTA) -> Any:
        """About how far below the gain a bound from so many steps would lie."""
        pairs, reach = steps / self.cost, self.reach(world)
        unseen = reach * _level(world, delta) / pairs
        noise = self.gains.deviation**2 / (2 * reach)
        margin = xp.where(noise < unseen, unseen + noise, 2 * xp.sqrt(unseen * noise))
        return margin if world.bounded else xp.where(pairs < FEWEST_PAIRS, xp.inf, margin)

    def steps_to_show(self, world: World, gain: Any, delta: Any = USUAL_DELTA) -> Any:
        """The steps at which that margin is `gain`."""
        reach = self.reach(world)
        noise = self.gains.deviation**2 / (2 * reach)
        unseen = xp.where(2 * noise < gain, gain - noise, gain**2 / (4 * noise))
        pairs = xp.maximum(
            reach * _level(world, delta) / unseen, FEWEST_PAIRS * (not world.bounded)
        )
        return f32(xp.where(gain > 0, self.cost * pairs, xp.inf))


def _level(world: World, delta: Any) -> Any:
    return BETS_COST + RUNGS_COST * (not world.bounded) - xp.log(f32(delta))
