import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError
from tests.forms import FORMS

pytestmark = pytest.mark.filterwarnings("ignore:.*Windows-1252")

NAMED = cpi_jax.tabular(
    np.repeat(["café", "home", "work"], 2), ["go", "rest"] * 3, "home", 1, 1, discount=0.5
)
NUMBERED = cpi_jax.tabular(np.repeat([1, 5, 9], 2), [0, 1] * 3, 5, 1, 1, discount=0.5)
POLICY = [[0.25, 0.75], [1.0, 0.0], [0.5, 0.5]]
WEIGHTS = [0.125, 0.0, 0.875]


def policy_files(table):
    rows = list(zip(table.states, POLICY, strict=True))[::-1]
    wide = [[state, second, first] for state, (first, second) in rows]
    long = [[a, state, p] for state, row in rows for a, p in zip(table.actions, row, strict=True)]
    return [
        POLICY,
        [table.actions, *POLICY],
        [["State", *table.actions[::-1]], *wide],
        [["action", "state", "Probability"], *long],
    ]


def weight_files(table):
    pairs = [[table.states[2], 0.875], [table.states[0], 0.125]]
    column = [[weight] for weight in WEIGHTS]
    return [[WEIGHTS], column, [["weight"], *column], pairs, [["state", "weight"], *pairs]]


def written(tmp_path, content):
    (tmp_path / "file.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / "file.csv"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("table", [NAMED, NUMBERED], ids=["named", "numbered"])
def test_every_kind_of_file_in_every_form(tmp_path, table, form):
    for rows in policy_files(table):
        assert cpi_jax.read_policy(written(tmp_path, FORMS[form](rows)), table).tolist() == POLICY
    for rows in weight_files(table):
        assert cpi_jax.read_weights(written(tmp_path, FORMS[form](rows)), table).tolist() == WEIGHTS


def test_what_pandas_and_numpy_write(tmp_path):
    for content in (",0,1\n1,.25,.75\n5,1,\n9,.5,.5", "0,1\n.25,.75\n1,0\n.5,.5"):
        assert cpi_jax.read_policy(written(tmp_path, content), NUMBERED).tolist() == POLICY
    assert cpi_jax.read_weights(written(tmp_path, ",0\n1,1\n9,7"), NUMBERED).tolist() == WEIGHTS
    for content in (
        "work,café\n7,1",
        ",count,state\n0,7,work\n1,1,café",
        "state,p (%)\nwork,87.5\ncafé,12.5%",
    ):
        assert cpi_jax.read_weights(written(tmp_path, content), NAMED).tolist() == WEIGHTS
    with pytest.raises(InputError, match="shape"):
        cpi_jax.read_policy(written(tmp_path, "1,0\n" * 4), NUMBERED)
    np.save(tmp_path / "w.npy", [1, 0, 7])
    assert cpi_jax.read_weights(tmp_path / "w.npy", NAMED).tolist() == WEIGHTS
    chosen = written(tmp_path, "state,action\ncafé,rest\nhome,go\nwork,go\n")
    assert cpi_jax.read_policy(chosen, NAMED).argmax(1).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("read", "content", "complaint"),
    [
        ("policy", "state,action\nhome,go\nwrok,go", "Line 3: Unknown state 'wrok'. Did you mean"),
        ("policy", "state,action\nhome,go\nhome,rest", "Line 3 repeats"),
        ("policy", "state,action\nhome,go\nwork,go", "In state 'café'"),
        ("policy", "state,go,sleep\nhome,1,0", "Line 1: Unknown action 'sleep'"),
        ("policy", "1,0\n1,0", "shape"),
        ("policy", "1,0\n1,0,0\n1,0", "Line 2 has 3 cells"),
        ("policy", "1,0\n1,x\n1,0", "Line 2: the probability 'x'"),
        ("weights", "1\n2", "2 weights for 3 states"),
        ("weights", "hmoe,1\nwork,2", "Line 1: Unknown state 'hmoe'"),
        ("weights", "home,lots\nwork,2", "Line 1: the weight 'lots'"),
        ("weights", "home,1\nhome,2", "Line 2 repeats"),
        ("weights", "home,-1\nwork,2", "non-negative"),
        ("weights", "", "empty"),
        ("weights", "state,start,restart\nhome,1,1", "a column named weight"),
        ("weights", "state\nhome\nwork", "a column named weight"),
        ("weights", "hmoe,NA\nwork,1", "expected a state and a weight"),
        ("policy", "state,action (old),action (new)\nhome,go,rest", "more than one column"),
        ("policy", "home,go\nwork,rest", "expected a header"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, read, content, complaint):
    with pytest.raises(InputError, match=complaint):
        getattr(cpi_jax, f"read_{read}")(written(tmp_path, content), NAMED)


def test_a_line_that_could_be_a_header_or_a_row_is_refused(tmp_path):
    table = cpi_jax.tabular([0, 0, 1, 1], [0, 1] * 2, 1, 1, [1, 2, 0, 0], discount=0.5)
    for read, content in (cpi_jax.read_policy, "0,1\n1,0"), (cpi_jax.read_weights, "0,1\n1,0.5"):
        with pytest.raises(InputError, match="could be a header"):
            read(written(tmp_path, content), table)
    assert cpi_jax.read_policy(written(tmp_path, "0,1.0\n1,0"), table)[0].tolist() == [0, 1]


def test_commas_that_could_be_either_are_refused(tmp_path):
    with pytest.raises(InputError, match="decimal marks or separate cells"):
        cpi_jax.read_weights(written(tmp_path, "1,2\n5,3\n9,5"), NUMBERED)
