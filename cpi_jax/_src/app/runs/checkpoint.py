"""A run in a file, so that it can go on after the process has ended.

It holds a JSON `record` and named arrays, where a group's members are `NAME.PART`. The names are
part of the format, and `PLACES` says where in a run each is now.
"""

import contextlib
import io
import json
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cpi_jax._src.app.formats.archives import read_archive
from cpi_jax._src.app.formats.files import make_folder, write_atomically
from cpi_jax._src.app.runs import migration
from cpi_jax._src.app.runs.compiled import Compiler
from cpi_jax._src.app.runs.identity import (
    digest_of,
    hash_of_code,
    same_digest,
    settings_of,
    tracer,
    tuning_of,
)
from cpi_jax._src.base.control import driven_by
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.pytree import is_key, without_key_type
from cpi_jax._src.choosers.learner import LANES
from cpi_jax._src.gate.state import State
from cpi_jax._src.gate.steady import Growing
from cpi_jax._src.interfaces.algorithm import Stop
from cpi_jax._src.methods.cpi import CPI, Fit
from cpi_jax._src.methods.driver import Inputs, Run

VERSION = 3
LEAST_INTERVAL = 1.0  # Seconds between writes.
COST_SHARE = 0.02  # The most of a run's time to spend on them.

# For each name, the path in a `Run` of its array or group of arrays. The first match counts.
PLACES = {
    "steps": "state.meter.spent",
    "key": "state.meter.key",
    "stop": "state.stop",
    "updates": "updates",
    "history": "history",
    "curve": "_curve",
    "rounds": "_rounds",
}
GATE_PLACES = PLACES | {
    "policy": "state.policy",
    "candidate": "state.candidate",
    "learner": "state.memory",
    "delta_shares": "state.bounds",  # How many are spent.
    "gain_at_least": "state.proved.own.gain",
    "floor": "state.proved.own.floor",
    "start_gain_at_least": "state.proved.start.gain",
    "start_floor": "state.proved.start.floor",
    "first_order_gain_at_most": "state.proved.slope",
    "looked_ahead": "state.proved.looked_ahead",
    "ending": "state.progress.ending",
    "worst_gain": "state.notes.rare_loss",  # Later floors must lie below it.
    "accepted": "state.updates",  # How many policies were.
    "schedule": "state",  # Whatever else steers the run. It starts afresh if it does not fit.
}
OTHER_PLACES = PLACES | {"learner": "state"}
GIVEN = "state.first.", "state.meter.limit", "state.meter.faults"  # The call itself supplies these.


class Checkpoint:
    """It is refused if it holds some other run.

    Attributes:
        inputs: the run's, with any defaults that have changed since it began as they were then.
        returns: on a table, J_D and J_μ after each update. It is written with the run.
    """

    def __init__(self, path: str | os.PathLike[str], inputs: Inputs, seed: int) -> None:
        self._path, self._due = Path(path), time.monotonic()
        make_folder(self._path.parent)
        record: dict[str, Any] = {}
        self._arrays: dict[str, Any] = {}
        if self._path.exists():
            with self._reading(InputError):
                self._arrays = dict(read_archive(self._path))
        with self._reading():
            if self._arrays:
                record = json.loads(str(self._arrays["record"]))
                if record["version"] not in range(1, VERSION + 1):
                    raise InputError(
                        f"{self._path} was written by a newer cpi-jax. Upgrade to resume it."
                    )
            self._version = record.get("version", VERSION)
            record = (
                record if self._version == VERSION else migration.checkpoint_record(record, inputs)
            )
            self._defaults, self.returns = record.get("defaults", {}), record.get("returns", [])
            # They follow the device, and a run may be resumed on another.
            given = inputs.algorithm
            lanes = LANES if record else _fit_of(given).lanes
            self._defaults = {"lanes": lanes} | self._defaults
            self.inputs = migration.with_defaults(inputs, self._defaults)
            self._identity = _identity(self.inputs._replace(algorithm=given), seed)
            if _fit_of(self.inputs.algorithm).schedule is Growing:
                self._identity["settings"]["choice of budget"] = "none"
            if record:
                self._check(record, inputs.algorithm)

    def restored(self, fresh: Run) -> Run:
        """The run as last written, or `fresh` if nothing was."""
        if not self._arrays:
            return fresh
        names, saved = _names(fresh), self._arrays
        leaves, structure = jax.tree.flatten(fresh)
        with self._reading():
            if self._version < VERSION:
                blank = {name: leaf for name, leaf in zip(names, leaves, strict=True) if name}
                saved = migration.checkpoint_arrays(saved, blank, fresh.state, self.inputs.problem)
            run = jax.tree.unflatten(structure, map(_restored, names, leaves, [saved] * len(names)))
        if self._version < VERSION and run.stop != Stop.RUNNING:  # It met an earlier closing test.
            with driven_by(Compiler(self.inputs, 0)):
                run = run._replace(
                    state=self.inputs.algorithm._interrupted(self.inputs.problem, run.state)
                )
        meter = run.state.meter  # An earlier release kept no steps back for its report.
        limit = max(meter.limit, meter.spent, key=int)
        return jax.tree.map(
            lambda x: x._replace(limit=limit) if x is meter else x,
            run,
            is_leaf=lambda x: x is meter,
        )

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def write(self, run: Run) -> None:
        began, content = time.monotonic(), io.BytesIO()
        record = {"version": VERSION, "defaults": self._defaults, "returns": self.returns}
        named = zip(_names(run), jax.tree.leaves(run), strict=True)
        arrays: dict[str, Any] = {name: without_key_type(leaf) for name, leaf in named if name}
        np.savez(content, record=json.dumps(record | self._identity), **arrays)
        try:
            write_atomically(self._path, content.getvalue())
        except OSError as error:
            warnings.warn(
                f"Cannot write {self._path}: {error.strerror}. The run goes on, but if it is cut "
                "off, it cannot resume from here.",
                stacklevel=1,
            )
        ended = time.monotonic()
        self._due = ended + max(LEAST_INTERVAL, (ended - began) / COST_SHARE)

    @contextlib.contextmanager
    def _reading(self, *damage: type[Exception]) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            if isinstance(error, InputError) and not isinstance(error, damage):
                raise
            raise InputError(
                f"{self._path} is damaged, or no checkpoint ({error}). Remove it, or choose "
                "another place. The run then begins again, and the steps so far are lost."
            ) from None

    def _check(self, record: dict[str, Any], algorithm: Any) -> None:
        now, then = self._identity, record["settings"]
        then = then | {"algorithm": migration.with_new_options(then["algorithm"], algorithm)}
        changed = [n for n in then | now["settings"] if then.get(n) != now["settings"].get(n)]
        comparable = record["traced_by"] == now["traced_by"]
        changed += ["piece of your code"] * (comparable and record["stamp"] != now["stamp"])
        if changed or not same_digest(record["digest"], now["digest"]):
            raise InputError(
                f"{self._path} belongs to an unfinished run with another "
                f"{' and '.join(changed) or 'model or first policy'}. Repeat that run's command "
                "to resume it, or choose another place."
            )
        if now["stamp"] and not comparable:
            warnings.warn(
                f"{self._path} was written under other versions, so your code could not be "
                "compared in full. If it has changed, start afresh: no certificate would hold.",
                stacklevel=1,
            )


def _fit_of(algorithm: Any) -> Fit:
    return algorithm._fit if isinstance(algorithm, CPI) else Fit()


def _identity(inputs: Inputs, seed: int) -> dict[str, Any]:
    problem, algorithm, first, budget, stored = inputs
    return {
        "settings": {"seed": int(seed), "budget": int(budget)}
        | settings_of(problem, algorithm)
        | tuning_of(first),
        "digest": digest_of(problem, first),
        "stamp": hash_of_code(problem, first, stored),
        "traced_by": tracer(),
    }


def _names(run: Run) -> list[str | None]:
    """Of each of its arrays, or None for one that is not stored."""
    places = GATE_PLACES if isinstance(run.state, State) else OTHER_PLACES
    leaves = jax.tree.leaves_with_path(run)
    paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
    given = GIVEN if places is GATE_PLACES else GIVEN[1:]
    return [None if path.startswith(given) else migration.renamed(path, places) for path in paths]


def _restored(name: str | None, fresh: Any, saved: dict[str, Any]) -> Any:
    fits = name in saved and saved[name].shape == fresh.shape
    if name is None or (name.startswith("schedule.") and not fits):
        return fresh
    found = saved[name]
    if is_key(fresh):
        return jax.random.wrap_key_data(found, impl=jax.random.key_impl(fresh))
    if found.shape != fresh.shape:
        raise ValueError(f"{name} has the wrong shape")
    return found.astype(fresh.dtype)
