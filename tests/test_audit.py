import pytest

from experiments.audit.models import FAMILIES
from experiments.audit.runs import auditor, total

pytestmark = [pytest.mark.optimised, pytest.mark.slow]


def audited(kind, families, seeds, **options):
    one_run = auditor(kind, **options)
    return total(one_run(family, seed, 0.05) for family in families for seed in range(seeds))


def test_no_claim_is_false_on_tables():
    found = audited("table", FAMILIES, 8)
    assert found.false_runs == 0
    assert found.updates >= 2 * 40
    assert found.converged > 0


def test_no_claim_is_false_on_simulators_with_full_mixtures_of_networks():
    found = audited("mixture", FAMILIES[:2], 2)
    assert found.false_runs == 0
    assert found.compressions >= 3


def test_no_claim_is_false_for_learners_that_collapse_break_or_gamble():
    found = audited("scripted", FAMILIES, 10)
    assert found.false_runs <= 0.05 * found.runs  # The closing test is tight, and can miss.
    assert min(found.updates, found.rejected) >= 5


@pytest.mark.parametrize(
    "kind", ["horizon", "horizon-table", "average", "floored", "from-restarts"]
)
def test_no_claim_is_false_under_other_criteria(kind):
    found = audited(kind, FAMILIES, 6)
    assert found.false_runs <= 0.05 * found.runs
    assert found.updates >= 10


@pytest.mark.long
@pytest.mark.parametrize("kind", ["host-unseeded", "continuous"])
def test_no_claim_is_false_on_environments_or_with_continuous_actions(kind):
    found = audited(kind, FAMILIES, 2)
    assert found.false_runs == 0
    assert found.updates >= 3


def test_no_claim_is_false_for_rules_with_memory():
    found = audited("remembering", FAMILIES[:3], 3)
    assert found.false_runs == 0
    assert found.updates >= 3


@pytest.mark.long
@pytest.mark.parametrize("kind", ["vector", "items", "memory", "tuned", "raced", "archive"])
def test_no_claim_is_false_for_the_other_kinds_of_policy(kind):
    found = audited(kind, FAMILIES[:1], 8)
    assert found.false_runs == 0
    assert 0 < found.updates < found.runs


@pytest.mark.parametrize("kind", ["required", "held-out"])
def test_no_claim_is_false_about_requirements_or_new_scenarios(kind):
    found = audited(kind, FAMILIES, 21)
    assert found.false_runs <= 0.05 * found.runs
    assert found.updates >= 15
    assert audited(kind, FAMILIES[:2], 21, broken=True).false_runs >= 6


@pytest.mark.parametrize("kind", ["guarded-table", "guarded"])
def test_nothing_that_loses_from_the_start_is_returned(kind):
    found = audited(kind, FAMILIES[:2], 10)
    assert found.false_runs == 0
    assert 0 < found.withdrawn < found.runs


def test_no_verdict_is_false():
    found = audited("certify", FAMILIES, 8)
    assert found.false_runs == 0
    assert found.updates >= 10


@pytest.mark.parametrize("kind", ["table", "scripted", "floored", "certify"])
def test_the_audit_catches_a_broken_bound(kind):
    # A floored run seldom offers its one test a candidate that gains nothing.
    families = FAMILIES[:2] if kind == "floored" else ("tied", "barely worse")
    assert audited(kind, families, 10, broken=True).false_runs >= 5
