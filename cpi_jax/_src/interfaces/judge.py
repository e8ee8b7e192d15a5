"""A proposal, and the interface of a judge, which sets α by a rule and not by the gate's test."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax

from cpi_jax._src.base.pytree import select
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.interfaces.algorithm import Info, Stop
from cpi_jax._src.policies.policy import Improvable, Policy
from cpi_jax._src.world.mdp import MDP


class LoopState(NamedTuple):
    policy: Improvable
    memory: Any  # The chooser's.
    record: Any  # The judge's.
    meter: Meter
    rounds: jax.Array
    updates: jax.Array
    stop: jax.Array

    @property
    def running(self) -> jax.Array:
        return self.stop == Stop.RUNNING


class Proposal(NamedTuple):
    """The update would be (1 − α)·base + α·newcomer.

    Attributes:
        base: the present policy. It is compressed before a step, if it is a full mixture.
        sound: False once `newcomer` is known to give NaN or an action that is not allowed.
        differs: False if it is known to be the present policy.
        steps, info: what the chooser spent on it, and its own figures.
        likeliest: a learner's policy, by its likeliest actions.
        tuned: a whole other candidate: the first policy, with other values of its parameters.
    """

    base: Improvable
    newcomer: Policy
    sound: jax.Array
    differs: jax.Array
    steps: jax.Array
    info: Info
    likeliest: Policy | None
    tuned: Improvable | None = None

    def mixed(self, alpha: Any, likeliest: Any) -> Improvable:
        if self.likeliest is None:
            return self.base.mixed(self.newcomer, alpha)
        return self.base.mixed(select(likeliest, self.likeliest, self.newcomer), alpha)


class Decision(NamedTuple):
    """If `info.updated`, the proposal is mixed in by `info.alpha`. Any ending ends the run."""

    info: Info
    endings: dict[Stop, Any]
    record: Any


@dataclasses.dataclass(frozen=True)
class Judge(abc.ABC):
    """It lives only while a round is traced. What must last goes in the state's `record`."""

    problem: MDP

    def first_record(self) -> Any:
        """Any pytree of fixed shape."""
        return None

    @abc.abstractmethod
    def allowance(self, state: LoopState) -> tuple[jax.Array, Any]:
        """About how many steps the chooser should take in this round, and the most that it may."""

    @abc.abstractmethod
    def decide(self, state: LoopState, proposal: Proposal, meter: Meter) -> tuple[Decision, Meter]:
        """`meter` has keys that the chooser never saw, and all the steps that remain."""
