"""A policy that JAX cannot trace. It is called on the host, for a batch of lanes at a time."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.freeze import Code
from cpi_jax._src.base.purity import watching_entropy, watching_generators
from cpi_jax._src.world.actions import Box
from cpi_jax._src.world.faults import remember
from cpi_jax._src.world.mdp import Original, View

REMEMBERS = (
    "The policy gave two answers for one observation, without drawing random numbers, so it seems "
    "to remember earlier calls. It is called for many episodes in turn, which would mix their "
    "memories. Put what it must remember into the observation."
)


class PythonRule(Code):
    """A function of one observation, or a model with a `predict` like Stable-Baselines3's.

    Its `digest` is of its answers in some views, and is empty until it has been examined.
    """

    on_host: ClassVar[bool] = True

    def __init__(self, source: Any, num_actions: int, box: Box | None, view: View) -> None:
        self.source, self.digest, self.is_random = source, b"", False
        self._actions, self._box = num_actions, box
        self._layout = view.original and view.original.layout

    def suits(self, view: View) -> bool:
        return self._layout == (view.original and view.original.layout)

    def __call__(self, view: View, word: jax.Array | None = None) -> jax.Array:
        """Its answer in one view. A new `word` keeps XLA from reusing a random rule's last draw."""
        if not self.suits(view):
            raise InputError("This policy runs your rule in Python, so call it outside `jit`.")
        shape = jax.ShapeDtypeStruct((self._width,), jnp.float32)
        live = jnp.array(True) if view.live is None else view.live
        given = view.original or view.observation, view.mask, live, word
        return jax.pure_callback(self._callback, shape, *given, vmap_method="broadcast_all")

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PythonRule) and vars(self) == vars(other)

    def examine(self, views: View) -> None:
        """Ask twice, in two orders. It need only have an answer in the first view, a start."""
        seen, rows = views.original or views.observation, range(len(views.mask))

        def answer(row: int) -> bytes:
            try:
                return self._answers(seen, views.mask, np.array([row])).round(4).tobytes()
            except Exception:
                if row == 0:
                    raise
                return b""

        answer(0)  # This gets lazy imports out of the way.
        with watching_generators(self.source) as moved, watching_entropy() as seeded:
            forwards = list(map(answer, rows))
        self.is_random = bool(moved or seeded)
        if not self.is_random and forwards != list(map(answer, rows[::-1]))[::-1]:
            raise InputError(REMEMBERS)
        self.digest = hashlib.sha256(b"" if self.is_random else b"".join(forwards)).digest()

    @property
    def _width(self) -> int:
        return self._box.size if self._box else self._actions

    def _callback(self, seen: Any, mask: Any, live: Any, word: Any) -> np.ndarray:
        live = np.asarray(live)
        found, rows = np.zeros((live.size, self._width), np.float32), np.flatnonzero(live)
        try:
            seen, mask = jax.tree.map(
                lambda leaf: np.reshape(np.asarray(leaf), (live.size, *leaf.shape[live.ndim :])),
                (seen, mask),
            )
            found[rows] = self._answers(seen, mask, rows) if len(rows) else 0
        except BaseException as error:  # Through XLA it would lose its type and its traceback.
            found[:] = np.nan
            remember(error)
        return found.reshape(*live.shape, self._width)

    def _answers(self, seen: Any, masks: Any, rows: np.ndarray) -> np.ndarray:
        build: Callable[[Any], Any]
        if isinstance(seen, Original):
            records = np.asarray(seen.words)[rows].view(seen.layout.record)[:, 0]
            arrays, build = [*map(np.array, seen.layout.columns(records))], seen.layout.nested
        else:
            leaves, structure = jax.tree.flatten(seen)
            arrays = [leaf[rows] for leaf in leaves]
            build = functools.partial(jax.tree.unflatten, structure)
        if hasattr(self.source, "predict"):
            answers = _predicted(self.source, build(arrays), masks[rows])
        else:
            answers = [self.source(build(one)) for one in zip(*arrays, strict=True)]
        return np.array([self._as_row(answer) for answer in answers], np.float32)

    def _as_row(self, answer: Any) -> np.ndarray:
        found = np.asarray(answer)
        if found.dtype.kind in "biuf":
            if self._box and found.size == self._width:
                return found.ravel()
            if not self._box and found.shape == (self._width,):
                return found
            if not self._box and found.size == 1:
                first = self._layout.first_action if self._layout else 0
                return np.arange(first, first + self._width) == found.ravel()
        wanted = f"an action of shape {self._box.shape}" if self._box else "an integer action"
        others = "" if self._box else f" or {self._width} probabilities"
        raise InputError(f"A policy must return {wanted}{others}, not {answer!r}.")


def _predicted(model: Any, observations: Any, masks: np.ndarray) -> Any:
    """By its likeliest actions: a DQN would otherwise explore in all lanes at once."""
    options = inspect.signature(model.predict).parameters
    if "deterministic" not in options:
        raise InputError(
            f"{type(model).__name__}.predict is not like Stable-Baselines3's. Give a function from "
            "one observation to an action."
        )
    if normaliser := getattr(model, "get_vec_normalize_env", lambda: None)():
        observations = normaliser.normalize_obs(observations)
    more = {"action_masks": masks} if "action_masks" in options else {}
    actions, memory = model.predict(observations, deterministic=True, **more)
    if memory is not None:
        raise InputError("A recurrent model remembers earlier steps, and our policies may not.")
    return actions
