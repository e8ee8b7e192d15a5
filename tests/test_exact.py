import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import catalog, exact
from tests.support import awkward_table, dense_truth, from_dense, random_dense


def forest(discount):
    wait = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]]
    transitions = np.stack([wait, [[1, 0, 0]] * 3], axis=1)
    return from_dense(transitions, np.array([[0, 0], [0, 1], [4, 2]]), discount)


def gridworld():
    outcomes = []
    for row, column in np.ndindex(5, 5):
        for action, (down, right) in enumerate([(-1, 0), (1, 0), (0, -1), (0, 1)]):
            inside = 0 <= row + down < 5 and 0 <= column + right < 5
            state = 5 * row + column
            moved = (state + 5 * down + right, 0) if inside else (state, -1)
            after, reward = {1: (21, 10), 3: (13, 5)}.get(state, moved)
            outcomes.append((state, action, after, 1, reward))
    return cpi_jax.tabular(*zip(*outcomes, strict=True), discount=0.9)


def test_published_values():
    assert exact.optimum(forest(0.9)).values == pytest.approx([26.244, 29.484, 33.484])
    assert exact.optimum(forest(0.9), horizon=3).values == pytest.approx([2.6973, 5.9373, 9.9373])
    assert exact.optimum(forest(0.96)).values == pytest.approx([74.6496, 78.1056, 82.1056])
    columns = [0, 0, 0, 1], [0, 0, 1, 0], [0, 1, 1, 1], [0.5, 0.5, 1, 1], [5, 5, 10, -1]
    puterman = cpi_jax.tabular(*columns, discount=0.95)
    assert exact.optimum(puterman).values == pytest.approx([-8.57142857, -20])
    assert exact.optimum(gridworld()).values[:5].round(1).tolist() == [22, 24.4, 22, 19.4, 17.5]
    assert exact.values(gridworld(), None)[:5].round(1).tolist() == [3.3, 8.8, 4.4, 5.3, 1.5]


@pytest.mark.parametrize(
    ("name", "discount", "horizon", "answer"),
    [
        ("FrozenLake-v1", 0.99, None, 0.542026),
        ("FrozenLake-v1", 1, None, 0.823529),
        ("FrozenLake-v1", 1, 100, 0.744190),
        ("FrozenLake8x8-v1", 0.99, None, 0.414640),
        ("Taxi-v4", 0.99, None, 6.327464),
        ("Taxi-v4", 1, None, 7.93),
        ("CliffWalking-v1", 0.99, None, -12.247898),
        ("CliffWalking-v1", 1, None, -13),
    ],
)
def test_toy_text_values(name, discount, horizon, answer):
    pytest.importorskip("gymnasium")
    table = cpi_jax.from_gymnasium(name, discount=discount)
    result = cpi_jax.solve(table, cpi_jax.Exact(horizon=horizon))
    assert result.converged
    assert result.start_return == pytest.approx(answer, abs=1e-6)


def test_a_list_of_tables_is_solved_as_each_would_be():
    tables = [catalog.garnet(40 + n, 3, 2, seed=n, discount=0.5 + n / 20) for n in range(10)]
    tables += [awkward_table(), awkward_table(0.99), catalog.chain(200)]
    for together, table in zip(exact.optimum(tables), tables, strict=True):
        assert together.converged
        np.testing.assert_allclose(together.values, exact.optimum(table).values, rtol=0, atol=1e-6)


@pytest.mark.parametrize("tolerance", [10, 1e-2, 1e-6])
def test_values_and_policy_are_within_the_error_bound(tolerance):
    transitions, rewards, _ = random_dense(0, states=200)
    table = from_dense(transitions, rewards, 0.99)
    truth = np.zeros(200)
    for _ in range(4000):
        truth = (rewards + 0.99 * transitions @ truth).max(1)
    found = exact.optimum(table, tolerance=tolerance)
    own = dense_truth(transitions, rewards, found.policy, 0.99, table.start)[0]
    assert (
        max(abs(found.values - truth).max(), (truth - own).max()) <= found.error_bound <= tolerance
    )


def test_a_huge_penalty_hides_no_ordinary_difference():
    columns = [0, 0, 1, 2], [0, 1, 0, 0], [0, 1, 1, 2], 1, [0.01, 0, 0.02, -1e9]
    assert exact.optimum(cpi_jax.tabular(*columns, discount=0.99)).values[0] == pytest.approx(1.98)


def test_slow_models_of_very_different_scales_converge_in_one_list():
    random, tables = np.random.default_rng(0), []
    for size in random.integers(2, 200, 40):
        state, action = np.divmod(np.repeat(np.arange(2 * size), 2), 2)
        after = np.clip(state + random.integers(-1, 2, len(state)), 0, size - 1)
        reward = random.normal(size=len(state)) * 10.0 ** random.integers(-6, 7)
        discount = random.choice([0, 0.9, 0.9999])
        tables.append(cpi_jax.tabular(state, action, after, 0.5, reward, discount=discount))
    assert all(found.converged and found.iterations < 200 for found in exact.optimum(tables))


def test_exact_results_are_float64_and_leave_jax_alone():
    result = cpi_jax.solve(forest(0.9), cpi_jax.Exact())
    assert result.values.dtype == np.float64
    assert abs(result.values - [26.244, 29.484, 33.484]).max() < 1e-12
    assert not jax.config.jax_enable_x64


def test_a_schedule_is_evaluated_saved_and_never_sampled(tmp_path):
    result = cpi_jax.solve(forest(0.9), cpi_jax.Exact(horizon=3))
    assert result.schedule.tolist() == [[0, 0, 0], [0, 0, 0], [0, 1, 0]]
    cpi_jax.save(result, tmp_path)
    policy = cpi_jax.load(tmp_path).policy
    assert cpi_jax.evaluate(forest(0.9), policy).values == pytest.approx([2.6973, 5.9373, 9.9373])
    assert "2,1,1" in (tmp_path / "policy.csv").read_text().split()
    with pytest.raises(cpi_jax.InputError, match="depends on the step"):
        cpi_jax.solve(forest(0.9), init=policy)
    with pytest.raises(cpi_jax.InputError, match="limit"):
        exact.optimum(catalog.chain(1000), horizon=10**6)


@pytest.mark.parametrize(("right", "answer"), [(0.587, -10.683), (0.5, -10.973), (0.05, -47.86)])
def test_corridor_values(right, answer):
    found = exact.values(catalog.corridor(), lambda _: jnp.array([1 - right, right]))
    assert found[0] == pytest.approx(answer, abs=5e-3)


def test_a_long_chain_is_right_to_its_error_bound():
    found = exact.optimum(catalog.chain(1000, discount=0.999))
    assert found.converged
    assert (
        abs(found.values - 0.999 ** np.arange(999, -1, -1) * 1000).max() <= found.error_bound < 1e-6
    )


def test_an_unfinished_solve_says_so_and_bounds_its_error():
    table = catalog.garnet(200, 5, 2)
    found = exact.optimum(table, max_iterations=1)
    assert not found.converged
    assert 0 < abs(found.values - exact.optimum(table).values).max() <= found.error_bound


@pytest.mark.parametrize("reward", [0.0, 3.0])
def test_ties_and_flat_rewards_stop(reward):
    found = exact.optimum(cpi_jax.tabular(0, [0, 1], 0, 1.0, reward, discount=0.5))
    assert (found.converged, found.values) == (True, 2 * reward)


@pytest.mark.parametrize("seed", range(3))
def test_analysis_matches_dense_linear_algebra(seed):
    transitions, rewards, policy = random_dense(seed)
    other, start = random_dense(seed + 10)[2], np.eye(6)[0]
    table = from_dense(transitions, rewards, 0.9, start=start)
    values, q, occupancy = dense_truth(transitions, rewards, policy, 0.9, table.restart)
    needed = dense_truth(transitions, rewards, exact.optimum(table).policy, 0.9, start)[2]
    advantages = q - values[:, None]
    with jax.enable_x64():
        found = exact.analyse(table, policy)
        pairs = [
            (found.values, values),
            (found.action_values, q),
            (found.occupancy, occupancy),
            (found.best_advantage, occupancy @ advantages.max(1)),
            (exact.policy_advantage(table, policy, other), occupancy @ (other * advantages).sum(1)),
            (exact.mismatch(table, policy), (needed / occupancy).max()),
            (exact.values(table, policy), values),
        ]
        for ours, theirs in pairs:
            np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("table", [awkward_table(), catalog.garnet(600, 3, 3, discount=0.9)])
def test_gradients_match_the_policy_gradient_theorem_under_jit_and_vmap(table):
    def policy(logits):
        return jax.nn.softmax(logits, where=table.mask)

    def restart_return(logits):
        return exact.analyse(table, policy(logits)).restart_return

    batch = jax.random.normal(jax.random.key(0), (2, *table.mask.shape))
    gradient = jax.jit(jax.vmap(jax.grad(restart_return)))(batch)[1]
    found = exact.analyse(table, policy(batch[1]))
    np.testing.assert_allclose(found.values, exact.values(table, policy(batch[1])), atol=1e-4)
    assert found.occupancy.sum() == pytest.approx(1, abs=1e-4)
    slope = policy(batch[1]) * jnp.where(table.mask, found.advantages, 0) / (1 - table.discount)
    np.testing.assert_allclose(gradient, found.live_occupancy[:, None] * slope, atol=1e-5)
