import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from cpi_jax._src.base.count import Count
from cpi_jax._src.base.noise import WORLD, Noise, freeze_keyed, happens, split
from cpi_jax._src.world.alias import build_alias, build_single_alias, padded_widths
from cpi_jax._src.world.spaces.draws import draw_from, row_sampler

FIRST_KEY = split(jax.random.key(0))[0]
weights = st.lists(st.sampled_from([0, 1e-7, 0.1, 1, 1, 3, 1000]), min_size=1, max_size=9).filter(
    any
)


def with_users_keys(function):
    frozen = freeze_keyed("step", function)
    return jax.vmap(lambda noise: noise.call(WORLD, frozen))


@pytest.fixture(scope="module")
def noise():
    return Noise.of(FIRST_KEY, jnp.arange(2**20))


@pytest.mark.parametrize("shift", [0, 14, 27])
@pytest.mark.parametrize("neighbour", ["lane", "time", "slot", "key", "descendant", "user"])
def test_words_are_uniform_and_independent(noise, neighbour, shift):
    other = {
        "lane": lambda: jnp.roll(noise.action, 1),
        "time": lambda: noise.after(1).action,
        "slot": lambda: noise.coin,
        "key": lambda: Noise.of(split(jax.random.key(0))[1], jnp.arange(2**20)).action,
        "descendant": lambda: Noise.of(split(FIRST_KEY)[0], jnp.arange(2**20)).action,
        "user": lambda: with_users_keys(jax.random.bits)(noise),
    }[neighbour]()
    cells = np.asarray((noise.action >> shift & 31) * 32 + (other >> shift & 31))
    assert 1e-4 < scipy.stats.chisquare(np.bincount(cells, minlength=1024)).pvalue < 1 - 1e-4


def test_a_users_key_gives_independent_draws_however_it_is_used(noise):
    def draws(key):
        keys = [*jax.random.split(key, 3), *(jax.random.fold_in(key, n) for n in (0, 1, 2**24))]
        return jnp.stack([*jax.random.bits(key, (3,)), *map(jax.random.bits, keys)])

    words = np.asarray(jax.jit(with_users_keys(draws))(noise)).T
    for shift in (0, 28):
        for one, other in itertools.combinations(words >> shift & 15, 2):
            assert scipy.stats.chisquare(np.bincount(16 * one + other, minlength=256)).pvalue > 1e-5


def test_a_users_key_has_rare_events_and_every_distribution(noise):
    rare = jax.jit(with_users_keys(lambda key: (jax.random.bits(key, (64,)) < 4295).sum()))
    assert scipy.stats.binomtest(int(rare(noise).sum()), 2**26, 1e-6).pvalue > 1e-3
    few = jax.tree.map(lambda leaf: leaf[:20_000], noise)
    normal, poisson = (
        with_users_keys(draw)(few)
        for draw in (jax.random.normal, lambda key: jax.random.poisson(key, 3.0))
    )
    assert scipy.stats.kstest(normal, "norm").pvalue > 1e-3
    assert (float(poisson.mean()), float(poisson.var())) == (
        pytest.approx(3, abs=0.05),
        pytest.approx(3, abs=0.15),
    )


def test_a_long_line_of_keys_never_repeats_and_stays_uniform():
    def step(key, _):
        fresh, key = split(key)
        return key, jax.random.key_data(fresh)

    # In pieces: on JAX 0.11 the time of a scan grows with the square of its output.
    piece = jax.jit(lambda key: jax.lax.scan(step, key, length=2**9))
    key, pieces = jax.random.key(0), []
    for _ in range(2**11):
        key, words = piece(key)
        pieces.append(words)
    words = np.concatenate(pieces)
    assert len(np.unique(words.view(np.uint64))) == 2**20
    for one, other in [(words[:, 0], words[:, 1]), (words[::2, 0], words[1::2, 0])]:
        assert scipy.stats.chisquare(np.bincount((one >> 27) * 32 + (other >> 27))).pvalue > 1e-4


def test_rare_outcomes_are_drawn_at_their_rate(noise):
    table = build_single_alias(np.array([0.3, 1e-6, 0.7 - 1e-6]))
    count = jax.jit(lambda time: (table.draw(0, noise.after(time).world) == 1).sum())
    seen = sum(int(count(time)) for time in range(100))
    assert scipy.stats.binomtest(seen, 100 * 2**20, 1e-6).pvalue > 1e-3


def test_coins_at_zero_and_one_are_certain():
    words = jnp.array([0, 1, 2**32 - 1], jnp.uint32)
    assert happens(words, 1.0).all()
    assert not happens(words, 0.0).any()


@settings(derandomize=True, deadline=None)
@given(st.lists(weights, min_size=1, max_size=6))
def test_alias_tables_hold_each_probability_to_the_last_bit(rows):
    widths = padded_widths(np.array([len(row) for row in rows]))
    wanted = [
        np.pad(row, (0, w - len(row))) / sum(row) for row, w in zip(rows, widths, strict=True)
    ]
    table = build_alias(np.concatenate(wanted), widths)
    for header, row in zip(table.rows.tolist(), wanted, strict=True):
        offset, shift = divmod(header, 32)
        shares = np.zeros(len(row))
        for column, cell in enumerate(table.cells[offset : offset + len(row)].tolist()):
            alias, threshold = divmod(cell, 2**shift)
            shares[column] += threshold
            shares[alias] += 2**shift - threshold
        np.testing.assert_allclose(shares / 2**32, row, rtol=0, atol=2.0**-31)
        assert abs(shares / 2**32 - row).sum() / 2 <= table.error + 1e-15
        assert not shares[row == 0].any()


def test_both_action_samplers_agree_and_skip_impossible_actions(noise):
    row = jnp.array([0, 0.1, 0, 0.6, 0.3, 0])
    words = jnp.append(noise.action[:100_000], jnp.array([0, 2**32 - 1], jnp.uint32))
    drawn = row_sampler(row[None])(jnp.zeros(len(words), int), words)
    np.testing.assert_array_equal(drawn, jax.vmap(draw_from, (None, 0))(row, words))
    counts = np.bincount(drawn, minlength=6)
    assert not counts[row == 0].any()
    np.testing.assert_allclose(counts / len(words), row, atol=0.005)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 10**17), st.integers(0, 10**17))
def test_counts_are_exact_beyond_int32(a, b):
    assert int(Count.of(a) + Count.of(b)) == a + b
    assert int(Count.of(a + b) - Count.of(b)) == a
    assert int(Count.of(a).minimum(Count.of(b))) == min(a, b)
