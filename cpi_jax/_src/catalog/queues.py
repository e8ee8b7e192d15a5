"""Multiclass queueing networks, as Dai and Gluzman (2022) state them.

Arrivals are Poisson, and service is exponential and pre-emptive. A step is one tick of a clock that
is as fast as all events together (uniformisation), so a mean per step is a mean over time. The
state is the number of jobs in each class, and the cost is their sum. Queues have no limit.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError, check_number
from cpi_jax._src.base.pytree import f32, i32
from cpi_jax._src.catalog.beds import TestBed
from cpi_jax._src.world.criterion import DEFAULT_WINDOW
from cpi_jax._src.world.problem import Problem

LONGEST_WINDOW = 100_000


class Class(NamedTuple):
    station: int
    arrival_rate: float
    service_rate: float
    becomes: int | None = None  # None if its jobs then leave.


def criss_cross(*, arrival_rate: float = 0.6, second_rate: float = 1.0) -> Problem:
    """Two classes share one server, and the first goes on to a second server.

    Action 0 serves class 1 and action 1 class 3, both at rate 2. Class 1 becomes class 2, which is
    served at `second_rate`. The published loads have arrival rates of 0.3, 0.6 and 0.9, and second
    rates of 1 and 1.5. The usual rule gives priority to class 3.
    """
    arriving = check_number("arrival_rate", arrival_rate, 0, ends="()")
    second = check_number("second_rate", second_rate, 0, ends="()")
    return _network([Class(0, arriving, 2, 1), Class(1, 0, second), Class(0, arriving, 2)])


def six_class() -> Problem:
    """Two stations with three classes each, on the routes 1, 4, 2, 5 and 3, 6, at a load of 0.9.

    Action 3i + j serves class i + 1 and class j + 4. The usual rule is last buffer first: each
    station serves its highest class.
    """
    first = [Class(0, 9 / 140, 1 / 8, 3), Class(0, 0, 1 / 2, 4), Class(0, 9 / 140, 1 / 4, 5)]
    return _network([*first, Class(1, 0, 1 / 6, 1), Class(1, 0, 1 / 7), Class(1, 0, 1)])


def _network(classes: Sequence[Class]) -> Problem:
    station, arriving, service = (np.array(column) for column in [*zip(*classes, strict=True)][:3])
    routes = np.array([[job.becomes == k for k in range(len(classes))] for job in classes], int)
    members = station == np.unique(station)[:, None]
    choices = np.array(list(itertools.product(*map(np.flatnonzero, members))))
    serving = (choices[:, :, None] == np.arange(len(classes))).any(1)

    # The clock's rate is cut into spans: one for each class's arrivals, and one for each station.
    rates = np.append(arriving, (members * service).max(1))
    begins = (np.cumsum(rates) - rates)[np.append(np.arange(len(classes)), len(classes) + station)]
    spans = np.array([begins, begins + np.append(arriving, service)] / rates.sum(), np.float32)
    moves = np.int32(routes - np.eye(len(classes), dtype=int))

    def step(key: jax.Array, jobs: jax.Array, action: jax.Array) -> tuple[jax.Array, ...]:
        point = jax.random.uniform(key, dtype=jnp.float32)
        arrived, served = jnp.split((spans[0] <= point) & (point < spans[1]), 2)
        served &= jnp.asarray(serving)[action] & (jobs > 0)
        after = jobs + arrived + (served[:, None] * moves).sum(0)
        return i32(after), f32(jobs.sum()), jnp.array(False)

    def action_mask(jobs: jax.Array) -> jax.Array:
        """A station never idles while it has work. One with none waits at its first class."""
        idle = ~(members & (jobs > 0)).any(1)
        return ((jobs[choices] > 0) | idle & (choices == choices[0])).all(1)

    def highest_class_first(jobs: jax.Array) -> jax.Array:
        return len(choices) - 1 - action_mask(jobs)[::-1].argmax()

    flows = np.linalg.solve(np.eye(len(classes)) - routes.T, arriving)
    return TestBed(
        step=step,
        restart=lambda key: jnp.zeros(len(classes), jnp.int32),
        action_mask=action_mask,
        num_actions=len(choices),
        average=True,
        window=_window(members @ (flows / service), members @ flows / rates.sum()),
        costs=True,
        rule_for=lambda problem: highest_class_first,
    )


def _window(loads: np.ndarray, services_a_step: np.ndarray) -> int:
    """Twice the relaxation time of the slowest station, were it an M/M/1 queue."""
    if loads.max() >= 1:
        raise InputError(
            f"A station's load is {loads.max():.3g}. No rule is stable unless it is below 1."
        )
    steps = 2 * (loads / services_a_step / (1 - loads**0.5) ** 2).max()
    return min(DEFAULT_WINDOW * math.ceil(steps / DEFAULT_WINDOW), LONGEST_WINDOW)
