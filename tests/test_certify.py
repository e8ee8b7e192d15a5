"""`certify`, and the paired samples under it."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import cpi_jax
from cpi_jax import InputError, exact
from cpi_jax._src.app.cli.main import main
from cpi_jax._src.base.noise import Noise
from cpi_jax._src.engine import returns
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.gate import tally
from cpi_jax._src.gate.world import World
from cpi_jax._src.policies.coerce import as_policy
from tests.support import always, awkward_table, sample, walk

KEY, TABLE = jax.random.key(0), awkward_table()
BEST = exact.optimum(TABLE).policy
GAIN = cpi_jax.evaluate(TABLE, BEST, baseline="uniform").start_gain


@pytest.mark.parametrize(
    ("candidate", "baseline", "margin", "verdict"),
    [
        (BEST, "uniform", 0, "better"),
        ("uniform", BEST, 0, "worse"),
        (BEST, "uniform", 1.2 * GAIN, "worse"),
        ("uniform", BEST, -1.2 * GAIN, "better"),
        (BEST, BEST, 0, "undecided"),
        (BEST, BEST, -0.1, "better"),
    ],
)
def test_verdicts_are_true_and_come_early(candidate, baseline, margin, verdict):
    found = cpi_jax.certify(TABLE, candidate, baseline=baseline, margin=margin, budget=1e6)
    gain = cpi_jax.evaluate(TABLE, candidate, baseline=baseline).start_gain
    assert found.verdict == verdict
    assert found.certificate.gain_at_least <= gain <= found.gain_at_most
    assert (0.98e6 < found.simulator_steps <= 1e6) == (verdict == "undecided")
    assert str(found).startswith(verdict)


def test_too_small_a_budget_says_what_is_needed():
    def found(budget):
        return cpi_jax.certify(TABLE, BEST, baseline=None, margin=0.8 * GAIN, budget=budget)

    assert "could not pay" in str(found(3))
    assert found(4000).verdict == "undecided"
    assert 0.2 < found(4000).steps_needed / found(1e7).simulator_steps < 5


def test_a_broken_policy_is_an_error_that_says_which():
    problem = walk(action_mask=lambda state: jnp.array([state["position"] < 3, True]))
    with pytest.raises(InputError, match="The candidate gave an action"):
        cpi_jax.certify(problem, always(0), baseline=always(1))
    with pytest.raises(InputError, match="The policy gave an action"):
        cpi_jax.certify(problem, always(1), baseline=always(0))


@pytest.mark.parametrize(("policy", "status", "verdict"), [(0, 0, "better"), (1, 3, "worse")])
def test_the_command_can_guard_a_deployment(policy, status, verdict, tmp_path, capsys):
    cpi_jax.write_model(TABLE, model := tmp_path / "model.npz")
    np.save(best := tmp_path / "best.npy", BEST)
    names = [str(best), "uniform"]
    line = ["certify", str(model), "--policy", names[policy], "--baseline", names[1 - policy]]
    with pytest.raises(SystemExit) as exit:
        main([*line, "--restart", "start", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (exit.value.code, found["verdict"]) == (status, verdict)
    assert found["certificate"]["start_gain_at_least"] == found["certificate"]["gain_at_least"]


@pytest.mark.parametrize("discount", [0.0, 0.5, 0.95, 0.999])
def test_random_horizons_are_negative_binomial(discount):
    noise = Noise.of(KEY, jnp.arange(200_000))
    lengths = np.sort(returns.random_horizons(TABLE.with_discount(discount), noise))
    points = np.unique(lengths)
    seen = np.searchsorted(lengths, points, "right") / len(lengths)
    assert abs(seen - scipy.stats.nbinom.cdf(points - 1, 2, 1 - discount)).max() < 0.004


@pytest.mark.slow
@pytest.mark.parametrize("averaged", [False, True])
def test_both_horizons_give_the_exact_gain_within_the_range(averaged):
    def block(key):
        options = {"averaged": averaged, "key": key}
        old, new = (
            sample(TABLE.with_restart("start"), p, 4096, 60, **options) for p in (None, BEST)
        )
        return new.lower - old.upper, new.upper - old.lower

    lower, upper = jax.lax.map(block, jax.random.split(KEY, 100))
    error = 4 * lower.std() / lower.size**0.5
    assert lower.mean() - error <= GAIN <= upper.mean() + error
    assert error + (upper - lower).mean() < 0.02 * GAIN
    assert abs(lower).max() <= (2 + 3) / (1 - 0.8)


def test_a_horizon_that_cannot_be_paid_for_ends_the_test(monkeypatch):
    # The fourth sample of every block is too long. To draw another block would skip it.
    monkeypatch.setattr(returns, "random_horizons", lambda *_: jnp.ones(37, int).at[3].set(10**6))
    table = cpi_jax.tabular(0, [0, 1], 0, 1.0, [0.0, 1.0], discount=0.5)
    world, policies = World(table, block=37), [as_policy(table, None)] * 2
    empty, source = tally.Tally.empty(world, 2, jnp.full((2, 1), 0.05)), world.source(start=True)
    found, meter = tally.gather(world, policies, source, empty, Meter.of(KEY, 1000), lambda _: 32)
    assert (found.episodes, int(meter.spent)) == (3, 6)


@pytest.mark.slow
def test_a_random_horizon_is_used_only_where_it_is_cheaper():
    def steps_a_pair(problem):
        found = cpi_jax.certify(problem, None, baseline=None, budget=2e5)
        return found.simulator_steps / found.pairs

    def ending(chance, reward):
        return cpi_jax.tabular(0, 0, 0, [1 - chance, chance], reward, [False, True], discount=0.95)

    assert steps_a_pair(ending(1e-6, [-1, 1e-6])) == pytest.approx(2 * 39, rel=0.06)
    assert steps_a_pair(ending(1e-6, [0, 1])) > 2 * 100  # A goal: the returns' range is narrow.
    assert steps_a_pair(ending(0.2, [-1, 1e-6])) == pytest.approx(2 * 5, rel=0.04)
