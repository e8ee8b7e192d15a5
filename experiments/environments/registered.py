"""Every registered id against a plain loop: python -m experiments.environments.registered [WORD]

It covers Gymnasium's classic control, toy text, Box2D and MuJoCo, and or-gymnasium, and resumes.
A rule that hangs on every entry of the observation plays our episodes, and then the same seeds in a
loop of its own. A table's exact value must lie within four standard errors of that loop's mean.
"""

import functools
import sys
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import or_gymnasium  # noqa: F401

import cpi_jax
from cpi_jax._src.runtime.layout import numbers_in
from cpi_jax._src.world.host import runner
from experiments.recipe.tasks import record

RESULTS = Path(__file__).resolve().parent / "registered.csv"
FAMILIES = "envs.classic_control", "envs.toy_text", "envs.box2d", "mujoco", "or_gymnasium"


class Logged(gymnasium.Wrapper):
    seeds = set()  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        Logged.seeds |= {seed} if seed > 10**4 else set()  # Our checks have small ones.
        np.random.seed(seed)  # noqa: NPY002
        return self.env.reset(seed=seed, options=options)


def plain_return(env, rule, seed):
    observation, total, over = env.reset(seed=seed)[0], 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = env.step(rule(observation))
        total, over = total + float(reward), terminated or truncated
    return total


def compared(name, as_object=False):
    env = Logged(gymnasium.make(name))
    env.action_space.seed(0)
    choices = [env.action_space.sample() for _ in range(7)]

    def rule(observation):
        return choices[int(97 * (numbers_in(observation) % 3).sum()) % 7]

    limited = (
        {}
        if env.spec.max_episode_steps or not hasattr(env.unwrapped, "P")
        else {"max_episode_steps": 100}
    )
    if hasattr(env.unwrapped, "P"):
        exact = cpi_jax.evaluate(cpi_jax.from_gymnasium(name, **limited), rule).start_return
        env = gymnasium.make(name, **limited)
        returns = np.array([plain_return(env, rule, seed) for seed in range(300)])
        agrees = abs(exact - returns.mean()) <= 4 * returns.std() / 300**0.5 + 0.01
        return exact, returns.mean(), "agrees, as a table" if agrees else "DIFFERS"
    source = env if as_object else lambda: Logged(gymnasium.make(name))
    try:
        problem = cpi_jax.from_gymnasium(source, reward_range=(-1e9, 1e9))
    except cpi_jax.InputError as error:
        if "give that object" not in str(error):
            raise
        return compared(name, as_object=True)  # It draws its instance when it is made.
    Logged.seeds = set()
    ours = cpi_jax.evaluate(problem, rule, rollouts=3 if problem.bounded else 50).start_return
    theirs = np.mean([plain_return(env, rule, seed) for seed in sorted(Logged.seeds)])
    agrees = "agrees, as an object" if as_object else "agrees"
    return ours, theirs, agrees if np.isclose(ours, theirs, 1e-5, 1e-6) else "DIFFERS"


def outcome(name):
    try:
        with warnings.catch_warnings(action="ignore"):
            ours, theirs, verdict = compared(name)
    except Exception as error:
        kind = (
            "refused" if isinstance(error, cpi_jax.InputError) else f"raises {type(error).__name__}"
        )
        ours, theirs, verdict = np.nan, np.nan, f"{kind}: {' '.join(str(error).split())[:140]}"
    return {"ours": ours, "plain": theirs, "verdict": verdict}


if __name__ == "__main__":
    runner.WORTH_WORKERS = np.inf  # Only this process notes its seeds.
    for name, spec in gymnasium.registry.items():
        source = f"{spec.entry_point} {getattr(spec.entry_point, '__name__', '')}"
        if any(family in source for family in FAMILIES) and all(x in name for x in sys.argv[1:]):
            record(RESULTS, {"id": name}, functools.partial(outcome, name))
