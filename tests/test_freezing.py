"""Users' functions are fixed as they are when given, and refused if they are impure."""

import itertools
import pickle
import random
import secrets
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import cpi_jax
from cpi_jax import InputError, estimate
from cpi_jax._src.app.runs.checkpoint import Checkpoint
from cpi_jax._src.base.freeze import freeze
from cpi_jax._src.methods.driver import begin, inputs_of
from cpi_jax._src.policies.coerce import as_policy
from tests.support import mostly_left, walk, walk_restart, walk_step

KEY = jax.random.key(0)
GENERATOR = np.random.default_rng(0)
settings = types.ModuleType("settings")
settings.generator = np.random.RandomState(0)


class Shop:
    shared = random.Random(0)

    def __init__(self):
        self.parts = {"demand": [np.random.default_rng(0)]}

    def own(self):
        return self.parts["demand"][0].random()

    def __call__(self):
        return self.shared.random()


def in_a_closure():
    generator = np.random.default_rng(0)
    return lambda: generator.random()


DRAWS = {
    "np.random": lambda: np.random.rand(),  # noqa: NPY002
    "a cached normal": lambda: np.random.randn(),  # noqa: NPY002
    "random": lambda: random.random(),
    "scipy": lambda: scipy.stats.norm.rvs(),
    "a global": lambda: GENERATOR.random(),
    "a closure": in_a_closure(),
    "a module": lambda: settings.generator.rand(),
    "an attribute": Shop().own,
    "a class": Shop(),
    "a new NumPy generator": lambda: np.random.default_rng().random(),
    "a new Python generator": lambda: random.Random().random(),
    "the system": lambda: secrets.randbits(8),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "jit"])
def test_a_draw_is_caught_even_if_every_trace_agrees(draw, wrap):
    with pytest.raises(InputError, match=r"`step` draws from .*jax\.random"):
        freeze("step", wrap(lambda x: x + (draw() > 1000)), 0.0)


@pytest.mark.parametrize("source", [time.perf_counter_ns, itertools.count().__next__])
def test_anything_else_is_caught_if_two_traces_differ(source):
    with pytest.raises(InputError, match="changes between calls"):
        freeze("step", lambda x: x + source() % 2**20, 0.0)


def test_fixed_numbers_from_a_generator_are_pure():
    drawn = GENERATOR.random()

    def step(x):
        return x + drawn + np.random.default_rng(1).random() + random.Random(1).random()

    assert freeze("step", step, 0.0)(jnp.float32(1)) == pytest.approx(step(1))


def impure(function):
    def spoilt(*arguments):
        GENERATOR.random()
        return function(*arguments)

    return spoilt


PARTS = {
    "step": walk_step,
    "restart": walk_restart,
    "start": walk_restart,
    "observe": lambda state: state,
    "action_mask": lambda state: jnp.ones(2, bool),
}


@pytest.mark.parametrize("name", PARTS)
def test_every_function_of_a_problem_is_checked(name):
    with pytest.raises(InputError, match=f"`{name}` draws from"):
        walk(**{name: impure(PARTS[name])})


def test_every_other_function_that_a_number_rests_on_is_checked():
    problem = walk()

    def learning(network):
        chooser = cpi_jax.choosers.Learner(cpi_jax.methods.PG(network=network))
        return lambda: cpi_jax.solve(problem, cpi_jax.CPI(chooser=chooser))

    class Own(cpi_jax.Policy):
        action_count = 2
        distribution = impure(lambda self, view: jnp.ones(2) / 2)

    scores = cpi_jax.Network(lambda *_: jnp.zeros(2), impure(lambda params, _: params))
    sample = estimate.StateSample({"position": jnp.arange(3)}, jnp.zeros(3, bool), 0.0)
    for name, call in [
        ("the policy", lambda: cpi_jax.evaluate(problem, Own())),
        ("features", learning(cpi_jax.Linear(features=impure(lambda state: state)))),
        ("apply", learning(scores)),
        ("features", lambda: sample.expectation(impure(lambda state: 0), (0, 1))),
    ]:
        with pytest.raises(InputError, match=f"`{name}` draws from"):
            call()


@pytest.mark.slow
def test_code_whose_globals_have_changed_is_compiled_again():
    world = {"pay": 1.0, "action": 1, "scale": np.ones(3)}
    problem = walk(step=jax.jit(lambda key, state, action: (state, world["pay"] * action, True)))
    network = cpi_jax.Linear(features=lambda state: world["scale"] * state["position"])

    def rule(state):
        return world["action"]

    def found():
        return estimate.returns(problem, rule, KEY).value

    def program():
        return jax.tree.structure(inputs_of(problem, cpi_jax.methods.PG(network=network), None, 1))

    assert found() == pytest.approx(1, abs=1e-3)
    world["pay"] = 0.5
    assert found() == pytest.approx(0.5, abs=1e-3)
    world["action"] = 0
    assert found() == pytest.approx(0, abs=1e-3)
    before = program()
    assert program() == before
    world["scale"] = np.arange(3.0)
    assert program() != before


def test_functions_that_differ_only_inside_a_host_callback_are_not_confused():
    def wrapped(action):
        def model(position):
            return np.full(position.shape, action, np.int32)

        return lambda state: jax.pure_callback(
            model, state["position"], state["position"], vmap_method="expand_dims"
        )

    problem = walk(step=lambda key, state, action: (state, 1.0 * action, True))
    found = [estimate.returns(problem, wrapped(n), KEY, rollouts=100).value for n in (1, 0)]
    assert found == pytest.approx([1, 0], abs=1e-3)


@pytest.mark.parametrize("answer", [(9.0, 0.0), (-1.0, 2.0)])
def test_a_users_own_class_of_policy_must_give_probabilities(answer):
    class Own(cpi_jax.Policy):
        action_count = 2

        def distribution(self, view):
            return jnp.array(answer)

    with pytest.raises(InputError, match="no valid action"):
        as_policy(walk(), Own()).probabilities({"position": 0})


def test_a_policy_stays_as_it_was_tested():
    world = {"action": 1}
    policy = as_policy(walk(), lambda state: world["action"])
    world["action"] = 0
    assert policy.act(KEY, {"position": 2}) == 1
    assert pickle.loads(pickle.dumps(as_policy(walk(), mostly_left))).function is mostly_left


def test_a_problem_that_is_built_again_is_the_same_program():
    def program(**options):
        return jax.tree.structure(cpi_jax.catalog.lost_sales(**options).frozen())

    assert program() == program() != program(demand=5.1)


@pytest.mark.slow
def test_a_checkpoint_is_refused_once_the_features_of_its_networks_have_changed(tmp_path):
    def checkpoint(sign):
        network = cpi_jax.Linear(features=lambda state: sign * state["position"])
        inputs = inputs_of(walk(), cpi_jax.methods.PG(network=network), None, 1)
        return inputs, Checkpoint(tmp_path / "kept.npz", inputs, 0)

    inputs, kept = checkpoint(1)
    fresh = begin(inputs, jax.random.key(0))
    kept.write(fresh._replace(updates=jnp.int32(7)))
    assert checkpoint(1)[1].restored(fresh).updates == 7
    with pytest.raises(InputError, match="your code"):
        checkpoint(-1)
