"""A policy's returns for a report: exact on a table, and otherwise sampled."""

import hashlib
import math
import warnings
from typing import Any

import jax
import numpy as np

from cpi_jax._src.app.runs.compiled import Compiler
from cpi_jax._src.app.runs.held_out import ledger
from cpi_jax._src.app.runs.measures import metrics_of
from cpi_jax._src.app.runs.result import (
    Evaluation,
    counted_steps_of,
    evidence_of,
    in_units,
    terms_of,
)
from cpi_jax._src.app.runs.wording import UNRESOLVED
from cpi_jax._src.base.control import driven_by
from cpi_jax._src.base.count import LARGEST, Count
from cpi_jax._src.base.errors import warn_of_no_effect
from cpi_jax._src.base.freeze import frozen_in
from cpi_jax._src.base.noise import key_of, words_of
from cpi_jax._src.base.pytree import without_key_type
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.estimators.estimate import check_delta, check_rollouts, gather_fixed, world_for
from cpi_jax._src.exact import finite, solver
from cpi_jax._src.gate.long_run import ERRORS, LONG_RUN_SHARE, look_ahead
from cpi_jax._src.gate.tally import Tally
from cpi_jax._src.gate.testing import PLANNED
from cpi_jax._src.gate.world import World
from cpi_jax._src.policies.coerce import PolicyLike, as_policy, as_problem, as_table
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.schedule import Schedule
from cpi_jax._src.world.faults import forget, raise_for_faults
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP

ROLLOUTS, HOST_ROLLOUTS, DELTA = 10_000, 1000, 0.05
NOTABLE = 0.02  # A drift of less than this share of the mean is not worth a warning.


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
            environment. A table is then evaluated exactly. Held-out scenarios share them.
        delta: the probability that any of the intervals misses.

    Returns:
        Exact values, or estimates with intervals. `print` gives a report.
    """
    policies = [policy] if baseline is None else [baseline, policy]
    problem = as_problem(problem, *policies)
    problem = problem if horizon is None else problem.with_horizon(horizon)
    forget()
    if rollouts is None and isinstance(problem, TabularMDP):
        for name in ["seed"] * (seed != 0) + ["delta"] * (delta != DELTA):
            warn_of_no_effect(name, "a table is evaluated exactly, unless you give rollouts")
        found = exactly(problem, policies)
    else:
        usual = HOST_ROLLOUTS if problem.on_host else ROLLOUTS
        rollouts = check_rollouts(problem, usual if rollouts is None else rollouts)
        problem.require_samplable()
        policies = [as_policy(problem, each) for each in policies]
        effort = 10.0 * rollouts * problem.criterion.steps
        with problem.in_use():
            world = world_for(problem, rollouts)
            found = sampled(world, policies, seed, check_delta(delta), effort, count=rollouts)
        if problem._split and baseline is not None:
            ledger.enter(problem, delta, found.to_dict())
    for note in found.warnings:
        warnings.warn(note, stacklevel=2)
    return found


def sampled(
    world: World,
    policies: list[Policy],
    seed: int,
    delta: float,
    effort: float,
    *,
    count: float = math.inf,
    steps: float = LARGEST,
    known: dict[str, dict[str, Any]] | None = None,
) -> Evaluation:
    """From `count` rollouts from each distribution, within `steps` in all, unless it is `known`.

    `effort` is the steps of the whole call, by which its kernels are compiled.
    """
    problem, known = world._problem, dict(known or {})
    fields: dict[str, Any] = terms_of(problem)
    fields |= {"evidence": evidence_of(problem), "warnings": ()}
    fields["counted_steps"] = counted_steps_of(problem)
    with driven_by(Compiler((problem, policies), effort)):
        alike, spent = bool(world.restarts_at_start), 0
        missing = [name for name in ("start", "restart")[: 2 - alike] if name not in known]
        for turn, name in enumerate(missing):
            key = own_key(seed, f"evaluate {name}", policies)
            own = int(max(steps - spent, 0)) // (len(missing) - turn)
            drifting = problem.average and name == "start"
            meter = Meter.of(key, int(own / (1 + LONG_RUN_SHARE)) if drifting else own)
            source, share = world.source(start=name == "start"), delta / (2 * len(policies))
            episodes = min(
                count, PLANNED * float(meter.left) / (len(policies) * world.episode_steps)
            )
            source = world.by_scenario(source, episodes)
            wanted = world.most_pairs if world.has_scenarios else count
            tally, meter = gather_fixed(world, policies, source, meter, wanted, share)
            raise_for_faults(meter.faults)
            value = np.where(tally.episodes > 0, tally.seen.mean, np.nan)
            known[name] = figures_of(problem, name, value, tally.lower, tally.upper, tally.ended)
            if name == "start" and tally.measures is not None:
                fields["metrics"] = metrics_of(problem.metrics, tally.measures.found(1))
                fields["scenarios"] = int(tally.episodes) if world.has_scenarios else None
            if drifting:
                drift, meter = _drift(world, policies, tally, meter._replace(limit=Count.of(own)))
                fields["warnings"] += drift
            shares = np.nan_to_num([tally.floor.unseen_share, tally.ceiling.unseen_share])
            if unseen := shares.max():
                fields["unseen_share"] = max(float(unseen), fields.get("unseen_share", 0))
            spent += int(meter.spent)
    if alike:
        same = known["start"].items()
        known["restart"] = {f"re{name}": value for name, value in same if name != "cut_share"}
    return Evaluation(**fields, **known["start"], **known["restart"], evaluation_steps=spent)


def figures_of(
    problem: MDP, source: str, value: Any, lower: Any, upper: Any, ended: Any
) -> dict[str, Any]:
    """An `Evaluation`'s fields for one distribution, from the rows of a `Tally`."""
    fields: dict[str, Any] = {}
    if source == "start" and problem.horizon is not None and np.isfinite(value[0]):
        fields["cut_share"] = round(1 - float(ended[min(len(value) - 1, 1)]), 6)
    for quantity, row in ({"return": 0} if len(value) == 1 else {"return": 1, "gain": 2}).items():
        low, high = float(lower[row]), float(upper[row])
        found: list[Any] = [float(np.clip(value[row], min(low, high), high)), (low, high)]
        found = found if quantity == "gain" else [in_units(problem, each) for each in found]
        fields[f"{source}_{quantity}"], fields[f"{source}_{quantity}_interval"] = found
    return fields


def own_key(seed: int, stream: str, policies: list[Policy]) -> jax.Array:
    """A key that depends on the policies cannot be the one that selected them."""
    digest = hashlib.sha256(f"{stream} {words_of(seed)}".encode())
    for part in (*(code.digest for code in frozen_in(policies)), *jax.tree.leaves(policies)):
        digest.update(
            part if isinstance(part, bytes) else np.asarray(without_key_type(part)).tobytes()
        )
    return key_of(int.from_bytes(digest.digest()[:8]))


def _drift(
    world: World, policies: list[Policy], tally: Tally, meter: Meter
) -> tuple[tuple[str, ...], Meter]:
    """A warning, if an average's window does not stand for the long run."""
    source, steps = world.source(start=True), LONG_RUN_SHARE * tally.steps
    found, meter = look_ahead(world, policies[-1:], source, steps, meter)
    raise_for_faults(meter.faults)
    row = len(policies) - 1
    window, late = tally.seen.mean[row], found.late.mean
    noise = ERRORS * np.hypot(tally.seen.error[row], found.late.error)
    if not found.late.samples or abs(late - window) <= max(noise, NOTABLE * abs(window)):
        return (), meter
    window, late = (in_units(world._problem, float(each)) for each in (window, late))
    change = f"the policy's mean goes from {window:.4g} to {late:.4g} by step {found.length:,}"
    if math.isnan(late):
        change = "further on, a reward left its range, a state was NaN or an action was not allowed"
    return (
        f"The mean drifts: {change}. What is shown holds for the window, and maybe not in the long "
        "run. The system may be unstable, or need a longer warm_up.",
    ), meter


def exactly(table: TabularMDP, policies: list[PolicyLike]) -> Evaluation:
    if table.horizon is None:  # A baseline is judged over the same steps as a schedule.
        horizons = (p.own_horizon for p in policies if isinstance(p, Policy))
        table = table.with_horizon(min(filter(None, horizons), default=None))
    policies = [p if isinstance(p, Schedule) else as_table(table, p) for p in policies]
    values = [solver.values(table, each) for each in policies]
    fields = terms_of(table)
    if table.horizon is not None:
        fields["cut_share"] = finite.cut_share(table, policies[-1])
    for name, weights in {"start": table.start, "restart": table.restart_distribution()}.items():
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
