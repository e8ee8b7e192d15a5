"""How a list of scenarios is split: some to learn on, some to select on, and the last to test."""

from typing import Any, NamedTuple

import numpy as np

from cpi_jax._src.base.errors import InputError, check_number

HELD_OUT = 1 / 3
SELECTED_ON = 0.25  # Of those that are not held out.
FEWEST_HELD_OUT = 10  # With fewer, not even a gain on every one of them would show anything.


class Cases(NamedTuple):
    """`size` scenarios, from the one at `first`.

    With `repeats`, they are taken in turn, and a sample is the mean of so many episodes on one.
    With 0, each episode is a sample, on one drawn at random.
    """

    first: Any
    size: Any
    repeats: Any = 0


class Split(NamedTuple):
    learning: Cases
    selecting: Cases
    testing: Cases

    def order(self) -> np.ndarray:
        """Their places, shuffled within each part, so that any first few span all of its time."""
        random = np.random.default_rng(0)
        return np.concatenate([x.first + random.permutation(x.size) for x in self], dtype=np.int32)


def split_of(scenarios: int | None, held_out: float | None) -> Split | None:
    if scenarios is None:
        if held_out is not None:
            raise InputError("held_out is a share of the scenarios. Give those too.")
        return None
    share = HELD_OUT if held_out is None else check_number("held_out", held_out, 0, 1, "()")
    tested = round(share * scenarios)
    selected = max(round(SELECTED_ON * (scenarios - tested)), 1)
    learned = scenarios - tested - selected
    if tested < FEWEST_HELD_OUT or learned < 1:
        raise InputError(
            f"Of {scenarios:,} scenarios, {tested:,} would be held out. A test needs at least "
            f"{FEWEST_HELD_OUT}, and learning two more. Cut the data into shorter scenarios, or "
            "change held_out."
        )
    return Split(Cases(0, learned), Cases(learned, selected), Cases(scenarios - tested, tested))
