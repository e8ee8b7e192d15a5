"""Certified CPI on tables. Most tests share one shape of table, and so one compilation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import CPI, InputError, Stop, catalog, exact
from tests.support import restart_return, score, walk

GARNET = catalog.garnet(discount=0.9)


def run(seed=0, table=GARNET, budget=1e9, init=None, **options):
    algorithm = CPI(**{"epsilon": 0.01} | options)
    return cpi_jax.run(table, algorithm, jax.random.key(seed), budget=budget, init=init)


def like_garnet(reward):
    """The same shape, with other rewards."""
    state, action = np.divmod(GARNET.pair[:-2], 4)
    columns = GARNET.destination[:-2], GARNET.probability[:-2], reward
    return cpi_jax.tabular(state, action, *columns, discount=0.9)


@pytest.mark.slow
@pytest.mark.parametrize(("epsilon", "steps", "least"), [(0.01, 1.5e7, 0.95), (0.003, 1e8, 0.99)])
def test_converges_cheaply_with_true_claims(epsilon, steps, least):
    for seed in range(3):
        found = run(seed, epsilon=epsilon)
        assert found.stop == Stop.CONVERGED
        assert int(found.simulator_steps) <= steps
        assert score(GARNET, found.policy) >= least
        gain = restart_return(GARNET, found.policy) - restart_return(GARNET, None)
        assert 0.5 * gain < found.certificate.gain_at_least <= gain
        slope = exact.analyse(GARNET, found.policy).first_order_gain
        assert slope <= found.certificate.first_order_gain_at_most < 2 * epsilon / 0.1**2


@pytest.mark.parametrize("budget", [1, 37, 5_000, 123_457, 2_000_000])
def test_the_budget_is_hard(budget):
    found = run(budget=budget, epsilon=1e-6)
    assert found.stop == Stop.BUDGET
    assert int(found.simulator_steps) <= budget


def test_an_optimal_policy_is_left_alone():
    best = exact.optimum(GARNET).policy
    found = run(init=best, epsilon=1e-6, patience=2, budget=1e7)
    assert (found.stop, found.updates, found.certificate.gain_at_least) == (Stop.STALLED, 0, 0)
    assert np.isfinite(found.certificate.first_order_gain_at_most)
    np.testing.assert_array_equal(found.policy.table, best)


@pytest.mark.parametrize("reward", [0.0, 2.0])
def test_flat_rewards_converge_without_nan(reward):
    found = run(table=like_garnet(reward))
    assert (found.stop, found.updates, found.certificate.gain_at_least) == (Stop.CONVERGED, 0, 0)


def test_continuing_from_another_policy_uses_other_samples():
    nudged = np.full((50, 4), 0.25) + 1e-6 * np.array([1, -1, 0, 0])
    keys = [
        CPI().init(GARNET, jax.random.key(0), budget=1, init=p).meter.key for p in (None, nudged)
    ]
    assert keys[0] != keys[1]


def test_weights_hidden_in_a_function_change_the_samples_too():
    problem = walk(observe=lambda state: state["position"])

    def first_key(rule):
        algorithm = CPI(chooser=Fixed(jnp.ones((6, 2)) / 2))
        return algorithm.init(problem, jax.random.key(0), budget=1, init=rule).meter.key

    def by_table(actions):
        return jax.jit(lambda state: actions[state])

    assert first_key(by_table(jnp.ones(6, int))) != first_key(by_table(jnp.arange(6) % 2))
    assert first_key(lambda s: s > 2) != first_key(lambda s: s > 3)


@pytest.mark.slow
def test_solve_on_two_devices_matches_run_and_never_recompiles(caplog):
    result, alone = cpi_jax.solve(GARNET, CPI(epsilon=0.01)), run()
    assert result.simulator_steps == int(alone.simulator_steps)
    assert result.certificate.gain_at_least == pytest.approx(float(alone.certificate.gain_at_least))
    assert result.history[-1].restart_return == pytest.approx(restart_return(GARNET, alone.policy))
    assert "probability at least 0.95" in str(result.certificate)
    with jax.log_compiles():
        other = catalog.garnet(seed=1, discount=0.8).with_restart("mixed")
        # A much smaller budget would be compiled again, with less optimisation.
        cpi_jax.solve(other, CPI(epsilon=0.02, delta=0.1), seed=2**40, budget=3e8)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)  # The control: a new program is logged.
        assert "Compiling" in caplog.text


def test_ctrl_c_returns_the_last_accepted_policy():
    def interrupt(steps, budget, updates):
        raise KeyboardInterrupt

    result = cpi_jax.solve(GARNET, CPI(epsilon=0.01), progress=interrupt)
    assert (result.stop_reason, len(result.history)) == ("interrupted", 1)
    assert 0 < result.certificate.gain_at_least <= result.restart_gain


@pytest.mark.slow
def test_no_reward_signal_gets_a_warning():
    with pytest.warns(UserWarning, match="wider restarts"):
        cpi_jax.solve(like_garnet(2.0), CPI(epsilon=0.01))


def test_a_steady_rule_among_varied_rewards_gets_no_such_warning():
    problem = cpi_jax.Problem(
        step=lambda key, x, action: (x, -action * jax.random.uniform(key), False),
        restart=lambda key: jnp.zeros(()),
        num_actions=2,
        reward_range=(-1, 0),
        discount=0.5,
    )
    result = cpi_jax.solve(problem, init=lambda x: 0, budget=2e4)
    assert result.certificate.updates == 0
    assert not result.warnings


@pytest.mark.slow
def test_without_a_tolerance_it_stops_at_the_limit_with_a_bound():
    table = catalog.chain(10, discount=0.9)
    algorithm = CPI(chooser=cpi_jax.choosers.Pooled(plan=False), max_updates=1)
    with jax.enable_x64():  # Users' 64-bit mode must work too.
        found = cpi_jax.run(table, algorithm, jax.random.key(0), budget=1e7)
    assert (found.stop, found.updates) == (Stop.ITERATIONS, 1)
    slope = exact.analyse(table, found.policy).first_order_gain
    assert slope <= found.certificate.first_order_gain_at_most < slope + 5


class Fixed(cpi_jax.choosers.Chooser):
    table: jax.Array

    def choose(self, problem, policy, memory, meter, effort):
        return self.table, memory, meter


@pytest.mark.slow
def test_the_papers_step_is_taken_when_no_candidate_passes(monkeypatch):
    monkeypatch.setattr("cpi_jax._src.gate.schedule.Doubling.TESTING", 0)
    table = cpi_jax.tabular(0, [0, 1], 0, 1.0, [0.0, 1.0], discount=0.5)
    algorithm = CPI(epsilon=0.05, chooser=Fixed(jnp.array([[0.0, 1.0]])), max_updates=3)
    found = cpi_jax.run(table, algorithm, jax.random.key(0), budget=1e7)
    assert found.updates == 3
    # Here 𝔸 = ½ and the return range is 2, so Corollary 4.2 allows α up to 1/32.
    assert 0 < found.history.alpha[0] <= 1 / 32
    gain = restart_return(table, found.policy) - restart_return(table, None)
    assert 0 < found.certificate.gain_at_least <= gain


@pytest.mark.slow
def test_a_start_margin_holds_against_the_first_policy():
    # Action 1 gains 1 in state 1, and loses 1 in the start state 0. Restarts are mostly in 1.
    options = {"discount": 0.5, "start": [1, 0], "restart": [1, 9]}
    table = cpi_jax.tabular([0, 0, 1, 1], [0, 1, 0, 1], 0, 1.0, [1, 0, 0, 1], True, **options)
    algorithm = CPI(start_margin=0.3, chooser=Fixed(jnp.array([[0.0, 1.0]] * 2)))
    found = cpi_jax.run(table, algorithm, jax.random.key(0), budget=1e7, init=[[1, 0]] * 2)
    assert found.updates >= 2
    assert 0.25 < 1 - exact.values(table, found.policy)[0] < 0.3

    broken = CPI(start_margin=0.3, chooser=Fixed(jnp.full((2, 2), jnp.nan)))
    found = cpi_jax.run(table, broken, jax.random.key(0), budget=1e7, init=[[1, 0]] * 2)
    assert (found.stop, found.updates, found.certificate.gain_at_least) == (Stop.STALLED, 0, 0)
    assert found.policy.table.tolist() == [[1, 0]] * 2


@pytest.mark.parametrize("kind", [cpi_jax.methods.FixedStep, cpi_jax.methods.PaperCPI])
@pytest.mark.filterwarnings("ignore:One estimate")
def test_no_judge_takes_a_broken_proposal(kind):
    table = cpi_jax.tabular([0, 0, 1], [0, 1, 0], 1, 1.0, [0.0, 1.0, 0.0], discount=0.5)
    options = {"epsilon": 0.25} if kind is cpi_jax.methods.PaperCPI else {}
    for proposal in ([[0, 1], [0, 1]], [[0, 1], [np.nan, 0]]):
        algorithm = kind(chooser=Fixed(jnp.float32(proposal)), **options)
        found = cpi_jax.run(table, algorithm, jax.random.key(0), budget=1e8)
        assert (found.stop, found.updates) == (Stop.STALLED, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"delta": 0},
        {"delta": 1},
        {"epsilon": -1},
        {"epsilon": 1, "tolerance": 1},
        {"chooser": "x"},
        {"epsilon": 1, "first_order": False},
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(InputError):
        CPI(**options)


def test_discount_one_and_bad_budgets_are_refused():
    with pytest.raises(InputError, match=r"not 1\.0, or a horizon"):
        cpi_jax.solve(GARNET.with_discount(1))
    with pytest.raises(InputError, match="budget"):
        cpi_jax.solve(GARNET, budget=0)
