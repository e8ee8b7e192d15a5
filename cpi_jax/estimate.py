"""Monte Carlo estimates with confidence intervals, for any problem."""

from cpi_jax._src.sampling.estimators import (
    Estimate,
    action_values,
    advantages,
    gain,
    policy_advantage,
    returns,
)
from cpi_jax._src.sampling.occupancy import StateSample, occupancy, states
from cpi_jax._src.sampling.pairs import sample_gain
from cpi_jax._src.sampling.samples import sample_examples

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
    "states",
]
