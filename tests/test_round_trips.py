"""Whatever is written reads back the same, and whatever is damaged is refused cleanly."""

import contextlib
import gzip
import json
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cpi_jax
from cpi_jax import InputError
from tests.support import awkward_table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAMES = [
    "a",
    "B b",
    "=1+1",
    "-x",
    "@home",
    "'tis",
    "'=",
    "007",
    "1e3",
    'é,"q"',
    "#1",
    "state",
    "NA",
]
labels = st.one_of(
    st.lists(kind, min_size=1, max_size=5, unique=True)
    for kind in (
        st.sampled_from(NAMES),
        st.integers(-(10**15), 10**15),
        st.sampled_from([0.1, 2.5, -1e-7, 3.0]),
    )
)


def random_table(states, actions, seed):
    random, rows = np.random.default_rng(seed), []
    costs, sign = (True, 1) if random.random() < 0.3 else (False, -1)
    for place, state in enumerate(states):
        for rank, action in enumerate(actions if not place or random.random() < 0.8 else []):
            forbidden = rank and random.random() < 0.3
            for chance in random.dirichlet(np.ones(random.integers(1, 4))):
                paid = sign * np.inf if forbidden else random.choice([0, 0, random.normal() * 1e4])
                after = state if random.random() < 0.4 else states[random.integers(len(states))]
                rows.append((state, action, after, chance, paid, random.random() < 0.2))
    table = cpi_jax.tabular(*zip(*rows, strict=True), discount=random.random(), costs=costs)
    if random.random() < 0.5:
        table = table.with_distributions(start=random.random(table.num_states)).with_restart(0.1)
    return (
        table.with_features(random.normal(size=(table.num_states, 11))) if seed % 3 == 0 else table
    )


def assert_same(table, other):
    assert jax.tree.structure(table) == jax.tree.structure(other)
    jax.tree.map(np.testing.assert_array_equal, table, other)


@settings(
    derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
@given(labels, labels, st.integers(0, 10**6))
def test_models_and_policies_lose_nothing(tmp_path, states, actions, seed):
    table = random_table(states, actions, seed)
    for name in ("model.csv", "model.npz"):
        cpi_jax.write_model(table, tmp_path / name)
        assert_same(cpi_jax.read_model(tmp_path / name), table)
    cells = pd.read_csv(tmp_path / "model.csv", dtype=str).filter(["state", "action"]).stack()
    assert not cells.dropna().str.match(r"[=@]|-x").any()


@pytest.mark.parametrize("name", ["Taxi-v4", "FrozenLake-v1"])
def test_toy_text_tables_lose_nothing(tmp_path, name):
    pytest.importorskip("gymnasium")
    table = cpi_jax.from_gymnasium(name, discount=0.9)
    for file in ("model.csv", "model.npz"):
        cpi_jax.write_model(table, tmp_path / file)
        assert_same(cpi_jax.read_model(tmp_path / file), table._replace(_lifted_limit=0))


@pytest.mark.parametrize("seed", [1, 2, 4, 5])
def test_a_saved_policy_reads_back_with_its_labels(tmp_path, seed):
    table = random_table(NAMES, NAMES[::-1], seed)
    result = cpi_jax.solve(table, cpi_jax.Exact())
    cpi_jax.save(result, tmp_path)
    again = cpi_jax.evaluate(table, cpi_jax.read_policy(tmp_path / "policy.csv", table))
    np.testing.assert_array_equal(again.probabilities, result.probabilities)


def test_a_label_that_csv_would_change_is_refused(tmp_path):
    table = cpi_jax.tabular(" a", "x", " a", 1, 1, discount=0.5)
    with pytest.raises(InputError, match=r"Use \.npz"):
        cpi_jax.write_model(table, tmp_path / "model.csv")


PIECES = [b",", b";", b'"', b"\n", b"\r", b"\0", b"\xff\xfe", b"-", b"1e999", b"nan", b"/0", b"%"]
PIECES += [b"9" * 5000, b"null", b"[]", b"{}", b"-1", b"'", b"\xe2\x88\x9e", b"\xd9\xa3", b".", b""]


def damaged(content, random):
    for _ in range(random.integers(1, 4)):
        at, length = random.integers(len(content) + 1), random.choice([0, 1, 1, 3, 12, 10**6])
        piece = PIECES[random.integers(len(PIECES))] if random.random() < 0.6 else random.bytes(1)
        content = content[:at] + piece + content[at + length :]
    return content


def with_a_wrong_field(record, random):
    if not isinstance(record, dict | list) or not record or random.random() < 0.15:
        return [None, -1, 1e300, "x", [], {}, [[1]], True][random.integers(8)]
    keys = list(record) if isinstance(record, dict) else range(len(record))
    key, copy = keys[random.integers(len(keys))], record.copy()
    copy[key] = with_a_wrong_field(record[key], random)
    return copy


def outcomes_of(read, path, contents):
    """How many were read. Anything but our own error escapes, and fails the test."""
    count = 0
    for content in contents:
        path.write_bytes(content)
        with contextlib.suppress(InputError), warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            read(path)
            count += 1
    return count


@pytest.mark.parametrize(
    "name", ["model.csv", "model.csv.gz", "model.npz", "policy.csv", "w.csv", "w.npy"]
)
def test_damaged_files_give_a_result_or_our_error(tmp_path, name):
    table, random = awkward_table(), np.random.default_rng(0)
    for file in ("model.csv", "model.npz"):
        cpi_jax.write_model(table, tmp_path / file)
    (tmp_path / "model.csv.gz").write_bytes(gzip.compress((tmp_path / "model.csv").read_bytes()))
    cpi_jax.save(cpi_jax.solve(table, cpi_jax.Exact()), tmp_path)
    (tmp_path / "w.csv").write_text("state;weight\na;0,5\nc;1.000,25\n")
    np.save(tmp_path / "w.npy", np.ones(4))
    read = {
        "m": lambda path: cpi_jax.exact.optimum(cpi_jax.read_model(path)),
        "p": lambda path: cpi_jax.read_policy(path, table),
        "w": lambda path: cpi_jax.read_weights(path, table),
    }[name[0]]
    content = (tmp_path / name).read_bytes()
    assert outcomes_of(read, tmp_path / name, [content]) == 1
    assert outcomes_of(read, tmp_path / name, (damaged(content, random) for _ in range(600))) < 400


def test_wrong_arrays_give_a_model_or_our_error(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "model.npz"
    cpi_jax.write_model(awkward_table(), path)
    listed = {"state": [0], "action": [0], "next_state": [0], "probability": [1], "reward": [1]}
    dense = {"P": np.full((3, 2, 2), 0.5), "R": np.ones((2, 3)), "mask": np.ones((2, 3))}
    paired = {"Q": np.eye(2), "R": np.ones(2), "s_indices": [0, 1], "a_indices": [0, 0]}
    wrong = [
        0,
        -1,
        np.nan,
        "x",
        b"x",
        [],
        [1j],
        [[1, 2]],
        np.ones((2, 2, 2, 2)),
        [2**62] * 2,
        np.zeros(2, "M8[s]"),
    ]
    extras = dict.fromkeys(["start", "features", "terminal", "discount", "start_share", "layout"])
    for arrays in (dict(np.load(path)), listed, dense, paired):
        for name in arrays | extras:
            for value in [*wrong, random.permutation(np.atleast_1d(arrays.get(name, 0)))]:
                np.savez(path, **{"discount": 0.5} | arrays | {name: value})
                outcomes_of(
                    lambda p: cpi_jax.exact.optimum(cpi_jax.read_model(p)),
                    path,
                    [path.read_bytes()],
                )
        np.savez(path, **{"discount": 0.5} | arrays)
        assert cpi_jax.read_model(path).num_states


def test_damaged_runs_give_a_result_or_our_error(tmp_path):
    table, random = awkward_table(), np.random.default_rng(0)
    cpi_jax.save(cpi_jax.solve(table, cpi_jax.Exact()), tmp_path)

    def use(_):
        cpi_jax.evaluate(table, cpi_jax.load(tmp_path).policy)

    arrays, record = ((tmp_path / name).read_bytes() for name in ("policy.npz", "run.json"))
    assert (
        outcomes_of(
            use, tmp_path / "policy.npz", (damaged(arrays + b"!", random) for _ in range(50))
        )
        < 3
    )
    assert outcomes_of(use, tmp_path / "policy.npz", [arrays]) == 1
    texts = [damaged(record, random) for _ in range(300)]
    texts += [
        json.dumps(with_a_wrong_field(json.loads(record), random)).encode() for _ in range(500)
    ]
    assert outcomes_of(use, tmp_path / "run.json", texts) < 400
