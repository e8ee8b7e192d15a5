"""Any Gymnasium environment: as the table that it publishes, or else as it runs."""

import copy
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from cpi_jax._src.base.errors import InputError, import_extra
from cpi_jax._src.world.build import Listing, Outcomes
from cpi_jax._src.world.gymnax_envs import CLASSIC_CONTROL
from cpi_jax._src.world.host.copies import Restart, fresh_copy, time_limit, wrappers_of
from cpi_jax._src.world.host.environment import Environment
from cpi_jax._src.world.host.examination import examine
from cpi_jax._src.world.host.pool import Pool
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP

KNOWN_RANGES = {name: task.reward_range for name, task in CLASSIC_CONTROL.items()}
HARMLESS = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"}
HARMLESS |= {"RenderCollection", "HumanRendering"}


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
    **options: Any,
) -> Any:
    """A problem from an environment's id, a function that makes one, or one to copy.

    One that publishes its table is read as a `TabularMDP`, unless a wrapper changes it or you give
    a range or a restart. A table's time limit counts only if there is no discount.

    Args:
        env: such as "CartPole-v1".
        horizon: default: the environment's time limit. None for no limit.
        discount, average, costs, reward_range, return_range: as for a `Problem`. Classic control
            has known ranges. Without one, evidence is floored.
        restart: `(env, seed) -> (observation, info)`, which begins an episode from μ. Default: the
            environment's own `reset`, which is always D.
        options: for `gymnasium.make`, with an id.

    Returns:
        A problem for `solve`, `certify`, `evaluate` and `sweep`.
    """
    make = _maker(env, options)
    first = fresh_copy(make) if not is_environment(env) else env
    if not is_environment(first):
        raise InputError(f"Expected a gymnasium.Env, not {type(first).__name__}.")
    changing = [each for each in wrappers_of(first) if type(each).__name__ not in HARMLESS]
    limit = time_limit(first)
    tabular = _publishes_table(first) and not (costs or reward_range or return_range or restart)
    if tabular and (not changing or (is_environment(env) and _only_watch(changing))):
        if horizon == "limit":
            horizon = limit if discount is None and not average else None
        return _as_table(first, discount, horizon, average)

    if reward_range is None and not (changing or costs) and isinstance(env, str) and not options:
        reward_range = KNOWN_RANGES.get(env)
    if is_environment(env):  # Copies are made as they are needed, but of the object as it is now.
        make = functools.partial(_copied, make())
    found = examine(make, restart)
    for remark in found.remarks:
        warnings.warn(remark, stacklevel=2)
    if horizon == "limit":
        horizon = None if average else min(filter(None, (limit, found.truncates_at)), default=None)
    terms: dict[str, Any] = {"discount": discount, "horizon": horizon, "average": average}
    return Environment(
        pool=Pool(found.recipe, found.self_contained),
        findings=found,
        num_actions=found.recipe.num_actions,
        action_range=found.box,
        costs=costs,
        reward_range=reward_range,
        return_range=return_range,
        **terms,
    )


def is_environment(thing: Any) -> bool:
    return "gymnasium" in sys.modules and isinstance(thing, sys.modules["gymnasium"].Env)


def _maker(env: Any, options: dict[str, Any]) -> Callable[[], Any]:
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
    if is_environment(env):
        return functools.partial(_copied, env)
    if not callable(env):
        raise InputError(f"Expected an id, a function or a gymnasium.Env, not {env!r}.")
    return env


def _registered(name: str, options: dict[str, Any]) -> Any:
    try:
        return import_extra("gymnasium").make(name, **options)
    except Exception as error:
        raise InputError(f"Gymnasium cannot make {name!r}: {error}") from error


def _copied(env: Any) -> Any:
    if isinstance(env.unwrapped, import_extra("gymnasium").utils.EzPickle):
        raise InputError(
            f"A copy of {type(env.unwrapped).__name__} would lose any change made to it. Give its "
            "id, or a function that makes it."
        )
    return copy.deepcopy(env)


def _only_watch(wrappers: list[Any]) -> bool:
    """Whether to keep the table of an object whose wrappers are not known to change it."""
    gymnasium = import_extra("gymnasium")
    kinds = gymnasium.RewardWrapper, gymnasium.ObservationWrapper, gymnasium.ActionWrapper
    if any(isinstance(each, kinds) for each in wrappers):
        return False
    names = ", ".join(type(each).__name__ for each in wrappers)
    warnings.warn(
        f"The table leaves out whatever {names} does. To run the wrappers too, give a function "
        "that makes the environment.",
        stacklevel=3,
    )
    return True


def _as_table(env: Any, discount: float | None, steps: Any, average: bool) -> MDP:
    if average and discount is not None:
        raise InputError("An average has no discount: learning chooses its own.")
    if discount is None and steps is None and not average:
        raise InputError("Say what counts: a discount, a horizon or average=True.")
    table = _published_table(env, 1.0 if discount is None else discount).with_horizon(steps)
    return table.with_average() if average else table


def _publishes_table(env: Any) -> bool:
    """Taxi's fickle passenger acts in `step`, and is missing from its table."""
    core = env.unwrapped
    whole = not getattr(core, "fickle_passenger", False)
    return hasattr(core, "P") and hasattr(core, "initial_state_distrib") and whole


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
