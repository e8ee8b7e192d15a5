import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cpi_jax import TabularMDP
from cpi_jax._src.app.cli.main import main
from cpi_jax._src.app.names.models import named_model

SIMULATOR = """
from tests.support import walk
print("A file may print.")

def right(state):
    return 1

def nothing():
    return None

def broken():
    return 1 / 0
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SIMULATOR)
    (tmp_path / "trip.csv").write_text(
        "state,action,next_state,probability,reward,done\nhome,go,away,1,1,yes\nwork,go,home,1,2\n"
    )

    def call(line, status=0):
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        out, err = capsys.readouterr()
        assert exit.value.code == status, err
        return err if status else json.loads(out) if "--json" in line else out

    return call


@pytest.mark.slow
def test_solve_save_evaluate_and_continue(cli):
    model = "chain:n=10 --discount 0.9"
    found = cli(f"solve {model} --restart uniform --epsilon 0.01 --budget 1e7 --out run --json")
    assert found["stop_reason"] == "converged"
    assert found["simulator_steps"] <= 1e7
    assert found["start_return"] == pytest.approx(10 * 0.9**9)
    assert found["restart_return"] == pytest.approx(np.mean(found["values"]))
    assert (found["states"], found["actions"]) == (list(range(10)), [0, 1, 2])
    assert found["certificate"]["first_order_gain_at_most"] < 2
    assert set(found["history"][0]) == {
        *("simulator_steps", "start_return", "restart_return", "alpha"),
        *("gain_at_least", "over", "gain_from", "floor"),
    }

    figures = cli("plot run").split()
    assert figures == ["run/returns.png", "run/occupancy.png"]
    assert all(Path(name).read_bytes().startswith(b"\x89PNG") for name in figures)

    np.save("table.npy", found["policy"])
    np.savetxt("table.csv", found["policy"], delimiter=",")
    for policy in ("run", "table.npy", "table.csv"):
        again = cli(f"evaluate {model} --policy {policy} --json")
        assert again["values"] == pytest.approx(found["values"])
    report = cli(f"solve {model} --epsilon 0.01 --init run")
    assert "no update was kept" in report
    assert "The restart distribution is uniform" in report
    assert "other states" in cli("evaluate chain:n=9 --policy run", status=2)
    assert "already holds a run" in cli(f"solve {model} --out run", status=2)


def test_the_exact_method_certifies_nothing_and_names_the_ends(cli):
    found = cli("solve trip.csv --discount 0.5 --method exact --json")
    assert (found["certificate"], found["converged"]) == (None, True)
    assert found["values"] == [0, 1, 2.5]
    assert "only as successors: 'away'" in cli("solve trip.csv --discount 0.5 --method exact")


@pytest.mark.slow
def test_an_interrupted_solve_resumes_and_ends_as_an_undisturbed_one(cli, monkeypatch):
    line = "solve chain:n=10 --discount 0.9 --restart uniform --epsilon 0.001 --budget 1e6 --json"
    calm, rounds = cli(line), []

    def interrupt(steps, *more):
        rounds.append(steps)
        if len(rounds) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr("cpi_jax._src.app.runs.progress._log", lambda template: interrupt)
    assert cli(f"{line} --out run")["stop_reason"] == "interrupted"
    assert "another seed" in cli(f"{line} --out run --seed 1", status=2)
    assert "model or first policy" in cli(f"{line} --out run --start 3", status=2)
    assert "already holds" in cli("solve chain --method exact --out run", status=2)
    assert cli(f"{line} --out run") == calm
    assert rounds == sorted(set(rounds))  # No round was repeated.
    assert not Path("run/checkpoint.npz").exists()


def test_starts_and_restarts_from_names_and_files(cli):
    Path("weights.csv").write_text("state;weight\nwork;75%\nhome;25%\n")
    line = "solve trip.csv --discount 0.5 --method exact --json"
    found = cli(f"{line} --start home --restart weights.csv")
    assert (found["start_return"], found["restart_return"]) == (1, 0.75 * 2.5 + 0.25)
    assert found["terminal_states"] == ["away"]
    cli("export trip.csv copy.npz --discount 0.5 --start weights.csv")
    assert cli("evaluate copy.npz --policy uniform --json")["start_return"] == 0.75 * 2.5 + 0.25


def test_a_horizon_from_solve_to_evaluate(cli):
    best = cli("solve chain:n=3 --discount 1 --method exact --horizon 5 --out run --json")
    assert best["start_return"] == 3
    assert cli("evaluate chain:n=3 --discount 1 --policy run --json")["values"] == best["values"]


@pytest.mark.slow
def test_compare_ends_with_a_table_and_plots_and_sweep_resumes_it(cli):
    report = cli("compare chain:n=4 --methods api,exact --seeds 2 --budget 1e5 --out out")
    assert "1 [1, 1]" in report
    assert Path("out/curves.png").stat().st_size
    Path("s.toml").write_text(
        'model = "chain:n=4"\nbudget = 1e5\nseeds = 3\nmethods = ["api", "exact"]'
    )
    assert cli("sweep s.toml --dry-run --json")["runs"] == 6
    found = cli("sweep s.toml --out out --json")
    assert (found["runs"], found["failed"], len(found["summary"])) == (6, 0, 2)
    run = next(Path("out/runs").glob("r*"))
    assert cli(f"evaluate chain:n=4 --policy {run} --json")["start_return"] == pytest.approx(
        100 * 0.99**3
    )


@pytest.mark.slow
def test_two_policies_on_a_users_simulator(cli):
    found = cli("evaluate mine.py:walk --policy mine.py:right --baseline uniform --json")
    low, high = found["start_gain_interval"]
    assert 0 < low < found["start_gain"] < high
    assert "policy" not in found


def test_options_reach_gymnasium(cli):
    pytest.importorskip("gymnasium")
    line = "solve gymnasium:FrozenLake-v1,is_slippery=no --discount 0.9 --method exact --json"
    assert cli(line)["start_return"] == pytest.approx(0.9**5)


@pytest.mark.slow
def test_every_listed_built_in_model_loads(cli):
    listed = [name for name in cli("list --json")["models"] if "FILE" not in name]
    built_in = [name for name in listed if not name.startswith(("gym", "jumanji"))]
    assert len(built_in) == 12
    for name in built_in:
        problem = named_model(name).problem
        if isinstance(problem, TabularMDP):
            assert np.isfinite(cli(f"evaluate {name} --policy uniform --json")["start_return"])
        else:
            assert problem.space.mask_size + problem.space.quantities > 1


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("solve chian", "Did you mean 'chain'"),
        ("solve Taxi-v4", "gymnasium:Taxi-v4"),
        ("solve chain:m=3", "Unknown option of chain 'm'"),
        ("solve chain:10", "name=value"),
        ("solve chain:n=1", "n must be"),
        ("solve chain:n=3,n=4", "once"),
        ("solve chain --discount 1.2", "discount must be"),
        ("solve chain --discount 1", "discount of at most"),
        ("solve chain --budget 0.5", "--budget must be"),
        ("solve chain --seed -1", "seed must be"),
        ("solve chain --epsilon 1 --tolerance 1", "not both"),
        ("solve chain --restart wide", "Unknown restart"),
        ("solve chain --method exact --delta 0.1", "does not apply"),
        ("solve chain --method cpi-paper", "The budget is"),
        ("solve chain --method ppo --exact", "does not apply"),
        ("solve chain --method cpi-paper --exact --chooser pooled", "exact chooser"),
        ("solve chain --code policy=mine.py:right", "--code is for"),
        ("solve corridor --method psdp", "hides behind features"),
        ("solve chain --method cpi-paper --tolerance 1", "The budget is"),
        ("solve chain --start 77", "Unknown state '77'"),
        ("solve chain --start gone.csv", "no file gone.csv"),
        ("solve chain --horizon 3 --tolerance 1", "horizon"),
        ("solve gymnax:CartPole-v1,horizon=5", "with --horizon"),
        ("solve garnet:states=10000000000", "limit"),
        ("solve mine.py:walk --start 0", "needs a tabular model"),
        ("solve trip.csv,layout=SAS --discount 0.5", "Unknown option 'layout'"),
        ("export chain trip.csv", "exists already"),
        ("sweep mine.py --out out", "as TOML"),
        ("compare chain --methods cpi,ppg --out out", "Did you mean"),
        ("compare chain", "--out DIR"),
        ("plot .", "holds no saved run"),
        ("solve chain --init nowhere", "is not `uniform`"),
        ("solve chain --out mine.py", "Cannot make the folder"),
        ("solve trip.csv", "--discount"),
        ("solve missing.csv --discount 0.9", "No such file"),
        ("solve mine.py", "Name a function"),
        ("solve mine.py:wakl", "Did you mean 'walk'"),
        ("solve mine.py:nothing", "must return a cpi_jax.Problem"),
        ("solve mine.py:broken", "line 12: ZeroDivisionError"),
        ("solve mine.py:walk --method exact", "needs a tabular model"),
        ("evaluate mine.py:walk --policy uniform --discount 1", "horizon"),
    ],
)
def test_bad_input_gets_one_message_and_status_two(cli, line, complaint):
    message = cli(line, status=2).removeprefix("A file may print.\n")
    assert complaint in message
    assert message.count("\n") == 1


@pytest.mark.slow
def test_a_second_process_finds_its_programs_in_the_cache(tmp_path):
    line = "solve two-state --method cpi-plus --chooser exact --json"
    command = [sys.executable, "-m", "cpi_jax", *line.split()]
    settings = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    del settings["JAX_COMPILATION_CACHE_DIR"]
    first, second = (
        subprocess.run(command, env=settings, capture_output=True, text=True) for _ in range(2)
    )
    assert first.stdout == second.stdout
    assert json.loads(first.stdout)["values"] == pytest.approx([198, 200])
    assert ["cache hit for 'jit__step'" in run.stderr for run in (first, second)] == [False, True]


def test_the_version(cli):
    assert cli("--version").split() == ["cpi-jax", importlib.metadata.version("cpi-jax")]


def test_help_imports_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "cpi_jax", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "solve" in done.stdout
    assert "jaxlib" not in done.stderr


@pytest.mark.slow
def test_the_distance_to_the_optimum_is_bounded_for_a_policy_that_is_far_from_it(cli):
    found = cli("solve chain:n=10 --discount 0.9 --restart uniform --budget 100 --json")
    assert 1 < found["distance_to_optimal"] <= found["distance_at_most"]
