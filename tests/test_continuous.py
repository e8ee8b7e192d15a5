import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import cpi_jax
from cpi_jax import InputError, methods
from cpi_jax._src.base.noise import Noise
from cpi_jax._src.policies.scored import Actor
from cpi_jax._src.world.mdp import View
from cpi_jax._src.world.spaces.box import Box
from experiments.environments import regulator
from tests.environments import Aim

KEY = jax.random.key(0)
DETUNED = regulator.controller(regulator.DETUNED)


def gaussian(mean, spread):
    """On the box [0, 4], whatever it sees."""
    layers = [{"weights": jnp.zeros((1, 1)), "bias": jnp.zeros(1)}]
    network = {"shift": jnp.zeros(1), "scale": jnp.ones(1), "layers": layers}
    sizes = {"origin": mean / 2 - 1, "unit": spread / 2, "log_spread": 0.0}
    params = {"network": network} | {name: jnp.array([size]) for name, size in sizes.items()}
    return Actor(cpi_jax.Linear(), params, Box.of((0, 4)))


def test_a_gaussian_draws_from_the_clipped_normal_that_its_likelihood_describes():
    policy, normal = gaussian(3, 0.8), scipy.stats.norm(3, 0.8)
    views = View(jnp.zeros((20_000, 1)), jnp.ones((20_000, 0), bool))
    drawn = np.asarray(policy.sampler()(Noise.of(KEY, jnp.arange(20_000)), views))[:, 0]
    for level in (1.5, 2.5, 3, 3.999):
        assert (drawn <= level).mean() == pytest.approx(normal.cdf(level), abs=0.01)
    assert drawn.max() == 4

    heads = jax.vmap(policy.heads)(View(jnp.zeros((3, 1)), jnp.ones((3, 0), bool)))
    found = jax.vmap(policy.space.log_likelihood)(heads, jnp.array([[1.0], [3.5], [4.0]]))
    assert found[0] - found[1] == pytest.approx(normal.logpdf(1) - normal.logpdf(3.5), rel=1e-4)
    assert found[2] == pytest.approx(normal.logsf(4), rel=1e-4)


@pytest.mark.slow
def test_a_linear_controller_has_its_lyapunov_cost():
    low, high = cpi_jax.evaluate(regulator.regulator(), DETUNED).start_return_interval
    assert low <= regulator.exact_cost(regulator.DETUNED) <= high < 1.3 * low


@pytest.mark.slow
@pytest.mark.optimised
def test_a_run_nears_the_riccati_optimum_and_its_policy_is_saved_whole(tmp_path):
    cpi_jax.save(cpi_jax.solve(regulator.regulator(), init=DETUNED, budget=2e6), tmp_path / "run")
    result = cpi_jax.load(tmp_path / "run", code={"policy": DETUNED})
    best = regulator.controller(regulator.riccati_gains())
    acts = (lambda key, x: DETUNED(x)), result.policy.act, (lambda key, x: best(x))
    first, returned, optimum = (regulator.simulated_costs(act, 4000).mean() for act in acts)
    assert 0 < result.certificate.gain_at_least < 1.05 * (first - returned)
    assert first - returned > 0.85 * (first - optimum)
    with pytest.raises(InputError, match="cannot be listed"):
        result.policy.probabilities(np.zeros(2))


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("algorithm", [methods.PG(), methods.NPG()])
def test_the_other_learners_improve_a_gaussian(algorithm):
    result = cpi_jax.solve(regulator.regulator(), algorithm, init=DETUNED, budget=1e6)
    assert result.start_return < 0.8 * regulator.exact_cost(regulator.DETUNED)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_high_rate_does_not_throw_a_narrow_gaussian_off():
    hasty = methods.PPO(trace_decay=0.8, length=32, entropy=0.0, learning_rate=0.01)
    for seed in range(3):
        key = jax.random.key(seed)
        run = cpi_jax.run(regulator.regulator(), hasty, key, budget=3e5, init=DETUNED)
        assert regulator.simulated_costs(run.policy.act, 1000).mean() < 7  # The least is 5.95.


@pytest.mark.slow
def test_an_environment_gets_actions_in_its_box():
    problem = cpi_jax.from_gymnasium(Aim, horizon=1, reward_range=(-25, 0))
    found = cpi_jax.evaluate(problem, lambda target: target, baseline="uniform", rollouts=4000)
    assert found.start_return == 0
    assert found.start_gain == pytest.approx(2 * (16 / 12 + 1 / 3) + 1, rel=0.05)
    with pytest.raises(RuntimeError, match="not in the space"):  # The environment's own check.
        cpi_jax.evaluate(problem, lambda target: target + 1.9)


def test_gymnax_pendulum_has_its_time_limit_and_torque():
    pytest.importorskip("gymnax")
    problem = cpi_jax.from_gymnax("Pendulum-v1")
    assert (problem.horizon, problem.action_range) == (200, ((-2,), (2,)))


@pytest.mark.parametrize(
    "algorithm",
    [
        methods.API(),
        methods.PaperCPI(),
        cpi_jax.CPI(chooser=cpi_jax.choosers.Regression()),
        methods.PG(log_barrier=0.1),
    ],
)
def test_what_needs_a_list_of_actions_says_so(algorithm):
    with pytest.raises(InputError, match="continuous"):
        cpi_jax.solve(regulator.regulator(), algorithm, budget=1e5)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"action_range": (1, 1)}, "low < high"),
        ({"action_range": 3}, "a pair"),
        ({"num_actions": 2}, "not both"),
    ],
)
def test_a_bad_box_is_refused(changes, complaint):
    terms = {"step": regulator.step, "restart": lambda key: jnp.zeros(2), "discount": 0.9}
    with pytest.raises(InputError, match=complaint):
        cpi_jax.Problem(**terms | {"action_range": (-1, 1)} | changes)
