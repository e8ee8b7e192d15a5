"""A Gymnasium environment as a problem."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.noise import RESTART, Noise
from cpi_jax._src.base.pytree import f32, i32, static, take
from cpi_jax._src.world.host.copies import Outcomes
from cpi_jax._src.world.host.examination import Findings
from cpi_jax._src.world.host.pool import Pool
from cpi_jax._src.world.layout import Layout
from cpi_jax._src.world.mdp import Original, View
from cpi_jax._src.world.simulator import Simulator

FAILED = -1  # The ticket of a lane where the user's code raised an exception.


class Sight(NamedTuple):
    """An observation as networks see it and as it was, and the allowed actions."""

    inputs: jax.Array
    words: jax.Array
    mask: jax.Array


class Lane(NamedTuple):
    """An episode's seed, whether it begins by `restart`, and the ticket for its next step.

    Until a world has reset it, it has no ticket, and shows the start of some other episode.
    """

    seed: jax.Array
    wide: jax.Array
    ticket: jax.Array
    sight: Sight


class Environment(Simulator, kw_only=True):
    """Its states cannot be copied, so it is only ever stepped from a reset."""

    on_host: ClassVar[bool] = True
    pool: Pool = static(repr=False)
    findings: Findings = static(repr=False)

    @property
    def layout(self) -> Layout:
        return self.pool.recipe.layout

    @property
    def has_masks(self) -> bool:
        return self.layout.masked

    @property
    def remarks(self) -> tuple[str, ...]:
        return self.findings.remarks

    @property
    def longest_episode(self) -> int:
        return self.findings.truncates_at or super().longest_episode

    def draw_start(self, noise: Noise) -> Lane:
        return self._unopened(noise, wide=False)

    def draw_wide(self, noise: Noise) -> Lane:
        return self._unopened(noise, wide=True)

    def transition(
        self, noise: Noise, state: Lane, action: jax.Array
    ) -> tuple[Lane, jax.Array, jax.Array]:
        raise InputError("An environment cannot be stepped from a state of your choice.")

    def view(self, state: Lane) -> View:
        return self._view(state.sight)

    def probed_views(self) -> View:
        return self._view(self.sights(self.findings.walk))

    def restarts_at_start(self) -> jax.Array:
        return (f32(self.start_share) == 1) | (self.pool.recipe.restart is None)

    def require_samplable(self) -> None:
        super().require_samplable()
        cut = self.findings.truncates_at
        if cut is not None and cut < (self.criterion.end or np.inf):
            raise InputError(
                f"The environment truncates an episode by itself after {cut:,} steps, and what "
                f"would follow is unknown. Give a horizon of at most {cut:,}. If nothing follows, "
                "have it return terminated=True."
            )

    def sights(self, found: Outcomes) -> Sight:
        inputs = self.layout.encoded(self.layout.columns(found.records))
        words = found.records.view(np.uint32).reshape(len(inputs), self.layout.record.itemsize // 4)
        return Sight(inputs, words, found.masks)  # type: ignore[arg-type]

    def _view(self, sight: Sight) -> View:
        return View(sight.inputs, sight.mask, original=Original(sight.words, self.layout))

    def _unopened(self, noise: Noise, wide: bool) -> Lane:
        # Any library takes a seed of 31 bits. Draws from so many are as good as independent.
        seed, starts = i32(noise.word(RESTART) >> 1), self.sights(self.findings.starts)
        place = seed % (len(starts.mask) // 2) * 2 + (not wide)
        return Lane(seed, jnp.array(wide), i32(0), take(jax.tree.map(jnp.asarray, starts), place))
