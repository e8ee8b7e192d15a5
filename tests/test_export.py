import dataclasses
import json
import pickle
import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError
from cpi_jax._src.app.cli.main import main
from cpi_jax._src.base.noise import Noise
from cpi_jax._src.policies.coerce import as_policy
from cpi_jax._src.policies.items import network_for
from cpi_jax._src.policies.mixture import Mixture
from cpi_jax._src.policies.scored import Actor, Greedy
from cpi_jax._src.world.mdp import View
from experiments.environments import regulator
from tests.environments import Aim, Depot, Quiz
from tests.support import SAVED, awkward_table, load_saved, mostly_left, packing, shops, walk

onnxruntime = pytest.importorskip("onnxruntime")

COUNT, KEY = 4000, jax.random.key(0)
# With any import beyond NumPy and the standard library refused.
WITHOUT_JAX = """
import pickle, runpy, sys
import numpy as np

class Refusal:
    def find_spec(self, name, *_):
        if name.partition(".")[0] not in {"numpy", *sys.stdlib_module_names}:
            raise ImportError(name)

sys.meta_path.insert(0, Refusal())
module, (observations, options) = runpy.run_path(sys.argv[1]), pickle.load(sys.stdin.buffer)
rule = {"rule": lambda _: options[0]["rule"]} if "rule" in options[0] else {}
rng = np.random.default_rng(0)
found = [module["act"](x, **o | rule, rng=rng) for x, o in zip(observations, options)]
pickle.dump(found, sys.stdout.buffer)
"""


def run_without_jax(file, observations, options):
    command = [sys.executable, "-I", "-c", WITHOUT_JAX, str(file)]
    done = subprocess.run(command, input=pickle.dumps((observations, options)), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def network(problem, seed, greedy=None):
    """Untrained, but with outputs that are far enough apart to matter."""
    problem = problem.frozen()
    sizes = {"horizon": problem.season, "memory": problem.memory}
    views, key = problem.restart_views(KEY, 64), jax.random.key(seed)
    actor = Actor.of(network_for(problem), key, views, problem.space, 0.2, **sizes)
    for name in {"layers", "scoring"} & actor._weights.keys():
        actor._weights[name][-1] = jax.tree.map(lambda x: 100 * x, actor._weights[name][-1])
    if problem.space.quantities:
        actor.params.update(origin=actor.params["origin"] + 0.1, unit=actor.params["unit"] * 0.3)
    return actor.sharpened(greedy if greedy is None else jnp.array(greedy))


def mixed(problem, first):
    """The first policy, a member that samples, and one that does not."""
    members = [network(problem, n, greedy=n == 1) for n in range(2)]
    mixture = Mixture.of(first, members[0], 3)
    return mixture.mixed(members[0], jnp.float32(0.6)).mixed(members[1], jnp.float32(0.5))


def on_simulator(problem, rule=None, make=None):
    states = problem.restart_states(KEY, COUNT)
    views = jax.device_get(problem.frozen().views(states))
    observations = [jax.tree.map(lambda x, n=n: x[n], views.observation) for n in range(COUNT)]
    options = [{"mask": mask} if problem.has_masks else {} for mask in views.mask]
    options = options if rule is None else [each | {"rule": rule} for each in options]
    first = as_policy(problem, "uniform" if rule is None else lambda _: jnp.asarray(rule))
    return problem, make(problem) if make else mixed(problem, first), observations, options


def on_environment(env):
    problem, copy = cpi_jax.from_gymnasium(env, horizon=7), env()
    observations = [copy.reset(seed=seed)[0] for seed in range(COUNT)]
    return problem, mixed(problem, as_policy(problem, "uniform")), observations, [{}] * COUNT


def masked_walk(**changes):
    return walk(action_mask=lambda state: jnp.array([state["position"] != 3, True]), **changes)


def greedy_network(problem):
    actor = network(problem, 1)
    return Greedy(actor.network, actor.params, 2, horizon=problem.horizon)


KINDS = {
    "softmax": lambda: on_simulator(masked_walk(), make=lambda problem: network(problem, 0)),
    "greedy, by the step": lambda: on_simulator(masked_walk(horizon=9), make=greedy_network),
    "mixed with a rule": lambda: on_simulator(masked_walk(), 1),
    "nested observations": lambda: on_environment(Quiz),
    "continuous, with a rule": lambda: on_simulator(regulator.regulator(), [1.0]),
    "continuous, on an environment": lambda: on_environment(Aim),
    "integer vectors, with a rule": lambda: on_simulator(shops(), [0, 1, 0]),
    "nested actions": lambda: on_environment(Depot),
    "items": lambda: on_simulator(packing()),
}


@pytest.fixture(scope="module")
def any_result():
    return load_saved("simulator")


def exported(any_result, problem, policy, folder):
    result = dataclasses.replace(any_result, policy=policy._replace(_layout=problem.layout))
    for name in ("policy.py", "policy.onnx"):
        cpi_jax.export(result, folder / name)
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    inputs, outputs = (
        [x.name for x in ports] for ports in (session.get_inputs(), session.get_outputs())
    )

    def in_onnx(observations, **given):
        for field in problem.layout.fields:
            column = np.array([field.within(each) for each in observations])
            given[field.name] = column.astype(np.int64 if field.counts else np.float32)
        return dict(zip(outputs, session.run(None, {n: given[n] for n in inputs}), strict=True))

    return result, session, in_onnx


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_both_files_draw_as_the_original(kind, any_result, tmp_path):
    problem, policy, observations, options = KINDS[kind]()
    layout, steps = problem.layout, np.arange(COUNT) % (problem.horizon or 1)
    _, session, in_onnx = exported(any_result, problem, policy, tmp_path)
    options = [each | {"step": int(step)} for each, step in zip(options, steps, strict=True)]
    given = [
        o.get("mask", x["action_mask"] if layout.mask_field else None)
        for x, o in zip(observations, options, strict=True)
    ]
    masks = (
        np.array([layout.mask(each) for each in given])
        if layout.counts
        else np.ones((COUNT, 0), bool)
    )
    seen = jax.tree.map(lambda *leaves: np.array(leaves), *observations)
    seen = np.array([*map(layout.inputs, observations)]) if layout.of_gymnasium else seen
    views = View(seen, masks, time=jnp.int32(steps))
    original = jax.jit(lambda: policy.sampler()(Noise.of(KEY, jnp.arange(COUNT)), views))()
    original = np.reshape(original, (COUNT, -1))

    rule = options[0].get("rule", 0)
    rule = np.eye(2)[[rule] * COUNT] if layout.is_choice else np.array([rule] * COUNT)
    found = in_onnx(observations, step=steps, mask=masks, rule=np.float32(rule))
    by_onnx = np.zeros(original.shape)
    for slot, place in zip(layout.slots, layout.places, strict=True):
        by_onnx[:, place] = found[slot.name].reshape(COUNT, -1) - np.array(slot.low) * slot.listed
    by_numpy = np.array(
        [*map(layout.flat, run_without_jax(tmp_path / "policy.py", observations, options))]
    )
    for flat in (by_numpy, by_onnx):
        actions = flat.astype(problem.space.like.dtype).reshape(COUNT, *problem.space.like.shape)
        assert jax.vmap(problem.space.holds)(actions, masks).all()
        np.testing.assert_allclose(flat.std(0), original.std(0), rtol=0.08)
        assert (abs(flat.mean(0) - original.mean(0)) < 0.09 * original.std(0)).all()
    certificate = json.loads(session.get_modelmeta().custom_metadata_map["certificate"])
    assert certificate["gain_at_least"] == any_result.certificate.gain_at_least


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [lambda: masked_walk(horizon=9), shops, packing, regulator.regulator],
    ids=["walk", "shops", "packing", "regulator"],
)
def test_agents_with_memory_act_as_the_original_through_whole_episodes(make, any_result, tmp_path):
    problem = make().with_memory(3).frozen()
    policy = network(problem, 0, greedy=True)
    result, _, in_onnx = exported(any_result, problem, policy, tmp_path)
    cpi_jax.save(result, tmp_path / "run")
    agents = (
        cpi_jax.load(tmp_path / "run").agent(),
        runpy.run_path(tmp_path / "policy.py")["Agent"](),
    )

    @jax.jit
    def step(state, noise):
        views = problem.views(state, noise.time)
        action = policy.sampler()(noise, views)
        return views, action, jax.vmap(problem.transition)(noise, state, action)

    for key in jax.random.split(KEY, 6):
        state, noise = problem.restart_states(key, 1), Noise.of(key, jnp.arange(1))
        memory = np.zeros(state.memory.shape, np.float32)
        for agent in agents:
            agent.reset()
        for time in range(min(problem.horizon or 9, 9)):
            views, action, (state, _, ended) = jax.device_get(step(state, noise.after(time)))
            observation = jax.tree.map(lambda leaf: leaf[0], views.observation)
            mask = views.mask[0] if problem.has_masks else None
            found = in_onnx([observation], step=np.array([time]), mask=views.mask, memory=memory)
            memory = found["next_memory"]
            for own in (found["action"][0], *(agent.act(observation, mask) for agent in agents)):
                np.testing.assert_allclose(own, action[0], atol=1e-4)
            if ended[0]:
                break


@pytest.mark.slow
def test_a_graph_gives_no_action_where_there_is_none(any_result, tmp_path):
    problem = masked_walk(horizon=9)
    *_, in_onnx = exported(any_result, problem, network(problem, 0), tmp_path)
    observations = [{"position": x} for x in (1, np.nan, np.inf, 1, 1, 1)]
    masks, steps = np.arange(6)[:, None] != [3, 3], np.array([8, 0, 0, 0, 9, -1])
    found = in_onnx(observations, step=steps, mask=masks)
    assert found["action"][0] >= 0
    assert found["action"][1:].tolist() == [-1] * 5
    assert np.isnan(found["probabilities"]).all(1).tolist() == [False] + [True] * 5

    (folder := tmp_path / "continuous").mkdir()
    *_, in_onnx = exported(
        any_result, problem := regulator.regulator(), network(problem, 0), folder
    )
    assert np.isnan(in_onnx([[0, 1], [0, np.nan]])["action"][:, 0]).tolist() == [False, True]


@pytest.mark.parametrize("horizon", [None, 3])
def test_a_table_exports_by_label(horizon, tmp_path):
    table = awkward_table().with_horizon(horizon)
    result = cpi_jax.solve(table, cpi_jax.Exact())
    for name in ("policy.py", "policy.onnx"):
        cpi_jax.export(result, tmp_path / name)
    places, steps = np.arange(COUNT) % 3, np.arange(COUNT) // 3 % (horizon or 1)
    states = [table.states[place] for place in places]
    chosen = result.schedule[steps, places] if horizon else result.probabilities.argmax(1)[places]
    expected = [table.actions[action] for action in chosen]
    options = [{"step": step} for step in steps.tolist()]
    assert list(run_without_jax(tmp_path / "policy.py", states, options)) == expected
    given = {"state": np.array(states, object)} | ({"step": steps} if horizon else {})
    assert (
        list(onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, given)[0]) == expected
    )


@pytest.mark.parametrize("name", ["simulator", "softmax"])
def test_the_command_exports_a_run_of_format_version_1(name, tmp_path):
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(SAVED / name), str(tmp_path / "policy.py")])
    module, original = runpy.run_path(tmp_path / "policy.py"), load_saved(name).policy
    for state in ({"position": position} for position in range(6)):
        found = module["probabilities"](state, rule=mostly_left)
        np.testing.assert_allclose(found, original.probabilities(state), atol=1e-5)


def test_an_exported_policy_refuses_to_guess(any_result, tmp_path):
    problem = masked_walk(horizon=9)
    policy = mixed(problem, as_policy(problem, lambda _: 1))
    result = dataclasses.replace(any_result, policy=policy._replace(_layout=problem.layout))
    cpi_jax.export(result, tmp_path / "policy.py")
    act = runpy.run_path(tmp_path / "policy.py")["act"]
    options = {"step": 0, "mask": [True, True], "rule": lambda _: 1}
    for missing in options:
        with pytest.raises(ValueError, match=f"{missing}="):
            act({"position": 1}, **options | {missing: None})
    with pytest.raises(ValueError, match="finite inputs"):
        act({"position": np.nan}, **options)


def test_nothing_is_overwritten_and_a_file_that_differs_is_not_written(
    any_result, tmp_path, monkeypatch
):
    (tmp_path / "own.py").write_text("mine")
    with pytest.raises(InputError, match="exists already"):
        cpi_jax.export(any_result, tmp_path / "own.py")
    assert (tmp_path / "own.py").read_text() == "mine"
    monkeypatch.setattr(jax.nn, "relu", jnp.tanh)
    result = dataclasses.replace(any_result, policy=network(walk(), 0))
    with pytest.raises(InputError, match="differed from the original"):
        cpi_jax.export(result, tmp_path / "policy.py")
    assert not (tmp_path / "policy.py").exists()
