"""Processes that each hold a `Stage` of their own. Imports no JAX."""

import contextlib
import dataclasses
import itertools
import os
import pickle
import signal
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import cloudpickle
import loky

from cpi_jax._src.base.machine import cores
from cpi_jax._src.runtime.plan import Plan
from cpi_jax._src.world.host.player import Recipe
from cpi_jax._src.world.host.stage import Stage

ONE_CORE = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}

_stages: dict[int, tuple[Stage, list[Any]]] = {}  # In a worker, with their rules.


class Workers:
    """A stage for one environment and some rules, in a process for each core but ours."""

    _executors: ClassVar[list[Any]] = []  # They outlast it, since they are slow to start.
    _numbers: ClassVar[Any] = itertools.count()

    def __init__(self, recipe: Recipe, rules: list[Any]) -> None:
        payload, self._number = _by_value((recipe, rules)), next(self._numbers)
        options = {"initializer": _start, "initargs": (os.getpid(),), "env": ONE_CORE}
        while len(self._executors) < cores() - 1:
            self._executors.append(loky.ProcessPoolExecutor(1, **options))
        self._own = list(self._executors)
        self._gather([each.submit(_open, self._number, payload) for each in self._own], list)

    def __len__(self) -> int:
        return len(self._own) if self._own == self._executors else 0

    def call(
        self, method: str, plan: Plan, shares: Sequence[Any], meanwhile: Callable[[], Any] = list
    ) -> list[Any]:
        """The result of `meanwhile()`, and then each worker's of `stage.method(plan, *share)`."""
        members = [member | {"rule": None} for member in plan.members]
        call = _call, self._number, method, dataclasses.replace(plan, members=members)
        futures = [
            each.submit(*call, share) for each, share in zip(self._own, shares, strict=False)
        ]
        return self._gather(futures, meanwhile)

    def close(self) -> None:
        if len(self):
            self._gather([each.submit(_close, self._number) for each in self._own], list)

    def _gather(self, futures: list[Any], meanwhile: Callable[[], Any]) -> list[Any]:
        try:
            return [meanwhile(), *(future.result() for future in futures)]
        except BaseException:  # One that hangs must not outlive Ctrl-C.
            while self._executors:
                self._executors.pop().shutdown(kill_workers=True)
            raise


def _by_value(things: Any) -> bytes:
    """With the user's own modules as they are now, and not as a new import would have them."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            file = str(vars(module).get("__file__")) if hasattr(module, "__dict__") else ""
            foreign = file.startswith(installed) or name.partition(".")[0] == "cpi_jax"
            if file.endswith(".py") and not foreign and module.__name__ == name:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(things)


def _start(parent: int) -> None:
    def outlive_nobody() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the run to handle.
    os.dup2(2, 1)  # What an environment prints must stay out of a command's JSON.
    if os.getppid() == parent:
        threading.Thread(target=outlive_nobody, daemon=True).start()


def _open(number: int, payload: bytes) -> None:
    recipe, rules = pickle.loads(payload)
    _stages[number] = Stage(recipe), rules


def _call(number: int, method: str, plan: Plan, arguments: tuple[Any, ...]) -> Any:
    stage, rules = _stages[number]
    for member, rule in zip((m for m in plan.members if m["kind"] == "rule"), rules, strict=True):
        member["rule"] = rule
    return getattr(stage, method)(plan, *arguments)


def _close(number: int) -> None:
    _stages.pop(number)[0].close()
