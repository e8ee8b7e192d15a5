"""A seed decides an episode. If it gives another on a second playing, no bound would hold."""

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.purity import watching_entropy
from cpi_jax._src.runtime.layout import Layout
from cpi_jax._src.runtime.plan import Plan
from cpi_jax._src.world.host.player import Episode, Job, Player

VOID = "Episodes would not be independent, and no bound would hold."
SURVIVES = (
    "State survives `reset`: the same seed and actions gave another episode the second time{}. "
    f"{VOID} Have `reset` set the whole state, and draw from self.np_random whatever should vary, "
    "such as the day of a data file. Leave out wrappers that learn as they go, such as "
    "NormalizeObservation and NormalizeReward."
)
UNSEEDED = (
    "The environment draws from a generator that no seed reaches, such as a new "
    "np.random.default_rng(), so we cannot check that its episodes are independent. Draw from "
    "self.np_random. If you are sure that nothing survives `reset`, give independent=True."
)
METRICS_DIFFER = (
    "The same seed and actions gave other metrics the second time. A metric must be what its own "
    "step adds: not a count that `reset` leaves as it is, nor a time on the clock."
)
REMEMBERS = (
    "The rule's memory survives from one episode to the next: it acted otherwise on the same "
    f"observations the second time. {VOID} Give it a `reset` method that clears all of it."
)


def replay(player: Player, plan: Plan, earlier: Episode, most: int) -> int:
    """Play up to `most` steps of a recorded episode again, and return how many that took."""
    job = earlier.job._replace(most=min(most, len(earlier.moments)))
    (again,) = player.play(plan, [job])
    culprit = first_difference(player.recipe.layout, earlier, again)
    if culprit == "policy":
        raise InputError(REMEMBERS)
    if culprit == "metrics":
        raise InputError(METRICS_DIFFER)
    if culprit:
        raise InputError(_cause(player, job))
    return len(again.rewards)


def first_difference(layout: Layout, one: Episode, other: Episode) -> str | None:
    """What differs first in the steps that both have: "environment", "policy" or "metrics"."""
    for ours, theirs in zip(one.moments, other.moments, strict=False):
        seen = ([f.within(each.observation) for f in layout.fields] for each in (ours, theirs))
        masks = [layout.mask(each.mask) for each in (ours, theirs)] if layout.masked else [0, 0]
        if not (all(map(_alike, *seen)) and _alike(*masks)):
            return "environment"
        if not _alike(layout.flat(ours.action), layout.flat(theirs.action)):
            return "policy"
        if not _alike(ours.outcome, theirs.outcome):
            return "environment"
    for given, again in zip(one.metrics[: len(one.moments)], other.metrics, strict=False):
        if given.keys() != again.keys() or not all(_alike(given[n], again[n]) for n in given):
            return "metrics"
    return None


def all_alike(layout: Layout, some: Sequence[Episode], others: Sequence[Episode]) -> bool:
    differences = (first_difference(layout, *pair) for pair in zip(some, others, strict=False))
    return len(some) == len(others) and not any(differences)


def layers_of(env: Any) -> Iterator[Any]:
    """Its wrappers, from the outermost, and then the environment itself."""
    while env is not env.unwrapped:
        yield env
        env = env.env
    yield env


def _alike(one: Any, other: Any) -> bool:
    """Another process may round a sum otherwise."""
    return np.array_equal(one, other) or np.allclose(one, other, 1e-6, 0, equal_nan=True)


def _cause(player: Player, job: Job) -> str:
    plan, states = player.recipe.at_random(), []
    for _ in range(2):
        with watching_entropy() as unseeded:
            player.play(plan, [job, job._replace(most=1)])
        states.append(dict(attributes_in(player.env)))
    if unseeded:
        return UNSEEDED
    names = [name for name, state in states[0].items() if state != states[1].get(name)]
    return SURVIVES.format(f". These differ after it: {', '.join(names[:6])}" * bool(names))


def attributes_in(env: Any) -> Iterator[tuple[str, bytes]]:
    for layer in layers_of(env):
        for name, value in (vars(type(layer)) | vars(layer)).items():
            with contextlib.suppress(Exception):
                if name != "env":
                    yield f"{type(layer).__name__}.{name}", pickle.dumps(value)
