import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.gradients.archive import explored
from cpi_jax.methods import NPG, PPO
from experiments.restarts.run import chain, lock, mean_return


def explore(problem, seeds, budget=1e6):
    learned = problem.frozen().for_learning()
    keys = jax.vmap(jax.random.key)(jnp.arange(seeds))
    return jax.jit(jax.vmap(lambda key: explored(learned, Meter.of(key, budget))))(keys)


def test_it_finds_every_state_on_the_way_to_a_far_reward_under_vmap():
    restarts, meter = explore(lock(12), 3)
    assert (restarts.share > 0).all()
    assert all(set(states.tolist()) == set(range(12)) for states in restarts.state)
    assert (np.asarray(meter.spent) <= 1e5).all()


def test_it_is_not_used_where_walks_from_the_start_find_as_much():
    restarts, meter = explore(chain(3), 2)
    assert (restarts.share == 0).all()
    assert (np.asarray(meter.spent) <= 4096).all()


def test_it_keeps_within_a_tenth_of_a_small_budget():
    _, meter = explore(chain(50), 2, budget=2e4)
    assert (np.asarray(meter.spent) > 0).all()
    assert (np.asarray(meter.spent) <= 2e3).all()


@pytest.mark.parametrize(
    ("reward", "is_dense"),
    [(lambda x: x, True), (lambda x: x < 0.9, True), (lambda x: x < 0.1, False)],
    ids=["varied", "mostly the highest", "rare"],
)
def test_where_rewards_are_dense_it_adds_nothing_to_a_run(reward, is_dense):
    def step(key, state, action):
        return state, jnp.float32(reward(jax.random.uniform(key))), False

    terms = {"num_actions": 2, "discount": 0.9, "reward_range": (0, 1)}
    problem = cpi_jax.Problem(step=step, restart=lambda key: 0, **terms)
    programs = {
        str(jax.make_jaxpr(lambda key, x=x: x.init(problem, key, budget=1e5))(jax.random.key(0)))
        for x in (PPO(), PPO(archive=True))
    }
    assert (len(programs) == 1) == is_dense


def test_an_environment_has_no_archive():
    with pytest.raises(cpi_jax.InputError, match="cannot be copied"):
        cpi_jax.solve(cpi_jax.from_gymnasium("CartPole-v1"), PPO(archive=True))


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("method", [cpi_jax.CPI(), NPG(archive=True)], ids=["cpi", "npg"])
def test_a_lock_that_chance_would_never_open_is_learned(method):
    problem = lock(14)
    result = cpi_jax.solve(problem, method, budget=4e5)
    assert mean_return(problem, result.policy) > 0.7 * 0.99**13
