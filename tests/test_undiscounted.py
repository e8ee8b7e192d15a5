import itertools

import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError, exact


def table_of(*outcomes):
    return cpi_jax.tabular(*zip(*outcomes, strict=True), discount=1)


@pytest.mark.parametrize(
    ("outcomes", "answer"),
    [
        ([(0, 0, 1, 1, -1), (1, 0, 1, 1, 0)], [-1, 0]),
        ([(0, 0, 0, 1, -1), (0, 1, 1, 1, -1)], [-1, 0]),  # The first action never ends.
        ([(0, 0, 0, 1, 0), (0, 1, 1, 1, -1)], [0, 0]),  # To wait for ever is best.
        ([(0, 0, 0, 1, 0), (0, 1, 1, 1, 1)], [1, 0]),  # Waiting ties with leaving, but never pays.
        ([(0, 0, 1, 1, 0), (1, 0, 0, 1, 0), (1, 1, 2, 1, -5)], [0, 0, 0]),
        ([(0, 0, 1, 1, 1), (1, 0, 0, 1, -1), (1, 1, 2, 1, 3)], [4, 3, 0]),  # A loop that nets 0.
        ([(0, 0, 0, 0.4, 3), (0, 0, 0, 0.6, -2), (0, 1, 1, 1, -1)], [0, 0]),  # A fair bet.
        (
            [(0, 0, 2, 1, 0), (0, 1, 0, 0.9999, 1e-3), (0, 1, 2, 1e-4, 1e-3), (1, 0, 2, 1, -1e12)],
            [10, -1e12, 0],  # A huge penalty elsewhere hides no small gain.
        ),
    ],
)
def test_small_cases_and_their_policies(outcomes, answer):
    table = table_of(*outcomes)
    found = exact.optimum(table)
    assert found.converged
    assert found.values == pytest.approx(answer)
    assert exact.values(table, found.policy) == pytest.approx(answer)


@pytest.mark.parametrize(
    "outcomes",
    [[(0, 0, 0, 1, 1)], [(0, 0, 0, 1, -1)], [(0, 0, 0, 1, 1), (0, 1, 1, 1, 100)]],
)
def test_unbounded_returns_are_refused(outcomes):
    with pytest.raises(InputError, match=r"state 0.*unbounded"):
        exact.optimum(table_of(*outcomes))


def test_a_policy_that_never_ends_is_refused_but_can_be_replaced():
    table, looping = table_of((0, 0, 0, 1, -1), (0, 1, 1, 1, -1)), [[1, 0], [0, 0]]
    with pytest.raises(InputError, match="never ends"):
        cpi_jax.evaluate(table, looping)
    assert cpi_jax.evaluate(table, looping, horizon=7).start_return == -7
    with pytest.warns(UserWarning, match="no gain"):
        assert cpi_jax.solve(table, cpi_jax.Exact(), init=looping).start_return == -1
    with pytest.raises(InputError, match=r"0\.999.*exact method"):
        cpi_jax.solve(table)


def test_the_gamblers_ruin_has_its_textbook_values():
    size, win = 2000, 0.499
    capital = np.repeat(np.arange(1, size), 2)
    after = capital + np.tile([1, -1], size - 1)
    table = cpi_jax.tabular(
        capital, 0, after, np.tile([win, 1 - win], size - 1), after == size, discount=1
    )
    odds = ((1 - win) / win) ** np.arange(size)
    found = exact.optimum(table)
    error = abs(found.values[:-1] - (1 - odds) / (1 - ((1 - win) / win) ** size)).max()
    assert error <= found.error_bound < 1e-7


def test_episodes_too_long_for_float64_are_refused():
    state, action = np.divmod(np.arange(3 * 60), 3)
    moved = np.where(action == 2, state + 1, np.maximum(state - 1, 0))
    table = cpi_jax.tabular(state, action, moved, 1.0, -1.0, discount=1)
    assert exact.optimum(table).values[0] == -60
    with pytest.raises(InputError, match="too long"):
        exact.values(table, None)


def test_a_first_policy_that_would_take_too_long_is_replaced():
    risky = [(s, 0, after, p, -1) for s in range(60) for after, p in [(s + 1, 0.6), (0, 0.4)]]
    safe = [(s, 1, after, 0.5, -1) for s in range(60) for after in (s + 1, s)]
    assert exact.optimum(table_of(*risky, *safe)).values[0] == pytest.approx(-120 + 1 / 3)


def test_random_models_agree_with_a_search_of_all_policies():
    random, solved = np.random.default_rng(0), 0
    for _ in range(150):
        state, action = np.divmod(np.repeat(np.arange(6), 2), 2)
        after = np.where(
            random.random(12) < 0.7,
            np.repeat(random.integers(0, 4, 6), 2),
            random.integers(0, 4, 12),
        )
        reward = np.repeat(random.choice([-2, -1, 0, 0, 0, 1.5], 6), 2)
        table = cpi_jax.tabular(
            [*state, 3], [*action, 0], [*after, 3], [0.5] * 12 + [1], [*reward, 0], discount=1
        )
        moves, paid = np.zeros((4, 2, 4)), np.append(reward[::2], [0, 0]).reshape(4, 2)
        np.add.at(moves, (state, action, after), 0.5)
        best = np.full(4, -np.inf)
        for choice in itertools.product(range(2), repeat=4):
            power, total = moves[range(4), choice], paid[range(4), choice]
            for _ in range(14):
                power, total = power @ power, total + power @ total
            if total.max() > 200 or abs(power @ abs(paid[range(4), choice])).max() < 1e-9:
                best = np.maximum(best, total)
        if abs(best).max() > 200:
            with pytest.raises(InputError, match="unbounded"):
                exact.optimum(table)
            continue
        found, solved = exact.optimum(table), solved + 1
        np.testing.assert_allclose(found.values, best, atol=1e-9)
        np.testing.assert_allclose(exact.values(table, found.policy), best, atol=1e-9)
    assert 40 < solved < 140
