"""A ledger of tests on held-out scenarios, which a new seed does not renew.

It lasts for the process, and gains the tests of every run that is loaded. The command also keeps it
in a folder.
"""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import cloudpickle
import jax
import numpy as np

from cpi_jax._src.app.formats.files import write_atomically
from cpi_jax._src.app.runs.identity import hash_of_code
from cpi_jax._src.app.runs.result import Certificate, plain
from cpi_jax._src.base.freeze import constants_in
from cpi_jax._src.world.host.environment import Environment
from cpi_jax._src.world.mdp import MDP

Test = dict[str, Any]  # Its "name", its "delta", and the "marks" of its scenarios.

MOST_MARKS, SHARED = 256, 0.25  # Two tests are on the same scenarios if they share so many.


class Ledger:
    def __init__(self) -> None:
        self._tests: dict[str, Test] = {}
        self._folder: Path | None = None

    def keep_in(self, folder: Path) -> None:
        self._folder = folder

    def learn_of(self, tests: list[Test]) -> None:
        self._tests |= {test["name"]: test for test in tests}

    def enter(self, problem: MDP, delta: float, outcome: Any) -> list[Test]:
        """All tests on this problem's held-out scenarios. One that repeats another is no more."""
        marks = _marks(problem)
        name = _digest(json.dumps([marks, plain(outcome)]).encode())
        own = {"name": name, "delta": delta, "marks": marks}
        if self._folder is not None:
            self._folder.mkdir(exist_ok=True)
            write_atomically(self._folder / f"{name}.json", json.dumps(own).encode())
            self.learn_of([json.loads(file.read_bytes()) for file in self._folder.glob("*.json")])
        self.learn_of([own])
        return [
            test
            for test in self._tests.values()
            if len({*test["marks"]} & {*marks}) >= SHARED * min(len(marks), len(test["marks"]))
        ]


ledger = Ledger()


def counting(certificate: Certificate, tests: list[Test]) -> Certificate:
    """With the δ of all the `tests` on its scenarios."""
    if len(tests) < 2:
        return certificate
    delta = min(round(sum(test["delta"] for test in tests), 12), 1.0)
    return dataclasses.replace(certificate, delta=delta, tests_on_scenarios=len(tests))


def _marks(problem: Any) -> list[str]:
    """Places, and options for `reset`, mean something only together with what reads them."""
    first, size, _ = problem._split.testing
    if isinstance(problem, Environment):
        findings = problem.runner.findings
        context = findings.kinds[-1].__qualname__.encode()
        each = list(map(cloudpickle.dumps, findings.recipe.scenarios[first:]))
    else:
        leaves = list(map(np.asarray, jax.tree.leaves(problem.scenarios)))
        are_places = all(leaf.ndim == 1 and leaf.dtype.kind != "f" for leaf in leaves)
        context = _data_in(problem, size) if are_places else b""
        each = [
            b"".join(x[place].tobytes() for x in leaves) for place in range(first, first + size)
        ]
    return sorted({_digest(context + scenario) for scenario in each})[:MOST_MARKS]


def _data_in(problem: MDP, scenarios: int) -> bytes:
    """How the arrays begin that places may point into, since they may grow; or else the code."""
    arrays = [np.ravel(x)[:8].tobytes() for x in constants_in(problem) if np.size(x) >= scenarios]
    return (_digest(b"".join(arrays)) if arrays else hash_of_code(problem)).encode()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
