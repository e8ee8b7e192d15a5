"""The one count of simulator steps, and the source of keys for every sample."""

from typing import Any

import jax

from cpi_jax._src.base.control import Kernel, is_host_driven, xp
from cpi_jax._src.base.count import Count
from cpi_jax._src.base.noise import split
from cpi_jax._src.base.pytree import Pytree, i32
from cpi_jax._src.world.faults import Fault

splitting = Kernel(lambda key: tuple(split(key)))


class Meter(Pytree):
    """Every sampler takes a meter and returns it, advanced.

    A sampler starts only as many episodes as the meter could pay for if all ran to their horizon.
    So the limit is hard, and no episode is dropped for being long.
    """

    key: jax.Array
    spent: Count
    limit: Count
    faults: jax.Array

    @staticmethod
    def of(key: jax.Array, limit: Any) -> "Meter":
        return Meter(key, Count.of(0), Count.of(limit), i32(0))

    @property
    def left(self) -> jax.Array:
        """Roughly how many steps remain."""
        return (self.limit - self.spent).rounded()

    def affordable(self, count: Any, worst_cost: Any) -> jax.Array:
        """How many of `count` samples can start. After a fault, none."""
        most = (self.limit - self.spent).clipped() // xp.maximum(i32(worst_cost), 1)
        return xp.where(self.faults == 0, xp.clip(i32(count), 0, most), 0)

    def split(self) -> tuple[jax.Array, "Meter"]:
        """A key that has never been used."""
        fresh, key = (splitting if is_host_driven() else split)(self.key)
        return fresh, self._replace(key=key)

    def charged(self, steps: Any, faults: Any = 0) -> "Meter":
        """After at most 2³⁰ more steps."""
        spent = self.spent + Count(i32(0), i32(steps))
        return self._replace(spent=spent, faults=self.faults | faults)

    def pardoned(self, fault: Fault) -> tuple[jax.Array, "Meter"]:
        """Whether this fault was met, and the meter without it."""
        return self.faults & fault.value != 0, self._replace(faults=self.faults & ~fault.value)

    def lend(self, key: jax.Array, steps: Any) -> "Meter":
        """A meter from zero with its own keys, for at most `steps` of those that remain."""
        limit = Count.of(steps).minimum(self.limit - self.spent)
        return Meter(key, Count.of(0), limit, self.faults)

    def settle(self, lent: "Meter") -> "Meter":
        return self._replace(spent=self.spent + lent.spent, faults=self.faults | lent.faults)
