"""Runs any algorithm, whole under `jit` or a round at a time from the host."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.control import Kernel, is_host_driven, parallel_kernel, xp
from cpi_jax._src.base.count import Count
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.kernels import in_turn
from cpi_jax._src.base.purity import is_users
from cpi_jax._src.base.pytree import Pytree, f32, i32, is_traced, parts_of, put
from cpi_jax._src.interfaces.algorithm import (
    Algorithm,
    AlgorithmState,
    Claims,
    Info,
    Review,
    Stop,
    call_extension,
    check_algorithm,
)
from cpi_jax._src.policies.coerce import PolicyLike, as_problem, is_plain_table
from cpi_jax._src.policies.policy import Policy
from cpi_jax._src.policies.tuned import Tuned
from cpi_jax._src.world.mdp import MDP
from cpi_jax._src.world.table import TabularMDP
from cpi_jax._src.world.terms import Terms

if TYPE_CHECKING:
    import pandas

IDLE_ROUNDS = 160  # A curve has room for so many rounds without an update.
FRAMED = "alpha", "gain_at_least", "estimated_return", "floor", "over_first"


class Inputs(NamedTuple):
    """What a run needs, apart from its key. All of the user's code that it certifies is frozen.

    `stored` is the policy that the run will keep, without its arrays, if the algorithm brings code
    of the user's into it, such as a network's features. A change in that code then recompiles.
    """

    problem: MDP
    algorithm: Algorithm
    first: Policy
    budget: Count
    stored: Policy | None = None


class History(Pytree):
    """`[max_updates]`, one entry for each update, then padding: 0 steps and NaN."""

    simulator_steps: Count
    alpha: jax.Array
    gain_at_least: jax.Array
    estimated_return: jax.Array
    floor: jax.Array
    over_first: jax.Array
    from_start: jax.Array


class Curve(Pytree):
    """One row for each round, then padding. If there are too many, the last row is overwritten."""

    steps: Count
    learner_return: jax.Array
    accepted_return: jax.Array
    gain_at_least: jax.Array
    alpha: jax.Array
    entropy: jax.Array
    kl: jax.Array


class Run(Pytree):
    """A run as arrays, so that it can pass through `jit` and `vmap`. `plot` and `save` take it.

    Attributes:
        state: the algorithm's own state.
        updates: how many entries of `history` are filled. The rest have 0 steps and NaN.
        history: `simulator_steps`, `alpha`, `gain_at_least`, `estimated_return` and `floor`, each
            `[max_updates]`, and whether each gain is `over_first` and `from_start`. Here a return
            is always in rewards: costs are negated.
        certificate: its `Claims`, or None.
    """

    state: AlgorithmState
    updates: jax.Array
    history: History
    certificate: Claims | None
    _curve: Curve
    _rounds: jax.Array
    _review: Review | None = None
    _terms: Terms | None = None

    @property
    def policy(self) -> Policy:
        """The last policy. For a batch of runs, use it under `vmap`."""
        return self._for_users(self.state.policy)

    @property
    def stop(self) -> jax.Array:
        """A `Stop` code."""
        return self.state.stop

    @property
    def stop_reason(self) -> Any:
        """Outside `jit`: `stop` as a word such as "budget", or for a batch an array of words."""
        return np.array([stop.name.lower() for stop in Stop])[np.asarray(self.stop)]

    @property
    def simulator_steps(self) -> Count:
        """Read it with `int` or `np.asarray`."""
        return self.state.meter.spent

    def _for_users(self, policy: Policy) -> Policy:
        layout = self._terms and self._terms.layout
        return policy._replace(_layout=layout) if layout else policy

    def to_frame(self) -> "pandas.DataFrame":
        """Outside `jit`: for each run, a row at step 0, one for each update, and one at its end.

        Returns:
            The columns of `history`, without padding, and `run` (the flat position in a batch),
            `update`, `stop_reason` and `total_gain_at_least`, which is over the first policy.
        """
        import pandas  # Slow to import.

        updates = np.reshape(self.updates, (-1, 1))
        blank, size = np.full(updates.shape, np.nan), (len(updates), -1)

        def framed(entries: Any, first: Any = blank, last: Any = blank) -> np.ndarray:
            ends = (np.asarray(end).reshape(size) for end in (first, entries, last))
            return np.hstack([*ends])

        history, claims, zeros = self.history, self.certificate, 0 * updates
        columns = {
            "simulator_steps": framed(history.simulator_steps, zeros, self.simulator_steps),
            **{name: framed(getattr(history, name)) for name in FRAMED},
        }
        sums = np.cumsum(gains := np.asarray(history.gain_at_least), -1)
        totals = sums - np.fmax.accumulate(np.where(history.over_first, sums - gains, 0), -1)
        ends = (blank, blank) if claims is None else (zeros, claims.gain_at_least)
        columns["total_gain_at_least"] = framed(totals, *ends)
        run, place = np.indices(columns["alpha"].shape)
        kept = (place <= updates) | (place == place.max())
        columns = {"run": run, "update": np.minimum(place, updates)} | columns
        columns["stop_reason"] = np.ravel(self.stop_reason)[run]
        columns["over_first"] = columns["over_first"] == 1
        return pandas.DataFrame({name: column[kept] for name, column in columns.items()})


def run(
    problem: MDP,
    algorithm: Algorithm,
    key: jax.Array,
    *,
    budget: Any,
    init: PolicyLike = None,
    tune: Mapping[str, Any] | None = None,
    require: str | Sequence[str] = (),
) -> Run:
    """Run `algorithm` from the policy `init` until it stops, within `budget` simulator steps.

    This is a pure function: use it under `jit`, and under `vmap` over keys, settings and
    same-shaped tables. A fault gives `Stop.FAILED` and a NaN certificate, not an error.

    Args:
        problem: a `Problem`, a table, or what `from_gymnasium` returns.
        algorithm: such as `CPI()`.
        key: one JAX key.
        budget: a number, which may be traced.
        init: a `Policy`, a function of the observation, a `[states, actions]` table, or "uniform".
            Default: uniform.
        tune, require: as for `solve`.

    Returns:
        Arrays of fixed shape. Under `vmap`, each has the batch as its first axis.
    """
    inputs = inputs_of(problem, algorithm, init, budget, tune, require)
    inputs.problem.close()
    return _run(inputs, key)


def inputs_of(
    problem: MDP,
    algorithm: Algorithm,
    init: PolicyLike,
    budget: Any,
    tune: Any = None,
    require: Any = (),
) -> Inputs:
    """Checked and frozen. With no budget, they have the algorithm's own."""
    check_algorithm(algorithm)
    problem = as_problem(problem, init)._requiring(require)
    if tune is not None:
        if isinstance(problem, TabularMDP):
            raise InputError("tune is for a simulator or an environment. A table needs no rule.")
        init, algorithm = Tuned.of(init, problem.space, tune), algorithm._tuning()
    if budget is None:
        budget, algorithm = algorithm.default_budget(problem), algorithm._without_budget(problem)
    first, limit = algorithm.checked_inputs(problem, init, budget)
    if not (is_traced(limit) or is_plain_table(problem)):
        algorithm = algorithm._sized_for(int(limit))
    inputs = Inputs(problem, algorithm, first, limit)
    if is_plain_table(problem) or not any(map(_is_users_code, parts_of(algorithm))):
        return inputs  # On a plain table, what is certified is stored as a table.
    stored = jax.eval_shape(lambda inputs: _first_state(inputs, jax.random.key(0)).policy, inputs)
    stored = stored.frozen(problem.example_view())
    return inputs._replace(stored=jax.tree.map(lambda _: None, stored))


def begin(inputs: Inputs, key: jax.Array) -> Run:
    state = (beginning if is_host_driven() else _first_state)(inputs, key)
    size = inputs.algorithm.max_updates
    history = History(*_blank(size, 4), *[xp.zeros(size, bool)] * 2)
    return Run(state, i32(0), history, None, Curve(*_blank(size + IDLE_ROUNDS, 6)), i32(0))


def advance(inputs: Inputs, now: Run) -> Run:
    """One step of the algorithm, recorded."""
    whole = is_host_driven() and not inputs.algorithm._made_of_kernels
    state, info = (stepping if whole else _step)(inputs, now.state)
    claims, steps, unknown = inputs.algorithm.claims(state), state.meter.spent, f32(np.nan)
    from_start = xp.array(claims is not None and claims.gain_from == "start")
    facts = info.alpha, info.gain_at_least, info.estimated_return, info.floor
    entry = History(steps, *facts, info.over_first, from_start)
    point = Curve(
        steps=steps,
        learner_return=info.estimated_return if claims is None else info.learner_return,
        accepted_return=info.estimated_return,
        gain_at_least=unknown if claims is None else claims.gain_at_least,
        alpha=xp.where(info.updated, info.alpha, unknown),
        entropy=info.entropy,
        kl=info.kl,
    )
    last = len(now._curve.kl) - 1
    history = put(now.history, xp.where(info.updated, now.updates, len(now.history.alpha)), entry)
    curve = put(now._curve, xp.minimum(now._rounds, last), point)
    return Run(state, now.updates + i32(info.updated), history, None, curve, now._rounds + 1)


def summed_up(inputs: Inputs, run: Run) -> Run:
    """With what follows from its state."""
    problem, algorithm, state = inputs.problem, inputs.algorithm, run.state
    terms = jax.tree.map(xp.asarray, Terms.of(problem, algorithm.name))
    review = algorithm._review(problem, state)
    return run._replace(certificate=algorithm.claims(state), _review=review, _terms=terms)


def in_float32(inputs: Inputs) -> Inputs:
    """Python's floats are weakly typed, and would be converted anew at each of many uses."""
    return jax.tree.map(lambda x: f32(x) if jax.typeof(x).dtype == jnp.float32 else x, inputs)


@jax.jit
def _run(inputs: Inputs, key: jax.Array) -> Run:
    def whole() -> Run:
        given = in_float32(inputs)
        end = jax.lax.while_loop(
            lambda now: now.stop == Stop.RUNNING, lambda now: advance(given, now), begin(given, key)
        )
        return summed_up(given, end)

    return in_turn(whole)


def _first_state(inputs: Inputs, key: jax.Array) -> Any:
    return inputs.algorithm.init(inputs.problem, key, budget=inputs.budget, init=inputs.first)


def _step(inputs: Inputs, state: Any) -> tuple[Any, Info]:
    state, info = call_extension(inputs.algorithm.step, inputs.problem, state)
    return state, info.as_arrays()


beginning, stepping = Kernel(_first_state, brief_from=1e6), parallel_kernel(_step)


def _blank(size: int, columns: int) -> list[Any]:
    zeros = xp.zeros(size, xp.int32)
    return [Count(zeros, zeros), *[xp.full(size, xp.nan, xp.float32)] * columns]


def _is_users_code(part: Any) -> bool:
    return callable(part) or (isinstance(part, Pytree) and is_users(part))
