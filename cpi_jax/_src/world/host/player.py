"""The plain loop: one environment and one policy, from `reset` to the end. Imports no JAX.

Every episode that a claim or a report rests on is played here, by `Player.episode`.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpi_jax._src.base.errors import InputError
from cpi_jax._src.base.reach import Generators, seed_generator
from cpi_jax._src.base.scenarios import Split
from cpi_jax._src.runtime.actions import NoAction
from cpi_jax._src.runtime.layout import MASK_KEY, Layout
from cpi_jax._src.runtime.plan import Plan, PlanAgent
from cpi_jax._src.world.host.metering import Metering

Restart = Callable[..., tuple[Any, dict[str, Any]]]

WARM_UP = 4  # Steps, in which an environment makes any generators that it makes lazily.
RESET = (
    "`reset` must be written as `def reset(self, *, seed=None, options=None)`, call "
    "super().reset(seed=seed), and return (observation, info)."
)
STEP = (
    "`step` must return (observation, reward, terminated, truncated, info), with one number as "
    "the reward."
)


class Recipe(NamedTuple):
    """All that a process needs to run an environment.

    Attributes:
        make, instance: a function that makes it, or else the user's own object.
        mask_from: the convention by which it gives masks.
        independent: the user vouches for its episodes, which no seed decides.
        scenarios, split: the options of `reset` for each scenario, and what each is used for.
    """

    make: Callable[[], Any] | None
    instance: Any
    restart: Restart | None
    layout: Layout
    mask_from: str | None
    independent: bool
    metering: Metering = Metering()
    scenarios: tuple[Any, ...] = ()
    split: Split | None = None

    def reset(
        self, env: Any, seed: int, wide: bool, case: int | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Without a `case`, the seed picks a scenario to learn on."""
        options = {}
        if self.split is not None:
            case = seed % self.split.learning.size if case is None else case
            options["options"] = copy.deepcopy(self.scenarios[case])
        try:
            if wide and self.restart:
                found = self.restart(env, seed, *options.values())
            else:
                found = env.reset(seed=seed, **options)
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            raise InputError(f"{error}. {RESET}") from error
        if not isinstance(found, tuple) or len(found) != 2 or not isinstance(found[1], dict):
            raise InputError(RESET)
        return found

    def mask(self, env: Any, observation: Any, info: dict[str, Any]) -> Any:
        """As the environment gives it, or None where it gives none."""
        if self.mask_from == "method":
            return env.get_wrapper_attr("action_masks")()
        return self.mask_from and (info if self.mask_from == "info" else observation).get(MASK_KEY)

    def at_random(self) -> Plan:
        return Plan(self.layout, [{"kind": "uniform", "weight": 1.0}])


class Job(NamedTuple):
    """An episode to play: `wide` if the user's `restart` begins it, for `most` steps at most.

    The first `recorded` steps are kept. `case` is the place of its scenario.
    """

    seed: int
    wide: bool
    most: int
    recorded: int = 0
    case: int | None = None


class Moment(NamedTuple):
    """One step of a recorded episode."""

    observation: Any
    mask: Any
    action: Any
    outcome: tuple[float, bool, bool]


class Episode(NamedTuple):
    """`broken` is the error, if the policy had no action. `metrics` has each step's, if any."""

    job: Job
    rewards: list[float]
    terminated: bool
    truncated: bool
    moments: list[Moment]
    metrics: list[dict[str, float]]
    broken: NoAction | None = None

    @property
    def is_whole(self) -> bool:
        return self.terminated or self.truncated or len(self.rewards) == self.job.most


class Player:
    """One environment. `seed` decides whatever is drawn from a global generator in making it."""

    def __init__(self, recipe: Recipe, seed: int = 0) -> None:
        self.recipe, self.generators = recipe, Generators()
        self.is_interrupted = True  # A learner's episode on it cannot go on.
        with self.generators.kept():
            self.generators.seed(seed)
            self.env = recipe.make() if recipe.make else recipe.instance
        found = []
        with Generators((self.env, recipe.restart)).kept():
            self.env.unwrapped.np_random, self.env.action_space.sample()
            for turn in range(2):  # Those that `reset` replaces need no seed from us.
                self.play(recipe.at_random(), [Job(turn, False, WARM_UP)])
                found.append(Generators((self.env, recipe.restart)))
        self.generators = found[1]
        self.generators.own = [g for g in found[1].own if any(g is old for old in found[0].own)]

    def play(self, plan: Plan, jobs: Sequence[Job], allowance: float = np.inf) -> list[Episode]:
        """Each in turn, until the steps are spent or the policy breaks."""
        agent, episodes = PlanAgent(plan, 0), []
        with self.borrowed(plan):
            for job in jobs:
                episodes.append(self.episode(agent, job, min(job.most, allowance)))
                allowance -= len(episodes[-1].rewards)
                if not (allowance and episodes[-1].is_whole):
                    break
        return episodes

    @contextlib.contextmanager
    def borrowed(self, plan: Plan) -> Iterator[None]:
        """Afterwards the user's generators and rules are as they were."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.generators.kept())
            for rule in plan.rules:
                stack.enter_context(rule.borrowed())
            yield

    def close(self) -> None:
        if self.recipe.make:
            self.env.close()

    def episode(self, agent: PlanAgent, job: Job, most: float) -> Episode:
        """One, while it is `borrowed`."""
        env, recipe, masked = self.env, self.recipe, agent.plan.needs_mask
        everything = np.ones(sum(recipe.layout.counts), bool) if masked else None
        rewards: list[float] = []
        moments: list[Moment] = []
        metrics: list[dict[str, float]] = []
        is_metered = recipe.metering.is_used
        observation, info = self._reset(job)
        agent.reset(job.seed)
        terminated = truncated = False
        while not (terminated or truncated) and len(rewards) < most:
            recording = len(rewards) < job.recorded
            mask = (
                recipe.mask(env, observation, info)
                if masked or (recording and recipe.layout.masked)
                else None
            )
            before: Any = copy.deepcopy((observation, mask)) if recording else ()
            try:
                action = agent.act(observation, everything if mask is None else mask)
            except NoAction as error:
                return Episode(job, rewards, False, False, moments, metrics, error)
            before += (copy.deepcopy(action),) if recording else ()
            observation, reward, terminated, truncated, info = stepped(env, action)
            rewards.append(reward)
            if is_metered:
                metrics.append(recipe.metering.given(env, info))
            if recording:
                outcome = reward, bool(terminated), bool(truncated)
                moments.append(Moment._make([*before, outcome]))
        return Episode(job, rewards, bool(terminated), bool(truncated), moments, metrics)

    def _reset(self, job: Job) -> tuple[Any, dict[str, Any]]:
        self.is_interrupted = True
        if not self.recipe.independent:
            self.generators.seed(job.seed)
            if job.wide:  # A `restart` may not pass its seed on.
                seed_generator(self.env.unwrapped.np_random, job.seed)
        return self.recipe.reset(self.env, job.seed, job.wide, job.case)


class WatchedAgent(PlanAgent):
    """It calls `before_step` whenever it is to act."""

    def __init__(self, plan: Plan, before_step: Callable[[], None]) -> None:
        super().__init__(plan, 0)
        self._before_step = before_step

    def act(self, observation: Any, mask: Any = None) -> Any:
        self._before_step()
        return super().act(observation, mask)


def stepped(env: Any, action: Any) -> tuple[Any, float, Any, Any, dict[str, Any]]:
    """`env.step(action)`, with the reward as a float."""
    outcome = env.step(action)
    try:
        observation, reward, terminated, truncated, info = outcome
        reward = (
            float(reward) if isinstance(reward, float | int) else float(np.asarray(reward).item())
        )
    except (TypeError, ValueError):
        raise InputError(STEP) from None
    return observation, reward, terminated, truncated, info
