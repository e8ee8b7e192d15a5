"""Whole runs with networks, and what becomes of them when they are saved."""

import subprocess
import sys

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import CPI, InputError, catalog, exact
from experiments import own_simulator
from tests.support import on_walk_table, score, walk, walk_table

pytestmark = pytest.mark.slow


@pytest.mark.optimised
def test_the_corridor_needs_and_gets_a_true_mixture(tmp_path):
    corridor = catalog.corridor().with_restart("start")
    algorithm = CPI(
        chooser=cpi_jax.choosers.PolicySearch(network=cpi_jax.Linear(), train_steps=300)
    )
    result = cpi_jax.solve(corridor, algorithm, init=[[0.95, 0.05]] * 4, budget=1e7)
    assert result.start_return >= -10.75
    assert all(update.alpha < 1 for update in result.history)
    assert 0 < result.certificate.gain_at_least <= result.restart_gain

    cpi_jax.save(result, tmp_path)
    program = (
        "import cpi_jax, sys; policy = cpi_jax.load(sys.argv[1]).policy;"
        "print(cpi_jax.evaluate(cpi_jax.catalog.corridor(), policy).start_return)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path])
    assert float(printed) == pytest.approx(result.start_return)


@pytest.mark.optimised
def test_the_example_ends_with_a_certified_better_policy():
    result = own_simulator.main(budget=5e6)
    assert 0 < result.certificate.gain_at_least <= result.start_gain_interval[1]
    assert result.start_gain_interval[0] > 0


class Scorer(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, observation):
        hidden = flax.linen.Dense(8)(jax.nn.one_hot(observation["position"], 6))
        return flax.linen.Dense(2)(jnp.tanh(hidden))


def test_policy_search_with_a_flax_network(tmp_path):
    module = Scorer()
    network = cpi_jax.Network(module.init, module.apply)
    chooser = cpi_jax.choosers.PolicySearch(network=network, train_steps=300)
    result = cpi_jax.solve(walk(), cpi_jax.methods.API(chooser=chooser, max_updates=3), budget=3e5)
    table, policy = walk_table(), on_walk_table(result.policy)
    assert score(table, policy) > 0.95
    gains = exact.values(table, policy) - exact.values(table, None)
    assert result.start_gain_interval[0] <= gains[0] <= result.start_gain_interval[1]
    assert result.restart_gain_interval[0] <= gains[:5].mean() <= result.restart_gain_interval[1]
    assert result.history[-1].restart_return == pytest.approx(result.restart_return, abs=0.1)

    cpi_jax.save(result, tmp_path)
    with pytest.raises(InputError, match="'apply'"):
        cpi_jax.load(tmp_path)
    loaded = cpi_jax.load(tmp_path, code={"apply": Scorer().apply}).policy
    np.testing.assert_array_equal(on_walk_table(loaded), on_walk_table(result.policy))
