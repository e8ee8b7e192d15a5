import dataclasses
import errno
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError
from cpi_jax._src.app.runs.report import _contradicts
from cpi_jax._src.app.runs.result import Update
from cpi_jax._src.policies.mixture import Mixture
from cpi_jax._src.policies.scored import Greedy
from cpi_jax._src.policies.table import TablePolicy
from tests.support import awkward_table


@pytest.fixture
def result():
    certificate = cpi_jax.Certificate(
        delta=0.05,
        gain_at_least=1.23456,
        first_order_gain_at_most=0.98761,
        start_loss_at_most=None,
        updates=1,
        restart="uniform",
        return_range=(-1.0, 2.0),
    )
    history = (Update(simulator_steps=10**12, restart_return=0.1, alpha=0.5, gain_at_least=1.2),)
    solved = cpi_jax.solve(awkward_table(), cpi_jax.Exact())
    return dataclasses.replace(solved, certificate=certificate, history=history)


def rule(observation):
    return (observation[0] > 0).astype(int)


def other_rule(observation):
    return 0


def squares(observation):
    return observation**2


class Threshold(NamedTuple):
    level: jax.Array


def above(params, observation):
    return observation[0] > params.level


def test_printed_bounds_are_rounded_to_stay_true(result):
    assert "at least 1.234\n" in str(result.certificate)
    assert "at most 0.9877\n" in str(result.certificate)


def test_a_result_survives_whole(result, tmp_path):
    cpi_jax.save(result, tmp_path / "new" / "run")
    loaded = cpi_jax.load(tmp_path / "new" / "run")
    assert loaded.to_dict() == result.to_dict()
    assert (loaded.certificate, loaded.history) == (result.certificate, result.history)
    assert loaded.policy.act(jax.random.key(0), 2) == result.probabilities[2].argmax()
    with pytest.raises(InputError, match="no valid action"):
        loaded.policy.probabilities(4)


@pytest.mark.parametrize("shape", [(4, 3), (2, 4, 3)])
def test_a_mixture_of_tables_knows_whether_they_depend_on_the_step(result, tmp_path, shape):
    table = TablePolicy(jnp.eye(3)[np.random.default_rng(0).integers(3, size=shape[:-1])])
    first = TablePolicy(jnp.full((4, 3), 1 / 3))
    mixed = Mixture.of(first, table, 2).mixed(table, jnp.float32(1))
    cpi_jax.save(dataclasses.replace(result, policy=mixed), tmp_path / "run")
    loaded = cpi_jax.load(tmp_path / "run").policy
    assert jax.tree.structure(loaded.components) == jax.tree.structure(mixed.components)


def test_an_exact_gain_below_the_bound_contradicts_it(result):
    exact = dataclasses.replace(result, start_gain_interval=None, restart_gain_interval=None)
    for gain in (1.2, 1.3):
        report = dataclasses.replace(exact, restart_gain=gain)
        assert _contradicts(report, result.certificate) == (gain < 1.23456)


def test_users_code_must_be_handed_back(result, tmp_path):
    observations = jax.random.normal(jax.random.key(0), (64, 3)) * 50 + 20
    network = cpi_jax.Linear(features=squares)
    greedy = Greedy(network, network.initial_params(jax.random.key(1), observations, 2), 2)
    inner = Mixture.of(cpi_jax.FunctionPolicy(rule, 2), greedy, 2).mixed(greedy, jnp.float32(0.25))
    threshold = cpi_jax.FunctionPolicy(above, 2, Threshold(jnp.float32(10)))
    policy = Mixture.of(inner, threshold, 2).mixed(threshold, jnp.float32(0.5))
    cpi_jax.save(dataclasses.replace(result, policy=policy), tmp_path)

    with pytest.raises(InputError, match=r"--code policy=test_storage\.py:rule"):
        cpi_jax.load(tmp_path)
    code = {"policy": rule, "features": squares, "policy_2": above, "params": Threshold(0)}
    loaded = cpi_jax.load(tmp_path, code=code).policy
    np.testing.assert_array_equal(
        *(jax.vmap(p.probabilities)(observations) for p in (loaded, policy))
    )
    with pytest.warns(UserWarning, match="certificate does not apply"):
        cpi_jax.load(tmp_path, code=code | {"policy": other_rule})


def test_a_saved_run_is_never_overwritten(result, tmp_path):
    cpi_jax.save(result, tmp_path)
    with pytest.raises(InputError, match="already holds a run"):
        cpi_jax.save(result, tmp_path)


def test_a_failed_write_leaves_no_run(result, tmp_path, monkeypatch):
    def full_disk(descriptor):
        if (tmp_path / "policy.npz").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full_disk)
        with pytest.raises(OSError, match=r"No space.*policy\.csv"):
            cpi_jax.save(result, tmp_path)
    with pytest.raises(InputError, match="holds no saved run"):
        cpi_jax.load(tmp_path)
    cpi_jax.save(result, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "policy.csv",
        "policy.npz",
        "run.json",
    ]


@pytest.mark.parametrize(
    ("file", "change", "complaint"),
    [
        ("policy.npz", lambda data: data[:-5], "damaged"),
        ("run.json", lambda data: data[:-5], "damaged"),
        ("run.json", lambda data: data.replace(b'"table"', b'"tablet"', 1), "damaged"),
        (
            "run.json",
            lambda data: json.dumps(json.loads(data) | {"version": 4}).encode(),
            "Upgrade",
        ),
        ("run.json", lambda data: b"[]", "not a run"),
    ],
)
def test_damaged_or_newer_runs_are_refused(result, tmp_path, file, change, complaint):
    cpi_jax.save(result, tmp_path)
    (tmp_path / file).write_bytes(change((tmp_path / file).read_bytes()))
    with pytest.raises(InputError, match=complaint):
        cpi_jax.load(tmp_path)
