"""The arguments and options that several commands share."""

from typing import Annotated, Any

import typer

POLICY_FORMS = (
    "uniform, usual, a run's folder or RUN/candidate, a .npy or .csv table, or FILE.py:FUNCTION"
)


def option(help: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar)


Model = Annotated[str, typer.Argument(metavar="MODEL", help="See `cpi-jax list`.")]
Discount = Annotated[float | None, option("The discount. Default: the model's own.", "G")]
Horizon = Annotated[int | None, option("Count only this many steps of an episode.", "H")]
Average = Annotated[bool, typer.Option("--average", help="Count the mean per step.")]
WarmUp = Annotated[int | None, option("The steps before an average begins.", "STEPS")]
Window = Annotated[int | None, option("The steps that an average is over.", "STEPS")]
Floored = Annotated[
    bool, typer.Option("--floored", help="Bounds that ignore the range of rewards.")
]
Memory = Annotated[int | None, option("Let networks see so many earlier steps.", "K")]
GainFrom = Annotated[str | None, option("Where tested episodes begin: start or restart.", "KIND")]
Restart = Annotated[
    str,
    option("Where training restarts: own, mixed, uniform, start, or a file of weights.", "KIND"),
]
Start = Annotated[
    str | None, option("Where a table's episodes start: a state, or a file of weights.", "STATE")
]
Init = Annotated[str | None, option(f"The first policy: {POLICY_FORMS}.", "POLICY")]
Seed = Annotated[int, option("The random seed.", "N")]
Delta = Annotated[float | None, option("The chance of any false claim. Default: 0.05.", "D")]
Code = Annotated[
    list[str] | None, option("Your code that a saved run needs.", "NAME=FILE.py:FUNCTION")
]
Require = Annotated[
    list[str] | None, option('A limit to prove, such as "served / demand >= 0.95".', "TEXT")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
