"""A rule as people write it: with a `step` parameter, with memory, with or without `reset`."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.reach import is_environment, is_installed
from cpi_jax._src.runtime.layout import Layout, numbers_in
from cpi_jax._src.runtime.memory import Memory
from cpi_jax._src.runtime.parameters import owner_of, parameters_of, with_parameters

Episodes = Sequence[Sequence[tuple[Any, Any]]]  # An observation and a mask at each step.

LONGEST_ASKED, LONGEST_WATCHED = 32, 4096
CHANGED = (
    "The rule is not the one that was tested: it gives other actions for observations that were "
    "recorded then. The certificate does not apply to it. Give the rule as it was, or run again."
)
GROWS = (
    "The rule's memory survives from one episode to the next: what it adds to a list, a set or a "
    "dict changes its actions later on. Give it a `reset` method that clears that."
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
        is_repeatable: it draws from no generator that we cannot seed.
    """

    def __init__(self, source: Any, parameters: Mapping[str, Any] | None = None) -> None:
        self.source, self.reset, self.is_repeatable = source, reset_of(source), True
        self.is_model, self.takes_step = is_model(source), takes_step(source)
        is_foreign = self.is_model and is_installed(type(source).__module__)
        self.memory = Memory(None if is_foreign else source, self.reset is not None)
        self.tune(parameters)
        self._model_state: Any = None
        self._is_starting = True
        self._seen: list[Any] | None = None  # The first episode of a borrowing.
        self._is_watched = False
        if self.is_model:
            self._options = _checked_options(source)
        else:
            _check_signature(source)

    def __call__(self, observation: Any, step: Any, mask: Any = None) -> Any:
        if self._is_watched and self._seen is not None and len(self._seen) < LONGEST_WATCHED:
            self._seen.append(copy.deepcopy((observation, mask)))
        if step in (1, 2, 7):
            self.memory.look_at_world()
        if self.is_model:
            return self._predicted(observation, mask)
        if not self.takes_step:
            return self._tuned(observation)
        if step is None:
            raise InputError("The rule has a parameter `step`. Give step=, from 0.")
        return self._tuned(observation, step=int(step))

    def tune(self, parameters: Mapping[str, Any] | None) -> None:
        """From now on it acts with these values, or with None as it was written."""
        self.parameters, self._tuned = parameters, with_parameters(self.source, parameters)

    @contextlib.contextmanager
    def borrowed(self, *, for_probing: bool = False) -> Iterator[None]:
        """For some episodes. Afterwards it, its logs apart, and all generators are restored."""
        may_log = self.memory.keeps_logs and self.is_repeatable and not (self.reset or for_probing)
        seen = self._seen = [] if may_log else None
        try:
            with self.memory.borrowed(for_probing):
                yield
        finally:
            self._seen = None
        if seen:
            self._check_logs(seen)

    def begin(self, seed: int | None = None) -> None:
        """Before an episode. A seed decides its random numbers, while it is borrowed."""
        self._model_state, self._is_starting, self._is_watched = None, True, not self._seen
        self.memory.begin(seed)
        if self.reset:
            self.reset()
        if self.parameters:  # A new copy, whose own `reset` may read them.
            self.tune(self.parameters)
            if reset := reset_of(self._tuned):
                reset()

    def answers(self, episodes: Episodes) -> list[list[list[float]]]:
        """At each step of each, while it is borrowed."""
        found = []
        for episode in episodes:
            self.begin(0)
            steps = enumerate(copy.deepcopy(episode))
            found.append([_as_numbers(self(seen, n, mask)) for n, (seen, mask) in steps])
        return found

    def probed(self, episodes: Episodes) -> list[list[list[float]]]:
        """Its `answers`, which leave no trace."""
        with self.borrowed(for_probing=True):
            return self.answers(episodes)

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
        self.memory.is_used, self.memory.keeps_logs = record["remembers"], record["keeps_logs"]

        def rebuilt(values: list[Any]) -> Any:
            return layout.nested([x[()] for x in map(np.array, values, record["dtypes"])])

        episodes = [[(rebuilt(step), None) for step in each] for each in record["observations"]]
        new, old = numbers_in(self.probed(episodes)), numbers_in(record["answers"])
        if new.shape != old.shape or not np.allclose(new, old, rtol=1e-4, atol=1e-5):
            raise InputError(CHANGED)

    def _check_logs(self, episode: list[Any]) -> None:
        with self.memory.without_logs() as has_logs:
            fresh = has_logs and self.probed([episode])
        if has_logs and repr(fresh) != repr(self.probed([episode])):
            raise InputError(GROWS)

    def _predicted(self, observation: Any, mask: Any) -> Any:
        """By its likeliest actions."""
        if normaliser := _normaliser_of(self.source):
            observation = normaliser.normalize_obs(observation)
        options = {"action_masks": mask} if "action_masks" in self._options else {}
        if self._model_state is not None:
            options["state"] = self._model_state
        if "episode_start" in self._options:
            options["episode_start"] = np.array([self._is_starting])
        self._is_starting = False
        action, self._model_state = self.source.predict(observation, deterministic=True, **options)
        return action


def is_model(rule: Any) -> bool:
    if not hasattr(rule, "predict"):
        return False
    return not callable(rule) or "deterministic" in parameters_of(rule.predict)


def takes_step(rule: Any) -> bool:
    bound = isinstance(rule, functools.partial) and "step" in rule.keywords
    return not bound and "step" in list(parameters_of(rule))[1:]


def reset_of(rule: Any) -> Callable[[], Any] | None:
    """That of the rule, or of the object whose method it is."""
    owner = owner_of(rule)
    reset = None if is_environment(owner) else getattr(owner, "reset", None)
    is_plain = callable(reset) and not any(map(_is_needed, parameters_of(reset).values()))
    return reset if is_plain else None


def _as_numbers(answer: Any) -> list[float]:
    try:
        return numbers_in(answer).tolist()
    except InputError:
        raise InputError(f"A policy must return numbers as its action, not {answer!r}.") from None


def _check_signature(rule: Any) -> None:
    others = list(parameters_of(rule).values())[1:]
    if needed := [each.name for each in others if _is_needed(each) and each.name != "step"]:
        raise InputError(
            f"A rule is given one observation, and the step if it has a parameter `step`, but this "
            f"one also needs {needed[0]!r}. Put what it needs into the observation."
        )
    default = parameters_of(rule)["step"].default if takes_step(rule) else None
    if isinstance(default, int | float) and default > 0:
        raise InputError(
            f"A parameter named `step` is told the steps so far, but this one's default is "
            f"{default}. If it means something else, rename it."
        )


def _is_needed(parameter: inspect.Parameter) -> bool:
    optional = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return parameter.default is parameter.empty and parameter.kind not in optional


def _checked_options(model: Any) -> set[str]:
    options = set(parameters_of(model.predict))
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
