import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError, catalog, estimate
from tests.support import walk, walk_step

KEY = jax.random.key(0)


def altered(change):
    return lambda key, state, action: change(*walk_step(key, state, action))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"step": altered(lambda s, r, t: (s, r))}, "returns 2 values"),
        ({"step": altered(lambda s, r, t: (s["position"], r, t))}, "structure"),
        ({"step": altered(lambda s, r, t: ({"position": r}, r, t))}, r"\['position'\] as float32"),
        ({"step": altered(lambda s, r, t: (s, r[None], t))}, "scalar reward"),
        ({"step": altered(lambda s, r, t: (s, r, 1.0 * t))}, "scalar bool"),
        ({"step": altered(lambda s, r, t: (s, 1.0 if t else 0.0, t))}, "cannot trace `step`"),
        ({"step": altered(lambda s, r, t: (s, np.sin(r), t))}, "cannot trace `step`"),
        ({"step": altered(lambda s, r, t: (s, jnp.log(r), t))}, "NaN reward"),
        ({"step": lambda state, action: 0}, "`step` raised TypeError"),
        ({"observe": lambda state: jnp.sqrt(state["position"] - 1.0)}, "holds NaN"),
        ({"start": lambda key: {"position": jnp.zeros(2, int)}}, r"`start`.*int32\[2\]"),
        ({"reward_range": (0, 1)}, "from -0.05 to 1, outside"),
        ({"reward_range": (1, 0)}, "high end of reward_range"),
        ({"action_mask": lambda state: jnp.ones(3, bool)}, r"bool\[2\]"),
        ({"action_mask": lambda state: jnp.full(2, state["position"] > 0)}, "allows no action"),
        ({"discount": 1.5}, "discount"),
        ({"num_actions": 0}, "num_actions"),
    ],
)
def test_a_broken_simulator_is_refused_when_it_is_built(changes, complaint):
    with pytest.raises(InputError, match=complaint):
        walk(**changes)


def test_a_late_reward_out_of_range_is_caught_while_sampling():
    problem = cpi_jax.Problem(
        step=lambda key, time, action: (time + 1, jnp.where(time == 40, 2.0, 0.0), False),
        restart=lambda key: 0,
        num_actions=1,
        reward_range=(0, 1),
        discount=0.9,
    )
    with pytest.raises(InputError, match="outside `reward_range`"):
        estimate.returns(problem, None, KEY, rollouts=10)


def test_a_false_return_range_and_a_forbidden_action_are_caught_while_sampling():
    with pytest.raises(InputError, match="outside the return range"):
        estimate.returns(walk(return_range=(-1, 0.5)), None, KEY, distribution="restart")
    masked = walk(action_mask=lambda state: jnp.array([state["position"] < 3, True]))
    with pytest.raises(InputError, match="not allowed"):
        estimate.returns(masked, lambda state: 0, KEY, distribution="restart")


def test_a_return_range_does_not_outlive_its_discount():
    problem = walk(return_range=(-0.5, 1))
    assert problem.with_discount(0.9).return_limits() == (-0.5, 1)
    assert problem.with_discount(0.99).return_limits() == pytest.approx((-5, 100), rel=1e-5)


@pytest.mark.slow
def test_base_stock_has_its_known_cost():
    problem, rule = catalog.lost_sales(discount=1), catalog.base_stock(25)
    found = estimate.returns(problem, rule, KEY, horizon=5000, rollouts=200)
    assert -found.value / 5000 == pytest.approx(5.1976, abs=0.02)


def test_mountain_car_ends_at_the_goal_as_in_gymnax():
    gymnax = pytest.importorskip("gymnax")
    problem = cpi_jax.from_gymnax("MountainCar-v0", discount=1)
    env, params = gymnax.make("MountainCar-v0")

    def swing(observation):
        return jnp.where(observation[1] < 0, 0, 2)

    def episode(key):
        def step(carry):
            observation, state, total, _ = carry
            observation, state, reward, *ends, _ = env.step(key, state, swing(observation), params)
            return observation, state, total + reward, ends[0] | ends[1]

        return jax.lax.while_loop(lambda c: ~c[3], step, (*env.reset(key, params), 0.0, False))[2]

    theirs = jax.vmap(episode)(jax.random.split(KEY, 2000)).mean()
    ours = estimate.returns(problem, swing, KEY, horizon=200, rollouts=2000)
    assert ours.value == pytest.approx(float(theirs), abs=0.4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CartPole-v1", {}),
        ("Acrobot-v1", {}),
        ("Catch-bsuite", {"reward_range": (-1, 1)}),
        ("FourRooms-misc", {"reward_range": (0, 1)}),
    ],
)
def test_gymnax_environments_load(name, options):
    gymnax = pytest.importorskip("gymnax")
    env, params = gymnax.make(name)
    problem = cpi_jax.from_gymnax(name, discount=0.9, **options)
    np.testing.assert_allclose(
        problem.observe(problem.start(KEY)), env.reset(KEY, params)[0], atol=1e-6
    )


def test_an_unknown_gymnax_environment_is_refused():
    pytest.importorskip("gymnax")
    with pytest.raises(InputError, match="cannot make"):
        cpi_jax.from_gymnax("Nothing-v0", discount=0.9)


@pytest.mark.slow
def test_a_gymnax_environment_without_a_known_range_has_floored_evidence():
    pytest.importorskip("gymnax")
    found = cpi_jax.evaluate(cpi_jax.from_gymnax("Catch-bsuite", discount=1), "uniform", horizon=20)
    assert (found.evidence, found.cut_share) == ("floored", 0)
    assert found.start_return == pytest.approx(2 / 5 - 1, abs=0.03)  # It catches one ball in five.
