"""Integer vectors, nested actions, items and memory."""

import itertools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import cpi_jax
from cpi_jax import InputError, methods
from cpi_jax._src.app.runs.hidden_state import hides_state
from cpi_jax._src.base.noise import Noise
from cpi_jax._src.policies.items import Items, network_for
from cpi_jax._src.world.checks import samples_of
from cpi_jax._src.world.spaces.integers import Integers
from cpi_jax._src.world.spaces.space import Outputs
from tests.environments import Depot
from tests.support import packing, shops, walk

KEY = jax.random.key(0)


def test_an_integer_vector_is_drawn_as_its_likelihood_says():
    space, mask = Integers((2, 4, 3)), np.array([1, 1, 1, 0, 1, 1, 1, 1, 0], bool)
    outputs = Outputs(jax.random.normal(KEY, (9,)), jnp.array([0.0, 0.4, -0.3]), jnp.zeros(3))
    heads, noise = space.heads(outputs, mask), Noise.of(KEY, jnp.arange(40_000))
    drawn = np.asarray(jax.vmap(lambda each: space.draw(heads, None, each, mask))(noise))
    total = 0
    for action in map(np.array, itertools.product(range(2), (0, 2, 3), range(2))):
        total += (chance := float(jnp.exp(space.log_likelihood(heads, action))))
        assert (drawn == action).all(1).mean() == pytest.approx(chance, abs=0.008)
    assert total == pytest.approx(1)


def test_uniform_and_a_rule_have_their_exact_returns():
    found = cpi_jax.evaluate(shops(), "uniform", baseline=lambda wanted: wanted)
    errors = [(n * n - 1) / (3 * n) for n in (5, 40)] + [0.5]
    low, high = found.start_return_interval
    assert low <= -0.4 * sum(errors) <= high
    assert found.start_gain == found.start_return


@pytest.mark.parametrize("rule", [lambda x: x.at[2].add(1), lambda x: x + 0.5, lambda x: x - 1])
def test_a_rule_may_not_leave_the_lists_or_the_mask(rule):
    with pytest.raises(InputError, match="out of range or not allowed"):
        cpi_jax.evaluate(shops(), rule)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"num_actions": (5, 0, 3)}, "Each of num_actions"),
        ({"num_actions": ()}, "from 1 to"),
        ({"num_actions": (5, 41, 3)}, r"bool\[49\]"),
    ],
)
def test_a_bad_vector_is_refused(changes, complaint):
    with pytest.raises(InputError, match=complaint):
        shops(**changes)


MASKS = {
    "flat": (spaces.MultiDiscrete([2, 3]), [0, 1, 0, 0, 1], 3),
    "tuple": (spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([0, 0, 1])), 3),
    "rows": (spaces.MultiDiscrete([3, 3]), np.eye(3, dtype=bool)[1:], 3),
    "switches": (spaces.MultiBinary(3), np.int8([1, 0, 1]), 2),
    "pairs": (spaces.MultiBinary(2), [False, True, False, True], 2),
    "closed switches": (spaces.MultiBinary(2), np.zeros(2, bool), 0),
    "nested": (
        spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(1)),
        {"a": np.int8([0, 0, 1])},
        2,
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_by_the_usual_conventions(name):
    actions, mask, only_sum = MASKS[name]

    class Masked(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(1), actions

        def reset(self, *, seed=None, options=None):
            return 0, {"action_mask": mask}

        def step(self, action):
            return 0, sum(map(np.sum, jax.tree.leaves(action))), True, False, {}

    found = cpi_jax.evaluate(cpi_jax.from_gymnasium(Masked), "uniform", rollouts=60)
    assert found.start_return == pytest.approx(only_sum)


@pytest.mark.slow
@pytest.mark.optimised
def test_hundreds_of_values_are_learned_as_a_quantity(tmp_path):
    problem = cpi_jax.Problem(
        step=lambda key, wanted, order: (wanted, -abs(order - wanted).mean(), True),
        restart=lambda key: jax.random.randint(key, (2,), 0, 300),
        num_actions=(300, 300),
        horizon=1,
    )
    cpi_jax.save(cpi_jax.solve(problem, init=lambda wanted: wanted // 2, budget=3e5), tmp_path)
    agent = cpi_jax.load(tmp_path).agent()
    cases = np.random.default_rng(0).integers(300, size=(200, 2))
    assert np.mean([abs(agent.reset() or agent.act(x) - x) for x in cases]) < 8  # The rule's is 75.


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("algorithm", [methods.PG(), methods.NPG()])
def test_the_other_learners_improve_an_integer_vector(algorithm):
    assert cpi_jax.solve(shops(), algorithm, budget=3e5).start_return > -3.5  # Uniform has −6.2.


@pytest.mark.slow
@pytest.mark.optimised
def test_nested_actions_are_cloned_learned_and_saved(tmp_path):
    def rule(high):
        loads = np.array([int(high[0]) - 1, 0]), np.int8([0, 0])
        return {"dock": 5, "loads": loads, "speed": np.array(0.05), "units": np.int16([110])}

    problem = cpi_jax.from_gymnasium(Depot, reward_range=(0, 5))
    cpi_jax.save(result := cpi_jax.solve(problem, init=rule, budget=4e4), tmp_path)
    agent, env = cpi_jax.load(tmp_path).agent(), Depot()
    earned = np.mean([env.step(agent.act(env.reset(seed=seed)[0]))[1] for seed in range(100)])
    assert earned > 4.7
    assert 1 < result.certificate.gain_at_least < 5 - 19 / 6


def test_rows_are_found_without_a_setting():
    assert network_for(packing()).spans == ((0, 2), (24, 1))
    assert not isinstance(network_for(walk()), Items)


@pytest.mark.slow
@pytest.mark.optimised
def test_one_network_scores_many_items():
    result = cpi_jax.solve(
        packing(40), init=lambda s: jnp.argmax(s["items"][:, 0] * s["left"]), budget=2e5
    )
    items = np.random.default_rng(0).random((10_000, 40, 2)).prod(-1)
    assert result.start_return > 0.95 * np.sort(items)[:, -3:].sum(1).mean()


def recall(hidden=True):
    """A bit is shown at the first of four steps, and must be named at the last."""

    def step(key, state, action):
        return state + jnp.array([0, 1]), (state[1] == 3) * (action == state[0]) * 1.0, False

    return cpi_jax.Problem(
        step=step,
        restart=lambda key: jnp.array([jax.random.bernoulli(key) * 1, 0]),
        observe=lambda state: jnp.array(
            [(2 * state[0] - 1) * ((state[1] == 0) | (not hidden)), state[1]]
        ),
        num_actions=2,
        horizon=4,
        reward_range=(0, 1),
    )


@pytest.mark.slow
@pytest.mark.optimised
def test_the_advice_for_hidden_state_works_when_followed():
    def rule(observation):
        assert observation.shape == (2,)
        return 0

    assert "with_memory(8)" in cpi_jax.solve(recall(), init=rule, budget=1e5).advice
    result = cpi_jax.solve(recall().with_memory(8), init=rule, budget=1e5)
    assert 0.4 < result.certificate.gain_at_least <= 0.5
    assert cpi_jax.evaluate(recall(), result.policy).start_return == pytest.approx(1, abs=1e-3)
    with pytest.raises(InputError, match="agent"):
        result.policy.act(KEY, [1, 0], step=0)


def without_velocities():
    space = spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda x: x[::2], space
    )


@pytest.mark.parametrize(
    ("make", "hidden"),
    [
        (recall, True),
        (lambda: recall(hidden=False), False),
        (lambda: cpi_jax.from_gymnasium(without_velocities), True),
        (lambda: cpi_jax.from_gymnasium("CartPole-v1"), False),
        (lambda: cpi_jax.from_gymnasium("MountainCar-v0"), False),
    ],
)
def test_hidden_state_is_told_from_a_full_view(make, hidden):
    problem = make().frozen()
    assert hides_state(samples_of(problem), problem.layout) == hidden


@pytest.mark.slow
@pytest.mark.optimised
def test_memory_on_an_environment():
    class Recall(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.bit, self.time = seed % 2, 0
            return self.bit, {}

        def step(self, action):
            self.time += 1
            return 2, float(self.time == 3 and action == self.bit), self.time == 3, False, {}

    result = cpi_jax.solve(cpi_jax.from_gymnasium(Recall).with_memory(2), budget=4e4)
    agent = result.agent()
    for bit in (0, 1, 1, 0):
        agent.reset()
        assert [agent.act(seen) for seen in (bit, 2, 2)][-1] == bit


def test_what_cannot_use_memory_says_so():
    with pytest.raises(InputError, match="with_memory"):
        cpi_jax.solve(walk().with_memory(2), methods.API(), budget=1e4)
    with pytest.raises(InputError, match="with_memory is for simulators"):
        cpi_jax.catalog.chain(3).with_memory(2)
