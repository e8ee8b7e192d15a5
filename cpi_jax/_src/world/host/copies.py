"""A learner's steps, on copies of an environment. No claim rests on them. Imports no JAX.

Gymnasium's vector classes do not fit: they cannot begin each episode by a `restart` of the user's.
"""

import contextlib
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from cpi_jax._src.base.reach import Generators
from cpi_jax._src.runtime.plan import Plan, Seen
from cpi_jax._src.world.host.player import Episode, Player, Recipe, WatchedAgent, stepped
from cpi_jax._src.world.host.replay import all_alike

GOLDEN = (5**0.5 - 1) / 2


class Walk(NamedTuple):
    """`length` steps of each of the first `lanes` of `width` walkers.

    Attributes:
        afresh: they all begin new episodes.
        restart_chance, wide_share: at each step; and of episodes, that begin by `restart`.
        horizon: where an episode ends, if policies see the step.
    """

    seed: int
    width: int
    lanes: int
    length: int
    afresh: bool
    restart_chance: float
    wide_share: float
    horizon: int | None
    memory: int


class Steps(NamedTuple):
    """`[length, lanes]`. After a step that is `last`, the lane restarts."""

    inputs: np.ndarray
    mask: np.ndarray
    memory: np.ndarray
    time: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_inputs: np.ndarray
    next_memory: np.ndarray
    terminated: np.ndarray
    last: np.ndarray
    metrics: np.ndarray


class Copies:
    """Episodes in progress, one on each of `envs`."""

    def __init__(self, recipe: Recipe, envs: list[Any], plan: Plan, walk: Walk) -> None:
        layout, count = recipe.layout, len(envs)
        self.recipe, self.envs = recipe, envs
        width = sum(field.width for field in layout.fields)
        self._observations: list[Any] = [None] * count
        self._inputs = np.zeros((count, width), np.float32)
        self._masks = np.ones((count, sum(layout.counts)), bool)
        self._memory = np.zeros(
            (count, walk.memory, width + plan.actions.recalled_size), np.float32
        )
        self._time, self._over = np.zeros(count, np.int32), np.ones(count, bool)
        self._first_cut = np.full(count, np.inf)

    def walk(self, plan: Plan, walk: Walk, lanes: np.ndarray) -> Steps:
        """Its first copies serve as those `lanes`, whose random numbers are theirs alone."""
        rng, count, actions = np.random.default_rng(walk.seed), len(lanes), plan.actions
        shape = walk.length, walk.width
        seeds, wide = rng.integers(2**31, size=shape), rng.random(shape) < walk.wide_share
        cuts, uniform = rng.random(shape) < walk.restart_chance, rng.random((*shape, actions.parts))
        noise = rng.standard_normal((*shape, len(actions.low)))
        if walk.afresh:
            self.interrupt()
            if walk.horizon and walk.width > 1:  # Or a batch would see only a few steps of it.
                self._first_cut[:count] = walk.horizon * (1 - lanes * GOLDEN % 1)
        rows = []
        for now in zip(*(x[:, lanes] for x in (seeds, wide, cuts, uniform, noise)), strict=True):
            for lane in np.flatnonzero(self._over[:count]):
                self._reset(plan, lane, int(now[0][lane]), now[1][lane])
            arrays = self._inputs, self._masks, self._time, self._memory
            seen = Seen(None, *(array[:count].copy() for array in arrays))
            if in_batches(plan):
                flat = actions.drawn(plan.chances(plan.members[0], seen), *now[3:])
                given = plan.layout.actions(flat)
            else:
                alone = Seen(self._observations[0], *(array[0] for array in seen[1:]))
                given = [plan.act(alone, rng)]
                flat = plan.layout.flat(given[0])[None]
            rows.append(self._step(plan, walk, seen, flat, given, now[2]))
        return Steps(*map(np.stack, zip(*rows, strict=True)))

    def interrupt(self) -> None:
        self._over[:] = True

    def _reset(self, plan: Plan, lane: Any, seed: int, wide: bool) -> None:
        observation, info = self.recipe.reset(self.envs[lane], seed, wide)
        plan.begin()
        self._observations[lane], self._time[lane], self._memory[lane] = observation, 0, 0
        self._inputs[lane] = plan.layout.inputs(observation)
        self._see_mask(lane, info)

    def _step(
        self, plan: Plan, walk: Walk, seen: Seen, flat: np.ndarray, given: list[Any], cut: Any
    ) -> Steps:
        layout, count = plan.layout, len(given)
        outcomes = list(map(stepped, self.envs, given))
        for lane, (observation, _, terminated, truncated, info) in enumerate(outcomes):
            if not terminated:  # What is seen after the end need not be in the space.
                self._observations[lane] = observation
            if not (terminated or truncated):
                self._see_mask(lane, info)
        columns = [np.array(list(map(f.within, self._observations[:count]))) for f in layout.fields]
        inputs = layout.encoded(columns)
        memory = plan.remembering(seen.memory, seen.inputs, flat) if walk.memory else seen.memory
        _, rewards, ended, truncated, infos = zip(*outcomes, strict=True)
        metering = self.recipe.metering
        metrics = np.zeros((count, 0))
        if metering.names:
            metrics = metering.rows(list(map(metering.given, self.envs, infos)))
        time = seen.step + 1
        # Where policies see the step, the horizon is a true ending. A time limit never is.
        terminated = np.array(ended, bool) | (time == walk.horizon)
        last = terminated | np.array(truncated, bool) | cut | (time >= self._first_cut[:count])
        self._first_cut[:count][last] = np.inf
        self._inputs[:count], self._memory[:count] = inputs, memory
        self._time[:count], self._over[:count] = time, last
        before = seen.inputs, seen.mask, seen.memory, seen.step
        return Steps(*before, flat, np.array(rewards), inputs, memory, terminated, last, metrics)

    def _see_mask(self, lane: Any, info: dict[str, Any]) -> None:
        if self.recipe.layout.masked:
            mask = self.recipe.mask(self.envs[lane], self._observations[lane], info)
            self._masks[lane] = self.recipe.layout.mask(mask)


def in_batches(plan: Plan) -> bool:
    return [member["kind"] for member in plan.members] == ["network"]


def fresh_copy(recipe: Recipe, seed: int) -> Any:
    """With its own random numbers, even if it seeds a generator once."""
    env = recipe.make() if recipe.make else cloudpickle.loads(cloudpickle.dumps(recipe.instance))
    Generators(env).seed(seed)
    return env


def can_be_copied(recipe: Recipe, witnesses: list[Episode]) -> bool:
    """Whether a copy plays as the original does, while another is stepped in between."""
    plan, copying = recipe.at_random(), recipe._replace(make=lambda: fresh_copy(recipe, 0))
    with contextlib.ExitStack() as stack:
        try:
            one, other = (
                stack.enter_context(contextlib.closing(Player(copying))) for _ in range(2)
            )
        except Exception:
            return False

        def disturb() -> None:
            if agent.step in (0, 2):
                other.play(plan, [witnesses[-1].job._replace(seed=agent.step, most=3)])

        agent = WatchedAgent(plan, disturb)
        with one.borrowed(plan):
            found = [one.episode(agent, each.job, each.job.most) for each in witnesses]
        return recipe.independent or all_alike(recipe.layout, witnesses, found)
