"""A table's policy, by its own labels for states and actions."""

from typing import Any

import numpy as np

from cpi_jax._src.base.errors import InputError


class TableAgent:
    """Acts through one episode after another, and counts the steps.

    Attributes:
        tables: state → action → probability: one, or under a `horizon` one for each step.
        step: the steps so far in this episode.
    """

    def __init__(self, tables: list[dict[Any, Any]], horizon: int | None, seed: Any = None) -> None:
        self.tables, self.horizon = tables, horizon
        self.step, self._rng = 0, np.random.default_rng(seed)

    def reset(self, seed: int | None = None) -> None:
        """Begin an episode. A seed decides the agent's random choices in it."""
        self.step, self._rng = 0, self._rng if seed is None else np.random.default_rng(seed)

    def act(self, state: Any, mask: Any = None) -> Any:
        """The action for this step. No mask is needed, since the table knows what is allowed."""
        action = self.draw(state, self.step)
        self.step += 1
        return action

    def __call__(self, state: Any) -> Any:
        return self.act(state)

    def draw(self, state: Any, step: Any) -> Any:
        actions, chances = zip(*self.probabilities(state, step).items(), strict=True)
        return actions[self._rng.choice(len(actions), p=np.divide(chances, sum(chances)))]

    def probabilities(self, state: Any, step: Any) -> dict[Any, float]:
        if self.horizon is not None and (step is None or step not in range(self.horizon)):
            raise InputError(
                f"This policy depends on the step. Give step=, from 0 to {self.horizon - 1}."
            )
        table = self.tables[0 if self.horizon is None else step]
        if state not in table:
            raise InputError(f"{state!r} is not a state that has actions.")
        return dict(table[state])
