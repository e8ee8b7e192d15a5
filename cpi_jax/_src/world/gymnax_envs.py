"""gymnax environments, as problems."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError, import_extra, warn_of_no_effect
from cpi_jax._src.base.freeze import Frozen, trace
from cpi_jax._src.base.noise import Noise
from cpi_jax._src.base.pytree import is_traced
from cpi_jax._src.world.problem import Problem

TIME_LIMIT = "max_steps_in_episode"


class _Task(NamedTuple):
    """The reward range by default, and from the parameters the box of states to restart in."""

    reward_range: tuple[float, float]
    box: Callable[[Any], dict[str, tuple[float, float]]] | None


def _either_way(**limits: float) -> dict[str, tuple[float, float]]:
    return {name: (-limit, limit) for name, limit in limits.items()}


def pendulum_range(max_speed: float = 8.0, max_torque: float = 2.0) -> Any:
    """It starts at a speed of up to 1, whatever its limit."""
    cost = math.pi**2 + 0.1 * max(max_speed**2, 1) + 0.001 * max_torque**2
    return (-math.ceil(100 * cost * (1 + 1e-6)) / 100, 0.0) if math.isfinite(cost) else None


CLASSIC_CONTROL = {
    "MountainCar-v0": _Task(
        (-1.0, 0.0),
        lambda p: (
            {"position": (p.min_position, min(p.goal_position, p.max_position))}
            | _either_way(velocity=p.max_speed)
        ),
    ),
    "CartPole-v1": _Task(
        (0.0, 1.0),
        lambda p: _either_way(
            x=p.x_threshold, x_dot=1.0, theta=p.theta_threshold_radians, theta_dot=1.0
        ),
    ),
    "Acrobot-v1": _Task(
        (-1.0, 0.0),
        lambda p: _either_way(
            joint_angle1=math.pi / 2,
            joint_angle2=math.pi,
            velocity_1=min(3.0, p.max_vel_1),
            velocity_2=min(6.0, p.max_vel_2),
        ),
    ),
    "Pendulum-v1": _Task(pendulum_range(), None),
}


def from_gymnax(
    name: Any,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    reward_range: tuple[float, float] | None = None,
    **options: Any,
) -> Problem:
    """A gymnax environment, as a problem whose state is the pair (gymnax state, observation).

    MountainCar, CartPole and Acrobot restart uniformly in a wide box of states. Others restart
    where they start; see `visited_restarts` for wider ones.

    Args:
        name: an id, an environment with any wrappers, or the pair that `gymnax.make` returns.
        discount, horizon: what counts. Without a discount below 1, whole episodes count by
            default. The time limit also ends every episode, except in the three above and Pendulum,
            where it does so only if you give `max_steps_in_episode`.
        reward_range: known for those four. Without one, evidence is floored.
        options: parameters to replace. With an id, others go to the environment's constructor.

    Returns:
        A problem whose policies see the observation.
    """
    env, usual, changes = _made(name, options)
    settings, title = _replaced(env, usual, changes), getattr(env, "name", type(env).__name__)
    base = import_extra("gymnax").environments.environment.Environment
    is_wrapped = any(getattr(type(env), n, None) is not getattr(base, n) for n in ("step", "reset"))
    is_shipped = type(env).__module__.startswith("gymnax.") and not is_wrapped
    task = CLASSIC_CONTROL.get(title) if is_shipped else None
    if task and reward_range is None:
        reward_range = task.reward_range
        if title == "Pendulum-v1":
            reward_range = pendulum_range(float(settings.max_speed), float(settings.max_torque))
    limit = int(settings.max_steps_in_episode)
    limited = (
        task is None or TIME_LIMIT in changes or limit != env.default_params.max_steps_in_episode
    )
    by_limit = horizon is None and discount in (None, 1)
    actions = env.action_space(settings)
    ends = None
    if not hasattr(actions, "n"):
        ends = [np.broadcast_to(end, actions.shape or 1) for end in (actions.low, actions.high)]
    box = task.box(settings) if task and task.box else {}

    def reset(key: jax.Array, settings: Any = settings) -> tuple[Any, Any]:
        observation, state = (env.reset if is_wrapped else env.reset_env)(key, settings)
        return state, observation

    def raw_step(key: jax.Array, state: Any, action: jax.Array, settings: Any = settings) -> Any:
        action = action if ends is None else action.reshape(actions.shape)
        if is_wrapped:  # Its own `step` applies the time limit, and resets at the end.
            observation, inner, reward, *flags, _ = env.step(key, state[0], action, settings)
            return (inner, observation), jnp.reshape(reward, ()), jnp.array(flags).any()
        observation, inner, reward, terminated, _ = env.step_env(key, state[0], action, settings)
        terminated = jnp.reshape(terminated, ()) != 0
        terminated = terminated | env.is_truncated(inner, settings) if limited else terminated
        return (inner, observation), jnp.reshape(reward, ()), terminated

    # Some environments reset to Python numbers of another type than their steps produce.
    key, action = jax.random.key(0), jnp.int32(0) if ends is None else jnp.float32(ends[0])
    like = trace(title, lambda: raw_step(key, reset(key), action)[0])

    def program(given: dict[str, Any]) -> bytes:
        made = _replaced(env, usual, given)
        return Frozen(lambda k, a: raw_step(k, reset(k, made), a, made), (key, action)).digest

    for option in changes:
        others = {other: changes[other] for other in changes if other != option}
        differs = not np.array_equal(changes[option], getattr(usual, option))
        if differs and program(others) == program(changes):
            warn_of_no_effect(option, f"the steps of {title} never read it")

    def conformed(state: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype).reshape(b.shape), state, like)

    def start(key: jax.Array) -> Any:
        return conformed(reset(key))

    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        state, reward, terminated = raw_step(key, state, action)
        return conformed(state), reward, terminated

    def restart(key: jax.Array) -> Any:
        low, high = jnp.array(list(box.values()), jnp.float32).T
        point = jax.random.uniform(key, low.shape, low.dtype, low, high)
        state = reset(key)[0].replace(**dict(zip(box, point, strict=True)))
        return conformed((state, env.observe(key, state, None, settings)))

    problem = Problem(
        step=step,
        restart=restart if box else start,
        start=start,
        observe=lambda state: state[1],
        num_actions=0 if ends else int(actions.n),
        action_range=ends,
        reward_range=reward_range,
        discount=discount,  # type: ignore[arg-type]
        horizon=limit if by_limit else horizon,
        time_limit=limit if by_limit else None,
    )
    if is_wrapped and by_limit and not _ends_within(problem, limit):
        raise InputError(
            f"Under its wrappers, an episode outlasts the time limit of {limit:,} steps. Give the "
            "horizon that counts."
        )
    return problem


def _ends_within(problem: Problem, limit: int) -> bool:
    """Whether some episodes all do, under random actions."""

    def ends(noise: Noise) -> jax.Array:
        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            now, mask = noise.after(carry[2]), jnp.ones(problem.space.mask_size, bool)
            state, _, over = problem.transition(now, carry[0], problem.space.uniform(now, mask))
            return state, over, carry[2] + 1

        start = problem.draw_start(noise), jnp.array(False), jnp.int32(0)
        return jax.lax.while_loop(lambda now: ~now[1] & (now[2] < limit), step, start)[1]

    found = jax.jit(jax.vmap(ends))(Noise.of(jax.random.key(0), jnp.arange(32)))
    return is_traced(found) or bool(found.all())


def _made(given: Any, options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The environment, its parameters, and those of the options that replace a parameter."""
    gymnax = import_extra("gymnax")
    try:
        env, usual = given if isinstance(given, tuple) else (given, None)
        env = gymnax.make(given)[0] if isinstance(given, str) else env
        if not hasattr(env, "step_env"):
            raise TypeError("it is no id, environment or wrapper")
        fields = {field.name for field in dataclasses.fields(usual or env.default_params)}
        if sizes := {option: options[option] for option in options.keys() - fields}:
            if not isinstance(given, str):
                raise TypeError(f"{min(sizes)} is not among its parameters")
            env = gymnax.make(given, **sizes)[0]
    except (TypeError, ValueError, OSError) as error:
        raise InputError(f"gymnax cannot make {given!r}: {error}") from error
    changes = {option: value for option, value in options.items() if option in fields}
    for option, value in changes.items():
        if isinstance(value, str):
            raise InputError(f"The parameter {option} must be a number, not {value!r}.")
    return env, usual or env.default_params, changes


def _replaced(env: Any, usual: Any, changes: dict[str, Any]) -> Any:
    """gymnax stores two products of CartPole's parameters, and never brings them up to date."""
    new = usual.replace(**changes)
    if getattr(env, "name", None) == "CartPole-v1" and changes.keys() & {
        "masscart",
        "masspole",
        "length",
    }:
        derived = {
            "total_mass": new.masscart + new.masspole,
            "polemass_length": new.masspole * new.length,
        }
        new = new.replace(**derived | changes)
    return new
