"""MODEL, as it is written on the command line and in a sweep's spec."""

import functools
import inspect
import json
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpi_jax._src.app.formats.gymnasium_envs import from_gymnasium
from cpi_jax._src.app.formats.labels import Positions
from cpi_jax._src.app.formats.models import read_listing
from cpi_jax._src.app.formats.python_source import describe_failure, import_name, is_python_source
from cpi_jax._src.app.formats.state_tables import read_weights
from cpi_jax._src.app.formats.text import naming
from cpi_jax._src.base.errors import InputError, check_choice
from cpi_jax._src.base.reach import is_environment
from cpi_jax._src.catalog.chains import serial_chain, warehouse
from cpi_jax._src.catalog.inventory import lost_sales, zipkin
from cpi_jax._src.catalog.queues import criss_cross, six_class
from cpi_jax._src.catalog.supply import dual_sourcing, perishable
from cpi_jax._src.catalog.tables import chain, corridor, garnet, two_state
from cpi_jax._src.world.gymnax_envs import from_gymnax
from cpi_jax._src.world.jumanji_envs import from_jumanji
from cpi_jax._src.world.mdp import MDP, START_SHARES
from cpi_jax._src.world.table import TabularMDP, require_table

BUILT_IN: dict[str, Callable[..., MDP]] = {
    "chain": chain,
    "two-state": two_state,
    "garnet": garnet,
    "corridor": corridor,
    "lost-sales": lost_sales,
    "zipkin": zipkin,
    "perishable": perishable,
    "dual-sourcing": dual_sourcing,
    "criss-cross": criss_cross,
    "six-class": six_class,
    "serial-chain": serial_chain,
    "warehouse": warehouse,
}
ADAPTERS: dict[str, Callable[..., MDP]] = {"gymnax": from_gymnax, "jumanji": from_jumanji}
OWN = "own"  # The restarts that the model has in Python too.
STAND_IN = 0.99
RANGE = "reward_min", "reward_max"
OF_ENVIRONMENTS = *RANGE, "costs", "independent"
SWITCHES = {"yes": "true", "on": "true", "no": "false", "off": "false", "none": "null"}


class Model(NamedTuple):
    """A problem as its source gives it.

    Attributes:
        has_discount: false if its discount is a stand-in.
        time_limit: the horizon, if nothing else says what counts.
    """

    name: str
    problem: MDP
    has_discount: bool = True
    time_limit: int | None = None

    def at(
        self,
        discount: float | None,
        horizon: int | None = None,
        average: bool | None = None,
        warm_up: int | None = None,
        window: int | None = None,
        floored: bool | None = None,
        memory: int | None = None,
    ) -> MDP:
        """The problem, with whichever of these are given in place of its own."""
        problem = self.problem
        if average and discount is not None:
            raise InputError("An average has no discount: learning chooses its own.")
        problem = problem.with_horizon(None) if average and problem.on_host else problem
        limit = (
            self.time_limit if horizon is None and discount in (None, 1) and not average else None
        )
        if discount is None and not self.has_discount:
            if horizon is None and limit is None and not average:
                raise InputError(
                    f"{self.name} has no discount of its own. Give one, such as --discount 0.99, "
                    "or a --horizon, or --average."
                )
            discount = 1.0
        if discount is not None and (discount != problem.discount or problem.average):
            problem = problem.with_discount(discount)
        if average or problem.average:
            problem = problem.with_average(warm_up=warm_up, window=window)
        elif (warm_up, window) != (None, None):
            raise InputError("A warm-up and a window are for an average. Add --average.")
        problem = problem if horizon is None else problem.with_horizon(horizon)
        problem = problem if limit is None else problem.with_time_limit(limit)
        problem = problem if memory is None else problem.with_memory(memory)
        if getattr(self.problem, "return_range", None) is not getattr(
            problem, "return_range", None
        ):
            warnings.warn(
                f"return_range was declared for discount {self.problem.discount} and the model's "
                "own steps, so is not used.",
                stacklevel=1,
            )
        return problem.with_floored_evidence() if floored else problem


def named_model(text: str, seed: int | None = None, folder: Path | None = None) -> Model:
    """The model that `text` stands for, with `seed` as one more option."""
    source, options = _split_options(locate(text, folder))
    if "discount" in options:
        raise InputError("Give the discount with --discount, not as an option of the model.")
    if seed is not None and "seed" in options:
        raise InputError(f"{text} has a seed already. Take it out, or leave out model_seeds.")
    options |= {} if seed is None else {"seed": seed}
    source = locate(source, folder)
    family, _, name = source.partition(":")
    if is_python_source(source):
        return _from_python(text, source, options)
    if family.replace("_", "-") in BUILT_IN:
        if name:
            raise InputError(
                f"Options are written as name=value, not {name!r}. See `cpi-jax list`."
            )
        make = BUILT_IN[family.replace("_", "-")]
        _check_options(family, options, make)
        return Model(text, make(**options))
    if family == "gymnasium":
        return _from_environment(text, name, _with_range(options))
    if family in ADAPTERS:
        if "horizon" in options:
            raise InputError("Give the horizon with --horizon, not as an option of the model.")
        made = ADAPTERS[family](name, discount=1.0, **_with_range(options))
        return Model(text, made.with_horizon(None).with_discount(STAND_IN), False, made.horizon)
    if not (Path(source).exists() or Path(source).suffix):
        if re.fullmatch(r"\w+-v\d+", source):
            raise InputError(f"Name its library too: gymnasium:{source} or gymnax:{source}.")
        check_choice(
            "model",
            family,
            [*BUILT_IN, "gymnasium:NAME", "gymnax:NAME", "jumanji:NAME", "FILE.csv"],
        )
    return Model(text, *_from_file(source, options))


def with_starts(
    problem: MDP, start: str | None, restart: str | float, folder: Path | None = None
) -> MDP:
    """`problem` with the start and restart distributions that these name."""
    if start is not None:
        table = require_table(problem, "Choosing the start")
        problem = table.with_distributions(start=_start_weights(table, start, folder))
    if restart == OWN:
        return problem
    if not isinstance(restart, str) or restart in START_SHARES:
        return problem.with_restart(restart)
    if not (Path(restart).suffix or os.path.isfile(restart)):
        check_choice("restart", restart, [OWN, *START_SHARES, "FILE.csv"])
    table = require_table(problem, "A file of restart weights")
    weights = read_weights(locate(restart, folder), table)
    return table.with_distributions(restart=weights).with_restart(0.0)


def names_given(model: str, restart: Any, start: str | None, init: str | None) -> dict[str, Any]:
    """What a result's settings record of how its problem was named."""
    return {"model": model, "restart": restart, "start": start, "init": init or "uniform"}


def locate(name: str, folder: Path | None) -> str:
    """A file's name, or FILE.py:FUNCTION, as found in `folder` if it is there."""
    file = name.rpartition(":")[0] if ".py:" in name else name
    if folder is None or not Path(file).suffix or not os.path.exists(folder / file):
        return name
    return str(folder / file) + name[len(file) :]


def _from_file(source: str, options: dict[str, Any]) -> tuple[MDP, bool]:
    with naming(Path(source)):
        listing = read_listing(Path(source), options)
        own = listing.discount
        return listing.build(STAND_IN if own is None else own), own is not None


def _start_weights(table: TabularMDP, start: str, folder: Path | None) -> np.ndarray:
    states, file = Positions("state", table.states), locate(start, folder)
    if not os.path.isfile(file):
        if states.find(start) is None and re.search(r"\.(csv|tsv|txt|npy|gz)$", start):
            raise InputError(f"There is no file {start}, and no state of that name.")
        return np.arange(table.num_states) == states.of(start)
    if states.find(start) is not None:
        raise InputError(f"{start!r} is both a state and a file. Rename the file.")
    return read_weights(file, table)


def option_names(make: Callable[..., MDP]) -> dict[str, Any]:
    """A model's options, with their defaults."""
    parameters = inspect.signature(make).parameters.values()
    return {
        p.name: p.default for p in parameters if p.default is not p.empty and p.name != "discount"
    }


def _split_options(spec: str) -> tuple[str, dict[str, Any]]:
    """`name:a=1,b=x` or `source,a=1,b=x` as the source and its options."""
    start = re.search(r"[:,]\s*\w+\s*=[^/\\]*$", spec)
    if start is None or Path(spec).is_file():
        return spec, {}
    options: dict[str, Any] = {}
    for item in spec[start.start() + 1 :].split(","):
        name, equals, text = (part.strip() for part in item.partition("="))
        if not equals or name in options:
            raise InputError(f"In {spec!r}, write each option once, as name=value, not {item!r}.")
        try:
            options[name] = json.loads(SWITCHES.get(text.lower(), text.lower()))
        except ValueError:
            options[name] = float(text) if re.fullmatch(r"[-+]?(\d+\.?|\.\d+)", text) else text
    return spec[: start.start()], options


def _check_options(model: str, options: dict[str, Any], make: Callable[..., MDP]) -> None:
    for name in options:
        check_choice(f"option of {model}", name, option_names(make))


def _with_range(options: dict[str, Any]) -> dict[str, Any]:
    """`reward_min` and `reward_max`, as one `reward_range`."""
    rest = {name: value for name, value in options.items() if name not in RANGE}
    return rest if rest == options else rest | {"reward_range": tuple(map(options.get, RANGE))}


def _from_environment(text: str, source: Any, options: dict[str, Any]) -> Model:
    problem = from_gymnasium(source, discount=STAND_IN, **options)
    if not (problem.horizon or (problem.on_host and problem.runner.findings.longest)):
        return Model(text, problem, False)
    return Model(text, problem.with_discount(1.0))


def _from_python(text: str, source: str, options: dict[str, Any]) -> Model:
    function = import_name(source)
    # A function may have such options of its own.
    shared = {name: options[name] for name in OF_ENVIRONMENTS if name in options}
    takes = inspect.signature(function).parameters if shared and callable(function) else {}
    rest = {name: value for name, value in shared.items() if name not in takes}
    takes_any = any(each.kind == each.VAR_KEYWORD for each in takes.values())
    own = {name: value for name, value in options.items() if takes_any or name not in rest}
    try:
        made = function(**own) if callable(function) and not is_environment(function) else function
    except Exception as error:
        raise InputError(describe_failure(error, Path(source.rpartition(":")[0]))) from error
    if is_environment(made):
        make = functools.partial(_made, os.path.abspath(source), own)
        return _from_environment(text, made if made is function else make, _with_range(rest))
    if not isinstance(made, MDP):
        raise InputError(
            f"{source} must return a cpi_jax.Problem or a gymnasium.Env, not {type(made).__name__}."
        )
    if own != options:
        raise InputError(f"{min(rest)} is for an environment. A problem states that itself.")
    return Model(text, made)


def _made(source: str, options: dict[str, Any]) -> Any:
    """By name, so that another process can make it too."""
    return import_name(source)(**options)
