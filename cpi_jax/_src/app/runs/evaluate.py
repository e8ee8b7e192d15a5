"""A policy's returns for a report: exact on a table, and otherwise sampled."""

import functools
import warnings
from typing import Any, TypeVar

import jax
import numpy as np

from cpi_jax._src.app.runs.compiled import Program, compiled, placed
from cpi_jax._src.app.runs.drift import drift_warnings
from cpi_jax._src.app.runs.result import Evaluation, evidence_of, in_units, terms_of
from cpi_jax._src.app.runs.wording import UNRESOLVED
from cpi_jax._src.base.errors import warn_of_no_effect
from cpi_jax._src.base.noise import key_of
from cpi_jax._src.certify.estimate import (
    check_delta,
    check_rollouts,
    checked,
    estimate_returns,
)
from cpi_jax._src.engine.samples import BLOCK, block_for
from cpi_jax._src.exact import finite, solver
from cpi_jax._src.policies.coerce import PolicyLike, as_policy, as_problem, as_table
from cpi_jax._src.policies.policy import Policy, fingerprint
from cpi_jax._src.policies.schedule import Schedule
from cpi_jax._src.stats.asymptotic import unseen_share
from cpi_jax._src.world.faults import forget
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP, require_table

P = TypeVar("P", bound=MDP)

DEFAULT_ROLLOUTS, ROUGH_ROLLOUTS = 10_000, 256
DELTA = 0.05
HOST_THRIFT = 10  # An environment gets so many times fewer.
LARGE_BLOCK = 2**14  # For very many rollouts, so that devices wait for each other less often.


def evaluate(
    problem: MDP,
    policy: PolicyLike,
    *,
    baseline: PolicyLike = None,
    horizon: int | None = None,
    rollouts: int | None = None,
    seed: int = 0,
    delta: float = DELTA,
) -> Evaluation:
    """The returns of `policy` from the start and the restart distribution.

    Args:
        problem: a `Problem`, a table, or what `from_gymnasium` returns.
        policy: a `Policy`, a function of the observation, a `[states, actions]` table, or
            "uniform".
        seed: it decides the episodes.
        baseline: also give the gains over this policy, from pairs of rollouts on the same random
            numbers. "uniform" names the uniform policy.
        horizon: count only this many steps, in place of the problem's own horizon.
        rollouts: how many from each distribution. Default: 10,000, or 1,000 on a Gymnasium
            environment. A table is then evaluated exactly.
        delta: the probability that any of the intervals misses.

    Returns:
        Exact values, or estimates with intervals. `print` gives a report.
    """
    policies = [policy] if baseline is None else [baseline, policy]
    problem = as_problem(problem)
    problem = problem if horizon is None else problem.with_horizon(horizon)
    if rollouts is not None or not isinstance(problem, TabularMDP):
        usual = thrifty(problem, DEFAULT_ROLLOUTS)
        rollouts = check_rollouts(problem, usual if rollouts is None else rollouts)
    else:
        for name in ["seed"] * (seed != 0) + ["delta"] * (delta != DELTA):
            warn_of_no_effect(name, "a table is evaluated exactly, unless you give rollouts")
    forget()
    found = evaluation(problem, policies, rollouts, seed, delta)
    for note in found.warnings:
        warnings.warn(note, stacklevel=2)
    return found


def evaluation(
    problem: MDP,
    policies: list[Any],
    count: int | None,
    seed: int = 0,
    delta: float = DELTA,
    brief: bool = False,
) -> Evaluation:
    """Of one policy, or of a baseline and a policy, from `count` rollouts or else exactly."""
    key, delta = key_of(seed), check_delta(delta)
    if count is None:
        return _exactly(require_table(problem, "An exact value"), policies)

    problem.require_samplable()
    policies = [as_policy(problem, each) for each in policies]
    fields = terms_of(problem)
    fields.update(evaluation_steps=0, evidence=evidence_of(problem))
    # Each distribution gives one interval for the return, and one for the gain if there is one.
    share = delta / (2 * len(policies))
    if problem.asymptotic:
        fields["unseen_share"] = float(unseen_share(share / 2, count))
    block = max(block_for(count), LARGE_BLOCK * (count > 8 * LARGE_BLOCK))
    for index, (name, source) in enumerate(_sources(problem).items()):
        if not (index and problem.restarts_at_start()):
            arguments = placed((source, policies, key, index, count, share))
            estimate, meter = _sampler(block, brief)(*arguments)
            found = jax.device_get(checked((estimate, meter)))
            fields["evaluation_steps"] += int(meter.spent)
        if problem.horizon is not None:
            fields.setdefault("cut_share", round(float(found.value[-1]), 6))
        rows_of = {"return": 0} if len(policies) == 1 else {"return": 1, "gain": 2}
        for quantity, row in rows_of.items():
            value, low, high = map(float, jax.tree.leaves(found[row]))
            if quantity == "return":
                value, (low, high) = in_units(problem, value), in_units(problem, (low, high))
            fields |= {f"{name}_{quantity}": value, f"{name}_{quantity}_interval": (low, high)}
    notes = problem.remarks + drift_warnings(problem, policies, seed, fields["evaluation_steps"])
    return Evaluation(**fields, warnings=notes)


def thrifty(problem: MDP, count: int) -> int:
    """For samples that no budget pays for."""
    return count // HOST_THRIFT if problem.on_host else count


def rough_return(problem: MDP, policy: Policy, key: jax.Array) -> float:
    """J_μ from a few rollouts, for a learning curve."""
    arguments = placed((problem, [policy], key, 2, thrifty(problem, ROUGH_ROLLOUTS), 0.5))
    return float(np.asarray(checked(_sampler(BLOCK, True)(*arguments)).value)[0])


def prepare_evaluation(problem: MDP, policies: list[Policy], brief: bool) -> None:
    """Begin to compile `evaluate` for a simulator, and policies like these."""
    arguments = problem, policies, key_of(0), 0, DEFAULT_ROLLOUTS, 0.5
    _sampler(block_for(DEFAULT_ROLLOUTS), brief).prepare(*placed(arguments))


@functools.cache
def _sampler(block: int, brief: bool) -> Program:
    def sample(problem: MDP, policies: list[Policy], key: jax.Array, index: int, *rest: Any) -> Any:
        # Keys that depend on the policy cannot be the ones that selected it.
        digest = fingerprint(policies[-1])
        key = jax.random.fold_in(jax.random.fold_in(key, digest), 2**20 + index)
        return estimate_returns(block, problem, policies, key, *rest)

    return compiled(sample, brief=brief)


def _sources(problem: P) -> dict[str, P]:
    return {"start": problem.with_restart("start"), "restart": problem}


def _exactly(table: TabularMDP, policies: list[PolicyLike]) -> Evaluation:
    if table.horizon is None:  # A baseline is judged over the same steps as a schedule.
        horizons = (p.own_horizon for p in policies if isinstance(p, Policy))
        table = table.with_horizon(min(filter(None, horizons), default=None))
    policies = [p if isinstance(p, Schedule) else as_table(table, p) for p in policies]
    values = [solver.values(table, each) for each in policies]
    fields = terms_of(table)
    if table.horizon is not None:
        fields["cut_share"] = finite.cut_share(table, policies[-1])
    for name, source in _sources(table).items():
        weights = source.restart_distribution()
        fields[f"{name}_return"] = in_units(table, float(weights @ values[-1]))
        if len(values) == 2:
            fields[f"{name}_gain"] = float(weights @ (values[1] - values[0]))
    if isinstance(rows := policies[-1], Schedule):
        fields["schedule"] = np.asarray(rows.actions)
        rows = 1.0 * (fields["schedule"][0, :, None] == np.arange(table.num_actions))
    elif rows.ndim == 3:
        rows = np.where(table.idle[:, None], 0, rows[: table.horizon])
        if np.isin(rows, (0, 1)).all():
            fields["schedule"] = rows.argmax(-1)
        else:
            fields["step_probabilities"] = rows
        rows = rows[0]
    return Evaluation(
        **fields,
        warnings=(UNRESOLVED,) * (table.horizon is None and 1 - 1e-12 < table.discount < 1),
        states=table.states,
        actions=table.actions,
        probabilities=np.where(table.idle[:, None], 0, rows),
        values=in_units(table, values[-1]),
        terminal_states=tuple(table.states[place] for place in np.flatnonzero(table.idle)),
    )
