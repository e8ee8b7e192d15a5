"""What makes a CPU fast changes no result, and the core lowers to a program that suits a GPU."""

import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import cpi_jax
from cpi_jax._src.base import kernels
from cpi_jax._src.base.compiling import MOST_KEPT, Program
from cpi_jax._src.base.noise import Noise
from cpi_jax._src.base.pytree import take
from cpi_jax._src.engine import episodes
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.samples import sample_examples
from cpi_jax._src.policies import mixture
from cpi_jax._src.policies.coerce import as_policy
from cpi_jax._src.policies.function import UniformPolicy
from cpi_jax._src.policies.mixture import Mixture
from cpi_jax._src.policies.scored import Greedy
from cpi_jax._src.world.spaces.discrete import Discrete
from tests.support import awkward_table, walk, walk_step

TABLES = {
    "awkward": awkward_table(),
    "one state and action": cpi_jax.tabular(0, 0, 0, 1.0, 1.0, discount=0.5),
    "many actions": cpi_jax.catalog.garnet(3, 40, 3, discount=0.5),
    "features": cpi_jax.catalog.corridor(discount=0.5),
}


def examples(problem, policy):
    meter = Meter.of(jax.random.key(0), 10**7)
    found, meter = sample_examples(problem, policy, meter, 1000, repeats=2)
    return found, meter.spent, meter.faults


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLES)
@pytest.mark.optimised
def test_one_kernel_gives_what_many_do(name, monkeypatch):
    arguments, found = (TABLES[name], as_policy(TABLES[name], None)), []
    for honoured in (kernels.HAS_KERNELS, False):
        monkeypatch.setattr(kernels, "HAS_KERNELS", honoured)
        executable = Program(lambda *x: examples(*x)).prepare(*arguments).executable.result()
        assert ("jit_kernel" in executable.as_text()) == (honoured and kernels.on_cpu())
        found.append(executable(*arguments))
    jax.tree.map(lambda one, many: np.testing.assert_allclose(one, many, atol=1e-5), *found)


@pytest.mark.slow
@pytest.mark.parametrize(("states", "actions"), [(1, 1), (5, 4), (3, 300), (40_000, 2)])
def test_no_table_breaks_a_users_own_jit_even_as_a_constant(states, actions):
    table = cpi_jax.catalog.garnet(states, actions, 1, discount=0.5)
    policy = as_policy(table, None)
    executable = jax.jit(lambda: examples(table, policy)).lower().compile()
    assert int(executable()[1]) == int(Program(examples)(table, policy)[1]) > 0
    if states == 5:
        assert ("jit_kernel" in executable.as_text()) == (kernels.HAS_KERNELS and kernels.on_cpu())


@pytest.mark.slow
def test_only_tables_use_the_undocumented_attribute():
    def uses_it(problem):
        return "xla_cpu_small_call" in traced(problem, cpi_jax.CPI()).lower().as_text()

    assert uses_it(awkward_table()) == (kernels.HAS_KERNELS and kernels.on_cpu())
    assert not uses_it(walk())


@pytest.mark.slow
@pytest.mark.parametrize("first_weight", [0.0, 0.3])
def test_every_way_to_act_for_a_mixture_gives_the_same_actions(first_weight, monkeypatch):
    problem, network = walk(), cpi_jax.MLP((8,))
    views = problem.restart_views(jax.random.key(0), 500)
    members = [
        Greedy(network, network.initial_params(jax.random.key(n), views.observation, 2), 2)
        for n in range(6)
    ]
    policy = Mixture.of(UniformPolicy(Discrete(2)), members[0], 8)
    for member, alpha in zip(members, [1 - first_weight, 0.5, 0.01, 0.3, 1e-6, 0.2], strict=True):
        policy = policy.mixed(member, jnp.float32(alpha))
    noise = Noise.of(jax.random.key(1), jnp.arange(500))

    def act(lanes=slice(None)):
        return policy.sampler()(*take((noise, views), lanes))

    skipping = act()
    assert 0.1 < skipping.mean() < 0.9
    np.testing.assert_array_equal(act(slice(50)), skipping[:50])
    monkeypatch.setattr(mixture, "on_cpu", lambda: False)
    np.testing.assert_array_equal(act(), skipping)


@pytest.mark.slow
def test_a_block_that_is_all_at_work_gives_what_a_refilled_one_does(monkeypatch):
    problem = walk().frozen()
    refilled = examples(problem, as_policy(problem, None))
    monkeypatch.setattr(episodes, "on_cpu", lambda: False)
    whole = examples(problem, as_policy(problem, None))
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-5), refilled, whole)


def test_the_hash_under_vmap_is_the_hash_of_each():
    keys, index = jax.random.split(jax.random.key(0), 3), jnp.arange(12).reshape(4, 3)
    found = jax.vmap(lambda key, index: Noise.of(key, index).world, (0, 1))(keys, index)
    np.testing.assert_array_equal(found, [Noise.of(keys[n], index[:, n]).world for n in range(3)])


def traced(problem, algorithm):
    def whole(problem, algorithm, key):
        return cpi_jax.run(problem, algorithm, key, budget=1e6)

    return jax.jit(whole).trace(problem, algorithm, jax.random.key(0))


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()  # Of what was traced for a CPU, and afterwards for a GPU.
    yield
    jax.clear_caches()


def count_equations(program):
    """At every call site, for a GPU. Of JAX's branches for platforms, the last is the default."""
    total = len(program.eqns)
    for equation in program.eqns:
        parts = list(jaxprs_in_params(equation.params))
        parts = parts[-1:] if equation.params.get("branches_platforms") else parts
        total += sum(map(count_equations, parts))
    return total


def marked_step(key, state, action):
    state, reward, ended = walk_step(key, state, action)
    return state, jnp.cbrt(reward**3), ended  # Nothing else takes a cube root.


def operations(root, functions, loop=None):
    """Every operation under `root` and in what it calls, with the innermost loop around it."""
    for child in (op for region in root.regions for block in region for op in block.operations):
        name = child.operation.name
        yield child, loop
        inner = functions[child.attributes["callee"].value] if name == "func.call" else child
        yield from operations(inner, functions, child if name == "stablehlo.while" else loop)


@pytest.mark.slow
@pytest.mark.parametrize("margin", [None, 0.1])
@pytest.mark.usefixtures("on_a_gpu")
def test_a_gpu_steps_in_fixed_loops_that_never_ask_the_host(margin):
    whole = traced(walk(step=marked_step), cpi_jax.CPI(start_margin=margin))
    module = whole.lower(lowering_platforms=("cuda",)).compiler_ir()
    functions = {each.attributes["sym_name"].value: each for each in module.body.operations}
    every = operations(functions["main"], functions)
    loops = [loop for each, loop in every if each.operation.name == "stablehlo.cbrt"]
    assert 5 <= len(loops) <= 7  # Two to explore; to scale the inputs, learn, select and test.
    for loop in loops:
        limit, comparison, _ = loop.regions[0].blocks[0].operations
        assert comparison.operation.name == "stablehlo.compare"
        assert limit.attributes["value"][0] >= 16
        for each, _ in operations(loop, functions):
            assert each.operation.name not in ("stablehlo.while", "stablehlo.if")
            if each.operation.name == "stablehlo.case" and len(each.regions) > 1:
                assert each.operands[0].owner.name == "stablehlo.constant"  # The platform.


@pytest.mark.slow
@pytest.mark.usefixtures("on_a_gpu")
def test_a_gated_ppo_run_is_a_small_program():
    problems = walk()._replace(_dense=True), walk()
    plain, with_archive = (count_equations(traced(x, cpi_jax.CPI()).jaxpr) for x in problems)
    assert plain < 9000
    assert plain < with_archive < 1.25 * plain


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "algorithm"),
    [(awkward_table(), cpi_jax.CPI()), (walk(), cpi_jax.CPI()), (walk(), cpi_jax.methods.PPO())],
    ids=["table", "simulator", "ppo"],
)
@pytest.mark.usefixtures("on_a_gpu")
def test_whole_runs_lower_for_cuda_without_callbacks_or_tf32(problem, algorithm):
    text = traced(problem, algorithm).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in text
    assert not re.search(r"custom_call @\w*callback|xla_cpu", text)
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert all("HIGHEST" in line for line in products)
    assert bool(products) == isinstance(problem, cpi_jax.Problem)


@pytest.mark.slow
def test_a_process_keeps_few_executables_however_many_programs_and_shapes_it_meets():
    def count_live():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    programs = [Program(lambda x, n=n: x + n) for n in range(3)]
    before = count_live()
    for size in range(1, MOST_KEPT + 1):
        for n, program in enumerate(programs):
            np.testing.assert_array_equal(program(np.zeros(size, np.float32)), np.full(size, n))
    assert count_live() - before < 1.5 * MOST_KEPT
