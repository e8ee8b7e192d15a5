"""Any Gymnasium environment: as the table that it publishes, or else as it runs."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cpi_jax._src.base.errors import InputError, import_extra
from cpi_jax._src.base.reach import Generators, is_environment
from cpi_jax._src.base.scenarios import split_of
from cpi_jax._src.world.build import Listing, Outcomes
from cpi_jax._src.world.gymnax_envs import pendulum_range
from cpi_jax._src.world.host.environment import NO_LONG_RUN, Environment
from cpi_jax._src.world.host.examination import examine, time_limit
from cpi_jax._src.world.host.gymnasium_spaces import layout_of, mask_convention
from cpi_jax._src.world.host.metering import Metering
from cpi_jax._src.world.host.player import Recipe, Restart
from cpi_jax._src.world.host.replay import layers_of
from cpi_jax._src.world.host.runner import Runner
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.scenarios import check_options
from cpi_jax._src.world.spaces.product import space_for
from cpi_jax._src.world.table import TabularMDP

KNOWN_RANGES: dict[str, Callable[[Any], tuple[float, float] | None]] = {
    "CartPoleEnv": lambda env: (-1.0, 0.0) if env._sutton_barto_reward else (0.0, 1.0),
    "MountainCarEnv": lambda env: (-1.0, 0.0),
    "AcrobotEnv": lambda env: (-1.0, 0.0),
    "PendulumEnv": lambda env: pendulum_range(float(env.max_speed), float(env.max_torque)),
}
WATCHING = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"}
WATCHING |= {"RenderCollection", "HumanRendering"}


def from_gymnasium(
    env: Any,
    *,
    discount: float | None = None,
    horizon: int | str | None = "limit",
    average: bool = False,
    costs: bool = False,
    reward_range: tuple[float, float] | None = None,
    return_range: tuple[float, float] | None = None,
    restart: Restart | None = None,
    independent: bool = False,
    metrics: Any = None,
    scenarios: Sequence[Any] | None = None,
    held_out: float | None = None,
    **options: Any,
) -> Any:
    """A problem from an environment's id, a function that makes one, or the object itself.

    One whose steps only read the table that it publishes is a `TabularMDP`, unless you give a
    range, a restart, metrics or scenarios. With an id, a discount lifts a table's time limit.

    Args:
        env: such as "CartPole-v1".
        horizon: a number of steps, which policies then see. By default an episode lasts until the
            environment ends it. With an id, None or a longer horizon lifts the time limit.
        discount, average, costs, reward_range, return_range: as for a `Problem`. Classic control
            has known ranges. Without one, evidence is floored.
        restart: `(env, seed) -> (observation, info)`, which begins an episode from μ. Default: the
            environment's own `reset`, which is always D.
        independent: you vouch that episodes are independent, although no seed decides them.
        metrics: keys of each step's `info`, or a function of `(info)` or of `(env, info)` that
            returns a dict of numbers. They are summed like the reward.
        scenarios, held_out: a list of `options` for `reset`, and the share of them, from the end,
            that only the test sees. Default: a third. A `restart` gets one as a third argument.
        options: for `gymnasium.make`, with an id.

    Returns:
        A problem for `solve`, `certify`, `evaluate` and `sweep`.
    """
    make, metering = _maker(env, options), Metering.of(metrics)
    if not isinstance(scenarios, list | tuple | None):
        raise InputError(f"scenarios must be a list of options for `reset`, not {scenarios!r}.")
    split = split_of(None if scenarios is None else len(scenarios), held_out)
    check_options(scenarios or ())
    is_restated = costs or reward_range or return_range or restart or metering.is_used or split
    with Generators().kept(), contextlib.ExitStack() as stack:
        first, second = (make(), make()) if make else (env, env)
        if not is_environment(first):
            raise InputError(f"Expected a gymnasium.Env, not {type(first).__name__}.")
        if first.unwrapped is second.unwrapped:
            make = None
        for each in (first, second) if make else ():
            stack.callback(each.close)
        if _is_its_table(first) and not is_restated:
            is_registered = isinstance(env, str) and "max_episode_steps" not in options
            return _as_table(first, discount, horizon, average, may_lift=is_registered)
        if reward_range is None and not costs and _is_as_shipped(first):
            reward_range = KNOWN_RANGES.get(type(first.unwrapped).__name__, lambda _: None)(
                first.unwrapped
            )
        ways = layout_of(first), mask_convention(first), independent, metering
        recipe = Recipe(
            make,
            None if make else first,
            restart,
            *ways,
            copy.deepcopy(tuple(scenarios or ())),
            split,
        )

    by_limit = horizon == "limit"
    found = examine(recipe, must_end=discount is None and not average and (by_limit or not horizon))
    limit = found.limit if by_limit and not average else None
    lifted = _maker(env, options | {"max_episode_steps": -1}) if isinstance(env, str) else None
    problem = Environment(
        _runner=Runner(found, lifted),
        num_actions=(space := space_for(recipe.layout.slots)).count or space,
        discount=discount,  # type: ignore[arg-type]
        horizon=limit if by_limit else horizon,  # type: ignore[arg-type]
        time_limit=limit,
        average=average,
        costs=costs,
        reward_range=reward_range,
        return_range=return_range,
    )
    if problem.open_ended:
        problem.require_samplable()
    return problem


def _maker(env: Any, options: dict[str, Any]) -> Callable[[], Any] | None:
    import_extra("gymnasium")
    for option, value in options.items():
        if option.startswith(("is_", "fickle_passenger")) and value not in (True, False):
            raise InputError(f"{option} must be true or false, not {value!r}.")
    if isinstance(env, str):
        return functools.partial(_registered, env, options)
    if options:
        raise InputError(
            f"from_gymnasium has no option {min(options)!r}. Options that it does not know go to "
            "`gymnasium.make`, so they need the environment's id."
        )
    if not (is_environment(env) or callable(env)):
        raise InputError(f"Expected an id, a function or a gymnasium.Env, not {env!r}.")
    return None if is_environment(env) else env


def _registered(name: str, options: dict[str, Any]) -> Any:
    try:
        return import_extra("gymnasium").make(name, **options)
    except Exception as error:
        raise InputError(f"Gymnasium cannot make {name!r}: {error}") from error


def _is_as_shipped(env: Any) -> bool:
    """Whether it is one of Gymnasium's own, in wrappers that change nothing."""
    *wrappers, core = layers = list(layers_of(env))
    return (
        all(type(each).__module__.startswith("gymnasium.") for each in layers)
        and all(type(each).__name__ in WATCHING for each in wrappers)
        and not any(callable(x) for each in layers for n, x in vars(each).items() if n != "env")
        and type(core).step.__module__.startswith("gymnasium.")
    )


def _is_its_table(env: Any) -> bool:
    """Whether it steps and resets by the code of Gymnasium's toy text, which only reads a table.

    Taxi's fickle passenger acts in `step`, and is missing from its table.
    """
    *wrappers, core = layers_of(env)
    methods = (getattr(getattr(core, name), "__module__", "") for name in ("step", "reset"))
    return (
        hasattr(core, "P")
        and all(module.startswith("gymnasium.envs.toy_text") for module in methods)
        and all(map(_only_watches, wrappers))
        and not getattr(core, "fickle_passenger", False)
    )


def _only_watches(wrapper: Any) -> bool:
    shipped = type(wrapper).__module__.startswith("gymnasium.") and "step" not in vars(wrapper)
    return shipped and type(wrapper).__name__ in WATCHING


def _as_table(env: Any, discount: float | None, horizon: Any, average: bool, may_lift: bool) -> MDP:
    if average and discount is not None:
        raise InputError("An average has no discount: learning chooses its own.")
    table, limit = _published_table(env, 1.0 if discount is None else discount), time_limit(env)
    if limit and average and not may_lift:
        raise InputError(NO_LONG_RUN.format(limit))
    if horizon == "limit":
        lifts = may_lift and (discount is not None or average)
        table = table.with_time_limit(None if lifts else limit)
    elif limit and not may_lift and (horizon is None or horizon > limit):
        table = table.with_time_limit(limit)
    else:
        table = table.with_horizon(horizon)
    table = table._replace(_lifted_limit=limit or 0)
    if discount is None and table.horizon is None and not average:
        raise InputError("Say what counts: a discount, a horizon or average=True.")
    return table.with_average() if average else table


def _published_table(env: Any, discount: float) -> TabularMDP:
    """A toy-text environment's table. Time limits and other wrappers are not part of it."""
    core = env.unwrapped
    first_state, first_action = int(core.observation_space.start), int(core.action_space.start)
    rows = [
        (state - first_state, action - first_action, after - first_state, chance, reward, ended)
        for state, actions in core.P.items()
        for action, outcomes in actions.items()
        for chance, after, reward, ended in outcomes
    ]
    dtypes = int, int, int, float, float, bool
    outcomes = Outcomes(*map(np.array, zip(*rows, strict=True), dtypes))
    states, actions = (
        range(each.start, each.start + each.n)
        for each in (core.observation_space, core.action_space)
    )
    # Ending belongs to the transition: Taxi's last states have ordinary rows of their own.
    terminal = np.isin(np.arange(len(states)), outcomes.next_state[outcomes.terminated])
    start = core.initial_state_distrib
    return Listing(outcomes, states, actions, start=start, terminal=terminal).build(discount)
