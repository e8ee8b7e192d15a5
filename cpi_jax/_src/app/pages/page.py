"""The report on a run, from what it saved. It needs no network, and no code of the user's."""

import html
import os
from pathlib import Path

import jinja2

from cpi_jax._src.app.formats.files import write_atomically
from cpi_jax._src.app.pages import sections
from cpi_jax._src.app.runs import measure_wording, wording
from cpi_jax._src.app.runs.result import Result
from cpi_jax._src.app.runs.storage import MANIFEST, load_without_policy
from cpi_jax._src.base.errors import InputError

FILE = "report.html"

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def report(
    run: Result | str | os.PathLike[str], file: str | os.PathLike[str] | None = None
) -> Path:
    """Write a run's report, as one HTML file. In a notebook, a result shows the same page.

    Args:
        run: what `solve` returns, or the folder of a saved run.
        file: where to write it, over any that is there. Default: report.html in that folder.

    Returns:
        The file's path.
    """
    if not isinstance(run, Result | str | os.PathLike):
        raise InputError(f"Expected what `solve` returns, or its folder, not {type(run).__name__}.")
    if not isinstance(run, Result):
        if Path(run, MANIFEST).exists():
            raise InputError(f"{run} is a sweep. Name one of the folders in its runs, or use plot.")
        file, run = file or Path(run, FILE), load_without_policy(run)
    if file is None:
        raise InputError(f"A result has no folder. Give the file to write, such as {FILE!r}.")
    write_atomically(Path(file), page(run).encode(errors="xmlcharrefreplace"))
    return Path(file)


def page(result: Result) -> str:
    certificate = result.certificate
    tables = [wording.return_rows(result)]
    tables += [measure_wording.metric_rows(result.metrics)] if result.metrics else []
    if certificate and certificate.requirements:
        tables.append(measure_wording.limit_rows(certificate.requirements))
    tables += [wording.tuning_rows(result.tuning)] if result.tuning else []
    return _templates.get_template("page.html").render(
        result=result,
        verdict=wording.what_happened(result),
        is_proved=bool(certificate and certificate.updates),
        tables=[table for table in tables if len(table) > 1],
        footnote=" ".join(wording.footnotes(result)) if len(tables[0]) > 1 else "",
        sections=sections.of(result),
        confidence=certificate and wording.confidence(certificate),
        claims=certificate and wording.claims_of(certificate),
        assumptions=certificate and wording.assumptions_of(certificate),
    )


def framed(result: Result) -> str:
    """For a notebook, whose own styles it must neither take nor change."""
    content, style = html.escape(page(result)), "width: 100%; height: 44rem; border: 0"
    return f'<iframe sandbox title="Report" style="{style}" srcdoc="{content}"></iframe>'
