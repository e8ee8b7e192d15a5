"""A rule as people write it: with a `step` parameter, with memory, with or without `reset`."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.reach import Generators, Snapshot, is_environment
from cpi_jax._src.runtime.layout import Layout, numbers_in

Episodes = Sequence[Sequence[tuple[Any, Any]]]  # An observation and a mask at each step.

LONGEST_ASKED = 32
CHANGED = (
    "The rule is not the one that was tested: it gives other actions for observations that were "
    "recorded then. The certificate does not apply to it. Give the rule as it was, or run again."
)
NORMALISED = (
    "The model was trained under VecNormalize, whose statistics are not saved with it, so it would "
    "get raw observations. Call model.set_env(VecNormalize.load(FILE, env)) first, or give a "
    "function from one observation to an action."
)


class Rule:
    """A function of one observation, or a model with a `predict` like Stable-Baselines3's.

    An episode begins with its `reset`. If it has none, its memory is put back as it was given.

    Attributes:
        remembers: its memory has had to be put back.
        keeps_logs: lists, sets and dicts that it only adds to are left alone.
        is_repeatable: it draws from no generator that we cannot seed.
    """

    def __init__(self, source: Any) -> None:
        self.source, self.reset = source, reset_of(source)
        self.is_model = hasattr(source, "predict")
        self.takes_step = not self.is_model and takes_step(source)
        self.remembers, self.keeps_logs, self.is_repeatable = False, False, True
        self._snapshot: Snapshot | None = None
        self._generators: Generators | None = None
        self._model_state: Any = None
        if self.is_model:
            self._options = _checked_options(source)

    def __call__(self, observation: Any, step: Any, mask: Any = None) -> Any:
        if self.is_model:
            return self._predicted(observation, mask)
        if not self.takes_step:
            return self.source(observation)
        if step is None:
            raise InputError("The rule has a parameter `step`. Give step=, from 0.")
        return self.source(observation, step=int(step))

    @contextlib.contextmanager
    def borrowed(self, *, for_probing: bool = False) -> Iterator[None]:
        """For some episodes. Afterwards all generators are restored, and it is ready for another.

        Whatever its own `reset` leaves must stay, as in the user's loop, so that replays see it.
        """
        self.hold()
        self._generators = Generators(None if self.is_model else self.source)
        try:
            with self._generators.kept():
                yield
                if self.reset:
                    self.reset()
        finally:
            if for_probing or not self.reset:
                self.put_back()
            if for_probing and self._snapshot is not None:
                self._snapshot.restore()
            self._snapshot = self._generators = None

    def hold(self) -> None:
        """Take its memory, as it is now, for the beginning of every episode."""
        self._snapshot = None if self.is_model else Snapshot(self.source)

    def put_back(self) -> None:
        if self._snapshot is not None:
            self.remembers |= self._snapshot.restore(self.keeps_logs)

    def begin(self, seed: int | None = None) -> None:
        """Before an episode. A seed decides its random numbers, while it is borrowed."""
        self._model_state = None
        if seed is not None and self._generators is not None:
            self._generators.seed(seed)
        (self.reset or self.put_back)()

    def answers(self, episodes: Episodes) -> list[list[list[float]]]:
        """At each step of each, while it is borrowed."""
        found = []
        for episode in episodes:
            self.begin(0)
            steps = enumerate(copy.deepcopy(episode))
            found.append([_as_numbers(self(seen, n, mask)) for n, (seen, mask) in steps])
        return found

    def answerable(self, episodes: Episodes, most: int) -> Episodes:
        """Up to `most` of their steps. Each is cut where the rule fails, but for the first step."""
        kept: list[Any] = []
        with self.borrowed(for_probing=True):
            for episode in episodes:
                self.begin(0)
                kept.append([])
                for step, (seen, mask) in enumerate(episode[: min(most, LONGEST_ASKED)]):
                    try:
                        _as_numbers(self(copy.deepcopy(seen), step, mask))
                    except Exception:  # Its own episodes may never come here.
                        if len(kept) == 1 and step == 0:
                            raise
                        break
                    kept[-1].append((seen, mask))
                most -= len(kept[-1])
        return [episode for episode in kept if episode]

    def check(self, record: Mapping[str, Any], layout: Layout) -> None:
        """Refuse it unless it gives the answers that were recorded for some episodes."""
        self.remembers, self.keeps_logs = record["remembers"], record["keeps_logs"]

        def rebuilt(values: list[Any]) -> Any:
            return layout.nested([x[()] for x in map(np.array, values, record["dtypes"])])

        episodes = [[(rebuilt(step), None) for step in each] for each in record["observations"]]
        with self.borrowed(for_probing=True):
            new, old = numbers_in(self.answers(episodes)), numbers_in(record["answers"])
        if new.shape != old.shape or not np.allclose(new, old, rtol=1e-4, atol=1e-5):
            raise InputError(CHANGED)

    def _predicted(self, observation: Any, mask: Any) -> Any:
        """By its likeliest actions."""
        if normaliser := _normaliser_of(self.source):
            observation = normaliser.normalize_obs(observation)
        options = {"action_masks": mask} if "action_masks" in self._options else {}
        if self._model_state is not None:
            options["state"] = self._model_state
        action, self._model_state = self.source.predict(observation, deterministic=True, **options)
        return action


def takes_step(rule: Any) -> bool:
    bound = isinstance(rule, functools.partial) and "step" in rule.keywords
    return not bound and "step" in list(_parameters(rule))[1:]


def reset_of(rule: Any) -> Callable[[], Any] | None:
    """That of the rule, or of the object whose method it is."""
    inner = rule.func if isinstance(rule, functools.partial) else rule
    owner = getattr(inner, "__self__", inner)
    reset = None if is_environment(owner) else getattr(owner, "reset", None)
    optional = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    needs = [
        p for p in _parameters(reset).values() if p.default is p.empty and p.kind not in optional
    ]
    return reset if callable(reset) and not needs else None


def _as_numbers(answer: Any) -> list[float]:
    try:
        return numbers_in(answer).tolist()
    except InputError:
        raise InputError(f"A policy must return numbers as its action, not {answer!r}.") from None


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def _checked_options(model: Any) -> set[str]:
    options = set(_parameters(model.predict))
    if "deterministic" not in options:
        raise InputError(
            f"{type(model).__name__}.predict is not like Stable-Baselines3's. Give a function from "
            "one observation to an action."
        )
    if getattr(model, "_last_original_obs", None) is not None and not _normaliser_of(model):
        # A model with a replay buffer always has that attribute, so only its values can tell.
        last = model._last_obs
        if not hasattr(model, "buffer_size") or (
            isinstance(last, np.ndarray) and not model.observation_space.contains(last[0])
        ):
            raise InputError(NORMALISED)
    return options


def _normaliser_of(model: Any) -> Any:
    return getattr(model, "get_vec_normalize_env", lambda: None)()
