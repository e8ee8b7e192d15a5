"""Writes a policy for deployment, once the file has been seen to act as the original does."""

import os
from pathlib import Path

import numpy as np

from cpi_jax._src.app.export import as_onnx, as_python
from cpi_jax._src.app.export.contents import of_mixture, of_table
from cpi_jax._src.app.formats.files import write_atomically
from cpi_jax._src.app.runs.policy_codec import Encoder
from cpi_jax._src.app.runs.result import Result
from cpi_jax._src.app.runs.storage import load_without_policy, saved_policy
from cpi_jax._src.base.errors import InputError

KINDS = {".py": as_python, ".onnx": as_onnx}
TOLERANCE = 1e-3  # Of a probability, or of the box's radius.
TIES = 2  # Where two scores are within rounding of each other, either may be found the higher.


def export(run: Result | str | os.PathLike[str], file: str | os.PathLike[str]) -> None:
    """Write a run's policy and its certificate to a new file, which runs without JAX.

    Args:
        run: a result of `solve`, or a saved run's folder. None of your own code is run.
        file: a `.py` module that needs only NumPy, or with the onnx extra an `.onnx` graph.
    """
    if not isinstance(run, Result | str | os.PathLike):
        raise InputError(f"Give the whole result of `solve`, not a {type(run).__name__}.")
    path = Path(file)
    if path.suffix not in KINDS:
        raise InputError(f"A policy is exported as a .py or an .onnx file, not as {path.name!r}.")
    if path.exists():
        raise InputError(f"{path} exists already. Choose another name, or remove it.")
    result = run if isinstance(run, Result) else load_without_policy(run)
    if result.probabilities is not None:
        contents = of_table(result)
    elif isinstance(run, Result):
        encoder = Encoder()
        contents = of_mixture(result, encoder.policy(run.policy), encoder.arrays, encoder.code)
    else:
        contents = of_mixture(result, *saved_policy(run))

    kind = KINDS[path.suffix]
    written = kind.written(contents)
    found, ties = kind.answers(written, contents), 0
    if contents.plan is not None:
        actions = contents.plan.actions
        listed, others = np.split(found, [actions.counts.sum()], axis=1)
        found = np.hstack([listed, (others - actions.centre) / actions.radius])
        ties = TIES * actions.parts
    errors = abs(found - contents.answers)
    wrong = int((~(errors <= TOLERANCE)).any(1).sum())
    if wrong > ties:
        raise InputError(
            f"The exported policy differed from the original on {wrong:,} of {len(errors):,} "
            "observations, so nothing was written."
        )
    write_atomically(path, written)
