"""Checks on a user's simulator, each with a message that says what to change."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.compiling import Program, Use
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.freeze import Frozen, Impure, Untraceable, freeze, frozen_in, trace
from cpi_jax._src.base.noise import Noise, freeze_keyed
from cpi_jax._src.base.pytree import Scalar, f32, i32, is_key, is_traced, numpy_for, select, take
from cpi_jax._src.world.mdp import MDP, Sample
from cpi_jax._src.world.precision import check_precision
from cpi_jax._src.world.spaces.space import Space

PROBE_EPISODES, SAMPLED_EPISODES, PROBE_STEPS = 256, 64, 32
FEW_REWARDS = 4  # With no more values than this, they may say too little to lead a learner.


def describe(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}" if hasattr(array, "shape") else repr(array)


def widened(low: Scalar, high: Scalar) -> tuple[jax.Array, jax.Array]:
    """A range with room for one float32 rounding at each end."""
    low, high = map(numpy_for(low, high).float32, (low, high))
    return low - abs(low) * 2.0**-23, high + abs(high) * 2.0**-23


def frozen_functions(
    step: Callable[..., Any],
    restart: Callable[..., Any],
    start: Callable[..., Any] | None,
    observe: Callable[..., Any] | None,
    action_mask: Callable[..., Any] | None,
    space: Space,
    scenario: tuple[Any, ...],
) -> dict[str, Frozen]:
    """Those that are given, by name, with their shapes and dtypes checked. Nothing is run."""
    with _pointing_to_environments():
        frozen = {"restart": freeze_keyed("restart", restart, *scenario)}
    state = frozen["restart"].gives
    if not jax.tree.leaves(state):
        raise InputError(f"`restart` must return a state with at least one array, not {state!r}.")
    if start is not None:
        frozen["start"] = freeze_keyed("start", start, *scenario)
        _check_same_state("start", frozen["start"].gives, state)

    with _pointing_to_environments():
        frozen["step"] = freeze_keyed("step", step, state, space.like)
    result = frozen["step"].gives
    if not isinstance(result, tuple | list) or len(result) not in (3, 4):
        found = f"{len(result)} values" if isinstance(result, tuple | list) else "one value"
        raise InputError(f"`step` must return (state, reward, terminated), but returns {found}.")
    successor, reward, terminated, *metrics = result
    _check_metrics(*metrics)
    _check_same_state("step", successor, state)
    if getattr(reward, "shape", None) != () or reward.dtype.kind == "c":
        raise InputError(f"`step` must return a real scalar reward, not {describe(reward)}.")
    if describe(terminated) != "bool[]":
        raise InputError(f"`terminated` must be a scalar bool, not {describe(terminated)}.")
    _check_keys(frozen)
    if scenario:
        _check_scenario_is_used(frozen)

    if observe is not None:
        frozen["observe"] = freeze("observe", observe, state)
    if action_mask is not None:
        frozen["action_mask"] = freeze("action_mask", action_mask, state)
        mask = trace("action_mask", flat_mask, frozen["action_mask"].gives)
        if describe(mask) != f"bool[{space.mask_size}]":
            raise InputError(
                f"`action_mask` must return bool[{space.mask_size}], not {describe(mask)}."
            )
    return frozen


def flat_mask(mask: Any) -> jax.Array:
    parts = mask if isinstance(mask, tuple | list) else [mask]
    return jnp.concatenate([jnp.ravel(jnp.asarray(part)) for part in parts])


def checked_rewards(problem: MDP, reward_range: tuple[Scalar, Scalar] | None) -> list[float]:
    """Of a short random walk, where any NaN, empty mask or stray reward is an error."""
    if (found := _probed(problem)) is None or is_traced(reward_range):
        return []
    live, broken, stuck, action, metrics, reward, _ = found
    if (live & broken).any():
        source = "`restart` or `start`" if broken[0].any() else "`step`"
        raise InputError(f"{source} gave a state or observation that holds NaN.")
    if (live & stuck).any():
        states = _probe(problem._replace(observe=None))[-1].observation
        state = jax.device_get(take(states, tuple(np.argwhere(live & stuck)[0])))
        raise InputError(
            f"`action_mask` allows no action in the state {state}, where the episode goes on. "
            "Allow one, or have `step` return terminated=True on the way there."
        )
    noun, reward = ("cost", 0 - reward) if problem.costs else ("reward", reward)
    for what, bad in {"a NaN": np.isnan(reward), "an infinite": np.isinf(reward)}.items():
        if (live & bad).any():
            raise InputError(f"`step` gave {what} {noun}, for action {action[live & bad][0]}.")
    for name, values in zip(problem.metrics, metrics[live].T, strict=True):
        if not np.isfinite(values).all():
            raise InputError(
                f"The metric {name!r} was NaN or infinite. For a ratio, give its two parts as "
                'metrics, and divide in `require`, as in "served / demand >= 0.95".'
            )
    check_precision(problem, _probe)
    low, high = (-np.inf, np.inf) if reward_range is None else widened(*reward_range)
    least, most = reward[live].min(), reward[live].max()
    if least < low or most > high:
        raise InputError(
            f"`step` gave {noun}s from {least:.7g} to {most:.7g}, outside reward_range="
            f"{reward_range}. Widen the range so that it holds every possible {noun}."
        )
    return reward[live].tolist()


def are_dense(rewards: list[float], reward_range: Any, costs: bool) -> bool:
    """Whether a random walk's `rewards` vary, or mostly are already as high as any can be."""
    if len(set(rewards)) > FEW_REWARDS:
        return True
    if not rewards or costs or reward_range is None:
        return False
    return bool(0 < np.float32(reward_range[1]) <= np.median(rewards))


def samples_of(problem: MDP) -> list[Sample] | None:
    """Some episodes under random actions, the first from a start; None if they are traced."""
    if problem.on_host:
        return problem.samples()  # type: ignore[attr-defined]
    if (found := _probed(problem)) is None:
        return None
    live, _, _, actions, metrics, rewards, views = found

    def sample(lane: int) -> Sample:
        steps = np.flatnonzero(live[:, lane])
        seen = [take((views.observation, views.mask), (step, lane)) for step in steps]
        flat = actions[steps, lane].reshape(len(steps), -1)
        return Sample(seen, flat, rewards[steps, lane], metrics[steps, lane])

    return list(map(sample, range(SAMPLED_EPISODES)))


@contextlib.contextmanager
def _pointing_to_environments() -> Iterator[None]:
    try:
        yield
    except (Impure, Untraceable) as error:
        raise type(error)(
            f"{error} To run plain Python, NumPy or SimPy as it is, wrap it as a Gymnasium "
            "environment, and give that to `from_gymnasium`."
        ) from error.__cause__


def _probed(problem: MDP) -> tuple[Any, ...] | None:
    """`_probe` in NumPy, even under a user's `jit`; or None if the problem itself is traced."""
    if is_traced((problem, [code.tracers for code in frozen_in(problem)])):
        return None
    bare = problem._replace(memory=0, _dense=False, _requirements=())  # So one program serves.
    with jax.core.eval_context():
        return jax.device_get(_probing(bare))


def _probe(problem: MDP) -> tuple[Any, ...]:
    space, count = problem.space, PROBE_EPISODES

    def episode(noise: Noise, from_start: jax.Array) -> tuple[Any, ...]:
        def step(carry: tuple[Any, jax.Array], time: jax.Array) -> Any:
            state, live = carry
            now, view = noise.after(time), problem.view(state)
            action, stuck = space.uniform(now, view.mask), ~space.allows_any(view.mask)
            successor, reward, ended, metrics = problem.measured(now, state, action)
            leaves = jax.tree.leaves((state, view.observation))
            floats = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)]
            broken = jnp.array([False, *(jnp.isnan(leaf).any() for leaf in floats)]).any()
            metrics = f32([]) if metrics is None else metrics
            going = live & ~ended & (time + 1 != (problem.horizon or 0))
            return (successor, going), (live, broken, stuck, action, metrics, reward, view)

        state = select(from_start, problem.draw_start(noise), problem.draw_wide(noise))
        return jax.lax.scan(step, (state, jnp.array(True)), i32(jnp.arange(PROBE_STEPS)))[1]

    noise = Noise.of(jax.random.key(0), jnp.arange(count))
    return jax.vmap(episode, out_axes=1)(noise, jnp.arange(count) % 4 == 0)


@functools.partial(Program, use=Use.ONCE)
def _probing(problem: MDP) -> tuple[Any, ...]:
    *steps, views = _probe(problem)
    return *steps, jax.tree.map(lambda leaf: leaf[:, :SAMPLED_EPISODES], views)


def _check_keys(frozen: dict[str, Frozen]) -> None:
    """A function that draws must use its own key, or one that the state has from such a key."""

    def key_like(leaf: Any) -> bool:
        return is_key(leaf) or leaf.dtype == np.uint32

    for name, function in frozen.items():
        draws, used = function.needs(lambda leaf: not key_like(leaf))
        keyed = any(map(key_like, used))
        if draws and keyed and name == "step" and not _uses_own_key(function):
            keyed = all(map(_uses_own_key, (f for f in frozen.values() if f is not function)))
        if draws and not keyed:
            raise InputError(
                f"`{name}` draws random numbers only from a constant key, so every result would be "
                "about that one draw. Draw from the key that it is given. If the draw is meant "
                "to be fixed, make it once, outside the function, and use the array inside."
            )


def _check_metrics(metrics: Any = MappingProxyType({})) -> None:
    if not (isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)):
        raise InputError(
            "`step` must return (state, reward, terminated), and any fourth value must be a dict "
            f'of metrics such as {{"served": served}}, not {describe(metrics)}.'
        )
    for name, value in metrics.items():
        if getattr(value, "shape", None) != () or value.dtype.kind == "c":
            raise InputError(f"The metric {name!r} must be one real number, not {describe(value)}.")


def _check_scenario_is_used(frozen: dict[str, Frozen]) -> None:
    for name in sorted(frozen.keys() - {"step"}):
        key, used = frozen[name].takes[0], frozen[name].needs(lambda leaf: True)[1]
        if all(leaf is key for leaf in used):
            raise InputError(
                f"`{name}` does not use its scenario, so nothing would be held out. Put the "
                "scenario into the state that it returns, and have `step` read it there."
            )


def _uses_own_key(function: Frozen) -> bool:
    return any(leaf is function.takes[0] for leaf in function.needs(lambda leaf: True)[1])


def _check_same_state(name: str, found: Any, expected: Any) -> None:
    structures: list[Any] = [jax.tree.structure(found), jax.tree.structure(expected)]
    if structures[0] != structures[1]:
        raise InputError(
            f"`{name}` returns a state of structure {structures[0]}, but `restart` "
            f"returns {structures[1]}. Make them the same."
        )
    pairs = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True)
    for (path, leaf), wanted in pairs:
        if describe(leaf) != describe(wanted):
            raise InputError(
                f"`{name}` returns state{jax.tree_util.keystr(path)} as {describe(leaf)}, but "
                f"`restart` returns {describe(wanted)}. Give both the same shape and dtype."
            )
