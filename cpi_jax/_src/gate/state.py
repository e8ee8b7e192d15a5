"""What a certified run keeps from round to round."""

import enum
from typing import Any, NamedTuple

import numpy as np

from cpi_jax._src.base.pytree import Pytree, f32, static
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.gate.measures import Measured
from cpi_jax._src.gate.outlook import Outlook
from cpi_jax._src.gate.schedule import Progress
from cpi_jax._src.gate.selection import Candidate
from cpi_jax._src.policies.policy import Improvable
from cpi_jax._src.stats.floored import Floor


class Bound(NamedTuple):
    """A lower bound on the accepted policy's gain over the first.

    Attributes:
        figures: `[4, 3]`, for a report: estimates, lower ends, upper ends and the share of episodes
            that ended, of the first policy, the accepted one and the gain. NaN if not measured.
    """

    gain: Any
    floor: Floor
    figures: Any

    @staticmethod
    def of(gain: Any) -> "Bound":
        return Bound(f32(gain), Floor.none(), f32(np.full((4, 3), np.nan)))


class Proved(NamedTuple):
    """What holds of the accepted policy.

    Attributes:
        own, start: from the distribution that `gain_from` names, and from D.
        slope: an upper bound on its first-order gain.
        looked_ahead: under an average, the length of the episodes that bore it out.
        is_excused: it stands although no gain need be proved, as a `Finding` says.
    """

    own: Bound
    start: Bound
    slope: Any
    looked_ahead: Any
    is_excused: Any

    @staticmethod
    def nothing() -> "Proved":
        """Of the first policy."""
        return Proved(Bound.of(0), Bound.of(0), f32(np.inf), f32(np.nan), np.False_)


class Setback(enum.IntEnum):
    """Why the closing round did not let a policy stand, if not for want of a bound."""

    NONE = 0
    FROM_START = 1
    LONG_RUN = 2
    UNSEEN = 3  # A table's exact values show what the test did not.


class Notes(NamedTuple):
    """What has been seen. It steers the run and its advice, and no claim rests on it.

    Attributes:
        outlook: of the latest candidate.
        rare_loss: the worst episode of any promising candidate, against the first policy.
        value: an estimate of the accepted policy's return.
        flat: every episode of the baseline had the same return.
        broken: how many candidates gave NaN or an action that is not allowed.
        rivals: with `tune`, those of the last `Selection`.
    """

    outlook: Outlook
    rare_loss: Any
    value: Any
    flat: Any
    broken: Any
    setback: Any
    rivals: Any = None


class State(Pytree):
    """`policy` is the accepted one, `memory` the chooser's, and `bounds` the shares of δ spent.

    `measured` is from the accepted policy's last test from D, or the first policy's.
    """

    gain_from: str = static()
    policy: Improvable
    first: Improvable
    candidate: Candidate
    memory: Any
    meter: Meter
    bounds: Any
    proved: Proved
    progress: Progress
    notes: Notes
    updates: Any
    stop: Any
    measured: Measured | None
