"""Other libraries' JAX environments, against their own loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from tests.test_docs import ROOT, blocks

KEYS = jax.random.split(jax.random.key(0), 2000)


def assert_near(problem, rule, returns):
    returns = np.asarray(returns, float)
    found = cpi_jax.evaluate(problem, rule, rollouts=len(returns)).start_return
    assert found == pytest.approx(
        returns.mean(), abs=5 * returns.std() / len(returns) ** 0.5 + 1e-5
    )


@pytest.mark.slow
def test_a_gymnax_wrapper_counts_and_the_time_limit_is_no_season():
    gymnax = pytest.importorskip("gymnax")
    from gymnax.wrappers.purerl import LogWrapper, StickyActionWrapper

    core, settings = gymnax.make("CartPole-v1")
    env = LogWrapper(StickyActionWrapper(core, 0.6))

    def rule(seen):
        return (seen[2] + 0.3 * seen[3] > 0) * 1

    def episode(key):
        def step(carry, key):
            seen, state, over = carry
            seen, state, reward, terminated, truncated, _ = env.step(
                key, state, rule(seen), settings
            )
            return (seen, state, over | terminated | truncated), reward * ~over

        return jax.lax.scan(step, (*env.reset(key, settings), False), jax.random.split(key, 500))[
            1
        ].sum()

    problem, returns = cpi_jax.from_gymnax((env, settings)), jax.jit(jax.vmap(episode))(KEYS)
    assert returns.mean() < 450  # Without the wrapper it is 500.
    assert_near(problem, rule, returns)
    assert (problem.horizon, problem.season) == (500, None)
    assert cpi_jax.from_gymnax("CartPole-v1", horizon=500).season == 500


@pytest.mark.slow
def test_jumanjis_knapsack_has_the_return_of_a_greedy_packing():
    pytest.importorskip("jumanji")
    returns = []
    for weights, values in np.random.default_rng(0).random((2000, 2, 50)):
        room, total = 12.5, 0.0
        for item in np.argsort(-values):
            if weights[item] <= room:
                room, total = room - weights[item], total + values[item]
        returns.append(total)
    problem = cpi_jax.from_jumanji("Knapsack-v1")
    assert_near(problem, lambda x: jnp.argmax(x.values * x.action_mask), np.array(returns))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "actions", "limit"),
    [("Minesweeper-v0", {}, 100, 100), ("Cleaner-v0", {"time_limit": 9}, (4, 4, 4), 9)],
)
def test_jumanjis_joint_masks_agents_and_limits(name, options, actions, limit):
    pytest.importorskip("jumanji")
    problem = cpi_jax.from_jumanji(name, **options)
    assert (problem.num_actions, problem.time_limit) == (actions, limit)
    found = cpi_jax.evaluate(problem, "uniform", rollouts=200)
    assert found.cut_share == 0
    if name == "Cleaner-v0":  # An invalid move would end an episode at once.
        assert found.evaluation_steps == 200 * 9


def recipe(name):
    (text,) = (text for _, title, text, _ in blocks(ROOT / "docs/libraries.md") if name in title)
    exec(text, names := {})
    return names[name]


@pytest.mark.slow
def test_the_recipe_for_pgx():
    env = pytest.importorskip("pgx").make("2048")

    def episode(key):
        def step(state, key):
            one, other = jax.random.split(key)
            action = jax.random.categorical(one, jnp.log(state.legal_action_mask))
            state = env.step(state, action, other)
            return state, state.rewards[0]

        keys = jax.random.split(key, 151)
        return jax.lax.scan(step, env.init(keys[0]), keys[1:])[1].sum()

    returns = jax.jit(jax.vmap(episode))(KEYS[:500])
    assert_near(recipe("from_pgx")(env, horizon=150), "uniform", returns)


@pytest.mark.slow
def test_the_recipe_for_navix():
    env = pytest.importorskip("navix").make("Navix-Empty-Random-5x5-v0", max_steps=30)

    def episode(key):
        def step(carry, action):
            now, over = env.step(carry[0], action), carry[1]
            return (now, over | now.is_done()), now.reward * ~over

        one, other = jax.random.split(key)
        actions = jax.random.randint(one, (30,), 0, len(env.action_set))
        return jax.lax.scan(step, (env.reset(other), False), actions)[1].sum()

    returns = jax.jit(jax.vmap(episode))(KEYS)
    assert returns.mean() > 0.1
    assert_near(recipe("from_navix")(env), "uniform", returns)


def test_gymnax_wrappers_decide_what_is_seen_and_where_an_episode_ends():
    gymnax = pytest.importorskip("gymnax")
    from gymnax.wrappers.purerl import GymnaxWrapper

    class Mirrored(GymnaxWrapper):
        def reset(self, key, params=None):
            seen, state = self._env.reset(key, params)
            return -seen, state

        def step(self, key, state, action, params=None):
            seen, *rest = self._env.step(key, state, action, params)
            return -seen, *rest

    class Endless(GymnaxWrapper):
        def step(self, key, state, action, params=None):
            seen, state, reward, *_, info = self._env.step(key, state, action, params)
            return seen, state, reward, False, False, info

    core, settings = gymnax.make("CartPole-v1")
    problem = cpi_jax.from_gymnax((Mirrored(core), settings.replace(max_steps_in_episode=60)))
    found = cpi_jax.evaluate(problem, lambda x: (x[2] + 0.5 * x[3] < 0) * 1, rollouts=60)
    assert found.start_return == 60
    with pytest.raises(cpi_jax.InputError, match="outlasts the time limit of 500"):
        cpi_jax.from_gymnax((Endless(core), settings))
