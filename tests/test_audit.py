import pytest

from experiments.audit import FAMILIES, auditor, total

pytestmark = pytest.mark.optimised


def test_no_claim_is_false_on_tables():
    one_run = auditor()
    found = total(one_run(family, seed, 0.05) for family in FAMILIES for seed in range(8))
    assert found.false_runs <= 0.05 * 40
    assert found.updates >= 2 * 40
    assert found.converged > 0


def test_no_claim_is_false_on_simulators_with_full_mixtures_of_networks():
    one_run = auditor(simulated=True)
    found = total(one_run(family, seed, 0.05) for family in FAMILIES[:2] for seed in range(2))
    assert found.false_runs == 0
    assert found.compressions >= 3


def test_the_audit_catches_a_broken_bound():
    one_run = auditor(broken=True)
    for family in ("tied", "barely worse"):
        assert total(one_run(family, seed, 0.05) for seed in range(8)).false_runs > 2
