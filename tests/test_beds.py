"""The test beds, against published costs and against tables that are written apart from them."""

from functools import partial

import numpy as np
import pytest

import cpi_jax
from cpi_jax import catalog
from cpi_jax._src.catalog.supply import order_up_to
from experiments.beds import truth

pytestmark = pytest.mark.optimised


def usual_cost(problem, **options):
    return cpi_jax.evaluate(problem, catalog.usual_rule(problem), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "published", "error"),
    [
        (lambda: catalog.zipkin(penalty=19, lead_time=3), 8.60, 0.03),
        (lambda: catalog.zipkin(demand="geometric", penalty=9, lead_time=1), 14.73, 0.06),
        (catalog.dual_sourcing, 216.77, 0.25),
    ],
)
def test_the_usual_rule_has_its_published_cost(problem, published, error):
    assert usual_cost(problem()).start_return == pytest.approx(published, abs=error)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("issue", "level", "published"), [("lifo", 5, (1553, 1565)), ("fifo", 7, (1457, 1474))]
)
def test_perishable_stock_has_its_published_level_and_scores(issue, level, published):
    problem, (table, states) = catalog.perishable(issue=issue), truth.perishable_table(1, 7, issue)
    levels = [truth.tabulated(partial(order_up_to, 10, each), states) for each in range(11)]
    rows = cpi_jax.exact.optimum(table).policy, levels[level]
    assert [truth.published_score(table, each) for each in rows] == pytest.approx(published, abs=2)

    # From an empty shelf, FIFO's levels 6 and 7 are within 0.05 of each other.
    rule = catalog.usual_rule(problem)
    costs = [-table.start @ cpi_jax.exact.values(table, each) for each in levels]
    cost = cpi_jax.evaluate(table, truth.tabulated(rule, states)).start_return
    assert cost == pytest.approx(min(costs), abs=0.05)
    low, high = cpi_jax.evaluate(problem, rule).start_return_interval
    assert low < cost < high < low + 7


def criss_cross_table(arrival, second, cut=14):
    def outcomes(jobs, action):
        first = ((-1, 1, 0), (0, 0, -1))[action]
        for move, rate in {
            (1, 0, 0): arrival,
            (0, 0, 1): arrival,
            first: 2,
            (0, -1, 0): second,
        }.items():
            after = np.add(jobs, move)
            yield after if 0 <= after.min() <= after.max() < cut else jobs, rate

    rows = [
        (number, action, np.ravel_multi_index(after, [cut] * 3), rate, sum(jobs))
        for number, jobs in enumerate(np.ndindex(cut, cut, cut))
        for action in (0, 1)
        for after, rate in outcomes(jobs, action)
    ]
    *places, rates, costs = zip(*rows, strict=True)
    chances = np.divide(rates, 2 * arrival + 2 + second)
    return cpi_jax.tabular(*places, chances, costs, discount=1, costs=True).with_average()


@pytest.mark.slow
def test_criss_cross_has_its_published_optimum_and_the_cost_of_its_table():
    table = criss_cross_table(0.3, 1.0)
    assert cpi_jax.solve(table, cpi_jax.Exact()).start_return == pytest.approx(0.843, abs=1e-3)
    priority = np.eye(2)[1 * (np.arange(table.num_states) % 14 > 0)]
    low, high = usual_cost(catalog.criss_cross(arrival_rate=0.3)).start_return_interval
    assert low < cpi_jax.evaluate(table, priority).start_return < high < low + 0.03


def test_six_class_serves_the_last_buffer_first_and_never_idles():
    problem = catalog.six_class()
    jobs = np.array([1, 1, 0, 0, 0, 0])
    assert np.flatnonzero(problem.action_mask(jobs)).tolist() == [0, 3]
    assert catalog.usual_rule(problem)(jobs) == 3
    assert catalog.usual_rule(problem)(np.ones(6, int)) == 8


def test_bad_options_are_refused():
    with pytest.raises(cpi_jax.InputError, match=r"load is 1\.2"):
        catalog.criss_cross(arrival_rate=1.2)
    with pytest.raises(cpi_jax.InputError, match="Only these have a usual rule"):
        catalog.usual_rule(catalog.chain())
