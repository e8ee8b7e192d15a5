"""What is compiled computes what the user's code computes, and goes on doing so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax._src.base.freeze import freeze

WAYS = {
    "plainly": lambda function: function,
    "jitted": jax.jit,
    "in a branch": lambda function: lambda x: jax.lax.cond(x >= 0, function, jnp.float32, x),
    "in a loop": lambda function: lambda x: jax.lax.map(function, x[None])[0],
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_whole_quotients_are_whole(way):
    amounts, sizes = np.arange(400, dtype=np.int32), np.array([7, 14, 15, 30, 60])
    cases = freeze("cases", way(lambda x: jnp.ceil(x / sizes).sum() + jnp.ceil(x / 7)), amounts[0])
    expected = (-(-amounts[:, None] // sizes)).sum(1) - (-amounts // 7)
    np.testing.assert_array_equal(jax.jit(jax.vmap(cases))(amounts), expected)


def test_odd_quotients_and_gradients_are_unchanged():
    odd = np.float32([0, -0.0, 1, -3, np.inf, -np.inf, np.nan])
    above, below = np.meshgrid(odd, odd)
    quotient = freeze("quotient", jnp.divide, above, below)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(quotient(above, below), above / below)
    slopes = jax.grad(freeze("quotient", jnp.divide, 1.0, 1.0), (0, 1))(3.0, 2.0)
    assert slopes == (1 / 2, -3 / 4)


def test_a_simulator_that_rounds_up_to_pallets_is_charged_as_written():
    def step(key, stock, order):
        return stock, 10 * jnp.ceil(order / 7), False

    shop = cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=30, horizon=2, costs=True)
    assert cpi_jax.evaluate(shop, lambda stock: 21 + stock, rollouts=64).start_return == 60


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_later_edit_of_an_array_changes_nothing_frozen(way):
    levels, extra = np.float32([4, 6]), np.array(1, np.float32)
    order = freeze("order", way(lambda day: jnp.take(levels, day) + extra), np.int32(0))
    levels += 5
    extra += 5
    assert jax.jit(jax.vmap(order))(np.int32([0, 1])).tolist() == [5, 7]


def test_a_rule_is_checked_where_it_goes_and_random_actions_do_not():
    def step(key, wear, action):
        return jnp.where(action == 0, wear + 1, 0), 1.0 * wear, False

    def rule(wear):
        return 1 * (0.1 * wear > 0.3)  # At 3 this holds in Python, and not in float32.

    wear = total = 0
    for _ in range(10):
        total, wear = total + wear, 0 if rule(wear) else wear + 1
    machine = cpi_jax.Problem(step=step, restart=lambda key: 0, num_actions=50, horizon=10)
    assert cpi_jax.evaluate(machine, rule, rollouts=64).start_return == total
