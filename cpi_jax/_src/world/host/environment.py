"""A Gymnasium environment as a problem."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cpi_jax._src.base.control import xp
from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.noise import RESTART, Noise
from cpi_jax._src.base.pytree import f32, i32, is_traced, lookup, static
from cpi_jax._src.runtime.layout import Layout
from cpi_jax._src.world.criterion import Criterion
from cpi_jax._src.world.host.runner import Runner, replay_steps
from cpi_jax._src.world.mdp import Encoded, Sample, View
from cpi_jax._src.world.simulator import Simulator
from cpi_jax._src.world.spaces.product import space_for
from cpi_jax._src.world.spaces.space import Space

NO_LONG_RUN = (
    "The environment ends every episode after {:,} steps, so it has no long run. For an average, "
    "make it without that limit."
)


class Sight(NamedTuple):
    """What a network sees. One that is drawn has its episode's `seed`, `case` and if it is `wide`.

    That shows the start of some other episode, since none has been played.
    """

    inputs: jax.Array
    mask: jax.Array
    memory: jax.Array | None
    seed: jax.Array | None = None
    wide: jax.Array | None = None
    case: jax.Array | None = None


class Environment(Simulator, kw_only=True):
    """Its states cannot be copied, so it is only ever stepped from a reset.

    Attributes:
        open_ended: a return is the plain sum over an episode of any length.
        rounded: an integer Box is taken for a continuous one, as some saved policies have it.
    """

    on_host: ClassVar[bool] = True
    _runner: Runner = static(repr=False)
    open_ended: bool = static(default=False)
    rounded: bool = static(default=False)

    def __post_init__(self) -> None:
        recipe = self._runner.findings.recipe
        vars(self).update(metrics=recipe.metering.names, _split=recipe.split)
        super().__post_init__()

    @property
    def runner(self) -> Runner:
        """Without the time limit, if more steps were asked for and we made the environment."""
        limit = self._runner.findings.limit
        beyond = limit and self.time_limit is None and (self.horizon or np.inf) > limit
        return self._runner.unlimited if beyond else self._runner

    @property
    def layout(self) -> Layout:
        layout = self._runner.findings.recipe.layout
        if self.rounded:
            return dataclasses.replace(layout, slots=(layout.slots[0]._replace(listed=False),))
        return layout

    @property
    def space(self) -> Space:
        return space_for(self.layout.slots)

    @property
    def has_masks(self) -> bool:
        return self.layout.masked

    @property
    def bounded(self) -> bool:
        return super().bounded and not (self.open_ended and self.return_range is None)

    @property
    def criterion(self) -> Criterion:
        """An open-ended one has the longest episode that was seen, for planning only."""
        if self.open_ended:
            return Criterion(self.discount, self.runner.findings.longest or 1)
        return super().criterion

    @property
    def counts_whole_episodes(self) -> bool:
        return self.open_ended or super().counts_whole_episodes

    @property
    def longest_episode(self) -> int:
        return self.runner.findings.limit or super().longest_episode

    def acting_in(self, space: Space) -> Self:
        rounded = self._replace(rounded=True)
        fits = len(self.layout.slots) == 1 and space != self.space and not self.space.count
        return rounded if fits and space == rounded.space else self

    def checking_steps(self, steps: Any, length: Any) -> Any:
        return 0 if self.runner.findings.recipe.independent else replay_steps(steps, length, xp)

    @property
    def python_parts(self) -> tuple[Any, ...]:
        """The user's own object or None, and then all else that its steps can reach things by."""
        findings = self._runner.findings
        return (
            findings.recipe.instance,
            findings.recipe.make,
            findings.recipe.restart,
            findings.kinds,
        )

    def close(self) -> None:
        self._runner.close()

    def draw_start(self, noise: Noise) -> Sight:
        return self._drawn(noise, wide=False)

    def draw_wide(self, noise: Noise) -> Sight:
        return self._drawn(noise, wide=True)

    def transition(self, noise: Noise, state: Sight, action: jax.Array) -> Any:
        raise InputError("An environment cannot be stepped from a state of your choice.")

    def view(self, state: Sight) -> View:
        return View(state.inputs, state.mask, memory=state.memory, encoded=Encoded(self.layout))

    def samples(self) -> list[Sample]:
        findings, layout, samples = self._runner.findings, self.layout, []
        for episode in findings.episodes + findings.starts:
            seen, masks, actions, outcomes = zip(*episode.moments[: self.horizon], strict=True)
            flags = [layout.mask(mask) if layout.masked else None for mask in masks]
            flat, rewards = np.array([*map(layout.flat, actions)]), np.array(outcomes)[:, 0]
            metrics = findings.recipe.metering.rows(episode.metrics[: len(rewards)])
            samples.append(Sample(list(zip(seen, flags, strict=True)), flat, rewards, metrics))
        return samples

    def restarts_at_start(self) -> jax.Array:
        return (f32(self.start_share) == 1) | (self._runner.findings.recipe.restart is None)

    def require_samplable(self) -> None:
        super().require_samplable()
        findings = self.runner.findings
        if self.open_ended and findings.longest is None:
            raise InputError(
                "No episode was seen to end. Say what counts: a discount such as discount=0.99, a "
                "number of steps such as horizon=52, or the mean per step, average=True."
            )
        if self.average and (findings.limit or findings.length or np.inf) < self.criterion.end:
            raise InputError(NO_LONG_RUN.format(findings.limit or findings.length))

    def _restated(self, **criterion: Any) -> Self:
        changed = super()._restated(**criterion)
        endless = changed.horizon is None and not (changed.average or is_traced(changed.discount))
        return changed._replace(open_ended=bool(endless and changed.discount == 1))

    def _drawn(self, noise: Noise, wide: bool) -> Sight:
        # Any library takes a seed of 31 bits. Draws from so many are as good as independent.
        seed, layout = i32(noise.word(RESTART) >> 1), self.layout
        firsts = [episode.moments[0] for episode in self._runner.findings.starts]
        inputs = np.array([layout.inputs(each.observation) for each in firsts])
        masks = np.ones((len(firsts), self.space.mask_size), bool)
        masks = np.array([layout.mask(each.mask) for each in firsts]) if layout.masked else masks
        place = seed % (len(firsts) // 2) * 2 + (not wide)
        memory = self.blank_memory(inputs.shape[1])
        case = i32(0) if self._split is None else self.draw_case(noise)
        return Sight(
            lookup(inputs, place), lookup(masks, place), memory, seed, jnp.array(wide), case
        )
