"""What a certificate says of its problem, in a form that can leave `jit` and `vmap`."""

from typing import Any

from cpi_jax._src.base.control import driven_by, xp
from cpi_jax._src.base.pytree import Pytree, numpy_for, static
from cpi_jax._src.base.scenarios import Split
from cpi_jax._src.runtime.layout import Layout
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.requirements import Requirement
from cpi_jax._src.world.table import TabularMDP

COPIED = (
    *("costs", "discount", "horizon", "warm_up", "window"),
    *("bounded", "counts_whole_episodes", "metrics"),
)


class Terms(Pytree, kw_only=True):
    """`MDP` documents most of these.

    Attributes:
        limits: the range of returns.
        uniform_over: on a table with equal restart weights, how many states have one; else 0.
        layout: of a simulator's observations.
    """

    method: str = static()
    costs: bool = static()
    horizon: int | None = static()
    warm_up: int | None = static()
    window: int | None = static()
    bounded: bool = static()
    counts_whole_episodes: bool = static()
    num_states: int | None = static()
    layout: Layout | None = static()
    metrics: tuple[str, ...] = static()
    requirements: tuple[Requirement, ...] = static()
    split: Split | None = static()
    discount: Any
    start_share: Any
    limits: tuple[Any, Any]
    uniform_over: Any

    @staticmethod
    def of(problem: MDP, method: str = "") -> "Terms":
        share, states, uniform_over = problem.start_share, None, 0
        if isinstance(problem, TabularMDP):
            states, weights = problem.num_states, problem.restart
            even = ((weights == weights.max()) | (weights == 0)).all()
            uniform_over = even * numpy_for(weights).count_nonzero(weights)
        share = xp.where(problem.restarts_at_start(), 1, share)
        with driven_by(None):
            layout = None if states else problem.layout
        return Terms(
            **{name: getattr(problem, name) for name in COPIED},
            method=method,
            num_states=states,
            layout=layout,
            requirements=problem._requirements,
            split=problem._split,
            start_share=share,
            limits=problem.return_limits(),
            uniform_over=uniform_over,
        )

    def describe_restart(self) -> str:
        share, wide = float(self.start_share), "the problem's own"
        if self.uniform_over:
            wide = f"uniform over {int(self.uniform_over):,} of {self.num_states:,} states"
        if share == 1:
            return "the start distribution"
        return wide + (f", mixed with {100 * share:g}% start states" if share else "")
