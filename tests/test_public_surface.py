"""What a program may rely on. A name leaves `public_names.txt` only with a note in the changelog.

After a change, rewrite the file with `python -m tests.test_public_surface`.
"""

import contextlib
import dataclasses
import functools
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

import typer.main

import cpi_jax
from cpi_jax._src.app.cli.main import app, main
from cpi_jax._src.app.names.methods import CHOOSERS, METHODS
from cpi_jax._src.app.names.models import BUILT_IN
from cpi_jax._src.app.runs.result import Update
from cpi_jax._src.app.sweeps import folder, spec
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.engine.samples import Examples
from cpi_jax._src.estimators.metered import Steps
from cpi_jax._src.interfaces.algorithm import Claims
from cpi_jax._src.methods.driver import History
from cpi_jax._src.policies.schedule import Schedule
from tests.support import SAVED, load_saved

SNAPSHOT = Path(__file__).with_name("public_names.txt")
REFERENCE = Path(__file__).parents[1] / "docs" / "reference.md"
CERTIFY = "certify chain:n=3 --policy uniform --baseline uniform --budget 1e5"

MEMBERS_ONLY = (
    cpi_jax.TabularMDP,
    cpi_jax.Policy,
    cpi_jax.Evidence,
)  # Their other fields are private.
NESTED = Update, History, Claims, Examples, Steps
MEMBERS = {
    cpi_jax.Problem: "with_discount with_restart with_horizon with_average with_floored_evidence",
    cpi_jax.TabularMDP: "states actions num_states num_actions discount mask start restart terminal"
    " features costs restart_distribution with_discount with_restart with_distributions"
    " with_features with_horizon with_average with_floored_evidence",
    cpi_jax.Policy: "act probabilities",
    cpi_jax.Evaluation: "to_dict actions_at",
    cpi_jax.Result: "curve",
    cpi_jax.Comparison: "to_dict",
    cpi_jax.Evidence: "empty add bounds count label",
    cpi_jax.Run: "policy stop stop_reason simulator_steps to_frame",
    cpi_jax.Sweep: "results curves summary improvements load",
    cpi_jax.choosers.Chooser: "init choose",
    cpi_jax.estimate.StateSample: "expectation histogram",
    cpi_jax.methods.Algorithm: "name init first_state step claims",
    cpi_jax.methods.StepRule: "step_size",
    Meter: "split left",
    Schedule: "actions",
}


def public_names(module=cpi_jax):
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            yield from public_names(thing)
        else:
            yield f"{module.__name__}.{name}", thing


def fields(kind):
    names = (field.name for field in dataclasses.fields(kind))
    return [f"{kind.__name__}.{name}" for name in names if not name.startswith("_")]


def python():
    for name, thing in public_names():
        yield name
        yield from (
            fields(thing) if dataclasses.is_dataclass(thing) and thing not in MEMBERS_ONLY else ()
        )
    for kind in NESTED:
        yield from fields(kind)
    for kind, members in MEMBERS.items():
        known = {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}
        yield from (f"{kind.__name__}.{member}" for member in members.split() if member in known)


def command():
    top = typer.main.get_command(app)
    for name, found in [("itself", top), *top.commands.items()]:
        yield from (f"cpi-jax {name} {' '.join(option.opts)}" for option in found.params)
    tables = {"method": METHODS, "chooser": CHOOSERS, "model": BUILT_IN, "spec key": spec.KEYS}
    yield from (f"{kind} {name}" for kind, names in tables.items() for name in names)


def paths(value, prefix):
    if isinstance(value, list) and value:
        yield from paths(value[0], prefix)
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{prefix}.{key}"
        yield from paths(item, f"{prefix}.{key}") if key != "settings" else ()


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main([*arguments, "--json"])
    return json.loads(out.getvalue())


def outputs():
    with tempfile.TemporaryDirectory() as scratch:
        Path(file := f"{scratch}/spec.toml").write_text('model = "chain"\nmethods = ["exact"]')
        yield from paths(printed("sweep", file, "--out", scratch), "sweep --json ")
        yield from paths(printed("sweep", file, "--dry-run"), "sweep --dry-run --json ")
    yield from (f"list --json .{key}" for key in printed("list"))
    yield from paths(printed("solve", "chain", "--method", "exact")["settings"], "settings ")
    chain, sweep = cpi_jax.catalog.chain(3), cpi_jax.Sweep(SAVED / "sweep")
    exact = cpi_jax.solve(chain, cpi_jax.Exact(horizon=2))
    for result in (exact, load_saved("table"), load_saved("simulator")):
        yield from paths(result.to_dict(), "solve --json ")
    yield from paths(printed(*CERTIFY.split()), "certify --json ")
    evaluation = cpi_jax.evaluate(chain, exact.policy, baseline="uniform")
    yield from paths(evaluation.to_dict(), "evaluate --json ")
    columns = {
        "results.csv": (*folder.LEADING_AXES, "seed", *folder.MEASURES),
        "curves.csv": ("run_id", *folder.CURVE_COLUMNS),
        "summary": sweep.summary(),
        "improvements": sweep.improvements(),
    }
    yield from (f"{table} {name}" for table, names in columns.items() for name in names)


@functools.cache
def surface():
    return sorted({*python(), *command(), *outputs()})


def test_the_reference_has_every_flag():
    words = set(re.findall(r"[\w-]+", REFERENCE.read_text(encoding="utf-8")))
    assert set(re.findall(r"--[\w-]+", " ".join(command()))) <= {w for w in words if "--" in w}


def test_the_public_names_are_those_on_the_list():
    assert surface() == SNAPSHOT.read_text().splitlines()


def test_everything_public_is_documented():
    assert [name for name, thing in public_names() if not inspect.getdoc(thing)] == []


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join([*surface(), ""]))
