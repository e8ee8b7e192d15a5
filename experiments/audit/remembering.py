"""Runs whose rules remember. Each counts its own steps, so a table for each step has its value."""

import jax
import numpy as np

import cpi_jax
from cpi_jax._src.policies.plans import members_of
from cpi_jax.choosers import Learner
from experiments.audit.disguises import by_one_hot, hosted
from experiments.audit.models import as_simulator, model
from experiments.audit.proposers import FATES, Scripted, script

HORIZON = 6
ENVIRONMENT = hosted(seeded=True)


class Counting:
    """It draws from one table in its first three steps, and from another after that."""

    def __init__(self, early, late):
        self.tables, self.calls = np.float64([early] * 3 + [late] * (HORIZON - 3)), 0

    def __call__(self, state):
        self.calls += 1
        return self.tables[min(self.calls, HORIZON) - 1, int(state)]


class Resetting(Counting):
    def reset(self):
        self.calls = 0


def one_run(family, seed, delta):
    """Whether it is false, and its claims: of `certify` on a simulator, or `solve` on the host."""
    table, first = model(family, seed)
    tables = np.asarray(script(FATES[seed % len(FATES)], table, first, seed))
    even = table.mask / table.mask.sum(1, keepdims=True)
    rule = (Counting, Resetting)[seed // 2 % 2](first, even)
    table = table.with_horizon(HORIZON)

    def gain_of(rows):
        return cpi_jax.evaluate(table, rows, baseline=rule.tables).start_gain

    if seed % 3 == 2:
        other = Counting(even, first)
        simulator = as_simulator(jax.device_put(table))
        found = cpi_jax.certify(simulator, other, baseline=rule, budget=5e4, delta=delta, seed=seed)
        gain = gain_of(other.tables)
        return (
            not found.certificate.gain_at_least <= gain <= found.gain_at_most,
            found.verdict != "undecided",
        )

    ENVIRONMENT.before_a_run(table, seed)
    problem = ENVIRONMENT.problem(table).with_horizon(HORIZON)
    cpi = cpi_jax.CPI(delta=delta, chooser=Learner(Scripted(tables, as_policy=by_one_hot)))
    result = cpi_jax.solve(problem, cpi, init=rule, budget=1e5, seed=seed)
    members = members_of(result.policy)
    rows = sum(w * (rule.tables if x.params is None else np.asarray(x.params)) for w, x in members)
    return not result.certificate.gain_at_least <= gain_of(rows) + 1e-9, result.certificate.updates
