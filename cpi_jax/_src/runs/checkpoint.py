"""A single run's whole state in a file, so that it can go on after the process has ended."""

import io
import json
import os
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cpi_jax._src.algorithms.driver import Run
from cpi_jax._src.algorithms.interface import Algorithm
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.pytree import is_key, without_key_type
from cpi_jax._src.formats.archives import read_archive
from cpi_jax._src.formats.files import make_folder, write_atomically
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.problem.mdp import MDP
from cpi_jax._src.runs.compiled import placed
from cpi_jax._src.runs.identity import digest_of, same_digest, settings_of, tracer

VERSION = 1
LEAST_INTERVAL = 1.0  # Seconds between writes.
COST_SHARE = 0.02  # The most of a run's time to spend on them.


class Checkpoint:
    def __init__(
        self,
        path: str | os.PathLike[str],
        problem: MDP,
        algorithm: Algorithm,
        first: Policy,
        seed: int,
        budget: int,
    ) -> None:
        self._path = Path(path)
        make_folder(self._path.parent)
        self._settings = {"seed": int(seed), "budget": budget} | settings_of(problem, algorithm)
        self._digest, self._stamp = digest_of(problem, first), problem.stamp
        self._due = time.monotonic()

    def restored(self, fresh: Run) -> tuple[Run, list[float]]:
        """The run and its returns as last written, or `fresh` if nothing was."""
        if not self._path.exists():
            return fresh, []
        try:
            arrays = read_archive(self._path)
            record = json.loads(str(arrays["record"]))
            self._check(record)
            saved = [_shaped_like(leaf, arrays[name]) for name, leaf in _named(fresh).items()]
            run = jax.tree.unflatten(jax.tree.structure(fresh), saved)
            return placed(run), list(map(float, record["returns"]))
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{self._path} is damaged ({error!r}). Remove it.") from None

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def write(self, run: Run, returns: list[float]) -> None:
        began, content = time.monotonic(), io.BytesIO()
        record = {
            "version": VERSION,
            "settings": self._settings,
            "digest": self._digest,
            "stamp": self._stamp,
            "traced_by": tracer(),
            "returns": returns[: int(run.updates)],
        }
        arrays: dict[str, Any] = jax.tree.map(without_key_type, _named(run))
        np.savez(content, record=json.dumps(record), **arrays)
        write_atomically(self._path, content.getvalue())
        ended = time.monotonic()
        self._due = ended + max(LEAST_INTERVAL, (ended - began) / COST_SHARE)

    def _check(self, record: dict[str, Any]) -> None:
        if record["version"] != VERSION:
            raise InputError(f"{self._path} was written by a newer cpi-jax. Upgrade to resume it.")
        changed = [name for name, now in self._settings.items() if record["settings"][name] != now]
        comparable = record["traced_by"] == tracer()
        changed += ["piece of your code"] * (comparable and record["stamp"] != self._stamp)
        if changed or not same_digest(record["digest"], self._digest):
            raise InputError(
                f"{self._path} belongs to an unfinished run with another "
                f"{' and '.join(changed) or 'model or first policy'}. Repeat that run's command "
                "to resume it, or choose another place."
            )
        if self._stamp and not comparable:
            warnings.warn(
                f"{self._path} was written under other versions, so your code could not be "
                "compared in full. If it has changed, start afresh: no certificate would hold.",
                stacklevel=1,
            )


def _named(run: Run) -> dict[str, Any]:
    """Each array by its path, so that a change in the order of fields can never swap two."""
    leaves = jax.tree.leaves_with_path(run)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _shaped_like(leaf: jax.Array, saved: Any) -> Any:
    found = (
        jax.random.wrap_key_data(saved, impl=jax.random.key_impl(leaf)) if is_key(leaf) else saved
    )
    if (found.shape, found.dtype) != (leaf.shape, leaf.dtype):
        raise ValueError("an array has the wrong shape")
    return found
