"""Monte Carlo estimates with confidence intervals, for any problem."""

from cpi_jax._src.engine.samples import sample_examples
from cpi_jax._src.estimators.estimate import (
    Estimate,
    action_values,
    advantages,
    gain,
    policy_advantage,
    returns,
)
from cpi_jax._src.estimators.metered import sample_gain, sample_steps, walkers
from cpi_jax._src.estimators.occupancy import StateSample, occupancy, states

__all__ = [
    "Estimate",
    "StateSample",
    "action_values",
    "advantages",
    "gain",
    "occupancy",
    "policy_advantage",
    "returns",
    "sample_examples",
    "sample_gain",
    "sample_steps",
    "states",
    "walkers",
]
