"""A sweep's spec, and the runs that it stands for. docs/sweeps.md describes the keys."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cpi_jax._src.app.names.methods import defaults_of, method_class, named_method
from cpi_jax._src.app.names.models import OWN
from cpi_jax._src.app.runs.identity import described
from cpi_jax._src.base.count import LARGEST
from cpi_jax._src.base.errors import InputError, check_choice, check_count, check_number
from cpi_jax._src.world.mdp import START_SHARES

SpecLike = str | os.PathLike[str] | Mapping[str, Any]

MAX_RUNS = 1_000_000
TERMS = "horizon", "average", "warm_up", "window", "floored", "memory"
KEYS = (
    *("model", "model_seeds", "discount", "restart", "start", "init", "budget", "seeds", "methods"),
    *(*TERMS, "tune", "require"),
)


@dataclasses.dataclass(frozen=True)
class Task:
    """What a run is to solve, by name."""

    model: str
    model_seed: int | None
    discount: float | None
    restart: str | float
    start: str | None
    init: str | None
    horizon: int | None = None
    average: bool | None = None
    warm_up: int | None = None
    window: int | None = None
    floored: bool | None = None
    memory: int | None = None
    tune: str | None = None
    require: str | None = None

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in _given(vars(self)).items())


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """One setting of one method. `kind` is its name or its class."""

    label: str
    kind: Any
    options: dict[str, Any]

    @functools.cached_property
    def algorithm(self) -> Any:
        return named_method(self.kind, self.options)

    @functools.cached_property
    def axes(self) -> dict[str, Any]:
        return {name: _cell(value) for name, value in self.options.items()}

    @functools.cached_property
    def identity(self) -> list[Any]:
        # Leaving out defaults lets an axis be added later, through the value that was in use.
        usual = defaults_of(type(self.algorithm))
        changed = {k: v for k, v in self.axes.items() if k not in usual or v != _cell(usual[k])}
        whole = {k: int(v) for k, v in changed.items() if isinstance(v, float) and v.is_integer()}
        return [self.label, self.algorithm.name, changed | whole]


@dataclasses.dataclass(frozen=True)
class RunSpec:
    task: Task
    budget: int | None
    method: Method
    seed: int

    @functools.cached_property
    def id(self) -> str:
        """A hash of what the result depends on. The letter keeps it from being read as a number."""
        identity = [_given(vars(self.task)), self.budget, self.method.identity, self.seed]
        return "r" + hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:15]

    @property
    def axes(self) -> dict[str, Any]:
        """The columns that say which run this is."""
        task = _given(vars(self.task)) | {"discount": self.task.discount, "budget": self.budget}
        named = {"run_id": self.id, "method": self.method.label}
        return named | task | self.method.axes | {"seed": self.seed}


@dataclasses.dataclass(frozen=True)
class Spec:
    """The runs, the spec as JSON, the folder of its file and the objects that it names."""

    runs: list[RunSpec]
    written: dict[str, Any]
    folder: Path | None
    objects: dict[tuple[str, str], Any]


def read_spec(spec: SpecLike, restart: str = OWN) -> Spec:
    """Check a TOML file or a mapping, and list its runs, by default with `restart`."""
    folder = None if isinstance(spec, Mapping) else Path(spec).resolve().parent
    top = dict(spec) if isinstance(spec, Mapping) else _read_toml(Path(spec))
    groups = top.get("group", [{}])
    if not (isinstance(groups, list) and groups and all(isinstance(g, Mapping) for g in groups)):
        raise InputError("Write each group as [[group]], followed by its keys.")
    for key in top:
        check_choice("key", key, [*KEYS, "group"])
    for key in itertools.chain(*groups):
        check_choice("key of a group", key, KEYS)
    objects: dict[tuple[str, str], Any] = {}
    runs: dict[str, RunSpec] = {}
    labelled: set[Method] = set()
    for group in groups:
        for run in _grid({"restart": restart} | top | dict(group), objects, MAX_RUNS - len(runs)):
            runs.setdefault(run.id, run)
            labelled.add(run.method)
    kinds: dict[str, type] = {}
    for method in labelled:
        kind = type(method.algorithm)
        if not method.label.strip() or kinds.setdefault(method.label, kind) is not kind:
            raise InputError(f"Give each method a label of its own, not {method.label!r}.")
    return Spec(list(runs.values()), _written(top), folder, objects)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path} as TOML: {reason}") from None


def _grid(keys: dict[str, Any], objects: dict[Any, Any], room: int) -> Iterator[RunSpec]:
    for needed, example in {"model": 'model = "chain:n=50"', "methods": "[methods.cpi]"}.items():
        if needed not in keys:
            raise InputError(f"The spec has no {needed}. Add a line such as {example}")

    def axis(key: str, check: Any, default: Any = None) -> list[Any]:
        return _values(key, keys[key], check) if key in keys else [default]

    task_axes = [
        _names("model", keys["model"], objects),
        _seeds("model_seeds", keys["model_seeds"]) if "model_seeds" in keys else [None],
        axis("discount", lambda value: check_number("discount", value, 0, 1)),
        axis("restart", _restart),
        axis("start", str),
        _names("init", keys["init"], objects) if "init" in keys else [None],
        axis("horizon", functools.partial(check_count, "horizon")),
        axis("average", functools.partial(_switch, "average")),
        axis("warm_up", lambda value: check_count("warm_up", value, 0)),
        axis("window", functools.partial(check_count, "window")),
        axis("floored", functools.partial(_switch, "floored")),
        axis("memory", lambda value: check_count("memory", value, 0) or None),
        axis("tune", _bounds),
        axis("require", _requirements)
        if _is_axis(keys.get("require"))
        else [_requirements(keys.get("require", ""))],
    ]
    budgets = axis("budget", lambda value: check_count("budget", value, 1, LARGEST))
    methods, seeds = list(_methods(keys["methods"])), _seeds("seeds", keys.get("seeds", 1))
    _check_size(math.prod(map(len, [*task_axes, budgets, methods, seeds])), room)
    tasks = itertools.starmap(Task, itertools.product(*task_axes))
    return itertools.starmap(RunSpec, itertools.product(tasks, budgets, methods, seeds))


def _methods(methods: Any) -> Iterator[Method]:
    if isinstance(methods, str | list):
        methods = {name: {} for name in _values("methods", methods, str)}
    if not (isinstance(methods, Mapping) and methods):
        raise InputError("Write each method as [methods.NAME], followed by its options.")
    for label, options in methods.items():
        if not isinstance(options, Mapping):
            raise InputError(f"Write the method {label!r} as [methods.{label}], then its options.")
        options = dict(options)
        kind = options.pop("method", label)
        for key in sorted(options.keys() & set(KEYS) - defaults_of(method_class(kind)).keys()):
            raise InputError(f"{key} is not an option of {label}. Move it above every [table].")
        if isinstance(options.get("chooser"), Mapping):
            inner = options.pop("chooser").items()
            options |= {"chooser" if k == "name" else f"chooser.{k}": v for k, v in inner}
        axes = [_values(f"{name} of {label}", value) for name, value in options.items()]
        _check_size(math.prod(map(len, axes)), MAX_RUNS)
        for values in itertools.product(*axes):
            yield Method(str(label), kind, dict(zip(options, values, strict=True)))


def _values(key: str, given: Any, check: Any = lambda value: value) -> list[Any]:
    """One value or a list of them, as an axis."""
    given = given.tolist() if isinstance(given, np.ndarray) and given.ndim == 1 else given
    values = [check(value) for value in (given if isinstance(given, list | range) else [given])]
    cells = list(map(_cell, values))
    if len(set(cells)) < max(len(cells), 1):
        raise InputError(f"{key} must list at least one value, and each value once.")
    return values


def _seeds(key: str, given: Any) -> list[int]:
    if isinstance(given, list | range | np.ndarray):
        return _values(key, given, lambda seed: check_count(f"Each of {key}", seed, 0, 2**63 - 1))
    return list(range(check_count(key, given, 1, MAX_RUNS)))


def _switch(key: str, value: Any) -> bool | None:
    """False leaves the model as it is, so it names the same runs as no value."""
    if not isinstance(value, bool):
        raise InputError(f"{key} must be true or false, not {value!r}.")
    return value or None


def _bounds(value: Any) -> str | None:
    """Empty text tunes nothing, so that a sweep can compare runs with and without."""
    if not isinstance(value, str):
        raise InputError(f'tune must be text, such as "level=10:40 cap=0:9", not {value!r}.')
    return " ".join(value.split()) or None


def _is_axis(require: Any) -> bool:
    """A list of texts is one set of requirements, as in Python. A list of lists is several."""
    return isinstance(require, list) and any(isinstance(each, list) for each in require)


def _requirements(value: Any) -> str | None:
    texts = [value] if isinstance(value, str) else value
    if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        raise InputError(f'require must be a list such as ["overtime <= 4"], not {value!r}.')
    return "; ".join(texts) or None


def _restart(value: Any) -> str | float:
    if not isinstance(value, str):
        return check_number("A restart's share of start states", value, 0, 1)
    return value if Path(value).suffix else check_choice("restart", value, [OWN, *START_SHARES])


def _names(key: str, given: Any, objects: dict[Any, Any]) -> list[str]:
    """Names as on the command line, or from Python an object or a mapping of names to objects."""
    if not isinstance(given, str | list | Mapping | os.PathLike | int | float):
        given = {key: given}
    if isinstance(given, Mapping):
        for name, thing in given.items():
            if objects.setdefault((key, str(name)), thing) is not thing:
                raise InputError(f"Two groups give the name {name!r} to different {key}s.")
        return _values(key, list(given), str)

    def text(name: Any) -> str:
        if not isinstance(name, str | os.PathLike):
            raise InputError(f"Each {key} must be text, not {name!r}. Name objects in a dict.")
        return str(name).strip()

    return _values(key, given, text)


def _check_size(runs: int, room: int) -> None:
    if runs > room:
        raise InputError(f"The spec asks for {runs:,} runs or more; the limit is {MAX_RUNS:,}.")


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _cell(value: Any) -> Any:
    """An option's value as a number or as text."""
    value = described(value)
    return json.dumps(value, sort_keys=True) if isinstance(value, dict | list) else value


def _written(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _written(item) for name, item in value.items()}
    if isinstance(value, list | range):
        return list(map(_written, value))
    return str(value) if isinstance(value, os.PathLike) else described(value)
