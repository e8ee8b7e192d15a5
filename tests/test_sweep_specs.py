import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError
from cpi_jax._src.app.sweeps import plan
from cpi_jax._src.app.sweeps.spec import read_spec

SPEC = {"model": "garnet:states=6", "budget": 1e4, "seeds": 2, "methods": {"api": {}}}


def ids(**changes):
    return [run.id for run in read_spec(SPEC | changes).runs]


def test_every_list_is_an_axis_and_only_shapes_compile():
    found = cpi_jax.plan_sweep(
        SPEC
        | {
            "model": ["garnet:states=6", "garnet:states=7"],
            "model_seeds": 3,
            "discount": [0.5, 0.9],
            "restart": ["uniform", 0.5],
            "methods": {
                "cpi": {"delta": [0.05, 0.2], "chooser": ["pooled", "one-step"]},
                "best": {"method": "exact"},
            },
        }
    )
    assert (found.runs, found.compilations) == (2 * 3 * 2 * 2 * 5 * 2, 4)
    assert "240 runs, 4 compilations" in str(found)


def test_a_run_keeps_its_id_however_it_is_asked_for():
    assert ids(seeds=[1], budget=10_000, restart=["own"]) == ids()[1:]
    assert set(ids()) < set(ids(methods={"pg": {}, "api": {"max_updates": [8, 64.0]}}))
    assert not set(ids()) & set(ids(budget=2e4))
    assert ids(group=[{"seeds": 1}, {"seeds": 2}]) == ids()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"sedes": 3}, "Did you mean 'seeds'"),
        ({"group": [{"budgte": 3}]}, "Did you mean 'budget'"),
        ({"methods": {"pgg": {}}}, "Did you mean 'pg'"),
        ({"methods": {"pg": {"learning_rte": 1}}}, "Did you mean 'learning_rate'"),
        ({"methods": {"cpi": {"chooser": {"name": "regression", "lookahed": 3}}}}, "'lookahead'"),
        ({"methods": {"cpi": {"delta": [0.1, 2]}}}, "delta must be"),
        ({"methods": {"cpi": {"delta": []}}}, "at least one value"),
        ({"methods": {"pg": {"exact": "no"}}}, "true or false"),
        ({"methods": {"pg": {"network": [8, 8]}}}, "each value once"),
        ({"methods": {"cpi-paper": {}}}, "The budget is"),
        ({"model": ["chain", "garnet:staets=3"]}, "Did you mean 'states'"),
        ({"model": "garnet:seed=1", "model_seeds": 2}, "has a seed already"),
        ({"model": "chain", "model_seeds": 2}, "Unknown option of chain 'seed'"),
        ({"restart": "unifrom"}, "Did you mean 'uniform'"),
        ({"methods": {"exact": {"horizon": "x"}}}, "horizon must be"),
        ({"group": [{"methods": {"a": {"method": m}}} for m in ("cpi", "pg")]}, "label of its own"),
        ({"discount": 1}, "discount of at most"),
        ({"seeds": 10**4, "model_seeds": 10**4}, "limit"),
    ],
)
def test_a_bad_spec_is_refused_before_any_work(tmp_path, changes, complaint):
    with pytest.raises(InputError, match=complaint):
        cpi_jax.sweep(SPEC | changes, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_batches_are_sized_to_the_memory(monkeypatch):
    shape = plan.Shape(runs=10_000, working_bytes=10**7, width=None)
    monkeypatch.setattr(plan.jax, "default_backend", lambda: "gpu")
    widths = []
    for room in (10**8, 10**9, 10**12):
        monkeypatch.setattr(plan, "_spare_memory", lambda room=room: room)
        assert shape.memory() <= room * plan.jax.local_device_count()
        widths.append(shape.places())
    assert widths == [10, 100, plan.WIDEST]


def test_arrays_among_the_options_tell_runs_apart():
    choosers = [cpi_jax.choosers.ExactGreedy(basis=np.eye(4)[:, n : n + 2]) for n in (0, 1)]
    spec = {"model": "chain:n=4", "methods": {"api": {"chooser": choosers}}}
    assert cpi_jax.plan_sweep(spec).runs == 2
