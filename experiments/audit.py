"""Audits the certificate against exact values: python experiments/audit.py [RUNS]

A run is false if an update lost, a gain was overstated, the first-order gain was understated, or
it converged above its tolerance. Each family of models is run as a table, and as a simulator with
mixtures of networks. It is also run with the confidence bound replaced by the sample mean, which
the audit must catch.
"""

import contextlib
import sys
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import cpi_jax
from cpi_jax._src import confidence
from cpi_jax._src.policies.networks import Greedy
from cpi_jax._src.runs.compiled import Program

STATES, ACTIONS, FORBIDDEN = 8, 3, 3
FAMILIES = ("random", "ending", "tied", "barely worse", "rare disaster")


class Careless(cpi_jax.choosers.Chooser):
    """Changes a few states at a time, some of them at random, so that many gains are near zero."""

    inner: cpi_jax.choosers.Pooled = cpi_jax.choosers.Pooled(plan=False)

    def init(self, problem, key):
        return self.inner.init(problem, key)

    def choose(self, problem, policy, memory, meter, effort):
        greedy, memory, meter = self.inner.choose(problem, policy, memory, meter, effort / 8)
        key, meter = meter.split()
        noise = jax.random.uniform(key, (STATES, ACTIONS + 1))
        random = jax.nn.one_hot(jnp.where(problem.mask, noise[:, 1:], -1).argmax(1), ACTIONS)
        table = jnp.where(noise[:, :1] < 0.2, greedy.table, policy.table)
        return jnp.where(noise[:, :1] > 0.92, random, table), memory, meter


def one_hot(state):
    return jax.nn.one_hot(state, STATES)


class Lottery(cpi_jax.choosers.Chooser):
    """The best of a few random networks."""

    network: cpi_jax.MLP = cpi_jax.MLP((8,), features=one_hot)

    def choose(self, problem, policy, memory, meter, effort):
        found, meter = cpi_jax.estimate.sample_examples(problem, policy, meter, effort / 256)
        key, meter = meter.split()

        def ticket(key):
            params = self.network.initial_params(key, jnp.arange(STATES), ACTIONS)
            greedy = Greedy(self.network, params, ACTIONS)
            rows = jax.vmap(greedy.probabilities)(found.observations[:256], found.mask[:256])
            return greedy, (rows * found.advantages[:256]).sum(where=found.valid[:256, None])

        tickets, advantages = jax.vmap(ticket)(jax.random.split(key, 4))
        return jax.tree.map(lambda leaf: leaf[advantages.argmax()], tickets), memory, meter


def as_simulator(table):
    """The same process, drawn by `jax.random` and not by the table's samplers."""
    firsts = jnp.searchsorted(table.pair, jnp.arange(STATES * ACTIONS))

    def step(key, state, action):
        first = firsts[state * ACTIONS + action]
        outcome = first + (jax.random.uniform(key) >= table.probability[first])
        after = table.destination[outcome]
        return jnp.where(after < 0, ~after, after), table.reward[outcome], after < 0

    return cpi_jax.Problem(
        step=step,
        restart=lambda key: jax.random.choice(key, STATES, p=table.restart),
        action_mask=lambda state: table.mask[state],
        num_actions=ACTIONS,
        reward_range=(jnp.nanmin(table.reward), jnp.nanmax(table.reward)),
        discount=table.discount,
    )


def model(family, seed):
    """A table with masks and rewards of both signs, and a first policy. All have one shape."""
    random = np.random.default_rng([FAMILIES.index(family), seed])
    pairs = np.delete(np.arange(STATES * ACTIONS), ACTIONS * np.arange(FORBIDDEN) + 1)
    state, action = np.divmod(np.repeat(pairs, 2), ACTIONS)
    chance = random.uniform(0.1, 0.9, len(pairs))
    reward = random.uniform(-1, 1, (len(pairs), 2))
    if family in ("tied", "barely worse"):
        # Each action is a bet with mean 0, or just below 0 for all but the first.
        reward = np.stack([1 - chance, -chance], axis=1) * random.uniform(0.2, 1, (len(pairs), 1))
        reward -= 0.002 * (family == "barely worse") * (pairs % ACTIONS > 0)[:, None]
    if family == "rare disaster":
        # The last action looks best until its rare outcome is seen.
        risky = pairs % ACTIONS == ACTIONS - 1
        chance[risky], reward[risky] = 0.995, (0.1, -25)
        reward[~risky] *= 0.2
    table = cpi_jax.tabular(
        state,
        action,
        random.integers(0, STATES, len(state)),
        np.stack([chance, 1 - chance], axis=1).ravel(),
        reward.ravel(),
        random.random(len(state)) < (0.2 if family == "ending" else 0),
        discount=random.choice([0.5, 0.7, 0.8, 0.9]),
        restart=random.dirichlet(np.ones(STATES)),
    )
    if family == "barely worse":
        return table, np.eye(ACTIONS)[np.zeros(STATES, int)]
    worst = np.where(table.mask, cpi_jax.exact.analyse(table).action_values, np.inf).argmin(1)
    return table, np.eye(ACTIONS)[worst]


@jax.jit
def probabilities(table, policy):
    return jax.vmap(policy.probabilities)(jnp.arange(STATES), table.mask)


def truth(table, policy):
    """J_μ and the first-order gain, in float64."""
    rows = np.asarray(probabilities(table, policy))
    with jax.enable_x64():
        found = cpi_jax.exact.analyse(table, rows)
        return float(found.restart_return), float(found.first_order_gain)


class Findings(NamedTuple):
    runs: int
    false_runs: int
    updates: int
    compressions: int  # Updates that had to make room in a full mixture.
    converged: int


def auditor(*, simulated=False, broken=False):
    """A function that gives the `Findings` of one run. It compiles as `solve` does, and once."""
    seen_as = as_simulator if simulated else lambda table: table
    options = {"chooser": Lottery(), "capacity": 3} if simulated else {"chooser": Careless()}
    sample_mean = mock.patch.object(confidence, "_boundary", lambda spread, _: 0 * spread)
    # A full step would empty the mixture again.
    half_steps = mock.patch("cpi_jax._src.algorithms.cpi.LARGEST_ALPHA", 0.5 if simulated else 1.0)

    @jax.jit
    def init(cpi, table, key, first):
        return cpi.init(seen_as(table), key, budget=2e6 if simulated else 5e6, init=first)

    def traced_step(cpi, table, state):
        with half_steps, sample_mean if broken else contextlib.nullcontext():
            return cpi.step(seen_as(table), state)

    step = Program(traced_step, "audit")

    def one_run(family, seed, delta):
        table, first = model(family, seed)
        # Half of the runs have a tolerance that they can reach.
        scale = float(table.return_width()) / (1 - table.discount)
        tolerance = scale * (0.01 if seed % 2 else 1e-4)
        cpi = cpi_jax.CPI(delta=delta, tolerance=tolerance, block_size=1024, **options)
        state = init(cpi, table, jax.random.key(seed), first)
        original, slope = truth(table, state.policy)
        current, false, compressions = original, False, 0
        while state.stop == cpi_jax.Stop.RUNNING:
            had_room, (state, info) = state.policy.has_room(), step(cpi, table, state)
            if info.updated:
                previous, (current, slope) = current, truth(table, state.policy)
                false |= not 0 < info.gain_at_least <= current - previous
                compressions += not had_room
            claims = cpi.claims(state)
            false |= not claims.gain_at_least <= current - original
            false |= not slope <= claims.first_order_gain_at_most + 1e-12
        converged = state.stop == cpi_jax.Stop.CONVERGED
        false |= converged and slope >= tolerance
        return Findings(1, false, state.updates, compressions, converged)

    return one_run


def total(findings):
    return Findings(*np.array(list(findings), int).sum(0).tolist())


def main(runs):
    print("| As | Bound | δ | Models |", " | ".join(Findings._fields), "|\n" + "|---" * 9 + "|")
    for simulated in (False, True):
        ours, broken = auditor(simulated=simulated), auditor(simulated=simulated, broken=True)
        for one_run, delta, count in [
            (ours, 0.05, runs),
            (ours, 0.9, runs // 4),
            (broken, 0.05, 100),
        ]:
            seeds = range(count // len(FAMILIES) // (1 + simulated))
            found = {name: total(one_run(name, n, delta) for n in seeds) for name in FAMILIES}
            setting = "simulator" if simulated else "table", "ours" if one_run is ours else "mean"
            for family, row in (found | {"all": total(found.values())}).items():
                print("|", " | ".join(map(str, (*setting, delta, family, *row))), "|", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
