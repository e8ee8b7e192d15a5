"""How a rule's memory and random numbers begin each episode, in a test and in use."""

import contextlib
import operator
import sys
from collections.abc import Iterator
from typing import Any

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.reach import Generators
from cpi_jax._src.base.snapshot import Snapshot

ENTANGLED = (
    "The rule remembers earlier steps, and also reads objects that the environment changes, so we "
    "cannot tell which to put back before an episode. Give it a `reset` method."
)


class Memory:
    """Of a rule, or with None of one that keeps nothing.

    Attributes:
        is_used: it has had to be put back.
        keeps_logs: lists, sets and dicts that the rule only adds to are left alone.
        shared, follows_world: what the environment can reach too, and whether that has changed.
    """

    def __init__(self, rule: Any, has_reset: bool) -> None:
        self._rule, self._has_reset = rule, has_reset
        self.is_used = self.keeps_logs = self.follows_world = self._moves_keys = False
        self.shared: list[Any] = []
        self._start: Snapshot | None = None  # Of every episode.
        self._between: Snapshot | None = None  # What one borrowing leaves for the next.
        self._world: Snapshot | None = None
        self._generators: Generators | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["_start", "_between", "_world", "_generators"])

    @contextlib.contextmanager
    def borrowed(self, for_probing: bool) -> Iterator[None]:
        """For some episodes. Afterwards it, its logs apart, and all generators are restored.

        Whatever its own `reset` leaves goes on to the next ones, as in the user's loop.
        """
        outside, self._world = self._now(), Snapshot(self.shared) if self.shared else None
        if self._between is None:
            self._between = outside
        self._start = self._now() if self._between.restore(self.keeps_logs) else outside
        self._generators = Generators(self._rule)
        try:
            with self._generators.kept():
                yield
        finally:
            if self._has_reset and not for_probing:
                self._between = self._now()
            self._put_back()
            outside.restore(self.keeps_logs and not for_probing)
            self._start = self._generators = self._world = None
        if self.follows_world and self.is_used and not self._has_reset:
            raise InputError(ENTANGLED)

    def look_at_world(self) -> None:
        if self._world is not None and not self.follows_world:
            self.follows_world = self._world.differs()

    def deploy(self) -> None:
        """Take it as it is now for the beginning of every episode, unless that has been done."""
        if self.is_used and self._start is None:
            self._start = self._now()

    def begin(self, seed: int | None) -> None:
        """While it is borrowed, a seed decides the rule's random numbers."""
        if self._start is None:
            return
        keys = self._drawn_keys()
        if not self._has_reset:
            self._put_back()
        if seed is not None and self._generators is not None:
            self._generators.seed(seed)
            keys = [sys.modules["jax"].random.fold_in(x[2], seed) for x in self._start.keys]
        if self._moves_keys:  # Put back, they would give every episode the same numbers.
            self._start.set_keys(keys)

    @contextlib.contextmanager
    def without_logs(self) -> Iterator[bool]:
        """Between two borrowings: as it was first given. Says if that is any different."""
        now = self._now()
        try:
            yield self._between is not None and self._between.restore()
        finally:
            now.restore()

    def _now(self) -> Snapshot:
        return Snapshot(self._rule, self.shared)

    def _put_back(self) -> None:
        assert self._start is not None
        self._drawn_keys()
        self.is_used |= self._start.restore(self.keeps_logs)

    def _drawn_keys(self) -> list[Any]:
        assert self._start is not None
        keys, before = self._start.present_keys(), (entry[2] for entry in self._start.keys)
        self._moves_keys |= any(map(operator.is_not, keys, before))
        return keys
