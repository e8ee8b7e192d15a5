"""All that the engine asks of a problem. Each method acts on a batch of lanes, along axis 0."""

import dataclasses
from typing import Any, Protocol

import jax

from cpi_jax._src.base.noise import Noise
from cpi_jax._src.base.pytree import select
from cpi_jax._src.world.host.environment import Environment
from cpi_jax._src.world.host.hosted_world import EPISODES, WALKERS, HostedWorld
from cpi_jax._src.world.mdp import MDP, State, Step, View


class Dynamics(Protocol):
    def starts(self, noise: Noise) -> Any:
        """What `reset` needs to begin episodes from μ. It can be drawn ahead of a loop."""

    def reset(self, states: State, starts: Any, which: jax.Array) -> State: ...

    def view(self, states: State) -> View: ...

    def step(
        self, states: State, noise: Noise, view: View, action: jax.Array, live: jax.Array | None
    ) -> tuple[State, Step]:
        """Lanes that are not `live` stay as they are, and their `Step` means nothing."""


@dataclasses.dataclass(frozen=True)
class Vectorised:
    """The dynamics of a problem whose states are values, and whose functions are pure."""

    problem: MDP

    def starts(self, noise: Noise) -> State:
        return jax.vmap(self.problem.draw_restart)(noise)

    def reset(self, states: State, starts: State, which: jax.Array) -> State:
        return select(which, starts, states)

    def view(self, states: State) -> View:
        return jax.vmap(self.problem.view)(states)

    def step(
        self, states: State, noise: Noise, view: View, action: jax.Array, live: jax.Array | None
    ) -> tuple[State, Step]:
        after, reward, ended = jax.vmap(self.problem.transition)(noise, states, action)
        faults = jax.vmap(self.problem.faults)(states, view, action, reward)
        after = after if live is None else select(live, after, states)
        return after, Step(action, reward, ended, faults)


def dynamics_of(problem: MDP, *, walking: bool = False) -> Dynamics:
    """`walking` lanes outlast the call that steps them."""
    if isinstance(problem, Environment):
        return HostedWorld(problem, WALKERS if walking else EPISODES)
    return Vectorised(problem)


def advance(
    dynamics: Dynamics,
    act: Any,
    states: State,
    noise: Noise,
    time: jax.Array | None,
    live: jax.Array | None = None,
) -> tuple[State, Step]:
    """One step of each live lane, by the action `act(noise, view)`. Every rollout is made of it.

    `time` is each lane's step, if policies may see it.
    """
    view = dynamics.view(states)._replace(time=time, live=live)
    return dynamics.step(states, noise, view, act(noise, view), live)
