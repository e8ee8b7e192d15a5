"""A rule that JAX cannot trace, or that remembers. It is called on the host."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.freeze import Code
from cpi_jax._src.base.kernels import on_host
from cpi_jax._src.base.purity import watching_entropy, watching_generators
from cpi_jax._src.base.pytree import i32, take
from cpi_jax._src.base.snapshot import Snapshot
from cpi_jax._src.policies.parameters import Parameters
from cpi_jax._src.runtime.layout import Layout, numbers_in
from cpi_jax._src.runtime.rules import Rule
from cpi_jax._src.world.faults import Fault, remember
from cpi_jax._src.world.host.replay import REMEMBERS
from cpi_jax._src.world.mdp import Sample, View
from cpi_jax._src.world.spaces.space import Space

EXAMINED = 256  # Observations.
OUT_OF_TURN = (
    "The rule remembers earlier steps, so it can act only in whole episodes. This asks for its "
    "action in states out of their order, as a table does, and any chooser that is not a learner. "
    "Use the default method, on a simulator or an environment."
)


class PythonRule(Code):
    """In an episode it is called for one lane, step after step. Otherwise it must not remember.

    Its `digest` is of its answers in some episodes, and is empty until it has been examined.
    """

    on_host: ClassVar[bool] = True

    def __init__(self, source: Any, space: Space, tunable: Parameters | None = None) -> None:
        self._tunable = tunable
        self.source, self.digest, self.is_random = source, b"", False
        self.rule, self._space, self._layout = Rule(source), space, Layout((), space.slots)
        self._open = contextlib.ExitStack()
        self._first_episode: list[tuple[Any, Any, Any, np.ndarray]] = []
        self._episodes, self._failed = 0, False

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PythonRule) and self._identity() == other._identity()

    def __call__(self, view: View, point: Any = None) -> jax.Array:
        """Its answer in one view, out of turn. On an environment only a `Plan` can ask it."""
        shape = jax.ShapeDtypeStruct(self._shape, jnp.float32)
        if view.encoded is not None:
            return jnp.full(shape.shape, jnp.nan, shape.dtype)
        live = jnp.array(True) if view.live is None else view.live
        given = view.observation, view.mask, view.time, live, view.episode, point
        return jax.pure_callback(self._out_of_turn, shape, *given, vmap_method="broadcast_all")

    def in_turn(self, views: View, point: Any = None) -> jax.Array:
        """Its answer for a batch of one lane, between `open` and `close`."""
        leaves, structure = jax.tree.flatten(
            (views.observation, views.mask, views.episode, views.live, take(point, None))
        )

        def answer(found: np.ndarray, *arrays: np.ndarray) -> None:
            rows = [array.copy()[0] for array in arrays]
            seen, mask, (step, seed), live, point = jax.tree.unflatten(structure, rows)
            found[:] = np.nan
            if live and not self._failed:
                with self._guarded():
                    if step == 0:
                        self._tune(point)
                    found[0] = self._next_answer(seen, mask, int(step), int(seed))

        return on_host(answer, jax.ShapeDtypeStruct((1, *self._shape), jnp.float32), *leaves)

    def open(self, passing: jax.Array) -> jax.Array:
        """Before some episodes, which must depend on the integer that is returned."""

        def opening() -> None:
            self._open.close()
            self._first_episode, self._episodes, self._failed = [], 0, False
            self._open.enter_context(self.rule.borrowed())

        return passing + self._after(passing, opening)

    def close(self, after: jax.Array) -> jax.Array:
        """After them, which `after` must depend on. The first is played again; gives any faults."""

        def closing() -> None:
            with self._open:
                for seen, mask, turn, answer in self._first_episode * self.rule.is_repeatable:
                    self._episodes = 2
                    if not np.allclose(self._next_answer(seen, mask, *turn), answer, 1e-6, 0):
                        raise InputError(REMEMBERS)

        return self._after(after, closing) * Fault.HOST.value

    def examine(self, samples: list[Sample]) -> None:
        """Ask about some episodes, twice. It need have an answer only at the start of the first."""
        rule, episodes = self.rule, self.rule.answerable([x.views for x in samples], EXAMINED)
        memory = rule.memory
        with rule.borrowed(for_probing=True):
            with watching_entropy() as seeded:
                first = rule.answers(episodes)
            rule.is_repeatable = not seeded
            if not seeded and rule.answers(episodes[::-1])[::-1] != first:
                raise InputError(REMEMBERS)
        with rule.borrowed(for_probing=True):
            memory.keeps_logs, memory.is_used = True, False
            if seeded or any(rule.answers(episodes) != first for _ in range(2)):
                memory.keeps_logs = False  # What it adds to may be its memory.
            rule.begin(0)
            with watching_generators(self.source) as moved:
                for step, (seen, mask) in enumerate(episodes[0]):
                    rule(seen, step, mask)
        self.is_random = bool(moved or seeded)
        self.digest = hashlib.sha256(b"" if seeded else repr(first).encode()).digest()

    @property
    def _shape(self) -> tuple[int, ...]:
        return (self._space.count,) if self._space.count else self._space.like.shape

    def _identity(self) -> tuple[Any, ...]:
        return id(self.source), self._space, self.digest, self._tunable

    def _tune(self, point: Any) -> None:
        self.rule.tune(self._tunable.values(point) if self._tunable else None)

    def _next_answer(self, seen: Any, mask: Any, step: int, seed: int) -> np.ndarray:
        if step == 0:
            self._episodes += 1
            self.rule.begin(seed)
        kept = jax.tree.map(np.copy, seen) if self._episodes == 1 else None
        answer = self._as_row(self.rule(seen, step, mask))
        if self._episodes == 1:
            self._first_episode.append(
                (jax.tree.map(lambda x: x[()], kept), mask, (step, seed), answer)
            )
        return answer

    def _out_of_turn(
        self, seen: Any, mask: Any, time: Any, live: Any, noise: Any, point: Any
    ) -> np.ndarray:
        live, self._failed = np.asarray(live), False
        found, rows = np.zeros((live.size, *self._shape), np.float32), np.flatnonzero(live)
        leaves, structure = jax.tree.flatten((seen, mask, time, point))
        leaves = [np.array(x).reshape(live.size, *x.shape[live.ndim :]) for x in leaves]
        with self._guarded():
            memory = Snapshot(self.source) if live.size > 1 and not self.rule.is_model else None
            for row in rows:
                observation, allowed, step, own = jax.tree.unflatten(structure, take(leaves, row))
                self._tune(own)
                found[row] = self._as_row(self.rule(observation, step, allowed))
                if memory and row == rows[0] and memory.restore(self.rule.memory.keeps_logs):
                    raise InputError(OUT_OF_TURN)
            if memory and memory.restore(self.rule.memory.keeps_logs):
                raise InputError(OUT_OF_TURN)
        return np.where(self._failed, np.float32("nan"), found).reshape(*live.shape, *self._shape)

    def _as_row(self, answer: Any) -> np.ndarray:
        if not self._space.count:
            return self._layout.flat(answer).reshape(self._shape)
        if type(answer) is not int and np.size(answer) == self._space.count > 1:
            return numbers_in(answer)
        return np.arange(self._space.count) == (
            answer if type(answer) is int else self._layout.flat(answer)
        )

    def _after(self, passing: jax.Array, action: Callable[[], None]) -> jax.Array:
        """1 if `action()` failed, or an earlier call did, and otherwise 0."""

        def acting(found: np.ndarray, _: np.ndarray) -> None:
            with self._guarded():
                action()
            found[...] = self._failed

        return on_host(acting, jax.ShapeDtypeStruct((), jnp.int32), i32(passing))

    @contextlib.contextmanager
    def _guarded(self) -> Any:
        try:
            yield
        except BaseException as error:  # Through XLA it would lose its type and its traceback.
            if not self._failed:
                remember(error)
            self._failed = True
