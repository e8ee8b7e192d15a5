"""Some episodes of a new environment under random actions: what it is like, and if it is sound."""

import contextlib
import dataclasses
import pickle
import time
from typing import Any
from unittest import mock

import numpy as np

from cpi_jax._src.base.errors import InputError, import_extra
from cpi_jax._src.base.reach import Generators, state_of, within_reach
from cpi_jax._src.base.records import longest_record
from cpi_jax._src.world.host.player import Episode, Job, Player, Recipe, WatchedAgent
from cpi_jax._src.world.host.replay import all_alike, layers_of, replay

EPISODES, STEPS, SEARCHED_STEPS = 32, 1024, 20_000  # The last is to find where episodes end.
STARTS, RESETS, RESET_SECONDS = 64, 1000, 1.0
WITNESSES, WITNESSED_STEPS = 4, 32
COMPARED = 8  # Scenarios, and seeds for each.
IGNORED = (
    "Every scenario that was tried gave the same episode, so nothing would be held out. Have "
    "`reset` take its data from `options`, and any wrapper or `restart` pass them on."
)
UNLIKE = (
    "Two environments from the function differ, although they get the same seeds and actions. "
    "Draw whatever varies in `reset`. If one environment is meant, make it, and give that object."
)
REPEATS = (
    "The environment draws the same random numbers whatever the seed, so every result would be "
    "about that one draw. Have `reset` call super().reset(seed=seed), with the seed that it is "
    "given, and take all randomness from self.np_random."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Findings:
    """What the episodes showed.

    Attributes:
        limit: the steps after which it truncates every episode, if there is such a number.
        longest: the steps of the longest episode that ended, if any did.
        episodes, starts: recorded whole, and for one step. Starts are from μ and D, alternately.
        witnesses: short episodes by which to know it again.
        length: that of every episode, if they all terminate after the same steps.
        kinds: the classes of the environment and its wrappers.
        record: the length of any long array that it holds.
    """

    recipe: Recipe
    limit: int | None
    longest: int | None
    episodes: list[Episode]
    starts: list[Episode]
    witnesses: list[Episode]
    step_seconds: float
    length: int | None
    kinds: tuple[type, ...]
    record: int


def examine(recipe: Recipe, must_end: bool = False) -> Findings:
    recipe = _with_masks(recipe, recipe.mask_from is not None)
    with contextlib.closing(Player(recipe)) as player:
        record = longest_record(x for x, _ in within_reach(player.env, own_code=True))
        witnesses, plan = witnessed(player), recipe.at_random()
        jobs = [Job(100 + n, _is_wide(recipe, n), SEARCHED_STEPS, STEPS) for n in range(EPISODES)]
        began = time.perf_counter()
        episodes = player.play(plan, jobs, STEPS)
        took = time.perf_counter() - began
        ended = [each for each in episodes if each.terminated or each.truncated]
        limit, kinds = time_limit(player.env), tuple(map(type, layers_of(player.env)))
        if must_end and not (ended or limit):
            ended = player.play(
                plan, [job._replace(recorded=0) for job in jobs[:2]], SEARCHED_STEPS
            )
            ended = [each for each in ended if each.terminated or each.truncated]
        starts = player.play(plan, [Job(200 + n, n % 2 == 0, 1, 1) for n in range(STARTS)])
        moments = [moment for each in episodes + starts for moment in each.moments]
        for moment in moments:
            recipe.layout.inputs(moment.observation)
        if not recipe.independent:
            _check_seeds(player, witnesses, episodes)
            _check_scenarios(player)

    lengths = {len(each.rewards) for each in ended}
    if limit is not None and max(len(each.rewards) for each in episodes) > limit:
        limit = None  # A wrapper makes more steps of the ones that it counts.
    length = min(lengths) if len(ended) > 1 and len(lengths) == 1 else None
    if limit is None and all(each.truncated for each in ended):
        limit = length
    recipe = _with_masks(recipe, any(moment.mask is not None for moment in moments))
    given = [step for each in episodes + ended for step in each.metrics]
    recipe = recipe._replace(metering=recipe.metering.confirmed(given))
    seconds = took / sum(len(each.rewards) for each in episodes)
    longest = max(lengths, default=None)
    played = episodes, starts, witnesses
    return Findings(recipe, limit, longest, *played, seconds, length, kinds, record)


def witnessed(player: Player) -> list[Episode]:
    recipe = player.recipe
    jobs = [
        Job(10 + n, _is_wide(recipe, n), WITNESSED_STEPS, WITNESSED_STEPS) for n in range(WITNESSES)
    ]
    return player.play(recipe.at_random(), jobs)


def time_limit(env: Any) -> int | None:
    kind = import_extra("gymnasium").wrappers.TimeLimit
    limits = (each._max_episode_steps for each in layers_of(env) if isinstance(each, kind))
    return min(map(int, limits), default=None)


def _with_masks(recipe: Recipe, masked: bool) -> Recipe:
    return recipe._replace(layout=dataclasses.replace(recipe.layout, masked=masked))


def _is_wide(recipe: Recipe, turn: int) -> bool:
    return recipe.restart is not None and turn % 2 == 1


def _check_seeds(player: Player, witnesses: list[Episode], episodes: list[Episode]) -> None:
    recipe, plan = player.recipe, player.recipe.at_random()
    until = time.monotonic() + RESET_SECONDS
    for first in range(0, RESETS, 50):  # Some state shows only after many episodes.
        if time.monotonic() < until:
            player.play(plan, [Job(first + n, False, 0) for n in range(50)])
    for episode in reversed(witnesses + episodes):
        replay(player, plan, episode, STEPS)
    for wide in {False, recipe.restart is not None}:
        if _repeats(player, wide):
            raise InputError(REPEATS)
    if recipe.make:
        with contextlib.closing(Player(recipe, seed=1)) as other:
            if not all_alike(recipe.layout, witnesses, witnessed(other)):
                raise InputError(UNLIKE)


def _check_scenarios(player: Player) -> None:
    recipe = player.recipe
    if recipe.split is None:
        return
    cases = np.linspace(0, len(recipe.scenarios) - 1, COMPARED, dtype=int).tolist()

    def are_alike(seed: int, wide: bool) -> bool:
        jobs = [Job(seed, wide, STEPS // 8, STEPS // 8, case) for case in cases]
        first, *others = player.play(recipe.at_random(), jobs)
        return all_alike(recipe.layout, [first] * len(others), others)

    for wide in {False, recipe.restart is not None}:
        if all(are_alike(seed, wide) for seed in range(COMPARED)):
            raise InputError(IGNORED)


def _repeats(player: Player, wide: bool) -> bool:
    """Whether it draws from a generator that is in the same state after `reset` for two seeds.

    It may draw a fixed layout so in `reset`, provided that something else follows the seed.
    """
    one, other = (_uses(player, Job(seed, wide, STEPS // 8, case=0)) for seed in (1, 2))
    constant = {use for state in one.keys() & other.keys() for use in (one[state], other[state])}
    follows = any(one[state] for state in one.keys() - other.keys())
    return "step" in constant or ("reset" in constant and not follows)


def _uses(player: Player, job: Job) -> dict[bytes, str | None]:
    """For each generator's state after `reset`: whether it is drawn from in a "step" or "reset"."""
    plan, made, make = player.recipe.at_random(), list[Any](), np.random.default_rng
    begun: list[tuple[Any, bytes, bool]] = []

    def noting(*arguments: Any, **options: Any) -> Any:
        made.append(make(*arguments, **options))
        return made[-1]

    def note(generators: list[Any]) -> None:
        ours = [g for g in player.generators.own if isinstance(g, np.random.Generator)]
        begun.extend((g, _state(g), g not in ours and _has_drawn(g)) for g in generators)
        made.clear()

    def before_step() -> None:
        if not begun:
            note([*Generators((player.env, player.recipe.restart)), *made])

    with player.borrowed(plan), mock.patch.object(np.random, "default_rng", noting):
        player.episode(WatchedAgent(plan, before_step), job, job.most)
        note(made)
        return {
            old: "step" if _state(g) != old else "reset" if drawn else None
            for g, old, drawn in begun
        }


def _state(generator: Any) -> bytes:
    return pickle.dumps(state_of(generator))


def _has_drawn(generator: Any) -> bool:
    """Since it was seeded."""
    if isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        return _state(generator) != _state(np.random.Generator(type(bits)(bits.seed_seq)))
    state = state_of(generator)  # A Mersenne Twister is seeded at the end of its buffer.
    return isinstance(state, tuple) and (state[1][-1] if len(state) == 3 else state[2]) != 624
