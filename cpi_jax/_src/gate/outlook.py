"""Forecasts of what a test could show. They steer the spending, and no claim rests on them."""

from typing import Any, NamedTuple

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.pytree import f32
from cpi_jax._src.gate.world import FEWEST_PAIRS, World
from cpi_jax._src.stats.moments import Moments

USUAL_DELTA = 0.03
BETS_COST, RUNGS_COST = 1.7, 2.5  # What averaging over bets, and a ladder, add to ln(1/δ).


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
        return world.gain_range if world.bounded else floored_reach(self.gains)

    def margin(self, world: World, steps: Any, delta: Any = USUAL_DELTA) -> Any:
        """About how far below the gain a bound from so many steps would lie."""
        pairs, level = (
            xp.minimum(steps / self.cost, world.most_pairs),
            level_of(world.bounded, delta),
        )
        margin = margin_of(self.gains.deviation, self.reach(world), pairs, level)
        return margin if world.bounded else xp.where(pairs < FEWEST_PAIRS, xp.inf, margin)

    def steps_to_show(self, world: World, gain: Any, delta: Any = USUAL_DELTA) -> Any:
        """The steps at which that margin is `gain`."""
        reach = self.reach(world)
        noise = self.gains.deviation**2 / (2 * reach)
        unseen = xp.where(2 * noise < gain, gain - noise, gain**2 / (4 * noise))
        pairs = xp.maximum(
            reach * level_of(world.bounded, delta) / unseen, FEWEST_PAIRS * (not world.bounded)
        )
        return f32(xp.where(gain > 0, self.cost * pairs, xp.inf))


def margin_of(deviation: Any, reach: Any, samples: Any, level: Any) -> Any:
    """About how far below the mean of so many samples a bound lies."""
    unseen, noise = reach * level / samples, deviation**2 / (2 * reach)
    return xp.where(noise < unseen, unseen + noise, 2 * xp.sqrt(unseen * noise))


def floored_reach(seen: Moments) -> Any:
    return xp.maximum(1.5 * (seen.most - seen.least), 1e-30)


def level_of(bounded: Any, delta: Any) -> Any:
    return f32(BETS_COST + xp.where(bounded, 0, RUNGS_COST) - xp.log(f32(delta)))
