"""Choosers propose the policy that an algorithm mixes in."""

from cpi_jax._src.algorithms.choosers.chooser import Chooser
from cpi_jax._src.algorithms.choosers.learned import PolicySearch, Regression
from cpi_jax._src.algorithms.choosers.learner import Learner
from cpi_jax._src.algorithms.choosers.oracle import ExactGreedy
from cpi_jax._src.algorithms.choosers.pooled import Pooled

__all__ = ["Chooser", "ExactGreedy", "Learner", "PolicySearch", "Pooled", "Regression"]
