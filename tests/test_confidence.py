import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special

from cpi_jax import Evidence, InputError
from cpi_jax._src.gate.ledger import share_of, unspent
from cpi_jax._src.stats.bounded import BETS, PRIOR, _boundary, _penalties


@jax.jit
def running_bounds(blocks, delta):
    def add(evidence, block):
        evidence = evidence.add(block, block, jnp.ones(block.shape[-1], bool))
        return evidence, evidence.bounds(delta)

    return jax.lax.scan(add, Evidence.empty(-1.0, 1.0, blocks.shape[1:2]), blocks)[1]


@pytest.mark.parametrize(
    ("values", "chances"),
    [
        ((-1, 1), (0.5, 0.5)),
        ((-1, 0.01), (0.01, 0.99)),
        ((0.9, 1), (0.5, 0.5)),
        ((0, 1), (0.999, 0.001)),
    ],
)
def test_bounds_hold_at_all_times_at_once(values, chances):
    blocks = np.random.default_rng(0).choice(np.float32(values), (100, 1000, 32), p=chances)
    mean = np.dot(values, chances)
    lower, upper = running_bounds(blocks, 0.1)
    assert (lower > mean).any(0).mean() <= 0.1
    assert (upper < mean).any(0).mean() <= 0.1
    # They are no wider than Bernstein's fixed-sample bound, with room for being anytime-valid.
    spread = np.sqrt(np.dot((np.array(values) - mean) ** 2, chances))
    assert np.median(mean - lower[-1]) < 4 * spread / np.sqrt(3200) + 20 / 3200


@pytest.mark.parametrize("variation", [0.0, 0.3, 20.0, 1e4, 1e7])
def test_boundary_is_just_above_the_exact_root(variation):
    penalties = variation * (-np.log1p(-BETS) - BETS)

    def excess(s):
        return scipy.special.logsumexp(BETS * s - penalties, b=PRIOR) + np.log(0.01)

    root = scipy.optimize.brentq(excess, 0, 1e8)
    assert root * (1 - 1e-6) <= _boundary(jnp.float32(penalties), 0.01) <= root * 1.01
    assert PRIOR.sum() == pytest.approx(1)


@pytest.mark.parametrize("count", [10, 1000])
def test_without_noise_a_bound_is_just_beyond_what_an_unseen_loss_allows(count):
    floor = 1 - 0.05 ** (1 / count)  # Or a loss of 1 at this rate would go unseen too often.
    assert floor < -Evidence.empty(-1, 1).add(np.zeros(count)).bounds(0.05)[0] < 1.6 * floor


def test_paired_returns_from_anywhere_can_be_fed_in():
    differences = np.random.default_rng(0).normal(1, 2, 3000).clip(-9, 11)
    evidence = Evidence.empty(-50, 50).add(differences[0]).add(list(differences[1:]))
    lower, upper = evidence.bounds(0.01)
    assert (evidence.count, evidence.label) == (3000, "finite-sample")
    assert lower < 1 < upper < lower + 0.4
    for bad in (51, np.nan):
        with pytest.raises(InputError, match="outside the range"):
            evidence.add([0, bad])
        assert np.isnan(jax.jit(Evidence.add)(evidence, bad).bounds(0.01)).all()
    with pytest.raises(InputError, match="shape"):
        evidence.add(np.zeros((2, 5)))
    with pytest.raises(InputError, match="low ≤ high"):
        Evidence.empty(1, 0)
    with pytest.raises(InputError, match="delta"):
        evidence.bounds(5)


def test_shares_of_delta_sum_to_delta():
    assert 0.0499 < share_of(0.05, np.arange(10**6)).sum() < 0.05
    assert share_of(0.05, np.arange(7)).sum() + unspent(0.05, 7) == pytest.approx(0.05)


def test_sums_do_not_stall_in_float32():
    sample, valid = jnp.full(3, 0.25), jnp.ones(3, bool)
    evidence = Evidence.empty(0.0, 1.0)
    evidence = evidence._replace(sums=evidence.sums._replace(samples=jnp.full(2, 2.0**27)))
    evidence = jax.lax.fori_loop(0, 16_000, lambda _, e: e.add(sample, sample, valid), evidence)
    assert abs(int(evidence.count) - (2**27 + 48_000)) <= 16


def test_a_range_of_one_point_and_no_samples_give_the_range():
    sample = jnp.full(4, 2.0)
    assert Evidence.empty(2.0, 2.0).add(sample, sample, sample > 0).bounds(0.05) == (2, 2)
    assert Evidence.empty(-1.0, 3.0).bounds(0.05) == (-1, 3)


def test_each_penalty_is_at_least_the_exact_one_and_close_to_it():
    surprise = np.linspace(-1, 2, 300, dtype=np.float32)[:, None]
    staked = np.float64(surprise) * BETS
    ratio = np.asarray(_penalties(jnp.asarray(surprise))) / (staked - np.log1p(staked))
    assert ratio.min() > 1 - 1e-3
    assert ratio[:, BETS < 0.25].min() > 1 - 1e-6
    assert ratio.max() < 1.02
