"""Audits the certificate against exact values: python -m experiments.audit [KIND ...]

A run is false if an update lost, a gain from μ or D was overstated, it returned a policy that loses
from D, the first-order gain was understated, it converged above its tolerance, or a verdict was
wrong. Each kind is also run with the confidence bound replaced by the sample mean, which the audit
must catch.
"""

import math
import os
import sys

from experiments.audit.models import FAMILIES
from experiments.audit.runs import Findings, auditor, total

RUNS = {"table": 1000, "mixture": 300, "scripted": 1000, "ppo": 200, "certify": 1000}
RUNS |= dict.fromkeys(["horizon", "horizon-table", "average", "floored"], 500)
RUNS |= dict.fromkeys(["from-restarts", "guarded-table", "guarded"], 300)
RUNS |= dict.fromkeys(["host", "host-unseeded", "continuous"], 200)
RUNS |= dict.fromkeys(["remembering", "vector", "items", "memory", "tuned", "raced", "archive"], 60)
RUNS |= dict.fromkeys(["required", "held-out"], 700)
SHARE = float(os.getenv("SHARE", "1"))  # Of those runs.

if __name__ == "__main__":
    print("| Kind | Bound | δ | Models |", " | ".join(Findings._fields), "|\n" + "|---" * 11 + "|")
    for kind in sys.argv[1:] or RUNS:
        ours, broken = auditor(kind), auditor(kind, broken=True)
        for one_run, delta, count in [
            (ours, 0.05, RUNS[kind]),
            (ours, 0.9, RUNS[kind] // 4),
            (broken, 0.05, RUNS[kind] // 10),
        ]:
            seeds = range(math.ceil(SHARE * count / len(FAMILIES)))
            found = {name: total(one_run(name, n, delta) for n in seeds) for name in FAMILIES}
            setting = kind, "ours" if one_run is ours else "mean", delta
            for family, row in (found | {"all": total(found.values())}).items():
                print("|", " | ".join(map(str, (*setting, family, *row))), "|", flush=True)
