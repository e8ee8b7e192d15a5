import gzip

import numpy as np
import pytest

import cpi_jax
from cpi_jax import InputError, exact
from cpi_jax._src.app.formats import archives
from tests.forms import FORMS

HEADER = "state,action,next_state,probability,reward\n"


def read(tmp_path, text, **options):
    (tmp_path / "model.csv").write_text(text)
    return cpi_jax.read_model(tmp_path / "model.csv", discount=0.5, **options)


@pytest.mark.parametrize(
    ("first", "second", "labels"),
    [(0, 1, (0, 1)), (9, 10, (9, 10)), (1, 10**12, (1, 10**12)), ("NA", "=x", ("=x", "NA"))],
)
def test_ids_are_labels(tmp_path, first, second, labels):
    table = read(tmp_path, f"{HEADER}{first},go,{second},1,1\n{second},go,{second},1,3\n")
    assert table.states == labels
    assert dict(zip(table.states, exact.values(table, None), strict=True)) == {first: 4, second: 6}


@pytest.mark.filterwarnings("ignore:.*(Windows-1252|not used)")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("new", "worn"), [("café", "worn out"), (3, 10)])
def test_every_form_gives_the_same_values(tmp_path, form, new, worn):
    rows = [
        ["Next State", "Notes", "STATE", "action", "reward", "Probability", "terminated"],
        [new, "a", new, "run", 1500.5, 0.75, "FALSE"],
        [worn, "b", new, "run", -2.0, 0.25, "no"],
        [new, "c", worn, "sell", -0.125, 1.0, "TRUE"],
    ]
    (tmp_path / "model.csv").write_bytes(FORMS[form](rows))
    table = cpi_jax.read_model(tmp_path / "model.csv", discount=0.5)
    assert (table.states, table.actions) == ((new, worn), ("run", "sell"))
    first = (0.75 * 1500.5 + 0.25 * (-2 - 0.0625)) / (1 - 0.375)
    assert exact.values(table, None) == pytest.approx([first, -0.125], rel=1e-14)


@pytest.mark.parametrize(
    ("probability", "reward", "options", "meaning"),
    [
        ("1", "1.250", {"decimal": "comma"}, 1250),
        ("1", "1.250", {"decimal": "point"}, 1.25),
        ("1,000", "1,250", {}, 1.25),
        ("1", "1.250,5 €", {}, 1250.5),
        ("1", "($1,250.50)", {}, -1250.5),
        ("1", "1 250", {}, 1250),
        ("100%", "5-", {}, -5),
    ],
)
def test_numbers_as_typed(tmp_path, probability, reward, options, meaning):
    table = read(tmp_path, f"{HEADER.replace(',', ';')}0;0;0;{probability};{reward}", **options)
    assert exact.values(table, None) == 2 * meaning


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (HEADER.replace(",", ";") + "0;0;0;1,0;1.250", "'1.250' is read as 1250"),
        (
            f"model_discount,{HEADER}.5,A,go,a,1,1\n,a,go,A,1,1",
            "'A' and 'a' are read as two states",
        ),
        (f"count,{HEADER}7,0,0,0,1,1", "not used: count"),
        (f"note_checked,{HEADER}true,0,0,0,1,1", "not used: note_checked"),
        (HEADER + "0,0,0,0.333,1\n" * 3, "scaled to sum to 1"),
        (HEADER + "0,0,0,0.6666,1\n0,0,0,0.3333,1", "scaled to sum to 1"),
    ],
)
def test_what_might_surprise_gets_a_note(tmp_path, text, note):
    with pytest.warns(UserWarning, match=note):
        read(tmp_path, text)


def test_lines_are_counted_across_blocks_and_joined_files(tmp_path):
    rows = "".join(f"{state},0,0,1,1\n" for state in range(10_000))
    assert read(tmp_path, f"{HEADER}{rows}\ufeff{HEADER}-1,0,0,1,1").num_states == 10_001
    with pytest.raises(InputError, match="line 10002"):
        read(tmp_path, f"{HEADER}{rows}-1,0,0,0.5,1")


def test_costs_are_minimised_and_reported_as_costs(tmp_path):
    table = read(
        tmp_path, HEADER.replace("reward", "Cost (EUR)") + "0,a,0,1,3\n0,b,0,1,1\n0,c,0,1,inf"
    )
    result = cpi_jax.solve(table, cpi_jax.Exact(), init="uniform")
    assert (result.objective, result.start_return, result.start_gain) == ("cost", 2, 2)
    assert (result.values.tolist(), result.probabilities.tolist()) == ([2], [[0, 1, 0]])
    low, high = cpi_jax.evaluate(table, "uniform", rollouts=1000).start_return_interval
    assert 3.7 < low < 4 < high < 4.3


def test_size_is_checked_before_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_BYTES", 10**6)
    (tmp_path / "model.csv.gz").write_bytes(gzip.compress(b"0," * 10**6))
    with pytest.raises(InputError, match="limit"):
        cpi_jax.read_model(tmp_path / "model.csv.gz", discount=0.5)


@pytest.mark.parametrize(
    "text",
    [
        HEADER.replace(",", ";") + "0;a;0,0;1,0;1,5",
        '"state" "action" "next_state" "probability" "reward"\n"1" 0 "a" 0 1 1.5',
        "s,a,s',p (%),r\n0,a,0,100,1.5",
    ],
    ids=["pandas", "R", "textbook"],
)
def test_what_other_programs_write(tmp_path, text):
    table = read(tmp_path, text)
    assert (table.states, exact.values(table, None)) == ((0,), 3)


def test_a_trailing_zero_makes_no_new_state(tmp_path):
    assert read(tmp_path, f"{HEADER}1,go,1.0,1,1\n").states == (1,)


def test_column_order_case_and_the_terminated_flag(tmp_path):
    table = read(
        tmp_path, "Reward,Terminated,STATE,action,next_state,probability\n2,TRUE,a,x,a,1\n"
    )
    assert exact.values(table, None) == 2


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "empty"),
        (HEADER, "at least one transition"),
        ("state,action\n0,0\n", "No column is named next_state"),
        (HEADER + "0,0,0,1,1\n\n1,0,0,0.9,1\n", r"State 1, action 0 \(line 4\).*sum to 0.9"),
        (HEADER + "0,0,0,1,1\n0,1,0,1,lots\n", "Line 3: the reward 'lots'"),
        (HEADER + "1.1,0,1.10,1,1\n", "'1.1' and '1.10' are the same number"),
        (HEADER + "0,0,,1,1\n", "Line 2 has no next_state"),
        (HEADER + "0,0,0,1,\n", r"State 0, action 0 \(line 2\): the reward is nan or missing"),
        (HEADER + "0,0,0,-1,1\n0,0,0,2,1", r"\(line 2\): the probability is -1"),
        (HEADER + "0,0,0,1,0,5\n", "Line 2 has 6 cells"),
        (HEADER + '0,0,0,1,"1,250"\n', "Line 2: the reward '1,250' could be 1250 or 1.25"),
        (HEADER.replace(",", ";") + "0;0;0;1;1.250\n", "could be 1.25 or 1250"),
        (HEADER.replace(",", ";") + "0;0;0;0,5;1\n0;0;0;0.5;1", "Line 3.*another decimal mark"),
        (HEADER + "0,0,0,1,1\nTotal,,,1,1\n", "Line 3 has no action"),
        (HEADER + "0,0,0,1,1e999\n", "Line 2: the reward '1e999' is not a number"),
        (f'note,{HEADER}"two\nlines",0,0,0,1,1\n,1,0,0,1,x', "Line 4: the reward"),
        (HEADER[:-1] + ',note\n0,0,0,1,1,"oh\n1,0,0,1,1,\n', "Line 2: a quote is left open"),
        (f"cost,{HEADER}1,0,0,0,1,1", "both a reward and a cost"),
        (f"terminal,{HEADER}1,0,0,0,1,1", "name it terminated"),
        (f"final,{HEADER}no,0,0,0,1,1\nYes,0,1,0,1,1", "'final' would not be used"),
        (f"{HEADER[:-1]},over\n0,0,0,1,1\n0,1,0,1,1,x", "'over' would not be used"),
        (f"allowed,terminated,{HEADER}1,0,0,0,0,1,1\n0,0,0,1,0,1,9", "'allowed' would not be"),
        (f"discount,{HEADER}0.9,0,0,0,1,1", "'discount' would not be used"),
        (HEADER + "worn,go,wron,1,1", "Line 2 leads to 'wron'"),
        (f"terminated,{HEADER}no,14,go,41,1,1", "Line 2 leads to 41"),
        (HEADER + "Home,go,home,1,1\nhome,go,home,1,1", "'Home' and 'home' are nearly the same"),
        (HEADER + "0,go on,0,1,1\n0,goon,0,1,1", "actions 'go on' and 'goon'"),
        (HEADER + "0,0,0,0.9,1\n0,0,0,0.0995,1", "sum to 0.9995: rounding"),
        (f"Reward,{HEADER}1,0,0,0,1,1", "2 columns for reward"),
        (f"terminated,{HEADER}maybe,0,0,0,1,1", "Line 2: terminated is 'maybe'"),
        (HEADER + "0,a,0,1,1\n#0,b,0,1,500", "Line 3 begins with #"),
        (HEADER + "1,a,1.0,0.5,1\n1,a,end,0.5,1", "'1' and '1.0' are the same number"),
        (HEADER + '1000,a,"1,000",1,1', "same number"),
        (HEADER.replace(",", "\t") + "0\t0\t0\t1\t1.250", "could be"),
        (HEADER.replace("reward", "-cost") + "0,0,0,1,1", "No column is named reward or cost"),
        ("PK\x03\x04", "workbook"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, text, complaint):
    with pytest.raises(InputError, match=complaint):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        f"is_done,{HEADER}true,0,0,0,1,3",
        f"terminated,{HEADER}true,0,0,1,1,3",
        f"state_mark,{HEADER},0,0,1,1,3\n1,1,,,,",
        "idstatefrom,idaction,idstateto,probability,reward\n0,0,1,1,3",
    ],
)
def test_the_ways_to_end_an_episode(tmp_path, text):
    assert exact.values(read(tmp_path, text), None)[0] == 3


@pytest.mark.parametrize("unused", [{"done": [True]}, {"absorbing": [1]}, {"start_probs": [0.5]}])
def test_an_array_that_would_change_the_model_is_not_dropped(tmp_path, unused):
    np.savez(tmp_path / "model.npz", P=np.ones((1, 1, 1)), R=np.ones((1, 1)), **unused)
    with pytest.raises(InputError, match=f"{min(unused)}' would not be used"):
        cpi_jax.read_model(tmp_path / "model.npz", discount=0.5)


def test_stacked_models_need_a_choice(tmp_path):
    text = f"idoutcome,{HEADER}0,0,0,0,1,1\n1,0,0,0,1,5\n"
    assert exact.values(read(tmp_path, text, outcome=1), None) == 10
    with pytest.raises(InputError, match="stacks 2 models"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("name", "states", "answer"),
    [
        ("craam2/riverswim_mdp", slice(1), 1530.963998),
        ("craam2/machine_replacement_mdp", slice(1), -5.338297),
        ("dra-q-la/inventory1", slice(None), 247.253152),
        ("dra-q-la/machine", slice(None), -5.855804),
        ("dra-q-la/riverswim", slice(None), 164.711891),
        ("dra-q-la/ruin", slice(None), 5.798811),
    ],
)
def test_third_party_models_have_their_known_values(models, name, states, answer):
    table = cpi_jax.read_model(models / f"{name}.csv", discount=0.9)
    assert exact.optimum(table).values[states].mean() == pytest.approx(answer, abs=1e-6)


def test_every_third_party_list_loads_or_asks_which_model(models):
    stacked = {"small_oneaction", "rock_paper_scissors", "mdps-jl/riverswim"}
    files = [path for path in models.glob("*/*.csv") if path.parent.name != "icu-sepsis"]
    assert len(files) == 12
    for path in files:
        options = {}
        if stacked & {path.stem, f"{path.parent.name}/{path.stem}"}:
            options = {"outcome": 0}
            with pytest.raises(InputError, match="stacks"):
                cpi_jax.read_model(path, discount=0.9)
        assert exact.optimum(cpi_jax.read_model(path, discount=0.9, **options)).converged


def test_a_wordy_comment_is_not_taken_for_a_row_with_a_name(tmp_path):
    (file := tmp_path / "model.csv").write_text(
        "state action next_state probability reward\n# one more word than that\n0 0 0 1 3\n"
    )
    model = cpi_jax.read_model(file, discount=0.5)
    assert cpi_jax.exact.optimum(model).values == pytest.approx([6])
