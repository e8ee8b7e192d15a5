"""All that one process holds of an environment. Imports no JAX."""

import functools
from collections.abc import Sequence

import numpy as np

from cpi_jax._src.runtime.plan import Plan
from cpi_jax._src.world.host.copies import Copies, Steps, Walk, can_be_copied, fresh_copy
from cpi_jax._src.world.host.examination import witnessed
from cpi_jax._src.world.host.player import Episode, Job, Player, Recipe


class Stage:
    """A player for tests, and copies for a learner."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.player = recipe, Player(recipe)
        self.witnesses = witnessed(self.player)
        self._copies: Copies | None = None
        self._single: Copies | None = None

    @functools.cached_property
    def can_be_copied(self) -> bool:
        with self.player.generators.kept():
            return can_be_copied(self.recipe, self.witnesses)

    def play(self, plan: Plan, jobs: Sequence[Job], allowance: float = np.inf) -> list[Episode]:
        return self.player.play(plan, jobs, allowance)

    def walk_together(self, plan: Plan, walk: Walk, lanes: np.ndarray) -> Steps:
        """A copy for each lane."""
        with self.player.borrowed(plan):
            old = self._copies.envs if self._copies else []
            if self._copies is None or walk.afresh or len(old) < len(lanes):
                new = [fresh_copy(self.recipe, int(lane)) for lane in lanes[len(old) :]]
                self._copies = Copies(self.recipe, old + new, plan, walk)
                walk = walk._replace(afresh=True)
            self.player.generators.seed(walk.seed + int(lanes[0]))
            return self._copies.walk(plan, walk, lanes)

    def walk_in_turn(self, plan: Plan, walk: Walk) -> Steps:
        """On the player's own environment. Each lane goes on where the one before it left off."""
        if self._single is None or walk.afresh:
            self._single = Copies(self.recipe, [self.player.env], plan, walk)
        if self.player.is_interrupted or plan.rules:
            self._single.interrupt()
        self.player.is_interrupted = False
        with self.player.borrowed(plan):
            self.player.generators.seed(walk.seed)
            whole = walk._replace(width=1, lanes=1, length=walk.lanes * walk.length)
            steps = self._single.walk(plan, whole, np.arange(1))
        shape = walk.lanes, walk.length
        return Steps(*(x.reshape(*shape, *x.shape[2:]).swapaxes(0, 1) for x in steps))

    def close(self) -> None:
        self.player.close()
        for env in self._copies.envs if self._copies else ():
            env.close()
