"""Restarts that build themselves, where rewards are rare. No claim rests on them.

Random actions explore outwards from the least visited cells of an archive of states. If they find
something better than walks from μ meet, a learner restarts on the way there, and in the rest.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cpi_jax._src.base.noise import Noise, hashed, scramble, split
from cpi_jax._src.base.pytree import f32, flatten, i32, put, select, size_of, take
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.stepping import advance
from cpi_jax._src.engine.trajectories import Restarts, Walkers, first_faults, sample_trajectories
from cpi_jax._src.policies.function import UniformPolicy
from cpi_jax._src.world.checks import FEW_REWARDS
from cpi_jax._src.world.mdp import MDP, State

LANES, BURST, FIRST_WALK = 32, 16, 128  # A burst is so many random steps from a chosen cell.
MOST_CELLS, MOST_BYTES, KEPT = 4096, 2**26, 512
FIRST_BIN = 0.5  # In deviations of the first walk. It doubles whenever half of the cells fill.
LARGEST_SHARE, PATIENCE = 0.1, 16384  # Of the budget; and the fewest steps that may find nothing.
RESTART_SHARE, PATH_SHARE = 0.75, 0.5  # Of a learner's restarts; and of those, on the best path.
NOWHERE, NEVER = -1, 2**30


class Cells(NamedTuple):
    """A hash table. Each cell has the state that reached it soonest, and the cell it came from."""

    state: State
    time: jax.Array
    parent: jax.Array
    name: jax.Array


class Search(NamedTuple):
    """`goal` is the cell before the best step so far, and `fruitful` the steps at the last find."""

    cells: Cells
    visits: jax.Array
    prize: jax.Array
    goal: jax.Array
    fruitful: jax.Array
    width: jax.Array
    meter: Meter

    @property
    def is_crowded(self) -> jax.Array:
        return 2 * (self.cells.time < NEVER).sum() > len(self.visits)


class Explorer(NamedTuple):
    """`scale` standardises observations, and `onward` is what going on is usually worth."""

    problem: MDP
    scale: jax.Array
    onward: jax.Array

    def begin(self, prize: jax.Array, width: jax.Array, meter: Meter) -> Search:
        like = self.problem.example_state()
        size = max(min(MOST_BYTES // size_of(like), MOST_CELLS), 2 * LANES)
        state = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), like)
        zeros = jnp.zeros(size, jnp.int32)
        cells = Cells(state, zeros + NEVER, zeros + NOWHERE, jnp.uint32(zeros))
        return Search(cells, zeros, prize, i32(NOWHERE), meter.spent.rounded(), width, meter)

    def prize(self, reward: jax.Array, terminated: jax.Array) -> jax.Array:
        """So that where every step costs the same, an ending counts as a find."""
        return reward + jnp.where(terminated, 0, self.onward)

    def burst(self, before: Search) -> Search:
        """One lane begins at μ, and the others in cells drawn by the inverse square of visits."""
        problem, (key, meter) = self.problem, before.meter.split()
        pick_key, step_key = split(key)
        cells, noise = before.cells, Noise.of(step_key, jnp.arange(LANES))
        weights = jnp.where(cells.time < NEVER, f32(before.visits) ** -2, 0)
        origin = i32(jax.random.choice(hashed(pick_key), len(weights), (LANES,), p=weights))
        is_known = (jnp.arange(LANES) > 0) & weights.any()
        afresh = jax.vmap(problem.draw_restart)(noise), i32(0 * origin), i32(0 * origin + NOWHERE)
        lanes = select(is_known, (*take(cells[:2], origin), origin), afresh)
        act = UniformPolicy(problem.space).sampler()

        def step(carry: tuple[Any, ...], turn: jax.Array) -> tuple[Any, Any]:
            search, state, time, cell, live = carry
            search, cell = self._visit(
                search, Cells(state, time, cell, self._names(search, state)), live
            )
            state, taken = advance(problem, act, state, noise.after(turn), time)
            is_cut = time + 1 == (problem.season or problem.time_limit or 0)
            prize = jnp.where(live, self.prize(taken.reward, taken.ended & ~is_cut), -jnp.inf)
            is_best = prize.max() > search.prize
            search = search._replace(
                prize=jnp.where(is_best, prize.max(), search.prize),
                goal=jnp.where(is_best, cell[prize.argmax()], search.goal),
            )
            faults = jnp.where(live, 0 if taken.faults is None else taken.faults, 0)
            going = live & ~taken.ended & (time + 1 != (problem.season or 0))
            return (search, state, time + 1, cell, going), (live, faults)

        start = before, *lanes, jnp.ones(LANES, bool)
        (search, *_), (live, faults) = jax.lax.scan(step, start, i32(jnp.arange(BURST)))
        meter = meter.charged(live.sum(), first_faults(faults))
        has_grown = (search.cells.time < NEVER).sum() > (cells.time < NEVER).sum()
        is_fruitful = jnp.where(search.goal == NOWHERE, has_grown, search.prize > before.prize)
        fruitful = jnp.where(is_fruitful, meter.spent.rounded(), search.fruitful)
        return search._replace(fruitful=fruitful, meter=meter)

    def _names(self, search: Search, states: State) -> jax.Array:
        bins = i32(jnp.round(_inputs(self.problem, states) * self.scale / search.width))
        places = scramble(jnp.arange(1, 1 + bins.shape[1], dtype=jnp.uint32))
        return scramble(places + jnp.uint32(bins)).sum(1, dtype=jnp.uint32)

    def _visit(self, search: Search, new: Cells, live: jax.Array) -> tuple[Search, jax.Array]:
        """Count and store these arrivals. Also gives each lane's last cell that the table has."""
        cells, size, lane = search.cells, len(search.visits), jnp.arange(LANES)
        slot = i32(new.name % size)
        fits = live & ((cells.time[slot] == NEVER) | (cells.name[slot] == new.name))
        is_sooner = fits & (new.time < cells.time[slot])
        is_rival = is_sooner & (slot == slot[:, None]) & (lane < lane[:, None])
        cells = put(cells, jnp.where(is_sooner & ~is_rival.any(1), slot, size), new)
        search = search._replace(cells=cells, visits=search.visits.at[slot].add(i32(fits)))
        return search, jnp.where(fits, slot, new.parent)


def explored(problem: MDP, meter: Meter) -> tuple[Restarts, Meter]:
    """Their share is 0 unless exploring found something."""
    limit = meter.spent.rounded() + LARGEST_SHARE * meter.left
    wanted = jnp.minimum(LANES, LARGEST_SHARE * meter.left / (4 * FIRST_WALK))
    at_random, walkers = UniformPolicy(problem.space), Walkers.of(problem, LANES)
    walk, lanes, _, meter = sample_trajectories(
        problem, at_random, walkers, meter, wanted, FIRST_WALK
    )
    walk = flatten(jax.tree.map(lambda x: x[:, jnp.arange(LANES) % jnp.maximum(lanes, 1)], walk))

    spread, discount = _inputs(problem, walk.state).std(0), f32(problem.discount)
    steps_ahead = jnp.minimum(1 / (1 - discount), problem.season or jnp.inf)
    onward = discount * walk.reward.mean() * steps_ahead
    explorer = Explorer(problem, jnp.where(spread > 0, 1 / spread, 1), onward)
    usual = explorer.prize(walk.reward, walk.terminated).max()
    is_sparse = jnp.count_nonzero(jnp.diff(jnp.sort(walk.reward))) < FEW_REWARDS
    has_room = usual < problem.reward_limits()[1] + jnp.maximum(onward, 0)
    is_promising = is_sparse & has_room & (lanes > 0)

    def going(search: Search) -> jax.Array:
        meter, spent = search.meter, search.meter.spent.rounded()
        is_stalled = spent - search.fruitful > jnp.maximum(search.fruitful / 2, PATIENCE)
        can_pay = (spent + LANES * BURST < limit) & (meter.faults == 0)
        return is_promising & can_pay & ~is_stalled

    def coarser(search: Search) -> Search:
        fresh = explorer.begin(usual, 2 * search.width, search.meter)
        return jax.lax.while_loop(lambda now: going(now) & ~now.is_crowded, explorer.burst, fresh)

    start = explorer.begin(usual, f32(FIRST_BIN / 2), meter)
    search = jax.lax.while_loop(lambda now: going(now) & (now.goal == NOWHERE), coarser, start)
    return _restarts(problem, search)


def _restarts(problem: MDP, search: Search) -> tuple[Restarts, Meter]:
    cells, (key, meter) = search.cells, search.meter.split()

    def back(path: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        marks, cell = path
        return marks.at[cell].set(True), cells.parent[cell]

    def goes_on(path: tuple[jax.Array, jax.Array]) -> jax.Array:
        return (path[1] != NOWHERE) & ~path[0][path[1]]

    is_used = cells.time < NEVER
    on_path, _ = jax.lax.while_loop(goes_on, back, (jnp.zeros_like(is_used), search.goal))
    weights = PATH_SHARE * on_path / on_path.sum() + (1 - PATH_SHARE) * is_used / is_used.sum()
    found = search.goal != NOWHERE
    weights = jnp.where(found, weights, 1)
    kept = take(cells, i32(jax.random.choice(hashed(key), len(weights), (KEPT,), p=weights)))
    time = kept.time if problem.season else 0 * kept.time
    return Restarts(kept.state, time, f32(RESTART_SHARE * found)), meter


def _inputs(problem: MDP, states: State) -> jax.Array:
    leaves = jax.tree.leaves(problem.views(states).observation)
    return jnp.concatenate([f32(leaf).reshape(len(leaf), -1) for leaf in leaves], 1)
