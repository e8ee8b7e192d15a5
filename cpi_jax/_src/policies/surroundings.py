"""What a rule reaches beside its observation, where that would make our episodes not the user's."""

import collections
import inspect
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.reach import TRANSPARENT, is_environment, is_installed, within_reach
from cpi_jax._src.base.snapshot import is_not_memory
from cpi_jax._src.runtime.parameters import owner_of
from cpi_jax._src.runtime.rules import reset_of
from cpi_jax._src.world.host.replay import attributes_in, layers_of

# An environment's attributes that tell nothing of its state.
STATELESS = {"action_space", "observation_space", "spec", "metadata", "unwrapped", "env"}
STATELESS |= {"reset", "step", "close", "render", "np_random"}
ITERATES = (
    "The rule's memory survives from one episode to the next: it takes values from an iterator, "
    "which cannot be put back. Give it a parameter `step`, or a `reset` method."
)
RESETS_WORLD = (
    "The rule belongs to an object that the environment uses too, and whose `reset` would undo the "
    "environment's. Give a plain function, as in `lambda observation: rule(observation)`."
)


def shared_with(rule: Any, world: Sequence[Any]) -> list[Any]:
    """The nearest of the things that both the rule and some part of `world` can reach."""
    theirs, found = {id(thing): thing for thing, _ in within_reach(world)}, {}

    def is_closed(thing: Any) -> bool:
        is_shared = id(thing) in theirs and not inspect.ismodule(thing)
        found.update({id(thing): thing} if is_shared else {})
        return is_shared or is_not_memory(thing)

    collections.deque(within_reach(rule, is_closed, own_code=True), 0)
    if id(owner_of(rule)) in theirs and reset_of(rule):
        raise InputError(RESETS_WORLD)
    return list(found.values())


def refuse_iterators(rule: Any) -> None:
    things = (thing for thing, _ in _users_own(rule) if not isinstance(thing, io.IOBase))
    if not reset_of(rule) and any(isinstance(x, Iterator) and _is_foreign(x) for x in things):
        raise InputError(ITERATES)


def reads_environment(rule: Any, played: Any, ask: Callable[[int], Any]) -> bool:
    """Whether it reads the one that is `played`. `ask(n)` calls the rule for n steps.

    It may not read another, which would stand still, unless it steps that as a model of its own.
    """
    parts = list(_users_own(rule))
    names = {name for _, used in parts for name in used}
    envs = {id(x.unwrapped): x for x, _ in reversed(parts) if is_environment(x)}
    reads = {place: read for place, env in envs.items() if (read := _read_by(names, env))}
    is_live = reads.pop(id(getattr(played, "unwrapped", None)), None) is not None
    for place, read in reads.items():
        if not _is_moved(envs[place], ask):
            raise InputError(
                f"The rule holds an environment that we do not step, and may read its {min(read)}. "
                "Give that very object to from_gymnasium, with a reward_range if it is toy text. "
                "Or read any constants beforehand, so that the rule does not hold it."
            )
    return is_live


def _users_own(rule: Any) -> Iterator[tuple[Any, frozenset[str]]]:
    """What the user's own code reaches. Environments and libraries' objects are not looked into."""
    ends: list[Any] = []

    def is_closed(thing: Any) -> bool:
        if is_end := is_environment(thing) or _is_foreign(thing):
            ends.append(thing)
        return is_end

    yield from within_reach(rule, is_closed)
    yield from ((thing, frozenset()) for thing in ends)


def _is_foreign(thing: Any) -> bool:
    if inspect.isfunction(thing) or inspect.isclass(thing):
        return is_installed(thing.__module__)
    return is_installed(type(thing).__module__) and not isinstance(thing, TRANSPARENT)


def _read_by(names: set[str], env: Any) -> set[str]:
    own = {name for layer in layers_of(env) for name in dir(layer) if not name.startswith("__")}
    return names & (own - STATELESS | {"deepcopy"})


def _is_moved(env: Any, ask: Callable[[int], Any]) -> bool:
    before = _state_of(env)
    for steps in (1, 2, 32):  # One of them might leave it just as it was.
        ask(steps)
        if _state_of(env) != before:
            return True
    return False


def _state_of(env: Any) -> dict[str, bytes]:
    return {n: state for n, state in attributes_in(env) if n.partition(".")[2] not in STATELESS}
