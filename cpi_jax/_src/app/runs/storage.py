"""A run's folder: `run.json` and `policy.npz`. docs/saved-runs.md describes the format."""

import dataclasses
import hashlib
import io
import json
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cpi_jax._src.app.formats.archives import read_archive
from cpi_jax._src.app.formats.files import make_folder, write_atomically
from cpi_jax._src.app.formats.state_tables import write_policy, write_schedule
from cpi_jax._src.app.runs.held_out import ledger
from cpi_jax._src.app.runs.measures import loaded_interval, loaded_limits, loaded_metrics
from cpi_jax._src.app.runs.policy_codec import Decoder, Encoder, MissingCode
from cpi_jax._src.app.runs.report import results_in
from cpi_jax._src.app.runs.result import Certificate, Result, Tuning, Update
from cpi_jax._src.app.runs.rule_record import rule_in
from cpi_jax._src.base.errors import InputError, warn_of_no_effect
from cpi_jax._src.methods.driver import Run
from cpi_jax._src.runtime.rules import Rule
from cpi_jax._src.world.table import tupled

FORMAT, VERSION = "cpi-jax run", 3
RECORD, ARRAYS, TABLE, CHECKPOINT = "run.json", "policy.npz", "policy.csv", "checkpoint.npz"
WRITING = ".writing"  # After a crash, this shows that the files beside it are ours.
MANIFEST = "manifest.json"  # What marks a folder as a sweep's.


def save(result: Result | Run, directory: str | os.PathLike[str]) -> None:
    """Write the policy, certificate, history and settings. No file is ever replaced.

    Args:
        result: of `solve`, or of `run`. A batch of runs gets a folder for each: 0, 1, and so on.
        directory: it is made if need be.
    """
    if not isinstance(result, Result | Run):
        raise InputError(f"Expected what `solve` or `run` returns, not {type(result).__name__}.")
    found = results_in(result) if isinstance(result, Run) else {(): result}
    folders = [prepare(Path(directory, *map(str, place))) for place in found]
    for one, folder in zip(found.values(), folders, strict=True):
        write_run(one, folder)


def write_run(result: Result, directory: Path) -> None:
    """`save`, over any run that is there."""
    files = encoded(result)
    (directory / WRITING).touch()
    (directory / RECORD).unlink(missing_ok=True)
    write_atomically(directory / ARRAYS, files[ARRAYS])
    if result.states and result.actions and result.probabilities is not None:
        where = directory / TABLE, result.states, result.actions
        if result.step_probabilities is not None:
            write_policy(*where, result.step_probabilities)
        elif result.schedule is None:
            write_policy(*where, result.probabilities)
        else:
            write_schedule(*where, result.schedule, result.probabilities.any(1))
    write_atomically(directory / RECORD, files[RECORD])  # Until now, the folder held no run.
    (directory / WRITING).unlink()


def encoded(result: Result) -> dict[str, bytes]:
    """The files that `load` needs."""
    encoder, archive = Encoder(), io.BytesIO()
    policy, code = encoder.policy(result.policy), dict(encoder.code)
    candidate = result.candidate and {
        "policy": encoder.policy(result.candidate),
        "code": encoder.code,
    }
    extras = {f"curve_{name}": column for name, column in result._curve.items()}
    extras |= {f"episodes_{name}": array for name, array in result._episodes.items()}
    extras |= {} if result.occupancy is None else {"occupancy": result.occupancy}
    np.savez_compressed(archive, allow_pickle=False, **encoder.arrays, **extras)
    record = {
        "format": FORMAT,
        "version": VERSION,
        "result": result.to_dict(),
        "policy": policy,
        "code": code,
        "candidate": candidate,
        "rule": result._rule_record,
        "held_out_tests": result._tests,
        "arrays_sha256": hashlib.sha256(archive.getvalue()).hexdigest(),
    }
    return {ARRAYS: archive.getvalue(), RECORD: json.dumps(record, allow_nan=False).encode()}


def load(directory: str | os.PathLike[str], *, code: Mapping[str, Any] | None = None) -> Result:
    """The result saved in `directory`. It runs no code but a rule that you give, to know it again.

    Args:
        directory: what `save` or `--out` wrote, in any release.
        code: your own functions that the policy uses, by the names that the error lists if any
            is missing: "policy" for a first policy, "features" or "apply" for a network, and
            "params" for an example of parameters that are not plain dicts, lists and tuples.

    Returns:
        The `Result` as it was saved.
    """
    for name in (code or {}).keys() - code_in(directory):
        warn_of_no_effect(f"code[{name!r}]", "the saved policy uses no code of that name")
    return _load(directory, code or {})


def code_in(directory: str | os.PathLike[str]) -> set[str]:
    """The names of the user's code that a saved policy needs."""
    record = read_record(Path(directory) / RECORD, FORMAT, VERSION)
    holder = record["candidate"] if isinstance(record.get("candidate"), dict) else record
    code = holder.get("code")  # The candidate's has the policy's too.
    return set(code) if isinstance(code, dict) else set()  # Loading says what is damaged.


def load_without_policy(directory: str | os.PathLike[str]) -> Result:
    """Everything but `policy`, which is None. It needs none of the user's code."""
    return _load(directory, None)


def saved_policy(directory: str | os.PathLike[str]) -> tuple[Any, Any, Any]:
    """The policy's node, arrays and code, of a run that `load_without_policy` has opened."""
    record = read_record(Path(directory) / RECORD, FORMAT, VERSION)
    return record["policy"], read_archive(Path(directory) / ARRAYS), record["code"]


def _load(directory: str | os.PathLike[str], code: Mapping[str, Any] | None) -> Result:
    record = read_record(Path(directory) / RECORD, FORMAT, VERSION)
    try:
        archive = (Path(directory) / ARRAYS).read_bytes()
        if hashlib.sha256(archive).hexdigest() != record["arrays_sha256"]:
            raise ValueError(f"{ARRAYS} is not the one that was saved")
        arrays = read_archive(Path(directory) / ARRAYS, archive)
        policy = (
            None if code is None else Decoder(arrays, record["code"], code).policy(record["policy"])
        )
        result = _result(record["result"] | {"occupancy": arrays.get("occupancy")}, policy)
        candidate = None if code is None else _candidate(record.get("candidate"), arrays, code)
        result = dataclasses.replace(
            result,
            candidate=candidate,
            _curve=_group(arrays, "curve_"),
            _episodes=_group(arrays, "episodes_"),
            _rule_record=record.get("rule"),
            _tests=record.get("held_out_tests", []),
        )
        ledger.learn_of(result._tests)
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(f"The run in {directory} is damaged: {error!r}") from error
    rule = rule_in(result.policy) or rule_in(result.candidate)
    if rule and result._rule_record:
        Rule(rule.source, rule.values).check(result._rule_record, policy._layout)  # type: ignore[union-attr, arg-type]
    return result


def _group(arrays: Mapping[str, Any], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def _candidate(saved: Any, arrays: Mapping[str, Any], code: Mapping[str, Any]) -> Any:
    """Code that only the candidate needs must not stand in the way of the policy."""
    try:
        return saved and Decoder(arrays, saved["code"], code).policy(saved["policy"])
    except MissingCode as error:
        warnings.warn(f"The run's candidate was not loaded. {error}", stacklevel=4)
        return None


def read_record(path: Path, kind: str, version: int) -> dict[str, Any]:
    """A JSON file of ours, if it is of this kind and no newer than this version."""
    noun = kind.split()[-1]
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path.parent} holds no saved {noun}: {error.strerror}: {path}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(record, dict) or record.get("format") != kind:
        raise InputError(f"{path} is not a {noun} saved by cpi-jax.")
    if record.get("version") not in range(1, version + 1):
        raise InputError(
            f"{path} has format version {record.get('version')!r}, and this cpi-jax reads up to "
            f"{version}. Upgrade cpi-jax."
        )
    return record


def prepare(directory: str | os.PathLike[str], *, resuming: bool = False) -> Path:
    """Make the folder, and check that a run can be saved in it.

    Only a run that is `resuming` from the folder's checkpoint may replace the run saved there.
    """
    path = Path(directory)
    held = {RECORD: "a run", CHECKPOINT: "an unfinished run", MANIFEST: "a sweep"}
    for name in () if resuming else held:
        if (path / name).exists():
            raise InputError(f"{path} already holds {held[name]}. Choose another folder.")
    for name in () if (path / RECORD).exists() or (path / WRITING).exists() else (ARRAYS, TABLE):
        if (path / name).exists():
            raise InputError(f"Saving in {path} would replace its {name}. Choose another folder.")
    return make_folder(path)


def _result(saved: dict[str, Any], policy: Any) -> Result:
    def rebuilt(kind: type, fields: dict[str, Any]) -> Any:
        names = {field.name for field in dataclasses.fields(kind)} & set(fields)
        unknown = {n: math.nan for n in names if n.endswith("_return") and fields[n] is None}
        return kind(**{name: tupled(fields[name]) for name in names} | unknown)

    certificate = saved["certificate"]
    if certificate and not certificate.get("first_order_sampled", True):
        certificate = certificate | {
            "first_order_gain_at_most": None
        }  # It followed from the range.
    if certificate:
        gain = loaded_interval([certificate["gain_at_least"], None])[0]
        limits = loaded_limits(certificate.get("requirements", []))
        certificate = rebuilt(Certificate, certificate)
        certificate = dataclasses.replace(certificate, gain_at_least=gain, requirements=limits)
    history = [rebuilt(Update, entry) for entry in saved["history"]]
    fields = saved | {"policy": policy, "certificate": certificate, "history": history}
    if tuning := saved.get("tuning"):
        values = {when: _as_arrays(tuning[when]) for when in ("before", "after")}
        fields["tuning"] = Tuning(**tuning | values)
    if "policy" in saved:
        fields["probabilities"] = np.array(saved["policy"], np.float64)
        fields["values"] = np.array(saved["values"], np.float64)
    if "schedule" in saved:
        fields["schedule"] = np.array(saved["schedule"], np.int64)
    if "step_probabilities" in saved:
        fields["step_probabilities"] = np.array(saved["step_probabilities"], np.float64)
    fields |= {name: loaded_interval(saved[name]) for name in saved if name.endswith("_interval")}
    return rebuilt(Result, fields | {"metrics": loaded_metrics(saved.get("metrics"))})


def _as_arrays(values: dict[str, Any]) -> dict[str, Any]:
    return {name: np.array(x) if isinstance(x, list) else x for name, x in values.items()}
