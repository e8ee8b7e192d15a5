"""A policy exported by cpi-jax. It needs only NumPy.

    agent = Agent()
    agent.reset()  # Before each episode.
    action = agent.act(state)

States and actions are the table's own labels. `CERTIFICATE` says what is known about the policy.
"""

from typing import Any

import numpy as np

from cpi_jax._src.runtime.tables import TableAgent

_rng = np.random.default_rng()


class Agent(TableAgent):
    """Call `reset()` before each episode, and `act(state)` at each of its steps.

    Args:
        rule: never needed, since the table holds all that your rule does.
        seed: it decides any random choice.
    """

    def __init__(self, rule: Any = None, *, seed: Any = None) -> None:
        super().__init__(TABLES, HORIZON, seed)


def act(
    state: Any, *, step: int | None = None, rule: Any = None, rng: np.random.Generator = _rng
) -> Any:
    """An action for one state. `step` counts from 0, and is needed if `HORIZON` is not None."""
    return TableAgent(TABLES, HORIZON, rng).draw(state, step)


def probabilities(state: Any, *, step: Any = None) -> dict[Any, float]:
    """The probability of each action that the policy may take."""
    return TableAgent(TABLES, HORIZON, _rng).probabilities(state, step)


# The policy's own data.
CERTIFICATE: Any
HORIZON: Any
TABLES: Any
