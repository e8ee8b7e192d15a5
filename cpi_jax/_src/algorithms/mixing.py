"""What the algorithms that mix in greedy policies have in common."""

from typing import Any

import jax

from cpi_jax._src import theory
from cpi_jax._src.algorithms.choosers.chooser import Chooser
from cpi_jax._src.algorithms.choosers.learned import PolicySearch
from cpi_jax._src.algorithms.choosers.pooled import Pooled
from cpi_jax._src.algorithms.interface import REPORT_SHARE, Algorithm
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.noise import split
from cpi_jax._src.base.pytree import Scalar, f32, i32, static
from cpi_jax._src.policies.coerce import as_policy, is_plain_table
from cpi_jax._src.policies.mixture import Mixture
from cpi_jax._src.policies.policy import Improvable, Policy
from cpi_jax._src.policies.table import TablePolicy
from cpi_jax._src.problem.faults import Fault
from cpi_jax._src.problem.mdp import MDP, ROUNDING
from cpi_jax._src.problem.table import TabularMDP
from cpi_jax._src.sampling.meter import Meter

COMPRESSION_STATES = 512


class MixingAlgorithm(Algorithm, kw_only=True):
    """An algorithm whose update is (1 − α)π + απ′, for a π′ from a chooser."""

    chooser: Chooser | None = None
    capacity: int = static(default=8)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_count("capacity", 1, 1024)
        if not isinstance(self.chooser, Chooser | None):
            raise InputError(f"Expected a chooser such as Regression(), not {self.chooser!r}.")

    def default_chooser(self, problem: MDP) -> Chooser:
        return Pooled(plan=False) if is_plain_table(problem) else PolicySearch()

    def chooser_for(self, problem: MDP) -> Chooser:
        return self.chooser or self.default_chooser(problem)

    def prepare(self, problem: MDP, policy: Policy, meter: Meter) -> tuple[Improvable, Any, Meter]:
        """`policy` in a form that can take updates, the chooser's memory, and the run's meter."""
        key, chooser_key = split(meter.key)
        memory = self.chooser_for(problem).init(problem, chooser_key)
        policy, meter = vetted(problem, policy, meter._replace(key=key))
        if is_plain_table(problem) and isinstance(policy, TablePolicy):
            return policy, memory, meter
        like = jax.eval_shape(self.choose, problem, policy, memory, meter, f32(0))[0]
        return Mixture.of(policy, like, self.capacity), memory, meter

    def choose(
        self, problem: MDP, policy: Policy, memory: Any, meter: Meter, effort: jax.Array
    ) -> tuple[Policy, Any, Meter]:
        chooser = self.chooser_for(problem)
        greedy, memory, meter = chooser.choose(problem, policy, memory, meter, effort)
        greedy, meter = vetted(problem, as_policy(problem, greedy), meter)
        return greedy, memory, meter


class CertifyingAlgorithm(MixingAlgorithm, kw_only=True):
    """One that also has a failure probability, and an accuracy in either of two units."""

    delta: Scalar = 0.05
    tolerance: Scalar | None = None
    epsilon: Scalar | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("delta", 1e-30, 1, "[)")
        self._check_number("tolerance", 0, ends="()")
        self._check_number("epsilon", 0, ends="()")
        if self.tolerance is not None and self.epsilon is not None:
            raise InputError("Give a tolerance or an epsilon, not both: each sets the other.")

    @property
    def _own_delta(self) -> jax.Array:
        return f32(self.delta) * (1 - REPORT_SHARE)

    def _accuracy(self, problem: MDP) -> jax.Array:
        """ε in units of the return, or 0 if there is none."""
        gap = 1 - f32(problem.discount)
        if self.epsilon is not None:
            return f32(self.epsilon) / gap
        return f32(0 if self.tolerance is None else self.tolerance) * gap / 2


def conservative_step(problem: MDP, advantage: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Corollary 4.2's α and its gain, less what storing the mixture in float32 could lose."""
    width, discount = problem.return_width(), f32(problem.discount)
    gain = theory.conservative_gain(advantage, width) - ROUNDING * width / (1 - discount)
    return theory.conservative_alpha(advantage, width, discount), gain


def with_room(problem: MDP, policy: Improvable, key: jax.Array) -> Improvable:
    """`policy`, compressed if it is a full mixture."""
    return policy.making_room(lambda: problem.restart_views(key, COMPRESSION_STATES))


def vetted(problem: MDP, policy: Policy, meter: Meter) -> tuple[Policy, Meter]:
    """A table is sampled unchecked, for speed, so one that was traced is checked here, whole."""
    if not isinstance(policy, TablePolicy):
        return policy, meter
    policy, valid = policy.normalised(problem.mask if isinstance(problem, TabularMDP) else True)
    return policy, meter.charged(0, i32(~valid) * Fault.ACTION.value)
