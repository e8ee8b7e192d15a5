"""Whole runs with networks, and what becomes of them when they are saved."""

import subprocess
import sys

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import CPI, InputError, Stop, catalog, exact
from cpi_jax._src.app.runs.checkpoint import Checkpoint
from cpi_jax._src.base.pytree import is_key
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.gate.outlook import Outlook
from cpi_jax._src.gate.schedule import Outcome
from cpi_jax._src.gate.selection import Selection
from cpi_jax._src.gate.steady import Growing
from cpi_jax._src.gate.world import World
from cpi_jax._src.methods import driver
from cpi_jax._src.stats.moments import Moments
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


@pytest.mark.slow
@pytest.mark.optimised
def test_without_a_budget_a_run_ends_once_steps_stop_paying(monkeypatch):
    monkeypatch.setattr(cpi_jax.CPI, "default_budget", lambda *_: 4_000_000)
    result, best = (
        cpi_jax.solve(walk()),
        cpi_jax.solve(walk_table(), cpi_jax.Exact(), init="uniform"),
    )
    assert result.stop_reason == "stalled"
    assert result.simulator_steps < 2_500_000
    assert 0.8 * best.start_gain < result.certificate.gain_at_least < best.start_gain


def test_a_stage_that_pays_or_may_pay_is_followed_by_another():
    schedule = Growing(World(walk().frozen()), 6, False)
    meter = Meter.of(jax.random.key(0), 27e6).charged(3e6)

    def ending(gain, added, noise=0.0):
        spread = noise * jnp.array([1.0, -1.0] * 50)
        seen = [Moments.of(x + spread, jnp.ones(100, bool)) for x in (gain, added)]
        found = Selection.of(None, Outlook(seen[0], 40.0, 0.0))
        found = found._replace(is_new=jnp.array(True), baseline=seen[0], progress=seen[1])
        outcome = Outcome(found, True, 1.0, 0.0, 1.0)
        return schedule.after(schedule.first(meter)._replace(rounds=1), outcome, meter).ending

    assert ending(1.0, 0.01) == Stop.STALLED
    assert ending(1.0, 0.1) == ending(1.0, 0.01, noise=0.5) == ending(0.0, 0.0) == Stop.RUNNING


def test_batches_follow_an_accelerator_and_a_checkpoint_keeps_them(monkeypatch, tmp_path):
    inputs = driver.inputs_of(walk(), cpi_jax.CPI(), None, 1e9)
    assert inputs.algorithm._filling_device(inputs.problem, 10**9) is inputs.algorithm
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        wide, small = (inputs.algorithm._filling_device(inputs.problem, n) for n in (10**9, 10**5))
    assert (wide._fit.lanes, small._fit.lanes, small._fit.block) == (4096, 64, None)
    assert wide._fit.block >= 2**17
    kept = Checkpoint(tmp_path / "run.npz", inputs._replace(algorithm=wide), 0)
    shapes = jax.eval_shape(driver.begin, kept.inputs, key := jax.random.key(0))
    kept.write(jax.tree.map(lambda x: key if is_key(x) else np.zeros(x.shape, x.dtype), shapes))
    assert Checkpoint(tmp_path / "run.npz", inputs, 0).inputs.algorithm._fit.lanes == 4096


@pytest.mark.parametrize("batch", [20, 3072])
def test_a_batch_of_scores_and_its_gradients_are_those_of_each_observation(batch):
    network, seen = cpi_jax.MLP((8, 5)), jax.random.normal(jax.random.key(0), (batch, 3))
    params = network.initial_params(jax.random.key(1), seen, 4)
    ways = network.all_scores, jax.vmap(network.scores, (None, 0))
    found = [
        jax.value_and_grad(lambda p, f=f: jnp.sin(9 * f(p, seen)).mean())(params) for f in ways
    ]
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, 1e-4, 1e-6), *found)


def test_a_stage_has_its_learning_however_much_selection_took():
    schedule = Growing(World(walk().frozen()), 6, False)
    meter = Meter.of(jax.random.key(0), 27e6)
    progress = schedule.first(meter)._replace(rounds=1, learned=1e6)
    plan = schedule.plan(progress, Outlook.unknown(schedule.world), meter.charged(5e6))
    assert plan.episodes == 0
    assert plan.most > 2e6


def test_a_checkpoint_knows_whether_a_budget_was_given(tmp_path, monkeypatch):
    monkeypatch.setattr(cpi_jax.CPI, "default_budget", lambda *_: 20_000)
    cpi_jax.solve(walk(), checkpoint=tmp_path / "run.npz")
    with pytest.raises(cpi_jax.InputError, match="choice of budget"):
        cpi_jax.solve(walk(), budget=20_000, checkpoint=tmp_path / "run.npz")


def test_an_mlp_cannot_be_changed_behind_its_weights():
    with pytest.raises(cpi_jax.InputError, match="Network"):

        class Tanh(cpi_jax.MLP):
            def scores(self, params, observation):
                return jnp.tanh(super().scores(params, observation))


def test_a_problem_is_checked_with_jit_and_without():
    with jax.disable_jit():
        assert walk().num_actions == 2
    with pytest.raises(cpi_jax.InputError, match=r"no action in the state .*array\(\d"):
        jax.jit(lambda: walk(action_mask=lambda state: jnp.zeros(2, bool)).discount)()
