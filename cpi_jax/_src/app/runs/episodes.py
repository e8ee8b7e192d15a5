"""Episodes to look at: one that a user asks for, and the pairs that a run keeps for its page."""

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from cpi_jax._src.app.runs.compiled import Compiler
from cpi_jax._src.app.runs.result import Result
from cpi_jax._src.base.control import driven_by
from cpi_jax._src.base.errors import InputError, check_count
from cpi_jax._src.engine.recording import Wanted, recorded
from cpi_jax._src.gate.world import counted_steps
from cpi_jax._src.methods.driver import Inputs, Run
from cpi_jax._src.policies.coerce import PolicyLike, as_policy, as_problem
from cpi_jax._src.policies.plans import plan_of
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.runtime.layout import Layout
from cpi_jax._src.world.faults import forget
from cpi_jax._src.world.mdp import MDP, Sample
from cpi_jax._src.world.table import TabularMDP

if TYPE_CHECKING:
    import pandas

SHARE, MOST_STEPS = 0.01, 2**18  # Of a run's budget; and in all, which a table has for nothing.
FEWEST_PAIRS, MOST_PAIRS = 3, 256
TRACED, ASKED_STEPS, MOST_INPUTS = 3, 1000, 256  # Pairs shown whole; and states to compare in.
LARGEST_SEED = 2**24 - 1


def episode(
    problem: MDP, policy: PolicyLike, *, seed: int = 0, scenario: int | None = None
) -> "pandas.DataFrame":
    """One episode from the start distribution, such as one that a run's report names.

    Args:
        problem: a `Problem`, a table, or what `from_gymnasium` returns.
        policy: a `Policy`, a function of the observation, a table, or "uniform".
        seed: from 0 to 2²⁴ − 1. An environment gets it in `reset`.
        scenario: the place of one, counted from 0, if the problem has scenarios.

    Returns:
        A row for each step, with its `observation`, `action`, `reward` or `cost`, and metrics.
    """
    import pandas  # Slow to import.

    problem = as_problem(problem, policy)
    policy, case = as_policy(problem, policy), 0
    if problem._split:
        case = check_count("scenario", scenario, 0, sum(problem._split.testing) - 1)
    elif scenario is not None:
        raise InputError("This problem has no scenarios.")
    wanted = Wanted(np.array([check_count("seed", seed, 0, LARGEST_SEED)]), np.array([case]))
    forget()
    with problem.in_use(), driven_by(Compiler((problem, policy), 0)):
        (found,) = recorded(problem, policy, wanted, _length(problem), 1)
    columns = {
        "observation": [observation for observation, _ in found.views],
        "action": _layout(problem).actions(found.actions),
        "cost" if problem.costs else "reward": found.rewards,
    }
    metrics = dict(zip(problem.metrics, found.metrics.T, strict=True))
    return pandas.DataFrame(columns | {n: x for n, x in metrics.items() if n not in columns})


def steps_to_show(problem: MDP, budget: int) -> int:
    """Those that a run keeps back for its pairs."""
    if isinstance(problem, TabularMDP):
        return 0
    return 2 * _length(problem) * _pairs(problem, SHARE * budget)


def with_episodes(result: Result, inputs: Inputs, run: Run, seed: int, budget: int) -> Result:
    """With pairs of episodes of the first policy and of the new one, as arrays, if there is one."""
    problem, is_table = inputs.problem, isinstance(inputs.problem, TabularMDP)
    left = budget - result.simulator_steps - result.evaluation_steps
    pairs = _pairs(problem, MOST_STEPS if is_table else min(left, SHARE * budget))
    is_new = result.certificate.updates if result.certificate else result.history
    if not (pairs and is_new) or result.stop_reason == "interrupted":
        return result

    random = np.random.default_rng(seed)
    first, size, _ = problem._split.testing if problem._split else (0, 1, 0)
    seeds = random.choice(LARGEST_SEED, pairs, replace=False)
    wanted = Wanted(seeds, first + np.resize(random.permutation(size), pairs))
    policies = inputs.first if run._review is None else run._review.first, run.state.policy
    length = _length(problem)
    viewed = max(TRACED, ASKED_STEPS // length)
    with driven_by(Compiler((problem, policies), 0)):
        before, after = (recorded(problem, each, wanted, length, viewed) for each in policies)
    arrays = {"seeds": seeds} | ({"scenarios": wanted.cases} if problem._split else {})
    arrays |= _courses(problem, before, after) | _departures(problem, policies[1], before[:viewed])
    steps = 0 if is_table else sum(len(each.rewards) for each in before + after)
    spent = result.evaluation_steps + steps
    return dataclasses.replace(result, _episodes=arrays, evaluation_steps=spent)


def _length(problem: MDP) -> int:
    """An environment's episode of unknown length may be far longer than those that were seen."""
    end = problem.criterion.end or int(counted_steps(problem))
    return 4 * end if problem.counts_whole_episodes and problem.horizon is None else end


def _pairs(problem: MDP, steps: float) -> int:
    if problem.criterion.end is None and problem.discount >= 1:
        return 0
    pairs = min(int(min(steps, MOST_STEPS)) // (2 * _length(problem)), MOST_PAIRS)
    return pairs if pairs >= FEWEST_PAIRS else 0


def _layout(problem: MDP) -> Layout:
    return Layout((), problem.space.slots) if isinstance(problem, TabularMDP) else problem.layout


def _courses(problem: MDP, before: list[Sample], after: list[Sample]) -> dict[str, np.ndarray]:
    """Each has the policy as its first axis, but for the names."""
    both, longest = (before, after), max(len(each.rewards) for each in before + after)
    steps, criterion = np.arange(longest), problem.criterion
    weights = float(criterion.first_weight) * float(criterion.discount) ** steps
    weights *= steps >= (criterion.warm_up or 0)

    def padded(rows: np.ndarray) -> np.ndarray:
        gap = np.full((longest - len(rows), *rows.shape[1:]), np.nan)
        return np.concatenate([rows, gap], dtype=np.float32)

    earned = weights * np.array([[padded(each.rewards) for each in own] for own in both])
    layout = _layout(problem)
    names = sorted(zip(layout.places, layout.slots, strict=True), key=lambda pair: pair[0].start)
    return {
        "returns": np.nansum(earned, -1),
        "mean_rewards": np.nan_to_num(earned).mean(1),
        "rewards": earned[:, :TRACED],
        "actions": np.array(
            [[padded(each.actions + _lows(layout)) for each in own[:TRACED]] for own in both]
        ),
        "action_names": np.array([n for _, x in names for n in _names(x.name, len(x.low))]),
        "is_choice": np.array(layout.is_choice),
    }


def _departures(problem: MDP, policy: Policy, episodes: list[Sample]) -> dict[str, np.ndarray]:
    """What `policy` would do in the states of the first policy's `episodes`."""
    layout, random = _layout(problem), np.random.default_rng(0)
    plan, rows = plan_of(policy, layout), list[Any]()
    with contextlib.ExitStack() as stack:
        for rule in plan.rules:
            stack.enter_context(rule.borrowed())
        for each in episodes:
            plan.begin(0)
            memory = plan.blank_memory()
            for step, ((observation, mask), taken) in enumerate(
                zip(each.views, each.actions, strict=True)
            ):
                if len(rows) == TRACED * ASKED_STEPS:
                    break
                seen = plan.see(observation, step, mask if layout.masked else None, memory)
                inputs = layout.inputs(observation)
                rows.append(
                    (
                        np.append(step, inputs[:MOST_INPUTS]),
                        taken,
                        layout.flat(plan.act(seen, random)),
                    )
                )
                memory = plan.remembering(memory, inputs, taken) if plan.memory else None
    names = [n for field in layout.fields for n in _names(field.name, field.width)] or ["state"]
    inputs, *actions = (np.array(column, np.float32) for column in zip(*rows, strict=True))
    return {
        "inputs": inputs,
        "input_names": np.array(["step", *names[:MOST_INPUTS]]),
        "answers": np.array(actions) + _lows(layout),
    }


def _lows(layout: Layout) -> np.ndarray:
    """What turns the positions in a flat action into values."""
    listed = [low for slot in layout.slots if slot.listed for low in slot.low]
    entries = sum(len(slot.low) for slot in layout.slots)
    return np.array(listed + [0] * (entries - len(listed)), np.float32)


def _names(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}[{place}]" for place in range(count)]
