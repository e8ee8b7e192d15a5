"""Broken assumptions that are found while sampling. All but a candidate's void a run."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cpi_jax._src.base.errors import InputError


class Fault(enum.IntFlag):
    REWARD = 1
    ACTION = 2
    RETURN = 4
    STATE = 8
    STEP_SIZE = 16
    MASK = 32
    HOST = 64
    METRIC = 128
    DENOMINATOR = 256


_MESSAGES = {
    Fault.HOST: "The environment or the rule raised an exception.",
    Fault.STEP_SIZE: "`step_size` gave an α that is NaN or not from 0 to 1.",
    Fault.STATE: "The simulator reached a state or observation that holds NaN. Mend `step`.",
    Fault.MASK: (
        "The action mask allows no action in a state where the episode goes on. Allow one, or "
        "have `step` return terminated=True on the way there."
    ),
    Fault.ACTION: (
        "The policy gave an action that is out of range or not allowed, or probabilities that "
        "are negative, NaN or do not sum to 1. Mend the policy or `action_mask`."
    ),
    Fault.REWARD: (
        "The simulator gave a reward that is NaN, infinite or outside `reward_range`. "
        "Widen the range, or mend `step`."
    ),
    Fault.METRIC: "A metric was NaN or infinite. Mend `step`.",
    Fault.DENOMINATOR: (
        "A ratio in `require` divides by a total that was negative in an episode, so its limit "
        "could mean the opposite of what it says. Divide by one that never is."
    ),
    Fault.RETURN: (
        "An episode's return fell outside the return range. Widen `return_range` or leave it out."
    ),
}


_caught: list[BaseException] = []  # The last exception from a user's code, in a callback.


def remember(error: BaseException, *, unless_another: bool = False) -> None:
    """Keep an exception that a fault will stand for until the program has returned."""
    if not (unless_another and _caught):
        _caught[:] = [error]


def raise_caught() -> None:
    if _caught:
        raise _caught.pop()


def forget() -> None:
    """Before new work: `run` reports a failure without raising its exception."""
    _caught.clear()


def union(flags: jax.Array) -> jax.Array:
    """All the flags along the first axis."""
    return jnp.bitwise_or.reduce(flags, axis=0)


def raise_for_faults(faults: ArrayLike) -> None:
    """Raise for the most basic fault among the flags, if there is one.

    Where the user's own code raised an exception, that is raised again.
    """
    flags = np.bitwise_or.reduce(np.asarray(faults), axis=None)
    theirs = Fault.HOST if flags & Fault.MASK else Fault.HOST | Fault.ACTION | Fault.REWARD
    if flags & theirs:  # No rule is to blame for raising where it has no action to choose.
        raise_caught()
    for fault in _MESSAGES:
        if flags & fault:
            raise InputError(message_of(fault))


def message_of(fault: Fault) -> str:
    return f"{_MESSAGES[fault]} No result holds, so none is given."
