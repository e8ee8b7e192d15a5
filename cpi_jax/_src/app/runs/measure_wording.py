"""Metrics, requirements and scenarios in plain words."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from cpi_jax._src.app.runs.measures import Limit, Metric, Verdict
from cpi_jax._src.app.runs.numbers import estimate, one_in

if TYPE_CHECKING:
    from cpi_jax._src.app.runs.result import Certificate

VERDICTS = {"met": "met", "broken": "broken", "undecided": "not shown"}


def metric_rows(metrics: dict[str, Metric]) -> list[list[str]]:
    is_compared = any(each.before is not None for each in metrics.values())
    rows = [["metric", *(["before", "after"] if is_compared else ["mean"])]]
    for name, each in metrics.items():
        before = [] if each.before is None else [estimate(each.before, each.before_interval)]
        rows.append([_printable(name), *before, estimate(each.after, each.after_interval)])
    return rows


def limit_rows(limits: Sequence[Limit]) -> list[list[str]]:
    def cell(found: Verdict) -> str:
        return (
            "not measured"
            if found.value is None
            else f"{found.value:.4g}, {VERDICTS[found.verdict]}"
        )

    rows = [[_printable(each.text), cell(each.before), cell(each.after)] for each in limits]
    return [["requirement", "before", "after"], *rows]


def broken_before(certificate: Certificate) -> list[str]:
    return [repr(x.text) for x in certificate.requirements if x.before.verdict == "broken"]


def caveat(certificate: Certificate) -> str:
    """For a sentence that says that the requirements are met."""
    share = max(each.after.unseen_share or 0 for each in certificate.requirements)
    return f" (barring misses rarer than 1 in {one_in(share)})" if share else ""


def claims(certificate: Certificate) -> Iterator[str]:
    """Of a certificate, beside those on the gain."""
    if (share := certificate.share_won_at_least) is not None:
        yield f"it gains on at least {percent(share)} of new scenarios{averaged(certificate)}"
    is_run = certificate.updates is not None
    names = ("first policy", "policy") if is_run else ("baseline", "candidate")
    unit = "scenario" if certificate.scenarios else "episode"
    for limit in certificate.requirements:
        shown = {names[1]: limit.after}
        if limit.before.verdict == "broken" and certificate.updates != 0:
            shown[names[0]] = limit.before
        for name, found in shown.items():
            if found.verdict == "undecided":
                continue
            claim = f"the {name} {'meets' if found.verdict == 'met' else 'breaks'} {limit.text!r}"
            if found.unseen_share is not None:
                side = "worse" if found.verdict == "met" else "better"
                claim += (
                    f", unless {unit}s rarer than 1 in {one_in(found.unseen_share)} do far {side}"
                )
                claim += " on it than any that was seen"
            yield claim


def scenario_assumptions(certificate: Certificate) -> Iterator[str]:
    if certificate.scenarios is None:
        return
    yield (
        f"The evidence is {certificate.scenarios:,} held-out scenarios, each counted once"
        f"{averaged(certificate)}. It assumes that they are independent, that the future is drawn "
        "as they were, and that nothing was chosen by looking at them."
    )
    if certificate.tests_on_scenarios == 1:
        yield "A new seed does not renew them: each further test adds its δ to the chance of error."
    else:
        yield (
            f"This is not fresh evidence: they have served {certificate.tests_on_scenarios} tests. "
            "The probability above is for all of those together, and holds only if the earlier "
            "ones did not shape this policy."
        )


def percent(share: float) -> str:
    return f"{math.floor(100 * share)}%"


def averaged(certificate: Certificate) -> str:
    repeats = certificate.repeats or 1
    return f", by the mean of {repeats:,} episodes on each" if repeats > 1 else ""


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
